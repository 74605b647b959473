"""Linear layers, embeddings and distances."""

from typing import Any

import torch
from torch import nn

from devtest.moduledb.shorthand import call, entry, init

Tensor = torch.Tensor


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


def linear(m: Any, x: Tensor) -> Tensor:
    return affine(x, m.weight, m.bias)


def cosine(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    if x.shape[dim] == 1:
        raise ValueError("The result is a sign, so its gradient is nothing but rounding error.")
    first, second = (each.square().sum(dim).sqrt().clamp(min=eps) for each in (x, y))
    return (x * y).sum(dim) / (first * second)


def distance(x: Tensor, y: Tensor, p: float = 2, eps: float = 1e-6) -> Tensor:
    return (x - y + eps).abs().pow(p).sum(-1).pow(1 / p)


def _bilinear(m: Any, x: Tensor, y: Tensor) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", x, m.weight, y)
    return product if m.bias is None else product + m.bias


def _embedding(m: Any, index: Tensor) -> Tensor:
    rows: Tensor = m.weight[index]
    if m.padding_idx is None:
        return rows
    return torch.where((index == m.padding_idx)[..., None], rows.detach(), rows)


def _embedding_bag(
    m: Any, index: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
) -> Tensor:
    rows = m.weight[index]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[m.mode]
    if offsets is None:
        return reduce(rows, 1)  # type: ignore[no-any-return,operator]
    bags = rows.tensor_split(offsets[1:].tolist())
    return torch.stack([reduce(bag, 0) if len(bag) else bag.sum(0) for bag in bags])  # type: ignore[operator]


def _pairwise_distance(m: Any, x: Tensor, y: Tensor) -> Tensor:
    result = distance(x, y, m.norm, m.eps)
    return result[..., None] if m.keepdim else result


def _offsets(make: Any, *values: int) -> Tensor:
    return torch.tensor(values, device=make.device)


MODULES = [
    entry(nn.Identity, lambda m, x: x, lambda make: [(init(), make(3, 5))]),
    entry(
        nn.Linear,
        linear,
        lambda make: [
            (init(9, 5), make(3, 9)),
            (init(9, 5, bias=False), make(2, 3, 9)),
            (init(9, 5), make(9)),
        ],
    ),
    entry(nn.LazyLinear, linear, lambda make: [(init(5), make(3, 9))]),
    entry(
        nn.Bilinear,
        _bilinear,
        lambda make: [
            (init(4, 5, 6), make(3, 4), make(3, 5)),
            (init(4, 5, 6, bias=False), make(4), make(5)),
        ],
    ),
    entry(
        nn.Embedding,
        _embedding,
        lambda make: [(init(7, 5), make.index(7, 3, 4)), (init(3, 5, 1), make.index(3, 11))],
        lambda make: [(init(7, 5, padding_idx=7), AssertionError, "must be within num_embeddings")],
    ),
    entry(
        nn.EmbeddingBag,
        _embedding_bag,
        lambda make: [
            (init(7, 5), make.index(7, 3, 4)),
            (init(7, 5, mode="max"), make.index(7, 9), _offsets(make, 0, 4, 4, 6)),
            (init(7, 5, mode="sum"), call(make.index(7, 9), _offsets(make, 0, 2), make(9))),
        ],
        supports_gradgrad=False,
    ),
    entry(
        nn.CosineSimilarity,
        lambda m, x, y: cosine(x, y, m.dim, m.eps),
        lambda make: [
            (init(), make(3, 7), make(3, 7)),
            (init(dim=-1), make(2, 3, 7), make(1, 3, 7)),
        ],
    ),
    entry(
        nn.PairwiseDistance,
        _pairwise_distance,
        lambda make: [
            (init(), make(3, 7), make(3, 7)),
            (init(p=3.0, eps=0.25, keepdim=True), make(3, 7), make(7)),
        ],
    ),
]
