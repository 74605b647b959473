"""The child processes that run tests: the runner's workers, and the ranks of a distributed test.

``ChildProcess`` is the parent's handle on one. The rest of this module makes sure that a child
never outlives its parent, and that a child that dies leaves a stack to explain why.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from _thread import LockType, allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from os import F_OK, access, getpid  # Bound here, since a test may mock os and time.
from time import sleep
from typing import Any, NoReturn

from devtest._base import PACKAGE_FOLDER
from devtest._base.forkserver import ForkServer, ProcessClass, signals_blocked

_TERMINATE_SECONDS = 1.0
_WATCHDOG_SECONDS = 0.2
_THREAD_EXIT_POLLS, _THREAD_EXIT_POLL_SECONDS = 2000, 0.0005
# These versions count a process's threads only after the hooks that follow a fork have run.
_VERSION = sys.version_info[:3]
_COUNTS_THREADS_LATE = (3, 13, 0) <= _VERSION < (3, 13, 10) or _VERSION == (3, 14, 0)

_STDLIB = os.path.dirname(os.__file__)
_FRAMEWORK_FILES = (
    PACKAGE_FOLDER + os.sep,
    *(os.path.join(_STDLIB, name, "") for name in ("unittest", "multiprocessing")),
    *(os.path.join(_STDLIB, name) for name in ("threading.py", "selectors.py")),
    '"<string>"',
    '"<frozen ',
)


class ChildProcess:
    """A started child, which leads a process group of its own, and a pipe to it.

    Args:
        server: What starts the child.
        main: The ``"module:function"`` that the child calls.
        *args: The arguments of ``main``. The child's end of the pipe is passed after them.
        environment: All of the child's environment variables. Its ``sys.path`` is the parent's.
        name: The name of its ``Process``.
        process_class: As for ``ForkServer.start``.
    """

    def __init__(
        self,
        server: ForkServer,
        main: str,
        *args: object,
        environment: Mapping[str, str],
        name: str | None = None,
        process_class: ProcessClass | None = None,
    ) -> None:
        self.pipe, child_pipe = Pipe()
        # Nothing is sent on the lifeline. The kernel kills the child when it closes.
        child_lifeline, self._lifeline = Pipe(duplex=False)
        with child_pipe, child_lifeline:
            arguments = (main, (*args, child_pipe), environment, sys.path, child_lifeline)
            self.process = server.start(process_class, target=_run_child, name=name, args=arguments)

    @property
    def exit_code(self) -> int | None:
        return self.process.exitcode

    @property
    def waitables(self) -> list[Any]:
        """What to pass to ``multiprocessing.connection.wait`` to wake on a message or an exit."""
        return [self.process.sentinel] if self.pipe.closed else [self.process.sentinel, self.pipe]

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # It has died, which `exit_code` will show.
            self.pipe.send(message)

    def receive(self) -> Any:
        """Return the child's next message, or None if there is none yet or the pipe has closed."""
        try:
            return self.pipe.recv() if not self.pipe.closed and self.pipe.poll() else None
        except (EOFError, OSError):
            self.pipe.close()
            return None

    def kill_group(self) -> None:
        """Kill what the child left running, and the child too if only its server has died."""
        assert self.process.pid is not None
        _kill_group(self.process.pid)

    def close(self) -> None:
        self.pipe.close()
        self._lifeline.close()


def stop(children: Sequence[ChildProcess]) -> None:
    """End ``children`` and all that they started. SIGTERM comes first, so each leaves its stack."""
    descendants = []
    for child in children:
        if child.exit_code is None:
            import psutil

            with contextlib.suppress(psutil.Error):  # Some may have left its process group.
                descendants += psutil.Process(child.process.pid).children(recursive=True)
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _TERMINATE_SECONDS
    for child in children:
        child.process.join(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.kill_group()
        child.process.join()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def _run_child(
    main: str,
    args: tuple[object, ...],
    environment: dict[str, str],
    path: list[str],
    lifeline: Connection,
) -> None:
    """Replace the state that came from the server by what a spawned process has, and call main."""
    if sys.platform != "win32":
        os.setpgid(0, 0)
    _kill_group_on_close(lifeline)
    function = pkgutil.resolve_name(main)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    if sys.platform != "win32":
        # Ignoring SIGINT drops a pending Ctrl-C, which was meant for the parent.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.signal(signal.SIGINT, signal.default_int_handler)
    function(*args)


def _kill_group(pid: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _kill_group_on_close(lifeline: Connection) -> None:
    """On Linux, have this process's group killed when the other end of a pipe is closed.

    The kernel does it, since a process that hangs may never let the ``Watchdog`` thread run.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


class Watchdog:
    """A thread in a child that kills the child's process group if the parent dies.

    It covers what the lifeline misses: other systems than Linux, a parent that died before the
    child started, and a lifeline that a fork has copied. Tests do not notice the thread. It is
    unknown to ``threading``, takes no signals, and stops during ``os.fork``, which since Python
    3.12 warns if the process has a second thread.

    Args:
        on_tick: Called five times a second.
        clean_up: Called before the group is killed.
    """

    def __init__(
        self, on_tick: Callable[[], object] = bool, clean_up: Callable[[], object] = bool
    ) -> None:
        self._on_tick, self._clean_up = on_tick, clean_up
        self._pid = getpid()
        self._threads: list[tuple[LockType, LockType]] = []
        """The locks that ask the thread to stop and show that it has. A list pops atomically."""
        self._native_id = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._stop)
            if not _COUNTS_THREADS_LATE:
                os.register_at_fork(after_in_parent=self.ensure_running)
        self.ensure_running()

    def ensure_running(self) -> None:
        """Restart the thread if a fork has stopped it. Call this before each test."""
        if self._threads or getpid() != self._pid:
            return
        locks = allocate_lock(), allocate_lock()
        for lock in locks:
            lock.acquire()
        # No thread can start while the interpreter exits.
        with contextlib.suppress(RuntimeError), signals_blocked(*signal.Signals):
            start_new_thread(self._watch, locks)
            self._threads.append(locks)

    def _stop(self) -> None:
        with contextlib.suppress(IndexError):
            while getpid() == self._pid:
                must_stop, has_stopped = self._threads.pop()
                must_stop.release()
                has_stopped.acquire(timeout=1)
                self._wait_for_native_thread()

    def _wait_for_native_thread(self) -> None:
        """Wait for the system's thread, which ends a moment after its Python code does."""
        for _ in range(_THREAD_EXIT_POLLS):
            sleep(_THREAD_EXIT_POLL_SECONDS)
            if not access(f"/proc/self/task/{self._native_id}", F_OK):
                return

    def _watch(self, must_stop: LockType, has_stopped: LockType) -> None:
        self._native_id = get_native_id()
        parent = multiprocessing.parent_process()
        assert parent is not None
        try:
            while parent.is_alive():
                if must_stop.acquire(timeout=_WATCHDOG_SECONDS):
                    return
                self._on_tick()
            self._clean_up()
            _kill_group(self._pid)
            os._exit(1)
        finally:
            has_stopped.release()


def intercept_exit(hook: Callable[[int], int]) -> Callable[[], None]:
    """Have ``os._exit``, in this process alone, exit with ``hook(status)``.

    Return the function that undoes this.
    """
    real_exit, pid = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        real_exit(hook(status) if os.getpid() == pid else status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
    os._exit = _exit
    return lambda: setattr(os, "_exit", real_exit)


def flush_standard_streams() -> None:
    """Flush stdout and stderr, unless a test has closed them."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def dump_stacks_on_death(descriptor: int) -> None:
    """Have the stacks of all threads written out if this process crashes or gets SIGTERM."""
    faulthandler.enable(descriptor)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)


def format_stacks(dump: str, heading: str = "Stack") -> str:
    """Turn faulthandler's dump into a stack for each thread, without the framework's frames."""
    stacks = []
    for thread in reversed(dump.split("\n\n")):
        frames = [
            line
            for line in reversed(thread.splitlines())
            if line.startswith("  File ") and not any(part in line for part in _FRAMEWORK_FILES)
        ]
        if frames:
            stacks.append("\n".join([f"{heading} (most recent call last):", *frames, ""]))
    return "".join(stacks)


def describe_exit(exit_code: int) -> str:
    """Return a phrase such as ``"exited with 7"`` or ``"was killed by SIGSEGV"``."""
    if exit_code >= 0:
        return f"exited with {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
