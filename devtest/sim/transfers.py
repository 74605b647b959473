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
from devtest.sim.streams import Launch, Timeline, scheduler
from devtest.tensors.tree import tensor_leaves

aten = torch.ops.aten

_copy_on_device = Kernel(aten.copy_.default)
_convert_on_device = Kernel(aten._to_copy.default)


def install() -> None:
    register(aten.copy_.default, hidden_from_modes(_copy))
    register(aten._to_copy.default, hidden_from_modes(_to_copy))
    register(aten._pin_memory.default, hidden_from_modes(_pin), "CPU")
    register(aten.is_pinned.default, hidden_from_modes(_is_pinned), "CPU")
    scheduler.after_host_wait.append(_release_finished_copies)


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):  # torch may pass a Python number.
        return target.fill_(source)
    if target.device == source.device:
        return _copy_on_device.run(target, source)  # type: ignore[no-any-return]
    if target.numel():
        _transfer(aten.copy_.default, target, source, non_blocking)
    return target


def _to_copy(
    source: Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    pin_memory: bool | None = None,
    **options: Any,
) -> Tensor:
    if device is not None and device.type == simulator.name:
        device = dispatch.device_at(dispatch.index_of(device))
    if device is None or device == source.device:
        return _convert_on_device.run(source, **options)  # type: ignore[no-any-return]
    if status.is_unusable:
        status.raise_error()
    is_to_device = device.type == simulator.name
    target = torch.empty_like(_on_host(source), device=HOST if is_to_device else device, **options)
    if is_to_device:
        target = memory.on_device(target, memory.allocate(target, scheduler.current(device.index)))
    elif non_blocking and target.is_cpu:
        _mark_as_pinned(target)
    if target.numel() and not target.is_meta:
        _transfer(aten._to_copy.default, target, source, non_blocking)
    return target


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.device.type != simulator.name:
        return tensor
    alias = memory.buffer_of(tensor.untyped_storage()).view(geometry_of(tensor))
    if tensor.is_conj() or tensor.is_neg():
        memory.copy_conj_and_neg(tensor, alias)
    return alias


def _transfer(op: object, target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Copy between two devices, one of which may be the host."""
    if status.is_unusable:
        status.raise_error()
    sides = ((source, False), (target, True))
    accesses = [
        (memory.buffer_of(tensor.untyped_storage()), geometry_of(tensor), is_write)
        for tensor, is_write in sides
        if tensor.device.type == simulator.name
    ]
    # Between two GPUs, the source's stream copies. It first waits for the target's stream.
    stream, target_stream = (scheduler.current(accesses[end][0].index) for end in (0, -1))
    if target_stream is not stream:
        stream.wait_for(target_stream.clock())
    launch = stream.launch(op)
    for buffer, geometry, is_write in accesses:
        buffer.add(launch, geometry, is_write)
    if target_stream is not stream:
        target_stream.wait_for(stream.clock())
    is_pending = (source.is_cpu or target.is_cpu) and _order_with_host(
        launch, source if source.is_cpu else target, target.is_cpu, non_blocking
    )
    copy = functools.partial(aten.copy_.default, _on_host(target), _on_host(source))
    if stream.capture:
        if not target.is_cpu:
            stream.capture.save_memory(accesses[-1][0])
        stream.capture.add(op, accesses, copy)
    if not (stream.capture and target.is_cpu):
        copy()
    if is_pending and not stream.capture:
        _watch(launch, source if source.is_cpu else target, target.is_cpu)


def _order_with_host(launch: Launch, host: Tensor, is_write: bool, non_blocking: bool) -> bool:
    """Wait if a copy from or to the host would. Return whether it may still use ``host`` later."""
    stream, storage = launch[0], host.untyped_storage()
    # torch stages any other layout through a temporary tensor in pageable memory.
    is_direct = _is_pinned(host) and _is_dense(host)
    if is_direct:
        vars(storage).setdefault("_sim_copies", AccessHistory(None))
        storage._sim_copies.add(launch, geometry_of(host), is_write)  # type: ignore[attr-defined]
    if not non_blocking:
        scheduler.synchronize_stream(stream, f"A copy {'to' if is_write else 'from'} the host")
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


def _is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, "_sim_pinned") or native.is_from_pinned_allocator(storage)


# Copies that the host has not waited for


class _UnfinishedCopy(NamedTuple):
    launch: Launch
    is_write: bool
    tensor: weakref.ref[Tensor]
    """The tensor that owns the memory."""
    span: slice
    checksum: int


_unfinished: dict[Timeline, dict[tuple[int, int], _UnfinishedCopy]] = {}
"""For each stream, the last copy from or to each place in pinned memory."""
_watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _watch(launch: Launch, host: Tensor, is_write: bool) -> None:
    owner = host if host._base is None else host._base
    for tensor in (host, owner):
        _check_uses_of(tensor)
    start = int(host.storage_offset()) * host.itemsize
    span, key = slice(start, start + host.nbytes), (id(owner), start)
    copies = _unfinished.setdefault(launch[0], {})
    if is_write:  # The device has changed the memory, as it may.
        for each in _unfinished.values():
            for other in [other for other in each if other[0] == id(owner)]:
                del each[other]
    elif earlier := copies.pop(key, None):
        _check_unchanged(earlier)
    reference = weakref.ref(owner, lambda _: copies.pop(key, None))
    copies[key] = _UnfinishedCopy(launch, is_write, reference, span, _checksum(owner, span))


def _check_uses_of(tensor: Tensor) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = PendingCopy
        _watched[id(tensor)] = tensor


def _checksum(tensor: Tensor, span: slice) -> int:
    return zlib.crc32(memory.bytes_of(tensor.untyped_storage())[span])


def _check_unchanged(copy: _UnfinishedCopy) -> None:
    """Find a write that ``PendingCopy`` cannot see: one through NumPy, or through an older view."""
    tensor = copy.tensor()
    if tensor is not None and _checksum(tensor, copy.span) != copy.checksum:
        site = dispatch.format_site(dispatch.call_site())
        access = f"the host writes it through NumPy or another view, before {site}"
        raise races.unfinished_copy_error(copy.launch, copy.is_write, access)


def _release_finished_copies() -> None:
    if not (_unfinished or _watched):
        return
    with _C.DisableTorchFunction():
        for key, tensor in list(_watched.items()):
            history = getattr(tensor.untyped_storage(), "_sim_copies", None)
            launches = history.accesses.values() if history else ()
            if all(number <= stream.completed for stream, number, _, _ in launches):
                tensor.__class__ = Tensor
                _watched.pop(key, None)
        finished: list[_UnfinishedCopy] = []
        for stream, copies in list(_unfinished.items()):
            keys = [key for key, copy in list(copies.items()) if copy.launch[1] <= stream.completed]
            finished += filter(None, [copies.pop(key, None) for key in keys])
            if not copies:
                _unfinished.pop(stream, None)
        for copy in finished:
            _check_unchanged(copy)


_READS_WITHOUT_AN_OPERATOR = {
    *("numpy", "tolist", "__array__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__")
}


class PendingCopy(Tensor):
    """The class of a pinned tensor while a ``non_blocking`` copy may be reading or writing it."""

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With its own class, the tensor prints, pickles and copies as any other does.
        tensors: list[Tensor] = [x for x in tensor_leaves((args, kwargs)) if type(x) is cls]
        for tensor in tensors:
            tensor.__class__ = Tensor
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
                    tensor.__class__ = cls


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided


def _check_host_access(what: object, tensor: Tensor, is_write: bool) -> None:
    if history := getattr(tensor.untyped_storage(), "_sim_copies", None):
        history.check_host_access(what, geometry_of(tensor), is_write)


class _HostAccessMode(EagerDispatchMode):
    """Checks the tensors that the CPU's operators read and write."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        with _C.DisableTorchFunction():
            tensors = list(tensor_leaves((args, kwargs)))
            devices = [kwargs.get("device"), *(tensor.device for tensor in tensors)]
            is_transfer = name in ("copy_", "_to_copy") and any(
                device and device.type == simulator.name for device in devices
            )
            reads_no_data = op.is_view or name.endswith("_like") or name.startswith(("new_", "is_"))
            if not (is_transfer or reads_no_data):
                written = set(map(id, tensor_leaves(mutated_arguments(op, args, kwargs))))
                for tensor in filter(_is_plain_cpu_tensor, tensors):
                    _check_host_access(op, tensor, id(tensor) in written)
        return op(*args, **kwargs)
