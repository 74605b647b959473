"""What an optimizer is run on: parameters with random gradients, or a convex objective."""

import dataclasses

import numpy as np
import torch

from devtest.compare.host import Array

_LONG = 66_001
"""It is more than one chunk of a multi-tensor kernel, and no multiple of a vector's width."""


@dataclasses.dataclass(frozen=True)
class ParameterPlan:
    """The shape of one parameter, and the magnitudes of its values and of its gradients."""

    shape: tuple[int, ...]
    scale: float = 1.0
    gradient_scale: float = 1.0
    is_transposed: bool = False
    skipped_step: int = 0
    """A step in which it has no gradient, so that its count differs from the others'."""

    def parameter(self, device: str, dtype: torch.dtype) -> torch.nn.Parameter:
        values = (_random(self.shape) * self.scale).to(device, dtype)
        return torch.nn.Parameter(values.mT.contiguous().mT if self.is_transposed else values)

    def gradient(self, parameter: torch.Tensor, step: int, is_sparse: bool) -> torch.Tensor | None:
        if step == self.skipped_step:
            return None
        # A second moment must fall as well as rise, or AMSGrad would equal Adam.
        values = _random(self.shape) * self.gradient_scale * (0.25 if step % 3 == 0 else 1)
        if not is_sparse:
            return torch.empty_like(parameter, requires_grad=False).copy_(values)
        # Each row is given in two halves, since an embedding's gradient repeats its indices.
        rows = torch.randperm(len(values), device="cpu")[: len(values) // 2 + 1].repeat(2)
        halves = (values[rows] / 2).to(parameter.dtype)
        return torch.sparse_coo_tensor(rows[None], halves, self.shape).to(parameter.device)


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    """Return values of either sign, whose magnitudes are between 0.5 and 2."""
    values = torch.rand(shape, dtype=torch.float64, device="cpu") * 3 - 1.5
    return values + 0.5 * values.sign()


def parameter_plans(
    dtype: torch.dtype, needs_matrices: bool, has_long: bool
) -> list[ParameterPlan]:
    """Return parameters on which each term of an update shows."""
    plans = [
        ParameterPlan((5, 27)),
        # Only a small parameter shows the whole precision of its update.
        ParameterPlan((29, 4), scale=2**-10, is_transposed=True),
        ParameterPlan((3, 21) if needs_matrices else (67,), scale=2**-10, skipped_step=2),
    ]
    if not needs_matrices:
        plans.append(ParameterPlan((2, 3, 7), scale=2**-5))
    if dtype is not torch.float16:  # Only tiny gradients show the default eps.
        plans.append(ParameterPlan((3, 17), scale=2**-24, gradient_scale=2**-24))
    if has_long and not needs_matrices:
        plans.append(ParameterPlan((_LONG,), scale=2**-10))
    return plans


class Objective:
    """A convex quadratic of a vector, for an optimizer that evaluates a closure.

    Its minimum is at 0, so that the parameters lose no relative precision as they approach it.
    """

    def __init__(self, size: int, eps: float) -> None:
        rotation = np.linalg.qr(_random((size, size)).numpy())[0]
        self._hessian = rotation * np.geomspace(0.1, 2, size) @ rotation.T
        self.eps = eps
        """The precision of the dtype in which the optimizer gets the gradient."""
        self.reached: Array | None = None
        """The vector at which the optimizer's latest step has ended."""

    def value(self, x: Array) -> float:
        return float(x @ self.gradient(x) / 2)

    def gradient(self, x: Array) -> Array:
        gradient: Array = self._hessian @ x
        return gradient
