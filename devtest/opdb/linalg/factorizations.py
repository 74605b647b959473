"""The Cholesky, LU and LDL factorisations, and the solvers that take their packed results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.linalg.matrices import (
    NO_FORWARD_AD,
    adjoint,
    each_matrix,
    factorable,
    full_rank,
    hermitian,
    hermitian_part,
    is_factorable,
    is_finite,
    is_hermitian,
    is_well_conditioned,
    lapack_op,
    matrix_errors,
    on_hermitian_part,
    positive_definite,
    square_errors,
    widened,
    with_info,
)
from devtest.opdb.linalg.solvers import CONJUGATES_OUT, solve_matrices
from devtest.opdb.shorthand import NUMBERS_AND_BOOL, Make, errors, samples, scipy_linalg
from devtest.opinfo.info import SampleGenerator
from devtest.opinfo.sample_input import SampleInput


def _cholesky(a: Any, upper: bool = False) -> Any:
    return np.linalg.cholesky(hermitian_part(a), upper=upper)


def _lu_factor(a: Any) -> Any:
    packed, pivots = each_matrix(scipy_linalg.lu_factor, a)
    return packed, pivots + 1


def _permutations(pivots: Any, size: int) -> Any:
    """Return the permutation matrices that undo LAPACK's 1-based row swaps."""
    require(((pivots >= 1) & (pivots <= size)).all(), "pivots within the matrix")
    result = np.tile(np.eye(size), (*pivots.shape[:-1], 1, 1))
    for index in np.ndindex(pivots.shape):
        swapped = [index[-1], int(pivots[index]) - 1]
        result[index[:-1]][:, swapped] = result[index[:-1]][:, swapped[::-1]]
    return result


def _lu_unpack(packed: Any, pivots: Any) -> Any:
    *batch, rows, columns = packed.shape
    rank = min(rows, columns)
    require(pivots.shape == (*batch, rank), "a pivot for each step")
    lower = np.tril(packed[..., :rank], -1) + np.eye(rows, rank)
    return _permutations(pivots, rows), lower, np.triu(packed[..., :rank, :])


def _from_lu(packed: Any, pivots: Any) -> Any:
    permutation, lower, upper = _lu_unpack(packed, pivots)
    return permutation @ lower @ upper


def _lu_solve(packed: Any, pivots: Any, b: Any, *, left: bool = True, **options: bool) -> Any:
    a = _from_lu(packed, pivots)
    return solve_matrices(adjoint(a) if options.get("adjoint") else a, b, left)


def _from_ldl(packed: Any, pivots: Any, is_hermitian: bool) -> tuple[Any]:
    """Rebuild a matrix from the output of LAPACK's ``sytrf``. A negative pivot is a 2 x 2 block."""
    flip = adjoint if is_hermitian else np.transpose
    size, step = len(packed), 0
    require(pivots.shape == (size,), "a pivot for each row")
    lower, blocks = np.eye(size, dtype=packed.dtype), np.zeros_like(packed)
    while step < size:
        end, other = step + 1 + (pivots[step] < 0), abs(int(pivots[step])) - 1
        require(end - 1 <= other < size and pivots[end - 1] == pivots[step], "sytrf's pivots")
        block = np.tril(packed[step:end, step:end])
        blocks[step:end, step:end] = block + flip(np.tril(block, -1))
        lower[:, [end - 1, other]] = lower[:, [other, end - 1]]
        lower[:, step:end] += lower[:, end:] @ packed[end:, step:end]
        step = end
    return (lower @ blocks @ flip(lower),)


def _ldl_product(packed: Any, pivots: Any, hermitian: bool) -> Any:
    require(packed.shape[:-1] == pivots.shape, "a pivot for each row")
    return each_matrix(lambda *one: _from_ldl(one[0], one[1], hermitian), packed, pivots)[0]


def _is_ldl(result: Any, a: Any, *, hermitian: bool) -> None:
    packed, pivots, *status = result
    assert not np.any(status)
    if a.size:
        assert_near(_ldl_product(packed, pivots, hermitian), a)


def _ldl_solve(packed: Any, pivots: Any, b: Any, *, hermitian: bool) -> Any:
    return solve_matrices(_ldl_product(packed, pivots, hermitian), b)


def _is_valid_hermitian(a: torch.Tensor, *args: Any, hermitian: bool = True, **kwargs: Any) -> bool:
    return is_well_conditioned(a) and (is_hermitian(a) if hermitian else torch.equal(a, a.mT))


def _is_valid_lu(packed: torch.Tensor, pivots: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return is_finite(packed) and is_well_conditioned(
        torch.from_numpy(_from_lu(widened(packed), pivots.numpy()))
    )


def _is_valid_ldl(packed: torch.Tensor, pivots: torch.Tensor, b: Any, *, hermitian: bool) -> bool:
    product = torch.from_numpy(_ldl_product(widened(packed), pivots.numpy(), hermitian))
    is_real = not hermitian or not np.diagonal(widened(packed), 0, -2, -1).imag.any()
    return is_real and is_finite(packed) and is_well_conditioned(product)


@samples
def _cholesky_samples(make: Make) -> Iterator[Any]:
    yield positive_definite(make, 2, 4, 4)
    yield SampleInput(positive_definite(make, 3, 3), upper=True)
    yield make(0, 0)


@errors
def _cholesky_errors(make: Make) -> Iterator[Any]:
    yield make(2, 3), "square matrices"
    yield make.of([[1, 2], [2, 1]]), "not positive-definite"


@samples
def _lu_samples(make: Make) -> Iterator[Any]:
    yield from (factorable(make, *shape) for shape in [(2, 4, 4), (5, 3), (3, 5)])


def _packed_lu(make: Make, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    packed, pivots = map(torch.from_numpy, _lu_factor(widened(full_rank(make, *shape))))
    return make.of(packed), pivots.to(make.device, torch.int32)


@samples
def _lu_unpack_samples(make: Make) -> Iterator[Any]:
    yield from (_packed_lu(make, *shape) for shape in [(2, 4, 4), (5, 3), (3, 5)])


def _without_the_permutation(maker: SampleGenerator) -> SampleGenerator:
    """Leave P out of the gradient checks. It has a floating dtype, but no gradient."""
    return lambda *args, **kwargs: (
        sample.with_metadata(output_process_fn_grad=lambda plu: plu[1:])
        for sample in maker(*args, **kwargs)
    )


@samples
def _lu_solve_samples(make: Make) -> Iterator[Any]:
    yield *_packed_lu(make, 2, 4, 4), make(2, 4, 3)
    yield SampleInput(*_packed_lu(make, 3, 3), make(2, 5, 3), left=False, adjoint=True)


@samples
def _ldl_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(hermitian(make, 2, 5, 5), hermitian=True)
    a = hermitian(make, 4, 4)
    yield SampleInput(make.of(a.real), hermitian=False)


@samples
def _ldl_solve_samples(make: Make) -> Iterator[Any]:
    packed = make.of([[3, 0, 0, 0], [0.5, 0, 0, 0], [-1, 2, 1, 0], [0.25, 0.5, -0.5, -2]])
    pivots = torch.tensor([3, -4, -4, 4], dtype=torch.int32, device=make.device)
    yield SampleInput(packed, pivots, make(4, 3), hermitian=False)
    packed = make.of(make(2, 3, 3, low=-0.5, high=0.5).cpu().tril(-1) + 2 * torch.eye(3))
    pivots = torch.tensor([[2, 3, 3], [1, 2, 3]], dtype=torch.int32, device=make.device)
    yield SampleInput(packed, pivots, make(2, 3, 5), hermitian=True)


_HERMITIAN: dict[str, Any] = {
    "valid": _is_valid_hermitian,
    "gradcheck_wrapper": on_hermitian_part,
    "check_batched_forward_grad": False,
}
_LDL: dict[str, Any] = {"verify": _is_ldl, "valid": _is_valid_hermitian, "supports_autograd": False}

OPS = [
    lapack_op("linalg.cholesky", _cholesky, _cholesky_samples, _cholesky_errors, **_HERMITIAN),
    lapack_op(
        "linalg.cholesky_ex", with_info(_cholesky), _cholesky_samples, square_errors, **_HERMITIAN
    ),
    lapack_op(
        "cholesky", _cholesky, _cholesky_samples, _cholesky_errors, **_HERMITIAN, **NO_FORWARD_AD
    ),
    lapack_op("linalg.lu_factor", _lu_factor, _lu_samples, matrix_errors, valid=is_factorable),
    lapack_op(
        "linalg.lu_factor_ex",
        with_info(_lu_factor),
        _lu_samples,
        matrix_errors,
        valid=is_factorable,
    ),
    lapack_op(
        "linalg.lu",
        lambda a: _lu_unpack(*_lu_factor(a)),
        _without_the_permutation(_lu_samples),
        matrix_errors,
        valid=is_factorable,
    ),
    lapack_op("lu", _lu_factor, _lu_samples, valid=is_factorable),
    lapack_op(
        "lu_unpack",
        _lu_unpack,
        _without_the_permutation(_lu_unpack_samples),
        dtypes=NUMBERS_AND_BOOL,
        valid=None,
    ),
    lapack_op(
        "linalg.lu_solve",
        _lu_solve,
        _lu_solve_samples,
        valid=_is_valid_lu,
        defects=[CONJUGATES_OUT],
    ),
    lapack_op(
        "lu_solve",
        lambda b, packed, pivots: _lu_solve(packed, pivots, b),
        samples(lambda make: [(make(2, 4, 3), *_packed_lu(make, 2, 4, 4))]),
        valid=lambda b, packed, pivots: _is_valid_lu(packed, pivots),
    ),
    lapack_op("linalg.ldl_factor", None, _ldl_samples, square_errors, **_LDL),
    lapack_op("linalg.ldl_factor_ex", None, _ldl_samples, square_errors, **_LDL),
    lapack_op(
        "linalg.ldl_solve",
        _ldl_solve,
        _ldl_solve_samples,
        valid=_is_valid_ldl,
        supports_autograd=False,
    ),
]
