"""Losses that compare two tensors element by element."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional
from devtest.opdb.nn.float16_defects import epsilon_underflows, overflows
from devtest.opdb.shorthand import (
    FLOATS,
    INEXACT,
    REAL,
    Make,
    defect,
    errors,
    forward_defect,
    samples,
    scipy_special,
)
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput

Operands = Callable[..., tuple[Any, ...]]
"""A function that makes a loss's tensor arguments from a ``Make`` and a shape."""


def reduced(losses: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    total = np.sum(losses)
    divisors = {"sum": 1, "mean": np.size(losses), "batchmean": len(np.atleast_1d(losses))}
    return total / divisors[reduction]


def signs(make: Make, *shape: int) -> Any:
    """Return targets of 1 and, if the dtype has it, -1."""
    return make.constant.of(1 - 2 * make.index(1 + make.dtype.is_signed, *shape))


def are_signs(target: Any) -> bool:
    return bool((target.double().abs() == 1).all())


def loss(name: str, terms: Function, inputs: Function, **options: Any) -> OpInfo:
    """Describe a loss, given the reference ``terms`` for its result with ``reduction="none"``."""

    def ref(*args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
        return reduced(terms(*args, **kwargs), reduction)

    return functional(name, ref, inputs, error_inputs_func=unknown_reduction(inputs), **options)


def unknown_reduction(inputs: Function) -> Function:
    @errors
    def refused(make: Make) -> Iterator[Any]:
        sample = next(inputs(make.op, make.device, make.dtype, False))
        sample.kwargs["reduction"] = "median"
        yield sample, "not (a )?valid", ValueError

    return refused


def _elementwise(
    name: str, terms: Function, operands: Operands, *settings: dict[str, Any], **options: Any
) -> OpInfo:
    """Describe a loss of tensors of one shape, with a sample for each reduction."""
    given = (*settings, {}, {})
    first: dict[str, Any] = {"reduction": "none"} | given[0]
    second: dict[str, Any] = {"reduction": "sum"} | given[1]

    @samples
    def inputs(make: Make) -> Iterator[SampleInput]:
        yield SampleInput(*operands(make, 3, 7), **first)
        yield SampleInput(*operands(make, 2, 3, 5), **second)
        yield SampleInput(*operands(make, 11))

    def of_one_shape(*tensors: Any, **kwargs: Any) -> Any:
        require(len({x.shape for x in tensors}) == 1)
        return terms(*tensors, **kwargs)

    return loss(name, of_one_shape, inputs, **options)


def _huber(x: Any, target: Any, delta: float = 1.0) -> Any:
    require(delta > 0)
    distance = np.abs(x - target)
    return np.where(distance < delta, distance**2 / 2, delta * (distance - delta / 2))


def _smooth_l1(x: Any, target: Any, beta: float = 1.0) -> Any:
    return _huber(x, target, beta) / beta if beta else np.abs(x - target)


def _binary_cross_entropy(x: Any, target: Any, weight: Any = 1) -> Any:
    require(all(((p >= 0) & (p <= 1)).all() for p in (x, target)))
    hit, miss = np.maximum(np.log(x), -100), np.maximum(np.log1p(-x), -100)
    return -weight * (target * hit + (1 - target) * miss)


def with_logits(x: Any, target: Any, weight: Any = 1, pos_weight: Any = 1) -> Any:
    require(x.shape == target.shape == np.broadcast(x, weight, pos_weight).shape)
    return weight * (pos_weight * target * np.logaddexp(0, -x) + (1 - target) * np.logaddexp(0, x))


def _kl_div(x: Any, target: Any, log_target: bool = False) -> Any:
    if log_target:
        return np.exp(target) * (target - x)
    return scipy_special.xlogy(target, target) - target * x


def _poisson(
    x: Any, target: Any, log_input: bool = True, full: bool = False, eps: float = 1e-8
) -> Any:
    require(not (target < 0).any())
    x, target = x.astype(float), target.astype(float)
    terms = np.exp(x) - target * x if log_input else x - target * np.log(x + eps)
    stirling = target * np.log(target) - target + np.log(2 * math.pi * target) / 2
    return terms + np.where(full & (target > 1), stirling, 0)


def _gaussian(x: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6) -> Any:
    require(not (var < 0).any())
    var = np.maximum(var, eps)
    return (np.log(var) + (x - target) ** 2 / var + full * math.log(2 * math.pi)) / 2


def _soft_margin(x: Any, target: Any) -> Any:
    return np.log1p(np.exp(-target * x)) if np.iscomplexobj(x) else np.logaddexp(0, -target * x)


def _hinge_embedding(x: Any, target: Any, margin: float = 1.0) -> Any:
    return np.where(target > 0, x, np.maximum(margin - x, 0))


def _pair(make: Make, *shape: int) -> tuple[Any, ...]:
    return make(*shape, low=-3, high=3), make(*shape, low=-3, high=3)


def _probabilities(make: Make, *shape: int) -> tuple[Any, ...]:
    return make(*shape, low=0.05, high=0.95), make(*shape, low=0.05, high=0.95)


def _with_sign_targets(make: Make, *shape: int) -> tuple[Any, ...]:
    return make(*shape, low=-3, high=3), signs(make, *shape)


def _binary_samples(**domain: float) -> Function:
    @samples
    def inputs(make: Make) -> Iterator[SampleInput]:
        def operands(*shape: int) -> tuple[Any, ...]:
            return make(*shape, **domain), make(*shape, low=0, high=1)

        weights: dict[str, Any] = {"weight": make.constant(3, 7, low=0.1)}
        if not domain:
            weights["pos_weight"] = make.constant(7, low=0.1)
        yield SampleInput(*operands(3, 7), **weights, reduction="none")
        yield SampleInput(*operands(2, 3, 5), reduction="sum")
        yield SampleInput(*operands(11))

    return inputs


_WRITES_TO_A_MISSING_TANGENT = forward_defect(
    "the backward of the mean raises if grad_output has no tangent",
    match="ZeroTensors are immutable",
    derivative=2,
)

OPS = [
    _elementwise("l1_loss", lambda x, target: np.abs(x - target), _pair, dtypes=INEXACT),
    _elementwise(
        "mse_loss",
        lambda x, target: (x - target) ** 2,
        _pair,
        defects=[_WRITES_TO_A_MISSING_TANGENT],
    ),
    _elementwise("smooth_l1_loss", _smooth_l1, _pair, {"beta": 2.5}, {"beta": 0.0}),
    _elementwise("huber_loss", _huber, _pair, {"delta": 2.5}, supports_fwgrad_bwgrad=False),
    _elementwise(
        "soft_margin_loss",
        _soft_margin,
        _with_sign_targets,
        supports_fwgrad_bwgrad=False,
        dtypes=INEXACT,
        backward_dtypes=FLOATS,
        defects=[
            defect(
                "the exponential overflows where the loss is only large",
                when=lambda x, target, **_: (-target * x).exp().isinf().any(),
                all_devices=True,
            )
        ],
    ),
    _elementwise(
        "hinge_embedding_loss",
        _hinge_embedding,
        _with_sign_targets,
        {"margin": 2.0},
        valid=lambda x, target, **_: are_signs(target),
    ),
    _elementwise(
        "margin_ranking_loss",
        lambda x, other, target, margin=0: np.maximum(-target * (x - other) + margin, 0),
        lambda make, *shape: (*_pair(make, *shape), signs(make, *shape)),
        {"margin": 2.0},
        dtypes=REAL,
    ),
    _elementwise(
        "kl_div", _kl_div, _probabilities, {"log_target": True}, {"reduction": "batchmean"}
    ),
    _elementwise(
        "poisson_nll_loss",
        _poisson,
        lambda make, *shape: (make(*shape, low=1, high=4), make(*shape, low=0, high=5)),
        {"full": True},
        {"log_input": False, "eps": 0.01},
        dtypes=REAL,
    ),
    _elementwise(
        "gaussian_nll_loss",
        _gaussian,
        lambda make, *shape: (*_pair(make, *shape), make(*shape, low=0.5)),
        {"full": True, "eps": 1e-4},
        supports_tracing=False,
        defects=[overflows("the squared error", all_devices=True)],
        # As torch documents, autograd ignores the clamping of var to eps.
        valid=lambda x, target, var, eps=1e-6, **_: not (var < eps).any(),
    ),
    loss(
        "binary_cross_entropy",
        _binary_cross_entropy,
        _binary_samples(low=0.05, high=0.95),
        defects=[
            epsilon_underflows(
                lambda x, *args, **kwargs: (x * (1 - x) == 0).any(), derivative=1, on_cuda=True
            )
        ],
    ),
    loss("binary_cross_entropy_with_logits", with_logits, _binary_samples()),
]
