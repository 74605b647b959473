"""Count the outcomes of a run, and check that every collected test has exactly one."""

from collections import Counter, defaultdict

from devtest._base import events
from devtest._base.events import (
    FAILING_OUTCOMES,
    OUTCOMES,
    Event,
    Outcome,
    SessionError,
    TestDescription,
    TestFinished,
    TestsCollected,
)

_STATUS_WORDS = {events.EXIT_PASSED: "OK", events.EXIT_NO_TESTS: "NO TESTS RAN"}


class RunStats:
    """The totals of a run. As in unittest, each subtest that fails or skips is counted."""

    def __init__(self) -> None:
        self.collected = 0
        self.ran = 0
        self.counts: Counter[Outcome] = Counter()
        self.not_run: Counter[str] = Counter()
        """The number of tests that were not run, by reason."""
        self.failures: list[TestFinished] = []
        """The failed tests, and the errors outside any test."""
        self.unexpected: list[TestFinished] = []
        """The results of tests that were never collected, or that already had a result."""
        self._pending: defaultdict[str, set[str]] = defaultdict(set)

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._count(event)
        elif type(event) is TestsCollected:
            self.collected += len(event.tests)
            self._pending[event.file].update(event.tests)
        elif type(event) is TestDescription:
            self._count(TestFinished(event.file, event.name, "passed"))
        elif type(event) is SessionError:
            self.counts["error"] += 1
            self.failures.append(event.as_result())

    def _count(self, result: TestFinished) -> None:
        try:
            self._pending[result.file].remove(result.name)
        except KeyError:
            self.unexpected.append(result)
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
            self.failures.append(result)

    def unreported(self) -> list[tuple[str, str]]:
        """Return the file and name of each collected test that has no result yet."""
        return [(file, name) for file, names in self._pending.items() for name in sorted(names)]

    def exit_status(self, *, interrupted: bool, checked_nothing: bool) -> int:
        if self.failures or self.not_run or interrupted:
            return events.EXIT_FAILED
        return events.EXIT_NO_TESTS if checked_nothing or not self.ran else events.EXIT_PASSED

    def summary_line(self, status: int) -> str:
        """Return unittest's last line, such as ``FAILED (failures=2)``."""
        details = [
            f"{info.summary_label}={self.counts[outcome]}"
            for outcome, info in OUTCOMES.items()
            if info.summary_label and self.counts[outcome]
        ]
        if status == events.EXIT_FAILED and not self.failures:
            details.insert(0, "interrupted")
        word = _STATUS_WORDS.get(status, "FAILED")
        return f"{word} ({', '.join(details)})" if details else word
