"""The search: which inputs are examined, in what order, and when to stop."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from devtest.opcheck.climbing import Budget, Climb, ladders_for
from devtest.opcheck.examiner import Examiner
from devtest.opcheck.findings import Check, Ledger, Symptom
from devtest.opcheck.inputs import layouts, plan, values
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.recipe import POSITIVE, Recipe
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.memory import laid_out
from devtest.opcheck.operator import Invalid
from devtest.opcheck.scope import Scope
from devtest.opcheck.shrink import explain

# Such a fault shows on almost any input. Its check is dropped, so that it hides no other.
_SIDE_CHECKS = (Check.FAKE, Check.MUTATION, Check.ALIASING, Check.OVERRUN)
_MOST_FINDINGS = 4
_EXTREMES = (*values.WIDE, "times 0.001")
_COTANGENTS = (
    POSITIVE,
    "with gaps",
    "transposed",
    "at a storage offset",
    "expanded from one element",
    "expanded along its first dim",
)


class Search:
    def __init__(self, ledger: Ledger, scope: Scope, excuses: Excuses | None = None) -> None:
        self._ledger, self._scope, self._excuses = ledger, scope, excuses
        self._examiner = Examiner(ledger, scope.slack)
        self._deadline = time.perf_counter() + scope.seconds
        self._causes: list[tuple[int, frozenset[str]]] = []
        """For each fault, the derivative that has it and the kinds of change that it needs."""

    def run(self, by_dtype: Sequence[Sequence[Basis]]) -> None:
        """Examine every sample, then what is derived from a few, then ever larger inputs."""
        scope, start = self._scope, time.thread_time()
        for order in sorted(scope.orders) if scope.with_samples else ():
            for basis in itertools.chain(*by_dtype):
                for recipe in self._as_given(basis, order):
                    self._try(recipe)
        turns = list(_turns(by_dtype, scope))
        for number, basis in enumerate(turns):
            if self._is_worth_trying(Recipe(basis), is_derived=True):
                thorough = scope.effort.is_thorough and number < scope.depth
                recipes = plan.recipes(basis, scope.seed + number, thorough, scope.portions)
                for recipe in _with_derivatives(recipes, thorough):
                    self._try(recipe)
        order = min(scope.orders)
        if turns and order < 2 and self._is_worth_trying(Recipe(turns[0]), is_derived=True):
            budget = Budget.of(scope, self._ledger, time.thread_time() - start)
            climb = Climb(ladders_for(turns, scope), self._try, order, budget)
            self._ledger.report.longest = climb.run()

    def _as_given(self, basis: Basis, order: int) -> Iterator[Recipe]:
        recipe = Recipe(basis, order=order, seed=self._scope.seed)
        yield recipe
        if order == 1:
            slots, reasons = basis.differentiable, basis.gradient_refusals
            for slot, reason in reasons.items():
                if reason:
                    what = f"the gradient of {basis.call.names[slot]}" if slots else "derivatives"
                    self._ledger.leave_out(what, reason)
            if basis.outputs and not reasons:
                self._ledger.leave_out("derivatives", "it has no floating input and output")
            if basis.number < self._scope.effort.samples:
                yield from (recipe.but(cotangent=name) for name in _COTANGENTS)
                yield from (recipe.but(wanted=(slot,)) for slot in slots if len(slots) > 1)

    def _try(self, recipe: Recipe) -> bool:
        """Examine one input, and return whether it ran and was sound."""
        if recipe.order not in self._scope.orders:
            return False
        families = recipe.families
        if not self._is_worth_trying(recipe, is_derived=bool(families)):
            return False
        if recipe.order and not recipe.basis.differentiable:
            return False
        try:
            symptom = self._examiner.examine(recipe)
        except Invalid:
            return False
        self._ledger.report.inputs.update(sorted(families) or ["samples"])
        if symptom and not self._is_known(recipe, symptom):
            self._record(recipe.but(order=symptom.order), symptom)
        return symptom is None

    def _is_worth_trying(self, recipe: Recipe, is_derived: bool) -> bool:
        """It is not if it could only show a known fault again, or if the time is up."""
        if len(self._ledger.report.findings) >= _MOST_FINDINGS:
            return False
        if is_derived and time.perf_counter() > self._deadline:
            limit = f"the limit of {self._scope.seconds:g} seconds was reached"
            self._ledger.leave_out("the remaining inputs", limit)
            return False
        families = recipe.families
        return not any(recipe.order >= order and families >= cause for order, cause in self._causes)

    def _is_known(self, recipe: Recipe, symptom: Symptom) -> bool:
        if not (self._excuses and self._excuses.has_defects):
            return False
        call = recipe.build()
        text = f"{symptom.check.capitalize()}: {recipe}.\nInput: {call}\n{symptom.text}"
        return self._excuses.cover(text, *laid_out(call), symptom.order)

    def _record(self, recipe: Recipe, symptom: Symptom) -> None:
        finding, cause = explain(recipe, symptom, self._examiner, minimise=self._scope.depth > 0)
        findings = self._ledger.report.findings
        # Memory that is never written shows under many changes, and is one fault.
        if symptom.check is not Check.UNWRITTEN or all(
            f.check is not symptom.check for f in findings
        ):
            findings.append(finding)
        if symptom.check in _SIDE_CHECKS:
            self._ledger.muted.add(symptom.check)
        else:
            self._causes.append((symptom.order, cause.families))


def _with_derivatives(recipes: Iterable[Recipe], thorough: bool) -> Iterator[Recipe]:
    """Follow some of the inputs with a check of the gradient, which costs many calls."""
    for number, planned in enumerate(recipes):
        recipe = planned.but(seed=planned.seed + number)
        yield recipe
        changed = recipe.values
        shares_a_tensor = recipe.layout and recipe.layout.name == layouts.SAME
        if (changed and changed.name in values.NON_FINITE) or recipe.mixed or shares_a_tensor:
            continue
        changes_all = changed and len(changed.slots) == len(recipe.basis.call.inexact_slots())
        if changes_all or number % (2 if thorough else 6) == 0 or (thorough and recipe.scalars):
            yield recipe.but(order=1)
        # Sound formulas for a second derivative overflow or cancel long before it does.
        is_extreme = changed and (changed.name in _EXTREMES or recipe.basis.dtype.itemsize < 4)
        if thorough and number % 8 == 0 and not (recipe.layout or is_extreme):
            yield recipe.but(order=2)


def _turns(by_dtype: Sequence[Sequence[Basis]], scope: Scope) -> Iterator[Basis]:
    """Pair dtypes with samples, so that each dtype has a turn, and so has each kind of sample."""
    if not scope.depth:
        return
    if [*scope.portions] == ["arguments"]:
        by_dtype = [[*filter(plan.has_arguments, bases)] for bases in by_dtype]
    ranked = [found for bases in by_dtype if (found := _most_telling(bases))]
    count = max(len(ranked), min(len(ranked[0]), scope.effort.samples)) if ranked else 0
    for lap, turn in itertools.product(range(scope.depth), range(count)):
        bases = ranked[turn % len(ranked)]
        yield bases[(turn + lap + scope.effort.lap % min(len(bases), 3)) % len(bases)]


def _most_telling(bases: Sequence[Basis]) -> list[Basis]:
    """Order the samples that have something to vary: one of each rank and form, richest first."""
    usable = [b for b in bases if b.outputs and all(x.values.numel() for _, x in b.call.operands())]
    usable = [basis for basis in usable if basis.call.longest() > 1] or usable
    usable.sort(key=lambda basis: -sum(size > 1 for size in basis.sizes.values()))
    firsts = {(basis.call.names, basis.rank): basis for basis in reversed(usable)}.values()
    return sorted(usable, key=lambda basis: basis not in firsts)
