"""Embedding lookups and one-hot encoding."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.compare.tolerance import is_inexact
from devtest.opdb.dim_helpers import require
from devtest.opdb.indexing import accumulates_in_16_bits
from devtest.opdb.nn.defaults import BACKWARD_ONLY, ONCE_DIFFERENTIABLE, functional, layer
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.shorthand import FLOATS, INEXACT, NUMBERS_AND_BOOL, Make, defect, errors, samples
from devtest.opinfo.sample_input import SampleInput


def _embedding(index: Any, weight: Any) -> Any:
    require(weight.ndim == 2 and (index >= 0).all())
    return weight[index]


def _renormed_embedding(index: Any, weight: Any, max_norm: float, norm_type: float) -> Any:
    norms = np.linalg.norm(rows := _embedding(index, weight), norm_type, -1, keepdims=True)
    weight[index] = np.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    return weight[index]


def _embedding_backward(
    grad: Any, index: Any, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Any:
    require(grad.shape[:-1] == index.shape and (index >= 0).all() and padding_idx >= -1)
    result, is_counted = np.zeros((num_weights, grad.shape[-1]), grad.dtype), index != padding_idx
    counts = np.bincount(index.ravel(), minlength=num_weights)[:, np.newaxis]
    require(len(counts) == num_weights and (grad.dtype.kind in "fc" or not scale_grad_by_freq))
    np.add.at(result, index[is_counted], grad[is_counted])
    return result / np.maximum(counts, 1) if scale_grad_by_freq else result


def _embedding_bag(
    index: Any,
    weight: Any,
    offsets: Any = None,
    mode: str = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    require(index.ndim == (2 if offsets is None else 1) and index.size > 0)
    rows = _embedding(index.ravel(), weight)
    if per_sample_weights is not None:
        require(mode == "sum" and per_sample_weights.shape == index.shape)
        rows = rows * per_sample_weights.reshape(-1, 1)
    if offsets is None:
        offsets = np.arange(0, index.size + 1, index.shape[1])
    elif not include_last_offset:
        offsets = np.append(offsets, index.size)
    require(offsets[0] == 0 and offsets[-1] == index.size)
    bags = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    if padding_idx is not None:
        counts = index.ravel() != range(len(weight))[padding_idx]
        bags, rows = bags[counts], rows[counts]
    sizes = np.bincount(bags, minlength=len(offsets) - 1)[:, np.newaxis]
    result = np.full((len(sizes), weight.shape[1]), -np.inf if mode == "max" else 0.0)
    (np.maximum if mode == "max" else np.add).at(result, bags, rows)
    return np.where(sizes, result / sizes if mode == "mean" else result, 0)


def _one_hot(index: Any, num_classes: int = -1) -> Any:
    count = index.max() + 1 if num_classes == -1 else num_classes
    require(0 < count < 2**12 and ((index >= 0) & (index < count)).all())
    return (index[..., np.newaxis] == np.arange(count)).astype(np.int64)


@samples
def _embedding_samples(make: Make) -> Iterator[Any]:
    yield make.index(7, 2, 6), make(7, 5)
    yield make.index(3, 9), make(3, 4)
    yield make.index(4), make(4, 3)


@samples
def _backward_samples(make: Make) -> Iterator[Any]:
    yield make(2, 6, 5), make.index(4, 2, 6), 4, 1, False
    yield make(9, 4), make.index(3, 9), 3, -1, is_inexact(make.dtype)


@samples
def _bag_samples(make: Make) -> Iterator[Any]:
    index, offsets = make.index(7, 9), torch.tensor([0, 2, 2, 6, 9], device=make.device)
    yield SampleInput(index, make(7, 3), offsets[:-1], mode="sum", per_sample_weights=make(9))
    yield SampleInput(index, make(7, 3), offsets, mode="mean", include_last_offset=True)
    yield SampleInput(make.index(7, 2, 4), make(7, 3), mode="max")
    yield SampleInput(make.index(3, 2, 4), make(3, 5), mode="mean", padding_idx=1)


@errors
def _bag_errors(make: Make) -> Iterator[Any]:
    yield (make.index(3, 4), make(3, 2)), "offsets has to be a 1D Tensor", ValueError
    yield SampleInput(make.index(3, 2, 2), make(3, 2), mode="min"), "mode has to be", ValueError


_FORGETS_THE_FREQUENCY = defect(
    "its derivative ignores scale_grad_by_freq",
    when=lambda *args: args[-1],
    derivative=1,
    all_devices=True,
)
_DROPS_NAN = defect(
    "the maximum drops a NaN that is not first in its bag",
    when=lambda index, weight, *args, mode, **kwargs: mode == "max" and weight.isnan().any(),
    on_cuda=True,
)

OPS = [
    functional(
        "embedding",
        _embedding,
        _embedding_samples,
        dtypes=NUMBERS_AND_BOOL,
        backward_dtypes=FLOATS,
        defects=[accumulates_in_16_bits(derivative=1)],
        error_inputs_func=errors(lambda make: [((make.index(3, 2), make(3)), "must be 2-D")]),
    ),
    functional(
        "embedding",
        _renormed_embedding,
        samples(
            lambda make: [
                SampleInput(make.index(7, 6), make.constant(7, 5), max_norm=9.0, norm_type=3.0)
            ]
        ),
        variant_test_name="max_norm",
        dtypes=INEXACT,
        mutates=["weight"],
        supports_autograd=False,
        **BACKWARD_ONLY,
    ),
    layer(
        "embedding_dense_backward",
        _embedding_backward,
        _backward_samples,
        op=torch.ops.aten.embedding_dense_backward,
        dtypes=NUMBERS_AND_BOOL,
        backward_dtypes=FLOATS,
        defects=[accumulates_in_16_bits(), _FORGETS_THE_FREQUENCY],
    ),
    functional(
        "embedding_bag",
        _embedding_bag,
        _bag_samples,
        error_inputs_func=_bag_errors,
        defects=[_DROPS_NAN, overflows("the sum behind the mean")],
        **ONCE_DIFFERENTIABLE,
    ),
    functional(
        "one_hot",
        _one_hot,
        samples(lambda make: [(make(3, 4, low=0, high=5), 7), (make(6, low=0, high=4), 4)]),
        # Without num_classes the shape depends on the data, which cannot be traced.
        reference_inputs_func=samples(lambda make: [make(3, 4, low=0, high=5)]),
        dtypes=[torch.int64],
        error_inputs_func=errors(lambda make: [(make(3), "only applicable to index tensor")]),
        supports_autograd=False,
        **BACKWARD_ONLY,
    ),
]
