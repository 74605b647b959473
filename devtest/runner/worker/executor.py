"""Running tests one at a time, with the class and module fixtures that each needs around it.

unittest's suites need all their tests beforehand, and say nothing of those that a failed fixture
costs. A worker learns of its tests as it goes, and must account for each.
"""

import sys
import unittest
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Protocol

from devtest._base import rerun_command as commands, settings
from devtest._base.events import (
    ExpectationUse,
    FailureInfo,
    Outcome,
    OutputCaptured,
    SessionError,
    TestFinished,
    TestParams,
    worst_outcome,
)
from devtest.core import background, faults
from devtest.core.global_state import set_rng_seed
from devtest.core.invoke import add_call_checks
from devtest.core.testcase import TestCase
from devtest.errors import KnownFailure
from devtest.runner.protocol import Phase, Request
from devtest.runner.worker.collection import TestItem, facets_of

__unittest = True


class ExecutionListener(Protocol):
    """Whoever must know what is running, in case it never ends, and what came of it."""

    def perform(
        self, phase: Phase, name: str, facets: TestParams, step: Callable[[], object]
    ) -> None:
        """Call ``step``."""

    def take_output(self) -> str: ...

    def emit(self, event: TestFinished | SessionError | OutputCaptured) -> None: ...


def showing_warnings() -> AbstractContextManager[object]:
    """As unittest does, unless Python was given ``-W``."""
    return warnings.catch_warnings(action=None if sys.warnoptions else "default")


class UnittestBackend:
    def __init__(
        self, file: str, request: Request, audience: ExecutionListener, *, has_facets: bool = True
    ) -> None:
        self._file, self._audience, self._has_facets = file, audience, has_facets
        self.recorder = recorder = ResultCollector()
        recorder.failfast, recorder.tb_locals = request.failfast, request.show_locals
        recorder._testRunEntered = True  # type: ignore[attr-defined]
        self._class: Any = None
        self._module: str | None = None
        self._class_name = ""
        self._class_obstacle: tuple[Outcome, str] | None = None
        self._module_obstacle: tuple[Outcome, str] | None = None

    def run(self, entry: TestItem) -> None:
        """Run one test, and emit exactly one result for it."""
        if entry.cls is not self._class:
            self._enter(entry)
        facets = facets_of(entry) if self._has_facets else _NO_FACETS
        if obstacle := self._module_obstacle or self._class_obstacle:
            outcome, reason = obstacle
            self._audience.emit(
                TestFinished(self._file, entry.name, outcome, 0, reason, facets=facets)
            )
            return
        start = perf_counter()
        self._audience.perform(Phase.TESTING, entry.name, facets, lambda: self._call(entry))
        seconds = perf_counter() - start
        outcome, reason, incidents = self.recorder.take()
        if incidents and not issubclass(entry.cls, TestCase):
            rerun = commands.rerun(settings.run_config(), entry.name)
            incidents = tuple(incident.with_rerun(rerun) for incident in incidents)
        details = incidents, self._audience.take_output(), facets, self.recorder.take_expectations()
        self._audience.emit(
            TestFinished(self._file, entry.name, outcome, seconds, reason, *details)
        )

    def leave_class_for(self, entry: TestItem) -> None:
        """Tear down what ``entry`` does not share. That may poison a device, and stop the run."""
        if entry.cls is not self._class:
            self._leave_class()
            if entry.cls.__module__ != self._module:
                self._leave_module()

    def must_stop(self) -> bool:
        """Say whether to run no more tests here. Those of a failed fixture are only reported."""
        is_blocked = self._module_obstacle or (self._class is not None and self._class_obstacle)
        return not is_blocked and bool(self.recorder.shouldStop or faults.active_fault())

    def finish(self) -> None:
        self._leave_class()
        self._leave_module()

    def _call(self, entry: TestItem) -> None:
        recorder, test = self.recorder, entry.runnable
        try:
            test = entry.cls(entry.method) if test is None else test
            if not isinstance(test, TestCase) and isinstance(test, unittest.TestCase):
                add_call_checks(test)
            test(recorder)
        except KeyboardInterrupt:
            raise
        except BaseException:  # From an __init__ or a run of the user's.
            recorder.addError(unittest.TestCase(), sys.exc_info())
        if isinstance(test, TestCase):
            return
        if late := background.first_failure():
            add = recorder.addFailure if isinstance(late, AssertionError) else recorder.addError
            add(unittest.TestCase(), (type(late), late, late.__traceback__))
        if fault := faults.detect_fault(entry.name):
            recorder.addError(unittest.TestCase(), (type(fault), fault, None))
            recorder.stop()

    def _enter(self, entry: TestItem) -> None:
        self.leave_class_for(entry)
        cls = self._class = self.recorder._previousTestClass = entry.cls  # type: ignore[attr-defined]
        self._class_name = entry.name.rpartition(".")[0] or cls.__name__
        self._class_obstacle = None
        if cls.__module__ != self._module:
            self._module = cls.__module__
            set_rng_seed()
            set_up = getattr(sys.modules.get(cls.__module__), "setUpModule", None)
            self._module_obstacle = self._fixture(Phase.SETTING_UP_MODULE, "setUpModule", set_up)
        if self._sets_up_class():
            set_rng_seed()  # So that it builds the same data in a rerun.
            name, set_up = f"{self._class_name}.setUpClass", getattr(cls, "setUpClass", None)
            self._class_obstacle = self._fixture(Phase.SETTING_UP_CLASS, name, set_up)

    def _sets_up_class(self) -> bool:
        is_skipped = getattr(self._class, "__unittest_skip__", False)
        return self._class is not None and not (is_skipped or self._module_obstacle)

    def _leave_class(self) -> None:
        if self._sets_up_class():
            cls, name = self._class, f"{self._class_name}.tearDownClass"
            if not self._class_obstacle:
                self._fixture(Phase.TEARING_DOWN, name, getattr(cls, "tearDownClass", None))
            if getattr(cls, "_class_cleanups", None):
                self._fixture(Phase.TEARING_DOWN, name, cls.doClassCleanups)
                for info in getattr(cls, "tearDown_exceptions", ()):
                    self._complain(name, info)
        self._class = None

    def _leave_module(self) -> None:
        if self._module is not None:
            tear_down = getattr(sys.modules.get(self._module), "tearDownModule", None)
            if not self._module_obstacle:
                self._fixture(Phase.TEARING_DOWN, "tearDownModule", tear_down)
            self._fixture(Phase.TEARING_DOWN, "tearDownModule", unittest.doModuleCleanups)
        self._module = self._module_obstacle = None

    def _fixture(
        self, phase: Phase, name: str, function: Callable[[], object] | None
    ) -> tuple[Outcome, str] | None:
        """Call a fixture. Return the fate of the tests that need it, if it failed or skipped."""
        if function is None:
            return None
        obstacle: tuple[Outcome, str] | None = None

        def step() -> None:
            nonlocal obstacle
            self.recorder._setupStdout()  # type: ignore[attr-defined]
            background.install_hooks()  # The file may have set its own on import.
            try:
                function()
                background.raise_failure()
                if fault := faults.detect_fault(name):
                    raise fault
            except unittest.SkipTest as skip:
                obstacle = "skipped", str(skip)
            except KeyboardInterrupt:
                raise
            except BaseException:
                faults.detect_fault(name)
                obstacle = "not_run", f"{name} failed"
                self._complain(name, sys.exc_info())
            finally:
                self.recorder._restoreStdout()  # type: ignore[attr-defined]

        self._audience.perform(phase, name, _NO_FACETS, step)
        if output := self._audience.take_output():
            self._audience.emit(OutputCaptured(self._file, output))
        return obstacle

    def _complain(self, name: str, info: Any) -> None:
        incident = self.recorder.incident("error", info)
        self._audience.emit(SessionError(self._file, name, incident, self._audience.take_output()))
        if self.recorder.failfast or faults.active_fault():
            self.recorder.stop()


_NO_FACETS = TestParams()


def late_problems(file: str) -> list[SessionError]:
    """At the end of a run, return what the threads that its tests left running have raised."""
    infos = [(type(error), error, error.__traceback__) for error in background.take_failures()]
    return [
        SessionError(file, "after the tests", ResultCollector().incident("error", i)) for i in infos
    ]


_UNEXPECTED = "The test passed, though it is expected to fail. Remove the expectation."
_SILENT = "The test's `run` reported no outcome. Call `super().run(result)`, or raise SkipTest."


class ResultCollector(unittest.TestResult):
    """unittest's own lists are kept too, since tests and their ``run`` methods read them."""

    def __init__(self) -> None:
        super().__init__()
        self._verdict: tuple[Outcome, str] | None = None
        self._incidents: list[FailureInfo] = []
        self._expectations: tuple[ExpectationUse, ...] = ()
        self._account = ""

    def note_expectations(self, uses: tuple[ExpectationUse, ...], account: str) -> None:
        """Learn, before its verdict, which entries applied to the test and what they did."""
        self._expectations, self._account = uses, account

    def take_expectations(self) -> tuple[ExpectationUse, ...]:
        uses, self._expectations, self._account = self._expectations, (), ""
        return uses

    def take(self) -> tuple[Outcome, str, tuple[FailureInfo, ...]]:
        """Return the outcome, its reason and the incidents of all that ran since the last call."""
        verdict, self._verdict = self._verdict, None
        if verdict and not self._incidents:
            return *verdict, ()
        incidents = tuple(self._incidents) or (
            FailureInfo("error", "UsageError", _SILENT, _SILENT),
        )
        self._incidents.clear()
        if red := worst_outcome(incidents):
            return red, "", incidents
        return *(verdict or ("skipped", incidents[0].message)), incidents

    def incident(self, outcome: Outcome, info: Any, text: str | None = None) -> FailureInfo:
        """Describe an exception, given as ``sys.exc_info()`` does."""
        if text is None:
            text = self._exc_info_to_string(info, _NO_TEST)  # type: ignore[attr-defined]
        return FailureInfo.from_exception(outcome, info[1], text)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._verdict = "passed", self._account

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        if hasattr(test, "test_case"):
            self._incidents.append(
                FailureInfo("skipped", "SkipTest", str(reason), "", _label(test))
            )
        else:
            self._verdict = "skipped", str(reason)

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.expectedFailures.append((test, ""))
        self._verdict = "expected_failure", str(err[1]) if isinstance(err[1], KnownFailure) else ""

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        super().addUnexpectedSuccess(test)
        text = self._account or _UNEXPECTED
        self._incidents.append(FailureInfo("unexpected_success", "", text, text))

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._note_red("failed", test, err)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self._note_red("error", test, err)

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is None:
            self._verdict = "passed", ""
        else:
            self._note_red(
                "failed" if issubclass(err[0], test.failureException) else "error", subtest, err
            )

    def _note_red(self, outcome: Outcome, test: unittest.TestCase, info: Any) -> None:
        text = self._exc_info_to_string(info, test)  # type: ignore[attr-defined]
        (self.failures if outcome == "failed" else self.errors).append((test, text))
        self._incidents.append(self.incident(outcome, info, text)._replace(subtest=_label(test)))
        if self.failfast:
            self.stop()


_NO_TEST = unittest.TestCase()


def _label(test: Any) -> str:
    """Return ``"(i=3)"`` for a subtest."""
    return test._subDescription() if hasattr(test, "_subDescription") else ""
