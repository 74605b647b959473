"""Counting outcomes, and checking that every collected test has exactly one."""

from collections import Counter, defaultdict

from devtest._base import events
from devtest._base.events import (
    FAILING_OUTCOMES,
    Event,
    FailureInfo,
    Outcome,
    SessionError,
    TestDescription,
    TestFinished,
    TestsCollected,
)

_WORDS: dict[Outcome, str] = {
    "failed": "failures",
    "error": "errors",
    "skipped": "skipped",
    "expected_failure": "expected failures",
    "unexpected_success": "unexpected successes",
}


class RunStats:
    """The sums of a run. As in unittest, each subtest that fails or skips counts on its own."""

    def __init__(self) -> None:
        self.collected = 0
        self.ran = 0
        self.counts: Counter[Outcome] = Counter()
        self.not_run: Counter[str] = Counter()
        """The number of tests for each reason."""
        self.red: list[TestFinished | SessionError] = []
        self._awaited: defaultdict[str, set[str]] = defaultdict(set)
        self._surplus: list[TestFinished] = []

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._count(event)
        elif type(event) is TestsCollected:
            self.collected += len(event.tests)
            self._awaited[event.file].update(event.tests)
        elif type(event) is TestDescription:
            self._count(TestFinished(event.file, event.name, "passed"))
        elif type(event) is SessionError:
            self.counts["error"] += 1
            self.red.append(event)

    def _count(self, result: TestFinished) -> None:
        try:
            self._awaited[result.file].remove(result.name)
        except KeyError:
            self._surplus.append(result)
        outcome = result.outcome
        if outcome == "not_run":
            self.not_run[result.reason] += 1
            return
        self.ran += 1
        if result.incidents:
            self.counts.update(incident.outcome for incident in result.incidents)
        else:
            self.counts[outcome] += 1
        if outcome in FAILING_OUTCOMES:
            self.red.append(result)

    def unreported(self) -> list[tuple[str, str]]:
        """Return the file and name of each collected test that has no result yet."""
        return [(file, name) for file, names in self._awaited.items() for name in sorted(names)]

    def surplus(self) -> list[SessionError]:
        """Return an error for each result beyond the one that a collected test is due."""
        complaint = "It was reported twice, or was never collected."
        incident = FailureInfo("error", "RuntimeError", complaint, complaint + "\n")
        return [SessionError(result.file, result.name, incident) for result in self._surplus]

    def status(self, *, interrupted: bool, checked_nothing: bool = False) -> int:
        if self.red or self.not_run or interrupted:
            return events.EXIT_FAILED
        return events.EXIT_NO_TESTS if checked_nothing or not self.ran else events.EXIT_PASSED

    def verdict(self, status: int) -> str:
        """Return unittest's last line, such as ``FAILED (failures=2)``."""
        notes = [f"{_WORDS[kind]}={self.counts[kind]}" for kind in _WORDS if self.counts[kind]]
        if status == events.EXIT_FAILED and not self.red:
            notes.insert(0, "interrupted")
        word = {events.EXIT_PASSED: "OK", events.EXIT_NO_TESTS: "NO TESTS RAN"}.get(
            status, "FAILED"
        )
        return f"{word} ({', '.join(notes)})" if notes else word
