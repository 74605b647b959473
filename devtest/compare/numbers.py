"""Handlers for a number against a number, or against a tensor that holds one."""

import math
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import torch_dtype
from devtest.compare.mismatch import Difference, Path, ScalarMismatch
from devtest.compare.scalars import Number, is_close
from devtest.compare.tensors import NO_DATA
from devtest.compare.tolerance import EXACT, Tolerance

NUMBER_TYPES = (bool, int, float, complex, np.bool_, np.number)

_PYTHON = frozenset({bool, int, float, complex})
_ROUNDERS: dict[torch.dtype | None, Any] = {torch.float16: np.float16, torch.float32: np.float32}


def compare_numbers(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare as ``assertEqual`` does: by value alone, and floats to float32's tolerance."""
    x, y = actual, expected
    if type(x) not in _PYTHON or type(y) not in _PYTHON:
        if _refuse_to_unwrap(comparison, actual, expected, path):
            return
        x, y = _value(actual), _value(expected)
        if x != y:
            x, y = _as_stored_in(expected, actual, x), _as_stored_in(actual, expected, y)
    if x == y:
        return
    rules = comparison.rules
    if type(x) is bool or type(y) is bool:
        tolerance = EXACT
    elif isinstance(x, int) and isinstance(y, int):
        # A Python int has no dtype for an override to name: it may well be a size.
        dtype = _dtype(actual) or _dtype(expected)
        tolerance = rules.tolerance(dtype, dtype) if dtype else rules.given or EXACT
    else:
        dtype = _dtype(actual) or _dtype(expected)
        tolerance = rules.tolerance(torch.float32, torch.float32)
        if dtype and rules.overrides:
            tolerance = _with_override_for(dtype, tolerance, comparison)
    if not is_close(x, y, tolerance, rules.nan):
        comparison.report(ScalarMismatch(path, x, y, tolerance, (actual, expected)))


def compare_typed_numbers(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare as ``assert_close`` does: the type counts, and a Python float is a float64."""
    rules = comparison.rules
    x, y = _value(actual), _value(expected)
    if rules.check_dtype and type(x) is not type(y):
        headline = f"The values for attribute 'dtype' do not match: {type(x)} != {type(y)}."
        comparison.report(Difference(path, headline))
        return
    if type(x) is bool or type(y) is bool:
        tolerance = EXACT
    else:
        first, second = (torch.int64 if isinstance(z, int) else torch.float64 for z in (x, y))
        tolerance = rules.tolerance(_dtype(actual) or first, _dtype(expected) or second)
    if not is_close(x, y, tolerance, rules.nan):
        comparison.report(ScalarMismatch(path, x, y, tolerance, (actual, expected)))


def rounded(number: Number, dtype: torch.dtype) -> Number:
    """Round a Python number to a floating dtype, unless it is out of that dtype's range."""
    if isinstance(number, complex):
        return complex(rounded(number.real, dtype), rounded(number.imag, dtype))
    dtype = dtype.to_real() if dtype.is_complex else dtype
    if not abs(number) < overflow_threshold(dtype):
        return number
    if dtype is torch.float64:
        return float(number)
    if dtype in _ROUNDERS:
        return float(_ROUNDERS[dtype](number))
    value = torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()
    return value if math.isfinite(value) else number


def overflow_threshold(dtype: torch.dtype) -> float:
    """Return the least magnitude that is too large to round to a finite value of ``dtype``.

    A cast does not tell, because casts to float8 saturate.
    """
    info = torch.finfo(dtype)
    return info.max + math.ldexp(info.eps, math.frexp(info.max)[1] - 2)


def _refuse_to_unwrap(comparison: Comparison, actual: Any, expected: Any, path: Path) -> bool:
    for side in (actual, expected):
        if isinstance(side, torch.Tensor):
            count, absent = side.numel(), NO_DATA if side.is_meta else None
        elif isinstance(side, np.ndarray):
            masked = type(side) is not np.ndarray and np.ma.is_masked(side)
            count, absent = side.size, "A masked value is not a number." if masked else None
        else:
            continue
        # An error, not a mismatch: assertNotEqual would otherwise pass without a look.
        if count != 1:
            raise ValueError(
                f"Only single element tensor-likes can be compared against a number. Got {count} "
                "elements instead. Compare with a tensor of the same shape, as full_like makes."
            )
        if absent:
            comparison.report(Difference(path, absent))
            return True
    return False


def _value(number: Any) -> Number:
    if type(number) in _PYTHON:
        return number
    if hasattr(number, "item"):
        return number.item()
    return next(kind(number) for kind in (int, float, complex) if isinstance(number, kind))


def _dtype(holder: Any) -> torch.dtype | None:
    if type(holder) in _PYTHON or not hasattr(holder, "dtype"):
        return None
    return torch_dtype(holder)


def _as_stored_in(holder: Any, number: Any, value: Number) -> Number:
    """Round a Python ``number`` to the dtype of the value that it is compared with."""
    if hasattr(number, "dtype") or type(value) is bool or (dtype := _dtype(holder)) is None:
        return value
    return rounded(value, dtype) if dtype.is_floating_point or dtype.is_complex else value


def _with_override_for(dtype: torch.dtype, base: Tolerance, comparison: Comparison) -> Tolerance:
    named = [override for override in comparison.rules.overrides if override.dtype is dtype]
    if comparison.rules.given or not named:
        return base
    rtol, atol, origin, _ = named[0]
    return Tolerance(max(rtol, base.rtol), max(atol, base.atol), origin)
