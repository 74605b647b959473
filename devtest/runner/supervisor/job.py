"""One file in one lane, from its collection to its last result."""

import dataclasses
import time
from collections.abc import Container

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
from devtest.runner.plan import Plan
from devtest.runner.protocol import Declined, Deferred, Found, Lane, Note, Phase, Redirected, Source
from devtest.runner.supervisor.backlog import Backlog, Group
from devtest.runner.supervisor.handle import Handle
from devtest.runner.supervisor.history import Record

_MOST_FRUITLESS = 3
_FORK_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class Shift:
    """One worker's time on a job."""

    handle: Handle
    job: "Job"
    began: float = dataclasses.field(default_factory=time.monotonic)
    has_collected: bool = False
    is_spurned: bool = False
    """Whether it must be given nothing, having found other tests than the first worker did."""
    group: Group | None = None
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
    plan: Plan
    failures_first: bool = False
    only_failures: bool = False


class Job:
    """Turns what workers say into events, and knows of each test whether it waits, runs or is done.

    A test that was started is never handed out again. One that was only in a batch goes back.
    """

    def __init__(
        self, source: Source, lane: Lane, record: Record, priorities: Priorities, emit: Listener
    ) -> None:
        self.source, self.lane, self.record = source, lane, record
        self._priorities, self._emit = priorities, emit
        self._is_redirected = False
        self._takes_all = not priorities.only_failures or record.is_broken
        self.found: Found | None = None
        self.shifts: list[Shift] = []
        self.has_problems = False
        self._backlog = Backlog((), {}, (), priorities.jobs)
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

    def hear(self, shift: Shift, note: Note) -> None:
        if type(note) is TestFinished or type(note) is TestDescription or type(note) is Deferred:
            self._settle(shift, note)
        elif type(note) is Found:
            self._collect(shift, note)
        elif type(note) is Declined and self.found is None:
            self.skip_whole(note.reason)
        elif type(note) is Redirected:
            self.source, self._is_redirected = self.source._replace(loader=note.loader), True
            shift.is_fruitful = True
        elif type(note) is SessionError:
            shift.is_fruitful |= shift.has_collected
            self._complain(note)
        elif isinstance(note, OutputCaptured | Notice) and (
            shift.has_collected or self.found is None
        ):
            self._emit(note)

    def begin(self, handle: Handle) -> Shift:
        self._is_redirected = False
        self.shifts.append(Shift(handle, self))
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

    def next_batch(self, shift: Shift, *, is_ending: bool) -> list[str] | None:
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

    def blame(self, shift: Shift, incident: FailureInfo) -> None:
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

    def end(self, shift: Shift) -> None:
        self._take_back(shift)
        self._backlog.leave(shift.group)
        self.shifts.remove(shift)
        self._fruitless = 0 if shift.is_fruitful else self._fruitless + 1
        if self._fruitless >= _MOST_FRUITLESS and not self.shifts:
            reason = f"{_MOST_FRUITLESS} workers in a row could not start on {self.source.file}"
            self._give_up(self._backlog.drain(), reason)

    def _queue(self, wanted: Container[str]) -> Backlog:
        priorities, classes = self._priorities, self.found.classes if self.found else ()
        return Backlog(
            ([name for name in names if name in wanted] for names in classes),
            {**priorities.plan.timings.get(self.source.file, {}), **self.record.seconds},
            self.record.failed if priorities.failures_first else (),
            priorities.jobs,
        )

    def _collect(self, shift: Shift, found: Found) -> None:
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

    def _settle(self, shift: Shift, note: TestFinished | TestDescription | Deferred) -> None:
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
        if isinstance(note, Deferred):
            self._serial[note.name] = None
        else:
            self._emit(note)

    def _take_back(self, shift: Shift) -> None:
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


def _disagreement(first: Found, second: Found) -> str | None:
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
