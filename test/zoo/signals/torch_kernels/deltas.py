"""Delta coefficients of features along their last dim."""

import torch
import torch.nn.functional as F

from ...library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0,)


def check(x, window=5, zero_pad=False):
    require(x.dim() >= 1 and x.shape[-1] > 0, "expected at least one frame")
    require(3 <= window <= 255, "expected a window of 3 to 255 frames")


def reference(x, window=5, zero_pad=False):
    check(x, window)
    reach, frames = (window - 1) // 2, x.shape[-1]
    offsets = torch.arange(-reach, reach + 1, device=x.device)
    index = torch.arange(frames, device=x.device)[:, None] + offsets
    taps = widen(x)[..., index.clamp(0, frames - 1)]
    if zero_pad:
        taps = taps * ((index >= 0) & (index < frames))
    return ((taps * offsets).sum(-1) / offsets.square().sum()).to(x.dtype)


def make(bug):
    def deltas(x, window=5, zero_pad=False):
        check(x, window)
        reach = window // 2 if bug == "even_window" else (window - 1) // 2
        shape = (-1, 1, x.shape[-1])
        rows = widen(x.view(shape) if bug == "view" else x.reshape(shape))
        mode = "constant" if zero_pad and bug != "padding_ignored" else "replicate"
        padded = F.pad(rows, (reach, reach), mode=mode)
        taps = torch.arange(-reach, reach + 1, dtype=rows.dtype, device=x.device)
        out = F.conv1d(padded, taps.view(1, 1, -1))
        if bug == "early_cast":
            out = out.to(x.dtype)
        out = out / (reach * (reach + 1) * (2 * reach + 1) / 3)
        return out.reshape(x.shape).to(x.dtype)

    return deltas


def differences(x, window=5, zero_pad=False):
    """Add up weighted differences of shifted copies."""
    check(x, window)
    reach, frames, wide = (window - 1) // 2, x.shape[-1], widen(x)
    ends = [e.expand(*x.shape[:-1], reach) for e in (wide[..., :1], wide[..., -1:])]
    if zero_pad:
        ends = [torch.zeros_like(e) for e in ends]
    padded = torch.cat([ends[0], wide, ends[1]], -1)
    steps = range(1, reach + 1)
    total = sum(
        k * (padded.narrow(-1, reach + k, frames) - padded.narrow(-1, reach - k, frames))
        for k in steps
    )
    return (total / (2 * sum(k * k for k in steps))).to(x.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 6, 20), 5, False), (draw.normal(4, 17), 7, False)]


def sweep(draw, size):
    yield draw.normal(2, 3, size), 5, False
    yield draw.normal(size, 4), 12, True
    yield draw.normal(size), 3, True
    yield draw.normal(0, size), 4, False


BUGS = {
    "even_window": ("indexing", witness(reference, lambda d: (d.normal(3, 20), 6, False))),
    "view": ("strides", witness(reference, lambda d: (d.normal(2, 20, 6).mT, 5, False))),
    "padding_ignored": ("option", witness(reference, lambda d: (d.normal(3, 20), 5, True))),
    "early_cast": (
        "dtype",
        witness(reference, lambda d: (d.uniform(3, 40) * 30000, 9, False), dtype=torch.float16),
    ),
}
CASES = family(
    "deltas",
    make,
    {"differences": differences},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, *_, **__: bounded(x)),
)
