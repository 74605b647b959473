"""The clipped loss of PPO and GRPO, averaged over the kept tokens of each sequence."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from zoo.library.common import (
    INF,
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

WRT = (0,)
BLOCK = 128


def check(logp, old, advantage, keep, low, high):
    require(logp.dim() == 2 and logp.shape == old.shape == keep.shape, "expected (batch, tokens)")
    require(advantage.shape == logp.shape[:1], "expected an advantage per sequence")
    require(logp.dtype == old.dtype == advantage.dtype, "dtypes differ")
    require(keep.dtype == torch.bool, "expected a boolean mask")
    require(0 < low < 1 and high > 0, "bad clipping range")


def in_range(logp, old, advantage, keep, low, high):
    """Tokens that are not kept may hold anything."""
    change = torch.where(keep, logp.double() - old.double(), 0)
    sizes = len(logp) < 2**31 and min(low, high) >= 0.01 and high <= 100
    return sizes and bounded(change, limit=20) and bounded(advantage, limit=1e4)


def reference(logp, old, advantage, keep, low, high):
    """Only ``logp`` is trained."""
    check(logp, old, advantage, keep, low, high)
    ratio = torch.where(keep, widen(logp) - widen(old.detach()), 0).exp()
    gain = widen(advantage.detach())[:, None]
    loss = -torch.minimum(ratio * gain, ratio.clamp(1 - low, 1 + high) * gain)
    return (torch.where(keep, loss, 0).sum(1) / keep.sum(1).clamp(min=1)).to(logp.dtype)


@triton.jit
def load_ratio(P, Old, at, mask):
    logp = tl.load(P + at, mask, 0.0).to(tl.float32)
    return tl.exp(logp - tl.load(Old + at, mask, 0.0).to(tl.float32))


@triton.jit
def forward_kernel(
    P, Old, A, K, Y, Count, n, floor, ceiling, BUG: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    gain = tl.load(A + row).to(tl.float32)
    total, kept = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        keep = tl.load(K + row * n + cols, cols < n, 0) != 0
        ratio = load_ratio(P, Old, row * n + cols, cols < n)
        loss = -tl.minimum(ratio * gain, tl.minimum(tl.maximum(ratio, floor), ceiling) * gain)
        if BUG == "mask_by_product":
            total += loss * keep.to(tl.float32)
        else:
            total += tl.where(keep, loss, 0.0)
        kept += keep.to(tl.int32)
    count = tl.sum(kept.to(tl.float32))
    if BUG != "empty_sequence":
        count = tl.maximum(count, 1.0)
    tl.store(Y + row, tl.sum(total) / count)
    tl.store(Count + row, count)


@triton.jit
def backward_kernel(P, Old, A, K, Count, G, DP, n, floor, ceiling, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    gain = tl.load(A + row).to(tl.float32)
    factor = -gain * tl.load(G + row).to(tl.float32) / tl.load(Count + row)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        keep = tl.load(K + row * n + cols, cols < n, 0) != 0
        ratio = load_ratio(P, Old, row * n + cols, cols < n)
        active = keep & tl.where(gain > 0, ratio <= ceiling, ratio >= floor)
        tl.store(DP + row * n + cols, tl.where(active, ratio * factor, 0.0), cols < n)


def make(bug, torch_backward=False):
    class PolicyLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logp, old, advantage, keep, low, high):
            tensors = [t.contiguous() for t in (logp, old, advantage, keep)]
            batch, n = logp.shape
            out, count = logp.new_zeros(batch), logp.new_ones(batch, dtype=torch.float32)
            if logp.numel():
                forward_kernel[(batch,)](*tensors, out, count, n, 1.0 - low, 1.0 + high, bug, BLOCK)
            ctx.save_for_backward(*tensors, count)
            ctx.limits = (1.0 - low, 1.0 + (low if bug == "symmetric_backward" else high))
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            saved = ctx.saved_tensors
            if torch_backward:
                return gradient(*saved, grad, *ctx.limits), None, None, None, None, None
            dlogp = saved[0].new_empty(saved[0].shape)
            batch, n = dlogp.shape
            if dlogp.numel():
                backward_kernel[(batch,)](*saved, grad.contiguous(), dlogp, n, *ctx.limits, BLOCK)
            return dlogp, None, None, None, None, None

    def policy_loss(logp, old, advantage, keep, low, high):
        check(logp, old, advantage, keep, low, high)
        require_floats(logp)
        return PolicyLoss.apply(logp, old.detach(), advantage.detach(), keep, low, high)

    return policy_loss


def gradient(logp, old, advantage, keep, count, grad, floor, ceiling):
    ratio = (logp.float() - old.float()).exp()
    active = keep & torch.where(advantage[:, None] > 0, ratio <= ceiling, ratio >= floor)
    factor = -advantage.float() * grad.float() / count
    return torch.where(active, ratio * factor[:, None], 0).to(logp.dtype)


def inputs(draw, batch, n, high=0.2):
    old = -1 - 3 * draw.uniform(batch, n)
    keep = torch.arange(n, device=draw.device) <= draw.integers(n // 2, max(n, 1), batch, 1)
    return old + 0.3 * draw.normal(batch, n), old, draw.normal(batch), keep, 0.2, high


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 4, 24), inputs(draw, 3, 150, 0.28)]


def padded(draw, n=16):
    logp, old, advantage, keep, low, high = inputs(draw, 4, n)
    return logp, old.masked_fill(~keep, -INF), -advantage.abs(), keep, low, high


def filtered(draw, n=16):
    logp, old, advantage, keep, low, high = inputs(draw, 3, n)
    keep[1] = False
    return logp, old, advantage, keep, low, high


def sweep(draw, size):
    yield inputs(draw, min(size, 9), 7, 0.5)
    yield padded(draw, size)
    yield filtered(draw, size)
    yield inputs(draw, 0, size)
    yield inputs(draw, size, 0)


BUGS = {
    "mask_by_product": ("nan", witness(reference, padded)),
    "empty_sequence": ("empty", witness(reference, filtered)),
    "symmetric_backward": ("gradient", witness(reference, lambda d: inputs(d, 8, 48, 0.28), WRT)),
}
CASES = family(
    "policy_loss",
    make,
    {"torch_backward": make("", torch_backward=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    derivatives=1,
    device="cuda",
)
