"""The soft Dice loss of each class, over a whole batch."""

import torch
import torch.nn.functional as F

from ...library.common import Draw, domain, family, require, widen, witness

WRT = (0,)


def check(probs, target, smooth=1.0, ignore_index=-100):
    require(probs.dim() == 3 and probs.shape[1] > 0, "expected (batch, classes, pixels)")
    require(target.shape == probs.shape[::2] and target.dtype == torch.int64, "bad target")
    known = (target >= 0) & (target < probs.shape[1])
    require(bool((known | (target == ignore_index)).all()), "label out of range")
    require(1e-6 <= smooth <= 1e6, "smooth out of range")


def reference(probs, target, smooth=1.0, ignore_index=-100):
    check(probs, target, smooth, ignore_index)
    keep = (target != ignore_index)[:, None]
    hot = (target[:, None] == torch.arange(probs.shape[1], device=probs.device)[:, None]) & keep
    kept = widen(probs) * keep
    score = (2 * (kept * hot).sum((0, 2)) + smooth) / ((kept + hot).sum((0, 2)) + smooth)
    return (1 - score).to(probs.dtype)


def make(bug):
    def dice(probs, target, smooth=1.0, ignore_index=-100):
        check(probs, target, smooth, ignore_index)
        keep = target >= 0 if bug == "negative_only" else target != ignore_index
        wide = probs if bug == "narrow_sum" else widen(probs)
        classes = -1 if bug == "inferred_classes" else probs.shape[1]
        hot = (F.one_hot(target * keep, classes) * keep[..., None]).mT.to(wide.dtype)
        kept = wide * keep[:, None]
        common, total = (kept * hot).sum((0, 2)), kept.sum((0, 2)) + hot.sum((0, 2))
        loss = 1 - (2 * common + smooth) / (total + smooth)
        if bug == "absent_class":
            loss = loss * (hot.sum((0, 2)) > 0)
        return loss.to(probs.dtype)

    return dice


def mismatch(probs, target, smooth=1.0, ignore_index=-100):
    """Select the labelled pixels, and divide the mismatch by the total."""
    check(probs, target, smooth, ignore_index)
    keep = target != ignore_index
    rows = widen(probs).permute(1, 0, 2)[:, keep].contiguous()
    hot = torch.zeros_like(rows).scatter(0, target[keep][None], 1.0)
    wrong = torch.where(hot > 0, 1 - rows, rows).sum(1)
    return (wrong / (rows.sum(1) + hot.sum(1) + smooth)).to(probs.dtype)


def inputs(draw, batch, classes, pixels, labels=None):
    probs = draw.normal(batch, classes, pixels).softmax(1)
    return probs, draw.integers(0, labels or classes, batch, pixels)


def samples(device, dtype):
    draw = Draw(device, dtype)
    probs, target = inputs(draw, 3, 5, 24)
    target[:, :3] = -100
    return [(*inputs(draw, 2, 4, 30), 1.0, -100), (probs, target, 1e-3, -100)]


def sweep(draw, size):
    yield *inputs(draw, 2, 4, size), 1.0, 0
    yield *inputs(draw, size, 1, 3), 0.1, -100
    yield *inputs(draw, 2, size, 3), 0.1, 255
    yield *inputs(draw, 0, 3, size), 1.0, -100


BUGS = {
    "negative_only": ("option", witness(reference, lambda d: (*inputs(d, 2, 4, 30), 1.0, 0))),
    "narrow_sum": (
        "accumulation",
        witness(reference, lambda d: (*inputs(d, 2, 2, 40000), 1.0, -100), dtype=torch.float16),
    ),
    "inferred_classes": (
        "shape",
        witness(reference, lambda d: (*inputs(d, 2, 4, 30, 1), 1.0, -100)),
    ),
    "absent_class": ("mask", witness(reference, lambda d: (*inputs(d, 2, 4, 30, 3), 1.0, -100))),
}
CASES = family(
    "dice",
    make,
    {"mismatch": mismatch},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda p, *_, **__: ((p >= 0) & (p <= 1)).all()),
)
