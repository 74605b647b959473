"""Casting declared numbers to a dtype, and comparing an operator's results with them.

Both ``OpTest`` and case files use it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import default_tolerance, is_inexact
from devtest.core.equality import EqualityAssertions
from devtest.tensors.conversion import torch_to_numpy_dtype_dict
from devtest.tensors.dtype_sets import dtype_name
from devtest.tensors.tree import tensor_leaves

__unittest = __tracebackhide__ = True


class CastError(Exception):
    """A number is fractional, complex or out of range for a dtype."""

    def __init__(self, number: Any, dtype: torch.dtype) -> None:
        super().__init__(f"{dtype_name(dtype)} cannot hold {number!s:.40}")


def checked_cast(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    """Return an array, whose elements may be Python numbers, as a CPU tensor of ``dtype``.

    A number may be rounded to a floating dtype. One that would be truncated, wrapped or overflowed
    raises ``CastError``.
    """
    flat = numbers.ravel()
    tensor = _to_floats(flat, dtype) if is_inexact(dtype) else _to_integers(flat, dtype)
    return tensor.reshape(numbers.shape)


def _to_integers(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    integers = []
    for number in numbers.tolist():
        if number.imag or not low <= number.real <= high or number.real % 1:
            raise CastError(number, dtype)
        integers.append(int(number.real))
    return torch.from_numpy(np.array(integers, torch_to_numpy_dtype_dict[dtype]))


def _to_floats(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    try:
        wide = torch.from_numpy(numbers.astype(np.complex128))
    except OverflowError:
        raise CastError(max(numbers, key=abs), dtype) from None
    tensor = (wide if dtype.is_complex else wide.real.clone()).to(dtype)
    written, cast = (torch.view_as_real(x.to(torch.complex128)) for x in (wide, tensor))
    # Some casts to float8 saturate or drop the sign, so a finite result proves nothing.
    info = torch.finfo(dtype)
    rounding = info.eps * written.abs().clamp(info.tiny, math.inf)
    is_close = torch.where(written.isfinite(), (cast - written).abs() <= rounding, cast == written)
    is_close |= written.isnan() & cast.isnan()
    if not dtype.is_complex:
        is_close[:, 1] = written[:, 1] == 0
    if not is_close.all():
        raise CastError(numbers[int(is_close.all(1).int().argmin())], dtype)
    return tensor


@dataclasses.dataclass(frozen=True)
class OutputChecker:
    """Calls ``assertEqual`` with a heading, and checks the device.

    ``atol`` or ``rtol`` may be given alone. Neither applies to integers.
    """

    test: EqualityAssertions
    device: str | None
    """The device that every result must be on, or None to accept any."""
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = True
    exact_dtype: bool = True

    def assert_equal(self, what: str, actual: Any, expected: Any) -> None:
        self.test.assertEqual(
            actual,
            expected,
            lambda diagnosis: f"{what} is wrong.\n{diagnosis}",
            equal_nan=self.equal_nan,
            exact_dtype=self.exact_dtype,
            **self._tolerances(actual),
        )
        for tensor in tensor_leaves(actual):
            if self.device and tensor.device.type != torch.device(self.device).type:
                raise AssertionError(f"{what} is on the wrong device: {tensor.device}.")

    def _tolerances(self, actual: Any) -> dict[str, Any]:
        dtype = getattr(actual, "dtype", torch.float64 if isinstance(actual, float) else None)
        is_given = self.atol is not None or self.rtol is not None
        if not (is_given and isinstance(dtype, torch.dtype) and is_inexact(dtype)):
            return {}
        default = default_tolerance(dtype, dtype)
        return {
            "atol": default.atol if self.atol is None else self.atol,
            "rtol": default.rtol if self.rtol is None else self.rtol,
        }


def match_outputs(result: Any, names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return a result's outputs by ``names``, and a label for each output that is left over.

    A dict is matched by its keys, and a named tuple by its fields if they include all the names.
    Anything else is matched by position.
    """
    fields = getattr(type(result), "__match_args__", ()) if isinstance(result, tuple) else ()
    if fields and {name.casefold() for name in names} <= {field.casefold() for field in fields}:
        result = dict(zip(fields, result, strict=True))
    if isinstance(result, Mapping):
        keys = {str(key).casefold(): key for key in result} | {key: key for key in result}
        found = {n: keys.get(n, keys.get(n.casefold())) for n in names}
        outputs = {name: result[key] for name, key in found.items() if key is not None}
        return outputs, [repr(key) for key in result if key not in found.values()]
    if not isinstance(result, tuple | list):
        result = [] if result is None else [result]
    rest = [f"number {number + 1}" for number in range(len(names), len(result))]
    return dict(zip(names, result, strict=False)), rest


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)
