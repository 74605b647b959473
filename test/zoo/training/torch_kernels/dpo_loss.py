"""The direct preference loss of each pair, from log-ratios of the policy to the frozen model."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness


def check(chosen, rejected, beta=0.1, smoothing=0.0):
    require(chosen.dim() == 1 and chosen.shape == rejected.shape, "expected equal vectors")
    require(1e-6 <= beta <= 100 and 0 <= smoothing <= 0.5, "beta or smoothing is out of range")


def reference(chosen, rejected, beta=0.1, smoothing=0.0):
    check(chosen, rejected, beta, smoothing)
    margin = beta * (widen(chosen) - widen(rejected))
    loss = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
    return loss.to(chosen.dtype)


def make(bug):
    def penalty(margin):
        if bug == "log_of_sigmoid":
            return -margin.sigmoid().log()
        return (-margin).clamp(min=0) + (-margin.abs()).exp().log1p()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, chosen, rejected, beta, smoothing):
            margin = beta * (chosen.float() - rejected.float())
            ctx.save_for_backward(margin)
            ctx.beta, ctx.smoothing = beta, smoothing
            loss = (1 - smoothing) * penalty(margin) + smoothing * penalty(-margin)
            return loss.to(chosen.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (margin,) = ctx.saved_tensors
            smoothing = 0 if bug == "backward_smoothing" else ctx.smoothing
            slope = ctx.beta * (
                smoothing * margin.sigmoid() - (1 - smoothing) * (-margin).sigmoid()
            )
            if bug == "uniform_gradient":
                grad = grad[:1]
            return slope * grad, -slope * grad, None, None

    def dpo_loss(chosen, rejected, beta=0.1, smoothing=0.0):
        check(chosen, rejected, beta, smoothing)
        require_floats(chosen, rejected)
        return Loss.apply(chosen, rejected, beta, smoothing)

    return dpo_loss


def one_logarithm(chosen, rejected, beta=0.1, smoothing=0.0):
    """Use that the two log-sigmoids differ by the margin."""
    check(chosen, rejected, beta, smoothing)
    require_floats(chosen, rejected)
    margin = beta * (chosen.float() - rejected.float())
    return (smoothing * margin - F.logsigmoid(margin)).to(chosen.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(8), draw.normal(8), 0.1, 0.0), (draw.normal(5), draw.normal(5), 0.5, 0.1)]


BUGS = {
    "log_of_sigmoid": (
        "numerics",
        witness(reference, lambda d: (d.normal(8) - 300, d.normal(8), 0.5)),
    ),
    "backward_smoothing": (
        "backward",
        witness(reference, lambda d: (d.normal(8), d.normal(8), 0.5, 0.1), (0, 1)),
    ),
    "uniform_gradient": (
        "backward",
        witness(reference, lambda d: (d.normal(8), d.normal(8)), (0, 1)),
    ),
}
CASES = family(
    "dpo_loss",
    make,
    {"one_logarithm": one_logarithm},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda a, b, beta=0.1, smoothing=0.0: bounded(a, b, limit=1e30)),
    derivatives=1,
)
