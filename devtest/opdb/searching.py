"""Finding elements, and counting them into bins."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.reduction_helpers import with_fraction_set_to
from devtest.opdb.shorthand import FLOATS, NUMBERS_AND_BOOL, REAL, Make, defect, errors, samples
from devtest.opdb.tie_checks import verify_exactly
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import floating_types, integral_types

_SOME_ZEROS = with_fraction_set_to(0, 0.5)


def _nonzero_static(x: Any, *, size: int, fill_value: int = -1) -> Any:
    result, found = np.full((size, x.ndim), fill_value), np.argwhere(x)[:size]
    result[: len(found)] = found
    return result


def _searchsorted(
    sequence: Any,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Any:
    if sorter is not None:
        require(sorter.shape == sequence.shape, "a sorter like the sequence")
        sequence = np.take_along_axis(sequence, sorter, -1)
    require((sequence[..., 1:] >= sequence[..., :-1]).all(), "a sorted sequence")
    require(not np.isnan(sequence).any(), "a sequence without NaN")
    side = side or ("right" if right else "left")
    if sequence.ndim == 1:
        return np.searchsorted(sequence, values, side)
    require(sequence.shape[:-1] == values.shape[:-1], "a sequence for each row")
    result = np.empty(values.shape, np.int64)
    for row in np.ndindex(values.shape[:-1]):
        result[row] = np.searchsorted(sequence[row], values[row], side)
    return result


def _bucketize(x: Any, boundaries: Any, **options: Any) -> Any:
    require(boundaries.ndim == 1, "flat boundaries")
    return _searchsorted(boundaries, x, **options)


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    require(x.max(initial=0) < 2**16, "bins that fit in memory")
    return np.bincount(x, weights, minlength)


def _histc(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max and x.size:
        min, max = x.min(), x.max()
    if min == max:
        min, max = min - 1, max + 1
    return np.histogram(x, bins, (min, max))[0]


def _histogram(
    x: Any, bins: Any, *, range: Any = None, weight: Any = None, density: bool = False
) -> Any:
    require(np.isfinite(bins).all(), "finite edges")
    return np.histogram(x, bins, range, density, weight)


def _histogramdd(
    x: Any, bins: Any, *, range: Any = None, weight: Any = None, density: bool = False
) -> Any:
    require(x.ndim == 2, "a matrix of points")
    ends = range and list(zip(range[::2], range[1::2], strict=True))
    return np.histogramdd(x, bins, ends, density, weight)


def _spans_a_range(x: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Reject constant inputs, which lie on the middle bin edge, where rounding picks the bin."""
    return bool((x != x.flatten()[:1]).any())


def _ascending(make: Make, *shape: int) -> torch.Tensor:
    return make.of(make.constant(*shape).cpu().sort().values)


@samples
def _argwhere_samples(make: Make) -> Iterator[Any]:
    yield from (_SOME_ZEROS(make, *shape) for shape in [(2, 3, 5), (11,), (0, 3)])


@samples
def _nonzero_static_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(_SOME_ZEROS(make, 3, 5), size=4)
    yield SampleInput(_SOME_ZEROS(make, 7), size=9, fill_value=-3)


@samples
def _searchsorted_samples(make: Make) -> Iterator[Any]:
    yield _ascending(make, 7), make(3, 4)
    yield SampleInput(_ascending(make, 3, 6), make(3, 5), right=True, out_int32=True)
    sequence = _ascending(make, 6)
    yield SampleInput(sequence, make.of(sequence[1:5]), side="right")
    yield _ascending(make, 5), 2
    shuffled = make.distinct(8)
    yield SampleInput(shuffled, make(5), sorter=shuffled.argsort())


@errors
def _searchsorted_errors(make: Make) -> Iterator[Any]:
    yield (_ascending(make, 2, 3), make(3, 3)), "first N-1 dimensions"
    yield SampleInput(_ascending(make, 3), make(2), side="middle"), "can only be 'left' or 'right'"


@samples
def _bucketize_samples(make: Make) -> Iterator[Any]:
    yield make(3, 4), _ascending(make, 7)
    boundaries = _ascending(make, 6)
    yield SampleInput(make.of(boundaries[1:5]), boundaries, right=True, out_int32=True)


@samples
def _bincount_samples(make: Make) -> Iterator[Any]:
    yield make(11, low=0)
    yield make(13, low=0), make(13, dtype=torch.float32)
    yield SampleInput(make(7, low=0, high=4), minlength=9)


@errors
def _bincount_errors(make: Make) -> Iterator[Any]:
    yield make.index(3, 4) - 3, "non-negative"
    yield make.index(3, 2, 2), "1-d"


@samples
def _histc_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), 5
    yield SampleInput(make(19), bins=4, min=-3.0, max=5.0)


@samples
def _histogram_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), 5
    yield SampleInput(make(19), 4, range=(-3.0, 5.0), weight=make(19, low=1), density=True)
    yield make(17), make.of([-8, -3, -1, 2, 7])


@samples
def _histogramdd_samples(make: Make) -> Iterator[Any]:
    yield make(19, 2), [3, 4]
    yield SampleInput(
        make(17, 2), [4, 3], range=[-8.0, 8.0, -6.0, 9.0], weight=make(17, low=1), density=True
    )


def _search(name: str, ref: Function, dtypes: Any, maker: Any, **options: Any) -> OpInfo:
    return OpInfo(
        name, ref, dtypes=dtypes, sample_inputs_func=maker, supports_autograd=False, **options
    )


_FORGETS_ITS_WEIGHTS = defect(
    "without elements the result is int64, whatever the dtype of the weights",
    when=lambda x, *args, **kwargs: not x.numel(),
    match="is torch.int64 here",
    all_devices=True,
)
_COUNTS_IN_16_BITS = defect(
    "it counts in the input's dtype, so a bin stops at 256 in bfloat16 and at 2048 in float16",
    when=lambda x, *args, **kwargs: x.numel() > 2 / torch.finfo(x.dtype).eps,
    dtypes=[torch.float16, torch.bfloat16],
)

OPS = [
    _search("nonzero", np.argwhere, [*NUMBERS_AND_BOOL, torch.complex32], _argwhere_samples),
    _search(
        "argwhere",
        np.argwhere,
        [*NUMBERS_AND_BOOL, torch.complex32],
        _argwhere_samples,
        supports_out=False,
    ),
    _search(
        "nonzero_static",
        _nonzero_static,
        [*NUMBERS_AND_BOOL, torch.complex32],
        _nonzero_static_samples,
        error_inputs_func=errors(lambda make: [(SampleInput(make(3), size=-1), "non-negative")]),
    ),
    _search(
        "searchsorted",
        _searchsorted,
        REAL,
        _searchsorted_samples,
        error_inputs_func=_searchsorted_errors,
        verify=verify_exactly(_searchsorted),
    ),
    _search(
        "bucketize",
        _bucketize,
        REAL,
        _bucketize_samples,
        verify=verify_exactly(_bucketize),
        error_inputs_func=errors(lambda make: [((make(3), make(2, 2)), "1 dimension")]),
    ),
    _search(
        "bincount",
        _bincount,
        integral_types(),
        _bincount_samples,
        error_inputs_func=_bincount_errors,
        defects=[_FORGETS_ITS_WEIGHTS],
        supports_out=False,
    ),
    _search(
        "histc",
        _histc,
        FLOATS,
        _histc_samples,
        defects=[_COUNTS_IN_16_BITS],
        valid=_spans_a_range,
        error_inputs_func=errors(
            lambda make: [((make(3), 4, 2, 1), "max must be larger than min")]
        ),
    ),
    _search(
        "histogram",
        _histogram,
        floating_types(),
        _histogram_samples,
        valid=_spans_a_range,
        error_inputs_func=errors(lambda make: [((make(3), 0), "bins must be > 0")]),
    ),
    _search(
        "histogramdd",
        _histogramdd,
        floating_types(),
        _histogramdd_samples,
        valid=lambda x, *args, **kwargs: all(map(_spans_a_range, x.unbind(-1))),
        supports_out=False,
    ),
]
