"""The console with colours and a progress bar, for a run on workers whose stderr is a terminal."""

import time

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from devtest._base.events import RunFinished
from devtest.report.console import Console, ConsoleOptions
from devtest.report.stats import RunStats

_REDRAW_SECONDS = 0.1
_SLOW_STEP_SECONDS = 1.0
_MAX_SLOW_STEPS = 8


class TerminalConsole(Console):
    def __init__(self, stats: RunStats, options: ConsoleOptions) -> None:
        super().__init__(stats, options, unbuffered=False)
        self._screen = rich.console.Console(stderr=True, soft_wrap=True)
        self._text = Text(end="")
        self._bar = Live(
            console=self._screen,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._start = self._last_drawn = time.monotonic()
        if options.verbosity:
            self._bar.start()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        now = time.monotonic()
        if running is not None:
            if now - self._last_drawn < _REDRAW_SECONDS:
                return
            self._bar.update(self._render_bar(running, now - self._start), refresh=not self._text)
        self._last_drawn = now
        if self._text:
            self._screen.print(self._text, end="")
            self._text = Text(end="")

    def close(self) -> None:
        self._bar.stop()
        super().close()

    def _write(self, text: str, color: str = "") -> None:
        if "\x1b" in text:
            # This keeps a test's colours and drops its cursor movements, which garble the bar.
            self._text.append(Text("\n").join(map(Text.from_ansi, text.split("\n"))))
        else:
            self._text.append(Text(text, color))
        self._mid_line = text[-1] != "\n"

    def _show_progress(self, character: str) -> None:
        """Print nothing, since the bar replaces the dots."""

    def _show_summary(self, end: RunFinished) -> None:
        self._bar.stop()
        super()._show_summary(end)

    def _render_bar(self, running: dict[str, float], seconds: float) -> Table:
        """Return the bar and the counts, and below them the steps that are taking long."""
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
        for step in sorted(running, key=running.__getitem__, reverse=True)[:_MAX_SLOW_STEPS]:
            if running[step] >= _SLOW_STEP_SECONDS:
                rows.add_row(Text(f"{running[step]:4.0f}s  {step}", "dim"))
        return rows
