"""Values and layouts on which elementwise kernels tend to go wrong."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devtest.tensors.layouts import noncontiguous_like
from devtest.tensors.ranges import FLOAT_FORMATS, INTEGER_LIMITS

_SMALL = (0.0, 1e-3, 0.5, 1.0, math.pi / 2, 2.0, math.pi, 7.0)
_LARGE = (300.0, 2049.5, 6e4, 3e7, 1e20)
_NON_FINITE = (math.inf, -math.inf, math.nan)
_INTEGERS = (0, 1, 2, 63, 127, 128, 255, 1025, 32767)


def awkward_values(
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
    *,
    exclude_zero: bool = False,
    large: bool = True,
    non_finite: bool = True,
) -> dict[str, list[Any]]:
    """Return named lists of numbers that the dtype can hold and that lie in ``[low, high)``.

    NaN and the infinities ignore the range, since an operator owes an answer for them regardless.
    Each list of complex numbers crosses the real values with themselves.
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
            name: _both_signs(tuple(form.snap(v, round) for v in values if v <= form.max))
            for name, values in magnitudes.items()
        }
    groups = {name: [v for v in values if low <= v < high] for name, values in groups.items()}
    if non_finite and dtype in FLOAT_FORMATS:
        groups["non-finite"] = [*_NON_FINITE, *(v for v in (0.0, 1.0) if low <= v < high)]
    for name, values in groups.items():
        if dtype.is_complex:
            values = list(itertools.starmap(complex, itertools.product(values, values)))
        groups[name] = [v for v in values if v != 0 or not exclude_zero]
    return {name: values for name, values in groups.items() if values}


def _both_signs(values: tuple[float, ...]) -> list[float]:
    return [signed for value in values for signed in (value, -value)]


def awkward_layouts(make: Callable[..., torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield named tensors, in odd sizes and strides, of values from ``make(shape)``."""
    yield "empty", make((3, 0, 2))
    yield "vectors and a tail", make((67,))
    yield "split among threads", make((257, 131))
    yield "gaps", noncontiguous_like(make((5, 67)))
    yield "offset", make((68,))[1:]
    yield "transposed", make((67, 9)).T
    yield "expanded", make((5, 1, 7)).expand(5, 3, 7)
    yield "overlapping", make((20,)).unfold(0, 6, 2)
