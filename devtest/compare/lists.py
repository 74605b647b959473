"""The handler for a tensor or an array against nested lists of numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import compare_dense, is_readable, torch_dtype
from devtest.compare.host import Array
from devtest.compare.mismatch import Difference, Path
from devtest.compare.rounding import rounded_array
from devtest.compare.scalars import EXACT_IN_FLOAT64, PYTHON_NUMBERS
from devtest.compare.tensors import NO_DATA, compare_nested, lacks_data
from devtest.compare.tolerance import is_inexact
from devtest.compare.tracing import untraced


def compare_with_list(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Read the list as numbers of the tensor's dtype, but never truncate or overflow them."""
    swapped = not isinstance(actual, (torch.Tensor, np.ndarray))
    tensor, items = (expected, actual) if swapped else (actual, expected)
    dtype = torch_dtype(tensor)
    if isinstance(tensor, torch.Tensor):
        if tensor.is_nested:
            return compare_nested(comparison, actual, expected, path)
        if tensor.is_meta:
            return comparison.report(Difference(path, NO_DATA))
        tensor = untraced(tensor)
        if tensor.is_quantized:
            tensor, dtype = tensor.dequantize(), torch.float32
        tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    elif type(tensor) is not np.ndarray:
        tensor, dtype = (
            (tensor, None) if np.ma.isMaskedArray(tensor) else (np.asarray(tensor), dtype)
        )
    if dtype and _is_short_and_equal(tensor, items):
        return None
    numbers = _numbers(items, dtype) if dtype else None
    if dtype is None or numbers is None:  # Not a box of numbers: take both apart by one level.
        x, y = list(tensor) if tensor.ndim else tensor.item(), items
        return comparison.visit(y, x, path) if swapped else comparison.visit(x, y, path)
    x, y = (numbers, tensor) if swapped else (tensor, numbers)
    if x.shape != y.shape:
        comparison.agree("shape", torch.Size(x.shape), torch.Size(y.shape), path)
    else:
        compare_dense(comparison, x, y, path, tolerance=comparison.rules.tolerance(dtype, dtype))
    return None


def _is_short_and_equal(tensor: Any, items: Any) -> bool:
    """Settle the commonest case, a literal list of the very values, with no conversion of it."""
    is_flat = type(items) in (list, tuple) and len(items) <= 256 and tensor.shape == (len(items),)
    if not (is_flat and PYTHON_NUMBERS.issuperset(map(type, items)) and is_readable(tensor)):
        return False
    return bool(tensor.tolist() == list(items))


def _numbers(items: Any, dtype: torch.dtype) -> Array | None:
    """Return ``items`` as an array. It loses nothing but the rounding that Python numbers get."""
    try:
        are_python = _are_python_numbers(items)
        numbers = np.array(items if are_python else _without_tensors(items))
    except (TypeError, ValueError, RecursionError):
        return None
    kind = numbers.dtype.kind
    if kind not in "biufc":
        return None
    if is_inexact(dtype):
        return rounded_array(numbers, dtype) if are_python else numbers
    # Beside a float, NumPy has made a float of every integer.
    return None if kind in "fc" and (np.abs(numbers) >= EXACT_IN_FLOAT64).any() else numbers


def _are_python_numbers(items: Any) -> bool:
    return isinstance(items, (list, tuple, range)) and (
        PYTHON_NUMBERS.issuperset(map(type, items)) or all(map(_are_python_numbers, items))
    )


def _without_tensors(items: Any) -> Any:
    """Replace each tensor of one element by its number. What NumPy would spoil is a TypeError."""
    if isinstance(items, torch.Tensor) and items.numel() == 1 and not lacks_data(items):
        return items.item()
    if isinstance(items, (torch.Tensor, np.ndarray)) and type(items) is not np.ndarray:
        raise TypeError
    is_nested = isinstance(items, Sequence) and not isinstance(items, str)
    return [_without_tensors(item) for item in items] if is_nested else items
