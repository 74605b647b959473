"""Order statistics: medians, k-th values, modes and quantiles."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import as_rows, axes_of, require, with_keepdim
from devtest.opdb.reduction_helpers import Values, selection_errors, with_fraction_set_to
from devtest.opdb.shorthand import FORWARD_AD, REAL, REAL_AND_BOOL, Make, defect, errors, samples
from devtest.opdb.tie_checks import assert_indices_select, has_ties
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import floating_types

_SOME_NANS = with_fraction_set_to(math.nan, 0.2)


def _element_and_index(x: Any, rows: Any, index: Any, dim: int | None, keepdim: bool) -> Any:
    """Return each row's element at ``index``, and its index unless a tie makes that ambiguous."""
    found = (np.take_along_axis(rows, index, -1), index)
    value, index = (with_keepdim(each[..., 0], x, dim, keepdim) for each in found)
    return value, None if has_ties(rows) else index


def _verify_index(result: Any, x: Any, dim: int | None = None, keepdim: bool = False) -> None:
    if dim is not None:
        rows = as_rows(x, dim)
        assert result[0].shape == result[1].shape
        values, indices = (each.reshape(*rows.shape[:-1], 1) for each in result)
        assert_indices_select(rows, indices, values)


def _median(omits_nan: bool) -> Function:
    def ref(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        rows = as_rows(x, dim)
        length, numbers = rows.shape[-1], (rows == rows).sum(-1, keepdims=True)
        rank = np.maximum(numbers - 1, 0) // 2
        if not omits_nan:  # NaN is sorted to the end.
            rank = np.where(numbers < length, numbers, rank)
        index = np.take_along_axis(np.argsort(rows, kind="stable"), rank, -1)
        found = _element_and_index(x, rows, index, dim, keepdim)
        return found[0] if dim is None else found

    return ref


def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    rows = as_rows(x, dim)
    require(1 <= k <= rows.shape[-1], "a k within the row")
    return _element_and_index(
        x, rows, np.argsort(rows, kind="stable")[..., k - 1 : k], dim, keepdim
    )


def _mode(x: Any, dim: int = -1, keepdim: bool = False) -> Any:
    """Return the smallest of the most frequent values."""
    rows = as_rows(x, dim)
    order = np.argsort(rows, kind="stable")
    ordered, places = np.take_along_axis(rows, order, -1), np.arange(rows.shape[-1])
    starts = np.where(ordered != np.roll(ordered, 1, -1), places, 0)
    longest = (places - np.maximum.accumulate(starts, -1)).argmax(-1, keepdims=True)
    return _element_and_index(x, rows, np.take_along_axis(order, longest, -1), dim, keepdim)


def _verify_mode(result: Any, x: Any, dim: int = -1, keepdim: bool = False) -> None:
    np.testing.assert_array_equal(result[0], _mode(x, dim, keepdim)[0])
    _verify_index(result, x, dim)


def _quantile(function: Function) -> Function:
    def ref(
        x: Any, q: Any, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
    ) -> Any:
        require(x.size and np.ndim(q) < 2, "some elements, and a flat q")
        return function(x, q, axes_of(x, dim) or None, keepdims=keepdim, method=interpolation)

    return ref


def _has_a_whole_rank(
    x: torch.Tensor, q: Any, dim: int | None = None, *args: Any, **kwargs: Any
) -> bool:
    ranks = torch.as_tensor(q).view(-1, 1) * ((x == x).sum(dim).view(-1) - 1)
    return torch.is_tensor(q) and bool((ranks == ranks.round()).any())


def _median_samples(values: Values) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        yield values(make, 2, 3, 5)
        yield values(make, 3, 6, 4), 1, True
        yield values(make, 4, 7), -1, False
        yield values(make), 0

    return samples(write)


@samples
def _kthvalue_samples(make: Make) -> Iterator[Any]:
    yield make.distinct(3, 6, 4), 2, 1, True
    yield make.distinct(4, 7), 5, -1, False
    yield make.distinct(11), 1
    yield make(), 1


@errors
def _kthvalue_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), 4), "k out of range"
    yield (make(2, 3), 0), "k out of range"


@samples
def _mode_samples(make: Make) -> Iterator[Any]:
    if not make.requires_grad:  # Ties are not differentiable.
        yield make.of(torch.randint(4, (3, 9, 2))), 1, True
        yield make.of(torch.randint(3, (4, 7))), -1, False
    yield make.distinct(11)
    yield make()


def _quantile_samples(values: Values) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        # Avoid a rank that rounds to an integer in only some dtypes: it would pick another element.
        yield values(make, 3, 5), 0.3137
        yield values(make, 2, 7), make.constant.of([0.25, 0.4537, 0.9137]), 1, True
        for method in ("lower", "higher", "nearest", "midpoint"):
            yield SampleInput(values(make, 6, 3), 0.3537, dim=0, interpolation=method)

    return samples(write)


@errors
def _quantile_errors(make: Make) -> Iterator[Any]:
    yield (make(3), 1.5), r"range \[0, 1\]"
    yield (make(0), 0.5), "non-empty"
    yield SampleInput(make(3), 0.5, interpolation="cubic"), "interpolation must be one of"


READS_PAST_AN_EXPANDED_DIM = defect(
    "the median along a dim of stride 0 reads the elements that follow it in memory",
    when=lambda x, dim=None, *args, **kwargs: dim is not None and x.stride(dim) == 0,
)
_FLAT_AT_WHOLE_RANKS = defect(
    "the gradient of q is 0 where the quantile falls on an element, whatever the slope",
    when=_has_a_whole_rank,
    match="gradient of (q|grad_output)",
    derivative=1,
    all_devices=True,
)

OPS = [
    *(
        OpInfo(
            name,
            _median(omits_nan=name == "nanmedian"),
            dtypes=REAL,
            verify=_verify_index,
            sample_inputs_func=_median_samples(values),
            defects=[READS_PAST_AN_EXPANDED_DIM],
            error_inputs_func=selection_errors,
            supports_out=False,  # out= works only together with a dim.
            **FORWARD_AD,
        )
        for name, values in [("median", Make.distinct), ("nanmedian", _SOME_NANS)]
    ),
    OpInfo(
        "kthvalue",
        _kthvalue,
        dtypes=REAL,
        verify=lambda result, x, k, dim=-1, keepdim=False: _verify_index(result, x, dim),
        sample_inputs_func=_kthvalue_samples,
        error_inputs_func=_kthvalue_errors,
        **FORWARD_AD,
    ),
    OpInfo(
        "mode",
        _mode,
        dtypes=REAL_AND_BOOL,
        verify=_verify_mode,
        valid=lambda x, *args, **kwargs: not x.isnan().any(),
        sample_inputs_func=_mode_samples,
        error_inputs_func=selection_errors,
        **FORWARD_AD,
    ),
    *(
        OpInfo(
            function.__name__,
            _quantile(function),
            dtypes=floating_types(),
            sample_inputs_func=_quantile_samples(values),
            error_inputs_func=_quantile_errors,
            # Interpolating between a number and an infinity depends on the formula.
            valid=lambda x, *args, **kwargs: not x.isinf().any(),
            defects=[_FLAT_AT_WHOLE_RANKS],
            check_batched_forward_grad=False,
            **FORWARD_AD,
        )
        for function, values in [(np.quantile, Make.__call__), (np.nanquantile, _SOME_NANS)]
    ),
]
