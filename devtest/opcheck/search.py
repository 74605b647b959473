"""The search: which inputs are checked, in what order, and when to stop."""

import dataclasses
import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from devtest.opcheck import size_sweep
from devtest.opcheck.checks.checker import InputChecker
from devtest.opcheck.findings import (
    DISABLED_AFTER_FAILURE,
    CheckFailure,
    CheckKind,
    OpReportBuilder,
)
from devtest.opcheck.inputs import plan
from devtest.opcheck.inputs.derived import DerivedInput, SeedSample, Variation
from devtest.opcheck.known_failures import KnownFailures
from devtest.opcheck.memory import materialize
from devtest.opcheck.operator import InvalidInput
from devtest.opcheck.shrink import shrink_to_finding

_MAX_FINDINGS = 4


class SearchBudget(NamedTuple):
    """How much is spent on each dtype, at depth 1."""

    samples: int = 3
    """The number of samples from which inputs are derived."""
    is_thorough: bool = True
    """Whether the first of them gets the full plan."""
    sweep_fraction: float | None = None
    """The fraction of the usual budget that the size sweep gets. It is counted in elements, so that
    it is the same on every machine. None gives the whole budget, counted in CPU time."""
    rotation: int = 0
    """Shifts which sample comes first, so that searches in several dtypes use different ones."""


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """Which parts of the search to run. ``check_op`` describes the arguments that it shares."""

    depth: int
    slack: float
    seed: int
    seconds: float = math.inf
    orders: Collection[int] = (0,)
    """0 for the forward pass, and 1 and 2 for the derivatives."""
    variations: Sequence[Variation] = tuple(Variation)
    includes_samples: bool = True
    """Whether the samples themselves are checked, and not only the inputs derived from them."""
    budget: SearchBudget = dataclasses.field(default_factory=SearchBudget)


class InputSearch:
    """Checks every sample, then inputs derived from a few of them, then ever larger inputs."""

    def __init__(
        self, builder: OpReportBuilder, config: SearchConfig, known_failures: KnownFailures | None
    ) -> None:
        self._builder, self._config, self._known_failures = builder, config, known_failures
        self._checker = InputChecker(builder, config.slack)
        self._deadline = time.perf_counter() + config.seconds
        self._causes: list[tuple[int, frozenset[Variation]]] = []
        """For each bug found, the derivative that has it and the variations that it needs."""

    def run(self, by_dtype: Sequence[Sequence[SeedSample]]) -> None:
        config, start = self._config, time.thread_time()
        if config.includes_samples:
            for order, sample in itertools.product(config.orders, itertools.chain(*by_dtype)):
                self._check_sample(sample, order)

        chosen = list(_samples_to_vary(by_dtype, config))
        for number, sample in enumerate(chosen):
            if self._should_derive_from(sample):
                thorough = config.budget.is_thorough and number < config.depth
                inputs = plan.derive(sample, config.variations, config.seed + number, thorough)
                for derived in _with_derivatives(inputs, thorough):
                    self._check(derived)

        order = min(config.orders)
        if chosen and order < 2 and self._should_derive_from(chosen[0]):
            elapsed, fraction = time.thread_time() - start, config.budget.sweep_fraction
            budget = size_sweep.SweepBudget.of(config.depth, fraction, self._builder, elapsed)
            series = size_sweep.plan_series(chosen, config.variations, config.depth)
            self._builder.report.longest = size_sweep.sweep(series, self._check, order, budget)

    def _check_sample(self, sample: SeedSample, order: int) -> None:
        """Check a sample as it was given, and its gradient for several forms of cotangent."""
        given = DerivedInput(sample, order=order, seed=self._config.seed)
        self._check(given)
        if order != 1:
            return
        slots, refusals = sample.differentiable, sample.gradient_refusals
        for slot, reason in refusals.items():
            if reason:
                what = f"the gradient of {sample.call.names[slot]}" if slots else "derivatives"
                self._builder.note_unchecked(what, reason)
        if sample.outputs and not refusals:
            self._builder.note_unchecked("derivatives", "it has no floating input and output")
        if sample.number < self._config.budget.samples:
            for derived in plan.backward_variants(given):
                self._check(derived)

    def _check(self, derived: DerivedInput) -> bool:
        """Check one input, and return whether it ran and passed."""
        if derived.order not in self._config.orders:
            return False
        if not self._is_worth_checking(derived, obeys_deadline=bool(derived.variations)):
            return False
        if derived.order and not derived.sample.differentiable:
            return False
        try:
            failure = self._checker.check(derived)
        except InvalidInput:
            return False
        self._builder.report.inputs.update(sorted(map(str, derived.variations)) or ["samples"])
        if failure and not self._is_known(derived, failure):
            self._record(derived.replace(order=failure.order), failure)
        return failure is None

    def _should_derive_from(self, sample: SeedSample) -> bool:
        return self._is_worth_checking(DerivedInput(sample), obeys_deadline=True)

    def _is_worth_checking(self, derived: DerivedInput, obeys_deadline: bool) -> bool:
        """Return False if the search is over, or the input would only show a known bug again."""
        if len(self._builder.report.findings) >= _MAX_FINDINGS:
            return False
        if obeys_deadline and time.perf_counter() > self._deadline:
            reason = f"the limit of {self._config.seconds:g} seconds was reached"
            self._builder.note_unchecked("the remaining inputs", reason)
            return False
        return not any(
            derived.order >= order and derived.variations >= cause for order, cause in self._causes
        )

    def _is_known(self, derived: DerivedInput, failure: CheckFailure) -> bool:
        if not (self._known_failures and self._known_failures.defects):
            return False
        call = derived.build()
        text = f"{failure.check.capitalize()}: {derived}.\nInput: {call}\n{failure.text}"
        return self._known_failures.accept(text, materialize(call), failure.order)

    def _record(self, derived: DerivedInput, failure: CheckFailure) -> None:
        finding, cause = shrink_to_finding(derived, failure, self._checker, self._config.depth > 0)
        findings, check = self._builder.report.findings, failure.check
        # Memory that is never written shows under many variations, but is a single bug.
        if not (check is CheckKind.UNWRITTEN and any(each.check is check for each in findings)):
            findings.append(finding)
        if check in DISABLED_AFTER_FAILURE:
            self._builder.disabled.add(check)
        else:
            self._causes.append((failure.order, cause.variations))


def _with_derivatives(inputs: Iterable[DerivedInput], thorough: bool) -> Iterator[DerivedInput]:
    """Yield each input, and after some of them a check of a derivative, which costs many calls."""
    for number, planned in enumerate(inputs):
        derived = planned.replace(seed=planned.seed + number)
        yield derived
        values, sample = derived.values, derived.sample
        shares_a_tensor = derived.layout and derived.layout.shares_a_tensor
        if (values and values.is_non_finite) or derived.mixed_dtype or shares_a_tensor:
            continue
        changes_all = values and len(values.slots) == len(sample.call.inexact_slots())
        if changes_all or number % (2 if thorough else 6) == 0 or (thorough and derived.scalars):
            yield derived.replace(order=1)
        # Correct formulas for a second derivative overflow or cancel long before its value does.
        is_extreme = values and (values.is_badly_scaled or sample.dtype.itemsize < 4)
        if thorough and number % 8 == 0 and not (derived.layout or is_extreme):
            yield derived.replace(order=2)


def _samples_to_vary(
    by_dtype: Sequence[Sequence[SeedSample]], config: SearchConfig
) -> Iterator[SeedSample]:
    """Choose the samples to derive inputs from, covering each dtype and each kind of sample."""
    if not config.depth:
        return
    if [*config.variations] == [Variation.ARGUMENTS]:
        by_dtype = [[*filter(plan.has_arguments, samples)] for samples in by_dtype]
    ranked = [found for samples in by_dtype if (found := _by_usefulness(samples))]
    count = max(len(ranked), min(len(ranked[0]), config.budget.samples)) if ranked else 0
    for level, turn in itertools.product(range(config.depth), range(count)):
        samples = ranked[turn % len(ranked)]
        shift = config.budget.rotation % min(len(samples), 3)
        yield samples[(turn + level + shift) % len(samples)]


def _by_usefulness(samples: Sequence[SeedSample]) -> list[SeedSample]:
    """Sort the samples that have something to vary.

    One sample of each rank and set of arguments comes first. Otherwise, those with the most sizes
    above 1 do.
    """
    usable = [s for s in samples if s.outputs and all(shape.numel() for shape in s.call.shapes())]
    usable = [sample for sample in usable if sample.call.longest_dim() > 1] or usable
    usable.sort(key=lambda sample: -sum(size > 1 for size in sample.sizes.values()))
    firsts = {(s.call.names, s.call.rank()): s for s in reversed(usable)}.values()
    return sorted(usable, key=lambda sample: sample not in firsts)
