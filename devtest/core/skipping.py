"""Skips and expected failures that depend on a test's device. Each verb has one factory."""

import dataclasses
import functools
import inspect
import re
import types
import unittest
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from devtest._base import settings
from devtest._base.introspection import parameter_names
from devtest.core.invoke import NEVER_INSTANTIATED, bypass_xfail, usage_error
from devtest.core.marks import (
    Decorator,
    Function,
    Mark,
    MarkContext,
    NeedsDevice,
    class_marks,
    copy_function,
    decorator_factory,
    device_type_of,
    each_test,
    is_test,
    marks_of,
)
from devtest.devices.registry import PRIVATEUSE1, also_runs, canonical_name, device_types, type_of
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

T = TypeVar("T")
Names = str | Iterable[str]

_NATIVE = ("cpu", "cuda", "xpu", "meta", "mps", "mtia")
NATIVE_DEVICES = (*_NATIVE, canonical_name(PRIVATEUSE1, ""))


class _Devices:
    """Some device types. A vendor's back end may get its name after a decorator has run."""

    def __init__(self, names: Names, source: str) -> None:
        listed = [names] if isinstance(names, str) else list(names)
        self._vendors = PRIVATEUSE1 in listed
        self._names = [canonical_name(name, source) for name in listed if name != PRIVATEUSE1]

    def names(self) -> list[str]:
        return [*self._names, canonical_name(PRIVATEUSE1, "")] if self._vendors else self._names

    def include(self, device_type: str | None) -> bool:
        return _required(device_type) in self.names()


def _required(device_type: str | None) -> str:
    if device_type is None:
        raise NeedsDevice(
            "has a decorator that depends on the device, but it has no device.\nCall "
            "instantiate_device_type_tests(TheClass, globals()), set `device_type` on the class, "
            "or give the test a `device` argument."
        )
    return device_type


class OutcomeMark(Mark):
    """A skip or an expected failure."""


class DeviceSkip(OutcomeMark):
    """A skip that depends on the device.

    On a function it is a wrapper as well as a mark. The mark skips a test before its ``setUp``.
    The wrapper skips where no mark is read: in a call through ``super()``, in a helper, in a
    pytest function, and in a plain unittest class.
    """

    works_on_any_function = True
    is_decided_when_run = False

    def reason(self, device_type: str | None, test: object) -> str | None:
        """Return why ``test`` is skipped on this device type, or None if it is not."""
        raise NotImplementedError

    def __call__(self, target: T) -> T:
        if isinstance(target, types.FunctionType):
            return super().__call__(self._guarded(target))  # type: ignore[return-value]
        return super().__call__(target)

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        if self.is_decided_when_run:
            return [self._guarded]
        reason = self.reason(context.device_type, None)
        return [] if reason is None else [unittest.skip(reason)]

    def _guarded(self, function: Function) -> Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            self._check(function, args, kwargs)
            return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            self._check(function, args, kwargs)
            return await function(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(function)
        return functools.update_wrapper(awaited if is_async else guarded, function)

    def _check(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():  # It cannot trace this. The mark still skips.
            return
        test = args[0] if args else None
        device_type = device_type_of(test, kwargs) or device_type_of(
            None, dict(zip(parameter_names(function), args, strict=False))
        )
        try:
            reason = self.reason(device_type, test)
        except UsageError as error:
            raise bypass_xfail(test, usage_error(function, str(error))) from None
        if reason is not None:
            raise unittest.SkipTest(reason)


class _Only(DeviceSkip):
    def __init__(self, devices: _Devices) -> None:
        self._devices = devices

    def reason(self, device_type: str | None, test: object) -> str | None:
        names, device_type = self._devices.names(), _required(device_type)
        if device_type in names or not set(also_runs(device_type)).isdisjoint(names):
            return None
        return f"Only runs on {', '.join(names)}"


class _SkipIf(DeviceSkip):
    def __init__(self, condition: object, reason: str, devices: _Devices | None) -> None:
        self._condition, self._reason, self._devices = condition, reason, devices
        self.is_decided_when_run = isinstance(condition, str) or callable(condition)

    def reason(self, device_type: str | None, test: object) -> str | None:
        if self._devices and not self._devices.include(device_type):
            return None
        condition = self._condition
        if self.is_decided_when_run:
            condition = condition() if callable(condition) else getattr(test, str(condition), True)
        return str(self._reason) if condition else None


class _SkipOnMps(DeviceSkip):
    """A test with no device of its own is taken to use MPS wherever there is one."""

    def reason(self, device_type: str | None, test: object) -> str | None:
        is_on_mps = device_type == "mps" if device_type else device_types()["mps"].is_available()
        return "Marked as skipped for MPS" if is_on_mps else None


class _ExpectedFailure(OutcomeMark):
    def __init__(self, devices: _Devices | None, dtype: torch.dtype | None) -> None:
        self._devices, self._dtype = devices, dtype

    def __call__(self, target: T) -> T:
        # In `test_b = expectedFailureCPU(Base.test_a)`, the test of Base must stay as it is.
        return super().__call__(copy_function(target) if _is_a_method_already(target) else target)  # type: ignore[arg-type, return-value]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        on_device = self._devices is None or self._devices.include(context.device_type)
        applies = on_device and self._dtype in (None, context.arguments.get("dtype"))
        return [unittest.expectedFailure] if applies else []


def _is_a_method_already(target: Any) -> bool:
    class_name, _, name = getattr(target, "__qualname__", "").rpartition(".")
    owner = getattr(inspect.unwrap(target), "__globals__", {}).get(class_name)
    return isinstance(owner, type) and getattr(owner, name, None) is target


@decorator_factory
def onlyOn(device_type: Names) -> Mark:
    """Skip the test on every device type but these."""
    return _Only(_Devices(device_type, "it"))


@decorator_factory
def skipIf(dep: object, reason: str, device_type: Names | None = None) -> Mark:
    """Skip the test, on ``device_type`` or else everywhere, if ``dep`` holds.

    ``dep`` is a truth value, or is settled only when the test runs: a callable, or the name of an
    attribute of the test case.
    """
    return _SkipIf(dep, reason, None if device_type is None else _Devices(device_type, "it"))


def expectedFailure(device_type: Any, dtype: torch.dtype | None = None) -> Any:
    """Expect the test to fail on ``device_type`` (None is every one), perhaps for one dtype only.

    A pass is then a failure, and a skip stays a skip. Bare, it is ``unittest.expectedFailure``.
    """
    if callable(device_type):
        return unittest.expectedFailure(device_type)
    devices = None if device_type is None else _Devices(device_type, "@expectedFailure")
    return _ExpectedFailure(devices, dtype)


def _skip_if(name: str, devices: Names) -> Callable[[object, str], Mark]:
    def on_device(dep: object, reason: str) -> Mark:
        return skipIf(dep, reason, devices)

    on_device.__name__ = on_device.__qualname__ = f"skip{name}If"
    on_device.__doc__ = f"``skipIf`` for {name} alone."
    return decorator_factory(on_device)


def _verbs(name: str) -> tuple[Mark, Mark, Callable[[object, str], Mark], Mark]:
    device = name.lower()
    skip = skipIf(True, f"Marked as skipped for {name}", device)
    return onlyOn(device), skip, _skip_if(name, device), expectedFailure(device)


onlyCPU, skipCPU, skipCPUIf, expectedFailureCPU = _verbs("CPU")
onlyCUDA, skipCUDA, skipCUDAIf, expectedFailureCUDA = _verbs("CUDA")
onlyMPS, skipMPS, skipMPSIf, expectedFailureMPS = _verbs("MPS")
onlyXPU, skipXPU, skipXPUIf, expectedFailureXPU = _verbs("XPU")
onlyXLA, skipXLA, skipXLAIf, expectedFailureXLA = _verbs("XLA")
onlyHPU, skipHPU, skipHPUIf, expectedFailureHPU = _verbs("HPU")
onlyMeta, skipMeta, skipMetaIf, expectedFailureMeta = _verbs("Meta")
onlyLazy, skipLazy, skipLazyIf, expectedFailureLazy = _verbs("Lazy")
onlyPRIVATEUSE1, skipPRIVATEUSE1, skipPRIVATEUSE1If, expectedFailurePRIVATEUSE1 = _verbs(
    "PRIVATEUSE1"
)

skipGPUIf = _skip_if("GPU", ("cuda", "mps", "xpu", "mtia"))
onlyOnCPUAndCUDA = onlyOn(("cpu", "cuda"))
onlyCUDAAndPRIVATEUSE1 = onlyOn(("cuda", PRIVATEUSE1))
onlyAccelerator = skipIf(True, "Only runs on an accelerator", ("cpu", "meta"))


@decorator_factory
def onlyNativeDeviceTypesAnd(devices: Iterable[str] | None = None) -> Mark:
    """Skip the test on device types that are neither torch's own nor among ``devices``."""
    return onlyOn([*_NATIVE, PRIVATEUSE1, *(devices or ())])


onlyNativeDeviceTypes = onlyNativeDeviceTypesAnd()
skipIfMPS = _SkipOnMps()


T = TypeVar("T")

_UNITS = {"kb": 2**10, "mb": 2**20, "gb": 2**30, "tb": 2**40}


def slowTest(fn: T) -> T:
    """Skip a test, or each test of a class, unless ``PYTORCH_TEST_WITH_SLOW=1``."""
    reason = f"test is slow; run with {settings.SLOW_KEY}=1 to enable test"
    decorated: Any = unittest.skipUnless(settings.flag(settings.SLOW_KEY), reason)(fn)  # type: ignore[type-var]
    decorated.slow_test = True
    return decorated  # type: ignore[no-any-return]


@decorator_factory
def slowTestIf(condition: object) -> Callable[[T], T]:
    """``slowTest``, if ``condition`` holds."""
    return slowTest if condition else lambda fn: fn


class Serial(Mark):
    """Says that a test must not run beside others. In a single process, none does."""

    works_on_any_function = is_read_by_runners = True

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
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


@decorator_factory
def deviceCountAtLeast(num_required_devices: int) -> Mark:
    """Skip the test where its device type has fewer devices. It takes them all as ``devices``."""
    return _DeviceCount(num_required_devices)


@dataclasses.dataclass(frozen=True, eq=False)
class _DeviceCount(DeviceSkip):
    required: int

    def reason(self, device_type: str | None, test: object) -> str | None:
        if device_type not in device_types():
            raise UsageError(NEVER_INSTANTIATED)
        enough = len(device_types()[device_type].devices()) >= self.required
        return None if enough else f"fewer than {self.required} devices detected"


@decorator_factory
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
