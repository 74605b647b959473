"""Device memory, which is host memory that a device's storage points at, and CPU views of it.

Uninitialized memory is filled with NaN or the largest integer, and the bytes in use are counted.
Call these functions from a kernel that is ``hidden_from_modes``.
"""

import ctypes
import dataclasses
import functools
from typing import Any

import torch
from torch import _C, Tensor

from devtest._base.simulation import MAX_GPUS
from devtest.sim import dispatch
from devtest.sim.dispatch import CPU_KEYS, HOST, DeviceLike, simulator, uncompiled, uninterrupted
from devtest.sim.races import AccessHistory, Geometry, geometry_of
from devtest.sim.status import NeedsRealGpu, status
from devtest.sim.streams import Timeline, scheduler

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_FILL_VALUES = {torch.bool: True, **{dtype: torch.iinfo(dtype).max for dtype in _SIGNED}}
_SET = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_DLPACK_DEVICE_OFFSET = ctypes.sizeof(ctypes.c_void_p)


@dataclasses.dataclass(slots=True)
class MemoryUsage:
    """The bytes in use on one device."""

    current: int = 0
    peak: int = 0
    total: int = 0
    """The sum of all allocations, including those that have been freed."""
    blocks: int = 0
    limit: float = float("inf")
    failures: int = 0

    def check_room(self, size: int, index: int) -> None:
        if self.current + size > self.limit:
            self.failures += 1
            raise torch.OutOfMemoryError(
                f"{simulator.title} out of memory. Tried to allocate {size / 2**20:.2f} MiB. "
                f"Simulated GPU {index} may use {self.limit / 2**20:.2f} MiB, of which "
                f"{self.current / 2**20:.2f} MiB is allocated. To simulate a larger GPU, write "
                "--simulate cuda:memory=80GB."
            )

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_totals(self) -> None:
        self.total = self.failures = 0

    def statistics(self) -> dict[str, Any]:
        """Return torch's nested statistics. Nothing is cached, so reserved equals allocated."""

        def pools(current: int, peak: int = 0, total: int = 0) -> dict[str, dict[str, int]]:
            freed = max(0, total - current)
            counters = {"current": current, "peak": peak, "allocated": total, "freed": freed}
            empty = dict.fromkeys(counters, 0)
            return {"all": counters, "large_pool": counters, "small_pool": empty}

        sizes = pools(self.current, self.peak, self.total)
        blocks = pools(self.blocks, self.blocks, self.blocks)
        return {
            **{f"{kind}_bytes": sizes for kind in ("allocated", "reserved", "active", "requested")},
            **dict.fromkeys(("allocation", "segment", "active"), blocks),
            **dict.fromkeys(("inactive_split", "inactive_split_bytes"), pools(0)),
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), pools(0)["all"]),
            **dict.fromkeys(("num_alloc_retries", "num_device_alloc", "num_device_free"), 0),
            "num_sync_all_streams": 0,
            "num_ooms": self.failures,
            "max_split_size": -1,
        }


usage = [MemoryUsage() for _ in range(MAX_GPUS)]


def usage_of(device: DeviceLike = None) -> MemoryUsage:
    return usage[dispatch.index_of(device)]


def free_and_total(device: DeviceLike = None) -> tuple[int, int]:
    """Return a device's free and total bytes. No more is free than the host can provide."""
    import psutil

    host = psutil.virtual_memory()
    total = simulator.hardware.memory if simulator.is_cuda else host.total
    return min(host.available, total - usage_of(device).current), total


class HostBuffer(AccessHistory):
    """Owns the host memory behind one device storage. The storage itself holds only an address.

    The buffer is an attribute of the storage's Python object, which torch keeps alive.

    Args:
        tensor: A CPU tensor whose memory it takes over.
        owner: The stream that allocates it.
        counter: Where its size is counted.
    """

    __slots__ = ("__weakref__", "_size", "_usage", "capture", "geometry", "host", "index", "tensor")

    def __init__(self, tensor: Tensor, owner: Timeline, counter: MemoryUsage) -> None:
        AccessHistory.__init__(self, owner)
        self._usage, self._size = counter, 0
        counter.blocks += 1
        self.tensor, self.host, self.index = tensor, tensor.untyped_storage(), owner.index
        self.geometry = geometry_of(tensor)
        self.capture = owner.capture
        """The capture that allocated it. Its memory then belongs to a graph, even once freed."""

    @uncompiled
    @uninterrupted
    def __del__(self) -> None:
        self._usage.current -= self._size
        self._usage.blocks -= 1
        if self.only_stream is None:
            self.owner.freed_blocks += [(self._size, self.accesses, self.recorded_streams)]  # type: ignore[union-attr, operator]

    def reallocate(self) -> None:
        """Record that the memory was resized to or from nothing, as FSDP does to free it."""
        if self.only_stream is None and self.owner:
            self.owner.freed_blocks.append((self._size, self.accesses, self.recorded_streams))
        AccessHistory.__init__(self, scheduler.current(self.index))
        self.inherit_freed_blocks(self.host.nbytes())

    def as_device_storage(self) -> torch.UntypedStorage:
        """Return a device storage over this memory, at its current address and size."""
        host, counter, size = self.host, self._usage, self.host.nbytes()
        growth = size + -size % simulator.block_size - self._size
        if counter.current + growth > counter.limit:
            counter.check_room(growth, self.index)
        self._size += growth
        counter.total += growth
        counter.current += growth
        if counter.current > counter.peak:
            counter.peak = counter.current
        device = dispatch.device_at(self.index)
        storage: Any = _C._construct_storage_from_data_pointer(host.data_ptr(), device, size)
        storage._sim_buffer = self
        return storage  # type: ignore[no-any-return]

    def alias(self, tensor: Tensor, geometry: Geometry, is_new: bool = False) -> Tensor:
        """Return a CPU tensor over a device tensor. Only a new one may be given another shape."""
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if geometry == self.geometry and not (is_new or is_lazy):
            return self.tensor
        shape, strides, offset, dtype = geometry
        base = self.tensor if dtype is self.geometry[3] else flat_tensor(self.host, dtype)
        # Unlike set_, as_strided raises if the storage has become too small.
        alias = base.as_strided(shape, strides, offset)
        if is_lazy:
            copy_conj_and_neg(tensor, alias)
        return alias


def allocate(tensor: Tensor, stream: Timeline) -> HostBuffer:
    """Return a buffer that takes over the memory of a CPU tensor, which must not be shared."""
    status.was_used = True
    buffer = HostBuffer(tensor, stream, usage[stream.index])
    if stream.freed_blocks:
        buffer.inherit_freed_blocks(buffer.host.nbytes())
    return buffer


def adopt(tensor: Tensor, index: int) -> torch.UntypedStorage:
    """Return a device storage that takes over the memory of a CPU tensor."""
    return allocate(tensor, scheduler.current(index)).as_device_storage()


def adopt_uncounted(tensor: Tensor, index: int) -> torch.UntypedStorage:
    """Like ``adopt``, for memory that is only reserved, and so does not count against the limit."""
    return HostBuffer(tensor, scheduler.current(index), MemoryUsage()).as_device_storage()


def buffer_of(storage: Any) -> HostBuffer:
    """Return the buffer behind a device storage."""
    buffer: HostBuffer | None = getattr(storage, "_sim_buffer", None)
    if buffer is None:  # torch made the storage from an address, as for DLPack. Do not count it.
        address, size = storage.data_ptr(), storage.nbytes()
        if size and not address:
            raise RuntimeError(f"A tensor on {storage.device} has no memory behind it.")
        data = flat_tensor(
            _C._construct_storage_from_data_pointer(address, HOST, size), torch.uint8
        )
        owner = scheduler.current(storage.device.index)
        buffer = storage._sim_buffer = HostBuffer(data, owner, MemoryUsage())
    return buffer


def sync_storage(storage: torch.UntypedStorage, has_moved: bool = False) -> torch.UntypedStorage:
    """Point a storage at its buffer again, if that has changed. Return the storage to use."""
    buffer = buffer_of(storage)
    if storage.nbytes() == buffer.host.nbytes() and not has_moved:
        return storage
    # Kernels read through `tensor` without a check, and it may no longer fit in the memory.
    buffer.tensor = flat_tensor(buffer.host, buffer.tensor.dtype)
    buffer.geometry = geometry_of(buffer.tensor)
    if not (storage.nbytes() and buffer.host.nbytes()):
        buffer.reallocate()
    moved = buffer.as_device_storage()
    if not hasattr(storage, "_swap_data_ptr_"):  # Before torch 2.13. Kernels use only the buffer.
        return moved
    # A swap needs equal sizes, or one side empty.
    storage._swap_data_ptr_(_C._construct_storage_from_data_pointer(0, storage.device, 0))
    storage._swap_data_ptr_(moved)
    return storage


def flat_tensor(host: Any, dtype: torch.dtype) -> Tensor:
    """Return all of a CPU storage as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=HOST).set_(host)


def bytes_of(host: torch.UntypedStorage) -> memoryview:
    """Return a view of a CPU storage. Unlike ``Tensor.numpy``, it leaves the storage resizable."""
    return memoryview((ctypes.c_ubyte * host.nbytes()).from_address(host.data_ptr())).cast("B")


def fill_uninitialized(host: torch.UntypedStorage, dtype: torch.dtype, start: int = 0) -> None:
    """Fill a CPU storage, from byte ``start`` on, with values that will be noticed."""
    if (size := host.nbytes() - start) <= 0:
        return
    if dtype in _FILL_VALUES:
        flat_tensor(host, dtype)[-(-start // dtype.itemsize) :].fill_(_FILL_VALUES[dtype])
    else:  # All ones: a NaN, or the largest unsigned integer.
        ctypes.memset(host.data_ptr() + start, 0xFF, size)


def on_device(result: Tensor, buffer: HostBuffer) -> Tensor:
    """Return a device tensor like a fresh CPU tensor, which ``buffer`` has taken over."""
    shape, strides, offset, dtype = buffer.geometry
    empty = _empty_on(buffer.index)
    tensor = empty.view(dtype)
    if result.is_conj() or result.is_neg():
        copy_conj_and_neg(result, tensor)
        copy_conj_and_neg(empty, result)
    _SET(CPU_KEYS, tensor, buffer.as_device_storage(), offset, shape, strides)
    return tensor


def write_back(tensor: Tensor, alias: Tensor, geometry: Geometry) -> None:
    """Apply to a device tensor the changes that a kernel made to its CPU alias's metadata."""
    if geometry[3].is_complex:
        copy_conj_and_neg(alias, tensor)
    storage = tensor.untyped_storage()
    host = buffer_of(storage).host
    if alias.untyped_storage() is not host:
        whole = flat_tensor(alias.untyped_storage(), alias.dtype)
        set_storage_like(tensor, adopt(whole, tensor.device.index), alias)
    elif storage.nbytes() != host.nbytes() or (alias.shape, alias.stride()) != geometry[:2]:
        set_storage_like(tensor, sync_storage(storage), alias)


def set_storage_like(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> None:
    """Call the CPU's ``set_``, which reads no data, with the geometry of ``like``."""
    _SET(CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())


def host_out_of_memory_error(error: Exception) -> Exception:
    return torch.OutOfMemoryError(
        f"{simulator.title} out of memory. The host cannot hold the simulated tensor: {error}"
    )


def unsupported_layout_error(subject: object) -> Exception:
    if simulator.is_cuda:
        return NeedsRealGpu.for_use_of(f"{subject} on sparse, quantized or strided nested tensors")
    return NotImplementedError(
        f"{subject} needs a sparse, quantized or strided nested tensor on sim, which has only "
        "dense ones. Keep such tensors on the CPU, or skip the test on sim."
    )


def copy_conj_and_neg(source: Tensor, target: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


@functools.cache
def _empty_on(index: int) -> Tensor:
    """Return an empty tensor on a device. Only DLPack can relabel a tensor's device."""
    capsule = _C._to_dlpack(torch.empty(0, dtype=torch.uint8, device=HOST))
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(address + _DLPACK_DEVICE_OFFSET)
    device[:] = [simulator.dlpack_type, index]
    return _C._from_dlpack(capsule)
