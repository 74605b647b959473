"""Device memory, which is host memory that a sim storage points at, and CPU views of sim tensors.

Uninitialized memory is filled with NaN or the largest integer, and the bytes in use are counted.
Call these functions from a kernel that is ``hidden_from_modes``.
"""

import ctypes
import dataclasses
import functools
from typing import Any

import torch
from torch import _C, Tensor

from devtest.sim.dispatch import COUNT, CPU_KEYS, NAME, uncompiled, uninterrupted

HOST = torch.device("cpu")

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_FILL_VALUES = {torch.bool: True, **{dtype: torch.iinfo(dtype).max for dtype in _SIGNED}}
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_DLPACK_EXTENSION_DEVICE = 12
_DLPACK_DEVICE_OFFSET = ctypes.sizeof(ctypes.c_void_p)


@dataclasses.dataclass(slots=True)
class MemoryUsage:
    """The bytes in use on one device."""

    current: int = 0
    peak: int = 0
    was_used: bool = False

    def add(self, size: int) -> None:
        self.current += size
        self.peak = max(self.peak, self.current)
        self.was_used = True


usage = [MemoryUsage() for _ in range(COUNT)]


class HostBuffer:
    """Owns the host memory behind one sim storage. The storage itself holds only an address.

    The buffer is an attribute of the storage's Python object, which torch keeps alive.
    """

    def __init__(self, tensor: Tensor, counter: MemoryUsage) -> None:
        self.tensor, self.host = tensor, tensor.untyped_storage()
        self._usage, self._counted_bytes = counter, 0

    @uncompiled
    @uninterrupted
    def __del__(self) -> None:
        self._usage.current -= self._counted_bytes

    def as_sim_storage(self, index: int) -> torch.UntypedStorage:
        """Return a storage on ``sim:index`` over this memory, at its current address and size."""
        self._usage.add(self.host.nbytes() - self._counted_bytes)
        self._counted_bytes = self.host.nbytes()
        storage = _storage_over(self.host, torch.device(NAME, index))
        storage._sim_buffer = self
        return storage  # type: ignore[no-any-return]


def adopt(tensor: Tensor, index: int) -> torch.UntypedStorage:
    """Return a sim storage that takes over the memory of a CPU tensor, which must not be shared."""
    return HostBuffer(tensor, usage[index]).as_sim_storage(index)


def buffer_of(storage: Any) -> HostBuffer:
    """Return the buffer behind a sim storage."""
    buffer: HostBuffer | None = getattr(storage, "_sim_buffer", None)
    if buffer is None:  # torch made the storage from an address, as for DLPack. Do not count it.
        if storage.nbytes() and not storage.data_ptr():
            raise RuntimeError("A tensor on sim has no memory behind it.")
        data = flat_tensor(_storage_over(storage, HOST), torch.uint8)
        buffer = storage._sim_buffer = HostBuffer(data, MemoryUsage())
    return buffer


def sync_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Point a storage at its buffer again, if that was resized. Return the storage to use."""
    buffer = buffer_of(storage)
    if storage.nbytes() == buffer.host.nbytes():
        return storage
    moved = buffer.as_sim_storage(storage.device.index)
    if not hasattr(storage, "_swap_data_ptr_"):  # Before torch 2.13. Kernels use only the buffer.
        return moved
    # A swap needs equal sizes, or one side empty.
    storage._swap_data_ptr_(_C._construct_storage_from_data_pointer(0, storage.device, 0))
    storage._swap_data_ptr_(moved)
    return storage


def flat_tensor(host: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Return all of a CPU storage as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=HOST).set_(host)


def fill_uninitialized(host: torch.UntypedStorage, dtype: torch.dtype, start: int = 0) -> None:
    """Fill a CPU storage, from byte ``start`` on, with values that will be noticed."""
    if host.nbytes() <= start:
        return
    if dtype in _FILL_VALUES:
        flat_tensor(host, dtype)[-(-start // dtype.itemsize) :].fill_(_FILL_VALUES[dtype])
    else:  # All ones: a NaN, or the largest unsigned integer.
        flat_tensor(host, torch.uint8)[start:].fill_(0xFF)


def _storage_over(storage: torch.UntypedStorage, device: torch.device) -> Any:
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over a sim tensor's memory."""
    buffer = buffer_of(tensor.untyped_storage())
    base = buffer.tensor
    if base.dtype is not tensor.dtype:
        base = flat_tensor(buffer.host, tensor.dtype)
    # Unlike set_, as_strided raises if the storage has become too small.
    alias = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj() or tensor.is_neg():
        _copy_conj_and_neg(tensor, alias)
    return alias


def on_device(result: Tensor, index: int) -> Tensor:
    """Return a tensor on ``sim:index`` that takes over a fresh CPU tensor."""
    if result.layout is not torch.strided or result.is_quantized or result.is_nested:
        raise unsupported_layout_error("This operator")
    empty = _empty_on(index)
    tensor = empty.view(result.dtype)
    if result.is_conj() or result.is_neg():
        _copy_conj_and_neg(result, tensor)
        _copy_conj_and_neg(empty, result)
    set_storage_like(tensor, adopt(result, index), result)
    return tensor


def write_back(tensor: Tensor, alias: Tensor) -> None:
    """Apply to a sim tensor the changes that a kernel made to its CPU alias's metadata."""
    if tensor.is_complex():
        _copy_conj_and_neg(alias, tensor)
    storage = tensor.untyped_storage()
    buffer = buffer_of(storage)
    if alias.untyped_storage() is not buffer.host:
        whole = flat_tensor(alias.untyped_storage(), alias.dtype)
        set_storage_like(tensor, adopt(whole, tensor.device.index), alias)
    elif (
        storage.nbytes() != buffer.host.nbytes()
        or tensor.shape != alias.shape
        or tensor.stride() != alias.stride()
    ):
        set_storage_like(tensor, sync_storage(storage), alias)


def set_storage_like(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> None:
    """Call the CPU's ``set_``, which reads no data, with the geometry of ``like``."""
    _SET.redispatch(CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())


def unsupported_layout_error(subject: object) -> NotImplementedError:
    return NotImplementedError(
        f"{subject} needs a sparse, quantized or strided nested tensor on sim, which has only "
        "dense ones. Keep such tensors on the CPU, or skip the test on sim."
    )


def _copy_conj_and_neg(source: Tensor, target: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


@functools.cache
def _empty_on(index: int) -> Tensor:
    """Return an empty tensor on ``sim:index``. Only DLPack can relabel a tensor's device."""
    capsule = _C._to_dlpack(torch.empty(0, dtype=torch.uint8, device=HOST))
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(address + _DLPACK_DEVICE_OFFSET)
    device[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return _C._from_dlpack(capsule)
