"""Power spectrograms in decibels, cut off below the peak of each clip."""

import math

import torch

from ...library.common import Draw, assert_close, domain, family, require, widen, witness


def check(power, floor=1e-10, top_db=80.0):
    require(power.dim() == 3 and min(power.shape[1:]) > 0, "expected (clips, bins, frames)")
    require(1e-30 <= floor <= 1e30 and 0 <= top_db <= 1000, "floor or top_db out of range")


def reference(power, floor=1e-10, top_db=80.0):
    check(power, floor, top_db)
    level = 10 * widen(power).clamp(min=floor).log10()
    return torch.maximum(level, level.amax((1, 2), keepdim=True) - top_db).to(power.dtype)


def make(bug):
    def decibels(power, floor=1e-10, top_db=80.0):
        check(power, floor, top_db)
        if bug == "narrow_floor":
            raised = widen(power.clamp(min=floor))
        elif bug == "clamps_input":
            raised = widen(power).clamp_(min=floor)
        else:
            raised = widen(power).clamp(min=floor)
        level = raised.log10() * 10
        dims = (0, 1, 2) if bug == "batch_peak" and len(power) else (1, 2)
        return level.clamp(min=level.amax(dims, keepdim=True) - top_db).to(power.dtype)

    return decibels


def peak_first(power, floor=1e-10, top_db=80.0):
    """Find the peak before the logarithm, and use natural logarithms."""
    check(power, floor, top_db)
    raised, factor = widen(power).clamp(min=floor), 10 / math.log(10)
    lowest = raised.flatten(1).amax(1).log()[:, None, None] * factor - top_db
    level = raised.log() * factor
    return torch.where(level < lowest, lowest, level).to(power.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.uniform(2, 9, 14) + 0.01, 1e-10, 80.0),
        (draw.uniform(1, 5, 11) * 4 + 0.01, 1e-5, 10.0),
    ]


def sweep(draw, size):
    yield draw.normal(3, size, 4).square(), 1e-10, 20.0
    yield draw.normal(size, 2, 3).relu(), 1e-10, 200.0
    yield draw.normal(0, 2, size), 1e-5, 80.0


def loud_and_quiet(draw):
    return torch.cat([draw.uniform(1, 4, 5) * 1e4, draw.uniform(1, 4, 5) * 1e-6]), 1e-10, 80.0


def keeps_input(op, device):
    power = Draw(device).normal(2, 4, 5).relu()
    before = power.clone()
    op(power, 1e-2, 80.0)
    assert_close(power, before)


BUGS = {
    "batch_peak": ("reduction", witness(reference, loud_and_quiet)),
    "narrow_floor": (
        "dtype",
        witness(reference, lambda d: (d.uniform(2, 4, 5) * 0, 1e-10, 80.0), dtype=torch.float16),
    ),
    "clamps_input": ("mutation", keeps_input),
}
CASES = family(
    "decibels",
    make,
    {"peak_first": peak_first},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, *_, **__: x.isfinite().all()),
    derivatives=0,
)
