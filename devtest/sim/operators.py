"""The kernels that sim registers: for aten's operators, for autocast and for collectives."""

import functools
import operator
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim import dispatch, memory
from devtest.sim.dispatch import CPU_KEYS, NAME, hidden_from_modes
from devtest.sim.launch import Function, device_assert, kernel_for, traits_of
from devtest.sim.memory import HOST
from devtest.tensors.tree import leaves, map_leaves

aten = torch.ops.aten

_KEY = "PrivateUse1"
_AUTOGRAD_KEY = "AutogradPrivateUse1"

# These have one kernel for all devices, but it branches on the device and has no case for sim.
_BRANCH_ON_DEVICE = (
    *("aten::convolution", "aten::_convolution", "aten::convolution_backward"),
    *("aten::conj_physical_", "aten::mode.values"),
)
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")

# A registration lasts as long as its library.
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def install() -> None:
    kernels = {op: _view(op) if op.is_view else kernel_for(op) for op in _with_cpu_kernels()}
    for op, kernel in (kernels | _special_kernels()).items():
        _register(op, kernel)
    _register(aten._thnn_fused_lstm_cell.default, _lstm, _KEY, _AUTOGRAD_KEY)
    _register(aten._thnn_fused_gru_cell.default, _gru, _KEY, _AUTOGRAD_KEY)
    for layout in _OTHER_LAYOUTS:
        _library("_").fallback(_raise_unsupported_layout, layout + _KEY)
    _install_transfers()
    _install_autocast()
    _install_collectives()


def _register(op: OpOverload, kernel: Function, *keys: str) -> None:
    for key in keys or (_KEY,):
        _library(op.namespace).impl(op, kernel, key)


def _overload(name: str) -> OpOverload:
    """Return the operator of a name such as ``aten::add.Tensor``."""
    path = name.replace("::", ".") + ("" if "." in name else ".default")
    found: OpOverload = operator.attrgetter(path)(torch.ops)
    return found


def _registered_for(key: str, namespace: str = "aten") -> list[OpOverload]:
    """List the operators of a namespace that have a kernel for a dispatch key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [_overload(name) for name in names if name.startswith(f"{namespace}::")]


def _with_cpu_kernels() -> list[OpOverload]:
    """List aten's operators that have a CPU kernel. A CPU-only custom operator must fail on sim."""
    ops = [op for op in _registered_for("CPU") if not _is_composite(op)]
    return [*ops, *map(_overload, _BRANCH_ON_DEVICE)]


def _is_composite(op: OpOverload) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _special_kernels() -> dict[OpOverload, Function]:
    on_host: dict[OpOverload, Function] = {
        aten.empty.memory_format: functools.partial(_filled_empty, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_filled_empty, aten.empty_strided.default),
        aten.resize_.default: _resize,
        aten._efficientzerotensor.default: aten.zeros.default,  # A ZeroTensor has no memory.
        aten._lazy_clone.default: aten.clone.default,
    }
    return {
        **{op: kernel_for(op, function) for op, function in on_host.items()},
        aten.set_.default: hidden_from_modes(lambda tensor: tensor.set_(tensor.new_empty(0))),
        aten.set_.source_Tensor: _view(aten.set_.source_Tensor),
        aten.set_.source_Storage: _view(aten.set_.source_Storage),
        aten.set_.source_Storage_storage_offset: hidden_from_modes(_set_storage),
        # False keeps nn.TransformerEncoder off its fast path, which needs nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: dispatch.uncompiled(
            lambda tensor, mask: False
        ),
        aten.record_stream.default: dispatch.uncompiled(lambda tensor, stream: None),
    }


def _view(op: OpOverload) -> Function:
    """Return the CPU's kernel of a view. It reads no data, so it accepts a sim tensor."""
    return hidden_from_modes(lambda *args, **kwargs: op.redispatch(CPU_KEYS, *args, **kwargs))


def _filled_empty(allocate: Function, *args: Any, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    fresh: Tensor = allocate(*args, **options)
    memory.fill_uninitialized(fresh.untyped_storage(), fresh.dtype)
    return fresh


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


@dispatch.uncompiled
def _raise_unsupported_layout(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    raise memory.unsupported_layout_error(op)


# Moving data and parameters between the host and the devices


def _install_transfers() -> None:
    _register(aten.copy_.default, hidden_from_modes(_copy))
    _register(aten._to_copy.default, hidden_from_modes(_to_copy))
    _register(aten._has_compatible_shallow_copy_type.default, _can_swap_data, _KEY, _AUTOGRAD_KEY)
    _register(aten._pin_memory.default, hidden_from_modes(_pin), "CPU")
    _register(aten.is_pinned.default, hidden_from_modes(_is_pinned), "CPU")


@functools.cache
def follow_current_device() -> None:
    """Make ``.to("sim")`` mean the current device, where torch would always pick ``sim:0``.

    This slows every ``to`` in the process, so it is called only once ``sim:1`` is selected.
    """
    for op in (aten.to.device, aten.to.dtype_layout):
        _register(op, functools.partial(_to, op), "CPU", "AutogradCPU", _KEY, _AUTOGRAD_KEY)


@dispatch.uncompiled
def _to(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    def with_index(value: Any) -> Any:
        is_bare = isinstance(value, torch.device) and value == torch.device(NAME)
        return torch.device(NAME, dispatch.current.index) if is_bare else value

    with _C.DisableTorchFunction():
        named = {name: with_index(value) for name, value in kwargs.items()}
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *map(with_index, args), **named)


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    is_tensor = isinstance(source, Tensor)  # torch may pass a Python number.
    source_device = source.device if is_tensor else target.device
    _synchronize_for_copy(source_device, target.device, non_blocking)
    _on_cpu(target).copy_(_on_cpu(source) if is_tensor else source)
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
    _synchronize_for_copy(source.device, device, non_blocking)
    if device.type != NAME:
        return aten._to_copy.default(_on_cpu(source), device=device, **options)  # type: ignore[no-any-return]
    index = dispatch.index_of(device)
    return memory.on_device(aten._to_copy.default(_on_cpu(source), device=HOST, **options), index)


def _synchronize_for_copy(source: torch.device, target: torch.device, non_blocking: bool) -> None:
    """Synchronize on any copy to the host, and on a blocking copy from the host."""
    if device_assert.reported or target == HOST or (source == HOST and not non_blocking):
        device_assert.synchronize()


def _on_cpu(tensor: Tensor) -> Tensor:
    return memory.on_host(tensor) if tensor.device.type == NAME else tensor


@dispatch.uncompiled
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
# The last result is a workspace. It is empty, since autograd does not use the fused backward here.


@dispatch.uncompiled
def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _add_bias(from_input, input_bias) + _add_bias(from_hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


@dispatch.uncompiled
def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _add_bias(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _add_bias(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), hidden.new_empty(0)


def _add_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# torch.autocast("sim"), which casts the same operators as CUDA's autocast, in the same way

_AUTOCAST_KEY = "AutocastPrivateUse1"
_AUTOCAST_KEY_SET = dispatch.key_set(_AUTOCAST_KEY)

# An operator runs in low precision if its name contains one of these, or is in _LOWER_PRECISION.
_LOWER_SUBSTRINGS = ("conv", "mm", "mv", "matmul", "_cell", "attention")
_LOWER_PRECISION = ("addr", "einsum", "linalg_multi_dot", "linalg_vecdot", "linear", "prelu")
_PROMOTED = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
)
_FLOAT32_RESULT = (
    *("cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod"),
    *("softmax", "sum"),
)


def _install_autocast() -> None:
    _library("_").fallback(torch.library.fallthrough_kernel, _AUTOCAST_KEY)
    for op in _registered_for("AutocastCUDA"):
        _register(op, functools.partial(_autocast, op), _AUTOCAST_KEY)


@dispatch.uncompiled
def _autocast(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
            "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid."
        )
    arguments, narrow = (args, kwargs), torch.get_autocast_dtype(NAME)
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEY_SET):
        if name in _FLOAT32_RESULT:  # Ask for a float32 result, unless the caller chose a dtype.
            has_dtype = any(isinstance(x, torch.dtype) for x in leaves(arguments))
            if _is_castable(args[0]) and not has_dtype:
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)
        if name in _PROMOTED:
            is_lowered = all(x.dtype is narrow for x in leaves(arguments) if _is_castable(x))
        else:
            is_lowered = name in _LOWER_PRECISION or any(part in name for part in _LOWER_SUBSTRINGS)
        dtype = narrow if is_lowered else torch.float32
        args, kwargs = map_leaves(lambda x: x.to(dtype) if _is_castable(x) else x, arguments)
        return op(*args, **kwargs)


def _is_castable(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == NAME
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


# torch.distributed. Collectives run in gloo, on the CPU aliases.


def _install_collectives() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    dist.Backend.default_device_backend_map[NAME] = dist.Backend.GLOO
    dist.Backend.backend_capability[dist.Backend.GLOO].append(NAME)
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
        for op in _registered_for(_KEY, "c10d"):
            _register(op, kernel_for(op, functools.partial(_on_gloo, op)))


def _on_gloo(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a collective on the CPU aliases, first adding the CPU to a group made for sim alone."""
    names = traits_of(op).parameters
    group = dist.ProcessGroup.unbox(dict(zip(names, args, strict=False))["process_group"])
    if HOST not in group._device_types:
        backend = group._get_backend(torch.device(NAME))
        group._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, backend)
    return op(*args, **kwargs)
