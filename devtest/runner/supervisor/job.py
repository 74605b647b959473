"""The tests of one file: which are waiting, which worker has which, and what became of each."""

import dataclasses
import time
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping

from devtest._base.events import (
    FailureInfo,
    Notice,
    OutputCaptured,
    SessionError,
    TestDescription,
    TestFinished,
    case_order_mismatch,
)
from devtest.runner.protocol import (
    SLICE_SECONDS,
    CollectionDone,
    JournalEntry,
    Loader,
    ModuleSkipped,
    NeedsPytest,
    NeedsSerialRun,
    Phase,
    TestFile,
)
from devtest.runner.resources import DeviceGroup
from devtest.runner.session import RunSession
from devtest.runner.supervisor.history import FileHistory
from devtest.runner.supervisor.process import WorkerProcess

_MAX_BATCH = 1000
_BATCH_GROWTH = 8
_LONG_TEST_SECONDS = 1.0
_MAX_FAILED_STARTS = 3
_FORK_SECONDS = 0.05


class ClassQueue:
    """The waiting tests of one class. Each worker that takes any must run its ``setUpClass``."""

    def __init__(self, names: Iterable[str], timings: Mapping[str, float]) -> None:
        self.names = deque(names)
        self.workers = 0
        self.setup_seconds = 0.0
        self._timings = timings
        self._timed_seconds, self._untimed_count = 0.0, 0
        self._update_totals(self.names, 1)

    def seconds(self, default: float) -> float:
        """Estimate the remaining work, counting ``default`` for each test without a timing."""
        return self._timed_seconds + self._untimed_count * default

    def take(self, limit: int) -> list[str]:
        batch: list[str] = []
        seconds = 0.0
        while self.names and len(batch) < limit and seconds < SLICE_SECONDS:
            batch.append(self.names.popleft())
            seconds += self._timings.get(batch[-1], 0.0)
        self._update_totals(batch, -1)
        return batch

    def put_back(self, names: list[str]) -> None:
        self.names.extendleft(reversed(names))
        self._update_totals(names, 1)

    def _update_totals(self, names: Collection[str], sign: int) -> None:
        timed = [self._timings[name] for name in names if name in self._timings]
        self._timed_seconds += sign * sum(timed)
        self._untimed_count += sign * (len(names) - len(timed))


class TestQueue:
    """The waiting tests of one file. A class is split only if a worker would otherwise be idle."""

    def __init__(
        self,
        classes: Iterable[list[str]],
        timings: Mapping[str, float],
        first: Collection[str],
        jobs: int,
    ) -> None:
        """The tests in ``first`` come first. With several jobs, long ones come next."""

        def priority(name: str) -> tuple[bool, float]:
            seconds = timings.get(name, 0.0)
            return name not in first, -seconds if jobs > 1 and seconds >= _LONG_TEST_SECONDS else 0

        queues = [ClassQueue(sorted(names, key=priority), timings) for names in classes if names]
        queues.sort(key=lambda q: (q.names[0] not in first, -q.seconds(0) if jobs > 1 else 0))
        self._unassigned = deque(queues)
        self._active: list[ClassQueue] = []
        self._total_seconds, self._finished, self._last_finish = 0.0, 0, time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._unassigned) or any(queue.names for queue in self._active)

    def record_duration(self, seconds: float) -> None:
        self._total_seconds += seconds
        self._finished += 1
        self._last_finish = time.monotonic()

    def seconds(self) -> float:
        """Estimate the work that one more worker could share in."""
        guess = self._guess_duration()
        shared = (max(0.0, q.seconds(guess) - q.setup_seconds) for q in self._active if q.names)
        return sum(queue.seconds(guess) for queue in self._unassigned) + sum(shared)

    def next_class(self, current: ClassQueue | None) -> ClassQueue | None:
        """Return the class that a worker takes its next batch from: ``current`` until it ends."""
        if current is not None and current.names:
            return current
        self.leave(current)
        if self._unassigned:
            queue = self._unassigned.popleft()
            self._active.append(queue)
        else:
            guess = self._guess_duration()
            worthwhile = [q for q in self._active if q.names and q.seconds(guess) > q.setup_seconds]
            if not worthwhile:
                return None
            queue = max(worthwhile, key=lambda q: q.seconds(guess) / q.workers)
        queue.workers += 1
        return queue

    def leave(self, queue: ClassQueue | None) -> None:
        """Record that a worker no longer takes tests from a class."""
        if queue is not None:
            queue.workers -= 1
            if not queue.workers:
                self._active.remove(queue)
                if queue.names:
                    self._unassigned.appendleft(queue)

    def drain(self, only: ClassQueue | None = None) -> list[str]:
        """Remove and return the tests of one active class, or of all classes."""
        queues = [only] if only else [*self._active, *self._unassigned]
        names: list[str] = []
        for queue in queues:
            while queue.names:
                names += queue.take(len(queue.names))
        if only is None:
            self._unassigned.clear()
        return names

    def _guess_duration(self) -> float:
        """Guess the seconds of an untimed test: the mean, or the present wait if that is longer."""
        mean = self._total_seconds / (self._finished or 1)
        return max(mean, time.monotonic() - self._last_finish)


@dataclasses.dataclass(eq=False)
class WorkerState:
    """How far one worker has got with its job."""

    process: WorkerProcess
    job: "FileJob"
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    has_collected: bool = False
    collection_mismatch: bool = False
    """Whether it found other tests than the file's first worker did. It is then given none."""
    current_class: ClassQueue | None = None
    class_start_time: float | None = None
    """When it was given its first test of ``current_class``, until that test is reported."""
    pending: dict[str, None] = dataclasses.field(default_factory=dict)
    """The tests of its batch that it has not reported, in order."""
    reported_count: int = 0
    """The number of tests of its batch that it has reported."""
    made_progress: bool = False
    has_finished: bool = False


class FileJob:
    """Runs one file for one device group, and turns its workers' journals into events.

    A test that was started is never handed out again. One that was only in a batch is put back.
    """

    def __init__(
        self, file: TestFile, device_group: DeviceGroup, history: FileHistory, session: RunSession
    ) -> None:
        self.file, self.device_group, self.history = file, device_group, history
        self._config, self._plan, self._emit = session.config, session.plan, session.reporter
        self.collected: CollectionDone | None = None
        self.workers: list[WorkerState] = []
        self.errors: set[tuple[str, str]] = set()
        """The step and the message of each error outside a test."""
        self._queue = self._make_queue(())
        self._serial_tests: set[str] = set()
        self._must_reload = False
        self._startup_seconds = _FORK_SECONDS
        self._failed_starts = 0

    @property
    def needs_worker(self) -> bool:
        """Whether there is work left, and no worker to do it."""
        return not self.workers and (bool(self._queue) or self._must_reload)

    def estimated_gain(self) -> float:
        """Estimate the seconds that one more worker would save."""
        if self._failed_starts or not self._queue:
            return 0.0
        return self._queue.seconds() / (len(self.workers) + 1) - self._startup_seconds

    def queue_serial_tests(self) -> bool:
        """Queue the tests that must run alone, and say whether there are any."""
        if not self._serial_tests:
            return False
        self._queue = self._make_queue(self._serial_tests)
        self._serial_tests = set()
        return True

    def add_worker(self, process: WorkerProcess) -> WorkerState:
        self._must_reload = False
        self.workers.append(WorkerState(process, self))
        return self.workers[-1]

    def remove_worker(self, worker: WorkerState) -> None:
        self._put_back_pending(worker)
        self._queue.leave(worker.current_class)
        self.workers.remove(worker)
        self._failed_starts = 0 if worker.made_progress else self._failed_starts + 1
        if self._failed_starts >= _MAX_FAILED_STARTS and not self.workers:
            reason = f"{_MAX_FAILED_STARTS} workers in a row could not start on {self.file.path}"
            self._report_not_run(self._queue.drain(), reason)

    def next_batch(self, worker: WorkerState, *, is_ending: bool) -> list[str] | None:
        """Return the next tests for a worker, or None if it should exit.

        Batches start small, since tests cannot be taken back from a worker that is busy. They
        shrink again once the run ``is_ending``, when other workers may have nothing else to do.
        """
        self._put_back_pending(worker)
        if worker.collection_mismatch:
            return None
        previous = worker.current_class
        queue = worker.current_class = self._queue.next_class(previous)
        if queue is None:
            worker.made_progress = True
            return None
        if queue is not previous:
            worker.class_start_time, worker.reported_count = time.monotonic(), 0
        share = len(queue.names) // (2 * self._config.jobs) if is_ending else len(queue.names)
        batch = queue.take(max(1, min(_BATCH_GROWTH * worker.reported_count, share, _MAX_BATCH)))
        worker.pending, worker.reported_count = dict.fromkeys(batch), 0
        return batch

    def handle(self, worker: WorkerState, entry: JournalEntry) -> None:
        """Act on an entry of a worker's journal."""
        if isinstance(entry, (TestFinished, TestDescription, NeedsSerialRun)):
            self._finish_test(worker, entry)
        elif type(entry) is CollectionDone:
            self._finish_collection(worker, entry)
        elif type(entry) is ModuleSkipped and self.collected is None:
            self.skip_file(entry.reason)
        elif type(entry) is NeedsPytest:
            self.file = self.file._replace(loader=Loader.PYTEST)
            self._must_reload = worker.made_progress = True
        elif type(entry) is SessionError:
            worker.made_progress |= worker.has_collected
            self._report_error(entry)
        elif isinstance(entry, OutputCaptured | Notice):
            is_repeated_import = self.collected is not None and not worker.has_collected
            if not is_repeated_import:
                self._emit(entry)

    def handle_death(self, worker: WorkerState, failure: FailureInfo) -> None:
        """Report the step during which a worker crashed, timed out or was interrupted."""
        process, path = worker.process, self.file.path
        step, output = process.step, process.output()
        was_interrupted = failure.outcome == "not_run"
        if step.phase == Phase.TESTING and step.name in worker.pending:
            reason = failure.message if was_interrupted else ""
            details = process.step_seconds, reason, (failure,), output, step.params
            self._finish_test(worker, TestFinished(path, step.name, failure.outcome, *details))
        elif not was_interrupted:
            self._report_error(SessionError(path, step.name, failure, output))
            if step.phase in (Phase.SETTING_UP_CLASS, Phase.SETTING_UP_MODULE):
                self._put_back_pending(worker)
                only = worker.current_class if step.phase == Phase.SETTING_UP_CLASS else None
                self._report_not_run(self._queue.drain(only), f"{step.name} did not finish")
                worker.made_progress = True

    def skip_file(self, reason: str) -> None:
        """Report a file whose tests cannot be collected as one skipped test."""
        name = Phase.IMPORTING.value
        if not self.device_group.runs_plain_tests:
            name += f" for {self.device_group.name}"
        selected = self._plan.select(self.file.path, "", [name], {})
        self._emit(selected)
        if selected.tests:
            self._emit(TestFinished(self.file.path, name, "skipped", reason=reason))

    def _make_queue(self, wanted: Container[str]) -> TestQueue:
        classes = self.collected.classes if self.collected else ()
        return TestQueue(
            ([name for name in names if name in wanted] for names in classes),
            {**self._plan.timings.get(self.file.path, {}), **self.history.seconds},
            self.history.failed if self._config.watches else (),
            self._config.jobs,
        )

    def _finish_collection(self, worker: WorkerState, collected: CollectionDone) -> None:
        worker.has_collected = True
        if self.collected is None:
            self.collected, names = collected, collected.names
            self._startup_seconds += time.monotonic() - worker.start_time
            if self._config.last_failed and not self.history.is_broken:
                names = [name for name in names if name in self.history.failed]
            event = self._plan.select(self.file.path, collected.module, names, collected.numbering)
            self._queue = self._make_queue(set(event.tests))
            self._emit(event)
        elif text := _describe_mismatch(self.collected, collected):
            worker.collection_mismatch = True
            failure = FailureInfo("error", "UsageError", "Workers disagree on the tests.", text)
            self._report_error(SessionError(self.file.path, "collection", failure))

    def _finish_test(
        self, worker: WorkerState, entry: TestFinished | TestDescription | NeedsSerialRun
    ) -> None:
        if entry.name not in worker.pending:  # It timed out, then ended while it was being stopped.
            return
        del worker.pending[entry.name]
        worker.reported_count += 1
        worker.made_progress = True
        worker.process.end_step()
        if type(entry) is TestFinished:
            self._queue.record_duration(entry.seconds)
            self.history.record(entry)
            if worker.current_class and worker.class_start_time is not None:
                elapsed = time.monotonic() - worker.class_start_time
                worker.current_class.setup_seconds = elapsed - entry.seconds
        worker.class_start_time = None
        if isinstance(entry, NeedsSerialRun):
            self._serial_tests.add(entry.name)
        else:
            self._emit(entry)

    def _put_back_pending(self, worker: WorkerState) -> None:
        if worker.current_class and worker.pending:
            worker.current_class.put_back(list(worker.pending))
            worker.pending = {}

    def _report_not_run(self, names: list[str], reason: str) -> None:
        for name in names:
            self._emit(TestFinished(self.file.path, name, "not_run", reason=reason))

    def _report_error(self, error: SessionError) -> None:
        """Report an error once, even if every worker runs the same broken fixture."""
        if (key := (error.name, error.incident.message)) not in self.errors:
            self.errors.add(key)
            self._emit(error)


def _describe_mismatch(first: CollectionDone, second: CollectionDone) -> str | None:
    """Say how the tests that two workers found in one file differ, if they do."""
    if different := set(first.names) ^ set(second.names):
        return (
            f"Two imports of the file gave different tests, such as {min(different)}.\n"
            "Make their names independent of chance, time, addresses and process ids."
        )
    return case_order_mismatch([first.numbering, second.numbering])
