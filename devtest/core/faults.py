"""Finding the test that poisoned a device."""

import unittest

from devtest.devices.device_type import DeviceType
from devtest.devices.registry import active_types
from devtest.errors import DeviceFault

_culprits: dict[DeviceType, str] = {}
_watched: set[type] = set()


def detect_fault(culprit: str) -> DeviceFault | None:
    """Synchronize each device in use, and blame ``culprit`` for a fault not seen before."""
    for device_type in active_types():
        if device_type not in _culprits and (error := _error_of(device_type)):
            _culprits[device_type] = culprit
            fault = DeviceFault(
                f"{culprit} left {device_type.name} unusable in this process: {error}"
            )
            fault.__cause__ = error
            return fault
    return None


def watch_class(cls: type[unittest.TestCase]) -> None:
    """Check once more after ``tearDownClass``, whose fault the next test must not be blamed for."""
    if active_types() and cls not in _watched:
        _watched.add(cls)
        cls.addClassCleanup(_check_class, cls)


def _check_class(cls: type[unittest.TestCase]) -> None:
    _watched.discard(cls)
    if fault := detect_fault(f"{cls.__name__}.tearDownClass"):
        raise fault


def active_fault() -> str | None:
    """Say which earlier test poisoned a device, if that device has not recovered."""
    for device_type, culprit in list(_culprits.items()) if _culprits else ():
        if _error_of(device_type):
            return f"{culprit} left {device_type.name} unusable"
        del _culprits[device_type]
    return None


def _error_of(device_type: DeviceType) -> Exception | None:
    try:
        if device_type.is_initialized():
            device_type.synchronize()
    except Exception as error:
        return error
    return None
