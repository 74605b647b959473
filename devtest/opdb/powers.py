"""Elementwise powers, and functions of exponents."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.compare.tolerance import is_inexact
from devtest.opdb.shorthand import (
    FLOATS,
    INEXACT,
    NUMBERS,
    NUMBERS_AND_BOOL,
    Make,
    defect,
    errors,
    forward_defect,
    known_difference,
)
from devtest.opdb.ufunc_helpers import (
    NOT_FINITE,
    TENSORS_ONLY,
    binary,
    float_binary,
    for_any_element,
    more_samples,
    reflected,
)
from devtest.tensors.dtype_sets import complex_types

_BASES = {"low": 0.125, "high": 4}
_EXPONENTS = {"low": 0, "high": 4}

_ZERO_TO_THE_ZERO = defect(
    "a complex 0 to the power of a tensor's 0 is NaN, and not 1",
    when=for_any_element(lambda x, y: (x == 0) & (y == 0)),
    dtypes=complex_types(),
    match=NOT_FINITE,
)
_ZERO_BASE_HAS_NO_GRADIENT = defect(
    "the gradient of a complex power is NaN where the base is 0",
    when=for_any_element(lambda x, y: (x == 0) | (y == 0)),
    dtypes=complex_types(),
    match=NOT_FINITE,
    derivative=1,
    all_devices=True,
)
_LDEXP_OVERFLOWS = known_difference(
    "ldexp is documented as x * 2**n, and 2**n can overflow though the product would not",
    when=for_any_element(lambda x, n: n.real >= 128),
    match=NOT_FINITE,
    all_devices=True,
)
_LOGADDEXP_UNDERFLOWS = defect(
    "the complex logaddexp is NaN where exp(low - high) is subnormal",
    when=for_any_element(lambda x, y: (x - y).real.abs() > 87),
    dtypes=complex_types(),
    match=NOT_FINITE,
)
_LOGADDEXP_CURVATURE = defect(
    "the second derivative is NaN where the exponential of the operands' difference overflows",
    when=for_any_element(lambda x, y: (x - y).real.abs() > 11),
    match=NOT_FINITE,
    derivative=2,
    all_devices=True,
)


@more_samples
def _power_samples(make: Make) -> Iterator[Any]:
    """Yield the exponents for which kernels have special paths: square roots and small integers."""
    for exponent in (2, 0.5, -0.5) if is_inexact(make.dtype) else (2,):
        yield make(19, **_BASES), exponent
    yield 2, make(19, **_EXPONENTS)


@errors
def _power_errors(make: Make) -> Iterator[Any]:
    yield (make(3, dtype=torch.int64), -1), "Integers to negative integer powers"


def _logaddexp(x: Any, y: Any) -> Any:
    if not np.iscomplexobj(x):
        return np.logaddexp(x, y)
    high, low = np.where(x.real < y.real, y, x), np.where(x.real < y.real, x, y)
    return high + np.log1p(np.exp(low - high))


OPS = [
    binary(
        "pow",
        np.power,
        dtypes=NUMBERS,
        lhs_make_tensor_kwargs=_BASES,
        rhs_make_tensor_kwargs=_EXPONENTS,
        sample_inputs_func=_power_samples,
        error_inputs_func=_power_errors,
        supports_one_python_scalar=True,
        supports_inplace_autograd=False,
        defects=[_ZERO_TO_THE_ZERO, _ZERO_BASE_HAS_NO_GRADIENT],
    ),
    float_binary(
        "float_power",
        np.power,
        dtypes=NUMBERS_AND_BOOL,
        lhs_make_tensor_kwargs=_BASES,
        rhs_make_tensor_kwargs=_EXPONENTS,
        supports_one_python_scalar=True,
        defects=[_ZERO_TO_THE_ZERO, _ZERO_BASE_HAS_NO_GRADIENT],
    ),
    reflected(
        "__rpow__",
        np.power,
        dtypes=NUMBERS,
        lhs_make_tensor_kwargs=_EXPONENTS,
        rhs_make_tensor_kwargs=_BASES,
        defects=[_ZERO_TO_THE_ZERO, _ZERO_BASE_HAS_NO_GRADIENT],
    ),
    float_binary(
        "ldexp",
        lambda x, n: x * np.exp2(n),
        dtypes=NUMBERS_AND_BOOL,
        defects=[
            _LDEXP_OVERFLOWS,
            forward_defect(
                "a 0-d result gets a tangent in double precision",
                when=lambda x, n: x.ndim == n.ndim == 0,
                match="has dtype",
            ),
        ],
        **TENSORS_ONLY,
    ),
    binary(
        "logaddexp",
        _logaddexp,
        dtypes=INEXACT,
        defects=[_LOGADDEXP_UNDERFLOWS, _LOGADDEXP_CURVATURE],
        **TENSORS_ONLY,
    ),
    binary(
        "logaddexp2", np.logaddexp2, dtypes=FLOATS, defects=[_LOGADDEXP_CURVATURE], **TENSORS_ONLY
    ),
]
