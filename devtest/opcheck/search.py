"""The search: which inputs are checked, in what order, and when to stop."""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import torch

from devtest._base import call_journal, settings
from devtest._base.call_journal import ProcessCrash
from devtest._base.running_test import untracked_samples
from devtest._compat.torch_state import float32_accumulation
from devtest.devices.registry import active_types
from devtest.opcheck import large_samples, omissions, work
from devtest.opcheck.call import OpCall
from devtest.opcheck.checker import InputChecker
from devtest.opcheck.crashes import crash_failure
from devtest.opcheck.evidence import CUT_SHORT
from devtest.opcheck.findings import (
    DEVICE_FAULT,
    PASS_NAMES,
    VALUE_CHECKS,
    CheckFailure,
    Finding,
    OpCheckError,
    OpReportBuilder,
    Report,
)
from devtest.opcheck.inputs import plan
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import DerivedInput, Variation
from devtest.opcheck.monitor import CallMonitor, DeviceFaultFound, MonitoredCall
from devtest.opcheck.operator import InvalidInput, OpUnderTest, ReferenceRaised
from devtest.opcheck.recorder import FindingRecorder
from devtest.opcheck.samples import Samples, base_samples, prepare
from devtest.opcheck.size_sweep import SizeSweep, plan_series
from devtest.opinfo.calls import summarize_error
from devtest.torch_names.decorators import freeze_rng_state, tf32_off

__unittest = __tracebackhide__ = True

# In the unit of `work`, at depth 1. Only an expensive operator reaches these.
_FORWARD_WORK = 3.2e7
_DERIVATIVE_WORK = 2.8e7
_MIN_INTERPRETED_EXPENSE, _MAX_EXPENSE = 3.0, 5.0


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """Which parts of the search to run. See ``check_op`` for depth, slack and seconds."""

    depth: int
    slack: float
    seconds: float = math.inf
    derivative_orders: Collection[int] = (0,)
    """0 for the forward pass, and 1 and 2 for the derivatives."""
    requires_second_derivative: bool = False
    """Whether it is checked even if the backward was not written to be differentiated."""
    variations: Sequence[Variation] = tuple(Variation)
    includes_samples: bool = True
    """Whether the samples themselves are checked, and not only the inputs derived from them."""
    max_samples: int | None = None
    """How many samples of each dtype are used. A module's with random parameters come first."""
    varies_cotangents: bool = True
    """Whether the gradients of the first samples are checked for several forms of cotangent."""
    is_thorough: bool = True
    """Whether more samples are varied, and the first ``depth`` of them get a thorough plan."""
    sample_offset: int = 0
    """Shifts which sample comes first, so that searches in several dtypes use different ones."""
    sweep_fraction: float | None = None
    """The fraction of the usual budget that the size sweep gets. None suits it to the operator."""
    is_expected: Callable[[DerivedInput, CheckFailure], bool] = lambda derived, failure: False
    """Returns whether a failure is a declared defect, which is neither shrunk nor reported."""
    is_accepted: Callable[[Finding], bool] = lambda finding: False
    reference_names: Sequence[str] = ()
    """The keyword by which the user has passed a reference, for a reproduction to repeat."""
    is_opinfo: bool = True

    @property
    def samples_to_vary(self) -> int:
        """The number of samples from which inputs are derived, at depth 1."""
        return 3 if self.is_thorough else 1


class Search:
    """Checks every sample, then ever larger inputs, then other changes to a few of the samples."""

    def __init__(self, op: OpUnderTest, config: SearchConfig) -> None:
        self.builder = OpReportBuilder(Report(op.name))
        self.samples: list[BaseSample] = []
        self._monitor = CallMonitor(op.name)
        self._op, self._config = op.replace(monitor=self._monitor), config
        self._seed, self._deadline = settings.run_config().seed, time.monotonic() + config.seconds
        checks_forward = 0 in config.derivative_orders
        self._checker = InputChecker(
            self.builder, config.slack, checks_forward, config.requires_second_derivative
        )
        self._recorder = FindingRecorder(
            self._checker,
            config.depth > 0,
            config.is_accepted,
            config.reference_names,
            config.is_opinfo,
        )

    def run(
        self, samples: Samples | None, dtypes: Iterable[torch.dtype] | None, device: str
    ) -> Report:
        """Run the search, seeded and with warnings off, and raise ``OpCheckError`` on a finding."""
        config, monitor = self._config, self._monitor
        call_journal.begin_search()
        try:
            with (
                call_journal.naming_crashes(),
                monitor.launches.intercepting(),
                monitor.watching(),
                _search_settings(),
            ):
                derives, has_forward = config.depth > 0, 0 in config.derivative_orders
                self._op, by_dtype = prepare(
                    self._op, samples, dtypes, device, self.builder, derives, has_forward
                )
                by_dtype = [each[: config.max_samples] for each in by_dtype]
                self.samples = [*itertools.chain(*by_dtype)]
                self._search(by_dtype)
        except DeviceFaultFound as fault:
            self._record_fault(fault)
        except ProcessCrash:  # A sample has ended an earlier worker, so nothing can be derived.
            self.builder.note_unchecked(CUT_SHORT, "a sample crashes")
        self._record_crash_of_probe()
        omissions.note_assumptions(self.builder, self._op)
        if self.builder.report.findings:
            raise OpCheckError(self.builder.report)
        return self.builder.report

    def _search(self, by_dtype: Sequence[Sequence[BaseSample]]) -> None:
        config = self._config
        self._recorder.leading_dtype = self.samples[0].dtype
        if config.includes_samples:
            for order, sample in itertools.product(config.derivative_orders, self.samples):
                self._check_sample(sample, order)
            for order, sample in itertools.product(config.derivative_orders, self.samples):
                if sample.original and order < 2 and (sample.differentiable or not order):
                    self._check_original(sample, sample.original, order)
        first_order = min(config.derivative_orders)
        chosen = [
            sample
            for sample in _samples_to_vary(by_dtype, config)
            if self._is_worth_checking(DerivedInput(sample, first_order), obeys_deadline=True)
        ]
        if not chosen:
            return
        omissions.note_constraints(self.builder, chosen[0])
        if first_order < 2:
            self._sweep(chosen, first_order)
        planned: list[DerivedInput] = []
        for number, sample in enumerate(chosen):
            thorough = config.is_thorough and number < config.depth
            planner = plan.InputPlanner(sample, self._seed + number, thorough)
            planned += plan.with_derivatives(planner.derive(config.variations), thorough)
        self._check_planned(planned)

    def _sweep(self, chosen: Sequence[BaseSample], order: int) -> None:
        config, first = self._config, chosen[0]
        series = plan_series(chosen, config.variations, config.depth)
        if config.sweep_fraction is not None:
            scale = config.sweep_fraction * config.depth**4
            SizeSweep(self._check, self.builder, scale).run(series, order, has_priorities=False)
            return
        # An expensive operator gets more, since it needs the same lengths to show its bugs.
        expense = (first.work_per_call + first.interpreted_work) / (2 * work.PER_CALL)
        least = _MIN_INTERPRETED_EXPENSE if first.interpreted_work else 1
        scale = config.depth**2 * min(max(expense, least), _MAX_EXPENSE)
        SizeSweep(self._check, self.builder, scale).run(series, order, has_priorities=True)

    def _check_planned(self, planned: Sequence[DerivedInput]) -> None:
        """Check the inputs. If that would exceed the budget, leave out some of each kind."""
        depth, skipped = self._config.depth, 0
        forward, derivatives = (
            work.Pace(each * depth**2, len(planned)) for each in (_FORWARD_WORK, _DERIVATIVE_WORK)
        )
        for position, derived in enumerate(planned):
            # Decoding a single token often has code of its own, and costs little to check.
            is_exempt = 1 in derived.sizes.values() and derived.sample is planned[0].sample
            if not (is_exempt or derivatives.allows(position)):
                derived = derived.replace(order=0)
            pace, before = derivatives if derived.order else forward, self.builder.work
            if is_exempt or pace.allows(position):
                self._check(derived)
                pace.spent += self.builder.work - before
            else:
                skipped += 1
        if skipped:
            reason = "the operator is expensive, and a greater `depth` has a larger budget"
            self.builder.note_unchecked(f"{skipped} of {len(planned)} planned inputs", reason)

    def _check_sample(self, sample: BaseSample, order: int) -> None:
        """Check a sample as it was given, and its gradient for several forms of cotangent."""
        given = DerivedInput(sample, order=order, seed=self._seed)
        if not self._is_worth_checking(given, obeys_deadline=False):
            return
        if order == 1:
            omissions.note_missing_gradients(self.builder, sample)
        if order and not (sample.differentiable or sample.given_no_gradient):
            return
        self._check(given)
        is_varied = sample.number < self._config.samples_to_vary and not sample.is_huge
        is_varied &= not sample.interpreted_work or sample.dtype is self.samples[0].dtype
        if order == 1 and sample.differentiable and is_varied and self._config.varies_cotangents:
            for derived in plan.backward_variants(given):
                self._check(derived)

    def _check_original(self, sample: BaseSample, call: OpCall, order: int) -> None:
        """Check a large sample itself. The ordinary check of it takes far more memory."""
        if not self._is_worth_checking(DerivedInput(sample, order), obeys_deadline=False):
            return
        if large_samples.passes_cheaply(sample, call, order, self._config.slack):
            self.builder.report.checked[VALUE_CHECKS[order]] += 1
            return
        (large,) = base_samples(sample.op, [call], sample.dtype)
        self._check(
            DerivedInput(dataclasses.replace(large, number=sample.number), order, self._seed)
        )

    def _has_second_derivative(self, sample: BaseSample) -> bool:
        if self._config.requires_second_derivative:
            return True
        if sample.is_huge:
            return False
        if reason := sample.why_differentiable_once:
            self.builder.note_unchecked(VALUE_CHECKS[2], reason)
        return not reason

    def _check(self, derived: DerivedInput) -> bool:
        """Check one input, and return whether it ran and passed."""
        # Each check of a derivative includes the forward pass, which can still be checked alone.
        is_only_for_derivatives = not derived.variations or derived.changes_cotangent
        lowest = derived.order if is_only_for_derivatives else 0
        for order in range(derived.order, lowest - 1, -1):
            if self._should_run(candidate := derived.replace(order=order)):
                return self._run(candidate)
        return False

    def _should_run(self, derived: DerivedInput) -> bool:
        order, sample, is_derived = derived.order, derived.sample, bool(derived.variations)
        if order not in self._config.derivative_orders:
            return False
        if not self._is_worth_checking(derived, obeys_deadline=is_derived):
            return False
        if order and is_derived and not sample.differentiable:
            return False
        return order < 2 or self._has_second_derivative(sample)

    def _run(self, derived: DerivedInput) -> bool:
        report = self.builder.report
        before = report.checked.copy(), report.not_checked.copy()
        try:
            with self._monitor.watching(str(derived) if derived.variations else ""):
                failure = self._checker.check(derived)
        except InvalidInput as error:
            if isinstance(error, ReferenceRaised):
                omissions.note_rejection(self.builder, derived, error)
            return False
        except DeviceFaultFound:  # Nothing about this input counts as checked.
            report.checked, report.not_checked = before
            raise
        report.inputs.update(sorted(map(str, derived.variations)) or ["samples"])
        if failure is None:
            return True
        if not self._config.is_expected(derived, failure):
            self._recorder.record(derived.replace(order=failure.order), failure)
            if failure.only_once:  # That check is now off, and the others have yet to run.
                return self._run(derived)
        return False

    def _is_worth_checking(self, derived: DerivedInput, obeys_deadline: bool) -> bool:
        """Return False if the search is over, or the input would only show a known bug again."""
        if obeys_deadline and time.monotonic() >= self._deadline:
            reason = f"the limit of {self._config.seconds:g} seconds was reached"
            self.builder.note_unchecked(CUT_SHORT, reason)
            return False
        return not self._recorder.would_repeat(derived)

    # Calls that end the process or break a device

    def _record_fault(self, fault: DeviceFaultFound) -> None:
        """Report the call that left a device unusable. Another worker goes on, if there is one."""
        effect = f"{fault.device_type} unusable: {summarize_error(fault.error)}"
        call_journal.abandon_process(f"was left with {effect}")
        order = fault.culprit.order
        text = (
            f"{PASS_NAMES[order]} leaves {effect}\nThe input could not be shrunk. If it is not a "
            "valid one, make `valid` reject it."
        )
        self._record_unshrunk(fault.culprit, CheckFailure(DEVICE_FAULT, text, order))
        reason = f"{fault.device_type} is unusable in this process after the device fault"
        self.builder.report.not_checked[CUT_SHORT] = reason

    def _record_crash_of_probe(self) -> None:
        """Report a crash in a call that was made only to learn about the operator."""
        if not self._monitor.crashes or self._recorder.has_fatal_finding:
            return
        culprit, crash = self._monitor.crashes[0]
        dtypes = {dtype for sample in self.samples for dtype in sample.call.tensor_dtypes()}
        if not dtypes or dtypes.issuperset(culprit.call.tensor_dtypes()):
            self._record_unshrunk(culprit, crash_failure(crash, culprit.order))
        else:
            reason = f"on {culprit.call}, the process {str(crash).splitlines()[0]}"
            self.builder.note_unchecked("a wider dtype than the samples have", reason, warns=True)

    def _record_unshrunk(self, culprit: MonitoredCall, failure: CheckFailure) -> None:
        cause = culprit.cause or "a sample, or an input that is close to one"
        self._recorder.record_unshrunk(self._op, culprit.call, failure, cause)


@contextlib.contextmanager
def _search_settings() -> Iterator[None]:
    """Seed the search, turn warnings off, and give it the precision that its tolerances assume."""
    with (
        untracked_samples(),
        freeze_rng_state(),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        tf32_off(),
        float32_accumulation(),
        torch.inference_mode(False),
        contextlib.ExitStack() as stack,
    ):
        for device_type in active_types():
            stack.enter_context(device_type.recoverable_errors())
        torch.manual_seed(settings.run_config().seed)
        yield


def _samples_to_vary(
    by_dtype: Sequence[Sequence[BaseSample]], config: SearchConfig
) -> Iterator[BaseSample]:
    """Choose the samples to derive inputs from, covering each dtype and each kind of sample."""
    if not config.depth:
        return
    if [*config.variations] == [Variation.ARGUMENTS]:
        by_dtype = [[*filter(plan.has_arguments, samples)] for samples in by_dtype]
    ranked = [found for samples in by_dtype if (found := _by_usefulness(samples))]
    count = max(len(ranked), min(len(ranked[0]), config.samples_to_vary)) if ranked else 0
    # Each turn takes the next dtype and the next sample. With two dtypes, that is sample 0 of the
    # first, sample 1 of the second, sample 2 of the first. Each level starts one sample later.
    for level, turn in itertools.product(range(config.depth), range(count)):
        samples = ranked[turn % len(ranked)]
        shift = config.sample_offset % min(len(samples), 3)
        yield samples[(turn + level + shift) % len(samples)]


def _by_usefulness(samples: Sequence[BaseSample]) -> list[BaseSample]:
    """Sort the samples that have something to vary.

    One sample of each rank and set of arguments comes first, and then the rest. Within each of
    those two groups, samples with more sizes above 1 come first.
    """
    usable = [s for s in samples if s.outputs and all(shape.numel() for shape in s.call.shapes())]
    usable = [sample for sample in usable if sample.call.longest_dim() > 1] or usable
    usable.sort(key=lambda sample: -sum(size > 1 for size in sample.sizes.values()))
    kinds = [(sample.call.names, sample.call.rank()) for sample in usable]
    firsts = [usable[kinds.index(kind)] for kind in kinds]
    return sorted(usable, key=lambda sample: sample not in firsts)
