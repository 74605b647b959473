"""Elementwise sums, differences, products, quotients and remainders."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import (
    FORWARD_AD,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL,
    REAL_AND_BOOL,
    Make,
    defect,
    errors,
    samples,
)
from devtest.opdb.ufunc_helpers import (
    NO_GRADIENT,
    NOT_FINITE,
    as_floats,
    binary,
    coefficient,
    float_binary,
    for_any_element,
    more_samples,
    promoting_to_float,
    reflected,
    swapped,
    with_keywords,
)
from devtest.opinfo.families import BinaryUfuncInfo
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput

_ANY_NUMBERS: dict[str, Any] = {"supports_two_python_scalars": True}
_NONZERO = {"exclude_zero": True}

_RECIPROCAL_OVERFLOWS = defect(
    "the derivative of y / x squares 1 / x in float16, which overflows below 0.004",
    when=for_any_element(lambda x, y: x.abs() < 0.004),
    dtypes=[torch.float16],
    match=NOT_FINITE,
    derivative=1,
    all_devices=True,
)


def _add(x: Any, y: Any, *, alpha: Any = None) -> Any:
    return np.add(x, y if alpha is None else alpha * y)


def _sub(x: Any, y: Any, *, alpha: Any = None) -> Any:
    return np.subtract(x, y if alpha is None else alpha * y)


@more_samples
def _alpha_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3, 5), make(5), alpha=coefficient(make.dtype))


@errors
def _alpha_errors(make: Make) -> Iterator[Any]:
    whole = make(3, dtype=torch.int64)
    yield SampleInput(whole, whole, alpha=0.5), "must not be a floating point number"
    yield (make(2, 3), make(2)), "must match the size"


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return np.divide(as_floats(x), as_floats(y))
    if rounding_mode == "floor":
        return np.floor_divide(x, y)
    if np.result_type(x, y).kind in "iu":
        return (x - np.fmod(x, y)) // y
    return np.trunc(np.divide(x, y))


def _has_no_integer_zero_divisor(x: Any, y: Any, **options: Any) -> bool:
    """Reject integer division by zero, which is an error on the CPU and undefined elsewhere."""
    divisor = torch.as_tensor(y)
    return divisor.is_floating_point() or bool(divisor.all())


@errors
def _division_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3), make(3), rounding_mode="up"), "expected rounding_mode to be one of"


_DIVIDES: dict[str, Any] = {
    "dtypes": REAL,
    "rhs_make_tensor_kwargs": _NONZERO,
    "valid": _has_no_integer_zero_divisor,
}


def _rounded_division(mode: str) -> BinaryUfuncInfo:
    options = _DIVIDES | _ANY_NUMBERS | with_keywords(rounding_mode=mode)
    return binary("div", _divide, "divide", variant_test_name=f"{mode}_rounding", **options)


OPS = [
    binary(
        "add",
        _add,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_alpha_samples,
        error_inputs_func=_alpha_errors,
        **_ANY_NUMBERS,
    ),
    binary(
        "sub",
        _sub,
        "subtract",
        dtypes=NUMBERS,
        sample_inputs_func=_alpha_samples,
        error_inputs_func=_alpha_errors,
        **_ANY_NUMBERS,
    ),
    binary(
        "rsub", swapped(_sub), dtypes=NUMBERS, sample_inputs_func=_alpha_samples, supports_out=False
    ),
    binary("mul", np.multiply, "multiply", dtypes=NUMBERS_AND_BOOL, **_ANY_NUMBERS),
    float_binary(
        "div",
        np.divide,
        "divide",
        variant_test_name="no_rounding_mode",
        operator_variant=operator.truediv,
        inplace_operator_variant=operator.itruediv,
        dtypes=NUMBERS_AND_BOOL,
        rhs_make_tensor_kwargs=_NONZERO,
        error_inputs_func=_division_errors,
        **_ANY_NUMBERS,
    ),
    _rounded_division("trunc"),
    _rounded_division("floor"),
    OpInfo(
        "div",
        _divide,
        variant_test_name="scalar_rounding",
        op=lambda x, y, **mode: torch.ops.aten.div.Scalar_mode(x, y, **mode),
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=samples(
            lambda make: (SampleInput(make(3, 7), 3, rounding_mode=m) for m in ("floor", "trunc"))
        ),
        valid=_has_no_integer_zero_divisor,
        supports_out=False,
        **FORWARD_AD,
    ),
    float_binary(
        "true_divide",
        np.divide,
        dtypes=NUMBERS_AND_BOOL,
        rhs_make_tensor_kwargs=_NONZERO,
        **_ANY_NUMBERS,
    ),
    BinaryUfuncInfo(
        "floor_divide",
        np.floor_divide,
        operator_variant=operator.floordiv,
        inplace_operator_variant=operator.ifloordiv,
        **_DIVIDES,
        **_ANY_NUMBERS,
        **NO_GRADIENT,
    ),
    binary(
        "fmod", np.fmod, sample_inputs_func=more_samples(lambda make: [(make(19), 3)]), **_DIVIDES
    ),
    binary(
        "remainder",
        np.remainder,
        operator_variant=operator.mod,
        inplace_operator_variant=operator.imod,
        supports_one_python_scalar=True,
        **_DIVIDES,
    ),
    reflected("__radd__", np.add, dtypes=NUMBERS_AND_BOOL),
    reflected("__rsub__", np.subtract, dtypes=NUMBERS),
    reflected("__rmul__", np.multiply, dtypes=NUMBERS_AND_BOOL),
    reflected(
        "__rdiv__",
        promoting_to_float(np.divide),
        dtypes=NUMBERS_AND_BOOL,
        lhs_make_tensor_kwargs=_NONZERO,
        promotes_int_to_float=True,
        defects=[_RECIPROCAL_OVERFLOWS],
    ),
    reflected(
        "__rmod__",
        np.remainder,
        dtypes=REAL,
        lhs_make_tensor_kwargs=_NONZERO,
        valid=swapped(_has_no_integer_zero_divisor),
    ),
]
