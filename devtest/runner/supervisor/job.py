"""One file in one lane, from its collection to its last result."""

import dataclasses
import time
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping

from devtest._base.events import (
    FailureInfo,
    Listener,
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
    DeviceGroup,
    JournalEntry,
    ModuleSkipped,
    NeedsPytest,
    NeedsSerialRun,
    Phase,
    TestFile,
)
from devtest.runner.session import RunPlan
from devtest.runner.supervisor.handle import Handle
from devtest.runner.supervisor.history import FileHistory

_LARGEST_BATCH = 1000
_GROWTH = 8
_LONG_SECONDS = 1.0


class ClassQueue:
    """The waiting tests of one class. Each worker that takes any pays for its ``setUpClass``."""

    def __init__(self, names: Iterable[str], recorded: Mapping[str, float]) -> None:
        self.names = deque(names)
        self.workers = 0
        self.setup_seconds = 0.0
        self._recorded = recorded
        self._known_seconds, self._unknown = 0.0, 0
        self._account(self.names, 1)

    def seconds(self, pace: float) -> float:
        """Estimate the work that is left, at ``pace`` for each test that was never timed."""
        return self._known_seconds + self._unknown * pace

    def take(self, most: int) -> list[str]:
        batch: list[str] = []
        seconds = 0.0
        while self.names and len(batch) < most and seconds < SLICE_SECONDS:
            batch.append(self.names.popleft())
            seconds += self._recorded.get(batch[-1], 0.0)
        self._account(batch, -1)
        return batch

    def give_back(self, names: list[str]) -> None:
        self.names.extendleft(reversed(names))
        self._account(names, 1)

    def _account(self, names: Collection[str], sign: int) -> None:
        known = [self._recorded[name] for name in names if name in self._recorded]
        self._known_seconds += sign * sum(known)
        self._unknown += sign * (len(names) - len(known))


class TestQueue:
    """Hands out tests so that classes stay whole for as long as that keeps every worker busy."""

    def __init__(
        self,
        classes: Iterable[list[str]],
        recorded: Mapping[str, float],
        urgent: Collection[str],
        jobs: int,
    ) -> None:
        """``urgent`` tests come first. With several jobs, long tests and classes come next."""
        self._jobs, self._recorded = jobs, recorded

        def rank(name: str) -> tuple[bool, float]:
            seconds = recorded.get(name, 0.0)
            return name not in urgent, -seconds if jobs > 1 and seconds >= _LONG_SECONDS else 0

        groups = [ClassQueue(sorted(names, key=rank), recorded) for names in classes if names]
        groups.sort(key=lambda g: (g.names[0] not in urgent, -g.seconds(0) if jobs > 1 else 0))
        self._vacant = deque(groups)
        self._staffed: list[ClassQueue] = []
        self._spent, self._done, self._last_result = 0.0, 0, time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._vacant) or any(group.names for group in self._staffed)

    def note(self, seconds: float) -> None:
        """Learn from a finished test."""
        self._spent += seconds
        self._done += 1
        self._last_result = time.monotonic()

    def pace(self) -> float:
        """Guess the seconds of an untimed test. A long silence suggests that more will be slow."""
        return max(self._spent / (self._done or 1), time.monotonic() - self._last_result)

    def seconds(self) -> float:
        """Estimate the work that one more worker could share in."""
        pace = self.pace()
        shared = (max(0.0, g.seconds(pace) - g.setup_seconds) for g in self._staffed if g.names)
        return sum(group.seconds(pace) for group in self._vacant) + sum(shared)

    def next_group(self, current: ClassQueue | None) -> ClassQueue | None:
        """Move a worker on from ``current``, if that is used up."""
        if current is not None and current.names:
            return current
        self.leave(current)
        if self._vacant:
            group = self._vacant.popleft()
            self._staffed.append(group)
        else:
            pace = self.pace()
            worthwhile = [g for g in self._staffed if g.names and g.seconds(pace) > g.setup_seconds]
            if not worthwhile:
                return None
            group = max(worthwhile, key=lambda g: g.seconds(pace) / g.workers)
        group.workers += 1
        return group

    def take(self, group: ClassQueue, last_count: int, *, is_ending: bool) -> list[str]:
        """Return a batch. It starts small, since nobody can take it from a worker that is stuck.

        Once the run ``is_ending``, and others may soon have nothing else to do, it shrinks again.
        """
        share = len(group.names) // (2 * self._jobs) if is_ending else len(group.names)
        return group.take(max(1, min(_GROWTH * last_count, share, _LARGEST_BATCH)))

    def leave(self, group: ClassQueue | None) -> None:
        if group is not None:
            group.workers -= 1
            if not group.workers:
                self._staffed.remove(group)
                if group.names:
                    self._vacant.appendleft(group)

    def drain(self, only: ClassQueue | None = None) -> list[str]:
        """Remove and return the tests of one staffed group, or of all."""
        groups = [only] if only else [*self._staffed, *self._vacant]
        names: list[str] = []
        for group in groups:
            while group.names:
                names += group.take(len(group.names))
        if only is None:
            self._vacant.clear()
        return names


_MOST_FRUITLESS = 3
_FORK_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class WorkerState:
    """One worker's time on a job."""

    handle: Handle
    job: "FileJob"
    began: float = dataclasses.field(default_factory=time.monotonic)
    has_collected: bool = False
    is_spurned: bool = False
    """Whether it must be given nothing, having found other tests than the first worker did."""
    group: ClassQueue | None = None
    unanswered: dict[str, None] = dataclasses.field(default_factory=dict)
    """What is left of its batch, in order."""
    answered: int = 0
    """How many of its batch it has reported."""
    joined: float | None = None
    """When it was given its first test of ``group``, until that is reported."""
    is_fruitful: bool = False


@dataclasses.dataclass(frozen=True)
class Priorities:
    jobs: int
    plan: RunPlan
    failures_first: bool = False
    only_failures: bool = False


class FileJob:
    """Turns what workers say into events, and knows of each test whether it waits, runs or is done.

    A test that was started is never handed out again. One that was only in a batch goes back.
    """

    def __init__(
        self,
        source: TestFile,
        lane: DeviceGroup,
        record: FileHistory,
        priorities: Priorities,
        emit: Listener,
    ) -> None:
        self.source, self.lane, self.record = source, lane, record
        self._priorities, self._emit = priorities, emit
        self._is_redirected = False
        self._takes_all = not priorities.only_failures or record.is_broken
        self.found: CollectionDone | None = None
        self.shifts: list[WorkerState] = []
        self.has_problems = False
        self._backlog = TestQueue((), {}, (), priorities.jobs)
        self._serial: dict[str, None] = {}
        self._start_seconds = _FORK_SECONDS
        self._fruitless = 0
        self._problems: set[tuple[str, str]] = set()

    @property
    def is_abandoned(self) -> bool:
        """Whether tests wait, with no worker to take them."""
        return not self.shifts and (bool(self._backlog) or self._is_redirected)

    def help_wanted(self) -> float:
        """Estimate the seconds that one more worker would save."""
        if self._fruitless or not self._backlog:
            return 0.0
        return self._backlog.seconds() / (len(self.shifts) + 1) - self._start_seconds

    def release_serial_tests(self) -> bool:
        """Queue the tests that must run alone, and say whether there are any."""
        if not self._serial:
            return False
        self._backlog = self._queue(self._serial)
        self._serial = {}
        return True

    def hear(self, shift: WorkerState, note: JournalEntry) -> None:
        if (
            type(note) is TestFinished
            or type(note) is TestDescription
            or type(note) is NeedsSerialRun
        ):
            self._settle(shift, note)
        elif type(note) is CollectionDone:
            self._collect(shift, note)
        elif type(note) is ModuleSkipped and self.found is None:
            self.skip_whole(note.reason)
        elif type(note) is NeedsPytest:
            self.source, self._is_redirected = self.source._replace(loader=note.loader), True
            shift.is_fruitful = True
        elif type(note) is SessionError:
            shift.is_fruitful |= shift.has_collected
            self._complain(note)
        elif isinstance(note, OutputCaptured | Notice) and (
            shift.has_collected or self.found is None
        ):
            self._emit(note)

    def begin(self, handle: Handle) -> WorkerState:
        self._is_redirected = False
        self.shifts.append(WorkerState(handle, self))
        return self.shifts[-1]

    def skip_whole(self, reason: str) -> None:
        """Report a file whose tests will never be known as one skipped test."""
        name = Phase.IMPORTING.value
        if not self.lane.takes_plain_tests:
            name += f" for {self.lane.name}"
        share = self._priorities.plan.share(self.source.file, "", [name], {})
        self._emit(share)
        if share.tests:
            self._emit(TestFinished(share.file, name, "skipped", reason=reason))

    def next_batch(self, shift: WorkerState, *, is_ending: bool) -> list[str] | None:
        self._take_back(shift)
        if shift.is_spurned:
            return None
        previous, shift.group = shift.group, self._backlog.next_group(shift.group)
        if shift.group is None:
            shift.is_fruitful = True
            return None
        if shift.group is not previous:
            shift.joined, shift.answered = time.monotonic(), 0
        batch = self._backlog.take(shift.group, shift.answered, is_ending=is_ending)
        shift.unanswered, shift.answered = dict.fromkeys(batch), 0
        return batch

    def blame(self, shift: WorkerState, incident: FailureInfo) -> None:
        """Report the step that a worker did not live through."""
        handle, file = shift.handle, self.source.file
        step, output = handle.step, handle.output()
        if step.phase == Phase.TESTING and step.name in shift.unanswered:
            reason = incident.message if incident.outcome == "not_run" else ""
            result = TestFinished(file, step.name, incident.outcome, handle.step_seconds, reason)
            self._settle(
                shift, result._replace(incidents=(incident,), output=output, facets=step.facets)
            )
        elif incident.outcome != "not_run":
            self._complain(SessionError(file, step.name, incident, output))
            if step.phase in (Phase.SETTING_UP_CLASS, Phase.SETTING_UP_MODULE):
                self._take_back(shift)
                only = shift.group if step.phase == Phase.SETTING_UP_CLASS else None
                self._give_up(self._backlog.drain(only), f"{step.name} did not finish")
                shift.is_fruitful = True

    def end(self, shift: WorkerState) -> None:
        self._take_back(shift)
        self._backlog.leave(shift.group)
        self.shifts.remove(shift)
        self._fruitless = 0 if shift.is_fruitful else self._fruitless + 1
        if self._fruitless >= _MOST_FRUITLESS and not self.shifts:
            reason = f"{_MOST_FRUITLESS} workers in a row could not start on {self.source.file}"
            self._give_up(self._backlog.drain(), reason)

    def _queue(self, wanted: Container[str]) -> TestQueue:
        priorities, classes = self._priorities, self.found.classes if self.found else ()
        return TestQueue(
            ([name for name in names if name in wanted] for names in classes),
            {**priorities.plan.timings.get(self.source.file, {}), **self.record.seconds},
            self.record.failed if priorities.failures_first else (),
            priorities.jobs,
        )

    def _collect(self, shift: WorkerState, found: CollectionDone) -> None:
        shift.has_collected = True
        if self.found is None:
            self.found = found
            self._start_seconds += time.monotonic() - shift.began
            names = [n for n in _flat(found.classes) if self._takes_all or n in self.record.failed]
            share = self._priorities.plan.share(
                self.source.file, found.module, names, found.numbering
            )
            self._backlog = self._queue(set(share.tests))
            self._emit(share)
        elif text := _disagreement(self.found, found):
            shift.is_spurned = True
            incident = FailureInfo("error", "UsageError", "Workers disagree on the tests.", text)
            self._complain(SessionError(self.source.file, "collection", incident))

    def _settle(
        self, shift: WorkerState, note: TestFinished | TestDescription | NeedsSerialRun
    ) -> None:
        if note.name not in shift.unanswered:  # It ended after all, as it was being stopped.
            return
        del shift.unanswered[note.name]
        shift.answered += 1
        shift.is_fruitful = True
        shift.handle.end_step()
        if type(note) is TestFinished:
            self._backlog.note(note.seconds)
            self.record.note(note)
            if shift.group and shift.joined is not None:
                shift.group.setup_seconds = time.monotonic() - shift.joined - note.seconds
        shift.joined = None
        if isinstance(note, NeedsSerialRun):
            self._serial[note.name] = None
        else:
            self._emit(note)

    def _take_back(self, shift: WorkerState) -> None:
        if shift.group and shift.unanswered:
            shift.group.give_back(list(shift.unanswered))
            shift.unanswered = {}

    def _give_up(self, names: list[str], reason: str) -> None:
        for name in names:
            self._emit(TestFinished(self.source.file, name, "not_run", reason=reason))

    def _complain(self, problem: SessionError) -> None:
        """Each worker meets a broken fixture anew, which is still one problem."""
        self.has_problems = True
        if (key := (problem.name, problem.incident.message)) not in self._problems:
            self._problems.add(key)
            self._emit(problem)


def _disagreement(first: CollectionDone, second: CollectionDone) -> str | None:
    """Say how two workers' imports of one file differ, if they do."""
    if first.classes != second.classes and (
        odd := set(_flat(first.classes)) ^ set(_flat(second.classes))
    ):
        return (
            f"Two imports of the file gave different tests, such as {min(odd)}.\n"
            "Make their names independent of chance, time, addresses and process ids."
        )
    return case_order_mismatch([first.numbering, second.numbering])


def _flat(classes: list[list[str]]) -> list[str]:
    return [name for names in classes for name in names]
