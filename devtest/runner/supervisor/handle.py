"""One worker, as its supervisor sees it."""

import contextlib
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Pipe
from typing import Any

from devtest._base import processes
from devtest._base.events import FailureInfo, Outcome
from devtest.runner.capture import OutputCollector
from devtest.runner.protocol import (
    JournalEntry,
    JournalReader,
    Phase,
    StepStarted,
    WorkerFinished,
    WorkerSpec,
)
from devtest.runner.supervisor.server import Server

_LAST_WORDS_SECONDS = 1.0
_WAITING = StepStarted(Phase.WAITING, Phase.WAITING.value)


class Handle:
    def __init__(self, server: Server, order: WorkerSpec) -> None:
        self.order = order
        self.step = StepStarted(Phase.STARTING, Phase.STARTING.value)
        """What it was last known to be doing."""
        self.said_farewell = False
        self._output = ""
        self._journal = JournalReader(order.files.journal)
        self._collector = OutputCollector(order.files)
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = server.start(order, theirs)
        self._pid = self._process.pid or 0
        self._since = time.monotonic()

    @property
    def waitables(self) -> list[Any]:
        return [self._process.sentinel, *([] if self._pipe.closed else [self._pipe])]

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def step_seconds(self) -> float:
        return time.monotonic() - self._since

    def asks_for_work(self) -> bool:
        try:
            return not self._pipe.closed and self._pipe.poll() and bool(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self._pipe.close()
            return False

    def send(self, batch: list[str] | None) -> None:
        with contextlib.suppress(OSError):  # Its death is about to be noticed.
            self._pipe.send(batch)

    def notes(self) -> Iterator[JournalEntry]:
        """Yield what is new in the journal. ``step`` is that of the note in hand."""
        moved = False
        for note in self._journal.read():
            if type(note) is StepStarted:
                self.step, moved = note, True
                continue
            self.said_farewell |= type(note) is WorkerFinished
            yield note
        if moved:
            self._since = time.monotonic()

    def end_step(self) -> None:
        """Note that the step has had its result, so that it is not blamed for a later death."""
        self.step, self._since = _WAITING, time.monotonic()

    def stop(self) -> None:
        """End the worker and all that it started. It is asked first, so that it leaves a stack."""
        import psutil

        self._output, family = self.output(), []
        with contextlib.suppress(psutil.Error):  # Some may have left its process group.
            family = psutil.Process(self._pid).children(recursive=True)
        self._process.terminate()
        self._process.join(_LAST_WORDS_SECONDS)
        self._process.kill()
        self.kill_group()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._process.join()

    def output(self) -> str:
        """Return what its last step wrote, even if that ended as the worker was being stopped."""
        return self._collector.read() or self._output

    def last_words(self, outcome: Outcome, kind: str, message: str) -> FailureInfo:
        """Make the account of a step that the worker did not live through."""
        files = self.order.files
        stack = processes.users_stacks(files.last_stack.read_text(errors="replace"))
        if not stack:
            step, _, dump = files.recent_stack.read_text("utf-8", "replace").partition("\n")
            if step == ascii(self.step.name):
                stack = processes.users_stacks(dump, "Stack when last seen")
        return FailureInfo(outcome, kind, message, f"{stack}{kind}: {message}\n")

    def cause_of_death(self) -> str:
        assert self.exit_code is not None
        cause = f"The worker {processes.cause_of_death(self.exit_code)}"
        if -self.exit_code == getattr(signal, "SIGKILL", None):
            return f"{cause}, which is what the system does when memory runs out"
        return cause

    def kill_group(self) -> None:
        """End what it left running, and itself if only the server's death made it seem dead."""
        processes.kill_group(self._pid)

    def close(self) -> None:
        self._pipe.close()
        self._journal.close()
        self._collector.close()
        self._process.close()
        for path in self.order.files:
            with contextlib.suppress(OSError):
                path.unlink()
