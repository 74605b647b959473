"""The parent's side of the ranks: starting them, listening to them, and stopping them."""

import atexit
import contextlib
import dataclasses
import shutil
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from devtest._base import forkserver, processes, settings
from devtest._base.forkserver import temporary_folder
from devtest.distributed import preload, rank as rank_process
from devtest.distributed.launch import handing_over
from devtest.distributed.rank import Assignment, stack_file
from devtest.distributed.reports import Kind, Record

# After one rank has failed, the others get this long to report failures of their own.
_GRACE_SECONDS = 1.0
# A process that a rank forked may hold its pipes open, and so hide its end from `wait`.
_POLL_SECONDS = 0.2


@dataclasses.dataclass
class _Child:
    child: processes.ChildProcess
    record: Record

    def tell(self, test_name: str | None) -> None:
        self.child.send(test_name)

    def update(self) -> None:
        self.record.exit_code = self.child.exit_code
        self.record.reports += iter(self.child.receive, None)


class World:
    """The ranks that are this process's children."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.is_stopped = False
        self._children: list[_Child] = []
        self._folder = temporary_folder()
        # Ctrl-C skips a test's cleanups, and multiprocessing waits for its children at exit.
        atexit.register(self.stop)

    def start(self, assignment: Assignment, proc: Callable[..., BaseProcess] | None) -> None:
        """Start the ranks, with the ``Process`` class ``proc`` if one is given."""
        if not assignment.meeting.own_ranks:
            return
        server = preload.current_server()
        ties = rank_process.Ties(
            self._folder, server.folder if forkserver.CAN_FORK and not proc else None
        )
        with handing_over() as surroundings:
            for rank in assignment.meeting.own_ranks:
                child = processes.ChildProcess(
                    server,
                    "devtest.distributed.rank:main",
                    rank,
                    assignment,
                    surroundings,
                    ties,
                    environment=settings.child_environment(),
                    name=f"rank {rank}",
                    process_class=proc,
                )
                self.processes.append(child.process)
                self._children.append(_Child(child, Record(rank)))

    def assign(self, test_name: str | None) -> None:
        """Give waiting ranks a new test, with new records. None tells them to end."""
        for child in self._children:
            child.record = Record(child.record.rank)
            child.tell(test_name)

    def release(self) -> None:
        """Let waiting ranks end. What they still do counts for the same test."""
        for child in self._children:
            child.record.reports = [r for r in child.record.reports if r.kind != Kind.WAITING]
            child.tell(None)

    def listen(self, timeout: float, is_alarmed: Callable[[], bool] = bool) -> list[Record]:
        """Return once no rank is busy, one has gone wrong, or the time is up.

        If any is still busy then, all are stopped. ``is_alarmed`` speaks for ranks elsewhere.
        """
        records = [child.record for child in self._children]
        deadline = time.monotonic() + timeout
        while (busy := self._busy()) and (left := deadline - time.monotonic()) > 0:
            if any(record.has_given_up for record in records) or is_alarmed():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            wait([each for rank in busy for each in rank.child.waitables], min(left, _POLL_SECONDS))
        if busy:
            self._end_processes()
        for record in records:
            with contextlib.suppress(FileNotFoundError):
                record.stacks = stack_file(self._folder, record.rank).read_text(errors="replace")
        return records

    def _busy(self) -> list[_Child]:
        for child in self._children:
            child.update()
        return [child for child in self._children if child.record.is_busy]

    def stop(self) -> None:
        """End every rank, and whatever it started."""
        atexit.unregister(self.stop)
        self._end_processes()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end_processes(self) -> None:
        """Ask first, so that each rank leaves its stack."""
        if self.is_stopped:
            return
        self.is_stopped = True
        processes.stop([rank.child for rank in self._children])
        for rank in self._children:
            rank.child.close()
