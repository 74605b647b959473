"""Running a backward pass with chosen cotangents."""

from collections.abc import Sequence

import torch

from devtest.compare.tolerance import is_inexact


def random_cotangents(
    outputs: Sequence[torch.Tensor], generator: torch.Generator
) -> list[torch.Tensor]:
    """Return a CPU tensor for each floating output, with values of mixed sign and none near zero.

    With a cotangent of all ones, the gradient of a softmax would be zero everywhere.
    """

    def draw(output: torch.Tensor) -> torch.Tensor:
        shape = (*output.shape, 2) if output.is_complex() else output.shape
        values = torch.rand(shape, generator=generator, device="cpu") - 0.5
        values = values + 0.5 * values.sign()
        values = torch.view_as_complex(values.float()) if output.is_complex() else values
        return values.to(output.dtype)

    return [draw(output) for output in outputs if is_inexact(output.dtype)]


def gradients_of(
    outputs: Sequence[torch.Tensor],
    variables: Sequence[torch.Tensor],
    cotangents: Sequence[torch.Tensor],
) -> Sequence[torch.Tensor]:
    """Return dense gradients for the cotangents. An unused variable gets zeros."""
    pairs = [(y, v.to(y)) for y, v in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in variables]
    roots, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(roots, variables, seeds, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]
