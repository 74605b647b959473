"""Matrices with known properties, and ``valid`` predicates that require those properties."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import FORWARD_AD, Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.tensors.dtype_sets import floating_and_complex_types, to_numpy

Matrix = Callable[..., torch.Tensor]
"""Called as ``matrix(make, *shape)``."""

_MAX_CONDITION = 300
_MIN_GAP = 2e-3
_MAX_SIDE = 1100  # The full U of an SVD has this many elements squared.


def adjoint(a: Any) -> Any:
    return a.conj().mT


def hermitian_part(a: Any) -> Any:
    require(a.ndim > 1 and a.shape[-1] == a.shape[-2], "square matrices")
    return (a + adjoint(a)) / 2


def on_hermitian_part(op: Function, a: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A ``gradcheck_wrapper`` for an operator whose derivative assumes a Hermitian input."""
    return op(hermitian_part(a), *args, **kwargs)


def assert_orthonormal(columns: Any) -> None:
    assert_near(adjoint(columns) @ columns, np.eye(columns.shape[-1]))


def each_matrix(function: Function, *batches: Any) -> Any:
    """Apply a function to each matrix of a batch, and stack each item of the tuples it returns."""
    shape = batches[0].shape[:-2]
    require(batches[0].ndim > 1 and batches[0].size, "matrices with elements")
    results = [function(*(each[index] for each in batches)) for index in np.ndindex(shape)]
    return [np.reshape(part, shape + np.shape(part[0])) for part in zip(*results, strict=True)]


def with_info(ref: Function) -> Function:
    """Return the reference for the ``_ex`` variant, which also returns an ``info`` of zeros."""

    def extended(a: Any, *args: Any, check_errors: bool = False, **kwargs: Any) -> Any:
        return ref(a, *args, **kwargs), np.zeros(a.shape[:-2], np.int32)

    return extended


def _orthonormal(make: Make, *shape: int) -> Any:
    dtype = torch.complex128 if make.dtype.is_complex else torch.float64
    return np.linalg.qr(torch.randn(shape, dtype=dtype, device="cpu").numpy()).Q


def _spectrum(count: int) -> Any:
    return np.linspace(1, 4, count)


def _from_numpy(make: Make, array: Any) -> torch.Tensor:
    return make.of(torch.from_numpy(np.ascontiguousarray(array)))


def full_rank(make: Make, *shape: int, rank: int | None = None) -> torch.Tensor:
    """Return matrices with distinct singular values from 1 to 4, or with only ``rank`` of them."""
    *batch, rows, columns = shape
    rank = min(rows, columns) if rank is None else rank
    u, v = (_orthonormal(make, *batch, size, rank) for size in (rows, columns))
    return _from_numpy(make, u * _spectrum(rank) @ adjoint(v))


def factorable(make: Make, *shape: int) -> torch.Tensor:
    """Return matrices whose leading columns have full rank, which LU's and QR's gradients need."""
    *batch, rows, columns = shape
    leading = full_rank(make, *batch, rows, min(rows, columns))
    return make.of(
        torch.cat([leading, make(*batch, rows, max(columns - rows, 0), low=-2, high=2)], -1)
    )


def hermitian(make: Make, *shape: int, definite: bool = False) -> torch.Tensor:
    """Return matrices with distinct eigenvalues, of both signs unless ``definite``."""
    q, size = _orthonormal(make, *shape), shape[-1]
    signs = 1 if definite else (-1) ** np.arange(size)
    return _from_numpy(make, hermitian_part(q * (signs * _spectrum(size)) @ adjoint(q)))


def positive_definite(make: Make, *shape: int) -> torch.Tensor:
    return hermitian(make, *shape, definite=True)


def triangular(make: Make, *shape: int, upper: bool = False) -> torch.Tensor:
    """Return well-conditioned Cholesky factors."""
    return _from_numpy(
        make, np.linalg.cholesky(widened(positive_definite(make, *shape)), upper=upper)
    )


def widened(x: torch.Tensor) -> Any:
    return to_numpy(x.detach().cpu()) + np.float64(0)


def is_finite(*args: Any, **kwargs: Any) -> bool:
    """Reject NaNs and infinities, for which LAPACK's results are unspecified."""
    return all(x.isfinite().all() for x in args if isinstance(x, torch.Tensor))


def is_well_conditioned(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    if a.dim() < 2 or not is_finite(a):
        return False
    values = np.linalg.svdvals(widened(a))
    return bool((values[..., :1] < _MAX_CONDITION * values[..., -1:]).all())


def is_factorable(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return is_well_conditioned(a) and is_well_conditioned(a[..., : a.shape[-2]])


def are_well_separated(values: Any) -> bool:
    """Return whether the values of a spectrum are separated. Derivatives divide by the gaps."""
    gaps = np.abs(values[..., None] - values[..., None, :]) + np.diag([np.inf] * values.shape[-1])
    return bool((gaps > _MIN_GAP * np.abs(values).max(-1, initial=0)[..., None, None]).all())


def has_distinct_singular_values(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    if not (is_well_conditioned(a) and max(a.shape[-2:]) <= _MAX_SIDE):
        return False
    return are_well_separated(np.linalg.svdvals(widened(a)))


def is_hermitian(a: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    return a.dim() > 1 and is_finite(a) and torch.equal(a, a.mH)


def square_samples(matrix: Matrix = full_rank) -> SampleGenerator:
    return samples(lambda make: (matrix(make, *shape) for shape in [(2, 4, 4), (3, 3), (0, 0)]))


@errors
def square_errors(make: Make) -> Iterator[Any]:
    yield make(2, 3), "square matrices"
    yield make(3), "at least 2 dimensions"


@errors
def matrix_errors(make: Make) -> Iterator[Any]:
    yield make(3), "2 (or more )?dimensions"


def lapack_op(
    name: str,
    ref: Function | None,
    maker: SampleGenerator,
    error: SampleGenerator | None = None,
    **options: Any,
) -> OpInfo:
    """Describe an operator that takes LAPACK's four dtypes, and by default needs full rank."""
    usual: dict[str, Any] = {"dtypes": floating_and_complex_types(), "valid": is_well_conditioned}
    if options.get("supports_autograd", True):
        usual |= FORWARD_AD
    return OpInfo(name, ref, sample_inputs_func=maker, error_inputs_func=error, **usual | options)


NO_FORWARD_AD: dict[str, Any] = dict.fromkeys(FORWARD_AD, False)
