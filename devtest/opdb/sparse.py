"""Operators that take or return sparse tensors.

The suite derives inputs and derivatives only from dense tensors. So the samples are dense, and each
entry converts the operand that must be sparse. An operand that is sparse already is passed on.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.matmul import addmm_ref, coefficients
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.shorthand import FLOATS, NUMBERS_AND_BOOL, Make, errors, known_difference, samples
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import floating_and_complex_types

_SMALLEST_STORED = 0.5


def _to_sparse(x: Any, sparse_dim: int | None = None) -> Any:
    require(sparse_dim is None or min(x.ndim, 1) <= sparse_dim <= x.ndim, "that many dims")
    return x


def _sampled_addmm(x: Any, a: Any, b: Any, **scales: Any) -> Any:
    require(a.ndim == b.ndim > 1 and x.shape == (a @ b).shape and a.shape[:-2] == b.shape[:-2])
    return np.where(x != 0, addmm_ref(np.matmul)(x, a, b, **scales), 0)


def _mm_reduce(a: Any, b: Any, reduce: str) -> Any:
    """Reduce the products of each row's stored elements. A row without any gives zeros."""
    require(a.ndim == b.ndim == 2 and a.shape[1] == len(b), "matrices that can be multiplied")
    is_stored = (a != 0)[..., np.newaxis]
    products, counts = a[..., np.newaxis] * b, is_stored.sum(1)
    if reduce in ("sum", "mean"):
        return products.sum(1, where=is_stored) / (np.maximum(counts, 1) if reduce == "mean" else 1)
    extreme, initial = {"amax": (np.max, -np.inf), "amin": (np.min, np.inf)}[reduce]
    return np.where(counts, extreme(products, 1, where=is_stored, initial=initial), 0)


def _verify_at_this_pattern(ref: Function) -> Function:
    """Return a ``verify`` that holds a product to its reference, relative to the size of its terms.

    The suite alone would allow for a slight change to each zero, which gives another result.
    """

    def verify(result: Any, *args: Any, **scales: Any) -> None:
        exact = ref(*args, **scales)
        sizes = [x if isinstance(x, str) else abs(x) for x in args]
        terms = abs(exact) + ref(*sizes, **{name: abs(x) for name, x in scales.items()})
        assert not result[terms == 0].any()
        in_range = (terms > 1e-2) & (terms < 6e4)  # That of float16.
        assert_near(1 + (result - exact)[in_range] / terms[in_range], 1)

    return verify


def _half_zeros(make: Make, *shape: int) -> torch.Tensor:
    x = make.constant(*shape)
    is_stored = make.mask(*shape) & (x.to(torch.complex64).abs() >= 2 * _SMALLEST_STORED)
    return make.of(x * is_stored)


def _with_fixed_pattern(op: Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A ``gradcheck_wrapper`` under which a small change to a zero does not store that element."""
    return op(x.where(x.abs() > _SMALLEST_STORED, 0), *args, **kwargs)


def _with_dense_gradient(*args: Any, **kwargs: Any) -> SampleInput:
    return SampleInput(*args, **kwargs).with_metadata(output_process_fn_grad=torch.Tensor.to_dense)


@samples
def _to_sparse_samples(make: Make) -> Iterator[Any]:
    yield _with_dense_gradient(_half_zeros(make, 4, 7))
    yield _with_dense_gradient(_half_zeros(make, 5, 3, 2), 2)
    yield _with_dense_gradient(_half_zeros(make, 6, 2), 1)


@samples
def _sampled_addmm_samples(make: Make) -> Iterator[Any]:
    beta, alpha = coefficients(make.dtype)
    # The conversion of a complex tensor has no derivative.
    pattern = make.constant if make.dtype.is_complex else make
    for scales in ({"beta": beta, "alpha": alpha}, {}):
        yield _with_dense_gradient(_half_zeros(pattern, 3, 4), make(3, 5), make(5, 4), **scales)


@samples
def _mm_reduce_samples(make: Make) -> Iterator[Any]:
    for reduce in ("sum", "mean", "amax", "amin"):
        yield _half_zeros(make, 5, 4), make(4, 3), reduce


_SUM_OVERFLOWS = overflows(
    "the sum behind the mean",
    lambda a, b, reduce: reduce == "mean" and (a.double() @ b.double()).abs().max() > 65504,
)
_SPARSE: dict[str, Any] = {"gradcheck_wrapper": _with_fixed_pattern, "supports_tracing": False}

OPS = [
    OpInfo(
        "to_sparse",
        _to_sparse,
        op=torch.Tensor.to_sparse,
        dtypes=NUMBERS_AND_BOOL,
        backward_dtypes=FLOATS,
        sample_inputs_func=_to_sparse_samples,
        error_inputs_func=errors(lambda make: [((make(2, 3), 3), "sparse_dim argument must be")]),
        defects=[
            known_difference(
                "a negative zero is not stored", match=r"turns -0\.0 into", all_devices=True
            )
        ],
        supports_out=False,
        check_batched_grad=False,
        check_batched_gradgrad=False,
        **_SPARSE,
    ),
    OpInfo(
        "sparse.sampled_addmm",
        _sampled_addmm,
        verify=_verify_at_this_pattern(_sampled_addmm),
        op=lambda x, a, b, **kwargs: torch.sparse.sampled_addmm(x.to_sparse_csr(), a, b, **kwargs),
        dtypes=floating_and_complex_types(),
        sample_inputs_func=_sampled_addmm_samples,
        error_inputs_func=errors(
            lambda make: [((make(2, 2), make(2, 3), make(4, 2)), "cannot be multiplied")]
        ),
        supports_gradgrad=False,
        **_SPARSE,
    ),
    OpInfo(
        "sparse.mm",
        _mm_reduce,
        verify=_verify_at_this_pattern(_mm_reduce),
        variant_test_name="reduce",
        op=lambda a, b, reduce: torch.sparse.mm(a.to_sparse_csr(), b, reduce),
        dtypes=FLOATS,
        sample_inputs_func=_mm_reduce_samples,
        error_inputs_func=errors(lambda make: [((make(2, 3), make(3, 2), "prod"), "prod")]),
        defects=[_SUM_OVERFLOWS],
        supports_out=False,
        supports_gradgrad=False,
        **_SPARSE,
    ),
]
