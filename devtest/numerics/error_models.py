"""How much rounding error a correct result may have, for ``check_op`` and for model comparison.

``check_op`` bounds each element of one kernel's output, with ``KernelTolerance``. Model comparison
bounds the root mean square error of a whole tensor, with ``model_error``.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.host import Array
from devtest.compare.tolerance import EXACT, is_inexact

EXACT_VALUES = CompareOptions(handlers=BY_VALUE, explicit_tolerance=EXACT, check_dtype=False)

# A float64 reference has rounding error of its own, so the float64 tolerance only has to show that
# a result was not computed in float32.
_RELATIVE_TOLERANCES = {torch.float64: 1e-11, torch.float32: 64 * 2.0**-23}
_LOW_PRECISION_ROUNDINGS = 3
_MIN_SQUARES = 1e-280
_GROSS_ERROR = 5e-3
_FLOAT16_MAX = torch.finfo(torch.float16).max


def root_mean_square(values: Array) -> float:
    """Return the root mean square of the finite values, computed without overflow."""
    if values.dtype == np.float64 and _MIN_SQUARES < (total := np.vdot(values, values)) < math.inf:
        return math.sqrt(total / values.size)
    sizes = np.abs(values[np.isfinite(values)]).astype(np.float64)
    peak = float(sizes.max(initial=0))
    return peak * math.sqrt(np.mean(np.square(sizes / peak))) if peak else 0.0


def roughly_equal(first: Array, second: Array) -> bool:
    """Return whether two results are close enough to come from the same formula."""
    if first.shape != second.shape or (np.isfinite(first) != np.isfinite(second)).any():
        return False
    return root_mean_square(first - second) <= 0.1 * root_mean_square(first) + 1e-4


def describe_mismatches(actual: Array, expected: Array, wrong: Array) -> str:
    """Describe the count, the pattern and the worst of the elements marked in ``wrong``."""
    text = compare(np.where(wrong, actual, expected), expected, EXACT_VALUES).describe()
    return text.partition("\n")[2] or text


# The error model of check_op


def relative_tolerance(dtype: torch.dtype, terms: int) -> float:
    """Return the relative error allowed in a ``dtype`` result that sums up to ``terms`` values.

    It grows linearly with ``terms``, as does the error of a serial sum of similar values, or of a
    position computed in floating point. 16-bit kernels are expected to accumulate in float32.
    """
    if not is_inexact(dtype):
        return 0.0
    real = dtype.to_real()
    base = _RELATIVE_TOLERANCES.get(real) or _LOW_PRECISION_ROUNDINGS * torch.finfo(real).eps
    return base + 2 * terms * (2.0**-52 if real is torch.float64 else 2.0**-23)


@dataclasses.dataclass(frozen=True)
class KernelTolerance:
    """The error that ``check_op`` allows in the outputs of one call."""

    dtype: torch.dtype
    """The dtype under test."""
    rtol: float
    terms: int
    """The most values that one output element may sum."""
    floors: Sequence[float]
    """For each output, a magnitude below which its error is absolute and not relative."""
    is_low_precision: bool
    """Whether an input has fewer than 32 bits."""
    slack: float = 1.0
    """The user's factor, which ``rtol`` includes."""
    only_integers: bool = False
    """Whether floating outputs are left unchecked."""
    only_floats: bool = False
    """Whether integer outputs are left unchecked."""
    saturates: bool = False
    """Whether the inputs are so large that functions of them may underflow or reach a limit."""
    checks_zero_signs: bool = False
    """Whether an output that only copies input elements must keep -0.0."""
    checks_masks: bool = False
    """Whether an expected infinity is a mask that the operator has set, and not an overflow."""
    outliers: float = 0.0
    """The fraction of the elements that may be off by any finite amount."""
    order: int = 0
    """Which derivative the outputs are: 0 for the forward pass."""

    @classmethod
    def for_inputs(
        cls,
        dtype: torch.dtype,
        input_dtypes: Sequence[torch.dtype],
        terms: int,
        floors: Sequence[float],
        slack: float,
    ) -> Self:
        """Return the tolerance of the least precise input, multiplied by ``slack``."""
        # Nothing computes in 8 bits, and the values of the inputs are exact.
        dtypes = [torch.bfloat16 if _is_float8(x) else x for x in input_dtypes or [dtype]]
        rtol = max(relative_tolerance(each, terms) for each in (*dtypes, torch.float64))
        limit = _RELATIVE_TOLERANCES[torch.float32]
        is_low_precision = any(relative_tolerance(each, 0) > limit for each in dtypes)
        return cls(dtype, rtol * slack, terms, floors, is_low_precision, slack)

    def for_short_dims(self) -> Self:
        """Return a looser tolerance for very short dims.

        There the rounding error of a mean can be as large as the differences between the elements.
        """
        if not self.is_low_precision:
            return self
        return dataclasses.replace(self, rtol=2 * self.rtol, outliers=0.01)

    def for_gradients(self, order: int, is_degenerate: bool) -> Self:
        """Return a looser tolerance for a backward pass.

        A backward pass has more cancellation, and starts from rounded outputs. It may also divide
        by a tiny value, as when it normalizes two elements or a constant. Perturbing the inputs
        does not reveal that, so such degenerate inputs are checked only for gross errors. So are
        second derivatives.
        """
        rtol = self.rtol * 2 * order
        if is_degenerate or order == 2:
            rtol = max(rtol, _GROSS_ERROR)
        if is_degenerate:
            rtol *= 2
        outliers = 0.05 * order if self.is_low_precision else 0.0
        return dataclasses.replace(self, rtol=rtol, outliers=outliers, order=order)

    def headroom(self, dtype: torch.dtype) -> float:
        """Return how many times larger than the result an intermediate value may be.

        Overflow is accepted in a result that is within this factor of the dtype's maximum.
        float16's whole range is in common use, so it gets headroom only in derivatives.
        """
        return 4.0**self.order * (1 if torch.finfo(dtype).max <= _FLOAT16_MAX else 256)

    def allowed_error(self, index: int, expected: Array, dtype: torch.dtype) -> Array:
        """Return the error allowed in each element of an output, ignoring its conditioning."""
        info = torch.finfo(dtype)
        floor = self.floors[index] if index < len(self.floors) else 0.0
        # float16's subnormals are in common use. Those of other dtypes may be flushed to zero.
        underflow = info.tiny * (2 * info.eps if info.max <= _FLOAT16_MAX else 1)
        typical = _root_mean_square_of_nonzero(expected) + floor
        if _is_float8(dtype):  # It is rounded once, from a result that has the inputs' error.
            return (self.rtol + info.eps) * np.abs(expected) + self.rtol * typical + info.tiny
        rtol = max(self.rtol, relative_tolerance(dtype, self.terms) * min(self.slack, 1))
        return rtol * np.abs(expected) + (rtol * typical + underflow)


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _root_mean_square_of_nonzero(values: Array) -> float:
    nonzero = np.count_nonzero(values)
    return root_mean_square(values) * math.sqrt(values.size / nonzero) if nonzero else 0.0


# The error models of diff_runs and diff_models. Each error is the root mean square of the
# difference, relative to that of the reference.

MAX_MASK_FILL = -9984.0
"""The highest value that attention masks are filled with: -10,000, rounded to bfloat16."""


@functools.cache
def model_error(dtype: torch.dtype) -> float:
    """Return the error allowed in the activations of a whole model that computes in ``dtype``.

    A 16-bit result is rounded once for each operator, since kernels accumulate in float32. In
    float32 and float64 every partial sum is rounded, so their error is a larger multiple of eps.
    """
    if not is_inexact(dtype):
        return 0.0
    info = torch.finfo(dtype.to_real())
    return {64: 1e-10, 32: 1e-4, 16: min(8 * info.eps, 1 / 32)}.get(info.bits, info.eps / 2)


def single_op_error(dtype: torch.dtype) -> float:
    """Return a generous bound on the error of one operator that computes in ``dtype``."""
    info = torch.finfo(dtype.to_real())
    return info.eps / 2 if info.bits < 32 else model_error(dtype) / 8


def least_precise(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype with the largest ``model_error``."""
    return max(dtypes, key=model_error)


def find_mask_fill(x: Array, y: Array, dtypes: tuple[torch.dtype, torch.dtype]) -> Array | None:
    """Mark where two arrays both hold an attention mask's fill value. None means that neither can.

    A fill is over 100 times as large as any other value, and the same on both sides, except that
    each side may round it, or may use the lowest value of its own dtype.
    """
    if not all(dtype.is_floating_point for dtype in dtypes) or x.min() > MAX_MASK_FILL:
        return None
    first, second = map(torch.finfo, dtypes)
    is_rounded = np.abs(x - y) <= max(first.eps, second.eps) * -x
    is_lowest = (x <= 0.99 * first.min) & (y <= 0.99 * second.min)
    fill: Array = (x <= MAX_MASK_FILL) & (is_rounded | is_lowest)
    others = np.abs(x[~fill]).max(initial=0)
    return fill if others < -x[fill].max(initial=-math.inf) / 100 else None
