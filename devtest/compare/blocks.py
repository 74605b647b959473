"""Cutting two tensors or arrays of one shape into blocks that fit in a cache."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from devtest.compare.mismatch import Index

IndexMap = Callable[[Index], Index]
"""Turns an index within a block into an index within the whole."""


def paired_blocks(first: Any, second: Any, limit: int) -> Iterator[tuple[Any, Any, IndexMap]]:
    """Yield matching views of at most ``limit`` elements, with dims in ``first``'s memory order."""
    order = _memory_order(first)
    if order != sorted(order):
        first, second = _permuted(first, order), _permuted(second, order)
    shape = first.shape
    if math.prod(shape) <= limit:
        yield (
            first,
            second,
            functools.partial(_index_in_whole, [slice(0, None)] * len(shape), order),
        )
        return
    extents = _extents(shape, _memory_order(second), limit)
    cuts = [
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    ]
    sliced = max(dim for dim, options in enumerate(cuts) if len(options) > 1) + 1
    for cut in itertools.product(*cuts):
        yield (
            first[cut[:sliced]],
            second[cut[:sliced]],
            functools.partial(_index_in_whole, cut, order),
        )


def _extents(shape: Sequence[int], other_order: Sequence[int], limit: int) -> list[int]:
    """Choose the shape of a block, for one row-major operand and one laid out in ``other_order``.

    The operands take turns to double the block along their fastest dim. That gives contiguous slabs
    if their layouts agree, and square tiles if one is transposed, so that both use the cache well.
    """
    extents, size = [1] * len(shape), 1
    for order in itertools.cycle((range(len(shape) - 1, -1, -1), other_order[::-1])):
        for dim in order:
            if extents[dim] < shape[dim]:
                break
        across = size // extents[dim]
        grown = min(2 * extents[dim], shape[dim], limit // across)
        if grown == extents[dim]:
            break
        extents[dim], size = grown, across * grown
    return extents


def is_row_major(values: Any) -> bool:
    return bool(
        values.flags.c_contiguous if isinstance(values, np.ndarray) else values.is_contiguous()
    )


def _memory_order(values: Any) -> list[int]:
    """Return the dims from the slowest in memory to the fastest. Expanded dims go first."""
    if is_row_major(values):
        return list(range(values.ndim))
    strides = values.strides if isinstance(values, np.ndarray) else values.stride()
    return sorted(range(values.ndim), key=lambda dim: -abs(strides[dim]) or -math.inf)


def _permuted(values: Any, order: list[int]) -> Any:
    return values.transpose(order) if isinstance(values, np.ndarray) else values.permute(order)


def _index_in_whole(cut: Sequence[slice], order: list[int], index: Index) -> Index:
    """Turn an index in the block ``cut``, whose dims are in ``order``, into one in the whole."""
    placed = [0] * len(index)
    for coordinate, span, dim in zip(index, cut, order, strict=True):
        placed[dim] = coordinate + span.start
    return tuple(placed)
