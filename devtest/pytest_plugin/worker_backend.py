"""The back end by which a worker of ``devtest run`` runs the items that pytest has collected.

``worker_session.py`` starts pytest, and hands the items over.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from time import perf_counter
from typing import Any

import pytest

from devtest._base import events, rerun_command, settings
from devtest._base.events import FailureInfo, Outcome, TestDescription, TestParams
from devtest._base.settings import RunConfig
from devtest._compat import pytest_api
from devtest.core.generation.variants import generated_device_type
from devtest.devices import faults
from devtest.errors import suggestion
from devtest.pytest_plugin.hooks import case_fingerprints
from devtest.pytest_plugin.nodes import DevtestItem, runs_alone
from devtest.runner.protocol import CollectionDone, Phase, StopRequested, file_at
from devtest.runner.worker import collection, debugger
from devtest.runner.worker.collection import TestItem, params_of, unique_name
from devtest.runner.worker.executor import Backend, Verdict
from devtest.runner.worker.main import WorkerSession

_UNEXPECTED_SUCCESS = re.compile(r"^(\[XPASS|(Failed: )?Unexpected success)")


class PytestBackend(Backend):
    """Runs items by file and name. It is also the plugin that receives their reports."""

    def __init__(self, worker: WorkerSession, session: pytest.Session) -> None:
        self._worker, self._session, self._filter = worker, session, worker.test_filter()
        self._items_by_file: dict[str, dict[str, pytest.Item]] = {}
        self._modules: dict[str, str] = {}
        self._items: dict[str, pytest.Item] = {}
        self._path = self._last_path = ""
        """The file of the next test, and that of the last one, whose fixtures may still be up."""
        self._reports: list[pytest.TestReport] = []
        self._has_stopped = self.has_reported_failure = False

    def add_file(
        self, path: str, collected: Sequence[pytest.Item], names: Sequence[str]
    ) -> CollectionDone:
        """Select among a file's items. ``names`` are those on the command line, if any."""
        seen: Counter[str] = Counter()
        items = {unique_name(_name_of(item), seen): item for item in collected}
        matches = {name: _tests_matching(name, items) for name in names}
        unknown = (name for name in matches if not matches[name])
        unmatched = {n: f"No test is named {n!r}.{suggestion(n, items)}" for n in unknown}
        if matches:
            items = {name: items[name] for found in matches.values() for name in found}
        if self._worker.spec.config.devices:
            self._worker.device_types |= {getattr(x, "device_type", None) for x in items.values()}
        items = {name: item for name, item in items.items() if self._allows(name, item)}
        module = getattr(collected[0], "module", None) if collected else None
        self._items_by_file[path], self._modules[path] = items, getattr(module, "__name__", "")
        classes = [list(group) for _, group in itertools.groupby(items, lambda n: items[n].parent)]
        details = unmatched, set(self._filter.ops_seen), case_fingerprints(list(collected))
        return CollectionDone(path, self._modules[path], classes, *details)

    @property
    def files(self) -> list[str]:
        return list(self._items_by_file)

    def _allows(self, name: str, item: pytest.Item) -> bool:
        runs_plain_tests = self._worker.spec.device_group.runs_plain_tests
        if isinstance(item, DevtestItem):
            runs_here = runs_plain_tests or generated_device_type(item.case, item.originalname)
            return bool(runs_here) and self._filter.allows(item.case, item.originalname)
        return runs_plain_tests and self._filter.allows_plain(f"{item.path.stem}.{name}")

    @functools.cached_property
    def _successors(self) -> dict[pytest.Item, pytest.Item | None]:
        """The item after each one. Files run in any order, so the first follows the last."""
        items = [item for each in self._items_by_file.values() for item in each.values()]
        following = [*items[1:], items[0] if len(items) > 1 else None]
        return dict(zip(items, following, strict=True))

    def start_file(self, path: str) -> RunConfig:
        """Take the next names to be from this file, and return the configuration of its tests."""
        self._path, self._items = path, self._items_by_file[path]
        command, module = file_at(path).command, self._modules[path]
        return settings.run_config()._replace(command=command, module=module)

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

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self, report: pytest.TestReport) -> None:
        if self._session.config.getoption("usepdb", False):
            debugger.show_failure(report.longreprtext)

    def run(self, name: str) -> None:
        item, journal, session = self._items[name], self._worker.journal, self._session
        self._last_path, stop_reason = self._path, ""
        params = (
            params_of(_test_item(name, item)) if isinstance(item, DevtestItem) else TestParams()
        )
        journal.begin(Phase.TESTING, name, params, self._path)
        noted: list[tuple[events.ExpectationUse, ...]] = [()]
        vars(item).update(note_expectations=lambda uses, explanation: noted.append(uses))
        self._reports, start = [], perf_counter()
        try:
            # If another test comes next after all, tear_down_for removes what it does not share.
            following = None if name == self._worker.final_test else self._successors[item]
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            failures = list(_failures_in(self._reports))
        except pytest.exit.Exception as request:
            failures = [FailureInfo("error", "Exit", str(request), f"pytest.exit: {request}")]
            stop_reason = f"pytest.exit was called: {request}"
        seconds = perf_counter() - start
        if fault := faults.detect_fault(name):
            failures.append(FailureInfo.from_exception("error", fault, str(fault)))
        command = rerun_command.rerun(settings.run_config(), name, device=params.device)
        incidents = tuple(_with_one_rerun(failure, item, command) for failure in failures)
        outcome, reason = _verdict(self._reports, incidents)
        details = incidents, journal.take_output(), params, noted[-1]
        journal.emit(events.TestFinished(self._path, name, outcome, seconds, reason, *details))
        self.has_reported_failure |= outcome in events.FAILING_OUTCOMES
        if stop_reason := stop_reason or str(session.shouldstop or session.shouldfail or ""):
            self._has_stopped = True
            if not faults.active_fault():  # After a fault, another worker goes on.
                journal.emit(StopRequested(stop_reason))
            if not self.has_reported_failure:
                self._report_error("exit", "Interrupted", f"pytest was told to stop: {stop_reason}")

    def tear_down_for(self, name: str | None) -> None:
        item = None if name is None else self._items[name]
        if tear_down := pytest_api.pending_teardown(self._session, item):
            self._worker.journal.begin(Phase.TEARING_DOWN, "teardown", file=self._last_path)
            if error := pytest.CallInfo.from_call(tear_down, "teardown").excinfo:
                self._report_error("teardown", error.typename, str(error.getrepr(style="short")))
            elif fault := faults.detect_fault("A fixture's teardown"):
                self._report_error("teardown", type(fault).__name__, str(fault))
            self._worker.flush_output(self._last_path)

    def should_stop(self) -> bool:
        return self._has_stopped or bool(faults.active_fault())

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
        self.has_reported_failure = True
        error = error_in(self._last_path, step, error_type, text)
        self._worker.journal.emit(error._replace(output=self._worker.journal.take_output()))


def error_in(path: str, step: str, error_type: str, text: str) -> events.SessionError:
    """Return an error outside any test, from pytest's text for it."""
    failure = FailureInfo("error", error_type, text.strip().rpartition("\n")[2], text)
    return events.SessionError(path, step, failure, "")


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
            return "skipped", getattr(report, "devtest_unsupported", "") or skip_reason(report)
    if any(report.when == "call" for report in reports):
        return "passed", ""
    return "not_run", "pytest did not call it"


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(reason).removeprefix("Skipped: ")
