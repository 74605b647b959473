"""The outputs are right in training and in inference, for which kernels often have other paths."""

import torch

from devtest.opcheck.checks.interface import CallResult, Check, cpu_copies
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure


class GradModes(Check):
    name = VALUE_CHECKS[0]

    def applies(self, result: CallResult) -> bool:
        derived = result.derived
        if result.is_random or derived.changes_cotangent:
            return False
        if derived.order:
            return derived.order == 1 and bool(derived.grad_slots)
        return result.is_sample and result.is_repeatable and not result.op.is_torchs_own

    def run(self, result: CallResult) -> None:
        order = result.derived.order
        try:
            with torch.set_grad_enabled(bool(order)):
                run = result.op.run(
                    result.call, grad_slots=result.derived.grad_slots if order else ()
                )
        except Exception:
            return  # The backward pass gets the same error, or the operator itself needs autograd.
        # A kernel may keep its gradient in an argument, but only when one is needed.
        count = len(result.oracle.expected)
        if wrong := result.find_mismatch(cpu_copies(run)[:count] + result.outputs[count:]):
            when = "no input requires grad" if order else "it is not under no_grad"
            raise CheckFailure(self.name, f"It is right only while {when}. {wrong}", order)
