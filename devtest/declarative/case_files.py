"""The records of a case file, each with a name of its own and its place."""

import functools
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from devtest._base import parsing
from devtest._base.parsing import NestingError, ParseError, excerpt, means_no, read_text
from devtest._base.paths import display_path
from devtest.declarative.document import TOO_DEEP, Document
from devtest.errors import UsageError, suggestion

_LONGEST_NAME = 1000

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPE_SETS = {
    **{name: {dtype} for name, dtype in _DTYPES.items()},
    "floating": {dtype for dtype in _DTYPES.values() if dtype.is_floating_point},
    "complex": {dtype for dtype in _DTYPES.values() if dtype.is_complex},
    "integral": {dtype for name, dtype in _DTYPES.items() if name.startswith(("int", "uint"))},
}
_NOT_IN_A_NAME = re.compile(r"\W+")


class Record(Mapping[str, Any]):
    """One record as it was written. ``label`` is its part of a test's name."""

    __slots__ = ("dtypes", "fields", "file", "label", "number", "skip")

    def __init__(self, file: "CaseFile", number: int, fields: Any) -> None:
        if not (isinstance(fields, dict) and fields):
            raise ParseError(f"it is {excerpt(fields)}, but must have keys and values")
        self.file, self.number = file, number
        self.label = _label_for(fields.get("name")) or f"case_{number}"
        self.fields: dict[str, Any] = fields
        self.skip = _reason_to_skip(fields.get("skip"))
        self.dtypes = _allowed_dtypes(fields.get("dtypes"))

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __repr__(self) -> str:
        return f"{self.file.path.name}#{self.number}"

    def describe(self) -> str:
        name = f" ({self.fields['name']!r})" if "name" in self.fields else ""
        return f"Record {self.number}{name} of {self.file.place(self.file.line_of(self.number))}"


def records_in(path: Path) -> Sequence[Record]:
    """Read a file, once for as long as it stays the same, or raise ``UsageError``."""
    try:
        status = path.stat()
        return _remembered(path, (status.st_ino, status.st_size, status.st_mtime_ns)).records
    except OSError as error:
        hint = suggestion(path.name, (each.name for each in path.parent.glob("*")))
        raise UsageError(
            f"Cannot read {display_path(str(path))}: {error.strerror}.{hint}"
        ) from None


@functools.lru_cache(maxsize=8)
def _remembered(path: Path, stamp: object) -> "CaseFile":
    return CaseFile(path)


class CaseFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        try:
            self._document = _parsed(path)
            self._rows = _rows(self._document.content)
            self._make_records()
        except ParseError as error:
            raise error.in_file(display_path(str(path))) from None
        _number_repeats(self.records)

    def place(self, line: int | None) -> str:
        return display_path(str(self.path)) + (f":{line}" if line else "")

    def line_of(self, number: int) -> int | None:
        return self._lines[number - 1] if len(self._lines) == len(self._rows) else None

    @functools.cached_property
    def _lines(self) -> Sequence[int]:
        return self._document.find_lines()

    def _make_records(self) -> None:
        for number, fields in enumerate(self._rows, 1):
            try:
                self.records.append(Record(self, number, fields))
            except ParseError as error:
                raise ParseError(f"record {number}: {error}", self.line_of(number)) from None


def dtype_named(name: object) -> torch.dtype:
    """Read the likes of ``float32``, ``half`` and ``torch.int8``."""
    return _looked_up(name, _DTYPES)  # type: ignore[no-any-return]


def names_dtypes(value: object) -> bool:
    """Say whether ``value`` is what a record's ``dtypes`` may be."""
    try:
        return _allowed_dtypes(value) is not None
    except ParseError:
        return False


def _looked_up(name: object, table: Mapping[str, Any]) -> Any:
    key = name.strip().casefold().removeprefix("torch.") if isinstance(name, str) else ""
    if key not in table:
        raise ParseError(f"{excerpt(name)} is not a dtype.{suggestion(key[:40], table)}")
    return table[key]


def _parsed(path: Path) -> Document:
    if (parse := PARSERS.get(path.suffix.lower())) is None:
        raise ParseError(f"its name must end in one of {', '.join(PARSERS)}")
    try:
        text = io.StringIO(read_text(path), newline=None).read()
        return parse(text) if text.strip() else Document([], list)
    except (NestingError, RecursionError):
        raise ParseError(TOO_DEEP) from None
    except ValueError as error:  # An integer in YAML with too many digits.
        raise ParseError(str(error).partition(";")[0]) from None


def _rows(content: Any) -> list[Any]:
    """Take a list of records, such a list under one key, or records under their names."""
    if isinstance(content, dict):
        values = list(content.values())
        if len(values) == 1 and isinstance(values[0], list):
            content = values[0]
        elif all(isinstance(value, dict) for value in values):
            content = [row and {"name": name} | row for name, row in content.items()]
    if not isinstance(content, list):
        found = f"the keys {', '.join(content):.80}" if isinstance(content, dict) else "one value"
        raise ParseError(
            f"it holds {found}, and not records. Write a list of records, such a list under one "
            "key (in TOML, [[cases]]), or each record under its name"
        )
    if not content:
        raise ParseError("it has no records, so nothing would be tested. Add one")
    return content


def _label_for(name: object) -> str:
    try:
        text = "" if name is None else str(name).strip()
    except (ValueError, RecursionError):
        raise ParseError(f"`name` is {excerpt(name)}. Write a few words") from None
    if len(text) > _LONGEST_NAME:
        raise ParseError(f"`name` has more than {_LONGEST_NAME:,} characters. Shorten it")
    return _NOT_IN_A_NAME.sub("_", unicodedata.normalize("NFC", text))


def _number_repeats(records: Sequence[Record]) -> None:
    """Number the repeats of a name from 2, so that adding a record at the end renames none."""
    repeats: dict[str, int] = {}
    for record in records:
        label = stem = record.label
        while label in repeats:
            repeats[stem] += 1
            label = f"{stem}_{repeats[stem]}"
        repeats[label], record.label = 1, label


def _reason_to_skip(skip: object) -> str | None:
    if skip is None or isinstance(skip, bool):
        return "The record is marked as skipped" if skip else None
    if not isinstance(skip, str) or means_no(skip):
        raise ParseError(
            f"`skip` is {excerpt(skip)}. Write a reason, or true or false without quotes"
        )
    return skip


def _allowed_dtypes(names: object) -> set[torch.dtype] | None:
    if names is None:
        return None
    if names == []:
        raise ParseError("`dtypes` is empty. List at least one, or write `skip`")
    listed = names if isinstance(names, list) else [names]
    return {dtype for name in listed for dtype in _looked_up(name, _DTYPE_SETS)}


_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?|[\[\]{}\n]')
_TOML_HEADER = re.compile(r"""[ \t]*\[\[?\s*(?:[\w-]+|"[^"]*"|'[^']*')\s*\]\]?\s*(?:#.*)?""")


def parse_json(text: str) -> Document:
    return Document(_decoded(text, 1), lambda: _json_lines(text))


def parse_json_lines(text: str) -> Document:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return Document([_decoded(line, number) for number, line in lines.items()], lambda: [*lines])


def parse_toml(text: str) -> Document:
    def find_lines() -> list[int]:
        return [n for n, line in enumerate(text.split("\n"), 1) if _TOML_HEADER.fullmatch(line)]

    return Document(parsing.parse_toml(text), find_lines)


def parse_yaml(text: str) -> Document:
    from devtest.declarative import yaml_parser

    return yaml_parser.parse(text)


PARSERS: dict[str, Callable[[str], Document]] = {
    ".json": parse_json,
    ".jsonl": parse_json_lines,
    ".ndjson": parse_json_lines,
    ".toml": parse_toml,
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
}


def _decoded(text: str, first_line: int) -> Any:
    try:
        return parsing.parse_json(text, first_line)
    except parsing.DuplicateKeyError as error:
        error.line = first_line + _line_of_repeat(text, error.key) - 1
        raise


def _json_tokens(text: str) -> Iterator[tuple[str, int]]:
    """Yield each bracket and each key, with its line."""
    line = 1
    for token in _JSON_TOKEN.finditer(text):
        if token[1] or token[0] in "[]{}":
            yield token[0], line
        line += token[0].count("\n")


def _json_lines(text: str) -> list[int]:
    """Records are the outermost objects, apart from one that is the whole file."""
    lines, depth = [], -text.lstrip().startswith("{")
    for token, line in _json_tokens(text):
        if token == "{" and depth == 0:
            lines.append(line)
        depth += (token == "{") - (token == "}")
    return lines


def _line_of_repeat(text: str, key: str) -> int:
    has_key: list[bool] = []
    for token, line in _json_tokens(text):
        if token == "{":
            has_key.append(False)
        elif token == "}":
            has_key.pop()
        elif token.endswith(":") and json.loads(token[:-1]) == key:
            if has_key[-1]:
                return line
            has_key[-1] = True
    return 1
