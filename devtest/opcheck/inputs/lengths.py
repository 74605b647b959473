"""Tensors of sequence lengths, which must grow with a padded dim for its new elements to count."""

import bisect
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.axes import SizeAxis
from devtest.opcheck.inputs.profile import SampleProfile
from devtest.opcheck.operator import InvalidInput, OpUnderTest

_MAX_LENGTH = 2**16
_MAX_LIMIT_OVER_VALUES = 16


class Lengths(NamedTuple):
    """Lengths that are limited by the product of some axes, such as pages and their size."""

    slot: int
    limit: int
    """In the sample."""
    axis_sizes: Mapping[int, int]
    """The size in the sample of each of those axes, by its number."""

    def fit(self, sample: OpCall, call: OpCall, sizes: Mapping[int, int]) -> OpCall:
        """Scale the sample's lengths to new sizes. The first one becomes the longest possible."""
        if self.axis_sizes.keys().isdisjoint(sizes) or not (count := len(call.data[self.slot])):
            return call
        grown = math.prod(sizes.get(number, size) for number, size in self.axis_sizes.items())
        limit = self.limit * grown // math.prod(self.axis_sizes.values())
        old = sample.data[self.slot]
        old = old.repeat(-(-count // len(old)))[:count]
        new = torch.where(old > 0, -(-old.long() * limit // self.limit), old)
        new[0] = limit
        return call.with_values({self.slot: new.to(old.dtype)})


def find_lengths(sample: SampleProfile, axes: Sequence[SizeAxis]) -> Iterator[Lengths]:
    op, call = sample.op, sample.call
    if op.is_own_reference or op.is_torchs_own:
        return
    for slot, x in call.argument_data.items():
        if x.dim() != 1 or not len(x) or x.dtype not in (torch.int32, torch.int64):
            continue
        if slot in {*sample.offsets, *sample.index_bounds} or sample.holds_lengths(slot):
            continue
        if not (limit := _limit(op, call, slot)):
            continue
        axis_sizes = {}
        for number, axis in enumerate(axes):
            with contextlib.suppress(InvalidInput):
                doubled = axis.resize(sample, 2 * axis.size)
                if [_counts(op, doubled, slot, 2 * limit + n) for n in (0, 1)] == [True, False]:
                    axis_sizes[number] = axis.size
        if axis_sizes:
            yield Lengths(slot, limit, axis_sizes)


def _limit(op: OpUnderTest, call: OpCall, slot: int) -> int | None:
    """Return the largest length that counts, or None if there is no such limit."""
    largest = int(call.data[slot].max())
    candidates = range(largest, _MAX_LIMIT_OVER_VALUES * largest)
    if not 0 < largest < _MAX_LENGTH or _counts(op, call, slot, candidates[-1]):
        return None
    count = bisect.bisect(candidates, False, key=lambda n: not _counts(op, call, slot, n))
    return candidates[count - 1] if count else None


def _counts(op: OpUnderTest, call: OpCall, slot: int, length: int) -> bool:
    """Return whether a length is valid, and the reference does not treat it as the one below."""
    longer, shorter = (
        call.with_values({slot: torch.full_like(call.data[slot], n)}) for n in (length, length - 1)
    )
    return op.accepts(longer) and not op.expects_the_same(longer, shorter)
