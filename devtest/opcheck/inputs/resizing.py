"""Giving a sample other sizes, while its indices, offsets and segment lengths stay valid."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.operator import InvalidInput

_SizeChanges = list[tuple[int, int]]
"""Each size that changes, as ``(old, new)``."""

_MAX_ELEMENTS = 2**26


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
        if slot in sample.offsets:
            values = _fit_offsets(sample, slot, shape[0], sizes, generator.initial_seed())
        else:
            if shape != values.shape:
                values = _draw(sample, slot, shape, generator)
            if not arg.is_inexact and values.dtype is not torch.bool and values.numel():
                values = _fit_integers(sample, slot, values.long(), resized, generator)
        if values is not arg.values or not arg.has_plain_layout:
            arg = arg.with_values(values.to(arg.values.dtype))
        changes[slot] = arg
    for slot, offsets in sample.longest_segments.items():
        changes[slot] = max(changes[offsets].values.diff().tolist(), default=0)
    return sample.call.with_leaves(changes)


def _draw(
    sample: SampleProfile, slot: int, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    values = sample.call.data[slot]
    if shape[-1:] != values.shape[-1:] or slot not in sample.slots_with_constrained_rows:
        return sample.distributions[slot].draw(shape, generator)
    rows = values.flatten(0, -2)
    return rows[torch.randint(len(rows), shape[:-1], generator=generator, device="cpu")]


def _fit_offsets(
    sample: SampleProfile, slot: int, count: int, sizes: Mapping[SizePosition, int], seed: int
) -> torch.Tensor:
    """Return offsets that span their dim again. Those that were equal get the same values."""
    original, position = sample.call.data[slot], sample.offsets[slot]
    total = sizes.get(position, sample.sizes[position])
    if (count, total) == (len(original), sample.sizes[position]):
        return original
    generator = torch.Generator().manual_seed(seed + int(original.sum()))
    return _random_offsets(count, total, generator)


def _fit_integers(
    sample: SampleProfile,
    slot: int,
    values: torch.Tensor,
    resized: _SizeChanges,
    generator: torch.Generator,
) -> torch.Tensor:
    """Adapt a tensor of segment lengths or indices to the new sizes.

    Indices stay below their bound or, if it is unknown, below every size that shrank.
    """
    distribution, original = sample.distributions[slot], sample.call.data[slot]
    if not original.numel() or (not resized and values.shape == original.shape):
        return values
    largest, bound = int(original.long().max()), sample.index_bounds.get(slot)
    if bound is None and sample.holds_lengths(slot):
        total = int(original.long().sum())
        return _random_offsets(len(values) + 1, dict(resized).get(total, total), generator).diff()
    if bound is None:
        # A length may equal the size that it refers to. An index stays below it.
        limits = [new + (old == largest) for old, new in resized if old >= largest and new < old]
        limit = min([*limits, largest + 1])
        if values.shape == original.shape and limit > largest:
            return values
    else:
        limit = min((new for old, new in resized if old == bound), default=bound)
        # With as many targets as classes, it may be only the number of targets that has grown.
        sizes = [old for at, old in sample.sizes.items() if at[1] is not None]
        has_unchanged = sizes.count(bound) > [old for old, _ in resized].count(bound)
        if bound in original.shape and values.shape != original.shape and has_unchanged:
            limit = min(limit, bound)
    limit = min(limit, torch.iinfo(distribution.dtype).max)
    lowest = max(min(int(distribution.pool.min()), limit - 1), 0) if bound is None else 0
    if limit <= lowest:
        raise InvalidInput("an index would have nothing to point at")
    if distribution.is_distinct:
        if values.numel() <= limit - lowest:
            fresh = _distinct_integers(values.numel(), limit - lowest, generator) + lowest
            if distribution.is_sorted and not original.min():  # They may be the starts of segments.
                fresh[fresh.argmin()] = 0
            return distribution.conform(fresh.view(values.shape))
        if original.numel() == largest + 1 or not sample.op.can_reject_inputs:
            raise InvalidInput("the samples' indices are all different")
    if bound is None:
        fresh = lowest + (values - lowest) % (limit - lowest)
    else:
        fresh = torch.randint(limit, values.shape, generator=generator, device="cpu")
    return distribution.conform(torch.where(values < 0, values, fresh))  # Negatives are sentinels.


def _distinct_integers(count: int, limit: int, generator: torch.Generator) -> torch.Tensor:
    """Draw without replacement. The range may be far too large to list, as that of hashes is."""
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    return torch.from_numpy(np.random.default_rng(seed).choice(limit, count, replace=False))


def _random_offsets(count: int, total: int, generator: torch.Generator) -> torch.Tensor:
    """Return ``count`` ascending offsets from 0 to ``total``. Some segments may be empty."""
    if count < 1 or (count < 2 and total):
        raise InvalidInput("there would be no segment for the elements")
    offsets = torch.randint(total + 1, (count,), generator=generator, device="cpu").sort().values
    offsets[0], offsets[-1] = 0, total
    return offsets
