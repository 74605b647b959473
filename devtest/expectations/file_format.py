"""The TOML format of an expectations file: reading it, validating it, and editing it in place."""

import codecs
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from devtest._base import parsing
from devtest._base.fileio import WriteError, write_atomically
from devtest._base.parsing import ParseError
from devtest.errors import UsageError, suggestion
from devtest.expectations.disabled_names import split_name

VERSION = 1
SKIP, XFAIL, TOLERANCE = KINDS = ("skip", "xfail", "tolerance")
EMPTY_FILE = f"version = {VERSION}\n"
ANY_DEVICE = "*"
"""The ``device`` of an entry for every device type, and for the tests that have none."""

_MAX_LINE_LENGTH = 100

Fields = dict[str, Any]
"""The keys and values of one entry."""

# The names are listed here because the supervisor validates files, and does not import torch.
_DTYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("qint8", "qint32", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)
_DTYPE_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "chalf": "complex32",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def as_list(value: Any) -> list[Any]:
    """Return the alternatives of a condition, which may be a list, a single value, or absent."""
    return value if isinstance(value, list) else [] if value is None else [value]


def canonical_dtype(name: str) -> str:
    """Return ``"float16"`` for ``"torch.half"``, and so on."""
    name = name.strip().casefold().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def read_text(path: Path) -> str:
    """Return the text of an expectations file, or raise ``UsageError``."""
    try:
        return parsing.read_text(path)
    except OSError as error:
        raise UsageError(f"Cannot read the expectations in {path}: {error.strerror}.") from None
    except ParseError as error:
        raise error.in_file(path) from None


def write_text(path: Path, text: str) -> None:
    """Replace an expectations file atomically, and keep its byte order mark."""
    has_mark = path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8)
    write_atomically(path, text.encode("utf-8-sig" if has_mark else "utf-8"))


def refuse_python_file(path: Path) -> None:
    """Raise for a source file. One that is empty, or has only comments, is also valid TOML."""
    if path.suffix == ".py":
        raise WriteError(path, "it is a Python file. Put a TOML file's name after --expectations.")


def parse(text: str, path: str, *, needs_device: bool) -> dict[str, Any]:
    """Parse and validate an expectations file.

    Args:
        text: The file's content.
        path: The file's name, for error messages.
        needs_device: Whether the file or each entry must name a device. A plug-in's need not.

    Raises:
        UsageError: With the line of the first mistake.
    """

    def fail(problem: str, kind: str, number: int | None = None, key: str = "") -> NoReturn:
        raise ParseError(problem, TomlLayout(text).line_of(kind, number, key)).in_file(path)

    try:
        document = parsing.parse_toml(text)
    except ParseError as error:
        raise error.in_file(path) from None
    if (version := document.get("version", VERSION)) != VERSION:
        shown = parsing.excerpt(version)
        fail(f"version {shown} is unknown. This devtest reads version {VERSION}", "version")
    for key, value in document.items():
        if key in KINDS:
            if not (type(value) is list and all(type(entry) is dict for entry in value)):
                fail(f"`{key}` must be a list of tables. Start each entry with [[{key}]]", key)
        elif key not in _HEADER_KEYS:
            fail(_explain_unknown_key(key, [*_HEADER_KEYS, *KINDS]), key)
        elif problem := _HEADER_KEYS[key](value):
            fail(f"`{key}` {problem}", key)
    needs_device = needs_device and "device" not in document
    if needs_device and "also_runs" in document:
        fail('`also_runs` needs a device. Write device = "..." above it', "also_runs")
    for kind, validators in _ENTRY_KEYS.items():
        for number, entry in enumerate(document.get(kind, ())):
            for key, value in entry.items():
                if key not in validators:
                    fail(_explain_unknown_key(key, list(validators)), kind, number, key)
                if problem := validators[key](value):
                    fail(f"`{key}` {problem}", kind, number, key)
            if problem := _check_required_keys(kind, entry, needs_device):
                fail(f"this [[{kind}]] {problem}", kind, number)
    return document


def _explain_unknown_key(key: str, known: list[str]) -> str:
    if key in _HEADER_KEYS:
        return f"`{key}` belongs at the top of the file, before any entry"
    return f"`{key}` is not a key here.{suggestion(key.casefold(), known) or f' Use {known}.'}"


def _check_required_keys(kind: str, entry: Fields, needs_device: bool) -> str:
    if "reason" not in entry:
        return 'has no reason. Add reason = "..."'
    if needs_device and "device" not in entry:
        return 'has no device. Add device = "..." to it, or to the top of the file'
    if "test" in entry and "disabled" in entry:
        return "has both `test` and `disabled`. Make it two entries"
    if kind == TOLERANCE:
        return "" if "atol" in entry or "rtol" in entry else "has neither `atol` nor `rtol`"
    if "error" not in entry and entry.keys().isdisjoint(_CONDITION_KEYS):
        return "would hold for every test. Give it a `test`, an `op`, a `dtype` or a `file`"
    return ""


_Validator = Callable[[Any], str]
"""Returns ``""`` for a valid value, or else the end of a sentence that starts with its key."""


def _one_or_more(check: _Validator) -> _Validator:
    def check_all(value: Any) -> str:
        if type(value) is not list:
            return check(value)
        return next(filter(None, map(check, value)), "") if value else "must not be an empty list"

    return check_all


def _text(check: Callable[[str], str] = lambda text: "") -> _Validator:
    """Return a validator that requires a string, and then applies ``check`` to it."""
    problem = "must be a string that is not empty"
    return lambda value: check(value) if type(value) is str and value.strip() else problem


def _check_test(value: str) -> str:
    # Any other :: is part of a parameter's label, as in test_op_aten::add.
    is_pytest_id = ".py::" in value or re.match(r"[\w*]+::test", value)
    return "must be Class.test. Give the file under `file`" if is_pytest_id else ""


def _check_disabled(value: str) -> str:
    return "" if split_name(value) else "must be a test and its class, as in test_add (TestOps)"


def _check_dtype(value: str) -> str:
    name = canonical_dtype(value)
    return "" if name in _DTYPES else f"names {value!r}, no dtype.{suggestion(name, _DTYPES)}"


def _check_device(value: str) -> str:
    """Accept any identifier, which may be a vendor's, except a common name with swapped letters."""
    name = value.strip().casefold()
    for known in ("cpu", "cuda", "sim"):
        if name != known and sorted(name) == sorted(known):
            return f"names {name!r}. Did you mean {known!r}?"
    return "" if name.isidentifier() else "must be a device type, such as cuda"


def _check_entry_device(value: str) -> str:
    return "" if value.strip() == ANY_DEVICE else _check_device(value)


def _check_index(value: Any) -> str:
    is_valid = type(value) is int and 0 <= value <= sys.maxsize
    return "" if is_valid else "must be a whole number from 0"


def _check_tolerance(value: Any) -> str:
    is_valid = type(value) in (int, float) and 0 <= value <= sys.float_info.max
    return "" if is_valid else "must be a finite number from 0, without quotes"


def _check_bool(value: Any) -> str:
    return "" if type(value) is bool else "must be true or false"


_REGEX_SYNTAX = re.compile(r"[\\()\[*+?{]")
_ATOM = r"(?:\\.|\[(?:\\.|[^\]\\]){1,80}\]|[^\\()\[|])"
# Finds patterns such as `(\w+\s?)+:`, which take exponential time on text that they do not match.
_NESTED_REPEAT = re.compile(
    rf"(?<!\\)\((?:\?:)?(?:{_ATOM}[?*]){{,8}}{_ATOM}[+*]\??(?:{_ATOM}[?*]){{,8}}\)[+*](?=[^+])"
)


def _check_regex(value: str) -> str:
    if value.isidentifier() or not _REGEX_SYNTAX.search(value):
        return ""
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        return f"is not a regular expression: {error}"
    if "(" in value and (nested := _NESTED_REPEAT.search(value)):
        return f"repeats a repeat in {nested[0]}, so a search might never end. Remove one of them"
    return ""


_HEADER_KEYS: dict[str, _Validator] = {
    "version": _check_index,
    "device": _text(_check_device),
    "also_runs": _one_or_more(_text(_check_device)),
}
_CONDITION_KEYS = {
    "test": _one_or_more(_text(_check_test)),
    "disabled": _one_or_more(_text(_check_disabled)),
    "op": _one_or_more(_text()),
    "dtype": _one_or_more(_text(_check_dtype)),
    "file": _one_or_more(_text()),
}
_COMMON_KEYS = {
    **_CONDITION_KEYS,
    "sample": _one_or_more(_check_index),
    "unless": _one_or_more(_text(_check_test)),
    "device": _text(_check_entry_device),
    "reason": _text(),
}
_ENTRY_KEYS: dict[str, dict[str, _Validator]] = {
    SKIP: _COMMON_KEYS,
    XFAIL: {**_COMMON_KEYS, "error": _text(_check_regex), "strict": _check_bool},
    TOLERANCE: {**_COMMON_KEYS, "atol": _check_tolerance, "rtol": _check_tolerance},
}

# A string is one token, since it may contain what looks like a header or a comment.
_TOKEN = re.compile(
    r"""(?m)^[ \t]*\[\[[ \t]*["']?(?P<kind>\w+)["']?[ \t]*\]\]"""
    r"|(?P<comment>#[^\r\n]*)"
    r'|"""(?:[^\\]|\\[\s\S])*?"{3,5}'
    r"|'''[\s\S]*?'{3,5}"
    r'|"(?:[^"\\\n]|\\.)*"'
    r"|'[^'\n]*'"
    r"""|[^\s#"'][^\n#"']*"""
)


class TomlLayout:
    """The positions of the tables and comments in valid TOML text, which a parser does not give.

    An entry is identified by its kind and its number among the entries of that kind.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._starts: defaultdict[str, list[int]] = defaultdict(list)
        for token in _TOKEN.finditer(text):
            if token["kind"]:
                self._starts[token["kind"]].append(token.start())

    def has_tables(self, kind: str) -> bool:
        """Return whether there are entries of a kind that are not in an inline array."""
        return bool(self._starts[kind])

    def _table_at(self, start: int) -> tuple[int, list[str]]:
        """Return the end of the line of a table's last value, and the comments up to there.

        The comments and blank lines after that belong to the next table.
        """
        end, comments = start, []
        for token in _TOKEN.finditer(self._text, start):
            if token["kind"] and token.start() > start:
                break
            if token["comment"]:
                comments.append(token)
            else:
                end = self._text.find("\n", token.end()) + 1 or len(self._text)
        return end, [comment[0] for comment in comments if comment.start() < end]

    def line_of(self, kind: str, number: int | None = None, key: str = "") -> int:
        """Return the line of an entry or of its ``key``.

        Without ``number``, or for an entry in an inline array, return the line of the top-level
        key ``kind``.
        """
        start, end = 0, len(self._text)
        if number is not None and number < len(self._starts[kind]):
            start = self._starts[kind][number]
            end, _ = self._table_at(start)
        else:
            key = kind
        pattern = re.compile(rf"""(?m)^[ \t]*\[*[ \t]*["']?{re.escape(key)}["']?[ \t]*[=\].]""")
        found = pattern.search(self._text, start, end) if key else None
        return self._text.count("\n", 0, found.start() if found else start) + 1

    def edit(
        self, changes: Mapping[tuple[str, int], Fields | None], new: Sequence[tuple[str, Fields]]
    ) -> str:
        """Return the text with some entries changed, and everything else exactly as it was.

        Args:
            changes: The new fields of entries, or None to remove one. The comments in such an
                entry are kept above its place. An entry in an inline array is not changed.
            new: The kind and the fields of each entry to append.
        """
        text, pieces, position = self._text, [], 0
        newline = "\r\n" if "\r\n" in text else "\n"
        edits = [
            (self._starts[kind][number], kind, fields)
            for (kind, number), fields in changes.items()
            if number < len(self._starts[kind])
        ]
        for start, kind, fields in sorted(edits):
            end, comments = self._table_at(start)
            lines = comments + (_format_entry(kind, fields) if fields else [])
            pieces += [text[position:start], *(line + newline for line in lines)]
            position = end
            if not lines and text.startswith(newline, position):
                position += len(newline)  # Remove the blank line that followed the entry.
        result = "".join([*pieces, text[position:]])
        if new and result:
            result = result.rstrip("\r\n") + newline
        return result + "".join(newline.join(["", *_format_entry(*entry), ""]) for entry in new)


def _format_entry(kind: str, fields: Fields) -> list[str]:
    """Return the lines of an entry. A long list gets a line for each of its values."""
    lines = [f"[[{kind}]]"]
    for key, value in fields.items():
        line = f"{key} = {_format_value(value)}"
        if type(value) is list and len(line) > _MAX_LINE_LENGTH:
            lines += [f"{key} = [", *(f"    {_format_value(each)}," for each in value), "]"]
        else:
            lines.append(line)
    return lines


def _format_value(value: object) -> str:
    """Write a value as JSON, which is valid TOML except for DEL and lone surrogates."""
    text = json.dumps(value, ensure_ascii=False)
    return text.replace("\x7f", "\\u007f").encode(errors="replace").decode()
