"""Device memory: host memory under a sim label, poisoned when fresh, and counted."""

import ctypes
import dataclasses
import functools
from typing import Any

import torch
from torch import _C, Tensor

from devtest.sim.dispatch import COUNT, CPU, NAME, uncompiled, uninterrupted

HOST = torch.device("cpu")


@dataclasses.dataclass(slots=True)
class Usage:
    """The bytes in use on one device."""

    current: int = 0
    peak: int = 0
    was_used: bool = False

    def add(self, size: int) -> None:
        self.current += size
        if self.current > self.peak:
            self.peak = self.current


usage = [Usage() for _ in range(COUNT)]


class Block:
    """The host memory behind one sim storage, which only borrows its address.

    It hangs on the storage's Python object, and torch keeps that for as long as the storage.
    """

    __slots__ = ("_usage", "host", "size", "tensor")

    def __init__(self, tensor: torch.Tensor, charged_to: Usage) -> None:
        self.tensor, self.host = tensor, tensor.untyped_storage()
        self._usage, self.size = charged_to, self.host.nbytes()
        charged_to.add(self.size)
        charged_to.was_used = True

    @uncompiled
    @uninterrupted
    def __del__(self) -> None:
        self._usage.current -= self.size

    def label(self, index: int) -> torch.UntypedStorage:
        """Return a storage on ``sim:index`` over this memory as it is now."""
        if change := self.host.nbytes() - self.size:
            self.size += change
            self._usage.add(change)
        storage = _borrow(self.host, torch.device(NAME, index))
        storage._sim_block = self
        return storage  # type: ignore[no-any-return]


def adopt(tensor: torch.Tensor, index: int) -> torch.UntypedStorage:
    """Turn the memory of a CPU tensor, which nothing else may hold, into a sim storage."""
    return Block(tensor, usage[index]).label(index)


def block_of(storage: Any) -> Block:
    block: Block | None = getattr(storage, "_sim_block", None)
    if block is None:  # torch made it around an address, as for DLPack, so it is not charged.
        if storage.nbytes() and not storage.data_ptr():
            raise RuntimeError("A tensor on sim has no memory behind it.")
        block = storage._sim_block = Block(elements(_borrow(storage, HOST), torch.uint8), Usage())
    return block


def follow(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Point a storage at its block's memory, if that was resized. Return the storage to use."""
    block = block_of(storage)
    if storage.nbytes() == block.host.nbytes():
        return storage
    moved = block.label(storage.device.index)
    if not hasattr(storage, "_swap_data_ptr_"):  # Kernels still agree, as they read the block.
        return moved
    # A swap needs equal sizes, or one side empty.
    storage._swap_data_ptr_(_C._construct_storage_from_data_pointer(0, storage.device, 0))
    storage._swap_data_ptr_(moved)
    return storage


def elements(host: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """Return all of a CPU storage as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=HOST).set_(host)


def poison(host: torch.UntypedStorage, dtype: torch.dtype, start: int = 0) -> None:
    """Fill a CPU storage, from byte ``start`` on, with values that will be noticed."""
    if host.nbytes() <= start:
        return
    if dtype in _LOUDEST:
        elements(host, dtype)[-(-start // dtype.itemsize) :].fill_(_LOUDEST[dtype])
    else:  # All ones: a NaN, or the largest unsigned integer.
        elements(host, torch.uint8)[start:].fill_(0xFF)


_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_LOUDEST = {torch.bool: True, **{dtype: torch.iinfo(dtype).max for dtype in _SIGNED}}


def _borrow(storage: torch.UntypedStorage, device: torch.device) -> Any:
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


_SET = torch.ops.aten.set_.source_Storage_storage_offset
_DLPACK_EXTENSION_DEVICE = 12
_DLPACK_DEVICE_OFFSET = ctypes.sizeof(ctypes.c_void_p)


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over a sim tensor's memory."""
    block = block_of(tensor.untyped_storage())
    base = block.tensor
    if base.dtype is not tensor.dtype:
        base = elements(block.host, tensor.dtype)
    # Unlike set_, this refuses a storage that has become too small.
    alias = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj() or tensor.is_neg():
        _copy_signs(tensor, alias)
    return alias


def on_device(result: Tensor, index: int) -> Tensor:
    """Return a tensor on ``sim:index`` that takes over a fresh CPU tensor."""
    if result.layout is not torch.strided or result.is_quantized or result.is_nested:
        raise unsupported_layout("This operator")
    seed = _seed(index)
    tensor = seed.view(result.dtype)
    if result.is_conj() or result.is_neg():
        _copy_signs(result, tensor)
        _copy_signs(seed, result)
    bind(tensor, adopt(result, index), result)
    return tensor


def write_back(tensor: Tensor, alias: Tensor) -> None:
    """Repeat on a sim tensor what a kernel did to its alias's geometry, storage and signs."""
    if tensor.is_complex():
        _copy_signs(alias, tensor)
    storage = tensor.untyped_storage()
    block = block_of(storage)
    if alias.untyped_storage() is not block.host:
        whole = elements(alias.untyped_storage(), alias.dtype)
        bind(tensor, adopt(whole, tensor.device.index), alias)
    elif (
        storage.nbytes() != block.host.nbytes()
        or tensor.shape != alias.shape
        or tensor.stride() != alias.stride()
    ):
        bind(tensor, follow(storage), alias)


def bind(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> None:
    """The CPU's ``set_`` touches no data, so it serves any device."""
    _SET.redispatch(CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())


def unsupported_layout(subject: object) -> NotImplementedError:
    return NotImplementedError(
        f"{subject} needs a sparse, quantized or strided nested tensor on sim, which has only "
        "dense ones. Keep such tensors on the CPU, or skip the test on sim."
    )


def _copy_signs(source: Tensor, target: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


@functools.cache
def _seed(index: int) -> Tensor:
    """Return an empty tensor on ``sim:index``. Only DLPack lets Python choose a tensor's device."""
    capsule = _C._to_dlpack(torch.empty(0, dtype=torch.uint8, device=HOST))
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(address + _DLPACK_DEVICE_OFFSET)
    device[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return _C._from_dlpack(capsule)
