"""All the reports of one run, behind one listener."""

import contextlib
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

from devtest._base.events import (
    INTERRUPTED,
    Event,
    FailureInfo,
    Listener,
    Notice,
    RunFinished,
    RunStarted,
    SessionError,
    TestFinished,
    to_json,
)
from devtest._base.fileio import WriteError
from devtest.report.console import Console, ConsoleOptions
from devtest.report.files import ReportFile, check_files
from devtest.report.stats import RunStats


class ReportOptions(NamedTuple):
    """Where a run is reported."""

    display: ConsoleOptions | None = ConsoleOptions()
    events: ReportFile | None = None
    junit: ReportFile | None = None
    html: ReportFile | None = None
    baseline: tuple[Path, ...] = ()
    """The events of an earlier run, for the page to compare with."""
    timings: ReportFile | None = None

    @property
    def files(self) -> list[ReportFile]:
        return [field for field in self if isinstance(field, ReportFile)]


class FinalReport(Protocol):
    """A report that listens to a whole run, and is written at its end."""

    def __call__(self, event: Event) -> None: ...

    def render(self, end: RunFinished) -> bytes: ...


class RunReporter:
    """Passes each event to every report, and decides the exit status.

    A file that cannot be opened is a ``UsageError``. One that fails later is an error of the run,
    which goes on and is written to the other reports.
    """

    def __init__(
        self,
        outputs: ReportOptions,
        listeners: Iterable[Listener] = (),
        *,
        jobs: int,
        remarks: Sequence[str] = (),
        **facts: Any,
    ) -> None:
        """``jobs`` and ``facts`` are fields of ``Began``. ``remarks`` are reported after it."""
        self.tally = RunStats()
        self.console = _console(self.tally, outputs.display, jobs)
        self._listeners: list[Listener] = [self.tally, *listeners]
        self._outputs, self._remarks = outputs, remarks
        self._began = RunStarted(time.time(), jobs=jobs, **{"argv": sys.argv, **facts})
        self._documents: dict[ReportFile, FinalReport] = {}
        self._log: _EventLog | None = None
        self._opened = contextlib.ExitStack()
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        with self._opened:
            if self.console:
                self._listeners.append(self.console)
                self._opened.callback(self.console.close)
            check_files(self._outputs.files)
            # These come first, since the page's baseline may be the file of events.
            self._documents = _documents(self._outputs, self.tally)
            for file, document in self._documents.items():
                file.invalidate()
                document(self._began)
                self._listeners.append(document)
            if self._outputs.events:
                self._log = _EventLog(self._outputs.events)
                self._opened.callback(self._log.close)
                self._log.write(self._began)
            for text in self._remarks:
                self(Notice(text))
            self._opened = self._opened.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def __call__(self, event: Event) -> None:
        if self._log:
            self._record(self._log, event)
        for listener in self._listeners:
            listener(event)

    def refresh(self, running: dict[str, float]) -> None:
        if self.console:
            self.console.refresh(running)

    def conclude(
        self,
        *,
        stopped: str,
        checked_nothing: bool = False,
        unused_devices: Iterable[str] = (),
        seconds: float | None = None,
    ) -> int:
        """Account for every test that has no result, sum up, and return the exit status.

        ``stopped`` says why the run ended early. If it did not, such a test was lost.
        """
        lost = "It was collected, but never reported."
        incidents = (FailureInfo("error", "RuntimeError", lost, lost),)
        for file, name in self.tally.unreported():
            if stopped:
                self(TestFinished(file, name, "not_run", reason=stopped))
            else:
                self(TestFinished(file, name, "error", incidents=incidents))
        for problem in self.tally.surplus():
            self(problem)
        interrupted = stopped == INTERRUPTED
        seconds = time.perf_counter() - self._start if seconds is None else seconds
        # A file that fails turns the run red, so those before it are written again.
        while True:
            status = self.tally.status(interrupted=interrupted, checked_nothing=checked_nothing)
            end = RunFinished(status, seconds, interrupted, sorted(unused_devices))
            if self._save_documents(end) and (not self._log or self._record(self._log, end)):
                break
        for listener in self._listeners:
            listener(end)
        return status

    def complain(self, file: str, name: str, text: str) -> None:
        """Report an error that is the run's own finding, and no exception's."""
        self(SessionError(file, name, FailureInfo("error", "RuntimeError", text, text)))

    def _record(self, log: "_EventLog", event: Event) -> bool:
        """Return whether the event was written."""
        try:
            log.write(event)
        except WriteError as error:
            self._log = None
            self.complain("devtest", "--events", str(error))
            return False
        return True

    def _save_documents(self, end: RunFinished) -> bool:
        """Return whether all were written. Streams come last, as they can be written only once."""
        for file in sorted(self._documents, key=lambda file: file.is_stream):
            try:
                file.write(self._documents[file].render(end))
            except WriteError as error:
                del self._documents[file]
                with contextlib.suppress(WriteError):
                    file.invalidate()
                self.complain("devtest", file.kind.flag, str(error))
                return False
            if file.is_stream:
                del self._documents[file]
        return True


class _EventLog:
    """Writes each event at once, so that a crash keeps everything up to it."""

    def __init__(self, file: ReportFile) -> None:
        self._path = file.path
        self._stream: BinaryIO = file.open()

    def write(self, event: Event) -> None:
        try:
            self._stream.write(f"{to_json(event)}\n".encode())
            self._stream.flush()
            if (
                type(event) is RunFinished
            ):  # A network file system may report a full disk only here.
                self._stream.close()
        except OSError as error:
            self.close()
            raise WriteError.caused_by(error, self._path) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it.
            self._stream.close()


def _documents(outputs: ReportOptions, tally: RunStats) -> dict[ReportFile, FinalReport]:
    documents: dict[ReportFile, FinalReport] = {}
    if outputs.junit:
        from devtest.report.junit import JUnit

        documents[outputs.junit] = JUnit()
    if outputs.html:
        from devtest.report.html import Page

        documents[outputs.html] = Page(tally, outputs.baseline)
    if outputs.timings:
        from devtest.report.timings import Timings

        documents[outputs.timings] = Timings()
    return documents


def _console(tally: RunStats, display: ConsoleOptions | None, jobs: int) -> Console | None:
    if display and jobs and sys.stderr.isatty():
        from devtest.report.terminal import Terminal

        return Terminal(tally, display)
    return display and Console(tally, display, live=not jobs)
