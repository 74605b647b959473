"""One sample, with what can be learnt about how it may be varied."""

import dataclasses
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from devtest.opcheck.call import Call
from devtest.opcheck.inputs.contents import Contents, contents_of
from devtest.opcheck.operator import OpUnderTest

Position = tuple[int, int | None]
"""A slot and one of its dims, or None for an int argument."""

_DIM_NAME = re.compile(r"(^|_)(dims?|ax[ie]s)\d?(\[\d+\])?$")
_SIZE_NAME = re.compile(r"(head|hidden|embed|embedding|model|rotary|rope|out|in|feature)_dim")


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    subject: OpUnderTest
    call: Call
    siblings: Sequence[Call]
    """The samples with the same arguments, this one included. What all of them share is kept."""

    @cached_property
    def contents(self) -> dict[int, Contents]:
        return {
            slot: contents_of(operand.values, [each.leaves[slot].values for each in self.siblings])
            for slot, operand in self.call.operands()
        }

    @cached_property
    def sizes(self) -> dict[Position, int]:
        """Every dim's size, and every int argument that might be a size."""
        found: dict[Position, int] = {
            (slot, dim): size
            for slot, operand in self.call.operands()
            for dim, size in enumerate(operand.values.shape)
        }
        ints = (slot for slot in self.call.integer_slots() if not self.is_dim(slot))
        return found | {(slot, None): self.call.leaves[slot] for slot in ints}

    @cached_property
    def bounds(self) -> dict[int, int]:
        """For each tensor of indices, the size that bounds them, where the reference shows it."""
        found = {}
        for slot, operand in self.call.operands() if self.has_referee else ():
            values = operand.values
            if operand.is_inexact or values.dtype is torch.bool or not values.numel():
                continue
            top, limit = int(values.long().max()), torch.iinfo(values.dtype).max
            for size in sorted({size for size in self.sizes.values() if top < size <= limit}):
                if not self._accepts_index(slot, size):
                    if self._accepts_index(slot, size - 1):
                        found[slot] = size
                    break
        return found

    @property
    def has_referee(self) -> bool:
        """Whether anything but the operator itself can say that an input is invalid."""
        return self.subject.ref is not None or self.subject.valid is not None

    @property
    def rank(self) -> int:
        return _rank(self.call)

    @property
    def ranks(self) -> set[int]:
        return set(map(_rank, self.siblings))

    def is_dim(self, slot: int) -> bool:
        name = self.call.names[slot]
        return bool(_DIM_NAME.search(name)) and not _SIZE_NAME.search(name)

    def seen(self, slot: int) -> list[Any]:
        """Return what the samples have in one slot."""
        return [each.leaves[slot] for each in self.siblings]

    def _accepts_index(self, slot: int, index: int) -> bool:
        values = self.call.leaves[slot].values
        changed = values.long()
        changed = changed.masked_fill(changed == changed.max(), index).to(values.dtype)
        return self.subject.accepts(self.call.with_values({slot: changed}))


def _rank(call: Call) -> int:
    return max((operand.values.dim() for _, operand in call.operands()), default=0)
