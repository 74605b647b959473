"""Showing that two tensors are close with torch's operators, which use every core or the device.

These checks are one-sided. True means that every element is close. False means only that the
caller has to look closer, since an element may be too near its limit for the working precision.
They work on blocks, which bounds the memory that their temporaries need.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest.compare.mismatch import Index
from devtest.compare.tolerance import NanRule, Tolerance, is_inexact
from devtest.tensors.dtype_sets import integral_types

# Kernel launches dominate the cost on a device, so blocks are as large as the memory bound allows.
_DEVICE_BLOCK_BYTES = 2**22
_HAS_ARITHMETIC = integral_types()
# torch gives each of its threads at least this many elements.
_GRAIN = 2**15


def applies(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> bool:
    """Return whether torch's operators can compare two tensors without rounding either of them."""
    # A subclass or a simulated device computes in torch's CPU threads, which may flush denormals.
    denormals_matter = (
        tolerance.tightened[1] <= 0 and is_inexact(actual.dtype) and not actual.is_cuda
    )
    if denormals_matter and _threads_flush_denormals(actual.numel()):
        return False
    if actual.dtype is expected.dtype:
        return not actual.is_quantized
    return is_inexact(actual.dtype) and is_inexact(expected.dtype)


def same_bytes(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Compare the memory of two blocks of one dtype, if both are contiguous and aligned."""
    for side in (x, y):
        lazy = side.is_conj() or side.is_neg()
        if lazy or not side.is_contiguous() or side.storage_offset() * side.itemsize % 8:
            return False
    x, y = x.view(-1), y.view(-1)
    if odd := x.nbytes % 8 // x.itemsize:
        tails = (side[-odd:].view(torch.uint8) for side in (x, y))
        if not torch.equal(*tails):
            return False
        x, y = x[:-odd], y[:-odd]
    return torch.equal(x.view(torch.int64), y.view(torch.int64))


def surely_close_on_cpu(x: torch.Tensor, y: torch.Tensor, tolerance: Tolerance) -> bool:
    """Check two floating blocks of one dtype in as few passes as possible. NaN gives False."""
    rtol, atol = tolerance.tightened
    if x.requires_grad or y.requires_grad:
        x, y = x.detach(), y.detach()
    if x.dtype.is_complex:
        # If both parts are within atol / sqrt(2), the complex difference is within atol.
        x, y = torch.view_as_real(x.resolve_conj()), torch.view_as_real(y.resolve_conj())
        atol = min(atol, 0.7 * atol)
    if x.element_size() < 4:
        y = y.float()
        excess, size = x.float().sub_(y).abs_(), y.abs_()
    else:
        excess = (x - y).abs_()
        peak = excess.amax().item()
        if peak < atol or not peak < math.inf:
            return peak < atol
        size = y.abs()
    return excess.sub_(size, alpha=rtol).amax().item() < atol


def surely_close_on_device(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, nan: NanRule
) -> torch.Tensor:
    """Check block by block, and return the answer as a 0-d tensor without waiting for it."""
    limit = _DEVICE_BLOCK_BYTES // max(actual.element_size(), expected.element_size(), 4)
    if actual.numel() <= limit:
        return surely_close(actual, expected, tolerance, nan)
    blocks = paired_blocks(actual, expected, limit)
    return torch.stack([surely_close(x, y, tolerance, nan) for x, y, _ in blocks]).all()


@torch.no_grad()
def surely_close(
    x: torch.Tensor, y: torch.Tensor, tolerance: Tolerance, nan: NanRule
) -> torch.Tensor:
    """Check whole tensors, using only basic operators that most subclasses and devices have."""
    if is_inexact(x.dtype):
        x, y = _widened(x), _widened(y)
    close = x == y
    if is_inexact(x.dtype):
        if nan is True or (nan and not (x.is_complex() or y.is_complex())):
            close = close | ((x != x) & (y != y))
        if not tolerance.is_exact:
            rtol, atol = tolerance.tightened
            size = y.abs()
            near = (x - y).abs() < size * rtol + atol
            close = close | (near & (size != math.inf) if y.is_complex() else near)
    elif tolerance.atol >= 1 and x.dtype in _HAS_ARITHMETIC:
        gap = torch.maximum(x, y) - torch.minimum(x, y)  # Negative where it overflows.
        close = (gap >= 0) & (gap <= int(min(tolerance.atol, torch.iinfo(x.dtype).max)))
    return close.all()


def all_true(flags: list[torch.Tensor]) -> bool:
    """Return whether all of these 0-d tensors are true, synchronizing once for each device."""
    devices = {flag.device for flag in flags}
    return all(
        torch.stack([flag for flag in flags if flag.device == device]).all().item()
        for device in devices
    )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex64 if tensor.dtype.is_complex else torch.float32
    return tensor.to(wide) if tensor.element_size() < wide.itemsize else tensor


def _threads_flush_denormals(size: int) -> bool:
    """Return whether a thread that torch would use for ``size`` elements reads denormals as zero.

    Each thread keeps the setting that it started with, and there is no way to change it.
    """
    threads = torch.get_num_threads()
    if size <= _GRAIN or threads == 1:
        return False
    denormal = torch.ones((), dtype=torch.int32, device="cpu").view(torch.float32)
    return not denormal.expand(min(size, _GRAIN * threads)).ne(0).all()


# Cutting two tensors or arrays of one shape into blocks that fit in a cache

IndexMap = Callable[[Index], Index]
"""Turns an index within a block into an index within the whole."""


def paired_blocks(first: Any, second: Any, limit: int) -> Iterator[tuple[Any, Any, IndexMap]]:
    """Yield matching views of at most ``limit`` elements, with dims in ``first``'s memory order."""
    order = _memory_order(first)
    if order != sorted(order):
        first, second = _permuted(first, order), _permuted(second, order)
    shape = first.shape
    if math.prod(shape) <= limit:
        whole = [slice(0, None)] * len(shape)
        yield first, second, functools.partial(_index_in_whole, whole, order)
        return
    extents = _extents(shape, _memory_order(second), limit)
    cuts = [
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    ]
    sliced = max(dim for dim, options in enumerate(cuts) if len(options) > 1) + 1
    for cut in itertools.product(*cuts):
        index = cut[:sliced]  # Each slice costs time, so those of whole trailing dims are left out.
        yield first[index], second[index], functools.partial(_index_in_whole, cut, order)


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


def is_row_major(values: torch.Tensor | np.ndarray[Any, Any]) -> bool:
    return values.flags.c_contiguous if isinstance(values, np.ndarray) else values.is_contiguous()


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
