"""Find the entries of an expectations file that apply to a test.

A vendor's file may have tens of thousands of entries, and every worker needs it. So the entries
are indexed by operator and test name, and the workers of a run share one parsed copy.
"""

import contextlib
import dataclasses
import functools
import hashlib
import marshal
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import settings
from devtest._base.fileio import WriteError, write_atomically
from devtest.expectations import disabled_names, file_format
from devtest.expectations.file_format import ANY_DEVICE, as_list

ExpectationKey = tuple[str, str, int]
"""Identifies an entry: its file, its kind and its number."""


SIMULATED_CUDA = "simulated_cuda"
_NOT_PRIVATEUSE1 = {"", "cpu", "cuda", SIMULATED_CUDA, "mps", "xpu", "hpu", "mtia", "lazy", "meta"}


def device_in_entries(device: str, simulation: str) -> str:
    """Return the ``device`` of the entries for a test. Simulated CUDA has entries of its own."""
    return SIMULATED_CUDA if simulation and device == "cuda" else device


class TestIdentity(NamedTuple):
    """Every name, file, operator and dtype by which an entry may refer to one test."""

    names: frozenset[str]
    files: frozenset[str]
    ops: frozenset[str]
    dtypes: frozenset[str]
    generated: tuple[str, str] = ("", "")
    """The names of its class and its method, as they are run."""


def _spellings(name: str, privateuse1: str) -> set[str]:
    """Return ``TestFooNPU`` and ``TestFooPRIVATEUSE1`` for either, since torch generates both."""
    cls, dot, test = name.partition(".")
    suffixes = (privateuse1.upper(), "PRIVATEUSE1") if privateuse1 else ()
    stem = next((cls.removesuffix(each) for each in suffixes if cls.endswith(each)), None)
    return {name} if stem is None else {stem + each + dot + test for each in suffixes}


def qualified_names(classes: Collection[str], tests: Collection[str]) -> frozenset[str]:
    """Return each class name, each test name, and each ``Class.test``."""
    return frozenset([*classes, *tests, *(f"{cls}.{test}" for cls in classes for test in tests)])


@functools.lru_cache(maxsize=1024)
def path_suffixes(file: str) -> frozenset[str]:
    """Return ``c.py``, ``b/c.py`` and so on, for a file ``/a/b/c.py``."""
    parts = Path(file).absolute().as_posix().split("/")
    return frozenset("/".join(parts[at:]) for at in range(len(parts)))


def escape_pattern(name: str) -> str:
    """Return the pattern that matches this name and no other."""
    return name.replace("*", r"\*")


def matches(pattern: str, name: str) -> bool:
    """Match with ``*`` as the only wildcard, since test names may contain ``[`` and ``?``."""
    first, *rest = _split_at_wildcards(pattern)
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


def _split_at_wildcards(pattern: str) -> list[str]:
    if r"\*" not in pattern:
        return pattern.split("*")
    return [piece.replace(r"\*", "*") for piece in re.split(r"(?<!\\)\*", pattern)]


class _Condition:
    """A list of patterns of which one must match. Those without wildcards are kept in a set."""

    def __init__(self, patterns: list[str]) -> None:
        pieces = {pattern: _split_at_wildcards(pattern) for pattern in map(str.strip, patterns)}
        self._globs = [pattern for pattern in pieces if len(pieces[pattern]) > 1]
        self._literals = {parts[0] for parts in pieces.values() if len(parts) == 1}

    def matches(self, names: Collection[str]) -> bool:
        return not self._literals.isdisjoint(names) or any(
            matches(glob, name) for glob in self._globs for name in names
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Expectation:
    """One validated entry: a ``[[skip]]``, an ``[[xfail]]`` or a ``[[tolerance]]``."""

    path: str
    kind: str
    number: int
    """Its index among the file's entries of this kind."""
    fields: file_format.Fields

    @property
    def key(self) -> ExpectationKey:
        return self.path, self.kind, self.number

    @property
    def reason(self) -> str:
        return str(self.fields["reason"]).strip()

    @property
    def samples(self) -> list[int]:
        return as_list(self.fields.get("sample"))

    def applies_to(self, test: TestIdentity) -> bool:
        """Check every condition except ``test`` and ``device``, which the table has checked."""
        conditions = self._conditions
        for key, names in (("op", test.ops), ("dtype", test.dtypes), ("file", test.files)):
            if key in conditions and not conditions[key].matches(names):
                return False
        return not ("unless" in conditions and conditions["unless"].matches(test.names))

    @functools.cached_property
    def _conditions(self) -> dict[str, _Condition]:
        values = {key: as_list(self.fields.get(key)) for key in ("op", "dtype", "file", "unless")}
        values["dtype"] = list(map(file_format.canonical_dtype, values["dtype"]))
        return {key: _Condition(patterns) for key, patterns in values.items() if patterns}


def load_table(path: str, owner: str = "") -> "ExpectationTable":
    """Return the table of a file. It is read again only if the file has changed."""
    try:
        status = os.stat(path)
    except OSError:
        return ExpectationTable(path, owner)  # This raises an error that explains the problem.
    return _cached_table(path, owner, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=8)
def _cached_table(path: str, owner: str, file_version: object) -> "ExpectationTable":
    return ExpectationTable(path, owner)


class ExpectationTable:
    """The entries of one file.

    Args:
        path: The file.
        owner: The device type whose plug-in supplied the file, if any. Entries for other devices
            are then ignored.
    """

    def __init__(self, path: str, owner: str = "") -> None:
        self.path, self._owner = path, owner
        self._header, self._rows, self._indexes, self._disabled = self._load()
        self._entries: dict[int, Expectation] = {}
        self.device: str = owner or self._header.get("device", "").strip().casefold()

    def also_runs(self, device: str) -> list[str]:
        """Return the device types whose tests and dtypes the file enables for ``device``."""
        names = as_list(self._header.get("also_runs")) if device == self.device else []
        return [name.strip().casefold() for name in names]

    def entries(self, device: str) -> Iterator[Expectation]:
        """Yield all entries for a device type."""
        return filter(None, (self._entry(row, device) for row in range(len(self._rows))))

    def entries_for(self, test: TestIdentity, device: str) -> list[Expectation]:
        """Return the entries that apply to a test on a device type, which is ``""`` for none."""
        if privateuse1 := "" if device in _NOT_PRIVATEUSE1 else device:
            names = (each for name in test.names for each in _spellings(name, privateuse1))
            test = test._replace(names=frozenset(names))
        rows = set(self._rows_that_disable(test, device, privateuse1))
        for op in ("", *test.ops):
            if index := self._indexes.get(op):
                rows.update(_search_index(index, test.names))
        entries = (self._entry(row, device) for row in sorted(rows))
        return [entry for entry in entries if entry and entry.applies_to(test)]

    def _rows_that_disable(
        self, test: TestIdentity, device: str, privateuse1: str
    ) -> Iterator[int]:
        cls, method = test.generated
        accelerator = "cuda" if device in ("cuda", SIMULATED_CUDA) else privateuse1
        for name in disabled_names.names_for(method, accelerator):
            for prefix, row in self._disabled.get(name, ()):
                if any(each.startswith(prefix) for each in _spellings(cls, privateuse1)):
                    yield row

    def _entry(self, row: int, device: str) -> Expectation | None:
        """Return the entry in a row, or None if it is for another device."""
        if (entry := self._entries.get(row)) is None:
            kind, number, packed = self._rows[row]
            entry = self._entries[row] = Expectation(self.path, kind, number, marshal.loads(packed))
        entry_device = entry.fields.get("device", self.device).strip().casefold()
        return (
            entry if entry_device in (device, ANY_DEVICE) and self._owner in ("", device) else None
        )

    def _load(self) -> Any:
        """Return what ``_build`` does, from the shared folder if another worker has built it."""
        if (folder := settings.run_config().shared_folder) is None:
            return self._build()
        digest = hashlib.sha256(repr((self.path, self._owner)).encode()).hexdigest()
        cache = Path(folder, f"{digest}.table")
        with contextlib.suppress(FileNotFoundError):
            return marshal.loads(cache.read_bytes())
        built = self._build()
        with contextlib.suppress(WriteError):  # The next worker will parse the file again.
            write_atomically(cache, marshal.dumps(built))
        return built

    def _build(self) -> Any:
        """Return the file's header, a row for each entry, an index for each operator, and one more.

        The index under ``""`` has the entries that are not for particular operators. The last has
        those with ``disabled``: for each test's name, the start of its class's name and the row.
        """
        text = file_format.read_text(Path(self.path))
        document = file_format.parse(text, self.path, needs_device=not self._owner)
        rows: list[tuple[str, int, bytes]] = []
        indexes: dict[str, _Index] = {}
        disabled: dict[str, list[tuple[str, int]]] = {}
        for kind in file_format.KINDS:
            for number, fields in enumerate(document.pop(kind, ())):
                names = as_list(fields.get("disabled"))
                for test, cls in filter(None, map(disabled_names.split_name, names)):
                    disabled.setdefault(test, []).append((cls, len(rows)))
                tests = [] if names else as_list(fields.get("test", "*"))
                ops = as_list(fields.get("op"))
                # Many tests times many operators would make the indexes too large.
                is_by_op = ops and min(len(tests), len(ops)) == 1 and "*" not in "".join(ops)
                for op in ops if is_by_op else [""]:
                    _add_to_index(indexes.setdefault(op.strip(), ({}, {})), tests, len(rows))
                # Kept as bytes, so that a worker creates no objects for entries that it never uses.
                rows.append((kind, number, marshal.dumps(fields)))
        return document, rows, indexes, disabled


_NGRAM_LENGTH = 6
_Index = tuple[dict[str, list[int]], dict[str, list[tuple[str, int]]]]
"""Rows by exact test name, and ``(pattern, row)`` pairs by an n-gram of the pattern.

A name can match a pattern only if it contains that n-gram, so few patterns have to be tried.
Patterns too short to have one are under ``""``. It is plain data, so that marshal can store it.
"""


def _add_to_index(index: _Index, patterns: list[str], row: int) -> None:
    by_name, by_ngram = index
    for pattern in map(str.strip, patterns):
        if "*" in pattern:
            by_ngram.setdefault(_rarest_ngram(pattern, by_ngram), []).append((pattern, row))
        else:
            by_name.setdefault(pattern, []).append(row)


def _search_index(index: _Index, names: frozenset[str]) -> Iterator[int]:
    by_name, by_ngram = index
    for name in names:
        yield from by_name.get(name, ())
    if by_ngram:
        n = _NGRAM_LENGTH
        ngrams = {name[at : at + n] for name in names for at in range(len(name) - n + 1)}
        for ngram in by_ngram.keys() & {"", *ngrams}:
            for pattern, row in by_ngram[ngram]:
                if any(matches(pattern, name) for name in names):
                    yield row


def _rarest_ngram(pattern: str, by_ngram: Mapping[str, Sized]) -> str:
    """Return the pattern's n-gram under which the fewest other patterns are indexed."""
    rarest, fewest = "", 2**62
    for part in _split_at_wildcards(pattern):
        for at in range(len(part) - _NGRAM_LENGTH, -1, -1):
            ngram = part[at : at + _NGRAM_LENGTH]
            if (count := len(by_ngram.get(ngram, ()))) == 0:
                return ngram
            if count < fewest:
                rarest, fewest = ngram, count
    return rarest
