"""Holding what an operator gave to what was declared, in the words of both fronts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devtest.compare.tolerance import default_tolerance, is_inexact
from devtest.core.equality import EqualityAssertions
from devtest.opcheck.checks.consistency import tensors_in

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
        for tensor in tensors_in(actual):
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
