"""Activation functions."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import BACKWARD_ONLY, NN_DEFAULTS, functional
from devtest.opdb.shorthand import (
    FLOATS,
    INEXACT,
    NUMBERS,
    REAL,
    Make,
    defect,
    errors,
    forward_defect,
    known_difference,
    samples,
    scipy_special,
)
from devtest.opinfo.families import UnaryUfuncInfo
from devtest.opinfo.info import Function
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import complex_types

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activation(
    name: str,
    ref: Function,
    *settings: dict[str, Any],
    required: dict[str, Any] | None = None,
    inplace: bool = False,
    **options: Any,
) -> UnaryUfuncInfo:
    """Describe an elementwise activation, with a sample for each dict in ``settings``."""
    usual = required or {}

    @samples
    def inputs(make: Make) -> Iterator[SampleInput]:
        for keywords in settings:
            yield SampleInput(make(3, 7, low=-4, high=4), **keywords)
        yield SampleInput(make(20), **usual)
        yield SampleInput(make(), **usual)

    options.setdefault("sample_inputs_func", inputs)
    return UnaryUfuncInfo(
        f"nn.functional.{name}",
        ref,
        sample_kwargs=lambda device, dtype, x: (dict(usual), dict(usual)),
        inplace_variant=functools.partial(getattr(F, name), inplace=True) if inplace else None,
        **NN_DEFAULTS | options,
    )


def _silu(**options: Any) -> UnaryUfuncInfo:
    overflows = defect(
        "a complex number far to the left gives NaN, not 0",
        when=lambda x: x.is_complex() and (-x.real).exp().isinf().any(),
        on_cuda=True,
    )
    return _activation(
        "silu", lambda x: x / (1 + np.exp(-x)), inplace=True, defects=[overflows], **options
    )


def _raises(pattern: str, kind: type[Exception] = RuntimeError, **keywords: Any) -> Function:
    return errors(lambda make: [(SampleInput(make(3), **keywords), pattern, kind)])


def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return np.where(x > 0, x, negative_slope * x)


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _celu(x: Any, alpha: float = 1.0) -> Any:
    require(alpha != 0)
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / alpha))


def _hardtanh(x: Any, min_val: float = -1, max_val: float = 1) -> Any:
    require(min_val <= max_val)
    if x.dtype.kind != "f":
        min_val, max_val = int(min_val), int(max_val)
    return np.clip(x, min_val, max_val)


def _hardsigmoid(x: Any) -> Any:
    return np.clip(x / 6 + 0.5, 0, 1)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    require(beta != 0)
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _softshrink(x: Any, lambd: float = 0.5) -> Any:
    require(lambd >= 0)
    return x - np.clip(x, -lambd, lambd)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * scipy_special.ndtr(x)
    return x * scipy_special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _rrelu(x: Any, lower: float = 1 / 8, upper: float = 1 / 3) -> Any:
    require(lower <= upper)
    return _leaky_relu(x, (lower + upper) / 2)


def _has_random_slopes(y: Any, x: Any, lower: float, upper: float, training: bool) -> None:
    if not training:
        return assert_near(y, _rrelu(x, lower, upper))
    assert_near(y, np.clip(y, _leaky_relu(x, upper), _leaky_relu(x, lower)))
    if (slopes := y[x < -0.1] / x[x < -0.1]).size > 100:
        fifth = (upper - lower) / 5
        assert slopes.min() <= lower + fifth <= upper - fifth <= slopes.max()
    return None


def _prelu(x: Any, weight: Any) -> Any:
    require(weight.ndim <= 1 and weight.size in (1, x.shape[1] if x.ndim > 1 else 1))
    return _leaky_relu(x, weight.reshape((-1,) + (1,) * (x.ndim - 2) if x.ndim else ()))


def _glu(x: Any, dim: int = -1) -> Any:
    value, gate = np.split(x, 2, dim)
    return value * scipy_special.expit(gate)


OPS = [
    _activation("relu", lambda x: np.maximum(x, 0), inplace=True, dtypes=REAL),
    _activation("relu6", lambda x: np.clip(x, 0, 6), inplace=True, dtypes=REAL),
    _activation("leaky_relu", _leaky_relu, {"negative_slope": 0.3}, inplace=True),
    _activation("elu", _elu, {"alpha": 1.7}, inplace=True),
    _activation(
        "celu",
        _celu,
        {"alpha": 1.7},
        inplace=True,
        error_inputs_func=_raises("alpha cannot be 0", alpha=0.0),
        defects=[
            forward_defect(
                "the gradient of a 0-d input gets a float64 tangent",
                when=lambda x, **settings: x.ndim == 0,
                match="has dtype torch.float64",
                derivative=2,
            )
        ],
    ),
    _activation("selu", lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), inplace=True),
    _activation(
        "gelu",
        _gelu,
        {"approximate": "tanh"},
        supports_out=True,
        defects=[defect("an out= with gaps is not filled", tests=["test_out"], match="with gaps")],
        error_inputs_func=_raises("approximate argument must be", approximate="cubic"),
    ),
    _silu(dtypes=INEXACT, backward_dtypes=FLOATS),
    _silu(
        variant_test_name="complex",
        sample_inputs_func=samples(
            lambda make: [make(3, 7), make()] if make.dtype.is_complex else []
        ),
        dtypes=complex_types(),
        supports_autograd=False,
        **BACKWARD_ONLY,
    ),
    _activation("mish", lambda x: x * np.tanh(np.logaddexp(0, x)), inplace=True),
    _activation(
        "hardtanh",
        _hardtanh,
        {"min_val": -2.0, "max_val": 3.0},
        inplace=True,
        dtypes=set(REAL) - {torch.uint8},
        error_inputs_func=_raises("cannot be greater", ValueError, min_val=1.0, max_val=0.0),
    ),
    _activation(
        "hardsigmoid",
        _hardsigmoid,
        inplace=True,
        supports_gradgrad=False,
        supports_fwgrad_bwgrad=False,
    ),
    _activation("hardswish", lambda x: x * _hardsigmoid(x), inplace=True),
    _activation(
        "hardshrink",
        lambda x, lambd=0.5: np.where(np.abs(x) <= lambd, 0, x),
        {"lambd": 1.5},
        supports_out=True,
    ),
    _activation(
        "softshrink",
        _softshrink,
        {"lambd": 1.5},
        supports_out=True,
        error_inputs_func=_raises("lambda must be", lambd=-1.0),
    ),
    _activation("tanhshrink", lambda x: x - np.tanh(x + 0.0), dtypes=NUMBERS),
    _activation(
        "softsign",
        lambda x: x / (1 + np.abs(x + 0.0)),
        dtypes=NUMBERS,
        defects=[
            known_difference(
                "the documented 1 + |x| wraps round at the ends of an integer dtype",
                when=lambda x: not x.is_complex() and (x.abs() + 1 <= 0).any(),
                all_devices=True,
            )
        ],
    ),
    _activation("softplus", _softplus, {"beta": 2.0, "threshold": 3.0}, supports_out=True),
    _activation("logsigmoid", lambda x: -np.logaddexp(0, -x), supports_out=True),
    _activation(
        "threshold",
        lambda x, threshold, value: np.where(x <= threshold, value, x),
        required={"threshold": 2, "value": 7},
        inplace=True,
        dtypes=REAL,
    ),
    _activation(
        "rrelu",
        _rrelu,
        {"lower": 0.2, "upper": 0.7},
        inplace=True,
        error_inputs_func=_raises("Lower bound should be less", lower=0.5, upper=0.1),
    ),
    functional(
        "rrelu",
        None,
        samples(lambda make: [(make(9, 40), 0.1, 0.9, True)]),
        variant_test_name="training",
        dtypes=set(FLOATS) - {torch.float16},
        is_random=True,
        verify=_has_random_slopes,
        valid=lambda x, lower, upper, training: lower <= upper,
    ),
    functional(
        "prelu",
        _prelu,
        samples(lambda make: [(make(2, 3, 5), make(3)), (make(7), make(1)), (make(), make())]),
        defects=[
            defect(
                "at 0 the slope is the weight, but has no derivative by it",
                when=lambda x, weight: (x == 0).any(),
                derivative=2,
                all_devices=True,
            )
        ],
        error_inputs_func=errors(lambda make: [((make(2, 3), make(2)), "Mismatch of parameter")]),
    ),
    functional(
        "glu",
        _glu,
        samples(lambda make: [(make(3, 4, 5), 1), (make(6, 5), 0), make(3, 8)]),
        error_inputs_func=errors(lambda make: [(make(2, 3), "must be even")]),
        defects=[
            forward_defect(
                "it has no 16-bit kernel",
                match='"glu_jvp_cpu" not implemented',
                dtypes=[torch.float16, torch.bfloat16],
                all_devices=False,
            )
        ],
    ),
]
