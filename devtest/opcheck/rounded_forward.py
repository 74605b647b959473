"""The errors in a gradient that come from rounding inside a correct forward pass.

A torch reference shows them when it runs in the kernel's dtypes. Without one, the gradient is
compared with the operator's own in float64, and small relative changes of the inputs miss them.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.numerics.error_models import relative_tolerance
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.reference import as_array

_SCALE, _COLLAPSE = 8, 1e-3
"""A saturating gradient shrinks by the second factor if the inputs grow by the first."""


@dataclasses.dataclass(frozen=True, eq=False)
class RoundedForward:
    """One gradient of a backward pass, which is ``op`` on ``call``."""

    forward: ForwardPass
    op: OpUnderTest
    call: OpCall
    index: int
    expected: Array
    dtype: torch.dtype

    def unexplained(self, actual: Array, wrong: Array) -> Array:
        """Return ``wrong`` without the elements that rounding in the forward pass explains."""
        wrong = wrong & ~self._cancels(actual)
        return wrong

    def _cancels(self, actual: Array) -> Array:
        """Mark the saturated elements whose error is one rounding of cotangent times output.

        The gradient of a softmax or a tanh is a difference of terms of that size, however small it
        is itself. One that is small because the inputs are large, as in a norm, does not saturate.
        """
        size = 0.0
        for index, slot in self.forward.cotangent_slots.items():
            outputs = np.fmin(np.abs(as_array(self.forward.outputs[index])), 1)
            size = max(size, (np.abs(as_array(self.call.data[slot])) * outputs).max(initial=0))
        scaled = {slot: _SCALE * x for slot, x in self._inputs().items()}
        saturates = np.abs(self._gradient_at(scaled)) < _COLLAPSE * np.abs(self.expected)
        is_close = np.abs(actual - self.expected) <= relative_tolerance(self.dtype, 0) / 3 * size
        return np.asarray(saturates & is_close)

    def _inputs(self) -> dict[int, torch.Tensor]:
        data = self.call.data
        return {slot: torch.from_numpy(as_array(data[slot])) for slot in self.forward.grad_slots}

    def _gradient_at(self, inputs: Mapping[int, torch.Tensor]) -> Array:
        """Return the true gradient for other inputs, or the expected one if they are invalid."""
        call = self.forward.call.with_values(inputs)
        if not self.forward.op.accepts(call):
            return self.expected
        gradients = self.op.expected_or_none(self.call.with_values(inputs))
        return np.asarray(gradients[self.index]) if gradients else self.expected
