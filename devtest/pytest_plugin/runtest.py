"""What pytest must do differently while devtest's tests run."""

import contextlib
import inspect
import traceback
import unittest
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from devtest._base import settings
from devtest._base.running_test import sample_totals
from devtest.core import background, faults, invoke
from devtest.core.accounting import account_for
from devtest.core.accounting.source import SourceFile
from devtest.core.generation import parameters
from devtest.core.global_state import set_rng_seed
from devtest.core.marks import Mark, Misuse, class_marks, marks_of, with_hidden_marks
from devtest.core.testcase import TestCase
from devtest.devices import selection
from devtest.errors import UsageError
from devtest.pytest_plugin import options
from devtest.pytest_plugin.nodes import DevtestItem
from devtest.pytest_plugin.xdist import Findings, judge_run, judge_samples, notes_of
from devtest.runner import exit_guard
from devtest.runner.worker import main_block


class Running:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._samples_before = sample_totals.copy()
        self._seeded: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        """Seed a test's own fixtures, so that a rerun gives it the same data."""
        if isinstance(request.node, DevtestItem) and request.node is not self._seeded:
            self._seeded = request.node
            # With the test's own seed, a fixture's tensor would equal the test's first one.
            set_rng_seed(settings.run_config().seed + 1)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        """Keep ``pytest.mark.xfail`` from excusing a misuse."""
        report: pytest.TestReport = yield
        if (
            call.excinfo
            and call.excinfo.errisinstance(UsageError)
            and isinstance(item, DevtestItem)
        ):
            overturn(report)
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if settings.run_config().sample is None:
            return
        samples = dict(sample_totals - self._samples_before)
        if (notes := notes_of(self._config)) is None:
            judge_samples(session, samples)
        else:
            notes["samples"] = samples


class Containment:
    """``TestCase.run`` checks only its own span. This also covers fixtures and other tests."""

    def __init__(self) -> None:
        self._blamed: str | None = None
        self._culprit: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        report: pytest.TestReport = yield
        if item is self._culprit and call.when == "setup":  # A plugin is giving it a second try.
            self._blamed = None
        # Another kind of test may poison a device on purpose, and have a fixture that mends it.
        if isinstance(item, DevtestItem) or call.when == "teardown":
            unreported = faults.detect_fault(_name_of(item, call.when))
            if fault := faults.active_fault():
                if fault != self._blamed:
                    self._culprit = item
                    _blame(report, str(unreported or fault), explained=not unreported)
                _stop(item, fault)
            self._blamed = fault
        return report


def overturn(report: pytest.TestReport) -> None:
    """Make a report red, whatever marks its test has."""
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)


def _name_of(item: pytest.Item, phase: str) -> str:
    if not isinstance(item, DevtestItem):
        return item.nodeid
    return f"{item.parent.name}.{item.name}" + ("" if phase == "call" else f", in its {phase},")


def _blame(report: pytest.TestReport, fault: str, explained: bool) -> None:
    if report.longrepr is None or isinstance(report.longrepr, tuple):  # A pass or a skip.
        report.longrepr = f"DeviceFault: {fault}"
    elif not (explained and report.failed):
        report.sections.append(("Device fault", fault))
    vars(report)["devtest_device_fault"] = True  # For a worker of `devtest run`.
    overturn(report)


def _stop(item: pytest.Item, fault: str) -> None:
    session = item.session
    if (notes := notes_of(item.config)) is not None:
        notes["fault"] = session.shouldstop = fault
    elif not session.shouldfail and getattr(
        getattr(item, "cls", None), "stops_on_device_fault", True
    ):
        later = len(session.items) - 1 - session.items.index(item)
        session.shouldfail = f"{fault}; later tests not run: {later}" if later else fault


__unittest = __tracebackhide__ = True


class Verdicts:
    """The hooks that make every failure, and every test that did not run, reach the verdict."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._files: set[str] = set()
        self._device_types: set[str] = set()
        self._late: list[Exception] = []
        self._numbering: dict[str, str] = {}
        # A worker of `devtest run` has its supervisor for all that concerns the whole run.
        self._is_supervised = config.pluginmanager.has_plugin(options.DRIVER)
        if not self._is_supervised:
            undo = contextlib.ExitStack()
            config.add_cleanup(undo.close)
            undo.enter_context(background.watching())
            self._exit_guard = undo.enter_context(contextlib.ExitStack())
            self._exit_guard.enter_context(exit_guard.failing_on_exit(self._stop_capturing))

    def _stop_capturing(self) -> None:
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture()

    def prepare(self, collector: pytest.Module, cleanups_before: int) -> None:
        """Finish a module that has just been imported. It added the module cleanups after these."""
        module = collector.obj
        source = SourceFile.of(module, caches_bytecode=True)
        if source and str(collector.path) not in self._files:
            self._files.add(str(collector.path))
            main_block.run_main_block(module, source)
            account_for(module, source, runner="pytest")
        _run_module_cleanups(collector, cleanups_before)

    def _covers(self, item: pytest.Item) -> bool:
        return str(item.path) in self._files

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Look at the tests before ``-k`` and the other filters do."""
        if options.unchecked_names(self._config, "device"):
            self._device_types = {i.device_type for i in items if isinstance(i, DevtestItem)}
        if notes_of(self._config) is not None:
            self._numbering = case_fingerprints([item for item in items if self._covers(item)])
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        background.install_hooks()  # pytest has its own, which before 8.4 it sets for each phase.
        if marks := unread_marks(item):
            raise invoke.usage_error(item.obj, _complaint_about(marks))  # type: ignore[attr-defined]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        background.install_hooks()
        if not (isinstance(item, pytest.Function) and self._covers(item)):
            return (yield)
        is_unittest = isinstance(item.instance, unittest.TestCase)
        with _checking_method(item) if is_unittest else _checking_function(item):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        background.install_hooks()
        yield
        if self._covers(item):
            background.raise_failure()
        else:  # pytest's own rules hold for this test, but not for a thread that one of ours left.
            self._late += filter(self._was_raised_in_our_files, background.take_failures())

    def _was_raised_in_our_files(self, error: Exception) -> bool:
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code.co_filename in self._files for frame, _ in frames)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Judge the run before the other hooks, since one of them may call ``os._exit``."""
        if not self._is_supervised:
            self._conclude(session)
        yield

    def _conclude(self, session: pytest.Session) -> None:
        background.wait_for_threads()
        errors = (*self._late, *background.take_failures())
        flagged = options.unchecked_names(self._config, "device")
        findings = Findings(
            failures=[
                f"After its test ended:\n{''.join(traceback.format_exception(e))}" for e in errors
            ],
            unused_devices=selection.unused(flagged, self._device_types),
            numbering=self._numbering,
        )
        if (notes := notes_of(self._config)) is None:
            judge_run(session, [findings])
        else:
            notes["findings"] = findings
        if session.exitstatus == pytest.ExitCode.OK:
            self._exit_guard.close()  # A conftest.py may end with os._exit(0), to skip a slow exit.
        else:
            exit_guard.keep_failing_status()

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception) and excinfo.value.returncode == 0:
            self._late.append(RuntimeError("pytest.exit ended the run early, with status 0."))


@contextlib.contextmanager
def _checking_method(item: pytest.Function) -> Iterator[None]:
    if not isinstance(item.instance, TestCase):
        invoke.add_call_checks(item.instance)
    started: list[object] = []
    vars(item).update(startTest=started.append)  # The item is the test's TestResult.
    yield
    if not (started or getattr(item, "_excinfo", None)):
        raise invoke.usage_error(item.obj, invoke.NEVER_STARTED)


@contextlib.contextmanager
def _checking_function(item: pytest.Function) -> Iterator[None]:
    function = item.obj
    if not inspect.isasyncgenfunction(function):  # pytest refuses those itself.
        item.obj = invoke.with_result_checks(None, function)
    try:
        yield
    finally:
        item.obj = function


def unread_marks(item: pytest.Item) -> list[Mark]:
    """Return the marks of a test outside any TestCase that nothing will act on."""
    if not isinstance(item, pytest.Function) or issubclass(item.cls or object, unittest.TestCase):
        return []
    function = with_hidden_marks(item.obj, item.originalname, item.cls)
    marks = [mark for mark in marks_of(function) if not mark.works_on_any_function]
    if item.cls and not hasattr(function, "variant"):
        marks += [mark for mark in class_marks(item.cls) if not mark.is_read_by_runners]
    return marks


def _complaint_about(marks: list[Mark]) -> str:
    if misuses := [mark for mark in marks if isinstance(mark, Misuse)]:
        return misuses[0].complaint
    if any(mark.generates_tests for mark in marks):
        problem = "has a decorator that generates tests, but nothing instantiated it."
    else:
        problem = "has a decorator of devtest's that has no effect outside a TestCase."
    return (
        f"{problem}\nPut it in a devtest.TestCase, and call "
        "instantiate_device_type_tests(TheClass, globals())."
    )


def case_fingerprints(items: list[pytest.Item]) -> dict[str, str]:
    """Return ``numbering.fingerprints``, with the values of pytest's own parameters."""
    cases = sorted(
        ((item.nodeid, item.callspec.params) for item in items if hasattr(item, "callspec")),
        key=lambda case: case[0],
    )
    return parameters.order_fingerprints(
        (nodeid.partition("[")[0], params) for nodeid, params in cases
    )


def _run_module_cleanups(collector: pytest.Module, before: int) -> None:
    """Have ``unittest.addModuleCleanup`` work, which pytest does not.

    unittest keeps one list for all modules, so the others' entries are held back meanwhile.
    """
    registered: list[Any] = unittest.case._module_cleanups  # type: ignore[attr-defined]
    own = registered[before:]
    others: list[Any] = []
    del registered[before:]
    set_up, tear_down = collector.setup, collector.teardown

    def setup() -> None:
        others[:], registered[:], own[:] = registered[:], own[:], []
        set_up()

    def teardown() -> None:
        try:
            tear_down()
            unittest.doModuleCleanups()
        finally:
            registered[:] = others

    vars(collector).update(setup=setup, teardown=teardown)
