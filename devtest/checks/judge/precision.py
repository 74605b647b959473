"""How much rounding error a correct kernel may have."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch

from devtest.checks.call import Call
from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact

# float64 is held only to showing that it was not computed in float32: the reference rounds too.
_UNITS = {torch.float64: 1e-11, torch.float32: 64 * 2.0**-23}
_NARROW_ROUNDINGS = 3


def root_mean_square(values: Array) -> float:
    """Over the finite values, and without overflow."""
    sizes = np.abs(values[np.isfinite(values)]).astype(np.float64)
    peak = float(sizes.max(initial=0))
    return peak * math.sqrt(np.mean(np.square(sizes / peak))) if peak else 0.0


def unit_of(dtype: torch.dtype, terms: int) -> float:
    """Return the relative error allowed in ``dtype``, in a result that adds up to ``terms`` values.

    A serial sum of like values errs in one direction, so the allowance is linear in their number.
    The 16-bit types are expected to accumulate in float32.
    """
    if not is_inexact(dtype):
        return 0.0
    real = dtype.to_real() if dtype.is_complex else dtype
    unit = _UNITS.get(real) or _NARROW_ROUNDINGS * torch.finfo(real).eps
    return unit + terms / 2 * (2.0**-52 if real is torch.float64 else 2.0**-23)


@dataclasses.dataclass(frozen=True)
class Precision:
    """What the outputs of one call are held to."""

    dtype: torch.dtype
    """The dtype under test."""
    unit: float
    terms: int
    floors: Sequence[float]
    """For each output, a magnitude below which its error is absolute and not relative."""

    @classmethod
    def of(
        cls, call: Call, dtype: torch.dtype, floors: Sequence[float], slack: float
    ) -> "Precision":
        dtypes = [x.values.dtype for _, x in call.operands()] or [dtype]
        terms = call.longest()
        unit = max(unit_of(each, terms) for each in (*dtypes, torch.float64))
        return cls(dtype, unit * slack, terms, floors)

    def allowance(self, index: int, truth: Array, dtype: torch.dtype) -> Array:
        """Return the error allowed in each element, before the input's conditioning counts."""
        info = torch.finfo(dtype)
        floor = self.floors[index] if index < len(self.floors) else 0.0
        # float16's subnormals are within common use; the others may be flushed.
        underflow = info.tiny * (2 * info.eps if info.bits <= 16 and info.max < 1e5 else 1)
        unit = max(self.unit, unit_of(dtype, self.terms))
        return unit * (np.abs(truth) + (root_mean_square(truth) + floor)) + underflow


def floors_for(call: Call, sample: Call, scales: Sequence[float], can_grow: bool) -> list[float]:
    """Scale the magnitudes of a sample's outputs into floors for a call derived from it.

    Good formulas such as ``1 + erf(x)`` have an error that does not shrink with their result. It
    is allowed to shrink slowly with the inputs. A gradient's error also grows with them.
    """
    ratios = [
        _magnitude(call, slot) / before
        for slot in sample.inexact_slots()
        if (before := _magnitude(sample, slot))
    ]
    factor = math.sqrt(min([1.0, *filter(None, ratios)]))
    factor *= min(1, 4 * sample.longest() / max(call.longest(), 1))
    if can_grow:
        factor *= math.prod(max(ratio, 1) for ratio in ratios)
    return [scale * factor for scale in scales]


def _magnitude(call: Call, slot: int) -> float:
    values = call.leaves[slot].values
    sizes = (values.to(torch.complex128).abs() if values.is_complex() else values.double()).numpy()
    return root_mean_square(sizes)
