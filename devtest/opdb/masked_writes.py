"""Writing elements by mask or through a view, into a copy of the input."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from devtest.opdb.dim_helpers import require
from devtest.opdb.indexing import indexing_op
from devtest.opdb.scatter import scatter_ref
from devtest.opdb.shorthand import FLOATS, Make, defect, errors, samples
from devtest.opinfo.sample_input import SampleInput


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    require(np.ndim(value) == 0)
    return np.where(mask, np.asarray(value).astype(x.dtype), x)


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    return scatter_ref(x, mask, source.ravel()[: mask.sum()])


def _through_view(x: Any, src: Any, view: Any) -> Any:
    """Return ``x`` with ``src`` written to the elements that the function ``view`` selects."""
    places = view(np.arange(x.size).reshape(x.shape))
    require(places.shape == src.shape)
    return scatter_ref(x.ravel(), places, src).reshape(x.shape)


def _slice_scatter(
    x: Any, src: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    require(step > 0)
    return _through_view(x, src, lambda a: a.take(np.arange(a.shape[dim])[start:end:step], dim))


def _diagonal_scatter(x: Any, src: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return _through_view(x, src, lambda a: a.diagonal(offset, dim1, dim2))


def _as_strided_scatter(x: Any, src: Any, size: Any, stride: Any, storage_offset: int = 0) -> Any:
    require(min(*stride, storage_offset) >= 0 and src.shape == size)
    places = storage_offset + np.tensordot(stride, np.indices(size), 1)
    return _through_view(x, src, lambda a: a.ravel()[places])


@samples
def _masked_fill_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make.mask(3, 7), 1
    yield make(2, 4, 5), make.mask(4, 1), make()
    yield SampleInput(make(5), make.mask(3, 5), 0).with_metadata(broadcasts_input=True)


@samples
def _masked_scatter_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make.mask(3, 7), make(3, 7)
    yield make(2, 4, 5), make.mask(5), make(43)


_WRONG_SHAPE = "expected src to have a size equal to"

OPS = [
    indexing_op(
        "masked_fill",
        _masked_fill,
        _masked_fill_samples,
        error_inputs_func=errors(
            lambda make: [((make(3), make.mask(3), make(3)), "0-dimensional")]
        ),
        supports_out=False,
    ),
    indexing_op(
        "masked_scatter",
        _masked_scatter,
        _masked_scatter_samples,
        supports_out=False,
        supports_fwgrad_bwgrad=False,
    ),
    indexing_op(
        "select_scatter",
        lambda x, src, dim, index: _through_view(x, src, lambda a: a.take(index, dim)),
        samples(lambda make: [(make(3, 7, 4), make(3, 4), 1, 2), (make(5), make(), 0, -1)]),
        backward_dtypes=FLOATS,
        error_inputs_func=errors(lambda make: [((make(2, 3), make(2), 0, 0), _WRONG_SHAPE)]),
        supports_out=False,
    ),
    indexing_op(
        "slice_scatter",
        _slice_scatter,
        samples(
            lambda make: [(make(4, 8), make(4, 3), 1, 1, 7, 2), (make(7, 3), make(2, 3), 0, -2)]
        ),
        backward_dtypes=FLOATS,
        error_inputs_func=errors(lambda make: [((make(3), make(2)), _WRONG_SHAPE)]),
    ),
    indexing_op(
        "diagonal_scatter",
        _diagonal_scatter,
        samples(lambda make: [(make(4, 7), make(4)), (make(5, 2, 4), make(2, 3), -1, 2, 0)]),
        error_inputs_func=errors(lambda make: [((make(3, 3), make(2)), _WRONG_SHAPE)]),
        supports_out=False,
    ),
    indexing_op(
        "as_strided_scatter",
        _as_strided_scatter,
        samples(
            lambda make: [
                (make(4, 7), make(2, 3), (2, 3), (9, 2), 1),
                (make(9), make(4), (4,), (2,)),
            ]
        ),
        valid=lambda x, *rest: x.is_contiguous() and not x.storage_offset(),
        defects=[
            defect(
                "the input gets the gradient of the elements that were overwritten, and no other",
                match="gradient of self|tangent of output 0 is wrong",
                derivative=1,
                all_devices=True,
            )
        ],
        supports_out=False,
    ),
]
