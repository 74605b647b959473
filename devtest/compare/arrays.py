"""The handler for a NumPy array against an array or a tensor."""

from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import as_tensor, compare_dense, is_readable, torch_dtype
from devtest.compare.mismatch import Difference, Path
from devtest.compare.tensors import compare_tensors
from devtest.compare.times import compare_time_arrays


def compare_arrays(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    if not (is_readable(actual) and is_readable(expected)):
        _compare_unusual(comparison, actual, expected, path)
        return
    rules, first, second = comparison.rules, torch_dtype(actual), torch_dtype(expected)
    if actual.shape != expected.shape:
        comparison.agree("shape", torch.Size(actual.shape), torch.Size(expected.shape), path)
    elif first is None or second is None:
        _compare_as_lists(comparison, actual, expected, path)
    elif rules.check_stride and _stride(actual) != _stride(expected):
        comparison.agree("stride()", _stride(actual), _stride(expected), path)
    elif rules.check_device and str(actual.device) != str(expected.device):
        comparison.agree("device", str(actual.device), str(expected.device), path)
    elif rules.check_dtype and first is not second:
        comparison.agree("dtype", first, second, path)
    else:
        compare_dense(comparison, actual, expected, path)


def _compare_unusual(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    sides = (actual, expected)
    x, y = (np.asarray(side) if isinstance(side, np.ndarray) else side for side in sides)
    if any(isinstance(side, np.ma.MaskedArray) for side in sides):
        _compare_masked(comparison, actual, expected, path)
    elif is_readable(x) and is_readable(y):
        compare_arrays(comparison, x, y, path)
    elif torch_dtype(x) is None or torch_dtype(y) is None:
        _compare_as_lists(comparison, x, y, path)
    else:
        compare_tensors(comparison, as_tensor(x), as_tensor(y), path)


def _compare_masked(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """The masks must be equal, and what they hide does not count."""
    sides = (actual, expected)
    first, second = (
        np.ma.getmaskarray(side) if isinstance(side, np.ndarray) else np.zeros(side.shape, bool)
        for side in sides
    )
    if not comparison.agree("shape", first.shape, second.shape, path):
        return
    if np.array_equal(first, second):
        compare_arrays(comparison, _zero_filled(actual), _zero_filled(expected), path)
    else:
        index = tuple(np.argwhere(first != second)[0].tolist())
        comparison.report(Difference(path, f"The masks do not match, first at index {index}."))


def _zero_filled(side: Any) -> Any:
    if not np.ma.isMaskedArray(side):
        return side
    zero: Any = np.zeros((), side.dtype)
    return side.filled(zero)


def _compare_as_lists(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare arrays of a dtype that torch lacks: text, objects, dates, records, long doubles."""
    kinds = {x.dtype.kind if isinstance(x, np.ndarray) else "f" for x in (actual, expected)}
    if kinds in ({"m"}, {"M"}):
        compare_time_arrays(comparison, actual, expected, path)
        return
    if kinds & set("mMV") and not comparison.agree("dtype", actual.dtype, expected.dtype, path):
        return  # As Python values, these could not be told from plain numbers and tuples.
    comparison.visit(actual.tolist(), expected.tolist(), path)


def _stride(side: Any) -> tuple[int, ...]:
    if isinstance(side, torch.Tensor):
        return side.stride()
    return tuple(stride // side.itemsize for stride in side.strides)
