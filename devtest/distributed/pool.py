"""The parent's side of its ranks: starting them, collecting their results and stopping them."""

import atexit
import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from devtest._base import processes, settings
from devtest._base.processes import ChildProcess
from devtest.distributed import ranks, server, template
from devtest.distributed.ranks import RankConfig
from devtest.distributed.results import RankResult, RankStatus

# After one rank has failed, the others get this long to report failures of their own.
_GRACE_SECONDS = 1.0
# Polling is needed because a process that a rank forked may keep its pipes open after it exits.
_POLL_SECONDS = 0.2
# Windows cannot send a descriptor, and there each rank inherits stdout and stderr anyway.
_STREAMS = () if sys.platform == "win32" else (1, 2)


class RankPool:
    """The ranks that are this process's children."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.is_stopped = False
        self._results: dict[ChildProcess, RankResult] = {}
        # The forks of a template take its parent to be dead once this handle is dropped.
        self._template: template.RankTemplate | None = None
        self._folder = processes.temporary_folder()
        # Ctrl-C skips a test's cleanups, and multiprocessing waits for its children at exit.
        atexit.register(self.stop)

    def start(self, config: RankConfig, process_class: processes.ProcessClass | None) -> None:
        """Start the ranks: as forks of a template or the server, unless given ``process_class``."""
        if not config.rendezvous.own_ranks:
            return
        fork_server = server.current()
        is_forking = processes.CAN_FORK and process_class is None
        server_folder = fork_server.folder if is_forking else None
        # A Connection is the standard library's way to send a descriptor. It closes when dropped.
        streams = {number: Connection(os.dup(number), readable=False) for number in _STREAMS}
        if is_forking:
            self._template = template.ready_for(config, fork_server, streams)
        for rank in config.rendezvous.own_ranks:
            args = (rank, config, streams, self._stack_file(rank), server_folder)
            child = self._template.fork(*args) if self._template else None
            child = child or ChildProcess(
                fork_server,
                f"{ranks.__name__}:rank_main",
                *args,
                environment=settings.child_environment(),
                name=f"rank {rank}",
                process_class=process_class,
            )
            self.processes.append(child.process)
            self._results[child] = RankResult(rank)

    def assign(self, test_name: str | None) -> None:
        """Clear the results, and give the waiting ranks another test. None tells them to exit."""
        for child, result in self._results.items():
            self._results[child] = RankResult(result.rank)
            child.send(test_name)

    def release(self) -> None:
        """Tell waiting ranks to exit. What they report until then counts for the same test."""
        for child, result in self._results.items():
            result.messages = [m for m in result.messages if m.status != RankStatus.WAITING]
            child.send(None)

    def wait(self, timeout: float, is_aborted: Callable[[], bool] = bool) -> list[RankResult]:
        """Return the results once no rank is running, one has failed, or the time is up.

        If any rank is still running then, all are stopped. ``is_aborted`` says whether a rank of
        another parent has failed.
        """
        results = list(self._results.values())
        deadline = time.monotonic() + timeout
        while (running := self._poll()) and (remaining := deadline - time.monotonic()) > 0:
            if any(result.ends_the_test for result in results) or is_aborted():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            waitables = [each for child in running for each in child.waitables]
            wait(waitables, min(remaining, _POLL_SECONDS))
        if running:
            self._stop_processes()
        for result in results:
            with contextlib.suppress(FileNotFoundError):
                result.stack_dump = self._stack_file(result.rank).read_text(errors="replace")
        return results

    def stop(self) -> None:
        """End every rank, and whatever it started."""
        atexit.unregister(self.stop)
        self._stop_processes()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _poll(self) -> list[ChildProcess]:
        """Update the results, and return the ranks that are still running."""
        for child, result in self._results.items():
            # The exit code comes first, so that no message sent before the exit is missed.
            result.exit_code = child.exit_code
            result.messages += iter(child.receive, None)
        return [child for child, result in self._results.items() if result.is_running]

    def _stop_processes(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            processes.stop(list(self._results))
            for child in self._results:
                child.close()

    def _stack_file(self, rank: int) -> Path:
        return self._folder / f"stack-{rank}.txt"
