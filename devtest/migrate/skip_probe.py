"""Finding out whether a test would be skipped, without running it.

Most of torch's skips, such as ``@onlyCUDA``, are wrappers that decide when the test is called. So
the wrappers that may skip are copied, joined together without the others, and called with a stub
in the place of the test.
"""

import contextlib
import functools
import inspect
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from devtest._compat import unittest_api
from devtest.core.accounting import is_placeholder
from devtest.migrate.inventory import RUNS
from devtest.migrate.names import FRAMEWORK, is_within
from devtest.runner.worker.collection import TestItem, describe

_SKIP_MODULES = (
    *(f"{FRAMEWORK}.common_{name}" for name in ("utils", "device_type", "cuda", "distributed")),
    *(f"devtest.{name}" for name in ("core.generation", "core.skipping", "torch_names")),
    "devtest.distributed.decorators",
)
"""The modules whose wrappers are called. Those of other modules may start processes."""
_STARTS_THREADS = "spawn_threads_and_init_comms"


class _TestReached(BaseException):
    """Raised by the stub. A wrapper such as ``expectedFailure`` would catch an ``Exception``."""


def state_of(item: TestItem) -> str:
    """Return the state of a unittest test, as in ``Inventory``."""
    try:
        test = item.runnable if isinstance(item.runnable, item.cls) else item.cls(item.method)
    except Exception as error:
        return f"an error: {error!r}"
    if is_placeholder(item.cls):
        return _state_of_placeholder(test)
    known = describe("", item)
    if known.outcome == "error":
        return f"an error: {known.reason}"
    if known.outcome == "skipped":
        return f"skipped: {known.reason}"
    return state_of_function(getattr(item.cls, item.method, None), test)


def _state_of_placeholder(test: unittest.TestCase) -> str:
    """Run what stands for a lost test. It only says why the test is lost."""
    result = unittest.TestResult()
    test.run(result)
    if result.skipped:
        return f"skipped: {result.skipped[0][1]}"
    text = "".join(text for _, text in result.errors + result.failures)
    return f"an error: {' '.join(text.rpartition('UsageError: ')[2].split())}"


def state_of_function(function: Any, test: object) -> str:
    """Return the state that the wrappers of a test's function give it."""
    probe: Callable[..., object] = _reach_test
    for wrapper in reversed(list(_wrappers_of(function))):
        if (reason := unittest_api.skip_reason(wrapper)) is not None:
            return f"skipped: {reason}"
        if _may_skip(wrapper):
            probe = _with_inner(wrapper, probe)
    try:
        with contextlib.suppress(_TestReached):
            probe(test)
    except unittest.SkipTest as skip:
        return f"skipped: {skip}"
    except SystemExit as stop:  # This is how a rank skips on torch's framework.
        return f"skipped: its ranks exit with {stop.code}"
    except Exception:  # The wrapper needs setUp, so the skip cannot be known before the test runs.
        pass
    return RUNS


def _reach_test(*args: object, **kwargs: object) -> NoReturn:
    raise _TestReached


def _wrappers_of(function: Any) -> Iterator[Any]:
    """Yield the wrappers around a function, from the outermost."""
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        yield function
        function = inner


def _may_skip(wrapper: Any) -> bool:
    return (
        inspect.isfunction(wrapper)
        and is_within(wrapper.__globals__.get("__name__", ""), *_SKIP_MODULES)
        and not wrapper.__code__.co_qualname.startswith(_STARTS_THREADS)
    )


def _with_inner(wrapper: Any, inner: Callable[..., object]) -> Callable[..., object]:
    """Copy a wrapper so that it calls ``inner``. If that cannot be done, return ``inner``."""
    wrapped = wrapper.__wrapped__
    original = wrapper.__closure__ or ()
    if not any(_holds(cell, wrapped) for cell in original):
        return inner
    stand_in = functools.wraps(wrapped)(lambda *args, **kwargs: inner(*args, **kwargs))
    cells = tuple(types.CellType(stand_in) if _holds(cell, wrapped) else cell for cell in original)
    copy = types.FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells
    )
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return copy


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False
