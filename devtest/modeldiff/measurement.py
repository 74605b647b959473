"""Measuring the difference between two tensors of one shape, a cache-sized block at a time.

``measure`` makes one pass over every pair. ``locate_errors`` makes a second, slower pass over a
pair that has diverged. The field names of their results are the keys of ``devtest diff --json``.

The file ends with four public helpers, which have the names that SGLang's dump comparator uses.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from devtest.compare import host
from devtest.compare.host import Array
from devtest.compare.mismatch import Index, WrongElement, unravel
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff.saved_values import Shape, TensorReader, extra_leading_ones, windows
from devtest.numerics.error_models import MAX_MASK_FILL, find_mask_fill

TensorPair = tuple[TensorReader, TensorReader]
"""The reference and the candidate, which have the same shape."""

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
        """Return both sides in 64 bits, and a mask of the elements to compare.

        The other elements are set to zero. They are NaNs, infinities, and the fill value of an
        attention mask, which is so large that it would hide every other error.
        """
        wide = np.result_type(self.reference, self.candidate, np.float64)
        x, y = self.reference.astype(wide), self.candidate.astype(wide)
        kept = np.isfinite(x) & np.isfinite(y)
        x[~kept] = y[~kept] = 0
        if (fill := find_mask_fill(x, y, dtypes)) is not None:
            x[fill] = y[fill] = 0
            kept &= ~fill
        return x, y, kept


def block_pairs(pair: TensorPair) -> Iterator[BlockPair]:
    """Yield both tensors in blocks. A row is the last dim, or several if that one is short."""
    start = 0
    for window in windows(pair[0].shape):
        width = 1
        for cut in reversed(window):
            if width < _MIN_ROW_LENGTH:
                width *= cut.stop - cut.start
        x, y = (host.view(side.read(window).reshape(-1, width)) for side in pair)
        step = max(1, _BLOCK_ELEMENTS // width)
        for row in range(0, len(x), step):
            block = BlockPair(start, host.read(x[row : row + step]), host.read(y[row : row + step]))
            start += block.reference.size
            yield block


class ErrorStats(NamedTuple):
    """How far the candidate is from the reference. NaNs and infinities are only counted."""

    count: int  # type: ignore[assignment]  # It hides tuple.count.
    """The number of elements that the errors are computed from."""
    scale: float
    """The root mean square of the reference."""
    error: float
    """The root mean square of the difference, relative to ``scale``."""
    gain: float
    """The systematic scale error, from a least-squares fit: 0.01 means 1% too large."""
    row_error: float
    """The largest error of one row, relative to the larger of its norm and the median row's."""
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

    def relative_to(self, scale: float) -> "ErrorStats":
        """Return the same errors, expressed relative to a larger scale."""
        ratio = self.scale / scale
        error, gain, row_error = self.error * ratio, self.gain * ratio**2, self.row_error * ratio
        return self._replace(scale=scale, error=error, gain=gain, row_error=row_error)


@np.errstate(all="ignore")
def measure(pair: TensorPair) -> ErrorStats:
    """Return the candidate's error, reading each tensor once."""
    totals = _ErrorAccumulator((pair[0].dtype, pair[1].dtype))
    for block in block_pairs(pair):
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
        """For the worst row of each finished batch: the error's norm, its norm, and its length."""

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
        if size > 0.99 * MAX_MASK_FILL**2 and x.min() <= MAX_MASK_FILL:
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

    def _add_totals(self, count: int, size: float, error: float, gain: float, peak: float) -> None:
        self._count += count
        self._size, self._error = math.hypot(self._size, size), math.hypot(self._error, error)
        if size:
            self._gain += (gain - self._gain) * (size / self._size) ** 2
        self._greatest = max(self._greatest, peak)

    def _add_rows(self, sizes: Array, errors: Array, length: int) -> None:
        self._rows.append((sizes, errors))
        self._row_count += len(sizes)
        if self._row_count >= _ROWS_PER_BATCH:
            self._finish_batch()
        self._row_length = length

    def _finish_batch(self) -> None:
        """Keep only the batch's worst row.

        A row can be small because its terms cancelled, while its rounding error is not. So its
        error is taken relative to at least the median row.
        """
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
        row_error = max(row_errors, default=0.0)
        left_out = self._nans, self._infinities, self._masked
        return ErrorStats(self._count, scale, error, gain, row_error, self._greatest, *left_out)


def _normalize(values: Array) -> tuple[Array, float]:
    """Return the values divided by their largest magnitude, and that magnitude."""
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
    """What the report says about the first tensor that diverges, beyond its ``ErrorStats``."""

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
def locate_errors(pair: TensorPair, measured: ErrorStats) -> ErrorDetails:
    """Summarize the values of a pair that has diverged, and find where they differ most."""
    shape, dtypes = pair[0].shape, (pair[0].dtype, pair[1].dtype)
    x_values, y_values = _ValueAccumulator(), _ValueAccumulator()
    # For each dim, the squared difference at each position.
    profiles = {d: np.zeros(size) for d, size in enumerate(shape) if 1 < size <= _MAX_PROFILED_DIM}
    worst, greatest, non_finite, total = None, 0.0, None, 0.0
    for block in block_pairs(pair):
        start, x, y = block
        wide_x, wide_y, kept = block.comparable(dtypes)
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


# Public helpers


def calc_rel_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return ``sum((x - y)**2) / sum(x*x + y*y)``, as a float64 scalar on the CPU.

    The result is 0 for equal tensors, even if they are all zeros, 1 for orthogonal ones and 2 for
    opposite ones. Matching infinities are left out, and any other non-finite value makes it NaN.
    It squares the error, so it hides small ones: a uniform error of 4% gives less than 0.001.

    Args:
        x: A tensor, on any device.
        y: A tensor of the same shape.

    Raises:
        UsageError: If the shapes differ.

    >>> calc_rel_diff(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0])).item()
    1.0
    """
    if x.shape != y.shape:
        raise UsageError(
            f"calc_rel_diff needs one shape, but got {tuple(x.shape)} and {tuple(y.shape)}. "
            "try_unify_shape removes leading ones."
        )
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    pair = torch.stack([side.detach().cpu().to(wide) for side in (x, y)])
    pair = pair.masked_fill(pair[0].isinf() & (pair[0] == pair[1]), 0)
    if not pair.any():
        return pair.real.new_zeros(())
    # Scale the values so that their squares cannot overflow. A power of two adds no error.
    pair = pair / math.ldexp(0.5, math.frexp(pair.abs().max().item())[1])
    return (pair[0] - pair[1]).abs().square().sum() / pair.abs().square().sum()


def argmax_coord(x: torch.Tensor) -> Index:
    """Return the index of the largest element, or of the first of several. NaN counts as largest.

    Args:
        x: A tensor that is not empty.

    >>> argmax_coord(torch.tensor([[0, 1], [7, 2]]))
    (1, 0)
    """
    if not x.numel():
        raise UsageError(f"A tensor of shape {tuple(x.shape)} has no greatest element.")
    return unravel(int((x.float() if x.element_size() == 1 else x).argmax()), x.shape)


def try_unify_shape(x: torch.Tensor, target_shape: Sequence[int]) -> torch.Tensor:
    """Drop leading dims of size 1 if that gives the target shape. Otherwise return ``x`` itself.

    Args:
        x: The tensor to reshape.
        target_shape: The shape that it should have.
    """
    extra = extra_leading_ones(x.shape, target_shape)
    return x[(0,) * extra] if extra else x


def compute_smaller_dtype(dtype_a: torch.dtype, dtype_b: torch.dtype) -> torch.dtype | None:
    """Return the one of two dtypes that has fewer bits.

    Args:
        dtype_a: A floating or complex dtype.
        dtype_b: A dtype of the same kind.

    Returns:
        The narrower dtype. It is None if they are not both floating or both complex, or if they
        have the same width, as float16 and bfloat16 do.
    """
    pair = (dtype_a, dtype_b)
    if not (all(d.is_floating_point for d in pair) or all(d.is_complex for d in pair)):
        return None
    return None if _bits(dtype_a) == _bits(dtype_b) else min(pair, key=_bits)


def _bits(dtype: torch.dtype) -> int:
    return 4 if dtype is torch.float4_e2m1fn_x2 else 8 * dtype.itemsize
