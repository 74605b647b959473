"""Awkward values, each made from a tensor's ordinary ones."""

import math
from collections.abc import Callable, Sequence

import torch

from devtest.opcheck.call import Call
from devtest.opcheck.inputs.sample import Sample
from devtest.opcheck.operator import Invalid

Transform = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""It takes the values in the widest dtype of their kind, and noise in [0, 1) of the same shape."""

_LARGEST = 3e4  # float16 ends at 65504.


def _large(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    peak = x.abs().nan_to_num(0, 0, 0).max().item()
    return x * min(300, _LARGEST / peak) if peak else x


def _spread(x: torch.Tensor) -> float:
    return x.abs().nan_to_num(0, 0, 0).mean().item() or 1.0


def _one(value: float, place: float | None = None) -> Transform:
    """Put ``value`` at one position: a share of the way along, or anywhere."""

    def transform(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        position = noise.argmax() if place is None else round(place * (x.numel() - 1))
        flat = x.flatten().clone()
        flat[position] = value
        return flat.view(x.shape)

    return transform


def _masked_from_the_start(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    torch.atleast_1d(x)[..., : x.shape[-1] * 3 // 4 if x.dim() else 0] = -math.inf
    return x


def _mostly_masked(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.masked_fill(noise < 0.6, -math.inf)
    if x.dim() > 1:
        x[(0,) * (x.dim() - 1)] = -math.inf
    return x


def _zero_row(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[(0,) * max(x.dim() - 1, 0)] = 0
    return x


FINITE: dict[str, Transform] = {
    "times 300": _large,
    "large and negative": lambda x, noise: -_large(x.abs() + _spread(x), noise),
    "times 0.001": lambda x, noise: x * 1e-3,
    "all negative": lambda x, noise: -x.abs() - 0.1 * _spread(x),
    "all positive": lambda x, noise: x.abs() + 0.1 * _spread(x),
    "full of ties": lambda x, noise: (
        (noise * 6).floor().div(2) - (1.5 if x.real.min() < 0 else -0.5)
    ),
    "constant": lambda x, noise: torch.full_like(x, x.flatten()[-1].item()),
    "all zero": lambda x, noise: torch.zeros_like(x),
    "with a row of zeros": _zero_row,
    "half zeros": lambda x, noise: x.masked_fill(noise < 0.5, 0),
    "with -0.0": lambda x, noise: (-x.abs() - 0.1).masked_fill(noise < 0.3, -0.0),
}
SCALINGS = ("times 300", "times 0.001")
WIDE: dict[str, Transform] = {
    "far from zero": lambda x, noise: x + 1000 * _spread(x),
    "times 1e-8": lambda x, noise: x * 1e-8,
}
"""For 32 bits and more. A narrower type would hold nothing of the values."""
NON_FINITE: dict[str, Transform] = {
    "with a NaN": _one(math.nan),
    "starting with NaN": _one(math.nan, 0),
    "ending with NaN": _one(math.nan, 1),
    "with an infinity": _one(math.inf),
    "with one -inf": _one(-math.inf),
    "starting with -inf": _masked_from_the_start,
    "mostly -inf": _mostly_masked,
}
BOOLS: dict[str, Transform] = {
    "all False": lambda x, noise: torch.zeros_like(x),
    "all True": lambda x, noise: torch.ones_like(x),
    "with a row all False": _zero_row,
    "with a row all True": lambda x, noise: 1 - _zero_row(1 - x, noise),
}
INTEGERS: dict[str, Transform] = {
    "all the least": lambda x, noise: torch.full_like(x, int(x.min())),
    "all the greatest": lambda x, noise: torch.full_like(x, int(x.max())),
    "shuffled": lambda x, noise: x.flatten()[noise.flatten().argsort()].view(x.shape),
}
LARGE_INTEGERS: dict[str, Transform] = {"large": lambda x, noise: x * 2**20 + 1}
SPIKED = "ending with a spike"
"""At length, the last few elements are otherwise lost in the rounding of the rest."""
_SPIKE: dict[str, Transform] = {SPIKED: lambda x, noise: _one(20 * _spread(x), 1)(x, noise)}
_ALL = _SPIKE | FINITE | WIDE | NON_FINITE | BOOLS | INTEGERS | LARGE_INTEGERS


def revalue(
    sample: Sample, call: Call, name: str, slots: Sequence[int], generator: torch.Generator
) -> Call:
    changes = {}
    for slot in slots:
        values, contents = call.leaves[slot].values, sample.contents[slot]
        if not values.numel():
            raise Invalid("there are no values to change")
        wide = contents.pool.dtype if not values.is_complex() else torch.complex128
        noise = torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
        changed = _ALL[name](values.to(wide), noise)
        is_kept = name in INTEGERS or contents.is_a_matrix
        changes[slot] = changed.to(values.dtype) if is_kept else contents.kept(changed)
    return call.with_values(changes)
