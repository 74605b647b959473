"""The simulator as ``sim``, a PrivateUse1 back end that is written in Python.

It adds what torch's support for such back ends lacks: a device guard that never throws, and a
current device.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from devtest._base.settings import SIM
from devtest._base.simulation import Simulation
from devtest.sim import autocast, backend, dispatch, module, native
from devtest.sim.dispatch import Selection, simulator, uncompiled, uninterrupted
from devtest.sim.streams import scheduler

_DLPACK_EXTENSION_DEVICE = 12


def install() -> None:
    """Register sim as the PrivateUse1 back end, with its kernels."""
    simulator.name = simulator.title = SIM
    simulator.dispatch_key, simulator.dlpack_type = "PrivateUse1", _DLPACK_EXTENSION_DEVICE
    simulator.hardware, simulator.current = Simulation(), SimSelection()
    simulator.count = simulator.hardware.gpus
    backend.install_engine(SimEngine())
    _setup_privateuseone_for_python_backend(SIM, module, device_guard=SimDeviceGuard())
    torch.utils.generate_methods_for_privateuse1_backend(
        for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
    )
    native.allow_pinning_for_sim()
    backend.install()
    autocast.install()


# The current device


class SimSelection(Selection):
    def set_device(self, index: int) -> None:
        super().set_device(index)
        if index:
            _follow_current_device()


@functools.cache
def _follow_current_device() -> None:
    """Make ``.to("sim")`` mean the current device, where torch would always pick ``sim:0``.

    This slows every ``to`` in the process, so it is called only once ``sim:1`` is selected.
    """
    for op in (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout):
        keys = ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1")
        dispatch.register(op, functools.partial(_to, op), *keys)


@uncompiled
def _to(op: Any, *args: Any, **kwargs: Any) -> Any:
    def with_index(value: Any) -> Any:
        is_bare = isinstance(value, torch.device) and value == torch.device(SIM)
        return dispatch.device_at(simulator.current.device()) if is_bare else value

    with _C.DisableTorchFunction():
        named = {name: with_index(value) for name, value in kwargs.items()}
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *map(with_index, args), **named)


# The device guard
#
# torch calls the guard's `type_` from C++ code in which any exception aborts the process. Two
# ordinary things would raise one there:
# - the error of a backward hook, which is still set while the autograd engine unwinds;
# - a signal such as Ctrl-C, whose handler pybind runs just after it has looked up `type_`.
# So `type_` is a property that catches both, and saves them to be raised later.

_device_type = itertools.repeat(_C._autograd.DeviceType.PrivateUse1).__next__


class _DeferredErrors(threading.local):
    error: BaseException | None = None
    interrupt: Any = None


_deferred = _DeferredErrors()


class _Interrupt(BaseException):
    """Raising this class raises the deferred interrupt. The C API cannot raise an instance."""

    def __new__(cls, *args: object) -> Any:
        return _deferred.interrupt


def _c_api(name: str, *bound: object) -> Any:
    """Return an object whose unary ``+`` calls a function of Python's C API and raises its error.

    It is an operator because the interpreter checks for signals after every ordinary call.
    """
    function = functools.partial(ctypes.PYFUNCTYPE(ctypes.c_int)((name, ctypes.pythonapi)), *bound)
    return type(name, (), {"__pos__": staticmethod(function)})()


_pending_error = _c_api("PyErr_Occurred")
_signal_handlers = _c_api("PyErr_CheckSignals")
_interrupt_later = _c_api(
    "PyThreadState_SetAsyncExc",
    ctypes.c_ulong(threading.main_thread().ident or 0),
    ctypes.py_object(_Interrupt),
)


class SimDeviceGuard(_C._acc.DeviceGuard):
    @property
    @uncompiled
    @uninterrupted
    def type_(self) -> Callable[[], object]:  # type: ignore[override]
        try:
            _ = +_pending_error
        except BaseException as error:
            _deferred.error = error
        try:
            _ = +_signal_handlers
        except BaseException as interrupt:
            _deferred.interrupt = interrupt
            _ = +_interrupt_later
        return _device_type


class SimEngine(backend.Engine):
    @uncompiled
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        # On CUDA, the engine runs each node on the stream of its forward pass, and orders those
        # streams. It sees no streams of sim, so the caller's waits for all the others.
        if scheduler.has_side_streams:
            for index in range(simulator.count):
                scheduler.join_all(scheduler.current(index))
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError:  # The engine failed, and the guard deferred its error.
            if _deferred.error is None:
                raise
        try:
            raise _deferred.error
        finally:
            _deferred.error = None
