"""Finding the tests that leak device memory.

Memory that grows only in a test's first run is a cache. So a test that seems to leak is run again,
and fails only if memory grows each time.
"""

import functools
import gc
import unittest
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from devtest._base import settings
from devtest._base.running_test import RunningTest, running_with
from devtest._compat.torch_state import reset_dynamo
from devtest._compat.unittest_api import method_name
from devtest.devices.registry import active_types

__unittest = __tracebackhide__ = True

Usage = dict[str, int]
"""Bytes by device."""
Repeat = Callable[[], str | None]
"""Runs the test again without reporting it. It returns what went wrong, or None for a pass."""

_REPEATS = 2

_last_clean_usage: dict[type, Usage] = {}
"""At most one item: the class of the previous test and the usage after it, if it did not leak."""


class MemoryLeak(AssertionError, RuntimeError):
    """Device memory was left allocated. Code written for torch's framework catches RuntimeError."""


class LeakAssertions(unittest.TestCase):
    """The assertions of ``TestCase`` on device memory."""

    _do_cuda_memory_leak_check = True
    """Whether ``PYTORCH_TEST_CUDA_MEM_LEAK_CHECK`` covers the tests of this class."""

    def assertLeaksNoCudaTensors(self, name: str | None = None) -> AbstractContextManager[None]:
        """Fail if a ``with`` block leaves memory allocated, on any device that counts its memory.

        Args:
            name: What the failure calls the block. By default, the test's id.
        """
        return CudaMemoryLeakCheck(self, name)

    def wrap_with_cuda_memory_check(self, method: Callable[..., Any]) -> Callable[..., None]:
        """Return a function that calls ``method`` inside ``assertLeaksNoCudaTensors``.

        Args:
            method: The function to check. Its result is dropped.
        """

        @functools.wraps(method)
        def checked(*args: Any, **kwargs: Any) -> None:
            with self.assertLeaksNoCudaTensors():
                method(*args, **kwargs)

        return checked

    def before_cuda_memory_leak_check(self) -> None:
        """Override this to empty caches. It is called when memory grew, before that is reported."""
        reset_dynamo()


class CudaMemoryLeakCheck:
    """A context manager that fails if its block leaves device memory allocated.

    Args:
        testcase: The running test, which may be a plain ``unittest.TestCase``.
        name: What the failure calls the block. By default, the test's id.
    """

    def __init__(self, testcase: unittest.TestCase, name: str | None = None) -> None:
        self.testcase, self.name = testcase, name or testcase.id()

    def __enter__(self) -> None:
        self._before = _usage_without_garbage()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind or RunningTest.current.ignores_leaks:
            return
        if growth := _lasting_growth(self.testcase, self._before):
            raise MemoryLeak(f"{self.name} leaked {_describe(growth)}.")


def passes_with_warm_caches(repeat: Repeat) -> bool:
    """Return whether a test that failed a leak assertion passes once it has filled its caches."""
    with running_with(ignores_leaks=True):  # A leak in one block must not skip the later ones.
        repeat()
    return repeat() is None


@functools.lru_cache(maxsize=1)
def _is_enabled(cache_key: type) -> bool:
    """Read the variable once for each class. Reading it for each test adds 4% to a small test."""
    return settings.env_flag(settings.LEAK_CHECK_KEY)


def start_check(test: Any) -> "WholeTestLeakCheck | None":
    """Start the leak check around a test, or return None if it is off or the test is exempt."""
    if not _is_enabled(test.__class__):
        return None
    holders = (test, getattr(test, method_name(test)))
    is_covered = all(getattr(each, "_do_cuda_memory_leak_check", True) for each in holders)
    return WholeTestLeakCheck(test) if is_covered else None


class WholeTestLeakCheck:
    """The leak check around a test, from before ``setUp`` to after its last cleanup."""

    def __init__(self, test: unittest.TestCase) -> None:
        self._test, self._attributes = test, vars(test).copy()
        self._before = _usage()
        # Collecting garbage is slow, so skip it if the usage is as the previous test left it.
        if _last_clean_usage.get(type(test)) != self._before:
            self._before = _usage_without_garbage()
        _last_clean_usage.clear()

    def find_leak(self, repeat: Repeat) -> MemoryLeak | None:
        """Check a test that has passed. If memory grew, repeat it to rule out a cache."""
        repeats = 0
        while growth := self._growth_in_last_run():
            if repeats == _REPEATS:
                return MemoryLeak(
                    f"{self._test.id()} leaked {_describe(growth)}. "
                    f"Memory grew in each of {_REPEATS + 1} runs, so this is not a cache."
                )
            if failure := repeat():
                return MemoryLeak(
                    f"{self._test.id()} left {_describe(growth)}. To tell a leak from a cache it "
                    f"was run again, but then it did not pass:\n{failure}\n"
                    "If that memory is meant to stay, add @skipCUDAMemoryLeakCheckIf(True)."
                )
            repeats += 1
        _last_clean_usage[type(self._test)] = self._before
        return None

    def _growth_in_last_run(self) -> Usage:
        if growth := _growth_since(self._before):
            self._release_attributes()
            growth = _lasting_growth(self._test, self._before)
        self._before = _usage()
        return growth

    def _release_attributes(self) -> None:
        """Drop what the test stored on ``self``. That is no leak: the runner frees it later."""
        attributes = vars(self._test)
        for name in list(attributes):
            if not isinstance(attributes[name], str | bytes | int | float | None):
                del attributes[name]
        attributes.update(self._attributes)


def _usage() -> Usage:
    usage = {}
    for device_type in active_types():
        if device_type.is_initialized():
            device_type.release_workspaces()
            for device in device_type.devices():
                usage[device] = device_type.memory_allocated(device) or 0
    return usage


def _usage_without_garbage() -> Usage:
    """Collect garbage first. Otherwise the test could free it, which would cancel out a leak."""
    if any(_usage().values()):
        gc.collect()
    return _usage()


def _growth_since(before: Usage) -> Usage:
    changes = {device: size - before.get(device, 0) for device, size in _usage().items()}
    return {device: change for device, change in sorted(changes.items()) if change > 0}


def _lasting_growth(test: unittest.TestCase, before: Usage) -> Usage:
    """Return the growth that remains once everything that can be freed has been."""
    if _growth_since(before):
        gc.collect()
    if _growth_since(before):
        getattr(test, "before_cuda_memory_leak_check", lambda: None)()
        gc.collect()
    return _growth_since(before)


def _describe(growth: Usage) -> str:
    return " and ".join(f"{size} bytes on {device}" for device, size in growth.items())
