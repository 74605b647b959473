"""A worker process as its supervisor sees it, and its share of the machine's cores."""

import contextlib
import io
import math
import os
import pickle
import time
from collections.abc import Iterator
from pathlib import Path

from devtest._base import call_journal, processes, settings
from devtest._base.forking import ForkedChild
from devtest._base.processes import ForkServer
from devtest.runner.capture import OutputCollector
from devtest.runner.protocol import WORKER_MODULE, JournalEntry, Phase, StepStarted, WorkerSpec

_WAITING = StepStarted(Phase.WAITING, Phase.WAITING.value)
_THREAD_KEYS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class WorkerProcess:
    """Starts a worker, and reads its journal, its output and its stacks.

    Args:
        origin: The fork server or the template from which it is forked.
    """

    def __init__(self, origin: "Origin", spec: WorkerSpec) -> None:
        self.origin, self.spec = origin, spec
        self.step = StepStarted(Phase.STARTING, Phase.STARTING.value)
        """What it was last known to be doing."""
        self._output_at_stop = ""
        self._journal = spec.files.journal.open("rb", buffering=0)
        self._collector = OutputCollector(spec.files)
        limits = thread_limits(spec.config.jobs)
        if limits and spec.is_alone:
            limits, spec = {}, spec._replace(threads=usable_cores())
        if isinstance(origin, WorkerProcess):
            self.child: processes.ChildProcess = ForkedChild(origin.child, spec)
        else:
            environment = settings.child_environment(**limits, **spec.device_group.variables)
            target = f"{WORKER_MODULE}:main"
            self.child = processes.ChildProcess(origin, target, spec, environment=environment)
        self._step_start = time.monotonic()

    @property
    def step_seconds(self) -> float:
        return time.monotonic() - self._step_start

    def read_journal(self) -> Iterator[JournalEntry]:
        """Yield the new entries. Meanwhile ``step`` is the step in which each was written."""
        data = self._journal.readall()
        stream, position = io.BytesIO(data), 0
        while position < len(data):
            try:
                entry = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):  # It is only partly written so far.
                self._journal.seek(position - len(data), os.SEEK_CUR)
                return
            position = stream.tell()
            if type(entry) is StepStarted:
                self.step, self._step_start = entry, time.monotonic()
            else:
                yield entry

    def extend_step(self, seconds: float) -> None:
        """Leave some time out of ``step_seconds``, since it was spent in a debugger."""
        self._step_start += seconds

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

    def last_stack(self) -> str:
        """Return the stack that it left as it died, or else one sampled during its last step."""
        files = self.spec.files
        if stack := processes.format_stacks(files.crash_stack.read_text(errors="replace")):
            return stack
        step, _, dump = files.sampled_stack.read_text("utf-8", "replace").partition("\n")
        is_current = step == ascii(self.step.name)
        return processes.format_stacks(dump, "Stack when last seen") if is_current else ""

    def last_call(self) -> call_journal.LastCall | None:
        """Return the latest call that ``check_op`` made in the current step, if there is one."""
        is_in_step = self.step is not _WAITING
        return call_journal.read_last_call(self.spec.files.last_call) if is_in_step else None

    def close(self) -> None:
        self.child.close()
        self._journal.close()
        self._collector.close()
        self.child.process.close()
        for path in self.spec.files:
            with contextlib.suppress(OSError):
                path.unlink()


Origin = ForkServer | WorkerProcess


def usable_cores() -> int:
    """Count the cores that this process may use. A container sees more than its quota allows."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1


def thread_limits(jobs: int) -> dict[str, str]:
    """Return the variables that limit a worker to its share of cores, unless the user set any."""
    if jobs == 1 or any(map(settings.env_text, _THREAD_KEYS)):
        return {}
    return dict.fromkeys(_THREAD_KEYS, str(max(1, usable_cores() // jobs)))
