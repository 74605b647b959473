"""Reducing a failing input to its cause and to a small size, and writing that up."""

import time
from collections.abc import Iterator

from devtest.opcheck import reproduction
from devtest.opcheck.call import Call
from devtest.opcheck.examiner import Examiner
from devtest.opcheck.findings import Finding, Symptom
from devtest.opcheck.inputs.layouts import SAME
from devtest.opcheck.inputs.recipe import Change, Recipe
from devtest.opcheck.memory import laid_out
from devtest.opcheck.operator import Invalid

_SECONDS = 1.0
_SMALL_SIZES = (1, 2, 3, 5, 9, 17, 33)


def explain(
    recipe: Recipe, symptom: Symptom, examiner: Examiner, minimise: bool
) -> tuple[Finding, Recipe]:
    """Return the finding, and the recipe with only the changes that the fault needs."""
    shrinker = _Shrinker(recipe, symptom, examiner.aside())
    cause = shrinker.undo_needless_changes()
    if minimise:
        shrinker.shorten_axes()
    call = shrinker.with_short_literals()
    subject = recipe.basis.subject
    options = ["ref=ref"] * (subject.ref is not None) + ["depth=0"]
    options += [f"mutates={sorted(subject.mutates)}"] * bool(subject.mutates)
    options += [f"slack={examiner.slack}"] * (examiner.slack != 1)
    code = reproduction.source(call, ", ".join(options))
    args, kwargs = laid_out(call)
    return Finding(
        symptom.check, str(cause), str(call), shrinker.symptom.text, code, args, kwargs
    ), cause


class _Shrinker:
    def __init__(self, recipe: Recipe, symptom: Symptom, examiner: Examiner) -> None:
        self.recipe, self.symptom, self._examiner = recipe, symptom, examiner
        self._deadline = time.thread_time() + _SECONDS

    def undo_needless_changes(self) -> Recipe:
        while any(map(self._adopt, _simpler(self.recipe))):
            pass
        return self.recipe

    def shorten_axes(self) -> None:
        """Make each axis as short as it can be, the longest first."""
        axes = self.recipe.basis.axes
        sizes = {
            number: self.recipe.sizes.get(number, axis.size) for number, axis in enumerate(axes)
        }
        for number in sorted(sizes, key=lambda number: -sizes[number]):
            low, high = _SMALL_SIZES[-1], sizes[number]
            if not any(self._adopt_size(number, size, high) for size in _SMALL_SIZES):
                # A limit, then. Bisection finds it, if everything beyond it fails.
                while high - low > 1:
                    middle = (low + high) // 2
                    low, high = (
                        (low, middle) if self._adopt_size(number, middle, high) else (middle, high)
                    )

    def with_short_literals(self) -> Call:
        """Return the input, with repeating values if it is long and the fault then remains."""
        call = self.recipe.build()
        if any(x.values.numel() > reproduction.MOST_LITERALS for _, x in call.operands()):
            for period in reproduction.PERIODS:
                if self._shows(self.recipe, shorter := reproduction.repeating(call, period)):
                    return shorter
        return call

    def _adopt_size(self, number: int, size: int, below: int) -> bool:
        size = self.recipe.basis.axes[number].nearest(size)
        return size < below and self._adopt(
            self.recipe.but(sizes={**self.recipe.sizes, number: size})
        )

    def _adopt(self, candidate: Recipe) -> bool:
        adopted = time.thread_time() < self._deadline and self._shows(candidate)
        if adopted:
            self.recipe = candidate
        return adopted

    def _shows(self, recipe: Recipe, call: Call | None = None) -> bool:
        try:
            found = self._examiner.examine(recipe, call)
        except Invalid:
            return False
        if found is None or (found.check, found.order) != (self.symptom.check, self.symptom.order):
            return False
        self.symptom = found
        return True


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    plain = Recipe(recipe.basis)
    for field in ("layout", "cotangent", "values", "mixed", "wanted", "rank", "scalars", "sizes"):
        if getattr(recipe, field):
            yield recipe.but(**{field: getattr(plain, field)})
    # A huge int may be cheap only beside another.
    for field in ("sizes",) if recipe.has_huge_integer else ("scalars", "sizes"):
        entries = getattr(recipe, field)
        for key in entries if len(entries) > 1 else ():
            yield recipe.but(**{field: {k: v for k, v in entries.items() if k != key}})
    for field in ("layout", "values"):
        change = getattr(recipe, field)
        if change and len(change.slots) > 1 and change.name != SAME:
            yield from (
                recipe.but(**{field: Change(change.name, (slot,))}) for slot in change.slots
            )
