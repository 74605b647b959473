"""Pooling over a sliding window, and its inverse."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional, layer
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.nn.sliding_window import SlidingWindow, flat_indices, padded, per_dim
from devtest.opdb.shorthand import FLOATS, REAL, Make, defect, errors, samples
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def spatial_shape(rank: int, x: Any) -> tuple[int, ...]:
    """Return the spatial shape of an input that has channels, and may have a batch dim."""
    require(x.ndim - rank in (1, 2) and all(x.shape[-rank - 1 :]))
    return tuple(x.shape[-rank:])


def pooling(name: str, rank: int, ref: Function, inputs: Function, **options: Any) -> OpInfo:
    """Describe the ``1d``, ``2d`` or ``3d`` variant, given functions that take the rank first."""
    ref, inputs = functools.partial(ref, rank), functools.partial(inputs, rank)
    return functional(f"{name}{rank}d", ref, samples(inputs), **options)


def max_with_index(x: Any, index: Any, rank: int) -> tuple[Any, Any]:
    """Return the first maximum in each row of flat indices, and its index. -1 marks padding."""
    candidates = x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    # Replace padding with the row's largest index. A duplicate does not change the maximum.
    index = np.where(index < 0, index.max(-1, keepdims=True), index)
    require((index >= 0).all())
    values = candidates[..., index]
    top = values.max(-1, keepdims=True)
    return top[..., 0], np.where((values == top) | (values != values), index, x.size).min(-1)


def _margins(shape: Any, window: SlidingWindow, padding: Any, ceil_mode: bool) -> tuple[Any, Any]:
    """Return the padding, and how far the last window extends beyond it."""
    padding = per_dim(padding, window.rank)
    require(min(padding) >= 0 and all(2 * padding <= window.size))
    room = shape + 2 * padding - window.span
    last = room + -room % window.stride
    return padding, np.where(ceil_mode & (last < shape + padding), last - room, 0)


def _max_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    shape = spatial_shape(rank, x)
    window = SlidingWindow(rank, kernel_size, kernel_size if stride is None else stride, dilation)
    padding, overhang = _margins(shape, window, padding, ceil_mode)
    found = max_with_index(
        x, window.over(padded(flat_indices(shape), padding, padding + overhang, -1)), rank
    )
    return found if return_indices else found[0]


def _max_pool2d_gradient(x: Any, **window: Any) -> Any:
    """Return how many windows have their maximum at each element."""
    _, indices = _max_pool(2, x, return_indices=True, **window)
    planes = np.arange(math.prod(x.shape[:-2])).reshape(*x.shape[:-2], 1, 1)
    places = indices + planes * math.prod(x.shape[-2:])
    return np.bincount(places.ravel(), minlength=x.size).reshape(x.shape).astype(x.dtype)


def _max_pool2d_backward(x: torch.Tensor, **window: Any) -> Any:
    """Run the backward kernel on a gradient of ones, as the entry in torch's database does."""
    y, indices = F.max_pool2d(x, return_indices=True, **window)
    window = {"padding": 0, "dilation": 1, "ceil_mode": False} | window
    window["stride"] = window.get("stride") or window["kernel_size"]
    backward = torch.ops.aten.max_pool2d_with_indices_backward
    return backward(torch.ones_like(y), x, indices=indices, **window)


def _avg_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    shape = spatial_shape(rank, x)
    window = SlidingWindow(rank, kernel_size, kernel_size if stride is None else stride)
    padding, overhang = _margins(shape, window, padding, ceil_mode)

    def sums(values: Any, fill: int) -> Any:
        inside = padded(values, padding, padding, fill)
        return window.over(padded(inside, 0 * overhang, overhang)).sum(-1)

    require(divisor_override != 0)
    means = sums(x, 0) / (divisor_override or sums(np.ones(shape), count_include_pad))
    return means.astype(x.dtype)


def _lp_pool(
    rank: int, x: Any, norm_type: int, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Any:
    require(norm_type > 0)
    sums = _avg_pool(rank, x**norm_type, kernel_size, stride, 0, ceil_mode, divisor_override=1)
    if x.dtype.kind != "f":  # For integers, torch computes the sum from a truncated mean.
        sums = sums - np.fmod(sums, math.prod(per_dim(kernel_size, rank)))
    return sums ** (1 / norm_type)


def _max_unpool(rank: int, x: Any, indices: Any, kernel_size: Any, stride: Any = None) -> Any:
    window = SlidingWindow(rank, kernel_size, kernel_size if stride is None else stride)
    shape = (np.array(spatial_shape(rank, x)) - 1) * window.stride + window.size
    require(indices.shape == x.shape and (indices >= 0).all())
    places = indices.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))
    require(np.diff(np.sort(places)).all())
    result = np.zeros((len(places), math.prod(shape)))
    np.put_along_axis(result, places, x.reshape(places.shape), 1)
    return result.reshape(*x.shape[:-rank], *shape)


def _window_settings(rank: int) -> tuple[tuple[int, ...], ...]:
    """Return a kernel size, a stride and a padding, each of which differs between dims."""
    return (2, 2, 3)[-rank:], (3, 1, 2)[-rank:], (1, 0, 1)[-rank:]


def _max_samples(rank: int, make: Make) -> Iterator[Any]:
    image, dilation = (5, 6, 8)[-rank:], (1, 2, 1)[-rank:]
    yield make(2, 4, *image), *_window_settings(rank), dilation, True, True
    yield SampleInput(make(3, *image), 2, 1, dilation=2)
    yield make(1, 3, *image), 2


def _avg_samples(rank: int, make: Make) -> Iterator[Any]:
    image = (5, 6, 8)[-rank:]
    yield make(2, 4, *image), *_window_settings(rank), True, False
    yield make(4, *image), 3, 2, 1, True, True
    yield SampleInput(
        make(1, 3, *image), args=(2,), kwargs={"divisor_override": 3} if rank > 1 else {}
    )


def _lp_samples(rank: int, make: Make) -> Iterator[Any]:
    image = (5, 6, 8)[-rank:]
    yield make(1, 4, *image), 2, 3, 2, False
    yield make(4, *image, low=0.5, high=4), 3, 2


def _unpool_samples(rank: int, make: Make) -> Iterator[Any]:
    for shape, window in ((2, 4, *(1, 3, 5)[-rank:]), (3, 2)), ((3, *[1] * rank), (2,)):
        sizes = [(n - 1) * window[-1] + window[0] for n in shape[-rank:]]
        count = math.prod(shape[-rank:])
        indices = make.index(math.prod(sizes), *shape[:-rank], count, unique=True)
        yield make(*shape), indices.view(shape), *window


def _pooled_samples(rank: int, make: Make) -> Iterator[Any]:
    """Yield indices like those of max pooling, with one in each window."""
    shape = (2, 3, *(2, 1, 3)[-rank:])
    windows = SlidingWindow(rank, 2, 2).over(flat_indices([2 * n for n in shape[2:]]))
    candidates = torch.tensor(windows, device=make.device).expand(*shape, -1)
    yield make(*shape), candidates.gather(-1, make.index(2**rank, *shape, 1))[..., 0], 2


@samples
def _max_gradient_samples(make: Make) -> Iterator[Any]:
    size, stride, padding = _window_settings(2)
    settings: dict[str, Any] = {"kernel_size": size, "stride": stride, "padding": padding}
    yield SampleInput(make(2, 4, 6, 8), **settings, dilation=(2, 1), ceil_mode=True)
    yield SampleInput(make(3, 5, 7), kernel_size=3, stride=1)


def _window_errors(rank: int) -> Function:
    @errors
    def inputs(make: Make) -> Iterator[Any]:
        x = make(1, *[4] * rank)
        yield (x, 2, 0), "stride"
        yield (x, 2, 1, 2), "at most half"
        yield (x, 5), "too small|smaller than kernel size|Invalid computed output size"

    return inputs


def _unpool_errors(rank: int) -> Function:
    shape = (1,) * (rank + 1)
    return errors(
        lambda make: [((make(*shape), make.index(1, *shape) + 99, 2), "invalid max index")]
    )


_IGNORES_THE_LAYOUT_OF_OUT = defect(
    "it fills out= as if that were contiguous", tests=["test_out"], match="with gaps|transposed"
)
_LP_DEFECTS = [
    defect(
        "with ceil_mode, a window that hangs over the edge is scaled up as if it were full",
        when=lambda x, *settings: settings[3:] == (True,),
        all_devices=True,
    ),
    overflows("a power", lambda x, p, *rest: (8 * x**p).isinf().any(), all_devices=True),
]
_AVERAGED = {1: FLOATS, 2: FLOATS, 3: (torch.float32, torch.float64)}

OPS = [
    entry
    for rank in (1, 2, 3)
    for entry in (
        pooling(
            "max_pool",
            rank,
            _max_pool,
            _max_samples,
            dtypes=REAL if rank > 1 else FLOATS,
            error_inputs_func=_window_errors(rank),
        ),
        pooling(
            "avg_pool",
            rank,
            _avg_pool,
            _avg_samples,
            dtypes=[*_AVERAGED[rank], torch.int64],
            supports_out=rank > 1,
            defects=[_IGNORES_THE_LAYOUT_OF_OUT] if rank == 3 else [],
            error_inputs_func=_window_errors(rank),
        ),
        pooling(
            "lp_pool",
            rank,
            _lp_pool,
            _lp_samples,
            dtypes=[*_AVERAGED[rank], torch.int64, torch.bool],
            defects=_LP_DEFECTS,
        ),
        pooling(
            "max_unpool", rank, _max_unpool, _unpool_samples, error_inputs_func=_unpool_errors(rank)
        ),
        pooling("max_unpool", rank, _max_unpool, _pooled_samples, variant_test_name="grad"),
    )
]
OPS.append(
    layer(
        "max_pool2d_with_indices_backward",
        _max_pool2d_gradient,
        _max_gradient_samples,
        op=_max_pool2d_backward,
        check_batched_gradgrad=False,
        check_batched_forward_grad=False,
    )
)
