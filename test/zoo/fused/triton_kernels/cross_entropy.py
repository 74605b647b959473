"""Cross entropy with an ignored index and label smoothing."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Family, agree, normal, require_floats

BLOCK = 512


def reference(logits, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    return F.cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )


def check(logits, target, ignore_index, label_smoothing, reduction):
    require_floats(logits)
    assert logits.ndim == 2 and logits.shape[1] > 0, "logits must be (rows, classes)"
    assert target.shape == logits.shape[:1] and target.dtype == torch.int64, "bad target"
    assert 0 <= label_smoothing <= 1, "label_smoothing must be in [0, 1]"
    assert reduction in ("none", "sum", "mean"), "unknown reduction"
    known = (target >= 0) & (target < logits.shape[1])
    assert (known | (target == ignore_index)).all(), "target out of range"


def reduce(losses, kept, count, reduction):
    losses = torch.where(kept, losses, 0.0)
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def row_scales(grad, kept, count, reduction):
    """The gradient of each row's loss."""
    grad = grad.float() / count if reduction == "mean" else grad.float()
    return torch.where(kept, grad, 0.0).contiguous()


@triton.jit
def online_forward(X, T, LOSS, STATS, n, smoothing, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    X += row * n
    lanes = tl.arange(0, BLOCK)
    top = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    for start in range(0, n, BLOCK):
        x = tl.load(X + start + lanes, start + lanes < n, float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        shift = new_top
        if BUG != "masked_first_block":
            shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))
        top = new_top
    target = tl.load(T + row)
    picked = tl.load(X + target, (target >= 0) & (target < n), 0.0).to(tl.float32)
    loss = tl.log(total) + (top - picked)
    if smoothing > 0:
        gap = tl.zeros([BLOCK], tl.float32)
        for start in range(0, n, BLOCK):
            mask = start + lanes < n
            x = tl.load(X + start + lanes, mask, 0.0).to(tl.float32)
            gap += tl.where(mask, (top - x) / n, 0.0)
        loss = (1 - smoothing) * loss + smoothing * (tl.log(total) + tl.sum(gap))
    tl.store(LOSS + row, loss)
    tl.store(STATS + 2 * row, top)
    tl.store(STATS + 2 * row + 1, total)


@triton.jit
def online_backward(X, T, STATS, SCALE, DX, n, smoothing, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top, total = tl.load(STATS + 2 * row), tl.load(STATS + 2 * row + 1)
    target, scale = tl.load(T + row), tl.load(SCALE + row)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + cols, cols < n, float("-inf")).to(tl.float32)
        wanted = tl.where(cols == target, 1 - smoothing, 0.0) + smoothing / n
        tl.store(DX + row * n + cols, (tl.exp(x - top) / total - wanted) * scale, cols < n)


class OnlineCrossEntropy(torch.autograd.Function):
    """Online softmax in the forward. The backward recomputes the probabilities."""

    @staticmethod
    def forward(ctx, logits, target, ignore_index, smoothing, reduction, bug):
        m, n = logits.shape
        losses = logits.new_empty(m, dtype=torch.float32)
        stats = losses.new_empty(m, 2)
        if m:
            x, t = logits.contiguous(), target.contiguous()
            online_forward[(m,)](x, t, losses, stats, n, smoothing, BLOCK, bug)
        kept = target != ignore_index
        count = (target >= 0).sum() if bug == "count_by_sign" else kept.sum()
        ctx.save_for_backward(logits, target, stats, kept, count)
        ctx.settings = smoothing, reduction, bug
        return reduce(losses, kept, count, reduction).to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, target, stats, kept, count = ctx.saved_tensors
        smoothing, reduction, bug = ctx.settings
        m, n = logits.shape
        x = logits.contiguous()
        dx = x.detach() if bug == "gradient_over_logits" else logits.new_empty(m, n)
        if bug == "smoothing_not_in_backward":
            smoothing = 0.0
        if m:
            scales = row_scales(grad, kept, count, reduction)
            online_backward[(m,)](x, target.contiguous(), stats, scales, dx, n, smoothing, BLOCK)
        return dx, None, None, None, None, None


def make(bug):
    def cross_entropy(logits, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
        check(logits, target, ignore_index, label_smoothing, reduction)
        smoothing = float(label_smoothing)
        return OnlineCrossEntropy.apply(logits, target, ignore_index, smoothing, reduction, bug)

    return cross_entropy


@triton.jit
def loss_and_gradient(X, T, LOSS, DX, n, smoothing, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n
    x = tl.load(X + row * n + cols, mask, float("-inf")).to(tl.float32)
    x -= tl.max(x)
    logp = x - tl.log(tl.sum(tl.exp(x)))
    hit = cols == tl.load(T + row)
    loss = -tl.sum(tl.where(hit, logp, 0.0))
    if smoothing > 0:
        loss = (1 - smoothing) * loss - smoothing * tl.sum(tl.where(mask, logp / n, 0.0))
    tl.store(LOSS + row, loss)
    wanted = tl.where(hit, 1 - smoothing, 0.0) + smoothing / n
    tl.store(DX + row * n + cols, tl.exp(logp) - wanted, mask)


class EagerCrossEntropy(torch.autograd.Function):
    """Computes the gradient in the forward, in float32. The backward only scales it."""

    @staticmethod
    def forward(ctx, logits, target, ignore_index, smoothing, reduction):
        m, n = logits.shape
        dx = logits.new_empty(m, n, dtype=torch.float32)
        losses = dx.new_empty(m)
        if m:
            x, t = logits.contiguous(), target.contiguous()
            loss_and_gradient[(m,)](x, t, losses, dx, n, smoothing, triton.next_power_of_2(n))
        kept = target != ignore_index
        ctx.save_for_backward(dx, kept)
        ctx.reduction, ctx.dtype = reduction, logits.dtype
        return reduce(losses, kept, kept.sum(), reduction).to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dx, kept = ctx.saved_tensors
        scales = row_scales(grad, kept, kept.sum(), ctx.reduction)
        return (dx * scales[:, None]).to(ctx.dtype), None, None, None, None


def eager_cross_entropy(logits, target, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    check(logits, target, ignore_index, label_smoothing, reduction)
    assert logits.shape[1] <= 65536, "a row must fit in one block"
    return EagerCrossEntropy.apply(logits, target, ignore_index, float(label_smoothing), reduction)


def labels(values, device="cuda"):
    return torch.tensor(values, device=device)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [
        (draw(6, 50), labels([3, 49, -100, 17, 0, 8], device), -100, 0.0, "mean"),
        (draw(4, 700), labels([650, 2, 311, 97], device), -100, 0.0, "none"),
    ]


family = Family("cross_entropy", make, samples, torch_ref=reference, device="cuda")
family.right("online", "online softmax", make(""))
family.right("eager", "gradient computed in the forward", eager_cross_entropy)


@family.bug
def masked_first_block(op):
    """The online softmax gives NaN if the whole first block is -inf."""
    logits = normal("cuda")(2, 700)
    logits[:, :600] = -torch.inf
    agree(op, reference, logits, labels([650, 699]))


@family.bug
def count_by_sign(op):
    """The mean's denominator takes the ignored index to be negative."""
    agree(op, reference, normal("cuda")(4, 9), labels([0, 3, 0, 5]), 0)


@family.bug
def gradient_over_logits(op):
    """The backward writes the gradient over the caller's logits."""
    agree(op, reference, normal("cuda")(2, 9), labels([1, 3]), wrt=[0])


@family.bug
def smoothing_not_in_backward(op):
    """The backward leaves out label smoothing."""
    agree(op, reference, normal("cuda")(2, 9), labels([1, 3]), -100, 0.1, wrt=[0])
