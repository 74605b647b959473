"""Sinusoidal features of diffusion timesteps, with a zero column if the width is odd."""

import math

import torch
import torch.nn.functional as F

from ...library.common import Draw, bounded, domain, family, require, widen, witness


def check(times, width, period=10000.0, cosine_first=False):
    require(times.dim() == 1, "expected one time for each item")
    require(2 <= width <= 8192 and 1 <= period <= 1e9, "width or period out of range")


def reference(times, width, period=10000.0, cosine_first=False):
    check(times, width, period)
    wide, half = widen(times), width // 2
    steps = torch.arange(half, dtype=wide.dtype, device=times.device)
    angles = wide[:, None] * period ** (-steps / half)
    parts = [angles.cos(), angles.sin()] if cosine_first else [angles.sin(), angles.cos()]
    return F.pad(torch.cat(parts, 1), (0, width % 2)).to(times.dtype)


def rates_for(half, period, device):
    return (torch.arange(half, dtype=torch.float64, device=device) * -math.log(period) / half).exp()


def make(bug):
    cache = {}

    def features(times, width, period=10000.0, cosine_first=False):
        check(times, width, period)
        half = width // 2
        key = (half, times.device, None if bug == "stale_rates" else period)
        if key not in cache:
            cache.clear()
            cache[key] = rates_for(half, period, times.device)
        wide = times if bug == "narrow_angles" else widen(times)
        angles = wide[:, None] * cache[key].to(wide.dtype)
        out = torch.cat([angles.sin(), angles.cos()], 1)
        if bug == "swap_after_pad":
            out = F.pad(out, (0, width % 2))
        if cosine_first:
            out = torch.cat([out[:, half:], out[:, :half]], 1)
        out = F.pad(out, (0, width - out.shape[1])).to(times.dtype)
        return out.squeeze(0) if bug == "squeezed" else out

    return features


def phasors(times, width, period=10000.0, cosine_first=False):
    """Take the parts of complex exponentials."""
    check(times, width, period)
    angles = torch.outer(times.double(), rates_for(width // 2, period, times.device))
    unit = torch.polar(torch.ones_like(angles), angles)
    parts = [unit.real, unit.imag] if cosine_first else [unit.imag, unit.real]
    return torch.cat([*parts, angles.new_zeros(len(times), width % 2)], 1).to(times.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.uniform(4) * 50, 16, 10000.0, False), (draw.uniform(7), 32, 10000.0, True)]


def sweep(draw, size):
    yield draw.uniform(size) * 100, 9, 100.0, True
    yield draw.normal(3), size + 1, 10000.0, False
    yield draw.normal(0), size + 2, 10.0, True


def two_periods(op, device):
    for period in (10000.0, 100.0):
        witness(reference, lambda d, period=period: (d.uniform(4), 22, period, False))(op, device)


BUGS = {
    "stale_rates": ("state", two_periods),
    "narrow_angles": (
        "dtype",
        witness(
            reference, lambda d: (d.uniform(8) * 1000, 32, 10000.0, False), dtype=torch.bfloat16
        ),
    ),
    "swap_after_pad": ("indexing", witness(reference, lambda d: (d.uniform(4), 9, 10000.0, True))),
    "squeezed": ("shape", witness(reference, lambda d: (d.uniform(1), 16, 10000.0, False))),
}
CASES = family(
    "timesteps",
    make,
    {"phasors": phasors},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda t, *_, **__: bounded(t, limit=1000)),
    derivatives=0,
)
