"""Deciding whether a pair of values has diverged: the limits, the checks, and the result.

The limits come from the user's threshold (``fixed_limits``), from a correct run in the same dtype
(``baseline_limits``), or from the dtype and the earlier tensors (``PropagatedError``). ``runs`` and
``models`` each take the first of these that applies. The numeric factors in the limits are
heuristic margins, and not proven bounds.

The field names of ``ErrorLimits`` and ``DiffRow`` are the keys of ``devtest diff --json``.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch

from devtest.compare.elements import find_mismatches
from devtest.compare.tolerance import Tolerance, is_inexact
from devtest.modeldiff.measurement import ErrorDetails, ErrorStats, TensorPair, block_pairs
from devtest.modeldiff.saved_values import Shape, TensorReader, Unreadable, Value, ValueKey
from devtest.numerics.error_models import least_precise, model_error, single_op_error
from devtest.tensors.dtype_sets import dtype_name

_ROW_FACTOR, _ELEMENT_FACTOR = 4, 10
"""The limits for each row and each element of a tensor, as multiples of its overall limit."""
_ERROR_FACTOR = 3
"""A tensor may have this many times the error of a baseline, or of the tensors before it."""
_MAX_PROPAGATED_ERROR = 0.25
_RECENT_TENSORS = 4
"""How many preceding tensors can loosen the per-row and per-element limits."""


class ErrorLimits(NamedTuple):
    """Upper bounds on the ``ErrorStats`` fields of the same names, and on single elements.

    An element may be off by ``element * (abs(reference) + scale) + greatest``.
    """

    error: float
    gain: float
    """The limit on the systematic scale error, where 0.01 means 1% too large or too small."""
    row_error: float
    element: float
    greatest: float
    origin: str
    """Where the limits come from, in words for the report."""


def limits_from_error(error: float, origin: str) -> ErrorLimits:
    """Derive all the limits from the one on the overall error."""
    return ErrorLimits(error, error, _ROW_FACTOR * error, _ELEMENT_FACTOR * error, 0.0, origin)


def fixed_limits(threshold: float | None, pair: TensorPair) -> ErrorLimits | None:
    """Return the limits from the user's threshold, or else zero limits for integers, or None."""
    if threshold is not None:
        return limits_from_error(threshold, "the threshold for its name")
    if is_inexact(pair[0].dtype) and is_inexact(pair[1].dtype):
        return None
    return limits_from_error(0.0, "integers must be equal")


def baseline_limits(baseline: ErrorStats, dtype: torch.dtype, origin: str) -> ErrorLimits:
    """Allow a few times the error of a run that is known to be correct.

    The limit is at least a bound on the rounding error of one operator in ``dtype``. ``origin``
    describes the baseline, and is reported only if the baseline sets the limit.
    """
    # An error that is measured on few elements varies a lot by chance.
    uncertainty = 1 / math.sqrt(baseline.count or 1)
    floor = single_op_error(dtype) * (1 + 4 * uncertainty)
    error = max(_ERROR_FACTOR * baseline.error, floor)
    if error == floor:
        origin = f"the minimum limit for {dtype_name(dtype)}"
    # A systematic error gets less room than noise does, since rounding causes little of it.
    gain = min(error, 2 * abs(baseline.gain) + baseline.error + floor / 2 + uncertainty * error)
    row_error = max(_ERROR_FACTOR * baseline.row_error, 2 * error)
    return ErrorLimits(error, gain, row_error, 4 * floor, 4 * baseline.greatest, origin)


class PropagatedError:
    """Tracks the error of the tensors that have passed, since later ones are computed from them."""

    def __init__(self, precision: torch.dtype | None = None) -> None:
        self._dtype = precision or torch.float64
        self._error = self._gain = 0.0
        self._recent: deque[ErrorStats] = deque(maxlen=_RECENT_TENSORS)

    def effective_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return ``dtype``, or that of an earlier tensor if it was less precise."""
        return least_precise(dtype, self._dtype)

    def limits(self, dtype: torch.dtype, measured: ErrorStats) -> ErrorLimits:
        """Return the default limits for a dtype, loosened by the error seen so far."""
        dtype = self.effective_dtype(dtype)
        default, origin = model_error(dtype), f"the {dtype_name(dtype)} default"
        propagated = min(_ERROR_FACTOR * self._error, _MAX_PROPAGATED_ERROR)
        if propagated > default:
            origin = f"{_ERROR_FACTOR} times the error of earlier tensors, in {dtype_name(dtype)}"
        error = max(default, propagated)
        # The gain may be most of the default, a little more than that of earlier tensors, or a part
        # of this tensor's noise, since correlated rounding errors are measured as a gain.
        variance = (measured.error - measured.gain) * (measured.error + measured.gain)
        gain = max(0.75 * default, 1.25 * self._gain, 0.6 * math.sqrt(max(variance, 0)))
        # With few elements, the noise can look like a gain by chance.
        gain = min(max(gain, 2 * error / math.sqrt(measured.count or 1)), error)
        recent_row = max((before.row_error for before in self._recent), default=0)
        element = max((before.greatest / before.scale for before in self._recent), default=0)
        greatest = element * measured.scale
        if self._recent and _looks_like_activation(measured, self._recent[-1]):
            recent_row, greatest = math.inf, measured.greatest
        row_error = max(_ROW_FACTOR * error, _ERROR_FACTOR * recent_row)
        return ErrorLimits(error, gain, row_error, _ELEMENT_FACTOR * error, greatest, origin)

    def add(self, measured: ErrorStats, dtype: torch.dtype) -> None:
        """Record the error of a tensor that has passed."""
        if measured.error:
            self._dtype = self.effective_dtype(dtype)
            self._error = max(self._error, measured.error)
            self._gain = max(self._gain, abs(measured.gain))
            self._recent.append(measured)


def _looks_like_activation(current: ErrorStats, previous: ErrorStats) -> bool:
    """Guess whether a tensor is the result of applying an activation function to the previous one.

    It then has as many elements, smaller values and no new error. Such a function shrinks most
    rows, so the error in the other rows looks too large.
    """
    is_shrunken = previous.scale / 16 < current.scale <= 1.01 * previous.scale
    has_no_new_error = current.greatest <= 1.25 * previous.greatest
    return current.count == previous.count and is_shrunken and has_no_new_error


RowStatus = Literal["equal", "close", "diverged", "only_in_reference", "only_in_candidate"]


class ShapeAndDtype(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {self.shape}"


class DiffRow(NamedTuple):
    """The result of comparing one pair of values, which is one row of the report's table.

    Variables named ``row`` hold one of these. They are unrelated to ``row_error``, ``_ROW_FACTOR``
    and ``recent_row``, which are about the rows of a tensor.
    """

    key: ValueKey
    status: RowStatus
    reference: ShapeAndDtype | str | None
    candidate: ShapeAndDtype | str | None
    reasons: tuple[str, ...] = ()
    """Why the pair has diverged."""
    measured: ErrorStats | None = None
    limits: ErrorLimits | None = None
    details: ErrorDetails | None = None
    replicas_differ: bool = False
    """Whether the ranks of one run hold copies that disagree."""

    @property
    def passed(self) -> bool:
        return self.status in ("equal", "close")


def as_tensor_pair(x: Value | None, y: Value | None) -> TensorPair | None:
    """Return two values as a pair if they are tensors of one shape, and so can be measured."""
    if isinstance(x, TensorReader) and isinstance(y, TensorReader) and x.shape == y.shape:
        return x, y
    return None


def judge_values(key: ValueKey, x: Value | None, y: Value | None) -> DiffRow:
    """Compare a reference ``x`` and a candidate ``y`` that ``as_tensor_pair`` cannot pair."""
    row = DiffRow(key, "diverged", _summarize(x), _summarize(y))
    if x is None or y is None:
        return row._replace(status="only_in_candidate" if x is None else "only_in_reference")
    for side, value in (("reference", x), ("candidate", y)):
        if isinstance(value, Unreadable):
            return row._replace(reasons=(f"in the {side}, {value.reason}",))
    if isinstance(x, TensorReader) and isinstance(y, TensorReader):
        return row._replace(reasons=(f"the shape is {y.shape}, and should be {x.shape}",))
    if x != y:
        return row._replace(reasons=(f"it is {row.candidate}, and should be {row.reference}",))
    return row._replace(status="equal")


def judge_tensors(
    key: ValueKey, pair: TensorPair, measured: ErrorStats, limits: ErrorLimits
) -> DiffRow:
    """Compare the error of a pair with its limits."""
    status: RowStatus = "close" if measured.greatest else "equal"
    if reasons := tuple(_exceeded_limits(pair, measured, limits)):
        status = "diverged"
    return DiffRow(key, status, _summarize(pair[0]), _summarize(pair[1]), reasons, measured, limits)


def _summarize(value: Value | None) -> ShapeAndDtype | str | None:
    if isinstance(value, TensorReader):
        return ShapeAndDtype(value.shape, value.dtype)
    return "unreadable" if isinstance(value, Unreadable) else value


def _exceeded_limits(pair: TensorPair, measured: ErrorStats, limits: ErrorLimits) -> Iterator[str]:
    """Describe unmatched NaNs and infinities, and the first limit that the finite values exceed."""
    if measured.nans:
        yield f"NaN on one side only, in {format_count(measured.nans, 'element')}"
    if measured.infinities:
        yield f"an infinity that is not matched, in {format_count(measured.infinities, 'element')}"
    if not measured.greatest:
        return
    if not limits.error:
        yield "the values are not equal"
    elif not measured.error <= limits.error:
        yield f"the error is {_format_excess(measured.error, limits.error)}"
    elif abs(measured.gain) > limits.gain:
        way = "large" if measured.gain > 0 else "small"
        yield f"the values are too {way} by {_format_excess(abs(measured.gain), limits.gain)}"
    elif measured.row_error > limits.row_error:
        yield f"the error of one row is {_format_excess(measured.row_error, limits.row_error)}"
    elif outliers := _count_outliers(pair, measured, limits):
        yield f"far more error than in the rest, in {format_count(outliers, 'element')}"


@np.errstate(all="ignore")
def _count_outliers(pair: TensorPair, measured: ErrorStats, limits: ErrorLimits) -> int:
    """Count the elements whose error exceeds the limit for a single element."""
    tolerance = Tolerance(limits.element, limits.element * measured.scale + limits.greatest, "")
    if measured.greatest <= tolerance.atol:
        return 0
    count = 0
    for block in block_pairs(pair):
        if find_mismatches(block.candidate, block.reference, tolerance, True):
            x, y, _ = block.comparable((pair[0].dtype, pair[1].dtype))
            # In a row with a few large values, the error of every element scales with those.
            excess = np.abs(y - x) - limits.error * np.abs(x).max(axis=1, keepdims=True)
            count += int((excess > tolerance.atol + tolerance.rtol * np.abs(x)).sum())
    return count


def format_error(value: float) -> str:
    """Format a relative error, as a percentage unless it is very small or very large."""
    return f"{100 * value:.3g}%" if 1e-4 <= abs(value) < 9.99 else f"{value:.2g}"


def format_count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _format_excess(value: float, limit: float) -> str:
    return f"{format_error(value)} (up to {format_error(limit)} allowed)"
