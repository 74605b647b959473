"""What an operator must return when its inputs hold NaN, infinities or signed zeros.

What a reference gives for these is often an accident of its formula, such as ``0 * inf``. So a
difference is reported only where every reasonable formula would agree with the reference.
"""

from collections.abc import Callable

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.opcheck.call import OpCall
from devtest.opcheck.operator import OpUnderTest

_MARKER = -1e-30
_ROUNDING_NOISE = 1e-13


class SpecialValues:
    """The special values in the inputs of one call."""

    def __init__(self, op: OpUnderTest, call: OpCall) -> None:
        self._op, self._call = op, call
        arrays = [_real_parts(call.data[slot]) for slot in call.inexact_slots()]
        self._values = np.concatenate([np.empty(0), *arrays])
        self._nans = int(np.isnan(self._values).sum())
        self._infinities = int(np.isinf(self._values).sum())
        self._is_complex = any(dtype.is_complex for dtype in call.tensor_dtypes())

    @property
    def has_unbreakable_ties(self) -> bool:
        """Whether there are ties that no perturbation of the inputs can break."""
        return self._nans > 1 or self._infinities > 1

    def requires_finite(self, expected: Array) -> bool:
        """Return whether an output must be finite wherever the expected one is.

        Formulas differ in how far they spread a NaN, whether it is an input or they produce it. But
        an infinity that does not spread in the reference is a mask, and must not spread at all.
        """
        if self._nans or (self._infinities and self._is_complex):
            return False
        non_finite = int((~np.isfinite(expected)).sum())
        do_not_spread = 1 < non_finite <= self._infinities and not np.isnan(expected).any()
        return not self._infinities or not non_finite or do_not_spread

    def wrong_non_finite(self, index: int, actual: Array, expected: Array) -> Array:
        """Return a mask of the elements that are wrong where a NaN or an infinity is expected."""
        wrong = np.zeros(expected.shape, bool)
        if self._is_complex or expected.dtype.kind != "f":
            return wrong
        if self._nans and (dropped := np.isnan(expected) & ~np.isnan(actual)).any():
            # A NaN is required only in outputs that depend on the input element that holds it.
            large = 1 + 2 * float(np.abs(self._values[np.isfinite(self._values)]).max(initial=0))
            low, high = (self._expected_with(index, torch.isnan, x) for x in (-large, large))
            if low is not None and high is not None:
                # Rounding alone, as in a factor of cos(pi / 2), does not count as a dependence.
                depends = np.abs(low - high) > _ROUNDING_NOISE * (large + np.abs(low))
                wrong |= dropped & depends & np.isfinite(low) & np.isfinite(high)
        if self._infinities:
            is_inf = np.isinf(expected)
            wrong |= is_inf & (actual != expected) & ~np.isnan(actual)
            # Infinities that mostly vanish from the result are a mask, which may cover a whole row.
            fraction = self._infinities / len(self._values)
            if expected.size and not np.isnan(expected).any() and is_inf.mean() < 0.75 * fraction:
                wrong |= is_inf & np.isnan(actual)
        return wrong

    def loses_negative_zero(self, index: int, actual: Array, expected: Array) -> bool:
        """Return whether an output that only copies input elements turns -0.0 into +0.0."""
        lost = (expected == 0) & np.signbit(expected) & ~np.signbit(actual)
        if not lost.any() or ((self._values == 0) & ~np.signbit(self._values)).any():
            return False
        nonzero = expected[expected != 0]
        if len(nonzero) < 2 or not np.isin(nonzero, self._values).all():
            return False
        # A clamp or a sum may give either zero. Only a copy passes on a marker in the zero's place.
        marked = self._expected_with(index, lambda x: x == 0, _MARKER)
        return marked is not None and bool((lost & (marked == _MARKER)).any())

    def _expected_with(
        self, index: int, where: Callable[[torch.Tensor], torch.Tensor], value: float
    ) -> Array | None:
        """Return an expected output with ``value`` in place of the inputs that ``where`` marks."""
        call = self._call
        tensors = {slot: call.data[slot].double() for slot in call.inexact_slots()}
        changed = call.with_values({s: x.masked_fill(where(x), value) for s, x in tensors.items()})
        original = self._op.expected_or_none(call)
        if not (original and (replaced := self._op.expected_or_none(changed))):
            return None
        before, after = original[index], replaced[index]
        is_comparable = before is not None and after is not None and before.shape == after.shape
        return after if is_comparable else None


def _real_parts(values: torch.Tensor) -> Array:
    real = torch.view_as_real(values) if values.is_complex() else values
    return real.double().numpy().ravel()
