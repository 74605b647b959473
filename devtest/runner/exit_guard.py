"""Making an early exit fail the run, when there is no supervisor to notice it.

A test that calls ``os._exit(0)`` would otherwise end ``python test_foo.py`` or pytest with success.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import os
import platform
import sys
from collections.abc import Callable, Iterator

from devtest._base import processes

REAL_EXIT = os._exit


@contextlib.contextmanager
def failing_on_exit(before: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Make ``os._exit`` or C's ``exit`` in the block print a stack and exit with a failure.

    ``before`` runs first, so that a runner can stop capturing the output.
    """

    def explain(call: str) -> None:
        before()
        print(f"\n{call} ended the run, so it has FAILED.", file=sys.__stderr__, flush=True)
        faulthandler.dump_traceback(2, all_threads=False)

    def on_exit(code: int) -> int:
        explain(f"os._exit({code})")
        return _failing_status(code)

    def on_c_exit() -> None:
        explain("C's exit")
        REAL_EXIT(1)

    with contextlib.ExitStack() as undo:
        undo.callback(processes.intercept_exit(on_exit))
        undo.callback(_intercept_c_exit(on_c_exit))
        yield


def keep_failing_status() -> None:
    """After a run that failed, keep an ``atexit`` handler from replacing its status by 0."""
    atexit.unregister(REAL_EXIT)
    # The last handler to be registered runs first.
    atexit.register(processes.intercept_exit, _failing_status)


def _failing_status(code: int) -> int:
    return code if code % 256 else 1  # The system keeps only the lowest byte.


def _intercept_c_exit(handler: Callable[[], object]) -> Callable[[], None]:
    """Have ``exit`` call ``handler``, and return the function that undoes this.

    Only glibc can remove an exit handler, and a Python handler must be removed before the
    interpreter shuts down.
    """
    if platform.libc_ver()[0] != "glibc":
        return lambda: None
    libc, is_armed = ctypes.CDLL(None), True

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_: object) -> None:
        if is_armed:
            handler()

    def undo() -> None:
        nonlocal is_armed
        if is_armed:
            is_armed = False
            libc.__cxa_finalize(callback)  # This calls the handler once, and removes it.

    libc.__cxa_atexit(callback, None, callback)
    os.register_at_fork(after_in_child=undo)
    return undo
