"""Embedding lookup with a padding index, as in Liger."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import INDICES, Draw, assert_agrees, family, widen

BLOCK = 128


def reference(weight, ids, padding_idx):
    return F.embedding(ids, widen(weight), padding_idx).to(weight.dtype)


def valid(weight, ids, padding_idx):
    if weight.dim() != 2 or not weight.is_floating_point() or ids.dtype not in INDICES:
        return False
    rows = weight.shape[0]
    if padding_idx is not None and not (type(padding_idx) is int and -rows <= padding_idx < rows):
        return False
    return rows > 0 and bool(((ids >= 0) & (ids < rows)).all())


@triton.jit
def _gather(W, Ids, Y, total, dim, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    row = tl.load(Ids + index // dim, mask=live, other=0).to(tl.int64)
    tl.store(Y + index, tl.load(W + row * dim + index % dim, mask=live), live)


@triton.jit
def _scatter(G, Ids, DW, dim, padding, BLOCK: tl.constexpr, BUG: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(Ids + token).to(tl.int64)
    if row != padding:
        for start in range(0, dim, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            g = tl.load(G + token * dim + cols, mask=cols < dim, other=0.0).to(tl.float32)
            target = DW + row * dim + cols
            if BUG == "not_atomic":
                tl.store(target, tl.load(target, mask=cols < dim, other=0.0) + g, cols < dim)
            else:
                tl.atomic_add(target, g, mask=cols < dim)


@triton.jit
def _sum_segments(G, Order, Rows, Ends, DW, dim, padding, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    row = tl.load(Rows + segment).to(tl.int64)
    first = tl.load(Ends + segment)
    last = tl.load(Ends + segment + 1)
    if row != padding:
        for start in range(0, dim, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            acc = tl.zeros((16, BLOCK), tl.float32)
            for position in range(first, last, 16):
                slots = position + tl.arange(0, 16)
                tokens = tl.load(Order + slots, mask=slots < last, other=0)
                live = (slots < last)[:, None] & (cols < dim)[None, :]
                g = tl.load(G + tokens[:, None] * dim + cols[None, :], mask=live, other=0.0)
                acc += g.to(tl.float32)
            tl.store(DW + row * dim + cols, tl.sum(acc, 0), cols < dim)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, ids, padding, sort, bug):
        ids = ids.contiguous()
        out = weight.new_empty((*ids.shape, weight.shape[1]))
        grid = (triton.cdiv(out.numel(), 1024),)
        _gather[grid](weight.contiguous(), ids, out, out.numel(), weight.shape[1], 1024)
        ctx.save_for_backward(ids)
        ctx.settings = (weight.shape, padding, sort, bug)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (ids,) = ctx.saved_tensors
        shape, padding, sort, bug = ctx.settings
        grad = grad.contiguous()
        dw = grad.new_zeros(shape, dtype=torch.float32)
        if grad.numel() and sort:
            ordered, order = ids.flatten().sort(stable=True)
            rows, counts = ordered.unique_consecutive(return_counts=True)
            ends = F.pad(counts.cumsum(0), (1, 0))
            _sum_segments[(len(rows),)](grad, order, rows, ends, dw, shape[1], padding, BLOCK)
        elif grad.numel():
            _scatter[(ids.numel(),)](grad, ids, dw, shape[1], padding, BLOCK, bug)
        return dw.to(grad.dtype), None, None, None, None


def make(bug):
    def embedding(weight, ids, padding_idx):
        if padding_idx is None or (bug == "falsy_padding" and not padding_idx):
            padding_idx = -1
        elif padding_idx < 0 and bug != "negative_padding":
            padding_idx += weight.shape[0]
        return Embedding.apply(weight, ids, padding_idx, False, bug)

    return embedding


def sorted_segments(weight, ids, padding_idx):
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    return Embedding.apply(weight, ids, padding, True, "")


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(50, 24), torch.tensor([[4, 17, 9], [31, 0, 49]], device=device), None),
        (draw.normal(12, 40), torch.tensor([7, 0, 11, 5, 1, 1], device=device), 1),
    ]


def _lookup(ids, padding_idx):
    def witness(op):
        args = (Draw("cuda").normal(6, 8), torch.tensor(ids).cuda(), padding_idx)
        assert_agrees(op, reference, args, [0])

    return witness


BUGS = {
    "not_atomic": ("gradients of repeated ids are added without atomics", _lookup([2] * 64, None)),
    "falsy_padding": ("a padding index of 0 is taken for None", _lookup([3, 0], 0)),
    "negative_padding": ("a negative padding index is not wrapped", _lookup([3, 5], -1)),
}
OTHERS = {"sorted_segments": sorted_segments}
CASES = family(
    "embedding", make, OTHERS, BUGS, samples, torch_ref=reference, device="cuda", valid=valid
)
