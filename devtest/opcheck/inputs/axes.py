"""Finding the axes of a sample, and the constraints on their sizes.

An axis is a set of dims and int arguments that must be resized together. Positions with equal sizes
are the candidates, and the axes are the smallest sets of them that the reference allows to grow. So
the query and key lengths of an attention become separate axes, even if a sample has them equal.
A size is ruled out by ``valid``, by the reference, or by a check in the operator itself.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.profile import SampleProfile, SizePosition
from devtest.opcheck.inputs.resizing import resize
from devtest.opcheck.operator import InvalidInput, ReferenceRaised, was_stopped_by_sanitizer

_MAX_SUBSETS = 80
_MAX_MERGES = 8
_MIN_LIMIT = 4

T = TypeVar("T")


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
    is_power_of_two: bool = False
    is_at_limit: bool = False
    """Whether twice the size of the sample is refused."""

    @property
    def dims(self) -> list[SizePosition]:
        return [each.position for each in self.members if each.position[1] is not None]

    def round_up(self, size: int) -> int:
        """Return the smallest valid size that is at least ``size``."""
        if self.is_power_of_two and size:
            return max(1 << (size - 1).bit_length(), self.step)
        return -(-size // self.step) * self.step

    def member_sizes(self, size: int) -> dict[SizePosition, int]:
        return {each.position: each.times * size + each.plus for each in self.members}

    def resize(self, sample: SampleProfile, size: int) -> OpCall:
        """Return the sample with only this axis resized."""
        return resize(sample, self.member_sizes(size), torch.Generator().manual_seed(0))


class SizeConstraint(NamedTuple):
    """Sizes that are never tried, and the error that ruled them out."""

    excluded: str
    error: InvalidInput
    is_step: bool
    """Whether the dim does change, but only to some of its sizes."""


class AxisFinder:
    """Finds the axes by growing sets of dims, and asking whether the input is still valid."""

    def __init__(self, sample: SampleProfile) -> None:
        self.axes: list[SizeAxis] = []
        self.constraints: list[SizeConstraint] = []
        self._sample, self._asks_kernel = sample, True
        self._errors: dict[SizePosition, InvalidInput] = {}
        by_size: dict[int, list[SizePosition]] = defaultdict(list)
        for position, size in sorted(sample.sizes.items(), key=lambda item: item[1]):
            if position[1] is not None and size > 0:
                by_size[size].append(position)
        for size, positions in by_size.items():
            self._divide(positions, size)
        # The remaining dims may be tied to a larger size, such as 2 * n or n + 1.
        for size, positions in by_size.items():
            if rest := [*map(AxisMember, _unassigned(positions, self.axes))]:
                for related in _related_members(by_size, size, self.axes):
                    if axis := self._try_axis(rest + related, size):
                        self.axes.append(axis)
                        break
        self.axes = [self._with_step(axis) for axis in self.axes]
        for size, positions in by_size.items():
            if size > 1 and (rest_positions := _unassigned(positions, self.axes)):
                error = self._errors.get(
                    rest_positions[0], InvalidInput("nothing says what it must be")
                )
                excluded = f"any other size of {self._name(rest_positions[0])}"
                self.constraints.append(SizeConstraint(excluded, error, is_step=False))

    def _divide(self, positions: list[SizePosition], size: int) -> None:
        """Divide positions of one size into axes.

        The reference goes first, so that the kernel never gets sizes that do not belong together.
        """
        self._asks_kernel = False
        axes, joint = self._partition(self._initial_blocks(positions), size), None
        # Some dims can grow only together with others that can also grow alone. Query heads grow
        # past key heads in multiples, and are no such case.
        if size > 1 and axes and (rest := _unassigned(positions, axes)):
            free = [axis for axis in axes if self._refusal(axis, size + 1) is None]
            groups = filter(None, [*([axis] for axis in free), free])
            subsets = _subsets(rest, smallest_first=False)[:_MAX_MERGES]
            for group, subset in itertools.product(groups, subsets):
                dims = [position for axis in group for position in axis.dims]
                if joint := self._try_axis([*map(AxisMember, (*dims, *subset))], size):
                    # A lenient reference ignores the rows past their targets. Keys past the
                    # queries do count, and a table may be longer by contract, so those stay
                    # axes of their own as well.
                    if not any(self._may_be_longer(axis) for axis in group):
                        axes, joint = [joint, *(x for x in axes if x not in group)], None
                    break
        self._asks_kernel = True
        if self._sample.op.may_have_own_constraints:
            axes = self._partition(self._blocks(axes), size)
        if joint and _unassigned(joint.dims, axes) and not self._refusal(joint, 2 * size):
            axes.insert(0, joint)
        self.axes += axes

    def _initial_blocks(self, positions: list[SizePosition]) -> list[list[SizePosition]]:
        """Return each position alone, except that an output or a workspace follows an input.

        The reference does not read those, so it cannot say what their shapes must be.
        """
        sample, data = self._sample, self._sample.call.data
        blocks = {at: [at] for at in positions if at[0] not in sample.unread_slots}
        for slot, dim in (at for at in positions if at not in blocks):
            alike = (at for at in blocks if at[1] == dim and data[at[0]].shape == data[slot].shape)
            if partner := next(alike, next(iter(blocks), None)):
                blocks[partner].append((slot, dim))
        return list(blocks.values())

    def _may_be_longer(self, axis: SizeAxis) -> bool:
        """Return whether it is by design that this axis can grow past the dims of its size.

        It is if ``valid`` sets a lower limit on it and no upper one, or if the result depends on
        the extra elements.
        """
        op, call = self._sample.op, axis.resize(self._sample, axis.size + 1)
        with contextlib.suppress(InvalidInput):
            if op.has_exact_domain and not op.in_domain(axis.resize(self._sample, axis.size - 1)):
                return True
        changed = {slot: call.data[slot].clone() for slot, _ in axis.dims}
        for slot, dim in axis.dims:
            if changed[slot].is_floating_point():
                changed[slot].select(dim or 0, -1).neg_()
        return not op.expects_the_same(call, call.with_values(changed))

    def _blocks(self, axes: list[SizeAxis]) -> list[list[SizePosition]]:
        """Return the dims of each axis, after joining axes that shape different outputs.

        A reference that rotates queries and keys separately does not notice if their batches
        differ. It then says nothing about whether they may.
        """
        if len(axes) < 2 or len(self._sample.outputs) < 2:
            return [axis.dims for axis in axes]
        blocks: list[tuple[set[int], list[SizePosition]]] = []
        for axis in axes:
            outputs = self._outputs_shaped_by(axis)
            partners = (each for each in blocks if outputs and each[0] and not each[0] & outputs)
            if partner := next(partners, None):
                partner[0].update(outputs)
                partner[1].extend(axis.dims)
            else:
                blocks.append((outputs, axis.dims))
        return [dims for _, dims in blocks]

    def _outputs_shaped_by(self, axis: SizeAxis) -> set[int]:
        sample = self._sample
        expected = sample.op.expected_or_none(axis.resize(sample, 2 * axis.size)) or []
        pairs = enumerate(zip(expected, sample.outputs, strict=False))
        return {index for index, (x, y) in pairs if x is not None and x.shape != y.shape}

    def _partition(self, blocks: list[list[SizePosition]], size: int) -> list[SizeAxis]:
        """Return the axes that can be made of whole blocks of positions."""
        # Sizes of 1 are tried all together first: a reference would broadcast one that grew alone.
        smallest_first = size > 1 and self._sample.op.can_reject_inputs
        axes: list[SizeAxis] = []
        for subset in _subsets(blocks, smallest_first):
            dims = [position for block in subset for position in block]
            is_unassigned = dims and len(_unassigned(dims, axes)) == len(dims)
            if is_unassigned and (axis := self._try_axis([*map(AxisMember, dims)], size)):
                axes.append(axis)
        return axes

    def _try_axis(self, dims: list[AxisMember], size: int) -> SizeAxis | None:
        """Return an axis of these dims, if they can change together.

        Int arguments may have to change too. The first attempt includes those that equal a dim in
        every sample, the second none, and the third those that equal a dim in this sample.
        """
        sample = self._sample
        ints = [(slot, n) for (slot, dim), n in sample.sizes.items() if dim is None and n > 1]
        equal = [(slot, dim) for slot, n in ints for dim in dims if sample.sizes[dim.position] == n]
        always = [(slot, dim) for slot, dim in equal if _always_equal(sample, slot, dim.position)]
        choices = (
            tuple({slot: dim._replace(position=(slot, None)) for slot, dim in pairs}.values())
            for pairs in (always, [], equal)
        )
        for int_members in dict.fromkeys(choices):
            axis = SizeAxis((*dims, *int_members), size)
            if (error := self._refusal(axis, 3 if size == 1 else 2 * size)) is None:
                return axis
            self._errors |= {dim.position: error for dim in dims}
            if self._is_at_limit(axis, error):
                return axis._replace(is_at_limit=True)
        return None

    def _is_at_limit(self, axis: SizeAxis, error: InvalidInput) -> bool:
        """Return whether twice the size is refused only because it is too much for the kernel."""
        op = self._sample.op
        if isinstance(error, ReferenceRaised) or op.is_own_reference or op.is_torchs_own:
            return False
        if axis.size < _MIN_LIMIT or self._refusal(axis, axis.size // 2):
            return False
        return self._refusal(axis, 2 * axis.size, asks_only_reference=True) is None

    def _with_step(self, axis: SizeAxis) -> SizeAxis:
        """Learn which multiples are valid, so that the axis can grow in those."""
        size, sign, first_error = axis.size, -1 if axis.is_at_limit else 1, None
        for step in (step for step in range(1, size + 1) if size % step == 0):
            error = None if step == size else self._refusal(axis, size + sign * step)
            # The axis can grow, so an access out of bounds is a bug and not a refusal.
            if error is None or was_stopped_by_sanitizer(error):
                break
            first_error = first_error or error
        if first_error is None:
            return axis
        kind = f"multiples of {step}"
        if (
            step >= size / 2
            and size.bit_count() == 1
            and self._refusal(axis, size * 3 // (4 if axis.is_at_limit else 1))
        ):
            while step > 1 and self._refusal(axis, step // 2) is None:
                step //= 2
            axis, kind = axis._replace(is_power_of_two=True), "powers of two"
        excluded = f"sizes of {self._name(axis.dims[0])} other than {kind}"
        self.constraints.append(SizeConstraint(excluded, first_error, is_step=True))
        return axis._replace(step=step)

    def _refusal(
        self, axis: SizeAxis, size: int, asks_only_reference: bool = False
    ) -> InvalidInput | None:
        op = self._sample.op
        try:
            call = axis.resize(self._sample, size)
        except InvalidInput as error:
            return error
        if asks_only_reference:
            return op.replace(valid=None).rejection(call)
        return op.refusal(call) if self._asks_kernel else op.rejection(call)

    def _name(self, position: SizePosition) -> str:
        return f"dim {position[1]} of {self._sample.call.names[position[0]]}"


def _unassigned(positions: Sequence[SizePosition], axes: Sequence[SizeAxis]) -> list[SizePosition]:
    assigned = {member.position for axis in axes for member in axis.members}
    return [position for position in positions if position not in assigned]


def _subsets(group: list[T], smallest_first: bool) -> list[Sequence[T]]:
    counts = range(1, len(group)) if smallest_first else range(len(group) - 1, 0, -1)
    proper = itertools.chain.from_iterable(itertools.combinations(group, n) for n in counts)
    subsets = list(itertools.islice(proper, _MAX_SUBSETS))
    return [*subsets, group] if smallest_first else [group, *subsets]


def _related_members(
    by_size: dict[int, list[SizePosition]], size: int, axes: list[SizeAxis]
) -> Iterator[list[AxisMember]]:
    """Yield each group of positions of size ``k * size`` or ``size + 1``, then all together."""
    candidates = []
    for other, positions in sorted(by_size.items()):
        times, plus = (1, 1) if other == size + 1 else (other // size, 0)
        free = _unassigned(positions, axes)
        if other > size and times * size + plus == other and free:
            candidates.append([AxisMember(position, times, plus) for position in free])
    yield from candidates
    if len(candidates) > 1:
        yield [member for members in candidates for member in members]


def _always_equal(sample: SampleProfile, int_slot: int, position: SizePosition) -> bool:
    slot, dim = position
    assert dim is not None
    from_end = dim - sample.call.data[slot].dim()
    return all(
        -from_end <= call.data[slot].dim()
        and call.data[slot].shape[from_end] == call.leaves[int_slot]
        for call in sample.siblings
    )
