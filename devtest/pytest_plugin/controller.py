"""The hooks of xdist's controller: a worker with a poisoned device is replaced.

Such a worker ends in good order, so its fixtures are torn down and its coverage is kept. xdist has
no way to replace a worker but as a crash, which would blame a second test and soon use up
``--max-worker-restart``. So this module hands the worker's tests back itself.
"""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from devtest.pytest_plugin.worker_notes import judge_samples, notes_of


class Controller:
    def __init__(self, session: pytest.Session, distributor: Any) -> None:
        self._session, self._distributor = session, distributor
        self._refusal: str | None = None
        self._samples: Counter[str] = Counter()

    def pytest_testnodedown(self, node: Any) -> None:
        notes = notes_of(node) or {}
        self._refusal = notes.get("refusal", self._refusal)
        self._samples.update(notes.get("samples"))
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
        # Schedulers with this list drop its first test as the one that crashed, so add a spare.
        if pending := getattr(scheduler, "node2pending", {}).get(node):
            pending.insert(0, pending[0])
            # With --dist=each, xdist forgets to record what a replacement collected.
            collected = scheduler.node2collection
            collected.setdefault(node, next(iter(collected.values())))
        if scheduler.remove_node(node):
            distributor.report_line(f"\nreplacing worker {node.gateway.id}: {fault}")
            distributor.shuttingdown = False
            distributor._clone_node(node)
