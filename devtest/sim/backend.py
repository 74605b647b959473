"""Installing sim into torch, with the parts that torch's support for Python back ends lacks.

Those parts are a device guard that never throws, an autograd engine that needs no device thread,
the storage methods that would call an allocator, ``torch.Generator("sim")``, and the C functions
behind ``torch.accelerator``.
"""

import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import _C, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from devtest.sim import memory, module, operators
from devtest.sim.dispatch import NAME, hidden_from_modes, index_of, uncompiled, uninterrupted
from devtest.sim.launch import SimGenerator


def install() -> None:
    """Register sim as the PrivateUse1 back end, with its kernels."""
    _install_backward()  # First, since it runs a backward pass before torch knows of sim.
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=SimDeviceGuard())
    torch.utils.generate_methods_for_privateuse1_backend(
        for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
    )
    operators.install()
    module.manual_seed_all(torch.initial_seed())  # A torch.manual_seed may have come before sim.
    torch.Generator = Generator  # type: ignore[misc]
    _install_storages()
    _install_accelerator()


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


# Autograd


class SimEngine(_C._ImperativeEngine):
    @uncompiled
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on the caller's thread, since torch has no worker thread for ``sim:1``."""
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return super().run_backward(*args, **kwargs)
            except SystemError:  # The engine failed, and the guard deferred its error.
                if _deferred.error is None:
                    raise
        try:
            raise _deferred.error
        finally:
            _deferred.error = None


def _install_backward() -> None:
    # The first backward pass starts a thread for each known device, and a process with such threads
    # cannot use autograd in a forked child. So run that pass now, while there is no device.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    torch.autograd.Variable._execution_engine = SimEngine()


# Storages


def _install_storages() -> None:
    storage: Any = UntypedStorage
    storage.__new__ = staticmethod(_storage_new)
    storage.new = _storage_like
    storage.resize_ = _resize
    storage.resizable = _is_resizable
    ForkingPickler.register(UntypedStorage, _pickle_storage)


def _storage_new(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != NAME:
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    return _allocate(index_of(device), *args)


@hidden_from_modes
def _allocate(index: int, size_or_bytes: Any = 0) -> UntypedStorage:
    host = UntypedStorage(size_or_bytes)
    if isinstance(size_or_bytes, int):
        memory.fill_uninitialized(host, torch.uint8)
    return memory.adopt(memory.flat_tensor(host, torch.uint8), index)


def _storage_like(storage: UntypedStorage) -> Any:
    if storage.device.type != NAME:
        return _C.StorageBase.new(storage)  # type: ignore[attr-defined]
    return UntypedStorage(device=storage.device)


def _is_resizable(storage: UntypedStorage) -> Any:
    host = memory.buffer_of(storage).host if storage.device.type == NAME else storage
    return _C.StorageBase.resizable(host)  # type: ignore[attr-defined]


def _resize(storage: UntypedStorage, size: int) -> Any:
    if storage.device.type != NAME:
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    return _resize_on_sim(storage, size)


@hidden_from_modes
def _resize_on_sim(storage: UntypedStorage, size: int) -> UntypedStorage:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise NotImplementedError("Resizing a storage on sim needs torch 2.13.")
    host = memory.buffer_of(storage).host
    before = host.nbytes()
    host.resize_(size)
    memory.fill_uninitialized(host, torch.uint8, before)
    return memory.sync_storage(storage)


def _pickle_storage(storage: UntypedStorage) -> Any:
    """Pickle a sim storage as a copy. Raising would leave the receiver waiting on its queue."""
    if storage.device.type != NAME:
        return reduce_storage(storage)
    return operator.methodcaller("to", device=storage.device), (storage.cpu(),)


# torch.Generator


class _GeneratorMeta(type(_C.Generator)):  # type: ignore[misc]
    """Makes ``isinstance`` and ``issubclass`` treat the replacement as torch's own class."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_C.Generator if cls is Generator else cls, subclass)


class Generator(_C.Generator, metaclass=_GeneratorMeta):
    """A replacement for ``torch.Generator``, whose constructor rejects a device made in Python."""

    __module__ = "torch"

    @uncompiled
    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == NAME:
            return SimGenerator(index_of(device))
        return _C.Generator.__new__(_C.Generator if cls is Generator else cls, device)  # type: ignore[call-arg]


# torch.accelerator


def _install_accelerator() -> None:
    replacements = {
        "getDeviceIndex": module.current_device,
        "setDeviceIndex": module.set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "synchronizeDevice": module.synchronize,
        "isAllocatorInitialized": module.is_initialized,
        "emptyCache": module.empty_cache,
        "emptyHostCache": module.empty_cache,
        "getDeviceStats": _statistics,
        "getMemoryInfo": module.mem_get_info,
        "resetPeakStats": module.reset_peak_memory_stats,
        "resetAccumulatedStats": lambda index: None,
    }
    for name, function in replacements.items():
        setattr(_C, f"_accelerator_{name}", function)


def _exchange_device(index: int) -> int:
    previous = module.current_device()
    module.set_device(index)
    return previous


def _statistics(index: int) -> dict[str, Any]:
    sizes = {"current": module.memory_allocated(index), "peak": module.max_memory_allocated(index)}
    return {"allocated_bytes": {"all": sizes}, "reserved_bytes": {"all": sizes}}
