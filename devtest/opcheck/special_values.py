"""What an operator must return when the inputs of a call hold NaN, infinities or signed zeros."""

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.opcheck.call import OpCall, real_parts
from devtest.opcheck.operator import OpUnderTest
from devtest.opinfo.info import Function

_ZERO_MARKER = -1e-30
_ROUNDING_NOISE = 1e-13


class SpecialValues:
    """The rules for one call.

    What a reference gives for these is often an accident of its formula, such as ``0 * inf``. So a
    difference is reported only where every reasonable formula would agree with the reference.
    """

    def __init__(self, op: OpUnderTest, call: OpCall) -> None:
        self._op, self._call = op, call
        arrays = [real_parts(call.data[slot]).double().numpy() for slot in call.inexact_slots()]
        self._values = np.concatenate([np.empty(0), *arrays])
        self._nans = int(np.isnan(self._values).sum())
        self._infinities = int(np.isinf(self._values).sum())
        self._is_complex = any(dtype.is_complex for dtype in call.tensor_dtypes())
        self.has_unbreakable_ties = self._nans > 1 or self._infinities > 1
        """Whether there are ties that no perturbation of the inputs can break."""

    def requires_finite(self, expected: Array) -> bool:
        """Return whether an output must be finite wherever the expected one is.

        Correct formulas differ in which outputs a NaN reaches, so inputs with NaN require nothing.
        But if the reference keeps infinite inputs from spreading, they are a mask, and the operator
        must not spread them either.
        """
        if self._nans or (self._infinities and self._is_complex):
            return False
        non_finite = int((~np.isfinite(expected)).sum())
        do_not_spread = 1 < non_finite <= self._infinities and not np.isnan(expected).any()
        if not self._infinities or not non_finite or do_not_spread:
            return True
        return not np.isnan(expected).any() and self._is_declared_mask()

    def _is_declared_mask(self) -> bool:
        """Return whether ``valid`` has accepted -inf where it would reject +inf."""
        call = self._call
        if not self._op.has_exact_domain or np.isposinf(self._values).any():
            return False
        data = {slot: call.data[slot] for slot in call.inexact_slots()}
        flipped = {slot: x.where(~x.isinf(), -x) for slot, x in data.items()}
        return not self._op.in_domain(call.with_values(flipped))

    def wrong_non_finite(self, index: int, actual: Array, expected: Array) -> Array:
        """Return a mask of the elements that are wrong where a NaN or an infinity is expected."""
        wrong = np.zeros(expected.shape, bool)
        if self._is_complex or expected.dtype.kind != "f":
            return wrong
        if self._nans and (dropped := np.isnan(expected) & ~np.isnan(actual)).any():
            # A NaN is required only in outputs that depend on the input element that holds it.
            large = 1 + 2 * float(np.abs(self._values[np.isfinite(self._values)]).max(initial=0))
            low = self._expected_with(index, expected.shape, torch.isnan, -large)
            high = self._expected_with(index, expected.shape, torch.isnan, large)
            if low is not None and high is not None:
                # Rounding alone, as in a factor of cos(pi / 2), does not count as a dependence.
                depends = np.abs(low - high) > _ROUNDING_NOISE * (large + np.abs(low))
                wrong |= dropped & depends & np.isfinite(low) & np.isfinite(high)
        if self._infinities:
            is_inf = np.isinf(expected)
            # In another dtype, a coefficient that is nearly zero may have the other sign.
            is_excused = ~np.isfinite(actual) if self._op.is_own_reference else np.isnan(actual)
            wrong |= is_inf & (actual != expected) & ~is_excused
            # Infinities that mostly vanish from the result are a mask, which may cover a whole row.
            fraction = self._infinities / len(self._values)
            if expected.size and not np.isnan(expected).any() and is_inf.mean() < 0.75 * fraction:
                wrong |= is_inf & np.isnan(actual)
        return wrong

    def loses_negative_zero(self, index: int, lost: Array, expected: Array) -> bool:
        """Return whether an output only copies elements, and some of the ``lost`` -0.0 too."""
        if ((self._values == 0) & ~np.signbit(self._values)).any():
            return False
        nonzero = expected[expected != 0]
        if len(nonzero) < 2 or not np.isin(nonzero, self._values).all():
            return False
        # A clamp or a sum may give either zero. Only a copy also preserves a tiny marker value.
        marked = self._expected_with(index, expected.shape, lambda x: x == 0, _ZERO_MARKER)
        return marked is not None and bool((lost & (marked == _ZERO_MARKER)).any())

    def _expected_with(
        self, index: int, shape: tuple[int, ...], where: Function, value: float
    ) -> Array | None:
        """Return an expected output with ``value`` in place of the inputs that ``where`` marks.

        Return None if the reference rejects that input, or the output no longer has ``shape``.
        """
        call = self._call
        tensors = {slot: call.data[slot].double() for slot in call.inexact_slots()}
        changed = call.with_values({s: x.masked_fill(where(x), value) for s, x in tensors.items()})
        outputs = self._op.expected_or_none(changed)
        output = outputs[index] if outputs else None
        return output if output is not None and output.shape == shape else None
