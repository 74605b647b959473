"""The console: unittest's output, with each failure shown as soon as it is known."""

import heapq
import sys
from typing import NamedTuple

from devtest._base import events
from devtest._base.events import (
    Event,
    FailureInfo,
    Notice,
    Outcome,
    OutputCaptured,
    RunFinished,
    SessionError,
    TestFinished,
    TestsCollected,
    split_name,
)
from devtest.report.stats import RunStats

_MOST_RECAPPED = 20


class Look(NamedTuple):
    letter: str
    word: str
    heading: str
    style: str


_LOOKS: dict[Outcome, Look] = {
    "passed": Look(".", "ok", "", "green"),
    "failed": Look("F", "FAIL", "FAIL", "bold red"),
    "error": Look("E", "ERROR", "ERROR", "bold red"),
    "skipped": Look("s", "skipped", "", "yellow"),
    "expected_failure": Look("x", "expected failure", "", "yellow"),
    "unexpected_success": Look("u", "unexpected success", "UNEXPECTED SUCCESS", "bold red"),
    "not_run": Look("", "not run", "INTERRUPTED", "bold yellow"),
}


class ConsoleOptions(NamedTuple):
    """How much the console shows."""

    verbosity: int = 1
    buffer: bool = False
    durations: int | None = None
    sums_up: bool = True


class Console:
    """Writes plain text to stderr. It reads its sums from a ``Tally`` that hears events first."""

    def __init__(self, tally: RunStats, display: ConsoleOptions, *, live: bool) -> None:
        """With ``live``, tests share the stream, so nothing can wait in a buffer."""
        self._tally, self._display, self._live = tally, display, live
        self._stream = sys.stderr
        self._modules: dict[str, str] = {}
        self._seconds: list[tuple[float, str, str]] = []
        self._mid_line = self._announced = False
        self._pending: list[str] = []

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._show_result(event)
        elif type(event) is TestsCollected:
            self._modules[event.file] = event.module
        elif type(event) is SessionError:
            self._show_incident(event, event.incident)
            self._show_captured(event.output)
        elif type(event) is OutputCaptured and not self._display.buffer:
            self._lines(event.output)
        elif type(event) is Notice:
            self._lines(event.text, "yellow")
        elif type(event) is RunFinished and self._display.sums_up:
            self._sum_up(event)
        if self._live or type(event) is RunFinished:
            self.refresh()

    def announce(self, file: str, name: str) -> None:
        """Under ``-v``, name a test before it runs, as unittest does."""
        self._end_line()
        self._write(f"{self._title(file, name)} ... ")
        self._announced = True
        self.refresh()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        """Bring the screen up to date. ``running`` has the seconds that each worker's step took."""
        if self._pending:
            self._stream.write("".join(self._pending))
            self._stream.flush()
            self._pending.clear()

    def close(self) -> None:
        self._end_line()
        self.refresh()

    def _write(self, text: str, style: str = "") -> None:
        self._pending.append(text)
        self._mid_line = text[-1] != "\n"

    def _show_progress(self, look: Look) -> None:
        self._write(look.letter)

    def _end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _lines(self, text: str, style: str = "") -> None:
        self._end_line()
        self._write(text if text.endswith("\n") else text + "\n", style)

    def _title(self, file: str, name: str) -> str:
        module, (cls, test) = self._modules.get(file), split_name(name)
        return f"{test} ({module}.{name})" if module and cls else f"{name} ({file})"

    def _show_result(self, result: TestFinished) -> None:
        look, display = _LOOKS[result.outcome], self._display
        if display.verbosity > 1:
            if not self._announced:
                self._end_line()
                self._write(f"{self._title(result.file, result.name)} ... ")
            self._announced = False
            self._write(f"{look.word}{f' {result.reason!r}' * bool(result.reason)}\n", look.style)
        elif display.verbosity and look.letter:
            self._show_progress(look)
        if display.durations is not None and result.outcome != "not_run":
            self._seconds.append((result.seconds, result.file, result.name))
        shown = result.incidents and [i for i in result.incidents if _LOOKS[i.outcome].heading]
        if shown:
            for incident in shown:
                self._show_incident(result, incident)
            self._show_captured(result.output)
        elif result.output and not display.buffer:
            self._lines(result.output)

    def _show_incident(self, owner: TestFinished | SessionError, incident: FailureInfo) -> None:
        look = _LOOKS[incident.outcome]
        title = f"{self._title(owner.file, owner.name)} {incident.subtest}".rstrip()
        self._lines("=" * 70, "dim")
        self._lines(f"{look.heading}: {title}", look.style)
        self._lines("-" * 70, "dim")
        self._lines(incident.text.rstrip("\n") + "\n\n")

    def _show_captured(self, output: str) -> None:
        if output:
            self._lines("Captured output:", "dim")
            self._lines(output.rstrip("\n") + "\n\n")

    def _sum_up(self, end: RunFinished) -> None:
        tally = self._tally
        if self._display.durations is not None:
            self._lines("Slowest test durations")
            count = self._display.durations or len(self._seconds)
            for seconds, file, name in heapq.nlargest(count, self._seconds):
                self._lines(f"{seconds:.3f}s  {self._modules.get(file, file)}.{name}")
        if tally.collected > 1 or not self._live:
            self._recap()
        for reason, count in tally.not_run.most_common(_MOST_RECAPPED):
            self._lines(f"{count} not run: {reason}", "yellow")
        if end.unused_devices and end.status == events.EXIT_NO_TESTS:
            self._lines(events.unused_devices_message(end.unused_devices), "yellow")
        self._lines("-" * 70, "dim")
        self._lines(f"Ran {tally.ran} test{'s' * (tally.ran != 1)} in {end.seconds:.3f}s\n\n")
        style = {events.EXIT_PASSED: "bold green", events.EXIT_NO_TESTS: "bold yellow"}.get(
            end.status
        )
        self._lines(tally.verdict(end.status), style or "bold red")

    def _recap(self) -> None:
        """Name the red tests once more, since their accounts have long scrolled away."""
        red = self._tally.red
        for event in red[:_MOST_RECAPPED]:
            outcome = event.outcome if isinstance(event, TestFinished) else "error"
            self._lines(f"{outcome.replace('_', ' '):<7} {event.file}::{event.name}", "red")
        if len(red) > _MOST_RECAPPED:
            self._lines(f"and {len(red) - _MOST_RECAPPED} more", "red")
