"""The errors in a gradient that come from rounding inside a correct forward pass.

A torch reference shows them when it runs in the kernel's dtypes. Without one, the gradient is
compared with the operator's own in float64, and small relative changes of the inputs miss them.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall
from devtest.opcheck.operator import COTANGENT, OpUnderTest
from devtest.opcheck.reference import ExpectedOutputs, as_array

_ROUNDS = 4
_FLOAT64_NOISE = 1e-15
_JUMP, _GROSS_ERROR = 0.01, 0.1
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
        if wrong.any() and not self.forward.op.derivative_of and self.is_at_a_tie(wrong):
            return np.asarray(wrong & ~np.isfinite(actual))
        return wrong

    def is_at_a_tie(self, wrong: Array) -> bool:
        """Return whether there are enough ties. Each moves a gradient to some other element."""
        return bool(wrong.sum() <= 2 * self._jumps().sum())

    def _cancels(self, actual: Array) -> Array:
        """Mark the saturated elements whose error is one rounding of cotangent times output.

        The gradient of a softmax or a tanh is a difference of terms of that size, however small it
        is itself. One that is small because the inputs are large, as in a norm, does not saturate.
        """
        size = 0.0
        for index, slot in self.forward.cotangent_slots.items():
            outputs = np.fmin(np.abs(as_array(self.forward.outputs[index])), 1)
            if self.forward.op.derivative_of:  # Its outputs have cancelled already.
                outputs = np.ones(outputs.shape)
            size = max(size, (np.abs(as_array(self.call.data[slot])) * outputs).max(initial=0))
        names, inputs = self.call.names, self._inputs()
        scaled = {s: _SCALE * x for s, x in inputs.items() if not names[s].startswith(COTANGENT)}
        limit = _COLLAPSE * np.abs(self.expected) + _FLOAT64_NOISE * size
        saturates = np.abs(self._gradient_at(scaled)) < limit
        is_close = np.abs(actual - self.expected) <= relative_tolerance(self.dtype, 0) / 3 * size
        return np.asarray(saturates & is_close)

    def _jumps(self) -> Array:
        """Mark where the gradient jumps between inputs that the forward pass cannot tell apart.

        Inputs far below 1 are lost in a sum with 1 or in an exponential. The results are then tied,
        and a top-k of them may select other elements than it does in float64.
        """
        jumps = np.zeros(self.expected.shape, bool)
        op, call = self.forward.op, self.forward.call
        limit = _JUMP * np.abs(self.expected[np.isfinite(self.expected)]).max(initial=0)
        outputs = op.expected_or_none(call)
        for inputs in self._nudged_inputs():
            if self._rounds_alike(outputs, op.expected_or_none(call.with_values(inputs))):
                jumps |= np.abs(self._gradient_at(inputs) - self.expected) > limit
        return jumps

    def _nudged_inputs(self) -> Iterator[dict[int, torch.Tensor]]:
        """Yield the inputs with the small elements moved by the rounding error of 1."""
        generator, inputs = torch.Generator().manual_seed(0), self._inputs()
        for _ in range(_ROUNDS):
            steps = {}
            for slot, x in inputs.items():
                noise = torch.rand(x.shape, generator=generator, dtype=x.dtype, device="cpu")
                is_small = (x != 0) & (x.abs() < 1)
                steps[slot] = (2 * noise - 1) * torch.finfo(self.dtype).eps * is_small
            for sign in (1, -1):
                yield {slot: x + sign * steps[slot] for slot, x in inputs.items()}

    def _rounds_alike(self, first: ExpectedOutputs | None, second: ExpectedOutputs | None) -> bool:
        if first is None or second is None or len(first) != len(second):
            return False
        rtol = relative_tolerance(self.dtype, 0)
        pairs = (
            x
            for i, x in enumerate(zip(first, second, strict=True))
            if i in self.forward.cotangent_slots
        )
        return all(
            x is not None and y is not None and x.shape == y.shape and np.allclose(x, y, rtol, 0)
            for x, y in pairs
        )

    def _inputs(self) -> dict[int, torch.Tensor]:
        data = self.call.data
        return {slot: torch.from_numpy(as_array(data[slot])) for slot in self.forward.grad_slots}

    def _gradient_at(self, inputs: Mapping[int, torch.Tensor]) -> Array:
        """Return the true gradient for other inputs, or the expected one if they are invalid."""
        if not self.forward.op.accepts(self.forward.call.with_values(inputs)):
            return self.expected
        gradients = self.op.expected_or_none(self.call.with_values(inputs))
        return np.asarray(gradients[self.index]) if gradients else self.expected


def follows_rounded_tie(forward: ForwardPass) -> bool:
    """Return whether ties make its gradient differ from the one in the widest dtype."""
    op, call = forward.backward()
    try:
        pairs = list(zip(op.run(call).outputs, op.expected(call), strict=True))
    except Exception:
        return False
    differs = False
    for index, (gradient, expected) in enumerate(pairs):
        if expected is None or expected.shape != gradient.shape:
            return False
        actual = as_array(gradient)
        wrong = ~(np.abs(actual - expected) <= _GROSS_ERROR * root_mean_square(expected))
        if wrong.any():
            rounded = RoundedForward(forward, op, call, index, expected, gradient.dtype)
            if not rounded.is_at_a_tie(wrong) or not np.isfinite(actual).all():
                return False
            differs = True
    return differs
