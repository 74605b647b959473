"""The parent's side of the ranks: starting them, listening to them, and stopping them."""

import atexit
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess

from devtest.distributed import rank as rank_process
from devtest.distributed.launch import handing_over
from devtest.distributed.rank import Assignment
from devtest.distributed.verdict import Record, judge

# After one rank has failed, the others get this long to report failures of their own.
_GRACE_SECONDS = 1.0
# A process that a rank forked may hold its pipes open, and so hide its end from `wait`.
_POLL_SECONDS = 0.2


class World:
    """The processes that run one test."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self.processes: list[BaseProcess] = []
        self._records: list[Record] = []
        self._pipes: dict[Connection, Record] = {}
        self._stopped = False

    def start(self, size: int, process_class: Callable[..., BaseProcess]) -> None:
        # Ctrl-C skips a test's cleanups, and multiprocessing waits for its children at exit.
        atexit.register(self.stop)
        with handing_over() as surroundings:
            for rank in range(size):
                ours, theirs = Pipe()
                arguments = (rank, self._assignment, surroundings, theirs)
                process = process_class(
                    target=rank_process.main, name=f"rank {rank}", args=arguments
                )
                with theirs:
                    process.start()
                self.processes.append(process)
                self._records.append(Record(rank))
                self._pipes[ours] = self._records[rank]

    def finish(self) -> Exception | None:
        """Wait for the ranks, and return what the test should raise."""
        try:
            self._listen()
        finally:
            self.stop()
        for record in self._records:
            stack_file = self._assignment.stack_file(record.rank)
            record.stacks = stack_file.read_text(errors="replace") if stack_file.exists() else ""
        return judge(self._records, self._assignment.timeout)

    def _listen(self) -> None:
        """Return once all ranks have ended, one has gone wrong, or the time is up."""
        deadline = time.monotonic() + self._assignment.timeout
        while (running := self._update()) and time.monotonic() < deadline:
            if any(record.has_given_up for record in self._records):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            wait([*self._pipes, *(process.sentinel for process in running)], _POLL_SECONDS)

    def _update(self) -> list[BaseProcess]:
        """Bring the records up to date, and return the processes that are still running."""
        # Exit codes come first: what a rank said before it ended is then sure to be read.
        for record, process in zip(self._records, self.processes, strict=True):
            record.exit_code = process.exitcode
        for pipe, record in list(self._pipes.items()):
            try:
                while pipe.poll():
                    record.reports.append(pipe.recv())
            except (EOFError, OSError):
                del self._pipes[pipe]
                pipe.close()
        return [self.processes[r.rank] for r in self._records if r.exit_code is None]

    def stop(self) -> None:
        """End every rank, and whatever it started. A rank that is asked first leaves its stack."""
        if self._stopped:
            return
        self._stopped = True
        atexit.unregister(self.stop)
        for process in self.processes:
            if process.is_alive():
                process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
            assert process.pid is not None
            rank_process.kill_group(process.pid)
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
