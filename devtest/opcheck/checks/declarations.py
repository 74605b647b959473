"""Holding an ``OpInfo`` to what it declares: its dtypes, its derivatives and its errors."""

import contextlib
import re
import unittest
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch.utils import _pytree as pytree

from devtest._base.events import UnsupportedReason
from devtest._base.running_test import untracked_samples
from devtest.compare.tolerance import is_inexact
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.opcheck import survey
from devtest.opcheck.backward import backward_of, cotangents_for
from devtest.opcheck.call import Call
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.memory import same_bits
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.samples import as_call
from devtest.opinfo.calls import summarize
from devtest.opinfo.dtype_support import (
    PROBED_DTYPES,
    dtypes_dispatch_hint,
    is_missing_kernel_error,
)
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

Obstacles = Mapping[torch.dtype, str | None]
"""Why each dtype that was tried does not work, or None if it does."""

_SUFFIXES = {"cuda": "IfCUDA", "mps": "IfMPS", "hpu": "IfHpu"}


def check_errors(case: unittest.TestCase, op: OpInfo, device: str, excuses: Excuses) -> None:
    """Check that each error input raises the declared type, with the declared words."""
    drew_any = False
    for error in op.error_inputs(device):
        sample = error.sample_input
        if not (op.has_verified_dtypes(device) or _is_refused_unread(op, sample)):
            continue
        drew_any = True
        try:
            with case.assertRaises(error.error_type) as caught:
                op(sample.input, *sample.args, **sample.kwargs)
            raised = caught.exception
            # torch's words bind only the devices on which the entry has been tried.
            minds_words = op.has_verified_dtypes(device) or is_missing_kernel_error(raised)
            if minds_words and not re.search(error.error_regex, str(raised)):
                raise AssertionError(f'"{error.error_regex}" does not match "{raised}"') from raised
        except Exception as failure:
            if not excuses.cover_error(failure, sample):
                raise
    if not drew_any:
        raise unittest.SkipTest(f"{op.full_name} has no error inputs to try")


def check_dtypes(op: OpInfo, device: str) -> None:
    """Check that the declared dtypes, forward and backward, are just those that work."""
    declared = op.supported_dtypes(device)
    forward: dict[torch.dtype, str | None] = {}
    backward: dict[torch.dtype, str | None] = {}
    with untracked_samples():
        for dtype in sorted(declared.union(PROBED_DTYPES), key=str):
            try:
                samples = list(op.sample_inputs(device, dtype))
            except Exception:
                if dtype in declared:
                    raise
                continue
            if not (samples and (dtype in declared or _mention(samples, dtype))):
                continue
            forward[dtype] = _forward_obstacle(op, samples)
            if not forward[dtype] and is_inexact(dtype):
                backward[dtype] = _backward_obstacle(op, samples, 1)
    if not forward:
        raise unittest.SkipTest(f"{op.full_name} has no samples in any dtype")
    keyword, backward_keyword = _keywords(op, type_of(device))
    lines = list(_complaints("", declared, forward, keyword))
    with_gradient = op.supported_backward_dtypes(device) & declared
    if not op.supports_autograd:
        backward_keyword = f"supports_autograd=True, {backward_keyword}"
    elif op.backward_dtypes == op.dtypes:  # They will follow the forward dtypes, once mended.
        with_gradient |= backward.keys() - declared
    lines += _complaints("Backward: ", with_gradient, backward, backward_keyword)
    if lines:
        heading = f"The dtypes of {op.full_name} on {type_of(device)} are not as declared."
        raise AssertionError("\n".join([heading, *lines]))


def require_derivative(op: OpInfo, samples: Sequence[SampleInput], order: int, device: str) -> None:
    """Fail if the operator lacks a derivative that it declares."""
    obstacle = _backward_obstacle(op, samples, order)
    if obstacle and not op.has_verified_dtypes(device):
        raise unittest.SkipTest(UnsupportedReason.because(obstacle))
    if obstacle:
        flag = "supports_autograd" if order == 1 else "supports_gradgrad"
        raise AssertionError(
            f"{op.full_name} declares {flag}, but {obstacle}.\n"
            f"Give it that derivative, or write {flag}=False."
        )


def _is_refused_unread(op: OpInfo, sample: SampleInput) -> bool:
    """A GPU meets a bad value with an assert that poisons it, so only bad shapes are tried."""
    hollow = sample.transform(lambda x: x.to("meta") if torch.is_tensor(x) else x)
    try:
        op(hollow.input, *hollow.args, **hollow.kwargs)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return False


def _mention(samples: Sequence[SampleInput], dtype: torch.dtype) -> bool:
    """Samples that ignore the dtype asked for say nothing about it."""
    leaves = pytree.tree_leaves([(each.input, each.args, each.kwargs) for each in samples])
    return any(getattr(leaf, "dtype", leaf) is dtype for leaf in leaves)


def _forward_obstacle(op: OpInfo, samples: Sequence[SampleInput]) -> str | None:
    for number, sample in enumerate(samples):
        own = sample.transform(lambda x: x.clone() if torch.is_tensor(x) else x)
        try:
            op(own.input, *own.args, **own.kwargs)
        except Exception as error:
            return f"sample {number} raises {summarize(error)}"
    return None


def _backward_obstacle(op: OpInfo, samples: Sequence[SampleInput], order: int) -> str | None:
    """Say why there is no such derivative: of any input, or of one that asks for it and matters."""
    subject = OpUnderTest.of(op, None, None)
    calls = [as_call(sample, subject) for sample in samples]
    subject = subject.for_derivatives(calls)
    with contextlib.suppress(UsageError):  # It may draw random numbers, and still have a gradient.
        subject = survey.learn(subject, calls)
    reasons = []
    for sample, call in zip(samples, calls, strict=True):
        leaves = pytree.tree_leaves(((sample.input, *sample.args), sample.kwargs))
        for slot in call.inexact_slots():
            reason = _slot_obstacle(subject, call, slot, order)
            if reason:
                reason = f"for {call.names[slot]} there is none: {reason}"
                is_asked_for = getattr(leaves[slot], "requires_grad", False)
                if is_asked_for and not subject.is_adopted and _matters(subject, call, slot):
                    return reason
            reasons.append(reason)
    if not reasons:
        return "it has no floating input"
    return reasons[0] if all(reasons) else None


def _slot_obstacle(subject: OpUnderTest, call: Call, slot: int, order: int) -> str | None:
    generator, wanted = torch.Generator().manual_seed(0), [slot]
    try:
        outputs = subject.run(call).outputs
        for _ in range(order):
            cotangents = cotangents_for(outputs, generator)
            subject, extended = backward_of(subject, call, wanted, cotangents)
            outputs = subject.run(extended).outputs
            if not any(output.any() for output in outputs):
                break  # A gradient of zero, as of floor, needs no graph of its own.
            call, wanted = extended, [*wanted, *range(len(call.leaves), len(extended.leaves))]
    except Exception as error:
        return summarize(error)
    return None


def _matters(subject: OpUnderTest, call: Call, slot: int) -> bool:
    """Say whether a floating output follows this input. Some inputs only lend a shape or dtype."""
    moved = call.with_values({slot: call.leaves[slot].values * 0.75})
    try:
        pairs = zip(subject.run(call).outputs, subject.run(moved).outputs, strict=True)
    except Exception:
        return False
    return any(is_inexact(x.dtype) and not same_bits(x, y) for x, y in pairs)


def _complaints(
    prefix: str, declared: Collection[torch.dtype], obstacles: Obstacles, keyword: str
) -> Iterator[str]:
    wrong = [dtype for dtype, why in obstacles.items() if bool(why) == (dtype in declared)]
    for dtype in wrong:
        why = obstacles[dtype]
        verdict = f"is declared, but {why}" if why else "works, but is not declared"
        yield f"{prefix}{dtype_name(dtype)} {verdict}"
    if wrong:
        working = set(declared).symmetric_difference(wrong)
        if prefix and not working:
            yield "Write supports_autograd=False"
        else:
            yield f"Write {keyword.format(dtypes_dispatch_hint(working).dispatch_fn_str)}"


def _keywords(op: OpInfo, device_type: str) -> tuple[str, str]:
    """Return how the dtypes, and the backward dtypes, are written for a device type."""
    suffix = "IfROCM" if device_type == "cuda" and torch.version.hip else _SUFFIXES.get(device_type)
    if suffix:
        return f"dtypes{suffix}={{}}", f"backward_dtypes{suffix}={{}}"
    if device_type == "cpu" and "cpu" not in op.dtypesIf:
        return "dtypes={}", "backward_dtypes={}"
    return f"dtypesIf={{{{{device_type!r}: {{}}}}}}", "backward_dtypes={}"
