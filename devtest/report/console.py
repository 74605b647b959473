"""Console output in unittest's format, except that each failure is printed as it happens.

One bug fails many tests of ``OpSuite``. So only the first failure of each operator is printed at
once, and the summary adds the most basic one for each cause.
"""

import heapq
import textwrap
import time
from typing import Any, TextIO

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, OUTCOMES, FailureInfo, TestFinished
from devtest._base.settings import RunConfig
from devtest.report.causes import Cause, SuiteFailure, group_by_cause
from devtest.report.stats import RunStats

_MAX_SUMMARY_ENTRIES = 20
_HEADINGS = {each: OUTCOMES[each].word.upper() for each in FAILING_OUTCOMES}
_HEADINGS["not_run"] = "INTERRUPTED"
_COLORS: dict[str, str] = dict.fromkeys(FAILING_OUTCOMES, "bold red")
_COLORS.update(passed="green", not_run="bold yellow")
_STATUS_COLORS = {events.EXIT_PASSED: "bold green", events.EXIT_NO_TESTS: "bold yellow"}
_REDRAW_SECONDS = 0.1
_SLOW_STEP_SECONDS = 1.0
_MAX_SLOW_STEPS = 8
_INDENT = " " * 8
_WIDTH = 100


class Console:
    """A listener that writes plain text.

    Args:
        stats: The totals of the run. It must receive each event before the console does.
        config: The options that control how much is shown.
        stream: Where to write.
    """

    _shows_dots = True

    def __init__(self, stats: RunStats, config: RunConfig, stream: TextIO) -> None:
        self._stats, self._config, self._stream = stats, config, stream
        self._modules: dict[str, str] = {}
        self._durations: list[tuple[float, str, str]] = []
        self._failed_operators: set[tuple[str, ...]] = set()
        self._held_back: set[tuple[str, str]] = set()
        """The file and name of each failed test whose text has not been printed."""
        self._mid_line = self._announced = False
        self._pending: list[tuple[str, str]] = []
        """The pieces of text that have not been written yet, and their colours."""

    def __call__(self, event: events.Event) -> None:
        if type(event) is TestFinished:
            self._show_result(event)
        elif type(event) is events.TestsCollected:
            self._modules[event.file] = event.module
        elif type(event) is events.SessionError:
            self._show_failures(event.as_result(), [event.incident])
        elif type(event) is events.OutputCaptured and not self._config.buffer:
            self._print(event.output)
        elif type(event) is events.Notice:
            self._print(event.text, "yellow")
        elif type(event) is events.RunFinished and not self._config.lists_only:
            self._show_summary(event)
        elif type(event) is events.RunFinished:
            self._show_simulation()
        # Without workers the tests print to the same stream, so nothing may be held back.
        if not self._config.jobs or type(event) is events.RunFinished:
            self.refresh()

    def announce(self, file: str, name: str) -> None:
        """Print a test's name before it runs, as unittest does under ``-v``."""
        self._start_line(file, name)
        self._announced = True
        self.refresh()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        """Write out the buffered text. ``running`` maps each worker's step to its seconds."""
        if self._pending:
            self._stream.write("".join([text for text, _ in self._pending]))
            self._stream.flush()
            self._pending.clear()

    def pause(self) -> None:
        """Leave the terminal to a debugger."""
        self._end_line()
        self.refresh()

    def close(self) -> None:
        self._end_line()
        self.refresh()

    def _show_result(self, result: TestFinished) -> None:
        info, config = OUTCOMES[result.outcome], self._config
        if config.verbosity > 1:
            if not self._announced:
                self._start_line(result.file, result.name)
            self._announced = False
            reason = f" {result.reason!r}" if result.reason else ""
            self._write(f"{info.word}{reason}\n", _COLORS.get(result.outcome, "yellow"))
        elif config.verbosity and info.character and self._shows_dots:
            self._write(info.character)
        if config.durations is not None and result.outcome != "not_run":
            self._durations.append((result.seconds, result.file, result.name))
        if failures := [each for each in result.incidents if each.outcome in _HEADINGS]:
            if not self._hold_back(result):
                self._show_failures(result, failures)
        elif result.output and not config.buffer:
            self._print(result.output)

    def _hold_back(self, result: TestFinished) -> bool:
        """Leave a failure for the summary if its operator has failed before. Say if it did so."""
        if self._config.verbosity > 1 or not (failure := SuiteFailure.of(result)):
            return False
        if failure.operator not in self._failed_operators:
            self._failed_operators.add(failure.operator)
            return False
        self._held_back.add((result.file, result.name))
        return True

    def _show_failures(self, result: TestFinished, failures: list[FailureInfo]) -> None:
        for failure in failures:
            title = f"{self._title(result.file, result.name)} {failure.subtest}".rstrip()
            self._print("=" * 70, "dim")
            self._print(f"{_HEADINGS[failure.outcome]}: {title}", _COLORS[failure.outcome])
            self._print("-" * 70, "dim")
            self._print(failure.text.rstrip("\n") + "\n\n")
        if result.output:
            self._print("Captured output:", "dim")
            self._print(result.output.rstrip("\n") + "\n\n")

    def _show_summary(self, end: events.RunFinished) -> None:
        stats, causes = self._stats, group_by_cause(self._stats.failures)
        for result in (cause.result for cause in causes):
            if (result.file, result.name) in self._held_back:
                self._show_failures(result, list(result.incidents))
        if self._config.durations is not None:
            self._print("Slowest test durations")
            count = self._config.durations or len(self._durations)
            for seconds, file, name in heapq.nlargest(count, self._durations):
                self._print(f"{seconds:.3f}s  {self._modules.get(file, file)}.{name}")
        # The failures are listed again, because their tracebacks may have scrolled away.
        if stats.collected > 1 or self._config.jobs:
            self._list_causes(causes)
        for reason, count in stats.not_run.most_common(_MAX_SUMMARY_ENTRIES):
            self._print(f"{count} not run: {reason}", "yellow")
        if end.unused_devices and end.status == events.EXIT_NO_TESTS:
            self._print(events.unused_devices_message(end.unused_devices), "yellow")
        self._show_simulation()
        self._print("-" * 70, "dim")
        noun = "test" if stats.ran == 1 else "tests"
        self._print(f"Ran {stats.ran} {noun} in {end.seconds:.3f}s\n\n")
        self._print(stats.summary_line(end.status), _STATUS_COLORS.get(end.status, "bold red"))

    def _list_causes(self, causes: list[Cause]) -> None:
        for cause in causes[:_MAX_SUMMARY_ENTRIES]:
            label = events.outcome_label(cause.result.outcome)
            self._print(f"{label:<7} {cause.result.file}::{cause.result.name}", "red")
            if cause.others:
                self._print(_INDENT + textwrap.shorten(cause.headline, 2 * _WIDTH))
                self._print(f"{_INDENT}{len(cause.others)} more, likely with the same cause:")
            for line in cause.describe_others():
                first, rest = f"{_INDENT}  ", f"{_INDENT}    "
                self._print(
                    textwrap.fill(line, _WIDTH, initial_indent=first, subsequent_indent=rest)
                )
        if unlisted := sum(1 + len(cause.others) for cause in causes[_MAX_SUMMARY_ENTRIES:]):
            self._print(f"and {unlisted} more", "red")

    def _show_simulation(self) -> None:
        for summary in self._stats.simulation_summaries():
            self._print(summary, "yellow")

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
        self._pending.append((text, color))
        self._mid_line = text[-1] != "\n"


class TerminalConsole(Console):
    """The console with colours and a progress bar, for a run on workers in a terminal.

    Its methods import rich, so that other runs do not pay for that.
    """

    _shows_dots = False

    def __init__(self, stats: RunStats, config: RunConfig, stream: TextIO) -> None:
        import rich.console
        import rich.live

        super().__init__(stats, config, stream)
        self._screen = rich.console.Console(file=stream, soft_wrap=True)
        self._bar = rich.live.Live(
            console=self._screen,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._start = self._last_drawn = time.monotonic()
        if config.verbosity:
            self._bar.start()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        from rich.text import Text

        now = time.monotonic()
        if running is not None:
            if now - self._last_drawn < _REDRAW_SECONDS:
                return
            bar = self._render_bar(running, now - self._start)
            self._bar.update(bar, refresh=not self._pending)
        self._last_drawn = now
        styled = Text(end="")
        for text, color in self._pending:
            if "\x1b" in text:
                # This keeps a test's colours and drops its cursor movements, which garble the bar.
                styled.append(Text("\n").join(map(Text.from_ansi, text.split("\n"))))
            else:
                styled.append(text, color)
        self._pending.clear()
        if styled:
            self._screen.print(styled, end="")

    def pause(self) -> None:
        self._bar.stop()
        super().pause()

    def close(self) -> None:
        self._bar.stop()
        super().close()

    def _show_summary(self, end: events.RunFinished) -> None:
        self._bar.stop()
        super()._show_summary(end)

    def _render_bar(self, running: dict[str, float], seconds: float) -> Any:
        """Return the bar and the counts, and below them the steps that are taking long."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        stats = self._stats
        done, total = stats.ran + stats.not_run.total(), max(stats.collected, 1)
        counts = Text(f"{done}/{stats.collected}")
        if stats.failures:
            counts.append(f"  {len(stats.failures)} failed", "red")
        if stats.counts["skipped"]:
            counts.append(f"  {stats.counts['skipped']} skipped", "yellow")
        counts.append(f"  {seconds:.0f}s", "dim")
        color, width = "red" if stats.failures else "green", min(40, self._screen.width // 3)
        bar = ProgressBar(total, done, width, complete_style=color, finished_style=color)
        first_row = Table.grid(padding=(0, 1))
        first_row.add_row(bar, counts)
        rows = Table.grid()
        rows.add_column(no_wrap=True, overflow="ellipsis")
        rows.add_row(first_row)
        for step in heapq.nlargest(_MAX_SLOW_STEPS, running, key=running.__getitem__):
            if running[step] >= _SLOW_STEP_SECONDS:
                rows.add_row(Text(f"{running[step]:4.0f}s  {step}", "dim"))
        return rows
