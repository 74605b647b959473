"""The two devices, and decorators that make a Python kernel behave like a compiled one."""

import dis
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _C

F = TypeVar("F", bound=Callable[..., Any])
DeviceLike = torch.device | str | int | None

NAME = "sim"
COUNT = 2
_RESUME_WITHOUT_SIGNALS = 2


class _CurrentDevice(threading.local):
    """The index of each thread's current device."""

    index = 0


current = _CurrentDevice()


def index_of(device: DeviceLike) -> int:
    """Return the index of a sim device. If none is given, return the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != NAME:
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    if device is None:
        return current.index
    if not 0 <= device < COUNT:
        raise torch.AcceleratorError(
            f"sim error: invalid device ordinal {device}. The devices are sim:0 and sim:1."
        )
    return device


def key_set(*names: str) -> _C.DispatchKeySet:
    sets = (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, sets)


CPU_KEYS = key_set("CPU")
_ABOVE_KERNELS = key_set(
    *("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
    *("AutocastCPU", "AutocastPrivateUse1", "Python", "PythonTLSSnapshot"),
)


def uncompiled(function: F) -> F:
    """Keep ``torch.compile`` from tracing a function that torch calls back, or its callees."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def uninterrupted(function: F) -> F:
    """Keep signal handlers from running inside a function, which must have no call and no loop.

    Python checks for signals at calls, at loops, and on entry to a function. This removes the check
    on entry, by changing the argument of the first instruction, ``RESUME``.
    """
    code = function.__code__
    if code.co_code[0] == dis.opmap["RESUME"]:
        start = bytes((code.co_code[0], _RESUME_WITHOUT_SIGNALS))
        function.__code__ = code.replace(co_code=start + code.co_code[2:])
    return function


def hidden_from_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a kernel's torch calls from autograd, autocast, modes and subclasses.

    They have seen the operator already, and would not see inside a compiled kernel. The kernel's
    frames are also removed from the traceback of torch's errors.
    """

    @uncompiled
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
                return function(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError) as error:
            error.__traceback__ = None
            raise

    return call
