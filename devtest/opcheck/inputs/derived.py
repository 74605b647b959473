"""Derived inputs: a sample, and the changes to its sizes, layouts, values and arguments.

The changes are kept as data, so that an input can be planned, built, shrunk and described.
"""

import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from devtest.opcheck.call import OpCall, TensorArg, to_64_bits
from devtest.opcheck.inputs.base_sample import AxisSizes, BaseSample
from devtest.opcheck.inputs.resizing import resize
from devtest.opcheck.memory import GUARD_SIZE, can_reserve
from devtest.opcheck.operator import InvalidInput
from devtest.tensors import edge_cases
from devtest.tensors.dtype_sets import dtype_name

HUGE_STRIDE = "with rows 2**31 elements apart"
SAME_TENSOR = "as the very same tensor"
"""The two layouts that only ``check_op`` uses, in addition to ``edge_cases.LAYOUTS``."""

_HUGE_INTEGER = 2**10


class Variation(enum.StrEnum):
    """The ways in which a derived input differs from its sample, in the order of the search."""

    LAYOUTS = "layouts"
    SIZES = "sizes"
    ARGUMENTS = "arguments"
    VALUES = "values"
    COMBINATIONS = "combinations"
    """Several of the others at once."""


class ValueChange(NamedTuple):
    """One of ``edge_cases.VALUE_TRANSFORMS``, applied to some of the tensors."""

    name: str
    slots: tuple[int, ...]
    fill: int | None = None
    """In place of a transform, a value for one element."""

    @property
    def is_non_finite(self) -> bool:
        return self.name in edge_cases.NON_FINITE

    @property
    def is_large(self) -> bool:
        return (
            self.name in (edge_cases.SCALED_UP, "large and negative", "far from zero")
            or self.name in edge_cases.HUGE
            or self.is_non_finite
        )

    @property
    def is_badly_scaled(self) -> bool:
        """Whether the values become tiny, or their spread becomes tiny relative to their mean."""
        return self.name in edge_cases.FOR_WIDE_DTYPES or self.name == edge_cases.SCALED_DOWN

    def apply(self, sample: BaseSample, call: OpCall, generator: torch.Generator) -> OpCall:
        changes = {}
        for slot in self.slots:
            values, distribution = call.data[slot], sample.distributions[slot]
            if not values.numel():
                raise InvalidInput("there are no values to change")
            noise = torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
            if self.fill is not None:
                changes[slot] = values.masked_fill(noise == noise.max(), self.fill)
                continue
            changed = edge_cases.VALUE_TRANSFORMS[self.name](to_64_bits(values), noise)
            is_final = self.name in edge_cases.INTEGERS or distribution.is_structured_matrix
            is_final |= slot not in call.argument_data
            changes[slot] = changed.to(values.dtype) if is_final else distribution.conform(changed)
        return call.with_values(changes)


class LayoutChange(NamedTuple):
    """A memory layout, given to some of the tensors."""

    name: str
    slots: tuple[int, ...]

    @property
    def shares_a_tensor(self) -> bool:
        return self.name == SAME_TENSOR

    def apply(self, call: OpCall) -> OpCall:
        """Change the layout of each tensor that can have it. At least one must."""
        if self.shares_a_tensor:
            first, second = self.slots
            if call.data[first].shape != call.data[second].shape:
                raise InvalidInput("their shapes differ")
            shared = dataclasses.replace(call.tensors[first], same_as=first)
            return call.with_leaves({second: shared})
        transform = _with_huge_stride if self.name == HUGE_STRIDE else self._with_layout
        changes = {slot: x for slot in self.slots if (x := transform(call.tensors[slot]))}
        if not changes:
            raise InvalidInput(f"no tensor can be {self.name}")
        return call.with_leaves(changes)

    def _with_layout(self, arg: TensorArg) -> TensorArg | None:
        if (layout := edge_cases.LAYOUTS[self.name](arg.values)) is None:
            return None
        values = arg.values if layout.values is None else layout.values
        return TensorArg(values, arg.device, layout.strides, layout.offset)


def _with_huge_stride(arg: TensorArg) -> TensorArg | None:
    """Spread the rows over 2**31 elements. Only the memory that is touched is used."""
    shape, strides = arg.values.shape, list(arg.values.stride())
    # With only two rows the stride itself needs 64 bits, and Triton then computes in 64 bits.
    dim = min(range(len(shape) - 1), key=lambda dim: -min(shape[dim], 3), default=None)
    if dim is None or shape[dim] < 2 or not shape.numel() or not can_reserve(arg.device):
        return None
    strides[dim] += (2**31 // (shape[dim] - 1) // 64 + 1) * 64
    # With this offset, an index that wraps around in 32 bits still lands inside the storage.
    # On a simulated device, the sanitizer stops such an access.
    offset = 2**31 + GUARD_SIZE if arg.device.type == "cpu" else 0
    return TensorArg(arg.values, arg.device, tuple(strides), offset)


def _with_first_index(sample: BaseSample, call: OpCall, index: int) -> OpCall:
    """Make each tensor of indices start with this one, which counts from the end if negative."""
    changes = {}
    for slot, bound in sample.index_bounds.items():
        pairs = zip(
            itertools.chain(*sample.call.shapes()), itertools.chain(*call.shapes()), strict=True
        )
        size = next((new for old, new in pairs if old == bound), bound)
        if size and (values := call.data[slot].clone()).numel():
            values.view(-1)[0] = index % size
            changes[slot] = values
    return call.with_values(changes)


def _change_rank(call: OpCall, change: int, generator: torch.Generator) -> OpCall:
    """Add leading dims to the floating tensors of the highest rank, or take their first rows."""
    arguments = call.argument_data
    slots = [slot for slot in call.inexact_slots() if slot in arguments] or list(arguments)
    rank = max(call.data[slot].dim() for slot in slots)
    tensors = {slot: call.data[slot] for slot in slots if call.data[slot].dim() == rank}
    if change < 0:
        if any(0 in x.shape[:-change] for x in tensors.values()):
            raise InvalidInput("there is no first row")
        return call.with_values({slot: x[(0,) * -change] for slot, x in tensors.items()})

    def stack_with_shuffled(x: torch.Tensor) -> torch.Tensor:
        order = torch.randperm(x.numel(), generator=generator, device="cpu")
        return torch.stack([x, x.flatten()[order].view(x.shape)])

    for _ in range(change):
        tensors = {slot: stack_with_shuffled(x) for slot, x in tensors.items()}
    return call.with_values(tensors)


@dataclasses.dataclass(frozen=True, eq=False)
class DerivedInput:
    """A sample, and the changes to make to it. With no changes, it is the sample as given."""

    sample: BaseSample
    order: int = 0
    """Which derivative is checked, or 0 for the forward pass."""
    seed: int = 0

    # The other fields are the changes. Shrinking tries to undo them in this order.
    layout: LayoutChange | None = None
    cotangent_layout: str | None = None
    positive_cotangent: bool = False
    values: ValueChange | None = None
    mixed_dtype: tuple[int, torch.dtype] | None = None
    """A slot, and another dtype for that tensor alone."""
    only_grad_slot: tuple[int, ...] = ()
    """The single slot that requires grad, or none if all the differentiable ones do."""
    rank_change: int = 0
    """How many leading dims to add or, if negative, to drop."""
    broadcast: tuple[int, ...] = ()
    """The slots whose leading dim of 1 becomes the size of the batch, or the reverse."""
    scalars: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """New values for arguments that are not tensors, by slot."""
    sizes: AxisSizes = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "DerivedInput":
        return dataclasses.replace(self, **changes)

    @cached_property
    def variations(self) -> frozenset[Variation]:
        """The ways in which it differs from the sample."""
        changes = {
            Variation.SIZES: self.sizes or self.rank_change or self.broadcast,
            Variation.LAYOUTS: self.layout or self.changes_cotangent,
            Variation.VALUES: self.values,
            Variation.ARGUMENTS: self.scalars or self.mixed_dtype,
        }
        return frozenset(variation for variation, change in changes.items() if change)

    @property
    def changes_cotangent(self) -> bool:
        return bool(self.cotangent_layout) or self.positive_cotangent

    @property
    def grad_slots(self) -> tuple[int, ...]:
        """The slots that require grad when a derivative is checked."""
        return self.only_grad_slot or self.sample.differentiable

    @property
    def has_huge_integer(self) -> bool:
        return any(type(n) is int and abs(n) > _HUGE_INTEGER for n in self.scalars.values())

    @property
    def has_short_dim(self) -> bool:
        """Whether a dim has become so short that a variance over it may be near zero by chance."""
        return self.rank_change < 0 or any(size <= 5 for size in self.sizes.values())

    def build(self) -> OpCall:
        """Make the input, or raise ``InvalidInput``."""
        sample, call = self.sample, self.sample.call
        if self.layout and self.layout.name == HUGE_STRIDE and not sample.takes_huge_strides:
            raise InvalidInput("it would allocate the gaps too")
        generator = torch.Generator().manual_seed(self.seed)
        if self.sizes or self.scalars or self.broadcast:
            call = self._with_sizes_and_scalars(generator)
            if self.sizes and sample.has_too_many_outputs(self.sizes, call.count_elements()):
                raise InvalidInput("its outputs would be too large")
        if self.rank_change:
            call = _change_rank(call, self.rank_change, generator)
        if self.values:
            call = self.values.apply(sample, call, generator)
        if self.mixed_dtype:
            slot, dtype = self.mixed_dtype
            call = call.with_values({slot: call.data[slot].to(dtype)})
        return self.layout.apply(call) if self.layout else call

    def _with_sizes_and_scalars(self, generator: torch.Generator) -> OpCall:
        sample = self.sample
        ints = {slot: n for slot, n in self.scalars.items() if (slot, None) in sample.sizes}
        sizes = sample.member_sizes(self.sizes) | {(slot, None): n for slot, n in ints.items()}
        if self.broadcast:
            batch = next(iter(sample.call.argument_data)), 0
            size = sizes.get(batch, sample.sizes[batch])
            sizes |= {(s, 0): size if sample.sizes[s, 0] == 1 else 1 for s in self.broadcast}
        call = resize(sample, sizes, generator)
        if self.sizes:
            for lengths in sample.lengths:
                call = lengths.fit(sample.call, call, self.sizes)
        # A negative int may be a sentinel that also occurs in a tensor, as ignore_index does.
        for slot, new in ints.items():
            if (old := sample.call.leaves[slot]) < 0:
                longs = {s: x for s, x in call.data.items() if x.dtype is torch.int64}
                call = call.with_values({s: x.masked_fill(x == old, new) for s, x in longs.items()})
            elif sample.is_sentinel(slot) and not sample.op.is_torchs_own:
                call = _with_first_index(sample, call, new)
        return call.with_leaves(self.scalars)

    def __str__(self) -> str:
        names = self.sample.call.names

        def listed(slots: Sequence[int]) -> str:
            return ", ".join(names[slot] for slot in slots)

        parts = ["other sizes"] if self.sizes else []
        if self.rank_change:
            parts.append("another rank")
        if self.broadcast:
            parts.append(f"{listed(self.broadcast)} of another batch size")
        parts += [f"{names[slot]}={value!r}" for slot, value in self.scalars.items()]
        if self.values:
            parts.append(f"{listed(self.values.slots)} {self.values.name}")
        if self.mixed_dtype:
            parts.append(f"{names[self.mixed_dtype[0]]} as {dtype_name(self.mixed_dtype[1])}")
        if self.layout:
            parts.append(f"{listed(self.layout.slots)} {self.layout.name}")
        if self.changes_cotangent:
            parts.append(f"grad_output {self.cotangent_layout or 'all positive'}")
        if self.only_grad_slot:
            parts.append(f"only {listed(self.only_grad_slot)} requiring grad")
        sample = f"sample {self.sample.number} in {dtype_name(self.sample.dtype)}"
        return f"{sample}, with {'; '.join(parts)}" if parts else sample
