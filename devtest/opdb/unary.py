"""Elementwise functions of one tensor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import (
    FLOATS,
    FORWARD_AD,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL,
    REAL_AND_BOOL,
    Make,
    defect,
    errors,
    forward_defect,
)
from devtest.opdb.ufunc_helpers import (
    NOT_FINITE,
    as_floats,
    float_unary,
    for_any_element,
    more_samples,
    overflows_early,
    with_keywords,
)
from devtest.opinfo.families import UnaryUfuncInfo
from devtest.opinfo.info import Function
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import complex_types

_POSITIVE = (0, None)
_UNIT = (-1, 1)

_SINC_CANCELS = defect(
    "the derivative of sinc is a difference that cancels near zero",
    when=for_any_element(lambda x: (x != 0) & (x.abs() < 0.05)),
    derivative=1,
    all_devices=True,
)
_SINC_AT_ZERO = defect(
    "the second derivative of sinc is NaN at zero",
    when=for_any_element(lambda x: x == 0),
    match=NOT_FINITE,
    derivative=2,
    all_devices=True,
)
_SIGMOID_OVERFLOWS = defect(
    "the complex sigmoid is NaN, and not 0, where exp(-x) overflows",
    when=for_any_element(lambda x: x.real < -88),
    dtypes=complex_types(),
    match=NOT_FINITE,
    on_cuda=True,
)
_ALIAS_REFUSES_INTEGERS = defect(
    "special.round, an alias of round, refuses integers",
    tests=["test_variants"],
    match="special.round raises NotImplementedError",
)


def _analytic(name: str, ref: Function, *aliases: str, **options: Any) -> UnaryUfuncInfo:
    return float_unary(name, ref, *aliases, dtypes=NUMBERS_AND_BOOL, **options)


def _non_promoting(name: str, ref: Function, *aliases: str, **options: Any) -> UnaryUfuncInfo:
    """Describe a unary function that does not promote integers to floats."""
    return UnaryUfuncInfo(name, ref, aliases=aliases, **FORWARD_AD, **options)


def _sigmoid(x: Any) -> Any:
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, small, 1) / (1 + small)


def _log1p(x: Any) -> Any:
    """Return an accurate log1p. For complex input NumPy adds 1 first, losing a small real part."""
    if not np.iscomplexobj(x):
        return np.log1p(x)
    near_zero = np.log1p(x.real * (2 + x.real) + x.imag**2) / 2 + 1j * np.angle(1 + x)
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _sign(x: Any) -> Any:
    """Return the sign as torch does, which is 0 for NaN."""
    if np.iscomplexobj(x):
        return np.sign(x)
    return np.where(x > 0, 1, np.where(x < 0, -1, 0)).astype(x.dtype)


def _angle(x: Any) -> Any:
    """Return the angle as torch does, which is 0 for a real -0.0."""
    return np.angle(x if np.iscomplexobj(x) else as_floats(x) + 0.0)


def _nan_to_num(
    x: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Any:
    return np.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@more_samples
def _nan_to_num_samples(make: Make) -> Iterator[Any]:
    if make.dtype.is_floating_point:
        values = [[1.5, np.nan, -np.inf], [np.inf, -4.0, 0.25]]
        yield SampleInput(make.of(values), nan=2.0, posinf=7.0, neginf=-3.0)
        yield make.of(values), None, 5.0, -6.0
    else:
        yield SampleInput(make(2, 3), nan=2.0, posinf=7.0, neginf=-3.0)


def _round_to(decimals: int, dtypes: Any) -> UnaryUfuncInfo:
    return _non_promoting(
        "round",
        np.round,
        "special.round",
        variant_test_name=f"decimals_{decimals}".replace("-", "neg_"),
        dtypes=dtypes,
        # Smaller values would all round to zero.
        domain=(-9000, 9000) if decimals < 0 else (None, None),
        # With more decimals the steps are finer than float64, and there is nothing left to round.
        valid=lambda x, decimals: abs(decimals) < 10,
        **with_keywords(decimals=decimals),
    )


def _rejects_dtype(dtype: torch.dtype, pattern: str) -> dict[str, Any]:
    return {"error_inputs_func": errors(lambda make: [(make(3, dtype=dtype), pattern)])}


OPS = [
    _analytic("sin", np.sin),
    _analytic("cos", np.cos),
    _analytic("tan", np.tan),
    _analytic("asin", np.arcsin, "arcsin", domain=_UNIT),
    _analytic("acos", np.arccos, "arccos", domain=_UNIT),
    _analytic("atan", np.arctan, "arctan"),
    _analytic("sinh", np.sinh, defects=[overflows_early()]),
    _analytic("cosh", np.cosh, defects=[overflows_early()]),
    _analytic("tanh", np.tanh, "nn.functional.tanh"),
    _analytic(
        "asinh",
        np.arcsinh,
        "arcsinh",
        dtypesIfCUDA=[*NUMBERS_AND_BOOL, torch.complex32],
        supports_inplace_autograd=False,
    ),
    _analytic("acosh", np.arccosh, "arccosh", domain=(1, None), supports_inplace_autograd=False),
    _analytic("atanh", np.arctanh, "arctanh", domain=_UNIT, supports_inplace_autograd=False),
    _analytic("sinc", np.sinc, "special.sinc", defects=[_SINC_CANCELS, _SINC_AT_ZERO]),
    _analytic("exp", np.exp),
    _analytic("exp2", np.exp2, "special.exp2"),
    _analytic("expm1", np.expm1, "special.expm1"),
    _analytic(
        "sigmoid", _sigmoid, "special.expit", "nn.functional.sigmoid", defects=[_SIGMOID_OVERFLOWS]
    ),
    _analytic("log", np.log, domain=_POSITIVE),
    _analytic("log2", np.log2, domain=_POSITIVE),
    _analytic("log10", np.log10, domain=_POSITIVE),
    _analytic("log1p", _log1p, "special.log1p", domain=(-1, None)),
    _analytic("sqrt", np.sqrt, domain=_POSITIVE),
    _analytic("rsqrt", lambda x: 1 / np.sqrt(x), domain=_POSITIVE),
    _analytic("reciprocal", np.reciprocal),
    float_unary("deg2rad", np.deg2rad, dtypes=REAL_AND_BOOL),
    float_unary("rad2deg", np.rad2deg, dtypes=REAL_AND_BOOL),
    _non_promoting("ceil", np.ceil, dtypes=REAL),
    _non_promoting("floor", np.floor, dtypes=REAL),
    _non_promoting("trunc", np.trunc, "fix", dtypes=REAL),
    _non_promoting(
        "round", np.round, "special.round", dtypes=REAL, defects=[_ALIAS_REFUSES_INTEGERS]
    ),
    _round_to(0, FLOATS),
    _round_to(3, FLOATS),
    _round_to(-3, FLOATS),
    _non_promoting("frac", lambda x: x - np.trunc(x), dtypes=FLOATS),
    _non_promoting(
        "frexp",
        np.frexp,
        dtypes=FLOATS,
        defects=[
            forward_defect(
                "a 16-bit mantissa gets a float32 tangent", match="has dtype torch.float32"
            )
        ],
        **_rejects_dtype(torch.int64, "only supports floating"),
    ),
    _non_promoting("abs", np.abs, "absolute", dtypes=NUMBERS, supports_complex_to_float=True),
    _non_promoting(
        "neg", np.negative, "negative", dtypes=NUMBERS, **_rejects_dtype(torch.bool, "bool tensor")
    ),
    _non_promoting(
        "positive",
        np.positive,
        dtypes=NUMBERS,
        supports_out=False,
        **_rejects_dtype(torch.bool, "bool tensor"),
    ),
    _non_promoting("square", np.square, dtypes=NUMBERS_AND_BOOL),
    _non_promoting(
        "sign", _sign, dtypes=REAL_AND_BOOL, **_rejects_dtype(torch.complex64, "use torch.sgn")
    ),
    _non_promoting("sgn", _sign, dtypes=NUMBERS_AND_BOOL),
    _non_promoting(
        "nan_to_num",
        _nan_to_num,
        dtypes=NUMBERS_AND_BOOL,
        backward_dtypes=FLOATS,
        sample_inputs_func=_nan_to_num_samples,
    ),
    _non_promoting("angle", _angle, dtypes=NUMBERS_AND_BOOL, supports_complex_to_float=True),
    _non_promoting("real", np.real, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _non_promoting(
        "imag",
        np.imag,
        dtypes=complex_types(),
        supports_out=False,
        **_rejects_dtype(torch.float32, "non-complex"),
    ),
    _non_promoting("conj", np.conj, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _non_promoting("conj_physical", np.conj, dtypes=NUMBERS_AND_BOOL),
    _non_promoting(
        "fill",
        lambda x, value: np.full_like(x, value),
        dtypes=NUMBERS_AND_BOOL,
        supports_out=False,
        **with_keywords(value=3),
    ),
]
