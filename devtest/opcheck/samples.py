"""From what the user gave as samples to calls, by dtype."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from devtest.errors import UsageError
from devtest.opcheck.call import Call
from devtest.opcheck.findings import Ledger
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.survey import refusal_of
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import checked_dtypes, dtype_name

Samples = Callable[[str, torch.dtype], Iterable[Any]] | Iterable[Any]
Calls = dict[torch.dtype | None, list[Call]]
"""None stands for the samples' own dtypes."""

_USUAL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def gather(
    subject: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    ledger: Ledger,
) -> Calls:
    """Return the calls, with the dtype first that is to get the most derived inputs."""
    listed = None if dtypes is None else sorted(checked_dtypes(dtypes, "check_op"), key=_priority)
    found: Calls = {}
    if callable(samples):
        for dtype in _USUAL_DTYPES if listed is None else listed:
            found[dtype] = [as_call(sample, subject) for sample in samples(device, dtype)]
    elif samples is not None:
        calls = [as_call(sample, subject) for sample in samples]
        for each in [None] if listed is None else listed:
            found[each] = [_converted(call, each, device) for call in calls]
    if not (found and all(found.values())):
        raise UsageError(
            f"check_op has no samples of {subject.name}, or no dtypes. Give two or three ordinary "
            "samples: a list of argument tuples, or a function of (device, dtype) that gives them."
        )
    names = {name.partition("[")[0] for calls in found.values() for c in calls for name in c.names}
    if unknown := sorted(set(subject.mutates) - names - {*subject.parameters}):
        raise UsageError(f"mutates names {unknown}, but the arguments are {sorted(names)}.")
    return _without_refused(found, subject, ledger) if listed is None else found


def _priority(dtype: torch.dtype) -> tuple[object, ...]:
    """float32 is the most sensitive of the dtypes in common use."""
    return dtype is not torch.float32, not dtype.is_floating_point, -dtype.itemsize, str(dtype)


def as_call(sample: Any, subject: OpUnderTest) -> Call:
    if isinstance(sample, SampleInput):
        call = Call.of((sample.input, *sample.args), sample.kwargs, subject.parameters)
        pick = sample.output_process_fn_grad if sample.picks_output else None
        return dataclasses.replace(call, pick=pick)
    if not isinstance(sample, tuple | list | torch.Tensor):
        raise UsageError(
            f"A sample of {subject.name} is a {type(sample).__name__}. "
            "Give a tuple of its positional arguments, or a SampleInput."
        )
    return Call.of([sample] if isinstance(sample, torch.Tensor) else sample, {}, subject.parameters)


def _converted(call: Call, dtype: torch.dtype | None, device: str) -> Call:
    """Replace a sample's main dtype. With the default device, its tensors stay where they are."""
    main, changes = call.main_dtype(), {}
    for slot, x in call.operands():
        values = x.values.to(dtype) if dtype and x.values.dtype is main else x.values
        target = x.device if device == "cpu" else torch.device(device)
        changes[slot] = dataclasses.replace(x, values=values, device=target)
    return call.replacing(changes)


def _without_refused(found: Calls, subject: OpUnderTest, ledger: Ledger) -> Calls:
    """Leave out the dtypes that the operator refuses, since nobody said that it supports them."""
    reasons = {dtype: refusal_of(subject, calls) for dtype, calls in found.items()}
    if all(reasons.values()):
        return found
    for dtype, reason in reasons.items():
        if dtype and reason:
            ledger.leave_out(dtype_name(dtype), f"it refuses the samples: {reason}")
    return {dtype: calls for dtype, calls in found.items() if not reasons[dtype]}
