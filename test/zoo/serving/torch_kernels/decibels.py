"""Power spectrograms in decibels, cut off below the peak of each clip."""

import math

import torch

from ...library.common import Draw, bounded, domain, family, require, widen, witness


def check(power, top_db=80.0, amin=1e-10):
    require(power.dim() == 3 and power.is_floating_point(), "expected (clips, bins, frames)")
    require(power.shape[1] > 0 and power.shape[2] > 0, "a clip must not be empty")
    require(top_db is None or 0 <= top_db <= 1e4, "top_db is out of range")
    require(1e-30 <= amin <= 1e30, "amin is out of range")


def reference(power, top_db=80.0, amin=1e-10):
    check(power, top_db, amin)
    db = 10 * widen(power).clamp(min=amin).log10()
    if top_db is not None:
        db = torch.maximum(db, db.amax((1, 2), keepdim=True) - top_db)
    return db.to(power.dtype)


def make(bug):
    def decibels(power, top_db=80.0, amin=1e-10):
        check(power, top_db, amin)
        if bug == "floor_in_half":
            floored = widen(power.clamp(min=amin))
        elif bug == "floors_input":
            floored = widen(power).clamp_(min=amin)
        else:
            floored = widen(power).clamp(min=amin)
        db = floored.log() * (10 / math.log(10))
        if top_db is not None and db.numel():
            peak = db.max() if bug == "batch_peak" else db.flatten(1).amax(1)[:, None, None]
            db = db.clamp(min=peak - top_db)
        return db.to(power.dtype)

    return decibels


def floor_first(power, top_db=80.0, amin=1e-10):
    """Apply both limits to the power, before the logarithm."""
    check(power, top_db, amin)
    wide = power.double().clamp(min=amin)
    if top_db is not None:
        wide = torch.maximum(wide, wide.amax((1, 2), keepdim=True) * 10 ** (-top_db / 10))
    return (10 * wide.log10()).to(power.dtype)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [(d.uniform(2, 9, 12) + 0.01, 80.0, 1e-10), (d.uniform(1, 5, 7) * 40, 20.0, 1e-10)]


def sweep(d, n):
    power = d.normal(3, n, 4).square()
    return [(power, 15.0), (power * 0, None), (power * 1000, 0.0, 0.5), (power[:0],)]


def quiet_clip(d):
    power = d.uniform(2, 4, 5)
    power[1] *= 1e-9
    return (power,)


def input_survives(op, device):
    power = torch.zeros(1, 2, 3, device=device)
    op(power, 80.0, 1e-3)
    assert not power.any()


BUGS = {
    "batch_peak": ("reduction", witness(reference, quiet_clip)),
    "floor_in_half": (
        "dtype",
        witness(reference, lambda d: (d.uniform(1, 3, 4) * 0,), dtype=torch.float16),
    ),
    "floors_input": ("mutation", input_survives),
}
CASES = family(
    "decibels",
    make,
    {"floor_first": floor_first},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda power, *_, **__: bounded(power, limit=1e38) and (power >= 0).all()),
    derivatives=0,
)
