"""Support for pytest in several processes: pytest-xdist, and ``torchrun -m pytest``.

xdist's controller collects no tests and does not import torch, and neither does this module. Each
worker sends the controller a ``ProcessSummary`` when it exits. The controller decides the exit
status from those, and replaces a worker whose device has become unusable. Workers use file locks to
run a ``@serialTest`` alone.

Under torchrun only rank 0 reports, and every process exits with the same status.
"""

import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import pytest

from devtest._base.events import case_order_mismatch, unused_devices_message
from devtest._compat.pytest_api import discard_reports, replace_xdist_worker

if TYPE_CHECKING:
    from devtest.distributed.torchrun import TorchrunSession

_POLL_SECONDS = 0.002


class ProcessSummary(TypedDict):
    """What one process has found that concerns the whole run, and not a single test."""

    late_failures: list[str]
    unused_devices: list[str]
    numbering: dict[str, str]
    sample_counters: list[str]
    """With ``--sample``, the keys of ``sample_totals`` that the tests have increased."""


class XdistOutput(TypedDict, total=False):
    """What a worker sends to the controller when it exits."""

    summary: ProcessSummary
    usage_error: str
    device_fault: str
    simulation: str


def worker_output(config_or_node: Any) -> XdistOutput | None:
    """Return the output in a worker's config or in its node, or None outside an xdist worker."""
    output = getattr(config_or_node, "workeroutput", None)
    return None if output is None else output.setdefault("devtest", {})


def apply_summaries(session: pytest.Session, summaries: Sequence[ProcessSummary]) -> None:
    """Fail the run if its processes have found a reason to, and print it.

    A run without xdist calls this too, with its own summary.
    """
    errors = [failure for summary in summaries for failure in summary["late_failures"]]
    if mismatch := case_order_mismatch(summary["numbering"] for summary in summaries):
        errors.append(mismatch)
    unused = set.intersection(*(set(summary["unused_devices"]) for summary in summaries))
    sample_counters = {key for summary in summaries for key in summary["sample_counters"]}
    if session.exitstatus == pytest.ExitCode.OK:
        if errors or session.testsfailed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif unused and not session.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            errors.append(unused_devices_message(sorted(unused)))
        elif sample_counters == {"unmet"}:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            session.shouldfail = "no test has the sample that was asked for"
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        for error in errors:
            reporter.write_line(f"\ndevtest: {error}", red=True)


class ControllerHooks:
    """The hooks of xdist's controller.

    A worker with an unusable device exits normally, so that its fixtures are torn down and its
    coverage is kept. It is then replaced here.
    """

    def __init__(self, session: pytest.Session, dsession: Any) -> None:
        self._session, self._dsession = session, dsession
        self._usage_error: str | None = None
        self._summaries: list[ProcessSummary] = []

    def pytest_testnodedown(self, node: Any) -> None:
        output = worker_output(node) or {}
        self._usage_error = output.get("usage_error", self._usage_error)
        if "summary" in output:
            self._summaries.append(output["summary"])
        fault = output.get("device_fault")
        if fault and self._stopped_only_for_fault(node.workeroutput, fault):
            node.workeroutput["shouldstop"] = False
            replace_xdist_worker(self._dsession, node, fault)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result = yield
        if self._usage_error:
            raise pytest.UsageError(self._usage_error)
        return result

    def pytest_sessionfinish(self) -> None:
        if self._summaries:
            apply_summaries(self._session, self._summaries)

    def _stopped_only_for_fault(self, output: dict[str, Any], fault: str) -> bool:
        """Return whether a worker stopped only for the fault, and not for ``-x`` or Ctrl-C too."""
        return (
            output["shouldstop"] == fault
            and output["exitstatus"] in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            and not (output["shouldfail"] or self._dsession.shouldstop)
        )


class SerialTestLock:
    """A worker's hook that keeps the other workers idle during a ``@serialTest``.

    Each worker holds its own lock during an ordinary test, and can acquire it only while it holds
    a shared lock, the gate. A serial test keeps the gate, and first waits for running tests to end.
    """

    def __init__(self, config: pytest.Config, is_serial: Callable[[pytest.Item], bool]) -> None:
        from filelock import FileLock

        worker = config.workerinput  # type: ignore[attr-defined]
        own_temp = config.getoption("basetemp", None)
        shared_temp = Path(own_temp).parent if own_temp else Path(tempfile.gettempdir())
        self._folder = shared_temp / f"devtest-locks-{worker['testrunuid']}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._is_serial, self._make_lock = is_serial, FileLock
        self._gate = FileLock(self._folder / "gate")
        self._own_lock = FileLock(self._folder / f"{worker['workerid']}.busy")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._gate.acquire(poll_interval=_POLL_SECONDS):
            if self._is_serial(item):
                for path in self._folder.glob("*.busy"):
                    with self._make_lock(path).acquire(poll_interval=_POLL_SECONDS):
                        pass
                return (yield)
            own_lock = self._own_lock.acquire(poll_interval=_POLL_SECONDS)
        with own_lock:
            return (yield)


def join_torchrun(config: pytest.Config) -> None:
    """Register ``_TorchrunHooks``, if torchrun has started this process."""
    from devtest.distributed import torchrun

    if launch := torchrun.join():
        config.pluginmanager.register(_TorchrunHooks(launch))
        if not launch.is_leader:
            discard_reports(config)


class _TorchrunHooks:
    """Exchanges failures between the ranks at the end, so that all of them report the same."""

    def __init__(self, launch: "TorchrunSession") -> None:
        self._launch = launch
        self._failed: dict[str, pytest.TestReport] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.setdefault(report.nodeid, report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        uncollected = {"collection": "pytest could not collect."} if session.testsfailed else {}
        try:
            return (yield)
        finally:
            texts = {test: report.longreprtext for test, report in self._failed.items()}
            for test, text in self._launch.exchange_failures(uncollected | texts).items():
                file, _, name = test.partition("::")
                location = (file, None, name.replace("::", ".") or test)
                report = pytest.TestReport(test, location, {}, "failed", text, "teardown")
                session.config.hook.pytest_runtest_logreport(report=report)
            self._share_output()

    def _share_output(self) -> None:
        """Add what the other ranks printed to the report of each failure."""
        from devtest.distributed.torchrun import END_OF_RUN

        printed = {test: report.sections[:] for test, report in self._failed.items()}
        for rank, answer in enumerate(self._launch.gather([END_OF_RUN], printed)):
            if rank and answer and answer.value:
                for test in answer.value.keys() & self._failed.keys():
                    sections = [(f"{name}, rank {rank}", text) for name, text in answer.value[test]]
                    self._failed[test].sections += sections
