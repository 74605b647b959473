"""``OpTest.check_grad``: running the declared call forward and backward.

The finite differences and the tolerances are in ``numerics/gradient_checks.py``.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from devtest.core.equality import EqualityAssertions
from devtest.declarative.declared_call import DeclaredCall, NamedValues
from devtest.declarative.declared_values import OutputChecker, is_floating
from devtest.errors import UsageError, with_note
from devtest.numerics.gradient_checks import (
    check_weighted_gradient,
    gradient_tolerance,
    gradients_of,
    random_cotangents,
    widen,
)
from devtest.tensors.dtype_sets import dtype_name
from devtest.torch_names.decorators import wrapper_set_seed

__unittest = __tracebackhide__ = True

Tensors = Sequence[torch.Tensor]


@dataclasses.dataclass
class OpGradientCheck:
    """The gradients of some inputs, through some outputs, on one device."""

    test: EqualityAssertions
    call: DeclaredCall
    device: str
    checked: Sequence[str]
    """The names of the inputs whose gradients are checked."""
    through: Sequence[str]
    """The names of the outputs that get a cotangent."""
    frozen: Sequence[str]
    """The names of the inputs that do not require grad."""
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        self._where = f"of {self.call.name} on {self.device}"
        if not (self.checked and self.through):
            raise UsageError("check_grad needs at least one input and one output. Name them.")
        for name in self.checked:
            if name in self.frozen:
                raise UsageError(f"{name!r} is both to be checked and in `no_grad_set`. Keep one.")
            if not is_floating(self.call.inputs.values[name]):
                raise UsageError(
                    f"The input {name!r} is not a floating tensor, so has no gradient."
                )
        outputs = self._forward(self._inputs())
        self.through = [name for name in self.through if is_floating(outputs[name])]
        if not self.through:
            raise UsageError("No output in `output_names` is floating, so none has a gradient.")
        self._outputs = [outputs[name].detach().cpu() for name in self.through]

    def against_given(self, grads: Any, grad_outputs: Any) -> None:
        """Compare the gradients with ``grads``.

        Without ``grad_outputs``, the loss is the mean of the outputs' means, as in Paddle.
        """
        expected = self._read_arrays("user_defined_grads", grads, self.checked)
        if grad_outputs is None:
            count = len(self._outputs)
            cotangents = [torch.ones(y.shape).double() / (y.numel() * count) for y in self._outputs]
            note = (
                "`user_defined_grads` is taken as the gradient of the mean of the outputs. For "
                "another loss, pass `user_defined_grad_outputs`."
            )
        else:
            cotangents, note = self._given_cotangents(grad_outputs), "For the given cotangent."
        actual = self._gradients(cotangents)
        with with_note(note):
            self._compare(actual, expected, cotangents)

    def against_differences(self, step: float | None, grad_outputs: Any) -> None:
        """Check the widened gradients by finite differences, then compare the others to them."""
        if grad_outputs is None:
            generator = torch.Generator().manual_seed(torch.initial_seed())
            cotangents = random_cotangents(self._outputs, generator)
        else:
            cotangents = self._given_cotangents(grad_outputs)
        actual = self._gradients(cotangents)
        is_finite = [widen(y).isfinite() for y in self._outputs]
        if any(map(torch.numel, is_finite)) and not any(map(torch.any, is_finite)):
            raise UsageError(f"No output {self._where} is finite. Keep the inputs in its domain.")
        cotangents = [widen(v) * mask for v, mask in zip(cotangents, is_finite, strict=True)]
        if not all(map(torch.all, is_finite)):
            actual = self._gradients(cotangents)
        width = self._widest_dtype()
        wide = self._gradients(cotangents, width)
        for name, gradient in zip(self.checked, wide, strict=True):
            if gradient.numel():
                self._check_differences(name, gradient, cotangents, width, step)
        self._compare(actual, wide, cotangents, f", compared with that in {dtype_name(width)},")

    def _check_differences(
        self,
        name: str,
        gradient: torch.Tensor,
        cotangents: Tensors,
        width: torch.dtype,
        step: float | None,
    ) -> None:
        def outputs_at(x: torch.Tensor) -> Tensors:
            outputs = self._forward(self._inputs(width) | {name: widen(x, width).to(self.device)})
            return [outputs[each] for each in self.through]

        x = self.call.inputs.values[name]
        try:
            check_weighted_gradient(
                outputs_at, x, cotangents, gradient, step=step, rtol=self.rtol, atol=self.atol
            )
        except GradcheckError as error:
            heading = f"The gradient for {name!r} {self._where} differs from finite differences."
            through = f"Through {', '.join(self.through)}, with max_relative_error={self.rtol:g}."
            raise AssertionError(f"{heading}\n{through}\n{error}") from None

    def _widest_dtype(self) -> torch.dtype:
        for width in (torch.float64, torch.float32):
            try:
                self._forward(self._inputs(width))
            except Exception as error:
                rejection = error
            else:
                return width
        raise UsageError(
            f"Finite differences {self._where} need float32 or float64, and it takes neither.\n"
            "Pass `user_defined_grads`."
        ) from rejection

    def _inputs(self, width: torch.dtype | None = None) -> dict[str, Any]:
        """Return new inputs that require grad, with floating ones cast to ``width`` if given."""
        inputs = self.call.inputs_on(self.device)
        for name, x in inputs.items():
            if is_floating(x):
                x = x if width is None else widen(x, width)
                inputs[name] = x.requires_grad_(name not in self.frozen)
        return inputs

    def _forward(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the call on copies, which it may write to, and under the same seed every time."""
        with torch.enable_grad(), with_note(f"In the call {self._where}, for check_grad."):
            copies = {name: x.clone() if is_floating(x) else x for name, x in inputs.items()}
            result = wrapper_set_seed(self.call.run, self.device, copies)
        return self.call.named_outputs(result, self._where)

    def _gradients(self, cotangents: Tensors, width: torch.dtype | None = None) -> Tensors:
        inputs = self._inputs(width)
        outputs = self._forward(inputs)
        chosen = [outputs[name] for name in self.through]
        with with_note(f"In the backward pass {self._where}."):
            return gradients_of(chosen, [inputs[name] for name in self.checked], cotangents)

    def _given_cotangents(self, grad_outputs: Any) -> list[torch.Tensor]:
        cotangents = self._read_arrays("user_defined_grad_outputs", grad_outputs, self.through)
        for name, v, y in zip(self.through, cotangents, self._outputs, strict=True):
            if v.shape != y.shape:
                raise UsageError(
                    f"The output {name!r} has the shape {list(y.shape)}, but its entry in "
                    f"`user_defined_grad_outputs` has {list(v.shape)}."
                )
        return [v.to(y.dtype) for v, y in zip(cotangents, self._outputs, strict=True)]

    def _read_arrays(self, option: str, given: Any, names: Sequence[str]) -> list[torch.Tensor]:
        """Read one array for each name: from a list in their order, from a dict, or alone."""
        if isinstance(given, Mapping):
            given = [given[name] for name in names] if given.keys() == set(names) else []
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) != len(names):
            raise UsageError(f"`{option}` must have one array for each of {', '.join(names)}.")
        # uint16 arrays hold the bits of bfloat16 values. Other arrays keep their own precision.
        are_bits = all(getattr(value, "dtype", None) == "uint16" for value in values)
        dtype = self.call.dtype if are_bits else None
        arrays = NamedValues(option, dict(zip(names, values, strict=True)), dtype)
        return [torch.as_tensor(value) for value in arrays.grouped(arrays.values).values()]

    def _compare(
        self, actual: Tensors, expected: Tensors, cotangents: Tensors, aside: str = ""
    ) -> None:
        for name, x, y in zip(self.checked, actual, expected, strict=True):
            atol, rtol = gradient_tolerance(x.dtype, y, self._outputs, cotangents)
            atol, rtol = max(atol, self.atol), max(rtol, self.rtol)
            checker = OutputChecker(self.test, self.device, atol, rtol, exact_dtype=False)
            checker.assert_equal(f"The gradient for {name!r} {self._where}{aside}", x, y)
