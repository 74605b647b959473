"""Multi-head attention, and the transformers that are built from it. All have no dropout."""

import math
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.activation import gelu, log_softmax, relu
from devtest.moduledb.linear import affine, linear
from devtest.moduledb.normalization import layer_norm
from devtest.moduledb.shorthand import call, entry, init
from devtest.moduledb.windows import pad_dim

Tensor = torch.Tensor
Mask = Tensor | None


def _projections(m: Any, *inputs: Tensor) -> list[Tensor]:
    """Return the queries, keys and values, each with the dims of heads, positions and features."""
    separate = m.q_proj_weight, m.k_proj_weight, m.v_proj_weight
    weights = separate if m.in_proj_weight is None else m.in_proj_weight.chunk(3)
    biases = [None] * 3 if m.in_proj_bias is None else m.in_proj_bias.chunk(3)
    q, k, v = map(affine, inputs, weights, biases)
    if m.bias_k is not None:
        k, v = (
            torch.cat([x, bias[0].expand(*x.shape[:-2], 1, -1)], -2)
            for x, bias in ((k, m.bias_k), (v, m.bias_v))
        )
    if m.add_zero_attn:
        k, v = (pad_dim(x, -2, 0, 1, "constant") for x in (k, v))
    return [x.unflatten(-1, (m.num_heads, -1)).transpose(-3, -2) for x in (q, k, v)]


def _attention(
    m: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Mask = None,
    need_weights: bool = True,
    attn_mask: Mask = None,
    average_attn_weights: bool = True,
) -> tuple[Tensor, Tensor | None]:
    time_dim = -2 if m.batch_first else 0
    q, k, v = _projections(m, *(x.movedim(time_dim, -2) for x in (query, key, value)))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    padding = None if key_padding_mask is None else key_padding_mask[..., None, None, :]
    for mask in (attn_mask, padding):
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.where(~mask, -math.inf)
    weights = log_softmax(scores, -1).exp()
    result = linear(m.out_proj, (weights @ v).transpose(-3, -2).flatten(-2)).movedim(-2, time_dim)
    if not need_weights:
        return result, None
    return result, weights.mean(-3) if average_attn_weights else weights


def _residual(m: Any, norm: nn.Module, x: Tensor, block: Function) -> Tensor:
    result: Tensor = x + block(layer_norm(norm, x) if m.norm_first else x)
    return result if m.norm_first else layer_norm(norm, result)


def _feed_forward(m: Any, x: Tensor) -> Tensor:
    hidden = linear(m.linear1, x)
    return linear(m.linear2, relu(hidden) if m.activation.__name__ == "relu" else gelu(hidden))


def _encoder_layer(m: Any, x: Tensor, mask: Mask = None, padding: Mask = None) -> Tensor:
    x = _residual(
        m, m.norm1, x, lambda y: _attention(m.self_attn, y, y, y, padding, False, mask)[0]
    )
    return _residual(m, m.norm2, x, lambda y: _feed_forward(m, y))


def _decoder_layer(m: Any, x: Tensor, memory: Tensor, mask: Mask = None) -> Tensor:
    x = _residual(m, m.norm1, x, lambda y: _attention(m.self_attn, y, y, y, attn_mask=mask)[0])
    x = _residual(m, m.norm2, x, lambda y: _attention(m.multihead_attn, y, memory, memory)[0])
    return _residual(m, m.norm3, x, lambda y: _feed_forward(m, y))


def _stack(layer_formula: Function) -> Function:
    def formula(m: Any, x: Tensor, *others: Any) -> Tensor:
        for layer in m.layers:
            x = layer_formula(layer, x, *others)
        return x if m.norm is None else layer_norm(m.norm, x)

    return formula


_encoder, _decoder = _stack(_encoder_layer), _stack(_decoder_layer)


def _later_positions(make: Any, rows: int, columns: int) -> Tensor:
    """Return a mask that hides the elements above the diagonal, and so never a whole row."""
    return torch.ones(rows, columns, dtype=torch.bool, device=make.device).triu(1)


def _attention_cases(make: Any) -> list[tuple[Any, ...]]:
    def inputs(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [make(*shape) for shape in shapes]

    masks = {"key_padding_mask": _later_positions(make, 2, 5).roll(1, 1)}
    masks["attn_mask"] = _later_positions(make, 3, 5).flip(1).roll(3, 1)
    masks["attn_mask"][:, 1] = False
    return [
        (init(4, 2), *inputs((3, 2, 4), (5, 2, 4), (5, 2, 4))),
        (
            init(4, 2, batch_first=True, kdim=3, vdim=6),
            call(*inputs((2, 3, 4), (2, 5, 3), (2, 5, 6)), **masks, average_attn_weights=False),
        ),
        (
            init(4, 1, bias=False, add_bias_kv=True, add_zero_attn=True),
            *inputs((3, 4), (5, 4), (5, 4)),
        ),
    ]


_LAYER: dict[str, Any] = {"d_model": 4, "nhead": 2, "dim_feedforward": 5, "dropout": 0.0}
_OTHER: dict[str, Any] = {
    "activation": "gelu",
    "batch_first": True,
    "norm_first": True,
    "layer_norm_eps": 0.25,
}

MODULES = [
    entry(nn.MultiheadAttention, _attention, _attention_cases, train_and_eval_differ=True),
    entry(
        nn.TransformerEncoderLayer,
        _encoder_layer,
        lambda make: [
            (init(**_LAYER), make(3, 2, 4)),
            (init(**_LAYER, **_OTHER), make(2, 3, 4), None, _later_positions(make, 2, 3)),
        ],
        train_and_eval_differ=True,
    ),
    entry(
        nn.TransformerDecoderLayer,
        _decoder_layer,
        lambda make: [
            (init(**_LAYER), make(3, 2, 4), make(5, 2, 4)),
            (init(**_LAYER, **_OTHER), make(3, 4), make(5, 4), _later_positions(make, 3, 3)),
        ],
    ),
    entry(
        nn.TransformerEncoder,
        _encoder,
        lambda make: [
            (init(nn.TransformerEncoderLayer(**_LAYER, **_OTHER), 2, None, False), make(2, 3, 4))
        ],
        train_and_eval_differ=True,
    ),
    entry(
        nn.TransformerDecoder,
        _decoder,
        lambda make: [
            (init(nn.TransformerDecoderLayer(**_LAYER, **_OTHER), 2), make(2, 3, 4), make(2, 5, 4))
        ],
    ),
    entry(
        nn.Transformer,
        lambda m, source, target: _decoder(m.decoder, target, _encoder(m.encoder, source)),
        lambda make: [
            (
                init(**_LAYER, num_encoder_layers=1, num_decoder_layers=1, layer_norm_eps=0.25),
                *(make(5, 2, 4), make(3, 2, 4)),
            )
        ],
        gradcheck_fast_mode=True,
    ),
]
