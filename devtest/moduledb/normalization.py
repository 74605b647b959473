"""Normalization layers. Each has an input with a tiny variance, on which its default eps shows."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from devtest.moduledb.shorthand import entry, init, skip_tests
from devtest.moduledb.windows import windows
from devtest.nninfo.module_info import ModuleInfo
from devtest.opdb.shorthand import defect

Tensor = torch.Tensor

_SIZES = {1: (6,), 2: (4, 5), 3: (2, 4, 5)}


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = x.mean([*dims], keepdim=True)
    return mean, (x - mean).square().mean([*dims], keepdim=True)


def _standardize(m: Any, x: Tensor, mean: Tensor | float, variance: Tensor) -> Tensor:
    result: Tensor = (x - mean) / (variance + m.eps).sqrt()
    return result


def _scale_and_shift(m: Any, x: Tensor, trailing_dims: int = 0) -> Tensor:
    index = (..., *[None] * trailing_dims)
    if m.weight is not None:
        x = x * m.weight[index]
    return x if getattr(m, "bias", None) is None else x + m.bias[index]


def _channel_norm(m: Any, x: Tensor, dims: Sequence[int], momentum: float | None) -> Tensor:
    """Normalize each channel over ``dims``, and update the running statistics."""
    index = (..., *[None] * (x.ndim - 2))
    if m.track_running_stats and not m.training:
        mean, variance = m.running_mean[index], m.running_var[index]
    else:
        mean, variance = _moments(x, dims)
    if m.track_running_stats and m.training:
        count, momentum = x.numel() / mean.numel(), momentum or 0
        unbiased = variance * count / (count - 1)
        for running, value in ((m.running_mean, mean), (m.running_var, unbiased)):
            running += momentum * (value.detach().mean(0).flatten() - running)
    return _scale_and_shift(m, _standardize(m, x, mean, variance), x.ndim - 2)


def _batch_norm(m: Any, x: Tensor) -> Tensor:
    momentum = m.momentum
    if m.track_running_stats and m.training:
        m.num_batches_tracked.add_(1)
        momentum = 1 / int(m.num_batches_tracked) if momentum is None else momentum
    return _channel_norm(m, x, [0, *range(2, x.ndim)], momentum)


def _instance_norm(m: Any, x: Tensor, dims: int) -> Tensor:
    if x.ndim == dims + 1:
        return _instance_norm(m, x[None], dims)[0]
    return _channel_norm(m, x, range(2, x.ndim), m.momentum)


def layer_norm(m: Any, x: Tensor) -> Tensor:
    return _scale_and_shift(m, _standardize(m, x, *_moments(x, range(-len(m.normalized_shape), 0))))


def _rms_norm(m: Any, x: Tensor) -> Tensor:
    return _scale_and_shift(
        m, _standardize(m, x, 0, x.square().mean([*range(-len(m.normalized_shape), 0)], True))
    )


def _group_norm(m: Any, x: Tensor) -> Tensor:
    groups = x.unflatten(1, (m.num_groups, -1)).flatten(2)
    result = _standardize(m, groups, *_moments(groups, [2])).reshape(x.shape)
    return _scale_and_shift(m, result, x.ndim - 2)


def _local_response_norm(m: Any, x: Tensor) -> Tensor:
    neighbours = windows(x.square().movedim(1, -1), 1, m.size, padding=m.size // 2)
    mean = neighbours.mean(-1)[..., : x.shape[1]].movedim(-1, 1)
    result: Tensor = x / (m.k + m.alpha * mean) ** m.beta
    return result


def _tiny(make: Any, *shape: int) -> Any:
    return make(*shape, low=-0.02, high=0.02)


def _channel_entry(name: str, dims: int, module_cls: Any = None) -> ModuleInfo:
    is_batch, is_lazy, shape = "Batch" in name, name.startswith("Lazy"), (7, 3, *_SIZES[dims])
    features, learnt = () if is_lazy else (3,), {"affine": True, "track_running_stats": True}

    def cases(make: Any) -> list[tuple[Any, ...]]:
        usual = init(*features, eps=0.25, momentum=0.4, **learnt), make(2, *shape[1:], low=-1)
        if is_lazy:  # After its first call, it is the ordinary module.
            return [usual]
        if is_batch:
            others = [
                (init(3, momentum=None, affine=False), make(2, *shape[1:])),
                (init(3, track_running_stats=False), make(*shape[: 2 if dims == 1 else None])),
            ]
        else:
            others = [(init(3), make(*shape[1:]))]
        return [usual, (init(3), _tiny(make, 2, *shape[1:])), *others]

    def errors(make: Any) -> list[tuple[Any, ...]]:
        return [(init(3), make(3), ValueError, r"expected .*D input \(got 1D input\)")]

    return entry(
        module_cls or getattr(nn, f"{name}{dims}d"),
        _batch_norm if is_batch else functools.partial(_instance_norm, dims=dims),
        cases,
        errors if name == "BatchNorm" else None,
        train_and_eval_differ=True,
    )


def _response_cases(make: Any, *sizes: int) -> list[tuple[Any, ...]]:
    return [
        (init(3, alpha=0.5, beta=0.6, k=2.0), make(2, 6, *sizes)),
        (init(5), make(1, 7, *sizes)),
    ]


_KEEPS_FIRST_CHANNEL = defect(
    "CrossMapLRN2d never drops the first channel from its sliding sum",
    all_devices=True,
    match="is wrong",
    when=lambda m, x: x.shape[1] > (m.size + 1) // 2,
)
_WRONG_GRADIENT = defect(
    "the gradient of CrossMapLRN2d is wrong, even where its result is right",
    all_devices=True,
    derivative=1,
    match="The gradient of input is wrong",
)

MODULES = [
    *(
        _channel_entry(name, dims)
        for name in ("BatchNorm", "InstanceNorm", "LazyBatchNorm", "LazyInstanceNorm")
        for dims in (1, 2, 3)
    ),
    # Without a process group, it normalizes its own batch.
    _channel_entry("SyncBatchNorm", 2, nn.SyncBatchNorm),
    entry(
        nn.LayerNorm,
        layer_norm,
        lambda make: [
            (init(11, eps=0.25), make(3, 11)),
            (init((3, 5), bias=False), _tiny(make, 2, 3, 5)),
            (init(11, elementwise_affine=False), make(11)),
        ],
    ),
    entry(
        nn.RMSNorm,
        _rms_norm,
        lambda make: [
            (init(11, eps=0.25), make(3, 11)),
            (init((3, 5), eps=1e-5), _tiny(make, 2, 3, 5)),
            (init(11, eps=1e-6, elementwise_affine=False), make(11)),
        ],
    ),
    entry(
        nn.GroupNorm,
        _group_norm,
        lambda make: [
            (init(2, 6, eps=0.25), make(3, 6, 5)),
            (init(3, 6), _tiny(make, 2, 6, 3, 4)),
            (init(1, 6, affine=False), make(4, 6)),
        ],
        lambda make: [(init(4, 6), ValueError, "must be divisible by num_groups")],
        dtypes=(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    ),
    entry(nn.LocalResponseNorm, _local_response_norm, lambda make: _response_cases(make, 5)),
    entry(
        nn.CrossMapLRN2d,
        _local_response_norm,
        lambda make: [(init(3, alpha=0.5), make(3, 2, 4, 5)), *_response_cases(make, 3, 4)],
        supports_gradgrad=False,
        defects=[_KEEPS_FIRST_CHANNEL, _WRONG_GRADIENT],
        skips=skip_tests(_KEEPS_FIRST_CHANNEL.reason, "test_forward", "test_grad"),
    ),
]
