"""Kaldi's cepstral mean normalization, over a centred window that stays inside the utterance."""

import torch
import torch.nn.functional as F

from zoo.library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0,)


def check(features, window):
    require(features.dim() == 3 and min(features.shape) > 0, "expected (batch, frames, bins)")
    require(features.is_floating_point(), "expected floats")
    require(window >= 1, "expected a positive window")


def reference(features, window):
    check(features, window)
    wide, frames, means = widen(features), features.shape[1], []
    for frame in range(frames):
        start = max(min(frame - window // 2, frames - window), 0)
        means.append(wide[:, start : start + window].mean(1))
    return (wide - torch.stack(means, 1)).to(features.dtype)


def make(bug):
    def normalize(features, window):
        check(features, window)
        frames = features.shape[1]
        exact = features.double()
        sums = features.cumsum(1).double() if bug == "narrow_prefix" else exact.cumsum(1)
        sums = F.pad(sums, (0, 0, 1, 0))
        starts = torch.arange(frames, device=features.device) - window // 2
        starts = starts.clamp(max=frames - window).clamp(min=0)
        ends = (starts + window).clamp(max=frames)
        count = window if bug == "divides_by_window" else min(window, frames)
        result = (exact - (sums[:, ends] - sums[:, starts]) / count).to(features.dtype)
        return result.squeeze(0) if bug == "squeezes_batch" else result

    return normalize


def pooled(features, window):
    """Average every full window, and repeat the first and the last at the edges."""
    check(features, window)
    wide, span = widen(features), min(window, features.shape[1])
    means = wide.unfold(1, span, 1).mean(3)
    picks = torch.arange(features.shape[1], device=features.device) - span // 2
    return (wide - means[:, picks.clamp(0, means.shape[1] - 1)]).to(features.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 20, 13), 6), (draw.normal(3, 48, 8), 15)]


def sweep(draw, size):
    yield draw.normal(2, size, 3), 40
    yield draw.normal(1, 9, size), 3
    yield draw.normal(size, 35, 2), size


BUGS = {
    "divides_by_window": ("boundary", witness(reference, lambda d: (d.normal(2, 5, 4), 9))),
    "squeezes_batch": ("shape", witness(reference, lambda d: (d.normal(1, 12, 4), 5))),
    "narrow_prefix": (
        "accumulation",
        witness(reference, lambda d: (d.normal(2, 300, 4) - 8, 10), dtype=torch.bfloat16),
    ),
}
CASES = family(
    "sliding_cmn",
    make,
    {"pooled": pooled},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda features, _: bounded(features, limit=200)),
)
