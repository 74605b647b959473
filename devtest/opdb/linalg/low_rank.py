"""Operators on matrices of low rank.

As in torch's database, each entry takes two factors and works on ``a @ b.mT``. That keeps the rank
constant under the small changes of a gradient check.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.linalg.eig_svd import SVD_DEFECTS, legacy_svd_invariants
from devtest.opdb.linalg.matrices import (
    adjoint,
    are_well_separated,
    assert_orthonormal,
    full_rank,
    lapack_op,
    widened,
)
from devtest.opdb.linalg.solvers import FIRST_COMPILED_CALL_IS_WRONG
from devtest.opdb.shorthand import Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput


def _product(a: Any, b: Any) -> Any:
    require(a.ndim == b.ndim > 1 and a.shape[-1] <= min(a.shape[-2], b.shape[-2]), "tall factors")
    return a @ b.mT


def _shifted(a: Any, b: Any, *, M: Any = None, **settings: Any) -> Any:
    matrix = _product(a, b)
    return matrix if M is None else matrix - np.broadcast_to(M, matrix.shape)


def _centered(a: Any, b: Any, *, center: bool = True, **settings: Any) -> Any:
    matrix = _product(a, b)
    return matrix - matrix.mean(-2, keepdims=True) if center else matrix


def _has_rank(matrix: Any, rank: int, a: Any, b: Any) -> bool:
    """Return whether a matrix clearly has this rank, despite the rounding of ``a @ b.mT``."""
    if not (0 < rank <= min(matrix.shape[-2:]) and matrix.size and np.isfinite(matrix).all()):
        return False
    values, scale = np.linalg.svdvals(matrix), np.linalg.matrix_norm(_product(abs(a), abs(b)))
    has_no_more = (values[..., rank:] < 1e-12 * values[..., :1]).all()
    is_clear = ((scale < 100 * values[..., rank - 1]) & (scale > 1e-6) & (scale < 1e6)).all()
    return bool(has_no_more and is_clear) and are_well_separated(values[..., :rank])


def _is_valid_pinv(a: torch.Tensor, b: torch.Tensor, *, rtol: float) -> bool:
    """Require a cutoff that lies between the rounding error and the smallest singular value."""
    factors = widened(a), widened(b)
    return 1e-5 <= rtol <= 1e-3 and _has_rank(_product(*factors), a.shape[-1], *factors)


def _randomized_svd(
    name: str, matrix_of: Function, maker: SampleGenerator, **options: Any
) -> OpInfo:
    """Describe a decomposition of ``matrix_of(...)``, which is exact if ``q`` is its rank."""
    function = getattr(torch, name)

    def ref(a: Any, b: Any, *, q: int, **settings: Any) -> Any:
        return None, np.linalg.svdvals(matrix_of(a, b, **settings))[..., :q], None

    def verify(result: Any, a: Any, b: Any, *, q: int, **settings: Any) -> None:
        (u, values, v), matrix = result, matrix_of(a, b, **settings)
        assert (u.shape, v.shape) == ((*matrix.shape[:-1], q), (*matrix.mT.shape[:-1], q))
        assert_orthonormal(u)
        assert_orthonormal(v)
        assert_near(u * values[..., None, :] @ adjoint(v), matrix)

    def valid(a: Any, b: Any, *, q: int, niter: int = 2, **settings: Any) -> bool:
        arrays = {key: widened(x) if torch.is_tensor(x) else x for key, x in settings.items()}
        matrix = matrix_of(widened(a), widened(b), **arrays)
        return 0 <= niter < 10 and _has_rank(matrix, q, widened(a), widened(b))

    return lapack_op(
        name,
        ref,
        maker,
        op=lambda a, b, **settings: function(a @ b.mT, **settings),
        verify=verify,
        valid=valid,
        is_random=True,
        supports_out=False,
        check_batched_grad=False,
        check_batched_gradgrad=False,
        check_batched_forward_grad=False,
        defects=SVD_DEFECTS,
        **options,
    )


def _factors(make: Make, *shape: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, rows, columns = shape
    return full_rank(make, *batch, rows, rank), full_rank(make, *batch, columns, rank)


def _sample(make: Make, *shape: int, q: int, **settings: Any) -> SampleInput:
    sample = SampleInput(*_factors(make, *shape, rank=q), q=q, **settings)
    return sample.with_metadata(output_process_fn_grad=legacy_svd_invariants)


@samples
def _svd_samples(make: Make) -> Iterator[Any]:
    yield _sample(make, 2, 5, 4, q=2)
    yield _sample(make, 4, 6, q=3, niter=1)
    yield _sample(make, 5, 3, q=3, M=make(1, 3, low=-0.1, high=0.1))


@samples
def _pca_samples(make: Make) -> Iterator[Any]:
    yield _sample(make, 2, 7, 4, q=2)
    yield _sample(make, 4, 6, q=3, center=False, niter=1)


@samples
def _pinv_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(*_factors(make, 2, 5, 4, rank=2), rtol=1e-4)
    yield SampleInput(*_factors(make, 4, 6, rank=3), rtol=1e-4)


OPS = [
    _randomized_svd("svd_lowrank", _shifted, _svd_samples),
    _randomized_svd(
        "pca_lowrank",
        _centered,
        _pca_samples,
        error=errors(lambda make: [(_sample(make, 3, 2, q=2, niter=-1), "niter", ValueError)]),
    ),
    lapack_op(
        "linalg.pinv",
        lambda a, b, *, rtol: np.linalg.pinv(_product(a, b), rtol=rtol),
        _pinv_samples,
        variant_test_name="singular",
        op=lambda a, b, **cutoff: torch.linalg.pinv(a @ b.mT, **cutoff),
        valid=_is_valid_pinv,
        defects=[FIRST_COMPILED_CALL_IS_WRONG],
        supports_out=False,
        check_batched_grad=False,
        check_batched_gradgrad=False,
    ),
]
