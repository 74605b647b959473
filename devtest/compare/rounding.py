"""Rounding Python numbers to the floating dtype that they are compared with.

A number outside the dtype's range is left as it is. A cast would not show that: one to float8
saturates, and one to float8_e8m0fnu drops the sign.
"""

import functools
import math
import sys
from typing import Any

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.scalars import Number
from devtest.compare.tolerance import is_inexact

_IN_NUMPY: dict[torch.dtype, Any] = {
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}


def rounded(number: Number, dtype: torch.dtype) -> Number:
    if type(number) is bool or not is_inexact(dtype):
        return number
    if type(number) is complex:
        return complex(rounded(number.real, dtype), rounded(number.imag, dtype))
    real, low, high = _range_of(dtype)
    return float(_cast(float(number), real)) if low < number < high else number


@np.errstate(all="ignore")
def rounded_array(numbers: Array, dtype: torch.dtype) -> Array:
    """Return the rounded values in float64 or complex128."""
    real, low, high = _range_of(dtype)
    wide = numbers.astype(np.complex128 if numbers.dtype.kind == "c" else np.float64)
    parts = wide.view(np.float64)
    np.copyto(parts, _cast(parts, real), where=(parts > low) & (parts < high))
    return wide


def _cast(values: float | Array, dtype: torch.dtype) -> Any:
    if dtype is torch.float16:  # torch goes by way of float32, and so made the other side.
        values = np.float32(values)  # type: ignore[assignment]
    if dtype in _IN_NUMPY:
        return _IN_NUMPY[dtype](values)
    return torch.from_numpy(np.asarray(values)).to(dtype).double().numpy()


@functools.cache
def _range_of(dtype: torch.dtype) -> tuple[torch.dtype, float, float]:
    """Return the real dtype, and the open range of the numbers that round to a finite value."""
    real = dtype.to_real() if dtype.is_complex else dtype
    info = torch.finfo(real)
    high = info.max + math.ldexp(info.eps, math.frexp(info.max)[1] - 2)
    high = min(high, sys.float_info.max)  # Python's ints go on beyond float64.
    return real, -high if info.min < 0 else 0.0, high
