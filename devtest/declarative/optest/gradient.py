"""What ``OpTest.check_grad`` does.

The outputs are weighted by a random cotangent and summed, and ``gradcheck`` takes that sum with
the inputs widened. The gradient in the inputs' own dtypes is then held to the widened one.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from devtest.case.scope import noting
from devtest.checks.backward import cotangents_for
from devtest.checks.gradients import GRADCHECK_NONDET_TOL, gradcheck
from devtest.checks.jacobian import Limits
from devtest.compare.tolerance import default_tolerance
from devtest.declarative.judging import Judge, gradients_of, is_floating
from devtest.declarative.modes import eager
from devtest.declarative.optest.declared import Declared, Slots
from devtest.errors import UsageError
from devtest.support.randomness import wrapper_set_seed

__unittest = __tracebackhide__ = True

_SINGLE = torch.finfo(torch.float32).eps
_LONG_STEP = _SINGLE ** (1 / 3)  # Where rounding and curvature are equal in single precision.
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
        expected = _listed("user_defined_grads", grads, self.checked)
        if grad_outputs is None:
            count = len(self._outputs)
            cotangents = [torch.ones(y.shape).double() / (y.numel() * count) for y in self._outputs]
            note = "`user_defined_grads` is taken as the gradient of the mean of the outputs. For "
            note += "another loss, pass `user_defined_grad_outputs`."
        else:
            cotangents, note = self._given_cotangents(grad_outputs), "For the given cotangent."
        actual = self._gradients(cotangents)
        with noting(note):
            self._hold(actual, expected, "")

    def against_differences(self, step: float | None, grad_outputs: Any) -> None:
        if grad_outputs is None:
            generator = torch.Generator().manual_seed(torch.initial_seed())
            cotangents = [each.values for each in cotangents_for(self._outputs, generator)]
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
        for name in self.checked:
            if self.declared.inputs.values[name].numel():
                self._check_differences(name, cotangents, width, step)
        if any(is_floating(x) and x.dtype.to_real() is not width for x in self._inputs().values()):
            self._hold(actual, self._gradients(cotangents, width), f", beside that in {width},")

    def _check_differences(
        self, name: str, cotangents: Sequence[torch.Tensor], width: torch.dtype, step: float | None
    ) -> None:
        def terms(x: torch.Tensor) -> list[torch.Tensor]:
            moved = {name: _widened(x, width).to(self.device)}
            outputs = self._forward(self._inputs(width) | moved)
            return [_widened(outputs[each].cpu(), torch.float64) for each in self.through]

        def loss(x: torch.Tensor) -> torch.Tensor:
            pairs = zip(terms(x), cotangents, strict=True)
            return torch.stack([(y.where(v != 0, 0) * v.conj()).real.sum() for y, v in pairs]).sum()

        point = _widened(self.declared.inputs.values[name].cpu(), torch.float64).clone()
        check = functools.partial(
            gradcheck,
            loss,
            (point.requires_grad_(),),
            rtol=self.rtol,
            nondet_tol=GRADCHECK_NONDET_TOL,
            check_batched_grad=False,
            check_undefined_grad=False,
        )
        try:
            try:
                check(eps=step or Limits().eps, atol=self.atol)
            except GradcheckError:
                # An operator may work in single precision, whatever it is given.
                nearby = terms(point.detach() * (1 + 1e-9) + 1e-12)
                if not all(_widened(y, torch.float32).to(y.dtype).equal(y) for y in nearby):
                    raise
                step = step or _LONG_STEP
                noise = _SINGLE * float(sum(y.detach().norm() for y in nearby)) / step
                atol = self.atol + _ROUNDINGS * noise
                check(eps=step, atol=atol, nondet_tol=atol, fast_mode=False)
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
        with torch.enable_grad(), noting(f"In the call {self._where}, for check_grad."):
            copies = {name: x.clone() if is_floating(x) else x for name, x in inputs.items()}
            result = wrapper_set_seed(self.declared.call, eager, self.device, copies)
        return self.declared.named_outputs(result, self._where)

    def _gradients(
        self, cotangents: Sequence[torch.Tensor], width: torch.dtype | None = None
    ) -> Sequence[torch.Tensor]:
        inputs = self._inputs(width)
        outputs = self._forward(inputs)
        roots = [outputs[name] for name in self.through]
        with noting(f"In the backward pass {self._where}."):
            return gradients_of(roots, [inputs[name] for name in self.checked], cotangents)

    def _given_cotangents(self, grad_outputs: Any) -> list[torch.Tensor]:
        cotangents = _listed("user_defined_grad_outputs", grad_outputs, self.through)
        for name, v, y in zip(self.through, cotangents, self._outputs, strict=True):
            if v.shape != y.shape:
                raise UsageError(
                    f"The output {name!r} has the shape {list(y.shape)}, but its entry in "
                    f"`user_defined_grad_outputs` has {list(v.shape)}."
                )
        return [v.to(y.dtype) for v, y in zip(cotangents, self._outputs, strict=True)]

    def _hold(self, actual: Sequence[Any], expected: Sequence[Any], aside: str) -> None:
        """An element may be the small difference of terms as large as the largest."""
        for name, x, y in zip(self.checked, actual, expected, strict=True):
            sizes = _widened(y.cpu(), torch.float64).abs().nan_to_num(0, 0, 0)
            largest = float(sizes.max()) if sizes.numel() else 0.0
            dtypes = [x.dtype, *(each.dtype for each in self._outputs)]
            rounding = _ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes)
            overrides = self.judge.test.rel_tol, self.judge.test.precision
            rtol = max(self.rtol, default_tolerance(x.dtype, x.dtype, None, ()).rtol, overrides[0])
            atol = max(self.atol * min(largest or 1, 1), rounding * largest, overrides[1])
            judge = dataclasses.replace(self.judge, rtol=rtol, atol=atol, exact_dtype=False)
            judge.hold(f"The gradient for {name!r} {self._where}{aside}", x, y)


def _listed(option: str, given: Any, names: Sequence[str]) -> list[torch.Tensor]:
    """Read one array for each name: from a list in their order, from a dict, or alone."""
    if isinstance(given, Mapping):
        given = [given[name] for name in names] if given.keys() == set(names) else []
    values = given if isinstance(given, list | tuple) else [given]
    if len(values) != len(names):
        raise UsageError(f"`{option}` must have one array for each of {', '.join(names)}.")
    slots = Slots(option, dict(zip(names, values, strict=True)), None)
    return [torch.as_tensor(value) for value in slots.grouped(slots.values).values()]


def _widened(x: torch.Tensor, width: torch.dtype) -> torch.Tensor:
    return x.to(width.to_complex() if x.is_complex() else width)
