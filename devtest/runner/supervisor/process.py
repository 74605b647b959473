"""One worker process, as its supervisor sees it."""

import contextlib
import signal
import time
from collections.abc import Iterator

from devtest._base import processes, settings
from devtest._base.events import FailureInfo, Outcome
from devtest._base.processes import ForkServer
from devtest.runner.capture import OutputCollector
from devtest.runner.protocol import JournalEntry, JournalReader, Phase, StepStarted, WorkerSpec
from devtest.runner.resources import thread_limits

WORKER_MODULE = "devtest.runner.worker.main"

_WAITING = StepStarted(Phase.WAITING, Phase.WAITING.value)


class WorkerProcess:
    """Starts a worker, and reads its journal, its output and its stacks."""

    def __init__(self, server: ForkServer, spec: WorkerSpec) -> None:
        self.spec = spec
        self.step = StepStarted(Phase.STARTING, Phase.STARTING.value)
        """What it was last known to be doing."""
        self._output_at_stop = ""
        self._journal = JournalReader(spec.files.journal)
        self._collector = OutputCollector(spec.files)
        limits = {} if spec.is_alone else thread_limits(spec.config.jobs)
        environment = settings.child_environment(**limits, **spec.device_group.variables)
        target = f"{WORKER_MODULE}:main"
        self.child = processes.ChildProcess(server, target, spec, environment=environment)
        self._step_start = time.monotonic()

    @property
    def step_seconds(self) -> float:
        return time.monotonic() - self._step_start

    def read_journal(self) -> Iterator[JournalEntry]:
        """Yield the new entries. Meanwhile ``step`` is the step in which each was written."""
        has_new_step = False
        for entry in self._journal.read():
            if type(entry) is StepStarted:
                self.step, has_new_step = entry, True
            else:
                yield entry
        if has_new_step:
            self._step_start = time.monotonic()

    def end_step(self) -> None:
        """Record that the step has its result, so that a later crash is not attributed to it."""
        self.step, self._step_start = _WAITING, time.monotonic()

    def stop(self) -> None:
        """End the worker and its children. It gets a moment in which to dump its stacks."""
        self._output_at_stop = self.output()
        processes.stop([self.child])

    def output(self) -> str:
        """Return what its last step printed, even if that step ended during ``stop``."""
        return self._collector.read() or self._output_at_stop

    def crash_report(self, outcome: Outcome, error_type: str, message: str) -> FailureInfo:
        """Describe the step during which the worker died, with the best stack that it left."""
        files = self.spec.files
        stack = processes.format_stacks(files.last_stack.read_text(errors="replace"))
        if not stack:
            step, _, dump = files.recent_stack.read_text("utf-8", "replace").partition("\n")
            if step == ascii(self.step.name):
                stack = processes.format_stacks(dump, "Stack when last seen")
        return FailureInfo(outcome, error_type, message, f"{stack}{error_type}: {message}\n")

    def close(self) -> None:
        self.child.close()
        self._journal.close()
        self._collector.close()
        self.child.process.close()
        for path in self.spec.files:
            with contextlib.suppress(OSError):
                path.unlink()


def crash_message(exit_code: int) -> str:
    cause = f"The worker {processes.describe_exit(exit_code)}"
    if -exit_code == getattr(signal, "SIGKILL", None):
        return f"{cause}, which is what the system does when memory runs out."
    return f"{cause}."
