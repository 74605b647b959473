"""cross_entropy(logits, target, ignore_index, reduction). The mean of no rows is 0."""

import numpy as np
import torch
import torch.nn.functional as F

from .kit import Kernel, below, custom_op, load, randn, require, spread, strict, widen

MAX_BLOCK = 32768


def _in_domain(logits, target, ignore_index, reduction):
    if logits.ndim != 2 or target.shape != logits.shape[:1] or logits.shape[1] == 0:
        return False
    known = ((target >= 0) & (target < logits.shape[1])) | (target == ignore_index)
    return reduction in ("none", "sum", "mean") and bool(known.all())


def ref(logits, target, ignore_index, reduction):
    require(_in_domain(logits, target, ignore_index, reduction), "invalid arguments")
    (kept,) = np.nonzero(target != ignore_index)
    shifted = logits - logits.max(1, keepdims=True)
    loss = np.zeros(len(target))
    loss[kept] = np.log(np.exp(shifted[kept]).sum(1)) - shifted[kept, target[kept]]
    if reduction == "none":
        return loss
    return np.asarray(loss.sum() / (max(len(kept), 1) if reduction == "mean" else 1))


def samples(device, dtype):
    return [
        (randn(4, 32, dtype=dtype), torch.tensor([3, 31, 0, 7]), -100, "mean"),
        (randn(6, 50, dtype=dtype), torch.tensor([9, -100, 2, 41, -100, 5]), -100, "sum"),
        (randn(3, 16, dtype=dtype), torch.tensor([1, 15, 4]), -100, "none"),
    ]


def valid(logits, target, *options):
    return _in_domain(logits, target, *options) and below(1e30, logits)


def _reduce(loss, count, reduction):
    if reduction == "none":
        return loss
    return loss.sum() / max(int(count), 1) if reduction == "mean" else loss.sum()


def forward(bug, logits, target, ignore_index, reduction):
    if bug == "target_stride":
        target = load(target).clamp(max=logits.shape[1] - 1)
    kept = target >= 0 if bug == "ignores_only_negative" else target != ignore_index
    (x,) = widen(logits)
    shifted = x - x.amax(1, keepdim=True)
    seen = shifted[:, :MAX_BLOCK] if bug == "large_vocabulary" else shifted
    picked = shifted.gather(1, (target.long() * kept).clamp(min=0)[:, None])[:, 0]
    loss = torch.where(kept, seen.exp().sum(1).log() - picked, 0)
    if bug == "overwrites_logits" and logits.requires_grad and logits.is_contiguous():
        logits.data.copy_(shifted)
    count = len(kept) if bug == "mean_counts_ignored" else kept.sum()
    return _reduce(loss, count, reduction).to(logits.dtype)


def backward(bug, grad, logits, target, ignore_index, reduction):
    grad, x = widen(grad, logits)
    kept = target != ignore_index
    if reduction == "mean":
        grad = grad / kept.sum().clamp(min=1)
    grad = grad.reshape(-1, 1)
    if bug == "scalar_grad":
        grad = grad[:1]
    hit = torch.arange(x.shape[1]) == target[:, None]
    p = torch.where(kept[:, None], x, 0).softmax(1)
    return [torch.where(kept[:, None], (p - hit.to(p.dtype)) * grad, 0)]


def composite(logits, target, ignore_index, reduction):
    kept = target != ignore_index
    x = torch.where(kept[:, None], widen(logits)[0], 0)
    loss = F.cross_entropy(x, target.long(), ignore_index=ignore_index, reduction="none")
    return _reduce(loss, kept.sum(), reduction).to(logits.dtype)


def compacted(logits, target, ignore_index, reduction):
    kept = target != ignore_index
    loss = torch.zeros(len(target), dtype=torch.float64)
    rows = logits[kept].double().log_softmax(1)
    loss[kept] = -rows[torch.arange(len(rows)), target[kept].long()]
    return _reduce(loss, len(rows), reduction).to(logits.dtype)


def _fake(logits, target, ignore_index, reduction):
    return logits.new_empty(target.shape if reduction == "none" else ())


def _args(target, ignore_index=-100, reduction="mean", classes=8):
    return randn(len(target), classes), torch.as_tensor(target), ignore_index, reduction


SCHEMA = "(Tensor logits, Tensor target, int ignore_index, str reduction) -> Tensor"
KERNEL = k = Kernel("cross_entropy", ref, samples, valid, forward, backward)
k.correct("composite", composite)
k.correct("fused")
k.correct("compacted", custom_op("cross_entropy_compacted", SCHEMA, strict(compacted), _fake))
k.bug("target_stride", "reads the target as dense", lambda: _args(spread(torch.tensor([1, 2, 3]))))
k.bug(
    "ignores_only_negative", "an ignore_index that is a class counts", lambda: _args([0, 2, 3], 0)
)
k.bug("mean_counts_ignored", "the mean divides by ignored rows too", lambda: _args([1, -100, 3]))
k.bug(
    "large_vocabulary", "classes past one block are not summed", lambda: _args([1], classes=50257)
)
k.bug(
    "overwrites_logits", "uses the logits as scratch in training", lambda: _args([1, 2]), "mutation"
)
k.bug(
    "scalar_grad",
    "every row gets the first row's grad_output",
    lambda: _args([1, 2, 3], reduction="none"),
    "grad",
)
