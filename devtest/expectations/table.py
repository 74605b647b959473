"""An expectations file, indexed so that a test finds its entries among tens of thousands."""

import contextlib
import dataclasses
import functools
import hashlib
import marshal
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from devtest._base.fileio import WriteError, write_atomically
from devtest.expectations import file_format
from devtest.expectations.file_format import KINDS, as_list, dtypes_of, parse, read_text

ExpectationKey = tuple[str, str, int]
"""What tells an entry from all others: its file, kind and number."""


class TestIdentity(NamedTuple):
    """A test, under all the names by which an entry may mean it."""

    names: frozenset[str]
    files: frozenset[str]
    ops: frozenset[str]
    dtypes: frozenset[str]


def qualified_names(classes: Collection[str], tests: Collection[str]) -> frozenset[str]:
    return frozenset([*classes, *tests, *(f"{cls}.{test}" for cls in classes for test in tests)])


@functools.lru_cache(maxsize=1024)
def path_suffixes(file: str) -> frozenset[str]:
    """Return ``c.py``, ``b/c.py`` and so on, for a file ``/a/b/c.py``."""
    parts = Path(file).absolute().as_posix().split("/")
    return frozenset("/".join(parts[at:]) for at in range(len(parts)))


class Patterns:
    """The value of a condition. A name without ``*`` costs nothing, however many there are."""

    def __init__(self, value: Any) -> None:
        patterns = {pattern.strip() for pattern in as_list(value)}
        self.globs = sorted(pattern for pattern in patterns if len(pieces_of(pattern)) > 1)
        self.literals = {pieces_of(pattern)[0] for pattern in patterns.difference(self.globs)}

    def match(self, names: Collection[str]) -> bool:
        return not self.literals.isdisjoint(names) or any(
            matches(glob, name) for glob in self.globs for name in names
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Expectation:
    """A table of the file, after validation."""

    path: str
    kind: str
    number: int
    """Its place among the tables of its kind."""
    fields: dict[str, Any]

    @property
    def key(self) -> ExpectationKey:
        return self.path, self.kind, self.number

    @property
    def reason(self) -> str:
        return str(self.fields["reason"]).strip()

    @property
    def samples(self) -> list[int]:
        return as_list(self.fields.get("sample"))

    def allows(self, test: TestIdentity) -> bool:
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


_GRAM = 6
_Index = tuple[dict[str, list[int]], dict[str, list[tuple[str, int]]]]
"""The rows for one operator, or for any: by their tests' names, and by letters of a pattern."""


def load_table(path: str, owner: str = "") -> "ExpectationTable":
    """Return the file's table, which is read only once for as long as the file stays the same."""
    try:
        status = os.stat(path)
    except OSError:
        return ExpectationTable(path, owner)  # It says what is wrong.
    return _remembered(path, owner, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=8)
def _remembered(path: str, owner: str, stamp: object) -> "ExpectationTable":
    return ExpectationTable(path, owner)


class ExpectationTable:
    """The entries of one file. ``owner`` is the device of the plug-in that supplied it, if any."""

    shared_folder: ClassVar[Path | None] = None
    """Where the workers of one run leave each other what they have parsed."""

    def __init__(self, path: str, owner: str = "") -> None:
        self.path, self._owner = path, owner
        self._header, self._rows, self._indexes = self._load()
        self._unpacked: dict[int, Expectation] = {}
        self.device: str = owner or self._header.get("device", "").strip().casefold()

    def also_runs(self, device: str) -> list[str]:
        """Return the device types whose own tests ``device`` has opted in to."""
        names = as_list(self._header.get("also_runs")) if device == self.device else []
        return [name.strip().casefold() for name in names]

    def entries(self, device: str) -> Iterator[Expectation]:
        return filter(None, (self._entry(place, device) for place in range(len(self._rows))))

    def entries_for(self, test: TestIdentity, device: str) -> list[Expectation]:
        places: set[int] = set()
        for op in ("", *test.ops):
            if index := self._indexes.get(op):
                places.update(_look_up(index, test.names))
        entries = (self._entry(place, device) for place in sorted(places))
        return [entry for entry in entries if entry and entry.allows(test)]

    def place_of(self, entry: Expectation) -> str:
        """Return ``"file:line"``."""
        return f"{self.path}:{file_format.line_of(*self._layout, entry.kind, entry.number)}"

    @functools.cached_property
    def _layout(self) -> tuple[str, dict[str, list[file_format.Block]]]:
        text = read_text(Path(self.path))
        return text, file_format.blocks_of(text)

    def _entry(self, place: int, device: str) -> Expectation | None:
        if (entry := self._unpacked.get(place)) is None:
            kind, number, packed = self._rows[place]
            entry = self._unpacked[place] = Expectation(
                self.path, kind, number, marshal.loads(packed)
            )
        own = entry.fields.get("device", self.device).strip().casefold()
        return entry if own == device and self._owner in ("", device) else None

    def _load(self) -> Any:
        if self.shared_folder is None:
            return self._build()
        key = hashlib.sha256(repr((self.path, self._owner)).encode()).hexdigest()
        shared = self.shared_folder / f"{key}.table"
        with contextlib.suppress(FileNotFoundError):
            return marshal.loads(shared.read_bytes())
        built = self._build()
        with contextlib.suppress(WriteError):  # The next worker will parse the file again.
            write_atomically(shared, marshal.dumps(built))
        return built

    def _build(self) -> Any:
        document = parse(read_text(Path(self.path)), self.path, needs_device=not self._owner)
        rows: list[tuple[str, int, bytes]] = []
        indexes: dict[str, _Index] = {}
        for kind in KINDS:
            for number, fields in enumerate(document.pop(kind, ())):
                tests, ops = as_list(fields.get("test", "*")), as_list(fields.get("op"))
                is_by_op = ops and min(len(tests), len(ops)) == 1 and "*" not in "".join(ops)
                for op in ops if is_by_op else [""]:
                    _add(indexes.setdefault(op.strip(), ({}, {})), tests, len(rows))
                # Packed, so that loading makes no objects for entries that are never looked at.
                rows.append((kind, number, marshal.dumps(fields)))
        return document, rows, indexes


def _add(index: _Index, patterns: list[str], place: int) -> None:
    by_name, by_gram = index
    for pattern in map(str.strip, patterns):
        if "*" in pattern:
            by_gram.setdefault(_rarest_gram(pattern, by_gram), []).append((pattern, place))
        else:
            by_name.setdefault(pattern, []).append(place)


def _look_up(index: _Index, names: frozenset[str]) -> Iterator[int]:
    by_name, by_gram = index
    for name in names:
        yield from by_name.get(name, ())
    if by_gram:
        grams = {name[at : at + _GRAM] for name in names for at in range(len(name) - _GRAM + 1)}
        for gram in by_gram.keys() & {"", *grams}:
            for pattern, place in by_gram[gram]:
                if any(matches(pattern, name) for name in names):
                    yield place


def _rarest_gram(pattern: str, by_gram: Mapping[str, Sized]) -> str:
    """Pick a few letters that every name which fits the pattern has, and few other patterns use."""
    rarest, least = "", 2**62
    for part in pieces_of(pattern):
        for at in range(len(part) - _GRAM, -1, -1):
            gram = part[at : at + _GRAM]
            if (uses := len(by_gram.get(gram, ()))) == 0:
                return gram
            if uses < least:
                rarest, least = gram, uses
    return rarest
