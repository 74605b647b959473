"""Moving data and parameters between the host and the devices."""

import functools
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim import aliases
from devtest.sim.asserts import fault
from devtest.sim.dispatch import AUTOGRAD_KEY, KEY, register, uncompiled, unobserved
from devtest.sim.indices import NAME, current, index_of
from devtest.sim.memory import HOST

aten = torch.ops.aten


def install() -> None:
    register(aten.copy_.default, unobserved(_copy))
    register(aten._to_copy.default, unobserved(_to_copy))
    register(aten._has_compatible_shallow_copy_type.default, _can_swap_data, KEY, AUTOGRAD_KEY)
    register(aten._pin_memory.default, unobserved(_pin), "CPU")
    register(aten.is_pinned.default, unobserved(_is_pinned), "CPU")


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
        _reach(target).copy_(source)
        return target
    _wait(source.device, target.device, non_blocking)
    _reach(target).copy_(_reach(source))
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
        return aten._to_copy.default(_reach(source), device=device, **options)  # type: ignore[no-any-return]
    index = index_of(device)
    return aliases.on_device(aten._to_copy.default(_reach(source), device=HOST, **options), index)


def _wait(source: torch.device, target: torch.device, non_blocking: bool) -> None:
    """A copy to the host counts as waiting even if it is non-blocking, as its data can be read."""
    if fault.reported or target == HOST or (source == HOST and not non_blocking):
        fault.synchronize()


def _reach(tensor: Tensor) -> Tensor:
    return aliases.on_host(tensor) if tensor.device.type == NAME else tensor


@uncompiled
def _can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Without this, ``module.to("sim")`` makes new parameters, which an optimizer does not hold."""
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
