"""The life of a rank: it runs one test and tells its parent what came of it."""

import contextlib
import enum
import faulthandler
import multiprocessing
import os
import re
import shutil
import signal
import sys
import threading
import traceback
import unittest
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from devtest import settings
from devtest.distributed.launch import ClassAddress, Surroundings
from devtest.distributed.requirements import skip_reason
from devtest.errors import UsageError


class Kind(enum.Enum):
    """What a rank can report. The values complete a sentence that starts with "Rank 0"."""

    MISUSE = "cannot run the test"
    FAILURE = "failed"
    ERROR = "raised an error"
    SKIP = "skipped"
    FINISHED = "finished"


class Report(NamedTuple):
    kind: Kind
    text: str = ""


@dataclass(frozen=True)
class Assignment:
    """What all the ranks of one test are told."""

    test_class: ClassAddress
    test_name: str
    file_name: str
    run_keywords: dict[str, Any]
    options: settings.RunOptions
    folder: Path
    timeout: float

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack-{rank}.txt"


class _Dismissal(SystemExit):
    """Ends a rank that has reported a failure or a skip, before it can wait for the others."""


_is_rank = False


def is_rank() -> bool:
    """Say whether this process is a rank."""
    return _is_rank


def main(rank: int, assignment: Assignment, surroundings: Surroundings, pipe: Connection) -> None:
    """The entry point of a rank's process."""
    global _is_rank
    _is_rank = True
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Stopping the group then stops whatever the test starts.
    _keep_last_stack(assignment.stack_file(rank), assignment.timeout)
    threading.Thread(target=_end_with_parent, args=[assignment.folder], daemon=True).start()
    try:
        surroundings.enter()
        with settings.using(assignment.options):
            assignment.test_class.load()._run(
                rank, assignment.test_name, assignment.file_name, pipe, **assignment.run_keywords
            )
    except _Dismissal:
        pass
    except BaseException as error:
        if isinstance(error, SystemExit) and skip_reason(error) is None:
            raise
        pipe.send(_report(error, traceback.format_exc()))
        pipe.send(Report(Kind.FINISHED))


def _keep_last_stack(path: Path, timeout: float) -> None:
    """Have the stacks of all threads written to ``path`` if the rank crashes or is stopped."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(descriptor)
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(timeout * 0.9, file=descriptor)
    else:
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)


def _end_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    kill_group(os.getpid())
    os._exit(1)


def kill_group(pid: int) -> None:
    """Kill a rank and the processes that it started, where the system has process groups."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _report(error: BaseException, text: str) -> Report:
    if (reason := skip_reason(error)) is not None:
        return Report(Kind.SKIP, reason)
    if isinstance(error, UsageError):
        return Report(Kind.MISUSE, text)
    if isinstance(error, SystemExit):
        return Report(Kind.ERROR, f"{text}It exited with {error.code or 0!r} before finishing.")
    return Report(Kind.FAILURE if isinstance(error, AssertionError) else Kind.ERROR, text)


class Reporter(unittest.TestResult):
    """Sends each outcome as it happens, so that a later crash cannot lose it.

    Whether a failure was expected is for the parent to judge, once it has heard every rank.
    """

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe
        self._is_clean = True

    def _send(self, report: Report) -> None:
        self._is_clean = False
        self._pipe.send(report)

    def addError(self, test: unittest.TestCase, err: Any, heading: str = "") -> None:
        text = self._exc_info_to_string(err, test)  # type: ignore[attr-defined]
        # The parent adds the command that reruns the test, since only it knows the runner.
        self._send(_report(err[1], heading + re.sub(r"(?m)^Rerun: .*\n", "", text)))

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err, f"In subtest{subtest.id().removeprefix(test.id())}\n")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._send(Report(Kind.SKIP, reason))

    def finish(self) -> None:
        """Tell the parent that the test is over, and end the rank unless it passed."""
        if not self.testsRun:
            self._send(
                Report(Kind.MISUSE, "Its `run` never started it. Call `super().run(result)`.")
            )
        self._pipe.send(Report(Kind.FINISHED))
        if not self._is_clean:
            raise _Dismissal
