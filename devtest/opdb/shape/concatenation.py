"""Operators that combine several tensors: concatenation, stacking, grids and products."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shape.defaults import Calls, shape_errors, shape_op
from devtest.opdb.shorthand import Make, errors, samples, scipy_linalg
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput

Shapes = Sequence[tuple[int, ...]]


def _list_op(name: str, ref: Function, calls: Calls, **options: Any) -> OpInfo:
    """Describe a function of a list of tensors. Each of ``calls`` starts with their shapes."""

    def write(make: Make) -> Iterator[Any]:
        for shapes, *rest in calls:
            yield [make(*shape) for shape in shapes], *rest

    def write_errors(make: Make) -> Iterator[Any]:
        yield ([],), "expect.* a non-empty", (RuntimeError, ValueError)
        yield ([make(2, 3), make(4, 5)],), "must match|to be equal size"

    options |= {"supports_out": True, "error_inputs_func": errors(write_errors)}
    return shape_op(name, ref, samples(write), **options)


def _variadic(*calls: Shapes, **keywords: Any) -> SampleGenerator:
    return samples(
        lambda make: (SampleInput(*(make(*s) for s in shapes), **keywords) for shapes in calls)
    )


def _cat(tensors: Any, dim: int = 0) -> Any:
    """Concatenate as torch does, skipping any tensor of shape ``(0,)``."""
    return np.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _meshgrid(*tensors: Any, indexing: Any) -> Any:
    require(all(x.ndim <= 1 for x in tensors), "vectors")
    return np.meshgrid(*tensors, indexing=indexing)


@samples
def _grid_list_samples(make: Make) -> Iterator[Any]:
    yield SampleInput([make(3), make(5), make(2)], indexing="xy")
    yield SampleInput([make(4), make()], indexing="ij")


def _cartesian_prod(*tensors: Any) -> Any:
    require(all(x.ndim == 1 for x in tensors), "vectors")
    columns = [grid.ravel() for grid in _meshgrid(*tensors, indexing="ij")]
    return np.stack(columns, 1) if len(columns) > 1 else columns[0]


def _combinations(x: Any, r: int = 2, with_replacement: bool = False) -> Any:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    (length,) = x.shape
    return x[np.array(list(choose(range(length), r)), int).reshape(-1, r)]


def _is_small_grid(*tensors: torch.Tensor, **keywords: Any) -> bool:
    return bool(np.prod([float(x.numel()) for x in tensors]) <= 2**20)


OPS = [
    _list_op(
        "cat",
        _cat,
        [
            ([(2, 3, 5), (2, 4, 5), (2, 1, 5)], 1),
            ([(4, 7), (4, 2)], -1),
            ([(19,), (3,)],),
            ([(3, 2), (0,), (0, 2)],),
        ],
        aliases=["concat", "concatenate"],
        check_batched_forward_grad=False,
    ),
    _list_op(
        "stack",
        lambda tensors, dim=0: np.stack(tensors, dim),
        [([(2, 4, 5)] * 3, 1), ([(4, 7)] * 2, -1), ([()] * 2,), ([(0, 3)],)],
    ),
    _list_op("hstack", np.hstack, [([(2, 3, 5), (2, 4, 5)],), ([(19,), (3,), ()],)]),
    _list_op(
        "vstack", np.vstack, [([(2, 3, 5), (4, 3, 5)],), ([(7,), (3, 7)],)], aliases=["row_stack"]
    ),
    _list_op("dstack", np.dstack, [([(2, 3, 5), (2, 3)],), ([(7,), (7,)],)]),
    _list_op("column_stack", np.column_stack, [([(5, 3), (5,), (5, 2)],), ([(7,), (7,)],)]),
    shape_op(
        "block_diag",
        scipy_linalg.block_diag,
        _variadic([(2, 3), (5, 4), (7,)], [(), (0, 3), (2, 2)]),
        error_inputs_func=shape_errors(((2, 3, 4), "2 or fewer dimensions")),
        check_batched_forward_grad=False,
    ),
    shape_op(
        "meshgrid",
        _meshgrid,
        _variadic([(3,), (5,), (2,)], [(4,), ()], indexing="ij"),
        variant_test_name="variadic_tensors",
        valid=_is_small_grid,
    ),
    shape_op(
        "meshgrid",
        lambda tensors, indexing: _meshgrid(*tensors, indexing=indexing),
        _grid_list_samples,
        variant_test_name="list_of_tensors",
        valid=lambda tensors, indexing: _is_small_grid(*tensors),
    ),
    shape_op(
        "cartesian_prod",
        _cartesian_prod,
        _variadic([(3,), (5,), (2,)], [(7,)], [(4,), (0,)]),
        valid=_is_small_grid,
        error_inputs_func=shape_errors(((2, 3), "Expect a 1D vector")),
    ),
    shape_op(
        "combinations",
        _combinations,
        [((6,), 3, False), ((4,), 2, True), ((5,),), ((0,), 3)],
        valid=lambda x, r=2, *flag: 0 < r <= 8 and x.numel() ** r <= 2**16,
        supports_tracing=False,
        error_inputs_func=shape_errors(((2, 3), "Expect a 1D vector")),
    ),
]
