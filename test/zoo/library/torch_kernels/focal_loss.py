"""Sigmoid focal loss, as in torchvision. A negative alpha turns class weighting off."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..common import Draw, assert_agrees, family, widen


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum()


def reference(logits, targets, alpha, gamma, reduction):
    x, t = widen(logits), widen(targets)
    entropy = -t * F.logsigmoid(x) - (1 - t) * F.logsigmoid(-x)
    loss = entropy * (t * torch.sigmoid(-x) + (1 - t) * torch.sigmoid(x)) ** gamma
    if alpha >= 0:
        loss = loss * (alpha * t + (1 - alpha) * (1 - t))
    return _reduce(loss, reduction).to(logits.dtype)


def valid(logits, targets, alpha, gamma, reduction):
    return (
        logits.shape == targets.shape
        and logits.is_floating_point()
        and bool((widen(logits).abs() <= 1e30).all())
        and bool(((targets >= 0) & (targets <= 1)).all())
        and alpha <= 1
        and (gamma == 0 or 1 <= gamma <= 8)
        and reduction in ("none", "mean", "sum")
    )


def _terms(logits, targets, alpha, bug):
    x, t = widen(logits), widen(targets)
    p, q = torch.sigmoid(x), torch.sigmoid(-x)
    if bug == "clamped_log":
        entropy = -t * p.clamp(min=1e-12).log() - (1 - t) * q.clamp(min=1e-12).log()
    else:
        entropy = t * F.softplus(-x) + (1 - t) * F.softplus(x)
    weight = alpha * t + (1 - alpha) * (1 - t) if alpha >= 0 else 1.0
    return t, p, q, entropy, t * q + (1 - t) * p, weight


class FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, alpha, gamma, reduction, bug):
        ctx.save_for_backward(logits, targets)
        ctx.settings = (alpha, gamma, reduction, bug)
        *_, entropy, miss, weight = _terms(logits, targets, alpha, bug)
        return _reduce(entropy * miss**gamma * weight, reduction).to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, targets = ctx.saved_tensors
        alpha, gamma, reduction, bug = ctx.settings
        t, p, q, entropy, miss, weight = _terms(logits, targets, alpha, bug)
        slope = miss**gamma * ((1 - t) * p - t * q)
        if gamma != 0:
            sign = torch.where(t > 0.5, -1, 1) if bug == "hard_labels" else 1 - 2 * t
            slope = slope + p * q * entropy * sign * gamma * miss ** (gamma - 1)
        grad = widen(grad)
        if reduction == "mean":
            grad = grad / logits.numel()
        elif reduction == "sum" and bug == "sum_ignores_grad":
            grad = 1.0
        return (slope * weight * grad).to(logits.dtype), None, None, None, None, None


def make(bug):
    def focal_loss(logits, targets, alpha, gamma, reduction):
        return FocalLoss.apply(logits, targets, alpha, gamma, reduction, bug)

    return focal_loss


def chunked(logits, targets, alpha, gamma, reduction):
    pieces = []
    xs, ts = widen(logits).flatten().split(4096), widen(targets).flatten().split(4096)
    for x, t in zip(xs, ts, strict=True):
        log_probs, shares = F.logsigmoid(torch.stack([x, -x])), torch.stack([t, 1 - t])
        miss = (shares * torch.stack([-x, x]).sigmoid()).sum(0)
        loss = -(shares * log_probs).sum(0) * miss.pow(gamma)
        pieces.append(loss if alpha < 0 else loss * (alpha * shares[0] + (1 - alpha) * shares[1]))
    return _reduce(torch.cat(pieces).view(logits.shape), reduction).to(logits.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)

    def pair(*shape):
        return draw.normal(*shape).requires_grad_(), draw.integers(0, 2, *shape).to(dtype)

    return [(*pair(6, 11), 0.25, 2.0, "mean"), (*pair(2, 9, 5), -1.0, 1.5, "none")]


def _confident_mistake(op):
    assert_agrees(op, reference, (torch.tensor([-60.0]), torch.ones(1), 0.25, 2.0, "none"))


def _smoothed_labels(op):
    args = (torch.tensor([0.3, -1.0]), torch.tensor([0.9, 0.1]), 0.25, 2.0, "none")
    assert_agrees(op, reference, args, [0])


def _weighted_sum(op):
    args = (torch.tensor([0.3, -1.0]), torch.ones(2), 0.25, 2.0, "sum")
    assert_agrees(op, reference, args, [0], lambda _: torch.tensor(3.0))


BUGS = {
    "clamped_log": ("clamping the probability caps the loss of large logits", _confident_mistake),
    "hard_labels": ("backward assumes that targets are 0 or 1", _smoothed_labels),
    "sum_ignores_grad": ("the sum reduction ignores the incoming gradient", _weighted_sum),
}
OPTIONS = {"torch_ref": reference, "device": "cpu", "valid": valid}
CASES = family("focal_loss", make, {"chunked": chunked}, BUGS, samples, **OPTIONS)
