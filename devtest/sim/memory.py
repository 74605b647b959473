"""Device memory: host memory under a sim label, poisoned when fresh, and counted."""

import dataclasses
from typing import Any

import torch
from torch import _C

from devtest.sim.dispatch import uncompiled, uninterrupted
from devtest.sim.indices import COUNT, NAME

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
