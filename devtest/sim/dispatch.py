"""The simulated devices, and decorators that make a Python kernel behave like a compiled one."""

import dis
import functools
import operator
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _C

from devtest._base import PACKAGE_FOLDER
from devtest._base.simulation import Simulation

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
DeviceLike = torch.device | str | int | None

HOST = torch.device("cpu")
_RESUME_WITHOUT_SIGNALS = 2


class Selection(threading.local):
    """Each thread's current device, and the id of its current stream on each device."""

    def __init__(self) -> None:
        self._index = 0
        self._stream_ids: dict[int, int] = {}

    def device(self) -> int:
        return self._index

    def set_device(self, index: int) -> None:
        self._index = index

    def stream_id(self, index: int) -> int:
        return self._stream_ids.get(index, 0)

    def set_stream(self, stream: _C.Stream) -> None:
        """Make a stream and its device the current ones."""
        self._stream_ids[stream.device_index] = stream.stream_id
        self.set_device(stream.device_index)


class Simulator:
    """What is being simulated. ``as_cuda`` or ``as_sim`` fills this in, once for the process."""

    name: str
    """The device type: ``"cuda"`` or ``"sim"``."""
    title: str
    """What error messages call it."""
    dispatch_key: str
    dlpack_type: int
    hardware: Simulation
    count: int
    """The number of visible devices."""
    current: Selection
    block_size = 1
    """Allocations are rounded up to a multiple of this."""

    @property
    def is_cuda(self) -> bool:
        return self.name == "cuda"


simulator = Simulator()


def index_of(device: DeviceLike) -> int:
    """Return the index of a simulated device. If none is given, return the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != simulator.name:
            raise ValueError(f"Expected a {simulator.name} device, but got: {device}")
        device = device.index
    if device is None:
        device = simulator.current.device()
    if not 0 <= device < simulator.count:
        raise torch.AcceleratorError(
            f"{simulator.title} error: invalid device ordinal {device}. "
            f"The number of simulated devices is {simulator.count}."
        )
    return device


@functools.cache
def device_at(index: int) -> torch.device:
    return torch.device(simulator.name, index)


def key_set(*names: str) -> _C.DispatchKeySet:
    sets = (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, sets)


CPU_KEYS = key_set("CPU")
_ABOVE_KERNELS = key_set(
    *("AutogradFunctionality", "AutogradOther", "ADInplaceOrView", "Python", "PythonTLSSnapshot"),
    *("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1"),
)

# A registration lasts as long as its library.
library: Callable[[str], Any] = functools.cache(
    lambda namespace: torch.library.Library(namespace, "IMPL")
)


def register(op: Any, kernel: Function, *keys: str) -> None:
    """Register an operator's kernel for some dispatch keys, by default the device's own."""
    for key in keys or (simulator.dispatch_key,):
        # Library.impl also keeps records, which take four times as long as the registration.
        library(op.namespace).m.impl(op.name(), key, kernel, False)


def register_composite(op: Any, kernel: Function) -> None:
    """Register a kernel that calls other operators, through which autograd differentiates it."""
    call = uncompiled(lambda *args, **kwargs: kernel(*args, **kwargs))
    register(op, call, simulator.dispatch_key, f"Autograd{simulator.dispatch_key}")


def registered_for(key: str, namespace: str = "aten") -> list[Any]:
    """List the operators of a namespace that have a kernel for a dispatch key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [overload(name) for name in names if name.startswith(f"{namespace}::")]


def overload(name: str) -> Any:
    """Return the operator of a name such as ``aten::add.Tensor``."""
    path = name.replace("::", ".") + ("" if "." in name else ".default")
    return operator.attrgetter(path)(torch.ops)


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


def hidden_from_modes(function: Function) -> Function:
    """Hide a kernel's torch calls from autograd, autocast, modes and subclasses.

    They have seen the operator already, and would not see inside a compiled kernel. The kernel's
    frames are also removed from the traceback of torch's errors.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
                return function(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError) as error:
            error.__traceback__ = None
            raise

    return call


uncompiled(hidden_from_modes(bool))  # All the wrappers share one code object.


# The line of the user's program that called an operator

CallSite = tuple[types.CodeType, int]
"""A code object and an offset in it. Finding the line is slow, so only a report does that."""

_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE_FOLDER + os.sep)
_TRITON_RUNTIME = os.sep.join(("", "triton", "runtime", ""))


class _IsLibraryFile(dict[str, bool]):
    def __missing__(self, path: str) -> bool:
        self[path] = path.startswith(_LIBRARY_FOLDERS) or _TRITON_RUNTIME in path
        return self[path]


_is_library_file = _IsLibraryFile()


def call_site(skipped: int = 0) -> CallSite:
    """Return the innermost call outside torch and devtest, beyond some frames known to be ours."""
    frame = sys._getframe(skipped + 1)
    while _is_library_file[frame.f_code.co_filename] and (caller := frame.f_back):
        frame = caller
    return frame.f_code, frame.f_lasti


def format_site(site: CallSite) -> str:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, code.co_firstlineno)}"


def warn(message: str) -> None:
    """Give a ``UserWarning`` for the line that called the current operator."""
    path, _, line = format_site(call_site()).rpartition(":")
    warnings.warn_explicit(message, UserWarning, path, int(line))
