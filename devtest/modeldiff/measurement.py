"""Measuring the difference between two tensors of one shape, a cache-sized block at a time.

``measure`` makes one pass over every pair. ``locate_errors`` makes a second, slower pass over a
pair that has diverged. The field names of their results are the keys of ``devtest diff --json``.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from devtest.compare import host
from devtest.compare.host import Array
from devtest.compare.mismatch import WrongElement, unravel
from devtest.compare.tolerance import is_inexact
from devtest.modeldiff.saved_values import Shape, TensorReader, windows
from devtest.numerics.error_models import MASK_FILL, find_mask_fill

_BLOCK_ELEMENTS = 2**16
_MIN_ROW_LENGTH = 64
_ROWS_PER_BATCH = 2**14
_SAFE_SUMS_OF_SQUARES = 1e-20, 1e36
"""In this range, a float32 sum of squares has neither overflowed nor underflowed."""
_MAX_PROFILED_DIM = 2**18
"""A longer dim is not searched for the worst slice, so that memory stays bounded."""


class BlockPair(NamedTuple):
    """The same elements of both tensors, as 2-D arrays of rows."""

    start: int
    """The position of the first element, in row-major order."""
    reference: Array
    candidate: Array

    def comparable(self, dtypes: tuple[torch.dtype, torch.dtype]) -> tuple[Array, Array, Array]:
        """Return both sides in 64 bits, and a mask of the elements that count. The rest are zero.

        NaNs and infinities do not count. Nor does the fill value of an attention mask, which is so
        large that it would hide every other error.
        """
        wide = np.result_type(self.reference, self.candidate, np.float64)
        x, y = self.reference.astype(wide), self.candidate.astype(wide)
        kept = np.isfinite(x) & np.isfinite(y)
        x[~kept] = y[~kept] = 0
        if (fill := find_mask_fill(x, y, dtypes)) is not None:
            x[fill] = y[fill] = 0
            kept &= ~fill
        return x, y, kept


def block_pairs(reference: TensorReader, candidate: TensorReader) -> Iterator[BlockPair]:
    """Yield both tensors in blocks. A row is the last dim, or several if that one is short."""
    start = 0
    for window in windows(reference.shape):
        width = 1
        for cut in reversed(window):
            if width < _MIN_ROW_LENGTH:
                width *= cut.stop - cut.start
        x, y = (host.view(side.read(window).reshape(-1, width)) for side in (reference, candidate))
        step = max(1, _BLOCK_ELEMENTS // width)
        for row in range(0, len(x), step):
            block = BlockPair(start, host.read(x[row : row + step]), host.read(y[row : row + step]))
            start += block.reference.size
            yield block


@dataclasses.dataclass(frozen=True)
class ErrorStats:
    """How far the candidate is from the reference. NaNs and infinities are only counted."""

    count: int
    """The number of elements that the errors are computed from."""
    scale: float
    """The root mean square of the reference."""
    error: float
    """The root mean square of the difference, relative to ``scale``."""
    gain: float
    """The least-squares fit of the candidate is ``1 + gain`` times the reference."""
    row_error: float
    """The largest ``error`` of one row, relative to its own size or the median row's if larger."""
    greatest: float
    """The largest absolute difference."""
    nans: int
    """The number of NaNs that are on one side only."""
    infinities: int
    """The number of infinities that the other side does not match."""
    masked: int
    """The number of elements left out because both sides hold an attention mask's fill value."""

    @property
    def has_numbers(self) -> bool:
        """Whether any finite value was compared."""
        return bool(self.count or self.masked)

    @property
    def is_zero(self) -> bool:
        return not (self.greatest or self.nans or self.infinities)

    def relative_to(self, scale: float) -> "ErrorStats":
        """Return the same errors, expressed relative to a larger scale."""
        ratio = self.scale / scale
        error, gain, row_error = self.error * ratio, self.gain * ratio**2, self.row_error * ratio
        return dataclasses.replace(self, scale=scale, error=error, gain=gain, row_error=row_error)


@np.errstate(all="ignore")
def measure(reference: TensorReader, candidate: TensorReader) -> ErrorStats:
    totals = _ErrorAccumulator((reference.dtype, candidate.dtype))
    for block in block_pairs(reference, candidate):
        if not totals.try_add_fast(block):
            totals.add_in_float64(block)
    return totals.result()


class _ErrorAccumulator:
    """Running totals over blocks. It keeps norms, since sums of squares can overflow float64."""

    def __init__(self, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
        self._dtypes = dtypes
        self._count = self._masked = self._nans = self._infinities = 0
        self._size = self._error = self._gain = self._greatest = 0.0
        self._rows: list[tuple[Array, Array]] = []
        """For each block of this batch: its rows' norms in the reference, and in the difference."""
        self._row_count, self._row_length = 0, 1
        self._worst_rows: list[tuple[float, float, int]] = []
        """For each finished batch: the error, size and length of its worst row."""

    def try_add_fast(self, block: BlockPair) -> bool:
        """Add a block in its own dtype, or return False if its values need float64."""
        _, x, y = block
        if x.dtype.kind != "f" or y.dtype.kind != "f":
            return False
        difference = y - x
        sizes, errors = np.vecdot(x, x), np.vecdot(difference, difference)
        size, error = float(sizes.sum()), float(errors.sum())
        low, high = _SAFE_SUMS_OF_SQUARES
        if not (low < size < high and error < high):
            return False
        if size > 0.99 * MASK_FILL**2 and x.min() <= MASK_FILL:
            return False
        gain = float(np.vecdot(difference, x).sum()) / size
        greatest = max(float(difference.max()), -float(difference.min()))
        if greatest and error < 1e-10 * low:
            return False
        self._add_totals(x.size, size**0.5, error**0.5, gain, greatest)
        self._add_rows(np.sqrt(sizes), np.sqrt(errors), x.shape[1])
        return True

    def add_in_float64(self, block: BlockPair) -> None:
        x, y, kept = block.comparable(self._dtypes)
        if not kept.all():
            first, second = block.reference[~kept], block.candidate[~kept]
            is_nan = np.isnan(first) | np.isnan(second)
            self._nans += int((np.isnan(first) != np.isnan(second)).sum())
            is_infinite = np.isinf(first) | np.isinf(second)
            self._infinities += int((is_infinite & ~is_nan & (first != second)).sum())
            self._masked += int((~is_nan & ~is_infinite).sum())
        difference = y - x
        if not any(map(is_inexact, self._dtypes)):  # Integers above 2**53 may round to one float.
            difference[(difference == 0) & (block.reference != block.candidate)] = 1
        (x, peak), (difference, greatest) = _normalize(x), _normalize(difference)
        sizes, errors = np.vecdot(x, x).real, np.vecdot(difference, difference).real
        size, error = float(sizes.sum()), float(errors.sum())
        gain = float(np.vecdot(x, difference).real.sum()) / size * greatest / peak if peak else 0.0
        self._add_totals(int(kept.sum()), peak * size**0.5, greatest * error**0.5, gain, greatest)
        self._add_rows(peak * np.sqrt(sizes), greatest * np.sqrt(errors), x.shape[1])

    def _add_totals(self, count: int, size: float, error: float, gain: float, most: float) -> None:
        self._count += count
        self._size, self._error = math.hypot(self._size, size), math.hypot(self._error, error)
        if size:
            self._gain += (gain - self._gain) * (size / self._size) ** 2
        self._greatest = max(self._greatest, most)

    def _add_rows(self, sizes: Array, errors: Array, length: int) -> None:
        self._rows.append((sizes, errors))
        self._row_count += len(sizes)
        if self._row_count >= _ROWS_PER_BATCH:
            self._finish_batch()
        self._row_length = length

    def _finish_batch(self) -> None:
        """Keep only the worst row. A small row may be cancellation, so use the median's size."""
        sizes, errors = self._rows[0]
        if len(self._rows) > 1:
            sizes, errors = map(np.concatenate, zip(*self._rows, strict=True))
        median = np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]
        sizes = np.maximum(sizes, max(median, sizes.max() / 100, np.finfo(sizes.dtype).tiny))
        worst = (errors / sizes).argmax()
        self._worst_rows.append((float(errors[worst]), float(sizes[worst]), self._row_length))
        self._rows, self._row_count = [], 0

    def result(self) -> ErrorStats:
        if self._rows:
            self._finish_batch()
        root = math.sqrt(self._count or 1)
        # Rounding error is absolute among subnormal numbers, so the scale has a floor.
        floor = max((torch.finfo(d).tiny for d in self._dtypes if is_inexact(d)), default=1 / root)
        scale = max(self._size / root, floor)
        row_errors = [
            error / max(size, max(scale / 20, floor) * math.sqrt(length))
            for error, size, length in self._worst_rows
        ]
        error, gain = self._error / root / scale, self._gain * (self._size / root / scale) ** 2
        row_error, left_out = (
            max(row_errors, default=0.0),
            (self._nans, self._infinities, self._masked),
        )
        return ErrorStats(self._count, scale, error, gain, row_error, self._greatest, *left_out)


def _normalize(values: Array) -> tuple[Array, float]:
    """Divide by the largest magnitude, and also return that."""
    peak = float(np.abs(values).max())
    return values / peak if peak else values, peak


class ValueStats(NamedTuple):
    """A summary of one tensor's finite values, or of their magnitudes if they are complex."""

    mean: float
    std: float
    min: float
    max: float
    nans: int
    infinities: int


class WorstSlice(NamedTuple):
    """The position in one dim at which the error is most concentrated."""

    dim: int
    position: int
    share: float
    """Its fraction of the total squared difference."""


class ErrorDetails(NamedTuple):
    reference: ValueStats
    candidate: ValueStats
    rel_diff: float
    """``calc_rel_diff`` of the finite values."""
    worst: WrongElement | None
    """The largest finite difference."""
    worst_slice: WorstSlice | None
    first_non_finite: WrongElement | None
    """The first NaN or infinity that the other side does not match."""


@np.errstate(all="ignore")
def locate_errors(
    reference: TensorReader, candidate: TensorReader, measured: ErrorStats
) -> ErrorDetails:
    """Summarize the values of a pair that has diverged, and find where they differ most."""
    shape = reference.shape
    x_values, y_values = _ValueAccumulator(), _ValueAccumulator()
    # For each dim, the squared difference at each position.
    profiles = {d: np.zeros(size) for d, size in enumerate(shape) if 1 < size <= _MAX_PROFILED_DIM}
    worst, greatest, non_finite, total = None, 0.0, None, 0.0
    for block in block_pairs(reference, candidate):
        start, x, y = block
        wide_x, wide_y, kept = block.comparable((reference.dtype, candidate.dtype))
        x_values.add(x)
        y_values.add(y)
        differs = x != y
        if non_finite is None and not kept.all():
            unmatched = differs & ~(np.isfinite(x) & np.isfinite(y)) & ~(np.isnan(x) & np.isnan(y))
            non_finite = _element_at_max(block, unmatched, shape) if unmatched.any() else None
        distances = np.abs(wide_y - wide_x)
        distances[(distances == 0) & differs & kept] = 1  # Integers that round to one float.
        if (peak := float(distances.max())) > greatest:
            worst, greatest = _element_at_max(block, distances, shape), peak
        if peak:
            weights = np.square(distances.ravel() / measured.greatest)
            total += float(weights.sum())
            _add_to_profiles(profiles, weights, start, shape)
    squared = measured.error * measured.error
    rel_diff = squared / (2 + 2 * measured.gain + squared) if squared < math.inf else 1.0
    part = _worst_slice(profiles, total)
    return ErrorDetails(x_values.result(), y_values.result(), rel_diff, worst, part, non_finite)


def _element_at_max(block: BlockPair, scores: Array, shape: Shape) -> WrongElement:
    position = int(scores.argmax())
    index = unravel(block.start + position, shape)
    return WrongElement(index, block.candidate.item(position), block.reference.item(position))


def _add_to_profiles(profiles: dict[int, Array], weights: Array, start: int, shape: Shape) -> None:
    """Add the weights of consecutive elements to their positions in each dim's profile."""
    for dim, profile in profiles.items():
        stride = math.prod(shape[dim + 1 :])
        runs = np.arange(start // stride, (start + len(weights) - 1) // stride + 1)
        sums = np.add.reduceat(weights, np.maximum(runs * stride - start, 0))
        profile += np.bincount(runs % len(profile), sums, len(profile))


def _worst_slice(profiles: dict[int, Array], total: float) -> WorstSlice | None:
    """Return the slice whose fraction of the error is furthest above an even split."""
    if not (profiles and 0 < total < math.inf):
        return None
    dim = max(profiles, key=lambda dim: profiles[dim].max() / total - 1 / len(profiles[dim]))
    return WorstSlice(dim, int(profiles[dim].argmax()), float(profiles[dim].max() / total))


class _ValueAccumulator:
    """A running mean, variance and range. The variance uses Chan's pairwise update."""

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

    def result(self) -> ValueStats:
        if not self._count:
            return ValueStats(math.nan, math.nan, math.nan, math.nan, self._nans, self._infinities)
        std = math.sqrt(self._squares / self._count)
        return ValueStats(self._mean, std, self._min, self._max, self._nans, self._infinities)
