"""The same memory seen as a sim tensor and as a CPU tensor. Call these ``unobserved``."""

import ctypes
import functools

import torch
from torch import _C, Tensor

from devtest.sim import memory
from devtest.sim.dispatch import CPU

_SET = torch.ops.aten.set_.source_Storage_storage_offset
_DLPACK_EXTENSION_DEVICE = 12
_DLPACK_DEVICE_OFFSET = ctypes.sizeof(ctypes.c_void_p)


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over a sim tensor's memory."""
    block = memory.block_of(tensor.untyped_storage())
    base = block.tensor
    if base.dtype is not tensor.dtype:
        base = memory.elements(block.host, tensor.dtype)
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
    bind(tensor, memory.adopt(result, index), result)
    return tensor


def write_back(tensor: Tensor, alias: Tensor) -> None:
    """Repeat on a sim tensor what a kernel did to its alias's geometry, storage and signs."""
    if tensor.is_complex():
        _copy_signs(alias, tensor)
    storage = tensor.untyped_storage()
    block = memory.block_of(storage)
    if alias.untyped_storage() is not block.host:
        whole = memory.elements(alias.untyped_storage(), alias.dtype)
        bind(tensor, memory.adopt(whole, tensor.device.index), alias)
    elif (
        storage.nbytes() != block.host.nbytes()
        or tensor.shape != alias.shape
        or tensor.stride() != alias.stride()
    ):
        bind(tensor, memory.follow(storage), alias)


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
    capsule = _C._to_dlpack(torch.empty(0, dtype=torch.uint8, device=memory.HOST))
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(address + _DLPACK_DEVICE_OFFSET)
    device[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return _C._from_dlpack(capsule)
