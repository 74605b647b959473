"""Running a grid under the sanitizer, and again in reverse if that can show a race."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from devtest._base import settings
from devtest._base.simulation_errors import SanitizerError
from devtest.sim.triton import reports
from devtest.sim.triton.builder import builder
from devtest.sim.triton.memory import GlobalMemory, TooManyAccesses
from devtest.sim.triton.pointers import RegionTable
from devtest.sim.triton.program_races import ShadowedStorage, Writes
from devtest.sim.triton.programs import Deadlock, ProgramScheduler

_LANES_PER_ACCESS = 4096  # An access to this many lanes takes about as long as its fixed cost.


class SanitizedRun:
    """One execution of a launch.

    Args:
        body: Runs the current program.
        make_scheduler: Gets whether the order is reversed, and returns the programs.
        regions: The launch's tensors.
    """

    def __init__(
        self,
        body: Callable[[], object],
        make_scheduler: Callable[[bool], ProgramScheduler],
        regions: RegionTable,
    ) -> None:
        self._body, self._make_scheduler, self._regions = body, make_scheduler, regions
        self._mode = settings.triton_sanitizer_mode()
        self._warned: set[str] = set()

    def execute(self) -> int:
        """Return a measure of the work that it took, which is the same on every machine."""
        first = self._memory(is_reversed=False, access_limit=math.inf)
        self._run(first)
        if first.needs_other_order():
            self._compare_with_reverse_order(first)
        lanes = sum(
            (region.reads.size + region.writes.size) // region.item_size
            for region in self._regions.by_tag.values()
        )
        return first.access_count + lanes // _LANES_PER_ACCESS

    def _memory(self, is_reversed: bool, access_limit: float) -> GlobalMemory:
        programs, finds_races = self._make_scheduler(is_reversed), self._mode != "off"
        return GlobalMemory(self._regions, programs, self._report, finds_races, access_limit)

    def _run(self, memory: GlobalMemory) -> None:
        builder.memory = memory
        try:
            memory.programs.run(self._body, memory.before_switch)
        finally:
            del builder.memory

    def _report(self, error: SanitizerError) -> None:
        if self._mode == "error":
            raise error
        if self._mode == "warn" and (heading := str(error).partition("\n")[0]) not in self._warned:
            self._warned.add(heading)
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def _compare_with_reverse_order(self, first: GlobalMemory) -> None:
        """Report the suspects if the result changes. Memory keeps the result of the first run."""
        # A GPU starts programs in order, and a kernel may rely on that when it waits. In reverse it
        # can then take quadratic time, or never end, which says nothing about races.
        second = self._memory(is_reversed=True, access_limit=4 * first.access_count + 2000)
        assert first.races and second.races
        forward = [storage.undo() for storage in first.written_storages()]
        failure, has_ended = None, False
        try:
            self._run(second)
            has_ended = True
        except TooManyAccesses:
            pass
        except SanitizerError as error:
            failure = None if isinstance(error.__cause__, Deadlock) else error
        finally:
            backward = [storage.undo() for storage in second.written_storages()]
            is_different = has_ended and _results_differ(forward, backward, first.races.has_atomics)
            for writes in forward:
                writes.redo()
        suspects = list((first.races.suspects or second.races.suspects).values())
        if suspects and (is_different or failure):
            self._report(reports.race(first.programs, suspects))
        elif failure:
            raise failure


def _results_differ(first: list[Writes], second: list[Writes], allows_rounding: bool) -> bool:
    """Compare the writes of two runs, while memory has its original values."""
    by_storage: dict[tuple[int, int], list[list[Writes]]] = {}
    for number, run in enumerate((first, second)):
        for writes in run:
            key = writes.storage.address, writes.storage.array.itemsize
            by_storage.setdefault(key, [[], []])[number].append(writes)
    for runs in by_storage.values():
        every = runs[0] + runs[1]
        storage = max((writes.storage for writes in every), key=lambda each: each.array.size)
        positions = every[0].positions
        for writes in every[1:]:
            if not np.array_equal(positions, writes.positions):
                positions = np.union1d(positions, writes.positions)
        results = storage.array[positions], storage.array[positions]
        for result, run in zip(results, runs, strict=True):
            for writes in run:
                result[np.searchsorted(positions, writes.positions)] = writes.values
        if _values_differ(storage, *results, allows_rounding):
            return True
    return False


def _values_differ(
    storage: ShadowedStorage, first: np.ndarray, second: np.ndarray, allows_rounding: bool
) -> bool:
    """Return whether values differ, by more than another order of additions would make them."""
    is_different = storage.differ(first, second)
    if not (allows_rounding and storage.dtype.is_floating() and is_different.any()):
        return bool(is_different.any())
    x, y = (storage.numbers(each[is_different]).astype(np.float64) for each in (first, second))
    # A sum that cancels is small, but its error is that of the other sums.
    tolerance = np.abs(x).max() * 2.0 ** -(storage.dtype.fp_mantissa_width * 2 // 3)
    return not (np.isfinite(tolerance) and (np.abs(x - y) <= tolerance).all())
