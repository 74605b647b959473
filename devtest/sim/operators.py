"""Choosing and registering the kernel of each of aten's operators."""

import functools
import math
import re
import warnings
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest._base.simulation_errors import NeedsRealGpu
from devtest.sim import dispatch, gpu_kernels, memory, restrictions, streams, transfers
from devtest.sim.dispatch import CPU_KEYS, HOST, Function, hidden_from_modes, simulator, uncompiled
from devtest.sim.launch import Kernel, kernel_for
from devtest.sim.status import needing_a_gpu

aten = torch.ops.aten

# These have one kernel for all devices, but it branches on the device.
_BRANCH_ON_DEVICE = (
    *("aten::convolution", "aten::_convolution", "aten::convolution_backward"),
    *("aten::conj_physical_", "aten::mode.values"),
)
# These also have a composite kernel, which rounds after each step.
_FUSED_ON_CUDA = ("aten::silu_backward", "aten::mish_backward")
# Only the first two need a kernel. The others, and clone, would otherwise write their result twice.
_FACTORIES = (
    *("aten::empty.memory_format", "aten::empty_strided"),
    *("aten::zeros", "aten::ones", "aten::rand", "aten::randn"),
)
_OWN_NAMESPACES = ("aten::", "c10d::", "prims::")
_COMPILED_KERNEL = re.compile(r"(?m)^CUDA: registered at \S+\.(cu|cpp|cc|cxx|h):")
_SMALL_TENSOR = 2**16
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")


def install() -> None:
    kernels = _kernels_that_need_a_driver() if simulator.is_cuda else {}
    for op in _with_cpu_kernels():
        kernels[op] = _cpu_kernel_itself(op) if op.is_view else kernel_for(op)
    kernels |= _special_kernels()
    composites = gpu_kernels.composite_kernels()
    if simulator.is_cuda:
        composites |= gpu_kernels.cuda_composite_kernels()
    composites[aten._has_compatible_shallow_copy_type.default] = _can_swap_data
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
        for op, kernel in kernels.items():
            dispatch.register(op, kernel)
        for op, kernel in composites.items():
            dispatch.register_composite(op, kernel)
        for layout in _OTHER_LAYOUTS:
            _refuse_layout(layout + simulator.dispatch_key)
    if simulator.is_cuda:
        dispatch.library("_").fallback(_raise_no_kernel, "CUDA")
        _replace_kernels_of_extensions()


def _with_cpu_kernels() -> list[OpOverload]:
    """List aten's operators that both the CPU and CUDA have. Other CPU-only operators must fail."""
    ops = [
        op
        for op in dispatch.registered_for("CPU")
        if not _has_kernel(op, "CompositeImplicitAutograd")
        and op.overloadpacket.__name__ not in restrictions.CPU_ONLY
    ]
    return [*ops, *map(dispatch.overload, (*_BRANCH_ON_DEVICE, *_FUSED_ON_CUDA))]


def _has_kernel(op: OpOverload, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _kernels_that_need_a_driver() -> dict[OpOverload, Function]:
    """Return a replacement for each kernel of a CUDA build that has no counterpart on the CPU."""
    ops = (op for op in dispatch.registered_for("CUDA") if not _has_kernel(op, "CPU"))
    return {op: _cpu_kernel_itself(op) if _runs_on_cpu(op) else needing_a_gpu(op) for op in ops}


def _runs_on_cpu(op: OpOverload) -> bool:
    """Return whether an operator has a kernel for the CPU, or one for any device."""
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")


@uncompiled
def _raise_no_kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    """Explain why an operator has no CUDA kernel. A CPU build lacks those that only CUDA has."""
    if not _runs_on_cpu(op):
        raise NeedsRealGpu.for_use_of(op)
    raise NotImplementedError(
        f"Could not run '{op.name()}' with arguments from the 'CUDA' backend. It has a kernel only "
        "for the CPU."
    )


def _replace_kernels_of_extensions() -> None:
    """Keep the compiled CUDA kernels of other packages from running, since they need the driver.

    torch announces no new operator, so this acts when Python first looks one up in ``torch.ops``.
    """
    find = torch._ops._get_packet

    def find_and_replace(name: str, module: str) -> Any:
        packet, overloads = find(name, module)
        if packet is not None and not name.startswith(_OWN_NAMESPACES):
            for overload in overloads:
                _replace_compiled_kernel(f"{name}.{overload}".removesuffix("."))
        return packet, overloads

    torch._ops._get_packet = find_and_replace


def _replace_compiled_kernel(name: str) -> None:
    if not (_C._dispatch_has_kernel(name) and _COMPILED_KERNEL.search(_C._dispatch_dump(name))):
        return

    @functools.cache
    def choose_kernel() -> Function:
        op = dispatch.overload(name)
        return kernel_for(op) if _has_kernel(op, "CPU") else needing_a_gpu(op)

    kernel = uncompiled(lambda *args, **kwargs: choose_kernel()(*args, **kwargs))
    with warnings.catch_warnings(action="ignore"):
        dispatch.library(name.partition("::")[0]).m.impl(name, "CUDA", kernel, False)


def _special_kernels() -> dict[OpOverload, Function]:
    on_host: dict[OpOverload, Function] = {
        aten.resize_.default: _resize,
        aten._efficientzerotensor.default: aten.zeros.default,  # A ZeroTensor has no memory.
        aten._lazy_clone.default: aten.clone.default,
        **gpu_kernels.host_kernels(),
    }
    return {
        **{op: kernel_for(op, function) for op, function in on_host.items()},
        **{op: _factory(op) for op in map(dispatch.overload, _FACTORIES)},
        aten.clone.default: kernel_for(aten.clone.default),
        aten.set_.default: hidden_from_modes(lambda tensor: tensor.set_(tensor.new_empty(0))),
        aten.set_.source_Tensor: _cpu_kernel_itself(aten.set_.source_Tensor),
        aten.set_.source_Storage: _cpu_kernel_itself(aten.set_.source_Storage),
        aten.set_.source_Storage_storage_offset: hidden_from_modes(_set_storage),
        # False keeps nn.TransformerEncoder off its fast path, which needs nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: uncompiled(lambda tensor, mask: False),
        aten.native_dropout.default: hidden_from_modes(_dropout),
        aten.fill_.Tensor: hidden_from_modes(_fill),
        aten.record_stream.default: hidden_from_modes(_record_stream),
    }


def _cpu_kernel_itself(op: OpOverload) -> Function:
    """Return the CPU's kernel of an operator that touches no data itself, such as a view."""
    return hidden_from_modes(functools.partial(op._handle.redispatch_boxed, CPU_KEYS))


def _filled_empty(allocate: Function, *args: Any, **options: Any) -> Tensor:
    fresh: Tensor = allocate(*args, **options)
    memory.fill_uninitialized(fresh.untyped_storage(), fresh.dtype)
    return fresh


def _factory(op: OpOverload) -> Function:
    """Return the kernel of a factory. It checks for room before the host has to provide it."""
    is_empty = op.overloadpacket.__name__.startswith("empty")
    kernel = Kernel(
        getattr(op.overloadpacket, "generator", op),
        functools.partial(_filled_empty, op._op) if is_empty else None,
    )

    def allocate(shape: list[int], *args: Any, **options: Any) -> Any:
        if options.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        # With a stride of 0, the shape says nothing of the size.
        if (count := math.prod(shape)) > _SMALL_TENSOR and not (is_empty and args and 0 in args[0]):
            index = dispatch.index_of(options.get("device"))
            dtype = options.get("dtype") or torch.get_default_dtype()
            memory.usage[index].check_room(count * dtype.itemsize, index)
        return kernel.run(shape, *args, **options)

    return hidden_from_modes(allocate)


def _dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Draw the mask with ``bernoulli_``, which takes a generator, unlike the CPU's own kernel."""
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - p)
    return tensor.mul(mask).mul_(0 if p == 1 else 1 / (1 - p)), mask


_fill_on_device = Kernel(aten.fill_.Tensor)


def _fill(tensor: Tensor, value: Tensor) -> Any:
    """As in torch's ``Fill.cpp``, a value from another device is read on the host."""
    if value.device != tensor.device and not value.ndim:
        return tensor.fill_(value.item())
    return _fill_on_device.run(tensor, value)


def _resize(alias: Tensor, size: list[int], **options: Any) -> Tensor:
    host = alias.untyped_storage()
    before = host.nbytes()
    alias.resize_(size, **options)
    memory.fill_uninitialized(host, alias.dtype, before)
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
    alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    aten.set_.source_Storage_storage_offset(alias, host, *geometry)
    memory.fill_uninitialized(host, tensor.dtype, before)
    memory.set_storage_like(tensor, memory.sync_storage(storage), alias)
    return tensor


def _record_stream(tensor: Tensor, stream: _C.Stream) -> None:
    memory.buffer_of(tensor.untyped_storage()).record_stream(streams.timeline_of(stream))


def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Let ``module.to(device)`` keep its parameter objects, which an optimizer may hold."""
    with _C.DisableTorchFunction():
        transfers.before_data_swap(tensor, other)
        keys = [_C._dispatch_keys(each) for each in (tensor, other)]
        are_dense = all(each.has(_C.DispatchKey.Dense) for each in keys)
        return are_dense and {tensor.device.type, other.device.type} <= {"cpu", simulator.name}


def _refuse_layout(key: str) -> None:
    dispatch.library("_").fallback(_raise_unsupported_layout, key)
    for op in dispatch.registered_for(key):
        dispatch.register(op, functools.partial(_raise_unsupported_layout, op), key)


@uncompiled
def _raise_unsupported_layout(op: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    raise memory.unsupported_layout_error(op)
