"""What NaN, the infinities and the signed zeros oblige an operator to do.

A reference's behaviour on them is often an accident of its formula, such as ``0 * inf``. So an
operator is blamed only where any sound formula would agree.
"""

from collections.abc import Callable

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.opcheck.call import Call
from devtest.opcheck.operator import Invalid, OpUnderTest

_TINY = -1e-30
_NOISE = 1e-13


class Specials:
    """The special values in the inputs of one call."""

    def __init__(self, subject: OpUnderTest, call: Call, minds_zero_signs: bool) -> None:
        self._subject, self._call, self._minds_zero_signs = subject, call, minds_zero_signs
        arrays = [_parts(call.leaves[slot].values) for slot in call.inexact_slots()]
        self._values = np.concatenate([np.empty(0), *arrays])
        self._nans = int(np.isnan(self._values).sum())
        self._infinities = int(np.isinf(self._values).sum())
        self._is_complex = any(x.values.is_complex() for _, x in call.operands())

    @property
    def leave_ties(self) -> bool:
        """Whether there are ties that no nudge can break."""
        return self._nans > 1 or self._infinities > 1

    def binds(self, truth: Array) -> bool:
        """Say whether an output must be finite wherever the truth is.

        Formulas differ in how far they spread a NaN, whether it was given or they made it. But an
        infinity that spreads to nothing in the truth is a mask, and must not spread in the result.
        """
        if self._nans or (self._infinities and self._is_complex):
            return False
        traces = int((~np.isfinite(truth)).sum())
        stay_put = 1 < traces <= self._infinities and not np.isnan(truth).any()
        return not self._infinities or not traces or stay_put

    def wrong(self, index: int, actual: Array, truth: Array) -> Array:
        """Return the mask of elements that are wrong where the truth is not finite."""
        wrong = np.zeros(truth.shape, bool)
        if self._is_complex or truth.dtype.kind != "f":
            return wrong
        if self._nans and (dropped := np.isnan(truth) & ~np.isnan(actual)).any():
            reach = 1 + 2 * float(np.abs(self._values[np.isfinite(self._values)]).max(initial=0))
            low, high = (self._truth_with(index, torch.isnan, x) for x in (-reach, reach))
            if low is not None and high is not None:
                # Not by rounding alone, as through the cosine of a right angle.
                follows = np.abs(low - high) > _NOISE * (reach + np.abs(low))
                wrong |= dropped & follows & np.isfinite(low) & np.isfinite(high)
        if self._infinities:
            wrong |= np.isinf(truth) & (actual != truth) & ~np.isnan(actual)
            # Where infinities mostly vanish from the result they are a mask, and all may be masked.
            share = self._infinities / len(self._values)
            if truth.size and not np.isnan(truth).any() and np.isinf(truth).mean() < 0.75 * share:
                wrong |= np.isinf(truth) & np.isnan(actual)
        return wrong

    def subtler_fault(
        self, index: int, actual: Array, truth: Array, dtype: torch.dtype | None
    ) -> str | None:
        """Find the faults that are too small for any tolerance, but leave a sure sign."""
        if actual.dtype.kind != "f" or truth.dtype.kind != "f":
            return None
        if self._minds_zero_signs and self._loses_negative_zero(index, actual, truth):
            return "only selects elements of its input, but turns -0.0 into +0.0."
        if dtype and dtype.itemsize == 2 and _is_truncated(actual, truth, dtype):
            return "is rounded towards zero, and not to the nearest value."
        return None

    def _loses_negative_zero(self, index: int, actual: Array, truth: Array) -> bool:
        lost = (truth == 0) & np.signbit(truth) & ~np.signbit(actual)
        if not lost.any() or ((self._values == 0) & ~np.signbit(self._values)).any():
            return False
        copied = truth[truth != 0]
        if len(copied) < 2 or not np.isin(copied, self._values).all():
            return False
        # A clamp or a sum may give either zero. A copy hands on whatever stands in its place.
        marked = self._truth_with(index, lambda x: x == 0, _TINY)
        return marked is not None and bool((lost & (marked == _TINY)).any())

    def _truth_with(
        self, index: int, where: Callable[[torch.Tensor], torch.Tensor], value: float
    ) -> Array | None:
        """Return the truth if ``value`` stood wherever the inputs satisfy ``where``."""
        call = self._call
        tensors = {slot: call.leaves[slot].values.double() for slot in call.inexact_slots()}
        changed = {slot: x.masked_fill(where(x), value) for slot, x in tensors.items()}
        try:
            before, after = (
                self._subject.truth(c)[index] for c in (call, call.with_values(changed))
            )
        except Invalid:
            return None
        is_comparable = before is not None and after is not None and before.shape == after.shape
        return after if is_comparable else None


def _is_truncated(actual: Array, truth: Array, dtype: torch.dtype) -> bool:
    """Say whether many different values are each the neighbour on the side of zero."""
    info = torch.finfo(dtype)
    normal = (np.abs(truth) > info.tiny) & (np.abs(truth) < info.max)
    if normal.sum() < 100 or not (np.abs(actual[normal]) <= np.abs(truth[normal])).mean() > 0.98:
        return False
    exact, first = np.unique(truth[normal], return_index=True)
    spacing = np.ldexp(info.eps, np.frexp(exact)[1] - 1)
    cut, nearest = np.trunc(exact / spacing) * spacing, np.rint(exact / spacing) * spacing
    telling = cut != nearest
    # Values that huddle between a few neighbours can all go one way by chance.
    is_spread = len(np.unique(cut[telling])) >= 40 and telling.mean() <= 0.7
    return bool(is_spread and (actual[normal][first] == cut)[telling].mean() > 0.98)


def _parts(values: torch.Tensor) -> Array:
    real = torch.view_as_real(values) if values.is_complex() else values
    return real.double().numpy().ravel()
