"""The child processes that run tests: the runner's workers, and the ranks of a distributed test.

``ForkServer`` imports torch once, so that a child starts in milliseconds. It imports none of the
user's code, and ``forkserver_preload.py`` is what runs inside it. Where forking is unsafe, each
child is spawned. ``ChildProcess`` is the parent's handle on a child. The rest makes sure that a
child never outlives its parent, and that a child that dies leaves a stack to explain why.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import time
import types
from _thread import LockType, allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, Pipe
from multiprocessing.process import BaseProcess
from os import F_OK, access, getpid  # Bound here, since a test may mock os and time.
from pathlib import Path
from time import sleep
from typing import Any, NoReturn

from devtest._base import PACKAGE_FOLDER, settings
from devtest._compat import cpython
from devtest.errors import UsageError

CAN_FORK = sys.platform not in ("win32", "darwin")
"""The system libraries of macOS do not survive a fork."""

# A socket's path has at most 103 bytes on macOS, and multiprocessing's file name takes 18.
_MAX_SOCKET_FOLDER_BYTES = 103 - 18
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")

_TERMINATE_SECONDS = 1.0
_WATCHDOG_SECONDS = 0.2
_THREAD_EXIT_POLLS, _THREAD_EXIT_POLL_SECONDS = 2000, 0.0005
# These versions count threads for fork's warning after the `after_in_parent` hooks have run.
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

ProcessClass = Callable[..., BaseProcess]


# Starting a child.


class ForkServer:
    """Starts processes by forking a server that has imported a list of modules.

    Args:
        preload: What the server imports, in order. It also calls each ``"module:function"``.
        variables: Environment variables to add for the server, and so for its imports.
        skip_path_entries: How many entries at the front of ``sys.path`` the server ignores.
    """

    def __init__(
        self,
        preload: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        skip_path_entries: int = 0,
    ) -> None:
        self.folder = temporary_folder()
        """Scratch space that lasts as long as the server, which finds it in its environment."""
        self._path = _import_path(sys.path[skip_path_entries:])
        self._server = cpython.PrivateForkServer("devtest._base.forkserver_preload")
        self._variables = dict(variables or {})
        self._variables[settings.SERVER_FOLDER_KEY] = str(self.folder)
        self._variables[settings.SERVER_PRELOAD_KEY] = ",".join(preload)

    def launch(self) -> None:
        """Begin the server's imports without waiting for them. Otherwise ``start`` does it."""
        if CAN_FORK:
            with self._launch_environment():
                self._server.ensure_running()

    def start(self, process_class: ProcessClass | None = None, **arguments: Any) -> BaseProcess:
        """Make a ``Process`` from ``arguments``, and start it.

        It begins with SIGINT blocked, and with the server's environment and ``sys.path``.
        A ``process_class`` from a multiprocessing context bypasses the server.
        """
        with self._launch_environment():
            if process_class or not CAN_FORK:
                process_class = process_class or multiprocessing.get_context("spawn").Process
                process = process_class(**arguments)
                process.start()
                return process
            try:
                return self._server.fork(**arguments)
            except (ConnectionError, EOFError):  # The server may have just been killed.
                self._server.kill()
                return self._server.fork(**arguments)

    def kill(self) -> None:
        """End the server at once, even in the middle of its imports, and remove its folder."""
        self._server.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def release(self) -> None:
        """Let the server exit when the last of its processes has. It cannot be used again."""
        self._server.release()

    @contextlib.contextmanager
    def _launch_environment(self) -> Iterator[None]:
        """Set up the state that a new interpreter inherits from this process."""
        # The interpreter imports from PYTHONPATH at first, and from the parent's sys.path later.
        variables = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(self._path)}
        path, sys.path = sys.path, list(self._path)
        # multiprocessing would import the main module before the child has its own environment.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            with settings.with_env(self._variables | variables):
                if sys.platform != "win32":
                    resource_tracker.ensure_running()  # Starting it would unblock SIGINT.
                # Otherwise Ctrl-C would make a process that is starting print a traceback.
                with _signals_blocked(signal.SIGINT):
                    yield
        finally:
            sys.path, sys.modules["__main__"] = path, main


@contextlib.contextmanager
def _signals_blocked(*signals: int) -> Iterator[None]:
    """Block signals in this thread. A thread or process started in the block inherits that."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _import_path(entries: Sequence[object]) -> list[str]:
    """Return a path on which a new interpreter finds the same modules that this one has loaded.

    A folder that was put in front of ``entries`` later, and whose ``torch.py`` or ``random.py``
    would shadow a loaded module, moves to the end.
    """
    path = [os.path.abspath(entry) for entry in entries if isinstance(entry, str)]
    in_front = path[: path.index(_STDLIB)] if _STDLIB in path else []
    path.append(os.path.dirname(PACKAGE_FOLDER))
    return sorted(path, key=lambda entry: entry in in_front and _shadows_a_module(entry))


def _shadows_a_module(folder: str) -> bool:
    try:
        names = {name.partition(".")[0] for name in os.listdir(folder)}
    except OSError:
        return False
    for name in (names - {"__main__"}) & sys.modules.keys():
        loaded = getattr(sys.modules[name], "__file__", None)
        found = getattr(PathFinder.find_spec(name, [folder]), "origin", None)
        if loaded and found and os.path.realpath(loaded) != os.path.realpath(found):
            return True
    return False


def temporary_folder() -> Path:
    """Make a folder that is removed when the run ends, even if this process is a killed worker."""
    return Path(tempfile.mkdtemp(prefix="devtest-", dir=_socket_folder()))


def _socket_folder() -> str:
    """Return multiprocessing's temporary folder, after moving it if it is too long for a socket."""
    folder = cpython.multiprocessing_temp_dir()
    if sys.platform == "win32" or len(os.fsencode(folder)) <= _MAX_SOCKET_FOLDER_BYTES:
        return folder
    for parent in _SHORT_FOLDERS:
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="pymp-", dir=parent)
            cpython.set_multiprocessing_temp_dir(folder)
            return folder
    raise UsageError(
        f"The path of {tempfile.gettempdir()} is too long for a socket, and none of "
        f"{', '.join(_SHORT_FOLDERS)} is writable. Set TMPDIR to a shorter path."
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
        # Nothing is sent on this pipe. The kernel kills the child when the parent's end closes.
        child_end, self._alive_pipe = Pipe(duplex=False)
        with child_pipe, child_end:
            arguments = (main, (*args, child_pipe), environment, sys.path, child_end)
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
        self._alive_pipe.close()


def _run_child(
    main: str,
    args: tuple[object, ...],
    environment: dict[str, str],
    path: list[str],
    alive_pipe: Connection,
) -> None:
    """Replace the state that came from the server by what a spawned process has, and call main."""
    lead_process_group(alive_pipe)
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


# Ending a child.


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


def _kill_group(pid: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def lead_process_group(alive_pipe: Connection) -> None:
    """Start a process group. On Linux, have it killed when the other end of a pipe is closed.

    The kernel does it, since a process that hangs may never let the ``Watchdog`` thread run.
    """
    if sys.platform != "win32":
        os.setpgid(0, 0)
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(alive_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(alive_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(alive_pipe, fcntl.F_SETFL, os.O_ASYNC)


class Watchdog:
    """A thread in a child that kills the child's process group if the parent dies.

    It covers what ``lead_process_group`` misses: systems other than Linux, a parent that died
    before the child started, and a pipe that a fork has copied.

    Tests do not notice the thread. It is unknown to ``threading``, takes no signals, and stops
    during ``os.fork``, which since Python 3.12 warns if the process has a second thread.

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
        with contextlib.suppress(RuntimeError), _signals_blocked(*signal.Signals):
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


# Explaining a child's exit.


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
