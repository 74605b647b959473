"""The size sweep: growing inputs past the limits of blocks, grids and 32-bit integers.

The cost of a large input is not known in advance. So inputs are arranged in series of growing size,
and the sweep always runs the step that it predicts to be cheapest, until its budget is spent.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from devtest.compare.tolerance import is_inexact
from devtest.opcheck import work
from devtest.opcheck.findings import OpReportBuilder
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import DerivedInput, ValueChange, Variation
from devtest.opcheck.work import Cost
from devtest.sim.triton.workload import workload
from devtest.tensors.edge_cases import LARGE_LAST_ELEMENT, PADDED_MASKS, SCALED_DOWN, TIED

# Just past a block of 1,024 threads, a tile of 4,096 or 16,384, and a grid of 65,535.
_LENGTHS = (259, 1031, 4099, 16411, 70001)
_DEEP_LENGTHS = (280_001, 2**20 + 7, 2**22 + 15, 2**24 + 43)
_AXIS_GROWTH = 4
_SQUARE_SIDES = (35, 67, 139, 295, 601)
_MAX_SQUARE_ELEMENTS = 2**20
# Past int16, past the integers that float32 represents exactly, and past int32.
_INTEGER_SHIFTS = (2**7, 2**11, 2**15, 2**18, 2**21, 2**24 + 1, 2**27, 2**31)

# At a scale of 1, in the unit of `work`.
_STEP_WORK = 2e6
_TOTAL_WORK = 7e6
_FIRST_SHARE, _NARROW_SHARE, _MULTI_AXIS_SHARE, _REMAINING_SHARE = 0.8, 0.4, 0.2, 0.1
_MAX_BYTES = 2**25


@dataclasses.dataclass(eq=False)
class SizeSeries:
    """Inputs of growing size. Each is run only if the one before was cheap."""

    name: str
    steps: Sequence[DerivedInput]
    growth: float | None
    """The least factor between the sizes of two steps. None means that the cost must not grow."""
    axis: int | None = None
    """The number of the axis that grows, if only one does."""
    costs: list[Cost] = dataclasses.field(default_factory=list)
    """The cost of each step that has run."""

    def next_cost(self) -> Cost:
        """Predict the cost of the next step from the last two, since it may grow quadratically."""
        costs = self.costs
        if not costs:
            first = self.steps[0]
            return Cost(interpreted=first.sample.forward_work.predict(first.sizes))
        if len(costs) == len(self.steps):
            return Cost(math.inf)
        if self.growth is None:
            return costs[-1] if costs[-1].work < 2 * costs[0].work else Cost(math.inf)
        if len(costs) == 1:
            return Cost(*(part * self.growth for part in costs[0]))
        # A part that was too small to see may be quadratic.
        pairs = zip(costs[-1], costs[-2], strict=True)
        cost = Cost(*(now * max(now / old if old else self.growth**2, 1) for now, old in pairs))
        return cost._replace(checks=max(cost.checks, costs[-1].checks * self.growth))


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
    # Where rows are expensive, the other axes go first, and have only one row.
    rows = {n: sample.axes[n].round_up(1) for n in sample.few_rows}
    for number, axis in sorted(enumerate(sample.axes), key=lambda item: item[0] in rows):
        slot, dim = axis.members[0].position
        sizes = (sample.fit_sizes(rows | {number: axis.round_up(length)}, 0) for length in lengths)
        steps = [DerivedInput(sample, sizes=each, values=values) for each in sizes]
        yield SizeSeries(f"dim {dim} of {sample.call.names[slot]}", steps, _AXIS_GROWTH, number)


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


def _variants_at_size(series: SizeSeries, step: DerivedInput, index: int) -> Iterator[DerivedInput]:
    """Yield the other inputs that are worth running at the size of a series' step ``index``."""
    if index in (1, 2) and (step.values or not step.order):
        yield step.replace(order=1, positive_cotangent=bool(step.values))
    slots = step.sample.unstructured_floats
    masks = [slot for slot, x in step.sample.call.argument_data.items() if x.dtype is torch.bool]
    if index == 1 and step.sizes and masks and not step.sample.op.is_torchs_own:
        yield from (step.replace(values=ValueChange(name, (masks[0],))) for name in PADDED_MASKS)
    has_indices = any(y.dtype in (torch.int32, torch.int64) for y in step.sample.outputs)
    if index in (1, 2) and step.sizes and slots and has_indices and step.sample.op.torch_reference:
        yield step.replace(values=ValueChange(TIED, slots))
    if index == 0 and step.values and len(slots) > 1 and step.sample.op.torch_reference:
        # A recurrence keeps its state for long only if its decay is small.
        yield from (step.replace(values=ValueChange(SCALED_DOWN, (slot,))) for slot in slots[:3])
    if index in (1, 2, 3) and series.axis is not None and not step.order and slots:
        # Large values overflow a sum that is stored in 16 bits, though their mean would fit.
        name = "large and negative" if step.values else LARGE_LAST_ELEMENT
        yield step.replace(values=ValueChange(name, slots[:1]))


def _by_priority(all_series: Sequence[SizeSeries]) -> list[list[SizeSeries]]:
    """Split the series into the three groups that show the most bugs, and the rest.

    Those are the single axes of the first sample, the single axes of the first 16-bit sample, and
    several axes at once.
    """
    samples = [series.steps[0].sample for series in all_series]
    narrow_sample = next((sample for sample in samples if sample.dtype.itemsize == 2), None)
    groups: list[list[SizeSeries]] = [[], [], [], []]
    first, narrow, multi_axis, rest = groups
    for series, sample in zip(all_series, samples, strict=True):
        if series.axis is None:
            (multi_axis if series.steps[0].sizes else rest).append(series)
        elif sample is samples[0]:
            first.append(series)
        else:
            (narrow if sample is narrow_sample else rest).append(series)
    return groups


@dataclasses.dataclass(frozen=True)
class SizeSweep:
    """Runs the steps of several series within a budget of work."""

    check: Callable[[DerivedInput], bool]
    """Returns whether an input ran and passed. A series ends at the first that does not."""
    builder: OpReportBuilder
    scale: float
    """A factor on the limits for one step and for all of them."""

    def run(self, all_series: Iterable[SizeSeries], order: int, has_priorities: bool) -> None:
        """Run the series, and report the greatest size that each reached.

        With ``has_priorities``, each group of ``_by_priority`` has a budget of its own.
        """
        if not has_priorities:
            self._run_cheapest_first(all_series, order, 1)
            return
        first, first_narrow, multi_axis, rest = _by_priority(list(all_series))
        self._run_cheapest_first(first, order, _FIRST_SHARE, starts_all=True)
        for series in first:
            self._try_launch_limits(series)
        self._run_cheapest_first(first_narrow, order, _NARROW_SHARE)
        self._run_cheapest_first(multi_axis, order, _MULTI_AXIS_SHARE)
        self._run_cheapest_first(rest, order, _REMAINING_SHARE)
        self._try_float16_range(rest, first)

    def _try_float16_range(self, rest: list[SizeSeries], first: list[SizeSeries]) -> None:
        """Go straight to a length at which a sum overflows float16, if that has proved cheap."""
        last = len(_LENGTHS) - 1
        cheap = {x.name for x in first if len(x.costs) > last and not x.costs[last].interpreted}
        for series in rest:
            is_left = series.name in cheap and len(series.costs) <= last < len(series.steps)
            if is_left and series.steps[last].sample.dtype is torch.float16:
                self.check(series.steps[last])

    def _run_cheapest_first(
        self, group: Iterable[SizeSeries], order: int, share: float, starts_all: bool = False
    ) -> None:
        """First steps go first. With ``starts_all``, they are taken whatever they cost."""
        active, budget = list(group), self.scale * share * _TOTAL_WORK
        end = self.builder.work + budget
        while active:
            series = min(active, key=lambda each: (bool(each.costs), each.next_cost().work))
            cost, is_owed = series.next_cost(), starts_all and not series.costs
            room = min(end - self.builder.work, budget if series.costs else budget / 3)
            is_affordable = cost.interpreted < room and self._affords(cost)
            if not ((is_owed or is_affordable) and self._take_step(series, order)):
                active.remove(series)

    def _affords(self, cost: Cost) -> bool:
        has_room = cost.memory <= max(self.scale, 1) * _MAX_BYTES
        return has_room and cost.work <= self.scale * _STEP_WORK

    def _take_step(self, series: SizeSeries, order: int) -> bool:
        index, builder = len(series.costs), self.builder
        step = series.steps[index].replace(order=order)
        before, accesses, comparisons = builder.work, workload.total, builder.comparisons
        if not self.check(step):
            self._try_round_size(series, step)
            series.steps = series.steps[:index]
            if builder.report.accepted and not index and series.axis is not None:
                reason = "its first step was refused, or shows an accepted finding"
                builder.note_unchecked(f"long sizes of {series.name}", reason, warns=True)
            return False
        interpreted = work.PER_INTERPRETED_ACCESS * (workload.total - accesses)
        cost, op = Cost(), step.sample.op
        if index + 1 < len(series.steps) and (step.scalars or not op.is_torchs_own):
            cost = work.measure(op, step.build(), runs_operator=not interpreted)
        checks = builder.work - before - interpreted
        series.costs.append(cost := cost._replace(checks=checks, interpreted=interpreted))
        builder.work += int(2 * (cost.lines + cost.arithmetic))
        if builder.comparisons > comparisons:
            self._record_length(series, step)
        elif step.sizes and not step.values:
            reason = f"the reference gives only NaN or infinities, as on {step.build()}"
            builder.note_unchecked("some long inputs", reason, warns=True)
        for variant in _variants_at_size(series, step, index):
            if variant.order and interpreted:
                needed = cost.work + step.sample.backward_work.predict(step.sizes)
            else:
                needed = (5 if index else 2) * cost.work
            if needed < self.scale * _STEP_WORK:
                self.check(variant)
        return True

    def _record_length(self, series: SizeSeries, step: DerivedInput) -> None:
        if step.sizes:
            longest = self.builder.report.longest
            longest[series.name] = max(longest.get(series.name, 0), *step.sizes.values())

    def _try_round_size(self, series: SizeSeries, step: DerivedInput) -> None:
        """Try the power of two below a refused step, since it may be the kernel's limit."""
        if (number := series.axis) is not None and not step.sample.op.is_torchs_own:
            size = step.sample.axes[number].round_up(1 << (step.sizes[number] - 1).bit_length() - 1)
            if size < step.sizes[number] and self.check(
                step := step.replace(sizes={**step.sizes, number: size})
            ):
                self._record_length(series, step)

    def _try_launch_limits(self, series: SizeSeries) -> None:
        """Check only the grid of a step that would take the interpreter too long."""
        if series.axis is None or not 0 < len(series.costs) < len(_LENGTHS) <= len(series.steps):
            return
        if not series.costs[-1].interpreted:
            return
        costs = [each._replace(interpreted=0) for each in series.costs]
        rest = dataclasses.replace(series, costs=costs)
        while len(costs) < len(_LENGTHS):
            costs.append(rest.next_cost())
        if self._affords(costs[-1]._replace(checks=0)):
            with workload.limiting_programs(0):
                self.check(series.steps[len(_LENGTHS) - 1])
