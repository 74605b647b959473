"""KL divergence from a fixed teacher, averaged over rows and computed in chunks."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..common import Family, agree, normal, widen

ROWS = 64


def reference(log_probs, target):
    return F.kl_div(log_probs, target, reduction="batchmean")


def check(log_probs, target):
    assert log_probs.ndim == 2 and log_probs.shape == target.shape, "shapes must be equal and 2-D"
    assert log_probs.is_floating_point() and target.is_floating_point(), "inputs must be floating"


class ChunkedKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_probs, target, bug):
        sums, sizes = [], []
        for x, p in zip(log_probs.split(ROWS), target.split(ROWS), strict=True):
            x, p = widen(x), widen(p)
            entropy = p * p.log() if bug == "zero_times_log_zero" else torch.xlogy(p, p)
            sums.append((entropy - p * x).sum())
            sizes.append(len(x))
        if bug == "mean_of_chunk_means":
            loss = torch.stack([s / n for s, n in zip(sums, sizes, strict=True)]).mean()
        else:
            loss = torch.stack(sums).sum() / len(target)
        ctx.save_for_backward(target)
        ctx.bug, ctx.dtype = bug, log_probs.dtype
        return loss.to(torch.result_type(log_probs, target))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (target,) = ctx.saved_tensors
        if ctx.bug == "loss_taken_as_last":
            grad = torch.ones_like(grad)
        return (widen(target) * (-widen(grad) / len(target))).to(ctx.dtype), None, None


def make(bug):
    def kl_div(log_probs, target):
        check(log_probs, target)
        assert not target.requires_grad, "the target must not require a gradient"
        return ChunkedKL.apply(log_probs, target, bug)

    return kl_div


def row_kl_div(log_probs, target):
    """Sums each row first, and leaves the backward to autograd."""
    check(log_probs, target)
    x, p = widen(log_probs), widen(target)
    rows = (torch.xlogy(p, p) - p * x).sum(1)
    return (rows.sum() / len(rows)).to(torch.result_type(log_probs, target))


def distributions(rows, classes, device="cpu", dtype=torch.float32):
    draw = normal(device)
    log_probs = draw(rows, classes).log_softmax(1).to(dtype)
    return log_probs.requires_grad_(), draw(rows, classes).softmax(1).to(dtype)


def samples(device, dtype):
    return [distributions(6, 20, device, dtype), distributions(16, 45, device, dtype)]


family = Family("kl_div", make, samples, torch_ref=reference, device="cpu")
family.right("chunked", "chunks of rows", make(""))
family.right("rows", "row sums with a backward from autograd", row_kl_div)


@family.bug
def zero_times_log_zero(op):
    """A target probability of zero gives NaN."""
    agree(op, reference, distributions(3, 3)[0], torch.eye(3))


@family.bug
def mean_of_chunk_means(op):
    """Chunk means are averaged, which gives a short last chunk too much weight."""
    agree(op, reference, *distributions(ROWS + 1, 5))


@family.bug
def loss_taken_as_last(op):
    """The backward takes grad_output to be 1."""
    agree(op, reference, *distributions(3, 5), wrt=[0], cotangent=lambda o: torch.full_like(o, 3))
