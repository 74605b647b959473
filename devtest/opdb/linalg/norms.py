"""Norms of vectors and of matrices."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import axes_of, require
from devtest.opdb.linalg.matrices import (
    full_rank,
    has_distinct_singular_values,
    lapack_op,
    matrix_errors,
)
from devtest.opdb.reduction_helpers import reduction, reduction_samples
from devtest.opdb.shorthand import (
    FORWARD_AD,
    INEXACT,
    Make,
    defect,
    errors,
    forward_defect,
    known_difference,
    samples,
)
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.tensors.dtype_sets import floating_and_complex_types


def _vector_norm(
    x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    require(x.size or 0 <= ord < math.inf, "elements for this order")
    return np.linalg.vector_norm(x, axis=axes_of(x, dim), keepdims=keepdim, ord=ord)


def _matrix_norm(x: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False) -> Any:
    return np.linalg.norm(x, ord, tuple(dim), keepdim)


def _linalg_norm(x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    return np.linalg.norm(x, ord, dim, keepdim)


def _legacy_norm(x: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Any:
    if p == "nuc":
        return np.linalg.norm(x, p, dim, keepdim)
    return _vector_norm(x, 2 if p == "fro" else p, dim, keepdim)


def _dist(x: Any, y: Any, p: float = 2) -> Any:
    return _vector_norm(x - y, p)


def _renorm(x: Any, p: float, dim: int, maxnorm: float) -> Any:
    require(x.ndim > 1 and p > 0 and maxnorm >= 0, "two dims, and positive p and maxnorm")
    others = tuple(set(range(x.ndim)) - set(axes_of(x, dim)))
    norms = _vector_norm(x, p, others, keepdim=True)
    return x * np.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def _cond(a: Any, p: Any = None) -> Any:
    return np.linalg.cond(a, p).real


def _powers_leave_the_range(x: torch.Tensor, p: Any = 2, *args: Any, **kwargs: Any) -> bool:
    p, info = kwargs.get("ord", p), torch.finfo(torch.promote_types(x.dtype, torch.float32))
    if isinstance(p, str) or math.isinf(p):
        return False
    powers = x[x.isfinite() & (x != 0)].abs().double() ** p
    return bool(powers.max() < info.tiny / info.eps or powers.sum() > info.max)


def _powers_leave_float16(x: torch.Tensor, p: Any = 2, *args: Any, **kwargs: Any) -> bool:
    p = kwargs.get("ord", p)
    if isinstance(p, str) or math.isinf(p) or p in (0, 1, 2):
        return False
    sizes = x[x != 0].abs().double()
    return bool(sizes.norm(p) ** p > 65504 or sizes.min() ** p < 2**-14)


def _is_differentiable(
    x: torch.Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False
) -> bool:
    """Reject a matrix at which its norm is not differentiable.

    That happens when two singular values coincide, or two row or column sums do after rounding.
    """
    dims = (-2, -1) if dim is None else dim
    if isinstance(dims, int) or x.dim() < 2:
        return True
    if ord in (2, -2, "nuc"):
        return has_distinct_singular_values(x.movedim(dims, (-2, -1)))
    if x.itemsize > 2 or ord not in (1, -1, math.inf, -math.inf):
        return True
    sums = x.abs().sum(dims[abs(ord) != 1], keepdim=True)
    extreme = sums.amax(dims, keepdim=True) if ord > 0 else sums.amin(dims, keepdim=True)
    return bool(((sums == extreme).sum(dims) <= 1).all())


_GRADIENT_LEAVES_FLOAT16 = defect(
    "the gradient of a p-norm takes its powers in float16, where they overflow or underflow",
    when=_powers_leave_float16,
    dtypes=[torch.float16],
    derivative=1,
    all_devices=True,
)
_UNSCALED = known_difference(
    "as in NumPy, the powers are summed without scaling, and can underflow or overflow",
    when=_powers_leave_the_range,
    all_devices=True,
)
_P_NORM_DEFECTS = [_UNSCALED, _GRADIENT_LEAVES_FLOAT16]
_OVERWRITES_A_SAVED_TENSOR = defect(
    "its backward raises for the norms that need the inverse, which it has changed in place",
    match="modified by an inplace operation",
    derivative=1,
    all_devices=True,
)


@samples
def _matrix_norm_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 5)
    yield make(3, 2, 4), 1, (0, 2), True
    yield make(3, 5), -math.inf
    if make.dtype in floating_and_complex_types():  # Other dtypes have no SVD.
        yield from ((full_rank(make, 2, 4, 3), ord) for ord in ("nuc", 2))


@samples
def _linalg_norm_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 5)
    yield make(3, 5, 4), 3.0, 1, True
    yield make(3, 5), math.inf
    yield make(2, 3, 4), "fro", (2, 0)


@samples
def _zero_samples(make: Make) -> Iterator[Any]:
    """Yield vectors of zeros, at which the gradient of a norm is defined to be zero."""
    yield make.of([0] * 5)
    for ord in (1, 2, 3.0):
        yield make.of(torch.stack([make(4), make(4) * 0, make(4)])), ord, 1


def _legacy_norm_samples(p: Any, dim: Any) -> SampleGenerator:
    return samples(lambda make: [(make(3, 5), p), (make(3, 2, 4), p, dim, True)])


@samples
def _dist_samples(make: Make) -> Iterator[Any]:
    yield make(3, 5), make(3, 5)
    yield from ((make(4, 3), make(3), p) for p in (1, 3.0, math.inf))


@samples
def _renorm_samples(make: Make) -> Iterator[Any]:
    yield make(3, 5, 2), 2.0, 1, 12.0
    yield make(4, 3), 1.0, 0, 13.0


@errors
def _renorm_errors(make: Make) -> Iterator[Any]:
    yield (make(3), 2, 0, 1), "at least 2 dimensions"
    yield (make(2, 3), 0, 0, 1), "non-positive"


@samples
def _cond_samples(make: Make) -> Iterator[Any]:
    yield full_rank(make, 2, 4, 3)
    yield full_rank(make, 3, 3), "nuc"
    if not make.requires_grad:  # See the defect.
        yield from ((full_rank(make, 3, 3), p) for p in ("fro", 1))


def _norm(
    name: str,
    ref: Function,
    maker: SampleGenerator,
    error: SampleGenerator | None = None,
    **options: Any,
) -> OpInfo:
    usual = {"dtypes": INEXACT, **FORWARD_AD}
    return OpInfo(name, ref, sample_inputs_func=maker, error_inputs_func=error, **usual | options)


_RENORM_WIDENS_ITS_TANGENT = forward_defect(
    "a 16-bit result gets a float32 tangent", match="has dtype torch.float32"
)

OPS = [
    reduction(
        "linalg.vector_norm",
        _vector_norm,
        dtypes=INEXACT,
        sample_inputs_func=reduction_samples(
            *({"ord": p} for p in (0, 1, 3.0, math.inf, -math.inf))
        ),
        defects=_P_NORM_DEFECTS,
        identity=0,
        nan_policy="propagate",
        complex_to_real=True,
        **FORWARD_AD,
    ),
    _norm(
        "linalg.matrix_norm",
        _matrix_norm,
        _matrix_norm_samples,
        matrix_errors,
        check_batched_gradgrad=False,
        valid=_is_differentiable,
    ),
    _norm(
        "linalg.norm",
        _linalg_norm,
        _linalg_norm_samples,
        errors(lambda make: [((make(2, 3, 4), 2), "1D or 2D")]),
        valid=_is_differentiable,
        defects=_P_NORM_DEFECTS,
    ),
    _norm(
        "linalg.norm",
        _linalg_norm,
        _zero_samples,
        variant_test_name="subgradients_at_zero",
        valid=_is_differentiable,
        defects=_P_NORM_DEFECTS,
    ),
    _norm("norm", _legacy_norm, _legacy_norm_samples(3.0, 1), defects=_P_NORM_DEFECTS),
    _norm("norm", _legacy_norm, _legacy_norm_samples("fro", (0, 2)), variant_test_name="fro"),
    _norm("norm", _legacy_norm, _legacy_norm_samples(math.inf, 1), variant_test_name="inf"),
    lapack_op(
        "norm",
        _legacy_norm,
        _legacy_norm_samples("nuc", (0, 2)),
        variant_test_name="nuc",
        check_batched_gradgrad=False,
        valid=_is_differentiable,
    ),
    _norm("dist", _dist, _dist_samples, supports_out=False),
    _norm("renorm", _renorm, _renorm_samples, _renorm_errors, defects=[_RENORM_WIDENS_ITS_TANGENT]),
    lapack_op(
        "linalg.cond",
        _cond,
        _cond_samples,
        matrix_errors,
        valid=has_distinct_singular_values,
        check_batched_gradgrad=False,
        defects=[_OVERWRITES_A_SAVED_TENSOR],
    ),
]
