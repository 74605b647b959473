"""A gradient against finite differences of the truth, along random directions.

The differences are taken on both sides and at two steps. Wherever those disagree there is a kink,
a jump or noise, and the allowance grows by as much, so that only a smooth slope is held against
the gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from devtest.checks.call import Call
from devtest.checks.judge.precision import root_mean_square
from devtest.checks.subject import Invalid, Subject, as_array
from devtest.compare.host import Array

# The larger step is for a truth that is computed, perhaps without saying so, in float32.
_STEPS = (1e-6, 1e-3)
_TELLING = 0.02
"""The share of the slope that the allowance may reach in a check that counts as run."""

Direction = dict[int, Array]


class _Measurement(NamedTuple):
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


class Slopes:
    """The gradients that an operator claims at one point, for some cotangents."""

    def __init__(
        self,
        subject: Subject,
        call: Call,
        gradients: dict[int, Array],
        cotangents: Sequence[Array],
        unit: float,
        floors: dict[int, float],
    ) -> None:
        self._subject, self._call, self._gradients = subject, call, gradients
        self._unit, self._floors = unit, floors
        self._points = {slot: as_array(call.leaves[slot].values) for slot in gradients}
        self._cotangents = cotangents
        self._rng = np.random.default_rng(0)
        self.has_judged = False

    def objection(self, floating: Sequence[int]) -> str | None:
        """Describe a gradient that is wrong. ``floating`` lists the outputs with a cotangent."""
        self._floating = floating
        try:
            self._centre = self._value({}, 0)
        except Invalid:
            return None
        if not (self._centre.size and np.isfinite(self._centre).all()):
            return None
        has_ties = any(np.unique(x).size < x.size for x in self._points.values())
        for along_ties in (False, True) if has_ties else (False,):
            if not self._wrong_along(list(self._points), along_ties):
                continue
            for slot in self._points:
                # A second and a third direction must confirm it.
                if self._wrong_along([slot], along_ties) and (
                    found := self._wrong_along([slot], along_ties)
                ):
                    how = "that keeps equal elements equal" if along_ties else "chosen at random"
                    return (
                        f"The gradient of {self._call.names[slot]} is wrong. Along a direction {how} "
                        f"it gives {found.claimed:.6g}, and finite differences give "
                        f"{found.measured:.6g} (to within {found.doubt:.2g})."
                    )
        return None

    def _wrong_along(self, slots: Sequence[int], along_ties: bool) -> _Measurement | None:
        phase = self._rng.uniform(0, 2 * math.pi)
        direction = {slot: self._direction(slot, phase if along_ties else None) for slot in slots}
        measurements = []
        for step in _STEPS:
            if found := self._measure(direction, step):
                measurements.append(found)
                if found.is_telling and not found.disagrees:
                    self.has_judged |= found.scale > 0
                    return None
        best = min(measurements, key=lambda found: found.doubt, default=None)
        if best is None or (along_ties and not math.isfinite(best.claimed)):
            return None
        return best if best.disagrees else None

    def _direction(self, slot: int, phase: float | None) -> Array:
        """With a phase it is a function of the value, along which a tie or a zero is no kink."""
        x = self._points[slot]
        size = root_mean_square(x) or 1.0
        if phase is not None:
            return np.abs(x) * np.sin(37 * x.real / size + phase)
        signs = self._rng.uniform(0.5, 1, x.shape) * self._rng.choice([-1, 1], x.shape)
        if x.dtype.kind == "c":
            signs = signs * np.exp(1j * self._rng.uniform(0, math.pi, x.shape))
        return signs * np.maximum(np.abs(x), 0.1 * size)

    def _measure(self, direction: Direction, step: float) -> _Measurement | None:
        try:
            values = [self._value(direction, h) for h in (step, -step, step / 4, -step / 4)]
        except Invalid:
            return None
        if any(v.shape != self._centre.shape or not np.isfinite(v).all() for v in values):
            return None
        ahead, behind = (values[0] - self._centre) / step, (self._centre - values[1]) / step
        coarse, fine = (ahead + behind) / 2, (values[2] - values[3]) * (2 / step)
        terms = np.concatenate(
            [(self._gradients[s].conj() * u).real.ravel() for s, u in direction.items()]
        )
        finite_terms = terms[np.isfinite(terms)]
        in_float32 = all((v == v.astype(np.float32)).all() for v in values)
        noise = (2.0**-21 if in_float32 else 2.0**-50) * np.linalg.norm(self._centre) / step
        floor = math.hypot(*(self._floors[s] * np.linalg.norm(u) for s, u in direction.items()))
        doubt = 2 * np.abs(ahead - behind).sum() + 4 * np.abs(coarse - fine).sum() + noise
        doubt += self._unit * (np.linalg.norm(finite_terms) + np.linalg.norm(coarse) + floor)
        scale = max(np.linalg.norm(coarse), np.linalg.norm(finite_terms))
        return _Measurement(float(terms.sum()), float(coarse.sum()), float(doubt), float(scale))

    def _value(self, direction: Direction, step: float) -> Array:
        """Return each output's share of the scalar that is differentiated, after a step."""
        moved = {
            s: torch.from_numpy(np.array(self._points[s] + step * u)) for s, u in direction.items()
        }
        truth = self._subject.truth(self._call.with_values(moved))
        shares = []
        for index, cotangent in zip(self._floating, self._cotangents, strict=True):
            output = truth[index] if index < len(truth) else None
            if output is None or output.shape != cotangent.shape:
                raise Invalid("an output has no reference, or has changed its shape")
            shares.append((cotangent.conj() * output).real.ravel())
        return np.concatenate([np.empty(0), *shares])
