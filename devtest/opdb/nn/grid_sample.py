"""Sampling an image at the points of a grid, and making such grids."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import BACKWARD_ONLY, functional, layer
from devtest.opdb.nn.interpolation import cubic, tent
from devtest.opdb.shorthand import Make, defect, errors, samples

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


def _pad_coordinate(place: Any, length: int, padding: str, align_corners: bool) -> Any:
    if padding == "reflection":
        start, span = (0, max(length - 1, 1)) if align_corners else (-0.5, length)
        place = start + span - np.abs((place - start) % (2 * span) - span)
    return place if padding == "zeros" else np.clip(place, 0, length - 1)


def _taps(
    coordinate: Any, length: int, mode: str, padding: str, align_corners: bool
) -> Iterator[tuple[Any, Any]]:
    """Yield the index and the weight of each pixel that contributes to a point, along one dim."""
    inside = functools.partial(
        _pad_coordinate, length=length, padding=padding, align_corners=align_corners
    )
    place = (coordinate * (length - align_corners) + length - 1) / 2
    if mode == "nearest":
        taps = [(np.rint(inside(place)), 1)]
    elif mode == "bilinear":
        place = inside(place)
        taps = [(near := np.floor(place) + n, tent(near - place)) for n in (0, 1)]
    else:
        taps = [(inside(near := np.floor(place) + n), cubic(near - place)) for n in (-1, 0, 1, 2)]
    for index, weight in taps:
        yield index.clip(0, length - 1).astype(int), weight * ((index >= 0) & (index < length))


def _grid_sample(
    x: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Any:
    rank = x.ndim - 2
    require(rank in (2, 3) and all(x.shape[2:]) and (rank, mode) != (3, "bicubic"))
    require(grid.ndim == x.ndim and (len(grid), grid.shape[-1]) == (len(x), rank))
    require(np.isfinite(grid).all())
    image, batch = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * rank)
    along_dims = (
        _taps(grid[..., -1 - dim], length, mode, padding_mode, align_corners)
        for dim, length in enumerate(x.shape[2:])
    )
    total = np.zeros((*grid.shape[:-1], x.shape[1]))
    for corner in itertools.product(*along_dims):
        indices, weights = zip(*corner, strict=True)
        total += np.expand_dims(math.prod(weights), -1) * image[batch, *indices]
    return np.moveaxis(total, -1, 1)


def _grid_sampler(
    rank: int, x: Any, grid: Any, mode: int, padding: int, align_corners: bool
) -> Any:
    require(x.ndim == rank + 2 and min(mode, padding) >= 0)
    return _grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)


def _affine_grid(theta: Any, size: Sequence[int], align_corners: bool) -> Any:
    rank = len(size) - 2
    require(theta.shape == (size[0], rank, rank + 1) and min(size) > 0)
    ticks = ((2 * np.arange(n) + 1 - n) / max(n - align_corners, 1) for n in size[2:])
    points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("nij,...j->n...i", theta, points)


def _is_off_center(x: Any, grid: Any, *rest: Any) -> bool:
    """Reject tiny coordinates, which round to the center, where two pixels may be equally near."""
    return not ((grid != 0) & (grid + 1 == 1)).any()


def _operands(make: Make, rank: int) -> tuple[Any, Any]:
    grid = make(1, *(2, 4, 7)[-rank:], rank, low=-1.4, high=1.4)
    grid.masked_fill_(grid + 1 == 1, 0.25)  # So that it is valid at any seed.
    return make(1, 3, *(4, 5, 6)[-rank:]), grid


@samples
def _grid_samples(make: Make) -> Iterator[Any]:
    yield *_operands(make, 2), "bilinear", "zeros", False
    yield *_operands(make, 2), "bicubic", "reflection", True
    yield *_operands(make, 3), "nearest", "border", False


def _sampler_samples(rank: int, make: Make) -> Iterator[Any]:
    yield *_operands(make, rank), 0, 2, False
    yield *_operands(make, rank), 2 if rank == 2 else 1, 0, True


@errors
def _grid_errors(make: Make) -> Iterator[Any]:
    yield (make(1, 1, 2, 2), make(1, 2, 2, 3)), "size 2 in last dimension"
    yield (*_operands(make, 2), "cubic"), "expected mode to be", ValueError


_SAMPLING: dict[str, Any] = {
    "valid": _is_off_center,
    "defects": [
        defect(
            "in 16 bits, positions and weights are computed in 16 bits too",
            dtypes=[torch.float16, torch.bfloat16],
            match="is wrong",
        )
    ],
    **BACKWARD_ONLY,
}

OPS = [
    functional(
        "grid_sample",
        _grid_sample,
        _grid_samples,
        error_inputs_func=_grid_errors,
        **_SAMPLING,
    ),
    *(
        layer(
            f"grid_sampler_{rank}d",
            functools.partial(_grid_sampler, rank),
            samples(functools.partial(_sampler_samples, rank)),
            **_SAMPLING,
        )
        for rank in (2, 3)
    ),
    functional(
        "affine_grid",
        _affine_grid,
        samples(
            lambda make: [
                (make(4, 2, 3), (4, 1, 5, 7), False),
                (make(2, 3, 4), (2, 1, 5, 6, 7), True),
            ]
        ),
        error_inputs_func=errors(
            lambda make: [((make(1, 2, 2), (1, 1, 2, 2), False), "shape Nx2x3", ValueError)]
        ),
    ),
]
