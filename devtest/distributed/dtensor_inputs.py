"""``DTensorConverter``: every way to shard the arguments of a call."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import torch

from devtest._compat import torch_distributed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


def tensors_in(nested: Any) -> list[torch.Tensor]:
    """Return the tensors in nested containers."""
    return [x for x in torch_distributed.flatten(nested)[0] if isinstance(x, torch.Tensor)]


def replace_tensors(nested: Any, replacements: Iterator[torch.Tensor]) -> Any:
    """Return a copy of nested containers, with other tensors in the order of ``tensors_in``."""
    leaves, layout = torch_distributed.flatten(nested)
    leaves = [next(replacements) if isinstance(x, torch.Tensor) else x for x in leaves]
    return layout.unflatten(leaves)


class DTensorConverter:
    """Yields ``(args, kwargs)`` with DTensors, once for each combination of their placements.

    Each tensor is replicated, and sharded along each dimension that the ranks divide evenly.

    Args:
        mesh: A mesh with one dimension.
        args: The positional arguments of a call. Tensors may be inside containers.
        kwargs: Its keyword arguments.
        replicate_only: Whether to leave out the sharded placements.

    Attributes:
        hit: How many tensors have been converted so far.
        miss: How many have been left as they are, such as sparse tensors and subclasses.
    """

    def __init__(
        self,
        mesh: "DeviceMesh",
        args: tuple[object, ...],
        kwargs: dict[str, object],
        replicate_only: bool = False,
    ) -> None:
        self.mesh, self.args, self.kwargs = mesh, args, kwargs
        self.replicate_only = replicate_only
        self.hit = self.miss = 0
        self._tensors = tensors_in((args, kwargs))
        choices = map(self.gen_sharding_choices_for_arg, self._tensors)
        self._combinations = itertools.product(*choices)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pairs = zip(self._tensors, next(self._combinations), strict=True)
        converted = (self.to_dist_tensor(x, self.mesh, [placement]) for x, placement in pairs)
        return replace_tensors((self.args, self.kwargs), converted)

    def successful(self) -> bool:
        """Return whether there have been tensors so far, and all of them were converted."""
        return bool(self.hit) and not self.miss

    def gen_sharding_choices_for_arg(self, arg: torch.Tensor) -> "list[Placement]":
        """Return the placements to try for a tensor.

        Args:
            arg: The tensor. One of bools is only replicated.
        """
        from torch.distributed.tensor import Replicate, Shard

        sizes = () if self.replicate_only or arg.dtype is torch.bool else arg.shape
        even = [dim for dim, size in enumerate(sizes) if size > 1 and size % self.mesh.size() == 0]
        return [Replicate(), *map(Shard, even)]

    def is_supported_tensor(self, t: torch.Tensor) -> bool:
        """Return whether a DTensor can hold a tensor's layout and device.

        Args:
            t: The tensor.
        """
        if t.layout is not torch.strided or t.is_quantized or t.is_nested:
            return False
        is_lazy = t.is_neg() or t.is_conj() or torch_distributed.is_functional(t)
        return not is_lazy and t.device.type not in ("lazy", "meta")

    def to_dist_tensor(
        self, t: torch.Tensor, mesh: "DeviceMesh", placements: "list[Placement]"
    ) -> torch.Tensor:
        """Return a tensor as a DTensor, or unchanged if it cannot be one. Count either case.

        Args:
            t: The tensor. A parameter stays a parameter.
            mesh: The DTensor's mesh.
            placements: Its placements, unless it has no dimensions.
        """
        from torch.distributed.tensor import distribute_tensor

        plain_types = torch.Tensor, torch.nn.Parameter, torch_distributed.local_tensor().LocalTensor
        if type(t) not in plain_types or not self.is_supported_tensor(t):
            self.miss += 1
            return t
        self.hit += 1
        result = distribute_tensor(t, mesh, placements if t.ndim else None)
        if isinstance(t, torch.nn.Parameter):
            return torch.nn.Parameter(result, result.requires_grad)
        return result
