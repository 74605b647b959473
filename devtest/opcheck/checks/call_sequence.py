"""After an argument or a parameter is changed in place, the next call does not use its old values.

A cache that is keyed on a shape, an address or a tensor's identity fails this.
"""

import torch

from devtest.opcheck.call import OpCall, to_64_bits
from devtest.opcheck.checks.interface import CallResult, Check, OpCrash
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.memory import same_bits
from devtest.opcheck.operator import InvalidInput
from devtest.opcheck.oracle import Oracle


class CallSequence(Check):
    name = "call sequence"

    def applies(self, result: CallResult) -> bool:
        op, call, derived = result.op, result.call, result.derived
        if op.is_torchs_own or not result.is_repeatable or derived.sample.is_huge:
            return False
        is_plain = all(
            x.same_as is None and 0 not in (x.strides or ()) for x in call.tensors.values()
        )
        changes_mode = any(slot in derived.scalars for slot in call.state_slots.values())
        return is_plain and (changes_mode or (result.is_sample and not derived.order))

    def run(self, result: CallResult) -> str | None:
        op, call = result.op, result.call
        floats = set(call.inexact_slots())
        state = floats.intersection(call.state_slots.values())
        was_judged = False
        for slots in filter(None, (floats - state, state)):
            changed = call.with_values({slot: _other_values(result, slot) for slot in slots})
            try:
                if not op.in_domain(changed):
                    continue
                outputs = _call_twice(result, changed) if op.is_own_reference else None
                oracle = Oracle(op, changed, result.tolerance)
            except InvalidInput:
                continue
            mismatch = oracle.find_mismatch(outputs or _call_twice(result, changed))
            if mismatch:
                names = ", ".join(call.names[slot] for slot in sorted(slots))
                text = f"It is wrong in the next call after new values are written to {names}."
                raise CheckFailure(self.name, f"{text} {mismatch}")
            was_judged |= oracle.has_compared
        return self.name if was_judged else None


def _other_values(result: CallResult, slot: int) -> torch.Tensor:
    """Return values from the same range, which keep a structure such as a triangle of zeros."""
    values = result.call.data[slot]
    distribution = result.derived.sample.distributions[slot]
    generator = torch.Generator().manual_seed(slot)
    if slot in result.call.state_slots.values() or not values.numel():
        factors = 0.5 + torch.rand(values.shape, generator=generator, device="cpu")
        return (to_64_bits(values) * factors).to(values.dtype)
    return distribution.draw(tuple(values.shape), generator)


def _call_twice(result: CallResult, changed: OpCall) -> list[torch.Tensor]:
    """Return the outputs for ``changed``, in the tensors that the previous call has used."""
    op, call = result.op, result.call
    leaves, _ = op.guarded_arguments(call)
    try:
        with torch.set_grad_enabled(op.state is None):  # A module may cache only for inference.
            op.apply_monitored(call, leaves)
            for slot in call.tensors:
                if not same_bits(leaves[slot].cpu(), changed.data[slot]):
                    leaves[slot].copy_(changed.data[slot])
            return [y.detach().to("cpu", copy=True) for y in op.apply_monitored(changed, leaves)]
    except Exception as error:
        if op.is_own_reference:
            raise InvalidInput from error
        raise OpCrash(error, result) from None
