"""Handlers for a number against a number, or against a tensor that holds one."""

from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import torch_dtype
from devtest.compare.mismatch import Difference, Path, ScalarMismatch
from devtest.compare.rounding import rounded
from devtest.compare.scalars import PYTHON_NUMBERS, Number, is_close
from devtest.compare.times import missing_unit
from devtest.compare.tolerance import EXACT
from devtest.compare.tracing import untraced

NUMBER_TYPES = (bool, int, float, complex, np.bool_, np.number)


def compare_numbers(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two Python numbers as ``assertEqual`` does."""
    if actual != expected:
        _judge(comparison, actual, expected, None, (actual, expected), path)


def compare_held_numbers(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Likewise, where one is held in a tensor, an array, a NumPy scalar or an enum."""
    x, y = _value(actual), _value(expected)
    if x is None or y is None:
        comparison.report(Difference(path, "Nothing was compared: one side is meta or masked."))
    elif x != y:
        first, second = _dtype(actual), _dtype(expected)
        if first and not hasattr(expected, "dtype"):
            y = rounded(y, first)
        elif second and not hasattr(actual, "dtype"):
            x = rounded(x, second)
        _judge(comparison, x, y, first or second, (actual, expected), path)


def _judge(
    comparison: Comparison,
    x: Number,
    y: Number,
    holder: torch.dtype | None,
    leaves: tuple[Any, Any],
    path: Path,
) -> None:
    """Go by value alone, with float32's tolerance for floats of any width, as torch does."""
    rules = comparison.rules
    if type(x) is bool or type(y) is bool:
        tolerance = EXACT
    elif type(x) is not int or type(y) is not int:
        tolerance = rules.tolerance(torch.float32, torch.float32, holder)
    else:  # A Python int has no dtype for an override to name: it may well be a size.
        tolerance = rules.tolerance(holder, holder) if holder else rules.given or EXACT
    if not is_close(x, y, tolerance, rules.nan):
        comparison.report(ScalarMismatch(path, x, y, tolerance, leaves))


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


def _value(number: Any) -> Number | None:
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
            raise missing_unit()
        count, absent = number.size, type(number) is not np.ndarray and np.ma.is_masked(number)
    elif isinstance(number, np.generic):
        return number.item()
    else:
        kinds: tuple[Any, ...] = (int, float, complex)
        return next(kind(number) for kind in kinds if isinstance(number, kind))
    if count != 1:  # An error, not a mismatch: assertNotEqual would otherwise pass without a look.
        raise ValueError(
            f"Only single element tensor-likes can be compared against a number. Got {count} "
            "elements instead. Compare with a tensor of the same shape, as full_like makes."
        )
    return None if absent else number.item()


def _dtype(holder: Any) -> torch.dtype | None:
    return torch_dtype(holder) if hasattr(holder, "dtype") else None
