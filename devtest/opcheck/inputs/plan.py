"""Which inputs to derive from a sample. Everything here is the same from run to run."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence

import torch

from devtest.opcheck.inputs import layouts, scalars, values
from devtest.opcheck.inputs.axes import sizes_of
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.recipe import Change, Recipe

PORTIONS = ("layouts", "sizes", "arguments", "values", "combinations")

# Around the widths of vectors, warps and tiles.
_SIZES = (0, 1, 2, 3, 7, 19, 33, 67, 128, 131)
_ODD = (3, 5, 7, 11, 13, 19, 33)
_AT_LENGTH = ("starting with -inf", "times 300", "far from zero", "ending with NaN")
_ELEMENTS = 2**13
_MOST_ELEMENTS = 2**15


def recipes(basis: Basis, seed: int, thorough: bool, portions: Collection[str]) -> Iterator[Recipe]:
    """Yield the derived inputs, those with one change first.

    A thorough plan changes each tensor on its own. Any other picks one.
    """
    planner = _Planner(basis, random.Random(seed), thorough, seed)
    for portion in portions:
        yield from getattr(planner, portion)()


def has_arguments(basis: Basis) -> bool:
    """Say whether a sample has a number or a flag to vary, or a dtype to mix."""
    is_scalar = (type(leaf) in scalars.KINDS for leaf in basis.call.leaves)
    return any(is_scalar) or any(_mixtures(basis))


def _mixtures(basis: Basis) -> Iterator[tuple[int, torch.dtype]]:
    floats, written = basis.call.inexact_slots(), basis.subject.mutated_slots(basis.call)
    for slot, operand in basis.call.operands():
        dtype = operand.values.dtype
        if len(floats) > 1 and dtype.is_floating_point and slot not in written:
            yield slot, torch.float32 if dtype is not torch.float32 else torch.bfloat16
        elif dtype is torch.int64 and dtype is not basis.dtype:
            yield slot, torch.int32


def within(basis: Basis, sizes: dict[int, int], elements: int) -> dict[int, int]:
    """Add smaller sizes for the axes that are not in ``sizes``, until the input is small enough."""
    sizes = dict(sizes)
    free = {number: axis.size for number, axis in enumerate(basis.axes) if number not in sizes}
    while count_elements(basis, sizes) > elements and free:
        number = max(free, key=free.__getitem__)
        smaller = basis.axes[number].nearest(max(free[number] // 2, 3))
        if smaller < free[number]:
            sizes[number] = free[number] = smaller
        else:
            del free[number]
    return sizes


def count_elements(basis: Basis, sizes: dict[int, int]) -> int:
    changed = sizes_of([(basis.axes[number], size) for number, size in sizes.items()])
    return sum(
        math.prod(changed.get((slot, dim), size) for dim, size in enumerate(x.values.shape))
        for slot, x in basis.call.operands()
    )


class _Planner:
    def __init__(self, basis: Basis, rng: random.Random, thorough: bool, seed: int) -> None:
        self.basis, self.rng, self.thorough = basis, rng, thorough
        is_large = basis.call.count_elements() > _MOST_ELEMENTS
        self.start = Recipe(basis, within(basis, {}, _MOST_ELEMENTS) if is_large else {}, seed=seed)
        self.tensors = [slot for slot, _ in basis.call.operands()]
        self.written = basis.subject.mutated_slots(basis.call)
        self.ranks = self._other_ranks()

    def layouts(self) -> Iterator[Recipe]:
        for change in self._layout_changes():
            if change.name != layouts.FAR or not self.basis.copies_storage:
                yield self.start.but(layout=change)
        for more in self.ranks:
            if self.basis.rank + more in (4, 5):  # Those of channels_last and channels_last_3d.
                everything = Change("channels_last", tuple(self.tensors))
                yield self.start.but(rank=more, layout=everything)
        floats = [slot for slot in self.basis.plain_floats if slot not in self.written]
        for pair in itertools.pairwise(floats):
            yield self.start.but(layout=Change(layouts.SAME, pair))

    def sizes(self) -> Iterator[Recipe]:
        axes = self.basis.axes
        for number, axis in enumerate(axes):
            wanted = _SIZES if self.thorough else (0, 1, *self.rng.sample(_SIZES[2:], 3))
            for size in sorted(set(map(axis.nearest, wanted)) - {axis.size}):
                yield self.start.but(sizes=within(self.basis, {number: size}, _ELEMENTS))
        ones = {number: axis.nearest(1) for number, axis in enumerate(axes)}
        counts = [
            slot
            for slot in scalars.free_slots(self.basis)
            if self.basis.sizes.get((slot, None), 0) > 1
        ]
        yield self.start.but(sizes=ones)
        yield self.start.but(sizes=ones, scalars=dict.fromkeys(counts, 1))
        for _ in range(3):
            yield self.start.but(sizes=self._odd_sizes())
        for change in self.ranks:
            yield self.start.but(rank=change)
            if change < 0:  # A tensor of a lower rank may have to shrink with the dims that go.
                yield self.start.but(rank=change, sizes=ones)

    def arguments(self) -> Iterator[Recipe]:
        for slot in scalars.free_slots(self.basis):
            for value in scalars.alternatives(self.basis, slot):
                yield self.start.but(scalars={slot: value})
                if self.basis.is_dim(slot):  # Other arguments may fit only a dim of the same size.
                    cube = {n: axis.nearest(5) for n, axis in enumerate(self.basis.axes)}
                    yield self.start.but(scalars={slot: value}, sizes=cube)
        for mixture in _mixtures(self.basis):
            yield self.start.but(mixed=mixture)

    def values(self) -> Iterator[Recipe]:
        for change in self._value_changes():
            yield self.start.but(values=change)
        # Padding and masked lanes meet special values only where a size is odd.
        for name in values.NON_FINITE if self.thorough and self.basis.plain_floats else ():
            change = Change(name, self.basis.plain_floats[:1])
            yield self.start.but(sizes=self._odd_sizes(), values=change)
        # A whole block of an online softmax must be masked before it goes wrong.
        for number, axis in enumerate(self.basis.axes):
            ends = [slot for (slot, dim), *_ in axis.members if self._is_last(slot, dim)]
            if slots := tuple(slot for slot in ends if slot in self.basis.plain_floats):
                sizes = within(self.basis, {number: axis.nearest(259)}, _ELEMENTS)
                for name in _AT_LENGTH if self.thorough else _AT_LENGTH[:1]:
                    if name not in values.WIDE or self.basis.dtype.itemsize >= 4:
                        yield self.start.but(sizes=sizes, values=Change(name, slots[:1]))

    def combinations(self) -> Iterator[Recipe]:
        """Faults hide in pairs: an overrun needs an odd size, and a flag may change the path."""
        rng, free = self.rng, scalars.free_slots(self.basis)
        all_layouts = [change for change in self._layout_changes() if change.name != layouts.FAR]
        finite = [
            change for change in self._value_changes() if change.name not in values.NON_FINITE
        ]
        for _ in range(24 if self.thorough else 8):
            choices = {
                slot: scalars.alternatives(self.basis, slot) for slot in free if rng.random() < 0.5
            }
            yield self.start.but(
                sizes=self._odd_sizes(),
                scalars={slot: rng.choice(found) for slot, found in choices.items() if found},
                layout=rng.choice(all_layouts) if all_layouts and rng.random() < 0.5 else None,
                values=rng.choice(finite) if finite and rng.random() < 0.4 else None,
                seed=rng.randrange(2**31),
            )

    def _layout_changes(self) -> Iterator[Change]:
        for name in layouts.LAYOUTS:
            slots = self.tensors
            if name.startswith("expanded"):  # That changes the values too.
                slots = [slot for slot in self.basis.plain_floats if slot not in self.written]
            for chosen in self._selections(slots):
                yield Change(name, chosen)

    def _value_changes(self) -> Iterator[Change]:
        basis = self.basis
        names = [
            *values.FINITE,
            *values.NON_FINITE,
            *(values.WIDE if basis.dtype.itemsize >= 4 else ()),
        ]
        for name in names:
            for chosen in self._selections(self.basis.plain_floats):
                # Several NaNs or infinities would meet, and leave nothing to judge.
                if len(chosen) == 1 or name not in values.NON_FINITE or name == "mostly -inf":
                    yield Change(name, chosen)
        for slot, operand in basis.call.operands():
            contents = basis.contents[slot]
            if contents.dtype is torch.bool:
                yield from (Change(name, (slot,)) for name in values.BOOLS)
            elif contents.is_a_matrix and not basis.plain_floats:
                yield from (Change(name, (slot,)) for name in values.SCALINGS)
            elif not operand.is_inexact and basis.has_referee:
                if basis.subject.valid or not (contents.is_sorted or contents.is_distinct):
                    yield from (Change(name, (slot,)) for name in values.INTEGERS)
                if contents.dtype is basis.dtype and contents.dtype.itemsize >= 4:
                    yield from (Change(name, (slot,)) for name in values.LARGE_INTEGERS)

    def _selections(self, slots: Sequence[int]) -> list[tuple[int, ...]]:
        if len(slots) < 2:
            return [tuple(slots)] if slots else []
        alone = self.rng.sample(slots, min(len(slots), 4 if self.thorough else 1))
        return [tuple(slots), *((slot,) for slot in sorted(alone))]

    def _odd_sizes(self) -> dict[int, int]:
        sizes = {n: axis.nearest(self.rng.choice(_ODD)) for n, axis in enumerate(self.basis.axes)}
        while count_elements(self.basis, sizes) > _ELEMENTS and len(sizes) > 1:
            number = max(sizes, key=sizes.__getitem__)
            smaller = self.basis.axes[number].nearest(sizes[number] // 2 | 1)
            if smaller >= sizes[number]:
                break
            sizes[number] = smaller
        return sizes

    def _other_ranks(self) -> list[int]:
        """Samples of a single rank give no sign that operator and reference agree on another."""
        rank, ranks = self.basis.rank, self.basis.ranks
        wanted = {0, 1, min(ranks) - 1, max(ranks) + 1, 4} if len(ranks) > 1 else set()
        return sorted(other - rank for other in wanted if 0 <= other <= 5 and other != rank)

    def _is_last(self, slot: int, dim: int | None) -> bool:
        return dim is not None and dim == self.basis.call.leaves[slot].values.dim() - 1
