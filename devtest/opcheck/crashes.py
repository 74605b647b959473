"""Deciding whether an error on one input is a bug, given what is known about that input."""

import functools

import numpy as np
import torch

from devtest._base.call_journal import ProcessCrash
from devtest.opcheck import refusals
from devtest.opcheck.checks.interface import CallResult, OpCrash
from devtest.opcheck.findings import CRASHES, PASS_NAMES, CheckFailure
from devtest.opcheck.inputs.derived import Variation
from devtest.opinfo.calls import summarize_error
from devtest.opinfo.dtype_support import is_missing_kernel_error

_ACCEPTED_BY_VALID = (
    "`valid` accepted this input. If it is not a valid one, make `valid` reject it."
)


def crash_failure(error: Exception, order: int, was_accepted: bool = False) -> CheckFailure:
    """Describe a crash. ``was_accepted`` says that the user's ``valid`` has accepted the input."""
    subject = PASS_NAMES[order]
    advice = [_ACCEPTED_BY_VALID] if was_accepted else []
    if isinstance(error, ProcessCrash):
        text = f"{subject} does not return. The process {error}"
        return CheckFailure(CRASHES, "\n".join([text, *advice]), order, is_fatal=True)
    lines = [f"{subject} raises {summarize_error(error)}"]
    if refusals.is_always_a_crash(error):  # The sanitizer's report names the line and the offset.
        lines += str(error).strip().splitlines()[1:8]
    elif type(error).__module__.startswith("triton."):  # The first lines are the kernel's source.
        lines += str(error).strip().splitlines()[-1:]
    notes = getattr(error, "__notes__", [])
    return CheckFailure(CRASHES, "\n".join([*lines, *notes, *advice]), order)


def is_bug(crash: OpCrash, order: int, requires_second_derivative: bool) -> bool:
    """Return whether the error is a bug, and not an acceptable rejection of the input."""
    result, error = crash.result, crash.error
    derived, sample = result.derived, result.derived.sample
    op = sample.op
    if refusals.is_out_of_memory(error):
        return False
    if not derived.variations and not order:
        return True
    if op.is_verified_on_cpu and result.call.on_cpu() and not (order or derived.mixed_dtype):
        return not is_missing_kernel_error(error)  # The CPU has accepted the same input.
    may_leave_domain = derived.scalars or derived.rank_change or derived.values
    if not crash.is_valid and (may_leave_domain or op.can_reject_inputs):
        return False
    if order == 2 and not requires_second_derivative:
        return isinstance(error, ProcessCrash)
    has_no_answer = _is_empty_without_an_answer(result)
    if refusals.is_always_a_crash(error):
        return not (has_no_answer and isinstance(error, ZeroDivisionError))
    # Any error is acceptable for a kind of input that neither the samples nor `valid` cover.
    if (
        not crash.is_valid
        or order == 2
        or Variation.LAYOUTS in derived.variations
        or derived.mixed_dtype
    ):
        return False
    is_promised = op.has_exact_domain and not (derived.scalars or derived.rank_change)
    if is_promised and derived.variations:
        return True
    if has_no_answer or refusals.is_refusal(error, functools.partial(result.op.run, result.call)):
        return False
    if op.valid is not None:
        return True
    if sample.call.rank() + derived.rank_change not in sample.sibling_ranks or derived.broadcast:
        return False
    return all(sample.is_dim(slot) or type(n) is bool for slot, n in derived.scalars.items())


def _is_empty_without_an_answer(result: CallResult) -> bool:
    """Return whether an input is empty, and the reference has no answer that the kernel could give.

    Much correct code divides by the length of a row, or infers a size from it. But an empty batch
    has an answer even if that is empty too.
    """
    shapes = [result.call.data[slot].shape for slot in result.derived.sample.call.argument_data]
    oracle = None if result.order else result.known_oracle
    expected = [x for x in oracle.expected if x is not None] if oracle else []
    if all(map(torch.Size.numel, shapes)) or any(not np.isnan(x).all() for x in expected):
        return False
    return any(0 in shape[1:] for shape in shapes) or any(x.size for x in expected)
