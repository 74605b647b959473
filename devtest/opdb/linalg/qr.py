"""The QR factorisation, and products of Householder reflections."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.linalg.matrices import (
    NO_FORWARD_AD,
    adjoint,
    assert_orthonormal,
    factorable,
    full_rank,
    is_factorable,
    is_finite,
    is_well_conditioned,
    lapack_op,
    matrix_errors,
    widened,
)
from devtest.opdb.shorthand import Make, defect, errors, samples
from devtest.opinfo.info import SampleGenerator
from devtest.opinfo.sample_input import SampleInput


def _apply_reflections(vectors: Any, tau: Any, target: Any) -> Any:
    """Left-multiply ``target`` by the Householder reflections stored below the diagonal."""
    require(tau.shape[:-1] == vectors.shape[:-2], "scales for each matrix")
    require(tau.shape[-1] <= min(vectors.shape[-2:]), "a vector for each scale")
    vectors = np.tril(vectors, -1) + np.eye(*vectors.shape[-2:])
    for step in reversed(range(tau.shape[-1])):
        v = vectors[..., step, None]
        target = target - tau[..., step, None, None] * v @ (adjoint(v) @ target)
    return target


def _identity(a: Any, columns: int) -> Any:
    return np.broadcast_to(np.eye(a.shape[-2], columns), (*a.shape[:-1], columns))


def _householder_product(a: Any, tau: Any) -> Any:
    require(a.shape[-2] >= a.shape[-1], "no more columns than rows")
    return _apply_reflections(a, tau, _identity(a, a.shape[-1]))


def _ormqr(a: Any, tau: Any, other: Any, left: bool = True, transpose: bool = False) -> Any:
    require(a.shape[:-2] == other.shape[:-2] and a.ndim == other.ndim, "equal batches")
    require(a.shape[-2] < 2000, "a Q that fits in memory")
    q = _apply_reflections(a, tau, _identity(a, a.shape[-2]))
    q = adjoint(q) if transpose else q
    return q @ other if left else other @ q


def _is_qr(result: Any, a: Any, mode: str = "reduced", *, some: bool = True) -> None:
    q, r = result
    *batch, rows, columns = a.shape
    inner = min(rows, columns) if some and mode != "complete" else rows
    assert r.shape == (*batch, inner, columns)
    assert not np.tril(r, -1).any()
    assert q.shape == (*batch, rows, inner)
    assert_orthonormal(q)
    assert_near(q @ r, a)


def _is_packed_qr(result: Any, a: Any) -> None:
    packed, tau = result
    rank = min(a.shape[-2:])
    assert (packed.shape, tau.shape) == (a.shape, (*a.shape[:-2], rank))
    _is_qr((_apply_reflections(packed, tau, _identity(a, rank)), np.triu(packed[..., :rank, :])), a)


def _stays_bounded(a: torch.Tensor, tau: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Accept only factors that nearly preserve length, as true reflections do.

    Other factors stretch or shrink, and the backward pass inverts them, which magnifies errors.
    """
    if a.dim() < 2 or not is_finite(a, tau):
        return False
    lengths = 1 + (np.abs(np.tril(widened(a), -1)) ** 2).sum(-2)[..., : tau.shape[-1]]
    stretches = np.abs(1 - widened(tau) * lengths) + 1e-9
    return bool((np.maximum(stretches, 1 / stretches).prod(-1) < 100).all())


def _without_signs(result: Any) -> Any:
    """Return the factors as they are when the diagonal of R is positive."""
    q, r = result
    signs = r.detach().diagonal(0, -2, -1).real.sign()
    return q * signs[..., None, :], r * signs[..., None]


def _qr_samples(**complete: Any) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        for shape, options in [((2, 5, 3), {}), ((4, 4), {}), ((3, 5), complete)]:
            sample = SampleInput(factorable(make, *shape), **options)
            yield sample.with_metadata(output_process_fn_grad=_without_signs)

    return samples(write)


def _reflections(make: Make, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    packed, tau = np.linalg.qr(widened(full_rank(make, *shape)), "raw")
    return make.of(torch.from_numpy(packed.mT.copy())), make.of(torch.from_numpy(tau))


@samples
def _householder_samples(make: Make) -> Iterator[Any]:
    yield _reflections(make, 2, 5, 3)
    packed, tau = _reflections(make, 6, 4)
    yield packed, make.of(tau[:2])


@samples
def _ormqr_samples(make: Make) -> Iterator[Any]:
    yield *_reflections(make, 2, 5, 3), make(2, 5, 4)
    yield *_reflections(make, 4, 3), make(2, 4), False, True


# A large sample is given explicitly, since few large derived inputs would be valid reflections.
_LARGE_PRODUCT = samples(lambda make: [_reflections(make, 259, 131)])
_LARGE_ORMQR = samples(lambda make: [(*_reflections(make, 259, 131), make(259, 67))])

_NAN_FROM_A_SUBNORMAL = defect(
    "a complex column that has shrunk to subnormals, as in a matrix of low rank, turns into NaN",
    when=lambda a: a.is_complex() and not is_well_conditioned(a),
    match="there is nan",
)

OPS = [
    lapack_op(
        "linalg.qr",
        None,
        _qr_samples(mode="complete"),
        matrix_errors,
        verify=_is_qr,
        valid=is_factorable,
    ),
    lapack_op(
        "qr", None, _qr_samples(some=False), matrix_errors, verify=_is_qr, valid=is_factorable
    ),
    lapack_op(
        "geqrf",
        None,
        samples(lambda make: [make(2, 5, 3), make(3, 4)]),
        matrix_errors,
        verify=_is_packed_qr,
        defects=[_NAN_FROM_A_SUBNORMAL],
        valid=lambda a: a.dim() > 1 and is_finite(a),
        supports_autograd=False,
    ),
    lapack_op(
        "linalg.householder_product",
        _householder_product,
        _householder_samples,
        errors(lambda make: [((make(2, 3), make(2)), "greater than or equal to")]),
        aliases=["orgqr"],
        reference_inputs_func=_LARGE_PRODUCT,
        valid=_stays_bounded,
    ),
    lapack_op(
        "ormqr",
        _ormqr,
        _ormqr_samples,
        reference_inputs_func=_LARGE_ORMQR,
        valid=_stays_bounded,
        **NO_FORWARD_AD,
    ),
]
