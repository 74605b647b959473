"""Reading YAML as plain data, by the core schema of version 1.2.

PyYAML does the parsing, and the values are built here from its events. Its own loaders follow
version 1.1, in which ``1e-3`` is a string and ``no`` is false. They also drop a repeated key
silently, have no limit on aliases, and are slow.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import yaml

from devtest._base.parsing import DuplicateKeyError, NestingError, ParseError, syntax_hint

# Limits on the number of values that a file's aliases expand to.
_MAX_ALIASED = 10_000_000
# A short file has a lower limit, since each test gets a copy of its record.
_BASE_ALIASED, _ALIASED_PER_CHARACTER = 250_000, 200
_CHARACTERS_PER_VALUE = 4  # A long string counts as several values.

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_AS_TEXT = ("!", f"{_STANDARD}str")
_TAGS = {*_AS_TEXT, *(_STANDARD + kind for kind in ("int", "float", "bool", "null", "seq", "map"))}
_SCALARS: dict[re.Pattern[str], Callable[[str], Any]] = {
    re.compile(r"[-+]?[0-9]+"): int,
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"): float,
    re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+"): lambda text: int(text, 0),
    re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"): lambda text: float(text.replace(".", "")),
    re.compile(r"true|True|TRUE|false|False|FALSE"): lambda text: text.lower() == "true",
    re.compile(r"|~|null|Null|NULL"): lambda text: None,
}
"""How each form of an unquoted scalar is converted. Any other one is a string."""


def parse_yaml(text: str, max_depth: int) -> tuple[Any, list[int]]:
    """Return the content, and the line at which each record starts.

    Several documents in one file are returned as a list, since each is then a record.
    """
    try:
        reader = _YamlReader(text, max_depth)
        documents = reader.documents()
    except yaml.MarkedYAMLError as error:
        mark, opening = error.problem_mark, error.context_mark
        problem = f"this is not YAML: {error.problem}"
        if mark and opening and opening.line != mark.line:
            problem += f" {error.context} from line {opening.line + 1}"
        if mark:
            problem += f". {syntax_hint(text, mark.line + 1)}"
        raise ParseError(problem, mark.line + 1 if mark else None) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise ParseError(f"this is not YAML: {error.reason}", line) from None
    if reader.aliased > _BASE_ALIASED + _ALIASED_PER_CHARACTER * len(text):
        raise ParseError(
            f"its aliases stand for {reader.aliased:,} values, too many for a file of "
            f"{len(text):,} characters. Build data of this size in the test"
        )
    content = documents[0] if len(documents) == 1 else documents
    level = 1 if len(documents) == 1 and isinstance(content, dict) else 0
    return content, reader.mapping_lines[level]


class _YamlReader:
    """Builds values from PyYAML's events, and counts how many values the aliases expand to."""

    def __init__(self, text: str, max_depth: int) -> None:
        self._max_depth = max_depth
        self._next: Callable[[], Any] = _Parser(text).get_event
        self._unquoted = functools.cache(_unquoted_scalar)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = self.aliased = self._open_mappings = 0
        self.mapping_lines: tuple[list[int], list[int]] = [], []
        """The first lines of the outermost mappings, and of those one level further in."""

    def documents(self) -> list[Any]:
        starts = (event for event in iter(self._next, None) if isinstance(event, yaml.NodeEvent))
        return [value for event in starts if (value := self._value(event, 0)) is not None]

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._count
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag and event.tag not in _TAGS:
            raise _error_at(event, f"the tag {event.tag} is not supported. Write plain data")
        if depth > self._max_depth:
            raise NestingError(_line(event))
        self._count += 1
        if kind is yaml.ScalarEvent:
            self._count += len(event.value) // _CHARACTERS_PER_VALUE
            is_text = event.tag in _AS_TEXT if event.tag else event.style
            value = event.value if is_text else self._unquoted(event.value)
        elif kind is yaml.SequenceStartEvent:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(event, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, start: Any, depth: int) -> dict[str, Any]:
        if self._open_mappings < len(self.mapping_lines):
            self.mapping_lines[self._open_mappings].append(_line(start))
        self._open_mappings += 1
        mapping: dict[str, Any] = {}
        while type(key := self._next()) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent:
                raise _error_at(key, "a key must be a plain word or a string")
            if key.value in mapping:
                raise DuplicateKeyError(key.value, _line(key))
            self._count += 1 + len(key.value) // _CHARACTERS_PER_VALUE
            mapping[key.value] = self._value(self._next(), depth)
        self._open_mappings -= 1
        return _merged(mapping, start) if "<<" in mapping else mapping

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            problem = f"*{event.anchor} names no anchor, or is inside the one that it names"
            raise _error_at(event, problem)
        value, size = self._anchors[event.anchor]
        self._count += size
        self.aliased += size
        if self.aliased > _MAX_ALIASED:
            raise _error_at(event, f"its aliases stand for more than {_MAX_ALIASED:,} values")
        return value


def _unquoted_scalar(text: str) -> Any:
    for pattern, convert in _SCALARS.items():
        if pattern.fullmatch(text):
            return convert(text)
    return text


def _merged(mapping: dict[str, Any], start: Any) -> dict[str, Any]:
    """Resolve ``<<``. The mapping's own keys win, and then those of the earlier bases."""
    bases = mapping.pop("<<")
    merged: dict[str, Any] = {}
    for base in reversed(bases) if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise _error_at(start, "`<<` merges only mappings, such as `<<: *first`")
        merged |= base
    return merged | mapping


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _error_at(event: Any, problem: str) -> ParseError:
    return ParseError(problem, _line(event))
