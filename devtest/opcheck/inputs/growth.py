"""Foreseeing outputs that would dwarf their inputs, as when a size is raised to a power."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from devtest.opcheck.inputs.axes import Axis, sizes_of
from devtest.opcheck.inputs.resizing import with_sizes
from devtest.opcheck.inputs.sample import Sample
from devtest.opcheck.operator import Invalid

_ALWAYS_AFFORDABLE = 2**22
_MOST_PER_INPUT = 64
_STEEPEST = 4


class Growth:
    """How the number of a sample's output elements follows the sizes of its axes."""

    def __init__(self, sample: Sample, axes: Sequence[Axis], outputs: int) -> None:
        self._sample, self._axes, self._outputs = sample, axes, max(outputs, 1)

    def is_excessive(self, sizes: Mapping[int, int], inputs: int) -> bool:
        """Say whether these sizes would give too many outputs for so many input elements."""
        factors = {n: max(size / self._axes[n].size, 1) for n, size in sizes.items()}
        limit = max(_ALWAYS_AFFORDABLE, _MOST_PER_INPUT * inputs) / self._outputs
        if math.prod(factors.values()) ** _STEEPEST <= limit:
            return False
        return bool(math.prod(x ** self._degrees[n] for n, x in factors.items()) > limit)

    @cached_property
    def _degrees(self) -> list[int]:
        return list(map(self._degree, self._axes))

    def _degree(self, axis: Axis) -> int:
        try:
            small, large = (self._count(axis, factor * axis.size) for factor in (2, 4))
        except Invalid:
            return 1
        return max(round(math.log2(large / small)), 0)

    def _count(self, axis: Axis, size: int) -> int:
        call = with_sizes(self._sample, sizes_of([(axis, size)]), torch.Generator().manual_seed(0))
        return max(sum(x.size for x in self._sample.subject.truth(call) if x is not None), 1)
