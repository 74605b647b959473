"""Inputs that grow past the limits of blocks, grids and 32 bits, for as long as they stay cheap."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devtest.checks.derive import scalars
from devtest.checks.derive.basis import Basis
from devtest.checks.derive.plan import within
from devtest.checks.derive.recipe import Change, Recipe

# Past a block of 1,024 threads, a tile of 4,096 or 16,384, and a grid of 65,535.
_LENGTHS = (259, 1031, 4099, 16411, 70001)
_DEEP_LENGTHS = (280_001, 2**20 + 7, 2**22 + 15, 2**24 + 43)
# Past int16, float32's whole numbers, and int32.
_SHIFTS = (2**7, 2**11, 2**15, 2**18, 2**21, 2**24 + 1, 2**27, 2**31)


class Ladder(NamedTuple):
    """Ever larger inputs, of which each is tried only if the one before was quick."""

    name: str
    rungs: Sequence[Recipe]
    must_stay_flat: bool = False
    """Whether the rungs are so far apart that their cost must not grow at all."""


def size_ladders(basis: Basis, depth: int) -> Iterator[Ladder]:
    """Grow one axis at a time, with the others small."""
    lengths = _LENGTHS + (_DEEP_LENGTHS if depth > 1 else ())
    # A narrow accumulator stalls on values of one sign.
    plain = tuple(slot for slot in basis.call.inexact_slots() if not basis.contents[slot].restore)
    values = Change("all positive", plain) if basis.dtype.itemsize == 2 and plain else None
    for number, axis in enumerate(basis.axes):
        slot, dim = axis.members[0].position
        rungs = [
            Recipe(basis, within(basis, {number: axis.nearest(length)}, 0), values=values)
            for length in lengths
        ]
        yield Ladder(f"dim {dim} of {basis.call.names[slot]}", rungs)


def integer_ladders(basis: Basis) -> Iterator[Ladder]:
    """Shift ints, alone and in pairs, since a window far along is no dearer than one nearby."""
    if not any(
        not dtype.is_floating_point and not dtype.is_complex for dtype in basis.output_dtypes
    ):
        return  # Floats that are computed from a huge int are rightly inexact.
    leaves = basis.call.leaves
    slots = [slot for slot in scalars.free_slots(basis) if (slot, None) in basis.sizes][:4]
    for chosen in (*itertools.combinations(slots, 1), *itertools.combinations(slots, 2)):
        rungs = [Recipe(basis, scalars={s: leaves[s] + shift for s in chosen}) for shift in _SHIFTS]
        yield Ladder(" and ".join(basis.call.names[slot] for slot in chosen), rungs, True)
