"""Scaled softmax of attention scores under a padding mask, as in Megatron."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import INF, Draw, assert_agrees, family, require, require_floats, widen


def reference(scores, mask, scale):
    """Positions where ``mask`` is true get probability zero, even if they fill a row."""
    probs = (widen(scores) * scale).masked_fill(mask, -INF).softmax(-1)
    return probs.masked_fill(mask, 0).to(scores.dtype)


@triton.jit
def _load_scores(X, Mask, cols, n, scale):
    hidden = tl.load(Mask + cols, mask=cols < n, other=1) != 0
    x = tl.load(X + cols, mask=cols < n, other=0.0).to(tl.float32)
    return tl.where(hidden, float("-inf"), x * scale), hidden


@triton.jit
def _mask_row(row, heads, queries, mask_batch, BUG: tl.constexpr):
    batch = row // queries // heads
    if BUG != "shared_mask":
        batch = batch % mask_batch
    return batch * queries + row % queries


@triton.jit
def _online_forward(
    X, Mask, P, heads, queries, n, mask_batch, scale, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    X += row * n
    Mask += _mask_row(row, heads, queries, mask_batch, BUG) * n
    peak = tl.full((1,), float("-inf"), tl.float32)
    total = tl.zeros((1,), tl.float32)
    for start in range(0, n, BLOCK):
        x, hidden = _load_scores(X, Mask, start + tl.arange(0, BLOCK), n, scale)
        new_peak = tl.maximum(peak, tl.max(x, 0))
        shift = new_peak
        if BUG != "masked_first_block":
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        if BUG != "no_rescale":
            total *= tl.exp(peak - shift)
        total += tl.sum(tl.exp(x - shift), 0)
        peak = new_peak
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x, hidden = _load_scores(X, Mask, cols, n, scale)
        tl.store(P + row * n + cols, tl.where(hidden, 0.0, tl.exp(x - peak) / total), cols < n)


@triton.jit
def _whole_row_forward(
    X, Mask, P, heads, queries, n, mask_batch, scale, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    Mask += _mask_row(row, heads, queries, mask_batch, BUG) * n
    x, hidden = _load_scores(X + row * n, Mask, cols, n, scale)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(P + row * n + cols, tl.where(hidden, 0.0, weights / tl.sum(weights, 0)), cols < n)


@triton.jit
def _load_pair(P, G, Mask, cols, n):
    shown = tl.load(Mask + cols, mask=cols < n, other=1) == 0
    p = tl.load(P + cols, mask=shown, other=0.0)
    return p, tl.load(G + cols, mask=shown, other=0.0).to(tl.float32), shown


@triton.jit
def _backward(
    P, G, Mask, DX, heads, queries, n, mask_batch, scale, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    P += row * n
    G += row * n
    Mask += _mask_row(row, heads, queries, mask_batch, BUG) * n
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        p, g, shown = _load_pair(P, G, Mask, start + tl.arange(0, BLOCK), n)
        products += p * g
    dot = tl.sum(products, 0)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        p, g, shown = _load_pair(P, G, Mask, cols, n)
        tl.store(DX + row * n + cols, tl.where(shown, p * (g - dot) * scale, 0.0), cols < n)


class MaskedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, mask, scale, kernel, block, bug):
        ctx.grid = (scores.shape[:3].numel() if scores.numel() else 0,)
        ctx.settings = (*scores.shape[1:], mask.shape[0], float(scale), block, bug)
        mask = mask.to(torch.int8).contiguous()
        probs = scores.new_empty(scores.shape, dtype=torch.float32)
        kernel[ctx.grid](scores.contiguous(), mask, probs, *ctx.settings)
        ctx.save_for_backward(probs, mask)
        ctx.bug = bug
        return probs.to(scores.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        probs, mask = ctx.saved_tensors
        if ctx.bug != "strided_grad":
            grad = grad.contiguous()
        dx = torch.empty_like(probs)
        _backward[ctx.grid](probs, grad, mask, dx, *ctx.settings)
        return dx.to(grad.dtype), None, None, None, None, None


def _check(scores, mask):
    require_floats(scores)
    require(scores.dim() == mask.dim() == 4, "scores and mask must have four dimensions")
    require(mask.dtype == torch.bool, "mask must be boolean")
    require(mask.shape[0] in (1, scores.shape[0]), "mask must have the batch size of scores, or 1")
    require(mask.shape[1:] == (1, *scores.shape[2:]), "mask must be (batch, 1, queries, keys)")


def make(bug):
    def masked_softmax(scores, mask, scale):
        _check(scores, mask)
        return MaskedSoftmax.apply(scores, mask, scale, _online_forward, 256, bug)

    return masked_softmax


def whole_row(scores, mask, scale):
    _check(scores, mask)
    require(scores.shape[3] <= 16384, "at most 16384 keys are supported")
    block = triton.next_power_of_2(max(scores.shape[3], 16))
    return MaskedSoftmax.apply(scores, mask, scale, _whole_row_forward, block, "")


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(2, 3, 4, 24), draw.integers(0, 5, 2, 1, 4, 24) == 0, 0.125),
        (draw.normal(3, 2, 5, 70), draw.integers(0, 5, 3, 1, 5, 70) == 0, 0.5),
    ]


def _rising_scores(op):
    scores = torch.linspace(-5, 5, 300).view(1, 1, 1, 300).cuda()
    assert_agrees(op, reference, (scores, scores > 10, 1.0))


def _left_padding(op):
    mask = (torch.arange(300) < 280).view(1, 1, 1, 300).cuda()
    assert_agrees(op, reference, (Draw("cuda").normal(1, 1, 1, 300), mask, 1.0))


def _one_mask_for_the_batch(op):
    scores, mask, scale = samples("cuda", torch.float32)[0]
    assert_agrees(op, reference, (scores, mask[:1], scale))


def _transposed_grad(op):
    grad = Draw("cuda").normal(2, 3, 24, 4).transpose(2, 3)
    assert_agrees(op, reference, samples("cuda", torch.float32)[0], [0], lambda _: grad)


BUGS = {
    "no_rescale": ("the running sum is not rescaled when the maximum grows", _rising_scores),
    "masked_first_block": ("NaN when the first block of a row is wholly masked", _left_padding),
    "shared_mask": ("a mask of batch size 1 is indexed by the batch", _one_mask_for_the_batch),
    "strided_grad": ("backward assumes a contiguous incoming gradient", _transposed_grad),
}
OTHERS = {"whole_row": whole_row}
CASES = family("masked_softmax", make, OTHERS, BUGS, samples, torch_ref=reference, device="cuda")
