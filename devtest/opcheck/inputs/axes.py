"""Finding the axes of a sample: the sets of dims, and of int arguments, that must move together.

Equal sizes are the candidates. The smallest sets among them that the reference lets grow are the
axes, so the two lengths of an attention move apart though the sample has them equal.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from devtest.opcheck.inputs.resizing import with_sizes
from devtest.opcheck.inputs.sample import Position, Sample
from devtest.opcheck.operator import Invalid

_MOST_SUBSETS = 80


class Member(NamedTuple):
    """A position whose size is ``times * n + plus`` when its axis has the size n."""

    position: Position
    times: int = 1
    plus: int = 0


class Axis(NamedTuple):
    members: tuple[Member, ...]
    size: int
    step: int = 1
    """Valid sizes are multiples of this, as the channels of a grouped convolution are."""

    def nearest(self, size: int) -> int:
        return -(-size // self.step) * self.step


def find_axes(sample: Sample) -> list[Axis]:
    groups: dict[int, list[Position]] = defaultdict(list)
    for position, size in sample.sizes.items():
        if position[1] is not None and size > 0:
            groups[size].append(position)
    axes: list[Axis] = []
    for size in sorted(groups):
        for subset in _subsets(groups[size], smallest_first=size > 1 and sample.has_referee):
            if _are_free(subset, axes):
                axes += _first_valid(sample, [Member(position) for position in subset], size)
    # What is left may be tied to another size: a half, or one less, as offsets are.
    for size in sorted(groups):
        if rest := [Member(position) for position in groups[size] if _are_free([position], axes)]:
            for related in _related(groups, size, axes):
                if found := _first_valid(sample, rest + related, size):
                    axes += found
                    break
    return axes


def _are_free(positions: Sequence[Position], axes: Sequence[Axis]) -> bool:
    return {member.position for axis in axes for member in axis.members}.isdisjoint(positions)


def _subsets(group: list[Position], smallest_first: bool) -> Iterator[Sequence[Position]]:
    """Sizes of 1 go largest first: a reference would broadcast one that grew alone."""
    counts = range(1, len(group)) if smallest_first else range(len(group) - 1, 0, -1)
    proper = itertools.chain.from_iterable(itertools.combinations(group, n) for n in counts)
    parts = list(itertools.islice(proper, _MOST_SUBSETS))
    return iter([*parts, group] if smallest_first else [group, *parts])


def _related(
    groups: dict[int, list[Position]], size: int, axes: list[Axis]
) -> Iterator[list[Member]]:
    candidates = []
    for other, positions in sorted(groups.items()):
        times, plus = (1, 1) if other == size + 1 else (other // size, 0)
        free = [position for position in positions if _are_free([position], axes)]
        if other > size and times * size + plus == other and free:
            candidates.append([Member(position, times, plus) for position in free])
    yield from candidates
    if len(candidates) > 1:
        yield [member for members in candidates for member in members]


def _first_valid(sample: Sample, dims: list[Member], size: int) -> list[Axis]:
    """Try the dims with the ints that always equal them, then alone, then with any that do here."""
    ints = [(slot, n) for (slot, dim), n in sample.sizes.items() if dim is None and n > 1]
    equal = [(slot, dim) for slot, n in ints for dim in dims if sample.sizes[dim.position] == n]
    always = [(slot, dim) for slot, dim in equal if _always_equal(sample, slot, dim.position)]
    choices = (
        tuple({slot: dim._replace(position=(slot, None)) for slot, dim in pairs}.values())
        for pairs in (always, [], equal)
    )
    for extra in dict.fromkeys(choices):
        axis = Axis((*dims, *extra), size)
        if _accepts(sample, axis, 2 * size + (size == 1)):
            steps = (step for step in range(1, size) if size % step == 0)
            step = next((step for step in steps if _accepts(sample, axis, size + step)), size)
            return [axis._replace(step=step)]
    return []


def _always_equal(sample: Sample, slot: int, position: Position) -> bool:
    tensor, dim = position
    assert dim is not None
    from_end = dim - sample.call.leaves[tensor].values.dim()
    return all(
        -from_end <= (values := call.leaves[tensor].values).dim()
        and values.shape[from_end] == call.leaves[slot]
        for call in sample.siblings
    )


def _accepts(sample: Sample, axis: Axis, size: int) -> bool:
    try:
        call = with_sizes(sample, sizes_of([(axis, size)]), torch.Generator().manual_seed(0))
    except Invalid:
        return False
    return sample.subject.accepts(call)


def sizes_of(chosen: Sequence[tuple[Axis, int]]) -> dict[Position, int]:
    """Return the size of each member of the axes, given the size of each axis."""
    return {m.position: m.times * size + m.plus for axis, size in chosen for m in axis.members}
