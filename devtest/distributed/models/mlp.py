"""Models of a few layers."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from devtest._compat import torch_distributed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Device = torch.device | str | int | None


class MLPModule(nn.Module):
    """``net1``, ``relu`` and ``net2``, from 10 features to 16 and back.

    Creating one seeds torch with 5, so that every rank has the same weights.

    Args:
        device: The device of the parameters.
        bias: Whether the layers have biases.
    """

    def __init__(self, device: Device, bias: bool = True) -> None:
        super().__init__()
        torch.manual_seed(5)
        self.net1 = nn.Linear(10, 16, bias, device)
        self.relu = nn.ReLU()
        self.net2 = nn.Linear(16, 10, bias, device)

    def forward(self, x: Tensor) -> Any:
        hidden = self.relu(self.net1(x))
        return self.net2(hidden)

    def reset_parameters(self) -> None:
        for layer in (self.net1, self.net2):
            layer.reset_parameters()


class MLPStacked(nn.Module):
    """Several of ``MLPModule`` in a row, in ``layers``.

    Args:
        device: The device of the parameters.
        n_layers: How many there are.
    """

    def __init__(self, device: Device, n_layers: int = 2) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MLPModule(device) for _ in range(n_layers))

    def forward(self, x: Tensor) -> Tensor:
        for mlp in self.layers:
            x = mlp(x)
        return x


class MLP(nn.Module):
    """``in_proj`` and ``out_proj``, each followed by a ReLU.

    Args:
        dim: The number of features of the input and the output.
        device: The device of the parameters.
        bias: Whether the layers have biases.
        with_buffer: Whether to add a random ``buffer`` to the output.
        dim_multiplier: How many times wider the hidden layer is.
    """

    buffer: Tensor | None

    def __init__(
        self,
        dim: int,
        device: Device = None,
        *,
        bias: bool = True,
        with_buffer: bool = False,
        dim_multiplier: int = 4,
    ) -> None:
        super().__init__()
        hidden_dim = dim * dim_multiplier
        self.in_proj = nn.Linear(dim, hidden_dim, bias, device)
        self.out_proj = nn.Linear(hidden_dim, dim, bias, device)
        self.buffer = nn.Buffer(torch.randn(dim, device=device)) if with_buffer else None

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.in_proj, self.out_proj):
            x = nn.functional.relu(layer(x))
        return x if self.buffer is None else x + self.buffer

    def reset_parameters(self) -> None:
        """Draw the buffer again. Each layer resets its own parameters."""
        if self.buffer is not None:
            nn.init.normal_(self.buffer)


class MLPStack(nn.Sequential):
    """Three of ``MLP`` in a row. The outer two are three times as wide, to give uneven shards.

    Args:
        mlp_dim: The number of features of the input and the output.
        with_seq_parallel: Whether to end with a ``LayerNorm``, for sequence parallelism.
    """

    def __init__(self, mlp_dim: int, *, with_seq_parallel: bool = False) -> None:
        super().__init__(*(MLP(mlp_dim, dim_multiplier=factor) for factor in (3, 4, 3)))
        self.with_seq_parallel = with_seq_parallel
        if with_seq_parallel:
            self.append(nn.LayerNorm(mlp_dim, bias=False))

    def parallelize(
        self,
        tp_mesh: "DeviceMesh",
        dp_mesh: "DeviceMesh",
        use_activation_checkpointing: bool,
        **fsdp_kwargs: Any,
    ) -> Self:
        """Apply tensor parallelism and then FSDP, in place.

        Args:
            tp_mesh: The mesh for tensor parallelism.
            dp_mesh: The mesh for FSDP.
            use_activation_checkpointing: Whether each ``MLP`` recomputes its activations.
            **fsdp_kwargs: Passed to ``fully_shard``.
        """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, parallel

        # The activations stay DTensors, which know their uneven sizes, until the last layer.
        plan: dict[str, parallel.ParallelStyle] = {}
        for index in range(3):
            plan[f"{index}.in_proj"] = parallel.ColwiseParallel(use_local_output=False)
            plan[f"{index}.out_proj"] = parallel.RowwiseParallel(use_local_output=index == 2)
        if self.with_seq_parallel:
            plan["2.out_proj"] = parallel.RowwiseParallel(output_layouts=Shard(1))
            plan["3"] = parallel.SequenceParallel()
        parallel.parallelize_module(self, tp_mesh, plan)
        for mlp in list(self)[:3]:
            if use_activation_checkpointing:
                torch_distributed.checkpoint_activations(mlp)
            fully_shard(mlp, mesh=dp_mesh, **fsdp_kwargs)
        fully_shard(self, mesh=dp_mesh, **fsdp_kwargs)
        return self


class DoubleLinear(nn.Module):
    """``lin1`` and ``lin2`` side by side, for a module with two outputs or an unused layer.

    Args:
        dim: The number of features of the input and of each output.
        use_second_linear: Whether to return both outputs, or only that of ``lin1``.
    """

    def __init__(self, dim: int, use_second_linear: bool = True) -> None:
        super().__init__()
        self.use_second_linear = use_second_linear
        self.lin1, self.lin2 = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Any:
        first = self.relu(self.lin1(x))
        return (first, self.relu(self.lin2(x))) if self.use_second_linear else first


class RMSNormPython(nn.Module):
    """RMS normalization of the last dimension, made of elementary operators.

    Args:
        dim: The size of that dimension.
        eps: What is added to the mean square.
    """

    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(dim)), eps

    def forward(self, x: Tensor) -> Tensor:
        mean_square = x.pow(2).mean(-1, keepdim=True)
        return x * (mean_square + self.eps).rsqrt() * self.weight
