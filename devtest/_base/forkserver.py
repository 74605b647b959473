"""The fork server, which imports torch once so that workers and ranks start in milliseconds.

The server imports none of the user's code, and ``forkserver_preload.py`` is what runs inside it.
Where forking is unsafe there is no server, and each process is spawned.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from devtest._base import PACKAGE_FOLDER, settings
from devtest._compat import cpython
from devtest.errors import UsageError

CAN_FORK = sys.platform not in ("win32", "darwin")
"""The system libraries of macOS do not survive a fork."""

# A socket's path has at most 103 bytes on macOS, and multiprocessing's file name takes 18.
_MAX_SOCKET_FOLDER_BYTES = 103 - 18
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")

ProcessClass = Callable[..., BaseProcess]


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
            with settings.exported(self._variables | variables):
                if sys.platform != "win32":
                    resource_tracker.ensure_running()  # Starting it would unblock SIGINT.
                # Otherwise Ctrl-C would make a process that is starting print a traceback.
                with signals_blocked(signal.SIGINT):
                    yield
        finally:
            sys.path, sys.modules["__main__"] = path, main


@contextlib.contextmanager
def signals_blocked(*signals: int) -> Iterator[None]:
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
    stdlib = os.path.dirname(os.__file__)
    in_front = path[: path.index(stdlib)] if stdlib in path else []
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
