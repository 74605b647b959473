"""All the reports of one run, behind one listener."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from devtest.errors import UsageError
from devtest.events import (
    INTERRUPTED,
    Began,
    Ended,
    Event,
    Incident,
    Listener,
    Problem,
    Result,
    to_json,
)
from devtest.report.console import Console, Display
from devtest.report.tally import Tally


class Outputs(NamedTuple):
    """Where a run is reported."""

    display: Display | None = Display()
    events: Path | None = None
    junit: Path | None = None
    html: Path | None = None
    baseline: tuple[Path, ...] = ()
    """The events of an earlier run, for the page to compare with."""
    timings: Path | None = None


class Reports:
    """Passes each event to every report, and has the last word on the run."""

    def __init__(
        self, outputs: Outputs, listeners: Iterable[Listener] = (), *, jobs: int, **facts: Any
    ) -> None:
        """``jobs`` and ``facts`` are fields of ``Began``."""
        self.tally = Tally()
        self.console = _console(self.tally, outputs.display, jobs)
        self._listeners: list[Listener] = [self.tally, *listeners]
        self._outputs, self._began = outputs, Began(time.time(), sys.argv, jobs=jobs, **facts)
        self._files = contextlib.ExitStack()
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        if self.console:
            self._listeners.append(self.console)
            self._files.callback(self.console.close)
        with self._files:
            if path := self._outputs.html:  # First, since the baseline may be the file of events.
                from devtest.report.page import Page

                page = Page(path, self.tally, self._outputs.baseline)
                with _opening(path):
                    self._listen(page)
            if path := self._outputs.events:
                with _opening(path):
                    # By line, so that a crash keeps everything up to it.
                    stream = self._files.enter_context(path.open("w", 1, encoding="ascii"))
                    self._listen(lambda event: print(to_json(event), file=stream))
            if path := self._outputs.junit:
                from devtest.report.junit import JUnit

                with _opening(path):
                    self._listen(JUnit(path))
            if path := self._outputs.timings:
                from devtest.report.timings import Timings

                with _opening(path):
                    self._listen(Timings(path))
            self._files = self._files.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def __call__(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def refresh(self, running: dict[str, float]) -> None:
        if self.console:
            self.console.refresh(running)

    def conclude(
        self, *, stopped: str, checked_nothing: bool = False, seconds: float | None = None
    ) -> int:
        """Account for every test that has no result, sum up, and return the exit status.

        ``stopped`` says why the run ended early. If it did not, such a test was lost.
        """
        lost = "It was collected, but never reported."
        incidents = (Incident("error", "RuntimeError", lost, lost),)
        for file, name in self.tally.unreported():
            if stopped:
                self(Result(file, name, "not_run", reason=stopped))
            else:
                self(Result(file, name, "error", incidents=incidents))
        for problem in self.tally.surplus():
            self(problem)
        interrupted = stopped == INTERRUPTED
        status = self.tally.status(interrupted=interrupted, checked_nothing=checked_nothing)
        seconds = time.perf_counter() - self._start if seconds is None else seconds
        self(Ended(status, seconds, interrupted))
        return status

    def complain(self, file: str, name: str, text: str) -> None:
        """Report an error that is the run's own finding, and no exception's."""
        self(Problem(file, name, Incident("error", "RuntimeError", text, text)))

    def _listen(self, listener: Listener) -> None:
        listener(self._began)
        # The files come before the console, whose last line must not claim what they then fail.
        self._listeners.insert(1, listener)


def _console(tally: Tally, display: Display | None, jobs: int) -> Console | None:
    if display and jobs and sys.stderr.isatty():
        from devtest.report.terminal import Terminal

        return Terminal(tally, display)
    return display and Console(tally, display, live=not jobs)


@contextlib.contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, UsageError) as error:
        raise UsageError(f"Cannot write {path}: {error}") from None
