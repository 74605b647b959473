"""Trying ever larger inputs within a budget, without knowing beforehand what they cost."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from devtest.checks.derive import ladders
from devtest.checks.derive.basis import Basis
from devtest.checks.derive.recipe import Recipe

# Of this thread's own time, so that a busy machine checks as much as an idle one.
_RUNG_SECONDS = 0.2
_TOTAL_SECONDS = 0.7
_CHEAP_SECONDS = 0.02
_USUALLY_SPENT = 1.5


@dataclasses.dataclass
class _Progress:
    ladder: ladders.Ladder
    costs: list[float] = dataclasses.field(default_factory=list)

    def next_cost(self) -> float:
        """Predict the next rung from the last two, since the operator may be quadratic."""
        costs, growth = self.costs, self.ladder.growth
        if len(costs) in (0, len(self.ladder.rungs)):
            return math.inf if costs else 0.0
        if growth is None:
            return costs[-1] if costs[-1] < 2 * costs[0] + 2e-3 else math.inf
        return costs[-1] * max(growth, costs[-1] / max(costs[-2:][0], 1e-6))


class Climb:
    def __init__(
        self,
        turns: Sequence[Basis],
        depth: int,
        attempt: Callable[[Recipe], bool],
        order: int,
        spent: float,
    ) -> None:
        """If the small inputs took long, ``spent`` seconds, every call is dear and more is due."""
        self._attempt, self._order = attempt, order
        self._scale = max(depth**2, min(spent / _USUALLY_SPENT, 5))
        # Each short dtype climbs, and each sample. float64 has nothing of its own to show.
        bases = [turns[0]]
        for basis in turns:
            is_new_dtype = basis.dtype.itemsize < 4 and all(b.dtype != basis.dtype for b in bases)
            if is_new_dtype or all(b.number != basis.number for b in bases):
                bases.append(basis)
        found = [ladder for basis in bases for ladder in ladders.size_ladders(basis, depth)]
        found += [*ladders.square_ladders(turns[0]), *ladders.integer_ladders(turns[0])]
        self._climbers = list(map(_Progress, found))

    def run(self) -> dict[str, int]:
        """Always take the cheapest next rung. Return the greatest size that each axis reached."""
        longest: dict[str, int] = {}
        end = time.thread_time() + _TOTAL_SECONDS * self._scale
        while self._climbers:
            climber = min(self._climbers, key=_Progress.next_cost)
            limit = self._scale * (_RUNG_SECONDS if time.thread_time() < end else _CHEAP_SECONDS)
            if not (expected := climber.next_cost()) <= limit:
                break
            recipe = climber.ladder.rungs[len(climber.costs)].but(order=self._order)
            cost = self._time(recipe)
            if cost is None:
                self._climbers.remove(climber)
                continue
            climber.costs.append(cost)
            # One pause, such as a garbage collection, must not end a ladder.
            if 2 * expected < cost < _RUNG_SECONDS and climber.next_cost() > limit:
                climber.costs[-1] = min(cost, self._time(recipe) or cost)
            if recipe.sizes:
                name = climber.ladder.name
                longest[name] = max(longest.get(name, 0), max(recipe.sizes.values()))
            if 5 * climber.costs[-1] < limit:
                for step in ladders.side_steps(recipe, len(climber.costs) - 1):
                    self._attempt(step)
        return longest

    def _time(self, recipe: Recipe) -> float | None:
        """Return what the input cost, if it ran and was sound."""
        start = time.thread_time()
        return time.thread_time() - start if self._attempt(recipe) else None
