"""An expectations file, indexed so that a test finds its entries among tens of thousands."""

import contextlib
import functools
import hashlib
import marshal
import os
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, ClassVar

from devtest._base.fileio import WriteError, write_atomically
from devtest.expectations import layout
from devtest.expectations.entries import KINDS, Candidate, Entry, listed, matches, pieces_of
from devtest.expectations.reading import parse, read_text

_GRAM = 6
_Index = tuple[dict[str, list[int]], dict[str, list[tuple[str, int]]]]
"""The rows for one operator, or for any: by their tests' names, and by letters of a pattern."""


def table_at(path: str, owner: str = "") -> "Table":
    """Return the file's table, which is read only once for as long as the file stays the same."""
    try:
        status = os.stat(path)
    except OSError:
        return Table(path, owner)  # It says what is wrong.
    return _remembered(path, owner, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=8)
def _remembered(path: str, owner: str, stamp: object) -> "Table":
    return Table(path, owner)


class Table:
    """The entries of one file. ``owner`` is the device of the plug-in that supplied it, if any."""

    shared_folder: ClassVar[Path | None] = None
    """Where the workers of one run leave each other what they have parsed."""

    def __init__(self, path: str, owner: str = "") -> None:
        self.path, self._owner = path, owner
        self._header, self._rows, self._indexes = self._load()
        self._unpacked: dict[int, Entry] = {}
        self.device: str = owner or self._header.get("device", "").strip().casefold()

    def also_runs(self, device: str) -> list[str]:
        """Return the device types whose own tests ``device`` has opted in to."""
        names = listed(self._header.get("also_runs")) if device == self.device else []
        return [name.strip().casefold() for name in names]

    def entries(self, device: str) -> Iterator[Entry]:
        return filter(None, (self._entry(place, device) for place in range(len(self._rows))))

    def entries_for(self, test: Candidate, device: str) -> list[Entry]:
        places: set[int] = set()
        for op in ("", *test.ops):
            if index := self._indexes.get(op):
                places.update(_look_up(index, test.names))
        entries = (self._entry(place, device) for place in sorted(places))
        return [entry for entry in entries if entry and entry.allows(test)]

    def place_of(self, entry: Entry) -> str:
        """Return ``"file:line"``."""
        return f"{self.path}:{layout.line_of(*self._layout, entry.kind, entry.number)}"

    @functools.cached_property
    def _layout(self) -> tuple[str, dict[str, list[layout.Block]]]:
        text = read_text(Path(self.path))
        return text, layout.blocks_of(text)

    def _entry(self, place: int, device: str) -> Entry | None:
        if (entry := self._unpacked.get(place)) is None:
            kind, number, packed = self._rows[place]
            entry = self._unpacked[place] = Entry(self.path, kind, number, marshal.loads(packed))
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
                tests, ops = listed(fields.get("test", "*")), listed(fields.get("op"))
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
