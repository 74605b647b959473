"""The arguments of one call of an operator, as a flat list that is easy to vary."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from devtest.compare.host import PLAIN_TENSOR_TYPES
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import root_mean_square
from devtest.numerics.gradient_checks import widen
from devtest.tensors import tree
from devtest.tensors.dtype_sets import dtype_name

LARGE_CALL = 2**21
"""From this many elements on, a tensor or a call is not copied or checked more than it must be."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""``(args, kwargs)``."""


@dataclasses.dataclass(frozen=True, eq=False)
class TensorArg:
    """A tensor argument: its values, on the CPU, and separately its device and layout."""

    values: torch.Tensor
    device: torch.device
    strides: tuple[int, ...] | None = None
    """None means contiguous."""
    offset: int = 0
    same_as: int | None = None
    """The slot of an earlier argument, if both are to be the same tensor object."""
    required_grad: bool = False
    """Whether the tensor in the sample required grad. Runs of the call ignore this."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorArg":
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
        if values.numel() < LARGE_CALL or not values.is_contiguous():
            values = values.clone(memory_format=torch.contiguous_format)
        strides = None if tensor.stride() == values.stride() else tensor.stride()
        offset = int(tensor.storage_offset()) if tensor.numel() else 0
        return cls(values, tensor.device, strides, offset, required_grad=tensor.requires_grad)

    @property
    def is_inexact(self) -> bool:
        return is_inexact(self.values.dtype)

    @property
    def has_plain_layout(self) -> bool:
        """Whether it is contiguous and starts at the beginning of its storage."""
        return not (self.strides or self.offset)

    @cached_property
    def magnitude(self) -> float:
        return root_mean_square(to_64_bits(self.values).numpy())

    def with_values(self, values: torch.Tensor) -> "TensorArg":
        """Return a contiguous argument on the same device."""
        return TensorArg(values.contiguous(), self.device)

    def on_cpu(self) -> "TensorArg":
        return dataclasses.replace(self, device=self.values.device)

    def __str__(self) -> str:
        text = f"{dtype_name(self.values.dtype)} {tuple(self.values.shape)}"
        text += f", strides {self.strides}" if self.strides else ""
        return text + (f", offset {self.offset}" if self.offset else "")


@dataclasses.dataclass(frozen=True, eq=False)
class OpCall:
    """The leaves of ``(args, kwargs)``, with a ``TensorArg`` in place of each dense tensor.

    Throughout this package, a *slot* is an index into ``leaves``.
    """

    leaves: tuple[Any, ...]
    names: tuple[str, ...]
    """The name of each leaf, such as ``x`` or ``tensors[1]``."""
    structure: Any
    select_output: Callable[[Any], Any] | None = None
    """Returns the part of the result whose derivative is defined, if that is not all of it."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keywords that the sample left out. Each is passed only if it has another value."""
    state_slots: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """A module's parameters, buffers and mode, by name. They follow the arguments in ``leaves``."""

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str] = ()
    ) -> "OpCall":
        """Flatten the arguments. ``parameters`` names the positional ones."""
        arguments = tree.map_leaves(_as_leaf, (tuple(args), dict(kwargs)))
        paths = [path for path, _ in tree.leaves_with_paths(arguments)]
        names = tuple(_leaf_name(arguments, path, parameters) for path in paths)
        return cls(tuple(tree.leaves(arguments)), names, tree.structure_of(arguments))

    @cached_property
    def tensors(self) -> dict[int, TensorArg]:
        """The tensor arguments, by slot."""
        return {slot: x for slot, x in enumerate(self.leaves) if type(x) is TensorArg}

    @cached_property
    def data(self) -> dict[int, torch.Tensor]:
        """The values of the tensor arguments, by slot."""
        return {slot: x.values for slot, x in self.tensors.items()}

    @cached_property
    def argument_data(self) -> dict[int, torch.Tensor]:
        """Like ``data``, but without a module's state, whose shapes and layouts are fixed."""
        return {slot: x for slot, x in self.data.items() if slot not in self.state_slots.values()}

    @cached_property
    def checksum(self) -> int:
        """A number that tells two calls of the same shapes apart."""
        starts = (to_64_bits(x.flatten()[:64]).tolist() for x in self.data.values())
        return zlib.crc32(str([*starts]).encode())

    def inexact_slots(self) -> list[int]:
        """Return the slots of the floating and complex tensors."""
        return [slot for slot, x in self.tensors.items() if x.is_inexact]

    def scalar_slots(self) -> list[int]:
        """Return the slots of the flags, numbers and strings, and of optional ones left out."""
        return [
            slot
            for slot, x in enumerate(self.leaves)
            if type(x) in (bool, int, float, str) or self.names[slot] in self.defaults
        ]

    def parameter(self, slot: int) -> str:
        """Return the name of the parameter that holds a leaf: ``tensors`` for ``tensors[1]``."""
        return self.names[slot].partition("[")[0]

    def unflatten(self, leaves: Sequence[Any]) -> Arguments:
        """Return the arguments with ``leaves`` in place of this call's own."""
        positional, keywords = self.structure
        if any(each is not None for each in (*positional, *keywords.values())):
            args, kwargs = tree.unflatten(self.structure, leaves)
        else:
            args = tuple(leaves[: len(positional)])
            kwargs = dict(zip(keywords, leaves[len(positional) :], strict=False))
        for name, default in self.defaults.items():
            if kwargs[name] == default:
                del kwargs[name]
        return args, kwargs

    def arguments(self, convert: Callable[[TensorArg], Any]) -> Arguments:
        """Return the arguments with ``convert`` applied to each ``TensorArg``."""
        return self.unflatten([convert(x) if type(x) is TensorArg else x for x in self.leaves])

    def with_leaves(self, changes: Mapping[int, Any]) -> "OpCall":
        leaves = tuple(changes.get(slot, leaf) for slot, leaf in enumerate(self.leaves))
        rest = self.select_output, self.defaults, self.state_slots
        return OpCall(leaves, self.names, self.structure, *rest)

    def with_state(self, state: Mapping[str, Any]) -> "OpCall":
        slots = {name: slot for slot, name in enumerate(state, len(self.leaves))}
        names = (*self.names, *(f"self.{name}" for name in state))
        leaves = (*self.leaves, *state.values())
        return dataclasses.replace(self, leaves=leaves, names=names, state_slots=slots)

    def with_values(self, changes: Mapping[int, torch.Tensor]) -> "OpCall":
        """Return the call with new, contiguous values in some of its tensors."""
        return self.with_leaves({s: self.tensors[s].with_values(x) for s, x in changes.items()})

    def on_cpu(self) -> "OpCall | None":
        """Return the call with its tensors on the CPU, or None if they are all there already."""
        moved = {slot: x.on_cpu() for slot, x in self.tensors.items() if x.device.type != "cpu"}
        return self.with_leaves(moved) if moved else None

    def cast(self, choose: Callable[[torch.dtype], torch.dtype]) -> "OpCall":
        """Return the call with contiguous tensors, and each floating dtype replaced."""

        def convert(leaf: Any) -> Any:
            if type(leaf) is TensorArg:
                return leaf.with_values(leaf.values.to(convert(leaf.values.dtype)))
            return choose(leaf) if type(leaf) is torch.dtype and is_inexact(leaf) else leaf

        return self.with_leaves(dict(enumerate(map(convert, self.leaves))))

    def tensor_dtypes(self) -> list[torch.dtype]:
        return [x.dtype for x in self.data.values()]

    def main_dtype(self) -> torch.dtype:
        """Return the first floating dtype among the tensors, or else the first of any kind."""
        dtypes = self.tensor_dtypes() or [x for x in self.leaves if type(x) is torch.dtype]
        return next(filter(is_inexact, dtypes), dtypes[0] if dtypes else torch.int64)

    def shapes(self) -> list[torch.Size]:
        return [x.shape for x in self.data.values()]

    def rank(self) -> int:
        """Return the highest rank of any argument."""
        return max((x.dim() for x in self.argument_data.values()), default=0)

    def longest_dim(self) -> int:
        return max((size for shape in self.shapes() for size in shape), default=1)

    def count_elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes())

    def is_finite(self) -> bool:
        return all(self.data[slot].isfinite().all() for slot in self.inexact_slots())

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return "; ".join(
            f"{name} {leaf}" if type(leaf) is TensorArg else f"{name}={leaf!r:.60}"
            for name, leaf in zip(self.names, self.leaves, strict=True)
            if name not in self.defaults or leaf != self.defaults[name]
        )


def real_parts(values: torch.Tensor) -> torch.Tensor:
    """Return the values as a flat real tensor, with two elements for each complex one."""
    return (torch.view_as_real(values) if values.is_complex() else values).flatten()


def to_64_bits(values: torch.Tensor) -> torch.Tensor:
    """Return the values as complex128, float64 or int64, according to their kind."""
    return widen(values) if is_inexact(values.dtype) else values.long()


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor keeps its values in ordinary strided memory."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout is torch.strided and not is_special


def _as_leaf(value: Any) -> Any:
    if isinstance(value, torch.Size):
        return tuple(value)
    return TensorArg.of(value) if type(value) in PLAIN_TENSOR_TYPES and is_dense(value) else value


def _leaf_name(arguments: Any, path: tree.KeyPath, parameters: Sequence[str]) -> str:
    group, key, *inner_keys = path
    node, name = arguments[group][key], str(key)
    if isinstance(key, int):
        name = parameters[key] if key < len(parameters) else f"arg{key}"
    for inner in inner_keys:
        name += f".{node._fields[inner]}" if hasattr(node, "_fields") else f"[{inner!r}]"
        node = node[inner]
    return name
