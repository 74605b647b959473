"""Which kernel each of aten's operators gets on sim."""

import functools
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim import aliases, memory, recurrent, transfers
from devtest.sim.dispatch import (
    AUTOGRAD_KEY,
    CPU,
    KEY,
    overload,
    register,
    register_fallback,
    uncompiled,
    unobserved,
)
from devtest.sim.launch import Function, kernel_for

aten = torch.ops.aten

# One kernel serves every device here, but it picks an implementation from those that it knows.
_BRANCH_ON_DEVICE = (
    *("aten::convolution", "aten::_convolution", "aten::convolution_backward"),
    *("aten::conj_physical_", "aten::mode.values"),
)
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")


def install() -> None:
    kernels = {op: _view(op) if op.is_view else kernel_for(op) for op in _with_cpu_kernels()}
    for op, kernel in (kernels | _special_kernels()).items():
        register(op, kernel)
    for op, composite in recurrent.CELLS.items():
        register(op, composite, KEY, AUTOGRAD_KEY)
    for layout in _OTHER_LAYOUTS:
        register_fallback(_refuse_layout, layout + KEY)
    transfers.install()


def _with_cpu_kernels() -> list[OpOverload]:
    """Other namespaces are left out: a custom operator for the CPU alone has to fail on sim."""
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
        aten.set_.default: unobserved(lambda tensor: tensor.set_(tensor.new_empty(0))),
        aten.set_.source_Tensor: _view(aten.set_.source_Tensor),
        aten.set_.source_Storage: _view(aten.set_.source_Storage),
        aten.set_.source_Storage_storage_offset: unobserved(_set_storage),
        # A "no" keeps nn.TransformerEncoder off its fast path, which needs nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: uncompiled(lambda tensor, mask: False),
        aten.record_stream.default: uncompiled(lambda tensor, stream: None),
    }


def _view(op: OpOverload) -> Function:
    """The CPU's kernel of a view touches no data, so it can be given the sim tensor itself."""
    return unobserved(lambda *args, **kwargs: op.redispatch(CPU, *args, **kwargs))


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
    """Try it on the CPU first, where a storage that is too small can grow."""
    if storage.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage '
            f'on different device "{storage.device}". The devices must match.'
        )
    host = memory.block_of(storage).host
    before = host.nbytes()
    alias = torch.empty(0, dtype=tensor.dtype, device=memory.HOST)
    aten.set_.source_Storage_storage_offset(alias, host, *geometry)
    memory.poison(host, tensor.dtype, before)
    aliases.bind(tensor, memory.follow(storage), alias)
    return tensor


@uncompiled
def _refuse_layout(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    raise aliases.unsupported_layout(op)
