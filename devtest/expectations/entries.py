"""One entry of an expectations file, and which tests it is about."""

from collections.abc import Iterable
from typing import Any, NamedTuple

VERSION = 1
SKIP, XFAIL, TOLERANCE = KINDS = ("skip", "xfail", "tolerance")

DTYPE_ALIASES = {
    "half": "float16", "float": "float32", "double": "float64",
    "chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128",
    "short": "int16", "int": "int32", "long": "int64",
}


class Candidate(NamedTuple):
    """A test, under all the names by which an entry may mean it."""

    file: str
    """Without its folders."""
    name: str
    """As generated: ``TestFooCPU.test_bar_cpu``."""
    source_name: str
    ops: frozenset[str]
    dtypes: frozenset[str]

    def names(self) -> set[str]:
        classes, tests = zip(*(n.split(".", 1) for n in (self.name, self.source_name)), strict=True)
        return {*classes, *tests, *(f"{cls}.{test}" for cls in classes for test in tests)}


class Entry(NamedTuple):
    """A table of the file, after validation."""

    path: str
    kind: str
    number: int
    """Its place among the tables of its kind."""
    fields: dict[str, Any]

    @property
    def reason(self) -> str:
        return str(self.fields["reason"]).strip()

    @property
    def samples(self) -> list[int]:
        return listed(self.fields.get("sample"))

    def concerns(self, test: Candidate, names: Iterable[str]) -> bool:
        """Say whether every condition but the device holds. ``names`` are ``test.names()``."""
        fields = self.fields
        return (
            ("op" not in fields or _any_match(fields["op"], test.ops))
            and ("dtype" not in fields or not test.dtypes.isdisjoint(dtypes_of(fields["dtype"])))
            and ("file" not in fields or _any_match(fields["file"], [test.file]))
            and ("test" not in fields or _any_match(fields["test"], names))
            and not _any_match(fields.get("unless"), names)
        )


def listed(value: Any) -> list[Any]:
    """A condition may be one value, or a list of which one must hold."""
    return value if isinstance(value, list) else [] if value is None else [value]


def dtypes_of(value: Any) -> list[str]:
    folded = (name.strip().casefold().removeprefix("torch.") for name in listed(value))
    return [DTYPE_ALIASES.get(name, name) for name in folded]


def matches(pattern: str, name: str) -> bool:
    """Only ``*`` is special, since names hold brackets and question marks of their own."""
    first, *rest = pattern.strip().split("*")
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


def _any_match(patterns: Any, names: Iterable[str]) -> bool:
    return any(matches(pattern, name) for pattern in listed(patterns) for name in names)
