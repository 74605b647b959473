"""The search: which inputs are examined in what order, and what becomes of a fault."""

import dataclasses
import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from devtest.checks import reproduction
from devtest.checks.call import Call, Operand
from devtest.checks.derive import ladders, layouts, plan, values
from devtest.checks.derive.basis import Basis
from devtest.checks.derive.recipe import Recipe
from devtest.checks.examiner import Examiner
from devtest.checks.findings import Check, Finding, Report, Symptom
from devtest.checks.memory import Placed
from devtest.checks.shrink import Shrinker
from devtest.checks.subject import Invalid
from devtest.checks.survey import differentiable_slots
from devtest.checks.trial import Ledger

# Such a fault would hide every other if its inputs were passed over, so its check is dropped.
_SIDE_CHECKS = (Check.FAKE, Check.MUTATION, Check.ALIASING, Check.OVERRUN)
_MOST_FINDINGS = 4
_SHRINK_SECONDS = 1.0
_RUNG_SECONDS = 0.25
_LADDER_SECONDS = 1.0
_COTANGENT_LAYOUTS = (
    "with gaps",
    "transposed",
    "at a storage offset",
    "expanded from one element",
    "expanded along its first dim",
)


@dataclasses.dataclass(frozen=True)
class Scope:
    """How much to do."""

    depth: int
    seconds: float
    families: Collection[str]
    orders: Collection[int]
    """0 for the operator itself, and 1 and 2 for its derivatives."""
    slack: float
    seed: int


class Search:
    def __init__(self, ledger: Ledger, scope: Scope) -> None:
        self._ledger, self._scope = ledger, scope
        self._examiner = Examiner(ledger, scope.slack)
        self._deadline = time.perf_counter() + scope.seconds
        self._causes: list[tuple[int, frozenset[str]]] = []

    def run(self, by_dtype: Sequence[Sequence[Basis]]) -> None:
        """Examine every sample, then what is derived from a few, then ever larger inputs."""
        for order in sorted(self._scope.orders):
            for basis in itertools.chain(*by_dtype):
                for recipe in self._samples(basis, order):
                    self._try(recipe, always=not order)
        rounds = list(_rounds(by_dtype, self._scope.depth))
        for number, basis in enumerate(rounds):
            if not self._is_over(frozenset(), 0):
                recipes = plan.recipes(basis, self._scope.seed + number, number < self._scope.depth)
                for recipe in self._with_derivatives(recipes, thorough=number < self._scope.depth):
                    self._try(recipe)
        if rounds and not self._is_over(frozenset(), 0):
            self._climb(rounds)

    def _samples(self, basis: Basis, order: int) -> Iterator[Recipe]:
        recipe = Recipe(basis, order=order, seed=self._scope.seed)
        slots = self._differentiable(basis) if order else ()
        if slots or not order:
            yield recipe
        if order == 1 and slots and basis.number < 3:
            yield from (recipe.but(cotangent_layout=name) for name in _COTANGENT_LAYOUTS)
            yield from (recipe.but(wanted=(slot,)) for slot in slots if len(slots) > 1)

    def _differentiable(self, basis: Basis) -> tuple[int, ...]:
        if basis not in self._ledger.slots:
            self._ledger.slots[basis] = differentiable_slots(basis, self._ledger)
        return self._ledger.slots[basis]

    def _with_derivatives(self, recipes: Iterable[Recipe], thorough: bool) -> Iterator[Recipe]:
        """Follow some of the inputs with a check of the gradient, which costs many calls."""
        for number, recipe in enumerate(recipes):
            yield recipe.but(seed=recipe.seed + number)
            values_name = recipe.values.name if recipe.values else ""
            shares_a_tensor = recipe.layout and recipe.layout.name == layouts.SAME
            if values_name in values.NON_FINITE or recipe.mixed or shares_a_tensor:
                continue
            is_due = (thorough and (recipe.scalars or number % 2)) or number % 6 == 0
            changes_all = recipe.values and len(recipe.values.slots) == len(
                recipe.basis.call.inexact_slots()
            )
            if (
                (is_due or changes_all)
                and self._scope.orders != {0}
                and self._differentiable(recipe.basis)
            ):
                yield recipe.but(order=1)
                if thorough and number % 8 == 1 and not recipe.layout:
                    yield recipe.but(order=2)

    def _climb(self, rounds: Sequence[Basis]) -> None:
        """Take the ladders a rung at a time, so that a slow one does not starve the rest."""
        depth = self._scope.depth
        bases = list(
            {
                basis.dtype: basis
                for basis in reversed(rounds)
                if basis.dtype.itemsize != 8 or basis is rounds[0]
            }.values()
        )
        climbing = [
            (ladder, [0.0])
            for basis in reversed(bases)
            for ladder in ladders.size_ladders(basis, depth)
        ]
        climbing += [(ladder, [0.0]) for ladder in ladders.integer_ladders(rounds[0])]
        allowance, spent = _LADDER_SECONDS * depth**2, 0.0
        for rung in itertools.count():
            climbing = [
                (ladder, costs)
                for ladder, costs in climbing
                if rung < len(ladder.rungs)
                and _next_cost(ladder, costs) <= _RUNG_SECONDS * depth**2
            ]
            if not climbing:
                return
            for ladder, costs in sorted(climbing, key=lambda entry: _next_cost(*entry)):
                is_cheap = _next_cost(ladder, costs) < _RUNG_SECONDS / 10
                recipe, start = ladder.rungs[rung], time.thread_time()
                ran = (is_cheap or spent < allowance) and self._try(recipe)
                cost = time.thread_time() - start
                if (
                    ran
                    and rung in (1, 3)
                    and cost < _RUNG_SECONDS / 20
                    and 1 in self._scope.orders
                    and self._differentiable(recipe.basis)
                ):
                    self._try(recipe.but(order=1))
                spent += time.thread_time() - start
                costs.append(cost if ran or recipe.order in self._scope.orders else math.inf)
                if not ran:
                    costs[-1] = math.inf
                elif recipe.sizes:
                    longest = self._ledger.report.longest
                    longest[ladder.name] = max(longest.get(ladder.name, 0), *recipe.sizes.values())

    def _is_over(self, families: frozenset[str], order: int) -> bool:
        """Say whether such an input could only show a known fault again, or must wait for ever."""
        if len(self._ledger.report.findings) >= _MOST_FINDINGS:
            return True
        if time.perf_counter() > self._deadline:
            self._ledger.leave_out(
                "the remaining inputs", f"the limit of {self._scope.seconds:g} seconds was reached"
            )
            return True
        return any(order >= known and families >= cause for known, cause in self._causes)

    def _try(self, recipe: Recipe, always: bool = False) -> bool:
        """Examine one input, and return whether it ran and was sound."""
        scope, families = self._scope, recipe.families
        if recipe.order not in scope.orders or not (
            recipe.cotangent_layout or families <= set(scope.families)
        ):
            return False
        if self._is_over(families, recipe.order) and not (
            always and not self._ledger.report.findings
        ):
            return False
        try:
            symptom = self._examiner.examine(recipe)
        except Invalid:
            return False
        self._ledger.report.inputs.update(families or ["samples"])
        if symptom:
            self._record(recipe.but(order=symptom.order), symptom)
        return symptom is None

    def _record(self, recipe: Recipe, symptom: Symptom) -> None:
        ledger = self._ledger
        # What is run for the sake of shrinking is not part of the report.
        examiner = self._examiner.aside(Ledger(Report(""), ledger.muted, ledger.slots))

        def reproduces(candidate: Recipe, call: Call | None = None) -> Symptom | None:
            try:
                found = examiner.examine(candidate, call)
            except Invalid:
                return None
            return (
                found
                if found and (found.check, found.order) == (symptom.check, symptom.order)
                else None
            )

        shrinker = Shrinker(recipe, symptom, reproduces, _SHRINK_SECONDS)
        cause = shrinker.find_cause()
        if self._scope.depth:
            shrinker.minimise()
        recipe, symptom, call = shrinker.recipe, shrinker.symptom, shrinker.recipe.build()
        if any(x.values.numel() > reproduction.MOST_LITERALS for _, x in call.operands()):
            for period in reproduction.PERIODS:
                if found := reproduces(recipe, shorter := reproduction.repeating(call, period)):
                    call, symptom = shorter, found
                    break
        ledger.report.findings.append(self._finding(cause, symptom, call))
        if symptom.check in _SIDE_CHECKS:
            ledger.muted.add(symptom.check)
        else:
            self._causes.append((symptom.order, cause.families))

    def _finding(self, cause: Recipe, symptom: Symptom, call: Call) -> Finding:
        subject = cause.basis.subject
        options = ["ref=ref"] * (subject.ref is not None) + ["depth=0"]
        options += [f"mutates={sorted(subject.mutates)}"] * bool(subject.mutates)
        options += [f"slack={self._scope.slack}"] * (self._scope.slack != 1)
        code = reproduction.source(call, ", ".join(options))
        args, kwargs = call.arguments(
            [Placed(x).tensor if type(x) is Operand else x for x in call.leaves]
        )
        return Finding(symptom.check, str(cause), str(call), symptom.text, code, args, kwargs)


def _rounds(by_dtype: Sequence[Sequence[Basis]], depth: int) -> Iterator[Basis]:
    """Pair dtypes with samples, so that each dtype has a turn, and so has each kind of sample."""
    ranked = [_most_telling(bases) for bases in by_dtype if bases]
    ranked = [bases for bases in ranked if bases]
    turns = max(len(ranked), min(len(ranked[0]), 3)) if ranked else 0
    for turn in range(turns * depth):
        bases = ranked[turn % len(ranked)]
        yield bases[(turn + turn // turns * (len(bases) == turns)) % len(bases)]


def _most_telling(bases: Sequence[Basis]) -> list[Basis]:
    """Order the samples that have something to vary: a first of each rank and form, richest first."""
    usable = [
        b for b in bases if b.output_dtypes and all(x.values.numel() for _, x in b.call.operands())
    ]
    usable.sort(key=lambda basis: -sum(size > 1 for size in basis.sizes.values()))
    firsts = {(basis.call.names, basis.rank): basis for basis in reversed(usable)}.values()
    return sorted(usable, key=lambda basis: basis not in firsts)


def _next_cost(ladder: ladders.Ladder, costs: Sequence[float]) -> float:
    """Predict the next rung from the last two. It is four times as long, and may be quadratic."""
    last, before = costs[-1], costs[-2] if len(costs) > 2 else math.inf
    if ladder.must_stay_flat:
        return last if len(costs) < 3 or last < 2 * costs[1] + 2e-3 else math.inf
    return last * max(4, last / max(before, 1e-6))
