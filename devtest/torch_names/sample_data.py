"""Small models and random tensors that tests start from.

Each function draws the same random numbers as its namesake in torch's framework.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from devtest.errors import UsageError
from devtest.tensors.creation import make_tensor

Device = str | torch.device


class Layer(nn.Module):
    """A module with one parameter and one buffer, which cannot be called."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_dummy_param = nn.Parameter(torch.zeros(3, 5))
        self.register_buffer("layer_dummy_buf", torch.zeros(1, 3, 3, 7))


class Net(nn.Module):
    """A module with one parameter, one buffer and a ``Layer``, which cannot be called."""

    def __init__(self) -> None:
        super().__init__()
        self.add_module("l1", Layer())
        self.dummy_param = nn.Parameter(torch.zeros(3, 5))
        self.register_buffer("dummy_buf", torch.zeros(7, 3, 3, 1))


def _create_basic_net() -> tuple[nn.Module, nn.Module, nn.Sequential]:
    """Return a leaf module, a module with a child, and a ``Sequential`` of the latter twice."""
    net = Net()
    return Layer(), net, nn.Sequential(net, net)


def _create_scaling_models_optimizers(
    device: Device = "cuda",
    optimizer_ctor: Callable[..., Optimizer] = SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Return two equal models and then their optimizers, to train with and without a GradScaler.

    Args:
        device: The models' device.
        optimizer_ctor: The class of the optimizers.
        optimizer_kwargs: Their keyword arguments. The learning rate is 1 by default.
    """
    control, scaled = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    scaled.load_state_dict(control.state_dict())
    models = control.to(device), scaled.to(device)
    options = {"lr": 1.0, **(optimizer_kwargs or {})}
    return *models, *(optimizer_ctor(model.parameters(), **options) for model in models)


def _create_scaling_case(
    device: Device = "cuda",
    dtype: torch.dtype = torch.float32,
    optimizer_ctor: Callable[..., Optimizer] = SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Return the values of ``_create_scaling_models_optimizers``, and three more.

    They are four pairs of an input and a target, a loss module, and the index of the step at which
    the test is to spoil the gradients.

    Args:
        device: The device of the models and the data.
        dtype: The dtype of the data.
        optimizer_ctor: The class of the optimizers.
        optimizer_kwargs: Their keyword arguments.
    """
    drawn = [torch.randn(8, 8, dtype=dtype, device=device) for _ in range(8)]
    batches = list(zip(drawn[::2], drawn[1::2], strict=True))
    trainers = _create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs)
    return *trainers, batches, nn.MSELoss(), 2


def mask_not_all_zeros(shape: Sequence[int]) -> torch.Tensor:
    """Return a random bool tensor in which at least one element is true.

    Args:
        shape: Its shape, which must have at least one element.
    """
    if 0 in shape:
        raise UsageError(f"A mask of shape {tuple(shape)} has no element that could be true.")
    while not (mask := torch.randn(shape) > 0).any():
        pass
    return mask


def make_fullrank_matrices_with_distinct_singular_values(
    *shape: int, device: Device, dtype: torch.dtype, requires_grad: bool = False
) -> torch.Tensor:
    """Return random matrices whose singular values are 1 + 1/2, 1 - 1/3, 1 + 1/4 and so on.

    Args:
        *shape: The batch dimensions, then the numbers of rows and columns.
        device: Their device.
        dtype: A floating or complex dtype that ``torch.linalg.svd`` supports.
        requires_grad: Whether the result requires grad.
    """
    random = make_tensor(shape, device=device, dtype=dtype)
    left, values, right = torch.linalg.svd(random, full_matrices=False)
    denominators = values.new_tensor([n * (-1) ** n for n in range(2, values.size(-1) + 2)])
    matrices: torch.Tensor = (left * (1 + 1 / denominators)) @ right
    return matrices.requires_grad_(requires_grad)
