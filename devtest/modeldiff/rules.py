"""The user's options for a comparison: which names correspond, which are compared, how closely.

Each option is keyed by a name pattern. A pattern matches a name and everything below it:
``layers.1`` matches ``layers.1.mlp:output``, but not ``layers.10``. ``*`` matches any text, and no
other character is special.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from devtest._base import parsing
from devtest._base.parsing import ParseError, excerpt
from devtest.errors import UsageError, suggestion
from devtest.modeldiff.saved_values import Sharding, checked_sharding

T = TypeVar("T")
Patterns = str | Iterable[str]

_MAX_PATTERN_LENGTH = 10_000
_TABLE_SECTIONS, _LIST_SECTIONS = ("rename", "thresholds", "shards"), ("only", "ignore")
_SECTIONS = _TABLE_SECTIONS + _LIST_SECTIONS


class PatternTable(Generic[T]):
    """Maps patterns to values. If several match, the longest wins. Stars add no length."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._rows = [
            (pattern, _compile(pattern), values[pattern])
            for pattern in sorted(values, key=lambda text: text.count("*") - len(text))
        ]

    def __bool__(self) -> bool:
        return bool(self._rows)

    def find(self, name: str) -> tuple[re.Match[str], T] | None:
        for _, regex, value in self._rows:
            if match := regex.match(name):
                return match, value
        return None

    def get(self, name: str) -> T | None:
        found = self.find(name)
        return found[1] if found else None

    def check_all_match(self, names: list[str], option: str) -> None:
        """Raise ``UsageError`` for a pattern that matches no name, which is probably a typo."""
        for pattern, regex, _ in self._rows:
            if not any(map(regex.match, names)):
                hint = suggestion(pattern, {name.partition(":")[0] for name in names})
                raise UsageError(f"The {option} pattern {pattern!r} matches no name.{hint}")


def _compile(pattern: str) -> re.Pattern[str]:
    _check_length(pattern)
    body, *rest = map(re.escape, pattern.split("*"))
    if rest:
        # The earliest match of each inner part is always the best one, so the groups are atomic.
        # Backtracking into them would take exponential time.
        body += "".join(f"(?>(.*?){part})" for part in rest[:-1]) + f"(.*?){rest[-1]}"
    ends_at_separator = pattern.endswith((".", ":"))
    return re.compile(body if ends_at_separator else rf"{body}(?=[.:]|\Z)", re.DOTALL)


def _check_length(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        limit = f"{_MAX_PATTERN_LENGTH:,} characters"
        raise UsageError(f"The pattern {excerpt(pattern)} has more than {limit}.")


class NameFilter:
    """Accepts the names that match ``only``, if it is given, and do not match ``ignore``."""

    def __init__(self, only: Patterns = (), ignore: Patterns = ()) -> None:
        self.only, self.ignore = _pattern_set(only), _pattern_set(ignore)

    def accepts(self, name: str) -> bool:
        return bool((not self.only or self.only.get(name)) and not self.ignore.get(name))


def _pattern_set(patterns: Patterns) -> PatternTable[bool]:
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed = list(patterns) if is_many else [patterns]
    if wrong := [pattern for pattern in listed if not isinstance(pattern, str)]:
        raise UsageError(f"A pattern must be text such as 'layers.*.mlp', not {wrong[0]!r}.")
    return PatternTable(dict.fromkeys(map(str, listed), True))


class Renaming(PatternTable[str]):
    """Replaces the matched start of a name. Each ``*`` keeps the text that it matched, in order.

    >>> Renaming({"h.*.attn": "layers.*.attention"}).apply("h.3.attn.proj:output")
    'layers.3.attention.proj:output'
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        for old, new in values.items():
            if not isinstance(new, str):
                raise UsageError(f"The new name of {old!r} must be text, not {new!r}.")
            if new.count("*") > old.count("*"):
                raise UsageError(f"Cannot rename {old!r} to {new!r}, which has more stars.")
        super().__init__(values)

    def apply(self, name: str) -> str:
        if not (found := self.find(name)):
            return name
        match, new = found
        captured = iter(match.groups())
        start, rest = re.sub(r"\*", lambda _: next(captured), new), name[match.end() :]
        return start + rest if start else rest.removeprefix(".")


class DiffRules:
    """The validated options. Except in ``rename``, the patterns match the candidate's names."""

    def __init__(
        self,
        rename: Mapping[str, str] | None = None,
        thresholds: Mapping[str, float | str] | None = None,
        shards: Mapping[str, int | str] | None = None,
        only: Patterns = (),
        ignore: Patterns = (),
    ) -> None:
        self.renaming = Renaming(rename or {})
        self.thresholds = PatternTable({k: _threshold(k, v) for k, v in (thresholds or {}).items()})
        self.shards = PatternTable({k: _sharding(k, v) for k, v in (shards or {}).items()})
        self.filter = NameFilter(only, ignore)

    def check_all_match(self, reference_names: list[str], candidate_names: list[str]) -> None:
        """Reject mistyped patterns, except in ``ignore``, where a typo cannot hide a failure."""
        self.renaming.check_all_match(reference_names, "renaming")
        self.filter.only.check_all_match(candidate_names, "`only`")
        self.thresholds.check_all_match(candidate_names, "threshold")
        self.shards.check_all_match(candidate_names, "shard")


def _threshold(pattern: str, value: object) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(
            f"The threshold of {pattern!r} must be a relative error such as 0.05 or '5%', "
            f"not {value!r}."
        )
    return number


def _sharding(pattern: str, value: object) -> Sharding:
    if isinstance(value, str) and value.removeprefix("-").isdecimal():
        value = int(value)
    return checked_sharding(value, f"The sharding of {pattern!r}")


def read_rules(path: Path) -> dict[str, Any]:
    """Read a TOML or JSON rules file, and return it as keyword arguments for ``diff_runs``."""
    try:
        if path.suffix.casefold() == ".json":
            keywords = _to_keywords(parsing.parse_json(parsing.read_bytes(path)))
        else:
            keywords = _to_keywords(parsing.parse_toml(parsing.read_text(path)))
        DiffRules(**keywords)  # Validate them here, so that an error can name the file.
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise parsing.NestingError().in_file(path) from None
    except ParseError as error:
        raise error.in_file(path) from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    return keywords


def _to_keywords(content: object) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise ParseError(f"it must be an object, with some of {', '.join(_SECTIONS)}")
    keywords: dict[str, Any] = {}
    for section, value in content.items():
        if section in _TABLE_SECTIONS:
            if not isinstance(value, dict):
                raise ParseError(f"`{section}` must be a table of patterns, not {excerpt(value)}")
            keywords[section] = parsing.unique_dict(_flatten(value))
        elif section in _LIST_SECTIONS:
            keywords[section] = patterns = [value] if isinstance(value, str) else value
            if not (isinstance(patterns, list) and all(isinstance(p, str) for p in patterns)):
                raise ParseError(f"`{section}` must be a list of patterns, not {excerpt(value)}")
        else:
            hint = suggestion(section, _SECTIONS) or " A map of names goes under `rename`."
            raise ParseError(f"{section!r} is not one of {', '.join(_SECTIONS)}.{hint}")
    return keywords


def _flatten(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Restore the dotted names that TOML reads as nested tables when they have no quotes."""
    pairs = []
    for key, value in table.items():
        if key in _LIST_SECTIONS and not prefix and isinstance(value, list):
            raise ParseError(f"`{key}` is inside a table. Move it above the first one")
        _check_length(prefix + key)
        is_nested = isinstance(value, dict) and value
        pairs += _flatten(value, f"{prefix}{key}.") if is_nested else [(prefix + key, value)]
    return pairs
