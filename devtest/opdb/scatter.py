"""Writing elements by index, into a copy of the input."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.indexing import (
    accumulates_in_16_bits,
    adds_atomically_in_16_bits,
    gather_index,
    indexing_op,
    slice_index,
)
from devtest.opdb.shorthand import (
    FLOATS,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL,
    REAL_AND_BOOL,
    Make,
    defect,
    errors,
    samples,
)
from devtest.opinfo.sample_input import SampleInput

_UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "amin": np.minimum,
    "amax": np.maximum,
}


def scatter_ref(
    x: Any, where: Any, source: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    """Return ``x`` with ``source`` stored at, or reduced into, the NumPy index ``where``.

    Storing two values at one index is invalid, since the result would be nondeterministic.
    """
    places = np.arange(x.size).reshape(x.shape)[where]
    require(np.shape(source) in ((), places.shape))
    places, values = places.ravel(), np.broadcast_to(source, places.shape).astype(x.dtype).ravel()
    result, counts = x.flatten(), np.bincount(places, minlength=x.size)
    if reduce is None:
        require(counts.max(initial=0) <= 1)
        result[places] = values
        return result.reshape(x.shape)
    if not include_self:  # The first value at each index replaces the input's.
        _, first = np.unique(places, return_index=True)
        result[places[first]] = values[first]
        places, values = np.delete(places, first), np.delete(values, first)
    _UFUNCS[reduce].at(result, places, values)
    if reduce == "mean":
        divide = np.divide if x.dtype.kind in "fc" else np.floor_divide
        result = divide(result, np.maximum(counts + include_self, 1))
    return result.reshape(x.shape)


def _scatter(x: Any, dim: int, index: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(src, np.ndarray):
        require(src.ndim == index.ndim)
        src = src[tuple(map(slice, index.shape))]
    return scatter_ref(x, gather_index(x, dim, index), src, *args, **kwargs)


def _index_write(x: Any, dim: int, index: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    require(source.ndim == x.ndim)
    return scatter_ref(x, slice_index(x, dim, index), source, *args, **kwargs)


def _index_add(x: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
    return _index_write(x, dim, index, source * np.asarray(alpha).astype(x.dtype), "sum")


def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    require(np.ndim(value) == 0)
    return scatter_ref(x, slice_index(x, dim, np.unique(index)), value)


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    values = np.broadcast_to(values, x[indices].shape)
    return scatter_ref(x, indices, values, "sum" if accumulate else None)


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    require(index.size == source.size)
    return _index_put(x.ravel(), index.ravel(), source.ravel(), accumulate).reshape(x.shape)


@samples
def _scatter_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), 1, make.index(7, 3, 1), make(3, 1)
    yield make(4, 3, 7), -1, make.index(7, 2, 3, 5, unique=True), make(2, 3, 5)
    yield make(9), 0, make.index(9, 5, unique=True), make(5)
    yield make(5, 4), 0, make.index(5, 1, 3), 1


def _accumulating_samples(make: Make) -> Iterator[Any]:
    small = functools.partial(make, low=-2, high=3)
    yield small(3, 4), 1, make.index(4, 3, 7), small(3, 7)
    yield small(4, 3, 6), 0, make.index(4, 5, 2, 6), small(5, 2, 6)
    yield small(5), -1, make.index(5, 9), small(9)


def _index_samples(make: Make, unique: bool = False) -> Iterator[Any]:
    small = functools.partial(make, low=-2, high=3)
    yield small(3, 7), 1, make.index(7, 5, unique=unique), small(3, 5)
    yield small(6, 3, 4), 0, make.index(6, 5, unique=unique), small(5, 3, 4)


def _reducing(operands: Any) -> Any:
    @samples
    def inputs(make: Make) -> Iterator[SampleInput]:
        for number, given in enumerate(operands(make)):
            yield SampleInput(*given, make.op.variant_test_name, include_self=number != 1)

    return inputs


@samples
def _index_add_samples(make: Make) -> Iterator[Any]:
    first, second = _index_samples(make)
    yield SampleInput(*first, alpha=True if make.dtype is torch.bool else 2)
    yield second


@samples
def _index_fill_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), 1, make.index(7, 4), 1
    yield make(6, 3, 4), 0, make.index(6, 2), make()


@samples
def _index_put_samples(make: Make) -> Iterator[Any]:
    yield make(3, 4), (make.index(3, 7), make.index(8, 7) - 4), make(7), True
    yield make(9, 4), (make.index(9, 5, unique=True),), make(5, 4)
    yield make(3, 5), (make.mask(3, 5),), make()


@samples
def _put_samples(make: Make) -> Iterator[Any]:
    yield make(3, 4), make.index(8, 7) - 4, make(7), True
    yield make(9), make.index(9, 5, unique=True), make(5)


@errors
def _scatter_errors(make: Make) -> Iterator[Any]:
    reduce = [make.op.variant_test_name] if make.op.variant_test_name else []
    yield (make(2, 3), 1, make.index(3, 2, 2), make(2, 1), *reduce), "Expected index"
    yield (make(3), 0, make.index(3, 2), make(2).double(), *reduce), "Expected self.dtype"


@errors
def _index_errors(make: Make) -> Iterator[Any]:
    reduce = [make.op.variant_test_name] if make.op.variant_test_name else []
    yield (make(3), 0, make.index(3, 2), make(4), *reduce), "Number of indices", Exception


def _uses_all_of_src(x: Any, dim: int, index: Any, src: Any, *args: Any, **kwargs: Any) -> bool:
    """Require ``src`` to have the shape of ``index``, as torch documents for the backward pass."""
    return not torch.is_tensor(src) or bool(src.shape == index.shape)


def _stays_in_range(x: Any, dim: int, index: Any, src: Any, reduce: str, **kwargs: Any) -> bool:
    """Reject long products, where overflow would depend on the order of the factors."""
    return reduce != "prod" or max(index.shape, default=0) <= 16


_COUNTS_AN_EXCLUDED_TIE = defect(
    "with include_self=False, a source that equals the input it replaces gets half its gradient",
    when=lambda x, dim, index, source, reduce, include_self: (
        not include_self and reduce in ("amin", "amax") and torch.isin(source, x).any()
    ),
    derivative=1,
    all_devices=True,
)

_ASSERTS_ON_AN_EXPANDED_SOURCE = defect(
    "an expanded source in 16 bits fails an internal assertion",
    dtypes=[torch.float16, torch.bfloat16],
    match="ninputs",
)
_SCATTERS: dict[str, Any] = {"valid": _uses_all_of_src, "error_inputs_func": _scatter_errors}
_BACKWARD_ONLY: dict[str, Any] = {"supports_forward_ad": False, "supports_fwgrad_bwgrad": False}

OPS = [
    indexing_op("scatter", _scatter, _scatter_samples, **_SCATTERS),
    indexing_op(
        "scatter_add",
        functools.partial(_scatter, reduce="sum"),
        samples(_accumulating_samples),
        defects=[adds_atomically_in_16_bits()],
        **_SCATTERS,
    ),
    *(
        indexing_op(
            "scatter_reduce",
            _scatter,
            _reducing(_accumulating_samples),
            variant_test_name=reduce,
            dtypes={"mean": NUMBERS, "sum": NUMBERS_AND_BOOL, "prod": NUMBERS_AND_BOOL}.get(
                reduce, REAL_AND_BOOL
            ),
            backward_dtypes=FLOATS,
            error_inputs_func=_scatter_errors,
            valid=lambda *args, **kwargs: _uses_all_of_src(*args) and _stays_in_range(*args),
            defects=[_COUNTS_AN_EXCLUDED_TIE, adds_atomically_in_16_bits()],
            **_BACKWARD_ONLY if reduce == "prod" else {},
        )
        for reduce in _UFUNCS
    ),
    indexing_op(
        "index_add",
        _index_add,
        _index_add_samples,
        error_inputs_func=_index_errors,
        defects=[accumulates_in_16_bits(on_cuda=True)],
    ),
    indexing_op(
        "index_copy",
        _index_write,
        samples(functools.partial(_index_samples, unique=True)),
        error_inputs_func=_index_errors,
    ),
    *(
        indexing_op(
            "index_reduce",
            _index_write,
            _reducing(_index_samples),
            variant_test_name=reduce,
            dtypes=REAL,
            error_inputs_func=_index_errors,
            valid=_stays_in_range,
            defects=[
                _COUNTS_AN_EXCLUDED_TIE,
                accumulates_in_16_bits(on_cuda=True),
                _ASSERTS_ON_AN_EXPANDED_SOURCE,
            ],
            **_BACKWARD_ONLY,
        )
        for reduce in ("mean", "prod", "amin", "amax")
    ),
    indexing_op("index_fill", _index_fill, _index_fill_samples, supports_out=False),
    indexing_op("index_put", _index_put, _index_put_samples, supports_out=False),
    indexing_op(
        "put",
        _put,
        _put_samples,
        defects=[accumulates_in_16_bits(on_cuda=True)],
        supports_out=False,
    ),
]
