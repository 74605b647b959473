"""Checks that an ``OpInfo`` declares the right errors, dtypes and derivatives."""

import contextlib
import re
import unittest
from collections.abc import Collection, Iterator, Sequence

import torch

from devtest._base.events import UnsupportedReason
from devtest._base.running_test import untracked_samples
from devtest._base.simulation_errors import NeedsRealGpu
from devtest.compare.tolerance import is_inexact
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.opcheck.adapters import adapt
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall
from devtest.opcheck.memory import same_bits
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.samples import as_call, infer_behaviour
from devtest.opcheck.suite.context import OpTestContext
from devtest.opinfo import dtype_support
from devtest.opinfo.calls import error_on_sample, summarize_error
from devtest.opinfo.info import OpInfo, keyword_suffix
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors import tree
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_ErrorsByDtype = dict[torch.dtype, str | None]
"""Why each dtype that was tried does not work, or None if it does."""


# Errors


def check_errors(context: OpTestContext) -> None:
    """Check that each error input raises the declared type, with the declared message."""
    op, device = context.op, context.device
    is_verified, has_tried = op.has_verified_dtypes(device), False
    for error in op.error_inputs(device):
        sample = error.sample_input
        # On a GPU a bad value can trigger a device-side assert, so only bad shapes are safe.
        if not (is_verified or _raises_on_meta(op, sample)):
            continue
        has_tried = True
        with context.allowing_known_failures(sample):
            with context.case.assertRaises(error.error_type) as caught:
                op(sample.input, *sample.args, **sample.kwargs)
            raised = caught.exception
            # An unverified device may word its errors differently from torch.
            checks_message = is_verified or dtype_support.is_missing_kernel_error(raised)
            if checks_message and not re.search(error.error_regex, str(raised)):
                raise AssertionError(f'"{error.error_regex}" does not match "{raised}"') from raised
    if not has_tried:
        raise unittest.SkipTest(f"{op.full_name} has no error inputs to try")


def _raises_on_meta(op: OpInfo, sample: SampleInput) -> bool:
    """Return whether the operator rejects a sample without reading its values."""
    error = error_on_sample(op, sample, lambda x: x.to("meta"))
    return error is not None and not isinstance(error, NotImplementedError)


# Dtypes


def check_dtypes(context: OpTestContext) -> None:
    """Check that the declared dtypes, forward and backward, are exactly those that work."""
    op, device = context.op, context.device
    declared = op.supported_dtypes(device)
    forward: _ErrorsByDtype = {}
    backward: _ErrorsByDtype = {}
    with untracked_samples():
        for dtype in sorted(declared.union(dtype_support.PROBED_DTYPES), key=str):
            try:
                samples = list(op.sample_inputs(device, dtype))
            except Exception:
                if dtype in declared:
                    raise
                continue
            if not (samples and (dtype in declared or _use_dtype(samples, dtype))):
                continue
            forward[dtype] = _forward_error(op, samples)
            if not forward[dtype] and is_inexact(dtype):
                backward[dtype] = _why_not_differentiable(op, samples, 1)
    if not forward:
        raise unittest.SkipTest(f"{op.full_name} has no samples in any dtype")
    template, backward_template = _declaration_templates(op, type_of(device))
    lines = list(_wrong_dtypes(declared, forward, template, is_backward=False))
    declared_backward = op.supported_backward_dtypes(device) & declared
    if not op.supports_autograd:
        backward_template = f"supports_autograd=True, {backward_template}"
    elif op.backward_dtypes == op.dtypes:  # Correcting the forward dtypes will correct these too.
        declared_backward |= backward.keys() - declared
    lines += _wrong_dtypes(declared_backward, backward, backward_template, is_backward=True)
    if lines:
        heading = f"The dtypes of {op.full_name} on {type_of(device)} are not as declared."
        raise AssertionError("\n".join([heading, *lines]))


def _use_dtype(samples: Sequence[SampleInput], dtype: torch.dtype) -> bool:
    """Return whether the samples have the dtype. If not, they cannot show that it works."""
    leaves = tree.leaves([(each.input, each.args, each.kwargs) for each in samples])
    return any(getattr(leaf, "dtype", leaf) is dtype for leaf in leaves)


def _forward_error(op: OpInfo, samples: Sequence[SampleInput]) -> str | None:
    for number, sample in enumerate(samples):
        if isinstance(error := error_on_sample(op, sample, torch.clone), NeedsRealGpu):
            raise error
        if error:
            return f"sample {number} raises {summarize_error(error)}"
    return None


def _wrong_dtypes(
    declared: Collection[torch.dtype], errors: _ErrorsByDtype, template: str, is_backward: bool
) -> Iterator[str]:
    """Yield a line for each dtype that is declared wrongly, and one with the correction."""
    wrong = [dtype for dtype, error in errors.items() if bool(error) == (dtype in declared)]
    for dtype in wrong:
        error = errors[dtype]
        problem = f"is declared, but {error}" if error else "works, but is not declared"
        yield f"{'Backward: ' if is_backward else ''}{dtype_name(dtype)} {problem}"
    working = set(declared).symmetric_difference(wrong)
    if wrong and is_backward and not working:
        yield "Write supports_autograd=False"
    elif wrong:
        hint = dtype_support.dtypes_dispatch_hint(working)
        yield f"Write {template.format(hint.dispatch_fn_str)}"


def _declaration_templates(op: OpInfo, device_type: str) -> tuple[str, str]:
    """Return format strings for the arguments that declare the forward and backward dtypes."""
    if suffix := keyword_suffix(device_type):
        return f"dtypes{suffix}={{}}", f"backward_dtypes{suffix}={{}}"
    if device_type == "cpu" and "cpu" not in op.dtypesIf:
        return "dtypes={}", "backward_dtypes={}"
    return f"dtypesIf={{{{{device_type!r}: {{}}}}}}", "backward_dtypes={}"


# Derivatives


def require_derivative(op: OpInfo, samples: Sequence[SampleInput], order: int, device: str) -> None:
    """Fail if the operator lacks a derivative that it declares. Skip on an unverified device."""
    reason = _why_not_differentiable(op, samples, order)
    if reason and not op.has_verified_dtypes(device):
        raise unittest.SkipTest(UnsupportedReason.because(reason))
    if reason:
        flag = "supports_autograd" if order == 1 else "supports_gradgrad"
        raise AssertionError(
            f"{op.full_name} declares {flag}, but {reason}.\n"
            f"Give it that derivative, or write {flag}=False."
        )


def _why_not_differentiable(info: OpInfo, samples: Sequence[SampleInput], order: int) -> str | None:
    """Return why a derivative is missing, or None if it is not.

    The derivative is missing if no input has one. It is also missing if an input that requires
    grad and affects the result has none.
    """
    op = adapt(info)
    calls = [as_call(sample, op) for sample in samples]
    op = op.for_derivatives(calls)
    with contextlib.suppress(UsageError):  # Raised for a random operator, which is fine here.
        op = infer_behaviour(op, calls)
    reasons = []
    for call in calls:
        for slot in call.inexact_slots():
            if reason := _backward_error(op, call, slot, order):
                reason = f"for {call.names[slot]} there is none: {reason}"
                is_required = call.tensors[slot].required_grad and not op.is_from_torch_db
                if is_required and _affects_output(op, call, slot):
                    return reason
            reasons.append(reason)
    if not reasons:
        return "it has no floating input"
    return reasons[0] if all(reasons) else None


def _backward_error(op: OpUnderTest, call: OpCall, slot: int, order: int) -> str | None:
    slots = [slot]
    try:
        outputs = op.run(call).outputs
        for _ in range(order):
            forward = ForwardPass(op, call, slots, outputs)
            op, call = forward.backward()
            outputs, slots = op.run(call).outputs, [*slots, *forward.cotangent_slots.values()]
            if not any(output.any() for output in outputs):
                break  # A gradient of zero, like that of floor, needs no graph of its own.
    except NeedsRealGpu:
        raise
    except Exception as error:
        return summarize_error(error)
    return None


def _affects_output(op: OpUnderTest, call: OpCall, slot: int) -> bool:
    """Return whether a floating output depends on an input's values, and not only its shape."""
    scaled = call.with_values({slot: call.data[slot] * 0.75})
    try:
        pairs = zip(op.run(call).outputs, op.run(scaled).outputs, strict=True)
    except Exception:
        return False
    return any(is_inexact(x.dtype) and not same_bits(x, y) for x, y in pairs)
