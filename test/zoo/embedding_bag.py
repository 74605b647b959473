"""embedding_bag(weight, indices, offsets, mean). Offsets start the bags; an empty bag gives 0."""

import numpy as np
import torch
import torch.nn.functional as F

from .kit import Kernel, below, randn, require, strict, widen

WARP = 32


def _in_domain(weight, indices, offsets):
    if (weight.ndim, indices.ndim, offsets.ndim) != (2, 1, 1) or not len(offsets):
        return False
    ordered = offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all()
    known = ((indices >= 0) & (indices < len(weight))).all()
    return bool(ordered and known and offsets[-1] <= len(indices))


def ref(weight, indices, offsets, mean):
    require(_in_domain(weight, indices, offsets), "invalid indices or offsets")
    bags = np.split(weight[indices], offsets[1:])
    return np.stack([bag.sum(0) / (max(len(bag), 1) if mean else 1) for bag in bags])


def _args(indices, offsets, mean=False, rows=10, dtype=torch.float32):
    return randn(rows, 16, dtype=dtype), torch.tensor(indices), torch.tensor(offsets), mean


def samples(device, dtype):
    return [
        _args([1, 2, 4, 5, 7, 3, 0, 9], [0, 4], dtype=dtype),
        _args([11, 2, 19, 5, 8, 13, 2], [0, 2, 5], True, 20, dtype),
    ]


def valid(weight, indices, offsets, mean):
    return _in_domain(weight, indices, offsets) and below(1e30, weight)


def _bags(indices, offsets):
    """The bag of each index, and the size of each bag."""
    sizes = torch.cat([offsets.long(), torch.tensor([len(indices)])]).diff()
    return torch.repeat_interleave(sizes), sizes


def forward(bug, weight, indices, offsets, mean):
    bag, sizes = _bags(indices, offsets)
    if bug == "short_index":
        indices = indices.to(torch.uint16)
    rows = weight[indices.long()].double()
    if bug == "long_bag":
        rows[torch.arange(len(bag)) - offsets[bag] >= WARP] = 0
    out = rows.new_zeros(len(offsets), weight.shape[1]).index_add_(0, bag, rows)
    if bug == "sum_before_mean":
        out = out.to(weight.dtype)
    if mean:
        out = out / (sizes if bug == "empty_mean" else sizes.clamp(min=1))[:, None]
    return out.to(weight.dtype)


def backward(bug, grad, weight, indices, offsets, mean):
    bag, sizes = _bags(indices, offsets)
    rows = grad.double()[bag] / (sizes[bag, None] if mean else 1)
    if bug == "repeated_index":
        repeat = (indices[1:] == indices[:-1]) & (bag[1:] == bag[:-1])
        rows = rows.index_fill(0, repeat.nonzero()[:, 0], 0)
    return [rows.new_zeros(weight.shape).index_add(0, indices.long(), rows)]


def fake(bug, weight, indices, offsets, mean):
    return weight.new_empty(offsets.shape[0], weight.shape[1])


def composite(weight, indices, offsets, mean):
    position = torch.arange(len(indices))
    bag = torch.searchsorted(offsets.long().contiguous(), position, right=True) - 1
    rows = weight.double()[indices.long()]
    if mean:
        rows = rows / bag.bincount()[bag, None]
    out = rows.new_zeros(len(offsets), weight.shape[1])
    return out.index_put((bag,), rows, accumulate=True).to(weight.dtype)


def bag_by_bag(weight, indices, offsets, mean):
    bags = F.embedding(indices.long(), widen(weight)[0]).split(_bags(indices, offsets)[1].tolist())
    sums = [bag.mean(0) if mean and len(bag) else bag.sum(0) for bag in bags]
    return torch.stack(sums).to(weight.dtype)


def _near_overflow():
    weight, *rest = _args([1, 2, 3], [0], True, dtype=torch.float16)
    return weight.fill_(30000), *rest


SCHEMA = "(Tensor weight, Tensor indices, Tensor offsets, bool mean) -> Tensor"
KERNEL = k = Kernel("embedding_bag", ref, samples, valid, forward, backward, fake, SCHEMA)
k.correct("composite", composite)
k.correct("scatter")
k.correct("bag_by_bag", strict(bag_by_bag))
k.bug("empty_mean", "the mean of an empty bag is NaN", lambda: _args([1, 2], [0, 0], True))
k.bug("long_bag", "only one warp of each bag is read", lambda: _args([1, 2] * 20, [0]))
k.bug("short_index", "indices are narrowed to 16 bits", lambda: _args([65540], [0], rows=65541))
k.bug("sum_before_mean", "the sum is stored in 16 bits, then divided", _near_overflow)
k.bug(
    "repeated_index",
    "neighbouring equal indices race in the backward",
    lambda: _args([3, 3, 1], [0]),
    "grad",
)
