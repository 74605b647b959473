"""Trying ever larger inputs within a budget, without knowing beforehand what they cost."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from devtest.opcheck.findings import Ledger
from devtest.opcheck.inputs import ladders
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.recipe import Recipe
from devtest.opcheck.scope import Scope

# Of this thread's own time, so that a busy machine checks as much as an idle one.
_RUNG_SECONDS = 0.2
_TOTAL_SECONDS = 0.7
_CHEAP_SECONDS = 0.02
_USUALLY_SPENT = 1.5
_RUNAWAY_SECONDS = 0.2
_SECONDS_OF_AN_ELEMENT = 1e-7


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


def ladders_for(turns: Sequence[Basis], scope: Scope) -> Iterator[ladders.Ladder]:
    """Each short dtype climbs, and each sample. float64 has nothing of its own to show."""
    if "sizes" in scope.portions:
        bases = [turns[0]]
        for basis in turns:
            is_new_dtype = basis.dtype.itemsize < 4 and all(b.dtype != basis.dtype for b in bases)
            if is_new_dtype or all(b.number != basis.number for b in bases):
                bases.append(basis)
        for basis in bases:
            yield from ladders.size_ladders(basis, scope.depth)
        yield from ladders.square_ladders(turns[0])
    if "arguments" in scope.portions:
        yield from ladders.integer_ladders(turns[0])


class Budget(NamedTuple):
    clock: Callable[[], float]
    scale: float
    """A factor on the usual number of the clock's seconds."""
    total: float = math.inf
    """When even the cheap rungs end."""

    @classmethod
    def of(cls, scope: Scope, ledger: Ledger, spent: float) -> "Budget":
        """If the small inputs took long, ``spent`` seconds, every call is dear and more is due."""
        if scope.effort.growth is None:
            return cls(time.thread_time, max(scope.depth**2, min(spent / _USUALLY_SPENT, 5)))
        scale = scope.effort.growth * scope.depth**4
        return cls(lambda: ledger.work * _SECONDS_OF_AN_ELEMENT, scale, scale * _TOTAL_SECONDS)


class Climb:
    def __init__(
        self,
        found: Iterable[ladders.Ladder],
        attempt: Callable[[Recipe], bool],
        order: int,
        budget: Budget,
    ) -> None:
        self._attempt, self._order, self._budget = attempt, order, budget
        self._climbers = list(map(_Progress, found))

    def run(self) -> dict[str, int]:
        """Always take the cheapest next rung. Return the greatest size that each axis reached."""
        longest: dict[str, int] = {}
        clock, scale, total = self._budget
        start = clock()
        while self._climbers and (spent := clock() - start) < total:
            climber = min(self._climbers, key=_Progress.next_cost)
            limit = scale * (_RUNG_SECONDS if spent < scale * _TOTAL_SECONDS else _CHEAP_SECONDS)
            if not (expected := climber.next_cost()) <= limit:
                break
            recipe = climber.ladder.rungs[len(climber.costs)].but(order=self._order)
            cost = self._time(recipe)
            if cost is None:
                self._climbers.remove(climber)
                continue
            climber.costs.append(cost)
            # One pause, such as a garbage collection, must not end a ladder.
            is_paused = clock is time.thread_time and 2 * expected < cost < _RUNG_SECONDS
            if is_paused and climber.next_cost() > limit:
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
        clock = self._budget.clock
        start, real_start = clock(), time.thread_time()
        if not self._attempt(recipe):
            return None
        # A count of elements does not see a loop as long as an int argument.
        is_runaway = recipe.scalars and time.thread_time() - real_start > _RUNAWAY_SECONDS
        return math.inf if is_runaway else clock() - start
