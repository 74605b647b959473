"""The back end by which a worker of ``devtest run`` runs a file through pytest.

It is built on this plugin's items, so the runner reaches it only by the name in ``Loader.PYTEST``.
"""

import contextlib
import io
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import pytest

from devtest._base import events, rerun_command, settings
from devtest._base.events import FailureInfo, Outcome, TestDescription, TestParams
from devtest._compat import pytest_api
from devtest.core.generation.variants import generated_device_type
from devtest.devices import faults
from devtest.errors import UsageError, suggestion
from devtest.pytest_plugin import options
from devtest.pytest_plugin.hooks import case_fingerprints
from devtest.pytest_plugin.nodes import DevtestItem, runs_alone
from devtest.runner.protocol import CollectionDone, ModuleSkipped, Phase
from devtest.runner.worker import collection
from devtest.runner.worker.collection import TestFilter, TestItem, params_of, unique_name
from devtest.runner.worker.executor import Backend, Verdict
from devtest.runner.worker.loading import extend_path, has_own_load_tests, report_no_tests
from devtest.runner.worker.main import WorkerSession
from devtest.runner.worker.main_block import replacing_run_tests, take_replacement

# The worker captures output itself, and the supervisor decides when to stop.
_FLAGS = ("-s", "--color=no", "--tb=short", "--maxfail=0")
_DEFAULT_NORECURSEDIRS = sorted("*.egg .* _darcs build CVS dist node_modules venv {arch}".split())  # noqa: SIM905
_UNEXPECTED_SUCCESS = re.compile(r"^(\[XPASS|(Failed: )?Unexpected success)")
_IGNORES_LOAD_TESTS = (
    "pytest runs this file, and ignores its load_tests. Move that to a file of its own."
)


def load_with_pytest(worker: WorkerSession) -> None:
    """Have pytest collect the worker's file, and run the tests that the supervisor hands out."""
    backend, config = PytestBackend(worker), worker.spec.config
    flags = [o.pytest_flag for o in settings.OPTIONS if o.pytest_flag and getattr(config, o.field)]
    extend_path(Path(worker.path))
    with backend.muted_stdout, replacing_run_tests(_refuse_run_tests):
        backend.muted_stdout.enter_context(contextlib.redirect_stdout(io.StringIO()))
        status = pytest.main([*_FLAGS, *flags, worker.path], [backend])
    worker.journal.dump_stacks_on_death()
    if backend.error:
        raise backend.error
    is_ok = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if not (backend.explains_status or (is_ok and worker.phase is Phase.EXITING)):
        raise UsageError(f"pytest ended with status {int(status)}, which no test accounts for.")


def _refuse_run_tests() -> None:
    raise UsageError('pytest runs this file. Call run_tests under `if __name__ == "__main__":`.')


class PytestBackend(Backend):
    """A pytest plugin that replaces pytest's run loop and console with those of the worker."""

    def __init__(self, worker: WorkerSession) -> None:
        self.__name__ = options.WORKER_PLUGIN  # pluggy registers it under this name.
        self._worker, self._journal, self._path = worker, worker.journal, worker.path
        self._emit = worker.journal.emit
        self.muted_stdout = contextlib.ExitStack()
        """Discards stdout while pytest starts, so that its console keeps writing to a dummy."""
        self.error: BaseException | None = None
        self.explains_status = False
        """Whether a failure or a skip has been reported that explains a nonzero exit status."""
        self._items: dict[str, pytest.Item] = {}
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Override the project's ``addopts`` that ask for xdist, a report or other files."""
        vars(config.option).update(numprocesses=0, dist="no", tx=[], xmlpath=None)
        config.args = [self._path]
        return (yield)

    def pytest_sessionstart(self) -> None:
        self.muted_stdout.close()
        self._journal.dump_stacks_on_death()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        """Skip a file that was found in a folder, if pytest's own search would ignore it."""
        file, config = Path(self._path).absolute(), session.config
        # devtest's search already skips build output, so a `build` or `dist` here holds tests.
        if sorted(patterns := config.getini("norecursedirs")) == _DEFAULT_NORECURSEDIRS:
            patterns[:] = [pattern for pattern in patterns if pattern not in ("build", "dist")]
        paths = [file, *(p for p in file.parents if config.rootpath in p.parents)]

        def is_ignored(path: Path) -> object:
            hooks = session.gethookproxy(path.parent)
            return hooks.pytest_ignore_collect(collection_path=path, config=config)

        if self._worker.spec.file.was_named or not any(map(is_ignored, paths)):
            return None
        self._emit(events.Notice(f"{self._path} is left out, because pytest is set to ignore it."))
        self.explains_status = True
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._emit(ModuleSkipped(_skip_reason(report)))
        elif report.failed:
            self._report_error(Phase.IMPORTING.value, "CollectError", report.longreprtext)
        self.explains_status |= not report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if error := call.excinfo:
            is_failure = error.errisinstance((AssertionError, pytest.fail.Exception))
            outcome: Outcome = "failed" if is_failure else "error"
            report.devtest_error = FailureInfo.from_exception(outcome, error.value, "")
            # The report's own copy of the reason is plain text, and no `UnsupportedReason`.
            if isinstance(reason := getattr(error.value, "msg", ""), events.UnsupportedReason):
                report.devtest_unsupported = reason
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        self.explains_status |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            if session.items or not self.explains_status:
                self._serve(session)
        except BaseException as error:  # pytest would print it to the discarded stream.
            self.error = error
        return True

    def _serve(self, session: pytest.Session) -> None:
        """Select among the items that pytest has collected, and hand them to the worker's loop."""
        self._session, worker, test_filter = session, self._worker, self._worker.test_filter()
        take_replacement()  # From here on, a call of run_tests is made by a test.
        seen: Counter[str] = Counter()
        items = {unique_name(_name_of(item), seen): item for item in session.items}
        if not items:
            report_no_tests(worker)
        module = getattr(session.items[0], "module", None) if items else None
        matches = {name: _tests_matching(name, items) for name in worker.spec.file.names}
        unknown = (name for name in matches if not matches[name])
        unmatched = {n: f"No test is named {n!r}.{suggestion(n, items)}" for n in unknown}
        if matches:
            items = {name: items[name] for names in matches.values() for name in names}
        elif module and has_own_load_tests(module):
            self._report_error("collection", "UsageError", _IGNORES_LOAD_TESTS)
        if worker.spec.config.devices:
            worker.device_types = {getattr(item, "device_type", None) for item in items.values()}
        self._items = {n: item for n, item in items.items() if self._allows(test_filter, n, item)}
        groups = itertools.groupby(self._items, lambda name: items[name].parent)
        classes, numbering = [list(names) for _, names in groups], case_fingerprints(session.items)
        name, ops = getattr(module, "__name__", ""), test_filter.ops_seen
        worker.serve(self, CollectionDone(name, classes, unmatched, ops, numbering))

    def _allows(self, test_filter: TestFilter, name: str, item: pytest.Item) -> bool:
        runs_plain_tests = self._worker.spec.device_group.runs_plain_tests
        if isinstance(item, DevtestItem):
            runs_here = runs_plain_tests or generated_device_type(item.case, item.originalname)
            return bool(runs_here) and test_filter.allows(item.case, item.originalname)
        return runs_plain_tests and test_filter.allows_plain(f"{item.path.stem}.{name}")

    def run(self, name: str) -> None:
        item = self._items[name]
        params = (
            params_of(_test_item(name, item)) if isinstance(item, DevtestItem) else TestParams()
        )
        self._journal.begin(Phase.TESTING, name, params)
        noted: list[tuple[events.ExpectationUse, ...]] = [()]
        vars(item).update(note_expectations=lambda uses, explanation: noted.append(uses))
        self._reports, start = [], perf_counter()
        try:
            # The next test is not known yet, so the parent's fixtures are left for tear_down_for.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.parent)
            failures = list(_failures_in(self._reports))
        except pytest.exit.Exception as request:
            failures = [FailureInfo("error", "Exit", str(request), f"pytest.exit: {request}")]
        seconds = perf_counter() - start
        if fault := faults.detect_fault(name):
            failures.append(FailureInfo.from_exception("error", fault, str(fault)))
        command = rerun_command.rerun(settings.run_config(), name, device=params.device)
        incidents = tuple(_with_one_rerun(failure, item, command) for failure in failures)
        outcome, reason = _verdict(self._reports, incidents)
        details = incidents, self._journal.take_output(), params, noted[-1]
        self._emit(events.TestFinished(self._path, name, outcome, seconds, reason, *details))

    def tear_down_for(self, name: str | None) -> None:
        item = None if name is None else self._items[name]
        if tear_down := pytest_api.pending_teardown(self._session, item):
            self._journal.begin(Phase.TEARING_DOWN, "teardown")
            if error := pytest.CallInfo.from_call(tear_down, "teardown").excinfo:
                self._report_error("teardown", error.typename, str(error.getrepr(style="short")))
            elif fault := faults.detect_fault("A fixture's teardown"):
                self._report_error("teardown", type(fault).__name__, str(fault))
            self._worker.flush_output()

    def should_stop(self) -> bool:
        return bool(faults.active_fault())

    def describe(self, name: str) -> TestDescription:
        item = self._items[name]
        if isinstance(item, DevtestItem):
            test = collection.describe(self._path, _test_item(name, item))
        else:
            values = getattr(getattr(item, "callspec", None), "params", {})
            parameters = collection.format_parameters(values)
            function = name.partition("[")[0]
            location = f"{self._path}:{(item.reportinfo()[1] or 0) + 1}"
            test = TestDescription(self._path, name, function, location, parameters, None, "")
        reason = pytest_api.skip_mark_reason(item)
        return test if reason is None else test._replace(outcome="skipped", reason=reason)

    def is_serial(self, name: str) -> bool:
        return runs_alone(self._items[name])

    def _report_error(self, step: str, error_type: str, text: str) -> None:
        failure = FailureInfo("error", error_type, text.strip().rpartition("\n")[2], text)
        self._emit(events.SessionError(self._path, step, failure, self._journal.take_output()))


def _name_of(item: pytest.Item) -> str:
    if isinstance(item, DevtestItem):  # Its name may hold `::`, as one made from "aten::add" does.
        return f"{item.parent.name}.{item.name}"
    return _name_from_nodeid(item.nodeid)


def _name_from_nodeid(nodeid: str) -> str:
    path, bracket, parameters = nodeid.partition("::")[2].partition("[")
    return path.replace("::", ".") + bracket + parameters


def _tests_matching(requested: str, items: dict[str, pytest.Item]) -> list[str]:
    """Find the tests whose generated name or source name is, or starts with, ``requested``."""
    if requested in items:
        return [requested]
    requested = _name_from_nodeid(f"::{requested}")

    def matches(name: str, item: pytest.Item) -> bool:
        ids = item.source_ids() if isinstance(item, DevtestItem) else ()
        return any(
            each == requested or each.startswith((f"{requested}.", f"{requested}["))
            for each in (name, *map(_name_from_nodeid, ids))
        )

    return [name for name, item in items.items() if matches(name, item)]


def _test_item(name: str, item: DevtestItem) -> TestItem:
    return TestItem(name, item.case, item.originalname)


def _failures_in(reports: list[pytest.TestReport]) -> Iterator[FailureInfo]:
    for report in reports:
        if report.failed:
            text = report.longreprtext.rstrip("\n") + "\n"
            error = getattr(report, "devtest_error", FailureInfo("failed", "", text.strip(), ""))
            outcome: Outcome = error.outcome if report.when == "call" else "error"
            if error.type in ("", "Failed") and _UNEXPECTED_SUCCESS.search(text):
                outcome = "unexpected_success"
            has_fault = error.device_fault or hasattr(report, "devtest_device_fault")
            yield error._replace(outcome=outcome, text=text, device_fault=has_fault)


def _with_one_rerun(failure: FailureInfo, item: pytest.Item, command: str) -> FailureInfo:
    """End a failure with a plain ``Rerun:`` line, in place of the note that pytest has indented."""
    note = re.escape(events.RerunNote.for_command(failure.rerun))
    text = re.sub(rf"(?m)^[E |]+{note}\n", "", failure.text)
    # The note's command may add --sample, but it lacks the parameters of pytest.mark.parametrize.
    if failure.rerun and not hasattr(item, "callspec"):
        command = failure.rerun
    return failure._replace(text=text, rerun="").with_rerun(command)


def _verdict(reports: list[pytest.TestReport], failures: tuple[FailureInfo, ...]) -> Verdict:
    if outcome := events.worst_outcome(failures):
        return outcome, ""
    for report in reports:
        if report.skipped and not hasattr(report, "context"):  # A subtest's report has one.
            if hasattr(report, "wasxfail"):
                return "expected_failure", report.wasxfail
            return "skipped", getattr(report, "devtest_unsupported", "") or _skip_reason(report)
    if any(report.when == "call" for report in reports):
        return "passed", ""
    return "not_run", "pytest did not call it"


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(reason).removeprefix("Skipped: ")
