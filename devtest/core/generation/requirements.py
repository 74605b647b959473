"""What a test needs besides a device type: several devices, memory, time, or solitude."""

import dataclasses
import functools
import re
import unittest
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from devtest._base import settings
from devtest.core.calling import NEVER_INSTANTIATED
from devtest.core.generation.conditions import Skip
from devtest.core.marks import (
    Context,
    Decorator,
    Function,
    Mark,
    class_marks,
    device_type_of,
    each_test,
    factory,
    is_test,
    marks_of,
)
from devtest.devices.registry import device_types, type_of
from devtest.errors import UsageError

T = TypeVar("T")

_UNITS = {"kb": 2**10, "mb": 2**20, "gb": 2**30, "tb": 2**40}


def slowTest(fn: T) -> T:
    """Skip a test, or each test of a class, unless ``PYTORCH_TEST_WITH_SLOW=1``."""
    reason = f"test is slow; run with {settings.SLOW_KEY}=1 to enable test"
    decorated: Any = unittest.skipUnless(settings.flag(settings.SLOW_KEY), reason)(fn)  # type: ignore[type-var]
    decorated.slow_test = True
    return decorated  # type: ignore[no-any-return]


@factory
def slowTestIf(condition: object) -> Callable[[T], T]:
    """``slowTest``, if ``condition`` holds."""
    return slowTest if condition else lambda fn: fn


class Serial(Mark):
    """Says that a test must not run beside others. In a single process, none does."""

    works_on_any_function = is_read_by_runners = True

    def decorators(self, context: Context) -> Iterable[Decorator]:
        return [_flag_as_serial]


def _flag_as_serial(function: Function) -> Function:
    function.runs_alone = True  # type: ignore[attr-defined]
    return function


def is_serial(method: object, cls: type | None) -> bool:
    """Say whether a test must run alone. A generated one has had its marks resolved."""
    marks = (*marks_of(method), *(class_marks(cls) if cls else ()))
    return hasattr(method, "runs_alone") or any(isinstance(mark, Serial) for mark in marks)


def serialTest(condition: Any = True) -> Any:
    """Mark a test that must run alone. The parentheses are optional."""
    if is_test(condition):
        return Serial()(condition)
    return Serial() if condition else lambda test: test


@factory
def deviceCountAtLeast(num_required_devices: int) -> Mark:
    """Skip the test where its device type has fewer devices. It takes them all as ``devices``."""
    return _DeviceCount(num_required_devices)


@dataclasses.dataclass(frozen=True, eq=False)
class _DeviceCount(Skip):
    required: int

    def reason(self, device_type: str | None, test: object) -> str | None:
        if device_type not in device_types():
            raise UsageError(NEVER_INSTANTIATED)
        enough = len(device_types()[device_type].devices()) >= self.required
        return None if enough else f"fewer than {self.required} devices detected"


@factory
def largeTensorTest(
    size: int | str | Callable[..., int], device: str | None = None, inductor: bool = False
) -> Callable[[T], T]:
    """Skip the test unless ``device``, by default its own, has ``size`` bytes free when it starts.

    ``size`` may be a string such as ``"4GB"``, or a function of the test's arguments. ``inductor``
    is accepted for torch's sake: devtest does not compile tests.
    """
    needed = _parse_size(size) if isinstance(size, str) else size

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def guarded(test: unittest.TestCase, /, *args: Any, **kwargs: Any) -> Any:
            where = device or kwargs.get("device") or device_type_of(test, kwargs) or "cpu"
            _require_memory(
                str(where), needed(test, *args, **kwargs) if callable(needed) else needed
            )
            return function(test, *args, **kwargs)

        return guarded

    return each_test(decorate)


def _parse_size(size: str) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]b)\s*", size.lower())
    if found is None:
        raise UsageError(f'{size!r} is not a size.\nGive bytes, or a string such as "4GB".')
    return int(float(found[1]) * _UNITS[found[2]])


def _require_memory(device: str, needed: int) -> None:
    device_type = device_types().get(type_of(device))
    free = device_type.free_memory(device) if device_type else None
    if free is None:
        raise unittest.SkipTest(f"Cannot tell how much memory {device} has free")
    if free < needed:
        raise unittest.SkipTest(f"Insufficient {device} memory: {needed} bytes needed, {free} free")
