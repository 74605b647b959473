"""The console on a terminal, where workers' output is captured: colours and a progress bar."""

import time

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from devtest._base.events import RunFinished
from devtest.report.console import Console, ConsoleOptions, Look
from devtest.report.stats import RunStats

_FRAME_SECONDS = 0.1
_LONG_SECONDS = 1.0
_MOST_LISTED = 8


class Terminal(Console):
    def __init__(self, tally: RunStats, display: ConsoleOptions) -> None:
        super().__init__(tally, display, live=False)
        self._screen = rich.console.Console(stderr=True, soft_wrap=True)
        self._text = Text(end="")
        self._bar = Live(
            console=self._screen,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._start = self._drawn = time.monotonic()
        if display.verbosity:
            self._bar.start()

    def refresh(self, running: dict[str, float] | None = None) -> None:
        now = time.monotonic()
        if running is not None and now - self._drawn < _FRAME_SECONDS:
            return
        self._drawn = now
        if running is not None:
            self._bar.update(self._picture(running, now - self._start), refresh=not self._text)
        if self._text:
            self._screen.print(self._text, end="")
            self._text = Text(end="")

    def close(self) -> None:
        self._bar.stop()
        super().close()

    def _write(self, text: str, style: str = "") -> None:
        # A test's own colours are kept. Its cursor movements, which would garble the bar, are not.
        lines = text.split("\n")
        plain = "\x1b" not in text
        self._text.append(
            Text(text, style) if plain else Text("\n").join(map(Text.from_ansi, lines))
        )
        self._mid_line = text[-1] != "\n"

    def _show_progress(self, look: Look) -> None:
        """The bar stands for the dots."""

    def _sum_up(self, end: RunFinished) -> None:
        self._bar.stop()
        super()._sum_up(end)

    def _picture(self, running: dict[str, float], seconds: float) -> Table:
        tally = self._tally
        done = tally.ran + tally.not_run.total()
        color = "red" if tally.red else "green"
        counts = Text.assemble(
            f"{done}/{tally.collected}",
            (f"  {len(tally.red)} failed" * bool(tally.red), "red"),
            (f"  {tally.counts['skipped']} skipped" * bool(tally.counts["skipped"]), "yellow"),
            (f"  {seconds:.0f}s", "dim"),
        )
        width = min(40, self._screen.width // 3)
        row = Table.grid(padding=(0, 1))
        row.add_row(
            ProgressBar(
                max(tally.collected, 1), done, width, complete_style=color, finished_style=color
            ),
            counts,
        )
        picture = Table.grid()
        picture.add_column(no_wrap=True, overflow="ellipsis")
        picture.add_row(row)
        for step in sorted(running, key=running.__getitem__, reverse=True)[:_MOST_LISTED]:
            if running[step] >= _LONG_SECONDS:
                picture.add_row(Text(f"{running[step]:4.0f}s  {step}", "dim"))
        return picture
