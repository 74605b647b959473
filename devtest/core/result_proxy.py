"""``ResultProxy``: isolates one run of a test, and decides what is reported for it."""

import os.path
import unittest
from collections.abc import Callable
from types import TracebackType
from typing import Any

from devtest._base import rerun_command, settings
from devtest._base.events import OUTCOMES, DeviceFaultNote, Outcome, RerunNote
from devtest._base.running_test import RunningTest, SampleLog
from devtest._compat.unittest_api import ExcInfo, is_pytest_item, method_name
from devtest.core import background, faults, leaks
from devtest.core.expectations import ExpectationsRun, module_being_run
from devtest.core.generation.variants import variant_behind
from devtest.core.global_state import SavedState, set_rng_seed
from devtest.core.invoke import raise_from
from devtest.errors import KnownFailure, UsageError, try_add_note

_SUCCESS: tuple[Outcome, tuple[Any, ...]] = ("passed", ())


class ResultProxy:
    """The ``TestResult`` that unittest reports to during one run of one test.

    Creating it seeds the test and saves the global state, and ``stopTest`` restores that state.
    A failure gets its notes and goes to the real result at once. Any other outcome waits until the
    last cleanup has run, because a device fault or a leak may still turn it into a failure.

    Args:
        test: The test that is about to run.
        result: The runner's result.
        stops_on_fault: Whether an unusable device stops the runner.
        expected: The test's expectations, if it has any. They may run it several times, so they
            start and stop it on ``result``, and choose its final outcome.
        is_repeat: Whether this run was made only to confirm a leak.
    """

    def __init__(
        self,
        test: unittest.TestCase,
        result: Any,
        stops_on_fault: bool,
        expected: ExpectationsRun | None = None,
        is_repeat: bool = False,
    ) -> None:
        self._test, self._result, self._expected = test, result, expected
        self._stops_on_fault, self._caused_fault = stops_on_fault, False
        # An outcome, and the arguments for its method of the result.
        self._pending: tuple[Outcome, tuple[Any, ...]] | None = None
        # A test that works in other processes cannot be run again in just one of them.
        self._may_repeat = stops_on_fault and not is_repeat
        self._leak_check = leaks.WholeTestLeakCheck.start(test) if self._may_repeat else None
        self._suspected_leak: ExcInfo | None = None
        self._state = SavedState()
        self._outer, self._samples = RunningTest.current, SampleLog()
        RunningTest.current = self._outer.with_samples(self._samples)
        set_rng_seed()
        background.start_watching()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def startTest(self, test: unittest.TestCase) -> None:
        if not self._expected:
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
        if isinstance(error, KnownFailure) and hasattr(self._result, "addExpectedFailure"):
            self.addExpectedFailure(test, info)
        elif isinstance(error, leaks.MemoryLeak) and self._may_repeat and not self._suspected_leak:
            self._suspected_leak = self._with_notes(info)
        else:
            self._report(self._result.addFailure, test, self._with_notes(info))

    def addError(self, test: unittest.TestCase, info: ExcInfo) -> None:
        if info[0] is StopIteration and (reason := self._samples.reason_to_skip()):
            self._pending = "skipped", (reason,)  # The test called next(), and there was no sample.
        else:
            self._report(self._result.addError, test, self._with_notes(info))

    @property
    def addSubTest(self) -> Callable[[Any, Any, ExcInfo | None], None]:
        """A property, so that it is absent if the real result lacks it: unittest checks that."""
        add = self._result.addSubTest
        return lambda test, sub, info: self._report(add, test, sub, info and self._with_notes(info))

    def stopTest(self, test: unittest.TestCase) -> None:
        try:
            if error := self._restore_process():
                self._fail_after_test(error)
            elif self._suspected_leak or self._leak_check:
                self._confirm_leak()
            if self._suspected_leak:
                self._report(self._result.addFailure, test, self._suspected_leak)
            elif self._pending and self._expected:
                self._expected.add_outcome(*self._pending)
            elif self._pending:
                outcome, arguments = self._pending
                getattr(self._result, OUTCOMES[outcome].result_method)(test, *arguments)
        finally:
            self._pending = self._suspected_leak = None
            if not self._expected:
                self._result.stopTest(test)
        if self._caused_fault and self._stops_on_fault and hasattr(self._result, "stop"):
            self._result.stop()

    def _defer_pass(self, outcome: Outcome) -> None:
        """Keep a pass for ``stopTest``, or a skip if the test wanted samples and got none."""
        reason = self._samples.reason_to_skip()
        self._pending = ("skipped", (reason,)) if reason else (outcome, ())

    def _report(self, add: Callable[..., object], *arguments: Any) -> None:
        """Call a method of the real result, unless its last argument is an expected exception."""
        info = arguments[-1]
        if not (info and self._expected and self._expected.absorbs(info[1])):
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
                fault.args = (f"{fault}\nNo later test is run in it, since each would fail.",)
        return fault

    def _fail_after_test(self, error: Exception) -> None:
        """Report an error that was found after the test ended, in place of its pending outcome."""
        try:  # pytest cannot show an error that has no traceback.
            raise_from(getattr(self._test, method_name(self._test)), error)
        except Exception:
            info = (type(error), error, _without_own_frames(error.__traceback__))
        is_failure = isinstance(error, AssertionError)
        add = self._result.addFailure if is_failure else self._result.addError
        self._report(add, self._test, self._with_notes(info))
        self._pending = None

    def _confirm_leak(self) -> None:
        self._samples.in_use = None  # It would keep a sample's tensors alive.
        if self._suspected_leak:
            if leaks.passes_with_warm_caches(self._repeat):
                self._suspected_leak, self._pending = None, _SUCCESS
        elif self._leak_check and self._pending == _SUCCESS:
            leak = self._leak_check.find_leak(self._repeat)
            if leak:
                self._fail_after_test(leak)

    def _repeat(self) -> str | None:
        """Run the test again without reporting it. Return the text of any failure or skip."""
        result = unittest.TestResult()
        proxy: Any = ResultProxy(self._test, result, self._stops_on_fault, is_repeat=True)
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
        # --sample would narrow every request for samples, so it can only replay a test with one.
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


def _command_to_rerun(
    test: unittest.TestCase, sample: int | None, under_pytest: bool
) -> str | None:
    """Return a shell command that uses the current runner, or None if the test has no file."""
    cls, config, module = type(test), settings.run_config(), module_being_run(test)
    file = getattr(module, "__file__", None)
    class_names = [key for key, value in getattr(module, "__dict__", {}).items() if value is cls]
    if not (class_names and (file or config.module != "__main__")):
        return None
    variant = variant_behind(getattr(test, method_name(test)))
    if not (variant and variant.operators):  # --sample selects only tests of operators.
        sample = None
    name = f"{class_names[0]}.{method_name(test)}"
    device = (variant and variant.template.device_type) or getattr(cls, "device_type", "")
    if config.command:
        return rerun_command.rerun(config, name, sample, device)
    if under_pytest:
        words = ["pytest", "::".join([_relative_path(str(file)), *name.split(".")])]
    elif cls.__module__ == "__main__":
        spec = getattr(module, "__spec__", None)
        words = ["python", *(["-m", spec.name] if spec else [_relative_path(str(file))]), name]
    else:
        words = ["python", "-m", "unittest", f"{cls.__module__}.{name}"]
    return rerun_command.rerun_by(words, config, sample, device)


def _relative_path(file: str) -> str:
    try:
        return os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The test has deleted the working directory.
        return file
