"""Small measures of two tensors, under the names that SGLang's dump comparator gives them."""

import math
from collections.abc import Sequence

import torch

from devtest.compare.mismatch import Index, unravel
from devtest.errors import UsageError


def calc_rel_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return ``sum((x - y)**2) / sum(x*x + y*y)``, as a float64 scalar on the host.

    It is 0 for equal tensors, zeros included, 1 for orthogonal ones and 2 for opposite ones.
    Infinities that match are left out; any other value that is not finite makes it NaN. Being
    quadratic, it makes a poor verdict: a uniform error of 4% gives less than 0.001.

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
    # A power of two divides exactly, and keeps the squares in range.
    pair = pair / math.ldexp(0.5, math.frexp(pair.abs().max().item())[1])
    return (pair[0] - pair[1]).abs().square().sum() / pair.abs().square().sum()


def argmax_coord(x: torch.Tensor) -> Index:
    """Return the index of the first greatest element. NaN counts as the greatest.

    >>> argmax_coord(torch.tensor([[0, 1], [7, 2]]))
    (1, 0)
    """
    if not x.numel():
        raise UsageError(f"A tensor of shape {tuple(x.shape)} has no greatest element.")
    return unravel(int((x.float() if x.element_size() == 1 else x).argmax()), x.shape)


def try_unify_shape(x: torch.Tensor, target_shape: Sequence[int]) -> torch.Tensor:
    """Return a view of ``x`` without leading ones if that has the target shape, or else ``x``."""
    extra = x.ndim - len(target_shape)
    return x[(0,) * extra] if extra > 0 and x.shape == (1,) * extra + tuple(target_shape) else x


def compute_smaller_dtype(dtype_a: torch.dtype, dtype_b: torch.dtype) -> torch.dtype | None:
    """Return the narrower of two floating dtypes, or of two complex ones, or None if neither is.

    The narrower has fewer bits. Two of one width, such as float16 and bfloat16, trade range for
    precision, so neither is.
    """
    pair = (dtype_a, dtype_b)
    if not (all(d.is_floating_point for d in pair) or all(d.is_complex for d in pair)):
        return None
    return None if _bits(dtype_a) == _bits(dtype_b) else min(pair, key=_bits)


def _bits(dtype: torch.dtype) -> int:
    return 4 if dtype is torch.float4_e2m1fn_x2 else 8 * dtype.itemsize
