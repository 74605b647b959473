"""The methods of a storage that would call sim's allocator, which Python cannot supply."""

import operator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import _C, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from devtest.sim import memory
from devtest.sim.dispatch import unobserved
from devtest.sim.indices import NAME, index_of


def install() -> None:
    storage: Any = UntypedStorage
    storage.__new__ = staticmethod(_create)
    storage.new = _new
    storage.resize_ = _resize
    storage.resizable = _is_resizable
    ForkingPickler.register(UntypedStorage, _reduce)


def _create(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != NAME:
        return _C.StorageBase.__new__(cls, *args, **kwargs)
    return _allocate(index_of(device), *args)


@unobserved
def _allocate(index: int, size_or_bytes: Any = 0) -> UntypedStorage:
    host = UntypedStorage(size_or_bytes)
    if isinstance(size_or_bytes, int):
        memory.poison(host, torch.uint8)
    return memory.adopt(memory.elements(host, torch.uint8), index)


def _new(storage: UntypedStorage) -> Any:
    if storage.device.type != NAME:
        return _C.StorageBase.new(storage)  # type: ignore[attr-defined]
    return UntypedStorage(device=storage.device)


def _is_resizable(storage: UntypedStorage) -> Any:
    host = memory.block_of(storage).host if storage.device.type == NAME else storage
    return _C.StorageBase.resizable(host)  # type: ignore[attr-defined]


def _resize(storage: UntypedStorage, size: int) -> Any:
    if storage.device.type != NAME:
        return _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    return _resize_block(storage, size)


@unobserved
def _resize_block(storage: UntypedStorage, size: int) -> UntypedStorage:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise NotImplementedError("Resizing a storage on sim needs torch 2.13.")
    host = memory.block_of(storage).host
    before = host.nbytes()
    host.resize_(size)
    memory.poison(host, torch.uint8, before)
    return memory.follow(storage)


def _reduce(storage: UntypedStorage) -> Any:
    """Send another process a copy. An error here would only leave it waiting on its queue."""
    if storage.device.type != NAME:
        return reduce_storage(storage)
    return operator.methodcaller("to", device=storage.device), (storage.cpu(),)
