"""The number, shapes and values of the outputs are the reference's."""

from devtest.opcheck.checks.finite_differences import (
    blames_own_wide_gradient,
    is_another_subgradient,
)
from devtest.opcheck.checks.interface import UNWRITTEN, UNWRITTEN_TEXT, CallResult, Check
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure
from devtest.opcheck.reference import without_trailing_nones


class Values(Check):
    name = VALUE_CHECKS[0]
    orders = (0, 1, 2)

    def run(self, result: CallResult) -> str | None:
        op, oracle, builder = result.op, result.oracle, result.builder
        name = VALUE_CHECKS[result.order]
        returned, expected = len(result.outputs), len(oracle.expected)
        written = len(op.mutated_slots(result.call))
        required = max(len(without_trailing_nones(oracle.expected)) - written, 1)
        if returned < required <= expected or returned > expected + written:
            raise CheckFailure(
                name, f"It returns {returned} outputs, and should return {expected}."
            )
        if returned > expected:
            reason = "the reference does not say. If that is no result, use `scratch`"
            builder.note_unchecked("what it writes to its arguments", reason, warns=True)
        builder.comparisons += result.is_random
        if result.is_random:
            if op.is_own_reference:
                reason = "it draws random numbers there, and only `torch_ref` can judge those"
                builder.note_unchecked("the values of some inputs", reason, warns=True)
            return None
        mismatch = oracle.find_mismatch(result.outputs)
        builder.comparisons += oracle.has_compared
        if oracle.has_allowed_ties:
            builder.note_unchecked("ties", "it breaks them in another way than the reference")
        if mismatch and result.reads_unwritten_memory():
            raise CheckFailure(UNWRITTEN, UNWRITTEN_TEXT + mismatch)
        if mismatch and not (blames_own_wide_gradient(result) or is_another_subgradient(result)):
            raise CheckFailure(name, mismatch)
        return name if oracle.has_compared and not _is_compared_with_itself(result) else None


def _is_compared_with_itself(result: CallResult) -> bool:
    op = result.op
    if not op.is_own_reference or op.verify:
        return False
    return all(
        x.has_plain_layout and (not x.is_inexact or x.values.dtype is op.widest)
        for x in result.call.tensors.values()
    )
