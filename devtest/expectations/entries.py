"""One entry of an expectations file, and which tests it is about."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1
SKIP, XFAIL, TOLERANCE = KINDS = ("skip", "xfail", "tolerance")

Key = tuple[str, str, int]
"""What tells an entry from all others: its file, kind and number."""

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


class Candidate(NamedTuple):
    """A test, under all the names by which an entry may mean it."""

    names: frozenset[str]
    files: frozenset[str]
    ops: frozenset[str]
    dtypes: frozenset[str]


def names_of(classes: Collection[str], tests: Collection[str]) -> frozenset[str]:
    return frozenset([*classes, *tests, *(f"{cls}.{test}" for cls in classes for test in tests)])


@functools.lru_cache(maxsize=1024)
def endings_of(file: str) -> frozenset[str]:
    """Return ``c.py``, ``b/c.py`` and so on, for a file ``/a/b/c.py``."""
    parts = Path(file).absolute().as_posix().split("/")
    return frozenset("/".join(parts[at:]) for at in range(len(parts)))


class Patterns:
    """The value of a condition. A name without ``*`` costs nothing, however many there are."""

    def __init__(self, value: Any) -> None:
        patterns = {pattern.strip() for pattern in listed(value)}
        self.globs = sorted(pattern for pattern in patterns if len(pieces_of(pattern)) > 1)
        self.literals = {pieces_of(pattern)[0] for pattern in patterns.difference(self.globs)}

    def match(self, names: Collection[str]) -> bool:
        return not self.literals.isdisjoint(names) or any(
            matches(glob, name) for glob in self.globs for name in names
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A table of the file, after validation."""

    path: str
    kind: str
    number: int
    """Its place among the tables of its kind."""
    fields: dict[str, Any]

    @property
    def key(self) -> Key:
        return self.path, self.kind, self.number

    @property
    def reason(self) -> str:
        return str(self.fields["reason"]).strip()

    @property
    def samples(self) -> list[int]:
        return listed(self.fields.get("sample"))

    def allows(self, test: Candidate) -> bool:
        """Say whether every condition holds but ``test`` and ``device``, which a table looks up."""
        wanted = self._conditions
        return (
            ("op" not in wanted or wanted["op"].match(test.ops))
            and ("dtype" not in wanted or wanted["dtype"].match(test.dtypes))
            and ("file" not in wanted or wanted["file"].match(test.files))
            and not ("unless" in wanted and wanted["unless"].match(test.names))
        )

    @functools.cached_property
    def _conditions(self) -> dict[str, Patterns]:
        values = {key: self.fields.get(key) for key in ("op", "file", "unless")}
        values["dtype"] = dtypes_of(self.fields.get("dtype"))
        return {key: Patterns(value) for key, value in values.items() if value}


def listed(value: Any) -> list[Any]:
    """A condition may be one value, or a list of which one must hold."""
    return value if isinstance(value, list) else [] if value is None else [value]


def dtypes_of(value: Any) -> list[str]:
    folded = (name.strip().casefold().removeprefix("torch.") for name in listed(value))
    return [DTYPE_ALIASES.get(name, name) for name in folded]


def pattern_for(name: str) -> str:
    """Return the pattern that matches this name and no other."""
    return name.replace("*", r"\*")


def pieces_of(pattern: str) -> list[str]:
    """Return the texts before, between and after a pattern's wildcards."""
    if r"\*" not in pattern:
        return pattern.split("*")
    return [piece.replace(r"\*", "*") for piece in re.split(r"(?<!\\)\*", pattern)]


def matches(pattern: str, name: str) -> bool:
    """Only ``*`` is special, since names hold brackets and question marks of their own."""
    first, *rest = pieces_of(pattern)
    if not rest:
        return first == name
    if not name.startswith(first):
        return False
    at = len(first)
    for part in rest[:-1]:
        if (at := name.find(part, at)) < 0:
            return False
        at += len(part)
    return name.endswith(rest[-1], at)
