"""Image resizing. The references apply a 1-D filter along each dim in turn."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.core.equality import tol, toleranceOverride
from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.adaptive_pooling import adaptive_avg_pool
from devtest.opdb.nn.defaults import functional
from devtest.opdb.nn.sliding_window import per_dim
from devtest.opdb.shorthand import FLOATS, Make, defect, errors, samples
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import DecorateInfo

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def tent(distance: Any) -> Any:
    return np.maximum(1 - np.abs(distance), 0)


def cubic(distance: Any, a: float = -0.75) -> Any:
    """Return the weights of Keys' cubic convolution kernel."""
    t = np.minimum(np.abs(distance), 2)
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (t - 1) * (t - 2) ** 2)


@dataclasses.dataclass(frozen=True)
class _ResizeAxis:
    length: int
    count: int
    step: float
    """The distance between two output pixels, in input pixels."""

    def nearest(self, mode: str) -> Any:
        return (np.arange(self.count) + 0.5 * (mode == "nearest-exact")) * self.step

    def taps(self, mode: str, align_corners: bool, antialias: bool) -> tuple[Any, Any]:
        """Return the indices and the weights of the input pixels of each output pixel."""
        step, centres = self.step, (np.arange(self.count) + 0.5) * self.step - 0.5
        if align_corners:
            centres = np.linspace(0, self.length - 1, self.count)
        stretch = max(step, 1) if antialias else 1
        reach = math.ceil(stretch * (2 if mode == "bicubic" else 1))
        index = np.floor(centres).astype(int)[:, np.newaxis] + np.arange(1 - reach, reach + 1)
        distance = (index - centres[:, np.newaxis]) / stretch
        weights = (
            cubic(distance, -0.5 if antialias else -0.75) if mode == "bicubic" else tent(distance)
        )
        if antialias:  # Drop the taps beyond the edge, instead of repeating the edge pixel.
            weights = weights * ((index >= 0) & (index < self.length))
        return index.clip(0, self.length - 1), weights / weights.sum(-1, keepdims=True)


def _axes(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    recompute_scale_factor: bool = False,
    **_: Any,
) -> list[_ResizeAxis]:
    require(3 <= x.ndim <= 5 and all(x.shape[1:]))
    lengths = np.array(x.shape[2:])
    counts = (lengths * scale_factor).astype(int) if size is None else per_dim(size, len(lengths))
    require(min(counts) > 0)
    is_as_given = size is None and not recompute_scale_factor
    steps = 1 / per_dim(scale_factor, len(lengths)) if is_as_given else lengths / counts
    return list(map(_ResizeAxis, lengths, counts, steps))


def _resized(
    x: Any, mode: str, align_corners: bool = False, antialias: bool = False, **sizes: Any
) -> Any:
    axes = _axes(x, **sizes)
    require(_RANKS.get(mode, len(axes)) == len(axes) and not (align_corners and antialias))
    if mode == "area":
        return adaptive_avg_pool(len(axes), x, [axis.count for axis in axes])
    is_bytes = x.dtype == np.uint8
    for dim, axis in reversed(list(enumerate(axes, 2))):
        if mode.startswith("nearest"):
            x = x.take(axis.nearest(mode).astype(int), dim, mode="clip")
        else:
            index, weights = axis.taps(mode, align_corners, antialias)
            x = np.moveaxis((np.moveaxis(x, dim, -1)[..., index] * weights).sum(-1), -1, dim)
            x = x.clip(0, 255) if is_bytes else x
    return x


def _is_unambiguous(x: Any, mode: str, **settings: Any) -> bool:
    """Accept only inputs whose result does not depend on how the positions are rounded.

    Also reject a scale that leaves a length unchanged, since a kernel may treat it as a scale of 1,
    and several infinities, one of which may get a weight of zero.
    """
    if not mode.startswith("nearest") and x.isinf().sum() > 1:
        return False
    for axis in _axes(x, **settings):
        if axis.length == axis.count and axis.step != 1:
            return False
        if mode.startswith("nearest") and (axis.step * 64) % 1:
            places = axis.nearest(mode)
            if (np.abs(places - places.round()) < 4e-7 * places).any():
                return False
    return True


def _resize_entry(name: str, inputs: Any, fixed: dict[str, Any], **options: Any) -> OpInfo:
    """Describe an operator that resizes with the ``fixed`` settings, and those of its samples."""

    def ref(x: Any, **settings: Any) -> Any:
        y = _resized(x, **fixed | settings)
        return y if y.dtype == x.dtype else None

    def is_within_rounding(y: Any, x: Any, **settings: Any) -> None:
        """Allow for uint8 being filtered in fixed point, and rounded after each dim."""
        if x.dtype == np.uint8:
            np.testing.assert_allclose(y, _resized(x, **fixed | settings), rtol=0, atol=1.5)

    takes_bytes = torch.uint8 in options.get("dtypes", ())
    return functional(
        name,
        ref,
        samples(inputs),
        valid=lambda x, **settings: _is_unambiguous(x, **fixed | settings),
        verify=is_within_rounding if takes_bytes else None,
        **options,
    )


def _image(make: Make, rank: int) -> torch.Tensor:
    options = {"low": 0, "high": 256} if make.dtype is torch.uint8 else {}
    return make(2, 3, *(4, 5, 7)[-rank:], **options)


def _samples(mode: str, make: Make) -> Iterator[SampleInput]:
    first, second, third = [_RANKS[mode]] * 3 if mode in _RANKS else (2, 1, 3)
    aligned: dict[str, Any] = {"align_corners": True} if mode in _RANKS else {}
    yield SampleInput(_image(make, first), size=(3, 8, 4)[-first:], mode=mode)
    yield SampleInput(_image(make, second), scale_factor=1.7, mode=mode)
    yield SampleInput(
        _image(make, third), scale_factor=0.6, mode=mode, recompute_scale_factor=True, **aligned
    )


def _antialias_samples(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(_image(make, 2), size=(4, 3), mode="bilinear", antialias=True)
    yield SampleInput(_image(make, 2), size=(8, 4), mode="bicubic", antialias=True)


def _upsample_samples(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(_image(make, 2), size=(8, 9))
    yield SampleInput(_image(make, 2), scale_factor=2.0)


@errors
def _errors(make: Make) -> Iterator[Any]:
    x, mode = make(1, 1, 2, 2), make.op.variant_test_name
    yield SampleInput(x, mode=mode), "either size or scale_factor", ValueError
    yield SampleInput(x, 3, 2.0, mode), "only one of size or scale_factor", ValueError


_SEPARABLE_DEFECTS = [
    defect(
        "with antialiasing or in uint8, an output of width 1 repeats its first row",
        when=lambda x, antialias=False, **settings: (
            (antialias or x.dtype is torch.uint8) and _axes(x, **settings)[-1].count == 1
        ),
    ),
    defect(
        "resizing bytes to a single pixel fails an internal assertion",
        dtypes=[torch.uint8],
        match="num_channels == unpacked_output",
    ),
]
# Compiled code filters uint8 in floating point, so it may round differently.
_FILTERS_IN_FLOATS = DecorateInfo(
    toleranceOverride({torch.uint8: tol(1, 0)}), test_name="test_compile"
)
_WITH_BYTES = (*FLOATS, torch.uint8)

OPS = [
    *(
        _resize_entry(
            "interpolate",
            functools.partial(_samples, mode),
            {},
            variant_test_name=mode,
            dtypes=FLOATS if mode in ("linear", "trilinear", "area") else _WITH_BYTES,
            error_inputs_func=_errors,
            defects=_SEPARABLE_DEFECTS if mode in ("bilinear", "bicubic") else [],
        )
        for mode in ("nearest", "nearest-exact", *_RANKS, "area")
    ),
    _resize_entry(
        "interpolate",
        _antialias_samples,
        {},
        variant_test_name="antialias",
        dtypes=[torch.float32, torch.float64, torch.uint8],
        defects=_SEPARABLE_DEFECTS,
    ),
    _resize_entry("upsample_nearest", _upsample_samples, {"mode": "nearest"}, dtypes=_WITH_BYTES),
    _resize_entry(
        "upsample_bilinear",
        _upsample_samples,
        {"mode": "bilinear", "align_corners": True},
        dtypes=_WITH_BYTES,
        decorators=[_FILTERS_IN_FLOATS],
        defects=_SEPARABLE_DEFECTS,
    ),
]
