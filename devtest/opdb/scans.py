"""Cumulative operators, finite differences and numerical integration along a dim."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import as_rows, axes_of, from_rows, require, to_accumulation_dtype
from devtest.opdb.reduction_helpers import (
    Values,
    lossless_dtype,
    near_one,
    products_stay_in_range,
    reduction_errors,
)
from devtest.opdb.shorthand import (
    FORWARD_AD,
    INEXACT,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL_AND_BOOL,
    Make,
    defect,
    errors,
    forward_defect,
    known_difference,
    samples,
)
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput


def _running(function: np.ufunc) -> Function:
    def ref(x: Any, dim: int, *, dtype: Any = None) -> Any:
        return from_rows(
            function.accumulate(as_rows(to_accumulation_dtype(x, dtype), dim), -1), x, dim
        )

    return ref


def _running_extreme(function: np.ufunc) -> Function:
    """Return the reference for cummax or cummin. The index is that of the latest extreme or NaN."""

    def ref(x: Any, dim: int) -> Any:
        rows = as_rows(x, dim)
        best = function.accumulate(rows, -1)
        places = np.where((rows == best) | (rows != rows), np.arange(rows.shape[-1]), 0)
        return from_rows(best, x, dim), from_rows(np.maximum.accumulate(places, -1), x, dim)

    return ref


def _logcumsumexp(x: Any, dim: int) -> Any:
    if x.dtype.kind == "c":  # Any branch of the logarithm is correct, so `verify` checks it.
        axes_of(x, dim)
        return (None,)
    return _running(np.logaddexp)(x, dim)


def _adds_each_exponential(result: Any, x: Any, dim: int) -> None:
    assert result.shape == x.shape
    totals, terms = as_rows(result, dim), as_rows(x, dim)
    steps = [totals[..., 1:], totals[..., :-1], terms[..., 1:]]
    after, before, term = np.exp(steps - np.real(steps).max(0))
    slack = 1 + np.abs(x).max(initial=0)
    assert_near(np.exp(totals[..., :1] - terms[..., :1]), 1, slack)
    assert_near(1 + before + term - after, 1, slack)


def _diff(x: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    parts = [part for part in (prepend, x, append) if part is not None]
    return np.diff(np.concatenate(parts, dim) if n else x, n, dim)


def _gradient(x: Any, *, spacing: Any = 1, dim: Any = None, edge_order: Any = 1) -> Any:
    steps = spacing if isinstance(spacing, list) else [spacing]
    require(x.ndim and edge_order in (1, 2), "a dim, and an edge order of 1 or 2")
    return np.gradient(x + np.float64(0), *steps, axis=axes_of(x, dim), edge_order=edge_order)


def _trapezoids(y: Any, x: Any, dx: float, dim: int) -> Any:
    """Return the area under each step, along the last axis."""
    require(y.ndim, "a dim")
    rows = as_rows(y + np.float64(0), dim)
    if x is not None:
        points = x if x.ndim == 1 else as_rows(np.broadcast_to(x, y.shape), dim)
        require(points.shape[-1] == rows.shape[-1], "a point for each value")
        dx = np.diff(points + np.float64(0))
    return (rows[..., 1:] + rows[..., :-1]) * dx / 2


def _trapezoid(y: Any, x: Any = None, *, dx: float = 1, dim: int = -1) -> Any:
    return _trapezoids(y, x, dx, dim).sum(-1)


def _cumulative_trapezoid(y: Any, x: Any = None, *, dx: float = 1, dim: int = -1) -> Any:
    return from_rows(_trapezoids(y, x, dx, dim).cumsum(-1), y, dim)


def _scan_samples(values: Values = Make.__call__) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        yield values(make, 3, 5, 4), 1
        yield values(make, 2, 7), -1
        yield values(make, 0, 3), 1
        yield values(make), 0

    return samples(write)


@samples
def _widening_samples(make: Make) -> Iterator[Any]:
    """Yield samples with ``dtype=``. They are separate because in-place scans reject them."""
    yield SampleInput(near_one(make, 3, 6), 1, dtype=lossless_dtype(make))


@samples
def _diff_samples(make: Make) -> Iterator[Any]:
    yield make(7)
    yield make(3, 6, 4), 2, 1
    yield SampleInput(make(3, 5), dim=-1, prepend=make(3, 2), append=make(3, 1))


@errors
def _diff_errors(make: Make) -> Iterator[Any]:
    yield make(), "at least one-dimensional"
    yield (make(3), -1), "non-negative"


@samples
def _gradient_samples(make: Make) -> Iterator[Any]:
    yield make(4, 5)
    yield SampleInput(make(3, 6), spacing=0.5, dim=1, edge_order=2)
    yield SampleInput(make(4, 3, 5), spacing=[2.0, 0.25], dim=(0, 2))


@errors
def _gradient_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(make(5), edge_order=3), "only supports edge_order=1 and edge_order=2"
    yield make(1), "at least edge_order"


@samples
def _trapezoid_samples(make: Make) -> Iterator[Any]:
    yield make(7)
    yield SampleInput(make(3, 6, 4), dx=0.25, dim=1)
    yield make(3, 5), make.of([0, 1, 3, 4, 8])
    yield SampleInput(make(4, 3), make.of(torch.randint(1, 4, (4, 3)).cumsum(0)), dim=0)


@errors
def _trapezoid_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), make(4)), "one `x` value for each sample point"


def _may_wrap(y: torch.Tensor, x: torch.Tensor | None = None, **options: Any) -> bool:
    if is_inexact(y.dtype):
        return False
    width = 1 if x is None else x.max().item() - x.min().item()
    may_step_down = x is not None and not y.dtype.is_signed
    return may_step_down or bool(2 * y.long().abs().max() * width > torch.iinfo(y.dtype).max)


_NAN_FROM_A_SUBNORMAL = defect(
    "a complex term is turned into NaN if its share of the total is subnormal",
    when=lambda x, dim: x.isfinite().all() and x.real.max() - x.real.min() > 700,
    match="nan",
    dtypes=[torch.complex128],
)
_LOSES_EARLY_TANGENTS = forward_defect(
    "the tangent shrinks towards 0 where the running total is far below the largest element",
    when=lambda x, dim: x.real.max().clamp(min=0) - x.real.min() > 3,
    match="tangent of .* is wrong",
    dtypes=[torch.float16, torch.float64, torch.complex128],  # The others need a wider spread.
)
_TRAPEZOID_DEFECTS = [
    known_difference(
        "as in NumPy, integers are added and multiplied in their own dtype, and wrap round",
        when=_may_wrap,
        match="is wrong",
        all_devices=True,
    ),
    defect(
        "over no integers the result is an integer, and otherwise a float",
        when=lambda y, *args, **kwargs: not y.numel(),
        match="here, but torch.float32",
        all_devices=True,
    ),
]


def _scan(name: str, ref: Function, dtypes: Any, maker: SampleGenerator, **options: Any) -> OpInfo:
    return OpInfo(
        name,
        ref,
        dtypes=dtypes,
        sample_inputs_func=maker,
        error_inputs_func=reduction_errors,
        **FORWARD_AD,
        **options,
    )


OPS = [
    _scan(
        "cumsum",
        _running(np.add),
        NUMBERS_AND_BOOL,
        _scan_samples(),
        reference_inputs_func=_widening_samples,
    ),
    _scan(
        "cumprod",
        _running(np.multiply),
        NUMBERS_AND_BOOL,
        _scan_samples(near_one),
        reference_inputs_func=_widening_samples,
        valid=products_stay_in_range,
    ),
    _scan("cummax", _running_extreme(np.maximum), REAL_AND_BOOL, _scan_samples()),
    _scan("cummin", _running_extreme(np.minimum), REAL_AND_BOOL, _scan_samples()),
    _scan(
        "logcumsumexp",
        _logcumsumexp,
        INEXACT,
        _scan_samples(),
        verify=_adds_each_exponential,
        defects=[_NAN_FROM_A_SUBNORMAL, _LOSES_EARLY_TANGENTS],
    ),
    OpInfo(
        "diff",
        _diff,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_diff_samples,
        error_inputs_func=_diff_errors,
        **FORWARD_AD,
    ),
    OpInfo(
        "gradient",
        _gradient,
        dtypes=[dtype for dtype in NUMBERS if dtype is not torch.uint8],
        sample_inputs_func=_gradient_samples,
        error_inputs_func=_gradient_errors,
        supports_out=False,
        **FORWARD_AD,
    ),
    *(
        OpInfo(
            name,
            ref,
            dtypes=NUMBERS,
            sample_inputs_func=_trapezoid_samples,
            error_inputs_func=_trapezoid_errors,
            defects=_TRAPEZOID_DEFECTS,
            supports_out=False,
            **FORWARD_AD,
        )
        for name, ref in [
            ("trapezoid", _trapezoid),
            ("trapz", _trapezoid),
            ("cumulative_trapezoid", _cumulative_trapezoid),
        ]
    ),
]
