"""``devtest report``: merge the event streams of several runs, and check that they fit together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from devtest._base import events
from devtest._base.events import EXIT_NO_TESTS, EXIT_PASSED, RunFinished, RunStarted, TestFinished
from devtest.report.reporter import RunReporter

_MAX_NAMES_SHOWN = 5


class StreamMerger:
    """Replays streams into a reporter, and reports each inconsistency there as an error."""

    def __init__(self, reporter: RunReporter) -> None:
        self._reporter = reporter
        self._starts: list[tuple[Path, RunStarted]] = []
        self._ends: list[tuple[Path, RunStarted, RunFinished]] = []
        self._test_ids: set[tuple[str, str]] = set()
        self._duplicates: list[str] = []
        self._collected: Counter[tuple[str, str, int]] = Counter()
        """The number of tests that the shards collected for each ``(file, digest, total)``."""
        self._numberings: defaultdict[str, list[dict[str, str]]] = defaultdict(list)
        self._reported: set[object] = set()
        self._missed_request = False
        """Whether a run without shards passed tests, but none that its options asked for."""
        self._stop_reason = ""

    def add(self, path: Path, stream: Iterable[events.Event]) -> None:
        """Replay one file, which may hold the streams of several runs one after another."""
        start: RunStarted | None = None
        has_ended = False
        duplicates: set[tuple[str, str]] = set()
        outcomes: set[str] = set()
        for event in stream:
            if type(event) is RunStarted:
                if start and not has_ended:
                    self._report_death(path)
                start, duplicates, outcomes = event, set(), set()
                self._starts.append((path, event))
            elif type(event) is RunFinished:
                assert start, "The reader requires a stream to start with RunStarted."
                self._add_end(path, start, event, outcomes)
            elif type(event) is events.TestsCollected:
                duplicates |= self._add_tests(event)
            elif type(event) is TestFinished:
                outcomes.add(event.outcome)
                if (event.file, event.name) not in duplicates:
                    self._reporter(event)
            elif type(event) is events.SessionError:
                self._report_once((event.file, event.name, event.incident.message), event)
            elif type(event) is events.Notice:
                self._report_once(event.text, event)
            else:
                self._reporter(event)
            has_ended = type(event) is RunFinished
        if not has_ended:
            self._report_death(path)

    def finish(self) -> int:
        """Check the streams against each other, write the reports, and return the exit status."""
        for message in self._inconsistencies():
            self._reporter.report_error("devtest report", "shards", message)
        if not (self._reporter.stats.failures or self._stop_reason):
            for path, _, end in self._ends:
                if end.status not in (EXIT_PASSED, EXIT_NO_TESTS):
                    self._report_error(path, f"The run ended with status {end.status}.")
        unused_by_shard = [set(end.unused_devices) for _, start, end in self._ends if start.shards]
        unused = set.intersection(*unused_by_shard) if unused_by_shard else set()
        all_empty = {end.status for _, _, end in self._ends} == {EXIT_NO_TESTS}
        return self._reporter.finish(
            stopped=self._stop_reason,
            checked_nothing=all_empty or self._missed_request or bool(unused),
            unused_devices=unused,
            seconds=max((end.seconds for _, _, end in self._ends), default=0.0),
        )

    def _add_tests(self, event: events.TestsCollected) -> set[tuple[str, str]]:
        """Pass on the tests that are new, and return those that were collected before."""
        tests = {(event.file, name) for name in event.tests}
        duplicates = tests & self._test_ids
        self._test_ids |= tests
        self._numberings[event.file].append(event.numbering)
        self._duplicates += sorted(map("::".join, duplicates))
        self._collected[event.file, event.digest, event.total] += len(tests - duplicates)
        new_tests = [name for name in event.tests if (event.file, name) not in duplicates]
        self._reporter(event._replace(tests=new_tests))
        return duplicates

    def _add_end(self, path: Path, start: RunStarted, end: RunFinished, outcomes: set[str]) -> None:
        self._ends.append((path, start, end))
        if end.interrupted and not self._stop_reason:
            self._stop_reason = events.INTERRUPTED
        if end.status == EXIT_PASSED and not outcomes:
            self._report_error(path, "The run passed, but its results are missing.")
        elif end.status == EXIT_NO_TESTS and not start.shards:
            text = f"{path}: this run checked nothing of what was asked for."
            self._reporter(events.Notice(text))
            self._missed_request |= "passed" in outcomes

    def _report_once(self, key: object, event: events.Event) -> None:
        """Drop repeats, since every shard that opens a broken file reports the same error."""
        if key not in self._reported:
            self._reported.add(key)
            self._reporter(event)

    def _report_death(self, path: Path) -> None:
        self._stop_reason = "its run died"
        self._report_error(path, "The run died, or its file was cut short.")

    def _report_error(self, path: Path, message: str) -> None:
        self._reporter.report_error(str(path), "run", message)

    def _inconsistencies(self) -> Iterator[str]:
        """Yield a message for each way in which the streams are not the parts of one run."""
        shards = [start for _, start in self._starts if start.shards]
        plans = {(start.shards, start.plan): path for path, start in self._starts if start.shards}
        if len(plans) > 1 or 0 < len(shards) < len(self._starts):
            paths = [*plans.values(), *(path for path, start in self._starts if not start.shards)]
            yield (
                f"{_abridge(list(map(str, paths)))} are not shards of one run. "
                "Each needs the same files, filters, seed, timings and count."
            )
            return
        seen = Counter(start.shard for start in shards)
        count = shards[0].shards if shards else 0
        if missing := [f"{n}/{count}" for n in range(1, count + 1) if n not in seen]:
            yield f"Missing shard: {_abridge(missing)}."
        if doubled := [f"{n}/{count}" for n in sorted(seen) if seen[n] > 1]:
            yield f"Doubled shard: {_abridge(doubled)}."
        elif self._duplicates:
            yield f"Reported twice: {_abridge(self._duplicates)}."
        for file, numberings in self._numberings.items():
            if message := events.case_order_mismatch(numberings):
                yield f"{file}: {message}"
        incomplete = {file for (file, _, total), found in self._collected.items() if found < total}
        if incomplete and not (missing or self._stop_reason):
            yield (
                f"The shards did not find the same tests in {_abridge(sorted(incomplete))}, so "
                "some ran nowhere. Give each the same code, devices and variables."
            )


def _abridge(names: Sequence[str]) -> str:
    shown, hidden = ", ".join(names[:_MAX_NAMES_SHOWN]), len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
