"""The kinds of input that trigger a bug, by which findings are told apart and accepted."""

import torch

from devtest.opcheck.inputs.derived import HUGE_STRIDE, DerivedInput
from devtest.tensors.dtype_sets import dtype_name

_LONG = 300
_IMPLIED = {
    "empty": "sizes",
    "size 1": "sizes",
    "long": "sizes",
    "huge strides": "layouts",
    "same tensor": "layouts",
    "non-finite": "values",
}
"""Each narrow condition, and the broad one that comes with it."""


def of(derived: DerivedInput, leading_dtype: torch.dtype | None) -> frozenset[str]:
    """Return everything that sets an input apart from a sample in the leading dtype."""
    sample, sizes, layout, values = (
        derived.sample,
        derived.sizes.values(),
        derived.layout,
        derived.values,
    )
    holds = {
        "sizes": sizes,
        "empty": 0 in sizes,
        "size 1": 1 in sizes,
        "long": max(sizes, default=0) > _LONG,
        "rank": derived.rank_change,
        "batched": derived.broadcast,
        "layouts": layout,
        "huge strides": layout and layout.name == HUGE_STRIDE,
        "same tensor": layout and layout.shares_a_tensor,
        "grad_output": derived.changes_cotangent,
        "one input requires grad": derived.only_grad_slot,
        "values": values,
        "non-finite": values and values.is_non_finite,
        "mixed dtypes": derived.mixed_dtype,
    }
    found = {name for name, is_true in holds.items() if is_true}
    found |= {sample.call.parameter(slot) for slot in derived.scalars}
    if (dtype := sample.dtype) is not leading_dtype:
        found.add(
            "16 bits" if dtype.is_floating_point and dtype.itemsize == 2 else dtype_name(dtype)
        )
    return frozenset(found)


def needed_by(
    cause: DerivedInput, shrunk: DerivedInput, leading_dtype: torch.dtype | None
) -> frozenset[str]:
    """Return the conditions of a failing input that its smallest form has too."""
    return of(cause, leading_dtype) & (of(shrunk, leading_dtype) | {"size 1"})


def describe(found: frozenset[str]) -> str:
    return " and ".join(sorted(found - {_IMPLIED.get(name) for name in found})) or "samples"
