"""Samples of a model's real size, which would make every check slow and take many times their size.

A smaller copy stands in for such a sample throughout the search. The operator then runs once on the
sample itself. If its rows are independent, the reference takes a few of them at a time. Otherwise a
torch reference runs in float32, which is enough to clear nearly every right result.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import KernelTolerance, roughly_equal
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


def passes_cheaply(sample: BaseSample, call: OpCall, order: int, slack: float) -> bool:
    """Return True if the large ``call`` is right, and False if it needs the ordinary check."""
    op, shared, cotangents = sample.op, [], []
    if not op.reference or op.verify:
        return False
    try:
        batch = _batch_slots(call) if _has_independent_rows(sample) else []
        if order:
            # Only the shapes of the outputs are needed, and not their memory.
            outputs = [y.new_empty(()).expand(y.shape) for y in op.run(call).outputs]
            slots, untracked = sample.differentiable, sample.untracked_outputs
            forward = ForwardPass(sample.op_for_gradients, call, slots, outputs, untracked)
            (op, call), cotangents = forward.backward(), [*forward.cotangent_slots.values()]
            shared = [index for index, slot in enumerate(slots) if slot not in batch]

        def tolerance_of(part: OpCall) -> KernelTolerance:
            found = tolerance_for(part, sample.dtype, () if order else sample.output_scales, slack)
            return found.for_gradients(1, False) if order else found

        if not op.reference:
            return False
        outputs = _outputs_without_side_effects(op, call)
        if not order and [y.dtype for y in outputs] != [y.dtype for y in sample.outputs]:
            return False
        if not batch:
            return _agrees_in_float32(op, call, outputs, tolerance_of(call))
        return _agrees_in_parts(op, call, outputs, tolerance_of, [*batch, *cotangents], shared)
    except Exception:
        return False


def _agrees_in_parts(
    op: OpUnderTest,
    call: OpCall,
    outputs: Sequence[torch.Tensor],
    tolerance_of: Callable[[OpCall], KernelTolerance],
    batch: Sequence[int],
    shared: Sequence[int],
) -> bool:
    """The ``shared`` outputs, such as the gradient of a weight, are sums over the parts."""
    totals, count = dict.fromkeys(shared, np.zeros(())), len(call.data[batch[0]])
    if any(len(y) != count for index, y in enumerate(outputs) if index not in shared):
        return False
    for rows, part in _parts(call, batch):
        oracle = Oracle(op, part, tolerance_of(part))
        for index in shared:
            totals[index] = totals[index] + np.asarray(oracle.expected[index])
            oracle.expected[index] = None
        own = [y if index in shared else y[rows].cpu() for index, y in enumerate(outputs)]
        if oracle.find_mismatch(own) or not (oracle.has_compared or shared):
            return False
    return all(_is_close(outputs[i], x, tolerance_of(call), i) for i, x in totals.items())


def _agrees_in_float32(
    op: OpUnderTest, call: OpCall, outputs: Sequence[torch.Tensor], tolerance: KernelTolerance
) -> bool:
    if not (reference := op.torch_reference):
        return False
    precision = torch.promote_types(call.main_dtype(), torch.float32).to_real()
    expected = reference.apply(call, reference.leaves_of(call, precision))
    for index, (y, x) in enumerate(zip(outputs, expected, strict=True)):
        parts = zip(*(each.flatten().split(_PART_ELEMENTS) for each in (y, x)), strict=True)
        if y.shape != x.shape or not all(
            _is_close(a, as_array(b), tolerance, index) for a, b in parts
        ):
            return False
    return True


def _is_close(y: torch.Tensor, expected: Array, tolerance: KernelTolerance, index: int) -> bool:
    allowed = tolerance.allowed_error(index, expected, y.dtype) if is_inexact(y.dtype) else 0
    return bool(np.isfinite(expected).all() and (abs(as_array(y) - expected) <= allowed).all())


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
