"""The loop that keeps the workers busy with jobs, and notices when one of them dies or hangs."""

import contextlib
import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Protocol

from devtest._base import processes
from devtest._base.call_journal import LastCall
from devtest._base.events import CUT_SHORT, INTERRUPTED
from devtest._base.processes import ForkServer
from devtest._base.settings import RunConfig
from devtest.errors import BadOption, UsageError
from devtest.runner import protocol
from devtest.runner.protocol import DeviceGroup, Phase, TestFile, WorkerSpec
from devtest.runner.session import RunSession
from devtest.runner.supervisor.job import FileJob, WorkerState
from devtest.runner.supervisor.process import Origin, WorkerProcess
from devtest.runner.supervisor.project import ProjectJob

Job = FileJob | ProjectJob

_POLL_SECONDS = 0.05
# Before its first step a worker may have to import torch, which --timeout is not meant to limit.
_STARTUP_TIMEOUT = 600.0


class Watcher(Protocol):
    """What ``devtest watch`` adds to a run."""

    def add(self, path: str) -> None:
        """Watch a file that a test has read."""

    def code_changed(self) -> bool:
        """Return whether the run is out of date, and should be interrupted."""


class RunContext(Protocol):
    """What the scheduler needs of the ``Supervisor``."""

    server: ForkServer
    watcher: Watcher | None
    is_interrupted: bool
    must_stop_workers: bool

    def make_spec(self, file: TestFile, group: DeviceGroup, config: RunConfig) -> WorkerSpec: ...

    def raising_on_signals(self) -> contextlib.AbstractContextManager[None]: ...

    def share_lazy_imports(self, jobs: Sequence[FileJob]) -> None: ...


class Scheduler:
    """Runs jobs in order, on up to ``config.jobs`` workers at a time.

    Args:
        to_pytest: Makes the job that replaces that of a file which needs pytest.
    """

    def __init__(
        self,
        supervisor: RunContext,
        session: RunSession,
        jobs: Sequence[Job],
        to_pytest: Callable[[FileJob], ProjectJob],
    ) -> None:
        self._supervisor, self._session, self._config = supervisor, session, session.config
        self.jobs, self._unfinished, self._to_pytest = list(jobs), list(jobs), to_pytest
        self._workers: dict[WorkerState, Job] = {}
        self._templates: dict[WorkerState, Job] = {}
        """The workers that have become templates. They take no slot, and exit last."""
        self._may_share_more = True

    def file_jobs(self) -> Iterator[FileJob]:
        for job in self.jobs:
            yield from job.file_jobs.values() if isinstance(job, ProjectJob) else [job]

    def run(self) -> None:
        supervisor, watcher = self._supervisor, self._supervisor.watcher
        try:
            while self._start_workers() or self._end_templates():
                workers = list(self._workers)
                wait([each for w in workers for each in w.process.child.waitables], _POLL_SECONDS)
                for worker in workers:
                    self._poll(worker)
                self._session.reporter.console.refresh(self._running_steps())
                if supervisor.is_interrupted:
                    self._session.stop(INTERRUPTED)
                if supervisor.must_stop_workers or (watcher and watcher.code_changed()):
                    self._interrupt()
            if reason := self._session.stop_reason():
                for job in self.file_jobs():
                    job.report_cancelled_restarts(reason)
        finally:
            for worker in (*self._workers, *self._templates):
                worker.process.stop()
                worker.process.close()

    def _start_workers(self) -> bool:
        """Fill the free slots. Return whether any worker is running."""
        if self._may_share_more and not self._session.stop_reason():
            self._may_share_more = False
            self._supervisor.share_lazy_imports([x for x in self.jobs if isinstance(x, FileJob)])
        while not self._session.stop_reason() and len(self._workers) < self._config.jobs:
            if any(worker.process.spec.is_alone for worker in self._workers):
                break
            if job := self._next_job():
                self._start_worker(job, is_alone=self._config.jobs == 1)
            elif not self._workers and (job := self._next_serial_job()):
                self._start_worker(job, is_alone=True)
            else:
                break
        return bool(self._workers)

    def _end_templates(self) -> bool:
        """Let the templates exit, and return whether there were any."""
        for worker in self._templates:
            worker.process.end_step()
            worker.process.child.send(None)
        self._workers, self._templates = self._templates, {}
        return bool(self._workers)

    def _next_job(self) -> Job | None:
        """Choose a job for a free slot. Prefer one with no worker, to save a second import."""
        self._unfinished = [job for job in self._unfinished if job.workers or job.needs_worker]
        if waiting := next((job for job in self._unfinished if job.needs_worker), None):
            return waiting
        busiest = max(self._unfinished, key=lambda job: job.estimated_saving(), default=None)
        return busiest if busiest and busiest.estimated_saving() > 0 else None

    def _next_serial_job(self) -> Job | None:
        job = next((job for job in self.jobs if job.queue_serial_tests()), None)
        if job and job not in self._unfinished:
            self._unfinished.append(job)
        return job

    def _start_worker(self, job: Job, *, is_alone: bool) -> None:
        taken = {worker.process.spec.slot for worker in self._workers}
        slot = next(slot for slot in itertools.count() if slot not in taken)

        def make_spec() -> WorkerSpec:
            spec = self._supervisor.make_spec(job.file, job.device_group, self._config)
            spec = spec._replace(slot=slot, is_alone=is_alone)
            return job.complete(spec) if isinstance(job, ProjectJob) else spec

        origins: list[Origin] = [*job.templates, self._supervisor.server]
        for origin in origins:
            try:
                worker = WorkerState(WorkerProcess(origin, make_spec()))
            except (EOFError, OSError) as error:  # A template may have been killed.
                text = f"No worker could be started: {error!r}\nCheck that Python can import torch."
            else:
                self._workers[worker] = job
                return job.add_worker(worker)
        self._session.stop("no worker could be started")
        self._session.reporter.report_error(job.file.path, Phase.STARTING.value, text)
        return None

    def _poll(self, worker: WorkerState) -> None:
        """Read what a worker has reported, then deal with its exit, request or timeout."""
        process, job = worker.process, self._workers[worker]
        # Check for an exit or a request before reading the journal, so no earlier entry is missed.
        exit_code, request = process.child.exit_code, process.child.receive()
        if exit_code is not None:
            process.child.kill_group()
        self._read_journal(worker)
        limit = _STARTUP_TIMEOUT if process.step.phase == Phase.STARTING else self._config.timeout
        if exit_code is not None:
            if exit_code or not worker.has_finished:
                self._handle_crash(worker, exit_code)
            self._remove(worker)
        elif request is not None:
            self._answer(worker, request)
        elif limit and process.step_seconds > limit:
            self._handle_timeout(worker, limit)
            self._remove(worker)
        elif isinstance(job, ProjectJob) and job.is_superfluous(worker):
            process.stop()
            self._remove(worker)

    def _answer(self, worker: WorkerState, request: object) -> None:
        child, job = worker.process.child, self._workers[worker]
        match request:
            case protocol.NextBatch() if self._session.stop_reason():
                child.send(None)
            case protocol.NextBatch():
                is_ending = self._config.jobs > 1 and not any(
                    each.needs_worker for each in self._unfinished
                )
                child.send(job.next_batch(worker, is_ending=is_ending))
            case protocol.ReadyToFork():
                worker.start_succeeded = True
                job.remove_worker(worker)
                self._templates[worker] = self._workers.pop(worker)
            case protocol.ShowText(text):
                self._session.reporter.console.pause()
                print(text, end="", file=sys.stderr, flush=True)
            case protocol.ReadCommand():
                child.send(self._read_command())

    def _read_command(self) -> str:
        """Read a line for a debugger. No test times out meanwhile, and Ctrl-C ends the debugger."""
        start, line = time.monotonic(), ""
        ending = contextlib.suppress(KeyboardInterrupt, OSError, ValueError)
        with ending, self._supervisor.raising_on_signals():
            line = sys.stdin.readline() if sys.stdin else ""
        for worker in self._workers:
            worker.process.extend_step(time.monotonic() - start)
        return line

    def _handle_crash(self, worker: WorkerState, exit_code: int) -> None:
        call = worker.process.last_call()
        if not (call and self._restart_test(worker, call, processes.describe_exit(exit_code))):
            self._workers[worker].report_unfinished_step(
                worker, "error", "Crash", _crash_message(exit_code)
            )

    def _handle_timeout(self, worker: WorkerState, limit: float) -> None:
        process, job = worker.process, self._workers[worker]
        cause = f"timed out after {limit:g} s"
        message = f"{process.step.name} {cause} (--timeout)."
        call = process.last_call()
        process.stop()
        # Report the timeout first, since the journal may hold a result written during the stop.
        if not (call and call.used_most_of(limit) and self._restart_test(worker, call, cause)):
            job.report_unfinished_step(worker, "error", "Timeout", message)
        self._read_journal(worker)
        if process.step.name in worker.pending:
            message = f"Its worker was stopped, since {message}"
            job.report_unfinished_step(worker, "error", "Timeout", message)

    def _restart_test(self, worker: WorkerState, call: LastCall, cause: str) -> bool:
        """Queue a dead worker's test again if ``call`` is to blame. Return whether it is queued."""
        if not call.is_unfinished or self._session.stop_reason():
            return False
        return self._workers[worker].restart_test(worker, call, cause)

    def _read_journal(self, worker: WorkerState) -> None:
        job = self._workers[worker]
        for entry in worker.process.read_journal():
            job.handle(worker, entry)
            if type(entry) is protocol.WorkerFinished:
                worker.has_finished = True
                self._session.record_usage(entry.sample_counters, entry.unused_devices)
                if isinstance(job, FileJob):
                    job.history.lazy_imports.update(entry.lazy_imports)
                    self._may_share_more |= any(entry.lazy_imports.values())
            elif type(entry) is protocol.FileOpened and self._supervisor.watcher:
                self._supervisor.watcher.add(entry.path)
            elif type(entry) is protocol.NeedsPytest and isinstance(job, FileJob):
                worker.start_succeeded = True
                self.jobs[self.jobs.index(job)] = replacement = self._to_pytest(job)
                self._unfinished.insert(0, replacement)
            elif type(entry) is protocol.StopRequested:
                self._session.stop(entry.reason)
            elif type(entry) is BadOption:
                raise entry
            elif type(entry) is protocol.CollectionDone and entry.unmatched:
                self._check_names(entry.file, entry.unmatched)

    def _check_names(self, path: str, unmatched: dict[str, str]) -> None:
        """Raise for a requested name that matches no test in any device group."""
        collections = [job.collected for job in self.file_jobs() if job.file.path == path]
        if any(isinstance(job, ProjectJob) and job.may_yet_collect(path) for job in self.jobs):
            return
        for name, message in unmatched.items():
            if all(collected and name in collected.unmatched for collected in collections):
                raise UsageError(f"{path}: {message}")

    def _remove(self, worker: WorkerState) -> None:
        if worker in (job := self._workers.pop(worker)).workers:
            job.remove_worker(worker)
        worker.process.close()

    def _interrupt(self) -> None:
        self._session.stop(INTERRUPTED)
        for worker in list(self._workers):
            worker.process.stop()
            self._read_journal(worker)
            self._workers[worker].report_unfinished_step(
                worker, "not_run", "Interrupted", CUT_SHORT
            )
            self._remove(worker)

    def _running_steps(self) -> dict[str, float]:
        return {
            f"{worker.process.step.file or job.file.path}::{worker.process.step.name}": (
                worker.process.step_seconds
            )
            for worker, job in self._workers.items()
        }


def _crash_message(exit_code: int) -> str:
    cause = f"The worker {processes.describe_exit(exit_code)}"
    if -exit_code == getattr(signal, "SIGKILL", None):
        return f"{cause}, which is what the system does when memory runs out."
    return f"{cause}."
