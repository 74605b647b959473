"""The life of a rank: it runs one test and tells its parent what came of it."""

import contextlib
import faulthandler
import os
import sys
import traceback
import unittest
from dataclasses import dataclass
from multiprocessing.connection import Connection
from os import getpid
from pathlib import Path
from typing import Any

import torch

from devtest._base import processes, settings
from devtest._base.events import RerunNote
from devtest._base.processes import Watchdog
from devtest._compat import cpython
from devtest.core import background
from devtest.devices import selection
from devtest.distributed.launch import ClassAddress, Surroundings
from devtest.distributed.meeting import Meeting
from devtest.distributed.preload import request_preload
from devtest.distributed.reports import PROBLEMS, Kind, Report
from devtest.distributed.requirements import skip_reason

# Leaving in the end is what tells a rank, stuck in a collective with this one, that it is alone.
_LINGER_SECONDS = 3


@dataclass(frozen=True)
class Assignment:
    """What all the ranks of one test are told."""

    test_class: ClassAddress
    test_name: str
    file_name: str
    run_keywords: dict[str, Any]
    options: settings.RunConfig
    meeting: Meeting
    threads: int | None
    timeout: float


@dataclass(frozen=True)
class Ties:
    """What binds one rank to its parent."""

    folder: Path
    wishes: Path | None


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"stack-{rank}.txt"


class _Dismissal(SystemExit):
    """Ends a rank that has reported a failure or a skip, before it can wait for the others."""


_assignment: Assignment | None = None


def own_assignment() -> Assignment | None:
    """Return what this process was told, if it is a rank."""
    return _assignment


def main(
    rank: int, assignment: Assignment, surroundings: Surroundings, ties: Ties, pipe: Connection
) -> None:
    """The entry point of a rank's process."""
    global _assignment
    _assignment = assignment
    Watchdog()
    _keep_last_stack(stack_file(ties.folder, rank), assignment.timeout)
    # The system keeps only the lowest byte of a status, so 256 would read as success.
    processes.intercept_exit(lambda status: status if status % 256 else int(status != 0))
    try:
        surroundings.enter()
        assignment.meeting.enter(rank, assignment.file_name)
        if assignment.threads:
            torch.set_num_threads(assignment.threads)
        selection.switch_on(settings.devices_in_environment())
        surroundings.import_main()
        arguments = (rank, assignment.test_name, assignment.file_name, pipe)
        with settings.using(assignment.options), background.watching():
            test_class = assignment.test_class.load()
            _forget_cleanups(test_class)
            test_class._run(*arguments, **assignment.run_keywords)
            background.wait_for_threads()
            background.raise_failure()
    except _Dismissal:
        pass
    except BaseException as error:
        if isinstance(error, SystemExit) and skip_reason(error) is None:
            raise
        pipe.send(Report.of(error, traceback.format_exc()))
        pipe.send(Report(Kind.FINISHED))
    finally:
        if ties.wishes:  # It came from devtest's server, so no exit handler is its parent's.
            request_preload(ties.wishes)
            cpython.run_exit_handlers()


def _forget_cleanups(test_class: Any) -> None:
    """Leave the cleanups that importing the file registers to the parent, which has them too."""
    test_class._class_cleanups.clear()
    unittest.case._module_cleanups.clear()  # type: ignore[attr-defined]


def run_shared_cleanups(test_class: Any) -> None:
    """Run the class and module cleanups that this rank's tests registered. Raise if one fails."""
    test_class.doClassCleanups()
    unittest.doModuleCleanups()
    for _, error, _ in test_class.tearDown_exceptions:
        raise error


def _keep_last_stack(path: Path, timeout: float) -> None:
    """Have the stacks of all threads written to ``path`` if the rank crashes or is stopped."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    processes.dump_stacks_on_death(descriptor)
    if sys.platform == "win32":  # A process gets no warning there.
        faulthandler.dump_traceback_later(timeout * 0.9, file=descriptor)


class Reporter(unittest.TestResult):
    """Sends each outcome as it happens, so that a later crash cannot lose it.

    Whether a failure was expected is for the parent to judge, once it has heard every rank.
    """

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._pid = pipe, getpid()
        self._said: set[Kind] = set()

    def _send(self, report: Report) -> None:
        self._said.add(report.kind)
        self._pipe.send(report)

    def addError(self, test: unittest.TestCase, err: Any, heading: str = "") -> None:
        # The parent adds the command that reruns the test, since only it knows the runner.
        if notes := getattr(err[1], "__notes__", None):
            notes[:] = [note for note in notes if not isinstance(note, RerunNote)]
        text = self._exc_info_to_string(err, test)  # type: ignore[attr-defined]
        self._send(Report.of(err[1], heading + text))

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err, f"In subtest{subtest.id().removeprefix(test.id())}\n")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._send(Report(Kind.SKIP, reason))

    def finish(self) -> None:
        """Tell the parent that the test is over, and end the rank if it went wrong."""
        if not self.testsRun:
            advice = "Its `run` never started it. Call `super().run(result)`."
            self._send(Report(Kind.MISUSE, advice))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        has_problems = bool(self._said.intersection(PROBLEMS))
        if getpid() != self._pid:  # The test forked, and the child has run on to here.
            os._exit(has_problems)
        self._pipe.send(Report(Kind.FINISHED, ",".join(selection.used_types())))
        if has_problems:
            raise _Dismissal

    def wait(self, seconds: float | None = None) -> str | None:
        """Wait until all ranks have finished. Return the name of another test, if there is one."""
        self._pipe.send(Report(Kind.WAITING))
        return self._pipe.recv() if self._pipe.poll(seconds) else None

    def linger(self) -> None:
        """Stay for the others, who may still be connecting to this rank. End it if it skipped."""
        self.wait(_LINGER_SECONDS)
        if self._said:
            raise _Dismissal
