"""The catalogue of edge cases: the values and memory layouts on which kernels tend to go wrong.

``special_values`` and ``elementwise_layouts`` create new tensors, for the reference inputs of an
``OpInfo``. ``VALUE_TRANSFORMS`` and ``LAYOUTS`` change an existing tensor, which is how
``check_op`` derives inputs from a user's samples. The names of the entries appear in failure
messages, as in "x with a NaN".
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devtest.tensors.creation import FLOAT_FORMATS, INTEGER_LIMITS, noncontiguous_like

# Special values

_SMALL = (0.0, 1e-3, 0.5, 1.0, math.pi / 2, 2.0, math.pi, 7.0)
_LARGE = (300.0, 2049.5, 6e4, 3e7, 1e20)
_INTEGERS = (0, 1, 2, 63, 127, 128, 255, 1025, 32767)


def special_values(
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
    *,
    exclude_zero: bool = False,
    large: bool = True,
    non_finite: bool = True,
) -> dict[str, list[Any]]:
    """Return named lists of numbers that ``dtype`` can represent and that lie in ``[low, high)``.

    NaN and the infinities are included whatever the range, since every operator must handle them.
    For a complex dtype, each list holds every pair of the real values.
    """
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if dtype in INTEGER_LIMITS:
        start, stop = INTEGER_LIMITS[dtype]
        fitting = [v for v in sorted(set(_both_signs(_INTEGERS))) if start <= v < stop]
        groups: dict[str, list[Any]] = {"small": fitting}
    else:
        form = FLOAT_FORMATS[dtype]
        magnitudes = {"small": _SMALL, "large": _LARGE if large else ()}
        groups = {
            name: _both_signs([form.snap(v, round) for v in values if v <= form.max])
            for name, values in magnitudes.items()
        }
    groups = {name: [v for v in values if low <= v < high] for name, values in groups.items()}
    if non_finite and dtype in FLOAT_FORMATS:
        ordinary = [v for v in (0.0, 1.0) if low <= v < high]
        groups["non-finite"] = [math.inf, -math.inf, math.nan, *ordinary]
    for name, values in groups.items():
        if dtype.is_complex:
            values = list(itertools.starmap(complex, itertools.product(values, values)))
        groups[name] = [v for v in values if v != 0 or not exclude_zero]
    return {name: values for name, values in groups.items() if values}


def _both_signs(values: Sequence[float]) -> list[float]:
    return [signed for value in values for signed in (value, -value)]


# Transforms of a tensor's values

ValueTransform = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes the values in the widest dtype of their kind, and noise in [0, 1) of the same shape."""

_LARGEST = 3e4  # The largest float16 is 65504.


def _scale_up(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    peak = x.abs().nan_to_num(0, 0, 0).max().item()
    return x * min(300, _LARGEST / peak) if peak else x


def _magnitude(x: torch.Tensor) -> float:
    return x.abs().nan_to_num(0, 0, 0).mean().item() or 1.0


def _set_one(value: float, index: int | None = None) -> ValueTransform:
    """Return a transform that puts ``value`` at a flat index, or else at a random one."""

    def transform(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        flat = x.flatten().clone()
        flat[noise.argmax() if index is None else index] = value
        return flat.view(x.shape)

    return transform


def _mask_start_of_rows(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    torch.atleast_1d(x)[..., : x.shape[-1] * 3 // 4 if x.dim() else 0] = -math.inf
    return x


def _mask_most(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.masked_fill(noise < 0.6, -math.inf)
    if x.dim() > 1:
        x[(0,) * (x.dim() - 1)] = -math.inf
    return x


def _zero_first_row(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[(0,) * max(x.dim() - 1, 0)] = 0
    return x


# The names of the entries that other modules refer to.
SCALED_UP = "scaled up"
SCALED_DOWN = "times 0.001"
MOSTLY_MASKED = "mostly -inf"
TIED = "full of ties"
LARGE_LAST_ELEMENT = "with a large last element"
"""For long inputs, where dropping an ordinary last element would stay within the tolerance."""

SCALINGS = (SCALED_UP, SCALED_DOWN)
FINITE: dict[str, ValueTransform] = {
    SCALED_UP: _scale_up,
    "large and negative": lambda x, noise: -_scale_up(x.abs() + _magnitude(x), noise),
    SCALED_DOWN: lambda x, noise: x * 1e-3,
    "all negative": lambda x, noise: -x.abs() - 0.1 * _magnitude(x),
    "all positive": lambda x, noise: x.abs() + 0.1 * _magnitude(x),
    TIED: lambda x, noise: (noise * 6).floor().div(2) - (1.5 if x.real.min() < 0 else -0.5),
    "constant": lambda x, noise: torch.full_like(x, x.flatten()[-1].item()),
    "all zero": lambda x, noise: torch.zeros_like(x),
    "with a row of zeros": _zero_first_row,
    "half zeros": lambda x, noise: x.masked_fill(noise < 0.5, 0),
    "with -0.0": lambda x, noise: (-x.abs() - 0.1).masked_fill(noise < 0.3, -0.0),
}
FOR_WIDE_DTYPES: dict[str, ValueTransform] = {
    "far from zero": lambda x, noise: x + 1000 * _magnitude(x),
    "times 1e-8": lambda x, noise: x * 1e-8,
}
"""For dtypes of 32 bits or more. A narrower one would round the original values away."""
NON_FINITE: dict[str, ValueTransform] = {
    "with a NaN": _set_one(math.nan),
    "starting with NaN": _set_one(math.nan, 0),
    "ending with NaN": _set_one(math.nan, -1),
    "with an infinity": _set_one(math.inf),
    "with one -inf": _set_one(-math.inf),
    "starting with -inf": _mask_start_of_rows,
    MOSTLY_MASKED: _mask_most,
}
BOOLS: dict[str, ValueTransform] = {
    "all False": lambda x, noise: torch.zeros_like(x),
    "all True": lambda x, noise: torch.ones_like(x),
    "with a row all False": _zero_first_row,
    "with a row all True": lambda x, noise: 1 - _zero_first_row(1 - x, noise),
}
INTEGERS: dict[str, ValueTransform] = {
    "all equal to its minimum": lambda x, noise: torch.full_like(x, int(x.min())),
    "all equal to its maximum": lambda x, noise: torch.full_like(x, int(x.max())),
    "shuffled": lambda x, noise: x.flatten()[noise.flatten().argsort()].view(x.shape),
}
LARGE_INTEGERS: dict[str, ValueTransform] = {"large": lambda x, noise: x * 2**20 + 1}
PAST_FLOAT32, PAST_FLOAT64 = "past 2**24", "past 2**53"
"""Odd integers that those floats cannot hold."""
SHIFTED = "shifted below zero"
"""It keeps the order of the values, which coordinates need."""
PADDED_MASKS: dict[str, ValueTransform] = {
    "starting with True": lambda x, noise: _mask_start_of_rows(x.double(), noise).isinf(),
    "starting with False": lambda x, noise: ~_mask_start_of_rows(x.double(), noise).isinf(),
}
"""For long rows of a mask, so that whole blocks are hidden."""
BETWEEN = "between its extremes"
"""For a tensor that holds few values in the samples, such as hard labels."""
HUGE: dict[str, ValueTransform] = {
    "below -1e12": lambda x, noise: (x.abs() + 1) * -1e12,
    "above 1e12": lambda x, noise: (x.abs() + 1) * 1e12,
}
"""For a maximum or a minimum, which may start from a finite value in place of an infinity."""
ENDING_EARLY = "ending before the last rows"
"""For offsets, as when a batch is padded to the size of a CUDA graph."""
INVERTED = "with its bits inverted"
"""For packed bits, whose samples often leave the sign bit clear."""
VALUE_TRANSFORMS: dict[str, ValueTransform] = {
    INVERTED: lambda x, noise: ~x,
    **HUGE,
    ENDING_EARLY: lambda x, noise: x.clamp(max=int(x.max()) * 3 // 4),
    **PADDED_MASKS,
    SHIFTED: lambda x, noise: x - 0.9 * x.max(),
    BETWEEN: lambda x, noise: torch.lerp(x.min(), x.max(), noise),
    PAST_FLOAT32: lambda x, noise: x * max(2**26 // max(int(x.abs().max()), 1), 1) | 1,
    PAST_FLOAT64: lambda x, noise: x * max(2**55 // max(int(x.abs().max()), 1), 1) | 1,
    LARGE_LAST_ELEMENT: lambda x, noise: _set_one(20 * _magnitude(x), -1)(x, noise),
    **(FINITE | FOR_WIDE_DTYPES | NON_FINITE | BOOLS | INTEGERS | LARGE_INTEGERS),
}

# Memory layouts


def elementwise_layouts(make: Callable[..., torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield named tensors with unusual sizes and strides, filled by ``make(shape)``."""
    yield "empty", make((3, 0, 2))
    yield "not a multiple of the vector width", make((67,))
    yield "split among threads", make((257, 131))
    yield "gaps", noncontiguous_like(make((5, 67)))
    yield "offset", make((68,))[1:]
    yield "transposed", make((67, 9)).T
    yield "expanded", make((5, 1, 7)).expand(5, 3, 7)
    yield "overlapping", make((20,)).unfold(0, 6, 2)


class StridedLayout(NamedTuple):
    """Where the elements of a tensor are to lie in its storage."""

    strides: tuple[int, ...] | None
    """None means contiguous."""
    offset: int = 0
    values: torch.Tensor | None = None
    """New contiguous values, if the layout cannot hold the old ones, as with a stride of 0."""


LayoutTransform = Callable[[torch.Tensor], StridedLayout | None]
"""Takes a tensor's values, and returns None if the layout does not apply to their shape."""


def _strides(shape: torch.Size, order: Sequence[int], *, step: int, pad: int) -> tuple[int, ...]:
    """Return the strides of dims that are stored in ``order``, the outermost first."""
    strides, stride = [0] * len(shape), step
    for dim in reversed(order):
        strides[dim] = stride
        stride, pad = stride * max(shape[dim], 1) + pad, 0
    return tuple(strides)


def _permuted(
    min_rank: int, order: Callable[[list[int]], list[int]] = list, *, step: int = 1, pad: int = 0
) -> LayoutTransform:
    """Store the dims in ``order(dims)``, with elements ``step`` apart and ``pad`` after a row."""

    def transform(x: torch.Tensor) -> StridedLayout | None:
        if x.dim() < min_rank:
            return None
        return StridedLayout(_strides(x.shape, order(list(range(x.dim()))), step=step, pad=pad))

    return transform


def _expanded(choose: Callable[[list[int]], list[int]]) -> LayoutTransform:
    """Give a stride of 0 to the dims that ``choose`` picks among those longer than 1."""

    def transform(x: torch.Tensor) -> StridedLayout | None:
        dims = choose([dim for dim, size in enumerate(x.shape) if size > 1])
        if not dims or not x.numel():
            return None
        first = x[tuple(slice(1 if dim in dims else None) for dim in range(x.dim()))]
        view = first.contiguous().expand(x.shape)
        return StridedLayout(view.stride(), values=view.contiguous())

    return transform


EXPANSIONS: dict[str, LayoutTransform] = {
    "expanded along its first dim": _expanded(lambda dims: dims[:1]),
    "expanded along its last dim": _expanded(lambda dims: dims[1:][-1:]),
    "expanded from one element": _expanded(lambda dims: dims if len(dims) > 1 else []),
}
"""The layouts with a stride of 0, which change a tensor's values too."""
LAYOUTS: dict[str, LayoutTransform] = {
    "at a storage offset": lambda x: StridedLayout(None, offset=67),
    "with gaps": _permuted(1, step=2),
    "with padded rows": _permuted(2, pad=3),
    "transposed": _permuted(2, lambda dims: [*dims[:-2], dims[-1], dims[-2]]),
    "with its first two dims swapped": _permuted(3, lambda dims: [dims[1], dims[0], *dims[2:]]),
    "channels_last": _permuted(3, lambda dims: [dims[0], *dims[2:], dims[1]]),
    "with its middle dims swapped": _permuted(
        4, lambda dims: [dims[0], dims[2], dims[1], *dims[3:]]
    ),
    **EXPANSIONS,
}


def out_layouts(shape: torch.Size) -> dict[str, tuple[int, ...]]:
    """Return the named strides in which an ``out=`` tensor of this shape is tried."""
    dims = range(len(shape))
    return {
        "contiguous": _strides(shape, dims, step=1, pad=0),
        "with gaps": _strides(shape, dims, step=2, pad=0),
        "transposed": _strides(shape, dims[::-1], step=1, pad=0),
    }
