"""Putting written numbers into a dtype, where they may be rounded but never cut."""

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


__unittest = __tracebackhide__ = True


@dataclasses.dataclass(frozen=True)
class Judge:
    """``assertEqual`` with a heading. A tolerance may be given alone, and is not for integers."""

    test: EqualityAssertions
    device: str | None
    """Where every result must be, if anywhere."""
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = True
    exact_dtype: bool = True

    def hold(self, what: str, actual: Any, expected: Any) -> None:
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
    """Return a result's outputs under ``names``, and what to call each one that is left over.

    The keys of a dict must be the names. So may a named tuple's fields; all else goes by order.
    """
    fields = getattr(type(result), "__match_args__", ()) if isinstance(result, tuple) else ()
    if fields and {name.casefold() for name in names} <= {field.casefold() for field in fields}:
        result = dict(zip(fields, result, strict=True))
    if isinstance(result, Mapping):
        keys = {str(key).casefold(): key for key in result} | {key: key for key in result}
        found = {n: keys.get(n, keys.get(n.casefold())) for n in names}
        outputs = {name: result[key] for name, key in found.items() if key is not None}
        return outputs, [repr(key) for key in result if key not in found.values()]
    values = result if isinstance(result, tuple | list) else () if result is None else (result,)
    rest = [f"number {number + 1}" for number in range(len(names), len(values))]
    return dict(zip(names, values, strict=False)), rest


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)
