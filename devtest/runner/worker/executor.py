"""The loop that runs tests one at a time, and its back end for unittest.

A ``unittest.TestSuite`` needs all its tests in advance, and reports nothing for the tests that a
failed fixture prevents. A worker gets its tests a few at a time and must give each one a result,
so the class and module fixtures are run here.
"""

import abc
import sys
import unittest
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Protocol

from devtest._base import events, rerun_command, settings
from devtest._base.events import Event, FailureInfo, Outcome, SessionError, TestFinished
from devtest._compat import unittest_api
from devtest.core import background
from devtest.core.global_state import set_rng_seed
from devtest.core.invoke import add_call_checks
from devtest.core.skipping import is_serial
from devtest.core.testcase import TestCase
from devtest.devices import faults
from devtest.errors import KnownFailure
from devtest.runner.protocol import Phase
from devtest.runner.worker.collection import TestItem, describe, params_of
from devtest.runner.worker.debugger import post_mortem

__unittest = True

Verdict = tuple[Outcome, str]
"""An outcome and its reason."""

_NO_TEST = unittest.TestCase()
_UNEXPECTED_SUCCESS = "The test passed, though it is expected to fail. Remove the expectation."
_NO_OUTCOME = "The test's `run` reported no outcome. Call `super().run(result)`, or raise SkipTest."


class Backend(abc.ABC):
    """Runs the tests of one file by name, in the manner of unittest or of pytest."""

    def run_all(
        self, names: Iterable[str], should_stop: Callable[[], object], run: Callable[[str], object]
    ) -> None:
        """Pass each test to ``run``, and tear fixtures down between tests and at the end."""
        for name in names:
            self.tear_down_for(name)
            if should_stop():  # Asked after the teardown, which may fail or break a device.
                break
            run(name)
        self.tear_down_for(None)

    @abc.abstractmethod
    def run(self, name: str) -> None:
        """Set up the fixtures of a test, run it, and emit exactly one ``TestFinished``."""

    @abc.abstractmethod
    def tear_down_for(self, name: str | None) -> None:
        """Tear down the fixtures that the next test does not share, or all of them for None."""

    @abc.abstractmethod
    def should_stop(self) -> bool:
        """Return whether this process must run no more tests."""

    @abc.abstractmethod
    def describe(self, name: str) -> events.TestDescription:
        """Return what is known of a test without running it."""

    @abc.abstractmethod
    def is_serial(self, name: str) -> bool:
        """Return whether a test must run while no other does."""


class ExecutionListener(Protocol):
    """Receives the events of the tests, and is told of each step in case that step crashes."""

    def run_step(
        self, phase: Phase, name: str, params: events.TestParams, step: Callable[[], object]
    ) -> None:
        """Call ``step``, which is a test or a fixture."""

    def take_output(self) -> str:
        """Return what has been printed since the last call, if output is captured."""

    def emit(self, event: Event, /) -> None: ...


class UnittestBackend(Backend):
    """Runs ``unittest.TestCase`` tests, with their class and module fixtures."""

    def __init__(self, path: str, items: Iterable[TestItem], listener: ExecutionListener) -> None:
        self._path, self._listener = path, listener
        self._items = {item.name: item for item in items}
        config = settings.run_config()
        self.result = ResultCollector()
        self.result.failfast, self.result.tb_locals = config.failfast, config.show_locals
        self.result.debugs = config.debugs
        self._class: Any = None
        self._class_name = ""
        self._module: str | None = None
        # What the tests get without running, if their setUpClass or setUpModule failed or skipped.
        self._class_verdict: Verdict | None = None
        self._module_verdict: Verdict | None = None

    def run(self, name: str) -> None:
        item, listener = self._items[name], self._listener
        if item.cls is not self._class:
            self._set_up(item)
        params = params_of(item)
        if verdict := self._module_verdict or self._class_verdict:
            outcome, reason = verdict
            listener.emit(TestFinished(self._path, name, outcome, 0, reason, params=params))
            return
        start = perf_counter()
        listener.run_step(Phase.TESTING, name, params, lambda: self._call(item))
        seconds = perf_counter() - start
        outcome, reason, failures = self.result.take_verdict()
        if failures and not issubclass(item.cls, TestCase):  # Our own TestCase adds the command.
            command = rerun_command.rerun(settings.run_config(), name)
            failures = tuple(failure.with_rerun(command) for failure in failures)
        details = failures, listener.take_output(), params, self.result.take_expectations()
        listener.emit(TestFinished(self._path, name, outcome, seconds, reason, *details))

    def tear_down_for(self, name: str | None) -> None:
        cls = None if name is None else self._items[name].cls
        if cls is not self._class:
            self._tear_down_class()
        if cls is None or cls.__module__ != self._module:
            self._tear_down_module()

    def should_stop(self) -> bool:
        if self._module_verdict or self._class_verdict:  # These tests are reported without running.
            return False
        return bool(self.result.shouldStop or faults.active_fault())

    def describe(self, name: str) -> events.TestDescription:
        return describe(self._path, self._items[name])

    def is_serial(self, name: str) -> bool:
        item = self._items[name]
        return is_serial(getattr(item.cls, item.method, None), item.cls)

    def _call(self, item: TestItem) -> None:
        result, test = self.result, item.runnable
        try:
            test = item.cls(item.method) if test is None else test
            if not isinstance(test, TestCase) and isinstance(test, unittest.TestCase):
                add_call_checks(test)
            test(result)
        except KeyboardInterrupt:
            raise
        except BaseException:  # From the user's own __init__ or run.
            result.addError(_NO_TEST, sys.exc_info())
        if isinstance(test, TestCase):  # devtest's TestCase makes the following checks itself.
            return
        if isinstance(error := background.first_failure(), unittest.SkipTest):
            result.addSkip(_NO_TEST, str(error))
        elif error:
            add = result.addFailure if isinstance(error, AssertionError) else result.addError
            add(_NO_TEST, _exc_info(error))
        if fault := faults.detect_fault(item.name):
            result.addError(_NO_TEST, (type(fault), fault, None))
            result.stop()

    def _set_up(self, item: TestItem) -> None:
        cls = self._class = item.cls
        self._class_name = item.name.rpartition(".")[0] or cls.__name__
        unittest_api.mark_fixtures_as_handled(self.result, cls)
        if cls.__module__ != self._module:
            self._module = cls.__module__
            set_rng_seed()
            set_up = getattr(sys.modules.get(cls.__module__), "setUpModule", None)
            self._module_verdict = self._run_fixture(Phase.SETTING_UP_MODULE, "setUpModule", set_up)
        if self._runs_class_fixtures():
            set_rng_seed()  # So that setUpClass builds the same data in a rerun.
            name, set_up = f"{self._class_name}.setUpClass", getattr(cls, "setUpClass", None)
            self._class_verdict = self._run_fixture(Phase.SETTING_UP_CLASS, name, set_up)

    def _runs_class_fixtures(self) -> bool:
        if self._class is None or self._module_verdict:
            return False
        return unittest_api.skip_reason(self._class) is None

    def _tear_down_class(self) -> None:
        if self._runs_class_fixtures():
            cls, name = self._class, f"{self._class_name}.tearDownClass"
            if not self._class_verdict:
                self._run_fixture(Phase.TEARING_DOWN, name, getattr(cls, "tearDownClass", None))
            if unittest_api.class_cleanups(cls):
                self._run_fixture(Phase.TEARING_DOWN, name, cls.doClassCleanups)
                for info in unittest_api.class_cleanup_errors(cls):
                    self._report_error(name, info)
        self._class = self._class_verdict = None

    def _tear_down_module(self) -> None:
        if self._module is not None:
            tear_down = getattr(sys.modules.get(self._module), "tearDownModule", None)
            if not self._module_verdict:
                self._run_fixture(Phase.TEARING_DOWN, "tearDownModule", tear_down)
            self._run_fixture(Phase.TEARING_DOWN, "tearDownModule", unittest.doModuleCleanups)
        self._module = self._module_verdict = None

    def _run_fixture(
        self, phase: Phase, name: str, function: Callable[[], object] | None
    ) -> Verdict | None:
        """Call a fixture. If it fails or skips, return the verdict of the tests that need it."""
        if function is None:
            return None
        verdict: Verdict | None = None

        def step() -> None:
            nonlocal verdict
            with unittest_api.buffering_output(self.result):
                background.install_hooks()  # The file may have replaced them as it was imported.
                try:
                    function()
                    background.raise_failure()
                    if fault := faults.detect_fault(name):
                        raise fault
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    if is_skip(error):
                        verdict = "skipped", str(error)
                        return
                    faults.detect_fault(name)
                    verdict = "not_run", f"{name} failed"
                    self._report_error(name, sys.exc_info())

        self._listener.run_step(phase, name, events.TestParams(), step)
        if output := self._listener.take_output():
            self._listener.emit(events.OutputCaptured(self._path, output))
        return verdict

    def _report_error(self, name: str, info: Any) -> None:
        failure = self.result.failure_info("error", info)
        self._listener.emit(SessionError(self._path, name, failure, self._listener.take_output()))
        if self.result.failfast or faults.active_fault():
            self.result.stop()


class ResultCollector(unittest.TestResult):
    """Gathers what a test reports to unittest into one outcome.

    unittest's own lists are filled too, since tests and their ``run`` methods may read them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.debugs = False
        self._verdict: Verdict | None = None
        self._failures: list[FailureInfo] = []
        self._expectations: tuple[events.ExpectationUse, ...] = ()
        self._explanation = ""

    def note_expectations(self, uses: tuple[events.ExpectationUse, ...], explanation: str) -> None:
        """Record which expectations applied to the test, and how they changed its outcome."""
        self._expectations, self._explanation = uses, explanation

    def take_expectations(self) -> tuple[events.ExpectationUse, ...]:
        uses, self._expectations, self._explanation = self._expectations, (), ""
        return uses

    def take_verdict(self) -> tuple[Outcome, str, tuple[FailureInfo, ...]]:
        """Return the outcome, reason and failures of the test that has just run, and reset."""
        verdict, self._verdict = self._verdict, None
        if not self._failures:
            if verdict:
                return *verdict, ()
            return "error", "", (FailureInfo.from_message(_NO_OUTCOME, "UsageError"),)
        failures, self._failures = tuple(self._failures), []
        if outcome := events.worst_outcome(failures):
            return outcome, "", failures
        return *(verdict or ("skipped", failures[0].message)), failures

    def failure_info(self, outcome: Outcome, info: Any, test: Any = _NO_TEST) -> FailureInfo:
        """Describe an exception, given in the form of ``sys.exc_info()``."""
        text = unittest_api.format_exception(self, info, test)
        return FailureInfo.from_exception(outcome, info[1], text)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._verdict = "passed", self._explanation

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        if label := unittest_api.subtest_label(test):
            self._failures.append(FailureInfo("skipped", "SkipTest", str(reason), "", label))
        else:
            self._verdict = "skipped", str(reason)

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        if is_skip(err[1]):
            return self.addSkip(test, str(err[1]))
        self.expectedFailures.append((test, ""))
        self._verdict = "expected_failure", str(err[1]) if isinstance(err[1], KnownFailure) else ""
        return None

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        super().addUnexpectedSuccess(test)
        text = self._explanation or _UNEXPECTED_SUCCESS
        self._failures.append(FailureInfo("unexpected_success", "", text, text))

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.failures.append((test, self._add_exception("failed", test, err)))

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        if is_skip(err[1]):
            self.addSkip(test, str(err[1]))
        else:
            self.errors.append((test, self._add_exception("error", test, err)))

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is None:
            self._verdict = "passed", ""
        elif issubclass(err[0], test.failureException):
            self.addFailure(subtest, err)
        else:
            self.addError(subtest, err)

    def _add_exception(self, outcome: Outcome, test: unittest.TestCase, info: Any) -> str:
        failure = self.failure_info(outcome, info, test)
        self._failures.append(failure._replace(subtest=unittest_api.subtest_label(test)))
        if self.debugs and info[2]:
            post_mortem(info[2], failure.text)
        if self.failfast:
            self.stop()
        return failure.text


def is_skip(error: BaseException) -> bool:
    """Return whether an exception skips a test. A helper of a unittest file may use pytest's."""
    pytest_skip = getattr(getattr(sys.modules.get("pytest"), "skip", None), "Exception", ())
    return isinstance(error, (unittest.SkipTest, pytest_skip))


def showing_warnings() -> AbstractContextManager[object]:
    """Show each warning once, as unittest's runner does unless Python was given ``-W``."""
    return warnings.catch_warnings(action=None if sys.warnoptions else "default")


def error_info(error: BaseException) -> FailureInfo:
    """Describe an exception that was raised outside any test."""
    return ResultCollector().failure_info("error", _exc_info(error))


def background_errors(path: str) -> list[SessionError]:
    """At the end of a run, return the errors of the threads that its tests left running."""
    errors = background.take_failures()
    return [SessionError(path, "after the tests", error_info(error)) for error in errors]


def _exc_info(error: BaseException) -> Any:
    return type(error), error, error.__traceback__
