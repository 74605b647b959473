"""One worker, as its supervisor sees it."""

import contextlib
import signal
import time
from collections.abc import Iterator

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
        self.child = server.start(order)
        self._since = time.monotonic()

    @property
    def step_seconds(self) -> float:
        return time.monotonic() - self._since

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
        self._output = self.output()
        processes.stop([self.child])

    def output(self) -> str:
        """Return what its last step wrote, even if that ended as the worker was being stopped."""
        return self._collector.read() or self._output

    def last_words(self, outcome: Outcome, kind: str, message: str) -> FailureInfo:
        """Make the account of a step that the worker did not live through."""
        files = self.order.files
        stack = processes.format_stacks(files.last_stack.read_text(errors="replace"))
        if not stack:
            step, _, dump = files.recent_stack.read_text("utf-8", "replace").partition("\n")
            if step == ascii(self.step.name):
                stack = processes.format_stacks(dump, "Stack when last seen")
        return FailureInfo(outcome, kind, message, f"{stack}{kind}: {message}\n")

    def cause_of_death(self) -> str:
        assert self.child.exit_code is not None
        cause = f"The worker {processes.describe_exit(self.child.exit_code)}"
        if -self.child.exit_code == getattr(signal, "SIGKILL", None):
            return f"{cause}, which is what the system does when memory runs out"
        return cause

    def close(self) -> None:
        self.child.close()
        self._journal.close()
        self._collector.close()
        self.child.process.close()
        for path in self.order.files:
            with contextlib.suppress(OSError):
                path.unlink()
