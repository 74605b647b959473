"""Finding the wrong elements of two dense tensors or arrays of one shape, on the host.

The larger the inputs, the more cheap tests come before NumPy judges a block.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from devtest.compare import host
from devtest.compare.blocks import is_row_major, paired_blocks
from devtest.compare.fast_path import same_bytes, surely_close_on_cpu
from devtest.compare.host import Array, Dense
from devtest.compare.mismatch import Index, MismatchSummary, WrongElement, compare_each, unravel
from devtest.compare.tolerance import (
    EXACT_IN_FLOAT64,
    NanRule,
    Number,
    Tolerance,
    is_close,
    is_inexact,
)

_TINY = 8
"""Up to this many elements, Python's own numbers are the quickest."""
SMALL = 2**12
"""Up to this many, a call costs more than a pass, so no pass is spent on a guess."""
_BLOCK = 2**16
"""Two inputs of this many 4-byte elements, and NumPy's temporaries, stay in one core's cache."""
_SPAN = 2**18
"""Likewise for torch, which shares a pass between the cores."""
_STRETCH = 2**23
"""A test for equal memory has no temporaries. This bounds only what a difference wastes."""
_MANY = 64

Search = Callable[[Any, Any, int], MismatchSummary | None]


def find_mismatches(
    actual: Dense, expected: Dense, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Summarise the elements that are not close, or return None if all are."""
    shape = actual.shape
    size = math.prod(shape)
    if size > SMALL:
        return _Search(tolerance, nan).run(actual, expected, size)
    if size > _TINY:
        return compare_block(host.read(actual), host.read(expected), tolerance, nan)
    entries = zip(range(size), _numbers(actual, size), _numbers(expected, size), strict=False)
    return compare_each(entries, shape, tolerance, nan)


def _numbers(values: Dense, size: int) -> list[Number]:
    if size == 1:
        return [values.item()]
    if not isinstance(values, np.ndarray) and values.is_quantized:
        values = values.dequantize()
    numbers: list[Number] = (values if values.ndim == 1 else values.flatten()).tolist()
    return numbers


class _Search:
    """Narrows large inputs down, through ever smaller blocks, to those that need judging."""

    def __init__(self, tolerance: Tolerance, nan: NanRule) -> None:
        self._tolerance, self._nan = tolerance, nan
        self._hopeful = True
        """False while many elements are wrong, when the cheap tests would only be wasted."""

    def run(self, x: Any, y: Any, size: int) -> MismatchSummary | None:
        if x.dtype is y.dtype and _is_on_cpu(x) and _is_on_cpu(y) and _torch_pays(x.dtype, size):
            return _each_block(x, y, size, _STRETCH, self._in_stretch)
        return self._with_numpy(x, y, size)

    def _in_stretch(self, x: torch.Tensor, y: torch.Tensor, size: int) -> MismatchSummary | None:
        equal_bits_match = self._nan or not is_inexact(x.dtype)
        if self._hopeful and equal_bits_match and same_bytes(x, y):
            return None
        return _each_block(x, y, size, _SPAN, self._in_span)

    def _in_span(self, x: torch.Tensor, y: torch.Tensor, size: int) -> MismatchSummary | None:
        if self._hopeful:
            if is_inexact(x.dtype) and not self._tolerance.is_exact:
                if surely_close_on_cpu(x, y, self._tolerance):
                    return None
            elif not y.is_contiguous() and not is_inexact(x.dtype) and torch.equal(x, y):
                return None
        return self._with_numpy(x, y, size)

    def _with_numpy(self, x: Dense, y: Dense, size: int) -> MismatchSummary | None:
        if size > _BLOCK:  # An array is quicker to slice.
            x, y = host.view(x), host.view(y)
        return _each_block(x, y, size, _BLOCK, self._in_block)

    def _in_block(self, x: Dense, y: Dense, size: int) -> MismatchSummary | None:
        by_bits = self._hopeful and self._nan and x.dtype is y.dtype
        first, second = (host.bit_patterns(x), host.bit_patterns(y)) if by_bits else (None, None)
        if first is not None and second is not None:
            if arrays_equal(host.read(first), host.read(second)):
                return None
            x, y = host.read(x), host.read(y)
        else:
            x, y = host.read(x), host.read(y)
            if self._hopeful and x.dtype is y.dtype and arrays_equal(x, y):
                return None
        found = compare_block(x, y, self._tolerance, self._nan)
        self._hopeful = found is None or found.wrong < _MANY
        return found


def _torch_pays(dtype: torch.dtype, size: int) -> bool:
    """It does so soonest for 16-bit floats, which it would have to widen for NumPy anyway."""
    return size > (_BLOCK // 2 if dtype.is_floating_point and dtype.itemsize == 2 else 2 * _BLOCK)


def _is_on_cpu(values: Dense) -> bool:
    return isinstance(values, torch.Tensor) and values.is_cpu and not values.is_quantized


def _each_block(
    x: Dense, y: Dense, size: int, limit: int, search: Search
) -> MismatchSummary | None:
    """Search each block of at most ``limit`` elements, and merge what is found."""
    if size <= limit and is_row_major(x):
        return search(x, y, size)
    total = None
    for first, second, place in paired_blocks(x, y, limit):
        if found := search(first, second, math.prod(first.shape)):
            total = total.merged(found.moved(place)) if total else found.moved(place)
    return total


# Up to this many, Python's loop over elements beats the fixed cost of NumPy's calls.
_FEW = 6


def arrays_equal(actual: Array, expected: Array) -> bool:
    """Say whether two contiguous arrays of one dtype hold equal values."""
    if actual.dtype.kind == "c":  # NumPy's test of complex values is not vectorised.
        actual, expected = actual.view(actual.real.dtype), expected.view(expected.real.dtype)
    equal = actual == expected
    return bool(equal.item(equal.argmin()))


@np.errstate(all="ignore")
def compare_block(
    actual: Array, expected: Array, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Summarise the wrong elements of two contiguous arrays, or return None if there are none."""
    x, y = actual.ravel(), expected.ravel()
    difference = _difference(x, y) if x.dtype is y.dtype else _mixed_difference(x, y)
    if difference is None:
        doubtful = x != y  # Against a float, NumPy rounds a large integer first.
        if x.dtype.kind in "fc" or y.dtype.kind in "fc":
            doubtful |= np.abs(x if x.dtype.kind in "fc" else y) >= np.float64(EXACT_IN_FLOAT64)
        return _judge_each(x, y, doubtful, actual.shape, tolerance, nan)
    rtol, atol = tolerance.inner
    peak = difference.item(difference.argmax())  # NaN, if there is one.
    if peak < atol or not peak:
        return None

    size, is_floating = None, type(peak) is not int
    if not is_floating:
        if peak <= tolerance.atol:
            return None
        doubtful = difference > math.floor(tolerance.atol)
    elif tolerance.is_exact:
        doubtful = x != y
    else:
        size = _size(y, difference)
        limit = size * rtol
        limit += atol
        doubtful = difference >= limit
        if atol <= 0 or not peak < math.inf:
            doubtful = ~(difference < limit) & (x != y)
    if nan is True and peak != peak:
        doubtful &= (x == x) | (y == y)
    count = int(np.count_nonzero(doubtful))
    if count <= _FEW:
        return _judge_each(x, y, doubtful, actual.shape, tolerance, nan) if count else None

    block = _Block(x, y, actual.shape, difference, size, all_finite=peak < math.inf)
    if tolerance.rtol or (is_floating and (tolerance.atol or peak != peak)):
        return block.summarise(block.confirm(doubtful, count, tolerance, nan))
    return block.summarise(doubtful)


def _difference(x: Array, y: Array) -> Array:
    """Return ``|x - y|``: rounded once for floats, and exact, as unsigned, for integers."""
    kind = x.dtype.kind
    difference: Array
    if kind == "f":
        difference = x - y
        np.abs(difference, difference)
    elif kind == "c":
        difference = np.abs(x - y)
    elif kind == "b":
        difference = (x != y).view(np.uint8)
    else:
        difference = np.maximum(x, y)
        difference -= np.minimum(x, y)
        difference = difference.view(f"u{x.itemsize}")
    return difference


def _mixed_difference(x: Array, y: Array) -> Array | None:
    """Likewise for two dtypes, unless no dtype holds every value of both exactly."""
    work = np.promote_types(x.dtype, y.dtype)
    if work.kind in "fc":
        for side in (x, y):
            wide_integer = side.dtype.kind in "iu" and side.itemsize == 8
            if wide_integer and max(-int(side.min()), int(side.max())) > EXACT_IN_FLOAT64:
                return None
    return _difference(x.astype(work, copy=False), y.astype(work, copy=False))


def _size(y: Array, difference: Array) -> Array:
    """Return ``|y|`` in floating point. One that would overflow is the largest finite value."""
    size: Array
    if y.dtype is difference.dtype and y.dtype.kind == "f":
        size = np.abs(y)
    elif y.dtype.kind == "c":
        size = np.abs(y).astype(difference.dtype, copy=False)
        if not size.item(size.argmax()) < math.inf:
            np.minimum(size, np.finfo(y.dtype).max, out=size)
    else:
        size = y.astype(difference.dtype if difference.dtype.kind == "f" else np.float32)
        np.abs(size, size)
    return size


def _judge_each(
    x: Array, y: Array, doubtful: Array, shape: Index, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    entries = [(at, x.item(at), y.item(at)) for at in doubtful.nonzero()[0].tolist()]
    return compare_each(entries, shape, tolerance, nan)


class _Block:
    """A block in which too many elements are in doubt to judge them one by one."""

    def __init__(
        self,
        x: Array,
        y: Array,
        shape: Index,
        difference: Array,
        size: Array | None,
        all_finite: bool,
    ) -> None:
        self.x, self.y, self.shape = x, y, shape
        self.difference, self.all_finite = difference, all_finite
        self.size = _size(y, difference) if size is None else size

    def confirm(self, doubtful: Array, count: int, tolerance: Tolerance, nan: NanRule) -> Array:
        """Return the mask of wrong elements, rechecking the doubtful ones that are not far out."""
        rtol, atol = tolerance.outer
        limit = self.size * rtol
        limit += atol
        wrong: Array = self.difference > limit
        if not self.all_finite:
            wrong &= self.difference < math.inf
        if self.y.dtype.kind == "c":
            wrong &= self.size < np.finfo(self.y.dtype).max
        if np.count_nonzero(wrong) < count:
            borderline = (doubtful ^ wrong).nonzero()[0]
            wrong[borderline] = ~_recheck(self.x[borderline], self.y[borderline], tolerance, nan)
        return wrong

    def summarise(self, wrong: Array) -> MismatchSummary | None:
        x, y, count = self.x, self.y, int(np.count_nonzero(wrong))
        if not count:
            return None
        ordinary = wrong
        nans: tuple[int, WrongElement | None] = (0, None)
        infinities = nans
        if not self.all_finite:
            ordinary = wrong & np.isfinite(x) & np.isfinite(y)
            is_nan = wrong & ((x != x) | (y != y))
            nans, infinities = self._tally(is_nan), self._tally(wrong & ~(ordinary | is_nan))
        absolute = relative = None
        if count > nans[0] + infinities[0]:
            absolute, relative = self._extremes(ordinary)
        corners = _corners(wrong, count, self.shape)
        return MismatchSummary(count, *corners, absolute, relative, *nans, *infinities)

    def _extremes(self, among: Array) -> tuple[WrongElement, WrongElement]:
        """Find the greatest absolute and relative difference, in float64 if they may overflow."""
        difference, size = self.difference, self.size
        ratio = np.divide(difference, size, dtype=size.dtype)
        absolute, relative = self._greatest(difference, among), self._greatest(ratio, among)
        if not self.all_finite or (relative.expected and relative.relative() > 3e38):
            x, y = (side * np.float64(0.25) for side in (self.x, self.y))
            difference = np.abs(x - y)
            return self._greatest(difference, among), self._greatest(difference / np.abs(y), among)
        return absolute, relative

    def _element(self, position: int) -> WrongElement:
        return WrongElement(
            unravel(position, self.shape), self.x.item(position), self.y.item(position)
        )

    def _tally(self, mask: Array) -> tuple[int, WrongElement | None]:
        count = int(np.count_nonzero(mask))
        return count, self._element(int(mask.argmax())) if count else None

    def _greatest(self, scores: Array, among: Array) -> WrongElement:
        position = int(scores.argmax())
        if not among.item(position):
            position = int(np.fmax(scores * among, 0).argmax())  # fmax drops each NaN.
        return self._element(position if among.item(position) else int(among.argmax()))


def _recheck(x: Array, y: Array, tolerance: Tolerance, nan: NanRule) -> Array:
    """Judge in float64, and one by one wherever that could overflow or is not exact enough."""
    work = np.result_type(x.dtype, y.dtype, np.float64)
    wide_x, wide_y = x.astype(work), y.astype(work)
    difference = np.abs(wide_x - wide_y)
    limit = np.abs(wide_y) * tolerance.rtol + tolerance.atol
    finite = np.isfinite(wide_x) & np.isfinite(wide_y)
    close: Array = finite & (difference <= limit)
    if x.dtype.kind in "fc" or y.dtype.kind in "fc":
        unsure = finite & ~(difference + limit < math.inf)
        if nan == "by part":
            unsure |= (x != x) & (y != y)
    else:
        scale = np.abs(wide_x) + np.abs(wide_y) + limit
        unsure = ~(np.abs(difference - limit) > scale * 2.0**-50)
        # With terms such as 1 or 0.5, nothing was rounded.
        if max(terms := (tolerance.rtol, tolerance.atol)) < EXACT_IN_FLOAT64:
            unsure &= scale >= EXACT_IN_FLOAT64 / max(term.as_integer_ratio()[1] for term in terms)
    pairs = list(zip(x[unsure].tolist(), y[unsure].tolist(), strict=True))
    verdicts = {pair: is_close(pair[0], pair[1], tolerance, nan) for pair in set(pairs)}
    close[unsure] = [verdicts[pair] for pair in pairs]
    return close


def _corners(wrong: Array, count: int, shape: Index) -> tuple[Index, Index]:
    if count == wrong.size:
        return (0,) * len(shape), tuple([size - 1 for size in shape])
    lowest, highest = [], []
    for dim, size in enumerate(shape):
        marks, row = wrong.tobytes(), wrong.size // size
        lowest.append(marks.find(1) // row)
        highest.append(marks.rfind(1) // row)
        if dim + 1 < len(shape):
            wrong = np.logical_or.reduce(wrong.reshape(size, row))
    return tuple(lowest), tuple(highest)
