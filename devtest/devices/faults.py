"""Finding the test that left a device unusable.

A device fault, such as a device-side assert, is asynchronous, and makes every later call on the
device fail. So each device in use is synchronized after each test, and the first test after which
that raises is reported.
"""

import unittest

from devtest.devices.device_type import DeviceType
from devtest.devices.registry import active_types
from devtest.errors import DeviceFault

__tracebackhide__ = True

_culprits: dict[DeviceType, str] = {}
"""The name of the test or fixture that broke each unusable device type."""
_watched_classes: set[type] = set()


def detect_fault(culprit: str) -> DeviceFault | None:
    """Synchronize each device in use, and return an error naming ``culprit`` for a new fault."""
    for device_type in active_types():
        if device_type not in _culprits and (error := error_of(device_type)):
            _culprits[device_type] = culprit
            message = f"{culprit} left {device_type.name} unusable in this process: {error}"
            fault = DeviceFault(message)
            fault.__cause__ = error
            return fault
    return None


def watch_class(cls: type[unittest.TestCase]) -> None:
    """Check after ``tearDownClass`` too, so that its fault is not reported for the next test."""
    if active_types() and cls not in _watched_classes:
        _watched_classes.add(cls)
        cls.addClassCleanup(_check_class, cls)


def _check_class(cls: type[unittest.TestCase]) -> None:
    _watched_classes.discard(cls)
    if fault := detect_fault(f"{cls.__name__}.tearDownClass"):
        raise fault


def active_fault() -> str | None:
    """Return a message naming the test that left a device unusable, unless it has recovered."""
    for device_type, culprit in _culprits.copy().items():
        if error_of(device_type):
            return f"{culprit} left {device_type.name} unusable"
        del _culprits[device_type]
    return None


def error_of(device_type: DeviceType) -> Exception | None:
    """Wait for the work of a device type that is in use, and return the error if that fails."""
    try:
        if device_type.is_initialized():
            device_type.synchronize()
    except Exception as error:
        return error
    return None
