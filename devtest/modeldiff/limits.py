"""How much two tensors may differ, and in what ways a pair goes beyond that."""

import functools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from devtest.compare.elements import find_mismatches
from devtest.compare.tolerance import Tolerance, is_inexact
from devtest.modeldiff.blocks import blocks, cleaned
from devtest.modeldiff.measuring import Measurement
from devtest.modeldiff.sources import Source
from devtest.tensors.dtype_sets import dtype_name

_ROW, _ELEMENT = 4, 10
"""How many times the error of the whole tensor one row may have, and one element."""
_GROWTH = 3
"""How many times the error that is known to be fair a tensor may have."""
_MOST_INHERITED = 0.25
_RECENT = 4
"""For how many tensors the error of a single row or element is passed on."""


class Limits(NamedTuple):
    """Bounds on the figures of a ``Measurement``."""

    error: float
    gain: float
    row_error: float
    element: float
    """An element may be off by this share of its own size plus the tensor's scale..."""
    greatest: float
    """...and by this much more."""
    origin: str

    @classmethod
    def around(cls, error: float, origin: str) -> "Limits":
        return cls(error, error, _ROW * error, _ELEMENT * error, 0.0, origin)


EXACT = Limits.around(0.0, "integers must be equal")


@functools.cache
def usual_error(dtype: torch.dtype) -> float:
    """Return the error that a correct model of some depth has in this dtype.

    Narrow dtypes round once for each operator, since those add in float32. Wide ones round each
    partial sum, in an order that varies.
    """
    if not is_inexact(dtype):
        return 0.0
    info = torch.finfo(dtype.to_real())
    return {64: 1e-10, 32: 1e-4, 16: min(8 * info.eps, 1 / 32)}.get(info.bits, info.eps / 2)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=usual_error)


def _one_rounding(dtype: torch.dtype) -> float:
    """Return an error that no single operator should need to exceed, with room to spare."""
    info = torch.finfo(dtype.to_real())
    return info.eps / 2 if info.bits < 32 else usual_error(dtype) / 8


def for_replicas(dtype: torch.dtype) -> Limits:
    if not is_inexact(dtype):
        return EXACT
    return Limits.around(_one_rounding(dtype), f"one rounding to {dtype_name(dtype)}")


def like(good: Measurement, dtype: torch.dtype, origin: str) -> Limits:
    """Allow a few times the error of a run that is known to be correct."""
    # The error of a few values is small or large by chance.
    luck = 1 / math.sqrt(good.count or 1)
    floor = _one_rounding(dtype) * (1 + 4 * luck)
    error = max(_GROWTH * good.error, floor)
    return Limits(
        error,
        gain=min(error, 2 * abs(good.gain) + good.error + floor / 2 + luck * error),
        row_error=max(_GROWTH * good.row_error, 2 * error),
        element=4 * floor,
        greatest=4 * good.greatest,
        origin=origin,
    )


class Inheritance:
    """The error of the tensors that have passed so far, which later ones may inherit."""

    def __init__(self, precision: torch.dtype | None = None) -> None:
        self._dtype = precision or torch.float64
        self._error = self._gain = 0.0
        self._recent: deque[Measurement] = deque(maxlen=_RECENT)

    def precision(self, dtype: torch.dtype) -> torch.dtype:
        """A float32 tensor is no more precise than the bfloat16 ones that it was made from."""
        return coarsest(dtype, self._dtype)

    def limits(self, dtype: torch.dtype, measured: Measurement) -> Limits:
        dtype = self.precision(dtype)
        usual, origin = usual_error(dtype), f"the {dtype_name(dtype)} default"
        inherited = min(_GROWTH * self._error, _MOST_INHERITED)
        if inherited > usual:
            origin = f"{_GROWTH} times the error of earlier tensors, in {dtype_name(dtype)}"
        error = max(usual, inherited)
        # Errors are correlated, so some of what is mere noise shows as a gain.
        noise = math.sqrt(
            max((measured.error - measured.gain) * (measured.error + measured.gain), 0)
        )
        gain = max(0.75 * usual, 1.25 * self._gain, 0.6 * noise)
        gain = min(max(gain, 2 * error / math.sqrt(measured.count or 1)), error)
        row = max((before.row_error for before in self._recent), default=0)
        element = max((before.greatest / before.scale for before in self._recent), default=0)
        greatest = element * measured.scale
        if self._recent and _only_keeps_error(measured, self._recent[-1]):
            row, greatest = math.inf, measured.greatest
        return Limits(
            error,
            gain,
            row_error=max(_ROW * error, _GROWTH * row),
            element=_ELEMENT * error,
            greatest=greatest,
            origin=origin,
        )

    def add(self, measured: Measurement, dtype: torch.dtype) -> None:
        if measured.error:
            self._dtype = self.precision(dtype)
            self._error = max(self._error, measured.error)
            self._gain = max(self._gain, abs(measured.gain))
            self._recent.append(measured)


def _only_keeps_error(now: Measurement, before: Measurement) -> bool:
    """An activation function adds no error, but shrinks most rows so that another's stands out."""
    is_alike = now.count == before.count and before.scale / 16 < now.scale <= 1.01 * before.scale
    return is_alike and now.greatest <= 1.25 * before.greatest


def objections(
    reference: Source, candidate: Source, measured: Measurement, limits: Limits
) -> Iterator[str]:
    """Word each limit that is exceeded. Of the finite ones only the broadest is named."""
    if measured.nans:
        yield f"NaN on one side only, in {counted(measured.nans, 'element')}"
    if measured.infinities:
        yield f"an infinity that is not matched, in {counted(measured.infinities, 'element')}"
    if not measured.greatest:
        return
    if not limits.error:
        yield "the values are not equal"
    elif not measured.error <= limits.error:
        yield f"the error is {_beyond(measured.error, limits.error)}"
    elif abs(measured.gain) > limits.gain:
        way = "large" if measured.gain > 0 else "small"
        yield f"the values are too {way} by {_beyond(abs(measured.gain), limits.gain)}"
    elif measured.row_error > limits.row_error:
        yield f"the error of one row is {_beyond(measured.row_error, limits.row_error)}"
    elif outliers := _count_outliers(reference, candidate, measured, limits):
        yield f"far more error than in the rest, in {counted(outliers, 'element')}"


def _count_outliers(
    reference: Source, candidate: Source, measured: Measurement, limits: Limits
) -> int:
    tolerance = Tolerance(limits.element, limits.element * measured.scale + limits.greatest, "")
    if measured.greatest <= tolerance.atol:
        return 0
    count = 0
    for block in blocks(reference, candidate):
        if find_mismatches(block.candidate, block.reference, tolerance, True):
            with np.errstate(all="ignore"):
                x, y, _ = cleaned(block, (reference.dtype, candidate.dtype))
            # In a sparse row, the few large values set the size of every error.
            excess = np.abs(y - x) - limits.error * np.abs(x).max(axis=1, keepdims=True)
            count += int((excess > tolerance.atol + tolerance.rtol * np.abs(x)).sum())
    return count


def share(value: float) -> str:
    """Show a relative error, as a percentage unless that would be hard to read."""
    return f"{100 * value:.3g}%" if 1e-4 <= abs(value) < 9.99 else f"{value:.2g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _beyond(value: float, limit: float) -> str:
    return f"{share(value)} (up to {share(limit)} allowed)"
