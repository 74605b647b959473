"""Making one run of the event streams of several, and checking that they fit together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from devtest._base.events import (
    EXIT_NO_TESTS,
    EXIT_PASSED,
    INTERRUPTED,
    Event,
    Notice,
    RunFinished,
    RunStarted,
    SessionError,
    TestFinished,
    TestsCollected,
    case_order_mismatch,
)
from devtest.report.reporter import RunReporter

_MOST_NAMED = 5
_DIED = "its run died"


class Merger:
    """Replays streams into ``reports``. Whatever does not fit becomes an error there."""

    def __init__(self, reports: RunReporter) -> None:
        self._reports = reports
        self._runs: list[tuple[Path, RunStarted]] = []
        self._tests: set[tuple[str, str]] = set()
        self._doubled: list[str] = []
        self._shares: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self._statuses: list[tuple[Path, int]] = []
        self._misses_request = False
        """Whether a whole run passed tests, and yet checked nothing of what it was asked for."""
        self._unused_by_shard: list[set[str]] = []
        self._numberings: defaultdict[str, list[dict[str, str]]] = defaultdict(list)
        self._said: set[object] = set()
        self._seconds, self._stopped = 0.0, ""

    def add(self, path: Path, events: Iterable[Event]) -> None:
        """Replay one file, into which the streams of several runs may have been joined."""
        began: RunStarted | None = None
        has_ended = False
        again: set[tuple[str, str]] = set()
        outcomes: set[str] = set()
        for event in events:
            if type(event) is RunStarted:
                if began and not has_ended:
                    self._died(path)
                began, has_ended, again, outcomes = event, False, set(), set()
                self._runs.append((path, event))
            elif type(event) is RunFinished:
                assert began, "The reader requires it of the first event."
                has_ended = True
                self._end(path, began, event, outcomes)
            else:
                has_ended = False  # Whatever follows an end is from a run that lost its start.
                if type(event) is TestFinished:
                    outcomes.add(event.outcome)
                if type(event) is TestsCollected:
                    again |= self._collect(event)
                elif type(event) is not TestFinished or (event.file, event.name) not in again:
                    self._pass_on(event)
        if not has_ended:
            self._died(path)

    def conclude(self) -> int:
        for text in self._misfits():
            self._reports.complain("devtest report", "shards", text)
        if not (self._reports.tally.red or self._stopped):
            for path, status in self._statuses:
                if status not in (EXIT_PASSED, EXIT_NO_TESTS):
                    self._reports.complain(str(path), "run", f"The run ended with status {status}.")
        statuses = {status for _, status in self._statuses}
        unused = set.intersection(*self._unused_by_shard or [set()])
        return self._reports.conclude(
            stopped=self._stopped,
            checked_nothing=statuses == {EXIT_NO_TESTS} or self._misses_request or bool(unused),
            unused_devices=unused,
            seconds=self._seconds,
        )

    def _end(self, path: Path, began: RunStarted, end: RunFinished, outcomes: set[str]) -> None:
        self._seconds = max(self._seconds, end.seconds)
        self._statuses.append((path, end.status))
        if began.shards:
            self._unused_by_shard.append(set(end.unused_devices))
        if end.interrupted and not self._stopped:
            self._stopped = INTERRUPTED
        if end.status == EXIT_PASSED and not outcomes:
            self._reports.complain(str(path), "run", "The run passed, but its results are missing.")
        elif end.status == EXIT_NO_TESTS and not began.shards:
            self._reports(Notice(f"{path}: this run checked nothing of what was asked for."))
            self._misses_request |= "passed" in outcomes

    def _died(self, path: Path) -> None:
        self._stopped = _DIED
        self._reports.complain(str(path), "run", "The run died, or its file was cut short.")

    def _collect(self, event: TestsCollected) -> set[tuple[str, str]]:
        """Pass on the new tests, and return the others."""
        tests = {(event.file, name) for name in event.tests}
        again = tests & self._tests
        self._tests |= tests
        self._numberings[event.file].append(event.numbering)
        self._doubled += sorted(map("::".join, again))
        self._shares[event.file, event.digest, event.total] += len(tests - again)
        self._reports(
            event._replace(tests=[n for n in event.tests if (event.file, n) not in again])
        )
        return again

    def _pass_on(self, event: Event) -> None:
        """Every shard that opens a broken file reports it."""
        if type(event) is SessionError or type(event) is Notice:
            key = event if type(event) is Notice else (*event[:2], event.incident.message)  # type: ignore[union-attr]
            if key in self._said:
                return
            self._said.add(key)
        self._reports(event)

    def _misfits(self) -> Iterator[str]:
        sharded = [(path, began) for path, began in self._runs if began.shards]
        plans = {(began.shards, began.plan): path for path, began in sharded}
        if len(plans) > 1 or 0 < len(sharded) < len(self._runs):
            paths = [*plans.values(), *(path for path, began in self._runs if not began.shards)]
            yield (
                f"{_some(list(map(str, paths)))} are not shards of one run. "
                "Each needs the same files, filters, seed, timings and count."
            )
            return
        seen = Counter(began.shard for _, began in sharded)
        count = sharded[0][1].shards if sharded else 0
        missing = [f"{n}/{count}" for n in range(1, count + 1) if n not in seen]
        twice = [f"{n}/{count}" for n in sorted(seen) if seen[n] > 1]
        if missing:
            yield f"Missing shard: {_some(missing)}."
        if twice:
            yield f"Doubled shard: {_some(twice)}."
        elif self._doubled:
            yield f"Reported twice: {_some(self._doubled)}."
        for file, numberings in self._numberings.items():
            if complaint := case_order_mismatch(numberings):
                yield f"{file}: {complaint}"
        short = sorted({file for (file, _, total), had in self._shares.items() if had < total})
        if short and not (missing or self._stopped):
            yield (
                f"The shards did not find the same tests in {_some(short)}, so some ran nowhere. "
                "Give each the same code, devices and variables."
            )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
