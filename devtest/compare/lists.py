"""A tensor or an array against nested lists of numbers."""

from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import compare_dense, torch_dtype
from devtest.compare.mismatch import Difference, Path
from devtest.compare.numbers import overflow_threshold
from devtest.compare.scalars import EXACT_IN_FLOAT64
from devtest.compare.tensors import NO_DATA, compare_nested


def compare_with_list(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Read the list as numbers of the tensor's dtype, but never truncate or overflow them."""
    swapped = not isinstance(actual, torch.Tensor | np.ndarray)
    tensor, items = (expected, actual) if swapped else (actual, expected)
    dtype = torch_dtype(tensor)
    if isinstance(tensor, torch.Tensor):
        if tensor.is_nested:
            return compare_nested(comparison, actual, expected, path)
        if tensor.is_meta:
            return comparison.report(Difference(path, NO_DATA))
        if tensor.is_quantized:
            tensor, dtype = tensor.dequantize(), torch.float32
        tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    plain = isinstance(tensor, torch.Tensor) or type(tensor) is np.ndarray
    numbers = _numbers(items, dtype) if dtype and plain else None
    if dtype is None or numbers is None:
        # Not a box of numbers: take both apart by one level.
        rows = list(tensor) if tensor.ndim else tensor.item()
        return comparison.visit(*((items, rows) if swapped else (rows, items)), path)
    x, y = (numbers, tensor) if swapped else (tensor, numbers)
    if comparison.agree("shape", torch.Size(x.shape), torch.Size(y.shape), path):
        compare_dense(comparison, x, y, path, tolerance=comparison.rules.tolerance(dtype, dtype))
    return None


def _numbers(items: Any, dtype: torch.dtype) -> torch.Tensor | None:
    """Return ``items`` as a tensor that loses nothing but a rounding to a floating ``dtype``."""
    inexact = dtype.is_floating_point or dtype.is_complex
    try:
        if not inexact and (inferred := torch.tensor(items, device="cpu")).dtype is torch.int64:
            return inferred
        wide = torch.tensor(items, dtype=torch.complex128, device="cpu")
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    parts = torch.view_as_real(wide)
    if inexact:
        real = dtype.to_real() if dtype.is_complex else dtype
        fits = parts.abs() < overflow_threshold(real)
        parts = torch.where(fits, parts.to(real).double(), parts)
    elif (parts.abs() >= EXACT_IN_FLOAT64).any():
        return None
    return torch.view_as_complex(parts) if wide.imag.any() else parts[..., 0]
