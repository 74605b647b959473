"""The outputs are right when inputs require grad, for which kernels often have another path."""

import torch

from devtest.opcheck.checks.interface import CallResult, Check, cpu_copies
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure


class TrainingPath(Check):
    name = VALUE_CHECKS[0]

    def applies(self, result: CallResult) -> bool:
        derived = result.derived
        is_differentiated = derived.order == 1 and bool(derived.grad_slots)
        return is_differentiated and not result.is_random and not derived.changes_cotangent

    def run(self, result: CallResult) -> None:
        try:
            with torch.enable_grad():
                run = result.op.run(result.call, grad_slots=result.derived.grad_slots)
        except Exception:
            return  # The backward pass gets the same error, and reports it.
        # A kernel may keep its gradient in an argument, but only when one is needed.
        count = len(result.oracle.expected)
        if wrong := result.find_mismatch(cpu_copies(run)[:count] + result.outputs[count:]):
            text = f"It is right only while no input requires grad. {wrong}"
            raise CheckFailure(self.name, text, order=1)
