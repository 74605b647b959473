"""Reductions: sums, products, minima and maxima, ``any`` and ``all``."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.core.equality import tol, toleranceOverride
from devtest.opdb.dim_helpers import (
    as_rows,
    axes_of,
    reduction_ref,
    require,
    to_accumulation_dtype,
    with_keepdim,
)
from devtest.opdb.reduction_helpers import (
    NANSUM_STALLS,
    near_one,
    products_stay_in_range,
    reduction,
    reduction_errors,
    reduction_samples,
    selection_errors,
    with_fraction_set_to,
)
from devtest.opdb.shorthand import (
    FORWARD_AD,
    FORWARD_AD_INT_TO_FLOAT,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL,
    REAL_AND_BOOL,
    Make,
    errors,
    known_difference,
    samples,
    scipy_special,
)
from devtest.opdb.tie_checks import verify_exactly
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import DecorateInfo


def _position(find: Function) -> Function:
    def ref(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return with_keepdim(find(as_rows(x, dim), axis=-1), x, dim, keepdim)

    return ref


def _with_position(extreme: Function, find: Function) -> Function:
    def ref(x: Any, dim: int, keepdim: bool = False) -> Any:
        return reduction_ref(extreme)(x, dim, keepdim), _position(find)(x, dim, keepdim)

    return ref


def _aminmax(x: Any, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return reduction_ref(np.min)(x, dim, keepdim), reduction_ref(np.max)(x, dim, keepdim)


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    return scipy_special.logsumexp(x + np.float64(0), axes_of(x, dim), keepdims=keepdim)


def _xor_of_bits(x: Any, *, axis: Any, keepdims: Any) -> Any:
    require(all(x.shape[each] for each in axis), "elements to hash")
    return np.bitwise_xor.reduce(x.view(np.uint64), axis, keepdims=keepdims)


def _trace(x: Any) -> Any:
    require(x.ndim == 2, "a matrix")
    return np.trace(to_accumulation_dtype(x))


@samples
def _one_dim(make: Make) -> Iterator[Any]:
    yield make(3, 5, 4), 1, True
    yield make(4, 7), -1, False
    yield SampleInput(make(6, 3), dim=0)
    yield make(0, 3), 1
    yield make(), 0


@samples
def _no_dim(make: Make) -> Iterator[Any]:
    yield from (make(2, 3, 5), make(11), make())


@errors
def _no_elements(make: Make) -> Iterator[Any]:
    yield make(0, 3), "Specify the reduction dim"


@samples
def _aminmax_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 5)
    yield SampleInput(make(3, 5, 4), dim=1, keepdim=True)
    yield SampleInput(make(4, 7), dim=-1, keepdim=False)
    yield SampleInput(make(), dim=0)


@samples
def _count_samples(make: Make) -> Iterator[Any]:
    for shape, dim in [
        ((2, 3, 5), None),
        ((4, 7), 1),
        ((3, 2, 4), (0, -1)),
        ((0, 3), 0),
        ((), None),
    ]:
        yield SampleInput(with_fraction_set_to(0, 0.4)(make, *shape), dim=dim)


@samples
def _logsumexp_samples(make: Make) -> Iterator[Any]:
    yield make(3, 5, 4), 1, True
    yield make(4, 7), -1, False
    yield SampleInput(make(3, 2, 4), dim=(0, -1))
    yield make(), 0


@samples
def _trace_samples(make: Make) -> Iterator[Any]:
    yield from (make(3, 5), make(4, 2), make(4, 4), make(0, 3))


# For a factor's gradient, eager divides the product by it, but compiled code multiplies the others.
_COMPILED_GRADIENT_DIFFERS = DecorateInfo(
    toleranceOverride({torch.float16: tol(1e-5, 1e-2), torch.bfloat16: tol(1e-5, 8e-2)}),
    test_name="test_compile",
)
_NO_UINT64_KERNEL = known_difference(
    "the check of out= needs bitwise_not, which has no kernel for uint64",
    tests=["test_out"],
    match="bitwise_not",
    all_devices=True,
)
_ADDS: dict[str, Any] = {"identity": 0, "promotes_int_to_int64": True, **FORWARD_AD}


def _extremes(name: str, extreme: Function, find: Function) -> list[OpInfo]:
    return [
        reduction(
            f"a{name}",
            reduction_ref(extreme),
            dtypes=REAL_AND_BOOL,
            error_inputs_func=selection_errors,
            nan_policy="propagate",
            **FORWARD_AD,
        ),
        reduction(
            f"arg{name}",
            _position(find),
            verify=verify_exactly(_position(find)),
            dtypes=REAL,
            error_inputs_func=selection_errors,
            result_dtype=torch.int64,
            supports_multiple_dims=False,
            supports_autograd=False,
        ),
        OpInfo(
            name,
            _with_position(extreme, find),
            verify=verify_exactly(_with_position(extreme, find)),
            variant_test_name="reduction_with_dim",
            dtypes=REAL_AND_BOOL,
            sample_inputs_func=_one_dim,
            error_inputs_func=selection_errors,
            **FORWARD_AD,
        ),
        OpInfo(
            name,
            reduction_ref(extreme),
            variant_test_name="reduction_no_dim",
            dtypes=REAL_AND_BOOL,
            sample_inputs_func=_no_dim,
            error_inputs_func=_no_elements,
            **FORWARD_AD,
        ),
    ]


OPS = [
    *_extremes("max", np.max, np.argmax),
    *_extremes("min", np.min, np.argmin),
    reduction(
        "sum",
        reduction_ref(np.sum),
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=reduction_samples(takes_dtype=True),
        nan_policy="propagate",
        supports_out=False,  # As for prod, out= works only together with a dim.
        **_ADDS,
    ),
    reduction(
        "nansum",
        reduction_ref(np.nansum),
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=reduction_samples(
            values=with_fraction_set_to(math.nan, 0.2), takes_dtype=True
        ),
        nan_policy="omit",
        check_batched_forward_grad=False,
        defects=[NANSUM_STALLS],
        **_ADDS,
    ),
    reduction(
        "prod",
        reduction_ref(np.prod),
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=reduction_samples(values=near_one, takes_dtype=True),
        reference_inputs_func=None,
        valid=products_stay_in_range,
        decorators=[_COMPILED_GRADIENT_DIFFERS],
        identity=1,
        nan_policy="propagate",
        promotes_int_to_int64=True,
        supports_multiple_dims=False,
        supports_out=False,
        **FORWARD_AD,
    ),
    *(
        reduction(
            name,
            reduction_ref(function),
            dtypes=NUMBERS_AND_BOOL,
            sample_inputs_func=reduction_samples(values=with_fraction_set_to(0, zeros)),
            identity=name == "all",
            result_dtype=torch.bool,
            supports_autograd=False,
        )
        for name, function, zeros in [("all", np.all, 0.12), ("any", np.any, 0.88)]
    ),
    reduction(
        "count_nonzero",
        reduction_ref(np.count_nonzero),
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_count_samples,
        reference_inputs_func=None,
        identity=0,
        result_dtype=torch.int64,
        supports_out=False,
        supports_autograd=False,
    ),
    reduction(
        "hash_tensor",
        reduction_ref(_xor_of_bits),
        verify=verify_exactly(reduction_ref(_xor_of_bits)),
        dtypes=REAL_AND_BOOL,
        defects=[_NO_UINT64_KERNEL],
        result_dtype=torch.uint64,
        supports_autograd=False,
    ),
    OpInfo(
        "aminmax",
        _aminmax,
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=_aminmax_samples,
        error_inputs_func=selection_errors,
        **FORWARD_AD,
    ),
    OpInfo(
        "logsumexp",
        _logsumexp,
        aliases=["special.logsumexp"],
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_logsumexp_samples,
        error_inputs_func=reduction_errors,
        **FORWARD_AD_INT_TO_FLOAT,
    ),
    OpInfo(
        "trace",
        _trace,
        dtypes=NUMBERS,
        sample_inputs_func=_trace_samples,
        error_inputs_func=errors(lambda make: [(make(2, 3, 3), "expected a matrix")]),
        supports_out=False,
        **FORWARD_AD,
    ),
]
