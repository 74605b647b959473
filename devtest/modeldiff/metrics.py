"""Helpers for comparing tensors, with the names that they have in SGLang's dump comparator."""

import math
from collections.abc import Sequence

import torch

from devtest.compare.mismatch import Index, unravel
from devtest.errors import UsageError
from devtest.modeldiff.saved_values import extra_leading_ones


def calc_rel_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return ``sum((x - y)**2) / sum(x*x + y*y)``, as a float64 scalar on the CPU.

    The result is 0 for equal tensors, even if they are all zeros, 1 for orthogonal ones and 2 for
    opposite ones. Matching infinities are left out, and any other non-finite value makes it NaN.
    It is quadratic, so it is a poor test: a uniform error of 4% gives less than 0.001.

    Args:
        x: A tensor, on any device.
        y: A tensor of the same shape.

    Raises:
        UsageError: If the shapes differ.

    >>> calc_rel_diff(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0])).item()
    1.0
    """
    if x.shape != y.shape:
        raise UsageError(
            f"calc_rel_diff needs one shape, but got {tuple(x.shape)} and {tuple(y.shape)}. "
            "try_unify_shape removes leading ones."
        )
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    pair = torch.stack([side.detach().cpu().to(wide) for side in (x, y)])
    pair = pair.masked_fill(pair[0].isinf() & (pair[0] == pair[1]), 0)
    if not pair.any():
        return pair.real.new_zeros(())
    # Scale the values so that their squares cannot overflow. A power of two adds no error.
    pair = pair / math.ldexp(0.5, math.frexp(pair.abs().max().item())[1])
    return (pair[0] - pair[1]).abs().square().sum() / pair.abs().square().sum()


def argmax_coord(x: torch.Tensor) -> Index:
    """Return the index of the largest element, or of the first of several. NaN counts as largest.

    Args:
        x: A tensor that is not empty.

    >>> argmax_coord(torch.tensor([[0, 1], [7, 2]]))
    (1, 0)
    """
    if not x.numel():
        raise UsageError(f"A tensor of shape {tuple(x.shape)} has no greatest element.")
    return unravel(int((x.float() if x.element_size() == 1 else x).argmax()), x.shape)


def try_unify_shape(x: torch.Tensor, target_shape: Sequence[int]) -> torch.Tensor:
    """Drop leading dims of size 1 if that gives the target shape. Otherwise return ``x`` itself.

    Args:
        x: The tensor to reshape.
        target_shape: The shape that it should have.
    """
    extra = extra_leading_ones(x.shape, target_shape)
    return x[(0,) * extra] if extra else x


def compute_smaller_dtype(dtype_a: torch.dtype, dtype_b: torch.dtype) -> torch.dtype | None:
    """Return the one of two dtypes that has fewer bits.

    Args:
        dtype_a: A floating or complex dtype.
        dtype_b: A dtype of the same kind.

    Returns:
        The narrower dtype. It is None if they are not both floating or both complex, or if they
        have the same width, as float16 and bfloat16 do.
    """
    pair = (dtype_a, dtype_b)
    if not (all(d.is_floating_point for d in pair) or all(d.is_complex for d in pair)):
        return None
    return None if _bits(dtype_a) == _bits(dtype_b) else min(pair, key=_bits)


def _bits(dtype: torch.dtype) -> int:
    return 4 if dtype is torch.float4_e2m1fn_x2 else 8 * dtype.itemsize
