"""Samples of a model's real size, which would make every check slow and take many times their size.

A smaller copy stands in for such a sample throughout the search. The operator then runs once on the
sample itself. If its rows are independent, the reference takes a few of them at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from devtest.numerics.error_models import roughly_equal
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import LARGE_CALL, OpCall
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.profile import SampleProfile
from devtest.opcheck.inputs.resizing import resize
from devtest.opcheck.operator import InvalidInput, OpUnderTest
from devtest.opcheck.oracle import Oracle, tolerance_for
from devtest.opcheck.reference import as_array

_SMALL_SIZE = 64
_MAX_SIZES = 5
_PART_ELEMENTS = 2**17


def smaller_copy(op: OpUnderTest, call: OpCall) -> OpCall | None:
    """Return a valid call like a large one, or None if its sizes cannot be reduced."""
    profile = SampleProfile(op, call, [call], ())
    taken, smaller = set(profile.sizes.values()), {}
    for size in sorted(size for size in taken if size > 2 * _SMALL_SIZE):
        # Halving keeps what a size is divisible by. Sizes that differ must go on differing.
        new = size
        while new > _SMALL_SIZE:
            new //= 2
        step = max(new & -new, 2) // 2
        smaller[size] = next(n for n in itertools.count(new, step) if n not in taken)
        taken.add(smaller[size])
    # A size may be fixed, as by a weight that the operator holds. Then keep ever more of them.
    for count in range(min(len(smaller), _MAX_SIZES), 0, -1):
        for chosen in itertools.combinations(sorted(smaller)[::-1][:_MAX_SIZES], count):
            sizes = {at: smaller[size] for at, size in profile.sizes.items() if size in chosen}
            with contextlib.suppress(InvalidInput):
                copy = resize(profile, sizes, torch.Generator().manual_seed(0))
                if copy.count_elements() < LARGE_CALL and op.refusal(copy) is None:
                    return copy
    return None


def passes_in_parts(sample: BaseSample, call: OpCall, order: int, slack: float) -> bool:
    """Return True if the large ``call`` is right, and False if it needs the ordinary check."""
    op = sample.op
    if not (op.reference and not op.verify and _has_independent_rows(sample)):
        return False
    try:
        if order:
            return _gradient_passes(sample, call, slack)
        outputs = _outputs_without_side_effects(op, call)
        for rows, part in _parts(call, _batch_slots(call)):
            oracle = Oracle(
                op, part, tolerance_for(part, sample.dtype, sample.output_scales, slack)
            )
            if oracle.find_mismatch([y[rows].cpu() for y in outputs]) or not oracle.has_compared:
                return False
    except Exception:
        return False
    shapes = [(y.dtype, len(y)) for y in outputs]
    return shapes == [(y.dtype, len(call.data[_batch_slots(call)[0]])) for y in sample.outputs]


def _gradient_passes(sample: BaseSample, call: OpCall, slack: float) -> bool:
    op, slots, batch = sample.op_for_gradients, sample.differentiable, _batch_slots(call)
    if not (op.torch_reference and op.has_reference_gradients):
        return False
    # Only the shapes of the outputs are needed, and not their memory.
    outputs = [y.new_empty(()).expand(y.shape) for y in op.run(call).outputs]
    forward = ForwardPass(op, call, slots, outputs, sample.untracked_outputs)
    backward, whole = forward.backward()
    gradients = _outputs_without_side_effects(backward, whole)
    tolerance = tolerance_for(whole, sample.dtype, (), slack).for_gradients(1, False)
    shared = {index: np.zeros(()) for index, slot in enumerate(slots) if slot not in batch}
    for rows, part in _parts(whole, [*batch, *forward.cotangent_slots.values()]):
        oracle = Oracle(
            backward, part, tolerance_for(part, sample.dtype, (), slack).for_gradients(1, False)
        )
        for index in shared:  # The gradient of a weight is the sum of those of the parts.
            shared[index] = shared[index] + np.asarray(oracle.expected[index])
            oracle.expected[index] = None
        own = [x if index in shared else x[rows].cpu() for index, x in enumerate(gradients)]
        if oracle.find_mismatch(own):
            return False
    return all(
        (
            abs(as_array(x := gradients[i]) - total) <= tolerance.allowed_error(i, total, x.dtype)
        ).all()
        for i, total in shared.items()
    )


def _outputs_without_side_effects(op: OpUnderTest, call: OpCall) -> list[torch.Tensor]:
    run, writable = op.run(call), op.writable_slots(call)
    for slot, guarded in run.inputs.items():
        if guarded.was_overrun() or (slot not in writable and guarded.was_changed()):
            raise InvalidInput("it writes where it must not")
    return run.outputs


def _batch_slots(call: OpCall) -> list[int]:
    """Return the arguments that have the rows of the largest one, and not only its last dim."""
    largest = max(call.argument_data.values(), key=torch.numel)
    is_square = largest.shape[:1] == largest.shape[-1:]
    return [
        slot
        for slot, x in call.argument_data.items()
        if x.dim() and x.shape[0] == largest.shape[0]
        if not (is_square and x.dim() < largest.dim() and x.is_floating_point())
    ]


def _parts(call: OpCall, slots: Sequence[int], count: int = 0) -> Iterator[tuple[slice, OpCall]]:
    """Yield the call on ``count`` rows at a time, or on as many as make a part of a good size."""
    total = len(call.data[slots[0]])
    count = count or max(_PART_ELEMENTS * total // max(call.data[s].numel() for s in slots), 1)
    for start in range(0, total, count):
        rows = slice(start, start + count)
        yield rows, call.with_values({slot: call.data[slot][rows] for slot in slots})


def _has_independent_rows(sample: BaseSample) -> bool:
    op, call = sample.op, sample.call
    if (
        not (call.rank() and (slots := _batch_slots(call)))
        or (total := len(call.data[slots[0]])) < 2
    ):
        return False
    whole = op.expected_or_none(call) or [None]
    for rows, part in _parts(call, slots, total // 2):
        outputs = op.expected_or_none(part) or [None]
        for x, y in zip(whole, outputs, strict=False):
            if x is None or y is None or x.shape[:1] != (total,) or not roughly_equal(x[rows], y):
                return False
    return True
