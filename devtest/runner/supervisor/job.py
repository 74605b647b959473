"""The tests of one file: which are waiting, which worker has which, and the result of each."""

import dataclasses
import itertools
import time
from collections import Counter, deque
from collections.abc import Container, Mapping

from devtest._base import events, rerun_command
from devtest._base.call_journal import CrashedCall, LastCall
from devtest._base.events import FailureInfo, Outcome, SessionError, TestDescription, TestFinished
from devtest.runner import protocol
from devtest.runner.protocol import CollectionDone, DeviceGroup, NeedsSerialRun, Phase, TestFile
from devtest.runner.session import RunSession
from devtest.runner.supervisor.discovery import without_deselected
from devtest.runner.supervisor.history import FileHistory
from devtest.runner.supervisor.process import WorkerProcess
from devtest.runner.supervisor.restarts import RestartedTest

_MAX_BATCH = 1000
_BATCH_GROWTH = 8
_LONG_TEST_SECONDS = 1.0
MAX_FAILED_STARTS = 3
_FORK_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class ClassQueue:
    """The waiting tests of one class. Each worker that takes any must run its ``setUpClass``."""

    names: deque[str]
    timings: Mapping[str, float]
    setup_seconds: float = 0.0

    def seconds(self, default: float) -> float:
        """Estimate the remaining work, counting ``default`` for each test without a timing."""
        return sum(map(self.timings.get, self.names, itertools.repeat(default)))

    def take(self, limit: int) -> list[str]:
        """Remove up to ``limit`` tests, and no more than are expected to fill one time slice."""
        batch: list[str] = []
        seconds = 0.0
        while self.names and len(batch) < limit and seconds < protocol.SLICE_SECONDS:
            batch.append(self.names.popleft())
            seconds += self.timings.get(batch[-1], 0.0)
        return batch


@dataclasses.dataclass(eq=False)
class WorkerState:
    """How far one worker has got with its job."""

    process: WorkerProcess
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    has_collected: bool = False
    mismatched_files: set[str] = dataclasses.field(default_factory=set)
    """The files in which it found other tests than the first worker. It is given none of those."""
    current_class: ClassQueue | None = None
    class_start_time: float | None = None
    """When it was given its first test of ``current_class``. None once that test is reported."""
    pending: dict[str, None] = dataclasses.field(default_factory=dict)
    """The tests of its batch that it has not reported, in order."""
    crashed_test: str | None = None
    """The test in which it died, if that is to be started again."""
    reported_count: int = 0
    """The number of tests of its batch that it has reported."""
    start_succeeded: bool = False
    """If this stays false for several workers in a row, the job's tests are not run."""
    has_finished: bool = False

    def put_back_pending(self) -> None:
        """Return the unreported tests of its batch to the front of their queue."""
        if self.current_class:
            self.current_class.names.extendleft(reversed(self.pending))
            if self.crashed_test:
                self.current_class.names.appendleft(self.crashed_test)
        self.pending, self.crashed_test = {}, None


class FileJob:
    """Runs one file for one device group, and turns its workers' journals into events.

    A test that was started is handed out again only by ``restart_test``. One that was only in a
    batch is put back.
    A class is split among workers only if one of them would otherwise be idle.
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
        self._unassigned: deque[ClassQueue] = deque()
        """The classes that have tests left, and no worker."""
        self._serial_tests: set[str] = set()
        self._restarted: dict[str, RestartedTest] = {}
        self.templates: list[WorkerProcess] = []
        """The templates from which its workers can be forked, the best first."""
        self.startup_seconds = _FORK_SECONDS
        """What it costs for one more worker to join."""
        # In a pytest project, the first worker loads all files at once.
        self._is_pytest = file.loader is protocol.Loader.PYTEST
        self._must_load, self._failed_starts = not self._is_pytest, 0
        self._total_seconds, self._finished_count, self._last_finish = 0.0, 0, 0.0

    @property
    def needs_worker(self) -> bool:
        """Whether there is work left, and no worker to do it."""
        return not self.workers and (bool(self._unassigned) or self._must_load)

    @property
    def has_waiting_tests(self) -> bool:
        return bool(self._unassigned) or any(queue.names for queue in self._assigned_classes())

    def estimated_saving(self) -> float:
        """Estimate the seconds that one more worker would save."""
        if self._failed_starts:
            return 0.0
        guess = self._guess_duration()
        seconds = sum(queue.seconds(guess) for queue in self._unassigned)
        seconds += sum(max(0, q.seconds(guess) - q.setup_seconds) for q in self._assigned_classes())
        return seconds / (len(self.workers) + 1) - self.startup_seconds

    def queue_serial_tests(self) -> bool:
        """Queue the tests that must run alone, and return whether the job needs a worker."""
        if self._serial_tests:
            self._queue_tests(self._serial_tests)
            self._serial_tests = set()
        return self.needs_worker

    def add_worker(self, worker: WorkerState) -> None:
        self._must_load = False
        self.workers.append(worker)

    def remove_worker(self, worker: WorkerState) -> None:
        worker.put_back_pending()
        self.workers.remove(worker)
        queue = worker.current_class
        if queue and queue.names and queue not in self._assigned_classes():
            self._unassigned.appendleft(queue)
        self._failed_starts = 0 if worker.start_succeeded else self._failed_starts + 1
        if self._failed_starts >= MAX_FAILED_STARTS and not self.workers:
            reason = f"{MAX_FAILED_STARTS} workers in a row could not start on {self.file.path}"
            self.report_not_run(reason)

    def next_batch(self, worker: WorkerState, *, is_ending: bool) -> protocol.Batch | None:
        """Return the next tests for a worker, or None if it should exit.

        Batches start small, since tests cannot be taken back from a worker that is busy.
        ``is_ending`` says that no file is waiting, so batches shrink to leave tests for others.
        """
        worker.put_back_pending()
        if self.file.path in worker.mismatched_files:
            return None
        if not (worker.current_class and worker.current_class.names):
            worker.current_class = self._next_class()
            worker.class_start_time, worker.reported_count = time.monotonic(), 0
        if (queue := worker.current_class) is None:
            worker.start_succeeded = True
            return None
        share = len(queue.names) // (2 * self._config.jobs) if is_ending else len(queue.names)
        batch = queue.take(max(1, min(_BATCH_GROWTH * worker.reported_count, share, _MAX_BATCH)))
        worker.pending, worker.reported_count = dict.fromkeys(batch), 0
        crashes = {n: test.crashes for n, test in self._restarted.items() if n in worker.pending}
        return protocol.Batch(self.file.path, batch, crashes)

    def handle(self, worker: WorkerState, entry: protocol.JournalEntry) -> None:
        """Act on an entry of a worker's journal."""
        match entry:
            case TestFinished() | TestDescription() | NeedsSerialRun():
                self._finish_test(worker, entry)
            case CrashedCall() if worker.process.step.name in worker.pending:
                self._restarted[worker.process.step.name].replayed.add(entry)
            case CollectionDone():
                self._finish_collection(worker, entry)
            case protocol.ModuleSkipped(_, reason) if self.collected is None:
                self.skip_file(reason)
            case SessionError():
                worker.start_succeeded |= worker.has_collected
                self._report_error(entry)
            case events.OutputCaptured() | events.Notice():
                # A later worker's import only repeats what the first one printed.
                if self.collected is None or worker.has_collected:
                    self._emit(entry)

    def restart_test(self, worker: WorkerState, call: LastCall, cause: str) -> bool:
        """Have the test of a dead worker started again, if it may be, and return whether it is.

        ``cause`` completes the sentence "The process ...", and says how it ended in ``call``.
        """
        process, step = worker.process, worker.process.step
        if step.phase != Phase.TESTING or step.name not in worker.pending:
            return False
        test = self._restarted.setdefault(step.name, RestartedTest(step.params))
        if not test.may_restart:
            return False
        test.add(call.as_crash(cause, process.last_stack(), process.output()))
        del worker.pending[step.name]
        worker.crashed_test, worker.start_succeeded = step.name, True
        process.end_step()
        return True

    def report_cancelled_restarts(self, reason: str) -> None:
        """Report the tests that crashed, and were still waiting when the run stopped."""
        for name, test in list(self._restarted.items()):
            result = TestFinished(self.file.path, name, "not_run", 0, reason, params=test.params)
            self._emit(self._with_crashes(result))

    def report_unfinished_step(
        self, worker: WorkerState, outcome: Outcome, error_type: str, message: str
    ) -> None:
        """Report the step during which a worker crashed, timed out or was interrupted."""
        process, path = worker.process, self.file.path
        step, output = process.step, process.output()
        text = f"{process.last_stack()}{error_type}: {message}\n"
        if call := process.last_call():
            text += f"{call.summary()}\n"
        if step.name in worker.pending and (test := self._restarted.pop(step.name, None)):
            text += test.summary()
        failure = FailureInfo(outcome, error_type, message, text)
        was_interrupted = outcome == "not_run"
        if step.phase == Phase.TESTING and not was_interrupted:
            failure = failure.with_rerun(self._rerun_command(step.name, step.params))
        if step.phase == Phase.TESTING and step.name in worker.pending:
            reason = message if was_interrupted else ""
            details = process.step_seconds, reason, (failure,), output, step.params
            result = TestFinished(path, step.name, outcome, *details)
            simulation = self.collected.simulation if self.collected else ""
            self._finish_test(worker, events.with_simulation(result, simulation))
        elif not was_interrupted:
            self._report_error(SessionError(path, step.name, failure, output))
            if step.phase in (Phase.SETTING_UP_CLASS, Phase.SETTING_UP_MODULE):
                worker.put_back_pending()
                queue = worker.current_class if step.phase == Phase.SETTING_UP_CLASS else None
                self.report_not_run(f"{step.name} did not finish", queue)
                worker.start_succeeded = True

    def skip_file(self, reason: str) -> None:
        """Report a file whose tests cannot be collected as one skipped test."""
        name = Phase.IMPORTING.value
        if not self.device_group.runs_plain_tests:
            name += f" for {self.device_group.name}"
        selected = self._plan.select(self.file.path, "", [name], {})
        self._emit(selected)
        if selected.tests:
            self._emit(TestFinished(self.file.path, name, "skipped", reason=reason))

    def _rerun_command(self, name: str, params: events.TestParams) -> str:
        config = self._config._replace(command=self.file.command)
        return rerun_command.rerun(config, name, device=params.device)

    def _with_crashes(self, result: TestFinished) -> TestFinished:
        """Complete the result of a test, if it has crashed before."""
        if (test := self._restarted.pop(result.name, None)) is None:
            return result
        return test.account_for_crashes(result, self._rerun_command(result.name, test.params))

    def _queue_tests(self, wanted: Container[str]) -> None:
        """Queue tests by class. Failures go first when watching, and long tests when parallel."""
        assert self.collected is not None
        timings = {**self._plan.timings.get(self.file.path, {}), **self.history.seconds}
        first = self.history.failed if self._config.watches else ()
        is_parallel = self._config.jobs > 1 and not self._is_pytest  # pytest decides the order.

        def priority(name: str) -> tuple[bool, float]:
            seconds = timings.get(name, 0.0) if is_parallel else 0.0
            return name not in first, -seconds if seconds >= _LONG_TEST_SECONDS else 0

        classes = ([name for name in names if name in wanted] for names in self.collected.classes)
        queues = [ClassQueue(deque(sorted(c, key=priority)), timings) for c in classes if c]
        queues.sort(key=lambda q: (q.names[0] not in first, -q.seconds(0) if is_parallel else 0))
        self._unassigned, self._last_finish = deque(queues), time.monotonic()

    def _assigned_classes(self) -> Counter[ClassQueue]:
        """Count the workers of each class that has any."""
        return Counter(worker.current_class for worker in self.workers if worker.current_class)

    def _next_class(self) -> ClassQueue | None:
        """Choose a class without a worker, or else one that is worth a second ``setUpClass``."""
        if self._unassigned:
            return self._unassigned.popleft()
        guess, workers = self._guess_duration(), self._assigned_classes()
        worthwhile = (q for q in workers if q.names and q.seconds(guess) > q.setup_seconds)
        return max(worthwhile, key=lambda q: q.seconds(guess) / workers[q], default=None)

    def _guess_duration(self) -> float:
        """Guess an untimed test's seconds: the mean, or the time since the last result if more."""
        mean = self._total_seconds / (self._finished_count or 1)
        return max(mean, time.monotonic() - self._last_finish)

    def _finish_collection(self, worker: WorkerState, collected: CollectionDone) -> None:
        worker.has_collected = True
        if self.collected is None:
            self.collected, names = collected, collected.names
            self.startup_seconds += time.monotonic() - worker.start_time
            if self._config.deselected and not self._is_pytest:
                names = without_deselected(self.file.path, names, self._config.deselected)
            if self._config.last_failed and not self.history.had_session_error:
                names = [name for name in names if name in self.history.failed]
            event = self._plan.select(self.file.path, collected.module, names, collected.numbering)
            self._queue_tests(set(event.tests))
            self._emit(event)
        elif text := _describe_mismatch(self.collected, collected):
            worker.mismatched_files.add(self.file.path)
            failure = FailureInfo("error", "UsageError", "Workers disagree on the tests.", text)
            self._report_error(SessionError(self.file.path, "collection", failure))

    def _finish_test(
        self, worker: WorkerState, entry: TestFinished | TestDescription | NeedsSerialRun
    ) -> None:
        if entry.name not in worker.pending:  # It timed out, then ended while it was being stopped.
            return
        del worker.pending[entry.name]
        worker.reported_count += 1
        worker.start_succeeded = True
        worker.process.end_step()
        if type(entry) is TestFinished:
            entry = self._with_crashes(entry)
            self._total_seconds += entry.seconds
            self._finished_count += 1
            self._last_finish = time.monotonic()
            self.history.record(entry)
            if worker.current_class and worker.class_start_time is not None:
                elapsed = self._last_finish - worker.class_start_time
                worker.current_class.setup_seconds = elapsed - entry.seconds
        worker.class_start_time = None
        if isinstance(entry, NeedsSerialRun):
            self._serial_tests.add(entry.name)
        else:
            self._emit(entry)

    def report_not_run(self, reason: str, class_queue: ClassQueue | None = None) -> None:
        """Report the waiting tests as not run: those in ``class_queue``, or else all."""
        queues = [class_queue] if class_queue else [*self._assigned_classes(), *self._unassigned]
        for queue in queues:
            while queue.names:
                result = TestFinished(self.file.path, queue.names.popleft(), "not_run", 0, reason)
                self._emit(self._with_crashes(result))
        if class_queue is None:
            self._unassigned.clear()

    def _report_error(self, error: SessionError) -> None:
        """Report an error once, even if every worker runs the same broken fixture."""
        if (key := (error.name, error.incident.message)) not in self.errors:
            self.errors.add(key)
            self._emit(error)


def _describe_mismatch(first: CollectionDone, second: CollectionDone) -> str | None:
    """Describe how the tests that two workers found in one file differ, if they do."""
    if different := set(first.names) ^ set(second.names):
        return (
            f"Two imports of the file gave different tests, such as {min(different)}.\n"
            "Make their names independent of chance, time, addresses and process ids."
        )
    return events.case_order_mismatch([first.numbering, second.numbering])
