"""An expectations file, indexed so that a test finds its entries among tens of thousands."""

import contextlib
import functools
import hashlib
import marshal
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from devtest.atomic import write_atomically
from devtest.expectations import layout
from devtest.expectations.entries import KINDS, Candidate, Entry, listed
from devtest.expectations.reading import parse, read_text

_GRAM = 6
_Places = dict[str, list[int]]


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
        self._header, self._rows, self._by_name, self._by_gram, self._general = self._load()
        self.device: str = owner or self._header.get("device", "").strip().casefold()

    def also_runs(self, device: str) -> list[str]:
        """Return the device types whose own tests ``device`` has opted in to."""
        names = listed(self._header.get("also_runs")) if device == self.device else []
        return [name.strip().casefold() for name in names]

    def entries(self, device: str) -> Iterator[Entry]:
        return filter(None, (self._entry(place, device) for place in range(len(self._rows))))

    def entries_for(self, test: Candidate, device: str) -> list[Entry]:
        names = test.names()
        keys, places = (*names, *test.ops), set(self._general)
        for key in keys:
            places.update(self._by_name.get(key, ()))
        if by_gram := self._by_gram:
            grams = {key[at : at + _GRAM] for key in keys for at in range(len(key) - _GRAM + 1)}
            for gram in by_gram.keys() & grams:
                places.update(by_gram[gram])
        entries = (self._entry(place, device) for place in sorted(places))
        return [entry for entry in entries if entry and entry.concerns(test, names)]

    def place_of(self, entry: Entry) -> str:
        """Return ``"file:line"``."""
        return f"{self.path}:{layout.line_of(*self._layout, entry.kind, entry.number)}"

    @functools.cached_property
    def _layout(self) -> tuple[str, dict[str, list[layout.Block]]]:
        text = read_text(Path(self.path))
        return text, layout.blocks_of(text)

    def _entry(self, place: int, device: str) -> Entry | None:
        kind, number, fields = self._rows[place]
        fields = marshal.loads(fields)
        own = fields.get("device", self.device).strip().casefold()
        if own == device and self._owner in ("", device):
            return Entry(self.path, kind, number, fields)
        return None

    def _load(self) -> Any:
        if self.shared_folder is None:
            return self._build()
        key = hashlib.sha256(repr((self.path, self._owner)).encode()).hexdigest()
        shared = self.shared_folder / f"{key}.table"
        with contextlib.suppress(FileNotFoundError):
            return marshal.loads(shared.read_bytes())
        write_atomically(shared, marshal.dumps(built := self._build()))
        return built

    def _build(self) -> Any:
        document = parse(read_text(Path(self.path)), self.path, needs_device=not self._owner)
        rows: list[tuple[str, int, bytes]] = []
        by_name: _Places = {}
        by_gram: _Places = {}
        general = []
        for kind in KINDS:
            for number, fields in enumerate(document.pop(kind, ())):
                place = len(rows)
                # Packed, so that loading makes no objects for entries that are never looked at.
                rows.append((kind, number, marshal.dumps(fields)))
                for pattern in listed(fields.get("test", fields.get("op", "*"))):
                    if "*" not in pattern:
                        by_name.setdefault(pattern.strip(), []).append(place)
                    elif gram := _rarest_gram(pattern.strip(), by_gram):
                        by_gram.setdefault(gram, []).append(place)
                    elif "op" in fields and not any("*" in op for op in listed(fields["op"])):
                        for op in listed(fields["op"]):
                            by_name.setdefault(op.strip(), []).append(place)
                    else:
                        general.append(place)
        return document, rows, by_name, by_gram, general


def _rarest_gram(pattern: str, by_gram: _Places) -> str | None:
    """Pick a few letters that every name which fits the pattern has, and few other patterns use."""
    rarest, least = None, 2**62
    for part in pattern.split("*"):
        for at in range(len(part) - _GRAM, -1, -1):
            gram = part[at : at + _GRAM]
            if (uses := len(by_gram.get(gram, ()))) == 0:
                return gram
            if uses < least:
                rarest, least = gram, uses
    return rarest
