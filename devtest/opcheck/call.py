"""The arguments of one call, as a flat list that is easy to vary."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devtest.compare.host import PLAIN_TENSOR_TYPES
from devtest.compare.tolerance import is_inexact
from devtest.tensors.dtype_sets import dtype_name
from devtest.tensors.tree import map_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument: its values, on the CPU, and separately how they are laid out."""

    values: torch.Tensor
    device: torch.device
    strides: tuple[int, ...] | None = None
    """None means contiguous."""
    offset: int = 0
    same_as: int | None = None
    """The slot of an earlier argument, if this is to be the very same tensor."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
        values = values.clone(memory_format=torch.contiguous_format)
        strides = None if tensor.stride() == values.stride() else tensor.stride()
        offset = int(tensor.storage_offset()) if tensor.numel() else 0
        return cls(values, tensor.device, strides, offset)

    @property
    def is_inexact(self) -> bool:
        return is_inexact(self.values.dtype)

    def holding(self, values: torch.Tensor) -> "Operand":
        """Return a contiguous operand on the same device."""
        return Operand(values.contiguous(), self.device)

    def __str__(self) -> str:
        text = f"{dtype_name(self.values.dtype)} {tuple(self.values.shape)}"
        text += f", strides {self.strides}" if self.strides else ""
        return text + (f", offset {self.offset}" if self.offset else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The leaves of ``(args, kwargs)``. A position in the list is called a slot."""

    leaves: tuple[Any, ...]
    names: tuple[str, ...]
    structure: pytree.TreeSpec
    pick: Callable[[Any], Any] | None = None
    """Gives the part of the result whose derivative is defined, if that is not all of it."""

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str] = ()
    ) -> "Call":
        tree = map_leaves(_as_leaf, (tuple(args), dict(kwargs)))
        paths, structure = pytree.tree_flatten_with_path(tree)
        names = tuple(_name(path, parameters) for path, _ in paths)
        return cls(tuple(leaf for _, leaf in paths), names, structure)

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Put ``leaves`` in the places of this call's own."""
        args, kwargs = pytree.tree_unflatten(list(leaves), self.structure)
        return args, kwargs

    def operands(self) -> Iterator[tuple[int, Operand]]:
        return ((slot, x) for slot, x in enumerate(self.leaves) if type(x) is Operand)

    def inexact_slots(self) -> list[int]:
        return [slot for slot, operand in self.operands() if operand.is_inexact]

    def integer_slots(self) -> list[int]:
        """The slots of Python ints, not of tensors."""
        return [slot for slot, leaf in enumerate(self.leaves) if type(leaf) is int]

    def replacing(self, changes: Mapping[int, Any]) -> "Call":
        leaves = tuple(changes.get(slot, leaf) for slot, leaf in enumerate(self.leaves))
        return Call(leaves, self.names, self.structure, self.pick)

    def with_values(self, changes: Mapping[int, torch.Tensor]) -> "Call":
        return self.replacing({slot: self.leaves[slot].holding(x) for slot, x in changes.items()})

    def on_cpu(self) -> "Call | None":
        """Return the call with its tensors on the CPU, unless they are all there already."""
        moved = {
            slot: dataclasses.replace(x, device=x.values.device)
            for slot, x in self.operands()
            if x.device != x.values.device
        }
        return self.replacing(moved) if moved else None

    def cast(self, choose: Callable[[torch.dtype], torch.dtype]) -> "Call":
        """Return the call in contiguous tensors, with every floating dtype replaced."""

        def convert(leaf: Any) -> Any:
            if type(leaf) is Operand:
                return leaf.holding(leaf.values.to(convert(leaf.values.dtype)))
            return choose(leaf) if type(leaf) is torch.dtype and is_inexact(leaf) else leaf

        return Call(tuple(map(convert, self.leaves)), self.names, self.structure, self.pick)

    def main_dtype(self) -> torch.dtype:
        """The first floating dtype among the tensors, or else the first of any kind."""
        dtypes = [operand.values.dtype for _, operand in self.operands()]
        dtypes = dtypes or [leaf for leaf in self.leaves if type(leaf) is torch.dtype]
        return next(filter(is_inexact, dtypes), dtypes[0] if dtypes else torch.int64)

    def count_elements(self) -> int:
        return sum(x.values.numel() for _, x in self.operands())

    def is_finite(self) -> bool:
        return all(self.leaves[slot].values.isfinite().all() for slot in self.inexact_slots())

    def longest(self) -> int:
        """The greatest size of any dim."""
        return max((size for _, x in self.operands() for size in x.values.shape), default=1)

    def __str__(self) -> str:
        return "; ".join(
            f"{name} {leaf}" if type(leaf) is Operand else f"{name}={leaf!r:.60}"
            for name, leaf in zip(self.names, self.leaves, strict=True)
        )


def _as_leaf(value: Any) -> Any:
    if isinstance(value, torch.Size):
        return tuple(value)
    if type(value) not in PLAIN_TENSOR_TYPES:
        return value
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return Operand.of(value) if is_dense and not value.is_meta else value


def _name(path: Sequence[Any], parameters: Sequence[str]) -> str:
    _, argument, *inside = path
    if isinstance(argument, pytree.MappingKey):
        name = str(argument.key)
    else:
        name = parameters[argument.idx] if argument.idx < len(parameters) else f"arg{argument.idx}"
    return name + pytree.keystr(tuple(inside))
