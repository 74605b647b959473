"""Comparing a gradient with finite differences of a reference, along random directions.

Differences are taken on both sides of the point and at two step sizes. Where they disagree with
each other the function has a kink, a jump or noise, and the uncertainty grows by as much. So a
gradient is reported only where the function is smooth.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from devtest.compare.host import Array
from devtest.numerics.error_models import root_mean_square

# The larger step is for a reference that computes in float32, even if it returns float64.
_STEPS = (1e-6, 1e-3)
_SHORT_STEP = 1e-10
_SHORTEST_STEP = 1e-13
_MAX_UNCERTAINTY = 0.02
"""The fraction of the slope up to which a measurement counts as conclusive."""

Direction = dict[int, Array]


class _Measurement(NamedTuple):
    """The slope along one direction, from the operator's gradient and from finite differences."""

    step: float
    analytical: float
    numerical: float
    uncertainty: float
    scale: float

    @property
    def is_conclusive(self) -> bool:
        return self.uncertainty <= _MAX_UNCERTAINTY * self.scale

    @property
    def disagrees(self) -> bool:
        if not math.isfinite(self.analytical):
            return self.is_conclusive
        return abs(self.analytical - self.numerical) > self.uncertainty


@dataclasses.dataclass
class FiniteDifferenceCheck:
    """The gradients that an operator gives at one point, for some cotangents.

    Inputs and outputs are identified by their positions.
    """

    reference: Callable[[Mapping[int, Array]], Sequence[Array | None]]
    """Returns the outputs with the given inputs replaced, or an empty list outside its domain."""
    names: Sequence[str]
    points: Mapping[int, Array]
    """The values of the inputs that have a gradient."""
    gradients: Mapping[int, Array]
    cotangents: Mapping[int, Array]
    rtol: float
    floors: Mapping[int, float]
    """For each gradient, a magnitude below which its error is absolute and not relative."""
    was_conclusive: bool = False

    def __post_init__(self) -> None:
        everything = np.concatenate([x.ravel() for x in self.points.values()])
        self._size = root_mean_square(everything) or 1.0
        self._has_ties = np.unique(everything).size < everything.size
        self._rng = np.random.default_rng(0)

    def find_mismatch(self) -> str | None:
        """Describe the first gradient that is wrong, or return None."""
        is_finite = all(np.isfinite(gradient).all() for gradient in self.gradients.values())
        # Only a step across a tie shows whether a kink there explains a NaN.
        along_ties = self._has_ties and is_finite
        direction = self._direction(list(self.points), along_ties)
        if is_finite and self._plainly_agrees(direction):
            return None
        self._center = self._value({}, 0)
        if not (self._center.size and np.isfinite(self._center).all()):
            return None
        if not self._disagreement(direction):
            return None
        for position in self.points:
            found = self._confirm_disagreement(position, along_ties)
            if found and (along_ties or not (self._has_ties and math.isfinite(found.analytical))):
                how = "that keeps equal elements equal" if along_ties else "chosen at random"
                return (
                    f"The gradient of {self.names[position]} is wrong. Along a direction {how} "
                    f"it gives {found.analytical:.6g}, and finite differences give "
                    f"{found.numerical:.6g} (to within {found.uncertainty:.2g})."
                )
        return None

    def _plainly_agrees(self, direction: Direction) -> bool:
        """Return whether one central difference agrees, as it does for most right gradients."""
        ahead, behind = (self._value(direction, h) for h in (_STEPS[0], -_STEPS[0]))
        if not ahead.size or ahead.shape != behind.shape:
            return False
        terms = self._slope_terms(direction)
        gap, size = (
            abs(terms.sum() - (ahead - behind).sum() / (2 * _STEPS[0])),
            np.linalg.norm(terms),
        )
        self.was_conclusive = bool(gap < min(self.rtol, _MAX_UNCERTAINTY) * size)
        return self.was_conclusive

    def _slope_terms(self, direction: Direction) -> Array:
        products = [(self.gradients[i].conj() * u).real.ravel() for i, u in direction.items()]
        return np.concatenate(products)

    def _confirm_disagreement(self, position: int, along_ties: bool) -> _Measurement | None:
        """Return a disagreement, if two directions show one and the function is linear in them.

        The slope along their sum must be the sum of their slopes. If it is not, as for a median at
        a tie, the function has no gradient to compare with.
        """
        tried = (self._direction([position], along_ties) for _ in range(4))
        found = [(each[position], gap) for each in tried if (gap := self._disagreement(each))][:2]
        if len(found) < 2:
            return None
        (u, first), (v, second) = found
        both = self._measure({position: u + v}, first.step)
        if both is None:
            return None
        excess = abs(first.numerical + second.numerical - both.numerical)
        uncertainty = first.uncertainty + second.uncertainty + both.uncertainty
        return first if excess <= uncertainty else None

    def _disagreement(self, direction: Direction) -> _Measurement | None:
        measurements = []
        for step in _STEPS:
            if found := self._measure(direction, step):
                measurements.append(found)
                if found.is_conclusive and not found.disagrees:
                    self.was_conclusive |= found.scale > 0
                    return None
        best = min(measurements, key=lambda found: found.uncertainty, default=None)
        if not (best and best.disagrees):
            return None
        # A step function or a sawtooth that is finer than the steps looks like another slope.
        close = self._measure(direction, _SHORT_STEP)
        limit = max(abs(best.analytical - best.numerical) / 4, 1.5 * best.uncertainty)
        if close and close.scale and close.uncertainty < limit and not close.disagrees:
            return None
        return None if best.analytical == 0 and self._is_flat(direction) else best

    def _is_flat(self, direction: Direction) -> bool:
        """Return whether each output is constant on at least one side. It may lie on a jump."""
        ahead, behind = (self._value(direction, h) for h in (_SHORTEST_STEP, -_SHORTEST_STEP))
        # This call also sets _is_integral and _is_in_float32, for outputs away from the center.
        moved = self._value(direction, _STEPS[-1])
        if not (ahead.size and behind.size and moved.size):
            return False
        is_exact = self._is_integral or not self._is_in_float32
        return is_exact and bool(((ahead == self._center) | (behind == self._center)).all())

    def _direction(self, positions: Sequence[int], along_ties: bool) -> Direction:
        """Draw a direction in the given inputs.

        With ``along_ties`` it is a function of each element's value, so that equal elements stay
        equal and every valid subgradient gives the same slope.
        """
        rng, points = self._rng, {position: self.points[position] for position in positions}
        if along_ties:
            frequency, phase = rng.uniform(300, 900) / self._size, rng.uniform(0, 2 * math.pi)
            rotation = np.exp(1j * rng.uniform(0, math.pi))
            return {
                position: np.abs(x)
                * np.sin(frequency * x.real + phase)
                * (rotation if x.dtype.kind == "c" else 1)
                for position, x in points.items()
            }
        direction = {}
        for position, x in points.items():
            signs = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
            if x.dtype.kind == "c":
                signs = signs * np.exp(1j * rng.uniform(0, math.pi, x.shape))
            direction[position] = signs * np.maximum(np.abs(x), 0.1 * (root_mean_square(x) or 1.0))
        return direction

    def _measure(self, direction: Direction, step: float) -> _Measurement | None:
        center, norm = self._center, np.linalg.norm
        values = [self._value(direction, h) for h in (step, -step, step / 4, -step / 4)]
        if any(v.shape != center.shape or not np.isfinite(v).all() for v in values):
            return None
        ahead, behind = (values[0] - center) / step, (center - values[1]) / step
        coarse, fine = (ahead + behind) / 2, (values[2] - values[3]) * (2 / step)
        terms = self._slope_terms(direction)
        slope, analytical_size = norm(coarse), norm(terms[np.isfinite(terms)])

        noise = (2.0**-21 if self._is_in_float32 else 2.0**-50) * norm(center) / step
        floor = math.hypot(*(self.floors[i] * norm(u) for i, u in direction.items()))
        roughness = 2 * np.abs(ahead - behind).sum() + 4 * np.abs(coarse - fine).sum()
        # If the function is this rough, its slope may be anything, as for x / max(|x|, eps) at 0.
        if roughness > slope + 100 * noise + self.rtol * floor:
            return None
        uncertainty = roughness + noise + self.rtol * (analytical_size + slope + floor)
        return _Measurement(
            step, *map(float, (terms.sum(), coarse.sum(), uncertainty, max(slope, analytical_size)))
        )

    def _value(self, direction: Direction, step: float) -> Array:
        """Return the terms of ``sum(cotangent * output)`` after a step along ``direction``.

        The array is empty if the reference has no usable outputs there. This also records whether
        all the outputs are float32 values, and whether they are integers.
        """
        moved = {i: np.array(self.points[i] + step * u) for i, u in direction.items()}
        outputs = self.reference(moved)
        terms, self._is_in_float32, self._is_integral = [np.empty(0)], True, True
        for index, cotangent in self.cotangents.items():
            output = outputs[index] if index < len(outputs) else None
            if output is None or output.size != cotangent.size:
                return np.empty(0)
            self._is_in_float32 &= bool((output.real == output.real.astype(np.float32)).all())
            self._is_integral &= bool((output.real == np.floor(output.real)).all())
            terms.append((cotangent.conj().ravel() * output.ravel()).real)
        return np.concatenate(terms)
