"""Finding the wrong elements of two dense tensors or arrays of one shape, on the CPU.

A few elements are compared in Python, and more by ``_compare_block`` with NumPy. Large inputs are
cut into blocks, most of which a cheaper check shows to be close.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from devtest.compare import host
from devtest.compare.fast_path import is_row_major, paired_blocks, same_bytes, surely_close_on_cpu
from devtest.compare.host import Array, Dense
from devtest.compare.mismatch import Index, MismatchSummary, WrongElement, summarize, unravel
from devtest.compare.tolerance import EXACT_IN_FLOAT64, NanRule, Tolerance, is_close, is_inexact

_MAX_IN_PYTHON = 8
"""Up to this many elements, a loop in Python is faster than NumPy."""
_MAX_UNDECIDED_IN_PYTHON = 6
"""Up to this many elements that NumPy's first pass leaves undecided are rechecked in Python."""
MAX_SMALL = 2**12
"""Up to this many elements, call overhead dominates, so cutting into blocks would not pay."""
_NUMPY_BLOCK = 2**16
"""Two inputs of this many 4-byte elements, and NumPy's temporaries, fit in one core's cache."""
_TORCH_BLOCK = 2**18
"""A block for torch is larger, because torch divides each pass among the cores."""
_BYTEWISE_BLOCK = 2**23
"""Comparing bytes needs no temporaries, so this only limits the work redone after a mismatch."""
_MANY_WRONG = 64
"""After a block with this many wrong elements, the cheap checks are skipped for the next."""

_Stage = Callable[[Any, Any, int], MismatchSummary | None]


def find_mismatches(
    actual: Dense, expected: Dense, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Summarize the elements that are not close, or return None if all are."""
    shape = actual.shape
    size = math.prod(shape)
    if size > MAX_SMALL:
        return _BlockSearch(tolerance, nan).run(actual, expected, size)
    if size > _MAX_IN_PYTHON:
        return _compare_block(host.read(actual), host.read(expected), tolerance, nan)
    if size == 1:
        first, second = actual.item(), expected.item()
        is_right = is_close(first, second, tolerance, nan)
        return None if is_right else summarize(0, first, second, shape)
    x, y = _python_numbers(actual), _python_numbers(expected)
    return _compare_each(zip(range(size), x, y, strict=False), shape, tolerance, nan)


def _compare_each(
    elements: Iterable[tuple[int, Any, Any]], shape: Index, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Apply ``is_close`` to each (position, actual, expected), and summarize the wrong ones."""
    total = None
    for position, actual, expected in elements:
        if not is_close(actual, expected, tolerance, nan):
            found = summarize(position, actual, expected, shape)
            total = total.merged(found) if total else found
    return total


def _python_numbers(values: Dense) -> Any:
    if not isinstance(values, np.ndarray) and values.is_quantized:
        values = values.dequantize()
    return (values if values.ndim == 1 else values.flatten()).tolist()


@dataclasses.dataclass
class _BlockSearch:
    """Finds the wrong elements of two large inputs in stages, the cheapest first.

    A block that a stage cannot accept is cut into smaller ones for the next: equal bytes, then
    torch's operators, then NumPy.
    """

    tolerance: Tolerance
    nan: NanRule
    try_fast_path: bool = True
    """False while many elements are wrong, when the cheap checks would only waste time."""
    expects_equal: bool = True
    """False once a block has been close without being equal, since the next ones will be too."""

    def run(self, x: Any, y: Any, size: int) -> MismatchSummary | None:
        # For NumPy, 16-bit floats have to be widened first, so torch wins at a smaller size.
        dtype = x.dtype
        is_16_bit = dtype is torch.float16 or dtype is torch.bfloat16
        is_large = size > (_NUMPY_BLOCK // 2 if is_16_bit else 2 * _NUMPY_BLOCK)
        are_tensors = dtype is y.dtype and isinstance(dtype, torch.dtype)
        if is_large and are_tensors and x.is_cpu and y.is_cpu and not x.is_quantized:
            return _each_block(x, y, size, _BYTEWISE_BLOCK, self._by_bytes)
        return self._with_numpy(x, y, size)

    def _by_bytes(self, x: torch.Tensor, y: torch.Tensor, size: int) -> MismatchSummary | None:
        if size > _TORCH_BLOCK and self._have_same_bytes(x, y):
            return None
        return _each_block(x, y, size, _TORCH_BLOCK, self._with_torch)

    def _have_same_bytes(self, x: torch.Tensor, y: torch.Tensor) -> bool:
        is_worth_trying = self.try_fast_path and self.expects_equal
        return is_worth_trying and bool(self.nan or not is_inexact(x.dtype)) and same_bytes(x, y)

    def _with_torch(self, x: torch.Tensor, y: torch.Tensor, size: int) -> MismatchSummary | None:
        if self._have_same_bytes(x, y):
            return None
        if self.try_fast_path:
            if is_inexact(x.dtype) and not self.tolerance.is_exact:
                if surely_close_on_cpu(x, y, self.tolerance):
                    self.expects_equal = False
                    return None
            elif not y.is_contiguous() and not is_inexact(x.dtype) and torch.equal(x, y):
                return None
        return self._with_numpy(x, y, size)

    def _with_numpy(self, x: Dense, y: Dense, size: int) -> MismatchSummary | None:
        if size > _NUMPY_BLOCK:  # An array is faster to slice.
            x, y = host.view(x), host.view(y)
        return _each_block(x, y, size, _NUMPY_BLOCK, self._in_numpy_block)

    def _in_numpy_block(self, x: Dense, y: Dense, size: int) -> MismatchSummary | None:
        try_equal = self.try_fast_path and self.expects_equal
        by_bits = try_equal and self.nan and host.are_narrow_floats(x, y)
        if by_bits and _arrays_equal(host.read_bits(x), host.read_bits(y)):
            return None
        x, y = host.read(x), host.read(y)
        if try_equal and not by_bits and x.dtype is y.dtype and _arrays_equal(x, y):
            return None
        found = _compare_block(x, y, self.tolerance, self.nan)
        self.try_fast_path = found is None or found.wrong < _MANY_WRONG
        if try_equal and found is None:
            self.expects_equal = False
        return found


def _each_block(x: Any, y: Any, size: int, limit: int, search: _Stage) -> MismatchSummary | None:
    """Search each block of at most ``limit`` elements, and merge what is found."""
    if size <= limit and is_row_major(x):
        return search(x, y, size)
    total = None
    for first, second, to_whole in paired_blocks(x, y, limit):
        if found := search(first, second, math.prod(first.shape)):
            found = found.map_indices(to_whole)
            total = total.merged(found) if total else found
    return total


def _arrays_equal(actual: Array, expected: Array) -> bool:
    """Return whether two contiguous arrays of one dtype hold equal values."""
    if actual.item(0) != expected.item(0):  # NumPy cannot stop at the first difference.
        return False
    if actual.dtype.kind == "c":  # NumPy's test of complex values is not vectorized.
        actual, expected = actual.view(actual.real.dtype), expected.view(expected.real.dtype)
    equal = actual == expected
    return bool(equal.item(equal.argmin()))


@np.errstate(all="ignore")
def _compare_block(
    actual: Array, expected: Array, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Summarize the wrong elements of two contiguous arrays, or return None if there are none.

    A first pass, which is stricter than the rule, accepts most elements. The rest are undecided,
    and are checked again.
    """
    x, y, shape = actual.ravel(), expected.ravel(), actual.shape
    is_uniform, difference, all_finite = x.dtype is y.dtype, None, True
    if is_uniform and tolerance.is_exact and x.dtype.kind in "biu":
        undecided = x != y
    elif (difference := _difference(x, y) if is_uniform else _mixed_difference(x, y)) is None:
        undecided = x != y  # Against a float, NumPy rounds a large integer first.
        if x.dtype.kind in "fc" or y.dtype.kind in "fc":
            undecided |= np.abs(x if x.dtype.kind in "fc" else y) >= np.float64(EXACT_IN_FLOAT64)
        return _compare_undecided(x, y, undecided, shape, tolerance, nan)
    else:
        at = difference.argmax()
        peak, atol = difference.item(at), tolerance.tightened[1]  # NaN, if there is one.
        if peak < atol or not peak:
            return None
        all_finite = peak < math.inf
        if type(peak) is int:
            if peak <= tolerance.atol:
                return None
            undecided = difference > math.floor(tolerance.atol)
        elif tolerance.is_exact:
            undecided = x != y
        elif atol > 0 and all_finite and not is_close(x.item(at), y.item(at), tolerance, nan):
            undecided = difference >= atol  # The block fails, and rtol seldom excuses the rest.
        else:
            undecided = _beyond_tightened(x, y, difference, tolerance, all_finite)
        if nan is True and peak != peak:
            undecided &= (x == x) | (y == y)
    count = int(np.count_nonzero(undecided))
    if count <= _MAX_UNDECIDED_IN_PYTHON:
        return _compare_undecided(x, y, undecided, shape, tolerance, nan) if count else None

    if difference is None:
        difference = _difference(x, y)
    block = _VectorizedBlock(x, y, shape, difference, _magnitude(y, difference), all_finite)
    is_floating = difference.dtype.kind == "f"
    if not (tolerance.rtol or (is_floating and (tolerance.atol or peak != peak))):
        return block.summarize(undecided, count)
    wrong = block.surely_wrong(tolerance)
    if np.count_nonzero(wrong) == count:
        return block.summarize(wrong, count)
    if is_floating and all_finite:
        undecided &= _beyond_tightened(x, y, difference, tolerance, all_finite)
        if np.count_nonzero(undecided) <= _MAX_UNDECIDED_IN_PYTHON:
            return _compare_undecided(x, y, undecided, shape, tolerance, nan)
    borderline = (undecided ^ wrong).nonzero()[0]
    if len(borderline):
        wrong[borderline] = ~_recheck(x[borderline], y[borderline], tolerance, nan)
    return block.summarize(wrong, int(np.count_nonzero(wrong)))


def _beyond_tightened(
    x: Array, y: Array, difference: Array, tolerance: Tolerance, all_finite: bool
) -> Array:
    """Return the mask of the floats that may be wrong, allowing for rounding."""
    rtol, atol = tolerance.tightened
    limit = _magnitude(y, difference)
    limit *= rtol
    limit += atol
    return difference >= limit if atol > 0 and all_finite else ~(difference < limit) & (x != y)


def _difference(x: Array, y: Array) -> Array:
    """Return ``|x - y|``: rounded once for floats, and exact, as unsigned, for integers."""
    kind = x.dtype.kind
    if kind in "fc":
        difference: Array = x - y
        return np.abs(difference, difference if kind == "f" else None)
    if kind == "b":
        return np.not_equal(x, y).view(np.uint8)
    larger = np.maximum(x, y)
    return np.subtract(larger, np.minimum(x, y), larger).view(f"u{x.itemsize}")


def _mixed_difference(x: Array, y: Array) -> Array | None:
    """Return ``|x - y|`` for two dtypes, or None if no dtype holds both sides exactly."""
    work = np.promote_types(x.dtype, y.dtype)
    if work.kind in "fc":
        for side in (x, y):
            wide_integer = side.dtype.kind in "iu" and side.itemsize == 8
            if wide_integer and max(-int(side.min()), int(side.max())) > EXACT_IN_FLOAT64:
                return None
    return _difference(x.astype(work, copy=False), y.astype(work, copy=False))


def _magnitude(y: Array, difference: Array) -> Array:
    """Return ``|y|`` in floating point, with the largest finite value where it overflows."""
    if y.dtype.kind == "c":
        magnitude = abs(y).astype(difference.dtype, copy=False)
        is_finite = magnitude.item(magnitude.argmax()) < math.inf
        return magnitude if is_finite else np.minimum(magnitude, np.finfo(y.dtype).max)
    if y.dtype is difference.dtype and y.dtype.kind == "f":
        return abs(y)
    floats: Array = y.astype(difference.dtype if difference.dtype.kind == "f" else np.float32)
    np.abs(floats, floats)
    return floats


def _compare_undecided(
    x: Array, y: Array, undecided: Array, shape: Index, tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    elements = [(at, x.item(at), y.item(at)) for at in undecided.nonzero()[0].tolist()]
    return _compare_each(elements, shape, tolerance, nan)


@dataclasses.dataclass
class _VectorizedBlock:
    """A block with too many undecided elements to compare them one by one."""

    x: Array
    y: Array
    shape: Index
    difference: Array
    magnitude: Array
    all_finite: bool

    def surely_wrong(self, tolerance: Tolerance) -> Array:
        """Return the mask of the elements that are wrong by more than rounding could explain."""
        rtol, atol = tolerance.widened
        limit = self.magnitude * rtol
        limit += atol
        wrong: Array = self.difference > limit
        if not self.all_finite:
            wrong &= self.difference < math.inf
        if self.y.dtype.kind == "c":
            wrong &= self.magnitude < np.finfo(self.y.dtype).max
        return wrong

    def summarize(self, wrong: Array, count: int) -> MismatchSummary | None:
        x, y = self.x, self.y
        if not count:
            return None
        ordinary = wrong
        nans: tuple[int, WrongElement | None] = (0, None)
        infinities = nans
        if not self.all_finite:
            ordinary = wrong & np.isfinite(x) & np.isfinite(y)
            is_nan = wrong & ((x != x) | (y != y))
            nans = self._count_and_first(is_nan)
            infinities = self._count_and_first(wrong & ~(ordinary | is_nan))
        absolute = relative = None
        if count > nans[0] + infinities[0]:
            absolute, relative = self._extremes(ordinary)
        corners = _corners(wrong, count, self.shape)
        return MismatchSummary(count, *corners, absolute, relative, *nans, *infinities)

    def _extremes(self, among: Array) -> tuple[WrongElement, WrongElement]:
        """Find the greatest absolute and relative difference, in float64 if they may overflow."""
        difference, magnitude = self.difference, self.magnitude
        # This is the last use of the magnitudes, and their memory is already in the cache.
        ratio = np.divide(difference, magnitude, magnitude, dtype=magnitude.dtype)
        absolute, relative = self._greatest(difference, among), self._greatest(ratio, among)
        if not self.all_finite or (relative.expected and relative.relative() > 3e38):
            # Scaling down keeps the difference of two large float64 values finite.
            x, y = (side * np.float64(0.25) for side in (self.x, self.y))
            difference = np.abs(x - y)
            return self._greatest(difference, among), self._greatest(difference / np.abs(y), among)
        return absolute, relative

    def _element(self, position: int) -> WrongElement:
        at = unravel(position, self.shape)
        return WrongElement(at, self.x.item(position), self.y.item(position))

    def _count_and_first(self, mask: Array) -> tuple[int, WrongElement | None]:
        count = int(np.count_nonzero(mask))
        return count, self._element(int(mask.argmax())) if count else None

    def _greatest(self, scores: Array, among: Array) -> WrongElement:
        position = int(scores.argmax())
        if not among.item(position):
            position = int(np.fmax(scores * among, 0).argmax())  # fmax drops each NaN.
        return self._element(position if among.item(position) else int(among.argmax()))


def _recheck(x: Array, y: Array, tolerance: Tolerance, nan: NanRule) -> Array:
    """Return which elements are close, using ``is_close`` where float64 is not exact enough."""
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
        # With tolerances such as 1 or 0.5, float64 is exact unless the values are very large.
        if max(terms := (tolerance.rtol, tolerance.atol)) < EXACT_IN_FLOAT64:
            unsure &= scale >= EXACT_IN_FLOAT64 / max(term.as_integer_ratio()[1] for term in terms)
    pairs = list(zip(x[unsure].tolist(), y[unsure].tolist(), strict=True))
    verdicts = {pair: is_close(pair[0], pair[1], tolerance, nan) for pair in set(pairs)}
    close[unsure] = [verdicts[pair] for pair in pairs]
    return close


def _corners(wrong: Array, count: int, shape: Index) -> tuple[Index, Index]:
    """Return the lowest and the highest index of a wrong element, in each dim."""
    if count == wrong.size:
        return (0,) * len(shape), tuple([size - 1 for size in shape])
    lowest, highest = [], []
    # bytes.find is the fastest search for the first and the last True.
    for dim, size in enumerate(shape):
        marks, row = wrong.tobytes(), wrong.size // size
        lowest.append(marks.find(1) // row)
        highest.append(marks.rfind(1) // row)
        if dim + 1 < len(shape):
            wrong = np.logical_or.reduce(wrong.reshape(size, row))
    return tuple(lowest), tuple(highest)
