"""Judging one block with NumPy: cheap tests first, and exact ones only for what they leave."""

import math

import numpy as np

from devtest.compare.deviation import Deviation, Element, Index, summarise, unravel
from devtest.compare.host import Array
from devtest.compare.scalars import EXACT_IN_FLOAT64, NanRule, is_close
from devtest.compare.tolerance import Tolerance

# Up to here, Python's loop over elements beats the fixed cost of NumPy's calls.
FEW = 12

# The screens round, so they trust only a result this far from the limit: many float32 ulps, and
# enough to cover underflow. Limits are capped so that they cannot overflow either.
_MARGIN = 2.0**-19
_TINY = 1e-30
_HUGE = 1e30


def surely_within(tolerance: Tolerance) -> tuple[float, float]:
    """Return (rtol, atol) such that a rounded difference below their limit is truly close."""
    rtol, atol, _ = tolerance
    return (
        min(rtol, _HUGE) * (1 - _MARGIN) if rtol > _TINY else 0.0,
        min(atol, _HUGE) * (1 - _MARGIN) - _TINY,
    )


def same(actual: Array, expected: Array) -> bool:
    """Say whether two non-empty arrays of one dtype hold equal values."""
    equal = actual == expected
    return bool(equal.item(equal.argmin()))


@np.errstate(all="ignore")
def judge(actual: Array, expected: Array, tolerance: Tolerance, nan: NanRule) -> Deviation | None:
    """Summarise the wrong elements of two contiguous arrays, or return None if there are none."""
    shape, x, y = actual.shape, actual.ravel(), expected.ravel()
    work = _working_dtype(x, y)
    if work is None:
        differing = (x != y) | (x.dtype.kind in "fc" or y.dtype.kind in "fc")
        return _judge_singly(x, y, differing.nonzero()[0], shape, tolerance, nan)
    difference = _difference(x.astype(work, copy=False), y.astype(work, copy=False))
    rtol, atol = surely_within(tolerance)
    peak = difference.item(difference.argmax())  # NaN, if there is one.
    if peak < atol or (work.kind not in "fc" and peak <= tolerance.atol):
        return None

    size = None
    if work.kind not in "fc":
        doubtful = difference > math.floor(tolerance.atol)
    elif tolerance.is_exact:
        doubtful = x != y
    else:
        size = _size(y, difference.dtype)
        doubtful = ~(difference < size * rtol + atol)
        if atol <= 0 or not peak < math.inf:
            doubtful &= x != y
    if nan is True and peak != peak:
        doubtful &= (x == x) | (y == y)
    count = np.count_nonzero(doubtful)
    if count <= FEW:
        return _judge_singly(x, y, doubtful.nonzero()[0], shape, tolerance, nan) if count else None

    if size is None:
        size = _size(y, difference.dtype if work.kind in "fc" else np.dtype(np.float64))
    wrong = doubtful
    if tolerance.rtol or (work.kind in "fc" and (tolerance.atol or peak != peak)):
        wrong = _confirm(x, y, doubtful, difference, size, tolerance, nan)
    return _summarise_many(x, y, wrong, difference, size, shape, all_finite=peak < math.inf)


def _working_dtype(x: Array, y: Array) -> np.dtype | None:
    """Return a dtype that holds every value of both arrays exactly, if there is one."""
    if x.dtype is y.dtype:
        return x.dtype
    work = np.promote_types(x.dtype, y.dtype)
    if work.kind in "fc":
        for side in (x, y):
            wide_integer = side.dtype.kind in "iu" and side.dtype.itemsize == 8
            if wide_integer and max(-int(side.min()), int(side.max())) > EXACT_IN_FLOAT64:
                return None
    return work


def _difference(x: Array, y: Array) -> Array:
    """Return ``|x - y|``: rounded once for floats, and exact, as unsigned, for integers."""
    kind = x.dtype.kind
    if kind == "f":
        difference = x - y
        return np.abs(difference, out=difference)
    if kind == "c":
        return np.abs(x - y)
    if kind == "b":
        return np.not_equal(x, y).view(np.uint8)
    difference = np.maximum(x, y)
    return np.subtract(difference, np.minimum(x, y), out=difference).view(f"u{x.itemsize}")


def _size(y: Array, dtype: np.dtype) -> Array:
    if y.dtype.kind == "c":  # A modulus can overflow where its parts do not.
        return np.minimum(np.abs(y), np.finfo(y.dtype).max, dtype=dtype)
    return np.abs(y.astype(dtype, copy=False))


def _judge_singly(
    x: Array, y: Array, positions: Array, shape: Index, tolerance: Tolerance, nan: NanRule
) -> Deviation | None:
    found = [(position, x.item(position), y.item(position)) for position in positions.tolist()]
    wrong = [entry for entry in found if not is_close(entry[1], entry[2], tolerance, nan)]
    return summarise(wrong, shape) if wrong else None


def _confirm(
    x: Array,
    y: Array,
    doubtful: Array,
    difference: Array,
    size: Array,
    tolerance: Tolerance,
    nan: NanRule,
) -> Array:
    """Return the mask of wrong elements, rechecking the doubtful ones that are not far out."""
    rtol, atol, _ = tolerance
    limit = size * (max(rtol, _TINY) * (1 + _MARGIN)) + (atol * (1 + _MARGIN) + _TINY)
    wrong: Array = difference > limit
    if difference.dtype.kind == "f":
        wrong &= difference < math.inf
    if y.dtype.kind == "c":
        wrong &= size < np.finfo(y.dtype).max
    borderline = (doubtful ^ wrong).nonzero()[0]
    if borderline.size:
        wrong[borderline] = ~_close_in_float64(x[borderline], y[borderline], tolerance, nan)
    return wrong


def _close_in_float64(x: Array, y: Array, tolerance: Tolerance, nan: NanRule) -> Array:
    work = np.result_type(x.dtype, y.dtype, np.float64)
    wide_x, wide_y = x.astype(work), y.astype(work)
    difference = np.abs(wide_x - wide_y)
    limit = np.abs(wide_y) * tolerance.rtol + tolerance.atol
    finite = np.isfinite(wide_x) & np.isfinite(wide_y)
    close: Array = finite & (difference <= limit)
    if x.dtype.kind in "fc" or y.dtype.kind in "fc":
        unsure = finite & ~(difference + limit < math.inf)
        if work.kind == "c":  # NumPy's modulus and Python's can differ in the last place.
            unsure |= np.abs(difference - limit) <= limit * 2.0**-50
        if nan == "by part":
            unsure |= (x != x) & (y != y)
    else:
        error = (np.abs(wide_x) + np.abs(wide_y) + limit) * 2.0**-50
        unsure = ~(np.abs(difference - limit) > error)
    pairs = list(zip(x[unsure].tolist(), y[unsure].tolist(), strict=True))
    verdicts = {pair: is_close(*pair, tolerance, nan) for pair in set(pairs)}
    close[unsure] = [verdicts[pair] for pair in pairs]
    return close


def _summarise_many(
    x: Array, y: Array, wrong: Array, difference: Array, size: Array, shape: Index, all_finite: bool
) -> Deviation | None:
    def element(position: int | np.integer) -> Element:
        return Element(unravel(int(position), shape), x.item(position), y.item(position))

    def tally(mask: Array) -> tuple[int, Element | None]:
        count = int(np.count_nonzero(mask))
        return count, element(mask.argmax()) if count else None

    count = int(np.count_nonzero(wrong))
    if not count:
        return None
    ordinary = wrong
    nans = infinities = tally(wrong[:0])
    if not all_finite:
        ordinary = wrong & np.isfinite(x) & np.isfinite(y)
        is_nan = wrong & ((x != x) | (y != y))
        nans, infinities = tally(is_nan), tally(wrong & ~(ordinary | is_nan))
        difference = np.where(ordinary, difference, 0)
    elif count < wrong.size:
        difference = difference * wrong
    absolute = relative = None
    if count > nans[0] + infinities[0]:
        absolute = element(difference.argmax())
        relative = element(np.fmax(difference / size, 0).argmax())  # fmax drops each 0 / 0.
    return Deviation(count, *_corners(wrong, count, shape), absolute, relative, *nans, *infinities)


def _corners(wrong: Array, count: int, shape: Index) -> tuple[Index, Index]:
    if count == wrong.size:
        return (0,) * len(shape), tuple(size - 1 for size in shape)
    lowest, highest = [], []
    for dim, size in enumerate(shape):
        marks, row = wrong.tobytes(), wrong.size // size
        lowest.append(marks.find(1) // row)
        highest.append(marks.rfind(1) // row)
        if dim + 1 < len(shape):
            wrong = np.logical_or.reduce(wrong.reshape(size, row))
    return tuple(lowest), tuple(highest)
