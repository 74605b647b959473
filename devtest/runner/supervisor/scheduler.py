"""The supervisor's loop, which keeps the workers busy and notices when one dies or hangs."""

import contextlib
import itertools
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from devtest._base import rerun_command
from devtest._base.events import CUT_SHORT, INTERRUPTED
from devtest._base.processes import ForkServer
from devtest.errors import UsageError
from devtest.runner.protocol import (
    CollectionDone,
    FileOpened,
    OptionError,
    Phase,
    WorkerFiles,
    WorkerFinished,
    WorkerSpec,
)
from devtest.runner.session import RunSession
from devtest.runner.supervisor.job import FileJob, WorkerState
from devtest.runner.supervisor.process import WorkerProcess, crash_message
from devtest.runner.supervisor.watcher import FileWatcher

_POLL_SECONDS = 0.05
# Before its first step a worker may have to import torch, which --timeout is not meant to limit.
_STARTUP_TIMEOUT = 600.0
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_worker_numbers = itertools.count(1)


class Interrupts:
    """Counts Ctrl-C, SIGTERM and SIGHUP, for the loop to act on when its state is consistent."""

    def __init__(self, *, lets_tests_finish: bool) -> None:
        """With ``lets_tests_finish``, the first Ctrl-C does not stop the running tests."""
        self.count = 0
        self.must_stop_workers = False
        self._tolerated = 1 if lets_tests_finish else 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            is_main_thread = threading.current_thread() is threading.main_thread()
            for number in _SIGNALS:
                # nohup, for one, has a signal ignored.
                if is_main_thread and signal.getsignal(number) is not signal.SIG_IGN:
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        self.must_stop_workers = self.count > self._tolerated or number != signal.SIGINT


class Scheduler:
    """Runs jobs in order, on up to ``config.jobs`` workers at a time."""

    def __init__(
        self,
        session: RunSession,
        jobs: Sequence[FileJob],
        server: ForkServer,
        folder: Path,
        watcher: FileWatcher | None,
    ) -> None:
        """``folder`` takes the workers' files. A ``watcher`` ends the run when code changes."""
        self._session, self._config = session, session.config
        self._server, self._folder, self._watcher = server, folder, watcher
        self._jobs, self._unstarted = jobs, deque(jobs)
        self._started: list[FileJob] = []
        self._workers: dict[int, WorkerState] = {}
        """The running workers, by slot."""
        self.sample_counts: Counter[str] = Counter()
        self.unused_devices = set(self._config.devices) - {"cpu"}
        """The types in ``--device`` that no worker so far has had a test for, or has used."""

    def run(self, interrupts: Interrupts) -> None:
        try:
            while self._start_workers():
                workers = list(self._workers.values())
                wait([each for w in workers for each in w.process.child.waitables], _POLL_SECONDS)
                for worker in workers:
                    self._poll(worker)
                self._session.reporter.console.refresh(self._running_steps())
                if interrupts.count:
                    self._session.stop(INTERRUPTED)
                if interrupts.must_stop_workers or (self._watcher and self._watcher.code_changed()):
                    self._interrupt()
        finally:
            for worker in self._workers.values():
                worker.process.stop()
                worker.process.close()

    def _start_workers(self) -> bool:
        """Fill the free slots. Return whether any worker is running."""
        while not self._session.stop_reason() and len(self._workers) < self._config.jobs:
            if any(worker.process.spec.is_alone for worker in self._workers.values()):
                break
            if job := self._next_job():
                self._start_worker(job, is_alone=self._config.jobs == 1)
            elif not self._workers and (job := self._next_serial_job()):
                self._start_worker(job, is_alone=True)
            else:
                break
        return bool(self._workers)

    def _next_job(self) -> FileJob | None:
        """Choose a job for a free slot. Sharing a file comes last, since it costs an import."""
        self._started = [job for job in self._started if job.workers or job.needs_worker]
        if waiting := next((job for job in self._started if job.needs_worker), None):
            return waiting
        if self._unstarted:
            self._started.append(self._unstarted.popleft())
            return self._started[-1]
        busiest = max(self._started, key=FileJob.estimated_gain, default=None)
        return busiest if busiest and busiest.estimated_gain() > 0 else None

    def _next_serial_job(self) -> FileJob | None:
        return next((j for j in self._jobs if j.queue_serial_tests() or j.needs_worker), None)

    def _start_worker(self, job: FileJob, *, is_alone: bool) -> None:
        slot = next(slot for slot in itertools.count() if slot not in self._workers)
        files = WorkerFiles.create(self._folder, next(_worker_numbers))
        spec = WorkerSpec(job.file, self._config, job.device_group, slot, is_alone, files)
        try:
            self._workers[slot] = job.add_worker(WorkerProcess(self._server, spec))
        except (EOFError, OSError) as error:
            self._session.stop("no worker could be started")
            text = f"No worker could be started: {error!r}\nCheck that Python can import torch."
            self._session.reporter.report_error(job.file.path, Phase.STARTING.value, text)

    def _poll(self, worker: WorkerState) -> None:
        """Read what a worker has reported, then deal with its exit, request or timeout."""
        process = worker.process
        # These come before the journal, so that all it wrote before either is sure to be read.
        exit_code, wants_batch = process.child.exit_code, process.child.receive()
        if exit_code is not None:
            process.child.kill_group()
        self._read_journal(worker)
        limit = _STARTUP_TIMEOUT if process.step.phase == Phase.STARTING else self._config.timeout
        if exit_code is not None:
            if exit_code or not worker.has_finished:
                self._report_death(worker, "Crash", crash_message(exit_code))
            self._remove(worker)
        elif wants_batch and self._session.stop_reason():
            process.child.send(None)
        elif wants_batch:
            is_ending = self._config.jobs > 1 and not self._unstarted
            process.child.send(worker.job.next_batch(worker, is_ending=is_ending))
        elif limit and process.step_seconds > limit:
            message = f"{process.step.name} timed out after {limit:g} s (--timeout)."
            process.stop()
            # Before the journal: a step that ends because it is terminated has still timed out.
            self._report_death(worker, "Timeout", message)
            self._read_journal(worker)
            if process.step.name in worker.pending:
                self._report_death(worker, "Timeout", f"Its worker was stopped, since {message}")
            self._remove(worker)

    def _read_journal(self, worker: WorkerState) -> None:
        job = worker.job
        for entry in worker.process.read_journal():
            job.handle(worker, entry)
            if type(entry) is WorkerFinished:
                worker.has_finished = True
                self.sample_counts.update(entry.sample_counts)
                self.unused_devices.intersection_update(entry.unused_devices)
                if entry.used_dynamo is not None:
                    job.history.uses_dynamo = entry.used_dynamo
            elif type(entry) is FileOpened and self._watcher:
                self._watcher.add(entry.path)
            elif type(entry) is OptionError:
                raise UsageError(entry.message)
            elif type(entry) is CollectionDone and entry.unmatched:
                self._check_names(job.file.path, entry.unmatched)

    def _check_names(self, path: str, unmatched: dict[str, str]) -> None:
        """Raise for a requested name that matches no test in any device group."""
        collections = [job.collected for job in self._jobs if job.file.path == path]
        for name, message in unmatched.items():
            if all(collected and name in collected.unmatched for collected in collections):
                raise UsageError(f"{path}: {message}")

    def _report_death(self, worker: WorkerState, error_type: str, message: str) -> None:
        failure = worker.process.crash_report("error", error_type, message)
        step = worker.process.step
        if step.phase == Phase.TESTING:
            config = self._config._replace(command=worker.job.file.command)
            command = rerun_command.rerun(config, step.name, device=step.params.device)
            failure = failure.with_rerun(command)
        worker.job.handle_death(worker, failure)

    def _remove(self, worker: WorkerState) -> None:
        del self._workers[worker.process.spec.slot]
        worker.job.remove_worker(worker)
        worker.process.close()

    def _interrupt(self) -> None:
        self._session.stop(INTERRUPTED)
        for worker in list(self._workers.values()):
            worker.process.stop()
            self._read_journal(worker)
            failure = worker.process.crash_report("not_run", "Interrupted", CUT_SHORT)
            worker.job.handle_death(worker, failure)
            self._remove(worker)

    def _running_steps(self) -> dict[str, float]:
        return {
            f"{worker.job.file.path}::{worker.process.step.name}": worker.process.step_seconds
            for worker in self._workers.values()
        }
