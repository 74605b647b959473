"""Registering Python kernels, and calling torch from inside them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _C
from torch._ops import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"

# A registration lasts as long as its library.
_aten = torch.library.Library("aten", "IMPL")
_every_namespace = torch.library.Library("_", "IMPL")


def key_set(*names: str) -> _C.DispatchKeySet:
    sets = (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, sets)


CPU = key_set("CPU")
_ABOVE_KERNELS = key_set(
    *("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
    *("AutocastCPU", "AutocastPrivateUse1", "Python", "PythonTLSSnapshot"),
)


def overload(name: str) -> OpOverload:
    """Return the operator of a name such as ``aten::add.Tensor``."""
    packet, _, variant = name.removeprefix("aten::").partition(".")
    found: OpOverload = getattr(getattr(torch.ops.aten, packet), variant or "default")
    return found


def register(op: OpOverload, kernel: Callable[..., Any], *keys: str) -> None:
    for key in keys or (KEY,):
        _aten.impl(op, kernel, key)


def register_fallback(kernel: Callable[..., Any], key: str) -> None:
    _every_namespace.fallback(kernel, key)


def uncompiled(function: F) -> F:
    """Keep ``torch.compile`` out of a function that torch calls back, and of all that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a function's torch calls from autograd, autocast, modes and subclasses.

    They have all seen the operator already, and a real kernel would show them nothing more.
    """

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
            return function(*args, **kwargs)

    return call
