"""A kernel that returns the first of several equal maxima in a short row does so in a long one.

Otherwise any tied index is accepted. But ``argmax`` promises the first, and a kernel that gives the
first within a block and not across blocks has results that depend on its block size.
"""

from typing import Any

import numpy as np

from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import DerivedInput, ValueChange
from devtest.opcheck.memory import KernelMode
from devtest.opcheck.reference import as_array
from devtest.opinfo.calls import error_from
from devtest.tensors.edge_cases import TIED

_FIRST_INDEX = ("argmax.default", "argmin.default", "max.dim", "min.dim")
_SHORT = 13
_SHORT_TRIALS = 3


class TieOrder(Check):
    name = "tie order"

    def applies(self, result: CallResult) -> bool:
        call = result.call
        return result.oracle.has_allowed_ties and call.longest_dim() > _SHORT and call.is_finite()

    def run(self, result: CallResult) -> str | None:
        if not (reference := result.op.torch_reference):
            return None
        with _FindsFirstIndex() as mode:
            native = reference.in_same_dtypes(result.call) or []
        if not mode.was_used or error_from(_require_same_order, result.derived.sample):
            return None
        outputs = zip(result.outputs, native, result.oracle.expected, strict=False)
        for index, (y, other, expected) in enumerate(outputs):
            if y.is_floating_point() or expected is None or y.shape != other.shape:
                continue
            # Where the reference changes with the precision, the tie is one of rounding.
            wrong = (as_array(y) != expected) & (as_array(other) == expected)
            if wrong.any() and _has_exact_ties(result):
                text = (
                    f"Output {index} has {as_array(y)[wrong][0]} in place of {expected[wrong][0]}. "
                    "Like the reference, it returns the first of several equal elements in a short "
                    "row. In this one it does not."
                )
                raise CheckFailure(self.name, text)
        return self.name


def _has_exact_ties(result: CallResult) -> bool:
    """Return whether the inputs have so few values that rounding cannot make or break a tie."""
    floats = result.derived.sample.unstructured_floats
    return all(len(result.call.data[slot].unique()) <= _SHORT for slot in floats)


def _require_same_order(sample: BaseSample) -> None:
    """Raise unless the operator breaks the ties in short inputs as its reference does."""
    sizes = {n: axis.round_up(min(axis.size, _SHORT)) for n, axis in enumerate(sample.axes)}
    for seed in range(_SHORT_TRIALS):
        values = ValueChange(TIED, sample.unstructured_floats)
        call = DerivedInput(sample, seed=seed, values=values, sizes=sizes).build()
        for x, y in zip(sample.op.expected(call), sample.op.run(call).outputs, strict=False):
            if x is not None and not y.is_floating_point():
                np.testing.assert_array_equal(x, as_array(y))


class _FindsFirstIndex(KernelMode):
    was_used = False

    def after_torch_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        self.was_used |= func.__name__ in _FIRST_INDEX
        return result
