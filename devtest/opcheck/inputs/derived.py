"""Derived inputs as data, so that they can be planned, built, shrunk and described."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch

from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import root_mean_square
from devtest.opcheck.backward import backward_of
from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.axes import SizeAxis, find_axes
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.inputs.transforms import LayoutChange, ValueChange, change_rank, resize
from devtest.opcheck.operator import InvalidInput, as_array
from devtest.opcheck.oracle import error_classification
from devtest.opinfo.calls import summarize
from devtest.tensors.dtype_sets import dtype_name

AxisSizes = Mapping[int, int]
"""New sizes for some of a sample's axes, by their index in ``SeedSample.axes``."""

SCALAR_TYPES = (bool, int, float, str)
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
class SeedSample(SampleProfile):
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
        return [
            slot
            for slot, leaf in enumerate(self.call.leaves)
            if type(leaf) in SCALAR_TYPES and (slot, None) not in tied
        ]

    # The size of a resized input

    def member_sizes(self, sizes: AxisSizes) -> dict[SizePosition, int]:
        """Return the size of each dim and int argument that belongs to the resized axes."""
        found: dict[SizePosition, int] = {}
        for number, size in sizes.items():
            found |= self.axes[number].member_sizes(size)
        return found

    def count_elements(self, sizes: AxisSizes) -> int:
        changed = self.member_sizes(sizes)
        return sum(
            math.prod(changed.get((slot, dim), size) for dim, size in enumerate(x.shape))
            for slot, x in self.call.data.items()
        )

    def fit_sizes(self, sizes: AxisSizes, max_elements: int) -> dict[int, int]:
        """Add smaller sizes for the other axes, until the input is small enough or none shrinks."""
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
        """Predict whether the outputs would dwarf the inputs, as those of an outer product can."""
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
        """The magnitude of each output. For a small one, the largest sibling's counts too."""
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
        reasons: dict[int, str | None] = dict.fromkeys(self.call.inexact_slots())
        for slot in reasons:
            generator = torch.Generator().manual_seed(0)
            backward, call = backward_of(self.op, self.call, [slot], self.outputs, generator)
            try:
                backward.run(call)
            except Exception as error:
                if error_classification.means_no_gradient(error):
                    reasons[slot] = summarize(error)
        return reasons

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


@dataclasses.dataclass(frozen=True, eq=False)
class DerivedInput:
    """A sample, and the changes to make to it. With no changes, it is the sample as given."""

    sample: SeedSample
    sizes: AxisSizes = dataclasses.field(default_factory=dict)
    rank_change: int = 0
    """How many leading dims to add or, if negative, to drop."""
    scalars: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """New values for arguments that are not tensors, by slot."""
    values: ValueChange | None = None
    layout: LayoutChange | None = None
    mixed_dtype: tuple[int, torch.dtype] | None = None
    """A slot, and another dtype for that tensor alone."""
    order: int = 0
    """Which derivative is checked, or 0 for the forward pass."""
    only_grad_slot: tuple[int, ...] = ()
    """The single slot that requires grad, or none if all the differentiable ones do."""
    cotangent_layout: str | None = None
    positive_cotangent: bool = False
    seed: int = 0

    CHANGES: ClassVar[tuple[str, ...]] = (
        "layout",
        "cotangent_layout",
        "positive_cotangent",
        "values",
        "mixed_dtype",
        "only_grad_slot",
        "rank_change",
        "scalars",
        "sizes",
    )
    """The fields that shrinking tries to reset, in order."""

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
            call = change_rank(call, self.rank_change, generator)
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
