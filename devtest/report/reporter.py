"""Feed every report of a run from its events, and decide the exit status.

A runner calls ``RunReporter`` while its tests run. For ``devtest report``, ``StreamMerger`` replays
the event streams of finished runs into one, and checks that they fit together.
"""

import contextlib
import functools
import io
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from devtest._base import events
from devtest._base.events import Event, FailureInfo, RunFinished, RunStarted, TestFinished
from devtest._base.fileio import WriteError
from devtest._base.settings import RunConfig
from devtest.errors import join_first
from devtest.report.console import Console, TerminalConsole
from devtest.report.files import JUNIT, PAGE, ReportFile, check_files
from devtest.report.markup import render_html, render_junit, results_in
from devtest.report.reader import TIMINGS, read_events, render_timings
from devtest.report.stats import RunStats

_NEVER_REPORTED = FailureInfo.from_message("It was collected, but never reported.")

_Renderer = Callable[[list[Event], RunStarted, RunFinished], bytes]
"""Returns the content of a report that is written once, at the end of the run."""


class RunReporter(contextlib.AbstractContextManager["RunReporter"]):
    """A context manager and listener that feeds every report, and decides the exit status.

    Creating it raises ``UsageError`` if a file cannot be opened. A write that fails later does not
    stop the run: it is recorded as an error in the remaining reports.

    Args:
        config: The options of the run.
        files: The reports to write.
        listeners: Further listeners to pass the events to.
        silent: Whether to print nothing.
        start_fields: Further fields of the ``RunStarted`` event, such as ``shard``.
    """

    def __init__(
        self,
        config: RunConfig,
        files: Sequence[ReportFile],
        listeners: Iterable[events.Listener] = (),
        *,
        silent: bool = False,
        **start_fields: Any,
    ) -> None:
        start = RunStarted(
            time.time(), sys.argv, config.seed, config.jobs, simulation=config.simulation
        )
        self._start, self._start_time = start._replace(**start_fields), time.perf_counter()
        self.stats = RunStats()
        self.stats.simulations.add(self._start.simulation)
        self._listeners: list[events.Listener] = [self.stats, *listeners]
        check_files(files)
        # This reads the baseline, so it must come before --events empties what may be that file.
        self._renderers = {f: render for f in files if (render := self._renderer_for(f, config))}
        self._log: list[Event] = []
        for file in self._renderers:
            file.invalidate()
        if self._renderers:  # Otherwise the results need not be kept.
            self._listeners.append(self._log.append)
        stream = next((file for file in files if file not in self._renderers), None)
        self._stream = _EventStream(stream, self._start) if stream else None
        screen = io.StringIO() if silent else sys.stderr
        console_class = TerminalConsole if config.jobs and screen.isatty() else Console
        self.console = console_class(self.stats, config, screen)
        self._listeners.append(self.console)

    def _renderer_for(self, file: ReportFile, config: RunConfig) -> _Renderer | None:
        """Return a file's renderer, or None for the event stream."""
        if file.kind is JUNIT:
            return render_junit
        if file.kind is PAGE:
            earlier = (event for path in config.baseline for event in read_events(Path(path)))
            baseline = results_in(earlier) if config.baseline else None
            return functools.partial(render_html, self.stats, baseline)
        return render_timings if file.kind is TIMINGS else None

    def __exit__(self, *exception: object) -> None:
        if self._stream:
            self._stream.close()
        self.console.close()

    def __call__(self, event: Event) -> None:
        self._write_event(event)
        for listener in self._listeners:
            listener(event)

    def report_error(self, file: str, name: str, message: str) -> None:
        """Report an error outside any test that has no exception to go with it."""
        self(events.SessionError(file, name, FailureInfo.from_message(message)))

    def finish(
        self,
        *,
        stopped: str,
        checked_nothing: bool = False,
        unused_devices: Iterable[str] = (),
        seconds: float | None = None,
    ) -> int:
        """Give each remaining test a result, write the reports, and return the exit status.

        Args:
            stopped: Why the run ended early. If it is empty, a test without a result is an error.
            checked_nothing: Whether no test used a requested device, or had the requested sample.
            unused_devices: The types in ``--device`` that no test was for or used.
            seconds: The length of the run, if it is not the time since this object was made.
        """
        for file, name in self.stats.unreported():
            if stopped:
                self(TestFinished(file, name, "not_run", reason=stopped))
            else:
                self(TestFinished(file, name, "error", incidents=(_NEVER_REPORTED,)))
        for result in self.stats.stray_results:
            message = "It was reported twice, or was never collected."
            self.report_error(result.file, result.name, message)
        interrupted = stopped == events.INTERRUPTED
        if seconds is None:
            seconds = time.perf_counter() - self._start_time
        # A failed write fails the run, so the files that were written before it are written again.
        while True:
            status = self.stats.exit_status(interrupted, checked_nothing)
            end = RunFinished(status, seconds, interrupted, sorted(unused_devices))
            if self._write_reports(end) and self._write_event(end):
                break
        for listener in self._listeners:
            listener(end)
        return status

    def _write_event(self, event: Event) -> bool:
        """Write an event. If that fails, drop the stream, report the error and return False."""
        try:
            if self._stream:
                self._stream.write(event)
        except WriteError as error:
            self._stream = None
            self.report_error("devtest", "--events", str(error))
            return False
        return True

    def _write_reports(self, end: RunFinished) -> bool:
        """Write the final reports. If one fails, drop it, report the error and return False."""
        # Pipes and devices come last, because they cannot be written a second time.
        for file in sorted(self._renderers, key=lambda file: file.is_stream):
            try:
                file.write(self._renderers[file](self._log, self._start, end))
            except WriteError as error:
                del self._renderers[file]
                with contextlib.suppress(WriteError):
                    file.invalidate()
                self.report_error("devtest", file.kind.flag, str(error))
                return False
            if file.is_stream:
                del self._renderers[file]
        return True


class _EventStream:
    """The file of ``--events``. Each event is flushed at once, so that a crash loses none."""

    def __init__(self, file: ReportFile, start: RunStarted) -> None:
        self._path, self._stream = file.path, file.open()
        self.write(start)

    def write(self, event: Event) -> None:
        try:
            self._stream.write(f"{events.to_json(event)}\n".encode())
            self._stream.flush()
            if type(event) is RunFinished:
                self._stream.close()  # A network file system may report a full disk only here.
        except OSError as error:
            self.close()
            raise WriteError.from_os_error(error, self._path) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has already reported it.
            self._stream.close()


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
        self._cuda_files: tuple[set[Path], set[Path]] = set(), set()
        """The files that have results from real CUDA, and those that have simulated ones."""
        self._reported: set[object] = set()
        self._checked_nothing = False
        """Whether an unsharded run had passing tests, but none for its --device or --sample."""
        self._stop_reason = ""

    def add(self, path: Path, stream: Iterable[Event]) -> None:
        """Replay one file, which may hold the streams of several runs one after another."""
        start: RunStarted | None = None
        has_ended = False
        duplicates: set[tuple[str, str]] = set()
        outcomes: set[str] = set()
        for event in stream:
            if type(event) is RunStarted:
                if start and not has_ended:
                    self._report_unfinished(path)
                start, duplicates, outcomes = event, set(), set()
                self._starts.append((path, event))
                self._reporter.stats.simulations.add(event.simulation)
            elif type(event) is RunFinished:
                assert start, "The reader requires a stream to start with RunStarted."
                self._add_end(path, start, event, outcomes)
            elif type(event) is events.TestsCollected:
                duplicates |= self._add_tests(event)
            elif type(event) is TestFinished:
                outcomes.add(event.outcome)
                self._reporter.stats.simulations.add(event.simulation)  # Even for a duplicate.
                if event.params.device == "cuda" and event.outcome in events.PASSING_OUTCOMES:
                    self._cuda_files[bool(event.simulation)].add(path)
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
            self._report_unfinished(path)

    def finish(self) -> int:
        """Check the streams against each other, write the reports, and return the exit status."""
        for message in self._inconsistencies():
            self._reporter.report_error("devtest report", "shards", message)
        if not (self._reporter.stats.failures or self._stop_reason):
            for path, _, end in self._ends:
                if end.status not in (events.EXIT_PASSED, events.EXIT_NO_TESTS):
                    self._report_error(path, f"The run ended with status {end.status}.")
        unused_by_shard = [set(end.unused_devices) for _, start, end in self._ends if start.shards]
        unused = set.intersection(*unused_by_shard) if unused_by_shard else set()
        all_empty = {end.status for _, _, end in self._ends} == {events.EXIT_NO_TESTS}
        return self._reporter.finish(
            stopped=self._stop_reason,
            checked_nothing=all_empty or self._checked_nothing or bool(unused),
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
        if end.status == events.EXIT_PASSED and not outcomes:
            self._report_error(path, "The run passed, but its results are missing.")
        elif end.status == events.EXIT_NO_TESTS and not start.shards:
            text = f"{path}: this run checked nothing that its options asked for."
            self._reporter(events.Notice(text))
            self._checked_nothing |= bool(outcomes & events.PASSING_OUTCOMES)

    def _report_once(self, key: object, event: Event) -> None:
        """Drop repeats, since every shard that opens a broken file reports the same error."""
        if key not in self._reported:
            self._reported.add(key)
            self._reporter(event)

    def _report_unfinished(self, path: Path) -> None:
        self._stop_reason = "its run died"
        self._report_error(path, "The run died, or its file was cut short.")

    def _report_error(self, path: Path, message: str) -> None:
        self._reporter.report_error(str(path), "run", message)

    def _mixed_simulation(self) -> str | None:
        """Return a message if some runs simulated CUDA, and others did not or did it otherwise."""
        runs = {start.simulation: path for path, start in self._starts}
        real, simulated = self._cuda_files  # For tests that enable the simulator themselves.
        if len(runs) == 1 and real - simulated and simulated - real:
            runs = {"": min(real - simulated), "cuda": min(simulated - real)}
        if len(runs) < 2:
            return None
        kinds = [f"{path} simulated {text or 'nothing'}" for text, path in runs.items()]
        return f"These runs cannot be merged: {join_first(kinds)}. Give each the same --simulate."

    def _inconsistencies(self) -> Iterator[str]:
        """Yield a message for each way in which the streams are not the parts of one run."""
        if message := self._mixed_simulation():
            yield message
        shards = [start for _, start in self._starts if start.shards]
        plans = {(start.shards, start.plan): path for path, start in self._starts if start.shards}
        if len(plans) > 1 or 0 < len(shards) < len(self._starts):
            paths = [*plans.values(), *(path for path, start in self._starts if not start.shards)]
            yield (
                f"{join_first(paths)} are not shards of one run. "
                "Each needs the same files, filters, seed, timings and count."
            )
            return
        seen = Counter(start.shard for start in shards)
        count = shards[0].shards if shards else 0
        if missing := [f"{n}/{count}" for n in range(1, count + 1) if n not in seen]:
            yield f"Missing shard: {join_first(missing)}."
        if doubled := [f"{n}/{count}" for n in sorted(seen) if seen[n] > 1]:
            yield f"Doubled shard: {join_first(doubled)}."
        elif self._duplicates:
            yield f"Reported twice: {join_first(self._duplicates)}."
        for file, numberings in self._numberings.items():
            if message := events.case_order_mismatch(numberings):
                yield f"{file}: {message}"
        incomplete = {file for (file, _, total), found in self._collected.items() if found < total}
        if incomplete and not (missing or self._stop_reason):
            yield (
                f"The shards did not find the same tests in {join_first(sorted(incomplete))}, so "
                "some were never run. Give each shard the same code, devices and variables."
            )
