"""Views and copies that keep the order of the elements, in another shape."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from devtest.opdb.dim_helpers import require
from devtest.opdb.shape.defaults import BAD_DIM, Calls, shape_errors, shape_op, view_and_copy
from devtest.opdb.shorthand import Make, errors, samples
from devtest.tensors.dtype_sets import complex_types, floating_types_and


def _reshape(x: Any, shape: Any) -> Any:
    require(min(shape, default=0) >= -1, "no size below -1")
    return x.reshape(shape)


def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = x.shape or (1,)
    start, end = (normalize_axis_index(dim, len(shape)) for dim in (start_dim, end_dim))
    require(start <= end, "its dims in order")
    return x.reshape(*shape[:start], np.prod(shape[start : end + 1]), *shape[end + 1 :])


def _unflatten(x: Any, dim: int, sizes: Any) -> Any:
    dim = normalize_axis_index(dim, x.ndim)
    parts = _reshape(np.empty(x.shape[dim], bool), sizes).shape
    return x.reshape(x.shape[:dim] + parts + x.shape[dim + 1 :])


def _squeeze(x: Any, dim: Any = None) -> Any:
    """Squeeze as torch does: a dim whose size is not 1 is kept, where NumPy would raise."""
    if dim is None:
        return x.squeeze()
    dims = normalize_axis_tuple(dim, max(x.ndim, 1))
    return x.squeeze(tuple(d for d in dims if x.shape[d : d + 1] == (1,)))


def _expand(x: Any, size: Any) -> Any:
    new = len(size) - x.ndim
    kept = [x.shape[d - new] if n == -1 and d >= new else n for d, n in enumerate(size)]
    return np.broadcast_to(x, kept)


def _view_as_complex(x: Any) -> Any:
    return np.ascontiguousarray(x).view(np.result_type(x, np.complex64)).squeeze(-1)


def _broadcast_samples(make: Make) -> Iterator[Any]:
    yield make(3, 1), make(5), make(2, 1, 1)
    yield make(), make(4, 7)
    yield make(0, 3), make(1, 3)


def _like_another(*pairs: Any) -> Any:
    return samples(lambda make: [(make(*shape), make.constant(*other)) for shape, other in pairs])


_RESHAPES: Calls = [
    ((4, 6), (3, -1, 2)),
    ((2, 3, 5), (6, 5)),
    ((7,), (1, 7)),
    ((), (1,)),
    ((0, 3), (3, 0)),
]
_SAME_COUNT = _like_another(((4, 6), (3, 8)), ((7,), (7, 1)), ((), (1,)))
_BAD_RESHAPES = shape_errors(
    ((2, 3), (4,), "is invalid for input of size 6"), ((2, 3), (-1, -1), "only one dimension")
)
_ANY_RANK: Calls = [((2, 3, 5),), ((4, 7),), ((19,),), ((),), ((0, 3),)]
_UP_TO_MATRICES: Calls = [((4, 7),), ((19,),), ((),), ((0, 3),)]


OPS = [
    shape_op("reshape", _reshape, _RESHAPES, error_inputs_func=_BAD_RESHAPES),
    shape_op("reshape_as", lambda x, other: x.reshape(other.shape), _SAME_COUNT),
    *view_and_copy("view", _reshape, _RESHAPES, error_inputs_func=_BAD_RESHAPES),
    shape_op("view_as", lambda x, other: x.reshape(other.shape), _SAME_COUNT),
    shape_op("ravel", np.ravel, _ANY_RANK),
    shape_op(
        "flatten",
        _flatten,
        [((2, 3, 5, 4), 1, 2), ((2, 3, 5), -2), ((4, 7),), ((),), ((0, 3),)],
        error_inputs_func=shape_errors(((2, 3), 1, 0, "start_dim cannot come after end_dim")),
    ),
    shape_op(
        "unflatten",
        _unflatten,
        [((5, 12, 7), 1, (3, -1)), ((5, 6), -1, (2, 3)), ((7,), 0, (1, 7, 1))],
        error_inputs_func=shape_errors(((6,), 0, (4, 2), "don't multiply up to")),
    ),
    *view_and_copy(
        "squeeze",
        _squeeze,
        [((3, 1, 5), 1), ((1, 4, 1, 7),), ((3, 1), 0), ((), 0)],
        error_inputs_func=shape_errors(((2, 3), 2, *BAD_DIM)),
        check_batched_forward_grad=False,
    ),
    shape_op(
        "squeeze",
        _squeeze,
        [((1, 3, 1, 5), (0, -2)), ((4, 1, 7), (0, 1)), ((3, 1), ())],
        variant_test_name="multiple",
        check_batched_forward_grad=False,
        error_inputs_func=shape_errors(((2, 1), (1, -1), "appears multiple times")),
    ),
    *view_and_copy(
        "unsqueeze",
        lambda x, dim: np.expand_dims(x, dim),
        [((2, 3, 5), 1), ((4, 7), -1), ((), 0), ((0, 3), 2)],
        error_inputs_func=shape_errors(((2, 3), 3, *BAD_DIM)),
    ),
    shape_op("atleast_1d", np.atleast_1d, _ANY_RANK),
    shape_op("atleast_2d", np.atleast_2d, _ANY_RANK),
    shape_op("atleast_3d", np.atleast_3d, _ANY_RANK),
    *view_and_copy(
        "expand",
        _expand,
        [((3, 1, 5), (-1, 4, 5)), ((7,), (2, 7)), ((), (3,)), ((0, 1), (0, 3))],
        error_inputs_func=shape_errors(((2, 3), (2, 4), "must match the existing size")),
    ),
    shape_op(
        "expand_as",
        lambda x, other: np.broadcast_to(x, other.shape),
        _like_another(((3, 1, 5), (3, 4, 5)), ((7,), (2, 7)), ((), (3,))),
    ),
    shape_op(
        "broadcast_to",
        _expand,
        [((3, 1, 5), (3, 4, 5)), ((7,), (2, 7)), ((), (3,)), ((0, 1), (0, 3))],
        error_inputs_func=shape_errors(((2, 3), (2, 4), "must match the existing size")),
    ),
    shape_op("broadcast_tensors", np.broadcast_arrays, samples(_broadcast_samples)),
    shape_op(
        "broadcast_shapes",
        np.broadcast_shapes,
        samples(lambda make: [((3, 1, 5), (4, 1)), ((7,), (), (2, 1)), ((0, 1), (1, 3))]),
        error_inputs_func=errors(lambda make: [(((2, 3), (4,)), "broadcast")]),
        dtypes=[torch.float32],  # It takes no tensor, so one dtype is enough.
        is_factory_function=True,
        supports_autograd=False,
        supports_forward_ad=False,
        supports_fwgrad_bwgrad=False,
    ),
    *view_and_copy("alias", lambda x: x, _ANY_RANK, op=torch.ops.aten.alias.default),
    shape_op(
        "view_as_real",
        lambda x: np.stack([x.real, x.imag], -1),
        _UP_TO_MATRICES,
        dtypes=complex_types(),
        test_conjugated_samples=False,
        error_inputs_func=shape_errors(((3,), "only supported for complex")),
    ),
    shape_op(
        "view_as_complex",
        _view_as_complex,
        [((3, 5, 2),), ((19, 2),), ((2,),)],
        dtypes=floating_types_and(torch.float16),
        error_inputs_func=shape_errors(((3,), "last dimension of size 2")),
    ),
]
