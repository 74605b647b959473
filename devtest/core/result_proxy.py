"""Deciding what is reported for a test.

``ResultProxy`` isolates one run of a test, and stands between it and the runner's result.
``ExpectationsRun`` applies the skips, expected failures and tolerances of a device's expectations
files, which ``devtest.expectations`` reads. It may run the test several times.
"""

import contextlib
import re
import sys
import unittest
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, SimpleNamespace, TracebackType
from typing import Any

import torch

from devtest._base import rerun_command, running_test, settings, simulation_state
from devtest._base.events import OUTCOMES, DeviceFaultNote, ExpectationUse, Outcome, RerunNote
from devtest._base.fileio import display_path
from devtest._base.running_test import RunningTest, SampleLog, ToleranceOverride
from devtest._base.simulation_errors import NeedsRealGpu
from devtest._compat.unittest_api import ExcInfo, is_pytest_item, method_name
from devtest.core import background, leaks
from devtest.core.generation.variants import variant_behind
from devtest.core.global_state import SavedState, set_rng_seed
from devtest.core.invoke import raise_in_test
from devtest.core.marks import device_type_of
from devtest.devices import faults
from devtest.devices.registry import expectation_tables
from devtest.errors import KnownFailure, UsageError, try_add_note
from devtest.expectations.file_format import SKIP, TOLERANCE, XFAIL
from devtest.expectations.table import (
    Expectation,
    ExpectationKey,
    TestIdentity,
    device_in_entries,
    path_suffixes,
    qualified_names,
)
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_SUCCESS: tuple[Outcome, tuple[Any, ...]] = ("passed", ())


class ResultProxy:
    """The ``TestResult`` that unittest reports to during one run of one test.

    Creating it seeds the test and saves the global state, and ``stopTest`` restores that state.
    A failure gets its notes and goes to the real result at once. Any other outcome waits until the
    last cleanup has run, because a device fault or a leak may still turn it into a failure.

    Args:
        test: The test that is about to run.
        result: The runner's result.
        expectations: The ``ExpectationsRun`` that this run is part of, if any. It then calls
            ``startTest`` and ``stopTest`` on ``result``, and chooses the final outcome.
        repeat: Whether this run was made only to confirm a leak.
    """

    def __init__(
        self, test: Any, result: Any, expectations: "ExpectationsRun | None", repeat: bool = False
    ) -> None:
        self._test, self._result, self._expectations = test, result, expectations
        self._stops_on_fault, self._caused_fault = test.stops_on_device_fault, False
        # An outcome, and the arguments for its method of the result.
        self._pending: tuple[Outcome, tuple[Any, ...]] | None = None
        # Only tests with child processes turn that flag off, and one process cannot repeat them.
        self._may_repeat = self._stops_on_fault and not repeat
        self._leak_check = leaks.start_check(test) if self._may_repeat else None
        self._suspected_leak: ExcInfo | None = None
        self._state = SavedState()
        self._outer, self._samples = RunningTest.current, SampleLog()
        RunningTest.current = self._outer.with_samples(self._samples)
        set_rng_seed()
        background.start_watching()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def startTest(self, test: unittest.TestCase) -> None:
        if not self._expectations:
            self._result.startTest(test)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._defer_pass("passed")

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._defer_pass("unexpected_success")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if test is self._test:
            self._pending = "skipped", (reason,)
        else:
            self._result.addSkip(test, reason)

    def addExpectedFailure(self, test: unittest.TestCase, info: ExcInfo) -> None:
        if isinstance(info[1], UsageError):
            self.addError(test, info)
        else:
            self._pending = "expected_failure", (info,)

    def addFailure(self, test: unittest.TestCase, info: ExcInfo) -> None:
        error = info[1]
        if self._skip_for_thread(error):
            return
        if isinstance(error, KnownFailure) and hasattr(self._result, "addExpectedFailure"):
            self.addExpectedFailure(test, info)
        elif isinstance(error, leaks.MemoryLeak) and self._may_repeat and not self._suspected_leak:
            self._suspected_leak = self._with_notes(info)
        else:
            self._relay(self._result.addFailure, test, self._with_notes(info))

    def addError(self, test: unittest.TestCase, info: ExcInfo) -> None:
        if info[0] is StopIteration and (reason := self._samples.reason_to_skip()):
            self._pending = "skipped", (reason,)  # The test called next(), and there was no sample.
        elif not self._skip_for_thread(info[1]):
            self._relay(self._result.addError, test, self._with_notes(info))

    @property
    def addSubTest(self) -> Callable[[Any, Any, ExcInfo | None], None]:
        """A property, so that it is absent if the real result lacks it: unittest checks that."""
        add = self._result.addSubTest
        return lambda test, sub, info: self._relay(add, test, sub, info and self._with_notes(info))

    def stopTest(self, test: unittest.TestCase) -> None:
        try:
            error = self._restore_process()
            if isinstance(error, NeedsRealGpu):  # From a thread.
                self._pending = self._pending and ("skipped", (str(error),))
            elif error:
                self._fail_after_test(error)
            elif self._suspected_leak or self._leak_check:
                self._confirm_leak()
            if self._suspected_leak:
                self._relay(self._result.addFailure, test, self._suspected_leak)
            elif self._pending and self._expectations:
                self._expectations.add_outcome(*self._pending)
            elif self._pending:
                outcome, arguments = self._pending
                getattr(self._result, OUTCOMES[outcome].result_method)(test, *arguments)
        finally:
            self._pending = self._suspected_leak = None
            if not self._expectations:
                self._result.stopTest(test)
        if self._caused_fault and self._stops_on_fault and hasattr(self._result, "stop"):
            self._result.stop()

    def _skip_for_thread(self, error: BaseException) -> bool:
        """Skip if a thread has needed a real GPU, since ``error`` may only follow from that."""
        if not isinstance(error, UsageError) and (skip := background.pending_skip()):
            self._pending = "skipped", (str(skip),)
            return True
        return False

    def _defer_pass(self, outcome: Outcome) -> None:
        """Hold a pass until ``stopTest``. Make it a skip if the test got none of its samples."""
        reason = self._samples.reason_to_skip()
        self._pending = ("skipped", (reason,)) if reason else (outcome, ())

    def _relay(self, add: Callable[..., object], *arguments: Any) -> None:
        """Call a method of the real result, unless an xfail entry expects the reported error."""
        info = arguments[-1]
        if not (info and self._expectations and self._expectations.absorb_xfail(info[1])):
            add(*arguments)

    def _restore_process(self) -> Exception | None:
        """Undo what the test did to the process. Return an error if it must fail for that."""
        RunningTest.current = self._outer
        background.stop_watching()
        open_modes, background_failure = self._state.restore(), background.first_failure()
        error = self._detect_fault() or background_failure
        if open_modes and not error:
            return AssertionError(f"The test left torch function modes on: {open_modes}")
        return error

    def _detect_fault(self) -> Exception | None:
        fault = faults.detect_fault(f"{type(self._test).__name__}.{method_name(self._test)}")
        if fault:
            self._caused_fault = True
            if self._stops_on_fault:
                fault.args = (f"{fault}\nNo more tests are run here, since each would fail.",)
        return fault

    def _fail_after_test(self, error: Exception) -> None:
        """Report an error that was found after the test ended, in place of its pending outcome."""
        try:  # pytest cannot show an error that has no traceback.
            raise_in_test(getattr(self._test, method_name(self._test)), error)
        except Exception:
            info = (type(error), error, _without_own_frames(error.__traceback__))
        is_failure = isinstance(error, AssertionError)
        add = self._result.addFailure if is_failure else self._result.addError
        self._relay(add, self._test, self._with_notes(info))
        self._pending = None

    def _confirm_leak(self) -> None:
        self._samples.in_use = None  # It would keep a sample's tensors alive.
        check = self._leak_check
        if self._suspected_leak:
            if leaks.passes_with_warm_caches(self._repeat):
                self._suspected_leak, self._pending = None, _SUCCESS
        elif check and self._pending == _SUCCESS and (leak := check.find_leak(self._repeat)):
            self._fail_after_test(leak)

    def _repeat(self) -> str | None:
        """Run the test again without reporting it. Return the text of any failure or skip."""
        result = unittest.TestResult()
        proxy: Any = ResultProxy(self._test, result, None, repeat=True)
        unittest.TestCase.run(self._test, proxy)
        self._caused_fault |= proxy._caused_fault
        return next((text for _, text in (*result.errors, *result.failures, *result.skipped)), None)

    def _with_notes(self, info: ExcInfo) -> ExcInfo:
        """Add the sample, a device fault and the rerun command, and hide devtest's own frames."""
        kind, error, trace = info
        notes = []
        if drawn := self._samples.in_use:
            notes.append(f"{drawn.kind} {drawn.number}: {drawn.summary()}")
        elif last := self._samples.find_in_traceback(trace):
            notes.append(f"Last in use: {last.kind.lower()} {last.number}: {last.summary()}")
        if fault := self._detect_fault():
            notes.append(DeviceFaultNote(fault))
        # --sample applies to every loop over samples, so add it only if the test had just one.
        sample = drawn.number if drawn and self._samples.requests == 1 else None
        if command := _command_to_rerun(self._test, sample, is_pytest_item(self._result)):
            notes.append(RerunNote.for_command(command))
        for note in notes:
            if isinstance(error, Exception) and note not in getattr(error, "__notes__", ()):
                try_add_note(error, note)
        if isinstance(error, AssertionError | UsageError):
            trace = _without_own_frames(trace)
        return kind, error.with_traceback(trace), trace


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("devtest."):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def _command_to_rerun(test: Any, sample: int | None, under_pytest: bool) -> str | None:
    """Return a rerun command for the current runner, or None if the test has no file."""
    cls, config, module = type(test), settings.run_config(), _module_being_run(test)
    file = getattr(module, "__file__", None)
    class_names = [key for key, value in getattr(module, "__dict__", {}).items() if value is cls]
    if not (class_names and (file or config.module != "__main__")):
        return None
    variant = variant_behind(getattr(test, method_name(test)))
    if not (variant and variant.operators):  # --sample selects only tests of operators.
        sample = None
    name = f"{class_names[0]}.{method_name(test)}"
    device = (variant and variant.template.device_type) or getattr(cls, "device_type", "")
    if not isinstance(device, str):  # A property, which the same command evaluates again.
        device = ""
    if config.command:
        return rerun_command.rerun(config, name, sample, device)
    path = str(file)
    with contextlib.suppress(OSError):  # The test may have deleted the working directory.
        path = display_path(path)
    if under_pytest:
        words = ["pytest", "::".join([path, *name.split(".")])]
    elif cls.__module__ == "__main__":
        spec = getattr(module, "__spec__", None)
        words = ["python", *(["-m", spec.name] if spec else [path]), name]
    else:
        words = ["python", "-m", "unittest", f"{cls.__module__}.{name}"]
    return rerun_command.rerun_by(words, config, sample, device)


# Expectations files

_OUTCOME_PRECEDENCE = ("expected_failure", "passed", "skipped")
"""When the runs of a test end differently, the first of these that occurred is reported."""


def expectations_for(test: unittest.TestCase, result: Any = None) -> list[Expectation]:
    """Return the entries that apply to a test."""
    variant = variant_behind(getattr(test, method_name(test), None))
    device = variant and variant.template.device_type
    device = device or device_type_of(test, variant.arguments if variant else {}) or ""
    may_have_entries = device or settings.run_config().expectations
    if not (may_have_entries and (tables := expectation_tables(device))):
        return []
    classes, tests = {type(test).__name__}, {method_name(test)}
    ops, dtypes = frozenset[str](), frozenset[str]()
    if variant:
        classes.add(variant.template.class_name)
        tests.add(variant.template.test_name)
        ops = frozenset(variant.operator_names)
        dtypes = frozenset(dtype_name(d) for d in variant.dtypes if isinstance(d, torch.dtype))
    file = getattr(_module_being_run(test), "__file__", None) or ""
    if is_pytest_item(result):
        tests.add(result.name)  # It includes pytest's own parameters.
        file = str(result.path)
    names, generated = qualified_names(classes, tests), (type(test).__name__, method_name(test))
    identity = TestIdentity(names, path_suffixes(file), ops, dtypes, generated)
    device = device_in_entries(device, simulation_state.enabled())
    return [entry for table in tables for entry in table.entries_for(identity, device)]


def _module_being_run(test: unittest.TestCase) -> ModuleType | None:
    """Return the module that the runner loaded, which may have imported the test's class."""
    config = settings.run_config()
    return sys.modules.get(config.module if config.command else type(test).__module__)


def find_skip(entries: list[Expectation]) -> Expectation | None:
    """Return an entry that skips the whole test, and not just some of its samples."""
    return next((entry for entry in entries if entry.kind == SKIP and not entry.samples), None)


class ExpectationsRun:
    """Runs a test under its entries, and reports one outcome for it.

    A sample that has entries of its own gets a separate run, so that its expected failure cannot
    hide a failure of the other samples, and its tolerance cannot loosen theirs. During each run,
    the ``ResultProxy`` calls ``absorb_xfail`` and ``add_outcome``.
    """

    def __init__(self, test: Any, result: Any, entries: list[Expectation]) -> None:
        self._test, self._result, self._entries = test, result, entries
        self._xfails: list[Expectation] = []  # The xfail entries of the current run.
        self._used: list[Expectation] = []
        self._covered: dict[ExpectationKey, BaseException] = {}
        self._passed: set[ExpectationKey] = set()
        self._outcomes: dict[Outcome, tuple[Any, ...]] = {}
        self._has_failed = False

    def run(self) -> None:
        """Run the test as often as the entries need, and report it as one test."""
        self._result.startTest(self._test)
        try:
            if skip := find_skip(self._entries):
                self._outcomes["skipped"], self._used = (skip.reason,), self._entries
            else:
                self._run_by_sample()
            self._report()
        finally:
            self._result.stopTest(self._test)

    def absorb_xfail(self, error: BaseException) -> bool:
        """Record an error. Return True if an xfail expects it, and False if it must be shown."""
        if not (isinstance(error, UsageError) or faults.active_fault()):
            text = f"{type(error).__name__}: {error}"
            for entry in self._xfails:
                if re.search(entry.fields.get("error", ""), text):
                    self._covered.setdefault(entry.key, error)
                    return True
        self._has_failed = True
        return False

    def add_outcome(self, outcome: Outcome, arguments: tuple[Any, ...]) -> None:
        """Record how a run ended without failing, and the arguments for the ``TestResult``."""
        self._outcomes.setdefault(outcome, arguments)
        if outcome == "passed":
            self._passed.update(entry.key for entry in self._xfails)

    def _run_by_sample(self) -> None:
        general = [entry for entry in self._entries if not entry.samples]
        separate = {number for entry in self._entries for number in entry.samples}
        totals_before = running_test.sample_totals.copy()
        self._run_under(general, lambda number: number not in separate)
        self._used += general
        if running_test.sample_totals == totals_before:  # The test takes no samples.
            return
        for sample in sorted(separate):
            own = [entry for entry in self._entries if sample in entry.samples]
            drawn_before = running_test.sample_totals["drawn"]
            if skip := next((entry for entry in own if entry.kind == SKIP), None):
                self._outcomes["skipped"] = (skip.reason,)
            elif not faults.active_fault():
                self._run_under(general + own, sample.__eq__)
            if skip or running_test.sample_totals["drawn"] > drawn_before:
                self._used += own

    def _run_under(self, entries: list[Expectation], allows_sample: Callable[[int], bool]) -> None:
        """Run the test once, with some of its entries and on some of its samples."""
        self._xfails = [entry for entry in entries if entry.kind == XFAIL]
        tolerances = [entry for entry in entries if entry.kind == TOLERANCE]
        loosened = _loosened(self._test, tolerances) if tolerances else contextlib.nullcontext()
        with running_test.running_with(allows_sample=allows_sample), loosened:
            self._test._run_once(self._result, self)

    def _report(self) -> None:
        used = {entry.key: entry for entry in self._used}
        passed = self._passed - self._covered.keys()
        stale = [e for key, e in used.items() if key in passed and e.fields.get("strict", True)]
        summary = _describe_stale(stale) or _describe_applied(used.values())
        # Only devtest's own results have this method. They use it to find the unused entries.
        if hasattr(self._result, "note_expectations"):
            uses = tuple(ExpectationUse(*key, passed=key in passed) for key in used)
            self._result.note_expectations(uses, summary)
        if self._has_failed:
            return
        if stale or "unexpected_success" in self._outcomes:
            # pytest reads this reason from an attribute, as it does for Twisted's tests.
            reason = SimpleNamespace(reason=summary) if summary else None
            self._add_with_reason(self._result.addUnexpectedSuccess, reason=reason)
        elif self._covered:
            reasons = dict.fromkeys(used[key].reason for key in self._covered if key in used)
            known = KnownFailure("; ".join(reasons))
            known.__cause__ = next(iter(self._covered.values()))
            info = (KnownFailure, known, None)
            self._add_with_reason(self._result.addExpectedFailure, info, reason=str(known))
        elif self._outcomes:
            outcome = min(self._outcomes, key=_OUTCOME_PRECEDENCE.index)
            add = getattr(self._result, OUTCOMES[outcome].result_method)
            add(self._test, *self._outcomes[outcome])

    def _add_with_reason(self, add: Callable[..., object], *arguments: Any, reason: Any) -> None:
        """Call a method of the result. pytest's takes a reason as well, and unittest's does not."""
        add(self._test, *arguments, *([reason] if is_pytest_item(self._result) else []))


@contextlib.contextmanager
def _loosened(test: Any, entries: list[Expectation]) -> Iterator[None]:
    """Apply the loosest of the tolerance entries to every comparison that the test makes."""
    rtol, atol = (max(entry.fields.get(key, 0) for entry in entries) for key in ("rtol", "atol"))
    floor = ToleranceOverride(rtol, atol, f"{entries[0].path} ({entries[0].reason})")
    # Helpers that make their own comparisons read these two attributes.
    previous = test.precision, test.rel_tol
    test.precision, test.rel_tol = max(test.precision, atol), max(test.rel_tol, rtol)
    try:
        with running_test.running_with(tolerance_floor=floor):
            yield
    finally:
        test.precision, test.rel_tol = previous


def _describe_stale(entries: list[Expectation]) -> str:
    return "\n".join(
        f"It passed, though {entry.path} expects it to fail: {entry.reason}\n"
        "Remove the entry, or run with --update-expectations."
        for entry in entries
    )


def _describe_applied(entries: Iterable[Expectation]) -> str:
    """List the skips and tolerances, so that a report shows that the test was made easier."""
    parts = []
    for entry in entries:
        if entry.kind != XFAIL:
            scope = f" for sample {entry.samples}" if entry.samples else ""
            parts.append(f"{entry.kind}{scope}: {entry.reason}")
    return "; ".join(parts)
