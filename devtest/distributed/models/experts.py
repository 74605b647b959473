"""A mixture of experts without a router: each expert sees every token, and the mean is taken."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from devtest._compat import torch_distributed
from devtest.compare.host import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Experts(nn.Module):
    """The weights of all experts. It returns the sum over those that this rank has."""

    def __init__(self, dim: int, hidden_dim: int, num_experts: int) -> None:
        super().__init__()
        self.num_experts, self.gelu = num_experts, nn.GELU()
        self.w1, self.w2 = (
            nn.Parameter(torch.empty(num_experts, *shape))
            for shape in ((hidden_dim, dim), (dim, hidden_dim))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.w1, self.w2):
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        weights: tuple[Any, Any] = self.w1, self.w2
        up, down = [each.to_local() if is_dtensor(each) else each for each in weights]
        hidden = self.gelu(torch.bmm(tokens.expand(up.size(0), -1, -1), up.mT))
        return torch.bmm(hidden, down.mT).sum(0)


class ExpertLayer(nn.Module):
    """Applies ``experts`` to each token of a batch."""

    def __init__(self, num_experts: int, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.num_experts, self.experts = num_experts, Experts(dim, hidden_dim, num_experts)

    def forward(self, x: Tensor) -> Any:
        return (self.experts(x.view(-1, x.size(-1))) / self.num_experts).view(x.shape)

    def parallelize(
        self, tp_mesh: "DeviceMesh | None", ep_mesh: "DeviceMesh | None", by_position: bool
    ) -> None:
        """Divide the experts over ``ep_mesh``, and each one's hidden features over ``tp_mesh``."""
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        meshes = [mesh for mesh in (ep_mesh, tp_mesh) if mesh is not None]
        joined = torch_distributed.join_meshes(*meshes) if len(meshes) > 1 else meshes[0]
        for name, hidden_dim in (("w1", 1), ("w2", 2)):
            dims = ((ep_mesh, 0), (tp_mesh, hidden_dim))
            placements = [Shard(dim) for mesh, dim in dims if mesh is not None]
            weight = distribute_tensor(getattr(self.experts, name), joined, placements)
            setattr(self.experts, name, nn.Parameter(weight))
        if ep_mesh is not None:
            _sum_over_ranks(self, ep_mesh, Shard(0))
        if tp_mesh is not None:
            _sum_over_ranks(self.experts, tp_mesh, Shard(0) if by_position else Replicate())


def _sum_over_ranks(module: nn.Module, mesh: "DeviceMesh", placement: Any) -> None:
    """Give a module the tokens of all ranks, and sum its outputs. Both have ``placement``."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    on_mesh = functools.partial(DTensor.from_local, device_mesh=mesh, run_check=False)

    def gather(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        tokens = on_mesh(inputs[0], placements=[placement]).redistribute(mesh, [Replicate()])
        return tokens.to_local(grad_placements=[Partial()])

    def reduce(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return on_mesh(output, placements=[Partial()]).redistribute(mesh, [placement]).to_local()

    module.register_forward_pre_hook(gather)
    module.register_forward_hook(reduce)
