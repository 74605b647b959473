"""A gradient against finite differences of the truth, along random directions.

The differences are taken on both sides and at two steps. Wherever those disagree there is a kink,
a jump or noise, and the doubt grows by as much, so that only a smooth slope is held against the
gradient.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.opcheck.call import Call
from devtest.opcheck.oracle.precision import root_mean_square
from devtest.opcheck.subject import Invalid, Subject, as_array

# The larger step is for a truth that is computed, perhaps without saying so, in float32.
_STEPS = (1e-6, 1e-3)
_SHORT_STEP = 1e-10
_LEAST_STEP = 1e-13
_TELLING = 0.02
"""The share of the slope that the doubt may reach in a check that counts as run."""

Direction = dict[int, Array]


class _Measurement(NamedTuple):
    step: float
    claimed: float
    measured: float
    doubt: float
    scale: float

    @property
    def is_telling(self) -> bool:
        return self.doubt <= _TELLING * self.scale

    @property
    def disagrees(self) -> bool:
        if not math.isfinite(self.claimed):
            return self.is_telling
        return abs(self.claimed - self.measured) > self.doubt


@dataclasses.dataclass
class Slopes:
    """The gradients that an operator claims at one point, for some cotangents."""

    subject: Subject
    call: Call
    gradients: Mapping[int, Array]
    """By slot."""
    cotangents: Mapping[int, Array]
    """By output."""
    unit: float
    floors: Mapping[int, float]
    has_judged: bool = False

    def __post_init__(self) -> None:
        self._points = {slot: as_array(self.call.leaves[slot].values) for slot in self.gradients}
        everything = np.concatenate([x.ravel() for x in self._points.values()])
        self._size = root_mean_square(everything) or 1.0
        self._has_ties = np.unique(everything).size < everything.size
        self._rng = np.random.default_rng(0)

    def objection(self) -> str | None:
        """Describe a gradient that is wrong, if one is."""
        try:
            self._centre = self._value({}, 0)
        except Invalid:
            return None
        if not (self._centre.size and np.isfinite(self._centre).all()):
            return None
        is_finite = all(np.isfinite(gradient).all() for gradient in self.gradients.values())
        # Whether a NaN is excused by a kink can be seen only across it.
        along_ties = self._has_ties and is_finite
        if not self._disagreement(self._directions(list(self._points), along_ties)):
            return None
        for slot in self._points:
            found = self._confirmed(slot, along_ties)
            if found and (along_ties or not (self._has_ties and math.isfinite(found.claimed))):
                how = "that keeps equal elements equal" if along_ties else "chosen at random"
                return (
                    f"The gradient of {self.call.names[slot]} is wrong. Along a direction {how} "
                    f"it gives {found.claimed:.6g}, and finite differences give "
                    f"{found.measured:.6g} (to within {found.doubt:.2g})."
                )
        return None

    def _confirmed(self, slot: int, along_ties: bool) -> _Measurement | None:
        """Ask more directions, and the sum of two: a median's slopes at a tie do not add up."""
        tried = (self._directions([slot], along_ties) for _ in range(4))
        found = [(each[slot], gap) for each in tried if (gap := self._disagreement(each))][:2]
        if len(found) < 2:
            return None
        (u, first), (v, second) = found
        both = self._measure({slot: u + v}, first.step)
        if both is None:
            return None
        excess = abs(first.measured + second.measured - both.measured)
        return first if excess <= first.doubt + second.doubt + both.doubt else None

    def _disagreement(self, direction: Direction) -> _Measurement | None:
        measurements = []
        for step in _STEPS:
            if found := self._measure(direction, step):
                measurements.append(found)
                if found.is_telling and not found.disagrees:
                    self.has_judged |= found.scale > 0
                    return None
        best = min(measurements, key=lambda found: found.doubt, default=None)
        if not (best and best.disagrees):
            return None
        # A staircase or a sawtooth that is finer than our steps looks like another slope.
        close = self._measure(direction, _SHORT_STEP)
        telling = max(abs(best.claimed - best.measured) / 4, 1.5 * best.doubt)
        if close and close.scale and close.doubt < telling and not close.disagrees:
            return None
        return None if best.claimed == 0 and self._is_flat(direction) else best

    def _is_flat(self, direction: Direction) -> bool:
        """Say whether no output moves on both sides of the least step. One may lie on a jump."""
        try:
            ahead, behind = (self._value(direction, h) for h in (_LEAST_STEP, -_LEAST_STEP))
            self._value(direction, _STEPS[-1])  # Outputs that have moved show their precision.
        except Invalid:
            return False
        is_exact = self._is_whole or not self._is_in_float32
        return is_exact and bool(((ahead == self._centre) | (behind == self._centre)).all())

    def _directions(self, slots: Sequence[int], along_ties: bool) -> Direction:
        """Along ties it is a function of the value, which any valid subgradient must follow."""
        rng, points = self._rng, {slot: self._points[slot] for slot in slots}
        if along_ties:
            pace, phase = rng.uniform(300, 900) / self._size, rng.uniform(0, 2 * math.pi)
            turn = np.exp(1j * rng.uniform(0, math.pi))
            return {
                slot: np.abs(x)
                * np.sin(pace * x.real + phase)
                * (turn if x.dtype.kind == "c" else 1)
                for slot, x in points.items()
            }
        direction = {}
        for slot, x in points.items():
            signs = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
            if x.dtype.kind == "c":
                signs = signs * np.exp(1j * rng.uniform(0, math.pi, x.shape))
            direction[slot] = signs * np.maximum(np.abs(x), 0.1 * (root_mean_square(x) or 1.0))
        return direction

    def _measure(self, direction: Direction, step: float) -> _Measurement | None:
        centre, norm = self._centre, np.linalg.norm
        try:
            values = [self._value(direction, h) for h in (step, -step, step / 4, -step / 4)]
        except Invalid:
            return None
        if any(v.shape != centre.shape or not np.isfinite(v).all() for v in values):
            return None
        ahead, behind = (values[0] - centre) / step, (centre - values[1]) / step
        coarse, fine = (ahead + behind) / 2, (values[2] - values[3]) * (2 / step)
        products = [(self.gradients[slot].conj() * u).real.ravel() for slot, u in direction.items()]
        terms = np.concatenate(products)
        slope, claim = norm(coarse), norm(terms[np.isfinite(terms)])

        noise = (2.0**-21 if self._is_in_float32 else 2.0**-50) * norm(centre) / step
        floor = math.hypot(*(self.floors[slot] * norm(u) for slot, u in direction.items()))
        roughness = 2 * np.abs(ahead - behind).sum() + 4 * np.abs(coarse - fine).sum()
        # The true slope may then be steeper by any factor, as that of x / max(|x|, eps) at zero.
        if roughness > slope + 100 * noise + self.unit * floor:
            return None
        doubt = roughness + noise + self.unit * (claim + slope + floor)
        return _Measurement(
            step, *map(float, (terms.sum(), coarse.sum(), doubt, max(slope, claim)))
        )

    def _value(self, direction: Direction, step: float) -> Array:
        """Return each output's share of the scalar that is differentiated, after a step."""
        moved = {slot: np.array(self._points[slot] + step * u) for slot, u in direction.items()}
        tensors = {slot: torch.from_numpy(x) for slot, x in moved.items()}
        truth = self.subject.truth(self.call.with_values(tensors))
        shares, self._is_in_float32, self._is_whole = [np.empty(0)], True, True
        for index, cotangent in self.cotangents.items():
            output = truth[index] if index < len(truth) else None
            if output is None or output.size != cotangent.size:
                raise Invalid("an output has no reference, or has changed its shape")
            self._is_in_float32 &= bool((output.real == output.real.astype(np.float32)).all())
            self._is_whole &= bool((output.real == np.floor(output.real)).all())
            shares.append((cotangent.conj().ravel() * output.ravel()).real)
        return np.concatenate(shares)
