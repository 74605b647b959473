"""Inverses, and the solutions of linear systems."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.linalg.matrices import (
    adjoint,
    full_rank,
    hermitian,
    hermitian_part,
    is_finite,
    is_hermitian,
    is_well_conditioned,
    lapack_op,
    matrix_errors,
    on_hermitian_part,
    square_errors,
    square_samples,
    triangular,
    widened,
    with_info,
)
from devtest.opdb.shorthand import Make, defect, errors, forward_defect, samples
from devtest.opinfo.sample_input import SampleInput


def solve(a: Any, b: Any, *, left: bool = True) -> Any:
    """Solve ``a @ x == b``, or ``x @ a == b``."""
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        require(left, "matrices to solve from the right")
        return np.linalg.solve(a, b[..., None])[..., 0]
    return solve_matrices(a, b, left)


def solve_matrices(a: Any, b: Any, left: bool = True) -> Any:
    require(b.ndim > 1, "a matrix on the right-hand side")
    return np.linalg.solve(a, b) if left else np.linalg.solve(a.mT, b.mT).mT


def _triangle(a: Any, upper: bool, unit: bool = False) -> Any:
    require(a.ndim > 1, "matrices")
    part = np.triu(a, int(unit)) if upper else np.tril(a, -int(unit))
    return part + np.eye(a.shape[-1]) if unit else part


def _solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    return solve_matrices(_triangle(a, upper, unitriangular), b, left)


def _triangular_solve(
    b: Any, a: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    part = _triangle(a, upper, unitriangular)
    x = solve_matrices(part.mT if transpose else part, b)
    return x, np.broadcast_to(a, x.shape[:-2] + a.shape[-2:])


def _from_cholesky(factor: Any, upper: bool) -> Any:
    lower = adjoint(factor) if upper else factor
    return lower @ adjoint(lower)


def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    return solve_matrices(_from_cholesky(factor, upper), b)


def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return np.linalg.inv(_from_cholesky(factor, upper))


def _lstsq(a: Any, b: Any, *, driver: str) -> Any:
    """Solve as the one driver that all devices have does: with no rank and no singular values."""
    require(a.ndim == b.ndim and a.shape[-2] == b.shape[-2], "as many rows on both sides")
    x = np.linalg.pinv(a) @ b
    residuals = (np.abs(a @ x - b) ** 2).sum(-2) if a.shape[-2] > a.shape[-1] else np.empty(0)
    return x, residuals, np.empty(0, np.int64), np.empty(0)


def _tensorinv(a: Any, ind: int = 2) -> Any:
    return np.linalg.tensorinv(a, ind)


def _has_well_conditioned_triangle(
    a: torch.Tensor, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> bool:
    return is_well_conditioned(
        torch.from_numpy(_triangle(widened(a), upper, unitriangular))
    ) and is_finite(a)


def _is_a_factor(factor: torch.Tensor, upper: bool = False) -> bool:
    is_triangular = torch.equal(factor, factor.triu() if upper else factor.tril())
    has_real_diagonal = torch.equal(*(x.diagonal(0, -2, -1) for x in (factor, factor.conj())))
    return is_triangular and has_real_diagonal and is_well_conditioned(factor @ factor.mH)


def _as_a_factor(x: torch.Tensor, upper: bool) -> torch.Tensor:
    """Make ``x`` triangular with a real diagonal, as the derivative formulas assume."""
    return (x.triu(1) if upper else x.tril(-1)) + x.diagonal(0, -2, -1).real.diag_embed()


def _is_well_conditioned_tensor(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    side = math.isqrt(a.numel())
    return is_well_conditioned(a.reshape(side, side))


@samples
def _solve_samples(make: Make) -> Iterator[Any]:
    yield full_rank(make, 2, 4, 4), make(2, 4, 3)
    yield full_rank(make, 2, 3, 3), make(3)
    yield SampleInput(full_rank(make, 3, 3), make(2, 5, 3), left=False)


@errors
def _solve_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), make(2, 1)), "square matrices"
    yield (make.of([[1, 2], [2, 4]]), make(2)), "singular"


@errors
def _inverse_errors(make: Make) -> Iterator[Any]:
    yield make(2, 3), "square matrices"
    yield make.of([[1, 2], [2, 4]]), "singular"


@samples
def _solve_triangular_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(triangular(make, 2, 4, 4), make(2, 4, 3), upper=False)
    yield SampleInput(triangular(make, 3, 3, upper=True), make(2, 5, 3), upper=True, left=False)
    yield SampleInput(triangular(make, 4, 4), make(4, 2), upper=False, unitriangular=True)


@samples
def _triangular_solve_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 3), triangular(make, 2, 4, 4, upper=True)
    yield make(3, 5), triangular(make, 3, 3), False, True, True


@samples
def _cholesky_solve_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 3), triangular(make, 2, 4, 4)
    yield make(2, 3, 5), triangular(make, 3, 3, upper=True), True


@samples
def _cholesky_inverse_samples(make: Make) -> Iterator[Any]:
    yield triangular(make, 2, 4, 4)
    yield triangular(make, 3, 3, upper=True), True


@samples
def _pinv_samples(make: Make) -> Iterator[Any]:
    yield from (full_rank(make, 2, 5, 3), full_rank(make, 3, 4), make(0, 3))


@samples
def _hermitian_pinv_samples(make: Make) -> Iterator[Any]:
    for shape in (2, 4, 4), (3, 3):
        yield SampleInput(hermitian(make, *shape), hermitian=True)


@samples
def _lstsq_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(full_rank(make, 2, 5, 3), make(2, 5, 4), driver="gels")
    yield SampleInput(full_rank(make, 3, 3), make(3, 2), driver="gels")


@samples
def _tensorinv_samples(make: Make) -> Iterator[Any]:
    yield make.of(full_rank(make, 6, 6).view(2, 3, 6))
    yield make.of(full_rank(make, 6, 6).view(6, 3, 2)), 1


@samples
def _tensorsolve_samples(make: Make) -> Iterator[Any]:
    yield make.of(full_rank(make, 6, 6).view(2, 3, 6)), make(2, 3)
    yield make.of(full_rank(make, 6, 6).view(6, 3, 2)), make(6)


CONJUGATES_OUT = defect(
    "with left=False it stores the conjugate in the memory of out=, and only flags that tensor",
    tests=["test_out"],
    dtypes=[torch.complex64, torch.complex128],
    when=lambda *args, left=True, **kwargs: not left,
    all_devices=True,
)
FIRST_COMPILED_CALL_IS_WRONG = defect(
    "under a dispatch mode, as in the first call of a compiled function, it loses a conjugation",
    tests=["test_compile"],
    dtypes=[torch.complex64, torch.complex128],
    match="differ in their",
    all_devices=True,
)
_NO_RESIDUALS = defect(
    "for a matrix without columns the residuals are 0, and not the squared norm of b",
    when=lambda a, b, driver: not a.shape[-1],
    all_devices=True,
)
_LEAST_SQUARES: dict[str, Any] = {
    "valid": lambda a, b, driver: is_well_conditioned(a) and is_finite(b),
    "defects": [_NO_RESIDUALS],
    "supports_tracing": False,
}
_WRONG_TANGENT = "tangent of output 0 is wrong"
_FOLLOWS_THE_IGNORED_TRIANGLE = forward_defect(
    "the tangent of the triangle that it ignores changes the result", match=_WRONG_TANGENT
)

OPS = [
    lapack_op("linalg.inv", np.linalg.inv, square_samples(), _inverse_errors, aliases=["inverse"]),
    lapack_op("linalg.inv_ex", with_info(np.linalg.inv), square_samples(), square_errors),
    lapack_op("linalg.solve", solve, _solve_samples, _solve_errors, defects=[CONJUGATES_OUT]),
    lapack_op("linalg.solve_ex", with_info(solve), _solve_samples, defects=[CONJUGATES_OUT]),
    lapack_op(
        "linalg.solve_triangular",
        _solve_triangular,
        _solve_triangular_samples,
        valid=_has_well_conditioned_triangle,
    ),
    lapack_op(
        "triangular_solve",
        _triangular_solve,
        _triangular_solve_samples,
        valid=lambda b, a, upper=True, transpose=False, unit=False: _has_well_conditioned_triangle(
            a, b, upper=upper, unitriangular=unit
        ),
        defects=[_FOLLOWS_THE_IGNORED_TRIANGLE],
    ),
    lapack_op(
        "cholesky_solve",
        _cholesky_solve,
        _cholesky_solve_samples,
        valid=lambda b, *factor: _is_a_factor(*factor),
        gradcheck_wrapper=lambda op, b, x, upper=False: op(b, _as_a_factor(x, upper), upper),
    ),
    lapack_op(
        "cholesky_inverse",
        _cholesky_inverse,
        _cholesky_inverse_samples,
        square_errors,
        valid=_is_a_factor,
        gradcheck_wrapper=lambda op, x, upper=False: op(_as_a_factor(x, upper), upper),
        defects=[forward_defect("the formula is wrong", match=_WRONG_TANGENT)],
    ),
    lapack_op(
        "linalg.pinv",
        np.linalg.pinv,
        _pinv_samples,
        matrix_errors,
        defects=[FIRST_COMPILED_CALL_IS_WRONG],
    ),
    lapack_op(
        "linalg.pinv",
        lambda a, *, hermitian: np.linalg.pinv(hermitian_part(a)),
        _hermitian_pinv_samples,
        variant_test_name="hermitian",
        valid=lambda a, *, hermitian: is_hermitian(a) and is_well_conditioned(a),
        gradcheck_wrapper=on_hermitian_part,
        defects=[FIRST_COMPILED_CALL_IS_WRONG],
        check_batched_grad=False,
        check_batched_gradgrad=False,
        check_batched_forward_grad=False,
    ),
    lapack_op(
        "pinverse",
        np.linalg.pinv,
        _pinv_samples,
        defects=[FIRST_COMPILED_CALL_IS_WRONG],
        supports_out=False,
    ),
    lapack_op("linalg.lstsq", _lstsq, _lstsq_samples, **_LEAST_SQUARES),
    lapack_op(
        "linalg.lstsq",
        lambda a, b, driver: _lstsq(a, b, driver=driver)[:2],
        _lstsq_samples,
        variant_test_name="grad_oriented",
        op=lambda a, b, driver: torch.linalg.lstsq(a, b, driver=driver)[:2],
        supports_out=False,
        **_LEAST_SQUARES,
    ),
    lapack_op(
        "linalg.tensorinv", _tensorinv, _tensorinv_samples, valid=_is_well_conditioned_tensor
    ),
    lapack_op(
        "linalg.tensorsolve",
        np.linalg.tensorsolve,
        _tensorsolve_samples,
        valid=_is_well_conditioned_tensor,
    ),
]
