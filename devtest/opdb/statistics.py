"""Means, variances, standard deviations and covariances."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import axes_of, reduction_ref, require
from devtest.opdb.reduction_helpers import (
    NANSUM_STALLS,
    reduction,
    reduction_errors,
    reduction_samples,
    with_fraction_set_to,
)
from devtest.opdb.shorthand import (
    FLOATS,
    FORWARD_AD,
    INEXACT,
    NUMBERS,
    Make,
    defect,
    errors,
    samples,
)
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def _variance_ref(function: Function, with_mean: bool) -> Function:
    def ref(
        x: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        ddof = int(unbiased) if correction is None else correction
        spread = reduction_ref(function)(x, dim, keepdim, ddof=ddof)
        return (spread, reduction_ref(np.mean)(x, dim, keepdim)) if with_mean else spread

    return ref


def _is_not_constant(x: torch.Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Reject constant rows: at a variance of 0, the square root magnifies errors without bound."""
    axes = axes_of(x, None if isinstance(dim, bool) else dim)
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.dim()))]
    return bool((x != first).any(axes).all())


def _cov(x: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    require(x.ndim and x.size, "some observations")
    return np.cov(x, ddof=correction, fweights=fweights, aweights=aweights)


def _corrcoef(x: Any) -> Any:
    require(x.ndim and x.size, "some observations")
    return np.corrcoef(x)


@samples
def _unbiased_samples(make: Make) -> Iterator[Any]:
    yield from ((make(3, 5), True), (make(7), False), (make(4, 6), 1, False, True))


@samples
def _cov_samples(make: Make) -> Iterator[Any]:
    yield from (make(3, 7), make(6))
    yield SampleInput(make(2, 5), correction=0, fweights=make.index(3, 5) + 1)
    if make.dtype.is_floating_point:
        yield SampleInput(make(3, 6), correction=2, aweights=make.constant(6, low=1, high=2))


@errors
def _cov_errors(make: Make) -> Iterator[Any]:
    yield make(2, 3, 4), "two or fewer dimensions"


def _variance_entries(name: str, function: Function, **options: Any) -> Iterator[OpInfo]:
    """Yield the operator and its ``_mean`` variant, each also with the ``unbiased`` signature."""
    ref, with_mean = _variance_ref(function, False), _variance_ref(function, True)
    usual = reduction_samples({"correction": 0}, {"correction": 1.5})
    shared: dict[str, Any] = {"dtypes": INEXACT, **FORWARD_AD, **options}
    reduces: dict[str, Any] = {"nan_policy": "propagate", "complex_to_real": True, **shared}
    older: dict[str, Any] = {"variant_test_name": "unbiased", "supports_out": False}
    older["sample_inputs_func"] = _unbiased_samples
    yield reduction(name, ref, sample_inputs_func=usual, **reduces)
    yield reduction(name, ref, reference_inputs_func=None, **older, **reduces)
    shared["error_inputs_func"] = reduction_errors
    yield OpInfo(f"{name}_mean", with_mean, sample_inputs_func=usual, supports_out=False, **shared)
    yield OpInfo(f"{name}_mean", with_mean, **older, **shared)


_OVERFLOWS_IN_HALF = defect(
    "the sums of products are kept in float16, and overflow though their mean would not",
    when=lambda x, **options: x.double().square().sum(-1).max() > 2**14,
    match="(Infinity|NaN) mismatches|but got (nan|-?inf)",
    dtypes=[torch.float16],
    all_devices=True,
)
_COVARIES: dict[str, Any] = {
    "dtypes": NUMBERS,
    "error_inputs_func": _cov_errors,
    "supports_out": False,
    "supports_tracing": False,
    "check_batched_forward_grad": False,
    **FORWARD_AD,
}
_ZEROES_ITS_INPUT = defect(
    "with one weighted observation and too large a correction, it writes zeros into its input",
    when=lambda x, **options: x.shape[-1] == 1,
    match="It changes",
    all_devices=True,
)

OPS = [
    reduction(
        "mean",
        reduction_ref(np.mean),
        dtypes=INEXACT,
        sample_inputs_func=reduction_samples(),
        nan_policy="propagate",
        **FORWARD_AD,
    ),
    reduction(
        "nanmean",
        reduction_ref(np.nanmean),
        dtypes=FLOATS,
        sample_inputs_func=reduction_samples(values=with_fraction_set_to(math.nan, 0.2)),
        nan_policy="omit",
        check_batched_forward_grad=False,
        defects=[NANSUM_STALLS],
        **FORWARD_AD,
    ),
    *_variance_entries("var", np.var),
    *_variance_entries("std", np.std, valid=_is_not_constant),
    OpInfo(
        "cov",
        _cov,
        sample_inputs_func=_cov_samples,
        defects=[_ZEROES_ITS_INPUT, _OVERFLOWS_IN_HALF],
        **_COVARIES,
    ),
    OpInfo(
        "corrcoef",
        _corrcoef,
        sample_inputs_func=samples(lambda make: [make(3, 7), make(2, 9)]),
        # Two observations always correlate by 1 or -1, so their gradient is only rounding error.
        valid=lambda x: _is_not_constant(x, -1) and x.shape[-1] > 2,
        defects=[_OVERFLOWS_IN_HALF],
        **_COVARIES,
    ),
]
