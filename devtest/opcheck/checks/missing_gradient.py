"""A backward does not return None for an input that the result depends on."""

import numpy as np
import torch

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure
from devtest.opcheck.operator import InvalidInput

_STEP = 2.0**-10


class MissingGradient(Check):
    name = VALUE_CHECKS[1]

    def applies(self, result: CallResult) -> bool:
        return result.is_sample and result.derived.order == 1 and not result.is_random

    def run(self, result: CallResult) -> None:
        call, disabled = result.call, result.builder.disabled
        missing = {
            call.names[slot]
            for slot in result.derived.sample.given_no_gradient
            if (self.name, call.names[slot]) not in disabled and _affects_result(result, slot)
        }
        if names := sorted(missing):
            text = (
                f"Its gradient is None for {' and '.join(names)}, which the result depends "
                "on. If that is intended, make only the differentiable inputs of the samples "
                "require grad."
            )
            keys = [(self.name, name) for name in names]
            raise CheckFailure(self.name, text, order=1, only_once=keys)


def _affects_result(result: CallResult, slot: int) -> bool:
    """Return whether a floating output has a slope in this input."""
    op, call = result.op, result.call
    ignored = result.derived.sample.untracked_outputs
    try:
        if op.torch_reference:
            backward, arguments = ForwardPass(op, call, [slot], result.outputs, ignored).backward()
            if backward.torch_reference:
                return bool(np.nan_to_num(backward.expected(arguments)[0]).any())  # type: ignore[arg-type]
        values = call.data[slot].to(torch.promote_types(call.data[slot].dtype, torch.float64))
        moved = [op.expected(call.with_values({slot: values * (1 + h)})) for h in (_STEP, -_STEP)]
    except InvalidInput:
        return False
    # A step function, which needs no gradient, does not change on both sides of any element.
    outputs = zip(result.outputs, result.oracle.expected, *moved, strict=False)
    return any(
        x is not None
        and np.shape(up) == x.shape == np.shape(down)
        and ((up - x) * (x - down) > 0).any()
        for index, (y, x, up, down) in enumerate(outputs)
        if is_inexact(y.dtype) and not y.is_complex() and index not in ignored
    )
