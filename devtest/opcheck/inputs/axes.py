"""Finding the axes of a sample: the sets of dims and int arguments that must be resized together.

Positions with equal sizes are the candidates. The axes are the smallest sets of them that the
reference allows to grow. So the query and key lengths of an attention become separate axes, even if
they are equal in the sample.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.inputs.transforms import resize
from devtest.opcheck.operator import InvalidInput

_MAX_SUBSETS = 80


class AxisMember(NamedTuple):
    """A position whose size is ``times * n + plus`` when its axis has the size n."""

    position: SizePosition
    times: int = 1
    plus: int = 0


class SizeAxis(NamedTuple):
    """Positions that are resized together."""

    members: tuple[AxisMember, ...]
    size: int
    """Its size in the sample."""
    step: int = 1
    """Valid sizes are multiples of this, as the channels of a grouped convolution are."""

    def round_up(self, size: int) -> int:
        """Return the smallest valid size that is at least ``size``."""
        return -(-size // self.step) * self.step

    def member_sizes(self, size: int) -> dict[SizePosition, int]:
        return {each.position: each.times * size + each.plus for each in self.members}

    def resize(self, sample: SampleProfile, size: int) -> OpCall:
        """Return the sample with only this axis resized."""
        return resize(sample, self.member_sizes(size), torch.Generator().manual_seed(0))


def find_axes(sample: SampleProfile) -> list[SizeAxis]:
    """Find the axes by growing sets of dims, and asking whether the input is still valid."""
    by_size: dict[int, list[SizePosition]] = defaultdict(list)
    for position, size in sample.sizes.items():
        if position[1] is not None and size > 0:
            by_size[size].append(position)
    axes: list[SizeAxis] = []
    for size in sorted(by_size):
        # Sizes of 1 are tried all together first: a reference would broadcast one that grew alone.
        smallest_first = size > 1 and sample.op.can_reject_inputs
        for subset in _subsets(by_size[size], smallest_first):
            is_unassigned = len(_unassigned(subset, axes)) == len(subset)
            if is_unassigned and (axis := _try_axis(sample, [*map(AxisMember, subset)], size)):
                axes.append(axis)
    # What is left may depend on another size, by being a fraction of it or one less.
    for size in sorted(by_size):
        if rest := [*map(AxisMember, _unassigned(by_size[size], axes))]:
            for related in _related_members(by_size, size, axes):
                if axis := _try_axis(sample, rest + related, size):
                    axes.append(axis)
                    break
    return axes


def _unassigned(positions: Sequence[SizePosition], axes: Sequence[SizeAxis]) -> list[SizePosition]:
    assigned = {member.position for axis in axes for member in axis.members}
    return [position for position in positions if position not in assigned]


def _subsets(group: list[SizePosition], smallest_first: bool) -> list[Sequence[SizePosition]]:
    counts = range(1, len(group)) if smallest_first else range(len(group) - 1, 0, -1)
    proper = itertools.chain.from_iterable(itertools.combinations(group, n) for n in counts)
    subsets = list(itertools.islice(proper, _MAX_SUBSETS))
    return [*subsets, group] if smallest_first else [group, *subsets]


def _related_members(
    by_size: dict[int, list[SizePosition]], size: int, axes: list[SizeAxis]
) -> Iterator[list[AxisMember]]:
    """Yield each group of positions whose size is a multiple of ``size`` or one more, then all."""
    candidates = []
    for other, positions in sorted(by_size.items()):
        times, plus = (1, 1) if other == size + 1 else (other // size, 0)
        free = _unassigned(positions, axes)
        if other > size and times * size + plus == other and free:
            candidates.append([AxisMember(position, times, plus) for position in free])
    yield from candidates
    if len(candidates) > 1:
        yield [member for members in candidates for member in members]


def _try_axis(sample: SampleProfile, dims: list[AxisMember], size: int) -> SizeAxis | None:
    """Return an axis of these dims, if they can grow together.

    They are tried with the int arguments that equal them in every sample, then alone, and then with
    those that equal them in this sample.
    """
    ints = [(slot, n) for (slot, dim), n in sample.sizes.items() if dim is None and n > 1]
    equal = [(slot, dim) for slot, n in ints for dim in dims if sample.sizes[dim.position] == n]
    always = [(slot, dim) for slot, dim in equal if _always_equal(sample, slot, dim.position)]
    choices = (
        tuple({slot: dim._replace(position=(slot, None)) for slot, dim in pairs}.values())
        for pairs in (always, [], equal)
    )
    for int_members in dict.fromkeys(choices):
        axis = SizeAxis((*dims, *int_members), size)
        if _accepts(sample, axis, 3 if size == 1 else 2 * size):
            steps = (step for step in range(1, size) if size % step == 0)
            step = next((step for step in steps if _accepts(sample, axis, size + step)), size)
            return axis._replace(step=step)
    return None


def _always_equal(sample: SampleProfile, int_slot: int, position: SizePosition) -> bool:
    slot, dim = position
    assert dim is not None
    from_end = dim - sample.call.data[slot].dim()
    return all(
        -from_end <= call.data[slot].dim()
        and call.data[slot].shape[from_end] == call.leaves[int_slot]
        for call in sample.siblings
    )


def _accepts(sample: SampleProfile, axis: SizeAxis, size: int) -> bool:
    try:
        call = axis.resize(sample, size)
    except InvalidInput:
        return False
    return sample.op.accepts(call)
