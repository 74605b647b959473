"""A closer look at a pair that has diverged: what its values are like, and where they differ."""

import math
from typing import NamedTuple

import numpy as np

from devtest.compare.host import Array
from devtest.compare.mismatch import Index, WrongElement, unravel
from devtest.modeldiff.blocks import Block, blocks, cleaned
from devtest.modeldiff.measuring import Measurement
from devtest.modeldiff.sources import Shape, Source

_LONGEST_DIM = 2**18
"""A longer dim is not searched for a worst slice, so that memory stays bounded."""


class Statistics(NamedTuple):
    """The first four are of the finite values, or of their magnitudes if they are complex."""

    mean: float
    std: float
    min: float
    max: float
    nans: int
    infinities: int


class Slice(NamedTuple):
    """The elements at one position of one dim."""

    dim: int
    position: int
    share: float
    """Its part of the squared difference."""


class Details(NamedTuple):
    reference: Statistics
    candidate: Statistics
    rel_diff: float
    """``calc_rel_diff`` of the finite values."""
    worst: WrongElement | None
    """The greatest finite difference."""
    worst_slice: Slice | None
    first_non_finite: WrongElement | None
    """The first NaN or infinity that the other side does not match."""


@np.errstate(all="ignore")
def examine(reference: Source, candidate: Source, measured: Measurement) -> Details:
    shape = reference.shape
    moments = _Moments(), _Moments()
    profiles = {dim: np.zeros(size) for dim, size in enumerate(shape) if 1 < size <= _LONGEST_DIM}
    worst, greatest, non_finite, total = None, 0.0, None, 0.0
    for block in blocks(reference, candidate):
        x, y, kept = cleaned(block, (reference.dtype, candidate.dtype))
        moments[0].add(block.reference)
        moments[1].add(block.candidate)
        differs = block.reference != block.candidate
        if non_finite is None and not kept.all():
            is_finite = np.isfinite(block.reference) & np.isfinite(block.candidate)
            unmatched = differs & ~is_finite & ~(np.isnan(block[1]) & np.isnan(block[2]))
            non_finite = _element(block, unmatched, shape) if unmatched.any() else None
        distances = np.abs(y - x)
        distances[(distances == 0) & differs & kept] = 1  # Integers that float64 cannot part.
        if (peak := float(distances.max())) > greatest:
            worst, greatest = _element(block, distances, shape), peak
        if peak:
            weights = np.square(distances.ravel() / measured.greatest)
            total += float(weights.sum())
            _add_to_profiles(profiles, weights, block.start, shape)
    squared = measured.error * measured.error
    rel_diff = squared / (2 + 2 * measured.gain + squared) if squared < math.inf else 1.0
    first, second = (side.statistics() for side in moments)
    return Details(first, second, rel_diff, worst, _worst_slice(profiles, total), non_finite)


def _element(block: Block, scores: Array, shape: Shape) -> WrongElement:
    position = int(scores.argmax())
    at: Index = unravel(block.start + position, shape)
    return WrongElement(at, block.candidate.item(position), block.reference.item(position))


def _add_to_profiles(profiles: dict[int, Array], weights: Array, start: int, shape: Shape) -> None:
    """Add the weights of consecutive elements to the positions that they have in each dim."""
    for dim, profile in profiles.items():
        stride = math.prod(shape[dim + 1 :])
        runs = np.arange(start // stride, (start + len(weights) - 1) // stride + 1)
        sums = np.add.reduceat(weights, np.maximum(runs * stride - start, 0))
        profile += np.bincount(runs % len(profile), sums, len(profile))


def _worst_slice(profiles: dict[int, Array], total: float) -> Slice | None:
    """Return the slice whose part of the error is furthest beyond an even part."""
    if not (profiles and 0 < total < math.inf):
        return None
    dim = max(profiles, key=lambda dim: profiles[dim].max() / total - 1 / len(profiles[dim]))
    return Slice(dim, int(profiles[dim].argmax()), float(profiles[dim].max() / total))


class _Moments:
    def __init__(self) -> None:
        self._count = self._nans = self._infinities = 0
        self._mean = self._squares = 0.0
        self._min, self._max = math.inf, -math.inf

    def add(self, block: Array) -> None:
        values = (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
        if not (is_finite := np.isfinite(values)).all():
            self._nans += int(np.isnan(values).sum())
            self._infinities += int(np.isinf(values).sum())
            values = values[is_finite]
        if values.size:
            before, self._count = self._count, self._count + values.size
            shift, weight = float(values.mean()) - self._mean, values.size / self._count
            self._mean += shift * weight
            self._squares += float(values.var()) * values.size + shift * shift * before * weight
            self._min = min(self._min, float(values.min()))
            self._max = max(self._max, float(values.max()))

    def statistics(self) -> Statistics:
        if not self._count:
            return Statistics(math.nan, math.nan, math.nan, math.nan, self._nans, self._infinities)
        std = math.sqrt(self._squares / self._count)
        return Statistics(self._mean, std, self._min, self._max, self._nans, self._infinities)
