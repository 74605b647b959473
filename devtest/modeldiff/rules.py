"""What a user says about two runs: which names correspond, which count, and how closely."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from devtest._base import parsing
from devtest._base.parsing import ParseError, excerpt
from devtest.errors import UsageError, suggestion
from devtest.modeldiff.entries import Sharding, checked_sharding
from devtest.modeldiff.patterns import Filter, Names, Renaming, Table, require_short

_TABLES, _LISTS = ("rename", "thresholds", "shards"), ("only", "ignore")


@dataclasses.dataclass(frozen=True)
class Rules:
    """``renaming`` turns the reference's names into the candidate's, which the rest go by."""

    renaming: Renaming
    thresholds: Table[float]
    shards: Table[Sharding]
    names: Filter

    @classmethod
    def of(
        cls,
        rename: Mapping[str, str] | None = None,
        thresholds: Mapping[str, float | str] | None = None,
        shards: Mapping[str, int | str] | None = None,
        only: Names = (),
        ignore: Names = (),
    ) -> "Rules":
        for old, new in (rename or {}).items():
            if not isinstance(new, str):
                raise UsageError(f"The new name of {old!r} must be text, not {new!r}.")
        return cls(
            Renaming(rename or {}),
            Table({name: _threshold(value, name) for name, value in (thresholds or {}).items()}),
            Table({name: _sharding(value, name) for name, value in (shards or {}).items()}),
            Filter(only, ignore),
        )

    def require_use(self, old_names: list[str], names: list[str]) -> None:
        """Reject mistyped patterns. One that ignores nothing hides nothing, and so may stay."""
        self.renaming.require_use(old_names, "renaming")
        self.names.only.require_use(names, "`only`")
        self.thresholds.require_use(names, "threshold")
        self.shards.require_use(names, "shard")


def _threshold(value: object, pattern: str) -> float:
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


def _sharding(value: object, pattern: str) -> Sharding:
    if isinstance(value, str) and value.removeprefix("-").isdecimal():
        value = int(value)
    return checked_sharding(value, f"The sharding of {pattern!r}")


def read_rules(path: Path) -> dict[str, Any]:
    """Read a TOML or JSON file into the keywords of ``Rules.of``."""
    try:
        if path.suffix.casefold() == ".json":
            content = parsing.parse_json(parsing.read_bytes(path))
        else:
            content = parsing.parse_toml(parsing.read_text(path))
        keywords = _keywords(content)
        Rules.of(**keywords)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except ParseError as error:
        raise error.in_file(path) from None
    except RecursionError:
        raise parsing.NestingError().in_file(path) from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None
    return keywords


def _keywords(content: object) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UsageError(f"it must be an object, with some of {', '.join(_TABLES + _LISTS)}.")
    keywords: dict[str, Any] = {}
    for section, value in content.items():
        if section in _TABLES:
            if not isinstance(value, dict):
                raise UsageError(f"`{section}` must be a table of patterns, not {excerpt(value)}.")
            keywords[section] = parsing.unique_dict(_flattened(value))
        elif section in _LISTS:
            keywords[section] = patterns = [value] if isinstance(value, str) else value
            if not (isinstance(patterns, list) and all(isinstance(p, str) for p in patterns)):
                raise UsageError(f"`{section}` must be a list of patterns, not {excerpt(value)}.")
        else:
            raise UsageError(
                f"{section!r} is not one of {', '.join(_TABLES + _LISTS)}."
                + (suggestion(section, _TABLES + _LISTS) or " A map of names goes under `rename`.")
            )
    return keywords


def _flattened(table: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Undo the nesting that TOML makes of a dotted name without quotes."""
    pairs = []
    for key, value in table.items():
        if key in _LISTS and not prefix and isinstance(value, list):
            raise UsageError(f"`{key}` is inside a table. Move it above the first one.")
        require_short(prefix + key)
        is_nested = isinstance(value, dict) and value
        pairs += _flattened(value, f"{prefix}{key}.") if is_nested else [(prefix + key, value)]
    return pairs
