"""A gradient agrees with finite differences of the reference.

A torch reference has gradients of its own, and needs this only at ties. With the other kinds, the
operator's gradient is compared element by element with its own in its widest dtype, and that one is
compared with the differences.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.numerics.finite_difference import FiniteDifferenceCheck
from devtest.opcheck.checks.interface import CallResult, Check
from devtest.opcheck.findings import VALUE_CHECKS, CheckFailure
from devtest.opcheck.reference import ExpectedOutputs, as_array

_MIN_RTOL = 2e-5


class FiniteDifferences(Check):
    name = VALUE_CHECKS[1]
    orders = (1, 2)

    def applies(self, result: CallResult) -> bool:
        derived = result.derived
        return _has_differences(result) and not (derived.layout or derived.changes_cotangent)

    def run(self, result: CallResult) -> str | None:
        name = VALUE_CHECKS[result.order]
        mismatch, was_conclusive = _compare(result, result.oracle.expected, result.op.widest)
        if mismatch and not blames_own_wide_gradient(result):
            raise CheckFailure(name, mismatch)
        return name if was_conclusive else None


class GradientAtTies(Check):
    """At a tie, a gradient may differ from a torch reference's, but must be a subgradient."""

    name = VALUE_CHECKS[1]
    orders = (1,)

    def applies(self, result: CallResult) -> bool:
        if not _is_at_a_jump(result) or result.tolerance.is_low_precision:
            return False
        # Among many values, a jump may come from a tie by rounding, which differences would miss.
        assert result.forward
        slots = [result.forward.grad_slots[index] for index in result.oracle.outputs_at_a_jump]
        inputs = (as_array(result.call.data[slot]) for slot in slots)
        return all(len(np.unique(x)) <= x.size / 2 for x in inputs)

    def run(self, result: CallResult) -> str | None:
        gradients, dtype = [as_array(y) for y in result.outputs], result.derived.sample.dtype
        if mismatch := _compare(result, gradients, dtype)[0]:
            # The reference may detach a value on purpose.
            of_reference, was_conclusive = _compare(result, result.oracle.expected, dtype)
            if was_conclusive and not of_reference:
                raise CheckFailure(self.name, mismatch)
        return None


def is_another_subgradient(result: CallResult) -> bool:
    """Return whether a gradient only divides itself differently among tied elements."""
    if not _is_at_a_jump(result):
        return False
    assert result.forward
    inputs = [result.call.data[slot] for slot in result.forward.grad_slots]
    points, actual, expected = (
        np.concatenate([as_array(x).ravel() for x in arrays])
        for arrays in (inputs, result.outputs, result.oracle.expected)
    )
    if not points.shape == actual.shape == expected.shape or points.dtype.kind == "c":
        return False
    # Moving equal elements together keeps the ties, so every subgradient has the same sum there.
    _, groups = np.unique(points, return_inverse=True)
    errors, sizes = np.bincount(groups, actual - expected), np.bincount(groups, np.abs(expected))
    allowed = result.tolerance.rtol * (sizes + root_mean_square(expected))
    return bool((np.abs(errors) <= allowed).all() and ((actual * expected >= 0).all()))


def _is_at_a_jump(result: CallResult) -> bool:
    return bool(result.order == 1 and result.op.torch_reference and result.oracle.outputs_at_a_jump)


def blames_own_wide_gradient(result: CallResult) -> bool:
    """Return whether the reference confirms a gradient, and refutes the one in the widest dtype."""
    dtype, widest = result.derived.sample.dtype, result.op.widest
    if not (_has_differences(result) and dtype.is_floating_point and dtype is not widest):
        return False
    if not _compare(result, result.oracle.expected, widest)[0]:
        return False
    mismatch, was_conclusive = _compare(result, [as_array(y) for y in result.outputs], dtype)
    return was_conclusive and not mismatch and dtype.itemsize >= 4


def _has_differences(result: CallResult) -> bool:
    """A cast to a low precision is a step function, so its differences are meaningless."""
    if not (forward := result.forward) or result.op.torch_reference:
        return False
    if forward.op.is_own_reference and forward.op.widest.itemsize < 4:
        return False
    sample = result.derived.sample
    itemsize = min([4, *(x.itemsize for x in sample.call.tensor_dtypes() if is_inexact(x))])
    outputs = (*forward.outputs, *sample.outputs)
    lowers_precision = any(is_inexact(y.dtype) and y.itemsize < itemsize for y in outputs)
    return not (lowers_precision or sample.casts_to_low_precision)


def _compare(
    result: CallResult, values: Sequence[Array | None], dtype: torch.dtype
) -> tuple[str | None, bool]:
    """Return what is wrong with gradients of this precision, and whether any was judged."""
    forward = result.forward
    assert forward
    op, call, slots = forward.op, forward.call, forward.grad_slots
    gradients = {slot: x for slot, x in zip(slots, values, strict=True) if x is not None}
    if op.is_random:  # torch defines the gradient of many random draws to be zero.
        gradients = {slot: x for slot, x in gradients.items() if x.any()}
    if not gradients:
        return None, False
    data = result.call.data
    cotangents = {index: as_array(data[slot]) for index, slot in forward.cotangent_slots.items()}

    def reference(moved: Mapping[int, Array]) -> ExpectedOutputs:
        tensors = {slot: torch.from_numpy(x) for slot, x in moved.items()}
        return op.expected_or_none(call.with_values(tensors)) or []

    points = {slot: as_array(call.data[slot]) for slot in gradients}
    rtol = max(relative_tolerance(dtype, call.longest_dim()), _MIN_RTOL) * result.tolerance.slack
    floors = dict(zip(slots, result.tolerance.floors, strict=True))
    differences = FiniteDifferenceCheck(
        reference, call.names, points, gradients, cotangents, rtol, floors
    )
    return differences.find_mismatch(), differences.was_conclusive
