"""Pooling to a given output size."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.pooling import max_with_index, pooling, spatial_shape
from devtest.opdb.nn.sliding_window import per_dim
from devtest.opdb.shorthand import Make, errors
from devtest.opinfo.sample_input import SampleInput


def _bins(length: int, count: int) -> tuple[Any, Any]:
    """Return each bin's indices, padded by repeating the last one, and a mask of the real ones."""
    require(count > 0)
    number = np.arange(count)[:, np.newaxis]
    starts, ends = number * length // count, -(-(number + 1) * length // count)
    index = starts + np.arange((ends - starts).max())
    return np.minimum(index, ends - 1), index < ends


def _flat_windows(shape: Sequence[int], rows: Sequence[Any]) -> Any:
    """Combine each dim's window indices into flat indices of shape ``(*positions, taps)``."""
    crossed = functools.reduce(
        np.add.outer,
        (index * np.prod(shape[dim + 1 :], dtype=int) for dim, index in enumerate(rows)),
    )
    crossed = crossed.transpose(*range(0, crossed.ndim, 2), *range(1, crossed.ndim, 2))
    return crossed.reshape(*crossed.shape[: len(shape)], -1)


def _counts(rank: int, x: Any, output_size: Any) -> list[int]:
    pairs = zip(spatial_shape(rank, x), per_dim(output_size, rank), strict=True)
    return [length if count is None else count for length, count in pairs]


def adaptive_avg_pool(rank: int, x: Any, output_size: Any) -> Any:
    for axis, count in enumerate(_counts(rank, x, output_size), -rank):
        index, is_inside = _bins(x.shape[axis], count)
        x = np.moveaxis(np.moveaxis(x, axis, -1)[..., index].mean(-1, where=is_inside), -1, axis)
    return x


def _adaptive_max_pool(rank: int, x: Any, output_size: Any, return_indices: bool = False) -> Any:
    shape, counts = spatial_shape(rank, x), _counts(rank, x, output_size)
    rows = [_bins(length, count)[0] for length, count in zip(shape, counts, strict=True)]
    found = max_with_index(x, _flat_windows(shape, rows), rank)
    return found if return_indices else found[0]


def _fractional_max_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    output_size: Any,
    return_indices: bool,
    _random_samples: Any,
) -> Any:
    shape, size, counts = (
        spatial_shape(rank, x),
        per_dim(kernel_size, rank),
        per_dim(output_size, rank),
    )
    draws = _random_samples
    require(draws.shape == (*x.shape[:2], rank) and ((draws >= 0) & (draws < 1)).all())
    require(min(*size, *counts) > 0 and all(counts + size - 1 + (rank == 3) <= shape))
    values, indices = (np.empty((*x.shape[:2], *counts), dtype) for dtype in (x.dtype, int))
    for plane in np.ndindex(x.shape[:2]):
        # In 2-D, torch uses the first random sample for the width.
        own = draws[plane][:: -1 if rank == 2 else 1]
        rows = list(map(_fractional_windows, shape, size, counts, own))
        values[plane], indices[plane] = max_with_index(x[plane], _flat_windows(shape, rows), rank)
    return (values, indices) if return_indices else values


def _fractional_windows(length: int, size: int, count: int, draw: float) -> Any:
    """Space windows by the pseudorandom sequence of Graham's "Fractional Max-Pooling"."""
    steps = np.floor((np.arange(count) + draw) * (length - size) / max(count - 1, 1)).astype(int)
    return np.append(steps[:-1] - steps[0], length - size)[:, np.newaxis] + np.arange(size)


def _has_exact_starts(x: Any, kernel_size: Any, output_size: Any, **settings: Any) -> bool:
    """Reject inputs whose windows would start elsewhere if computed in the input's dtype."""

    def starts(draws: Any) -> list[Any]:
        sizes = zip(x.shape[2:], kernel_size, output_size, strict=True)
        return [
            (
                (draws[..., None] + torch.arange(n))
                * (draws.new_tensor(length - size) / max(n - 1, 1))
            )
            .long()
            .tolist()
            for length, size, n in sizes
        ]

    draws = settings["_random_samples"]
    return starts(draws) == starts(draws.double())


def _avg_samples(rank: int, make: Make) -> Iterator[Any]:
    yield make(2, 4, *(5, 7, 8)[-rank:]), (2, 5, 3)[-rank:]
    yield make(2, *(4, 6, 3)[-rank:]), (2, None, 5)[-rank:]
    yield make(2, 3, *(4, 5, 6)[-rank:]), 1


def _max_samples(rank: int, make: Make) -> Iterator[Any]:
    for number, (x, size) in enumerate(_avg_samples(rank, make)):
        yield x, size, number < 2


def _fractional_samples(rank: int, make: Make) -> Iterator[Any]:
    yield SampleInput(
        make(1, 4, *(6, 8, 9)[-rank:]),
        (2, 3, 2)[-rank:],
        output_size=(3, 3, 5)[-rank:],
        return_indices=True,
        _random_samples=make.constant.of(make.index(8, 1, 4, rank) / 8),
    )


def _is_of_modest_size(x: Any, output_size: Any, *rest: Any) -> bool:
    return all(count is None or count < 2**8 for count in np.ravel(output_size))


@errors
def _errors(make: Make) -> Iterator[Any]:
    yield (make(1, 2, 2, 2, 2, 2), 2), "[Ee]xpected"


OPS = [
    *(
        pooling(name, rank, ref, inputs, error_inputs_func=_errors, valid=_is_of_modest_size)
        for name, ref, inputs in (
            ("adaptive_avg_pool", adaptive_avg_pool, _avg_samples),
            ("adaptive_max_pool", _adaptive_max_pool, _max_samples),
        )
        for rank in (1, 2, 3)
    ),
    *(
        pooling(
            "fractional_max_pool",
            n,
            _fractional_max_pool,
            _fractional_samples,
            valid=_has_exact_starts,
        )
        for n in (2, 3)
    ),
]
