"""Padding, pixel shuffle and channel shuffle."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional, layer
from devtest.opdb.nn.sliding_window import padded
from devtest.opdb.shorthand import NUMBERS, NUMBERS_AND_BOOL, Make, defect, errors, samples
from devtest.opinfo.info import OpInfo
from devtest.opinfo.skips import Defect

# NumPy's name for each mode, and by how much a dim must be longer than its padding.
_MODES: dict[str, tuple[Any, float]] = {
    "reflect": ("reflect", 1),
    "replicate": ("edge", -np.inf),
    "circular": ("wrap", 0),
}


def _constant_pad(x: Any, pad: Sequence[int], value: float = 0) -> Any:
    require(len(pad) <= 2 * x.ndim)
    return padded(x, pad[-2::-2], pad[::-2], np.asarray(value).astype(x.dtype).item())


def _pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Any:
    if mode == "constant":
        return _constant_pad(x, pad, value)
    rank, (how, margin) = len(pad) // 2, _MODES[mode]
    require(x.ndim - rank in (1, 2) and all(x.shape[-rank - 1 :]))
    for axis, before, after in zip(range(-1, -rank - 1, -1), pad[::2], pad[1::2], strict=True):
        index = np.arange(x.shape[axis])
        crop, growth = np.minimum((before, after), 0), np.maximum((before, after), 0)
        if mode == "circular":  # Only this mode crops the input before it pads.
            index, crop = padded(index, crop[:1], crop[1:]), 0 * crop
        require(max(growth) + margin <= len(index))
        index = padded(np.pad(index, growth, how), crop[:1], crop[1:])
        require(len(index) > 0)
        x = x.take(index, axis)
    return x


def _pixel_shuffle(x: Any, upscale_factor: int) -> Any:
    (*batch, channels, height, width), n = x.shape, upscale_factor
    require(n > 0)
    blocks = x.reshape(*batch, channels // n**2, n, n, height, width)
    require(channels % n**2 == 0)
    spread = np.einsum("...ijhw->...hiwj", blocks)
    return spread.reshape(*batch, channels // n**2, height * n, width * n)


def _pixel_unshuffle(x: Any, downscale_factor: int) -> Any:
    (*batch, channels, height, width), n = x.shape, downscale_factor
    require(n > 0 and height % n == width % n == 0)
    blocks = x.reshape(*batch, channels, height // n, n, width // n, n)
    stacked = np.einsum("...hiwj->...ijhw", blocks)
    return stacked.reshape(*batch, channels * n**2, height // n, width // n)


def _channel_shuffle(x: Any, groups: int) -> Any:
    require(x.ndim > 2 and groups > 0)
    return x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()]


@samples
def _constant_samples(make: Make) -> Iterator[Any]:
    mode = ("constant",) if make.op.variant_test_name else ()
    yield make(3, 4, 5), (1, 2, 0, 3), *mode, 1
    yield make(4, 6), (-1, 2, 1, -2), *mode, 3
    yield make(5), (2, 0)


@samples
def _cropping_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 5, 7), (-1, -2, 2, -3), "replicate"
    yield make(3, 6), (-4, 3), "replicate"
    yield make(2, 3, 4, 5), (1, -2, -1, 0, -2, 1), "replicate"


def _padding_mode_entry(mode: str, **options: Any) -> OpInfo:
    """Describe a mode that fills the padding with elements of the input."""

    @samples
    def inputs(make: Make) -> Iterator[Any]:
        yield make(2, 3, 5, 7), (1, 4, 2, 0), mode
        yield make(3, 6), (2, -1), mode
        yield make(2, 3, 4, 5), (1, 2, 0, 1, 2, 1), mode

    @errors
    def refused(make: Make) -> Iterator[Any]:
        yield (make(2, 3), (1, 1), mode, 1.0), "doesn't take in value"
        if mode != "replicate":
            yield (make(2, 3), (4, 0), mode), "should be less than|wrapping around more than once"

    return functional(
        "pad", _pad, inputs, variant_test_name=mode, error_inputs_func=refused, **options
    )


def _keeps_its_shape_if_empty(**narrow: Any) -> Defect:
    reason = "pixel_unshuffle gives an empty input back in the shape it had"
    return defect(reason, when=lambda x, factor: not x.numel(), **narrow)


OPS = [
    layer(
        "constant_pad_nd",
        _constant_pad,
        _constant_samples,
        dtypes=NUMBERS_AND_BOOL,
        error_inputs_func=errors(lambda make: [((make(3), (1,)), "must be even")]),
    ),
    functional(
        "pad", _pad, _constant_samples, variant_test_name="constant", dtypes=NUMBERS_AND_BOOL
    ),
    _padding_mode_entry("reflect", dtypes=NUMBERS),
    _padding_mode_entry("replicate", dtypes=NUMBERS),
    functional(
        "pad", _pad, _cropping_samples, variant_test_name="replicate_negative", dtypes=NUMBERS
    ),
    _padding_mode_entry("circular", dtypes=NUMBERS_AND_BOOL),
    functional(
        "pixel_shuffle",
        _pixel_shuffle,
        samples(lambda make: [(make(3, 8, 5, 7), 2), (make(9, 2, 4), 3)]),
        dtypes=NUMBERS_AND_BOOL,
        defects=[_keeps_its_shape_if_empty(derivative=1)],
        error_inputs_func=errors(lambda make: [((make(3, 2, 2), 2), "divisible by the square")]),
    ),
    functional(
        "pixel_unshuffle",
        _pixel_unshuffle,
        samples(lambda make: [(make(3, 5, 4, 6), 2), (make(2, 6, 9), 3)]),
        dtypes=NUMBERS_AND_BOOL,
        defects=[_keeps_its_shape_if_empty()],
        error_inputs_func=errors(lambda make: [((make(1, 3, 2), 2), "height to be divisible")]),
    ),
    functional(
        "channel_shuffle",
        _channel_shuffle,
        samples(lambda make: [(make(3, 6, 4, 5), 2), (make(2, 12, 5), 3)]),
        dtypes=NUMBERS_AND_BOOL,
        error_inputs_func=errors(lambda make: [((make(1, 3, 2), 2), "must be divisible")]),
    ),
]
