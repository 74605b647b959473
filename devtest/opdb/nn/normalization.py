"""Normalisation over batches, instances, groups, layers and neighbouring channels."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from devtest.core.skipping import onlyCUDA
from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional, layer
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.shorthand import FLOATS, INEXACT, Make, defect, errors, known_difference, samples
from devtest.opinfo.info import SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.torch_names.decorators import disablecuDNN


def _standardized(x: Any, axes: tuple[int, ...], eps: float) -> tuple[Any, Any, Any]:
    """Return ``x`` with zero mean and unit variance, its mean, and its reciprocal std."""
    require(all(x.shape[axis] for axis in axes))
    mean, scale = x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + eps) ** -0.5
    return (x - mean) * scale, mean, scale


def _affine(y: Any, weight: Any, bias: Any) -> Any:
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    """Shape optional vectors so that they broadcast along dim 1 of ``x``."""
    require(x.shape[1] > 0 and all(v is None or v.shape == x.shape[1:2] for v in vectors))
    return [None if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _trailing_axes(x: Any, shape: Sequence[int], *parameters: Any) -> tuple[int, ...]:
    require(x.shape[-len(shape) :] == tuple(shape))
    require(all(each is None or each.shape == tuple(shape) for each in parameters))
    return tuple(range(-len(shape), 0))


def _native_layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    y, mean, scale = _standardized(x, _trailing_axes(x, normalized_shape, weight, bias), eps)
    return _affine(y, weight, bias), mean, scale


def _rms_norm(x: Any, normalized_shape: Any, weight: Any, eps: float) -> Any:
    axes = _trailing_axes(x, normalized_shape, weight)
    return _affine(x / np.sqrt((x * x).mean(axes, keepdims=True) + eps), weight, None)


def _group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    require(num_groups > 0 and x.shape[1] % num_groups == 0)
    y, mean, scale = _standardized(x.reshape(len(x), num_groups, -1), (2,), eps)
    return _affine(y.reshape(x.shape), *_by_channel(x, weight, bias)), mean[..., 0], scale[..., 0]


def _native_group_norm(
    x: Any, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    require(x.shape[:2] == (batch, channels) and x.size == batch * channels * area)
    return _group_norm(x, groups, weight, bias, eps)


def _running_stats_norm(
    x: Any,
    axes: tuple[int, ...],
    running: Sequence[Any],
    affine: Sequence[Any],
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Normalize by the running statistics, or in training by those over ``axes``.

    In training, this also updates the running statistics.
    """
    mean, variance = _by_channel(x, *running)
    require(x.size > 0 and (variance is None or not (variance < 0).any()))
    if not training:
        return _affine((x - mean) / np.sqrt(variance + eps), *_by_channel(x, *affine)), None, None
    y, own_mean, scale = _standardized(x, axes, eps)
    require(own_mean.size < x.size)
    if mean is not None:
        mean += momentum * (own_mean.mean(0) - mean)
        variance += momentum * (x.var(axes, ddof=1, keepdims=True).mean(0) - variance)
    return _affine(y, *_by_channel(x, *affine)), own_mean.ravel(), scale.ravel()


def _native_batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    axes = (0, *range(2, x.ndim))
    return _running_stats_norm(
        x, axes, running or [None] * 2, (weight, bias), training, momentum, eps
    )


def _batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    return _native_batch_norm(x, weight, bias, mean, variance, *settings)[0]


def _instance_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    return _running_stats_norm(
        x, tuple(range(2, x.ndim)), (mean, variance), (weight, bias), *settings
    )[0]


def _local_response_norm(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Any:
    require(x.ndim > 2 and size > 0)
    squares = np.pad(x * x, [(0, 0), (size // 2, (size - 1) // 2)] + [(0, 0)] * (x.ndim - 2))
    means = sliding_window_view(squares, size, 1).mean(-1).astype(x.dtype)
    return x / (k + alpha * means) ** beta


def _normalize(x: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    return x / np.maximum(np.linalg.norm(x, p, dim, keepdims=True), eps)


@samples
def _layer_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), (11,), make(11), make(11), 1e-5
    yield make(2, 3, 4, 5), (4, 5), make(4, 5), None, 0.5
    yield make(7), (7,), None, None, 1e-5


@samples
def _rms_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), (11,), make(11), 1e-6
    yield make(2, 3, 4, 5), (4, 5), None, 0.5


@errors
def _layer_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), (2,), None, None, 1e-5), "expected input with shape"
    yield (make(2, 3), (3,), make(2), None, 1e-5), "weight to be of same shape"


@samples
def _group_samples(make: Make) -> Iterator[Any]:
    yield make(3, 6, 4, 5), 2, make(6), make(6), 1e-5
    yield make(2, 4, 7), 4, make(4), None, 0.5
    yield make(3, 8), 1


@samples
def _native_group_samples(make: Make) -> Iterator[Any]:
    yield make(3, 6, 5), make(6), make(6), 3, 6, 5, 2, 1e-5
    yield make(2, 4, 3, 5), None, None, 2, 4, 15, 1, 0.5


def _running(make: Make, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    return make.constant(channels), make.constant(channels, low=0.5)


@samples
def _running_stats_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 4, 5), *_running(make, 3), make(3), make(3), True, 0.3, 1e-5
    yield make(3, 4, 7), *_running(make, 4), make(4), make(4), False, 0.1, 0.5
    yield make(4, 2, 9), None, None, None, None, True, 0.1, 1e-5


@samples
def _native_batch_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 4, 5), make(3), make(3), *_running(make, 3), True, 0.3, 1e-5
    yield make(7, 4), make(4), None, *_running(make, 4), False, 0.1, 0.5
    no_statistics = () if "legit" in make.op.name else (None, None)
    yield make(4, 2, 9), None, None, *no_statistics, True, 0.1, 1e-5


@samples
def _inference_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 4, 5), make(3), make(3), *_running(make, 3), 0.1, 1e-5
    yield make(7, 4), None, None, *_running(make, 4), 0.1, 0.5


@errors
def _running_stats_errors(make: Make) -> Iterator[Any]:
    yield (make(1, 3, 1), None, None, None, None, True), "Expected more than 1", ValueError
    yield (make(2, 3, 4), None, None, None, None, False), "running_mean"


def _has_several_per_group(x: torch.Tensor, groups: int, *rest: Any) -> bool:
    """Reject groups of one element, where the output is only the magnified error of the mean."""
    return math.prod(x.shape[1:]) > groups


def _without_statistics(inputs: SampleGenerator) -> SampleGenerator:
    """Leave the mean and the reciprocal std that a native kernel returns out of gradient checks."""

    def maker(*args: Any, **kwargs: Any) -> Iterator[SampleInput]:
        for sample in inputs(*args, **kwargs):
            yield sample.with_metadata(output_process_fn_grad=operator.itemgetter(0))

    return maker


def _has_a_strided_vector(x: torch.Tensor, *rest: Any) -> bool:
    return any(torch.is_tensor(vector) and not vector.is_contiguous() for vector in rest)


_IGNORES_STRIDES = defect(
    "for a matrix or channels last, the backward ignores the strides of weight and statistics",
    when=_has_a_strided_vector,
    derivative=1,
)
_TRACKS: dict[str, Any] = {"mutates": ["running_mean", "running_var"]}
_BY_BATCH = _TRACKS | {"defects": [_IGNORES_STRIDES]}

OPS = [
    functional(
        "layer_norm",
        lambda *args, **kwargs: _native_layer_norm(*args, **kwargs)[0],
        _layer_samples,
        aliases=["layer_norm"],
        error_inputs_func=_layer_errors,
    ),
    layer(
        "native_layer_norm",
        _native_layer_norm,
        _without_statistics(_layer_samples),
        error_inputs_func=_layer_errors,
    ),
    functional(
        "rms_norm",
        _rms_norm,
        _rms_samples,
        aliases=["rms_norm"],
        dtypes=INEXACT,
        error_inputs_func=errors(lambda make: [((make(2, 3), (2,)), "expected input with shape")]),
    ),
    functional(
        "group_norm",
        lambda *args, **kwargs: _group_norm(*args, **kwargs)[0],
        _group_samples,
        aliases=["group_norm"],
        valid=_has_several_per_group,
        error_inputs_func=errors(lambda make: [((make(2, 3, 4), 2), "divisible by num_groups")]),
    ),
    layer(
        "native_group_norm",
        _native_group_norm,
        _without_statistics(_native_group_samples),
        valid=lambda x, *rest: _has_several_per_group(x, rest[-2]),
        defects=[defect("it ignores the stride of a weight or bias", when=_has_a_strided_vector)],
    ),
    functional(
        "batch_norm",
        _batch_norm,
        _running_stats_samples,
        error_inputs_func=_running_stats_errors,
        **_BY_BATCH,
    ),
    functional(
        "batch_norm",
        _batch_norm,
        _running_stats_samples,
        variant_test_name="without_cudnn",
        decorators=[onlyCUDA, disablecuDNN],
        **_BY_BATCH,
    ),
    functional(
        "instance_norm",
        _instance_norm,
        _running_stats_samples,
        error_inputs_func=_running_stats_errors,
        **_TRACKS,
    ),
    layer(
        "native_batch_norm",
        _native_batch_norm,
        _without_statistics(_native_batch_samples),
        **_BY_BATCH,
    ),
    layer(
        "_native_batch_norm_legit",
        _native_batch_norm,
        _without_statistics(_native_batch_samples),
        **_BY_BATCH,
    ),
    layer(
        "_native_batch_norm_legit_no_training",
        lambda x, *rest: _native_batch_norm(x, *rest[:4], False, *rest[4:]),
        _inference_samples,
        defects=[_IGNORES_STRIDES],
    ),
    functional(
        "local_response_norm",
        _local_response_norm,
        samples(lambda make: [(make(2, 7, 5), 4, 0.5, 0.6, 2.0), (make(2, 5, 4), 3)]),
        dtypes=[*FLOATS, torch.int64],
        defects=[
            overflows("a square", all_devices=True),
            defect(
                "an empty input of integers gives integers",
                when=lambda x, *rest: not x.numel(),
                dtypes=[torch.int64],
                all_devices=True,
            ),
        ],
        error_inputs_func=errors(lambda make: [((make(2, 3), 1), "3D or higher", ValueError)]),
    ),
    functional(
        "normalize",
        _normalize,
        samples(lambda make: [(make(3, 4, 5), 3.0, -1, 1e-3), (make(7), 1.0, 0, 50.0), make(2, 9)]),
        dtypes=INEXACT,
        supports_out=True,
        defects=[
            known_difference(
                "the documented epsilon of 1e-12 is 0 in float16, so that it divides by zero",
                when=lambda x, *rest: not (rest or x.any(1).all()),
                dtypes=[torch.float16],
                match="(?i)nan|inf",
                all_devices=True,
            ),
            overflows("the norm", all_devices=True),
        ],
    ),
]
