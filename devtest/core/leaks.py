"""Finding the test that leaks device memory.

Memory that stays behind once is a cache. So a test that seems to leak is run again, and fails only
if it leaks each time.
"""

import functools
import gc
import sys
import unittest
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from devtest._base import settings
from devtest.devices.registry import active_types

__unittest = __tracebackhide__ = True

Usage = dict[str, int]
"""Bytes by device."""
Repeat = Callable[[], str | None]
"""Runs the test once more, unreported. It returns what went wrong, or None if the test passed."""

_REPEATS = 2


class MemoryLeak(AssertionError, RuntimeError):
    """Device memory was left allocated. torch's framework raises a ``RuntimeError`` for it."""


class LeakAssertions(unittest.TestCase):
    _do_cuda_memory_leak_check = True
    """Whether ``PYTORCH_TEST_CUDA_MEM_LEAK_CHECK`` covers the tests of this class."""

    def assertLeaksNoCudaTensors(self, name: str | None = None) -> AbstractContextManager[None]:
        """Fail if the block leaves memory allocated, on any device that counts it."""
        return CudaMemoryLeakCheck(self, name)

    def wrap_with_cuda_memory_check(self, method: Callable[..., Any]) -> Callable[..., None]:
        """Return ``method``, run inside ``assertLeaksNoCudaTensors``."""

        @functools.wraps(method)
        def checked(*args: Any, **kwargs: Any) -> None:
            with self.assertLeaksNoCudaTensors():
                method(*args, **kwargs)

        return checked

    def before_cuda_memory_leak_check(self) -> None:
        """Runs when memory has grown, before that is held against the test. Empty caches here."""
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()


class CudaMemoryLeakCheck:
    """``testcase.assertLeaksNoCudaTensors(name)``, for any ``unittest.TestCase``."""

    is_muted: ClassVar[bool] = False

    def __init__(self, testcase: unittest.TestCase, name: str | None = None) -> None:
        self.testcase, self.name = testcase, name or testcase.id()

    def __enter__(self) -> None:
        self._before = _settled_usage()

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if not (kind or self.is_muted) and (growth := _growth(self.testcase, self._before)):
            raise MemoryLeak(f"{self.name} leaked {_worded(growth)}.")


def is_only_a_cache(repeat: Repeat) -> bool:
    """Say whether a test that failed in a leak assertion passes once it has filled its caches."""
    CudaMemoryLeakCheck.is_muted = True  # Otherwise one block would keep the next from its cache.
    try:
        repeat()
    finally:
        CudaMemoryLeakCheck.is_muted = False
    return repeat() is None


@functools.lru_cache(maxsize=1)
def _is_on_for(cls: type) -> bool:
    """Read the variable once for each class, since that takes as long as a small comparison."""
    return settings.flag(settings.LEAK_CHECK_KEY)


class Watch:
    """The leak check around one whole test, from before ``setUp`` to after its last cleanup."""

    _last_clean: ClassVar[tuple[type, Usage] | None] = None

    def __init__(self, test: unittest.TestCase) -> None:
        self._test, self._attributes = test, vars(test).copy()
        # Collecting garbage takes far longer than most tests, and the last test left none.
        usage = _usage()
        self._before = usage if Watch._last_clean == (type(test), usage) else _settled_usage()
        Watch._last_clean = None

    @staticmethod
    def of(test: unittest.TestCase) -> "Watch | None":
        """Start a watch, if the check is on and the test is not exempt."""
        cls: type = type(test)
        if not _is_on_for(cls):
            return None
        holders = (test, getattr(test, test._testMethodName))
        is_covered = all(getattr(each, "_do_cuda_memory_leak_check", True) for each in holders)
        return Watch(test) if is_covered else None

    def verdict(self, repeat: Repeat) -> MemoryLeak | None:
        """Judge a test that has passed."""
        growth = self._new_growth()
        for _ in range(_REPEATS):
            if not growth:
                break
            if trouble := repeat():
                return MemoryLeak(
                    f"{self._test.id()} left {_worded(growth)}. To tell a leak from a cache it was "
                    f"run again, but then it did not pass:\n{trouble}\n"
                    "If that memory is meant to stay, add @skipCUDAMemoryLeakCheckIf(True)."
                )
            growth = self._new_growth()
        if growth:
            return MemoryLeak(
                f"{self._test.id()} leaked {_worded(growth)}. "
                f"It is no cache, since memory grew in each of {_REPEATS + 1} runs."
            )
        Watch._last_clean = (type(self._test), self._before)
        return None

    def _new_growth(self) -> Usage:
        growth = _grown_since(self._before)
        if growth:
            self._release_attributes()
            growth = _growth(self._test, self._before)
        self._before = _usage()
        return growth

    def _release_attributes(self) -> None:
        """What a test keeps on ``self`` goes with the instance, which the runner still holds."""
        attributes = vars(self._test)
        for name in [name for name, value in attributes.items() if _may_hold_memory(value)]:
            del attributes[name]
        attributes.update(self._attributes)


def _may_hold_memory(value: object) -> bool:
    return not isinstance(value, str | bytes | int | float | None)


def _usage() -> Usage:
    usage = {}
    for device_type in active_types():
        if device_type.is_initialized():
            device_type.release_workspaces()
            for device in device_type.devices():
                usage[device] = device_type.memory_allocated(device) or 0
    return usage


def _settled_usage() -> Usage:
    """Garbage that is freed during the test would hide a leak of the same size."""
    if any(_usage().values()):
        gc.collect()
    return _usage()


def _grown_since(before: Usage) -> Usage:
    changes = {device: size - before.get(device, 0) for device, size in _usage().items()}
    return {device: change for device, change in sorted(changes.items()) if change > 0}


def _growth(test: unittest.TestCase, before: Usage) -> Usage:
    """Return the growth that remains once everything that can be freed has been."""
    if _grown_since(before):
        gc.collect()
    if _grown_since(before):
        getattr(test, "before_cuda_memory_leak_check", lambda: None)()
        gc.collect()
    return _grown_since(before)


def _worded(growth: Usage) -> str:
    return " and ".join(f"{size} bytes on {device}" for device, size in growth.items())
