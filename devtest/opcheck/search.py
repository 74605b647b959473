"""``check_op`` and its search: which inputs are checked, in what order, and when to stop."""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devtest._base import settings
from devtest._base.running_test import untracked_samples
from devtest._compat.torch_state import float32_accumulation
from devtest.devices.registry import active_types
from devtest.errors import UsageError
from devtest.opcheck.call import OpCall
from devtest.opcheck.checks.checker import InputChecker
from devtest.opcheck.device_faults import FaultMonitor, FaultyCall
from devtest.opcheck.findings import (
    PASS_NAMES,
    CheckFailure,
    CheckKind,
    OpCheckError,
    OpReportBuilder,
    Report,
)
from devtest.opcheck.inputs import plan
from devtest.opcheck.inputs.derived import BaseSample, DerivedInput, Variation
from devtest.opcheck.operator import InvalidInput, OpUnderTest
from devtest.opcheck.samples import (
    CallsByDtype,
    Samples,
    base_samples,
    collect_calls,
    infer_behaviour,
)
from devtest.opcheck.shrink import make_finding, shrink_to_finding
from devtest.opcheck.size_sweep import SizeSweep, plan_series
from devtest.opinfo.calls import summarize_error
from devtest.opinfo.info import Function
from devtest.opinfo.torch_adapter import as_opinfo
from devtest.sim.triton import hooks as triton_hooks
from devtest.tensors.dtype_sets import dtype_name
from devtest.torch_names.decorators import freeze_rng_state, tf32_off

__unittest = __tracebackhide__ = True

_MAX_FINDINGS = 4
_TYPICAL_SEARCH_SECONDS = 1.5
_REPORTED_ONCE = (CheckKind.FAKE, CheckKind.MUTATION, CheckKind.ALIASING, CheckKind.OVERRUN)
"""A check of these kinds is turned off after its first failure. It would go on to fail on almost
every input, and hide all other bugs."""


def check_op(
    op: Any,
    samples: Samples | None = None,
    *,
    ref: Function | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    device: str | torch.device = "cpu",
    valid: Function | None = None,
    mutates: Collection[str] = (),
    derivatives: int = 2,
    depth: int = 1,
    seconds: float | None = None,
    slack: float = 1.0,
) -> Report:
    """Search for inputs on which an operator is wrong, starting from a few ordinary samples.

    It derives inputs with other sizes, memory layouts, values and arguments. On each it checks the
    values, the derivatives, the use of memory, and the fake kernel of any custom operator. A
    failing input is shrunk, and reported with code that reproduces it.

    Args:
        op: A function, a module, an ``autograd.Function``, a ``torch.library`` operator, or an
            ``OpInfo``, which supplies its own samples, dtypes, reference and domain.
        samples: A list of tuples of positional arguments or of ``SampleInput`` objects, or a
            function of ``(device, dtype)`` that returns one. Sizes that are equal in a sample may
            be changed together, so give unrelated dims different sizes.
        ref: The same function on NumPy arrays, with floats widened to float64. It must raise on
            invalid input, and may return None for an output that it does not know. Without it, the
            reference is the result of ``op`` itself on contiguous float64 tensors.
        dtypes: The dtypes that ``op`` must support. By default a list of samples is used as it is,
            and a function is called with float32, float16 and bfloat16, of which ``op`` may refuse
            some.
        device: The device that is passed to a ``samples`` function. The tensors of a list are moved
            to it, unless it is the default.
        valid: A function of the arguments, with their tensors on the CPU, that returns whether they
            are in the operator's domain. No other derived input is passed to ``op``.
        mutates: The names of the arguments that ``op`` is meant to write to. Their new values count
            as outputs. They are inferred from a schema, from a name such as ``out`` or ``add_``,
            and for an operator that returns nothing.
        derivatives: How many derivatives to check: 0, 1 or 2.
        depth: How far to search. 0 checks only the samples. 2 and more derive more inputs than 1,
            and much larger ones.
        seconds: The time after which no more inputs are derived. The default is 60 times ``depth``.
        slack: A factor on the allowed rounding error, for a kernel that approximates on purpose.

    Returns:
        A ``Report`` of what was checked, and of what was not and why.

    Raises:
        OpCheckError: If there is a finding, or if every output was empty or NaN. It is an
            ``AssertionError``, and its ``report`` holds the findings.
        UsageError: If there are no samples, ``ref`` fails on one, ``valid`` accepts none, or ``op``
            draws random numbers.

    Example:
        This sum ignores the elements after the last full block of eight. The samples do not show
        that, but a derived input does:

        >>> import torch
        >>> from devtest import OpCheckError, check_op
        >>> def row_sum(x):
        ...     return x[..., : x.shape[-1] // 8 * 8].sum(-1)
        >>> samples = [(torch.arange(64.0).view(4, 16),), (torch.arange(96.0).view(3, 32),)]
        >>> try:
        ...     check_op(row_sum, samples, ref=lambda x: x.sum(-1))
        ... except OpCheckError as error:
        ...     (finding,) = error.report.findings
        >>> finding.cause
        'sample 0 in float32, with other sizes'
        >>> finding.input
        'x float32 (1, 1)'
    """
    if derivatives not in (0, 1, 2) or not (isinstance(depth, int) and depth >= 0 and slack > 0):
        raise UsageError(
            "check_op needs `derivatives` to be 0, 1 or 2, `depth` to be an int of at least 0, "
            f"and `slack` to be positive. They are {derivatives!r}, {depth!r} and {slack!r}."
        )
    triton_hooks.extend_interpreter()
    if hasattr(op, "sample_inputs_func"):
        op = as_opinfo(op)
        samples = op.sample_inputs if samples is None else samples
        dtypes = op.supported_dtypes(device) if dtypes is None else dtypes
    tested = OpUnderTest.of(op, ref, valid)
    written = {*tested.mutates, *([mutates] if isinstance(mutates, str) else mutates)}
    tested = dataclasses.replace(tested, mutates=written)
    is_partly_differentiable = tested.verify or tested.gradcheck_wrapper
    orders = range(1 if is_partly_differentiable else derivatives + 1)
    seconds = 60.0 * max(depth, 1) if seconds is None else seconds
    config = SearchConfig(depth, slack, seconds, orders)
    report = run_search(tested, samples, dtypes, str(device), config)
    if not (report.checked[CheckKind.VALUES] or report.checked[CheckKind.SECOND_CALL]):
        report.not_checked["anything"] = "every output was empty or NaN, so nothing was compared"
        raise OpCheckError(report)
    if is_partly_differentiable and derivatives:
        report.not_checked["derivatives"] = "only part of its result is differentiable: use OpSuite"
    if isinstance(op, torch.nn.Module) and any(x.requires_grad for x in op.parameters()):
        report.not_checked["the gradients of its parameters"] = "they are not among its arguments"
    return report


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """Which parts of the search to run. See ``check_op`` for depth, slack and seconds."""

    depth: int
    slack: float
    seconds: float = math.inf
    derivative_orders: Collection[int] = (0,)
    """0 for the forward pass, and 1 and 2 for the derivatives."""
    variations: Sequence[Variation] = tuple(Variation)
    includes_samples: bool = True
    """Whether the samples themselves are checked, and not only the inputs derived from them."""
    is_thorough: bool = True
    """Whether more samples are varied, and the first ``depth`` of them get a thorough plan."""
    sample_offset: int = 0
    """Shifts which sample comes first, so that searches in several dtypes use different ones."""
    sweep_fraction: float | None = None
    """The fraction of the usual budget that the size sweep gets. It is counted in elements, so that
    it is the same on every machine. None gives the whole budget, counted in CPU time."""
    is_expected: Callable[[DerivedInput, CheckFailure], bool] = lambda derived, failure: False
    """Returns whether a failure is a known bug, so that it is not a finding."""

    @property
    def samples_to_vary(self) -> int:
        """The number of samples from which inputs are derived, at depth 1."""
        return 3 if self.is_thorough else 1


def run_search(
    op: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    config: SearchConfig,
) -> Report:
    """Run the search, seeded and with warnings off, and raise ``OpCheckError`` on any finding."""
    builder, monitor = OpReportBuilder(Report(op.name)), FaultMonitor()
    op = dataclasses.replace(op, monitor=monitor)
    search = _InputSearch(builder, config, monitor)
    try:
        with monitor.watching(), _search_settings():
            by_dtype = collect_calls(op, samples, dtypes, device, builder)
            op = _prepared(op, by_dtype, config)
            search.run([list(base_samples(op, calls, dtype)) for dtype, calls in by_dtype.items()])
    except FaultyCall as fault:
        search.record_fault(op, fault)
    if op.may_alias:
        builder.note_unchecked(CheckKind.ALIASING, "it may return a view of its input")
    if op.ref is None and op.verify is None:
        reason = f"there is none, so its own {dtype_name(op.widest)} result was used"
        builder.note_unchecked("the reference", reason)
    if builder.report.findings:
        raise OpCheckError(builder.report)
    return builder.report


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


def _prepared(op: OpUnderTest, by_dtype: CallsByDtype, config: SearchConfig) -> OpUnderTest:
    """Return the operator with what its samples show, after checking that one of them is valid."""
    all_calls = [*itertools.chain(*by_dtype.values())]
    if config.depth and not any(map(op.in_domain, all_calls)):
        raise UsageError(
            f"No sample of {op.name} is valid, so no input could be derived. valid() gets the "
            "sample's arguments, tensors included, and must return one bool without raising."
        )
    if 0 not in config.derivative_orders:
        op = op.for_derivatives(all_calls)
    return infer_behaviour(op, by_dtype.get(torch.float64) or next(iter(by_dtype.values())))


class _InputSearch:
    """Checks every sample, then inputs derived from a few of them, then ever larger inputs."""

    def __init__(
        self, builder: OpReportBuilder, config: SearchConfig, monitor: FaultMonitor
    ) -> None:
        self._monitor = monitor
        self._activity = "a sample"
        """What the operator is being run on, as the cause of a device fault."""
        self._builder, self._config, self._seed = builder, config, settings.run_config().seed
        self._checker = InputChecker(builder, config.slack)
        self._deadline = time.perf_counter() + config.seconds
        self._causes: list[tuple[int, frozenset[Variation]]] = []
        """For each bug found, the order of the derivative and the variations that trigger it."""

    def run(self, by_dtype: Sequence[Sequence[BaseSample]]) -> None:
        config, start = self._config, time.thread_time()
        if config.includes_samples:
            for order in config.derivative_orders:
                for sample in itertools.chain(*by_dtype):
                    self._check_sample(sample, order)

        chosen = list(_samples_to_vary(by_dtype, config))
        for number, sample in enumerate(chosen):
            if self._should_derive_from(sample):
                thorough = config.is_thorough and number < config.depth
                planner = plan.InputPlanner(sample, self._seed + number, thorough)
                for derived in _with_derivatives(planner.derive(config.variations), thorough):
                    self._check(derived)

        order = min(config.derivative_orders)
        if chosen and order < 2 and self._should_derive_from(chosen[0]):
            if config.sweep_fraction is None:  # A slow operator gets more time.
                slowness = (time.thread_time() - start) / _TYPICAL_SEARCH_SECONDS
                sweep = SizeSweep(self._check, max(config.depth**2, min(slowness, 5)))
            else:
                scale = config.sweep_fraction * config.depth**4
                sweep = SizeSweep(self._check, scale, lambda: self._builder.work)
            series = plan_series(chosen, config.variations, config.depth)
            self._builder.report.longest = sweep.run(series, order)

    def _check_sample(self, sample: BaseSample, order: int) -> None:
        """Check a sample as it was given, and its gradient for several forms of cotangent."""
        given = DerivedInput(sample, order=order, seed=self._seed)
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
        if sample.number < self._config.samples_to_vary:
            for derived in plan.backward_variants(given):
                self._check(derived)

    def _check(self, derived: DerivedInput) -> bool:
        """Check one input, and return whether it ran and passed."""
        if derived.order not in self._config.derivative_orders:
            return False
        if not self._is_worth_checking(derived, obeys_deadline=bool(derived.variations)):
            return False
        if derived.order and not derived.sample.differentiable:
            return False
        try:
            with self._blaming_faults_on(derived):
                failure = self._checker.check(derived)
        except InvalidInput:
            return False
        self._builder.report.inputs.update(sorted(map(str, derived.variations)) or ["samples"])
        if failure and not self._config.is_expected(derived, failure):
            self._record(derived.replace(order=failure.order), failure)
        return failure is None

    @contextlib.contextmanager
    def _blaming_faults_on(self, activity: object) -> Iterator[None]:
        """Check the devices after the block. If one has failed, nothing in the block counts."""
        report = self._builder.report
        before = report.checked.copy(), report.not_checked.copy()
        self._monitor.raise_if_faulted()
        try:
            with self._monitor.watching():
                yield
        except FaultyCall:
            report.checked, report.not_checked = before
            self._activity = str(activity)
            raise

    def record_fault(self, op: OpUnderTest, fault: FaultyCall) -> None:
        """Report the call that left a device unusable, and that the search ended there."""
        text = (
            f"{PASS_NAMES[fault.order]} leaves {fault.device_type} unusable: "
            f"{summarize_error(fault.error)}\nThe input could not be shrunk. If it is not a valid "
            "one, make `valid` reject it."
        )
        failure = CheckFailure(CheckKind.DEVICE_FAULT, text, fault.order)
        self._add_unshrunk(op, fault.call, failure, self._activity)
        reason = f"{fault.device_type} is unusable in this process after the device fault"
        self._builder.report.not_checked["the remaining inputs"] = reason

    def _add_unshrunk(
        self, op: OpUnderTest, call: OpCall, failure: CheckFailure, cause: str
    ) -> None:
        finding = make_finding(op, call, failure, cause, self._config.slack, on_cpu=True)
        self._builder.report.findings.append(finding)

    def _should_derive_from(self, sample: BaseSample) -> bool:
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

    def _record(self, derived: DerivedInput, failure: CheckFailure) -> None:
        shrinks_sizes = self._config.depth > 0
        try:
            with self._blaming_faults_on("an attempt to shrink the previous finding"):
                finding, cause = shrink_to_finding(derived, failure, self._checker, shrinks_sizes)
        except FaultyCall:
            self._add_unshrunk(derived.sample.op, derived.build(), failure, str(derived))
            raise
        findings, check = self._builder.report.findings, failure.check
        # Memory that is never written shows under many variations, but is a single bug.
        if not (check is CheckKind.UNWRITTEN and any(each.check is check for each in findings)):
            findings.append(finding)
        if check in _REPORTED_ONCE:
            self._builder.disabled.add(check)
        else:
            self._causes.append((failure.order, cause.variations))


def _with_derivatives(inputs: Iterable[DerivedInput], thorough: bool) -> Iterator[DerivedInput]:
    """Yield each input. Yield only some again with a derivative, since that costs many calls."""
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
        # On extreme values, even a correct second derivative overflows or loses precision.
        is_extreme = values and (values.is_badly_scaled or sample.dtype.itemsize < 4)
        if thorough and number % 8 == 0 and not (derived.layout or is_extreme):
            yield derived.replace(order=2)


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
