"""What ``OpTest.check_grad`` does.

The outputs are weighted by a random cotangent and summed, and ``gradcheck`` takes that sum with
the inputs widened. The gradient in the inputs' own dtypes is then held to the widened one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from devtest.compare.tolerance import default_tolerance
from devtest.core.global_state import with_note
from devtest.declarative.assertions import Judge, is_floating
from devtest.declarative.declared_call import Declared, Slots, eager
from devtest.errors import UsageError
from devtest.numerics.backward import gradients_of, random_cotangents
from devtest.numerics.gradient_checks import GRADCHECK_NONDET_TOL, gradcheck
from devtest.numerics.jacobian import Limits
from devtest.tensors.dtype_sets import dtype_name
from devtest.torch_names.randomness import wrapper_set_seed

__unittest = __tracebackhide__ = True

Tensors = Sequence[torch.Tensor]

_LIMITS = Limits()
_SINGLE, _DOUBLE = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
_LONG_STEP = _SINGLE ** (1 / 3)  # Where rounding and curvature are equal in single precision.
_NUDGE = 1e-9  # After it, no input is a float32 value.
_LEAST_SCALE = 1e-3
_ROUNDINGS = 4


@dataclasses.dataclass
class GradientCheck:
    """The gradients of some inputs, through some outputs, on one device."""

    judge: Judge
    declared: Declared
    device: str
    checked: Sequence[str]
    through: Sequence[str]
    frozen: Sequence[str]
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        self._where = f"of {self.declared.name} on {self.device}"
        if not (self.checked and self.through):
            raise UsageError("check_grad needs at least one input and one output. Name them.")
        for name in self.checked:
            if name in self.frozen:
                raise UsageError(f"{name!r} is both to be checked and in `no_grad_set`. Keep one.")
            if not is_floating(self.declared.inputs.values[name]):
                raise UsageError(
                    f"The input {name!r} is not a floating tensor, so has no gradient."
                )
        outputs = self._forward(self._inputs())
        self.through = [name for name in self.through if is_floating(outputs[name])]
        if not self.through:
            raise UsageError("No output in `output_names` is floating, so none has a gradient.")
        self._outputs = [outputs[name].detach().cpu() for name in self.through]

    def against_given(self, grads: Any, grad_outputs: Any) -> None:
        """Without cotangents, ``grads`` are of the mean of the outputs' means, as in Paddle."""
        expected = self._listed("user_defined_grads", grads, self.checked)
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
            self._hold(actual, expected, cotangents)

    def against_differences(self, step: float | None, grad_outputs: Any) -> None:
        if grad_outputs is None:
            generator = torch.Generator().manual_seed(torch.initial_seed())
            cotangents = random_cotangents(self._outputs, generator)
        else:
            cotangents = self._given_cotangents(grad_outputs)
        actual = self._gradients(cotangents)
        is_finite = [_widened(y, torch.float64).isfinite() for y in self._outputs]
        if any(map(torch.numel, is_finite)) and not any(map(torch.any, is_finite)):
            raise UsageError(f"No output {self._where} is finite. Keep the inputs in its domain.")
        cotangents = [
            _widened(v, torch.float64) * m for v, m in zip(cotangents, is_finite, strict=True)
        ]
        if not all(map(torch.all, is_finite)):
            actual = self._gradients(cotangents)
        width = self._widest()
        wide = self._gradients(cotangents, width)
        for name, gradient in zip(self.checked, wide, strict=True):
            if gradient.numel():
                # A mean's whole gradient may be below gradcheck's usual atol.
                atol = _LIMITS.atol * min(max(_largest(gradient), _LEAST_SCALE), 1)
                self._check_differences(name, cotangents, width, step, max(atol, self.atol))
        self._hold(actual, wide, cotangents, f", beside that in {dtype_name(width)},")

    def _check_differences(
        self, name: str, cotangents: Tensors, width: torch.dtype, step: float | None, atol: float
    ) -> None:
        def terms(x: torch.Tensor) -> torch.Tensor:
            moved = {name: _widened(x, width).to(self.device)}
            outputs = self._forward(self._inputs(width) | moved)
            return _joined([outputs[each] for each in self.through]).where(weights != 0, 0)

        def check(step: float, eps: float, **options: Any) -> None:
            noise = _ROUNDINGS * eps * float(nearby.norm()) / step
            gradcheck(
                lambda x: terms(x) @ weights,
                (point.clone().requires_grad_(),),
                eps=step,
                rtol=self.rtol,
                atol=atol + noise,
                nondet_tol=GRADCHECK_NONDET_TOL + noise,
                check_batched_grad=False,
                check_undefined_grad=False,
                **options,
            )

        weights = _joined(cotangents)
        point = _widened(self.declared.inputs.values[name].cpu(), torch.float64)
        nearby = terms(point * (1 + _NUDGE)).detach().nan_to_num(0, 0, 0)
        try:
            try:
                check(step or _LIMITS.eps, _DOUBLE)
            except GradcheckError:
                # An operator may work in single precision, whatever it is given.
                if not nearby.float().double().equal(nearby):
                    raise
                check(step or _LONG_STEP, _SINGLE, fast_mode=False)
        except GradcheckError as error:
            heading = f"The gradient for {name!r} {self._where} differs from finite differences."
            through = f"Through {', '.join(self.through)}, with max_relative_error={self.rtol:g}."
            raise AssertionError(f"{heading}\n{through}\n{error}") from None

    def _widest(self) -> torch.dtype:
        for width in (torch.float64, torch.float32):
            try:
                self._forward(self._inputs(width))
            except Exception as error:
                refusal = error
            else:
                return width
        raise UsageError(
            f"Finite differences {self._where} need float32 or float64, and it takes neither.\n"
            "Pass `user_defined_grads`."
        ) from refusal

    def _inputs(self, width: torch.dtype | None = None) -> dict[str, Any]:
        inputs = self.declared.inputs_on(self.device)
        for name, x in inputs.items():
            if is_floating(x):
                x = x if width is None else _widened(x, width)
                inputs[name] = x.requires_grad_(name not in self.frozen)
        return inputs

    def _forward(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        with torch.enable_grad(), with_note(f"In the call {self._where}, for check_grad."):
            copies = {name: x.clone() if is_floating(x) else x for name, x in inputs.items()}
            result = wrapper_set_seed(self.declared.call, eager, self.device, copies)
        return self.declared.named_outputs(result, self._where)

    def _gradients(self, cotangents: Tensors, width: torch.dtype | None = None) -> Tensors:
        inputs = self._inputs(width)
        outputs = self._forward(inputs)
        roots = [outputs[name] for name in self.through]
        with with_note(f"In the backward pass {self._where}."):
            return gradients_of(roots, [inputs[name] for name in self.checked], cotangents)

    def _given_cotangents(self, grad_outputs: Any) -> list[torch.Tensor]:
        cotangents = self._listed("user_defined_grad_outputs", grad_outputs, self.through)
        for name, v, y in zip(self.through, cotangents, self._outputs, strict=True):
            if v.shape != y.shape:
                raise UsageError(
                    f"The output {name!r} has the shape {list(y.shape)}, but its entry in "
                    f"`user_defined_grad_outputs` has {list(v.shape)}."
                )
        return [v.to(y.dtype) for v, y in zip(cotangents, self._outputs, strict=True)]

    def _listed(self, option: str, given: Any, names: Sequence[str]) -> list[torch.Tensor]:
        """Read one array for each name: from a list in their order, from a dict, or alone."""
        if isinstance(given, Mapping):
            given = [given[name] for name in names] if given.keys() == set(names) else []
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) != len(names):
            raise UsageError(f"`{option}` must have one array for each of {', '.join(names)}.")
        # Only the bits of bfloat16 need the dtype. Numbers keep the precision that they were given.
        are_bits = all(getattr(value, "dtype", None) == "uint16" for value in values)
        dtype = self.declared.dtype if are_bits else None
        slots = Slots(option, dict(zip(names, values, strict=True)), dtype)
        return [torch.as_tensor(value) for value in slots.grouped(slots.values).values()]

    def _hold(
        self, actual: Tensors, expected: Tensors, cotangents: Tensors, aside: str = ""
    ) -> None:
        """An element may be the small difference of terms as large as the largest.

        If all are next to nothing, those terms were about as large as the cotangent.
        """
        unit = max(map(_largest, cotangents))
        for name, x, y in zip(self.checked, actual, expected, strict=True):
            largest = _largest(y) if _largest(y) > _LIMITS.atol * unit else unit
            eps = max(torch.finfo(each.dtype).eps for each in (x, *self._outputs))
            default = default_tolerance(x.dtype, x.dtype)
            rtol = max(self.rtol, default.rtol)
            atol = max(self.atol, _LIMITS.atol * unit, _ROUNDINGS * eps * largest)
            judge = dataclasses.replace(self.judge, rtol=rtol, atol=atol, exact_dtype=False)
            judge.hold(f"The gradient for {name!r} {self._where}{aside}", x, y)


def _largest(x: torch.Tensor) -> float:
    sizes = _widened(x.detach().cpu(), torch.float64).abs().nan_to_num(0, 0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _widened(x: torch.Tensor, width: torch.dtype) -> torch.Tensor:
    return x.to(width.to_complex() if x.is_complex() else width)


def _joined(tensors: Tensors) -> torch.Tensor:
    """Return all the real and imaginary parts as one float64 vector on the CPU."""
    wide = (_widened(x.cpu().to_dense(), torch.float64).resolve_conj() for x in tensors)
    return torch.cat([(torch.view_as_real(x) if x.is_complex() else x).flatten() for x in wide])
