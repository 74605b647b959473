"""Applying ``also_runs`` to the decorators and the operators of torch's framework."""

import functools
from collections.abc import Callable
from typing import Any

from devtest._compat import torch_framework
from devtest._compat.torch_state import privateuse1_name
from devtest.core.marks import Function
from devtest.devices import registry
from devtest.torch_suites import Adaptation

__unittest = __tracebackhide__ = True


def resolved(name: str) -> str:
    """Return the back end's own name for ``"privateuse1"``, and any other name as it is."""
    return privateuse1_name() if name in (registry.PRIVATEUSE1, "privateuseone") else name


def adapt_decorators(module: Any, adaptation: Adaptation) -> None:
    """Adapt ``onlyCUDA``, ``dtypesIfCUDA`` and their kin, which are in ``module``."""

    def only_on(original: Callable[..., Function], decorator: Any, function: Function) -> Function:
        return _lifted(original(decorator, function), function, decorator)

    def only_cuda_and_privateuse1(original: Callable[..., Function], fn: Function) -> Function:
        return _lifted(original(fn), fn, module.onlyOn(["cuda", privateuse1_name()]))

    adaptation.wrap(module.onlyOn, "__call__", only_on)
    adaptation.wrap(module, "onlyCUDAAndPRIVATEUSE1", only_cuda_and_privateuse1)
    adaptation.wrap(module.DeviceTypeTestBase, torch_framework.DTYPES_METHOD, _dtypes_of_template)
    native = set(module.NATIVE_DEVICES)
    added = [name for name in adaptation.devices if native.intersection(registry.also_runs(name))]
    adaptation.set(module, "NATIVE_DEVICES", (*module.NATIVE_DEVICES, *added))


def _lifted(restricted: Function, function: Function, decorator: Any) -> Function:
    """Return a test that ignores an ``onlyOn`` on a type that also runs one of its types.

    As in torch, the decorator is in the result's closure, where Intel's patches look for it.
    """

    @functools.wraps(function)
    def test(self: Any, *args: Any, **kwargs: Any) -> Any:
        others = registry.also_runs(resolved(getattr(self, "device_type", "")))
        is_lifted = any(other in decorator.device_type for other in others)
        return (function if is_lifted else restricted)(self, *args, **kwargs)

    return test


def _dtypes_of_template(original: Callable[..., Any], cls: Any, test: Function) -> Any:
    """Prefer the dtypes for the class's own type, then those for a type that it also runs."""
    default, name = original(cls, test), resolved(cls.device_type)
    by_type = getattr(test, "dtypes", {})
    found = (by_type[each] for each in (name, *registry.also_runs(name)) if each in by_type)
    return next(found, default)


def adapt_operators(module: Any, adaptation: Adaptation) -> None:
    """Adapt the methods by which the ``OpInfo`` in ``module`` gives its dtypes."""

    def dtypes(original: Callable[..., Any], op: Any, device_type: Any) -> Any:
        return original(op, _type_with_dtypes(op, device_type))

    adaptation.wrap(module.OpInfo, "supported_dtypes", dtypes)
    adaptation.wrap(module.OpInfo, "supported_backward_dtypes", dtypes)


def _type_with_dtypes(op: Any, device: Any) -> Any:
    """Return the device whose dtypes an operator has on ``device``, in a form that torch knows."""
    name = resolved(registry.type_of(device))
    if name not in op.dtypesIf and (others := registry.also_runs(name)):
        return others[0]
    # A plug-in's name need not be a device type of torch's, but its devices are.
    backend = registry.type_named(name) if name not in op.dtypesIf else None
    return backend.devices()[0] if backend and backend.is_available() else device
