"""What workers and ranks have in common: how they start, and how their deaths are explained."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from devtest._base import PACKAGE_FOLDER

if TYPE_CHECKING:
    from _typeshed import FileDescriptorLike

CAN_FORK = sys.platform not in ("win32", "darwin")
"""The system libraries of macOS do not survive a fork."""

_clear_exit_handlers = atexit._clear

_LIBRARY = os.path.dirname(threading.__file__)
_MACHINERY = (
    PACKAGE_FOLDER + os.sep,
    *(os.path.join(_LIBRARY, name, "") for name in ("unittest", "multiprocessing")),
    *(os.path.join(_LIBRARY, name) for name in ("threading.py", "selectors.py")),
    '"<string>"',
    '"<frozen ',
)


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """Keep multiprocessing from importing the main module in a process started in the block."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def keep_last_stack(descriptor: int) -> None:
    """Have the stacks of all threads written out if this process crashes or is told to end."""
    faulthandler.enable(descriptor)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)


def intercept_exit(last_words: Callable[[int], int]) -> Callable[[], None]:
    """Have ``os._exit``, in this process alone, first pass its code through ``last_words``.

    Return the function that undoes this.
    """
    real_exit, pid = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        real_exit(last_words(status) if os.getpid() == pid else status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
    os._exit = _exit
    return lambda: setattr(os, "_exit", real_exit)


def share_exit_handlers() -> None:
    """In a fork server, after its imports: let each fork inherit the ``atexit`` handlers.

    Python 3.13 clears them in a fork, which would lose buffered logs and leave temporary folders.
    """
    # These unregister torch's own operators, which would take each fork longer than its start.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    if logging := sys.modules.get("logging"):
        logging._handlerList.clear()  # Those of torch buffer nothing, and are slow to close.
    if sys.version_info >= (3, 13):
        # A fork's first call puts the real function back, for the forks of its own.
        atexit._clear = lambda: setattr(atexit, "_clear", _clear_exit_handlers)


def run_exit_handlers() -> None:
    """Take the steps of an interpreter's exit that a fork would skip."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def lead_group() -> None:
    """Start a process group, so that ``kill_group`` reaches whatever this process starts."""
    if sys.platform != "win32":
        os.setpgid(0, 0)


def kill_group(pid: int) -> None:
    """Kill a process and those that it started, where the system has process groups."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def kill_group_on_close(lifeline: "FileDescriptorLike") -> None:
    """On Linux, have this process's group killed when the other end of a pipe is closed.

    The kernel does it, since a process that hangs may never let another thread run.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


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


def cause_of_death(exit_code: int) -> str:
    """Return ``"exited with 7"`` or ``"was killed by SIGSEGV"``."""
    if exit_code >= 0:
        return f"exited with {exit_code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def users_stacks(dump: str, heading: str = "Stack") -> str:
    """Turn faulthandler's dump into a stack for each thread, without the frames that run tests."""
    stacks = []
    for thread in reversed(dump.split("\n\n")):
        frames = [
            line
            for line in reversed(thread.splitlines())
            if line.startswith("  File ") and not any(part in line for part in _MACHINERY)
        ]
        if frames:
            stacks.append("\n".join([f"{heading} (most recent call last):", *frames, ""]))
    return "".join(stacks)
