"""The values of two strided tensors or arrays, whose attributes are known to agree."""

from typing import Any

import numpy as np
import torch

from devtest.compare import screens, subclasses
from devtest.compare.comparison import Comparison
from devtest.compare.elements import find_deviation
from devtest.compare.host import Dense, has_memory
from devtest.compare.mismatch import Path, TensorMismatch
from devtest.compare.tolerance import EXACT, Tolerance
from devtest.tensors.conversion import numpy_to_torch_dtype_dict

_ARRAY_DTYPES = {np.dtype(kind): dtype for kind, dtype in numpy_to_torch_dtype_dict.items()}
_SLICEABLE_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)
# Containers of bits, which torch cannot turn into numbers.
_OPAQUE = frozenset(
    getattr(torch, name)
    for name in (
        *["bits8", "bits16", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"],
        *(f"{sign}int{width}" for sign in ("", "u") for width in range(1, 8)),
    )
)


def torch_dtype(values: Any) -> torch.dtype | None:
    """Return the dtype of a tensor or array in torch's terms, or None if torch has none such."""
    dtype = values.dtype
    if type(dtype) is torch.dtype:
        return dtype
    return _ARRAY_DTYPES.get(dtype) or _ARRAY_DTYPES.get(dtype.newbyteorder("="))


def as_tensor(values: Dense) -> torch.Tensor:
    """Copy an array into a tensor, for a tensor on the other side that NumPy cannot read."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.from_numpy(np.array(values, dtype=values.dtype.newbyteorder("=")))


def compare_dense(
    comparison: Comparison,
    actual: Dense,
    expected: Dense,
    path: Path,
    subject: str = "Tensor-likes",
    tolerance: Tolerance | None = None,
) -> None:
    """Report the elements that are not close, by default under the rules for their dtypes."""
    rules, leaves = comparison.rules, (actual, expected)
    if not (is_readable(actual) and is_readable(expected)):
        if getattr(actual, "is_quantized", False):
            subject, tolerance = "Quantized tensor-likes", rules.tolerance(*[torch.float32] * 2)
        elif actual.dtype in _OPAQUE or expected.dtype in _OPAQUE:
            if not comparison.agree("dtype", actual.dtype, expected.dtype, path):
                return
            subject, tolerance = "The bits of tensor-likes", EXACT
        actual, expected = _readable(actual), _readable(expected)
        tolerance = tolerance or _tolerance(comparison, actual, expected)
        if subclasses.is_active(actual) or subclasses.is_active(expected):
            x, y = as_tensor(actual), as_tensor(expected)
            copies = subclasses.settle_or_copy(comparison, x, y, path, tolerance)
            if copies is None:
                return
            actual, expected = copies
        if _settled_on_device(comparison, actual, expected, tolerance):
            return
    tolerance = tolerance or _tolerance(comparison, actual, expected)
    if deviation := find_deviation(actual, expected, tolerance, rules.nan):
        comparison.report(TensorMismatch(path, subject, actual.shape, deviation, tolerance, leaves))


def _tolerance(comparison: Comparison, actual: Any, expected: Any) -> Tolerance:
    return comparison.rules.tolerance(torch_dtype(actual), torch_dtype(expected))  # type: ignore[arg-type]


def is_readable(values: Any) -> bool:
    """Say whether ``values`` are plain numbers in the host's memory."""
    if type(values) is np.ndarray:
        return True
    return (
        type(values) in subclasses.ORDINARY
        and values.is_cpu
        and not (values.is_quantized or values.is_nested)
        and values.dtype not in _OPAQUE
        and has_memory(values)
    )


def _readable(values: Any) -> Any:
    """Take off whatever hides the numbers, copying only where there is no other way."""
    if isinstance(values, np.ndarray) or subclasses.is_active(values):
        return values
    values = subclasses.unwrapped(values)
    if values.dtype in _OPAQUE:
        return values.view(torch.uint8 if values.element_size() == 1 else torch.uint16)
    if values.is_quantized:
        per_tensor = values.qscheme() is torch.per_tensor_affine
        return (
            values if per_tensor and values.dtype in _SLICEABLE_QUANTIZED else values.dequantize()
        )
    if values.is_cpu and values.numel() and not has_memory(values):
        raise ValueError("A tensor has no values to compare: it is batched by vmap, or was freed.")
    return values


def _settled_on_device(
    comparison: Comparison, actual: Any, expected: Any, tolerance: Tolerance
) -> bool:
    if isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray) or actual.is_cpu:
        return False
    if actual.device != expected.device or not screens.can_screen(actual, expected, tolerance):
        return False
    nan = comparison.rules.nan
    return comparison.relies_on(screens.screen_on_device(actual, expected, tolerance, nan))
