"""Convolutions, and the ``unfold`` and ``fold`` operators from which their references are built."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional, layer
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.nn.sliding_window import SlidingWindow, padded, per_dim
from devtest.opdb.shorthand import FLOATS, INEXACT, Make, defect, errors, samples
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect


def _in_groups(x: Any, axis: int, groups: int) -> Any:
    require(groups > 0)
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _add_bias(y: Any, bias: Any, rank: int) -> Any:
    return y if bias is None else y + bias.reshape(y.shape[-rank - 1], *[1] * rank)


def _im2col(x: Any, window: SlidingWindow) -> tuple[Any, tuple[int, ...]]:
    """Return one column of channels and taps per window position, and the positions' shape."""
    taps = np.moveaxis(window.over(x), -1, -window.rank - 1)
    *batch, channels, count = taps.shape[: -window.rank]
    places = taps.shape[-window.rank :]
    return taps.reshape(*batch, channels * count, math.prod(places)), places


def _col2im(columns: Any, window: SlidingWindow, shape: Any) -> Any:
    """The adjoint of ``_im2col``."""
    places, count = (shape - window.span) // window.stride + 1, math.prod(window.size)
    *batch, rows, length = columns.shape
    require(min(places) > 0 and length == math.prod(places))
    taps = columns.reshape(*batch, rows // count, count, *places)
    return window.overlap_add(np.moveaxis(taps, -window.rank - 1, -1), shape)


def _conv(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    require(x.ndim - rank in (1, 2) and all(x.shape[-rank:]) and len(weight) > 0)
    require(weight.ndim == rank + 2 and x.shape[-rank - 1] == groups * weight.shape[1])
    window = SlidingWindow(rank, weight.shape[2:], stride, dilation)
    if padding == "same":
        require(max(window.stride) == 1)
        before, after = (window.span - 1) // 2, window.span // 2
    else:
        before = after = per_dim(0 if padding == "valid" else padding, rank)
    require(min(before) >= 0)
    columns, places = _im2col(padded(x, before, after), window)
    filters = _in_groups(weight.reshape(len(weight), math.prod(weight.shape[1:])), 0, groups)
    y = filters @ _in_groups(columns, columns.ndim - 2, groups)
    return _add_bias(y.reshape(*x.shape[: -rank - 1], len(weight), *places), bias, rank)


def _conv_transpose(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    require(x.ndim - rank in (1, 2) and all(x.shape[-rank:]) and weight.size > 0)
    require(weight.ndim == rank + 2 and x.shape[-rank - 1] == len(weight))
    window = SlidingWindow(rank, weight.shape[2:], stride, dilation)
    padding, extra = per_dim(padding, rank), per_dim(output_padding, rank)
    require(min(*padding, *extra) >= 0 and all(extra < np.maximum(window.stride, window.dilation)))
    batch, places = x.shape[: -rank - 1], np.array(x.shape[-rank:])
    filters = _in_groups(weight.reshape(len(weight), -1), 0, groups).swapaxes(1, 2)
    columns = filters @ x.reshape(*batch, groups, len(weight) // groups, math.prod(places))
    columns = columns.reshape(*batch, groups * filters.shape[1], math.prod(places))
    whole = _col2im(columns, window, (places - 1) * window.stride + window.span)
    y = padded(padded(whole, 0 * extra, extra), -padding, -padding)
    require(all(y.shape[-rank:]))
    return _add_bias(y, bias, rank)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    require(x.ndim == weight.ndim)
    if transposed:
        return _conv_transpose(
            x.ndim - 2, x, weight, bias, stride, padding, extra, groups, dilation
        )
    require(not any(extra))
    return _conv(x.ndim - 2, x, weight, bias, stride, padding, dilation, groups)


def _unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    padding = per_dim(padding, 2)
    require(x.ndim in (3, 4) and all(x.shape[-3:]) and min(padding) >= 0)
    return _im2col(padded(x, padding, padding), SlidingWindow(2, kernel_size, stride, dilation))[0]


def _fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    padding = per_dim(padding, 2)
    require(x.ndim in (2, 3) and all(x.shape[-2:]) and min(padding) >= 0)
    whole = _col2im(x, SlidingWindow(2, kernel_size, stride, dilation), output_size + 2 * padding)
    return padded(whole, -padding, -padding)


def _conv_samples(rank: int, make: Make) -> Iterator[Any]:
    image, kernel = (7, 8, 9)[-rank:], (1, 2, 3)[-rank:]
    stride, padding, dilation = (3, 1, 2)[-rank:], (0, 2, 1)[-rank:], (1, 1, 2)[-rank:]
    yield make(2, 4, *image), make(5, 4, *kernel), make(5), stride, padding, dilation
    yield SampleInput(make(1, 4, *image), make(6, 2, *[3] * rank), make(6), padding=1, groups=2)
    yield SampleInput(make(3, *image), make(3, 1, *[2] * rank), padding="same", groups=3)


def _transposed_samples(rank: int, make: Make) -> Iterator[Any]:
    image, kernel = (1, 6, 7)[-rank:], (3, 2, 3)[-rank:]
    stride, padding, extra = (2, 1, 3)[-rank:], (1, 0, 2)[-rank:], (1, 0, 1)[-rank:]
    yield make(2, 4, *image), make(4, 5, *kernel), make(5), stride, padding, extra
    yield SampleInput(make(4, *image), make(4, 3, *[2] * rank), groups=2, dilation=2)


def _conv_errors(rank: int, make: Make) -> Iterator[Any]:
    x, weight = make(1, 2, *[4] * rank), make(2, 2, *[3] * rank)
    yield (x, make(3, 3, *[3] * rank)), "to have 3 channels"
    yield (x, weight, make(3)), "expected bias to be 1-dimensional with 2 elements"
    yield SampleInput(x, weight, stride=0), "stride"
    yield SampleInput(x, weight, padding=-1), "negative padding"


_OVERFLOWS = overflows("in a transposed convolution, the share of one tap")
_LOSES_ITS_CHANNELS = defect(
    "an input without channels gives an output without channels",
    when=lambda x, weight, *args, **kwargs: weight.shape[1] == 0,
    all_devices=True,
)


def _conv_entry(name: str, rank: int, ref: Any, inputs: Any, *defects: Defect) -> OpInfo:
    return functional(
        f"{name}{rank}d",
        functools.partial(ref, rank),
        samples(functools.partial(inputs, rank)),
        aliases=[f"{name}{rank}d"],
        dtypes=[*INEXACT, torch.int64],
        defects=defects,
        error_inputs_func=errors(functools.partial(_conv_errors, rank)),
    )


@samples
def _convolution_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 7, 8), make(5, 4, 1, 3), make(5), (2, 1), (0, 1), (1, 2), False, (0, 0), 1
    yield make(1, 4, 5), make(4, 3, 2), None, (2,), (1,), (1,), True, (1,), 2


@samples
def _unfold_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 7, 8), (3, 2), (1, 2), (1, 0), (2, 1)
    yield make(3, 4, 5), 2


@samples
def _fold_samples(make: Make) -> Iterator[Any]:
    yield make(2, 18, 24), (7, 8), (3, 2), (1, 2), (1, 0), (2, 1)
    yield make(8, 12), (4, 5), 2


OPS = [
    *(_conv_entry("conv", rank, _conv, _conv_samples, _LOSES_ITS_CHANNELS) for rank in (1, 2, 3)),
    *(
        _conv_entry("conv_transpose", n, _conv_transpose, _transposed_samples, _OVERFLOWS)
        for n in (1, 2, 3)
    ),
    layer(
        "convolution",
        _convolution,
        _convolution_samples,
        dtypes=[*FLOATS, torch.int64],
        defects=[_LOSES_ITS_CHANNELS, _OVERFLOWS],
    ),
    functional(
        "unfold",
        _unfold,
        _unfold_samples,
        dtypes=[*INEXACT, torch.bool],
        error_inputs_func=errors(lambda make: [((make(1, 2, 2), 3), "must be at least one")]),
    ),
    functional(
        "fold",
        _fold,
        _fold_samples,
        dtypes=[*INEXACT, torch.bool],
        error_inputs_func=errors(lambda make: [((make(4, 5), (3, 3), 2), "sliding blocks")]),
    ),
]
