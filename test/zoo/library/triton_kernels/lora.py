"""Multiply each token by the LoRA matrix that its index selects, as in Punica and vLLM."""

import torch
import triton
import triton.language as tl

from ..common import INDICES, Draw, assert_agrees, family, widen


def reference(x, weights, indices, scale):
    """A token with index -1 has no adapter and gives zeros."""
    out = (widen(weights)[indices.clamp(min=0)] * widen(x)[:, None]).sum(-1) * scale
    return out.masked_fill(indices[:, None] < 0, 0).to(x.dtype)


def valid(x, weights, indices, scale):
    return (
        (x.dim(), weights.dim(), indices.dim()) == (2, 3, 1)
        and x.is_floating_point()
        and weights.is_floating_point()
        and indices.dtype in INDICES
        and x.shape == (len(indices), weights.shape[2])
        and len(weights) > 0
        and bool(((indices >= -1) & (indices < len(weights))).all())
    )


@triton.jit
def _shrink(
    X, W, Indices, Y, rank, hidden, tiles, scale,
    ROWS: tl.constexpr, COLS: tl.constexpr, BUG: tl.constexpr,
):  # fmt: skip
    pid = tl.program_id(0).to(tl.int64)
    token = pid // tiles
    rows = pid % tiles * ROWS + tl.arange(0, ROWS)
    adapter = tl.load(Indices + token).to(tl.int64)
    if adapter >= 0:
        acc = tl.zeros((ROWS, COLS), tl.float32)
        for start in range(0, hidden, COLS):
            cols = start + tl.arange(0, COLS)
            x = tl.load(X + token * hidden + cols, mask=cols < hidden, other=0.0)
            pointers = W + (adapter * rank + rows[:, None]) * hidden + cols[None, :]
            w = tl.load(pointers, mask=(rows < rank)[:, None] & (cols < hidden)[None, :], other=0.0)
            acc += w.to(tl.float32) * x.to(tl.float32)[None, :]
        total = tl.sum(acc, 1)
        if BUG == "cast_before_scale":
            total = total.to(Y.dtype.element_ty).to(tl.float32)
        tl.store(Y + token * rank + rows, total * scale, rows < rank)


@triton.jit
def _split_products(X, W, Indices, Partial, rank, hidden, splits, COLS: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    token = pid // splits
    cols = pid % splits * COLS + tl.arange(0, COLS)
    adapter = tl.maximum(tl.load(Indices + token).to(tl.int64), 0)
    x = tl.load(X + token * hidden + cols, mask=cols < hidden, other=0.0).to(tl.float32)
    for start in range(0, rank, 32):
        rows = start + tl.arange(0, 32)
        pointers = W + (adapter * rank + rows[:, None]) * hidden + cols[None, :]
        w = tl.load(pointers, mask=(rows < rank)[:, None] & (cols < hidden)[None, :], other=0.0)
        tl.store(Partial + pid * rank + rows, tl.sum(w.to(tl.float32) * x[None, :], 1), rows < rank)


def make(bug):
    def lora_shrink(x, weights, indices, scale):
        (tokens, hidden), rank = x.shape, weights.shape[1]
        out = (x.new_empty if bug == "unwritten_rows" else x.new_zeros)((tokens, rank))
        if bug != "strided_indices":
            indices = indices.contiguous()
        tensors = (x.contiguous(), weights.contiguous(), indices, out)
        tiles = triton.cdiv(rank, 16)
        _shrink[(tokens * tiles,)](*tensors, rank, hidden, tiles, float(scale), 16, 128, bug)
        return out

    return lora_shrink


def split_k(x, weights, indices, scale):
    (tokens, hidden), rank = x.shape, weights.shape[1]
    splits = triton.cdiv(hidden, 256)
    partial = x.new_empty((tokens, splits, rank), dtype=torch.float32)
    tensors = (x.contiguous(), weights.contiguous(), indices.contiguous(), partial)
    _split_products[(tokens * splits,)](*tensors, rank, hidden, splits, 256)
    return torch.where(indices[:, None] >= 0, partial.sum(1) * scale, 0).to(x.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(5, 48), draw.normal(3, 8, 48), draw.integers(0, 3, 5), 0.5),
        (draw.normal(4, 200), draw.normal(2, 16, 200), draw.integers(0, 2, 4), 0.25),
    ]


def _token_without_adapter(op):
    x, weights, indices, scale = samples("cuda", torch.float32)[0]
    op(x, weights, indices, scale)  # Leaves nonzero values in memory that may be used again.
    indices[2] = -1
    assert_agrees(op, reference, (x, weights, indices, scale))


def _large_half_sum(op):
    x = torch.full((1, 128), 200.0, dtype=torch.float16).cuda()
    weights = torch.full((1, 4, 128), 4.0, dtype=torch.float16).cuda()
    assert_agrees(op, reference, (x, weights, torch.tensor([0]).cuda(), 0.125))


def _column_of_indices(op):
    x, weights, _, scale = samples("cuda", torch.float32)[0]
    assert_agrees(op, reference, (x, weights, torch.tensor([[0, 2]] * 5).cuda()[:, 0], scale))


BUGS = {
    "unwritten_rows": ("tokens without an adapter get uninitialized rows", _token_without_adapter),
    "cast_before_scale": ("the sum overflows float16 before it is scaled down", _large_half_sum),
    "strided_indices": ("the stride of the index tensor is ignored", _column_of_indices),
}
OPTIONS = {"torch_ref": reference, "device": "cuda", "derivatives": 0, "valid": valid}
CASES = family("lora", make, {"split_k": split_k}, BUGS, samples, **OPTIONS)
