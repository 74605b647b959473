"""Comparing each step of an optimizer with its NumPy reference.

The reference starts each step from the optimizer's own parameters, so that their rounding errors do
not add up. It keeps its own state, so that a wrong state shows in the later steps.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.nncheck.problems import Objective, ParameterPlan, parameter_plans
from devtest.nninfo.optimizer_info import IMPLEMENTATIONS, OptimizerInfo
from devtest.numerics.error_models import (
    describe_mismatches,
    least_precise,
    relative_tolerance,
    root_mean_square,
)
from devtest.opcheck.reference import as_array

__unittest = __tracebackhide__ = True

_STEPS = 7  # RAdam changes its formula in the sixth.
_CLOSURE_STEPS = 3
_NOT_FOR_THE_REFERENCE = (*IMPLEMENTATIONS, "capturable", "maximize")
_FLOAT16_EPS = 2.0**-10


class ReferenceState(defaultdict[str, Any]):
    """The reference's state for one parameter. A missing entry is 0."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(int)
        self.finfo = torch.finfo(dtype)


class StepChecker:
    """Runs an optimizer with one set of keywords, and raises on the first step that is wrong."""

    def __init__(
        self,
        info: OptimizerInfo,
        kwargs: Mapping[str, Any],
        device: str,
        dtype: torch.dtype,
        minimum_tolerance: float,
    ) -> None:
        assert info.ref
        self._info, self._ref, self._device, self._dtype = info, info.ref, device, dtype
        self._kwargs, self._minimum_tolerance = copy.deepcopy(dict(kwargs)), minimum_tolerance
        if torch.is_tensor(kwargs.get("lr")) and (kwargs.get("capturable") or kwargs.get("fused")):
            self._kwargs["lr"] = kwargs["lr"].to(device)
        # With these, torch keeps the step count, the learning rate or the betas in float32.
        has_tensors = kwargs.get("capturable") or any(map(torch.is_tensor, kwargs.values()))
        scalars = torch.float32 if has_tensors else torch.float64
        self._update_dtype = least_precise(dtype, info.update_dtype, scalars)

    def check_gradient_steps(self, is_sparse: bool, has_long: bool) -> None:
        """Check steps on random gradients."""
        plans = parameter_plans(self._dtype, self._info.needs_matrices, has_long)
        parameters = [plan.parameter(self._device, self._dtype) for plan in plans]
        optimizer, options = self._construct(parameters)
        states = [[ReferenceState(self._dtype) for _ in range(3)] for _ in plans]
        for step in range(1, _STEPS + 1):
            for plan, parameter in zip(plans, parameters, strict=True):
                parameter.grad = plan.gradient(parameter, step, is_sparse)
            before = [(as_array(x), self._gradient(x)) for x in parameters]
            optimizer.step()
            for number, parameter in enumerate(parameters):
                where = f"Step {step}, parameter {number} of shape {tuple(parameter.shape)}"
                old, gradient = before[number]
                results = self._reference_steps(old, gradient, states[number], options[number])
                state = optimizer.state.get(parameter, {})
                # A sparse momentum keeps the entries of every step, and each is added separately.
                is_uncoalesced = any(torch.is_tensor(x) and x.is_sparse for x in state.values())
                roundings = 1 + step if is_uncoalesced else 2
                self._compare(where, as_array(parameter), results, old, self._rtol(step), roundings)
                self._compare_state(where, state, states[number], step)

    def check_closure_steps(self) -> None:
        """Check steps that evaluate an objective."""
        # Near the minimum, rounding errors would decide when to stop.
        self._kwargs.setdefault("max_iter", 2)
        self._kwargs.setdefault("max_eval", 25)
        plans = [ParameterPlan((3, 5), scale=1 / 8, is_transposed=True), ParameterPlan((9,), 1 / 8)]
        parameters = [plan.parameter(self._device, self._dtype) for plan in plans]
        sizes = [x.numel() for x in parameters]
        objective = Objective(sum(sizes), torch.finfo(self._dtype).eps)

        def vector() -> Array:
            return np.concatenate([as_array(x).ravel() for x in parameters])

        def closure() -> float:
            parts = torch.from_numpy(objective.gradient(vector())).split(sizes)
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = part.view(parameter.shape).to(parameter)
            return objective.value(vector())

        optimizer, options = self._construct(parameters)
        state, start = ReferenceState(self._dtype), vector()
        expected = start
        for step in range(1, _CLOSURE_STEPS + 1):
            optimizer.step(closure)
            objective.reached = vector()
            # Its state holds earlier gradients, so this reference continues from its own result.
            expected = self._ref(expected, objective, state, **options[0])
            self._compare(f"Step {step}", vector(), [expected], start, self._rtol(step))

    def _construct(self, parameters: Sequence[torch.Tensor]) -> tuple[Any, list[dict[str, Any]]]:
        """Return the optimizer, and the reference's keywords for each parameter."""
        construct: Any = self._info.optim_cls
        defaults = construct(parameters, **self._kwargs).defaults
        eps = defaults.get("eps")
        if self._dtype is torch.float16 and isinstance(eps, float) and eps < _FLOAT16_EPS:
            self._kwargs["eps"] = _FLOAT16_EPS  # The usual ones underflow.
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if self._info.supports_param_groups and "lr" in defaults:
            lr = self._kwargs.get("lr", defaults["lr"])
            groups = [{"params": parameters[:1], "lr": lr / 2}, {"params": parameters[1:]}]
        options = [_as_numbers(self._kwargs | group) for group in groups for _ in group["params"]]
        return construct(groups, **self._kwargs), options

    def _gradient(self, parameter: torch.Tensor) -> Array | None:
        if parameter.grad is None:
            return None
        gradient = as_array(parameter.grad.cpu().to_dense())
        return -gradient if self._kwargs.get("maximize") else gradient

    def _reference_steps(
        self,
        old: Array,
        gradient: Array | None,
        states: Sequence[ReferenceState],
        options: Mapping[str, Any],
    ) -> list[Array]:
        """Return the expected parameter, and two results for gradients that are slightly off.

        Those show where the update is ill-conditioned, as it is if weight decay cancels a gradient.
        """
        if gradient is None:
            return [old]
        eps, results = torch.finfo(self._dtype).eps, []
        for state, error in zip(states, (0, eps, -eps), strict=True):
            state["step"] += 1
            results.append(self._ref(old.copy(), gradient * (1 + error), state, **options))
        return results

    def _compare_state(
        self, where: str, actual: Mapping[str, Any], states: Sequence[ReferenceState], step: int
    ) -> None:
        """Compare the entries that the optimizer and the reference have under the same name."""
        # Only the update itself may be computed in fewer than 32 bits.
        dtype = self._update_dtype if self._update_dtype.itemsize >= 4 else torch.float32
        rtol = max(_drift(least_precise(self._dtype, dtype), step), self._minimum_tolerance)
        for name in sorted(actual.keys() & states[0].keys()):
            value = actual[name].cpu().to_dense() if torch.is_tensor(actual[name]) else actual[name]
            results = [np.asarray(state[name], np.float64) for state in states]
            self._compare(f"{where}, state {name!r},", as_array(value), results, np.zeros(()), rtol)

    def _rtol(self, step: int) -> float:
        return max(_drift(self._update_dtype, step) * self._info.slack, self._minimum_tolerance)

    def _compare(
        self,
        where: str,
        actual: Array,
        results: Sequence[Array],
        old: Array,
        rtol: float,
        roundings: int = 2,
    ) -> None:
        expected, finfo = results[0], torch.finfo(self._dtype)
        if actual.shape != expected.shape:
            raise AssertionError(f"{where} has the shape {actual.shape}, not {expected.shape}.")
        change = np.abs(expected - old)
        allowed = rtol * (change + root_mean_square(change))
        allowed += roundings * finfo.eps * (np.abs(old) + finfo.tiny) + _underflow(self._dtype)
        allowed += sum(np.abs(other - expected) for other in results[1:])
        if (wrong := ~(np.abs(actual - expected) <= allowed)).any():
            raise AssertionError(
                f"{where} differs from the reference of {self._info.name}.\n"
                f"{describe_mismatches(*np.atleast_1d(actual, expected, wrong))}\n"
                f"Tolerance: {rtol:.2g} of the change, and {roundings} roundings of the old value."
            )


def _drift(dtype: torch.dtype, steps: int) -> float:
    """Return the relative error of some steps. Their rounding errors add up as a random walk."""
    return relative_tolerance(dtype, 1) * math.sqrt(steps)


def _underflow(dtype: torch.dtype) -> float:
    """Return the magnitude below which a value may be flushed to zero. float16's may not be."""
    return 0.0 if dtype is torch.float16 else torch.finfo(dtype).tiny


def _as_numbers(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that the reference gets, with numbers in place of tensors."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return value.item() if torch.is_tensor(value) else value

    left_out = {"params", *_NOT_FOR_THE_REFERENCE}
    return {name: convert(value) for name, value in kwargs.items() if name not in left_out}
