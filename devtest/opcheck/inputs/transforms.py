"""The changes that can be made to a call: its values, layouts, sizes and rank."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.memory import GUARD_SIZE
from devtest.opcheck.operator import InvalidInput
from devtest.tensors import edge_cases

HUGE_STRIDE = "with rows 2**31 elements apart"
SAME_TENSOR = "as the very same tensor"
"""The two layouts that only ``check_op`` uses, beside those of ``edge_cases.LAYOUTS``."""

_MAX_ELEMENTS = 2**26


class ValueChange(NamedTuple):
    """One of ``edge_cases.VALUE_TRANSFORMS``, applied to some of the tensors."""

    name: str
    slots: tuple[int, ...]

    @property
    def is_non_finite(self) -> bool:
        return self.name in edge_cases.NON_FINITE

    @property
    def is_badly_scaled(self) -> bool:
        """Whether the values become tiny, or nearly equal beside their mean."""
        return self.name in edge_cases.WIDE or self.name == edge_cases.SCALED_DOWN

    def apply(self, sample: SampleProfile, call: OpCall, generator: torch.Generator) -> OpCall:
        changes = {}
        for slot in self.slots:
            values, distribution = call.data[slot], sample.distributions[slot]
            if not values.numel():
                raise InvalidInput("there are no values to change")
            wide = torch.complex128 if values.is_complex() else distribution.pool.dtype
            noise = torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
            changed = edge_cases.VALUE_TRANSFORMS[self.name](values.to(wide), noise)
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

    @property
    def has_huge_stride(self) -> bool:
        return self.name == HUGE_STRIDE

    def apply(self, call: OpCall) -> OpCall:
        """Change the layout of each tensor that can have it. At least one must."""
        if self.shares_a_tensor:
            first, second = self.slots
            if call.data[first].shape != call.data[second].shape:
                raise InvalidInput("their shapes differ")
            shared = dataclasses.replace(call.tensors[first], same_as=first)
            return call.with_leaves({second: shared})
        transform = _with_huge_stride if self.has_huge_stride else self._with_layout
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


def change_rank(call: OpCall, change: int, generator: torch.Generator) -> OpCall:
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


def resize(
    sample: SampleProfile, sizes: Mapping[SizePosition, int], generator: torch.Generator
) -> OpCall:
    """Return the sample with new sizes for some dims and int arguments, and valid indices."""
    resized = [(old, new) for at, new in sizes.items() if (old := sample.sizes[at]) != new]
    changes: dict[int, Any] = {slot: size for (slot, dim), size in sizes.items() if dim is None}
    for slot, arg in sample.call.tensors.items():
        values = arg.values
        shape = tuple(sizes.get((slot, dim), size) for dim, size in enumerate(values.shape))
        if math.prod(shape) > _MAX_ELEMENTS:
            raise InvalidInput("it would be too large")
        if shape != values.shape:
            values = sample.distributions[slot].draw(shape, generator)
        if not arg.is_inexact and values.dtype is not torch.bool and values.numel():
            values = _fit_integers(sample, slot, values.long(), resized, generator).to(values.dtype)
        changes[slot] = arg.with_values(values)
    return sample.call.with_leaves(changes)


def _fit_integers(
    sample: SampleProfile,
    slot: int,
    values: torch.Tensor,
    resized: list[tuple[int, int]],
    generator: torch.Generator,
) -> torch.Tensor:
    """Adapt a tensor of offsets, segment lengths or indices to the ``(old, new)`` sizes."""
    original = sample.call.data[slot].long()
    if not original.numel() or (not resized and values.shape == original.shape):
        return values
    largest, new_size = int(original.max()), dict(resized)
    if original.dim() == 1 and slot not in sample.index_bounds:
        is_offsets = (
            sample.distributions[slot].is_sorted
            and largest in sample.sizes.values()
            and original[0] == 0
            and original[-1] == largest
        )
        if is_offsets and (largest in new_size or len(values) != len(original)):
            return _random_offsets(len(values), new_size.get(largest, largest), generator)
        if original.min() >= 0 and all(_sums_to_a_size(each, slot) for each in sample.siblings):
            total = int(original.sum())
            return _random_offsets(len(values) + 1, new_size.get(total, total), generator).diff()
    return _fit_indices(sample, slot, values, resized, generator)


def _fit_indices(
    sample: SampleProfile,
    slot: int,
    values: torch.Tensor,
    resized: list[tuple[int, int]],
    generator: torch.Generator,
) -> torch.Tensor:
    """Keep indices below their bound or, if it is unknown, below every size that shrank."""
    distribution, original = sample.distributions[slot], sample.call.data[slot]
    largest, bound = int(original.long().max()), sample.index_bounds.get(slot)
    if bound is None:
        # A length may equal the size that it refers to. An index stays below it.
        limits = [new + (old == largest) for old, new in resized if old >= largest and new < old]
        limit = min([*limits, largest + 1])
        if values.shape == original.shape and limit > largest:
            return values
    else:
        limit = min((new for old, new in resized if old == bound), default=bound)
    limit = min(limit, torch.iinfo(distribution.dtype).max)
    lowest = max(min(int(distribution.pool.min()), limit - 1), 0) if bound is None else 0
    if limit <= lowest:
        raise InvalidInput("an index would have nothing to point at")
    if distribution.is_distinct:
        if values.numel() <= limit - lowest:
            fresh = torch.randperm(limit - lowest, generator=generator, device="cpu")
            return distribution.conform(fresh[: values.numel()].view(values.shape) + lowest)
        if original.numel() == largest + 1 or not sample.op.can_reject_inputs:
            raise InvalidInput("the samples' indices are all different")
    if bound is None:
        fresh = lowest + (values - lowest) % (limit - lowest)
    else:
        fresh = torch.randint(limit, values.shape, generator=generator, device="cpu")
    return distribution.conform(torch.where(values < 0, values, fresh))  # Negatives are sentinels.


def _sums_to_a_size(call: OpCall, slot: int) -> bool:
    """Return whether a tensor's elements add up to a dim of another, as segment lengths do."""
    total = int(call.data[slot].long().sum())
    return any(total in x.shape for other, x in call.data.items() if other != slot)


def _random_offsets(count: int, total: int, generator: torch.Generator) -> torch.Tensor:
    """Return ``count`` ascending offsets from 0 to ``total``. Some segments may be empty."""
    if count < 2 and total:
        raise InvalidInput("there would be no segment for the elements")
    offsets = torch.randint(total + 1, (count,), generator=generator, device="cpu").sort().values
    offsets[0], offsets[-1] = 0, total
    return offsets
