"""The hooks of xdist's controller: a worker with a poisoned device is replaced.

Such a worker ends in good order, so its fixtures are torn down and its coverage is kept. xdist has
no way to replace a worker but as a crash, which would blame a second test and soon use up
``--max-worker-restart``. So this module hands the worker's tests back itself.
"""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from devtest.pytest_plugin.worker_notes import Findings, judge_run, judge_samples, notes_of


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
