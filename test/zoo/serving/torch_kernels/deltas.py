"""Delta coefficients: the regression slope of each feature over a window of frames."""

import torch
import torch.nn.functional as F

from ...library.common import Draw, bounded, column_major, domain, family, require, widen, witness


def check(x, win_length=5):
    require(x.dim() >= 2 and x.is_floating_point(), "expected (..., features, frames)")
    require(x.shape[-1] > 0, "expected at least one frame")
    require(isinstance(win_length, int) and 3 <= win_length <= 65, "win_length is out of range")


def reference(x, win_length=5):
    check(x, win_length)
    reach, frames = (win_length - 1) // 2, x.shape[-1]
    taps = torch.arange(-reach, reach + 1, device=x.device)
    near = (torch.arange(frames, device=x.device)[:, None] + taps).clamp(0, frames - 1)
    return ((widen(x)[..., near] * taps).sum(-1) / taps.square().sum()).to(x.dtype)


def make(bug):
    def deltas(x, win_length=5):
        check(x, win_length)
        reach, frames = (win_length - 1) // 2, x.shape[-1]
        rows = widen(x).reshape(-1, frames)
        total = torch.zeros_like(rows)
        for step in range(1, reach + 1):
            edge = step if bug == "short_clip" else min(step, frames)
            later = torch.cat([rows[:, step:], rows[:, -1:].expand(-1, edge)], 1)
            earlier = torch.cat([rows[:, :1].expand(-1, edge), rows[:, :-step]], 1)
            total = total + step * (later - earlier)
        width = win_length if bug == "even_window" else 2 * reach + 1
        slope = (total / (width * (width**2 - 1) / 12)).to(x.dtype)
        out = torch.zeros_like(x) if bug == "writes_to_copy" else x.new_zeros(x.shape)
        out.reshape(-1, frames).copy_(slope)
        return out

    return deltas


def unfolded(x, win_length=5):
    """Pad the frames, and multiply sliding windows by the taps."""
    check(x, win_length)
    reach = (win_length - 1) // 2
    if not x.numel():
        return x.clone()
    padded = F.pad(widen(x).reshape(-1, 1, x.shape[-1]), (reach, reach), mode="replicate")
    taps = torch.arange(-reach, reach + 1, device=x.device, dtype=padded.dtype)
    slope = (padded.unfold(-1, 2 * reach + 1, 1) * (taps / taps.square().sum())).sum(-1)
    return slope.reshape(x.shape).to(x.dtype)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [(d.normal(2, 6, 20), 5), (d.normal(4, 15), 9), (d.normal(3, 7, 11), 3)]


def sweep(d, n):
    return [(d.normal(2, 3, n), 9), (d.normal(n, 5), 4), (d.normal(0, n), 3)]


BUGS = {
    "short_clip": ("boundary", witness(reference, lambda d: (d.normal(3, 2), 9))),
    "even_window": ("option", witness(reference, lambda d: (d.normal(3, 12), 6))),
    "writes_to_copy": ("stride", witness(reference, lambda d: (column_major(d.normal(2, 3, 8)),))),
}
WRT = (0,)
CASES = family(
    "deltas",
    make,
    {"unfolded": unfolded},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, *_, **__: bounded(x)),
)
