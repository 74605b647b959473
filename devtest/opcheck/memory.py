"""Guarded memory, in which a kernel's out-of-bounds reads and writes can be detected.

Elements that a kernel must not read are *poisoned*: filled with a value that spoils any result
computed from it. Each tensor is followed by a guard band that must keep its contents.
"""

import functools
import math
import mmap
import sys
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from devtest._base import settings, simulation_state
from devtest._compat import torch_ops
from devtest.compare.tolerance import is_inexact
from devtest.opcheck.call import LARGE_CALL, Arguments, OpCall, TensorArg, is_dense
from devtest.tensors import tree

GUARD_SIZE = 1024
"""The elements in a guard band. A whole vector, or a whole block of threads, fits in it."""
HUGE_STORAGE = 2**27
"""A storage of at least this many elements is only reserved, and is not poisoned or checked."""
POISONS = (math.nan, 1234.0)
"""NaN spreads through arithmetic. A comparison or a maximum drops it, so a number is used too."""

_GUARD_VALUE = 77
_aten = torch.ops.aten
_UNINITIALISED = (
    _aten.empty,
    _aten.empty_like,
    _aten.new_empty,
    _aten.empty_strided,
    _aten.new_empty_strided,
    _aten.empty_permuted,
)
_FILLED = (
    _aten.zeros,
    _aten.zeros_like,
    _aten.new_zeros,
    _aten.full,
    _aten.full_like,
    _aten.new_full,
)
_TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler")
_MAP_NORESERVE = 0x4000
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_PROTOTYPE = 2**16

_prototypes: MutableMapping[TensorArg, torch.Tensor] = weakref.WeakKeyDictionary()
"""The filled storage of each small argument. Most are used in several calls."""


def storage_span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from a tensor's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def significant_strides(tensor: torch.Tensor) -> list[int]:
    """Return the strides that affect where an element lies."""
    if not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and bytes."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return not first.numel() or torch.equal(_bits(first), _bits(second))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_complex():
        return tensor.resolve_neg().view(_INTEGERS[tensor.itemsize])
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.numel() and second.numel() and first.layout is second.layout is torch.strided):
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def writable_alias(leaf: torch.Tensor) -> torch.Tensor:
    """Return a tensor over a leaf's memory, which autograd allows to be written to."""
    return _Alias.apply(leaf)  # type: ignore[no-any-return, no-untyped-call, unused-ignore]


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return grads[0]


class GuardedTensor:
    """A ``TensorArg`` as a real tensor, with the rest of its storage poisoned."""

    def __init__(self, arg: TensorArg) -> None:
        self._values = arg.values
        self._geometry = arg.values.shape, arg.strides or arg.values.stride(), arg.offset
        self._before = _prototypes.get(arg)
        self._guard_band: torch.Tensor | None = None
        """For a large tensor without gaps, all that is kept of the storage before the call."""
        if self._before is not None:
            self._storage = self._before.clone()
        elif len(storage := self._filled_storage(arg)) < (
            LARGE_CALL if arg.has_plain_layout else HUGE_STORAGE
        ):
            self._before, self._storage = storage, storage.clone()
            if len(storage) <= _MAX_PROTOTYPE:
                _prototypes[arg] = storage
        else:
            self._storage = storage
            if arg.has_plain_layout and len(storage) < HUGE_STORAGE:
                self._guard_band = storage[-GUARD_SIZE:].clone()
        self.tensor = self._storage.as_strided(*self._geometry).detach()

    def _filled_storage(self, arg: TensorArg) -> torch.Tensor:
        shape, strides, offset = self._geometry
        size = offset + storage_span(shape, strides) + GUARD_SIZE
        storage = _poisoned_storage(size, arg.values, arg.device)
        view, values = storage.as_strided(shape, strides, offset), arg.values
        if 0 in strides:
            distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
            view, values = view[distinct], values[distinct]
        view.copy_(values)
        return storage

    @functools.cached_property
    def _is_untouched(self) -> bool:
        """Whether the call, which must have ended, has left the whole storage as it was."""
        tensor, storage, before = self.tensor, self._storage, self._before
        if before is None or (tensor.shape, tensor.stride()) != self._geometry[:2]:
            return False
        is_in_place = tensor.untyped_storage() is storage.untyped_storage()
        bits = _INTEGERS.get(storage.itemsize, torch.int64)
        return is_in_place and torch.equal(storage.view(bits), before.view(bits))

    def was_changed(self) -> bool:
        return not (self._is_untouched or same_bits(self.tensor.cpu(), self._values))

    def was_overrun(self) -> bool:
        """Return whether anything was written between or after the tensor's own elements."""
        was_resized = self.tensor.shape != self._values.shape  # As an ``out=`` tensor may be.
        if self._guard_band is not None and not was_resized:
            return not same_bits(self._storage[-GUARD_SIZE:], self._guard_band)
        if self._before is None or was_resized or self._is_untouched:
            return False
        own = torch.zeros(len(self._before), dtype=torch.bool, device=self._before.device)
        own.as_strided(*self._geometry).fill_(True)
        return not same_bits(self._storage[~own], self._before[~own])


def materialize(call: OpCall) -> Arguments:
    """Return the arguments of a call as real tensors, in their layouts."""
    return call.arguments(lambda x: GuardedTensor(x).tensor)


def _poisoned_storage(size: int, values: torch.Tensor, device: torch.device) -> torch.Tensor:
    if size < HUGE_STORAGE:
        # Integers get a valid value, since a wild index that is read by mistake could segfault.
        last = values.flatten()[-1].item() if values.numel() else 0
        fill = math.nan if is_inexact(values.dtype) else last
        return torch.full((size,), fill, dtype=values.dtype, device=device)
    if not can_reserve(device):
        return torch.empty(size, dtype=values.dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        host = torch.frombuffer(mmap.mmap(-1, size * values.itemsize, flags), dtype=values.dtype)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size} elements: {error}") from None
    if device.type == "cpu":
        return host
    from devtest.sim.memory import adopt_uncounted

    empty = torch.empty(0, dtype=values.dtype, device=device)
    return empty.set_(adopt_uncounted(host, empty.device.index))


def can_reserve(device: torch.device) -> bool:
    """Return whether a huge storage on a device takes only the memory that is touched."""
    is_simulated = device.type == settings.SIM or (
        device.type == "cuda" and simulation_state.enabled()
    )
    return sys.platform == "linux" and bool(device.type == "cpu" or is_simulated)


class CustomOpCall(NamedTuple):
    """A call of a registered operator that is not one of torch's own."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class KernelMode(torch_ops.EagerDispatchMode):
    """Sees each of torch's operators that a kernel calls, also inside custom operators."""

    def __init__(self) -> None:
        super().__init__()
        self.custom_calls: list[CustomOpCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in _TORCH_NAMESPACES and not types:
            # A plain call would run the kernel with this mode off.
            with self:
                keys = torch_ops.backend_keys(_device_type((args, kwargs)))
                result = func.redispatch(keys, *args, **kwargs)
            self.custom_calls.append(CustomOpCall(func, args, kwargs, result))
            return result
        self.before_torch_operator(func, args)
        with torch_ops.resolving_lazy_views():
            result = func(*args, **kwargs)
        return self.after_torch_operator(func, args, kwargs, result)

    def before_torch_operator(self, func: Any, args: Any) -> None:
        """Raise to keep the operator from running."""

    def after_torch_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Return what the kernel is to get in place of ``result``."""
        return result


class AllocationGuardMode(KernelMode):
    """Poisons and guards the tensors that an operator allocates."""

    def __init__(self, poison: float) -> None:
        super().__init__()
        self._poison = poison
        self._guarded: list[tuple[torch.Tensor, torch.Size, torch.Tensor]] = []

    def after_torch_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        uninitialised = func.overloadpacket in _UNINITIALISED
        if (uninitialised or func.overloadpacket in _FILLED) and "out" not in kwargs:
            return self._with_guard(result, uninitialised)
        return result

    def find_overrun(self) -> torch.Tensor | None:
        """Return a tensor whose guard band was written to, if there is one."""
        for tensor, shape, guard in self._guarded:
            if tensor.shape == shape and not same_bits(guard, torch.full_like(guard, _GUARD_VALUE)):
                return tensor
        return None

    def _with_guard(self, tensor: torch.Tensor, uninitialised: bool) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or not is_dense(tensor):
            return tensor
        size = storage_span(tensor.shape, tensor.stride())
        if not 0 < size < HUGE_STORAGE or tensor.is_pinned():
            return tensor
        poison = self._poison if is_inexact(tensor.dtype) else 101 + (self._poison > 0)
        storage = tensor.new_full((size + GUARD_SIZE,), poison)
        guard = storage[size:].fill_(_GUARD_VALUE)
        # The result must not be a view, since autograd and custom operators treat those specially.
        guarded = tensor.new_empty(0).set_(
            storage.untyped_storage(), 0, tensor.shape, tensor.stride()
        )
        self._guarded.append((guarded, tensor.shape, guard))
        return guarded if uninitialised else guarded.copy_(tensor)


def _device_type(arguments: Arguments) -> str:
    """Return the type of the first device among the arguments that is not the CPU, if any."""
    devices = [x.device if isinstance(x, torch.Tensor) else x for x in tree.leaves(arguments)]
    return next((x.type for x in devices if isinstance(x, torch.device) and x.type != "cpu"), "cpu")
