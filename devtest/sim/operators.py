"""The kernel that each of aten's operators, and each collective, gets on sim."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim import memory
from devtest.sim.dispatch import (
    AUTOGRAD_KEY,
    CPU,
    KEY,
    NAME,
    current,
    hidden_from_modes,
    index_of,
    overload,
    register,
    register_fallback,
    uncompiled,
)
from devtest.sim.launch import Function, fault, kernel_for, traits_of
from devtest.sim.memory import HOST

aten = torch.ops.aten

# These have one kernel for all devices, but it branches on the device and has no case for sim.
_BRANCH_ON_DEVICE = (
    *("aten::convolution", "aten::_convolution", "aten::convolution_backward"),
    *("aten::conj_physical_", "aten::mode.values"),
)
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")


def install() -> None:
    kernels = {op: _view(op) if op.is_view else kernel_for(op) for op in _with_cpu_kernels()}
    for op, kernel in (kernels | _special_kernels()).items():
        register(op, kernel)
    for op, composite in _FUSED_CELLS.items():
        register(op, composite, KEY, AUTOGRAD_KEY)
    for layout in _OTHER_LAYOUTS:
        register_fallback(_raise_unsupported_layout, layout + KEY)
    _install_transfers()
    _install_collectives()


def _with_cpu_kernels() -> list[OpOverload]:
    """List aten's operators that have a CPU kernel. A CPU-only custom operator must fail on sim."""
    names = [
        name
        for name in _C._dispatch_get_registrations_for_dispatch_key("CPU")
        if name.startswith("aten::")
        and not _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    ]
    return list(map(overload, [*names, *_BRANCH_ON_DEVICE]))


def _special_kernels() -> dict[OpOverload, Function]:
    on_host: dict[OpOverload, Function] = {
        aten.empty.memory_format: functools.partial(_poisoned, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_poisoned, aten.empty_strided.default),
        aten.resize_.default: _resize,
        aten._efficientzerotensor.default: aten.zeros.default,  # The real one has no memory.
        aten._lazy_clone.default: aten.clone.default,
    }
    return {
        **{op: kernel_for(op, function) for op, function in on_host.items()},
        aten.set_.default: hidden_from_modes(lambda tensor: tensor.set_(tensor.new_empty(0))),
        aten.set_.source_Tensor: _view(aten.set_.source_Tensor),
        aten.set_.source_Storage: _view(aten.set_.source_Storage),
        aten.set_.source_Storage_storage_offset: hidden_from_modes(_set_storage),
        # False keeps nn.TransformerEncoder off its fast path, which needs nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: uncompiled(lambda tensor, mask: False),
        aten.record_stream.default: uncompiled(lambda tensor, stream: None),
    }


def _view(op: OpOverload) -> Function:
    """Return the CPU's kernel of a view. It reads no data, so it accepts a sim tensor."""
    return hidden_from_modes(lambda *args, **kwargs: op.redispatch(CPU, *args, **kwargs))


def _poisoned(allocate: Function, *args: Any, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    fresh: Tensor = allocate(*args, **options)
    memory.poison(fresh.untyped_storage(), fresh.dtype)
    return fresh


def _resize(alias: Tensor, size: list[int], **options: Any) -> Tensor:
    host = alias.untyped_storage()
    before = host.nbytes()
    alias.resize_(size, **options)
    memory.poison(host, alias.dtype, before)
    return alias


def _set_storage(tensor: Tensor, storage: Any, *geometry: Any) -> Tensor:
    """Implement ``set_`` by applying it on the CPU first, where a storage can grow to fit."""
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage '
            f'on different device "{storage.device}". The devices must match.'
        )
    host = memory.buffer_of(storage).host
    before = host.nbytes()
    alias = torch.empty(0, dtype=tensor.dtype, device=memory.HOST)
    aten.set_.source_Storage_storage_offset(alias, host, *geometry)
    memory.poison(host, tensor.dtype, before)
    memory.set_storage_like(tensor, memory.sync_storage(storage), alias)
    return tensor


@uncompiled
def _raise_unsupported_layout(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    raise memory.unsupported_layout_error(op)


# Moving data and parameters between the host and the devices


def _install_transfers() -> None:
    register(aten.copy_.default, hidden_from_modes(_copy))
    register(aten._to_copy.default, hidden_from_modes(_to_copy))
    register(aten._has_compatible_shallow_copy_type.default, _can_swap_data, KEY, AUTOGRAD_KEY)
    register(aten._pin_memory.default, hidden_from_modes(_pin), "CPU")
    register(aten.is_pinned.default, hidden_from_modes(_is_pinned), "CPU")


@functools.cache
def follow_current_device() -> None:
    """Make ``.to("sim")`` mean the current device, where torch would always pick ``sim:0``.

    It slows every ``to`` in the process, so it waits until a device other than 0 is selected.
    """
    for op in (aten.to.device, aten.to.dtype_layout):
        register(op, functools.partial(_to, op), "CPU", "AutogradCPU", KEY, AUTOGRAD_KEY)


@uncompiled
def _to(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    def with_index(value: Any) -> Any:
        is_bare = isinstance(value, torch.device) and value == torch.device(NAME)
        return torch.device(NAME, current.index) if is_bare else value

    with _C.DisableTorchFunction():
        named = {name: with_index(value) for name, value in kwargs.items()}
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *map(with_index, args), **named)


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):  # torch has unwrapped a scalar.
        _wait(target.device, target.device, non_blocking)
        _on_cpu(target).copy_(source)
        return target
    _wait(source.device, target.device, non_blocking)
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def _to_copy(
    source: Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    pin_memory: bool | None = None,
    **options: Any,
) -> Tensor:
    device = device or source.device
    _wait(source.device, device, non_blocking)
    if device.type != NAME:
        return aten._to_copy.default(_on_cpu(source), device=device, **options)  # type: ignore[no-any-return]
    index = index_of(device)
    return memory.on_device(aten._to_copy.default(_on_cpu(source), device=HOST, **options), index)


def _wait(source: torch.device, target: torch.device, non_blocking: bool) -> None:
    """Synchronize if this copy would on a GPU. Any copy to the host does, as its data is read."""
    if fault.reported or target == HOST or (source == HOST and not non_blocking):
        fault.synchronize()


def _on_cpu(tensor: Tensor) -> Tensor:
    return memory.on_host(tensor) if tensor.device.type == NAME else tensor


@uncompiled
def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Let ``module.to("sim")`` keep its parameter objects, which an optimizer may hold."""
    with _C.DisableTorchFunction():
        return all(
            _C._dispatch_keys(each).has(_C.DispatchKey.Dense) and each.device.type in ("cpu", NAME)
            for each in (tensor, other)
        )


def _pin(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    pinned = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    pinned.untyped_storage()._sim_pinned = True  # type: ignore[attr-defined]
    return pinned


def _is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    return hasattr(tensor.untyped_storage(), "_sim_pinned")


# LSTM and GRU call these fused cells on any device but the CPU, which has no kernels for them.


@uncompiled
def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, _no_workspace(cell)


@uncompiled
def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), _no_workspace(hidden)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _no_workspace(like: Tensor) -> Tensor:
    """Return an empty workspace. Autograd differentiates these cells without the fused backward."""
    return like.new_empty(0)


_FUSED_CELLS = {
    torch.ops.aten._thnn_fused_lstm_cell.default: _lstm,
    torch.ops.aten._thnn_fused_gru_cell.default: _gru,
}


# torch.distributed, for which gloo works on the CPU aliases


def _install_collectives() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    dist.Backend.default_device_backend_map[NAME] = dist.Backend.GLOO
    dist.Backend.backend_capability[dist.Backend.GLOO].append(NAME)
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
        for name in _C._dispatch_get_registrations_for_dispatch_key(KEY):
            if name.startswith("c10d::"):
                op = overload(name)
                register(op, kernel_for(op, functools.partial(_on_gloo, op)))


def _on_gloo(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a collective on the CPU aliases, first adding the CPU to a group made for sim alone."""
    names = traits_of(op).parameters
    group = dist.ProcessGroup.unbox(dict(zip(names, args, strict=False))["process_group"])
    if HOST not in group._device_types:
        backend = group._get_backend(torch.device(NAME))
        group._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, backend)
    return op(*args, **kwargs)
