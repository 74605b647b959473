"""``RunReporter``: the one listener that a runner calls, which feeds every report of the run."""

import contextlib
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

from devtest._base import events
from devtest._base.events import Event, FailureInfo, Listener, RunFinished, TestFinished
from devtest._base.fileio import WriteError
from devtest.report.console import Console, ConsoleOptions
from devtest.report.files import ReportFile, check_files
from devtest.report.stats import RunStats

_NEVER_REPORTED = FailureInfo.from_message("It was collected, but never reported.")


class ReportOptions(NamedTuple):
    """Which reports a run makes, and where they go."""

    console: ConsoleOptions | None = ConsoleOptions()
    events: ReportFile | None = None
    junit: ReportFile | None = None
    html: ReportFile | None = None
    baseline: tuple[Path, ...] = ()
    """The event streams of an earlier run, which the HTML report compares this one with."""
    timings: ReportFile | None = None

    @property
    def files(self) -> list[ReportFile]:
        return [field for field in self if isinstance(field, ReportFile)]


class FinalReport(Protocol):
    """A report that collects events during the run, and is written once at the end."""

    def __call__(self, event: Event) -> None: ...

    def render(self, end: RunFinished) -> bytes: ...


class RunReporter:
    """A context manager and listener that feeds every report, and decides the exit status.

    Entering it raises ``UsageError`` if a file cannot be opened. A write that fails later does not
    stop the run: it is recorded as an error in the remaining reports.

    Args:
        options: The reports to make.
        listeners: Further listeners to pass the events to.
        jobs: The number of workers, or 0 for a run in one process.
        notices: Notices to report at the start.
        start_fields: The other fields of the ``RunStarted`` event.
    """

    def __init__(
        self,
        options: ReportOptions,
        listeners: Iterable[Listener] = (),
        *,
        jobs: int,
        notices: Sequence[str] = (),
        **start_fields: Any,
    ) -> None:
        self.stats = RunStats()
        self.console = _make_console(self.stats, options.console, jobs)
        self._listeners: list[Listener] = [self.stats, *listeners]
        self._options, self._notices = options, notices
        self._start = events.RunStarted(
            time.time(), jobs=jobs, **{"argv": sys.argv, **start_fields}
        )
        self._final_reports: dict[ReportFile, FinalReport] = {}
        self._log: _EventLog | None = None
        self._cleanup = contextlib.ExitStack()
        self._start_time = time.perf_counter()

    def __enter__(self) -> Self:
        with self._cleanup:
            if self.console:
                self._listeners.append(self.console)
                self._cleanup.callback(self.console.close)
            check_files(self._options.files)
            # Before the event log is emptied, since it may also be the HTML report's baseline.
            self._final_reports = _make_final_reports(self._options, self.stats)
            for file, report in self._final_reports.items():
                file.invalidate()
                report(self._start)
                self._listeners.append(report)
            if self._options.events:
                self._log = _EventLog(self._options.events)
                self._cleanup.callback(self._log.close)
                self._log.write(self._start)
            for text in self._notices:
                self(events.Notice(text))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def __call__(self, event: Event) -> None:
        if self._log:
            self._write_to_log(self._log, event)
        for listener in self._listeners:
            listener(event)

    def refresh(self, running: dict[str, float]) -> None:
        """Update the console. ``running`` maps each worker's current step to its seconds."""
        if self.console:
            self.console.refresh(running)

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
            checked_nothing: Whether the tests that ran cover nothing that the options asked for.
            unused_devices: The types in ``--device`` that no test was for or used.
            seconds: The length of the run, if it is not the time since this object was made.
        """
        for file, name in self.stats.unreported():
            if stopped:
                self(TestFinished(file, name, "not_run", reason=stopped))
            else:
                self(TestFinished(file, name, "error", incidents=(_NEVER_REPORTED,)))
        for result in self.stats.unexpected:
            message = "It was reported twice, or was never collected."
            failure = FailureInfo("error", "RuntimeError", message, f"{message}\n")
            self(events.SessionError(result.file, result.name, failure))
        interrupted = stopped == events.INTERRUPTED
        if seconds is None:
            seconds = time.perf_counter() - self._start_time
        # A failed write fails the run, so the files that were written before it are written again.
        while True:
            status = self.stats.exit_status(
                interrupted=interrupted, checked_nothing=checked_nothing
            )
            end = RunFinished(status, seconds, interrupted, sorted(unused_devices))
            if self._write_reports(end) and (not self._log or self._write_to_log(self._log, end)):
                break
        for listener in self._listeners:
            listener(end)
        return status

    def _write_to_log(self, log: "_EventLog", event: Event) -> bool:
        """Write an event. If that fails, drop the log, report the error and return False."""
        try:
            log.write(event)
        except WriteError as error:
            self._log = None
            self.report_error("devtest", "--events", str(error))
            return False
        return True

    def _write_reports(self, end: RunFinished) -> bool:
        """Write the final reports. If one fails, drop it, report the error and return False."""
        # Pipes and devices come last, because they cannot be written a second time.
        for file in sorted(self._final_reports, key=lambda file: file.is_stream):
            try:
                file.write(self._final_reports[file].render(end))
            except WriteError as error:
                del self._final_reports[file]
                with contextlib.suppress(WriteError):
                    file.invalidate()
                self.report_error("devtest", file.kind.flag, str(error))
                return False
            if file.is_stream:
                del self._final_reports[file]
        return True


class _EventLog:
    """The file of ``--events``. Each event is flushed at once, so that a crash loses none."""

    def __init__(self, file: ReportFile) -> None:
        self._path = file.path
        self._stream: BinaryIO = file.open()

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


def _make_final_reports(options: ReportOptions, stats: RunStats) -> dict[ReportFile, FinalReport]:
    """Create the reports that were asked for. Each is imported here, to keep start-up fast."""
    reports: dict[ReportFile, FinalReport] = {}
    if options.junit:
        from devtest.report.junit import JUnitReport

        reports[options.junit] = JUnitReport()
    if options.html:
        from devtest.report.html import HtmlReport

        reports[options.html] = HtmlReport(stats, options.baseline)
    if options.timings:
        from devtest.report.timings import TimingsReport

        reports[options.timings] = TimingsReport()
    return reports


def _make_console(stats: RunStats, options: ConsoleOptions | None, jobs: int) -> Console | None:
    if options and jobs and sys.stderr.isatty():
        from devtest.report.terminal import TerminalConsole

        return TerminalConsole(stats, options)
    return Console(stats, options, unbuffered=not jobs) if options else None
