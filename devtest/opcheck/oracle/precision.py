"""How much rounding error a correct kernel may have."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.opcheck.call import Call

# float64 is held only to showing that it was not computed in float32: the reference rounds too.
_UNITS = {torch.float64: 1e-11, torch.float32: 64 * 2.0**-23}
_NARROW_ROUNDINGS = 3
_GROSS = 5e-3


def root_mean_square(values: Array) -> float:
    """Over the finite values, and without overflow."""
    sizes = np.abs(values[np.isfinite(values)]).astype(np.float64)
    peak = float(sizes.max(initial=0))
    return peak * math.sqrt(np.mean(np.square(sizes / peak))) if peak else 0.0


def unit_of(dtype: torch.dtype, terms: int) -> float:
    """Return the relative error allowed in ``dtype``, in a result that adds up to ``terms`` values.

    The allowance is linear in their number, as is the error of a serial sum of like values, or of a
    position that is computed in floating point. The 16-bit types are expected to work in float32.
    """
    if not is_inexact(dtype):
        return 0.0
    real = dtype.to_real() if dtype.is_complex else dtype
    unit = _UNITS.get(real) or _NARROW_ROUNDINGS * torch.finfo(real).eps
    return unit + 2 * terms * (2.0**-52 if real is torch.float64 else 2.0**-23)


@dataclasses.dataclass(frozen=True)
class Precision:
    """What the outputs of one call are held to."""

    dtype: torch.dtype
    """The dtype under test."""
    unit: float
    terms: int
    floors: Sequence[float]
    """For each output, a magnitude below which its error is absolute and not relative."""
    is_narrow: bool
    """Whether an input has fewer than 32 bits."""
    only_integers: bool = False
    """Whether floating outputs go unjudged."""
    minds_zero_signs: bool = False
    """Whether an output that copies its input must keep -0.0. At odd sizes, arithmetic copies."""
    outliers: float = 0.0
    """The share of the elements that may be off by a finite amount."""
    order: int = 0
    """Which derivative the outputs are."""

    @classmethod
    def of(cls, call: Call, dtype: torch.dtype, floors: Sequence[float], slack: float) -> Self:
        dtypes = [x.values.dtype for _, x in call.operands()] or [dtype]
        terms = call.longest()
        unit = max(unit_of(each, terms) for each in (*dtypes, torch.float64))
        is_narrow = any(unit_of(each, 0) > _UNITS[torch.float32] for each in dtypes)
        return cls(dtype, unit * slack, terms, floors, is_narrow)

    def for_tiny(self) -> Self:
        """Loosen it for dims so short that a mean's rounding can rival their spread."""
        return (
            dataclasses.replace(self, unit=2 * self.unit, outliers=0.01) if self.is_narrow else self
        )

    def for_gradients(self, order: int, is_degenerate: bool) -> Self:
        """Loosen it for a backward pass, which cancels more and works from rounded outputs.

        What it divides by may be tiny though the gradient is not, as in a norm of two elements or
        of a constant. No nudge shows that, so such inputs are held only against gross faults.
        So is a second derivative, which divides twice.
        """
        unit = max(self.unit * 2 * order, _GROSS * (is_degenerate or order == 2)) * (
            1 + is_degenerate
        )
        return dataclasses.replace(
            self, unit=unit, outliers=0.05 * order * self.is_narrow, order=order
        )

    def headroom(self, dtype: torch.dtype) -> float:
        """Return by how much a step on the way may exceed the result, and so overflow before it.

        float16's whole range is in common use, so only its derivatives get any.
        """
        return 4.0**self.order * (1 if torch.finfo(dtype).max < 1e5 else 256)

    def allowance(self, index: int, truth: Array, dtype: torch.dtype) -> Array:
        """Return the error allowed in each element, before the input's conditioning counts."""
        info = torch.finfo(dtype)
        floor = self.floors[index] if index < len(self.floors) else 0.0
        # float16's subnormals are within common use; the others may be flushed.
        underflow = info.tiny * (2 * info.eps if info.max < 1e5 else 1)
        unit = max(self.unit, unit_of(dtype, self.terms))
        return unit * (np.abs(truth) + (root_mean_square(truth[truth != 0]) + floor)) + underflow


def floors_for(
    call: Call, sample: Call, scales: Sequence[float], of_gradients: bool
) -> list[float]:
    """Scale the magnitudes of a sample's outputs into floors for a call derived from it.

    Good formulas such as ``1 + erf(x)`` have an error that does not shrink with their result, so it
    need shrink only slowly with the inputs. A gradient's error also grows with them.
    """
    ratios = [
        _magnitude(call, slot) / before
        for slot in sample.inexact_slots()
        if (before := _magnitude(sample, slot))
    ]
    factor = math.sqrt(min([1.0, *filter(None, ratios)]))
    if of_gradients:
        factor *= math.prod(max(ratio, 1) for ratio in ratios)
    else:  # A softmax's outputs shrink with its length.
        factor *= min(1, 4 * sample.longest() / max(call.longest(), 1))
    return [scale * factor for scale in scales]


def pile_up(call: Call, sample: Call, slot: int) -> float:
    """Return how many times more terms the gradient of ``slot`` adds up than in the sample."""

    def terms(each: Call) -> float:
        most = max(x.values.numel() for _, x in each.operands())
        return max(most, 1) / max(int(each.leaves[slot].values.numel()), 1)

    return max(terms(call) / terms(sample), 1)


def _magnitude(call: Call, slot: int) -> float:
    values = call.leaves[slot].values
    sizes = (values.to(torch.complex128).abs() if values.is_complex() else values.double()).numpy()
    return root_mean_square(sizes)
