"""Operators that reorder, repeat or zero the elements of one tensor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.creation.defaults import is_small_enough
from devtest.opdb.dim_helpers import require
from devtest.opdb.shape.defaults import shape_errors, shape_op
from devtest.opdb.shorthand import Make, samples
from devtest.opinfo.info import Function, OpInfo


def _roll(x: Any, shifts: Any, dims: Any = None) -> Any:
    return np.roll(x, shifts, dims)


def _repeat(x: Any, repeats: Any) -> Any:
    require(len(repeats) >= x.ndim, "a count for each dim")
    return np.tile(x, repeats)


def _can_repeat(x: torch.Tensor, repeats: Any, *dim: int) -> bool:
    return is_small_enough(x.numel(), *(repeats if isinstance(repeats, tuple) else [repeats]))


@samples
def _interleave_samples(make: Make) -> Iterator[Any]:
    yield make(4, 7, 5), 3, 1
    yield make(4, 7), 2
    yield make(3, 5), torch.tensor([2, 0, 1, 4, 2], device=make.device), -1
    yield make(), 3


def _triangle(name: str, ref: Function) -> OpInfo:
    def of_matrices(x: Any, diagonal: int = 0) -> Any:
        require(x.ndim >= 2, "matrices")
        return ref(x, diagonal)

    return shape_op(
        name,
        of_matrices,
        [((3, 5, 7), 1), ((7, 4), -2), ((6, 6),), ((3, 4), 9), ((0, 3),)],
        error_inputs_func=shape_errors(((3,), "at least 2 dimensions")),
        supports_out=True,
    )


def _diag_embed(x: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    side, places = x.shape[-1] + abs(offset), np.arange(x.shape[-1])
    result = np.zeros((*x.shape[:-1], side, side), x.dtype)
    result[..., places + max(-offset, 0), places + max(offset, 0)] = x
    return np.moveaxis(result, (-2, -1), (dim1, dim2))


def _can_embed(x: torch.Tensor, offset: int = 0, *dims: int) -> bool:
    side = x.shape[-1] + abs(offset)
    return is_small_enough(*x.shape[:-1], side, side)


def _sum_to_size(x: Any, size: Any) -> Any:
    require(np.broadcast_shapes(x.shape, size) == x.shape, "a size that expands to the input's")
    padded = (1,) * (x.ndim - len(size)) + size
    return x.sum(tuple(dim for dim, n in enumerate(padded) if n == 1)).reshape(size)


OPS = [
    shape_op(
        "flip",
        lambda x, dims: np.flip(x, dims),
        [((2, 3, 5), (0, -1)), ((4, 7), (0,)), ((19,), (0,)), ((3, 2), ()), ((0, 3), (1,))],
        error_inputs_func=shape_errors(((2, 3), (0, 0), "appears multiple times")),
    ),
    shape_op(
        "fliplr",
        np.fliplr,
        [((2, 3, 5),), ((4, 7),), ((3, 0),)],
        error_inputs_func=shape_errors(((3,), "must be >= 2-d")),
    ),
    shape_op(
        "flipud",
        np.flipud,
        [((2, 3, 5),), ((19,),), ((0, 3),)],
        error_inputs_func=shape_errors(((), "must be >= 1-d")),
    ),
    shape_op(
        "roll",
        _roll,
        [((3, 4, 5), (2, -7), (0, 2)), ((4, 7), 3, 1), ((4, 7), -5), ((0, 3), 1, 0)],
        error_inputs_func=shape_errors(((2, 3), (1, 1), 0, "shifts and dimensions must align")),
    ),
    shape_op(
        "rot90",
        lambda x, k=1, dims=(0, 1): np.rot90(x, k, dims),
        [((2, 3, 5), -1, (2, 0)), ((4, 7), 2), ((4, 7), 4), ((4, 7),)],
        error_inputs_func=shape_errors(((2, 3), 1, (0, 0), "to be different")),
    ),
    shape_op(
        "repeat",
        _repeat,
        [((4, 7), (2, 3)), ((5,), (3, 1, 2)), ((), (3,)), ((3, 0), (0, 2))],
        valid=_can_repeat,
        error_inputs_func=shape_errors(((2, 3), (2,), "can not be smaller than")),
    ),
    shape_op(
        "tile",
        np.tile,
        [((4, 7, 5), (2, 3)), ((5,), (3, 1, 2)), ((), (3,)), ((0, 2), (0,))],
        valid=_can_repeat,
    ),
    shape_op(
        "repeat_interleave",
        lambda x, repeats, dim=None: np.repeat(x, repeats, dim),
        _interleave_samples,
        valid=lambda x, repeats, *dim: is_small_enough(
            x.numel(), int(torch.as_tensor(repeats).max())
        ),
        error_inputs_func=shape_errors(((3,), -1, "must be non-negative")),
    ),
    _triangle("tril", np.tril),
    _triangle("triu", np.triu),
    shape_op(
        "diag",
        lambda x, diagonal=0: np.diag(x, diagonal),
        [((4, 7), 1), ((5,), -2), ((6, 3),), ((0,),)],
        valid=lambda x, *diagonal: x.dim() == 2 or _can_embed(x, *diagonal),
        error_inputs_func=shape_errors(((2, 3, 4), "1D or 2D")),
        supports_out=True,
    ),
    shape_op(
        "diag_embed",
        _diag_embed,
        [((3, 5), 1, 2, 0), ((2, 3, 4), -2), ((7,),)],
        valid=_can_embed,
        error_inputs_func=shape_errors(((2, 3), 0, 1, 1, "cannot be identical")),
    ),
    shape_op(
        "diagflat",
        lambda x, offset=0: np.diagflat(x, offset),
        [((2, 3), 1), ((5,), -2), ((),)],
        valid=lambda x, *offset: _can_embed(x.flatten(), *offset),
    ),
    shape_op(
        "sum_to_size",
        _sum_to_size,
        [((3, 4, 5), (4, 1)), ((4, 7), (1, 7)), ((5,), ()), ((2, 3), (2, 3))],
        error_inputs_func=shape_errors(((2, 3), (2,), "is not expandable")),
    ),
]
