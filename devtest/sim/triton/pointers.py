"""Which tensor a pointer came from, and which addresses belong to that tensor.

A pointer's upper bits hold the number of its ``Region``. That tag passes through all of the
interpreter's arithmetic, reshaping and selection. A pointer that has moved into another tensor is
therefore still known to be out of bounds.
"""

import bisect
import contextlib
import ctypes
import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from devtest.sim.triton.floats import numpy_dtype

_TAG_SHIFT = 50
_HALF_TAG = 1 << (_TAG_SHIFT - 1)  # A negative offset must not change the tag.
_MAX_REGIONS = 2**14 - 1


def item_size(dtype: tl.dtype) -> int:
    return numpy_dtype(dtype).itemsize


def tag_of(pointers: Any) -> Any:
    return (pointers + _HALF_TAG) >> _TAG_SHIFT


def without_tags(pointers: np.ndarray) -> np.ndarray:
    addresses: np.ndarray = pointers - (tag_of(pointers) << _TAG_SHIFT)
    return addresses


@dataclasses.dataclass(slots=True, eq=False)
class Extent:
    """The bytes of a region that a launch has read, or that it has written."""

    low: float = float("inf")
    high: int = 0
    size: int = 0
    """The total size of the accesses. If it is less than ``high - low``, they left gaps."""
    is_atomic: bool = True
    """Whether every access has been an atomic."""


class Region:
    """The memory of one tensor. ``base``, ``origin``, ``start`` and ``end`` are tagged addresses.

    ``base`` is that of the storage, and ``origin`` that of the tensor's first element.

    Args:
        name: What a report calls it.
        tensor: The tensor, whose storage must be host memory.
        tag: Its number in the launch.
        is_whole_storage: Whether all of the tensor's storage may be accessed.
    """

    def __init__(self, name: str, tensor: torch.Tensor, tag: int, is_whole_storage: bool) -> None:
        self.name, self.tensor, self.storage = name, tensor, tensor.untyped_storage()
        self.address, self.capacity = self.storage.data_ptr(), self.storage.nbytes()
        self.item_size = size = tensor.element_size()
        self.base = (tag << _TAG_SHIFT) + self.address
        self.origin = self.start = self.base + int(tensor.storage_offset()) * size
        self.gaps: list[tuple[int, int]] = []
        """The size and byte stride of each dim that skips memory, from the outermost in."""
        self.run = span = tensor.numel() * size
        """The length in bytes of each stretch without a gap."""
        # Kernels that gather pass a view with a stride of 0, and add that dim's offsets themselves.
        self.is_whole_storage = is_whole_storage or bool(span and 0 in tensor.stride())
        if self.is_whole_storage:
            self.start, span = self.base, self.capacity
        elif span and not tensor.is_contiguous():
            span = self._find_gaps()
        # A storage may have been resized to less than its tensor needs, as FSDP does.
        self.end = min(self.start + span, self.base + self.capacity)
        self.reads, self.writes = Extent(), Extent()

    def _find_gaps(self) -> int:
        """Fill in ``gaps`` and ``run``, and return the distance from the first to the last byte."""
        span = self.run = self.item_size
        for stride, size in sorted(zip(self.tensor.stride(), self.tensor.shape, strict=True)):
            if size == 1:
                continue
            stride *= self.item_size
            leaves_gap = stride > span or (stride == span and self.gaps)
            span += (size - 1) * stride
            if leaves_gap:
                self.gaps.insert(0, (size, stride))
            else:  # The dims are adjacent or overlap. Allow all that they span.
                self.gaps, self.run = [], span
        return span

    def is_outside(self, pointers: Any, width: int) -> Any:
        """Return whether ``width`` bytes at a pointer, or at each of an array, leave the tensor."""
        is_outside = (pointers < self.start) | (pointers > max(self.end - width, 0))
        if self.gaps:
            rest = pointers - self.start
            for size, stride in self.gaps:
                index, rest = divmod(rest, stride)
                is_outside |= index >= size
            is_outside |= rest > self.run - width
        return is_outside

    def storage_as(self, dtype: np.dtype) -> np.ndarray:
        memory = _byte_array(self.capacity).from_address(self.address)
        return np.frombuffer(memory, dtype, self.capacity // dtype.itemsize)


@functools.lru_cache(256)
def _byte_array(size: int) -> Any:
    return ctypes.c_ubyte * size


class RegionTable:
    """The regions of one launch.

    Args:
        is_reachable: Whether a kernel could use the address of a tensor that it was not given.
    """

    def __init__(self, is_reachable: Callable[[torch.Tensor], bool]) -> None:
        self.by_tag: dict[int, Region] = {}
        self._storage_regions: dict[int, Region] = {}
        # Where to look for an address. The garbage collector's young generations are small.
        self._unsearched = [
            functools.partial(_tensors_of, self.by_tag),
            *(functools.partial(_live_tensors, is_reachable, age) for age in (0, 1, None)),
        ]
        self._found: dict[int, torch.Tensor] = {}
        self._found_addresses: list[int] = []

    def add(self, name: str, tensor: torch.Tensor, is_whole_storage: bool = False) -> Region:
        if (tag := len(self.by_tag) + 1) > _MAX_REGIONS:
            raise ValueError(f"A launch can use at most {_MAX_REGIONS:,} tensors without a GPU.")
        region = self.by_tag[tag] = Region(name, tensor, tag, is_whole_storage)
        return region

    def with_tags(self, integers: np.ndarray) -> np.ndarray:
        """Return pointers for addresses that a kernel has computed or loaded as integers.

        Each gets the whole storage that it points into as its region, or no tag if there is none.
        """
        pointers = integers.astype(np.uint64)
        unknown = np.unique(pointers[(pointers > 0) & (pointers < _HALF_TAG)])
        while unknown.size:
            address = int(unknown[0])
            end = address + 1
            if region := self._storage_region_at(address):
                end = region.address + region.capacity
                pointers[(pointers >= address) & (pointers < end)] += region.base - region.address
            unknown = unknown[unknown >= end]
        return pointers

    def _storage_region_at(self, address: int) -> Region | None:
        while (start := self._storage_start(address)) is None:
            if not self._unsearched:
                return None
            self._remember(self._unsearched.pop(0)())
        if start not in self._storage_regions:
            tensor = self._found[start]
            names = (region.name for region in self.by_tag.values() if region.tensor is tensor)
            name = next(names, f"<the tensor at {tensor.data_ptr():#x}>")
            self._storage_regions[start] = self.add(name, tensor, is_whole_storage=True)
        return self._storage_regions[start]

    def _remember(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            with contextlib.suppress(RuntimeError):  # It is sparse, for example.
                if (storage := tensor.untyped_storage()).nbytes():
                    self._found.setdefault(storage.data_ptr(), tensor)
        self._found_addresses = sorted(self._found)

    def _storage_start(self, address: int) -> int | None:
        if position := bisect.bisect_right(self._found_addresses, address):
            start = self._found_addresses[position - 1]
            if address < start + self._found[start].untyped_storage().nbytes():
                return start
        return None


def _tensors_of(regions: dict[int, Region]) -> list[torch.Tensor]:
    return [region.tensor for region in regions.values()]


def _live_tensors(
    is_reachable: Callable[[torch.Tensor], bool], generation: int | None
) -> list[torch.Tensor]:
    tensors = (each for each in gc.get_objects(generation) if issubclass(type(each), torch.Tensor))
    # A subclass that handles operators itself has no memory of its own.
    plain = torch.Tensor.__torch_dispatch__
    return [x for x in tensors if type(x).__torch_dispatch__ is plain and is_reachable(x)]
