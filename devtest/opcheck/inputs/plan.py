"""The plan: which inputs to derive from a sample. It depends only on the sample and a seed."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from devtest.opcheck.choices import USUAL_CHOICES
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import (
    HUGE_STRIDE,
    SAME_TENSOR,
    DerivedInput,
    LayoutChange,
    ValueChange,
    Variation,
)
from devtest.tensors import edge_cases

# Around the widths of vectors, warps and tiles.
_SIZES = (0, 1, 2, 3, 7, 19, 33, 67, 128, 131)
_ODD_SIZES = (3, 5, 7, 11, 13, 19, 33)
_LONG_ROW = 259
_LONG_ROW_VALUES = ("starting with -inf", edge_cases.SCALED_UP, "far from zero", "ending with NaN")
_RARE_VALUES = (edge_cases.SHIFTED, edge_cases.BETWEEN, edge_cases.ENDING_EARLY)
_PARAMETER_VALUES = ("all negative", "half zeros", *edge_cases.SCALINGS)
_COTANGENT_LAYOUTS = (
    "with gaps",
    "transposed",
    "at a storage offset",
    "expanded from one element",
    "expanded along its first dim",
)
_MAX_RESIZED_ELEMENTS = 2**13
_MAX_SAMPLE_ELEMENTS = 2**15
_MAX_REPEATED_WORK = 1e6
_SIGNED_NAME = re.compile("offset|shift|diag|roll|delta|bias|alpha|exponent")
_ORDER_NAME = re.compile("p|ord|order|norm_type")
_COEFFICIENT_NAME = re.compile(r"alpha|beta|momentum|\w*decay|\w*smoothing")


def backward_variants(given: DerivedInput) -> Iterator[DerivedInput]:
    """Yield a sample with other cotangents, and with each input alone requiring grad."""
    yield given.replace(positive_cotangent=True)
    yield from (given.replace(cotangent_layout=name) for name in _COTANGENT_LAYOUTS)
    if len(given.grad_slots) > 1:
        yield from (given.replace(only_grad_slot=(slot,)) for slot in given.grad_slots)


def with_derivatives(inputs: Iterable[DerivedInput], thorough: bool) -> Iterator[DerivedInput]:
    """Give each input its own seed, and the order to check. A derivative costs many calls."""
    for number, planned in enumerate(inputs):
        values, layout, sample, order = planned.values, planned.layout, planned.sample, 0
        changes_all = values and len(values.slots) >= len(sample.unstructured_floats)
        is_rare = values and values.name in _RARE_VALUES
        is_single = 1 in planned.sizes.values() and not sample.op.is_torchs_own
        is_chosen = (
            changes_all
            or is_rare
            or number % (2 if thorough else 6) == 0
            or (thorough and (planned.scalars or is_single))
        )
        is_unsuited = (
            (values and values.is_non_finite)
            or planned.mixed_dtype
            or (layout and layout.shares_a_tensor)
        )
        # The gradient on constants often cancels to zero, and 16 bits then leave only noise.
        # So it does along a dim of 1, unless a torch reference shows which errors to expect.
        cancels = (values and values.name == "constant") or (
            is_single and not sample.op.torch_reference
        )
        is_noise = cancels and sample.dtype.itemsize < 4
        if is_chosen and not (is_unsuited or is_noise):
            # On extreme values, even a correct second derivative overflows or loses precision.
            is_extreme = values and (values.is_badly_scaled or sample.dtype.itemsize < 4)
            order = 2 if thorough and number % 8 == 0 and not (layout or is_extreme) else 1
        derived = planned.replace(seed=planned.seed + number, order=min(order, 1))
        yield derived
        if order == 2:
            yield derived.replace(order=2)


def has_arguments(sample: BaseSample) -> bool:
    """Return whether a sample has a number or a flag to vary, or a dtype to mix."""
    return bool(sample.call.scalar_slots()) or any(_mixed_dtypes(sample))


class InputPlanner:
    """Chooses the inputs to derive from a sample, with one method for each ``Variation``.

    A change is applied to all the tensors together, and to one random tensor alone. A thorough plan
    changes up to four tensors alone, and tries more sizes and combinations.
    """

    def __init__(self, sample: BaseSample, seed: int, thorough: bool) -> None:
        self._sample, self._rng, self._thorough = sample, random.Random(seed), thorough
        is_large = sample.count_elements({}) > _MAX_SAMPLE_ELEMENTS
        sizes = sample.fit_sizes({}, _MAX_SAMPLE_ELEMENTS) if is_large else sample.few_rows
        self._vary = DerivedInput(sample, seed=seed, sizes=sizes).replace

    def derive(self, variations: Iterable[Variation]) -> Iterator[DerivedInput]:
        for variation in variations:
            yield from getattr(self, variation)()

    def layouts(self) -> Iterator[DerivedInput]:
        sample = self._sample
        for change in self._layout_changes():
            yield self._vary(layout=change)
        for change_in_rank in self._rank_changes():
            if sample.call.rank() + change_in_rank in (4, 5):  # Images and volumes.
                layout = LayoutChange("channels_last", tuple(sample.call.argument_data))
                yield self._vary(rank_change=change_in_rank, layout=layout)
        for pair in itertools.pairwise(self._read_only_floats()):
            yield self._vary(layout=LayoutChange(SAME_TENSOR, pair))

    def sizes(self) -> Iterator[DerivedInput]:
        sample = self._sample
        for number, axis in enumerate(sample.axes):
            wanted = _SIZES if self._thorough else (0, 1, *self._rng.sample(_SIZES[2:], 3))
            for size in sorted(set(map(axis.round_up, wanted)) - {axis.size}):
                sizes = sample.fit_sizes({number: size}, _MAX_RESIZED_ELEMENTS)
                if self._thorough or sample.forward_work.predict(sizes) < _MAX_REPEATED_WORK:
                    yield self._vary(sizes=sizes)
        ones = self._equal_sizes(1)
        counts = [slot for slot in sample.free_scalars if sample.sizes.get((slot, None), 0) > 1]
        yield self._vary(sizes=ones)
        yield self._vary(sizes=ones, scalars=dict.fromkeys(counts, 1))
        for _ in range(3):
            yield self._vary(sizes=self._odd_sizes())
        yield from (self._vary(broadcast=slots) for slots in _batch_changes(sample) if slots)
        for change in self._rank_changes():
            yield self._vary(rank_change=change)
            if change < 0:  # A tensor of lower rank may have to shrink with the dropped dims.
                yield self._vary(rank_change=change, sizes=ones)

    def arguments(self) -> Iterator[DerivedInput]:
        sample = self._sample
        for slot in sample.free_scalars:
            for value in _scalar_alternatives(sample, slot):
                yield self._vary(scalars={slot: value})
                if sample.is_dim(slot):  # The other arguments may fit only a dim of the same size.
                    yield self._vary(scalars={slot: value}, sizes=self._equal_sizes(5))
        yield from self._other_group_sizes()
        for slot, dtype in _mixed_dtypes(sample):
            if sample.op.dtypes is None or dtype in sample.op.dtypes or not dtype.is_floating_point:
                yield self._vary(mixed_dtype=(slot, dtype))

    def _other_group_sizes(self) -> Iterator[DerivedInput]:
        """Change an int that must divide an axis, such as a group size, together with that axis."""
        sample = self._sample
        for slot, (number, axis) in itertools.product(sample.free_scalars, enumerate(sample.axes)):
            if type(value := sample.call.leaves[slot]) is int and 1 < value == axis.step:
                for other in sorted({3, value + 1, value * 3 // 2, 2 * value} - {value}):
                    yield self._vary(scalars={slot: other}, sizes={number: 3 * other})

    def values(self) -> Iterator[DerivedInput]:
        sample, floats = self._sample, self._sample.unstructured_floats
        for change in self._value_changes():
            yield self._vary(values=change)
        # A kernel mishandles non-finite values in its last, partial block only at an odd size.
        if self._thorough and floats:
            for name in edge_cases.NON_FINITE:
                yield self._vary(sizes=self._odd_sizes(), values=ValueChange(name, floats[:1]))
        # An online softmax goes wrong only when a whole block of a row is masked.
        row_dims = [(slot, sample.call.data[slot].dim() - 1) for slot in floats]
        for number, axis in enumerate(sample.axes):
            if slots := tuple(m.position[0] for m in axis.members if m.position in row_dims):
                sizes = sample.fit_sizes({number: axis.round_up(_LONG_ROW)}, _MAX_RESIZED_ELEMENTS)
                for name in _LONG_ROW_VALUES if self._thorough else _LONG_ROW_VALUES[:1]:
                    if name not in edge_cases.FOR_WIDE_DTYPES or sample.dtype.itemsize >= 4:
                        yield self._vary(sizes=sizes, values=ValueChange(name, slots[:1]))

    def combinations(self) -> Iterator[DerivedInput]:
        """Combine changes at random, for bugs that need two, such as an odd size and a flag."""
        rng, sample = self._rng, self._sample
        layouts = [change for change in self._layout_changes() if change.name != HUGE_STRIDE]
        finite = [change for change in self._value_changes() if not change.is_non_finite]
        if sample.op.is_torchs_own:
            # At other sizes or powers, extreme values take some intermediate value out of range.
            finite = [each for each in finite if not (each.is_large or each.is_badly_scaled)]
        for _ in range(24 if self._thorough else 8):
            slots = [slot for slot in sample.free_scalars if rng.random() < 0.5]
            choices = {slot: _scalar_alternatives(sample, slot) for slot in slots}
            yield self._vary(
                sizes=self._odd_sizes(),
                scalars={slot: rng.choice(found) for slot, found in choices.items() if found},
                layout=rng.choice(layouts) if layouts and rng.random() < 0.5 else None,
                values=rng.choice(finite) if finite and rng.random() < 0.4 else None,
                seed=rng.randrange(2**31),
            )

    def _layout_changes(self) -> Iterator[LayoutChange]:
        tensors = list(self._sample.call.argument_data)
        for name in (*edge_cases.LAYOUTS, HUGE_STRIDE):
            # Expanding changes the values too, so it suits only tensors with unconstrained values.
            slots = self._read_only_floats() if name in edge_cases.EXPANSIONS else tensors
            for chosen in self._selections(slots):
                yield LayoutChange(name, chosen)

    def _value_changes(self) -> Iterator[ValueChange]:
        sample = self._sample
        names = [*edge_cases.FINITE, *edge_cases.NON_FINITE]
        if sample.dtype.itemsize >= 4:
            names += edge_cases.FOR_WIDE_DTYPES
            if sample.only_selects and sample.op.reference and not sample.op.is_torchs_own:
                names += edge_cases.HUGE
        for name in names:
            # Non-finite values in several tensors would spread to every output element.
            suits_several = name not in edge_cases.NON_FINITE or name == edge_cases.MOSTLY_MASKED
            for chosen in self._selections(sample.unstructured_floats):
                if len(chosen) == 1 or suits_several:
                    yield ValueChange(name, chosen)
        # Two scores, such as those of attention states that are merged, may both be masked.
        floats, data = sample.unstructured_floats, sample.call.data
        for shape in dict.fromkeys(data[slot].shape for slot in floats):
            if 1 < len(alike := tuple(s for s in floats if data[s].shape == shape)) < len(floats):
                yield ValueChange(edge_cases.MOSTLY_MASKED, alike)
        for slot in sample.call.argument_data:
            yield from (ValueChange(name, (slot,)) for name in _constrained_values(sample, slot))
            for index in _special_indices(sample, slot):
                yield ValueChange(f"with a {index}", (slot,), fill=index)
        state = sample.call.state_slots.values()
        parameters = [s for s, x in sample.call.tensors.items() if s in state and x.required_grad]
        for name in _PARAMETER_VALUES:
            yield from (ValueChange(name, chosen) for chosen in self._selections(parameters))

    def _read_only_floats(self) -> list[int]:
        written = self._sample.op.writable_slots(self._sample.call)
        return [slot for slot in self._sample.unstructured_floats if slot not in written]

    def _selections(self, slots: Sequence[int]) -> list[tuple[int, ...]]:
        """Return all the slots together, and then some of them alone."""
        if len(slots) < 2:
            return [tuple(slots)] if slots else []
        alone = self._rng.sample(slots, min(len(slots), 4 if self._thorough else 1))
        return [tuple(slots), *((slot,) for slot in sorted(alone))]

    def _equal_sizes(self, size: int) -> dict[int, int]:
        return {number: axis.round_up(size) for number, axis in enumerate(self._sample.axes)}

    def _odd_sizes(self) -> dict[int, int]:
        axes = self._sample.axes
        sizes = {n: axis.round_up(self._rng.choice(_ODD_SIZES)) for n, axis in enumerate(axes)}
        if len(rows := self._sample.few_rows) > 1:
            kept = self._rng.choice(list(rows))
            sizes |= {number: size for number, size in rows.items() if number != kept}
        free = set(sizes) if len(sizes) > 1 else set()
        while too_long := free & {*self._sample.axes_to_shrink(sizes, _MAX_RESIZED_ELEMENTS)}:
            number = max(sorted(too_long), key=sizes.__getitem__)
            smaller = axes[number].round_up(sizes[number] // 2 | 1)
            if smaller < sizes[number]:
                sizes[number] = smaller
            else:
                free.remove(number)
        return sizes

    def _rank_changes(self) -> list[int]:
        """Return the changes in rank to try. If all samples have one rank, it may be required."""
        rank, ranks = self._sample.call.rank(), self._sample.sibling_ranks
        wanted = {0, 1, min(ranks) - 1, max(ranks) + 1, 4} if len(ranks) > 1 else set()
        return sorted(other - rank for other in wanted if 0 <= other <= 5 and other != rank)


def _batch_changes(sample: BaseSample) -> Iterator[tuple[int, ...]]:
    """Yield the slots that the batch shares, and then the masks that it could share."""
    shapes = {slot: x.shape for slot, x in sample.call.argument_data.items() if x.dim() >= 3}
    first = next(iter(sample.call.argument_data.values()), torch.empty(())).shape
    if len(first) < 3 or first[0] == 1 or sample.op.is_torchs_own or not sample.op.reference:
        return
    yield tuple(slot for slot, shape in shapes.items() if shape[0] == 1)
    yield tuple(
        slot
        for slot, shape in shapes.items()
        if len(shape) == len(first) and shape[:2] == (first[0], 1) != first[:2]
        if sample.call.data[slot].dtype is torch.bool or "mask" in sample.call.names[slot]
    )


def _constrained_values(sample: BaseSample, slot: int) -> Iterator[str]:
    """Yield the value transforms for a mask, a structured matrix or a tensor of integers."""
    distribution = sample.distributions[slot]
    if slot in sample.offsets:
        # Only a `valid` that reads the offsets can promise that they need not span their dim.
        too_large = sample.call.with_values({slot: sample.call.data[slot] * 2})
        if sample.op.has_exact_domain and not sample.op.in_domain(too_large):
            yield edge_cases.ENDING_EARLY
        return
    if distribution.dtype is torch.bool:
        yield from edge_cases.BOOLS
    elif distribution.dtype.is_floating_point and slot in sample.unstructured_floats:
        if not sample.op.is_torchs_own and distribution.pool.numel():
            if distribution.pool.min() >= 0:
                yield edge_cases.SHIFTED
            if distribution.is_discrete:
                yield edge_cases.BETWEEN
    elif distribution.is_normalized and not sample.op.is_torchs_own:
        yield from ("half zeros", "constant", edge_cases.SCALED_UP)
    elif distribution.is_structured_matrix and not sample.unstructured_floats:
        yield from edge_cases.SCALINGS
    elif not sample.call.tensors[slot].is_inexact and sample.op.can_reject_inputs:
        if sample.op.valid or not (distribution.is_sorted or distribution.is_distinct):
            yield from edge_cases.INTEGERS
        is_packed = distribution.pool.ge(torch.iinfo(distribution.dtype).max // 4).any()
        if is_packed and distribution.dtype.itemsize >= 4 and not sample.op.is_torchs_own:
            yield edge_cases.INVERTED
        if distribution.dtype is sample.dtype and sample.dtype.itemsize >= 4:
            yield from edge_cases.LARGE_INTEGERS
            # Only an elementwise operator is sure not to take such values for sizes or counts.
            shape = sample.call.data[slot].shape
            if all(y.shape == shape and y.dtype is sample.dtype for y in sample.outputs):
                yield edge_cases.PAST_FLOAT32
                if sample.dtype.itemsize == 8:
                    yield edge_cases.PAST_FLOAT64


def _special_indices(sample: BaseSample, slot: int) -> Iterator[int]:
    """Yield the ends of the range of a tensor of indices, and the values that stand for none."""
    call, op, values = sample.call, sample.op, sample.call.data[slot]
    is_index = values.dtype in (torch.int32, torch.int64) and values.dtype is not sample.dtype
    if not (is_index and values.numel() and op.can_reject_inputs) or op.is_torchs_own:
        return
    if slot in sample.offsets or sample.distributions[slot].is_sorted or sample.holds_lengths(slot):
        return
    found = {0, sample.index_bounds.get(slot, 1) - 1}
    found |= {n for s, n in enumerate(call.leaves) if type(n) is int and sample.is_sentinel(s)}
    # Indexing in torch or NumPy accepts -1, so only a `valid` that reads the values can allow it.
    if op.has_exact_domain and not op.in_domain(call.with_values({slot: values * 0 - 2**30})):
        found.add(-1)
    if (
        slot not in sample.index_bounds
        and all(y.shape == values.shape for y in sample.outputs)
        and values.dim() > 1
    ):
        found |= {200, 40_000}  # It is an operand such as a count, which 8 or 16 bits cannot hold.
    yield from sorted(found.difference(values.flatten().tolist()))


def _mixed_dtypes(sample: BaseSample) -> Iterator[tuple[int, torch.dtype]]:
    floats, written = sample.call.inexact_slots(), sample.op.mutated_slots(sample.call)
    floats = [slot for slot in floats if slot in sample.call.argument_data]
    for slot, x in sample.call.argument_data.items():
        if len(floats) > 1 and x.dtype.is_floating_point and slot not in written:
            yield slot, torch.bfloat16 if x.dtype is torch.float32 else torch.float32
        elif x.dtype is torch.int64 and x.dtype is not sample.dtype:
            yield slot, torch.int32


def _scalar_alternatives(sample: BaseSample, slot: int) -> list[Any]:
    """Return other values for one scalar, starting with those that the other samples have."""
    value = sample.call.leaves[slot]
    seen = [x for call in sample.siblings if type(x := call.leaves[slot]) is type(value)]
    found = dict.fromkeys([*seen, *_nearby_scalars(sample, slot, seen)])
    return [other for other in found if other != value]


def _nearby_scalars(sample: BaseSample, slot: int, seen: list[Any]) -> Iterator[Any]:
    value, name, rank = sample.call.leaves[slot], sample.call.names[slot], sample.call.rank()
    choices = sample.op.choices.get(name, ())
    if type(value) is float:
        yield from (float(each) for each in choices if not isinstance(each, str))
    else:
        yield from (each for each in choices if value is None or type(each) is type(value))
    if type(value) is bool:
        yield not value
    elif type(value) is str:
        if value in (usual := USUAL_CHOICES.get(name, ())):
            yield from usual
    elif type(value) is float:
        yield from (value * 0.37, value * 2.5) if value else (0.25,)
        if _COEFFICIENT_NAME.fullmatch(name):  # Kernels often have fast paths for these.
            yield from (0.0, 1.0)
        if 0 < value < 1e-3:  # Only a large epsilon shows whether it is added in the right place.
            yield 0.1
        if value == 2 and _ORDER_NAME.fullmatch(name) and not sample.op.is_torchs_own:
            yield from (1.0, math.inf)
    elif type(value) is int and sample.is_dim(slot):
        yield from range(-rank, rank)
    elif type(value) is int:
        yield from (value + 1, max(value - 1, 1), 2 * value + 3, 1)
        # The size of a filter may have to be odd, and that of a block a power of two.
        if value > 1 and not sample.op.is_torchs_own:
            yield from (value + 2, 2 * value)
        if sample.is_sentinel(slot) and not sample.op.is_torchs_own:
            yield from (0, -1)
        # A reference that slices often accepts an invalid negative value. So try negative values
        # only if `valid` can reject them, or if a sample or the name suggests that they are valid.
        if sample.op.valid or min(seen) <= 0 or _SIGNED_NAME.search(name):
            yield from (0, -1, -value, value - rank, -2 * value - 3)
        if (largest := max(sample.sizes.values(), default=0)) < 2**10:
            yield largest + 1
        if value < 0:  # It may be a sentinel in a tensor of integers, as ignore_index is.
            longs = (x for x in sample.call.data.values() if x.dtype is torch.int64)
            yield from (int(x.max()) for x in longs if x.numel() and x.max() < 2**10)
