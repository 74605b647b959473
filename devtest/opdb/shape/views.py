"""Views that permute dims or select a part of a tensor, and their copying variants."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from devtest.opdb.dim_helpers import require
from devtest.opdb.shape.defaults import BAD_DIM, Calls, shape_errors, shape_op, view_and_copy
from devtest.opdb.shorthand import FLOATS, Make, defect, samples
from devtest.opinfo.sample_input import SampleInput


def _transpose(x: Any, dim0: int, dim1: int) -> Any:
    swapped = np.atleast_1d(x).swapaxes(dim0, dim1)
    return swapped if x.ndim else x


def _t(x: Any) -> Any:
    require(x.ndim <= 2, "at most two dims")
    return x.T


def _narrow(x: Any, dim: int, start: int, length: int) -> Any:
    size = x.shape[dim]
    first = start + size if start < 0 else start
    require(0 <= first <= first + length <= size, "a range within the dim")
    return x.take(np.arange(first, first + length), dim)


def _slice(x: Any, dim: int, start: int | None, end: int | None, step: int = 1) -> Any:
    require(step > 0, "a positive step")
    return x.take(np.arange(x.shape[dim])[start:end:step], dim)


def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, size, dim)
    return _slice(windows, normalize_axis_index(dim, x.ndim), None, None, step)


def _as_strided(x: Any, size: Any, stride: Any, storage_offset: int = 0) -> Any:
    require(all(n >= 0 for n in (*size, *stride, storage_offset)), "no negative argument")
    places = np.tensordot(np.array(stride, int), np.indices(size), 1)
    return x.ravel()[storage_offset + places]


@samples
def _linalg_diagonal_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 5)
    yield SampleInput(make(3, 5, 7), offset=1, dim1=2, dim2=0)
    yield SampleInput(make(4, 7), offset=-2)


@samples
def _partial_view_samples(make: Make) -> Iterator[Any]:
    """Yield views of the middle of a storage. By default, the result starts where they do."""
    for size, stride in ((2, 3), (1, 4)), ((4, 2), (2, 0)), ((), ()):
        x = make(20)
        yield x.detach()[5:16].requires_grad_(x.requires_grad), size, stride


_UP_TO_MATRICES: Calls = [((4, 7),), ((19,),), ((),), ((0, 3),)]
_MATRICES: Calls = [((2, 3, 5),), ((4, 7),), ((0, 3),)]

_NARROW_IGNORES_STRIDES = defect(
    "narrow_copy writes to out= as if it were contiguous",
    tests=["test_out"],
    match="with gaps|transposed",
)


OPS = [
    *view_and_copy(
        "permute",
        lambda x, dims: x.transpose(dims),
        [((2, 3, 5, 4), (2, 0, -1, 1)), ((2, 3, 5), (1, 2, 0)), ((4, 7), (1, 0)), ((), ())],
        error_inputs_func=shape_errors(((2, 3), (0, 0), "duplicate dims")),
    ),
    *view_and_copy(
        "transpose",
        _transpose,
        [((2, 3, 5), 0, -1), ((4, 7), 1, 0), ((19,), 0, 0), ((), 0, -1)],
        aliases=["swapdims", "swapaxes"],
        error_inputs_func=shape_errors(((2, 3), 0, 2, *BAD_DIM)),
    ),
    shape_op(
        "movedim",
        np.moveaxis,
        [((2, 3, 5, 4), (0, 1), (-1, 0)), ((2, 3, 5), 0, 2), ((4, 7), -1, 0)],
        aliases=["moveaxis"],
        error_inputs_func=shape_errors(((2, 3), (0, 0), (0, 1), "repeated dim")),
    ),
    *view_and_copy(
        "t", _t, _UP_TO_MATRICES, error_inputs_func=shape_errors(((2, 3, 4), "<= 2 dimensions"))
    ),
    shape_op("T", np.transpose, [((4, 7),), ((19,),), ((0, 3),)], op=lambda x: x.T),
    shape_op("H", lambda x: _t(x).conj(), [((4, 7),), ((0, 3),)], op=lambda x: x.H),
    shape_op("mT", np.matrix_transpose, _MATRICES, op=lambda x: x.mT),
    shape_op(
        "mH",
        lambda x: np.matrix_transpose(x).conj(),
        _MATRICES,
        op=lambda x: x.mH,
        aliases=["adjoint"],
    ),
    *view_and_copy(
        "narrow",
        _narrow,
        [((3, 9, 5), 1, 2, 4), ((4, 7), -1, -3, 2), ((19,), 0, 0, 19), ((0, 3), 0, 0, 0)],
        error_inputs_func=shape_errors(((2, 3), 1, 2, 2, "exceeds dimension size")),
        copy_options={"defects": [_NARROW_IGNORES_STRIDES]},
    ),
    *view_and_copy(
        "select",
        lambda x, dim, index: np.moveaxis(x, dim, 0)[index],
        [((3, 9, 5), 1, 4), ((4, 7), -1, -2), ((19,), 0, 0)],
        error_inputs_func=shape_errors(((2, 3), 1, 3, "out of range", IndexError)),
        copy_options={"backward_dtypes": FLOATS},
    ),
    *view_and_copy(
        "slice",
        _slice,
        [((3, 9, 5), 1, 1, 8, 2), ((4, 7), -1, -5, 99), ((19,), 0, None, -2, 3), ((0, 5), 1, 4, 2)],
        op=torch.ops.aten.slice.Tensor,
        error_inputs_func=shape_errors(((5,), 0, 0, 5, -1, "step must be positive")),
        copy_options={"backward_dtypes": FLOATS},
    ),
    *view_and_copy(
        "diagonal",
        lambda x, offset=0, dim1=0, dim2=1: x.diagonal(offset, dim1, dim2),
        [((3, 5, 7), 1, 2, 0), ((4, 7), -2), ((6, 6),), ((0, 3), 4)],
        error_inputs_func=shape_errors(((2, 3), 0, 1, 1, "cannot be identical")),
    ),
    shape_op(
        "linalg.diagonal",
        lambda x, *, offset=0, dim1=-2, dim2=-1: x.diagonal(offset, dim1, dim2),
        _linalg_diagonal_samples,
        op=torch.linalg.diagonal,
        error_inputs_func=shape_errors(((3,), *BAD_DIM)),
    ),
    *view_and_copy(
        "unfold",
        _unfold,
        [((4, 11, 5), 1, 3, 2), ((19,), 0, 2, 5), ((3, 7), -1, 7, 1)],
        error_inputs_func=shape_errors(
            ((5,), 0, 6, 1, "maximum size"), ((5,), 0, 2, 0, "must be > 0")
        ),
    ),
    *view_and_copy(
        "as_strided",
        _as_strided,
        [
            ((5, 8), (3, 4), (7, 2), 6),
            ((19,), (5, 3), (1, 1)),
            ((7,), (2, 3), (0, 2)),
            ((3,), (), ()),
        ],
        error_inputs_func=shape_errors(((5,), (2,), (-1,), "Negative strides")),
        # It indexes the storage, but the reference sees only the tensor's own elements.
        valid=lambda x, *args: x.is_contiguous() and not x.storage_offset(),
    ),
    shape_op(
        "as_strided",
        _as_strided,
        _partial_view_samples,
        variant_test_name="partial_views",
        valid=lambda x, *args: x.is_contiguous(),
    ),
]
