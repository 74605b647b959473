"""Reading elements by index or by mask."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import FORWARD_AD, NUMBERS_AND_BOOL, Make, defect, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect
from devtest.tensors import tree
from devtest.tensors.dtype_sets import integral_types


def indexing_op(name: str, ref: Function, inputs: SampleGenerator, **options: Any) -> OpInfo:
    """Describe an indexing operator. By default it supports every dtype."""
    return OpInfo(
        name, ref, sample_inputs_func=inputs, **{"dtypes": NUMBERS_AND_BOOL, **FORWARD_AD} | options
    )


def gather_index(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """Return the NumPy index of the elements of ``x`` that ``gather`` and ``scatter`` address."""
    require(index.ndim == x.ndim and (index >= 0).all())
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    require(all(p is index or p.size <= n for p, n in zip(places, x.shape, strict=True)))
    return tuple(places)


def slice_index(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    """Return the NumPy index of the slices of ``x`` that the likes of ``index_select`` address."""
    require(index.ndim <= 1 and ((index >= 0) & (index < x.shape[dim])).all())
    return (*[slice(None)] * range(x.ndim)[dim], index.reshape(-1))


def has_many_repeats(*args: Any, **kwargs: Any) -> bool:
    """Return whether an index tensor among the arguments repeats a value more than 16 times."""
    indices = (x for x in tree.tensor_leaves(args) if x.dtype is torch.int64)
    return any((index.unique(return_counts=True)[1] > 16).any() for index in indices)


def accumulates_in_16_bits(**narrow: Any) -> Defect:
    reason = "it accumulates in 16 bits, so that many values for one place are lost"
    return defect(reason, when=has_many_repeats, dtypes=[torch.float16, torch.bfloat16], **narrow)


def adds_atomically_in_16_bits(**narrow: Any) -> Defect:
    """Declare it for CUDA alone, whose ``scatter_add`` adds atomically in the dtype itself."""
    return accumulates_in_16_bits(on_cpu=False, on_cuda=True, **narrow)


def _take_along_dim(x: Any, index: Any, dim: int | None = None) -> Any:
    require((index >= 0).all())
    return np.take_along_axis(x, index.ravel() if dim is None else index, dim)


def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


@samples
def _gather_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), 1, make.index(7, 3, 5)
    yield make(4, 3, 6), -3, make.index(4, 7, 2, 5)
    yield make(5), 0, make.index(5, 9)


@errors
def _gather_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), 1, make.index(3, 2)), "same number of dimensions"
    yield (make(2, 3), 1, make.index(3, 4, 1)), "Size does not match"
    yield (make(3), 0, make(2)), "Expected dtype"


@samples
def _index_select_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), 1, make.index(7, 5)
    yield make(4, 3, 6), 0, make.index(4, 7)
    yield make(5), -1, make.index(5)


@samples
def _take_along_dim_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3, 7), make.index(7, 3, 5), dim=1)
    yield SampleInput(make(4, 1, 6), make.index(4, 2, 3, 1), dim=0)
    yield make(2, 5), make.index(10, 3)


@samples
def _getitem_samples(make: Make) -> Iterator[Any]:
    whole = slice(None)
    yield make(4, 3, 7), (make.index(4, 5, 1), whole, make.index(14, 2) - 7)
    yield make(3, 7, 4), (whole, make.index(7, 5))
    yield make(3, 5, 4), make.mask(3, 5)
    yield make(3, 7, 4), (-1, None, slice(1, None, 2), Ellipsis)


@samples
def _masked_select_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make.mask(3, 7)
    yield make(2, 1, 5), make.mask(4, 5)


OPS = [
    indexing_op(
        "gather",
        lambda x, dim, index: x[gather_index(x, dim, index)],
        _gather_samples,
        error_inputs_func=_gather_errors,
        defects=[adds_atomically_in_16_bits(derivative=1)],
    ),
    indexing_op(
        "index_select",
        lambda x, dim, index: x[slice_index(x, dim, index)],
        _index_select_samples,
        error_inputs_func=errors(
            lambda make: [((make(3), 0, make.index(3, 2, 2)), "to be a vector", IndexError)]
        ),
    ),
    indexing_op(
        "take",
        lambda x, index: x.reshape(-1)[index],
        samples(lambda make: [(make(3, 7), make.index(14, 2, 5) - 7), (make(6), make.index(6, 9))]),
        error_inputs_func=errors(lambda make: [((make(0), make.index(1, 2)), "empty", IndexError)]),
    ),
    indexing_op(
        "take_along_dim",
        _take_along_dim,
        _take_along_dim_samples,
        defects=[adds_atomically_in_16_bits(derivative=1)],
    ),
    indexing_op(
        "__getitem__",
        operator.getitem,
        _getitem_samples,
        op=torch.Tensor.__getitem__,
        supports_out=False,
        error_inputs_func=errors(
            lambda make: [((make(3), (0, 0)), "too many indices", IndexError)]
        ),
    ),
    indexing_op(
        "masked_select",
        _masked_select,
        _masked_select_samples,
        defects=[
            defect(
                "when traced, it may select no more elements than it had before broadcasting",
                tests=["test_compile", "test_inductor", "test_export"],
                match="Runtime assertion failed",
                all_devices=True,
            )
        ],
        error_inputs_func=errors(lambda make: [((make(3), make(3)), "expected BoolTensor")]),
    ),
    OpInfo(
        "unravel_index",
        np.unravel_index,
        sample_inputs_func=samples(
            lambda make: [(make(2, 7, low=0, high=60), (3, 4, 5)), (make(low=0, high=9), (9,))]
        ),
        dtypes=integral_types(),
        supports_out=False,
        supports_autograd=False,
    ),
]
