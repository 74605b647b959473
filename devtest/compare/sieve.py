"""Judging one block with NumPy: cheap tests first, and exact ones only for what they leave."""

import math

import numpy as np

from devtest.compare.deviation import Deviation, Element, Index, judge_singly, unravel
from devtest.compare.host import Array
from devtest.compare.scalars import EXACT_IN_FLOAT64, NanRule, is_close
from devtest.compare.tolerance import Tolerance

# Up to this many, Python's loop over elements beats the fixed cost of NumPy's calls.
_FEW = 6


def same(actual: Array, expected: Array) -> bool:
    """Say whether two contiguous arrays of one dtype hold equal values."""
    if actual.dtype.kind == "c":  # NumPy's test of complex values is not vectorised.
        actual, expected = actual.view(actual.real.dtype), expected.view(expected.real.dtype)
    equal = actual == expected
    return bool(equal.item(equal.argmin()))


@np.errstate(all="ignore")
def judge(actual: Array, expected: Array, tolerance: Tolerance, nan: NanRule) -> Deviation | None:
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
) -> Deviation | None:
    entries = [(at, x.item(at), y.item(at)) for at in doubtful.nonzero()[0].tolist()]
    return judge_singly(entries, shape, tolerance, nan)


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

    def summarise(self, wrong: Array) -> Deviation | None:
        x, y, count = self.x, self.y, int(np.count_nonzero(wrong))
        if not count:
            return None
        ordinary = wrong
        nans: tuple[int, Element | None] = (0, None)
        infinities = nans
        if not self.all_finite:
            ordinary = wrong & np.isfinite(x) & np.isfinite(y)
            is_nan = wrong & ((x != x) | (y != y))
            nans, infinities = self._tally(is_nan), self._tally(wrong & ~(ordinary | is_nan))
        absolute = relative = None
        if count > nans[0] + infinities[0]:
            absolute, relative = self._extremes(ordinary)
        corners = _corners(wrong, count, self.shape)
        return Deviation(count, *corners, absolute, relative, *nans, *infinities)

    def _extremes(self, among: Array) -> tuple[Element, Element]:
        """Find the greatest absolute and relative difference, in float64 if they may overflow."""
        difference, size = self.difference, self.size
        ratio = np.divide(difference, size, dtype=size.dtype)
        absolute, relative = self._greatest(difference, among), self._greatest(ratio, among)
        if not self.all_finite or (relative.expected and relative.relative() > 3e38):
            x, y = (side * np.float64(0.25) for side in (self.x, self.y))
            difference = np.abs(x - y)
            return self._greatest(difference, among), self._greatest(difference / np.abs(y), among)
        return absolute, relative

    def _element(self, position: int) -> Element:
        return Element(unravel(position, self.shape), self.x.item(position), self.y.item(position))

    def _tally(self, mask: Array) -> tuple[int, Element | None]:
        count = int(np.count_nonzero(mask))
        return count, self._element(int(mask.argmax())) if count else None

    def _greatest(self, scores: Array, among: Array) -> Element:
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
