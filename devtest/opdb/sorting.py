"""Sorting, top-k and ``unique``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import as_rows, from_rows, require
from devtest.opdb.reduction_helpers import reduction_errors
from devtest.opdb.shorthand import FORWARD_AD, REAL, REAL_AND_BOOL, Make, defect, errors, samples
from devtest.opdb.tie_checks import assert_indices_select, has_ties, verify_exactly
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def _order(rows: Any, descending: bool) -> Any:
    """Return a stable argsort in either direction, with NaN as the largest value."""
    if descending:
        return rows.shape[-1] - 1 - _order(rows[..., ::-1], False)[..., ::-1]
    return np.argsort(rows, kind="stable")


def _sorted_prefix(x: Any, count: int | None, dim: int, descending: bool, stable: bool) -> Any:
    """Return each sorted row's first values, and their indices unless ties make them ambiguous."""
    rows = as_rows(x, dim)
    order = _order(rows, descending)[..., :count]
    values = from_rows(np.take_along_axis(rows, order, -1), x, dim)
    return values, from_rows(order, x, dim) if stable or not has_ties(rows) else None


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    return _sorted_prefix(x, None, dim, descending, stable)


def _argsort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    indices = _sort(x, dim, descending, stable=stable)[1]
    return (None,) if indices is None else indices


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    require(0 <= k <= as_rows(x, dim).shape[-1], "a k within the row")
    require(sorted or k < 2, "sorted=True for the order to be defined")
    return _sorted_prefix(x, k, dim, largest, stable=False)


def _verify_sort(
    result: Any, x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> None:
    indices = result[1] if isinstance(result, tuple) else result
    values, only_order = _sort(x, dim, descending, stable=stable)
    assert_indices_select(*(as_rows(each, dim) for each in (x, indices, values)))
    assert only_order is None or np.array_equal(indices, only_order)


def _verify_topk(result: Any, x: Any, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> None:
    values, indices = result
    assert_indices_select(*(as_rows(each, dim) for each in (x, indices, values)))


def _requested_outputs(found: Any, return_inverse: bool, return_counts: bool) -> Any:
    return [
        x for x, wanted in zip(found, (True, return_inverse, return_counts), strict=True) if wanted
    ]


def _unique(
    x: Any,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    require(sorted, "sorted=True for the order to be defined")
    values, inverse, counts = np.unique(x, False, True, True, dim, equal_nan=False)
    inverse = inverse.reshape(x.shape if dim is None else -1)
    return _requested_outputs((values, inverse, counts), return_inverse, return_counts)


def _unique_consecutive(
    x: Any, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    items = x.ravel() if dim is None else np.moveaxis(x, dim, 0)
    is_new = np.ones(len(items), bool)
    is_new[1:] = (items[1:] != items[:-1]).any(tuple(range(1, items.ndim)))
    inverse = (is_new.cumsum() - 1).reshape(x.shape if dim is None else -1)
    found = np.moveaxis(items[is_new], 0, dim or 0), inverse, np.bincount(inverse.ravel())
    return _requested_outputs(found, return_inverse, return_counts)


def _with_ties(make: Make, *shape: int, levels: int = 4) -> torch.Tensor:
    """Return a tensor with ties. It needs no gradient, since ties are not differentiable."""
    return make.constant.of(torch.randint(levels, shape))


@samples
def _sort_samples(make: Make) -> Iterator[Any]:
    yield make.distinct(3, 7, 4), 1, True
    yield make.distinct(2, 11), -1, False
    if not make.requires_grad:
        yield SampleInput(_with_ties(make, 3, 19), dim=1, descending=True, stable=True)
    yield from (make.distinct(11), make(0, 5), make())


@samples
def _topk_samples(make: Make) -> Iterator[Any]:
    yield make.distinct(11), 3
    yield SampleInput(make.distinct(2, 11), 3, dim=1)
    yield make.distinct(3, 7, 4), 2, -2, False
    yield SampleInput(make.distinct(5, 3), 5, dim=0, largest=False)
    yield SampleInput(make.distinct(3, 5), 1, sorted=False)
    yield make(3, 5), 0
    yield make(0, 5), 2
    yield make(), 1


@errors
def _topk_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), 4), "k out of range"
    yield SampleInput(make(2, 3), 1, dim=2), "out of range", IndexError


@samples
def _unique_samples(make: Make) -> Iterator[Any]:
    everything: dict[str, Any] = {"return_inverse": True, "return_counts": True}
    yield SampleInput(_with_ties(make, 3, 7), **everything)
    yield SampleInput(_with_ties(make, 9, 2, levels=2), dim=0, **everything)
    yield from (_with_ties(make, 11), make())


def _unique_entry(name: str, ref: Function, **options: Any) -> OpInfo:
    return OpInfo(
        name,
        ref,
        dtypes=[*REAL_AND_BOOL, torch.uint16, torch.uint32, torch.uint64],
        verify=verify_exactly(ref),
        sample_inputs_func=_unique_samples,
        supports_autograd=False,
        supports_out=False,
        **options,
    )


_NAN_SPOILS_THE_ORDER = defect(
    "with a dim, one NaN leaves the other slices unsorted, and equal ones unmerged",
    when=lambda x, dim=None, **options: dim is not None and x.isnan().any(),
)

OPS = [
    OpInfo(
        "sort",
        _sort,
        verify=_verify_sort,
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=_sort_samples,
        error_inputs_func=reduction_errors,
        **FORWARD_AD,
    ),
    OpInfo(
        "argsort",
        _argsort,
        verify=_verify_sort,
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=_sort_samples,
        error_inputs_func=reduction_errors,
        supports_autograd=False,
        supports_out=False,
    ),
    OpInfo(
        "msort",
        lambda x: _sort(x, 0)[0],
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=samples(lambda make: [make.distinct(6, 3), make.distinct(11), make()]),
        **FORWARD_AD,
    ),
    OpInfo(
        "topk",
        _topk,
        verify=_verify_topk,
        dtypes=REAL,
        sample_inputs_func=_topk_samples,
        error_inputs_func=_topk_errors,
        **FORWARD_AD,
    ),
    _unique_entry("unique", _unique, defects=[_NAN_SPOILS_THE_ORDER]),
    _unique_entry("unique_consecutive", _unique_consecutive),
]
