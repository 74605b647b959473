"""Choosing and renaming tensors and modules by name.

A pattern matches a name and all that lies below it: ``layers.1`` matches ``layers.1.mlp:output``,
but not ``layers.10``. ``*`` stands for any text. No other character is special.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from devtest._base.parsing import excerpt
from devtest.errors import UsageError, suggestion

T = TypeVar("T")
Names = str | Iterable[str]

_LONGEST = 10_000


class Table(Generic[T]):
    """Values by pattern. Of the patterns that match a name, the one with the most text wins."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._rows = [
            (pattern, _compile(pattern), values[pattern])
            for pattern in sorted(values, key=lambda text: text.count("*") - len(text))
        ]

    def __bool__(self) -> bool:
        return bool(self._rows)

    def find(self, name: str) -> tuple[re.Match[str], T] | None:
        for _, expression, value in self._rows:
            if match := expression.match(name):
                return match, value
        return None

    def get(self, name: str) -> T | None:
        found = self.find(name)
        return found[1] if found else None

    def require_use(self, names: Iterable[str], what: str) -> None:
        """Reject a pattern that matches none of ``names``, since it is surely mistyped."""
        names = list(names) if self._rows else []
        for pattern, expression, _ in self._rows:
            if not any(map(expression.match, names)):
                near = suggestion(pattern, {name.partition(":")[0] for name in names})
                raise UsageError(f"The {what} pattern {pattern!r} matches no name.{near}")


def require_short(pattern: str) -> None:
    if len(pattern) > _LONGEST:
        raise UsageError(f"The pattern {excerpt(pattern)} has more than {_LONGEST:,} characters.")


def _compile(pattern: str) -> re.Pattern[str]:
    require_short(pattern)
    body, *rest = map(re.escape, pattern.split("*"))
    if rest:
        # The first place that fits an inner part is always the best, so there is no need to
        # backtrack into it, which would take exponential time.
        body += "".join(f"(?>(.*?){part})" for part in rest[:-1]) + f"(.*?){rest[-1]}"
    is_open = pattern.endswith((".", ":"))
    return re.compile(body if is_open else rf"{body}(?=[.:]|\Z)", re.DOTALL)


def any_of(patterns: Names) -> Table[bool]:
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed = list(patterns) if is_many else [patterns]
    if wrong := [pattern for pattern in listed if not isinstance(pattern, str)]:
        raise UsageError(f"A pattern must be text such as 'layers.*.mlp', not {wrong[0]!r}.")
    return Table(dict.fromkeys(map(str, listed), True))


class Filter:
    """Admits the names that ``only`` matches, or all if it is empty, less those in ``ignore``."""

    def __init__(self, only: Names = (), ignore: Names = ()) -> None:
        self.only, self.ignore = any_of(only), any_of(ignore)

    def admits(self, name: str) -> bool:
        return bool((not self.only or self.only.get(name)) and not self.ignore.get(name))


class Renaming(Table[str]):
    """Replaces the matched start of a name. Each ``*`` carries its text over, in order.

    >>> Renaming({"h.*.attn": "layers.*.attention"}).apply("h.3.attn.proj:output")
    'layers.3.attention.proj:output'
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        for old, new in values.items():
            if new.count("*") > old.count("*"):
                raise UsageError(f"Cannot rename {old!r} to {new!r}, which has more stars.")
        super().__init__(values)

    def apply(self, name: str) -> str:
        if not (found := self.find(name)):
            return name
        match, new = found
        texts = iter(match.groups())
        start, rest = re.sub(r"\*", lambda _: next(texts), new), name[match.end() :]
        return start + rest if start else rest.removeprefix(".")
