"""A small decoder, and its plan for tensor parallelism."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from devtest.distributed.models.experts import ExpertLayer

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class ModelArgs:
    """The sizes and options of a ``Transformer``.

    Args:
        n_layers: The number of blocks.
        vocab_size: The number of different tokens.
        max_seq_len: The length of the longest input.
        dim: The number of features of a token.
        n_heads: The number of attention heads, which must divide ``dim``.
        dropout_p: The probability of each dropout.
        use_attn_mask: Whether attention is causal.
        weight_tying: Whether the output layer shares the weight of the token embeddings.
        checkpoint_activations: Whether each block recomputes its activations.
        num_experts: If it is not 0, each block has so many experts in place of ``feed_forward``.
    """

    n_layers: int = 2
    vocab_size: int = 8
    max_seq_len: int = 16
    dim: int = 16
    n_heads: int = 4
    dropout_p: float = 0.1
    use_attn_mask: bool = True
    weight_tying: bool = True
    checkpoint_activations: bool = False
    num_experts: int = 0


class Attention(nn.Module):
    """Self-attention with the projections ``wq``, ``wk``, ``wv`` and ``wo``.

    Args:
        args: The model's sizes.
    """

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.n_heads = args.n_heads
        self.head_dim, remainder = divmod(args.dim, args.n_heads)
        if remainder:
            raise AssertionError(f"n_heads is {args.n_heads}, which does not divide {args.dim}.")
        self.dropout_p, self.use_attn_mask = args.dropout_p, args.use_attn_mask
        self.resid_dropout = nn.Dropout(args.dropout_p)
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(args.dim, args.dim, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Any:
        batch, length, _ = x.shape
        projections = self.wq(x), self.wk(x), self.wv(x)
        heads = [each.view(batch, length, self.n_heads, self.head_dim) for each in projections]
        query, key, value = [each.transpose(1, 2) for each in heads]
        dropout_p = self.dropout_p if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout_p, is_causal=self.use_attn_mask
        )
        return self.resid_dropout(self.wo(mixed.transpose(1, 2).reshape(batch, length, -1)))


class FeedForward(nn.Module):
    """``w1``, a GELU, ``w2`` and dropout.

    Args:
        dim: The number of features of the input and the output.
        hidden_dim: The number between the two layers.
        dropout_p: The probability of dropout.
    """

    def __init__(self, dim: int, hidden_dim: int, dropout_p: float) -> None:
        super().__init__()
        self.w1, self.gelu = nn.Linear(dim, hidden_dim), nn.GELU()
        self.w2, self.resid_dropout = nn.Linear(hidden_dim, dim), nn.Dropout(dropout_p)

    def forward(self, x: Tensor) -> Any:
        hidden = self.gelu(self.w1(x))
        return self.resid_dropout(self.w2(hidden))


class TransformerBlock(nn.Module):
    """``attention``, and then ``feed_forward`` or ``expert_layer``, each after a ``LayerNorm``.

    Args:
        args: The model's sizes.
    """

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.has_experts = args.num_experts > 0
        self.attention_norm, self.attention = nn.LayerNorm(args.dim), Attention(args)
        self.ffn_norm = nn.LayerNorm(args.dim)
        if self.has_experts:
            self.expert_layer = ExpertLayer(args.num_experts, args.dim, 4 * args.dim)
        else:
            self.feed_forward = FeedForward(args.dim, 4 * args.dim, args.dropout_p)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.attention_norm(x))
        second_half = self.expert_layer if self.has_experts else self.feed_forward
        return x + second_half(self.ffn_norm(x))


class Transformer(nn.Module):
    """A decoder from tokens of shape ``(batch, length)`` to float32 logits.

    Args:
        args: Its sizes and options.

    Example:
        >>> import torch
        >>> from devtest import ModelArgs, Transformer
        >>> Transformer(ModelArgs(vocab_size=32))(torch.randint(32, (2, 5))).shape
        torch.Size([2, 5, 32])
    """

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.model_args, self.max_seq_len = args, args.max_seq_len
        self.checkpoint_activations = args.checkpoint_activations
        self.tok_embeddings, self.pos_embeddings = (
            nn.Embedding(rows, args.dim) for rows in (args.vocab_size, args.max_seq_len)
        )
        self.dropout = nn.Dropout(args.dropout_p)
        self.layers = nn.ModuleList(TransformerBlock(args) for _ in range(args.n_layers))
        self.norm = nn.LayerNorm(args.dim)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)
        self._tie_weights()

    def _tie_weights(self) -> None:
        if self.model_args.weight_tying:
            self.output.weight = self.tok_embeddings.weight

    def forward(self, tokens: Tensor) -> Any:
        _, length = tokens.shape
        if length > self.max_seq_len:
            raise AssertionError(f"Got {length} tokens, but max_seq_len is {self.max_seq_len}.")
        x = self.tok_embeddings(tokens)
        x = self.dropout(x + self.pos_embeddings(torch.arange(0, length, device=tokens.device)))
        for block in self.layers:
            if self.checkpoint_activations:
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return self.output(self.norm(x)).float()

    @staticmethod
    def parallelize(
        module: "Transformer",
        tp_mesh: "DeviceMesh | None",
        use_seq_parallel: bool,
        local_output_for_attn: bool = False,
        ep_mesh: "DeviceMesh | None" = None,
    ) -> nn.Module:
        """Apply tensor parallelism, expert parallelism or both to a model, and return it.

        Args:
            module: The model, which is changed in place.
            tp_mesh: The mesh for tensor parallelism, if any.
            use_seq_parallel: Whether the activations between layers are sharded by position.
            local_output_for_attn: Whether attention runs on ordinary tensors, and not DTensors.
            ep_mesh: The mesh over which the experts are divided, if any.
        """
        from torch.distributed.tensor.parallel import parallelize_module

        if tp_mesh is None and ep_mesh is None:
            raise ValueError("At least one of tp_mesh or ep_mesh must be provided")
        blocks: list[Any] = list(module.layers)
        if tp_mesh is not None:
            parallelize_module(module, tp_mesh, _root_plan(use_seq_parallel))
            module._tie_weights()  # Each of the two layers has been given a new parameter.
        for block in blocks:
            if tp_mesh is not None:
                plan = _block_plan(block.has_experts, use_seq_parallel, local_output_for_attn)
                parallelize_module(block, tp_mesh, plan)
                if local_output_for_attn:
                    block.attention.n_heads = module.model_args.n_heads // tp_mesh.size()
            if block.has_experts:
                block.expert_layer.parallelize(tp_mesh, ep_mesh, use_seq_parallel)
        return module


def _root_plan(by_position: bool) -> dict[str, Any]:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

    whole = Replicate()
    # The embeddings of the positions have no dimension for the batch.
    activations, positions = (Shard(1), Shard(0)) if by_position else (whole, whole)
    return {
        "tok_embeddings": RowwiseParallel(input_layouts=whole, output_layouts=activations),
        "pos_embeddings": RowwiseParallel(input_layouts=whole, output_layouts=positions),
        **({"norm": SequenceParallel()} if by_position else {}),
        "output": ColwiseParallel(input_layouts=activations, output_layouts=whole),
    }


def _block_plan(has_experts: bool, by_position: bool, has_local_heads: bool) -> dict[str, Any]:
    from torch.distributed.tensor import Replicate, Shard, parallel

    activations = Shard(1) if by_position else Replicate()
    plan: dict[str, Any] = {}
    if by_position:
        plan["attention"] = parallel.PrepareModuleInput(
            input_layouts=activations, desired_input_layouts=Replicate()
        )
        plan["attention_norm"] = parallel.SequenceParallel()
        plan["ffn_norm"] = parallel.SequenceParallel(use_local_output=has_experts)
    for name in ("wq", "wk", "wv"):
        plan[f"attention.{name}"] = parallel.ColwiseParallel(use_local_output=has_local_heads)
    plan["attention.wo"] = parallel.RowwiseParallel(output_layouts=activations)
    if not has_experts:
        plan["feed_forward.w1"] = parallel.ColwiseParallel(input_layouts=activations)
        plan["feed_forward.w2"] = parallel.RowwiseParallel(output_layouts=activations)
    return plan
