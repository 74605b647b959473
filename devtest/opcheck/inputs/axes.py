"""Finding the axes of a sample, and resizing it along them.

An axis is a set of dims and int arguments that must be resized together. Positions with equal sizes
are the candidates, and the axes are the smallest sets of them that the reference allows to grow. So
the query and key lengths of an attention become separate axes, even if a sample has them equal.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.operator import InvalidInput

_SizeChanges = list[tuple[int, int]]
"""Each size that changes, as ``(old, new)``."""

_MAX_SUBSETS = 80
_MAX_ELEMENTS = 2**26

# Finding the axes


class AxisMember(NamedTuple):
    """A position whose size is ``times * n + plus`` when its axis has the size n."""

    position: SizePosition
    times: int = 1
    plus: int = 0


class SizeAxis(NamedTuple):
    """Positions that are resized together."""

    members: tuple[AxisMember, ...]
    size: int
    """Its size in the sample."""
    step: int = 1
    """Valid sizes are multiples of this, as the channels of a grouped convolution are."""

    def round_up(self, size: int) -> int:
        """Return the smallest valid size that is at least ``size``."""
        return -(-size // self.step) * self.step

    def member_sizes(self, size: int) -> dict[SizePosition, int]:
        return {each.position: each.times * size + each.plus for each in self.members}

    def resize(self, sample: SampleProfile, size: int) -> OpCall:
        """Return the sample with only this axis resized."""
        return resize(sample, self.member_sizes(size), torch.Generator().manual_seed(0))


def find_axes(sample: SampleProfile) -> list[SizeAxis]:
    """Find the axes by growing sets of dims, and asking whether the input is still valid."""
    by_size: dict[int, list[SizePosition]] = defaultdict(list)
    for position, size in sample.sizes.items():
        if position[1] is not None and size > 0:
            by_size[size].append(position)
    axes: list[SizeAxis] = []
    for size in sorted(by_size):
        # Sizes of 1 are tried all together first: a reference would broadcast one that grew alone.
        smallest_first = size > 1 and sample.op.can_reject_inputs
        for subset in _subsets(by_size[size], smallest_first):
            is_unassigned = len(_unassigned(subset, axes)) == len(subset)
            if is_unassigned and (axis := _try_axis(sample, [*map(AxisMember, subset)], size)):
                axes.append(axis)
    # The remaining dims may be tied to a larger size, such as 2 * n or n + 1.
    for size in sorted(by_size):
        if rest := [*map(AxisMember, _unassigned(by_size[size], axes))]:
            for related in _related_members(by_size, size, axes):
                if axis := _try_axis(sample, rest + related, size):
                    axes.append(axis)
                    break
    return axes


def _unassigned(positions: Sequence[SizePosition], axes: Sequence[SizeAxis]) -> list[SizePosition]:
    assigned = {member.position for axis in axes for member in axis.members}
    return [position for position in positions if position not in assigned]


def _subsets(group: list[SizePosition], smallest_first: bool) -> list[Sequence[SizePosition]]:
    counts = range(1, len(group)) if smallest_first else range(len(group) - 1, 0, -1)
    proper = itertools.chain.from_iterable(itertools.combinations(group, n) for n in counts)
    subsets = list(itertools.islice(proper, _MAX_SUBSETS))
    return [*subsets, group] if smallest_first else [group, *subsets]


def _related_members(
    by_size: dict[int, list[SizePosition]], size: int, axes: list[SizeAxis]
) -> Iterator[list[AxisMember]]:
    """Yield each group of positions of size ``k * size`` or ``size + 1``, then all together."""
    candidates = []
    for other, positions in sorted(by_size.items()):
        times, plus = (1, 1) if other == size + 1 else (other // size, 0)
        free = _unassigned(positions, axes)
        if other > size and times * size + plus == other and free:
            candidates.append([AxisMember(position, times, plus) for position in free])
    yield from candidates
    if len(candidates) > 1:
        yield [member for members in candidates for member in members]


def _try_axis(sample: SampleProfile, dims: list[AxisMember], size: int) -> SizeAxis | None:
    """Return an axis of these dims, if they can grow together.

    Int arguments may have to grow too. The first attempt includes those that equal a dim in every
    sample, the second none, and the third those that equal a dim in this sample.
    """
    ints = [(slot, n) for (slot, dim), n in sample.sizes.items() if dim is None and n > 1]
    equal = [(slot, dim) for slot, n in ints for dim in dims if sample.sizes[dim.position] == n]
    always = [(slot, dim) for slot, dim in equal if _always_equal(sample, slot, dim.position)]
    choices = (
        tuple({slot: dim._replace(position=(slot, None)) for slot, dim in pairs}.values())
        for pairs in (always, [], equal)
    )
    for int_members in dict.fromkeys(choices):
        axis = SizeAxis((*dims, *int_members), size)
        if _accepts(sample, axis, 3 if size == 1 else 2 * size):
            steps = (step for step in range(1, size) if size % step == 0)
            # The axis can grow, so an access out of bounds is a bug and not a refusal.
            valid = (n for n in steps if _accepts(sample, axis, size + n, may_fault=True))
            step = next(valid, size)
            return axis._replace(step=step)
    return None


def _always_equal(sample: SampleProfile, int_slot: int, position: SizePosition) -> bool:
    slot, dim = position
    assert dim is not None
    from_end = dim - sample.call.data[slot].dim()
    return all(
        -from_end <= call.data[slot].dim()
        and call.data[slot].shape[from_end] == call.leaves[int_slot]
        for call in sample.siblings
    )


def _accepts(sample: SampleProfile, axis: SizeAxis, size: int, may_fault: bool = False) -> bool:
    try:
        call = axis.resize(sample, size)
    except InvalidInput:
        return False
    return sample.op.accepts(call) or (may_fault and sample.op.is_stopped_by_sanitizer(call))


# Resizing


def resize(
    sample: SampleProfile, sizes: Mapping[SizePosition, int], generator: torch.Generator
) -> OpCall:
    """Return the sample with new sizes for some dims and int arguments, and valid indices."""
    resized = [(old, new) for at, new in sizes.items() if (old := sample.sizes[at]) != new]
    changes: dict[int, Any] = {slot: size for (slot, dim), size in sizes.items() if dim is None}
    for slot, arg in sample.call.tensors.items():
        values = arg.values
        shape = tuple(sizes.get((slot, dim), size) for dim, size in enumerate(values.shape))
        if math.prod(shape) > _MAX_ELEMENTS:
            raise InvalidInput("it would be too large")
        if shape != values.shape:
            values = sample.distributions[slot].draw(shape, generator)
        if not arg.is_inexact and values.dtype is not torch.bool and values.numel():
            values = _fit_integers(sample, slot, values.long(), resized, generator).to(values.dtype)
        changes[slot] = arg.with_values(values)
    return sample.call.with_leaves(changes)


def _fit_segments(
    sample: SampleProfile, slot: int, count: int, resized: _SizeChanges, generator: torch.Generator
) -> torch.Tensor | None:
    """Return ``count`` new offsets or segment lengths, or None if the tensor needs neither."""
    original, new_size = sample.call.data[slot].long(), dict(resized)
    largest, total = int(original.max()), int(original.sum())
    is_offsets = sample.distributions[slot].is_sorted and largest in sample.sizes.values()
    spans_the_size = original[0] == 0 and original[-1] == largest
    if is_offsets and spans_the_size and (largest in new_size or count != len(original)):
        return _random_offsets(count, new_size.get(largest, largest), generator)
    if original.min() >= 0 and all(_sums_to_a_size(each, slot) for each in sample.siblings):
        return _random_offsets(count + 1, new_size.get(total, total), generator).diff()
    return None


def _fit_integers(
    sample: SampleProfile,
    slot: int,
    values: torch.Tensor,
    resized: _SizeChanges,
    generator: torch.Generator,
) -> torch.Tensor:
    """Adapt a tensor of offsets, segment lengths or indices to the new sizes.

    Indices stay below their bound or, if it is unknown, below every size that shrank.
    """
    distribution, original = sample.distributions[slot], sample.call.data[slot]
    if not original.numel() or (not resized and values.shape == original.shape):
        return values
    largest, bound = int(original.long().max()), sample.index_bounds.get(slot)
    if bound is None and original.dim() == 1:
        segments = _fit_segments(sample, slot, len(values), resized, generator)
        if segments is not None:
            return segments
    if bound is None:
        # A length may equal the size that it refers to. An index stays below it.
        limits = [new + (old == largest) for old, new in resized if old >= largest and new < old]
        limit = min([*limits, largest + 1])
        if values.shape == original.shape and limit > largest:
            return values
    else:
        limit = min((new for old, new in resized if old == bound), default=bound)
    limit = min(limit, torch.iinfo(distribution.dtype).max)
    lowest = max(min(int(distribution.pool.min()), limit - 1), 0) if bound is None else 0
    if limit <= lowest:
        raise InvalidInput("an index would have nothing to point at")
    if distribution.is_distinct:
        if values.numel() <= limit - lowest:
            fresh = torch.randperm(limit - lowest, generator=generator, device="cpu")
            return distribution.conform(fresh[: values.numel()].view(values.shape) + lowest)
        if original.numel() == largest + 1 or not sample.op.can_reject_inputs:
            raise InvalidInput("the samples' indices are all different")
    if bound is None:
        fresh = lowest + (values - lowest) % (limit - lowest)
    else:
        fresh = torch.randint(limit, values.shape, generator=generator, device="cpu")
    return distribution.conform(torch.where(values < 0, values, fresh))  # Negatives are sentinels.


def _sums_to_a_size(call: OpCall, slot: int) -> bool:
    """Return whether a tensor's elements add up to a dim of another, as segment lengths do."""
    total = int(call.data[slot].long().sum())
    return any(total in x.shape for other, x in call.data.items() if other != slot)


def _random_offsets(count: int, total: int, generator: torch.Generator) -> torch.Tensor:
    """Return ``count`` ascending offsets from 0 to ``total``. Some segments may be empty."""
    if count < 2 and total:
        raise InvalidInput("there would be no segment for the elements")
    offsets = torch.randint(total + 1, (count,), generator=generator, device="cpu").sort().values
    offsets[0], offsets[-1] = 0, total
    return offsets
