"""Console output in unittest's format, except that each failure is printed as it happens."""

import heapq
import sys
from typing import NamedTuple

from devtest._base import events
from devtest._base.events import OUTCOMES, FailureInfo, TestFinished
from devtest.report.stats import RunStats

_MAX_SUMMARY_ENTRIES = 20
_STATUS_COLORS = {events.EXIT_PASSED: "bold green", events.EXIT_NO_TESTS: "bold yellow"}


class ConsoleOptions(NamedTuple):
    """How much the console shows. The first three are unittest's options of the same names."""

    verbosity: int = 1
    buffer: bool = False
    durations: int | None = None
    summary: bool = True


class Console:
    """A listener that writes plain text to stderr.

    Args:
        stats: The totals of the run. It must receive each event before the console does.
        options: How much to show.
        unbuffered: Write after every event, because the tests print to the same stream.
    """

    def __init__(self, stats: RunStats, options: ConsoleOptions, *, unbuffered: bool) -> None:
        self._stats, self._options, self._unbuffered = stats, options, unbuffered
        self._stream = sys.stderr
        self._modules: dict[str, str] = {}
        self._durations: list[tuple[float, str, str]] = []
        self._mid_line = self._announced = False
        self._pending: list[str] = []

    def __call__(self, event: events.Event) -> None:
        if type(event) is TestFinished:
            self._show_result(event)
        elif type(event) is events.TestsCollected:
            self._modules[event.file] = event.module
        elif type(event) is events.SessionError:
            self._show_failures(event.as_result(), [event.incident])
        elif type(event) is events.OutputCaptured and not self._options.buffer:
            self._print(event.output)
        elif type(event) is events.Notice:
            self._print(event.text, "yellow")
        elif type(event) is events.RunFinished and self._options.summary:
            self._show_summary(event)
        if self._unbuffered or type(event) is events.RunFinished:
            self.refresh()

    def announce(self, file: str, name: str) -> None:
        """Print a test's name before it runs, as unittest does under ``-v``."""
        self._start_line(file, name)
        self._announced = True
        self.refresh()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        """Write out the buffered text. ``running`` maps each worker's step to its seconds."""
        if self._pending:
            self._stream.write("".join(self._pending))
            self._stream.flush()
            self._pending.clear()

    def close(self) -> None:
        self._end_line()
        self.refresh()

    def _show_result(self, result: TestFinished) -> None:
        info, options = OUTCOMES[result.outcome], self._options
        if options.verbosity > 1:
            if not self._announced:
                self._start_line(result.file, result.name)
            self._announced = False
            reason = f" {result.reason!r}" if result.reason else ""
            self._write(f"{info.word}{reason}\n", info.color)
        elif options.verbosity and info.character:
            self._show_progress(info.character)
        if options.durations is not None and result.outcome != "not_run":
            self._durations.append((result.seconds, result.file, result.name))
        failures = result.incidents and [i for i in result.incidents if OUTCOMES[i.outcome].heading]
        if failures:
            self._show_failures(result, failures)
        elif result.output and not options.buffer:
            self._print(result.output)

    def _show_progress(self, character: str) -> None:
        self._write(character)

    def _show_failures(self, result: TestFinished, failures: list[FailureInfo]) -> None:
        for failure in failures:
            info = OUTCOMES[failure.outcome]
            title = f"{self._title(result.file, result.name)} {failure.subtest}".rstrip()
            self._print("=" * 70, "dim")
            self._print(f"{info.heading}: {title}", info.color)
            self._print("-" * 70, "dim")
            self._print(failure.text.rstrip("\n") + "\n\n")
        if result.output:
            self._print("Captured output:", "dim")
            self._print(result.output.rstrip("\n") + "\n\n")

    def _show_summary(self, end: events.RunFinished) -> None:
        stats = self._stats
        if self._options.durations is not None:
            self._print("Slowest test durations")
            count = self._options.durations or len(self._durations)
            for seconds, file, name in heapq.nlargest(count, self._durations):
                self._print(f"{seconds:.3f}s  {self._modules.get(file, file)}.{name}")
        # The failures are listed again, because their tracebacks may have scrolled away.
        if stats.collected > 1 or not self._unbuffered:
            for result in stats.failures[:_MAX_SUMMARY_ENTRIES]:
                label = events.outcome_label(result.outcome)
                self._print(f"{label:<7} {result.file}::{result.name}", "red")
            if len(stats.failures) > _MAX_SUMMARY_ENTRIES:
                self._print(f"and {len(stats.failures) - _MAX_SUMMARY_ENTRIES} more", "red")
        for reason, count in stats.not_run.most_common(_MAX_SUMMARY_ENTRIES):
            self._print(f"{count} not run: {reason}", "yellow")
        if end.unused_devices and end.status == events.EXIT_NO_TESTS:
            self._print(events.unused_devices_message(end.unused_devices), "yellow")
        self._print("-" * 70, "dim")
        noun = "test" if stats.ran == 1 else "tests"
        self._print(f"Ran {stats.ran} {noun} in {end.seconds:.3f}s\n\n")
        self._print(stats.summary_line(end.status), _STATUS_COLORS.get(end.status, "bold red"))

    def _title(self, file: str, name: str) -> str:
        module, (cls, test) = self._modules.get(file), events.split_name(name)
        return f"{test} ({module}.{name})" if module and cls else f"{name} ({file})"

    def _start_line(self, file: str, name: str) -> None:
        self._end_line()
        self._write(f"{self._title(file, name)} ... ")

    def _print(self, text: str, color: str = "") -> None:
        """Write ``text`` on lines of its own."""
        self._end_line()
        self._write(text if text.endswith("\n") else text + "\n", color)

    def _end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _write(self, text: str, color: str = "") -> None:
        self._pending.append(text)
        self._mid_line = text[-1] != "\n"
