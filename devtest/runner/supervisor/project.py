"""The tests of a pytest project: one collection, and workers that each serve many files.

The first worker has pytest collect every file. If it can be forked after that, it becomes a
template, and the workers that run tests are its forks. Otherwise each worker collects for itself.
"""

import time
from collections.abc import Callable

from devtest._base import events
from devtest._base.call_journal import LastCall
from devtest._base.events import Outcome
from devtest.runner import protocol
from devtest.runner.protocol import DeviceGroup, Phase, PytestSelection, file_at
from devtest.runner.session import RunSession
from devtest.runner.supervisor.history import FileHistory, History
from devtest.runner.supervisor.job import MAX_FAILED_STARTS, FileJob, WorkerState
from devtest.runner.supervisor.process import WorkerProcess

PROJECT = file_at("pytest", loader=protocol.Loader.PYTEST)
"""The file that reports name for what concerns no single file."""
_JOIN_SECONDS = 0.2
"""The least saving for which a file is split. Its tests may share fixtures and caches."""


class ProjectJob:
    """Runs what pytest collects for one device group. Each file has a ``FileJob``.

    Args:
        priority: The sort key by which files are started.
    """

    def __init__(
        self,
        selection: PytestSelection,
        device_group: DeviceGroup,
        history: History,
        session: RunSession,
        priority: Callable[[FileJob], tuple[bool, float, int]],
    ) -> None:
        self.selection, self.device_group = selection, device_group
        self._history, self._session, self._priority = history, session, priority
        self.file = PROJECT
        self.templates: list[WorkerProcess] = []
        """The templates from which its workers can be forked, the best first."""
        self._collector: WorkerProcess | None = None
        self.loaded: protocol.ProjectLoaded | None = None
        self.workers: list[WorkerState] = []
        self.file_jobs: dict[str, FileJob] = {}
        self._own_job = FileJob(self.file, device_group, FileHistory(), session)
        self._unfinished: list[FileJob] = []
        self._current: dict[WorkerState, FileJob] = {}
        self._must_load, self._failed_starts, self._startup_seconds = True, 0, 0.0

    @property
    def needs_worker(self) -> bool:
        """Whether more files are waiting than workers are starting."""
        if self.loaded is None:
            return self._must_load
        if self._failed_starts >= MAX_FAILED_STARTS:
            return False
        starting = (each for each in self.workers if not each.start_succeeded)
        waiting = (job for job in self._unfinished if job.needs_worker)
        return sum(1 for _ in waiting) > sum(each not in self._current for each in starting)

    def complete(self, spec: protocol.WorkerSpec) -> protocol.WorkerSpec:
        """Add what a worker of this project must know."""
        coverage = (self.loaded and self.loaded.coverage) or spec.coverage
        return spec._replace(selection=self.selection, coverage=coverage)

    def may_yet_collect(self, path: str) -> bool:
        """Return whether a file with names on the command line is still to be reported."""
        return self.loaded is None and path in self.selection.names and path not in self.file_jobs

    def is_superfluous(self, worker: WorkerState) -> bool:
        """Return whether a worker is still collecting, though no test is left."""
        if worker.has_collected or self.loaded is None:
            return False
        return not any(job.workers or job.needs_worker for job in self._unfinished)

    def estimated_saving(self) -> float:
        if self._failed_starts or len(self.workers) > len(self._current):
            return 0.0
        savings = (job.estimated_saving() for job in self._current.values())
        return max(savings, default=0.0) - self._startup_seconds

    def queue_serial_tests(self) -> bool:
        self._unfinished = [job for job in self.file_jobs.values() if job.queue_serial_tests()]
        return bool(self._unfinished)

    def add_worker(self, worker: WorkerState) -> None:
        self._must_load = False
        worker.has_collected = worker.process.origin is self._collector
        self.workers.append(worker)

    def remove_worker(self, worker: WorkerState) -> None:
        self.workers.remove(worker)
        if job := self._current.pop(worker, None):
            job.remove_worker(worker)
        elif self.loaded and not (worker.has_finished or worker.start_succeeded):
            self._failed_starts += 1
        if self._failed_starts >= MAX_FAILED_STARTS and not self.workers:
            for job in self.file_jobs.values():
                job.queue_serial_tests()
                job.report_not_run(f"{MAX_FAILED_STARTS} workers in a row could not start")

    def next_batch(self, worker: WorkerState, *, is_ending: bool) -> protocol.Batch | None:
        """Return more tests of the worker's file, or else those of another file."""
        tried = {self.file_jobs[path] for path in worker.mismatched_files}
        job = self._current.get(worker) or self._move(worker, self._next_file(tried))
        while job:
            if batch := job.next_batch(worker, is_ending=is_ending):
                self._failed_starts = 0
                is_final = not any(each.has_waiting_tests for each in self._unfinished)
                return batch._replace(is_final=is_final)
            tried.add(job)
            self._current.pop(worker).remove_worker(worker)
            job = self._move(worker, self._next_file(tried))
        # If it leaves a file waiting, its replacement may do the same.
        worker.start_succeeded = not any(job.needs_worker for job in tried)
        self._failed_starts += not worker.start_succeeded
        return None

    def handle(self, worker: WorkerState, entry: protocol.JournalEntry) -> None:
        if type(entry) is protocol.ProjectLoaded:
            self._finish_loading(worker, entry)
        elif type(entry) is events.Notice:
            self._session.reporter(entry)
        elif type(entry) is not events.OutputCaptured:
            self._job_for(worker, getattr(entry, "file", "")).handle(worker, entry)
        elif self.loaded is None or worker.has_collected:  # Otherwise it repeats the first worker.
            self._session.reporter(entry)

    def restart_test(self, worker: WorkerState, call: LastCall, cause: str) -> bool:
        return self._job_for(worker).restart_test(worker, call, cause)

    def report_unfinished_step(
        self, worker: WorkerState, outcome: Outcome, error_type: str, message: str
    ) -> None:
        """Report a crash or a timeout. After one in an import, collect again without that file."""
        step = worker.process.step
        self._job_for(worker, step.file).report_unfinished_step(
            worker, outcome, error_type, message
        )
        if self.loaded is None and step.phase == Phase.IMPORTING and step.file:
            self.selection = self.selection._replace(crashed={*self.selection.crashed, step.file})
            self._must_load = True

    def _job_for(self, worker: WorkerState, path: str = "") -> FileJob:
        if not path:
            return self._current.get(worker, self._own_job)
        if path == PROJECT.path:
            return self._own_job
        if path not in self.file_jobs:
            file = file_at(path, self.selection.names.get(path, ()), protocol.Loader.PYTEST)
            job = FileJob(file, self.device_group, self._history[path], self._session)
            self.file_jobs[path] = job
        return self.file_jobs[path]

    def _finish_loading(self, worker: WorkerState, loaded: protocol.ProjectLoaded) -> None:
        worker.has_collected = True
        if self.loaded is not None:
            collected = {path for path, job in self.file_jobs.items() if job.collected}
            worker.mismatched_files |= collected.difference(loaded.files)
            return
        self.loaded, self.selection = loaded, self.selection._replace(is_first=False)
        if loaded.can_fork:
            self._collector = worker.process
            self.templates.insert(0, worker.process)
        self._session.max_failures = self._session.max_failures or loaded.max_failures
        if loaded.obstacle and self._session.config.verbosity > 1:
            text = f"Each worker collects the tests itself, since {loaded.obstacle}."
            self._session.reporter(events.Notice(text))
        if not loaded.can_fork:
            self._startup_seconds = time.monotonic() - worker.start_time
        self._unfinished = sorted(self.file_jobs.values(), key=self._priority)
        for job in self._unfinished:
            job.startup_seconds = _JOIN_SECONDS

    def _next_file(self, tried: set[FileJob]) -> FileJob | None:
        self._unfinished = [job for job in self._unfinished if job.workers or job.needs_worker]
        candidates = [job for job in self._unfinished if job not in tried]
        if waiting := next((job for job in candidates if job.needs_worker), None):
            return waiting
        busiest = max(candidates, key=FileJob.estimated_saving, default=None)
        return busiest if busiest and busiest.estimated_saving() > 0 else None

    def _move(self, worker: WorkerState, job: FileJob | None) -> FileJob | None:
        if job:
            worker.current_class, worker.start_succeeded = None, False
            self._current[worker] = job
            job.add_worker(worker)
        return job
