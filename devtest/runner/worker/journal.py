"""A worker's journal, output and stacks, from which its supervisor can explain any crash."""

import contextlib
import ctypes
import faulthandler
import importlib.util
import io
import os
import shutil
import site
import sys
from collections.abc import Callable
from os import ftruncate, write
from typing import Any, NoReturn

from devtest._base import processes
from devtest._base.events import FAILING_OUTCOMES, TestFinished, TestParams
from devtest._base.processes import Watchdog
from devtest.runner.capture import WorkerOutput
from devtest.runner.protocol import (
    FileOpened,
    JournalEntry,
    Phase,
    StepStarted,
    WorkerFiles,
    encode,
)

__unittest = True

_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


class Journal:
    """Writes a worker's files. Creating it redirects this process's stdout and stderr."""

    def __init__(self, files: WorkerFiles) -> None:
        self._files = files
        self._entries, last_stack, self._recent_stack = (
            os.open(path, _APPEND) for path in (files.journal, files.last_stack, files.recent_stack)
        )
        self._output = WorkerOutput(files)
        self._step: StepStarted | None = None
        self._previous_step: StepStarted | None = None
        self._pid = os.getpid()
        self._capture_output()
        self._last_stack = last_stack
        self.dump_stacks_on_death()

        def dump_stack(code: int) -> int:
            faulthandler.dump_traceback(last_stack)
            return code

        processes.intercept_exit(dump_stack)
        self._watchdog = Watchdog(
            self._sample_stack, lambda: shutil.rmtree(files.journal.parent, ignore_errors=True)
        )

    def dump_stacks_on_death(self) -> None:
        """Point faulthandler at our file. Call it again after something else has redirected it."""
        processes.dump_stacks_on_death(self._last_stack)

    def emit(self, entry: JournalEntry) -> None:
        if _getpid() != self._pid:  # A test forked, and its child has returned from the test.
            _exit_forked_child(entry)
        data = encode(entry)
        while written := write(self._entries, data):
            if not (data := data[written:]):
                break

    def begin(self, phase: Phase, name: str, params: TestParams = TestParams()) -> None:  # noqa: B008
        self._step = StepStarted(phase.value, name, params)
        self.emit(self._step)
        self._watchdog.ensure_running()

    def run_step(
        self, phase: Phase, name: str, params: TestParams, step: Callable[[], object]
    ) -> None:
        self.begin(phase, name, params)
        step()

    def take_output(self) -> str:
        self._step = None  # The step is over, so its stack need not be sampled.
        if self._output.is_empty() or _getpid() != self._pid:
            return ""
        return self._output.take()

    def track_opened_files(self) -> None:
        """From now on, report each file that is read and that belongs to no installed package."""
        installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
        folders = (*installed, "/proc", "/sys", "/dev", self._files.journal.parent)
        ignored = tuple(os.path.join(folder, "") for folder in folders)
        seen = set()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "open" or not isinstance(arguments[0], str | os.PathLike):
                return
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.endswith(".pyc"):
                with contextlib.suppress(ValueError):
                    path = importlib.util.source_from_cache(path)
            if path not in seen and not path.startswith(ignored) and _getpid() == self._pid:
                seen.add(path)
                if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    self.emit(FileOpened(path))

        sys.addaudithook(hook)

    def _capture_output(self) -> None:
        """Capture both streams, unbuffered so that a crash loses nothing."""
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(self._output.descriptor, descriptor)
            raw = io.FileIO(descriptor, "w", closefd=False)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)

    def _sample_stack(self) -> None:
        """Save the stack of a step that has lasted a while, in case SIGKILL ends it."""
        step, previous, self._previous_step = self._step, self._previous_step, self._step
        if step and step is previous:
            with contextlib.suppress(OSError):
                ftruncate(self._recent_stack, 0)
                write(self._recent_stack, f"{step.name!a}\n".encode())
                faulthandler.dump_traceback(self._recent_stack)


def _exit_forked_child(entry: JournalEntry) -> NoReturn:
    """Exit as the child would under unittest, since the test may check its status."""
    if isinstance(entry, TestFinished) and entry.outcome in FAILING_OUTCOMES:
        write(2, "".join(each.text for each in entry.incidents).encode(errors="backslashreplace"))
        _exit(1)
    _exit(0)


# Bound now, since a test may leave a mock in their place.
_getpid, _exit = os.getpid, os._exit
