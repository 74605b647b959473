"""The parent's side of the ranks: starting them, collecting their results, and stopping them."""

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

from devtest._base import forkserver, processes, settings
from devtest._base.processes import ChildProcess
from devtest._compat import cpython
from devtest.distributed import preload
from devtest.distributed.rank import RankConfig, SpawnContext
from devtest.distributed.results import RankResult, RankStatus

# After one rank has failed, the others get this long to report failures of their own.
_GRACE_SECONDS = 1.0
# A process that a rank forked may hold its pipes open, and so hide its exit from `wait`.
_POLL_SECONDS = 0.2


class RankPool:
    """The ranks that are this process's children."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.is_stopped = False
        self._results: dict[ChildProcess, RankResult] = {}
        self._folder = forkserver.temporary_folder()
        # Ctrl-C skips a test's cleanups, and multiprocessing waits for its children at exit.
        atexit.register(self.stop)

    def start(self, config: RankConfig, process_class: forkserver.ProcessClass | None) -> None:
        """Start the ranks: from the fork server, unless ``process_class`` is given."""
        if not config.rendezvous.own_ranks:
            return
        server = preload.current_server()
        is_forked = forkserver.CAN_FORK and process_class is None
        with contextlib.ExitStack() as stack:
            # A Connection is the standard library's way to send a file descriptor.
            streams = {}
            if sys.platform != "win32":
                for descriptor in (1, 2):
                    stream = Connection(os.dup(descriptor), readable=False)
                    streams[descriptor] = stack.enter_context(stream)
            server_folder = server.folder if is_forked else None
            context = SpawnContext(streams, cpython.main_module_location(), server_folder)
            for rank in config.rendezvous.own_ranks:
                child = ChildProcess(
                    server,
                    "devtest.distributed.rank:main",
                    rank,
                    config,
                    context,
                    self._stack_file(rank),
                    environment=settings.child_environment(),
                    name=f"rank {rank}",
                    process_class=process_class,
                )
                self.processes.append(child.process)
                self._results[child] = RankResult(rank)

    def assign(self, test_name: str | None) -> None:
        """Give waiting ranks another test, and start new results. None tells them to exit."""
        for child, result in self._results.items():
            self._results[child] = RankResult(result.rank)
            child.send(test_name)

    def release(self) -> None:
        """Tell waiting ranks to exit. What they report until then counts for the same test."""
        for child, result in self._results.items():
            result.messages = [m for m in result.messages if m.status != RankStatus.WAITING]
            child.send(None)

    def wait(self, timeout: float, is_aborted: Callable[[], bool] = bool) -> list[RankResult]:
        """Return the results once no rank is busy, one has failed, or the time is up.

        If any rank is still busy then, all are stopped. ``is_aborted`` says whether a rank of
        another parent has failed.
        """
        results = list(self._results.values())
        deadline = time.monotonic() + timeout
        while (busy := self._poll()) and (remaining := deadline - time.monotonic()) > 0:
            if any(result.has_aborted for result in results) or is_aborted():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            wait(
                [each for child in busy for each in child.waitables], min(remaining, _POLL_SECONDS)
            )
        if busy:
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
        """Update the results, and return the ranks that are still busy."""
        for child, result in self._results.items():
            # The exit code comes first, so that no message sent before the exit is missed.
            result.exit_code = child.exit_code
            result.messages += iter(child.receive, None)
        return [child for child, result in self._results.items() if result.is_busy]

    def _stop_processes(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            processes.stop(list(self._results))
            for child in self._results:
                child.close()

    def _stack_file(self, rank: int) -> Path:
        return self._folder / f"stack-{rank}.txt"
