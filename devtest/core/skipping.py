"""Decorators that decide whether a test runs: skips, expected failures, and what it requires.

``onlyCPU``, ``skipCUDAIf``, ``expectedFailureMPS`` and the like all come from ``_decorators_for``.
"""

import dataclasses
import functools
import inspect
import re
import unittest
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from devtest._base import settings
from devtest._base.introspection import parameter_names
from devtest._compat.torch_state import privateuse1_name
from devtest.core import marks
from devtest.core.invoke import NEVER_INSTANTIATED, raise_usage_error
from devtest.core.marks import Decorate, Decorator, Function, Mark, MarkContext, NeedsDevice
from devtest.devices.registry import (
    PRIVATEUSE1,
    also_runs,
    canonical_name,
    device_types,
    is_shared,
    type_of,
)
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

T = TypeVar("T")
Names = str | Iterable[str]

_NATIVE = ("cpu", "cuda", "xpu", "meta", "mps", "mtia")
NATIVE_DEVICES = (*_NATIVE, privateuse1_name())

_BYTES_PER_UNIT = {"kb": 2**10, "mb": 2**20, "gb": 2**30, "tb": 2**40}


class _DeviceTypeSet:
    """A set of device types. It resolves PrivateUse1 late, as a back end may yet rename that."""

    def __init__(self, names: Names, source: str) -> None:
        listed = [names] if isinstance(names, str) else list(names)
        self._names = [canonical_name(name, source) for name in listed if name != PRIVATEUSE1]
        self._has_privateuse1 = PRIVATEUSE1 in listed

    def names(self) -> list[str]:
        return [*self._names, privateuse1_name()] if self._has_privateuse1 else self._names

    def __contains__(self, device_type: str | None) -> bool:
        if device_type is None:
            raise NeedsDevice(
                "has a decorator that depends on the device, but it has no device.\nCall "
                "instantiate_device_type_tests(TheClass, globals()), set `device_type` on the "
                "class, or give the test a `device` argument."
            )
        return device_type in self.names()


class OutcomeMark(Mark):
    """A skip or an expected failure."""


@dataclasses.dataclass(eq=False)
class DeviceSkip(OutcomeMark):
    """A skip that depends on the device.

    It both marks a function and wraps it. The mark skips a test before its ``setUp``. The wrapper
    skips where marks are not resolved: in a call through ``super()``, in a helper, in a pytest
    function, and in a plain unittest class.
    """

    reason: Callable[[str | None, object], str | None]
    """Takes the device type and the test case or its class. Returns why to skip, or None to run."""
    is_decided_when_run: bool = False

    works_on_any_function = True

    def __call__(self, target: Any) -> Any:
        return super().__call__(self._wrap(target) if inspect.isfunction(target) else target)

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        if self.is_decided_when_run:
            return [self._wrap]
        reason = self.reason(context.device_type, context.test_class)
        return [] if reason is None else [unittest.skip(reason)]

    def _wrap(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._check(function, args, kwargs)
            return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            self._check(function, args, kwargs)
            return await function(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(function)
        return functools.update_wrapper(call_async if is_async else call, function)

    def _check(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace this. The mark still skips.
            return
        test = args[0] if args else None
        device_type = marks.device_type_of(test, kwargs)
        if not device_type:
            positional = dict(zip(parameter_names(function), args, strict=False))
            device_type = marks.device_type_of(None, positional)
        try:
            reason = self.reason(device_type, test)
        except UsageError as error:
            raise_usage_error(test, function, str(error))
        if reason is not None:
            raise unittest.SkipTest(reason)


class _ExpectedFailure(Decorate, OutcomeMark):
    def __call__(self, target: Any) -> Any:
        # In `test_b = expectedFailureCPU(Base.test_a)`, the test of Base must stay as it is.
        if _belongs_to_a_class(target):
            target = marks.copy_function(target)
        return super().__call__(target)


def _belongs_to_a_class(target: Any) -> bool:
    class_name, _, name = getattr(target, "__qualname__", "").rpartition(".")
    owner = getattr(inspect.unwrap(target), "__globals__", {}).get(class_name)
    return isinstance(owner, type) and getattr(owner, name, None) is target


@marks.decorator_factory
def onlyOn(device_type: Names) -> Mark:
    """Skip the test on every device type but the given ones.

    Args:
        device_type: A name such as ``"cuda"``, or several names.
    """
    devices = _DeviceTypeSet(device_type, "it")

    def reason(device: str | None, test: object) -> str | None:
        if device in devices or set(also_runs(str(device))).intersection(devices.names()):
            return None
        if getattr(test, "bypass_device_restrictions", False):
            return None
        return f"Only runs on {', '.join(devices.names())}"

    return DeviceSkip(reason)


@marks.decorator_factory
def skipIf(dep: object, reason: str, device_type: Names | None = None) -> Mark:
    """Skip the test if a condition is true.

    Args:
        dep: The condition. It may be a callable, or the name of an attribute of the test case.
            Those are evaluated when the test runs, after ``setUp``.
        reason: The reason that is reported for the skip.
        device_type: The device type, or types, on which to skip. By default, all.
    """
    devices = None if device_type is None else _DeviceTypeSet(device_type, "it")

    def reason_on(device: str | None, test: object) -> str | None:
        if devices and device not in devices:
            return None
        condition = dep() if callable(dep) else dep
        if isinstance(dep, str):
            condition = getattr(test, dep, True)
        return str(reason) if condition else None

    return DeviceSkip(reason_on, is_decided_when_run=isinstance(dep, str) or callable(dep))


def expectedFailure(device_type: Any, dtype: torch.dtype | None = None) -> Any:
    """Expect the test to fail. A pass is then reported as a failure, and a skip stays a skip.

    Without parentheses, this is ``unittest.expectedFailure``.

    Args:
        device_type: The device type, or types, on which the test fails. None means all.
        dtype: The dtype for which it fails. By default, all.
    """
    if callable(device_type):
        return unittest.expectedFailure(device_type)
    devices = None if device_type is None else _DeviceTypeSet(device_type, "@expectedFailure")

    def applies(context: MarkContext) -> bool:
        on_device = devices is None or context.device_type in devices
        return on_device and dtype in (None, context.arguments.get("dtype"))

    return _ExpectedFailure(unittest.expectedFailure, applies)


def _documented(mark: Mark, docstring: str) -> Mark:
    mark.__doc__ = docstring
    return mark


def _skip_if_for(name: str, devices: Names) -> Callable[[object, str], Mark]:
    def skip_if(dep: object, reason: str) -> Mark:
        return skipIf(dep, reason, devices)

    skip_if.__name__ = skip_if.__qualname__ = f"skip{name}If"
    skip_if.__doc__ = f"""Skip the test on {name} devices if a condition is true.

    Args:
        dep: The condition, in any of the forms that ``skipIf`` takes.
        reason: The reason that is reported for the skip.
    """
    return marks.decorator_factory(skip_if)


def _decorators_for(name: str) -> tuple[Mark, Mark, Callable[[object, str], Mark], Mark]:
    """Return ``onlyX``, ``skipX``, ``skipXIf`` and ``expectedFailureX`` for one device type."""
    device = name.lower()
    skip = skipIf(True, f"Marked as skipped for {name}", device)
    return (
        _documented(onlyOn(device), f"Skip the test on every device type but {name}."),
        _documented(skip, f"Skip the test on {name}."),
        _skip_if_for(name, device),
        _documented(expectedFailure(device), f"Expect the test to fail on {name}."),
    )


onlyCPU, skipCPU, skipCPUIf, expectedFailureCPU = _decorators_for("CPU")
onlyCUDA, skipCUDA, skipCUDAIf, expectedFailureCUDA = _decorators_for("CUDA")
onlyMPS, skipMPS, skipMPSIf, expectedFailureMPS = _decorators_for("MPS")
onlyXPU, skipXPU, skipXPUIf, expectedFailureXPU = _decorators_for("XPU")
onlyXLA, skipXLA, skipXLAIf, expectedFailureXLA = _decorators_for("XLA")
onlyHPU, skipHPU, skipHPUIf, expectedFailureHPU = _decorators_for("HPU")
onlyMeta, skipMeta, skipMetaIf, expectedFailureMeta = _decorators_for("Meta")
onlyLazy, skipLazy, skipLazyIf, expectedFailureLazy = _decorators_for("Lazy")
onlyPRIVATEUSE1, skipPRIVATEUSE1, skipPRIVATEUSE1If, expectedFailurePRIVATEUSE1 = _decorators_for(
    "PRIVATEUSE1"
)

skipGPUIf = _skip_if_for("GPU", ("cuda", "mps", "xpu", "mtia"))
onlyOnCPUAndCUDA = _documented(onlyOn(("cpu", "cuda")), "Run the test only on CPU and CUDA.")
onlyCUDAAndPRIVATEUSE1 = _documented(
    onlyOn(("cuda", PRIVATEUSE1)), "Run the test only on CUDA and on a PrivateUse1 back end."
)
onlyAccelerator = _documented(
    skipIf(True, "Only runs on an accelerator", ("cpu", "meta")), "Skip the test on CPU and meta."
)


@marks.decorator_factory
def onlyNativeDeviceTypesAnd(devices: Iterable[str] | None = None) -> Mark:
    """Run the test only on the device types in ``NATIVE_DEVICES``, and on some others.

    Args:
        devices: The names of the other device types.
    """
    return onlyOn([*_NATIVE, PRIVATEUSE1, *(devices or ())])


onlyNativeDeviceTypes = _documented(
    onlyNativeDeviceTypesAnd(), "Run the test only on the device types in ``NATIVE_DEVICES``."
)


def _reason_on_mps(device: str | None, test: object) -> str | None:
    is_on_mps = device == "mps" if device else device_types()["mps"].is_available()
    return "Marked as skipped for MPS" if is_on_mps else None


skipIfMPS = _documented(
    DeviceSkip(_reason_on_mps), "Skip the test on MPS, or if it has no device and MPS is available."
)


def slowTest(fn: T) -> T:
    """Skip the test unless ``PYTORCH_TEST_WITH_SLOW=1`` is set.

    Args:
        fn: A test, or a class whose tests are all slow.
    """
    reason = f"test is slow; run with {settings.SLOW_KEY}=1 to enable test"
    decorated: Any = unittest.skipUnless(settings.env_flag(settings.SLOW_KEY), reason)(fn)  # type: ignore[type-var]
    decorated.slow_test = True
    return decorated  # type: ignore[no-any-return]


@marks.decorator_factory
def slowTestIf(condition: object) -> Callable[[T], T]:
    """Apply ``slowTest`` if a condition is true.

    Args:
        condition: Whether the test is slow.
    """
    return slowTest if condition else lambda fn: fn


class _Serial(Decorate):
    """Says that no other test may run at the same time. It matters only with several workers."""

    works_on_any_function = is_read_by_runners = True


def _flag_as_serial(function: Function) -> Function:
    function.runs_alone = True  # type: ignore[attr-defined]
    return function


def is_serial(method: object, cls: type | None) -> bool:
    """Return whether a test must run alone. A generated test has a flag in place of the mark.

    Besides a ``@serialTest``, that is a large or multi-rank test on a real accelerator.
    """
    found = (*marks.marks_of(method), *(marks.class_marks(cls) if cls else ()))
    if hasattr(method, "runs_alone") or any(isinstance(mark, _Serial) for mark in found):
        return True
    if any(mark.name == "serial" for mark in getattr(method, "pytestmark", ())):  # From torch's.
        return True
    if getattr(cls, "_starts_ranks", False):
        return is_shared(marks.device_type_of(cls, {}))
    devices = getattr(method, "large_on_devices", ())
    return any(is_shared(each or marks.device_type_of(cls, {}) or "cpu") for each in devices)


def serialTest(condition: Any = True) -> Any:
    """Run the test while no other worker runs one. The parentheses are optional.

    Args:
        condition: Whether the test must run alone.
    """
    if marks.is_test(condition):
        return serialTest()(condition)
    return _Serial(_flag_as_serial) if condition else lambda test: test


@marks.decorator_factory
def deviceCountAtLeast(num_required_devices: int) -> Mark:
    """Skip the test where its device type has too few devices.

    The test can take a ``devices`` argument, which lists them all.

    Args:
        num_required_devices: How many devices the test needs.
    """

    def reason(device: str | None, test: object) -> str | None:
        if device not in device_types():
            raise UsageError(NEVER_INSTANTIATED)
        enough = len(device_types()[device].devices()) >= num_required_devices
        return None if enough else f"fewer than {num_required_devices} devices detected"

    return DeviceSkip(reason)


@marks.decorator_factory
def largeTensorTest(
    size: int | str | Callable[..., int], device: str | None = None, inductor: bool = False
) -> Callable[[T], T]:
    """Skip the test unless a device has enough free memory when the test starts.

    On a real accelerator, the test runs while no other worker runs one.

    Args:
        size: The memory needed: a number of bytes, a string such as ``"4GB"``, or a function that
            takes the test's arguments and returns bytes.
        device: The device to check. By default, the test's own, or else the CPU.
        inductor: Ignored. It is accepted for compatibility with torch's framework.
    """
    needed = _parse_size(size) if isinstance(size, str) else size

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def guarded(test: unittest.TestCase, /, *args: Any, **kwargs: Any) -> Any:
            where = str(device or kwargs.get("device") or marks.device_type_of(test, {}) or "cpu")
            _require_memory(where, needed(test, *args, **kwargs) if callable(needed) else needed)
            return function(test, *args, **kwargs)

        others = getattr(function, "large_on_devices", ())
        vars(guarded).update(large_on_devices=(*others, device and type_of(device)))
        return guarded

    return marks.each_test(decorate)


def _parse_size(size: str) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]b)\s*", size.lower())
    if found is None:
        raise UsageError(f'{size!r} is not a size.\nGive bytes, or a string such as "4GB".')
    return int(float(found[1]) * _BYTES_PER_UNIT[found[2]])


def _require_memory(device: str, needed: int) -> None:
    device_type = device_types().get(type_of(device))
    free = device_type.free_memory(device) if device_type else None
    if free is None:
        raise unittest.SkipTest(f"Cannot tell how much memory {device} has free")
    if free < needed:
        raise unittest.SkipTest(f"Insufficient {device} memory: {needed} bytes needed, {free} free")
