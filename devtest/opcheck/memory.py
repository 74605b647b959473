"""Memory in which a stray read or write shows: poisoned, and with a guard band behind it."""

import math
import mmap
import sys
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.call import Call, Operand

GUARD = 1024
"""Elements after each tensor. A whole vector, or a whole block of threads, fits in them."""
SPARSE_SPAN = 2**27
"""A storage of more elements is only reserved, and its gaps are never touched."""
POISONS = (math.nan, 1234.0)
"""NaN spreads through arithmetic, but a comparison or a maximum swallows it."""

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
_Key = torch._C.DispatchKey
_LAZY_BITS = torch._C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)


def span(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """Return the number of elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Placed:
    """An operand as a real tensor, with poison in every element of its storage that it skips."""

    def __init__(self, operand: Operand) -> None:
        values, self._operand = operand.values, operand
        strides = operand.strides or values.stride()
        size = operand.offset + span(values.shape, strides) + GUARD
        self._storage = _storage(size, values, operand.device)
        self.tensor = self._storage.as_strided(values.shape, strides, operand.offset).detach()
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        self.tensor[distinct].copy_(values[distinct])
        self._before = self._storage.clone() if size < SPARSE_SPAN else None

    def was_changed(self) -> bool:
        return not same_bits(self.tensor.cpu(), self._operand.values)

    def was_overrun(self) -> bool:
        """Say whether anything was written between or behind the tensor's own elements."""
        was_resized = self.tensor.shape != self._operand.values.shape  # As ``out=`` may be.
        if self._before is None or was_resized or same_bits(self._storage, self._before):
            return False
        strides = self._operand.strides or self._operand.values.stride()
        own = torch.zeros(len(self._before), dtype=torch.bool, device=self._before.device)
        own.as_strided(self._operand.values.shape, strides, self._operand.offset).fill_(True)
        return not same_bits(self._storage[~own], self._before[~own])


def laid_out(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a call, with real tensors."""
    return call.arguments([Placed(x).tensor if type(x) is Operand else x for x in call.leaves])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    x, y = (
        side.detach().resolve_conj().resolve_neg().contiguous().view(-1) for side in (first, second)
    )
    return not len(x) or torch.equal(_bytes(x), _bytes(y))


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.numel() and second.numel() and first.layout is second.layout is torch.strided):
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _bytes(vector: torch.Tensor) -> torch.Tensor:
    return vector.as_strided(vector.shape, (1,)).view(torch.uint8)


def _storage(size: int, values: torch.Tensor, device: torch.device) -> torch.Tensor:
    if size < SPARSE_SPAN:
        # An index that is read by mistake must not take the process down.
        stray = values.flatten()[-1].item() if values.numel() else 0
        fill = math.nan if is_inexact(values.dtype) else stray
        return torch.full((size,), fill, dtype=values.dtype, device=device)
    if device.type != "cpu" or sys.platform != "linux":
        return torch.empty(size, dtype=values.dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        return torch.frombuffer(mmap.mmap(-1, size * values.itemsize, flags), dtype=values.dtype)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size} elements: {error}") from None


class CustomCall(NamedTuple):
    """A call of an operator that is not one of torch's own."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Watcher(TorchDispatchMode):
    """Poisons and guards what an operator allocates, inside custom operators too."""

    def __init__(self, poison: float) -> None:
        super().__init__()
        self._poison = poison
        self._guarded: list[tuple[torch.Tensor, torch.Size, torch.Tensor]] = []
        self.custom_calls: list[CustomCall] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in _TORCH_NAMESPACES and not types:
            # A plain call would run the kernel with this mode off.
            with self:
                result = func.redispatch(_backend_keys(args, kwargs), *args, **kwargs)
            self.custom_calls.append(CustomCall(func, args, kwargs, result))
            return result
        with _honouring_lazy_bits():
            result = func(*args, **kwargs)
        uninitialised = func.overloadpacket in _UNINITIALISED
        if (uninitialised or func.overloadpacket in _FILLED) and "out" not in kwargs:
            return self._with_guard(result, uninitialised)
        return result

    def overrun(self) -> torch.Tensor | None:
        """Return a tensor behind which something was written, if there is one."""
        for tensor, shape, guard in self._guarded:
            if tensor.shape == shape and not same_bits(guard, self._filled(GUARD, tensor, 77)):
                return tensor
        return None

    def _with_guard(self, tensor: torch.Tensor, uninitialised: bool) -> torch.Tensor:
        is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if not is_dense or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            return tensor
        size = span(tensor.shape, tensor.stride())
        if not 0 < size < SPARSE_SPAN or tensor.is_pinned():
            return tensor
        poison = self._poison if is_inexact(tensor.dtype) else 101 + (self._poison > 0)
        storage = self._filled(size + GUARD, tensor, poison)
        guard = storage[size:].fill_(77)
        # Not a view, which autograd and custom operators treat differently.
        guarded = tensor.new_empty(0).set_(
            storage.untyped_storage(), 0, tensor.shape, tensor.stride()
        )
        self._guarded.append((guarded, tensor.shape, guard))
        return guarded if uninitialised else guarded.copy_(tensor)

    @staticmethod
    def _filled(size: int, like: torch.Tensor, value: float) -> torch.Tensor:
        return torch.full((size,), value, dtype=like.dtype, device=like.device)


def _honouring_lazy_bits() -> Any:
    """A mode turns off the keys that resolve the conjugate views which a kernel makes inside."""
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def _backend_keys(args: Any, kwargs: Any) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    devices = [x.device if isinstance(x, torch.Tensor) else x for x in leaves]
    types = [x.type for x in devices if isinstance(x, torch.device) and x.type != "cpu"] or ["cpu"]
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(types[0]))
    return torch._C.DispatchKeySet(key)
