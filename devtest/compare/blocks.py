"""Cutting two tensors of one shape into blocks that fit a cache."""

import itertools
from collections.abc import Iterator, Sequence

Block = tuple[slice, ...]


def memory_order(strides: Sequence[int]) -> list[int]:
    """Return the dims from the slowest in memory to the fastest. Expanded dims go first."""
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]) or -float("inf"))


def blocks(shape: Sequence[int], other_order: Sequence[int], limit: int) -> Iterator[Block]:
    """Yield slices that cover ``shape``, in blocks of at most ``limit`` elements.

    One tensor is taken to lie in memory row by row, and the other in ``other_order``. Each in
    turn doubles the block along its fastest dim. Where they agree that gives contiguous slabs,
    and where one is transposed it gives square tiles, so that neither misses the cache.
    """
    extents, room = [1] * len(shape), limit
    for order in itertools.cycle((range(len(shape)), other_order)):
        dim = next((dim for dim in reversed(order) if extents[dim] < shape[dim]), None)
        if dim is None or room < 2:
            break
        grown = min(2 * extents[dim], shape[dim])
        room, extents[dim] = room * extents[dim] // grown, grown
    cuts = (
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)
