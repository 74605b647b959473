"""How far one tensor is from another, in one pass over both."""

import dataclasses
import math

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.modeldiff.blocks import MASK_FILL, Block, blocks, cleaned
from devtest.modeldiff.sources import Source

_SAFE_SQUARES = 1e-20, 1e36
"""Sums of squares between these have lost nothing to float32's range."""
_ROWS_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True)
class Measurement:
    """NaNs and infinities are counted apart, and are no part of the other figures."""

    count: int
    """How many elements the figures are about."""
    scale: float
    """The root mean square of the reference."""
    error: float
    """The root mean square of the difference, as a share of ``scale``."""
    gain: float
    """The candidate is closest to ``1 + gain`` times the reference."""
    row_error: float
    """The greatest ``error`` of a row, taken as a share of the usual row if that is larger."""
    greatest: float
    """The greatest absolute difference."""
    nans: int
    """How many NaNs are on one side only."""
    infinities: int
    """How many infinities the other side does not match."""
    masked: int
    """How many elements agree as a mask's fill, and so are no part of ``count``."""

    @property
    def has_numbers(self) -> bool:
        """Whether any finite value was compared."""
        return bool(self.count or self.masked)

    @property
    def is_zero(self) -> bool:
        return not (self.greatest or self.nans or self.infinities)

    def against(self, scale: float) -> "Measurement":
        """Return the figures as shares of a larger scale."""
        ratio = self.scale / scale
        return dataclasses.replace(
            self,
            scale=scale,
            error=self.error * ratio,
            gain=self.gain * ratio**2,
            row_error=self.row_error * ratio,
        )


def measure(reference: Source, candidate: Source) -> Measurement:
    """Measure two sources of one shape."""
    sums = _Sums((reference.dtype, candidate.dtype))
    with np.errstate(all="ignore"):
        for block in blocks(reference, candidate):
            if not sums.add_quickly(block):
                sums.add_carefully(block)
        return sums.total()


class _Sums:
    """Norms are kept in place of sums of squares, which could leave even float64's range."""

    def __init__(self, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
        self._dtypes = dtypes
        self._count = self._masked = self._nans = self._infinities = 0
        self._size = self._error = self._gain = self._greatest = 0.0
        self._rows: list[tuple[Array, Array]] = []
        self._row_count = 0
        self._worst_rows: list[tuple[float, float, int]] = []
        self._width = 1

    def add_quickly(self, block: Block) -> bool:
        """Work in the block's own dtype, or return False if its values do not allow that."""
        _, x, y = block
        if x.dtype.kind != "f" or y.dtype.kind != "f":
            return False
        difference = y - x
        sizes, errors = np.vecdot(x, x), np.vecdot(difference, difference)
        size, error = float(sizes.sum()), float(errors.sum())
        low, high = _SAFE_SQUARES
        if not (low < size < high and error < high):
            return False
        if size > 0.99 * MASK_FILL**2 and x.min() <= MASK_FILL:
            return False
        along = float(np.vecdot(difference, x).sum())
        greatest = max(float(difference.max()), -float(difference.min()))
        if greatest and error < 1e-10 * low:
            return False
        self._count += x.size
        self._add(np.sqrt(sizes), np.sqrt(errors), (size**0.5, error**0.5), along / size, greatest)
        self._width = x.shape[1]
        return True

    def add_carefully(self, block: Block) -> None:
        x, y, kept = cleaned(block, self._dtypes)
        self._count += int(kept.sum())
        if not kept.all():
            first, second = block.reference[~kept], block.candidate[~kept]
            is_nan = np.isnan(first) | np.isnan(second)
            self._nans += int((np.isnan(first) != np.isnan(second)).sum())
            is_infinite = np.isinf(first) | np.isinf(second)
            self._infinities += int((is_infinite & ~is_nan & (first != second)).sum())
            self._masked += int((~is_nan & ~is_infinite).sum())
        difference = y - x
        if not any(map(is_inexact, self._dtypes)):  # Beyond 2**53, float64 hides a difference.
            difference[(difference == 0) & (block.reference != block.candidate)] = 1
        (x, peak), (difference, greatest) = _normalised(x), _normalised(difference)
        sizes, errors = np.vecdot(x, x).real, np.vecdot(difference, difference).real
        size, error = float(sizes.sum()), float(errors.sum())
        gain = float(np.vecdot(x, difference).real.sum()) / size * greatest / peak if peak else 0.0
        norms = peak * size**0.5, greatest * error**0.5
        self._add(peak * np.sqrt(sizes), greatest * np.sqrt(errors), norms, gain, greatest)
        self._width = x.shape[1]

    def _add(
        self, sizes: Array, errors: Array, norms: tuple[float, float], gain: float, greatest: float
    ) -> None:
        self._size = math.hypot(self._size, norms[0])
        self._error = math.hypot(self._error, norms[1])
        if norms[0]:
            self._gain += (gain - self._gain) * (norms[0] / self._size) ** 2
        self._greatest = max(self._greatest, greatest)
        self._rows.append((sizes, errors))
        self._row_count += len(sizes)
        if self._row_count >= _ROWS_AT_ONCE:
            self._keep_worst_row()

    def _keep_worst_row(self) -> None:
        """A row that is smaller than most may have cancelled, so it counts as one of them."""
        sizes, errors = self._rows[0]
        if len(self._rows) > 1:
            sizes, errors = map(np.concatenate, zip(*self._rows, strict=True))
        usual = np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]
        sizes = np.maximum(sizes, max(usual, sizes.max() / 100, np.finfo(sizes.dtype).tiny))
        worst = (errors / sizes).argmax()
        self._worst_rows.append((float(errors[worst]), float(sizes[worst]), self._width))
        self._rows, self._row_count = [], 0

    def total(self) -> Measurement:
        if self._rows:
            self._keep_worst_row()
        root = math.sqrt(self._count or 1)
        # Below its normal numbers, a dtype's error is absolute.
        least = max((torch.finfo(d).tiny for d in self._dtypes if is_inexact(d)), default=1 / root)
        scale = max(self._size / root, least)
        rows = [
            error / max(size, max(scale / 20, least) * math.sqrt(width))
            for error, size, width in self._worst_rows
        ]
        return Measurement(
            self._count,
            scale,
            self._error / root / scale,
            self._gain * (self._size / root / scale) ** 2,
            max(rows, default=0.0),
            self._greatest,
            self._nans,
            self._infinities,
            self._masked,
        )


def _normalised(values: Array) -> tuple[Array, float]:
    peak = float(np.abs(values).max())
    return values / peak if peak else values, peak
