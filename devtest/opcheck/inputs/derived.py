"""Derived inputs: a sample, and the changes to its sizes, layouts, values and arguments.

The changes are kept as data, so that an input can be planned, built, shrunk and described.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import root_mean_square
from devtest.opcheck.call import OpCall, TensorArg, to_64_bits
from devtest.opcheck.error_classification import means_no_gradient
from devtest.opcheck.inputs.axes import SizeAxis, find_axes, resize
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.memory import GUARD_SIZE
from devtest.opcheck.operator import ForwardPass, InvalidInput, as_array
from devtest.opinfo.calls import error_from, summarize_error
from devtest.tensors import edge_cases
from devtest.tensors.dtype_sets import dtype_name

AxisSizes = Mapping[int, int]
"""New sizes for some of a sample's axes, by their index in ``BaseSample.axes``."""

HUGE_STRIDE = "with rows 2**31 elements apart"
SAME_TENSOR = "as the very same tensor"
"""The two layouts that only ``check_op`` uses, in addition to ``edge_cases.LAYOUTS``."""

_MIN_ELEMENTS_FOR_SCALE = 16
_PROBE_OFFSET = 4096
_HUGE_INTEGER = 2**10
# A derived input may have this many output elements, or this many for each input element.
_MAX_OUTPUTS = 2**22
_MAX_OUTPUTS_PER_INPUT = 64
_MAX_GROWTH_DEGREE = 4


class Variation(enum.StrEnum):
    """The ways in which a derived input differs from its sample, in the order of the search."""

    LAYOUTS = "layouts"
    SIZES = "sizes"
    ARGUMENTS = "arguments"
    VALUES = "values"
    COMBINATIONS = "combinations"
    """Several of the others at once."""


@dataclasses.dataclass(frozen=True, eq=False)
class BaseSample(SampleProfile):
    """A sample that inputs are derived from, with its axes and the operator's behaviour on it."""

    number: int
    dtype: torch.dtype
    outputs: Sequence[torch.Tensor]
    """What the operator returned. It is empty if the operator raised."""
    largest_sibling_outputs: Sequence[torch.Tensor]

    # What can be varied

    @cached_property
    def axes(self) -> list[SizeAxis]:
        return find_axes(self)

    @cached_property
    def unstructured_floats(self) -> tuple[int, ...]:
        """The slots of the floating tensors whose values have no structure to keep."""
        slots = self.call.inexact_slots()
        return tuple(slot for slot in slots if not self.distributions[slot].restore_structure)

    @cached_property
    def free_scalars(self) -> list[int]:
        """The slots of the scalars that belong to no axis."""
        tied = {member.position for axis in self.axes for member in axis.members}
        return [slot for slot in self.call.scalar_slots() if (slot, None) not in tied]

    # The size of a resized input

    def member_sizes(self, sizes: AxisSizes) -> dict[SizePosition, int]:
        """Return the size of each dim and int argument that belongs to the resized axes."""
        by_axis = (self.axes[number].member_sizes(size) for number, size in sizes.items())
        return {position: size for each in by_axis for position, size in each.items()}

    def count_elements(self, sizes: AxisSizes) -> int:
        changed = self.member_sizes(sizes)
        return sum(
            math.prod(changed.get((slot, dim), size) for dim, size in enumerate(x.shape))
            for slot, x in self.call.data.items()
        )

    def fit_sizes(self, sizes: AxisSizes, max_elements: int) -> dict[int, int]:
        """Return ``sizes`` with the other axes shrunk, as far as needed to fit ``max_elements``."""
        sizes = dict(sizes)
        free = {number: axis.size for number, axis in enumerate(self.axes) if number not in sizes}
        while self.count_elements(sizes) > max_elements and free:
            number = max(free, key=free.__getitem__)
            smaller = self.axes[number].round_up(max(free[number] // 2, 3))
            if smaller < free[number]:
                sizes[number] = free[number] = smaller
            else:
                del free[number]
        return sizes

    def has_too_many_outputs(self, sizes: AxisSizes, input_elements: int) -> bool:
        """Predict whether the outputs would far exceed the inputs, as in an outer product."""
        factors = {n: max(size / self.axes[n].size, 1) for n, size in sizes.items()}
        output_elements = max(sum(y.numel() for y in self.outputs), 1)
        limit = max(_MAX_OUTPUTS, _MAX_OUTPUTS_PER_INPUT * input_elements) / output_elements
        if math.prod(factors.values()) ** _MAX_GROWTH_DEGREE <= limit:
            return False
        return bool(math.prod(x ** self._growth_degrees[n] for n, x in factors.items()) > limit)

    @cached_property
    def _growth_degrees(self) -> list[int]:
        """For each axis, the power of its size by which the number of output elements grows."""

        def count_outputs(axis: SizeAxis, factor: int) -> int:
            expected = self.op.expected(axis.resize(self, factor * axis.size))
            return max(sum(x.size for x in expected if x is not None), 1)

        def degree(axis: SizeAxis) -> int:
            try:
                small, large = count_outputs(axis, 2), count_outputs(axis, 4)
            except InvalidInput:
                return 1
            return max(round(math.log2(large / small)), 0)

        return list(map(degree, self.axes))

    # The operator's behaviour on the sample

    @cached_property
    def output_scales(self) -> list[float]:
        """The magnitude of each output. One with few elements also uses the largest sibling's."""
        scales = [root_mean_square(as_array(output)) for output in self.outputs]
        pairs = zip(self.outputs, self.largest_sibling_outputs, strict=False)
        for index, (own, other) in enumerate(pairs):
            if own.numel() < _MIN_ELEMENTS_FOR_SCALE <= other.numel():
                scales[index] = max(scales[index], min(root_mean_square(as_array(other)), 1))
        return scales

    @cached_property
    def casts_to_low_precision(self) -> bool:
        """Whether an output has under 32 bits even when the inputs have the widest dtype."""
        if self.dtype.itemsize >= 4 or self.op.widest.itemsize < 4:
            return False
        outputs = self.op.run(self.op.widened(self.call)).outputs
        return any(y.is_floating_point() and y.itemsize < 4 for y in outputs)

    @cached_property
    def copies_storage(self) -> bool:
        """Whether an output is a copy of an input's whole storage, gaps included."""
        tensors = self.call.tensors
        moved = {slot: dataclasses.replace(x, offset=_PROBE_OFFSET) for slot, x in tensors.items()}
        try:
            run = self.op.run(self.call.with_leaves(moved))
        except Exception:
            return False
        dense = [y for y in run.outputs if y.layout is torch.strided]
        return any(y.storage_offset() >= _PROBE_OFFSET and not run.aliases_input(y) for y in dense)

    @cached_property
    def gradient_refusals(self) -> dict[int, str | None]:
        """For each floating slot, why the operator gives it no gradient, or None if it does."""
        if not any(is_inexact(y.dtype) for y in self.outputs):
            return {}
        return {slot: self._gradient_refusal(slot) for slot in self.call.inexact_slots()}

    def _gradient_refusal(self, slot: int) -> str | None:
        forward = ForwardPass(self.op, self.call, [slot], self.outputs)
        backward, call = forward.backward(torch.Generator().manual_seed(0))
        error = error_from(backward.run, call)
        return summarize_error(error) if error and means_no_gradient(error) else None

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        """The slots for which the operator gives a gradient, or crashes in trying to."""
        return tuple(slot for slot, reason in self.gradient_refusals.items() if reason is None)

    @cached_property
    def undifferentiated_outputs(self) -> list[int]:
        """The outputs, such as running statistics, that are updated outside autograd."""
        op, call = self.op, self.call
        if not op.mutates or set(op.mutated_slots(call)).intersection(self.differentiable):
            return []
        with torch.enable_grad():
            return op.run(call, grad_slots=self.differentiable).untracked_writes


class ValueChange(NamedTuple):
    """One of ``edge_cases.VALUE_TRANSFORMS``, applied to some of the tensors."""

    name: str
    slots: tuple[int, ...]

    @property
    def is_non_finite(self) -> bool:
        return self.name in edge_cases.NON_FINITE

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
            changed = edge_cases.VALUE_TRANSFORMS[self.name](to_64_bits(values), noise)
            is_final = self.name in edge_cases.INTEGERS or distribution.is_structured_matrix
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
    """Spread the rows over 2**31 elements. Only the CPU can do that without using the memory."""
    shape, strides = arg.values.shape, list(arg.values.stride())
    dim = next((dim for dim, size in enumerate(shape[:-1]) if size > 1), None)
    if dim is None or not shape.numel() or arg.device.type != "cpu":
        return None
    strides[dim] += (2**31 // (shape[dim] - 1) // 64 + 1) * 64
    # With this offset, an index that wraps around in 32 bits still lands inside the storage.
    return TensorArg(arg.values, arg.device, tuple(strides), offset=2**31 + GUARD_SIZE)


def _change_rank(call: OpCall, change: int, generator: torch.Generator) -> OpCall:
    """Add leading dims to the floating tensors of the highest rank, or take their first rows."""
    slots = call.inexact_slots() or list(call.tensors)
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
    scalars: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """New values for arguments that are not tensors, by slot."""
    sizes: AxisSizes = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "DerivedInput":
        return dataclasses.replace(self, **changes)

    @cached_property
    def variations(self) -> frozenset[Variation]:
        """The ways in which it differs from the sample."""
        changes = {
            Variation.SIZES: self.sizes or self.rank_change,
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
        generator = torch.Generator().manual_seed(self.seed)
        if self.sizes or self.scalars:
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
        call = resize(sample, sizes, generator)
        # A negative int may be a sentinel that also occurs in a tensor, as ignore_index does.
        for slot, new in ints.items():
            if (old := sample.call.leaves[slot]) < 0:
                longs = {s: x for s, x in call.data.items() if x.dtype is torch.int64}
                call = call.with_values({s: x.masked_fill(x == old, new) for s, x in longs.items()})
        return call.with_leaves(self.scalars)

    def __str__(self) -> str:
        names = self.sample.call.names

        def listed(slots: Sequence[int]) -> str:
            return ", ".join(names[slot] for slot in slots)

        parts = ["other sizes"] if self.sizes else []
        if self.rank_change:
            parts.append("another rank")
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
