"""Settling a comparison with torch's own operators, without waiting for the device."""

import math

import torch

from devtest.compare.blocks import blocks, memory_order
from devtest.compare.scalars import NanRule
from devtest.compare.sieve import surely_within
from devtest.compare.tolerance import Tolerance

# Kernel launches are the cost here, so blocks are as large as the bound on memory allows.
_BLOCK_BYTES = 2**22
_HAS_ARITHMETIC = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def can_settle(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Say whether torch can relate the two dtypes without rounding either side."""
    if actual.is_quantized:
        return False
    return actual.dtype is expected.dtype or (_is_inexact(actual) and _is_inexact(expected))


def settled(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, nan: NanRule
) -> torch.Tensor:
    """Return a 0-d bool tensor that is True only if every element is surely close.

    False is no verdict: an element may be too near its limit for the device's precision.
    """
    limit = _BLOCK_BYTES // max(actual.element_size(), expected.element_size(), 4)
    if actual.numel() <= limit:
        return settled_at_once(actual, expected, tolerance, nan)
    order = memory_order(actual.stride())
    actual, expected = actual.permute(order), expected.permute(order)
    cuts = blocks(actual.shape, memory_order(expected.stride()), limit)
    flags = [settled_at_once(actual[cut], expected[cut], tolerance, nan) for cut in cuts]
    return torch.stack(flags).all()


@torch.no_grad()
def settled_at_once(
    x: torch.Tensor, y: torch.Tensor, tolerance: Tolerance, nan: NanRule
) -> torch.Tensor:
    """Like ``settled``, in one piece and with only the operators that ``torch.isclose`` needs."""
    if _is_inexact(x):
        x, y = _widened(x), _widened(y)
    fine = x == y
    if _is_inexact(x):
        if nan is True or (nan and not (x.is_complex() or y.is_complex())):
            fine = fine | ((x != x) & (y != y))
        if not tolerance.is_exact:
            rtol, atol = surely_within(tolerance)
            size = y.abs()
            near = (x - y).abs() < size * rtol + atol
            fine = fine | (near & (size != math.inf) if y.is_complex() else near)
    elif tolerance.atol >= 1 and x.dtype in _HAS_ARITHMETIC:
        gap = torch.maximum(x, y) - torch.minimum(x, y)  # Negative where it overflows.
        fine = (gap >= 0) & (gap <= int(min(tolerance.atol, torch.iinfo(x.dtype).max)))
    return fine.all()


def all_true(flags: list[torch.Tensor]) -> bool:
    """Read flags with one synchronisation for each device."""
    devices = {flag.device for flag in flags}
    return all(
        torch.stack([flag for flag in flags if flag.device == device]).all().item()
        for device in devices
    )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex64 if tensor.dtype.is_complex else torch.float32
    return tensor.to(wide) if tensor.element_size() < wide.itemsize else tensor
