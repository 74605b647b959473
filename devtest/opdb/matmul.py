"""Products of matrices, vectors and tensors."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import (
    FORWARD_AD,
    INEXACT,
    NUMBERS,
    NUMBERS_AND_BOOL,
    Make,
    defect,
    errors,
    known_difference,
    samples,
)
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors import tree
from devtest.tensors.dtype_sets import integral_types_and

Shapes = tuple[tuple[int, ...], ...]


def _matmul_of_ranks(left: int, right: int, function: Function = np.matmul) -> Function:
    """Return a reference that accepts only these ranks, and does not broadcast batches."""

    def ref(a: Any, b: Any) -> Any:
        require((a.ndim, b.ndim) == (left, right), f"ranks {left} and {right}")
        require(a.shape[:-2] == b.shape[:-2], "equal batches")
        return function(a, b)

    return ref


_mm, _bmm, _mv, _outer = (
    _matmul_of_ranks(2, 2),
    _matmul_of_ranks(3, 3),
    _matmul_of_ranks(2, 1),
    _matmul_of_ranks(1, 1, np.outer),
)


def _summed_bmm(a: Any, b: Any) -> Any:
    products = _bmm(a, b)
    return products.sum(0, products.dtype)


def addmm_ref(multiply: Function) -> Function:
    """Return the reference for an operator like ``addmm``. With ``beta=0``, even NaN is ignored."""

    def ref(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        product = multiply(a, b)
        x, number = np.broadcast_to(x, product.shape), product.dtype.type
        return number(alpha) * product + (number(beta) * x if beta else number(0))

    return ref


def _vecdot(x: Any, y: Any, *, dim: int = -1) -> Any:
    return (x.conj() * y).sum(dim)


def _cross(a: Any, b: Any, dim: int = -1) -> Any:
    require(a.ndim == b.ndim and a.shape[dim] == b.shape[dim] == 3, "vectors of three")
    return np.cross(a, b, axis=dim)


def _tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    require(not isinstance(dims, int) or dims >= 0, "a count of dims from 0")
    return np.tensordot(a, b, dims)


def _multi_dot(tensors: Any) -> Any:
    require(all(x.ndim in (1, 2) for x in tensors), "matrices or vectors")
    return functools.reduce(np.matmul, tensors)


def _einsum(operands: Any, equation: str) -> Any:
    return np.einsum(equation, *operands)


def _has_finite_steps(tensors: Any) -> bool:
    """Reject a chain of float16 matrices if a partial product overflows in some order."""
    if tensors[0].dtype is not torch.float16:
        return True
    wide = [x.double().nan_to_num(0, 0, 0) for x in tensors]
    chains = (itertools.accumulate(wide[start:], torch.matmul) for start in range(len(wide)))
    return all((step.abs() < 6e4).all() for step in itertools.chain(*chains))


def _operands(*calls: Shapes) -> SampleGenerator:
    return samples(lambda make: (tuple(make(*shape) for shape in shapes) for shapes in calls))


def _mismatch(pattern: str, *shapes: tuple[int, ...]) -> SampleGenerator:
    return errors(lambda make: [(tuple(make(*shape) for shape in shapes), pattern)])


def _scaled_samples(result: tuple[int, ...], *factors: tuple[int, ...]) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        def sample(added: tuple[int, ...], **scales: Any) -> SampleInput:
            written = SampleInput(make(*added), *(make(*shape) for shape in factors), **scales)
            return written.with_metadata(broadcasts_input=added != result)

        beta, alpha = coefficients(make.dtype)
        yield sample(result, beta=beta, alpha=alpha)
        yield sample(result[1:])
        yield sample(result, beta=type(beta)(0))

    return samples(write)


def coefficients(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_complex:
        return 0.5 - 1j, 1.5 + 0.25j
    if dtype.is_floating_point:
        return 0.5, -1.5
    return (True, True) if dtype is torch.bool else (2, 3)


@samples
def _unscaled_samples(make: Make) -> Iterator[Any]:
    for added in ((3, 4), (4,)):
        sample = SampleInput(make(*added), make(3, 5), make(5, 4), beta=1, alpha=1)
        yield sample.with_metadata(broadcasts_input=len(added) < 2)


@samples
def _vecdot_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make(3, 7)
    yield SampleInput(make(2, 5, 4), make(5, 1), dim=-2)


@samples
def _cross_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 3, 4), make(2, 3, 4), dim=1)
    yield SampleInput(make(5, 3), make(1, 3), dim=-1)


@samples
def _tensordot_samples(make: Make) -> Iterator[Any]:
    yield make(2, 3, 4), make(3, 4, 5)
    yield SampleInput(make(3, 2, 4), make(4, 5, 3), dims=([0, 2], [2, 0]))
    yield SampleInput(make(3), make(2, 4), dims=0)


@samples
def _multi_dot_samples(make: Make) -> Iterator[Any]:
    yield [make(2, 5), make(5, 3), make(3, 4)]
    yield [make(6), make(6, 2), make(2, 5), make(5, 3)]


@samples
def _einsum_samples(make: Make) -> Iterator[Any]:
    yield [make(2, 3, 5), make(2, 5, 4)], "bij,bjk->bik"
    yield [make(2, 3, 4), make(5, 4)], "...i,ji"
    yield [make(3, 3, 2)], "iij->ji"
    yield [make(3), make(4)], "i,j->ji"


def _has_huge_stride(*args: Any, **kwargs: Any) -> bool:
    tensors = tree.tensor_leaves(args)
    return any(stride >= 2**31 for x in tensors for stride in x.stride())


_SHORT_STRIDES = defect(
    "in the dtypes that BLAS lacks, a stride past 2**31 is cut to 32 bits",
    when=_has_huge_stride,
    dtypes=integral_types_and(torch.float16, torch.bfloat16),
)


def _product(
    name: str,
    ref: Function,
    maker: SampleGenerator,
    error: SampleGenerator | None = None,
    **options: Any,
) -> OpInfo:
    usual = {"dtypes": NUMBERS, "defects": [_SHORT_STRIDES], **FORWARD_AD}
    return OpInfo(name, ref, sample_inputs_func=maker, error_inputs_func=error, **usual | options)


_MATRICES, _BATCHES, _VECTORS = ((3, 5), (5, 4)), ((2, 3, 5), (2, 5, 4)), ((7,), (7,))
_SUMS_NOTHING: dict[str, Any] = {"dtypes": NUMBERS_AND_BOOL, "defects": []}
_UNEQUAL_VECTORS = _mismatch("inconsistent tensor size", (3,), (4,))
_UNEQUAL_MATRICES = _mismatch("cannot be multiplied", (2, 3), (4, 2))
_MATMUL_SAMPLES = _operands(
    ((2, 1, 3, 5), (6, 5, 4)),
    ((2, 3, 5), (5, 4)),
    _MATRICES,
    ((5,), (2, 5, 3)),
    ((3, 5), (5,)),
    _VECTORS,
)

_CROSS_OVERFLOWS = known_difference(
    "as in NumPy, each product is rounded to float16, and can overflow",
    when=lambda a, b, dim: a.double().abs().max() * b.double().abs().max() > 65504,
    dtypes=[torch.float16],
    on_cuda=True,
)
_CANNOT_FOLD_OUT = defect(
    "a batch times a matrix raises if out= cannot be viewed as one matrix",
    tests=["test_out"],
    match=r"out= \(transposed\) raises",
    all_devices=True,
)
_KEEPS_THE_SHAPE_OF_ITS_INPUT = defect(
    "for a matrix without elements, the input is not broadcast to the shape of the result",
    when=lambda x, matrix, vector, **scales: not matrix.numel(),
    match="has shape",
    on_cuda=True,
)

OPS = [
    _product("mm", _mm, _operands(_MATRICES, ((3, 0), (0, 4))), _UNEQUAL_MATRICES),
    _product("bmm", _bmm, _operands(_BATCHES), _mismatch("must be a 3D tensor", *_MATRICES)),
    _product(
        "bmm",
        _bmm,
        _operands(((2, 16, 1), (2, 1, 32)), ((3, 7, 1), (3, 1, 11))),
        variant_test_name="triton_optimized",  # On CUDA, outer products have their own kernel.
    ),
    _product("mv", _mv, _operands(((3, 5), (5,))), _mismatch("size mismatch", (3, 5), (4,))),
    _product("dot", _matmul_of_ranks(1, 1), _operands(_VECTORS, ((0,), (0,))), _UNEQUAL_VECTORS),
    _product("vdot", _matmul_of_ranks(1, 1, np.vdot), _operands(_VECTORS), _UNEQUAL_VECTORS),
    _product(
        "outer",
        _outer,
        _operands(((3,), (5,))),
        _mismatch("1-D", (2, 2), (3,)),
        aliases=["ger"],
        **_SUMS_NOTHING,
    ),
    _product(
        "matmul",
        np.matmul,
        _MATMUL_SAMPLES,
        _UNEQUAL_MATRICES,
        aliases=["linalg.matmul"],
        defects=[_SHORT_STRIDES, _CANNOT_FOLD_OUT],
    ),
    _product(
        "__rmatmul__",
        lambda b, a: a @ b,
        _operands(_MATRICES[::-1], _BATCHES[::-1]),
        op=torch.Tensor.__rmatmul__,
        supports_out=False,
    ),
    _product(
        "addmm",
        addmm_ref(_mm),
        _scaled_samples((3, 4), *_MATRICES),
        _mismatch("cannot be multiplied", (2, 2), (2, 3), (4, 2)),
    ),
    _product(
        "addmm",
        addmm_ref(_mm),
        _unscaled_samples,
        variant_test_name="decomposed",  # With these scales, a compiler may use mm and add.
    ),
    _product(
        "addmv",
        addmm_ref(_mv),
        _scaled_samples((3,), (3, 5), (5,)),
        _mismatch("size mismatch", (3,), (3, 5), (4,)),
        defects=[_SHORT_STRIDES, _KEEPS_THE_SHAPE_OF_ITS_INPUT],
    ),
    _product("addr", addmm_ref(_outer), _scaled_samples((3, 4), (3,), (4,)), **_SUMS_NOTHING),
    _product("baddbmm", addmm_ref(_bmm), _scaled_samples((2, 3, 4), *_BATCHES)),
    _product("addbmm", addmm_ref(_summed_bmm), _scaled_samples((3, 4), *_BATCHES)),
    _product(
        "inner",
        np.inner,
        _operands(((2, 3, 5), (4, 5)), _VECTORS, ((), (3,))),
        _mismatch("last dimension must match", (2, 3), (4,)),
    ),
    _product("kron", np.kron, _operands(((2, 3), (4, 5)), ((3,), (2, 4))), **_SUMS_NOTHING),
    _product(
        "tensordot", _tensordot, _tensordot_samples, _mismatch("need to match", (2, 3), (3, 2))
    ),
    _product(
        "einsum",
        _einsum,
        _einsum_samples,
        errors(lambda make: [(([make(2, 3)], "ijk"), "number of subscripts")]),
        op=lambda operands, equation: torch.einsum(equation, operands),
        supports_out=False,
    ),
    _product(
        "linalg.multi_dot",
        _multi_dot,
        _multi_dot_samples,
        errors(lambda make: [([make(2, 3)], "at least 2 tensors")]),
        valid=_has_finite_steps,
    ),
    _product(
        "linalg.vecdot", _vecdot, _vecdot_samples, dtypes=INEXACT, check_batched_forward_grad=False
    ),
    _product(
        "linalg.cross",
        _cross,
        _cross_samples,
        _mismatch("must have length 3", (4,), (4,)),
        defects=[_CROSS_OVERFLOWS],
    ),
    _product("cross", _cross, _cross_samples, defects=[_CROSS_OVERFLOWS]),
]
