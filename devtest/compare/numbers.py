"""Handlers for Python numbers and lists of them, against each other or against tensors."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.host import Array, is_readable, lacks_data, torch_dtype, untraced
from devtest.compare.mismatch import LeafPath, ScalarMismatch
from devtest.compare.objects import missing_unit_error
from devtest.compare.tensors import NO_DATA, compare_dense, compare_nested
from devtest.compare.tolerance import (
    EXACT,
    EXACT_IN_FLOAT64,
    PYTHON_NUMBERS,
    Number,
    is_close,
    is_inexact,
)
from devtest.tensors.dtype_sets import floating_types_and_half, to_numpy

_NUMPY_FLOATS = {dtype: to_numpy(dtype) for dtype in floating_types_and_half()}


def compare_numbers(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two Python numbers as ``assertEqual`` does."""
    if actual != expected:
        _compare_by_value(comparison, actual, expected, None, path)


def compare_wrapped_numbers(
    comparison: Comparison, actual: Any, expected: Any, path: LeafPath
) -> None:
    """Compare two numbers, at least one of them in a tensor, array, NumPy scalar or enum."""
    x, y = _python_number(actual), _python_number(expected)
    if x is None or y is None:
        comparison.report_other(path, "Nothing was compared: one side is meta or masked.")
    elif x != y:
        first, second = _dtype(actual), _dtype(expected)
        if first and not hasattr(expected, "dtype"):
            y = _rounded(y, first)
        elif second and not hasattr(actual, "dtype"):
            x = _rounded(x, second)
        _compare_by_value(comparison, x, y, first or second, path)


def _compare_by_value(
    comparison: Comparison, x: Number, y: Number, tensor_dtype: torch.dtype | None, path: LeafPath
) -> None:
    """Ignore the types, and use float32's tolerance for floats of any width, as torch does."""
    options = comparison.options
    if type(x) is bool or type(y) is bool:
        tolerance = EXACT
    elif type(x) is not int or type(y) is not int:
        tolerance = options.tolerance(torch.float32, torch.float32, tensor_dtype)
    elif tensor_dtype:
        tolerance = options.tolerance(tensor_dtype, tensor_dtype)
    else:  # Overrides do not apply between two Python ints, which are often sizes.
        tolerance = options.explicit_tolerance or EXACT
    if not is_close(x, y, tolerance, options.nan):
        comparison.report(ScalarMismatch(path, x, y, tolerance, (x, y)))


def compare_typed_numbers(
    comparison: Comparison, actual: Any, expected: Any, path: LeafPath
) -> None:
    """Compare as ``assert_close`` does: the type counts, and a Python float is a float64."""
    options = comparison.options
    x, y = _python_number(actual), _python_number(expected)
    if options.check_dtype and not comparison.check_equal("dtype", type(x), type(y), path):
        return
    if type(x) is bool or type(y) is bool:
        tolerance = EXACT
    else:
        first, second = (torch.int64 if isinstance(z, int) else torch.float64 for z in (x, y))
        tolerance = options.tolerance(_dtype(actual) or first, _dtype(expected) or second)
    if not is_close(x, y, tolerance, options.nan):
        comparison.report(ScalarMismatch(path, x, y, tolerance, (actual, expected)))


def _python_number(number: Any) -> Number | None:
    """Return the Python number in ``number``, or None if its one element has no value."""
    if type(number) in PYTHON_NUMBERS:
        return number
    if isinstance(number, torch.Tensor):
        number = untraced(number)
        count, absent = number.numel(), number.is_meta
        if count == 1 and (number.is_nested or number.layout is not torch.strided):
            number = number.values() if number.is_nested else number.to_dense()
    elif isinstance(number, np.ndarray):
        if number.dtype.kind in "mM":
            raise missing_unit_error()
        count, absent = number.size, type(number) is not np.ndarray and np.ma.is_masked(number)
    elif isinstance(number, np.generic):
        return number.item()
    else:
        kinds: tuple[Any, ...] = (int, float, complex)
        return next(kind(number) for kind in kinds if isinstance(number, kind))
    if count != 1:  # As a mismatch, this would make assertNotEqual pass whatever the values.
        raise ValueError(
            f"Only single element tensor-likes can be compared against a number. Got {count} "
            "elements instead. Compare with a tensor of the same shape, as full_like makes."
        )
    return None if absent else number.item()


def _dtype(value: Any) -> torch.dtype | None:
    return torch_dtype(value) if hasattr(value, "dtype") else None


def compare_with_list(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare a tensor or an array with nested lists of numbers.

    The numbers are rounded to the tensor's floating dtype, but are never truncated or overflowed.
    """
    swapped = not isinstance(actual, (torch.Tensor, np.ndarray))
    tensor, items = (expected, actual) if swapped else (actual, expected)
    dtype = torch_dtype(tensor)
    if isinstance(tensor, torch.Tensor):
        if tensor.is_nested:
            return compare_nested(comparison, actual, expected, path)
        if tensor.is_meta:
            return comparison.report_other(path, NO_DATA)
        tensor = untraced(tensor)
        if tensor.is_quantized:
            tensor, dtype = tensor.dequantize(), torch.float32
        tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    elif isinstance(tensor, np.ma.MaskedArray):
        dtype = None
    else:
        tensor = np.asarray(tensor)
    if dtype and _is_short_and_equal(tensor, items):
        return None
    numbers = _as_array(items, dtype) if dtype else None
    if dtype is None or numbers is None:  # Not a regular array: compare item by item.
        x, y = list(tensor) if tensor.ndim else tensor.item(), items
        return comparison.visit(y, x, path) if swapped else comparison.visit(x, y, path)
    x, y = (numbers, tensor) if swapped else (tensor, numbers)
    if x.shape != y.shape:
        comparison.check_equal("shape", torch.Size(x.shape), torch.Size(y.shape), path)
    else:
        compare_dense(comparison, x, y, path, tolerance=comparison.options.tolerance(dtype, dtype))
    return None


def _is_short_and_equal(tensor: Any, items: Any) -> bool:
    """Check the common case, a short list of exactly equal values, without converting it."""
    is_flat = type(items) in (list, tuple) and len(items) <= 256 and tensor.shape == (len(items),)
    if not (is_flat and PYTHON_NUMBERS.issuperset(map(type, items)) and is_readable(tensor)):
        return False
    return bool(tensor.tolist() == list(items))


def _as_array(items: Any, dtype: torch.dtype) -> Array | None:
    """Return ``items`` as an array, or None if converting would do more than round them."""
    try:
        are_python = _are_python_numbers(items)
        numbers = np.array(items if are_python else _without_tensors(items))
    except (TypeError, ValueError, RecursionError):
        return None
    kind = numbers.dtype.kind
    if kind not in "biufc":
        return None
    if is_inexact(dtype):
        return _rounded_array(numbers, dtype) if are_python else numbers
    # If the list holds a float, NumPy has converted its integers, and may have rounded them.
    return None if kind in "fc" and (np.abs(numbers) >= EXACT_IN_FLOAT64).any() else numbers


def _are_python_numbers(items: Any) -> bool:
    return isinstance(items, (list, tuple, range)) and (
        PYTHON_NUMBERS.issuperset(map(type, items)) or all(map(_are_python_numbers, items))
    )


def _without_tensors(items: Any) -> Any:
    """Replace each one-element tensor by its number. Raise ``TypeError`` for other tensors."""
    if isinstance(items, torch.Tensor) and items.numel() == 1 and not lacks_data(items):
        return items.item()
    if isinstance(items, (torch.Tensor, np.ndarray)) and type(items) is not np.ndarray:
        raise TypeError
    is_nested = isinstance(items, Sequence) and not isinstance(items, str)
    return [_without_tensors(item) for item in items] if is_nested else items


def _rounded(number: Number, dtype: torch.dtype) -> Number:
    """Round a Python number to the floating dtype that it is compared with.

    A number outside the dtype's range is returned unchanged. A cast would hide that it is out of
    range: one to float8 saturates, and one to float8_e8m0fnu drops the sign.
    """
    if type(number) is bool or not is_inexact(dtype):
        return number
    if type(number) is complex:
        return complex(_rounded(number.real, dtype), _rounded(number.imag, dtype))
    real, low, high = _range_of(dtype)
    return float(_cast(float(number), real)) if low < number < high else number


@np.errstate(all="ignore")
def _rounded_array(numbers: Array, dtype: torch.dtype) -> Array:
    """Like ``_rounded`` for each element. The result is in float64 or complex128."""
    real, low, high = _range_of(dtype)
    wide = numbers.astype(np.complex128 if numbers.dtype.kind == "c" else np.float64)
    parts = wide.view(np.float64)
    np.copyto(parts, _cast(parts, real), where=(parts > low) & (parts < high))
    return wide


def _cast(values: float | Array, dtype: torch.dtype) -> Any:
    if dtype is torch.float16:  # Round by way of float32, as torch did for the tensor.
        values = np.float32(values)  # type: ignore[assignment]
    if dtype in _NUMPY_FLOATS:
        return _NUMPY_FLOATS[dtype](values)
    return torch.from_numpy(np.asarray(values)).to(dtype).double().numpy()


@functools.cache
def _range_of(dtype: torch.dtype) -> tuple[torch.dtype, float, float]:
    """Return the real dtype, and the open range of the numbers that round to a finite value."""
    real = dtype.to_real() if dtype.is_complex else dtype
    info = torch.finfo(real)
    high = info.max + math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    high = min(high, sys.float_info.max)  # A Python int can exceed float64's range.
    return real, -high if info.min < 0 else 0.0, high
