"""Putting written numbers into a dtype, where they may be rounded but never cut."""

import math
from typing import Any

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.tensors.conversion import torch_to_numpy_dtype_dict
from devtest.tensors.dtype_sets import dtype_name


class CannotHold(Exception):
    """A number is fractional, complex or out of range for a dtype."""

    def __init__(self, number: Any, dtype: torch.dtype) -> None:
        super().__init__(f"{dtype_name(dtype)} cannot hold {number!s:.40}")


def held_as(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    """Return an array, which may be one of Python's numbers, as a CPU tensor of ``dtype``."""
    flat = numbers.ravel()
    tensor = _rounded(flat, dtype) if is_inexact(dtype) else _exact(flat, dtype)
    return tensor.reshape(numbers.shape)


def _exact(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    integers = []
    for number in numbers.tolist():
        if number.imag or not low <= number.real <= high or number.real % 1:
            raise CannotHold(number, dtype)
        integers.append(int(number.real))
    return torch.from_numpy(np.array(integers, torch_to_numpy_dtype_dict[dtype]))


def _rounded(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    try:
        wide = torch.from_numpy(numbers.astype(np.complex128))
    except OverflowError:
        raise CannotHold(max(numbers, key=abs), dtype) from None
    tensor = (wide if dtype.is_complex else wide.real.clone()).to(dtype)
    written, kept = (torch.view_as_real(x.to(torch.complex128)) for x in (wide, tensor))
    # Some casts to float8 saturate or drop the sign, so a finite result proves nothing.
    info = torch.finfo(dtype)
    rounding = info.eps * written.abs().clamp(info.tiny, math.inf)
    is_held = torch.where(written.isfinite(), (kept - written).abs() <= rounding, kept == written)
    is_held |= written.isnan() & kept.isnan()
    if not dtype.is_complex:
        is_held[:, 1] = written[:, 1] == 0
    if not is_held.all():
        raise CannotHold(numbers[int(is_held.all(1).int().argmin())], dtype)
    return tensor
