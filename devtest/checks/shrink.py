"""Reducing a failing input to its cause, and then to a small size."""

import time
from collections.abc import Callable, Iterator

from devtest.checks.derive.recipe import Change, Recipe
from devtest.checks.findings import Symptom

Reproduces = Callable[[Recipe], Symptom | None]

_SMALL_SIZES = (1, 2, 3, 5, 9, 17, 33)


class Shrinker:
    def __init__(
        self, recipe: Recipe, symptom: Symptom, reproduces: Reproduces, seconds: float
    ) -> None:
        self.recipe, self.symptom = recipe, symptom
        self._reproduces, self._deadline = reproduces, time.perf_counter() + seconds

    def find_cause(self) -> Recipe:
        """Undo each change that the fault does not need."""
        while any(map(self._adopt, _simpler(self.recipe))):
            pass
        return self.recipe

    def minimise(self) -> None:
        """Make each axis as short as it can be, the longest first."""
        axes = self.recipe.basis.axes
        current = {n: self.recipe.sizes.get(n, axis.size) for n, axis in enumerate(axes)}
        for number in sorted(current, key=lambda number: -current[number]):

            def fits(size: int, number: int = number) -> bool:
                size = axes[number].nearest(size)
                sizes = {**self.recipe.sizes, number: size}
                return size < current[number] and self._adopt(self.recipe.but(sizes=sizes))

            if not any(map(fits, _SMALL_SIZES)):
                # A limit, then. Bisection finds it, if everything beyond it fails.
                low, high = _SMALL_SIZES[-1], current[number]
                while high - low > max(1, high // 4096):
                    middle = (low + high) // 2
                    low, high = (low, middle) if fits(middle) else (middle, high)

    def _adopt(self, candidate: Recipe) -> bool:
        symptom = self._reproduces(candidate) if time.perf_counter() < self._deadline else None
        if symptom:
            self.recipe, self.symptom = candidate, symptom
        return symptom is not None


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    for field in ("layout", "cotangent_layout", "values", "mixed"):
        if getattr(recipe, field):
            yield recipe.but(**{field: None})
    for field, nothing in (("wanted", ()), ("rank", 0)):
        if getattr(recipe, field):
            yield recipe.but(**{field: nothing})
    for field in ("scalars", "sizes"):
        entries = getattr(recipe, field)
        if len(entries) > 1:
            yield recipe.but(**{field: {}})
        # A huge int may be cheap only beside another.
        for key in () if field == "scalars" and recipe.has_huge_integer else entries:
            yield recipe.but(**{field: {k: v for k, v in entries.items() if k != key}})
    for field in ("layout", "values"):
        change = getattr(recipe, field)
        for slot in (
            change.slots if change and len(change.slots) > 1 and "same" not in change.name else ()
        ):
            yield recipe.but(
                **{field: Change(change.name, tuple(s for s in change.slots if s != slot))}
            )
