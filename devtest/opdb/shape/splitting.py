"""Operators that split a tensor into several."""

from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shape.defaults import BAD_DIM, Calls, shape_errors, shape_op, view_and_copy


def _split(x: Any, size: Any, dim: int = 0) -> Any:
    length = x.shape[dim]
    if isinstance(size, int):
        require(size > 0, "a positive size")
        return np.split(x, range(size, length, size), dim)
    require(sum(size) == length and min(size) >= 0, "sizes that add up to the dim's")
    return np.split(x, np.cumsum(size)[:-1], dim)


def _chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    require(chunks > 0, "at least one chunk")
    return _split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


def _has_few_parts(x: torch.Tensor, *args: Any) -> bool:
    """Limit the number of parts, since each one is an output that is checked separately."""
    return max(x.shape, default=0) <= 300 and all(abs(n) <= 300 for n in args if type(n) is int)


_SPLITS: dict[str, Any] = {"valid": _has_few_parts}
_UNSAFE: dict[str, Any] = {**_SPLITS, "check_batched_forward_grad": False}
_BY_SIZE: Calls = [((3, 11, 5), 4, 1), ((19,), 5), ((4, 6), 2, -1), ((0, 3), 2)]
_BY_SIZES: Calls = [((3, 11, 5), [4, 0, 7], 1), ((19,), [6, 13]), ((4, 6), [6], -1)]
_BAD_SIZES = shape_errors(((5,), [2, 2], "to sum exactly to 5"))
_CHUNKS: Calls = [((4, 11, 5), 3, 1), ((6,), 4), ((4, 6), 2, -1), ((0, 3), 2)]
_BAD_CHUNKS = shape_errors(((5,), 0, "to be greater than 0"))


OPS = [
    *view_and_copy("split", _split, _BY_SIZE, **_SPLITS),
    shape_op(
        "split", _split, _BY_SIZES, variant_test_name="list_args", error_inputs_func=_BAD_SIZES
    ),
    shape_op("unsafe_split", _split, _BY_SIZE, **_UNSAFE),
    *view_and_copy("split_with_sizes", _split, _BY_SIZES, error_inputs_func=_BAD_SIZES),
    shape_op("chunk", _chunk, _CHUNKS, error_inputs_func=_BAD_CHUNKS, **_SPLITS),
    shape_op("unsafe_chunk", _chunk, _CHUNKS, error_inputs_func=_BAD_CHUNKS, **_UNSAFE),
    shape_op(
        "tensor_split",
        lambda x, sections, dim=0: np.array_split(x, sections, dim),
        [((4, 11, 5), 3, 1), ((4, 11), (2, 7, 20), -1), ((3,), 5), ((9,), (5, 2))],
        error_inputs_func=shape_errors(((5,), 0, "must be larger than 0")),
        **_SPLITS,
    ),
    shape_op(
        "hsplit",
        np.hsplit,
        [((4, 6, 5), 3), ((4, 7), (2, 5)), ((8,), 2)],
        error_inputs_func=shape_errors(((2, 5), 2, "not divisible")),
        **_SPLITS,
    ),
    shape_op(
        "vsplit",
        np.vsplit,
        [((6, 4, 5), 3), ((7, 4), (2, 5))],
        error_inputs_func=shape_errors(((4,), 2, "at least 2 dimension")),
        **_SPLITS,
    ),
    shape_op(
        "dsplit",
        np.dsplit,
        [((4, 5, 6), 3), ((3, 4, 7), (2, 5))],
        error_inputs_func=shape_errors(((4, 4), 2, "at least 3 dimension")),
        **_SPLITS,
    ),
    *view_and_copy(
        "unbind",
        lambda x, dim=0: tuple(np.moveaxis(x, dim, 0)),
        [((2, 3, 5), 1), ((4, 3), -1), ((3,),)],
        error_inputs_func=shape_errors(((2, 3), 2, *BAD_DIM)),
        **_SPLITS,
    ),
]
