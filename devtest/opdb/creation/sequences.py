"""Factory functions for evenly spaced numbers, the identity matrix and triangle indices."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.creation.defaults import factory, is_small_enough
from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import NUMBERS, REAL, Make, errors, samples
from devtest.opdb.ufunc_helpers import truncated
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def _arange(*bounds: Any, dtype: Any, device: Any) -> Any:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    require((end - start) * step >= 0, "a step towards the end")
    return (start + step * np.arange(math.ceil((end - start) / step))).astype(dtype)


@samples
def _arange_samples(make: Make) -> Iterator[Any]:
    for bounds in ((2, 61, 3), (19,), (3, 11), (40, 1, -7), (5, 5)):
        yield SampleInput(*bounds, **make.factory_kwargs)
    if make.dtype.is_floating_point:
        yield SampleInput(-1.5, 4.1, 0.25, **make.factory_kwargs)


@errors
def _arange_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(0, 5, 0, **make.factory_kwargs), "step must be nonzero"
    yield SampleInput(0, 5, -1, **make.factory_kwargs), "inconsistent with step sign"
    yield SampleInput(0, math.inf, **make.factory_kwargs), "unsupported range"


def _linspace(start: Any, end: Any, steps: int, *, dtype: Any, device: Any) -> Any:
    require(np.ndim(start) == np.ndim(end) == 0, "numbers as its ends")
    return np.linspace(start, end, steps)


def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **factory_kwargs: Any) -> Any:
    return base ** _linspace(start, end, steps, **factory_kwargs)


def _spaced(name: str, ref: Function, calls: Any, *, of_tensors: bool) -> OpInfo:
    """Describe linspace or logspace. Integer results that depend on rounding are not checked."""

    def judged(*args: Any, dtype: Any, device: Any) -> Any:
        points = ref(*args, dtype=dtype, device=device)
        if np.dtype(dtype).kind in "fc":
            return points.astype(dtype)
        distance = np.abs(points - np.round(points))
        return truncated(np.where((distance > 0) & (distance < 1e-3), np.nan, points), dtype)

    def write(make: Make) -> Iterator[Any]:
        for start, end, *rest in calls:
            ends = (make.constant.of(start), make.constant.of(end)) if of_tensors else (start, end)
            yield SampleInput(*ends, *rest, **make.factory_kwargs)

    return factory(
        name,
        judged,
        samples(write),
        variant_test_name="tensor_overload" if of_tensors else "",
        dtypes=NUMBERS,
        valid=lambda start, end, steps, *base, **factory_kwargs: is_small_enough(steps),
        error_inputs_func=errors(
            lambda make: [(SampleInput(0, 1, -1, **make.factory_kwargs), "must be non-negative")]
        ),
    )


_LINEAR = ((2, 56, 19), (40, 1, 6), (3, 9, 1), (0, 5, 0))
_GEOMETRIC = ((1, 6, 11, 2.0), (2, 0, 5), (1, 2, 1), (0, 2, 0))


@samples
def _eye_samples(make: Make) -> Iterator[Any]:
    return (SampleInput(*size, **make.factory_kwargs) for size in ((3, 5), (7, 2), (4,), (0, 3)))


def _triangle_indices(name: str, keeps: Function) -> OpInfo:
    def ref(row: int, col: int, offset: int = 0, *, dtype: Any, device: Any) -> Any:
        require(min(row, col) >= 0, "no negative size")
        diagonals = np.arange(col) - np.arange(row)[:, None]
        return np.stack(np.nonzero(keeps(diagonals, offset)))

    calls = ((4, 7, 1), (6, 3, -2), (5, 5), (3, 4, 9), (0, 3))
    return factory(
        name,
        ref,
        samples(lambda make: (SampleInput(*call, **make.factory_kwargs) for call in calls)),
        dtypes=(torch.int32, torch.int64),
        valid=lambda row, col, *offset, **factory_kwargs: is_small_enough(row, col),
        error_inputs_func=errors(
            lambda make: [(SampleInput(-1, 3, device=make.device), "row must be non-negative")]
        ),
        supports_out=False,
    )


OPS = [
    factory(
        "arange",
        _arange,
        _arange_samples,
        dtypes=REAL,
        valid=lambda *bounds, **factory_kwargs: is_small_enough(max(map(abs, bounds))),
        error_inputs_func=_arange_errors,
    ),
    _spaced("linspace", _linspace, _LINEAR, of_tensors=False),
    _spaced("linspace", _linspace, _LINEAR, of_tensors=True),
    _spaced("logspace", _logspace, _GEOMETRIC, of_tensors=False),
    _spaced("logspace", _logspace, _GEOMETRIC, of_tensors=True),
    factory(
        "eye",
        lambda n, m=None, *, dtype, device: np.eye(n, m, dtype=dtype),
        _eye_samples,
        valid=lambda *size, **factory_kwargs: is_small_enough(size[0], size[-1]),
        error_inputs_func=errors(
            lambda make: [
                (SampleInput(-1, **make.factory_kwargs), "n must be greater or equal to 0")
            ]
        ),
    ),
    _triangle_indices("triu_indices", np.greater_equal),
    _triangle_indices("tril_indices", np.less_equal),
]
