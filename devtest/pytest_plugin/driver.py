"""Running a file through pytest, inside a worker of ``devtest run``."""

import contextlib
import io
import itertools
import sys
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any

import pytest

from devtest import commands, settings
from devtest.case import faults
from devtest.errors import BadOption, UsageError
from devtest.events import RED, Described, Facets, Incident, Outcome, Problem, Result, Use
from devtest.execution.collection import Entry
from devtest.execution.describing import describe, facets_of, shown_value
from devtest.execution.desk import Desk
from devtest.execution.filters import Filter
from devtest.generate.metaclass import generated_for
from devtest.pytest_plugin.nodes import DevtestItem
from devtest.runner.protocol import Declined, Found, Phase

# The worker captures output and stacks itself, and the supervisor keeps the history.
_FLAGS = ("-s", "-p", "no:faulthandler", "--color=no", "--tb=short", "--maxfail=0")


def run_through_pytest(desk: Desk) -> None:
    source = desk.order.source
    targets = [f"{source.file}::{_as_node(name)}" for name in source.names] or [source.file]
    driver = _Driver(desk)
    with driver.muting:
        driver.muting.enter_context(contextlib.redirect_stdout(io.StringIO()))
        locals_flag = ["--showlocals"] * desk.order.request.show_locals
        status = pytest.main([*_FLAGS, *locals_flag, *targets], [driver])
    if driver.error:
        raise driver.error
    if desk.phase is not Phase.EXITING and not driver.has_explained:
        if source.names and status == pytest.ExitCode.USAGE_ERROR:
            raise BadOption(f"{source.file}: {desk.journal.take_output().strip()}")
        raise UsageError(f"pytest ended with {status!r} before it had run the file.")


class _Driver:
    """A plugin that takes the place of pytest's loop and of its console."""

    def __init__(self, desk: Desk) -> None:
        self._desk, self._journal = desk, desk.journal
        self.muting = contextlib.ExitStack()
        """Open until pytest's console has taken hold of a stream that nobody reads."""
        self.error: BaseException | None = None
        self.has_explained = False
        self._reports: list[pytest.TestReport] = []
        self._uses: tuple[Use, ...] = ()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """The project's ``addopts`` may ask for xdist."""
        vars(config.option).update(numprocesses=0, dist="no", tx=[])
        return (yield)

    def pytest_sessionstart(self) -> None:
        self.muting.close()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._journal.emit(Declined(_skip_reason(report)))
        elif report.failed:
            self._complain(Phase.IMPORTING.value, "CollectError", report.longreprtext)
        self.has_explained |= not report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if error := call.excinfo:
            is_failure = error.errisinstance((AssertionError, pytest.fail.Exception))
            report.devtest_error = is_failure, error.typename, error.exconly().partition(": ")[2]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            if session.items or not self.has_explained:
                self._serve(session)
        except BaseException as error:  # pytest would make a report of it, which nobody reads.
            self.error = error
        return True

    def _serve(self, session: pytest.Session) -> None:
        desk, wanted = self._desk, self._desk.filter()
        items = {
            name: item for name, item in _named(session.items) if self._wants(wanted, name, item)
        }
        classes = [list(names) for _, names in itertools.groupby(items, lambda n: items[n].parent)]
        module = next((item.module.__name__ for item in items.values() if _has_module(item)), "")
        with desk.serving(Found(module, classes, {}, wanted.ops_seen)):
            for name in desk.assignments(lambda: False):
                item = items[name]
                self._tear_down_for(session, item)
                if faults.standing_fault():
                    break
                if desk.order.request.only_describes:
                    self._journal.emit(_described(desk.file, name, item))
                elif not desk.defers(name, getattr(item, "obj", None), getattr(item, "cls", None)):
                    self._run(name, item)
            self._tear_down_for(session, None)

    def _wants(self, wanted: Filter, name: str, item: pytest.Item) -> bool:
        takes_plain_tests = self._desk.order.lane.takes_plain_tests
        if isinstance(item, DevtestItem):
            is_ours = takes_plain_tests or bool(generated_for(item.case, item.originalname))
            return is_ours and wanted.allows(item.case, item.originalname)
        return takes_plain_tests and wanted.allows_plain(f"{item.path.stem}.{name}")

    def _tear_down_for(self, session: pytest.Session, item: pytest.Item | None) -> None:
        """pytest wants to know the next test as it runs one, which is too soon for a worker."""
        state = session._setupstate
        if state.stack and (item is None or next(reversed(state.stack)) is not item.parent):
            self._journal.begin(Phase.TEARING_DOWN, "teardown")
            call = pytest.CallInfo.from_call(lambda: state.teardown_exact(item), "teardown")
            if call.excinfo:
                text = str(call.excinfo.getrepr(style="short"))
                self._complain("teardown", call.excinfo.typename, text)
            elif fault := faults.new_fault("A fixture's teardown"):
                self._complain("teardown", type(fault).__name__, str(fault))
            self._desk.pass_on_output()

    def _run(self, name: str, item: pytest.Item) -> None:
        facets = facets_of(_entry(name, item)) if isinstance(item, DevtestItem) else Facets()
        self._journal.begin(Phase.TESTING, name, facets)
        self._reports, self._uses, start = [], (), perf_counter()
        vars(item)["note_expectations"] = lambda uses, account: setattr(self, "_uses", uses)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        seconds, incidents = perf_counter() - start, list(_incidents(self._reports))
        if fault := faults.new_fault(name):
            incidents.append(Incident("error", type(fault).__name__, str(fault), f"{fault}\n"))
        rerun = f"Rerun: {commands.rerun(settings.run_options(), name, device=facets.device)}\n"
        whole = tuple(
            i if "Rerun: " in i.text else i._replace(text=i.text + rerun) for i in incidents
        )
        outcome, reason = _verdict(self._reports, whole)
        details = whole, self._journal.take_output(), facets, self._uses
        self._journal.emit(Result(self._desk.file, name, outcome, seconds, reason, *details))

    def _complain(self, name: str, kind: str, text: str) -> None:
        incident = Incident("error", kind, text.strip().rpartition("\n")[2], text)
        self._journal.emit(Problem(self._desk.file, name, incident, self._journal.take_output()))


def _as_node(name: str) -> str:
    path, bracket, parameters = name.partition("[")
    return path.replace(".", "::") + bracket + parameters


def _named(items: list[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
    seen: dict[str, int] = {}
    for item in items:
        path, bracket, parameters = item.nodeid.partition("::")[2].partition("[")
        name = path.replace("::", ".") + bracket + parameters
        seen[name] = count = seen.get(name, 0) + 1
        yield name if count == 1 else f"{name}#{count}", item


def _has_module(item: Any) -> bool:
    return getattr(getattr(item, "module", None), "__name__", None) in sys.modules


def _entry(name: str, item: DevtestItem) -> Entry:
    return Entry(name, item.case, item.originalname)


def _described(file: str, name: str, item: pytest.Item) -> Described:
    from _pytest.skipping import evaluate_skip_marks

    if isinstance(item, DevtestItem):
        described = describe(file, _entry(name, item))
    else:
        given = getattr(getattr(item, "callspec", None), "params", {})
        location = f"{file}:{(item.reportinfo()[1] or 0) + 1}"
        parameters = {key: shown_value(value) for key, value in given.items()}
        described = Described(file, name, name.partition("[")[0], location, parameters, None, "")
    skip = evaluate_skip_marks(item)
    return described._replace(outcome="skipped", reason=skip.reason) if skip else described


def _incidents(reports: list[pytest.TestReport]) -> Iterator[Incident]:
    for report in reports:
        if report.failed:
            text = report.longreprtext.rstrip("\n") + "\n"
            is_failure, kind, message = getattr(report, "devtest_error", (True, "", text.strip()))
            outcome: Outcome = "failed" if is_failure and report.when == "call" else "error"
            if not kind and text.lower().startswith(("[xpass", "unexpected success")):
                outcome = "unexpected_success"
            yield Incident(outcome, kind, message, text)


def _verdict(
    reports: list[pytest.TestReport], incidents: tuple[Incident, ...]
) -> tuple[Outcome, str]:
    if red := [incident.outcome for incident in incidents if incident.outcome in RED]:
        return min(red), ""  # An error comes before a failure in the alphabet too.
    for report in reports:
        if report.skipped and not hasattr(report, "context"):  # A subtest's report has one.
            if hasattr(report, "wasxfail"):
                return "expected_failure", report.wasxfail
            return "skipped", _skip_reason(report)
    if any(report.when == "call" for report in reports):
        return "passed", ""
    return "not_run", "pytest did not call it"


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(reason).removeprefix("Skipped: ")
