"""Failures that happen outside a test's own call stack, and that the test would not notice.

Python only prints an exception that ends a thread, one in a future whose result nobody reads, an
assertion in an asyncio task or a finalizer, and a coroutine that is never awaited. Hooks record
each of these for the test or fixture that is running. They call the hooks that they replace, and
record nothing while no test runs. A ``NeedsRealGpu`` is recorded too, and skips the test.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import CodeType
from typing import Any

from devtest._base.introspection import code_in_traceback, is_project_file, short_location
from devtest._base.simulation_errors import NeedsRealGpu
from devtest._compat import cpython
from devtest.errors import UsageError, try_add_note

__tracebackhide__ = True

_Observer = Callable[..., None]

_SECONDS_FOR_THREADS = 5.0
_TEST_FAILURES = (AssertionError, UsageError, NeedsRealGpu)

_failures: list[Exception] = []
_failed_futures: dict[object, tuple[Exception, tuple[CodeType, ...]]] = {}
"""The exception of each failed future, and the functions in its traceback."""
_read_stacks: set[tuple[CodeType, ...]] = set()
"""The tracebacks of the failed futures that someone has read."""
_watchers = 0
_thread_hook: object = None
_unraisable_hook: object = None


def start_watching() -> None:
    """Record failures until the matching call of ``stop_watching``."""
    global _watchers
    _watchers += 1
    install_hooks()


def install_hooks() -> None:
    """Install the hooks. Call this again whenever other code may have replaced them."""
    global _thread_hook, _unraisable_hook
    if threading.excepthook is not _thread_hook:
        observer = functools.partial(_on_failed_thread, threading.excepthook)
        _thread_hook = _intercept(threading, "excepthook", before=observer)
        _hook_coroutines_and_futures()
    if sys.unraisablehook is not _unraisable_hook:
        _unraisable_hook = _intercept(sys, "unraisablehook", before=_on_failed_finalizer)


def stop_watching() -> None:
    """Stop recording, unless a thread is still running and so may yet fail."""
    global _watchers
    if _watchers == 1 and threading.active_count() > 1 and _busy_threads():
        atexit.register(_fail_at_exit, os.getpid())
    else:
        _watchers -= 1


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Record failures inside the block."""
    start_watching()
    try:
        yield
    finally:
        stop_watching()


def take_failures() -> list[Exception]:
    """Return the failures that were recorded since the last call, and forget them."""
    taken = [_failures.pop(0) for _ in range(len(_failures))]
    for future in list(_failed_futures):
        error, stack = _failed_futures.pop(future)
        if stack not in _read_stacks:
            try_add_note(error, "Raised in a future whose result nobody asked for.")
            taken.append(error)
    _read_stacks.clear()
    return taken


def first_failure() -> Exception | None:
    """Return the first failure since the last call, with notes that list the next few."""
    if not ((_failures or _failed_futures) and (taken := take_failures())):
        return None
    taken.sort(key=lambda error: isinstance(error, NeedsRealGpu))  # A skip hides no failure.
    for other in taken[1:4]:
        try_add_note(taken[0], f"Also raised: {other!r}")
    return taken[0]


def pending_skip() -> NeedsRealGpu | None:
    """Return a ``NeedsRealGpu`` that has ended a thread and has not been taken yet, if any."""
    return next((error for error in _failures if isinstance(error, NeedsRealGpu)), None)


def raise_failure() -> None:
    """Raise the first failure since the last call, if there is one."""
    if failure := first_failure():
        raise failure


def wait_for_threads() -> None:
    """At the end of a run, wait for the threads that its tests left running.

    The wait has a limit, since the program may only stop them after the run. A failure after that
    still sets the exit status, but is missing from the reports.
    """
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    while (busy := _busy_threads()) and time.monotonic() < deadline:
        busy[0].join(0.01)


def _busy_threads() -> list[threading.Thread]:
    """Return the threads that Python waits for at exit, except the idle ones of an executor."""
    frames = cpython.thread_frames()
    return [
        thread
        for thread in threading.enumerate()
        if not thread.daemon
        and thread not in (threading.current_thread(), threading.main_thread())
        and (frame := frames.get(thread.ident or 0))
        and frame.f_globals.get("__name__") != "concurrent.futures.thread"
        and not type(thread).__module__.startswith("concurrent.futures.")
    ]


def _fail_at_exit(pid: int) -> None:
    if os.getpid() == pid and (failures := take_failures()):
        print(f"FAILED: a thread raised {failures[0]!r} after its test ended.", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _record(error: Exception, note: str) -> None:
    if not any(error is each for each in _failures):
        try_add_note(error, note)
        _failures.append(error)


def _on_failed_thread(hook: object, arguments: Any) -> None:
    """Record an exception that ended a thread. ``hook`` is the one that is called next."""
    error, thread = arguments.exc_value, arguments.thread
    # pytest.fail raises this class, which does not derive from Exception.
    if type(error).__module__ == "builtins" and type(error).__name__ == "Failed":
        error = AssertionError(str(error)).with_traceback(error.__traceback__)
    module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    # If the user has set a hook, it handles every error other than a failed assertion.
    is_handled = hook is not threading.__excepthook__ and not module.startswith("_pytest.")
    is_expected = is_handled or _pytest_ignores_threads()
    if isinstance(error, _TEST_FAILURES) or (_is_project_error(error) and not is_expected):
        _record(error, f"Raised in the thread {getattr(thread, 'name', thread)!r}.")


def _is_project_error(error: object) -> bool:
    """Return whether an exception came through the project's code, and not only through libraries.

    A library may have threads of its own, such as for telemetry, whose errors fail no test.
    """
    if not isinstance(error, Exception) or type(error).__name__ == "SkipTest":
        return False
    files = {code.co_filename for code in code_in_traceback(error)}
    return files == {threading.__file__} or any(map(is_project_file, files))


def _pytest_ignores_threads() -> bool:
    ignored = (category for action, _, category, *_ in warnings.filters if action == "ignore")
    return any("PytestUnhandledThreadExceptionWarning" in repr(each) for each in ignored)


def _on_failed_finalizer(arguments: Any) -> None:
    if isinstance(arguments.exc_value, _TEST_FAILURES):
        _record(arguments.exc_value, "Raised in a finalizer or a callback.")


@functools.cache
def _hook_coroutines_and_futures() -> None:
    """Intercept these failures, since warning filters and logging could hide Python's reports."""
    _intercept(warnings, cpython.UNAWAITED_COROUTINE_HOOK, before=_on_unawaited_coroutine)
    _intercept(Future, "set_exception", before=_on_failed_future)
    _intercept(Future, "result", after=_on_read_future)
    _intercept(Future, "exception", after=_on_read_future)
    if asyncio := sys.modules.get("asyncio"):  # torch imports it.
        _intercept(asyncio.BaseEventLoop, "default_exception_handler", before=_on_failed_task)


def _intercept(
    owner: object, name: str, *, before: _Observer | None = None, after: _Observer | None = None
) -> object:
    """Patch a function so that, while tests run, the observers get the arguments of each call.

    Return the patched function, or None if ``owner`` has no such function.
    """
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if before and _watchers:
                before(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                if after and _watchers:
                    after(*args, **kwargs)

        setattr(owner, name, observed)
    return getattr(owner, name, None)


def _on_unawaited_coroutine(coroutine: Any) -> None:
    code = coroutine.cr_code
    # A skip decorator's wrapper has the name of the user's function.
    if is_project_file(code.co_filename) or coroutine.cr_frame.f_globals.get("__unittest"):
        error = UsageError(
            f"{coroutine.__qualname__} is async and was never awaited, so its body never ran.\n"
            "Await it, make it a plain def, or close() it if that is intended.   "
            f"({short_location(code.co_filename, code.co_firstlineno)})"
        )
        _failures.append(error)


def _on_failed_future(future: object, exception: Any) -> None:
    was_raised = getattr(exception, "__traceback__", None) or getattr(exception, "__cause__", None)
    if was_raised and (isinstance(exception, _TEST_FAILURES) or _is_project_error(exception)):
        _failed_futures[future] = exception, code_in_traceback(exception)


def _on_read_future(future: object, timeout: object = None) -> None:
    """Once a failed future is read, count every future that has failed so far as read.

    Code that loops over futures stops at the first error, and never reads the rest. Some of those
    may fail only later, so tracebacks are stored in place of futures: a later failure with the same
    traceback also counts as read.
    """
    if future in _failed_futures:
        _read_stacks.update(stack for _, stack in list(_failed_futures.values()))


def _on_failed_task(loop: object, context: dict[str, Any]) -> None:
    if isinstance(error := context.get("exception"), _TEST_FAILURES):
        _record(error, "Raised in an asyncio task or callback that nobody awaited.")
