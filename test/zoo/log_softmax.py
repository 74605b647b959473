"""log_softmax(x, dim)."""

import math

import numpy as np
import torch

from .kit import Kernel, function, load, randn, require, strict, widen

BLOCK, MAX_GRID = 128, 65535


def ref(x, dim):
    require(-x.ndim <= dim < x.ndim, "dim is out of range")
    shifted = x - x.max(dim, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


def samples(device, dtype):
    return [
        (randn(4, 32, dtype=dtype), -1),
        (randn(2, 3, 256, dtype=dtype), 2),
        (randn(16, 8, dtype=dtype), 0),
    ]


def valid(x, dim):
    return -x.dim() <= dim < x.dim()


def online(bug, x, dim):
    (rows,) = widen(x.movedim(dim, -1))
    if x.numel() == 0:
        return x.new_empty(x.shape)
    top = rows.new_full((*rows.shape[:-1], 1), 0.0 if bug == "max_from_zero" else -math.inf)
    total = torch.zeros_like(top)
    for block in rows.split(max(BLOCK, rows.shape[-1] // 16), -1):
        new = torch.maximum(top, block.amax(-1, keepdim=True))
        shift = new if bug == "masked_block" else new.masked_fill(new == -math.inf, 0)
        total = total * (top - shift).exp() + (block - shift).exp().sum(-1, keepdim=True)
        top = new
    y = ((rows - top).exp() / total).log() if bug == "log_of_softmax" else rows - top - total.log()
    y = y.contiguous()
    if bug == "grid_limit":
        y.view(-1, y.shape[-1])[MAX_GRID:] = 0
    y = y.reshape(x.shape) if bug == "middle_dim" and dim % x.dim() else y.movedim(-1, dim)
    return y.to(x.dtype).clone(memory_format=torch.contiguous_format)


def backward(bug, grad, x, dim):
    grad, x = widen(load(grad) if bug == "grad_strides" else grad, x)
    return [grad - x.softmax(dim) * grad.sum(dim, keepdim=True)]


def composite(x, dim):
    return widen(x)[0].log_softmax(dim).to(x.dtype)


def sorted_sum(x, dim):
    if x.numel() == 0:
        return x.clone()
    ascending = x.double().sort(dim).values
    top = ascending.narrow(dim, x.shape[dim] - 1, 1)
    return (x.double() - top - (ascending - top).exp().sum(dim, keepdim=True).log()).to(x.dtype)


def _left_masked():
    return randn(2, 256).index_fill(1, torch.arange(BLOCK), -math.inf), -1


KERNEL = k = Kernel("log_softmax", ref, samples, valid, online, backward)
k.correct("composite", composite)
k.correct("online")
k.correct("sorted", strict(function(sorted_sum, lambda *a: backward(None, *a), once=True)))
k.bug("masked_block", "NaN when the first block is all -inf", _left_masked)
k.bug("max_from_zero", "the running maximum starts at 0", lambda: (randn(2, 8) - 200, -1))
k.bug("log_of_softmax", "takes the log of an underflowed softmax", lambda: (randn(2, 8) * 200, -1))
k.bug("grid_limit", "rows past the grid limit are not computed", lambda: (randn(65540, 2), -1))
k.bug("middle_dim", "a middle dim is not moved back", lambda: (randn(2, 3, 4), 1))
k.bug("grad_strides", "reads grad_output as dense", lambda: (randn(4, 8), -1), "grad")
