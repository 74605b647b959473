"""Copies between the host and the devices, pinned memory, and copies that have not finished.

The rules are those of ``aten/src/ATen/native/cuda/Copy.cu``, and of "API synchronization behavior"
in CUDA's documentation. Only a ``non_blocking`` copy from or to pinned memory can still be running
when the call returns. Until the host waits for it, the pinned tensor has the class ``PendingCopy``,
which checks each use.
"""

import functools
import weakref
import zlib
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

from devtest._compat.torch_ops import EagerDispatchMode, mutated_arguments
from devtest.sim import dispatch, memory, native, races
from devtest.sim.dispatch import HOST, hidden_from_modes, register, simulator, uncompiled
from devtest.sim.launch import Kernel
from devtest.sim.races import AccessHistory, geometry_of
from devtest.sim.status import status
from devtest.sim.streams import Launch, scheduler
from devtest.tensors.tree import tensor_leaves

aten = torch.ops.aten

_copy_on_device = Kernel(aten.copy_.default)
_convert_on_device = Kernel(aten._to_copy.default)


def install() -> None:
    register(aten.copy_.default, hidden_from_modes(_copy))
    register(aten._to_copy.default, hidden_from_modes(_to_copy))
    register(aten._pin_memory.default, hidden_from_modes(_pin), "CPU")
    register(aten.is_pinned.default, hidden_from_modes(is_pinned), "CPU")


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):  # torch may pass a Python number.
        return target.fill_(source)
    if target.device == source.device:
        return _copy_on_device.run(target, source)  # type: ignore[no-any-return]
    if target.numel():
        _transfer(_End.of(target), _End.of(source), non_blocking)
    return target


def _to_copy(
    source: Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    pin_memory: bool | None = None,
    **options: Any,
) -> Tensor:
    if is_to_device := device is not None and device.type == simulator.name:
        index = dispatch.index_of(device)
        device = dispatch.device_at(index)
    if device is None or device == source.device:
        return _convert_on_device.run(source, **options)  # type: ignore[no-any-return]
    start = _End.of(source)
    host = result = torch.empty_like(start.host, device=HOST if is_to_device else device, **options)
    buffer = None
    if is_to_device:
        buffer = memory.allocate(host, scheduler.current(index))
        result = memory.on_device(host, buffer)
    elif non_blocking and host.is_cpu:
        _mark_as_pinned(host)
    if host.is_cpu and host.numel():
        _transfer(_End(host, buffer), start, non_blocking)
    return result


class _End(NamedTuple):
    """The source or the target of a copy."""

    host: Tensor
    """The tensor itself if it is on the host, and otherwise its CPU alias."""
    buffer: memory.HostBuffer | None

    @classmethod
    def of(cls, tensor: Tensor) -> "_End":
        if status.is_unusable:
            status.raise_error()
        if tensor.is_cpu or tensor.is_meta:
            return cls(tensor, None)
        buffer, geometry = memory.buffer_of(tensor.untyped_storage()), geometry_of(tensor)
        return cls(buffer.alias(tensor, geometry), buffer)


def _transfer(target: _End, source: _End, non_blocking: bool) -> None:
    """Copy between two devices, one of which may be the host."""
    accesses = [
        (end.buffer, geometry_of(end.host), end is target) for end in (source, target) if end.buffer
    ]
    # Between two GPUs, the source's stream copies, and the two streams wait for each other.
    stream = target_stream = scheduler.current(accesses[0][0].index)
    if len(accesses) == 2:
        target_stream = scheduler.current(accesses[1][0].index)
        stream.wait_for(target_stream.clock())
    launch = stream.launch("a copy", own_frames=3)
    for buffer, geometry, is_write in accesses:
        buffer.add(launch, geometry, is_write)
    host, is_to_host = (source.host, False) if target.buffer else (target.host, True)
    if len(accesses) == 2:
        target_stream.wait_for(stream.clock())
    is_pending = len(accesses) == 1 and _order_with_host(launch, host, is_to_host, non_blocking)
    if capture := stream.capture:
        ends = target.host, source.host, host if is_pending else None
        capture.add(launch[2], accesses, functools.partial(_replay, *ends, stream.index))
        if target.buffer:
            capture.save_memory(target.buffer)
    if not (capture and is_to_host):
        target.host.copy_(source.host)
    if is_pending and not capture:
        _watch(launch, host, is_to_host)


def _replay(target: Tensor, source: Tensor, pinned: Tensor | None, index: int) -> None:
    """Repeat a captured copy. If one end is pinned, the host has to wait for it again."""
    launch = scheduler.current(index).launch("a copy in a graph")
    if pinned is not None:
        _order_with_host(launch, pinned, pinned is target, non_blocking=True)
    target.copy_(source)
    if pinned is not None:
        _watch(launch, pinned, pinned is target)


def _order_with_host(launch: Launch, host: Tensor, is_write: bool, non_blocking: bool) -> bool:
    """Wait if a copy from or to the host would. Return whether it may still use ``host`` later."""
    stream, storage = launch[0], host.untyped_storage()
    # torch stages any other layout through a temporary tensor in pageable memory.
    may_race = non_blocking or hasattr(storage, "_sim_copies")
    is_direct = may_race and is_pinned(host) and _is_dense(host)
    if is_direct:
        vars(storage).setdefault("_sim_copies", AccessHistory(None))
        storage._sim_copies.add(launch, geometry_of(host), is_write)  # type: ignore[attr-defined]
    if may_race:
        _before_copy(storage, is_write)
    if not non_blocking:
        scheduler.synchronize_stream(stream, "a blocking copy")
    elif not is_direct and stream.capture:
        stream.capture.forbid("a copy uses host memory that is not pinned")
    elif not is_direct and is_write:
        scheduler.wait_on_host(stream.clock())
    return non_blocking and is_direct


def _is_dense(tensor: Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 == tensor.numel()


# Pinned memory


def _pin(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    if status.is_in_bad_fork:
        status.raise_error()
    return _mark_as_pinned(tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor))


def _mark_as_pinned(tensor: Tensor) -> Tensor:
    tensor.untyped_storage()._sim_pinned = True  # type: ignore[attr-defined]
    return tensor


def is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, "_sim_pinned") or native.is_from_pinned_allocator(storage)


# Copies that the host has not waited for


# The memory can also be reached through NumPy, or through a tensor that the copy was not given. So
# the source of an upload is compared with its checksum at the wait. The target of a download holds
# NaN until then, if there is such another way to it.


class _Upload(NamedTuple):
    launch: Launch
    storage: weakref.ref[torch.UntypedStorage]
    span: slice
    checksum: int


class _Download(NamedTuple):
    launch: Launch
    storage: torch.UntypedStorage
    span: slice
    data: bytes


_uploads: dict[tuple[int, int], _Upload] = {}
"""The last unfinished copy from each place in pinned memory."""
_downloads: dict[int, list[_Download]] = {}
"""The downloads whose targets hold NaN, by the id of their storage."""
_watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _watch(launch: Launch, host: Tensor, is_write: bool) -> None:
    scheduler.after_host_wait = _release_finished_copies
    owner, storage = host if host._base is None else host._base, host.untyped_storage()
    for tensor in (host, owner):
        _check_uses_of(tensor)
    start = int(host.storage_offset()) * host.itemsize
    span, key = slice(start, start + host.nbytes), (id(storage), start)
    if not is_write:
        if earlier := _uploads.pop(key, None):
            _check_unchanged(earlier)
        reference = weakref.ref(storage, lambda _: _uploads.pop(key, None))
        _uploads[key] = _Upload(launch, reference, span, _checksum(storage, span))
    elif _C._storage_Use_Count(storage._cdata) > len({id(storage), id(owner), id(host)}):
        target = memory.bytes_of(storage)[span]
        download = _Download(launch, storage, span, bytes(target))
        _downloads.setdefault(id(storage), []).append(download)
        target[:] = b"\xff" * len(target)


def _before_copy(storage: torch.UntypedStorage, is_write: bool) -> None:
    """Let a copy see the downloads that came before it, and change what has been uploaded."""
    _deliver(id(storage), only_finished=False)
    if is_write:
        for key, upload in list(_uploads.items()):
            if upload.storage() is storage:
                _uploads.pop(key, None)


def _deliver(storage_id: int, *, only_finished: bool) -> None:
    for download in _downloads.pop(storage_id, ()):
        if only_finished and not _has_finished(download.launch):
            _downloads.setdefault(storage_id, []).append(download)
        else:
            memory.bytes_of(download.storage)[download.span] = download.data


def _check_uses_of(tensor: Tensor) -> None:
    if pending_class := _PENDING_CLASSES.get(type(tensor)):
        tensor.__class__ = pending_class
        _watched[id(tensor)] = tensor


def before_data_swap(tensor: Tensor, data: Tensor) -> None:
    """Check the uses of a parameter too, if its new data is not there yet."""
    if id(data) in _watched:
        _check_uses_of(tensor)


def _checksum(storage: torch.UntypedStorage, span: slice) -> int:
    return zlib.crc32(memory.bytes_of(storage)[span])


def _check_unchanged(copy: _Upload) -> None:
    """Find a write that ``PendingCopy`` cannot see: one through NumPy, or through an older view."""
    storage = copy.storage()
    if storage is not None and _checksum(storage, copy.span) != copy.checksum:
        site = dispatch.format_site(dispatch.call_site())
        access = f"the host writes it through NumPy or another view, before {site}"
        raise races.unfinished_copy_error(copy.launch, False, access)


def _release_finished_copies() -> None:
    with _C.DisableTorchFunction():
        for key, tensor in list(_watched.items()):
            history = getattr(tensor.untyped_storage(), "_sim_copies", None)
            launches = history.accesses.values() if history else ()
            if all(map(_has_finished, launches)):
                tensor.__class__ = _ORIGINAL_CLASSES.get(type(tensor), type(tensor))
                _watched.pop(key, None)
        for storage_id in list(_downloads):
            _deliver(storage_id, only_finished=True)
        keys = [key for key, upload in list(_uploads.items()) if _has_finished(upload.launch)]
        finished = list(filter(None, [_uploads.pop(key, None) for key in keys]))
        if not (_uploads or _downloads or _watched):
            scheduler.after_host_wait = None
        for upload in finished:
            _check_unchanged(upload)


def _has_finished(launch: Launch) -> bool:
    return launch[1] <= launch[0].completed


_READS_WITHOUT_AN_OPERATOR = {
    *("numpy", "tolist", "__array__", "__repr__", "__format__", "__deepcopy__")
}


class PendingCopy(Tensor):
    """The class of a pinned tensor while a ``non_blocking`` copy may be reading or writing it."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With its own class, the tensor prints, pickles and copies as any other does.
        tensors = tensor_leaves((args, kwargs))
        tensors = list({id(x): x for x in tensors if type(x) in _ORIGINAL_CLASSES}.values())
        for tensor in tensors:
            tensor.__class__ = _ORIGINAL_CLASSES[type(tensor)]
        try:
            if getattr(func, "__name__", "") in _READS_WITHOUT_AN_OPERATOR:
                _check_host_access(f"Tensor.{func.__name__}", tensors[0], is_write=False)
            with _HostAccessMode():
                result = func(*args, **(kwargs or {}))
            storages = {id(tensor.untyped_storage()) for tensor in tensors}
            for view in filter(_is_plain_cpu_tensor, tensor_leaves(result)):
                if id(view.untyped_storage()) in storages and id(view) not in _watched:
                    _check_uses_of(view)
            return result
        finally:
            for tensor in tensors:
                if id(tensor) in _watched:
                    _check_uses_of(tensor)


class PendingParameter(PendingCopy, torch.nn.Parameter):
    """The class of a parameter whose data is such a tensor."""


_PENDING_CLASSES: dict[type, Any] = {Tensor: PendingCopy, torch.nn.Parameter: PendingParameter}
_ORIGINAL_CLASSES = {pending: original for original, pending in _PENDING_CLASSES.items()}


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return type(tensor) in _PENDING_CLASSES and tensor.is_cpu and tensor.layout is torch.strided


def _check_host_access(what: object, tensor: Tensor, is_write: bool) -> None:
    if history := getattr(tensor.untyped_storage(), "_sim_copies", None):
        history.check_host_access(what, geometry_of(tensor), is_write)


def check_serialization(storage: object) -> None:
    """Check a storage as its bytes are saved, which is after all its tensors have been pickled."""
    history = getattr(storage, "_sim_copies", None)
    if history and isinstance(storage, torch.UntypedStorage):
        whole = torch.Size([storage.nbytes()]), (1,), 0, torch.uint8
        history.check_host_access("serialization", whole, is_write=False)


class _HostAccessMode(EagerDispatchMode):
    """Checks the tensors that the CPU's operators read and write."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        with _C.DisableTorchFunction():
            tensors = list(tensor_leaves((args, kwargs)))
            devices = [kwargs.get("device"), *(tensor.device for tensor in tensors)]
            is_transfer = name in ("copy_", "_to_copy", "_foreach_copy_") and any(
                device and device.type == simulator.name for device in devices
            )
            reads_no_data = op.is_view or name.endswith("_like") or name.startswith(("new_", "is_"))
            if not (is_transfer or reads_no_data):
                written = set(map(id, tensor_leaves(mutated_arguments(op, args, kwargs))))
                for tensor in filter(_is_plain_cpu_tensor, tensors):
                    _check_host_access(op, tensor, id(tensor) in written)
        return op(*args, **kwargs)
