"""The size sweep: growing inputs past the limits of blocks, grids and 32-bit integers.

The cost of a large input is not known in advance. So inputs are arranged in series of growing size,
and the sweep always runs the step that it predicts to be cheapest, until its budget is spent.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.inputs.derived import BaseSample, DerivedInput, ValueChange, Variation
from devtest.tensors.edge_cases import LARGE_LAST_ELEMENT

# Just past a block of 1,024 threads, a tile of 4,096 or 16,384, and a grid of 65,535.
_LENGTHS = (259, 1031, 4099, 16411, 70001)
_DEEP_LENGTHS = (280_001, 2**20 + 7, 2**22 + 15, 2**24 + 43)
_SQUARE_SIDES = (35, 67, 139, 295, 601)
_MAX_SQUARE_ELEMENTS = 2**20
# Past int16, past the integers that float32 represents exactly, and past int32.
_INTEGER_SHIFTS = (2**7, 2**11, 2**15, 2**18, 2**21, 2**24 + 1, 2**27, 2**31)

# These are in this thread's CPU time, so that a busy machine checks as much as an idle one.
_STEP_SECONDS = 0.2
_TOTAL_SECONDS = 0.7
_CHEAP_STEP_SECONDS = 0.02
"""If the budget is in CPU time, steps that cost less still run after the total is spent."""
_MAX_INT_STEP_SECONDS = 0.2
"""A series of growing int arguments ends after a step that takes longer than this."""
_SECONDS_PER_ELEMENT = 1e-7


@dataclasses.dataclass
class SizeSeries:
    """Inputs of growing size. Each is run only if the one before was fast."""

    name: str
    steps: Sequence[DerivedInput]
    growth: float | None
    """The least factor between the costs of two steps. None means that the cost must not grow."""
    costs: list[float] = dataclasses.field(default_factory=list)
    """The cost of each step that has run."""

    def next_cost(self) -> float:
        """Predict the cost of the next step from the last two, since it may grow quadratically."""
        costs = self.costs
        if not costs:
            return 0.0
        if len(costs) == len(self.steps):
            return math.inf
        if self.growth is None:
            return costs[-1] if costs[-1] < 2 * costs[0] + 2e-3 else math.inf
        previous = costs[-2] if len(costs) > 1 else costs[-1]
        return costs[-1] * max(self.growth, costs[-1] / max(previous, 1e-6))


def plan_series(
    samples: Sequence[BaseSample], variations: Collection[Variation], depth: int
) -> Iterator[SizeSeries]:
    """Yield the series that grow one axis, then several axes, then int arguments.

    Single axes are grown once for each sample, and once for each 8- or 16-bit dtype.
    """
    if Variation.SIZES in variations:
        chosen: list[BaseSample] = []
        for sample in samples:
            is_new_dtype = all(other.dtype != sample.dtype for other in chosen)
            is_new_sample = all(other.number != sample.number for other in chosen)
            if is_new_sample or (is_new_dtype and sample.dtype.itemsize < 4):
                chosen.append(sample)
                yield from _single_axis_series(sample, depth)
        yield from _multi_axis_series(samples[0])
    if Variation.ARGUMENTS in variations:
        yield from _integer_series(samples[0])


def _single_axis_series(sample: BaseSample, depth: int) -> Iterator[SizeSeries]:
    """Grow one axis at a time, with the others small."""
    lengths = _LENGTHS + (_DEEP_LENGTHS if depth > 1 else ())
    # A 16-bit accumulator stops growing when it adds many values of one sign.
    slots = sample.unstructured_floats
    values = ValueChange("all positive", slots) if sample.dtype.itemsize == 2 and slots else None
    for number, axis in enumerate(sample.axes):
        slot, dim = axis.members[0].position
        sizes = (sample.fit_sizes({number: axis.round_up(length)}, 0) for length in lengths)
        steps = [DerivedInput(sample, sizes=each, values=values) for each in sizes]
        yield SizeSeries(f"dim {dim} of {sample.call.names[slot]}", steps, growth=4)


def _multi_axis_series(sample: BaseSample) -> Iterator[SizeSeries]:
    """Grow all the axes at once, and each pair, to reach code that needs several tiles each way."""
    numbers = tuple(range(len(sample.axes)))
    if len(numbers) < 2:
        return
    for chosen in dict.fromkeys([numbers, *itertools.combinations(numbers[:5], 2)]):
        steps = []
        for side in _SQUARE_SIDES:
            sizes = {n: sample.axes[n].round_up(side + 6 * i) for i, n in enumerate(chosen)}
            sizes = sample.fit_sizes(sizes, 0)
            if sample.count_elements(sizes) <= _MAX_SQUARE_ELEMENTS:
                steps.append(DerivedInput(sample, sizes=sizes))
        if steps:
            yield SizeSeries(f"{len(chosen)} dims at once", steps, growth=2 ** min(len(chosen), 3))


def _integer_series(sample: BaseSample) -> Iterator[SizeSeries]:
    """Increase int arguments, alone and in pairs, so that a range can move without growing."""
    if all(is_inexact(output.dtype) for output in sample.outputs):
        return  # A float that is computed from a huge int is allowed to be inexact.
    call = sample.call
    slots = [slot for slot in sample.free_scalars if (slot, None) in sample.sizes][:4]
    for chosen in (*itertools.combinations(slots, 1), *itertools.combinations(slots, 2)):
        shifted = ({s: call.leaves[s] + shift for s in chosen} for shift in _INTEGER_SHIFTS)
        steps = [DerivedInput(sample, scalars=each) for each in shifted]
        yield SizeSeries(" and ".join(call.names[slot] for slot in chosen), steps, growth=None)


def _variants_at_size(step: DerivedInput, index: int) -> Iterator[DerivedInput]:
    """Yield the other inputs that are worth running at the size of a series' step ``index``."""
    if index in (1, 2) and (step.values or not step.order):
        yield step.replace(order=1, positive_cotangent=bool(step.values))
    slots = step.sample.unstructured_floats
    if index in (1, 2, 3) and step.sizes and not step.order and slots:
        # Large values overflow a sum that is stored in 16 bits, though their mean would fit.
        name = "large and negative" if step.values else LARGE_LAST_ELEMENT
        yield step.replace(values=ValueChange(name, slots[:1]))


@dataclasses.dataclass(frozen=True)
class SizeSweep:
    """Runs the steps of several series within a budget. By default the budget is in CPU time."""

    check: Callable[[DerivedInput], bool]
    """Returns whether an input ran and passed. A series ends at the first that does not."""
    scale: float
    """A factor on the limits for one step and for all of them."""
    count_elements: Callable[[], int] | None = None
    """Returns the work done so far. If given, it replaces the clock, and not even a cheap step runs
    once the budget is spent."""

    def run(self, all_series: Iterable[SizeSeries], order: int) -> dict[str, int]:
        """Run steps, cheapest first, and return the greatest size that each series reached."""
        active, start, is_timed = list(all_series), self._clock(), self.count_elements is None
        longest: dict[str, int] = {}
        while active:
            is_spent = self._clock() - start >= self.scale * _TOTAL_SECONDS
            limit = self.scale * (_CHEAP_STEP_SECONDS if is_spent else _STEP_SECONDS)
            series = min(active, key=SizeSeries.next_cost)
            if (is_spent and not is_timed) or not (predicted := series.next_cost()) <= limit:
                break
            index = len(series.costs)
            step = series.steps[index].replace(order=order)
            if (cost := self._measure(step)) is None:
                active.remove(series)
                continue
            series.costs.append(cost)
            # One pause, such as a garbage collection, must not end a series, so measure again.
            if is_timed and 2 * predicted < cost < _STEP_SECONDS and series.next_cost() > limit:
                series.costs[index] = min(cost, self._measure(step) or cost)
            if step.sizes:
                longest[series.name] = max(longest.get(series.name, 0), *step.sizes.values())
            if 5 * series.costs[index] < limit:
                for variant in _variants_at_size(step, index):
                    self.check(variant)
        return longest

    def _clock(self) -> float:
        count = self.count_elements
        return count() * _SECONDS_PER_ELEMENT if count else time.thread_time()

    def _measure(self, step: DerivedInput) -> float | None:
        """Check an input, and return its cost, or None if it did not run and pass."""
        before, cpu_before = self._clock(), time.thread_time()
        if not self.check(step):
            return None
        # A count of elements does not see a loop whose length is an int argument.
        is_too_slow = step.scalars and time.thread_time() - cpu_before > _MAX_INT_STEP_SECONDS
        return math.inf if is_too_slow else self._clock() - before
