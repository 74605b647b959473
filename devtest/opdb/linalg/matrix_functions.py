"""Determinants, powers and other functions of a matrix."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require, to_accumulation_dtype
from devtest.opdb.linalg.matrices import (
    full_rank,
    hermitian,
    is_finite,
    is_well_conditioned,
    lapack_op,
    matrix_errors,
    positive_definite,
    square_errors,
    square_samples,
    widened,
)
from devtest.opdb.shorthand import INEXACT, Make, defect, errors, samples, scipy_linalg
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import all_types_and_complex_and


def _logdet(a: Any) -> Any:
    sign, size = np.linalg.slogdet(a)
    return size + np.log(sign)


def _matrix_exp(a: Any) -> Any:
    require(a.ndim > 1 and a.shape[-1] == a.shape[-2], "square matrices")
    return scipy_linalg.expm(a) if a.size else a


def _matrix_rank(a: Any, *, atol: float = 0, rtol: float = 0, hermitian: bool = False) -> Any:
    values = np.linalg.svdvals(a)
    return (values > np.maximum(atol, rtol * values[..., :1])).sum(-1)


def _vander(x: Any, *, N: int | None = None) -> Any:
    count = x.shape[-1] if N is None else N
    require(count > 1, "two columns")
    return to_accumulation_dtype(x)[..., None] ** np.arange(count)


def _has_a_clear_rank(a: torch.Tensor, *, hermitian: bool = False, **tolerances: float) -> bool:
    """Accept a rank threshold only if it is far above the rounding error of the singular values."""
    if not is_finite(a) or (hermitian and not torch.equal(a, a.mH)):
        return False
    atol, rtol = tolerances.get("atol", 0), tolerances.get("rtol", 0)
    return rtol >= 1e-4 or bool(atol >= 1e-4 * np.linalg.svdvals(widened(a)).max(initial=0))


@samples
def _power_samples(make: Make) -> Iterator[Any]:
    yield full_rank(make, 2, 4, 4), 5
    yield from ((full_rank(make, 3, 3), n) for n in (-2, 0, 3))


@samples
def _exp_samples(make: Make) -> Iterator[Any]:
    yield from (make(*shape, low=-1, high=1) for shape in [(2, 4, 4), (3, 3), (0, 0)])


@samples
def _rank_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(full_rank(make, 2, 5, 4, rank=2), rtol=1e-3)
    yield SampleInput(full_rank(make, 3, 4), atol=1.5, rtol=0.1)


_GARBAGE_IN_16_BITS = defect(
    "it accepts the 16-bit dtypes, and returns garbage",
    match="is wrong",
    dtypes=[torch.float16, torch.bfloat16],
    all_devices=True,
)
_ZERO_IF_SINGULAR = defect(
    "its gradient at a singular matrix is zero",
    when=lambda a: not torch.linalg.det(a).all(),
    derivative=1,
    all_devices=True,
)

OPS = [
    lapack_op(
        "linalg.det",
        np.linalg.det,
        square_samples(),
        square_errors,
        aliases=["det"],
        defects=[_ZERO_IF_SINGULAR],
        valid=is_finite,
    ),
    lapack_op("linalg.slogdet", np.linalg.slogdet, square_samples(), square_errors),
    lapack_op(
        "logdet",
        _logdet,
        samples(lambda make: [positive_definite(make, 2, 4, 4), full_rank(make, 6, 3, 3)]),
        square_errors,
        supports_out=False,
    ),
    lapack_op(
        "linalg.matrix_power",
        np.linalg.matrix_power,
        _power_samples,
        errors(lambda make: [((make(2, 3), 2), "square matrices")]),
        aliases=["matrix_power"],
        valid=lambda a, n: is_finite(a) if n >= 0 else is_well_conditioned(a),
    ),
    lapack_op(
        "matrix_exp",
        _matrix_exp,
        _exp_samples,
        square_errors,
        aliases=["linalg.matrix_exp"],
        dtypes=INEXACT,
        check_batched_gradgrad=False,
        defects=[_GARBAGE_IN_16_BITS],
        valid=is_finite,
        supports_out=False,
    ),
    lapack_op(
        "linalg.matrix_rank",
        _matrix_rank,
        _rank_samples,
        matrix_errors,
        valid=_has_a_clear_rank,
        supports_autograd=False,
    ),
    lapack_op(
        "linalg.matrix_rank",
        _matrix_rank,
        samples(lambda make: [SampleInput(hermitian(make, 2, 4, 4), atol=1.5, hermitian=True)]),
        variant_test_name="hermitian",
        valid=_has_a_clear_rank,
        supports_autograd=False,
    ),
    lapack_op(
        "linalg.vander",
        _vander,
        samples(lambda make: [SampleInput(make(2, 5), N=3), make(4)]),
        errors(lambda make: [(SampleInput(make(3), N=1), "greater than 1")]),
        dtypes=all_types_and_complex_and(),
        valid=None,
        supports_out=False,
    ),
]
