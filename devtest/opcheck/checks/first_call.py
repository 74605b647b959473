"""What a module caches in its first call does not spoil later calls of another kind."""

import contextlib

import torch

from devtest.opcheck.checks.interface import CallResult, Check, OpCrash
from devtest.opcheck.findings import CheckFailure

_NARROW = torch.bfloat16


class FirstCall(Check):
    name = "first call"
    orders = (0, 1)

    def applies(self, result: CallResult) -> bool:
        derived, op = result.derived, result.derived.sample.op
        if not (op.state and result.is_plain_sample and result.is_repeatable):
            return False
        if result.order:
            return True
        is_wide = derived.sample.dtype is torch.float32
        return not derived.order and is_wide and (op.dtypes is None or _NARROW in op.dtypes)

    def run(self, result: CallResult) -> str:
        sample = result.derived.sample
        op = sample.op
        assert op.state
        how = "under inference_mode" if result.order else "in bfloat16"
        text = f"It fails only if the module's first call was {how}."
        first = result.forward.call if result.forward else result.call.cast(lambda _: _NARROW)
        with op.state.op.using_one_new_copy():
            with contextlib.suppress(Exception), torch.inference_mode(bool(result.order)):
                op.run(first)
            try:
                outputs = result.rerun()
            except OpCrash as crash:
                crash.error.add_note(text)
                raise
        if mismatch := result.find_mismatch(outputs):
            raise CheckFailure(self.name, f"{text} {mismatch}")
        return self.name
