"""Reading the user's samples, and running them once to learn how the operator behaves."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from devtest._compat import torch_ops
from devtest.errors import UsageError
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.findings import OpReportBuilder
from devtest.opcheck.inputs.derived import BaseSample
from devtest.opcheck.memory import POISONS, AllocationGuardMode, shares_memory
from devtest.opcheck.operator import InvalidInput, OpRun, OpUnderTest
from devtest.opcheck.oracle import Oracle, tolerance_for
from devtest.opinfo.calls import error_from, summarize_error
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import checked_dtypes, dtype_name
from devtest.tensors.tree import tensor_leaves

Samples = Callable[[str, torch.dtype], Iterable[Any]] | Iterable[Any]
CallsByDtype = dict[torch.dtype | None, list[OpCall]]
"""The key None stands for the samples' own dtypes."""

_DEFAULT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OUTPUT_NAME = re.compile(r"out(put)?\d*$")
_IN_PLACE_NAME = re.compile(r"[^_]_(\.\w+)?$")

# From samples to calls


def collect_calls(
    op: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    builder: OpReportBuilder,
) -> CallsByDtype:
    """Return the samples as calls. The dtype that is to get the most derived inputs is first."""
    listed = None if dtypes is None else sorted(checked_dtypes(dtypes, "check_op"), key=_priority)
    found: CallsByDtype = {}
    if callable(samples):
        for dtype in _DEFAULT_DTYPES if listed is None else listed:
            found[dtype] = [as_call(sample, op) for sample in samples(device, dtype)]
    elif samples is not None:
        calls = [as_call(sample, op) for sample in samples]
        for each in [None] if listed is None else listed:
            found[each] = [_converted(call, each, device) for call in calls]
    if not (found and all(found.values())):
        raise UsageError(
            f"check_op has no samples of {op.name}, or no dtypes. Give two or three ordinary "
            "samples: a list of argument tuples, or a function of (device, dtype) that gives them."
        )
    calls = [call for each in found.values() for call in each]
    names = {call.parameter(slot) for call in calls for slot in range(len(call.leaves))}
    if unknown := sorted(set(op.mutates) - names - {*op.parameters}):
        raise UsageError(f"mutates names {unknown}, but the arguments are {sorted(names)}.")
    return _without_refused_dtypes(found, op, builder) if listed is None else found


def as_call(sample: Any, op: OpUnderTest) -> OpCall:
    """Convert a ``SampleInput``, a tuple of positional arguments or a single tensor."""
    if isinstance(sample, SampleInput):
        call = OpCall.of((sample.input, *sample.args), sample.kwargs, op.parameters)
        select = sample.output_process_fn_grad if sample.picks_output else None
        return dataclasses.replace(call, select_output=select)
    if not isinstance(sample, tuple | list | torch.Tensor):
        raise UsageError(
            f"A sample of {op.name} is a {type(sample).__name__}. "
            "Give a tuple of its positional arguments, or a SampleInput."
        )
    return OpCall.of([sample] if isinstance(sample, torch.Tensor) else sample, {}, op.parameters)


def _priority(dtype: torch.dtype) -> tuple[object, ...]:
    """Sort float32 first since, of the common dtypes, it can reveal the smallest errors."""
    return dtype is not torch.float32, not dtype.is_floating_point, -dtype.itemsize, str(dtype)


def _converted(call: OpCall, dtype: torch.dtype | None, device: str) -> OpCall:
    """Replace a sample's main dtype. With the default device, its tensors stay where they are."""
    main, changes = call.main_dtype(), {}
    for slot, x in call.tensors.items():
        values = x.values.to(dtype) if dtype and x.values.dtype is main else x.values
        target = x.device if device == "cpu" else torch.device(device)
        changes[slot] = dataclasses.replace(x, values=values, device=target)
    return call.with_leaves(changes)


def _without_refused_dtypes(
    found: CallsByDtype, op: OpUnderTest, builder: OpReportBuilder
) -> CallsByDtype:
    """Drop the default dtypes in which every sample raises, unless that would leave none."""
    errors = {dtype: _error_if_all_raise(op, calls) for dtype, calls in found.items()}
    if all(errors.values()):
        return found
    for dtype, error in errors.items():
        if dtype and error:
            builder.note_unchecked(dtype_name(dtype), f"it refuses the samples: {error}")
    return {dtype: calls for dtype, calls in found.items() if not errors[dtype]}


def _error_if_all_raise(op: OpUnderTest, calls: Sequence[OpCall]) -> str | None:
    """Describe the last call's error, or return None if any of the calls works."""
    for call in calls:
        if (error := error_from(op.run, call)) is None:
            return None
        description = summarize_error(error)
    return description


# Learning from the calls


def infer_behaviour(op: OpUnderTest, calls: Sequence[OpCall]) -> OpUnderTest:
    """Return the operator with what its samples show: its side effects and its widest dtype."""
    written = {name for call in calls for name in _intended_writes(op, call)}
    op = dataclasses.replace(op, mutates=written.union(op.mutates))
    if op.is_from_torch_db and any(op.expected_or_none(call) is None for call in calls):
        op = dataclasses.replace(op, ref=None)
    before = _rng_state(calls)
    runs = {call: run for call in calls if (run := _try_run(op, call))}
    if not (op.is_random or torch.equal(before, _rng_state(calls))):
        raise UsageError(
            f"{op.name} draws random numbers, so no two of its results agree. "
            "Pass it the noise or the mask as an argument, switch its randomness off, or describe "
            "it in an OpInfo with is_random=True and a verify function."
        )
    may_alias = op.may_alias or any(map(_returns_a_view, runs.values()))
    widest = _widest_dtype(op, list(runs) or calls)
    return dataclasses.replace(op, may_alias=may_alias, widest=widest)


def base_samples(
    op: OpUnderTest, calls: Sequence[OpCall], dtype: torch.dtype | None
) -> Iterator[BaseSample]:
    """Run the samples of one dtype, and yield each as a starting point for derived inputs."""
    outputs = {}
    for number, call in enumerate(calls):
        if op.ref is not None:
            _require_reference(op, call, number)
        run = _try_run(op, call)
        outputs[call] = [output.clone() for output in run.outputs] if run else []
    signatures = {call: _argument_types(call) for call in calls}
    for number, call in enumerate(calls):
        siblings = [other for other in calls if signatures[other] == signatures[call]]
        largest = max(siblings, key=OpCall.count_elements)
        yield BaseSample(
            op, call, siblings, number, dtype or call.main_dtype(), outputs[call], outputs[largest]
        )


def _try_run(
    op: OpUnderTest, call: OpCall, mode: AllocationGuardMode | None = None
) -> OpRun | None:
    try:
        return op.run(call, mode)
    except UsageError:
        raise
    except Exception:
        return None  # The search gets the same error, and reports it.


def _intended_writes(op: OpUnderTest, call: OpCall) -> Iterator[str]:
    """Yield the parameters that the operator writes to by design.

    A write is intended if a schema declares it, if a name such as ``add_`` or ``out`` implies it,
    or if the operator returns nothing.
    """
    mode = AllocationGuardMode(POISONS[0])
    if (run := _try_run(op, call, mode)) is None:
        return
    declared = [torch_ops.mutated_arguments(x.op, x.args, x.kwargs) for x in mode.custom_calls]
    for position, (slot, guarded) in enumerate(run.inputs.items()):
        name = call.parameter(slot)
        is_self = position == 0 and _IN_PLACE_NAME.search(op.name)
        is_output = op.is_from_torch_db or not run.outputs or _OUTPUT_NAME.match(name)
        if (
            ((is_self or is_output) and guarded.was_changed())
            or (is_self and any(shares_memory(guarded.tensor, y) for y in run.outputs))
            or any(shares_memory(guarded.tensor, tensor) for tensor in tensor_leaves(declared))
        ):
            yield name


def _rng_state(calls: Sequence[OpCall]) -> torch.Tensor:
    states = [torch.get_rng_state()]
    for device in sorted({x.device for call in calls for x in call.tensors.values()}, key=str):
        if get_state := getattr(getattr(torch, device.type, None), "get_rng_state", None):
            states.append(get_state(device))
    return torch.cat(states)


def _returns_a_view(run: OpRun) -> bool:
    unchanged = [each.tensor for each in run.inputs.values() if not each.was_changed()]
    return any(shares_memory(output, tensor) for output in run.outputs for tensor in unchanged)


def _widest_dtype(op: OpUnderTest, calls: Sequence[OpCall]) -> torch.dtype:
    own = max((call.main_dtype() for call in calls), key=lambda dtype: dtype.itemsize)
    own = own.to_real() if own.is_complex else own
    for dtype in (torch.float64, torch.float32):
        if own is dtype or not own.is_floating_point or all(_works_in(dtype, op, c) for c in calls):
            return dtype
    return own


def _works_in(dtype: torch.dtype, op: OpUnderTest, call: OpCall) -> bool:
    """Return whether the operator runs in a wider dtype, and is right to float16's precision."""
    op = dataclasses.replace(op, widest=dtype)
    wide = op.widened(call)
    run = _try_run(op, wide)
    if run is None or op.is_own_reference:
        return run is not None
    rough = tolerance_for(call.cast(lambda _: torch.half), torch.half, floors=(), slack=1)
    try:
        return Oracle(op, wide, rough).find_mismatch(run.outputs) is None
    except InvalidInput:
        return True


def _require_reference(op: OpUnderTest, call: OpCall, number: int) -> None:
    try:
        op.expected(call)
    except InvalidInput as error:
        raise UsageError(
            f"The reference of {op.name} fails on sample {number} in "
            f"{dtype_name(call.main_dtype())}: {error}\nIt gets the sample's arguments, with NumPy "
            "arrays in place of tensors, and must accept every sample."
        ) from error.__cause__


def _argument_types(call: OpCall) -> object:
    """Return a value that is equal for calls whose slots hold the same kinds of argument."""
    kinds = [x.values.dtype if type(x) is TensorArg else type(x) is int for x in call.leaves]
    return kinds, repr(call.structure)  # Unlike ==, repr shows the order of the keys.
