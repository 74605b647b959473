"""What an xdist worker leaves for the controller, which has no torch and collects no test."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypedDict

import pytest

from devtest._base.events import case_order_mismatch, unused_devices_message

_KEY = "devtest"


class Findings(TypedDict):
    """What one process has learnt that concerns the whole run, and no single test."""

    failures: list[str]
    unused_devices: list[str]
    numbering: dict[str, str]


class Notes(TypedDict, total=False):
    refusal: str
    """Why the options cannot be followed."""
    fault: str
    """The device fault for which the worker ended early."""
    samples: dict[str, int]
    """The totals of ``SampleLog``, if one sample was asked for."""
    findings: Findings


def notes_of(holder: Any) -> Notes | None:
    """Return the notes in a worker's config or in its node, or None if this is neither."""
    output = getattr(holder, "workeroutput", None)
    return None if output is None else output.setdefault(_KEY, {})


def judge_samples(session: pytest.Session, samples: Mapping[str, int]) -> None:
    """Keep a run from passing if none of its tests had the sample that was asked for."""
    if samples.keys() == {"unmet"} and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        session.shouldfail = "no test has the sample that was asked for"


def judge_run(session: pytest.Session, processes: Sequence[Findings]) -> None:
    """Keep a run from passing if its processes have found a reason, and show the reason."""
    complaints = [failure for each in processes for failure in each["failures"]]
    complaints += filter(None, [case_order_mismatch(each["numbering"] for each in processes)])
    unused = set.intersection(*[set(each["unused_devices"]) for each in processes] or [set()])
    if session.exitstatus == pytest.ExitCode.OK:
        if complaints or session.testsfailed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif unused and not session.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            complaints.append(unused_devices_message(sorted(unused)))
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        for complaint in complaints:
            reporter.write_line(f"\ndevtest: {complaint}", red=True)


class Controller:
    def __init__(self, session: pytest.Session, distributor: Any) -> None:
        self._session, self._distributor = session, distributor
        self._refusal: str | None = None
        self._samples: Counter[str] = Counter()
        self._findings: list[Findings] = []

    def pytest_testnodedown(self, node: Any) -> None:
        notes = notes_of(node) or {}
        self._refusal = notes.get("refusal", self._refusal)
        self._samples.update(notes.get("samples"))
        if "findings" in notes:
            self._findings.append(notes["findings"])
        if (fault := notes.get("fault")) and self._may_go_on(node.workeroutput, fault):
            node.workeroutput["shouldstop"] = False
            self._replace(node, fault)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result = yield
        if self._refusal:
            raise pytest.UsageError(self._refusal)
        return result

    def pytest_sessionfinish(self) -> None:
        judge_samples(self._session, self._samples)
        if self._findings:
            judge_run(self._session, self._findings)

    def _may_go_on(self, output: dict[str, Any], fault: str) -> bool:
        """Say whether the fault is the only reason to stop: there is also ``-x``, and Ctrl-C."""
        return (
            output["shouldstop"] == fault
            and output["exitstatus"] in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            and not (output["shouldfail"] or self._distributor.shouldstop)
        )

    def _replace(self, node: Any, fault: str) -> None:
        distributor, scheduler = self._distributor, self._distributor.sched
        if node not in scheduler.nodes:
            return
        if hasattr(scheduler, "node2pending"):
            _ready_by_test(scheduler, node)
        elif hasattr(scheduler, "assigned_work"):
            _ready_by_scope(scheduler, node)
        if scheduler.remove_node(node):
            distributor.report_line(f"\nreplacing worker {node.gateway.id}: {fault}")
            distributor.shuttingdown = False
            distributor._clone_node(node)


def _ready_by_test(scheduler: Any, node: Any) -> None:
    """Prepare ``load``, ``worksteal`` or ``each`` to take back all of a worker's tests."""
    if pending := scheduler.node2pending[node]:
        pending.insert(0, pending[0])  # The first is dropped, as the test that crashed.
        collected = scheduler.node2collection  # `each` leaves replacements out of this.
        collected.setdefault(node, next(iter(collected.values())))


def _ready_by_scope(scheduler: Any, node: Any) -> None:
    """Do the same for ``loadscope`` and its kin, which in older versions of xdist would hang."""
    work = scheduler.assigned_work[node]
    for finished in [scope for scope, tests in work.items() if all(tests.values())]:
        del work[finished]

    def reschedule(worker: Any) -> None:
        # A replacement needs its collection, and then two tests before it starts on the first.
        for _ in range(2 if worker in scheduler.registered_collections else 0):
            type(scheduler)._reschedule(scheduler, worker)

    scheduler._reschedule = reschedule
