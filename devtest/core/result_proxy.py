"""What stands between a running test and the runner's result, and has the last word."""

import contextlib
import os.path
import sys
import unittest
from collections.abc import Callable
from types import TracebackType
from typing import Any

from devtest._base import rerun_command as rerun, settings
from devtest._base.events import DeviceFaultNote, RerunNote
from devtest._base.running_test import RunningTest, SampleLog
from devtest.core import background, faults, leaks
from devtest.core.global_state import SavedState, set_rng_seed
from devtest.core.invoke import raise_from
from devtest.errors import KnownFailure, UsageError

ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]

_SUCCESS = ("addSuccess", ())


class Referee:
    """A stand-in for a ``TestResult`` during one test.

    Failures are explained and passed on at once. A verdict that is not red is held back until the
    test's last cleanup has run, because a device fault or a leak may yet overturn it.
    """

    def __init__(
        self, test: unittest.TestCase, result: Any, stops_on_fault: bool, is_repeat: bool = False
    ) -> None:
        self._test, self._result, self._stops_on_fault = test, result, stops_on_fault
        self._held: tuple[str, tuple[Any, ...]] | None = None
        self._poisoned = False
        # A test that works in other processes cannot be run again in just one of them.
        self._may_repeat = stops_on_fault and not is_repeat
        self._watch = leaks.Watch.of(test) if self._may_repeat else None
        self._suspected_leak: ExcInfo | None = None
        self._state = SavedState()
        self._outer_samples, self._samples = RunningTest.current.samples, SampleLog()
        RunningTest.current.samples = self._samples
        set_rng_seed()
        background.start_watching()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def startTest(self, test: unittest.TestCase) -> None:
        self._result.startTest(test)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._hold_unless_unsampled("addSuccess")

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._hold_unless_unsampled("addUnexpectedSuccess")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if test is self._test:
            self._held = "addSkip", (reason,)
        else:
            self._result.addSkip(test, reason)

    def addExpectedFailure(self, test: unittest.TestCase, error: ExcInfo) -> None:
        if isinstance(error[1], UsageError):
            self.addError(test, error)
        else:
            self._held = "addExpectedFailure", (error,)

    def addFailure(self, test: unittest.TestCase, error: ExcInfo) -> None:
        if isinstance(error[1], KnownFailure) and hasattr(self._result, "addExpectedFailure"):
            self.addExpectedFailure(test, error)
        elif (
            isinstance(error[1], leaks.MemoryLeak) and self._may_repeat and not self._suspected_leak
        ):
            self._suspected_leak = self._explained(error)
        else:
            self._result.addFailure(test, self._explained(error))

    def addError(self, test: unittest.TestCase, error: ExcInfo) -> None:
        if error[0] is StopIteration and (reason := self._samples.reason_to_skip()):
            self._held = "addSkip", (reason,)  # It took next() of no samples.
            return
        self._result.addError(test, self._explained(error))

    @property
    def addSubTest(self) -> Callable[[Any, Any, ExcInfo | None], object]:
        """A property, since unittest runs subtests differently if the real result lacks this."""
        add = self._result.addSubTest
        return lambda test, subtest, error: add(test, subtest, error and self._explained(error))

    def stopTest(self, test: unittest.TestCase) -> None:
        try:
            if objection := self._close():
                self._object(objection)
            elif self._suspected_leak or self._watch:
                self._judge_memory()
            if self._suspected_leak:
                self._result.addFailure(test, self._suspected_leak)
            elif self._held:
                getattr(self._result, self._held[0])(test, *self._held[1])
        finally:
            self._held = self._suspected_leak = None
            self._result.stopTest(test)
        if self._poisoned and self._stops_on_fault and hasattr(self._result, "stop"):
            self._result.stop()

    def _object(self, objection: Exception) -> None:
        is_failure = isinstance(objection, AssertionError)
        add = self._result.addFailure if is_failure else self._result.addError
        try:  # pytest cannot show an error that has no traceback.
            raise_from(getattr(self._test, self._test._testMethodName), objection)
        except Exception:
            info = (type(objection), objection, _without_own_frames(objection.__traceback__))
        add(self._test, self._explained(info))
        self._held = None

    def _judge_memory(self) -> None:
        self._samples.in_use = None  # It would keep a sample's tensors alive.
        if self._suspected_leak:
            if leaks.is_only_a_cache(self._repeat):
                self._suspected_leak, self._held = None, _SUCCESS
        elif self._watch and self._held == _SUCCESS and (leak := self._watch.verdict(self._repeat)):
            self._object(leak)

    def _repeat(self) -> str | None:
        result = unittest.TestResult()
        referee = Referee(self._test, result, self._stops_on_fault, is_repeat=True)
        unittest.TestCase.run(self._test, referee)  # type: ignore[arg-type]
        self._poisoned |= referee._poisoned
        troubles = [text for _, text in (*result.errors, *result.failures, *result.skipped)]
        return troubles[0] if troubles else None

    def _hold_unless_unsampled(self, verdict: str) -> None:
        reason = self._samples.reason_to_skip()
        self._held = ("addSkip", (reason,)) if reason else (verdict, ())

    def _close(self) -> Exception | None:
        """Undo what the test did to the process. Return a reason to overturn its verdict."""
        RunningTest.current.samples = self._outer_samples
        background.stop_watching()
        leaked, late = self._state.restore(), background.first_failure()
        if objection := self._new_fault() or late:
            return objection
        return (
            AssertionError(f"The test left torch function modes on: {leaked}") if leaked else None
        )

    def _new_fault(self) -> Exception | None:
        fault = faults.detect_fault(f"{type(self._test).__name__}.{self._test._testMethodName}")
        if fault:
            self._poisoned = True
            if self._stops_on_fault:
                fault.args = (f"{fault}\nNo later test is run in it, since each would fail.",)
        return fault

    def _explained(self, info: ExcInfo) -> ExcInfo:
        kind, error, trace = info
        notes = []
        if draw := self._samples.in_use:
            notes.append(f"{draw.kind} {draw.number}: {_summary(draw.sample)}")
        elif held := self._samples.find_in_traceback(trace):
            notes.append(f"Last in use: {held.kind.lower()} {held.number}: {_summary(held.sample)}")
        if fault := self._new_fault():
            notes.append(DeviceFaultNote(fault))
        under_pytest = hasattr(self._result, "nodeid")  # There the test's node is its result.
        # With a second request for samples, one sample alone would change both.
        sample = draw.number if draw and self._samples.requests == 1 else None
        if command := rerun_command(self._test, sample, under_pytest):
            notes.append(RerunNote.for_command(command))
        for note in notes if isinstance(error, Exception) else ():
            if note not in getattr(error, "__notes__", ()):
                with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
                    error.add_note(note)
        if isinstance(error, AssertionError | UsageError):
            trace = _without_own_frames(trace)
        return kind, error.with_traceback(trace), trace


def _summary(sample: Any) -> str:
    try:
        return str(sample.summary() if hasattr(sample, "summary") else sample)
    except Exception as error:  # The failure that is being reported matters more.
        return f"cannot be shown ({error!r})"


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("devtest."):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def rerun_command(test: unittest.TestCase, sample: int | None, under_pytest: bool) -> str | None:
    """Return a shell command in the manner of the present run, or None if the test has no file."""
    cls, options = type(test), settings.run_config()
    module = sys.modules.get(options.module if options.command else cls.__module__)
    file = getattr(module, "__file__", None)
    bound_as = [key for key, value in getattr(module, "__dict__", {}).items() if value is cls]
    if not (bound_as and (file or options.module != "__main__")):
        return None
    variant = getattr(getattr(test, test._testMethodName), "variant", None)
    if not (variant and variant.operators):  # --sample would not select it.
        sample = None
    name = f"{bound_as[0]}.{test._testMethodName}"
    device = (variant and variant.template.device_type) or getattr(cls, "device_type", "")
    if options.command:
        return rerun.rerun(options, name, sample, device)
    if under_pytest:
        words = ["pytest", "::".join([_short(str(file)), *name.split(".")])]
    elif cls.__module__ == "__main__":
        spec = getattr(module, "__spec__", None)
        words = ["python", *(["-m", spec.name] if spec else [_short(str(file))]), name]
    else:
        words = ["python", "-m", "unittest", f"{cls.__module__}.{name}"]
    return rerun.rerun_by(words, options, sample, device)


def _short(file: str) -> str:
    try:
        return os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The test has deleted the working directory.
        return file
