"""A kernel's loads, stores and atomics, each checked before it touches memory."""

import collections
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from devtest._base.simulation_errors import SanitizerError
from devtest.sim.triton import reports
from devtest.sim.triton.floats import numpy_dtype
from devtest.sim.triton.pointers import Region, RegionTable, tag_of
from devtest.sim.triton.program_races import RaceDetector, ShadowedStorage, Where, positions_of
from devtest.sim.triton.programs import Activity, Deadlock, LoopHistory, ProgramScheduler
from devtest.sim.triton.reports import ATOMIC, LOAD, STORE

Mask = np.ndarray | slice | None
"""The active lanes of a block. None stands for all."""
Part = tuple[Region, ShadowedStorage, Any, Where]
"""The share of one region in an access: which of the active lanes, and their positions."""

_ALL_LANES = slice(None)
_UNSIGNED = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}


class TooManyAccesses(Exception):
    """A repetition has taken much longer than the first run."""


class GlobalMemory:
    """The memory that one run of a grid sees. Pointers are arrays of tagged addresses.

    Args:
        regions: The tensors.
        programs: The programs that access them.
        report: Gets each finding. If it returns, a lane outside its storage is left out.
        finds_races: Whether to keep the records for ``races``.
        access_limit: For a grid that has run before, how many accesses it may make.
    """

    def __init__(
        self,
        regions: RegionTable,
        programs: ProgramScheduler,
        report: Callable[[SanitizerError], None],
        finds_races: bool,
        access_limit: float = math.inf,
    ) -> None:
        self.regions, self.programs, self.report = regions, programs, report
        self.races = RaceDetector(programs) if finds_races else None
        self._access_limit, self.is_repetition = access_limit, access_limit < math.inf
        self.storages: dict[tuple[int, int, int], ShadowedStorage] = {}
        self.version = 0
        """It changes whenever memory may have."""
        self.access_count = 0
        self._poll_count = self._last_address = 0
        self._was_atomic_masked = True

    def load(
        self, pointers: np.ndarray, mask: Mask, other: Any, dtype: tl.dtype, is_volatile: bool
    ) -> np.ndarray:
        element = numpy_dtype(dtype)
        active = _select(pointers, mask)
        parts = self._locate(active, element.itemsize, LOAD)
        self._poll_count += is_volatile
        loaded = None
        for region, storage, lanes, where in parts:
            if self.races:
                self.races.load(storage, region, where, is_volatile)
            if lanes is not _ALL_LANES:
                loaded = np.zeros(active.size, storage.array.dtype) if loaded is None else loaded
                loaded[lanes] = storage.array[where]
            elif isinstance(where, slice):
                loaded = storage.array[where].copy()
            else:
                loaded = storage.array.take(where)
        loaded = np.zeros(active.size, element) if loaded is None else loaded.view(element)
        return _spread(loaded, pointers.shape, mask, other)

    def store(self, pointers: np.ndarray, mask: Mask, values: np.ndarray, dtype: tl.dtype) -> None:
        width = values.itemsize
        bits = _select(values.view(_UNSIGNED[width]), mask)
        for region, storage, lanes, where in self._locate(_select(pointers, mask), width, STORE):
            self.version += 1
            stored = bits[lanes]
            if self.races:
                storage.start_writing(dtype)
                self.races.store(storage, region, where, stored)
            storage.array[where] = stored
            if self.races and not isinstance(where, slice):
                self._check_repeated_lanes(region, storage, where, stored)

    def atomic(
        self,
        pointers: np.ndarray,
        mask: Mask,
        operation: Callable[..., np.ndarray],
        operands: list[np.ndarray],
        dtype: tl.dtype,
        flags: int,
        is_compare_and_swap: bool,
    ) -> np.ndarray:
        """Call ``operation(array, positions, *operands)``, which returns the old values."""
        element, active = numpy_dtype(dtype), _select(pointers, mask)
        operands = [_select(np.broadcast_to(each, pointers.shape), mask) for each in operands]
        old = np.zeros(active.size, element)
        kind = ATOMIC if operands else LOAD
        for region, storage, lanes, where in self._locate(active, element.itemsize, kind):
            if self.races:
                storage.start_writing(dtype)
                self.races.atomic(storage, region, where, flags, is_compare_and_swap)
            array, positions = storage.array.view(element), positions_of(where)
            before = array[positions].tobytes()
            old[lanes] = operation(array, positions, *(each[lanes] for each in operands))
            self.version += array[positions].tobytes() != before
        self._poll_count += 1
        self._was_atomic_masked = not active.size
        return _spread(old, pointers.shape, mask, 0)

    def discard_atomic_result(self) -> None:
        if not self._was_atomic_masked:
            self.programs.current.ignore_last_acquire()

    # Bounds

    def _locate(self, pointers: np.ndarray, width: int, kind: str) -> list[Part]:
        """Check the pointers of the active lanes, and return where they point."""
        self.programs.stop_if_cancelled()
        self.access_count += 1
        if self.access_count > self._access_limit:
            raise TooManyAccesses
        if not (count := pointers.size):
            return []
        low = self._last_address = pointers.item(0)
        high = pointers.item(-1)
        region = self.regions.by_tag.get(tag_of(low))
        if region and high - low == (count - 1) * width and _is_consecutive(pointers, width):
            start, misalignment = divmod(low - region.base, width)
            if not (misalignment or region.is_outside(low, count * width)):
                where = slice(start, start + count)
                return [self._part(region, _ALL_LANES, where, low, high, width, kind)]
        elif region:
            low, high = int(pointers.min()), int(pointers.max())
            is_inside = region.start <= low and high + width <= region.end
            if is_inside and not (region.gaps and region.is_outside(pointers, width).any()):
                offsets = (pointers - region.base).view(np.int64)
                if not np.bitwise_or.reduce(offsets) % width:
                    offsets >>= width.bit_length() - 1
                    return [self._part(region, _ALL_LANES, offsets, low, high, width, kind)]
        return self._locate_each_region(pointers, width, kind)

    def _locate_each_region(self, pointers: np.ndarray, width: int, kind: str) -> list[Part]:
        """Handle an access that uses several tensors, or that is out of bounds."""
        pointers, parts = self.regions.with_tags(pointers), []
        tags = tag_of(pointers)
        for tag in np.unique(tags).tolist():
            lanes = np.flatnonzero(tags == tag)
            own = pointers[lanes]
            if (region := self.regions.by_tag.get(tag)) is None:
                self.report(reports.wild_pointer(self.programs, kind, int(own[0])))
                continue
            offsets = (own - region.base).view(np.int64)
            if (is_outside := region.is_outside(own, width)).any():
                outside = offsets[is_outside]
                self.report(reports.out_of_bounds(self.programs, kind, region, outside, own.size))
            if (is_misaligned := offsets % width != 0).any():
                offset = int(offsets[is_misaligned][0])
                self.report(reports.misaligned(self.programs, kind, region, offset, width))
            is_safe = (offsets >= 0) & (offsets <= region.capacity - width) & ~is_misaligned
            if is_safe.any():
                low, high = int(own[is_safe].min()), int(own[is_safe].max())
                where = offsets[is_safe] // width
                parts.append(self._part(region, lanes[is_safe], where, low, high, width, kind))
        return parts

    def _part(
        self, region: Region, lanes: Any, where: Any, low: int, high: int, width: int, kind: str
    ) -> Part:
        extent = region.reads if kind is LOAD else region.writes
        extent.is_atomic &= kind is ATOMIC
        extent.size += high + width - low if isinstance(where, slice) else where.size * width
        extent.low, extent.high = min(extent.low, low), max(extent.high, high + width)
        key = region.address, region.capacity, width
        if (storage := self.storages.get(key)) is None:
            storage = self.storages[key] = ShadowedStorage(region, width)
        return region, storage, lanes, where

    # Races

    def _check_repeated_lanes(
        self, region: Region, storage: ShadowedStorage, where: np.ndarray, stored: np.ndarray
    ) -> None:
        """Report two lanes of one store that put different values at one address."""
        kept = storage.array.take(where)
        if (kept != stored).any() and (lanes := np.flatnonzero(storage.differ(kept, stored))).size:
            values = storage.numbers(np.array([stored[lanes[0]], kept[lanes[0]]]))
            offset = int(where[lanes[0]]) * stored.itemsize
            self.report(reports.repeated_lanes(self.programs, region, offset, values))

    def before_switch(self) -> None:
        if self.races and (conflict := self.races.before_switch()):
            self.report(reports.race(self.programs, [conflict]))

    def written_storages(self) -> list[ShadowedStorage]:
        return [storage for storage in self.storages.values() if storage.dtype is not None]

    def needs_other_order(self) -> bool:
        """Return whether running the programs in reverse could show a race."""
        if not self.races or self.programs.grid == (1, 1, 1):
            return False
        written = self.written_storages()
        if max(collections.Counter(each.address for each in written).values(), default=0) > 1:
            return False  # Stores of different widths to one storage cannot be undone.
        is_incomplete = any(each.has_unrecorded_loads for each in written)
        return bool(self.races.suspects) or self.races.relied_on_atomics or is_incomplete

    # Waiting for other programs

    def watch_loop(self, frame: types.FrameType, continues: bool) -> None:
        """Let other programs run if a ``while`` loop seems to wait for one of them."""
        self.programs.stop_if_cancelled()
        loops, loop = self.programs.current.loops, (frame.f_code, frame.f_lineno)
        activity = Activity(self.access_count, self._poll_count, self.version, self._last_address)
        if not continues:
            loops.pop(loop, None)
        elif (history := loops.get(loop)) is None:
            loops[loop] = LoopHistory(activity)
        elif history.should_wait(activity, lambda: _fingerprint(tuple(frame.f_locals.values()))):
            self.wait(history.is_stuck)

    def wait(self, is_stuck: bool) -> None:
        try:
            self.programs.wait(self.version, is_stuck)
        except Deadlock as deadlock:
            raise reports.deadlock(self.programs) from deadlock


def _select(array: np.ndarray, mask: Mask) -> np.ndarray:
    return array.reshape(-1) if mask is None else array[mask]


def _spread(values: np.ndarray, shape: Any, mask: Mask, other: Any) -> np.ndarray:
    """Undo ``_select``, with ``other`` in the inactive lanes."""
    if mask is None:
        return values.reshape(shape)
    result = np.empty(shape, values.dtype)
    result[...] = other
    result[mask] = values
    return result


def _is_consecutive(pointers: np.ndarray, width: int) -> bool:
    return pointers.size <= 2 or not np.count_nonzero(pointers[1:] - pointers[:-1] != width)


def _fingerprint(value: Any) -> Any:
    """Return something that is equal for two values of a variable only if they are the same."""
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    if isinstance(value, tl.core.base_value):
        data = getattr(getattr(value, "handle", None), "data", None)
        return id(value) if data is None else data.tobytes()
    return repr(value)
