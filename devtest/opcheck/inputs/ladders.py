"""Inputs that grow past the limits of blocks, grids and 32 bits, for as long as they stay cheap."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.inputs import scalars
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.plan import count_elements, within
from devtest.opcheck.inputs.recipe import POSITIVE, Change, Recipe
from devtest.opcheck.inputs.values import SPIKED

# Past a block of 1,024 threads, a tile of 4,096 or 16,384, and a grid of 65,535.
_LENGTHS = (259, 1031, 4099, 16411, 70001)
_DEEP_LENGTHS = (280_001, 2**20 + 7, 2**22 + 15, 2**24 + 43)
_SIDES = (35, 67, 139, 295, 601)
_MOST_SQUARE_ELEMENTS = 2**20
# Past int16, float32's whole numbers, and int32.
_SHIFTS = (2**7, 2**11, 2**15, 2**18, 2**21, 2**24 + 1, 2**27, 2**31)


class Ladder(NamedTuple):
    """Ever larger inputs, of which each is tried only if the one before was quick."""

    name: str
    rungs: Sequence[Recipe]
    growth: float | None
    """The least factor between the costs of two rungs. None means that they must not grow."""


def size_ladders(basis: Basis, depth: int) -> Iterator[Ladder]:
    """Grow one axis at a time, with the others small."""
    lengths = _LENGTHS + (_DEEP_LENGTHS if depth > 1 else ())
    # A narrow accumulator stalls on values of one sign.
    plain = basis.plain_floats
    values = Change("all positive", plain) if basis.dtype.itemsize == 2 and plain else None
    for number, axis in enumerate(basis.axes):
        slot, dim = axis.members[0].position
        rungs = [
            Recipe(basis, within(basis, {number: axis.nearest(length)}, 0), values=values)
            for length in lengths
        ]
        yield Ladder(f"dim {dim} of {basis.call.names[slot]}", rungs, growth=4)


def side_steps(rung: Recipe, number: int) -> Iterator[Recipe]:
    """Yield what else is worth trying at the size of the ladder's rung ``number``, from 0."""
    if number in (1, 2) and (rung.values or not rung.order):
        yield rung.but(order=1, cotangent=POSITIVE if rung.values else None)
    if number in (1, 2, 3) and rung.sizes and not rung.order and (plain := rung.basis.plain_floats):
        # A sum that is stored in 16 bits overflows, though the mean would not.
        yield rung.but(values=Change("large and negative" if rung.values else SPIKED, plain[:1]))


def square_ladders(basis: Basis) -> Iterator[Ladder]:
    """Grow all the axes at once, and each pair, for the paths that only several tiles take."""
    numbers = tuple(range(len(basis.axes)))
    for chosen in dict.fromkeys([numbers, *itertools.combinations(numbers[:5], 2)]):
        rungs = []
        for side in _SIDES if len(chosen) > 1 else ():
            sizes = {n: basis.axes[n].nearest(side + 6 * i) for i, n in enumerate(chosen)}
            if count_elements(basis, sizes := within(basis, sizes, 0)) <= _MOST_SQUARE_ELEMENTS:
                rungs.append(Recipe(basis, sizes))
        if rungs:
            yield Ladder(f"{len(chosen)} dims at once", rungs, growth=2 ** min(len(chosen), 3))


def integer_ladders(basis: Basis) -> Iterator[Ladder]:
    """Shift ints, alone and in pairs, since a window far along is no dearer than one nearby."""
    if all(is_inexact(output.dtype) for output in basis.outputs):
        return  # Floats that are computed from a huge int are rightly inexact.
    leaves = basis.call.leaves
    slots = [slot for slot in scalars.free_slots(basis) if (slot, None) in basis.sizes][:4]
    for chosen in (*itertools.combinations(slots, 1), *itertools.combinations(slots, 2)):
        rungs = [Recipe(basis, scalars={s: leaves[s] + shift for s in chosen}) for shift in _SHIFTS]
        yield Ladder(" and ".join(basis.call.names[slot] for slot in chosen), rungs, growth=None)
