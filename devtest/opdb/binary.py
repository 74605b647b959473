"""Elementwise functions of two tensors, apart from arithmetic and powers."""

from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import FLOATS, REAL_AND_BOOL, defect, scipy_special
from devtest.opdb.ufunc_helpers import (
    INTEGERS,
    NO_GRADIENT,
    NOT_FINITE,
    TENSORS_ONLY,
    binary,
    float_binary,
    for_any_element,
)
from devtest.opinfo.families import BinaryUfuncInfo
from devtest.tensors.dtype_sets import floating_types, floating_types_and

_ATAN2_OVERFLOWS = defect(
    "the derivative of atan2 takes 1 / (x**2 + y**2) in float16, which overflows below 0.004",
    when=for_any_element(lambda y, x: y.hypot(x) < 0.004),
    dtypes=[torch.float16],
    match=NOT_FINITE,
    derivative=1,
    all_devices=True,
)
_COPYSIGN_CURVES = defect(
    "the derivative of copysign is taken as result / x, whose own derivative fails to cancel",
    when=for_any_element(lambda x, y: x.abs() < 0.25),
    derivative=2,
    all_devices=True,
)
_NEXTAFTER_AT_TIES = defect(
    "nextafter(x, x) is x, but neither operand gets a gradient",
    when=for_any_element(torch.eq),
    derivative=1,
    all_devices=True,
)
_GCD_IS_NEGATIVE = defect(
    "gcd can be negative for the least integer, whose absolute value overflows",
    when=lambda *operands: any((x == torch.iinfo(x.dtype).min).any() for x in operands),
    dtypes=[torch.int8, torch.int16, torch.int32, torch.int64],
    on_cuda=True,
)


def _complex(real: Any, imag: Any) -> Any:
    """Build a complex array. ``real + 1j * imag`` would turn an infinite part into NaN."""
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, imag, np.complex64))
    result.real, result.imag = real, imag
    return result


def _verify_step_direction(result: Any, x: Any, y: Any) -> None:
    """Check the direction of the step, which is too small for the tolerance to detect."""
    assert np.array_equal(np.sign(result - x), np.sign(y - x)), "It does not move towards other."


OPS = [
    float_binary(
        "atan2",
        np.arctan2,
        "arctan2",
        dtypes=REAL_AND_BOOL,
        defects=[_ATAN2_OVERFLOWS],
        **TENSORS_ONLY,
    ),
    float_binary("copysign", np.copysign, dtypes=REAL_AND_BOOL, defects=[_COPYSIGN_CURVES]),
    float_binary(
        "xlogy",
        scipy_special.xlogy,
        "special.xlogy",
        dtypes=REAL_AND_BOOL,
        rhs_make_tensor_kwargs={"low": 0.01},
        supports_one_python_scalar=True,
    ),
    binary("hypot", np.hypot, dtypes=FLOATS, **TENSORS_ONLY),
    binary("complex", _complex, dtypes=floating_types_and(torch.float16), **TENSORS_ONLY),
    binary(
        "polar",
        lambda size, angle: _complex(size * np.cos(angle), size * np.sin(angle)),
        dtypes=floating_types(),
        domain=(0, None),
        **TENSORS_ONLY,
    ),
    binary(
        "nextafter",
        np.nextafter,
        verify=_verify_step_direction,
        dtypes=FLOATS,
        defects=[_NEXTAFTER_AT_TIES],
        supports_autograd=torch.__version__ >= "2.13",
        **TENSORS_ONLY,
    ),
    BinaryUfuncInfo(
        "gcd", np.gcd, dtypes=INTEGERS, defects=[_GCD_IS_NEGATIVE], **TENSORS_ONLY, **NO_GRADIENT
    ),
    BinaryUfuncInfo("lcm", np.lcm, dtypes=INTEGERS, **TENSORS_ONLY, **NO_GRADIENT),
]
