"""Reading an expectations file, and refusing a malformed one with its line."""

import functools
import json
import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from devtest._base import parsing
from devtest._base.parsing import ParseError, excerpt
from devtest.errors import UsageError, suggestion

VERSION = 1
SKIP, XFAIL, TOLERANCE = KINDS = ("skip", "xfail", "tolerance")

DTYPE_ALIASES = {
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
    """A condition may be one value, or a list of which one must hold."""
    return value if isinstance(value, list) else [] if value is None else [value]


def dtypes_of(value: Any) -> list[str]:
    folded = (name.strip().casefold().removeprefix("torch.") for name in as_list(value))
    return [DTYPE_ALIASES.get(name, name) for name in folded]


_DTYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("qint8", "qint32", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)

Check = Callable[[Any], str]
"""Returns the rest of a sentence that says what is wrong with a value, or nothing."""


def _text(value: Any) -> str:
    return "" if type(value) is str and value.strip() else "must be a string that is not empty"


def _one_or_more(check: Check) -> Check:
    def check_all(value: Any) -> str:
        if type(value) is not list:
            return check(value)
        return next(filter(None, map(check, value)), "") if value else "must not be an empty list"

    return check_all


def _test(value: Any) -> str:
    if complaint := _text(value):
        return complaint
    # A later :: is part of a parameter's label, as in test_op_aten::add.
    is_pytest_id = ".py::" in value or re.match(r"[\w*]+::test", value)
    return "must be Class.test. Give the file under `file`" if is_pytest_id else ""


def _dtype(value: Any) -> str:
    if complaint := _text(value):
        return complaint
    [name] = dtypes_of(value)
    return "" if name in _DTYPES else f"names {value!r}, no dtype.{suggestion(name, _DTYPES)}"


@functools.cache
def _device_name(name: str) -> str:
    """Any name may be a vendor's, so only a slip in a common one is refused."""
    for known in ("cpu", "cuda", "sim"):
        if name != known and sorted(name) == sorted(known):
            return f"names {name!r}. Did you mean {known!r}?"
    return "" if name.isidentifier() else "must be a device type, such as cuda"


def _device(value: Any) -> str:
    return _text(value) or _device_name(value.strip().casefold())


def _index(value: Any) -> str:
    return (
        "" if type(value) is int and 0 <= value <= sys.maxsize else "must be a whole number from 0"
    )


def _amount(value: Any) -> str:
    is_fine = type(value) in (int, float) and 0 <= value <= sys.float_info.max
    return "" if is_fine else "must be a finite number from 0, without quotes"


def _truth(value: Any) -> str:
    return "" if type(value) is bool else "must be true or false"


def _regex(value: Any) -> str:
    if (complaint := _text(value)) or value.isidentifier() or not _SPECIAL.search(value):
        return complaint
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        return f"is not a regular expression: {error}"
    if "(" in value and (nested := _NESTED_REPEAT.search(value)):
        return f"repeats a repeat in {nested[0]}, so a search might never end. Remove one of them"
    return ""


_SPECIAL = re.compile(r"[\\()\[*+?{]")
_ATOM = r"(?:\\.|\[(?:\\.|[^\]\\]){1,80}\]|[^\\()\[|])"
# The likes of `(\w+\s?)+:`, which take exponential time on a message that they do not match.
_NESTED_REPEAT = re.compile(
    rf"(?<!\\)\((?:\?:)?(?:{_ATOM}[?*]){{,8}}{_ATOM}[+*]\??(?:{_ATOM}[?*]){{,8}}\)[+*](?=[^+])"
)
_CONDITIONS = {
    "test": _one_or_more(_test),
    "op": _one_or_more(_text),
    "dtype": _one_or_more(_dtype),
    "file": _one_or_more(_text),
}
_COMMON = {
    **_CONDITIONS,
    "sample": _one_or_more(_index),
    "unless": _one_or_more(_test),
    "device": _device,
    "reason": _text,
}
_KEYS: dict[str, dict[str, Check]] = {
    SKIP: _COMMON,
    XFAIL: {**_COMMON, "error": _regex, "strict": _truth},
    TOLERANCE: {**_COMMON, "atol": _amount, "rtol": _amount},
}
_HEADER: dict[str, Check] = {
    "version": _index,
    "device": _device,
    "also_runs": _one_or_more(_device),
}


def read_text(path: Path) -> str:
    try:
        return parsing.read_text(path)
    except OSError as error:
        raise UsageError(f"Cannot read the expectations in {path}: {error.strerror}.") from None
    except ParseError as error:
        raise error.in_file(path) from None


def parse(text: str, path: str, *, needs_device: bool) -> dict[str, Any]:
    """Return the document, once it is known to be sound."""

    def refuse(complaint: str, kind: str, number: int = 2**62, key: str = "") -> NoReturn:
        line = line_of(text, blocks_of(text), kind, number, key)
        raise ParseError(complaint, line).in_file(path)

    try:
        document = parsing.parse_toml(text)
    except ParseError as error:
        raise error.in_file(path) from None
    if (version := document.get("version", VERSION)) != VERSION:
        complaint = f"version {excerpt(version)} is unknown. This devtest reads version {VERSION}"
        refuse(complaint, "version")
    for key, value in document.items():
        if key in KINDS:
            if not (type(value) is list and all(type(entry) is dict for entry in value)):
                refuse(f"`{key}` must be a list of tables. Start each entry with [[{key}]]", key)
        elif complaint := _complaint(key, value, _HEADER, KINDS):
            refuse(complaint, key)
    needs_device = needs_device and "device" not in document
    if needs_device and "also_runs" in document:
        refuse('`also_runs` needs a device. Write device = "..." above it', "also_runs")
    for kind in KINDS:
        checks = _KEYS[kind]
        for number, entry in enumerate(document.get(kind, ())):
            for key, value in entry.items():
                if key not in checks or checks[key](value):
                    refuse(_complaint(key, value, checks), kind, number, key)
            if lack := _lack(kind, entry, needs_device):
                refuse(f"this [[{kind}]] {lack}", kind, number)
    return document


def _complaint(key: str, value: Any, checks: dict[str, Check], also: tuple[str, ...] = ()) -> str:
    if key in checks:
        return (complaint := checks[key](value)) and f"`{key}` {complaint}"
    if key in _HEADER:
        return f"`{key}` belongs at the top of the file, before any entry"
    known = [*checks, *also]
    return f"`{key}` is not a key here.{suggestion(key.casefold(), known) or f' Use {known}.'}"


def _lack(kind: str, entry: dict[str, Any], needs_device: bool) -> str:
    if "reason" not in entry:
        return 'has no reason. Add reason = "..."'
    if needs_device and "device" not in entry:
        return 'has no device. Add device = "..." to it, or to the top of the file'
    if kind == TOLERANCE:
        return "" if "atol" in entry or "rtol" in entry else "has neither `atol` nor `rtol`"
    if "error" not in entry and entry.keys().isdisjoint(_CONDITIONS):
        return "would hold for every test. Give it a `test`, an `op`, a `dtype` or a `file`"
    return ""


_TOKEN = re.compile(
    "|".join(
        [
            r"""(?P<header>^[ \t]*\[\[[ \t]*["']?(?P<kind>\w+)["']?[ \t]*\]\])""",
            r"(?P<comment>#[^\r\n]*)",
            r'"""(?:[^\\]|\\[\s\S])*?"{3,5}',
            r"'''[\s\S]*?'{3,5}",
            r'"(?:[^"\\\n]|\\.)*"',
            r"'[^'\n]*'",
        ]
    ),
    re.MULTILINE,
)
_TRAILER = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\r?\n|[ \t]*#[^\n]*\Z)*\Z")


class Block(NamedTuple):
    """A ``[[table]]``, from its header to the end of its last key's line."""

    start: int
    end: int
    comments: list[str]


def blocks_of(text: str) -> dict[str, list[Block]]:
    """Return the tables of each kind, in order. The text must be valid TOML."""
    blocks: defaultdict[str, list[Block]] = defaultdict(list)
    kind, start = "", 0
    comments: list[re.Match[str]] = []

    def close(limit: int) -> None:
        if kind:
            end = limit
            # The comments and blank lines before the next header belong to that one.
            while (line := text.rfind("\n", start, end - 1) + 1) and _TRAILER.match(
                text, line, end
            ):
                first, last = (bisect_left(comments, at, key=re.Match.start) for at in (line, end))
                if text[line:end].strip() and first == last:
                    break  # The last line of a string that only looks like a comment.
                end = line
            blocks[kind].append(Block(start, end, [c[0] for c in comments if c.start() < end]))

    for token in _TOKEN.finditer(text):
        if token["header"]:
            close(token.start())
            kind, start, comments = token["kind"], token.start(), []
        elif token["comment"]:
            comments.append(token)
    close(len(text))
    return blocks


def line_of(
    text: str, blocks: dict[str, list[Block]], kind: str, number: int, key: str = ""
) -> int:
    """Return the line of an entry, or of one of its keys. An inline entry has its array's line."""
    start, end = 0, len(text)
    if number < len(blocks.get(kind, ())):
        start, end, _ = blocks[kind][number]
    else:
        key = kind
    pattern = re.compile(
        rf"""^[ \t]*\[*[ \t]*["']?{re.escape(key)}["']?[ \t]*[=\].]""", re.MULTILINE
    )
    found = pattern.search(text, start, end) if key else None
    return text.count("\n", 0, found.start() if found else start) + 1


Fields = dict[str, Any]


def edited(
    text: str, changes: Mapping[tuple[str, int], Fields | None], new: Sequence[tuple[str, Fields]]
) -> str:
    """Rewrite or remove the entries in ``changes``, by kind and number, and append ``new``.

    The comments in such an entry are kept, above where it stood. An entry that is written
    inline, and not as a ``[[table]]``, is left as it is.
    """
    newline = "\r\n" if "\r\n" in text else "\n"
    blocks, pieces, at = blocks_of(text), [], 0
    found = [
        (blocks[kind][number], kind, fields)
        for (kind, number), fields in changes.items()
        if number < len(blocks.get(kind, ()))
    ]
    for block, kind, fields in sorted(found, key=lambda change: change[0].start):
        lines = [*block.comments, *(_lines(kind, fields) if fields else ())]
        pieces += [text[at : block.start], *(line + newline for line in lines)]
        at = block.end + len(newline) * (not lines and text.startswith(newline, block.end))
    result = "".join([*pieces, text[at:]])
    if new and result:
        result = result.rstrip("\r\n") + newline
    return result + "".join(newline.join(["", *_lines(*entry), ""]) for entry in new)


def _lines(kind: str, fields: Fields) -> list[str]:
    return [f"[[{kind}]]", *(f"{key} = {_literal(value)}" for key, value in fields.items())]


def _literal(value: Any) -> str:
    """JSON is TOML for these values, but for one character and for lone surrogates."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return text.encode(errors="replace").decode()
