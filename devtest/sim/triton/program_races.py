"""Finding accesses by two programs of one launch whose order decides the result.

For each element of a storage that the launch writes, arrays hold the stamps of the last store, load
and atomic. Two stores that leave different values are a race for certain. Any other conflict is
only a suspect, since a kernel may discard what it loads. ``sanitizer`` then runs the programs again
in the opposite order, and reports the suspects if the results differ.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from devtest.sim.dispatch import CallSite
from devtest.sim.triton import reports
from devtest.sim.triton.floats import decode, numpy_dtype
from devtest.sim.triton.ordering import ACQUIRE, RELEASE, SyncEvent
from devtest.sim.triton.pointers import Region
from devtest.sim.triton.programs import ProgramScheduler
from devtest.sim.triton.reports import ATOMIC, CAS, LOAD, STORE, Access, Conflict

Where = slice | np.ndarray
"""The positions in a storage of the lanes of one access."""

_MAX_PENDING = 256
_MAX_SYNC_LANES = 256  # Atomics on larger blocks accumulate results, and are not used as locks.
_ONLY_ATOMICS = -1


class ShadowedStorage:
    """A storage as an array of unsigned integers of one width, and the accesses to each element."""

    def __init__(self, region: Region, width: int) -> None:
        self.address, self.array = region.address, region.storage_as(np.dtype(f"u{width}"))
        self.dtype: Any = None
        """The type that was last written, or None while nothing has been."""
        self.has_unrecorded_loads = False
        self.stamps: dict[str, np.ndarray] = {}

    def start_writing(self, dtype: tl.dtype) -> None:
        if self.dtype is None:
            # The system provides the pages of these arrays only when they are touched.
            self.original = np.empty_like(self.array)
            self.stamps_of(STORE)
        self.dtype = dtype

    def stamps_of(self, kind: str) -> np.ndarray:
        if kind not in self.stamps:
            self.stamps[kind] = np.zeros(self.array.size, np.int32)
        return self.stamps[kind]

    def save_original(self, where: Where, writers: np.ndarray, is_fresh: bool) -> None:
        old = self.array[where]
        self.original[where] = old if is_fresh else np.where(writers, self.original[where], old)

    def undo(self) -> "Writes":
        """Restore the original values, and return what was written."""
        positions = np.flatnonzero(self.stamps[STORE])
        writes = Writes(self, positions, self.array[positions])
        self.array[positions] = self.original[positions]
        return writes

    def numbers(self, bits: np.ndarray) -> np.ndarray:
        return decode(bits.view(numpy_dtype(self.dtype)), self.dtype)

    def differ(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        x, y = self.numbers(first), self.numbers(second)
        is_different: np.ndarray = (x != y) & ((x == x) | (y == y))
        return is_different


class Writes(NamedTuple):
    """The final values of the elements of a storage that a run has written."""

    storage: ShadowedStorage
    positions: np.ndarray
    values: np.ndarray

    def redo(self) -> None:
        self.storage.array[self.positions] = self.values


class _Overwrite(NamedTuple):
    """A store that has changed what other programs stored."""

    storage: ShadowedStorage
    access: Access
    positions: np.ndarray
    old_values: np.ndarray
    old_stamps: np.ndarray


class RaceDetector:
    """The accesses of one run of a grid. Tell it of each access before memory changes."""

    def __init__(self, programs: ProgramScheduler) -> None:
        self.suspects: dict[CallSite, Conflict] = {}
        self.has_atomics = False
        self.relied_on_atomics = False
        """Whether atomics have ordered a conflict, which they may not do in another run."""
        self._programs, self._stamps = programs, itertools.count(1)
        self._accesses: dict[int, Access] = {}
        self._sync_events: dict[int, SyncEvent] = {}
        self._switched_at = 0
        # A program's own loads and atomics would hide those of others, so they are entered late.
        self._pending: list[tuple[ShadowedStorage, Where, Access]] = []
        self._overwrites: list[_Overwrite] = []

    def _new_access(self, kind: str, region: Region) -> Access:
        return Access(next(self._stamps), self._programs.current, kind, reports.site(), region)

    def load(self, storage: ShadowedStorage, region: Region, where: Where, volatile: bool) -> None:
        access = self._new_access(LOAD, region)
        if storage.dtype is not None:
            if not volatile:
                self._look_for_suspect(storage, where, access, ATOMIC)
            self._look_for_suspect(storage, where, access, STORE)
        if volatile:
            self._synchronize(storage, where, access, ACQUIRE)
        else:
            self._add_pending(storage, where, access)

    def store(
        self, storage: ShadowedStorage, region: Region, where: Where, values: np.ndarray
    ) -> None:
        access = self._new_access(STORE, region)
        self._accesses[access.stamp] = access
        self._look_for_suspect(storage, where, access, LOAD, values)
        self._look_for_suspect(storage, where, access, ATOMIC)
        self._look_for_suspect(storage, where, access, CAS)
        writers, stamps = storage.stamps[STORE][where], access.stamp
        is_fresh = not np.count_nonzero(writers)
        storage.save_original(where, writers, is_fresh)
        if not is_fresh and (is_foreign := (writers > 0) & (writers < self._switched_at)).any():
            old = storage.array[where]
            changes = storage.differ(old, values)
            if (lanes := self._unordered(writers, is_foreign & changes)).size:
                positions = positions_of(where)[lanes]
                self._overwrites.append(
                    _Overwrite(storage, access, positions, old[lanes], writers[lanes])
                )
            # Storing the same value again is harmless, and must not hide the first store.
            stamps = np.where(is_foreign & ~changes, writers, stamps)  # type: ignore[assignment]
        storage.stamps[STORE][where] = stamps
        if values.size == 1 and storage.dtype.is_int():  # It may set a flag, or release a lock.
            self._synchronize(storage, where, access, RELEASE)

    def atomic(
        self, storage: ShadowedStorage, region: Region, where: Where, flags: int, is_cas: bool
    ) -> None:
        access, self.has_atomics = self._new_access(CAS if is_cas else ATOMIC, region), True
        writers = storage.stamps[STORE][where]
        if np.count_nonzero(writers) < writers.size:
            storage.save_original(where, writers, is_fresh=False)
            storage.stamps[STORE][where] = np.where(writers, writers, _ONLY_ATOMICS)
        self._look_for_suspect(storage, where, access, STORE)
        if not is_cas:  # Lock-free code loads a value, and lets the swap find out if it was stale.
            self._look_for_suspect(storage, where, access, LOAD)
        self._add_pending(storage, where, access)
        self._synchronize(storage, where, access, flags)

    def _synchronize(
        self, storage: ShadowedStorage, where: Where, access: Access, flags: int
    ) -> None:
        positions, events = positions_of(where), self._sync_events
        addresses = []
        may_be_flags = storage.dtype is None or storage.dtype.is_int()
        if positions.size <= (_MAX_SYNC_LANES if may_be_flags else 1):
            addresses = [storage.address + n * storage.array.itemsize for n in positions.tolist()]
        earlier = {events[address] for address in addresses if address in events}
        event = access.program.add_event(access.stamp, flags, list(earlier))
        if flags & RELEASE:
            events.update(dict.fromkeys(addresses, event))

    def _look_for_suspect(
        self,
        storage: ShadowedStorage,
        where: Where,
        access: Access,
        other_kind: str,
        new_values: np.ndarray | None = None,
    ) -> None:
        if (shadow := storage.stamps.get(other_kind)) is None:
            return
        stamps = shadow[where]
        if not np.count_nonzero(stamps) or access.site in self.suspects:
            return
        candidates = (stamps > 0) & (stamps < self._switched_at)
        if not candidates.any():
            return
        # A write that changes nothing makes no difference to a load.
        if access.kind == LOAD:
            candidates &= storage.differ(storage.original[where], storage.array[where])
        elif other_kind == LOAD and new_values is not None:
            candidates &= storage.differ(storage.array[where], new_values)
        if (lanes := self._unordered(stamps, candidates)).size:
            earlier, position = self._accesses[stamps[lanes[0]]], positions_of(where)[lanes[0]]
            offset = int(position) * storage.array.itemsize
            self.suspects[access.site] = Conflict(earlier, access, offset)

    def _unordered(self, stamps: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the lanes, among the candidates, whose access need not come before this one."""
        lanes, program = np.flatnonzero(candidates), self._programs.current
        unordered = [
            stamp
            for stamp in set(stamps[lanes].tolist())
            if not program.comes_after(self._accesses[stamp].program, stamp)
        ]
        self.relied_on_atomics |= bool(lanes.size and not unordered)
        return lanes[np.isin(stamps[lanes], unordered)] if unordered else lanes[:0]

    def _add_pending(self, storage: ShadowedStorage, where: Where, access: Access) -> None:
        self._pending.append((storage, where, access))
        if len(self._pending) > _MAX_PENDING:
            self._enter_pending()

    def _enter_pending(self) -> None:
        for storage, where, access in self._pending:
            if storage.dtype is None:  # Most such storages are never written.
                storage.has_unrecorded_loads = True
            else:
                storage.stamps_of(access.kind)[where] = access.stamp
                self._accesses[access.stamp] = access
        self._pending.clear()

    def before_switch(self) -> Conflict | None:
        """End the current program's turn. Return a race between its stores and another's."""
        self._enter_pending()
        self._switched_at = next(self._stamps)
        overwrites, self._overwrites = self._overwrites, []
        for overwrite in overwrites:
            storage, access, positions, old_values, _ = overwrite
            final = storage.array[positions]
            if (lanes := np.flatnonzero(storage.differ(old_values, final))).size:
                values = storage.numbers(np.array([old_values[lanes[0]], final[lanes[0]]]))
                return self._conflict_at(overwrite, lanes[0])._replace(values=tuple(values))
            # Two programs may do the same work, with the same intermediate values.
            self.suspects.setdefault(access.site, self._conflict_at(overwrite, 0))
        return None

    def _conflict_at(self, overwrite: _Overwrite, lane: int) -> Conflict:
        offset = int(overwrite.positions[lane]) * overwrite.storage.array.itemsize
        return Conflict(self._accesses[overwrite.old_stamps[lane]], overwrite.access, offset)


def positions_of(where: Where) -> np.ndarray:
    return np.arange(where.start, where.stop) if isinstance(where, slice) else where
