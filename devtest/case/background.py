"""Failures that are raised where no test can catch them, and that Python would only print.

These are an exception that ends a thread, an assertion in a future, an asyncio task or a finalizer
whose result nobody asks for, and a coroutine that is never awaited. Each is charged to the test or
fixture that is running when it is noticed. The hooks call the ones that they replace, and record
nothing while no test runs.
"""

import atexit
import contextlib
import functools
import os
import site
import sys
import sysconfig
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

_SECONDS_FOR_THREADS = 5.0

_failures: list[Exception] = []
_in_futures: list[Exception] = []
_has_read_a_future = False
"""If so, the other failed futures are excused, since a caller stops at the first."""
_watchers = 0
_thread_hook: object = None
_unraisable_hook: object = None


def start_watching() -> None:
    """Record failures until the matching call of ``stop_watching``."""
    global _watchers
    _watchers += 1
    install_hooks()


def install_hooks() -> None:
    """Put the hooks in place. Call it again after something may have replaced them."""
    global _thread_hook, _unraisable_hook
    if threading.excepthook is not _thread_hook:
        _thread_hook = threading.excepthook = _hook_for_threads(threading.excepthook)
        _hook_coroutines_and_futures()
    if sys.unraisablehook is not _unraisable_hook:
        _unraisable_hook = sys.unraisablehook = _hook_for_finalizers(sys.unraisablehook)


def stop_watching() -> None:
    """Stop recording, unless a thread is still at work: its failure must then fail the exit."""
    global _watchers
    if _watchers == 1 and threading.active_count() > 1 and _busy_threads():
        atexit.register(_fail_at_exit, os.getpid())
    else:
        _watchers -= 1


@contextlib.contextmanager
def watching() -> Iterator[None]:
    start_watching()
    try:
        yield
    finally:
        stop_watching()


def take_failures() -> list[Exception]:
    """Return what has failed since the last call."""
    global _has_read_a_future
    taken = [_failures.pop(0) for _ in range(len(_failures))]
    in_futures = [_in_futures.pop(0) for _ in range(len(_in_futures))]
    was_read, _has_read_a_future = _has_read_a_future, False
    return taken if was_read else taken + in_futures


def first_failure() -> Exception | None:
    """Return the first failure since the last call, with a note on the next few."""
    if not ((_failures or _in_futures) and (taken := take_failures())):
        return None
    with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
        for other in taken[1:4]:
            taken[0].add_note(f"Also raised: {other!r}")
    return taken[0]


def raise_failure() -> None:
    """Raise the first failure since the last call, if there is one."""
    if (_failures or _in_futures) and (failure := first_failure()):
        raise failure


def wait_for_threads() -> None:
    """At the end of a run, give the threads that tests left running a while to finish.

    The wait is bounded, since the program may stop them only after the run. A later failure still
    reaches the exit status, but not the reports.
    """
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    while (busy := _busy_threads()) and time.monotonic() < deadline:
        busy[0].join(0.01)


def _busy_threads() -> list[threading.Thread]:
    """Return the threads that Python waits for at exit, except the idle ones of an executor."""
    frames = sys._current_frames()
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
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)


def _record(error: Exception, note: str, into: list[Exception] = _failures) -> None:
    if _watchers and not any(error is each for each in into):
        with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
            error.add_note(note)
        into.append(error)


def _is_failure(error: object) -> bool:
    return isinstance(error, AssertionError | UsageError)


def _hook_for_threads(previous: Callable[[Any], object]) -> Callable[[Any], None]:
    home = str(getattr(getattr(previous, "func", previous), "__module__", ""))
    # A hook that the user has set is there to deal with the errors of threads.
    is_handled = previous is not threading.__excepthook__ and not home.startswith("_pytest.")

    def hook(arguments: Any) -> None:
        error, thread = arguments.exc_value, arguments.thread
        if type(error).__module__ == "builtins" and type(error).__name__ == "Failed":  # pytest's.
            error = AssertionError(str(error)).with_traceback(error.__traceback__)
        if _is_failure(error) or (not is_handled and _is_users_error(error)):
            _record(error, f"Raised in the thread {getattr(thread, 'name', thread)!r}.")
        previous(arguments)

    return hook


def _is_users_error(error: object) -> bool:
    """A library may have threads of its own, such as for telemetry, whose errors fail no test."""
    if not isinstance(error, Exception) or type(error).__name__ == "SkipTest":
        return False
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    return files == {threading.__file__} or any(map(_is_users_file, files))


def _is_users_file(path: str) -> bool:
    name = os.path.basename(path)
    is_test_file = name.startswith("test") or name.endswith("_test.py")
    return is_test_file or not path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return (*(os.path.join(folder, "") for folder in folders), "<frozen ")


def _hook_for_finalizers(previous: Callable[[Any], object]) -> Callable[[Any], None]:
    def hook(arguments: Any) -> None:
        if _is_failure(arguments.exc_value):
            _record(arguments.exc_value, "Raised in a finalizer or a callback.")
        previous(arguments)

    return hook


@functools.cache
def _hook_coroutines_and_futures() -> None:
    """None of these has a public hook that works whatever the warning filters and the logging."""
    _call_before(warnings, "_warn_unawaited_coroutine", _note_unawaited)
    _call_before(Future, "set_exception", _note_failed_future)
    if asyncio := sys.modules.get("asyncio"):  # torch imports it.
        _call_before(asyncio.BaseEventLoop, "default_exception_handler", _note_failed_task)


def _call_before(owner: object, name: str, note: Callable[..., None]) -> None:
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if _watchers:
                note(*args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, hooked)


def _note_unawaited(coroutine: Any) -> None:
    code = coroutine.cr_code
    if _is_users_file(code.co_filename):
        place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        error = UsageError(
            f"{coroutine.__qualname__} is async and was never awaited, so its body never ran.\n"
            f"Await it, make it a plain def, or close() it if that is intended.   ({place})"
        )
        _failures.append(error)


def _note_failed_future(future: Any, exception: Any) -> None:
    if _is_failure(exception):
        _record(exception, "Raised in another thread, through a future.", _in_futures)
        for name in ("result", "exception"):
            setattr(future, name, functools.partial(_read, getattr(future, name)))


def _read(method: Callable[..., object], *args: object, **kwargs: object) -> object:
    global _has_read_a_future
    _has_read_a_future = bool(_in_futures)
    return method(*args, **kwargs)


def _note_failed_task(loop: object, context: dict[str, Any]) -> None:
    if _is_failure(error := context.get("exception")):
        _record(error, "Raised in an asyncio task or callback that nobody awaited.")  # type: ignore[arg-type]
