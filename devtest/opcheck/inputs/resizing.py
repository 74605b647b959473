"""A sample in other sizes, with its indices and offsets kept valid."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from devtest.opcheck.call import Call
from devtest.opcheck.inputs.sample import Position, Sample
from devtest.opcheck.operator import Invalid

MOST_ELEMENTS = 2**26


def with_sizes(sample: Sample, sizes: Mapping[Position, int], generator: torch.Generator) -> Call:
    """Return the sample with new sizes for some dims and int arguments."""
    moves = [(sample.sizes[position], size) for position, size in sizes.items()]
    moves = [(old, new) for old, new in moves if old != new]
    changes: dict[int, Any] = {slot: size for (slot, dim), size in sizes.items() if dim is None}
    for slot, operand in sample.call.operands():
        values = operand.values
        shape = tuple(sizes.get((slot, dim), size) for dim, size in enumerate(values.shape))
        if math.prod(shape) > MOST_ELEMENTS:
            raise Invalid("it would be too large")
        if shape != values.shape:
            values = sample.contents[slot].draw(shape, generator)
        if not operand.is_inexact and values.dtype is not torch.bool and values.numel():
            values = _indices(sample, slot, values.long(), moves, generator).to(values.dtype)
        changes[slot] = operand.holding(values)
    return sample.call.replacing(changes)


def _indices(
    sample: Sample,
    slot: int,
    values: torch.Tensor,
    moves: list[tuple[int, int]],
    generator: torch.Generator,
) -> torch.Tensor:
    """Fit an integer tensor to the sizes that have moved, any of which it may refer to."""
    contents, original = sample.contents[slot], sample.call.leaves[slot].values.long()
    if not original.numel() or (not moves and values.shape == original.shape):
        return values
    top, moved = int(original.max()), dict(moves)
    if (
        original.dim() == 1
        and top in sample.sizes.values()
        and contents.is_sorted
        and not original[0]
    ):
        is_offsets = original[-1] == top and slot not in sample.bounds
        if is_offsets and (top in moved or len(values) != len(original)):
            return _cuts(len(values), moved.get(top, top), generator)
    total = int(original.sum())
    is_lengths = original.dim() == 1 and original.min() >= 0 and slot not in sample.bounds
    if is_lengths and all(_is_a_size(each, slot) for each in sample.siblings):
        return _cuts(len(values) + 1, moved.get(total, total), generator).diff()

    # A length may equal the size that it refers to. An index stays below it.
    limits = [new + (old == top) for old, new in moves if old >= top and new < old]
    if (bound := sample.bounds.get(slot)) is not None:
        limits = [min((new for old, new in moves if old == bound), default=bound)]
    elif values.shape == original.shape and min(limits, default=top + 1) > top:
        return values
    limit = min(limits if bound else [*limits, top + 1])
    limit = min(limit, torch.iinfo(contents.dtype).max)
    lowest = max(min(int(contents.pool.min()), limit - 1), 0) if bound is None else 0
    if limit <= lowest:
        raise Invalid("an index would have nothing to point at")
    if contents.is_distinct and values.numel() <= limit - lowest:
        fresh = torch.randperm(limit - lowest, generator=generator, device="cpu")[: values.numel()]
        return contents.kept(fresh.view(values.shape) + lowest)
    if contents.is_distinct and (original.numel() == top + 1 or not sample.has_referee):
        raise Invalid("the samples' indices are all different")
    if bound is not None:
        fresh = torch.randint(limit, values.shape, generator=generator, device="cpu")
    else:
        fresh = lowest + (values - lowest) % (limit - lowest)
    return contents.kept(torch.where(values < 0, values, fresh))  # A negative one is a sentinel.


def _is_a_size(call: Call, slot: int) -> bool:
    """Say whether a tensor's elements add up to a dim of another, as the lengths of segments do."""
    total = int(call.leaves[slot].values.long().sum())
    return any(total in x.values.shape for other, x in call.operands() if other != slot)


def _cuts(count: int, total: int, generator: torch.Generator) -> torch.Tensor:
    """Return ``count`` ascending offsets from 0 to ``total``. Some segments may be empty."""
    if count < 2 and total:
        raise Invalid("there would be no segment for the elements")
    cuts = torch.randint(total + 1, (count,), generator=generator, device="cpu").sort().values
    cuts[0], cuts[-1] = 0, total
    return cuts


def change_rank(call: Call, change: int, generator: torch.Generator) -> Call:
    """Add leading dims to the floating tensors of the highest rank, or take their first rows."""
    slots = call.inexact_slots() or [slot for slot, _ in call.operands()]
    rank = max(call.leaves[slot].values.dim() for slot in slots)
    tensors = {slot: x for slot in slots if (x := call.leaves[slot].values).dim() == rank}
    if change < 0:
        if any(0 in x.shape[:-change] for x in tensors.values()):
            raise Invalid("there is no first row")
        return call.with_values({slot: x[(0,) * -change] for slot, x in tensors.items()})

    def stacked(x: torch.Tensor) -> torch.Tensor:
        order = torch.randperm(x.numel(), generator=generator, device="cpu")
        return torch.stack([x, x.flatten()[order].view(x.shape)])

    for _ in range(change):
        tensors = {slot: stacked(x) for slot, x in tensors.items()}
    return call.with_values(tensors)
