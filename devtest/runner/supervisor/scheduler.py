"""The loop that keeps the workers busy, and notices when one dies or hangs."""

import contextlib
import signal
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

from devtest._base import rerun_command as commands
from devtest._base.events import CUT_SHORT, FAILED_FAST, INTERRUPTED
from devtest.errors import UsageError
from devtest.report.reporter import RunReporter
from devtest.runner.protocol import (
    CollectionDone,
    FileOpened,
    OptionError,
    Phase,
    Request,
    WorkerFiles,
    WorkerFinished,
    WorkerSpec,
)
from devtest.runner.supervisor.handle import Handle
from devtest.runner.supervisor.job import FileJob, WorkerState
from devtest.runner.supervisor.server import Server

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class Interrupts:
    def __init__(self, *, lets_tests_finish: bool = False) -> None:
        """With ``lets_tests_finish``, the first Ctrl-C is not urgent."""
        self.count = 0
        self.is_urgent = False
        self._patience = int(lets_tests_finish)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                self._undo.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _note(self, number: int, frame: object) -> None:
        self.count += 1
        self.is_urgent = self.count > self._patience or number != signal.SIGINT


_TICK_SECONDS = 0.05
# Before its first step a worker may have to import torch, which no --timeout is meant for.
_START_SECONDS = 600.0


class Scheduler:
    """Runs jobs, in order, on as many workers at once as the server was made for."""

    def __init__(
        self,
        server: Server,
        jobs: Sequence[FileJob],
        request: Request,
        reports: RunReporter,
        interrupts: Interrupts,
    ) -> None:
        self._server, self._request, self._reports = server, request, reports
        self._interrupts = interrupts
        self._jobs, self._unopened = jobs, deque(jobs)
        self._open: list[FileJob] = []
        self._shifts: dict[int, WorkerState] = {}
        self._started = 0
        self.stopped = ""
        """Why no more tests are handed out."""
        self.samples: Counter[str] = Counter()
        self.unused_devices = {name.casefold() for name in request.selection.devices} - {"cpu"}
        """The types in ``--device`` that no worker so far has had a test for, or has used."""
        self.on_opened: Callable[[str], object] = lambda path: None
        self.is_stale: Callable[[], bool] = lambda: False
        """Asked at each tick. Once it holds, the run is interrupted."""

    def run(self) -> None:
        with tempfile.TemporaryDirectory(
            dir=self._server.folder, ignore_cleanup_errors=True
        ) as folder:
            try:
                while self._staff(Path(folder)):
                    shifts = list(self._shifts.values())
                    wait([each for s in shifts for each in s.handle.child.waitables], _TICK_SECONDS)
                    for shift in shifts:
                        self._attend(shift)
                    self._reports.refresh(self._running())
                    if self._interrupts.count:
                        self.stopped = INTERRUPTED
                    if self._interrupts.is_urgent or self.is_stale():
                        self._interrupt()
            finally:
                for shift in self._shifts.values():
                    shift.handle.stop()
                    shift.handle.close()

    def _staff(self, folder: Path) -> bool:
        """Fill the free places. Return whether any worker runs."""
        places = self._server.jobs
        while not self.stopped and len(self._shifts) < places:
            if any(shift.handle.order.is_alone for shift in self._shifts.values()):
                break
            if job := self._neediest():
                self._start(job, folder, is_alone=places == 1)
            elif not self._shifts and (job := self._with_serial_tests()):
                self._start(job, folder, is_alone=True)
            else:
                break
        return bool(self._shifts)

    def _neediest(self) -> FileJob | None:
        """Starting a new file comes before sharing one, which costs a second import."""
        self._open = [job for job in self._open if job.shifts or job.is_abandoned]
        if abandoned := next((job for job in self._open if job.is_abandoned), None):
            return abandoned
        if self._unopened:
            self._open.append(self._unopened.popleft())
            return self._open[-1]
        busiest = max(self._open, key=FileJob.help_wanted, default=None)
        return busiest if busiest and busiest.help_wanted() > 0 else None

    def _with_serial_tests(self) -> FileJob | None:
        return next((j for j in self._jobs if j.release_serial_tests() or j.is_abandoned), None)

    def _start(self, job: FileJob, folder: Path, *, is_alone: bool) -> None:
        self._started += 1
        slot = next(slot for slot in range(self._server.jobs) if slot not in self._shifts)
        environment = self._server.environment(is_alone=is_alone)
        files = WorkerFiles.create(folder, self._started)
        jobs = self._server.jobs
        order = WorkerSpec(
            job.source, self._request, job.lane, environment, jobs, slot, is_alone, files
        )
        try:
            self._shifts[slot] = job.begin(Handle(self._server, order))
        except (EOFError, OSError) as error:
            self.stopped = "no worker could be started"
            text = f"No worker could be started: {error!r}\nCheck that Python can import torch."
            self._reports.complain(job.source.file, Phase.STARTING.value, text)

    def _attend(self, shift: WorkerState) -> None:
        handle = shift.handle
        # These two come first: whatever the worker said before either is then sure to be read.
        exit_code, asks = handle.child.exit_code, handle.child.receive()
        if exit_code is not None:
            handle.child.kill_group()
        self._listen(shift)
        limit = _START_SECONDS if handle.step.phase == Phase.STARTING else self._timeout
        if exit_code is not None:
            if exit_code or not handle.said_farewell:
                self._blame(shift, "Crash", f"{handle.cause_of_death()}.")
            self._dismiss(shift)
        elif asks:
            is_ending = self._server.jobs > 1 and not self._unopened
            batch = None if self.stopped else shift.job.next_batch(shift, is_ending=is_ending)
            handle.child.send(batch)
        elif limit and handle.step_seconds > limit:
            complaint = f"{handle.step.name} timed out after {limit:g} s (--timeout)."
            handle.stop()
            # Before listening: a step that ends because it was told to has still taken too long.
            self._blame(shift, "Timeout", complaint)
            self._listen(shift)
            if handle.step.name in shift.unanswered:
                self._blame(shift, "Timeout", f"Its worker was stopped, since {complaint}")
            self._dismiss(shift)

    @property
    def _timeout(self) -> float | None:
        return self._request.options.timeout

    def _listen(self, shift: WorkerState) -> None:
        job = shift.job
        for note in shift.handle.notes():
            job.hear(shift, note)
            if type(note) is WorkerFinished:
                self.samples.update(note.samples)
                self.unused_devices.intersection_update(note.unused_devices)
                if note.used_dynamo is not None:
                    job.record.uses_dynamo = note.used_dynamo
            elif type(note) is FileOpened:
                self.on_opened(note.path)
            elif type(note) is OptionError:
                raise UsageError(note.complaint)
            elif type(note) is CollectionDone and note.unmatched:
                self._check_names(job, note)
        self._heed_failfast()

    def _check_names(self, job: FileJob, found: CollectionDone) -> None:
        """A name is wrong only if no lane of its file has it."""
        lanes = [other.found for other in self._jobs if other.source.file == job.source.file]
        for name, complaint in found.unmatched.items():
            if all(lane and name in lane.unmatched for lane in lanes):
                raise UsageError(f"{job.source.file}: {complaint}")

    def _heed_failfast(self) -> None:
        if self._request.failfast and self._reports.tally.red and not self.stopped:
            self.stopped = FAILED_FAST

    def _blame(self, shift: WorkerState, kind: str, message: str) -> None:
        handle = shift.handle
        incident = handle.last_words("error", kind, message)
        if handle.step.phase == Phase.TESTING:
            options = self._request.options._replace(command=shift.job.source.command)
            rerun = commands.rerun(options, handle.step.name, device=handle.step.facets.device)
            incident = incident.with_rerun(rerun)
        shift.job.blame(shift, incident)
        self._heed_failfast()

    def _dismiss(self, shift: WorkerState) -> None:
        del self._shifts[shift.handle.order.slot]
        shift.job.end(shift)
        shift.handle.close()

    def _interrupt(self) -> None:
        self.stopped = INTERRUPTED
        for shift in list(self._shifts.values()):
            shift.handle.stop()
            self._listen(shift)
            shift.job.blame(shift, shift.handle.last_words("not_run", "Interrupted", CUT_SHORT))
            self._dismiss(shift)

    def _running(self) -> dict[str, float]:
        return {
            f"{shift.job.source.file}::{shift.handle.step.name}": shift.handle.step_seconds
            for shift in self._shifts.values()
        }
