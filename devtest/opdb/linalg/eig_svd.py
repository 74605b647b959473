"""Eigenvalue and singular value decompositions.

The vectors are not unique, so they are checked by their defining properties.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.linalg.matrices import (
    adjoint,
    are_well_separated,
    assert_orthonormal,
    full_rank,
    has_distinct_singular_values,
    hermitian,
    hermitian_part,
    is_finite,
    is_hermitian,
    lapack_op,
    matrix_errors,
    on_hermitian_part,
    square_errors,
    widened,
)
from devtest.opdb.shorthand import Make, defect, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput


def _eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return np.linalg.eigvalsh(hermitian_part(a), UPLO)


def _is_eigh(result: Any, a: Any, UPLO: str = "L") -> None:
    values, vectors = result
    assert vectors.shape == a.shape
    assert_orthonormal(vectors)
    assert_near(vectors * values[..., None, :] @ adjoint(vectors), a)


def _are_eigenvalues(values: Any, a: Any) -> None:
    """Check eigenvalues in any order: the sum of their k-th powers is the trace of ``a**k``."""
    assert values.shape == a.shape[:-1]
    if not a.any():
        assert not values.any()
        return
    size, scale = a.shape[-1], np.linalg.matrix_norm(a, ord=2).max()
    for power in range(1, min(size, 8) + 1):
        trace = np.linalg.trace(np.linalg.matrix_power(a / scale, power))
        assert_near(1 + (((values / scale) ** power).sum(-1) - trace) / (size * power), 1)


def _is_eig(result: Any, a: Any) -> None:
    values, vectors = result
    _are_eigenvalues(values, a)
    assert vectors.shape == a.shape
    assert_near(np.linalg.norm(vectors, axis=-2), 1)
    assert_near(a + a @ vectors - vectors * values[..., None, :], a)


def _is_svd(result: Any, a: Any, full_matrices: bool = True) -> None:
    u, values, vh = result
    *batch, rows, columns = a.shape
    rank = min(rows, columns)
    assert u.shape == (*batch, rows, rows if full_matrices else rank)
    assert vh.shape == (*batch, columns if full_matrices else rank, columns)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    assert_near(u[..., :rank] * values[..., None, :] @ vh[..., :rank, :], a)


def _is_legacy_svd(result: Any, a: Any, some: bool = True) -> None:
    _is_svd((result[0], result[1], adjoint(result[2])), a, not some)


def _svd(a: Any, full_matrices: bool = True, some: bool = True) -> Any:
    return None, np.linalg.svdvals(a), None


def _has_distinct_eigenvalues(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return is_finite(a) and are_well_separated(np.linalg.eigvals(widened(a)))


def _eigh_invariants(result: Any) -> Any:
    values, vectors = result
    return values, vectors * values[..., None, :] ** 2 @ vectors.mH


def _eigvals_invariants(values: torch.Tensor) -> Any:
    return values.sum(-1), (values * values).sum(-1)


def _eig_invariants(result: Any) -> Any:
    values, vectors = result
    return *_eigvals_invariants(values), vectors @ vectors.mH


def _svd_invariants(result: Any) -> Any:
    u, values, vh = result
    rank = values.shape[-1]
    return values, u[..., :rank] * values[..., None, :] ** 2 @ vh[..., :rank, :]


def legacy_svd_invariants(result: Any) -> Any:
    return _svd_invariants((result[0], result[1], result[2].mH))


def _with_invariants(invariants: Function | None, write: Function) -> SampleGenerator:
    """Make samples that differentiate only ``invariants``, which ignore order, signs and phases."""
    return samples(
        lambda make: (x.with_metadata(output_process_fn_grad=invariants) for x in write(make))
    )


def _hermitian_samples(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(hermitian(make, 2, 4, 4))
    yield SampleInput(hermitian(make, 3, 3), UPLO="U")
    yield SampleInput(make(0, 0))


def _general_samples(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(full_rank(make, 2, 4, 4))
    yield SampleInput(full_rank(make, 3, 3))


def _svd_samples(make: Make) -> Iterator[SampleInput]:
    yield SampleInput(full_rank(make, 2, 5, 3), False)
    yield SampleInput(full_rank(make, 3, 4), True)
    yield SampleInput(full_rank(make, 4, 4))


@samples
def _repeated_and_large(make: Make) -> Iterator[Any]:
    """Yield matrices that ``valid`` excludes because their derivatives are poor or undefined."""
    yield make.of(torch.stack([torch.zeros(5, 5), torch.eye(5), torch.ones(5, 5)]))
    yield hermitian(make, 131, 131)


def _spectral(name: str, ref: Function | None, maker: SampleGenerator, **options: Any) -> OpInfo:
    usual: dict[str, Any] = {"error": square_errors, "valid": _has_distinct_eigenvalues}
    # Their complex derivatives call operators for which vmap has no batching rule.
    usual |= {
        "check_batched_grad": False,
        "check_batched_gradgrad": False,
        "check_batched_forward_grad": False,
    }
    return lapack_op(name, ref, maker, reference_inputs_func=_repeated_and_large, **usual | options)


SVD_DEFECTS = [
    defect(
        "the relative error of the complex gradient grows with the square of the matrix's scale",
        when=lambda a, *args, **kwargs: a.abs().max() > 10,
        dtypes=[torch.complex64],
        derivative=1,
        all_devices=True,
    ),
    defect(
        "the complex backward branches on data, and cannot be compiled",
        tests=["test_compile"],
        dtypes=[torch.complex64, torch.complex128],
        match="raises",
        all_devices=True,
    ),
]
_HERMITIAN: dict[str, Any] = {
    "valid": lambda a, UPLO="L": is_hermitian(a) and _has_distinct_eigenvalues(a),
    "gradcheck_wrapper": on_hermitian_part,
}
_SINGULAR: dict[str, Any] = {"error": matrix_errors, "valid": has_distinct_singular_values}

OPS = [
    _spectral("linalg.eigvalsh", _eigvalsh, samples(_hermitian_samples), **_HERMITIAN),
    _spectral(
        "linalg.eigh",
        lambda a, UPLO="L": (_eigvalsh(a, UPLO), None),
        _with_invariants(_eigh_invariants, _hermitian_samples),
        verify=_is_eigh,
        **_HERMITIAN,
    ),
    _spectral(
        "linalg.eigvals",
        None,
        _with_invariants(_eigvals_invariants, _general_samples),
        verify=_are_eigenvalues,
    ),
    _spectral(
        "linalg.eig", None, _with_invariants(_eig_invariants, _general_samples), verify=_is_eig
    ),
    _spectral(
        "linalg.svdvals",
        np.linalg.svdvals,
        samples(lambda make: [full_rank(make, 2, 5, 3), full_rank(make, 3, 4), make(0, 3)]),
        **_SINGULAR,
    ),
    _spectral(
        "linalg.svd",
        _svd,
        _with_invariants(_svd_invariants, _svd_samples),
        verify=_is_svd,
        defects=SVD_DEFECTS,
        **_SINGULAR,
    ),
    _spectral(
        "svd",
        _svd,
        _with_invariants(legacy_svd_invariants, _svd_samples),
        verify=_is_legacy_svd,
        defects=SVD_DEFECTS,
        **_SINGULAR,
    ),
]
