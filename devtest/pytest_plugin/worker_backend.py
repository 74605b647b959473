"""Running a file through pytest, inside a worker of ``devtest run``."""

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

from devtest._base import rerun_command as commands, settings
from devtest._base.events import (
    ExpectationUse,
    FailureInfo,
    Notice,
    Outcome,
    SessionError,
    TestDescription,
    TestFinished,
    TestParams,
    UnsupportedReason,
    worst_outcome,
)
from devtest.core import faults
from devtest.core.generation.variants import generated_device_type
from devtest.errors import UsageError, suggestion
from devtest.pytest_plugin import options
from devtest.pytest_plugin.nodes import DevtestItem
from devtest.pytest_plugin.runtest import case_fingerprints
from devtest.runner.protocol import CollectionDone, ModuleSkipped, Phase
from devtest.runner.worker.collection import (
    TestItem,
    describe,
    facets_of,
    format_parameter,
    unique_name,
)
from devtest.runner.worker.filters import TestFilter
from devtest.runner.worker.loading import extend_path
from devtest.runner.worker.main_block import replacing_run_tests, take_replacement
from devtest.runner.worker.routing import has_own_loader
from devtest.runner.worker.session import WorkerSession

# The worker captures output itself, and the supervisor decides when to stop.
_FLAGS = ("-s", "--color=no", "--tb=short", "--maxfail=0")
_DEFAULT_NORECURSEDIRS = sorted("*.egg .* _darcs build CVS dist node_modules venv {arch}".split())  # noqa: SIM905
_UNEXPECTED_SUCCESS = re.compile(r"^(\[XPASS|(Failed: )?Unexpected success)")


def run_through_pytest(desk: WorkerSession) -> None:
    driver = _Driver(desk)
    extend_path(Path(desk.file))
    with driver.muting, replacing_run_tests(_refuse_run_tests):
        driver.muting.enter_context(contextlib.redirect_stdout(io.StringIO()))
        locals_flag = ["--showlocals"] * desk.order.request.show_locals
        status = pytest.main([*_FLAGS, *locals_flag, desk.file], [driver])
    desk.journal.keep_last_stack()
    if driver.error:
        raise driver.error
    is_fine = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if not (driver.has_explained or (is_fine and desk.phase is Phase.EXITING)):
        raise UsageError(f"pytest ended with status {int(status)}, which no test accounts for.")


def _refuse_run_tests() -> None:
    raise UsageError('pytest runs this file. Call run_tests under `if __name__ == "__main__":`.')


class _Driver:
    """A plugin that takes the place of pytest's loop and of its console."""

    def __init__(self, desk: WorkerSession) -> None:
        self.__name__ = options.DRIVER  # pluggy registers it under this.
        self._desk, self._journal = desk, desk.journal
        self.muting = contextlib.ExitStack()
        """Open until pytest's console has taken hold of a stream that nobody reads."""
        self.error: BaseException | None = None
        self.has_explained = False
        self._reports: list[pytest.TestReport] = []
        self._uses: tuple[ExpectationUse, ...] = ()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """The project's ``addopts`` may ask for xdist, for a report, or for other files."""
        vars(config.option).update(numprocesses=0, dist="no", tx=[], xmlpath=None)
        config.args = [self._desk.file]
        return (yield)

    def pytest_sessionstart(self) -> None:
        self.muting.close()
        self._journal.keep_last_stack()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        """A file that a search found is left out if pytest's own search would leave it out."""
        file, config = Path(self._desk.file).absolute(), session.config
        # Our search has told these from the output of a build, which pytest's default does not.
        if sorted(patterns := config.getini("norecursedirs")) == _DEFAULT_NORECURSEDIRS:
            patterns[:] = [pattern for pattern in patterns if pattern not in ("build", "dist")]
        paths = [file, *(p for p in file.parents if config.rootpath in p.parents)]
        if self._desk.order.source.was_named or not any(
            session.gethookproxy(path.parent).pytest_ignore_collect(
                collection_path=path, config=config
            )
            for path in paths
        ):
            return None
        self._journal.emit(Notice(f"{self._desk.file} is left out, as pytest is configured to do."))
        self.has_explained = True
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._journal.emit(ModuleSkipped(_skip_reason(report)))
        elif report.failed:
            self._complain(Phase.IMPORTING.value, "CollectError", report.longreprtext)
        self.has_explained |= not report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if error := call.excinfo:
            is_failure = error.errisinstance((AssertionError, pytest.fail.Exception))
            outcome: Outcome = "failed" if is_failure else "error"
            report.devtest_error = FailureInfo.from_exception(outcome, error.value, "")
            if report.skipped and isinstance(getattr(error.value, "msg", ""), UnsupportedReason):
                report.devtest_unsupported = error.value.msg  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        self.has_explained |= report.failed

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
        take_replacement()  # From here on, a call of run_tests is a test's own.
        everything = dict(_named(session.items))
        if not everything:
            desk.explain_emptiness()
        asked = {name: _meant_by(name, everything) for name in desk.order.source.names}
        chosen = (name for names in asked.values() for name in names) if asked else everything
        items = {name: everything[name] for name in chosen}
        if desk.order.request.selection.devices:
            desk.device_types = {getattr(item, "device_type", None) for item in items.values()}
        items = {name: item for name, item in items.items() if self._wants(wanted, name, item)}
        classes = [list(names) for _, names in itertools.groupby(items, lambda n: items[n].parent)]
        module = getattr(session.items[0], "module", None) if everything else None
        if module and has_own_loader(module) and not asked:
            text = (
                "pytest runs this file, and ignores its load_tests. Move that to a file of its own."
            )
            self._complain("collection", "UsageError", text)
        unmatched = {
            name: f"No test is named {name!r}.{suggestion(name, everything)}"
            for name in asked
            if not asked[name]
        }
        numbering = case_fingerprints(session.items)
        found = CollectionDone(
            getattr(module, "__name__", ""), classes, unmatched, wanted.ops_seen, numbering
        )
        with desk.serving(found):
            for name in desk.assignments(faults.active_fault):
                item = items[name]
                self._tear_down_for(session, item)
                if faults.active_fault():
                    break
                if desk.order.request.only_describes:
                    self._journal.emit(_described(desk.file, name, item))
                elif not desk.defers(name, getattr(item, "obj", None), getattr(item, "cls", None)):
                    self._run(name, item)
            self._tear_down_for(session, None)

    def _wants(self, wanted: TestFilter, name: str, item: pytest.Item) -> bool:
        takes_plain_tests = self._desk.order.lane.takes_plain_tests
        if isinstance(item, DevtestItem):
            is_ours = takes_plain_tests or bool(generated_device_type(item.case, item.originalname))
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
            elif fault := faults.detect_fault("A fixture's teardown"):
                self._complain("teardown", type(fault).__name__, str(fault))
            self._desk.pass_on_output()

    def _run(self, name: str, item: pytest.Item) -> None:
        facets = facets_of(_entry(name, item)) if isinstance(item, DevtestItem) else TestParams()
        self._journal.begin(Phase.TESTING, name, facets)
        self._reports, self._uses, start = [], (), perf_counter()
        item.note_expectations = self._note_expectations  # type: ignore[attr-defined]
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=item.parent)
            incidents = list(_incidents(self._reports))
        except pytest.exit.Exception as request:
            incidents = [FailureInfo("error", "Exit", str(request), f"pytest.exit: {request}")]
        seconds = perf_counter() - start
        if fault := faults.detect_fault(name):
            incidents.append(FailureInfo("error", type(fault).__name__, str(fault), str(fault)))
        rerun = commands.rerun(settings.run_config(), name, device=facets.device)
        whole = tuple(incident.with_rerun(rerun) for incident in incidents)
        outcome, reason = _verdict(self._reports, whole)
        details = whole, self._journal.take_output(), facets, self._uses
        self._journal.emit(TestFinished(self._desk.file, name, outcome, seconds, reason, *details))

    def _note_expectations(self, uses: tuple[ExpectationUse, ...], account: str) -> None:
        self._uses = uses

    def _complain(self, name: str, kind: str, text: str) -> None:
        incident = FailureInfo("error", kind, text.strip().rpartition("\n")[2], text)
        self._journal.emit(
            SessionError(self._desk.file, name, incident, self._journal.take_output())
        )


def _named(items: list[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
    seen: Counter[str] = Counter()
    return ((unique_name(_name_of(item), seen), item) for item in items)


def _name_of(item: pytest.Item) -> str:
    if isinstance(item, DevtestItem):  # Its name may hold `::`, as one made from "aten::add" does.
        return f"{item.parent.name}.{item.name}"
    return _name_in(item.nodeid)


def _name_in(nodeid: str) -> str:
    path, bracket, parameters = nodeid.partition("::")[2].partition("[")
    return path.replace("::", ".") + bracket + parameters


def _meant_by(asked: str, items: dict[str, pytest.Item]) -> list[str]:
    """Find the tests meant by a name or its first parts, as generated or as in the source."""
    if asked in items:
        return [asked]
    asked = _name_in(f"::{asked}")

    def is_meant(name: str, item: pytest.Item) -> bool:
        ids = item.source_ids() if isinstance(item, DevtestItem) else ()
        return any(
            each == asked or each.startswith((f"{asked}.", f"{asked}["))
            for each in (name, *map(_name_in, ids))
        )

    return [name for name, item in items.items() if is_meant(name, item)]


def _entry(name: str, item: DevtestItem) -> TestItem:
    return TestItem(name, item.case, item.originalname)


def _described(file: str, name: str, item: pytest.Item) -> TestDescription:
    from _pytest.skipping import evaluate_skip_marks

    if isinstance(item, DevtestItem):
        described = describe(file, _entry(name, item))
    else:
        given = getattr(getattr(item, "callspec", None), "params", {})
        location = f"{file}:{(item.reportinfo()[1] or 0) + 1}"
        parameters = {key: format_parameter(value) for key, value in given.items()}
        described = TestDescription(
            file, name, name.partition("[")[0], location, parameters, None, ""
        )
    skip = evaluate_skip_marks(item)
    return described._replace(outcome="skipped", reason=skip.reason) if skip else described


def _incidents(reports: list[pytest.TestReport]) -> Iterator[FailureInfo]:
    for report in reports:
        if report.failed:
            text = report.longreprtext.rstrip("\n") + "\n"
            error = getattr(report, "devtest_error", FailureInfo("failed", "", text.strip(), ""))
            outcome: Outcome = error.outcome if report.when == "call" else "error"
            if error.type in ("", "Failed") and _UNEXPECTED_SUCCESS.search(text):
                outcome = "unexpected_success"
            has_fault = error.device_fault or hasattr(report, "devtest_device_fault")
            # pytest indents the note with the rerun command, so `with_rerun` adds a plain line.
            yield error._replace(outcome=outcome, text=text, rerun="", device_fault=has_fault)


def _verdict(
    reports: list[pytest.TestReport], incidents: tuple[FailureInfo, ...]
) -> tuple[Outcome, str]:
    if red := worst_outcome(incidents):
        return red, ""
    for report in reports:
        if report.skipped and not hasattr(report, "context"):  # A subtest's report has one.
            if hasattr(report, "wasxfail"):
                return "expected_failure", report.wasxfail
            if hasattr(report, "devtest_unsupported"):
                return "skipped", report.devtest_unsupported
            return "skipped", _skip_reason(report)
    if any(report.when == "call" for report in reports):
        return "passed", ""
    return "not_run", "pytest did not call it"


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return str(reason).removeprefix("Skipped: ")
