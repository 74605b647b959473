"""Installing the parts of the simulator that are the same under both of its names.

Besides the kernels, they are an autograd engine that needs no device thread, the storage methods
that would call an allocator, torch's device-generic classes, and ``torch.accelerator``.
"""

import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import _C, UntypedStorage
from torch.multiprocessing.reductions import rebuild_tensor, reduce_storage, reduce_tensor

from devtest.sim import collectives, generators, graphs, memory, operators, streams, transfers
from devtest.sim.dispatch import (
    DeviceLike,
    Function,
    hidden_from_modes,
    index_of,
    simulator,
    uncompiled,
)
from devtest.sim.status import status
from devtest.sim.streams import scheduler
from devtest.tensors.dtype_sets import all_types_and_complex_and, float8_types

_DTYPES = all_types_and_complex_and(
    torch.bool, torch.half, torch.bfloat16, torch.complex32, *float8_types()
)


def install() -> None:
    """Install everything but the engine, once torch knows of the device type."""
    generators.create_defaults()
    operators.install()
    transfers.install()
    collectives.install()
    _install_storages()
    _install_accelerator()
    for cls in _REPLACEMENTS:
        cls.__module__, cls.__name__ = "torch", _original(cls).__name__
        cls.__qualname__ = cls.__name__
        setattr(torch, cls.__name__, cls)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=status.after_fork)


# Autograd


class Engine(_C._ImperativeEngine):
    @uncompiled
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on the caller's thread, since torch has no worker threads for these devices."""
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


def install_engine(engine: Engine) -> None:
    """Replace autograd's engine. Call this before torch knows of the device type."""
    # The first backward pass starts a thread for each known device, and a process with such threads
    # cannot use autograd in a forked child. So run that pass now, while there is no device.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    torch.autograd.Variable._execution_engine = engine


# Storages


def _install_storages() -> None:
    storage: Any = UntypedStorage
    storage.__new__ = staticmethod(_storage_new)
    storage.new = _storage_like
    storage.resize_ = _resize
    storage.resizable = _is_resizable
    storage._write_file = _checking_storages(storage._write_file)
    writer: Any = _C.PyTorchFileWriter
    writer.write_record = _checking_storages(writer.write_record)
    ForkingPickler.register(UntypedStorage, _pickle_storage)
    for cls in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(cls, _pickle_tensor)


def _checking_storages(write: Function) -> Function:
    def check_and_write(*args: Any, **kwargs: Any) -> Any:
        for argument in args:
            transfers.check_serialization(argument)
        return write(*args, **kwargs)

    return check_and_write


def _storage_new(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != simulator.name:
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    return _allocate(index_of(device), *args)


@hidden_from_modes
def _allocate(index: int, size_or_bytes: Any = 0) -> UntypedStorage:
    host = UntypedStorage(size_or_bytes)
    if isinstance(size_or_bytes, int):
        memory.fill_uninitialized(host, torch.uint8)
    return memory.adopt(memory.flat_tensor(host, torch.uint8), index)


def _storage_like(storage: UntypedStorage) -> Any:
    if storage.device.type != simulator.name:
        return _C.StorageBase.new(storage)  # type: ignore[attr-defined]
    return UntypedStorage(device=storage.device)


def _is_resizable(storage: UntypedStorage) -> Any:
    host = memory.buffer_of(storage).host if storage.device.type == simulator.name else storage
    return _C.StorageBase.resizable(host)  # type: ignore[attr-defined]


def _resize(storage: UntypedStorage, size: int) -> Any:
    if storage.device.type != simulator.name:
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    return _resize_on_device(storage, size)


@hidden_from_modes
def _resize_on_device(storage: UntypedStorage, size: int) -> UntypedStorage:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise NotImplementedError("Resizing a storage on a simulated device needs torch 2.13.")
    host = memory.buffer_of(storage).host
    before = host.nbytes()
    host.resize_(size)
    memory.fill_uninitialized(host, torch.uint8, before)
    return memory.sync_storage(storage)


def _pickle_storage(storage: UntypedStorage) -> Any:
    """Share a device storage with another process, as CUDA does, through the host's memory."""
    if storage.device.type != simulator.name:
        transfers.check_serialization(storage)
        return reduce_storage(storage)
    host = memory.buffer_of(storage).host
    if not host.is_shared():
        host.share_memory_()
        hidden_from_modes(memory.sync_storage)(storage, has_moved=True)
    return _storage_over, (host, storage.device.index)


def _storage_over(host: UntypedStorage, index: int) -> Any:
    return hidden_from_modes(lambda: memory.adopt(memory.flat_tensor(host, torch.uint8), index))()


def _pickle_tensor(tensor: torch.Tensor) -> Any:
    """Pickle a CUDA tensor as torch does any other. It would ask the driver for an IPC handle."""
    if not (tensor.is_cuda and tensor.is_leaf):
        return reduce_tensor(tensor)
    metadata = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.requires_grad
    return rebuild_tensor, (type(tensor), tensor._typed_storage(), metadata)


# torch.Generator, torch.Stream and torch.Event. Their own constructors reject these devices, or
# make objects that the simulator would not know of.


class _Replacement(type(_C.Generator)):  # type: ignore[misc]
    """Makes ``isinstance`` and ``issubclass`` treat a replacement as the class of torch's."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_original(cls), subclass)


def _original(cls: Any) -> Any:
    """Return torch's class for a replacement, and any other class as it is."""
    return cls.__base__ if cls in _REPLACEMENTS else cls


def _is_simulated(device: DeviceLike) -> bool:
    return device is None or isinstance(device, int) or torch.device(device).type == simulator.name


class AnyGenerator(_C.Generator, metaclass=_Replacement):
    @uncompiled
    def __new__(cls, device: Any = "cpu") -> Any:
        if device is not None and _is_simulated(device):
            return generators.DeviceGenerator(index_of(device))
        return _C.Generator.__new__(_original(cls), device)  # type: ignore[call-arg]


class AnyStream(_C.Stream, metaclass=_Replacement):
    @uncompiled
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3:
            args, kwargs = (), dict(zip(("stream_id", "device_index", "device_type"), args))  # noqa: B905
        is_simulated = _is_simulated(args[0] if args else kwargs.get("device"))
        if "device_type" in kwargs:
            is_simulated = kwargs["device_type"] == streams.device_type_number()
        if is_simulated and cls is AnyStream:
            return streams.Stream(*args, **kwargs)
        return _C.Stream.__new__(_original(cls), *args, **kwargs)


class AnyEvent(_C.Event, metaclass=_Replacement):
    @uncompiled
    def __new__(cls, device: Any = None, **options: Any) -> Any:
        if _is_simulated(device) and cls is AnyEvent:
            return streams.Event(**options)
        return _C.Event.__new__(_original(cls), device, **options)


_REPLACEMENTS = AnyGenerator, AnyStream, AnyEvent


# torch.accelerator


def set_device(device: DeviceLike) -> None:
    """Make a device this thread's current one. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        simulator.current.set_device(index_of(device))


def exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = simulator.current.device()
    set_device(index)
    return previous


def _install_accelerator() -> None:
    replacements = {
        "getDeviceIndex": simulator.current.device,
        "setDeviceIndex": set_device,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": exchange_device,
        "getDeviceCapability": lambda index: {"supported_dtypes": set(_DTYPES)},
        "getStream": streams.current_stream,
        "setStream": streams.set_stream,
        "synchronizeDevice": scheduler.synchronize_device,
        "isAllocatorInitialized": lambda: True,
        "emptyCache": lambda: None,
        "emptyHostCache": lambda: None,
        "getDeviceStats": lambda index: memory.usage_of(index).statistics(),
        "getMemoryInfo": memory.free_and_total,
        "resetPeakStats": lambda index: memory.usage_of(index).reset_peak(),
        "resetAccumulatedStats": lambda index: memory.usage_of(index).reset_totals(),
    }
    for name, function in replacements.items():
        setattr(_C, f"_accelerator_{name}", function)
    vars(torch.accelerator).update(Graph=graphs.AcceleratorGraph)
