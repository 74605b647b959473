"""The same values, laid out in memory in the ways that kernels forget."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from devtest.opcheck.call import Call, Operand
from devtest.opcheck.memory import GUARD
from devtest.opcheck.operator import Invalid

FAR = "with rows 2**31 elements apart"
SAME = "as the very same tensor"


def _strides(
    shape: torch.Size, order: Sequence[int], unit: int = 1, pad: int = 0
) -> tuple[int, ...]:
    """Return the strides of dims that lie in ``order``, the slowest first."""
    strides, stride = [0] * len(shape), unit
    for dim in reversed(order):
        strides[dim] = stride
        stride, pad = stride * max(shape[dim], 1) + pad, 0
    return tuple(strides)


def _ordered(
    least_rank: int, order: Callable[[list[int]], list[int]], **options: int
) -> Callable[[Operand], Operand]:
    def lay_out(x: Operand) -> Operand:
        shape = x.values.shape
        if len(shape) < least_rank:
            raise Invalid("its rank is too low")
        strides = _strides(shape, order(list(range(len(shape)))), **options)
        return dataclasses.replace(x, strides=strides, offset=0)

    return lay_out


def _expanded(choose: Callable[[list[int]], list[int]]) -> Callable[[Operand], Operand]:
    def lay_out(x: Operand) -> Operand:
        shape = x.values.shape
        dims = choose([dim for dim, size in enumerate(shape) if size > 1])
        if not dims or not x.values.numel():
            raise Invalid("it has no dim to expand")
        first = x.values[tuple(slice(1 if dim in dims else None) for dim in range(len(shape)))]
        view = first.contiguous().expand(shape)
        return dataclasses.replace(x.holding(view), strides=view.stride())

    return lay_out


def _far(x: Operand) -> Operand:
    """An offset that wraps round in 32 bits lands before the first row, still in the storage."""
    shape, strides = x.values.shape, list(x.values.stride())
    dim = next((dim for dim, size in enumerate(shape[:-1]) if size > 1), None)
    if dim is None or not x.values.numel() or x.device.type != "cpu":
        raise Invalid("it has a single row, or a device would need real memory for the gap")
    strides[dim] = (2**31 // (shape[dim] - 1) // 64 + 1) * 64 + strides[dim]
    return dataclasses.replace(x, strides=tuple(strides), offset=2**31 + GUARD)


LAYOUTS: dict[str, Callable[[Operand], Operand]] = {
    "at a storage offset": lambda x: dataclasses.replace(x, strides=None, offset=67),
    "with gaps": _ordered(1, lambda dims: dims, unit=2),
    "with padded rows": _ordered(2, lambda dims: dims, pad=3),
    "transposed": _ordered(2, lambda dims: [*dims[:-2], dims[-1], dims[-2]]),
    "with its first two dims swapped": _ordered(3, lambda dims: [dims[1], dims[0], *dims[2:]]),
    "channels_last": _ordered(3, lambda dims: [dims[0], *dims[2:], dims[1]]),
    "with its middle dims swapped": _ordered(
        4, lambda dims: [dims[0], dims[2], dims[1], *dims[3:]]
    ),
    "expanded along its first dim": _expanded(lambda dims: dims[:1]),
    "expanded along its last dim": _expanded(lambda dims: dims[1:][-1:]),
    "expanded from one element": _expanded(lambda dims: dims if len(dims) > 1 else []),
    FAR: _far,
}


def lay_out(call: Call, name: str, slots: Sequence[int]) -> Call:
    """Change the layout of those of ``slots`` that can have it. At least one must."""
    if name == SAME:
        first, second = (call.leaves[slot] for slot in slots)
        if first.values.shape != second.values.shape:
            raise Invalid("their shapes differ")
        return call.replacing({slots[1]: dataclasses.replace(first, same_as=slots[0])})
    changes = {}
    for slot in slots:
        try:
            changes[slot] = LAYOUTS[name](call.leaves[slot])
        except Invalid:
            continue
    if not changes:
        raise Invalid(f"no tensor can be {name}")
    return call.replacing(changes)
