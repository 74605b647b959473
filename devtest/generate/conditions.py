"""Skips and expected failures that depend on a test's device. Each verb has one factory."""

import functools
import unittest
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from devtest.case.marks import (
    Context,
    Decorate,
    Decorator,
    Function,
    Mark,
    NeedsDevice,
    copy_of,
    factory,
)
from devtest.devices.expected import also_runs
from devtest.devices.registry import PRIVATEUSE1, canonical_name, device_types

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
        return self._names + [canonical_name(PRIVATEUSE1, "")] * self._vendors

    def hold(self, context: Context) -> bool:
        return _device_type(context) in self.names()


def _device_type(context: Context) -> str:
    if context.device_type is None:
        raise NeedsDevice(
            "has a decorator that depends on the device, but it has no device.\nCall "
            "instantiate_device_type_tests(TheClass, globals()), or set `device_type` on the class."
        )
    return context.device_type


class Condition(Mark):
    """A skip or an expected failure."""

    def __call__(self, target: T) -> T:
        # In `test_b = onlyCUDA(Base.test_a)`, the test of Base must stay as it is.
        return super().__call__(copy_of(target) if _is_a_method_already(target) else target)  # type: ignore[arg-type, return-value]


def _is_a_method_already(target: Any) -> bool:
    class_name, _, name = getattr(target, "__qualname__", "").rpartition(".")
    owner = getattr(target, "__globals__", {}).get(class_name)
    return isinstance(owner, type) and getattr(owner, name, None) is target


class _Only(Condition):
    def __init__(self, devices: _Devices) -> None:
        self._devices = devices

    def decorators(self, context: Context) -> Iterable[Decorator]:
        if self._devices.hold(context):
            return []
        if not set(also_runs(_device_type(context))).isdisjoint(self._devices.names()):
            return []
        return [unittest.skip(f"Only runs on {', '.join(self._devices.names())}")]


class _SkipIf(Condition):
    def __init__(self, condition: object, reason: str, devices: _Devices | None) -> None:
        self._condition, self._reason, self._devices = condition, reason, devices

    def decorators(self, context: Context) -> Iterable[Decorator]:
        if self._devices and not self._devices.hold(context):
            return []
        if isinstance(self._condition, str) or callable(self._condition):
            return [self._decide_when_run]
        return [unittest.skip(self._reason)] if self._condition else []

    def _decide_when_run(self, function: Function) -> Function:
        condition: Any = self._condition

        @functools.wraps(function)
        def guarded(test: unittest.TestCase, /, *args: Any, **kwargs: Any) -> Any:
            if condition() if callable(condition) else getattr(test, condition, True):
                raise unittest.SkipTest(self._reason)
            return function(test, *args, **kwargs)

        return guarded


class _ExpectedFailure(Condition):
    def __init__(self, devices: _Devices | None, dtype: torch.dtype | None) -> None:
        self._devices, self._dtype = devices, dtype

    def decorators(self, context: Context) -> Iterable[Decorator]:
        on_device = self._devices is None or self._devices.hold(context)
        applies = on_device and self._dtype in (None, context.arguments.get("dtype"))
        return [unittest.expectedFailure] if applies else []


@factory
def onlyOn(device_type: Names) -> Mark:
    """Skip the test on every device type but these."""
    return _Only(_Devices(device_type, "it"))


@factory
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
    return factory(on_device)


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


@factory
def onlyNativeDeviceTypesAnd(devices: Iterable[str] | None = None) -> Mark:
    """Skip the test on device types that are neither torch's own nor among ``devices``."""
    return onlyOn([*_NATIVE, PRIVATEUSE1, *(devices or ())])


onlyNativeDeviceTypes = onlyNativeDeviceTypesAnd()


def _is_on_mps(context: Context) -> bool:
    """A test with no device of its own is taken to use MPS wherever there is one."""
    if context.device_type is None:
        return device_types()["mps"].is_available()
    return context.device_type == "mps"


skipIfMPS = Decorate(unittest.skip("Marked as skipped for MPS"), _is_on_mps)
