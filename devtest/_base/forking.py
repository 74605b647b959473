"""Forking workers from a child that has imported the user's code, so that they need not.

The child checks with a ``ForkCheck`` that a fork would be a faithful copy of it, and then calls
``fork_on_request``. Its parent asks for each fork by making a ``ForkedChild``.
"""

import contextlib
import os
import random
import signal
import socket
import stat
import sys
from multiprocessing.connection import Connection, Pipe, wait
from os import _exit  # Bound here, since a worker replaces it.
from typing import Any

from devtest._base import processes
from devtest._compat import cpython

CAN_CHECK = sys.platform == "linux"
"""Only there can a process list its native threads."""

_LOST = 255
"""The exit code of a fork whose real one is unknown, as in multiprocessing."""

_open_pipes: list[Connection] = []


class ForkCheck:
    """Tells whether what this process has done since it was made rules out a fork."""

    def __init__(self) -> None:
        self._threads, self._descriptors = _thread_count(), _stateful_descriptors()

    def obstacle(self) -> str:
        """Return what a fork would lose or share by mistake, or ``""``."""
        if not CAN_CHECK:
            return "forking is not safe on this system"
        if _thread_count() > self._threads:
            return "a thread has been started"
        if opened := _stateful_descriptors() - self._descriptors:
            return f"{min(opened)} is open"
        return ""


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task")) if CAN_CHECK else 0


def _stateful_descriptors() -> set[str]:
    """Name the sockets, pipes and readable files, from which all forks would read in turn."""
    found = set()
    for entry in os.scandir("/proc/self/fd") if CAN_CHECK else ():
        with contextlib.suppress(OSError):
            mode, access = entry.stat().st_mode, entry.stat(follow_symlinks=False).st_mode
            is_readable = (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)) and access & stat.S_IRUSR
            if is_readable or stat.S_ISSOCK(mode):
                found.add(os.readlink(entry.path))
    return found


def fork_on_request(pipe: Connection) -> tuple[Any, Connection] | None:
    """Make a fork for each ``ForkedChild``, and return in it with its argument and its pipe.

    In this process, return None once the parent has sent None.
    """
    monitors: list[int] = []
    random_state = random.getstate()  # A fork reseeds the generator.
    while (argument := pipe.recv()) is not None:
        with socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            ends: list[Connection] = [*map(Connection, socket.recv_fds(channel, 1, 3)[1])]
        own_pipe, alive_pipe, status_pipe = ends
        if (monitor := os.fork()) == 0:
            pipe.close()
            if pid := os.fork():
                own_pipe.close()
                _report_exit(pid, status_pipe)
            status_pipe.close()
            for each in (own_pipe, alive_pipe):
                os.set_inheritable(each.fileno(), False)
            _open_pipes.append(alive_pipe)
            processes.lead_process_group(alive_pipe)
            cpython.drop_exit_handlers()
            random.setstate(random_state)
            return argument, own_pipe
        for each in ends:
            each.close()
        monitors = [*filter(cpython.is_running, monitors), monitor]
    return None


def _report_exit(pid: int, status_pipe: Connection) -> None:
    """Wait for a fork, in a process of its own, so that the user's code sees no signal handler."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        status_pipe.send(pid)
        status_pipe.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        _exit(0)


class ForkedChild(processes.ChildProcess):
    """A fork of a child that is in ``fork_on_request``.

    Raises:
        EOFError, OSError: If that child has died.
    """

    def __init__(self, origin: processes.ChildProcess, argument: object) -> None:
        self.pipe, child_pipe = Pipe()
        child_end, self._alive_pipe = Pipe(duplex=False)
        status_pipe, status_end = Pipe(duplex=False)
        with child_pipe, child_end, status_end:
            origin.pipe.send(argument)
            ends = [each.fileno() for each in (child_pipe, child_end, status_end)]
            with socket.fromfd(origin.pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                socket.send_fds(channel, [b"."], ends)
        self.process = _ForkedProcess(status_pipe)  # type: ignore[assignment]


class _ForkedProcess:
    """The part of ``multiprocessing.Process`` that ``ChildProcess`` uses."""

    def __init__(self, status_pipe: Connection) -> None:
        self.sentinel = status_pipe
        self.pid: int = status_pipe.recv()
        self._exit_code: int | None = None

    @property
    def exitcode(self) -> int | None:
        self.join(0)
        return self._exit_code

    def join(self, timeout: float | None = None) -> None:
        if self._exit_code is None and wait([self.sentinel], timeout):
            try:
                self._exit_code = self.sentinel.recv()
            except EOFError:
                self._exit_code = _LOST

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self.sentinel.close()

    def _signal(self, number: int) -> None:
        if self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
