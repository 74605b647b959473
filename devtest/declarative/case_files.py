"""Reading a case file into records, each with a unique label and a place in the file.

The formats are JSON, JSON Lines, TOML and YAML. A record's ``name``, ``skip`` and ``dtypes`` are
validated here. Its other keys are interpreted by ``Case``, when its test runs.
"""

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
from devtest._base.fileio import display_path
from devtest._base.parsing import NestingError, ParseError, excerpt, means_no, read_text
from devtest.errors import UsageError, suggestion
from devtest.tensors.dtype_sets import DTYPES_BY_NAME

MAX_DEPTH = 64
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. A tensor needs one for each dimension"
_MAX_NAME_LENGTH = 1000
_DTYPE_SETS = {
    **{name: {dtype} for name, dtype in DTYPES_BY_NAME.items()},
    "floating": {x for x in DTYPES_BY_NAME.values() if x.is_floating_point},
    "complex": {x for x in DTYPES_BY_NAME.values() if x.is_complex},
    "integral": {x for name, x in DTYPES_BY_NAME.items() if name.startswith(("int", "uint"))},
}
_NOT_IN_A_NAME = re.compile(r"\W+")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?|[{}\n]')
_TOML_HEADER = re.compile(r"""[ \t]*\[\[?\s*(?:[\w-]+|"[^"]*"|'[^']*')\s*\]\]?\s*(?:#.*)?""")


class CaseRecord(dict[str, Any]):
    """One record, as it was written. ``label`` is its part of the test's name."""

    def __init__(self, fields: Any, path: Path, number: int, line_of: Callable[[int], Any]) -> None:
        if not (isinstance(fields, dict) and fields):
            raise ParseError(f"it is {excerpt(fields)}, but must have keys and values")
        self.update(fields)
        self.path, self.number, self.line_of = path, number, line_of
        self.label = _label_for(fields.get("name")) or f"case_{number}"
        self.skip = _skip_reason(fields.get("skip"))
        self.dtypes = _allowed_dtypes(fields.get("dtypes"))

    def __repr__(self) -> str:
        return f"{self.path.name}#{self.number}"

    def describe(self) -> str:
        """Return the note that ends a failure: ``Record 1 ('sum') of scatter.toml:1``."""
        name = f" ({self['name']!r})" if "name" in self else ""
        path, line = display_path(str(self.path)), self.line_of(self.number)
        return f"Record {self.number}{name} of {path}" + (f":{line}" if line else "")


def read_records(path: Path) -> Sequence[CaseRecord]:
    """Return a file's records, or raise ``UsageError``. They are cached until the file changes."""
    shown = display_path(str(path))
    try:
        status = path.stat()
        return _read_cached(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    except ParseError as error:
        raise error.in_file(shown) from None
    except OSError as error:
        hint = suggestion(path.name, (each.name for each in path.parent.glob("*")))
        raise UsageError(f"Cannot read {shown}: {error.strerror}.{hint}") from None


@functools.lru_cache(maxsize=8)
def _read_cached(path: Path, stamp: object) -> Sequence[CaseRecord]:
    content, find_lines = _parse(path)
    rows, lines = _rows(content), functools.cache(find_lines)

    def line_of(number: int) -> int | None:
        """Return the line at which a record starts, if that can be determined."""
        return lines()[number - 1] if len(lines()) == len(rows) else None

    records = []
    for number, row in enumerate(rows, 1):
        try:
            records.append(CaseRecord(row, path, number, line_of))
        except ParseError as error:
            raise ParseError(f"record {number}: {error}", line_of(number)) from None
    _make_labels_unique(records)
    return records


def parse_dtype(name: object, table: Mapping[str, Any] = DTYPES_BY_NAME) -> Any:
    """Return the entry of ``table`` for a name such as ``float32``, ``half`` or ``torch.int8``."""
    key = name.strip().casefold().removeprefix("torch.") if isinstance(name, str) else ""
    if key not in table:
        raise ParseError(f"{excerpt(name)} is not a dtype.{suggestion(key[:40], table)}")
    return table[key]


def is_dtypes_value(value: object) -> bool:
    """Return whether ``value`` would be valid as a record's ``dtypes``."""
    try:
        return _allowed_dtypes(value) is not None
    except ParseError:
        return False


def _rows(content: Any) -> list[Any]:
    """Return the records from a list, a list under one key, or a table of records by name."""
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
    if len(text) > _MAX_NAME_LENGTH:
        raise ParseError(f"`name` has more than {_MAX_NAME_LENGTH:,} characters. Shorten it")
    return _NOT_IN_A_NAME.sub("_", unicodedata.normalize("NFC", text))


def _make_labels_unique(records: Sequence[CaseRecord]) -> None:
    """Number the repeats of a label from 2, so that appending a record renames no other."""
    repeats: dict[str, int] = {}
    for record in records:
        label = stem = record.label
        while label in repeats:
            repeats[stem] += 1
            label = f"{stem}_{repeats[stem]}"
        repeats[label], record.label = 1, label


def _skip_reason(skip: object) -> str | None:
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
    return {dtype for name in listed for dtype in parse_dtype(name, _DTYPE_SETS)}


# The formats

_Parsed = tuple[Any, Callable[[], Sequence[int]]]
"""A file's content, and a function that finds the first line of each record, for messages."""


def _parse(path: Path) -> _Parsed:
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise ParseError(f"its name must end in one of {', '.join(_PARSERS)}")
    try:
        text = io.StringIO(read_text(path), newline=None).read()
        return parse(text) if text.strip() else ([], list)
    except (NestingError, RecursionError) as error:
        raise ParseError(TOO_DEEP, getattr(error, "line", None)) from None
    except ValueError as error:  # An integer in YAML with too many digits.
        raise ParseError(str(error).partition(";")[0]) from None


def _parse_json(text: str) -> _Parsed:
    def find_lines() -> list[int]:
        depth = 1 if text.lstrip().startswith("{") else 0  # The whole file may be one object.
        return [n for token, n, outer in _json_tokens(text) if token == "{" and len(outer) == depth]

    return _decode_json(text, 1), find_lines


def _parse_json_lines(text: str) -> _Parsed:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return [_decode_json(line, number) for number, line in lines.items()], lambda: [*lines]


def _parse_toml(text: str) -> _Parsed:
    def find_lines() -> list[int]:
        return [n for n, line in enumerate(text.split("\n"), 1) if _TOML_HEADER.fullmatch(line)]

    return parsing.parse_toml(text), find_lines


def _parse_yaml(text: str) -> _Parsed:
    from devtest.declarative.yaml_parser import parse_yaml  # It imports PyYAML.

    content, lines = parse_yaml(text, MAX_DEPTH)
    return content, lambda: lines


_PARSERS = {
    ".json": _parse_json,
    ".jsonl": _parse_json_lines,
    ".ndjson": _parse_json_lines,
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}


def _decode_json(text: str, first_line: int) -> Any:
    try:
        return parsing.parse_json(text, first_line)
    except parsing.DuplicateKeyError as error:
        seen = set()
        for token, line, outer in _json_tokens(text):
            if token != "{" and json.loads(token[:-1]) == error.key:
                if outer in seen:
                    raise parsing.DuplicateKeyError(error.key, first_line + line - 1) from None
                seen.add(outer)
        raise


def _json_tokens(text: str) -> Iterator[tuple[str, int, tuple[int, ...]]]:
    """Yield each opening brace and key, its line, and the offsets of the objects that contain it.

    The ``json`` module does not report where a value is.
    """
    line, outer = 1, list[int]()
    for token in _JSON_TOKEN.finditer(text):
        if token[1] or token[0] == "{":
            yield token[0], line, tuple(outer)
        if token[0] == "{":
            outer.append(token.start())
        elif token[0] == "}":
            outer.pop()
        line += token[0].count("\n")
