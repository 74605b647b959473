"""Reading the user's samples, and running them once to learn how the operator behaves."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from devtest._base.call_journal import ProcessCrash
from devtest._compat import torch_ops
from devtest.errors import UsageError, suggestion
from devtest.numerics.error_models import roughly_equal
from devtest.opcheck import large_samples
from devtest.opcheck.call import LARGE_CALL, OpCall, TensorArg
from devtest.opcheck.findings import OpReportBuilder
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.memory import POISONS, AllocationGuardMode, same_bits, shares_memory
from devtest.opcheck.operator import COTANGENT, InvalidInput, OpRun, OpUnderTest
from devtest.opcheck.oracle import Oracle, tolerance_for
from devtest.opcheck.randomness import GeneratorStates
from devtest.opcheck.reference import TorchReference, as_array
from devtest.opinfo.calls import error_from, summarize_error
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import checked_dtypes, dtype_name
from devtest.tensors.tree import tensor_leaves

Samples = Callable[[str, torch.dtype], Iterable[Any]] | Iterable[Any]
CallsByDtype = dict[torch.dtype | None, list[OpCall]]
"""The key None stands for the samples' own dtypes."""

_DEFAULT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_TINY_OUTPUT = 1e-3
"""A smaller output may be all rounding error even in float64, as ``1 + erf(-9)`` is."""
_OUTPUT_NAME = re.compile(r"out(put)?\d*$")
_IN_PLACE_NAME = re.compile(r"[^_]_(\.\w+)?$")


def prepare(
    op: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    builder: OpReportBuilder,
    derives_inputs: bool,
    checks_forward: bool,
) -> tuple[OpUnderTest, list[list[BaseSample]]]:
    """Return the operator with what its samples show, and the samples of each dtype.

    The dtype that is to get the most derived inputs is first.
    """
    by_dtype = _collect_calls(op, samples, dtypes, device, derives_inputs)
    originals = _replace_large_calls(op, by_dtype)
    if dtypes is None:
        by_dtype = _without_refused_dtypes(by_dtype, op, builder)
    all_calls = [*itertools.chain(*by_dtype.values())]
    if derives_inputs and not any(map(op.in_domain, all_calls)):
        raise UsageError(
            f"No sample of {op.name} is valid, so no input could be derived. valid() gets the "
            "sample's arguments, tensors included, and must return one bool without raising."
        )
    if not checks_forward:
        op = op.for_derivatives(all_calls)
    op = infer_behaviour(op, by_dtype.get(torch.float64) or next(iter(by_dtype.values())))
    for calls in by_dtype.values():
        for number, call in enumerate(calls):
            _require_reference(op, call, number)
    return op, [
        [
            dataclasses.replace(x, original=originals.get(x.call))
            for x in base_samples(op, calls, dtype)
        ]
        for dtype, calls in by_dtype.items()
    ]


def _replace_large_calls(op: OpUnderTest, by_dtype: CallsByDtype) -> dict[OpCall, OpCall]:
    """Put smaller copies in place of large calls, and return the original of each copy."""
    originals = {}
    for calls in by_dtype.values():
        for number, call in enumerate(calls):
            is_large = sum(map(torch.numel, call.argument_data.values())) >= LARGE_CALL
            if is_large and not op.is_torchs_own and (copy := large_samples.smaller_copy(op, call)):
                calls[number], originals[copy] = copy, call
    return originals


# From samples to calls


def _collect_calls(
    op: OpUnderTest,
    samples: Samples | None,
    dtypes: Iterable[torch.dtype] | None,
    device: str,
    derives_inputs: bool,
) -> CallsByDtype:
    listed = None if dtypes is None else sorted(checked_dtypes(dtypes, "check_op"), key=_priority)
    found: CallsByDtype = {}
    keeps_identity = not (derives_inputs or op.is_torchs_own)
    if callable(samples):
        for dtype in _DEFAULT_DTYPES if listed is None else listed:
            found[dtype] = [as_call(x, op, keeps_identity) for x in samples(device, dtype)]
    elif samples is not None:
        calls = [as_call(sample, op, keeps_identity) for sample in samples]
        for each in [None] if listed is None else listed:
            found[each] = [_converted(call, each, device) for call in calls]
    if not (found and all(found.values())):
        raise UsageError(
            f"check_op has no samples of {op.name}, or no dtypes. Give two or three ordinary "
            "samples: a list of argument tuples, or a function of (device, dtype) that gives them."
        )
    calls = [call for each in found.values() for call in each]
    names = {call.parameter(slot) for call in calls for slot in range(len(call.leaves))}
    for option, allowed in {"mutates": names, "scratch": names | {COTANGENT}}.items():
        given = {re.sub(rf"^({COTANGENT})\d+$", r"\1", name) for name in getattr(op, option)}
        if unknown := sorted(given - allowed - {*op.parameters}):
            hint = suggestion(unknown[0], allowed)
            raise UsageError(
                f"{option} names {unknown}, but the arguments are {sorted(allowed)}.{hint}"
            )
    if op.state is None:
        return found
    return {key: _with_state(op, calls, key, derives_inputs) for key, calls in found.items()}


def as_call(sample: Any, op: OpUnderTest, keeps_identity: bool = False) -> OpCall:
    """Convert a ``SampleInput``, a tuple of positional arguments or a single tensor.

    With ``keeps_identity``, a tensor that the sample has twice is passed twice.
    """
    select = None
    if isinstance(sample, SampleInput):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        select = sample.output_process_fn_grad if sample.picks_output else None
    elif isinstance(sample, tuple | list | torch.Tensor):
        args, kwargs = (sample,) if isinstance(sample, torch.Tensor) else tuple(sample), {}
    else:
        raise UsageError(
            f"A sample of {op.name} is a {type(sample).__name__}. "
            "Give a tuple of its positional arguments, or a SampleInput."
        )
    given = {*op.parameters[: len(args)], *kwargs}
    defaults = {name: x for name, x in op.defaults.items() if name not in given}
    call = OpCall.of(args, {**kwargs, **defaults}, op.parameters)
    call = dataclasses.replace(call, select_output=select, defaults=defaults)
    originals = tensor_leaves((args, kwargs))
    if keeps_identity and len(originals) == len(call.tensors):
        firsts: dict[int, int] = {}
        for x, (slot, arg) in zip(originals, call.tensors.items(), strict=True):
            if (first := firsts.setdefault(id(x), slot)) != slot:
                call = call.with_leaves({slot: dataclasses.replace(arg, same_as=first)})
    return call


def _with_state(
    op: OpUnderTest, calls: Sequence[OpCall], dtype: torch.dtype | None, derives: bool
) -> list[OpCall]:
    """Give each call random parameters, and add some with the module's own."""
    assert op.state
    own = [op.state.added_to(call, dtype) for call in calls]
    generator = torch.Generator().manual_seed(0)
    return [*(op.state.randomized(call, generator) for call in own), *own[: 1 if derives else None]]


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
        if isinstance(error, ProcessCrash):
            raise error
        description = summarize_error(error)
    return description


# Learning from the calls


def infer_behaviour(op: OpUnderTest, calls: Sequence[OpCall]) -> OpUnderTest:
    """Return the operator with what its samples show: its side effects and its widest dtype."""
    written = {name for call in calls for name in _intended_writes(op, call)}
    op = op.replace(mutates=written.union(op.mutates).difference(op.scratch))
    if op.torch_reference:
        op = op.replace(reference=_working_reference(op, op.torch_reference, calls))
    if op.state:
        op.state.find_updated_buffers(calls[0], lambda call: op.expected_or_none(call) or [])
    if op.is_from_torch_db and any(op.expected_or_none(call) is None for call in calls):
        op = op.replace(reference=None)
    before = GeneratorStates(calls)
    runs = {call: run for call in calls if (run := _try_run(op, call))}
    if before.have_changed() and not (op.is_random or op.torch_reference or op.state):
        raise UsageError(
            f"{op.name} draws random numbers, so no two of its results agree. Give it a "
            "`torch_ref` that draws them too, pass it the noise or the mask as an argument, or "
            "describe it in an OpInfo with is_random=True and a verify function."
        )
    may_alias = op.may_alias or any(map(_returns_a_view, runs.values()))
    return op.replace(may_alias=may_alias, widest=_widest_dtype(op, list(runs) or calls))


def base_samples(
    op: OpUnderTest, calls: Sequence[OpCall], dtype: torch.dtype | None
) -> Iterator[BaseSample]:
    """Run the samples of one dtype, and yield each as a starting point for derived inputs."""
    outputs = {}
    for call in calls:
        run = _try_run(op, call)
        outputs[call] = [output.clone() for output in run.outputs] if run else []
    signatures = {call: _argument_types(call) for call in calls}
    for number, call in enumerate(calls):
        siblings = [other for other in calls if signatures[other] == signatures[call]]
        largest = max(siblings, key=OpCall.count_elements)
        own_dtype = dtype or call.main_dtype()
        yield BaseSample(
            op, call, siblings, outputs[call], calls, number, own_dtype, outputs[largest]
        )


def _working_reference(
    op: OpUnderTest, reference: TorchReference, calls: Sequence[OpCall]
) -> TorchReference:
    """Return the best way in which a torch reference runs on the samples."""
    for each in reference.alternatives():
        if all(_is_consistent(each, call) for call in calls):
            return _with_writes(op, each, calls)
    return reference


def _is_consistent(reference: TorchReference, call: OpCall) -> bool:
    """Return whether it runs in its precision, and computes the same function as in the call's."""
    states = GeneratorStates([call])
    try:
        expected = reference.expected(call, ())
    except Exception:
        return False
    if states.have_changed() or call.main_dtype().itemsize < 4:
        return True
    pairs = zip(expected, reference.in_same_dtypes(call) or [], strict=False)
    return all(
        roughly_equal(x, as_array(y)) for x, y in pairs if x is not None and y.is_floating_point()
    )


def _with_writes(
    op: OpUnderTest, reference: TorchReference, calls: Sequence[OpCall]
) -> TorchReference:
    """If the reference writes to an argument that the operator mutates, make that an output."""

    def apply(call: OpCall, leaves: Sequence[Any]) -> list[torch.Tensor]:
        outputs = reference.apply(call, leaves)
        others, returned = op.written_arguments(call, leaves, outputs)
        # Those that it also returns come last, for an operator that returns something else.
        return outputs + others + returned

    def writes(call: OpCall) -> bool:
        slots = op.mutated_slots(call)
        leaves = reference.leaves_of(call, reference.precision)
        before = [leaves[slot].clone() for slot in slots]
        error_from(reference.apply, call, leaves)
        return not all(same_bits(leaves[s], x) for s, x in zip(slots, before, strict=True))

    is_writing = bool(op.mutates) and any(map(writes, calls))
    return dataclasses.replace(reference, apply=apply) if is_writing else reference


def _try_run(
    op: OpUnderTest, call: OpCall, mode: AllocationGuardMode | None = None
) -> OpRun | None:
    try:
        return op.run(call, mode)
    except (UsageError, ProcessCrash):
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
        if slot not in call.argument_data:
            continue
        name = call.parameter(slot)
        is_self = position == 0 and _IN_PLACE_NAME.search(op.name)
        is_output = op.is_from_torch_db or not run.outputs or _OUTPUT_NAME.match(name)
        if (
            ((is_self or is_output) and guarded.was_changed())
            or (is_self and any(shares_memory(guarded.tensor, y) for y in run.outputs))
            or any(shares_memory(guarded.tensor, tensor) for tensor in tensor_leaves(declared))
        ):
            yield name


def _returns_a_view(run: OpRun) -> bool:
    unchanged = [each.tensor for each in run.inputs.values() if not each.was_changed()]
    return any(shares_memory(output, tensor) for output in run.outputs for tensor in unchanged)


def _widest_dtype(op: OpUnderTest, calls: Sequence[OpCall]) -> torch.dtype:
    own = max((call.main_dtype() for call in calls), key=lambda dtype: dtype.itemsize)
    own = own.to_real() if own.is_complex else own
    if op.torch_reference:  # The operator never needs to run in another dtype.
        return own if own.is_floating_point else torch.float32
    for dtype in (torch.float64, torch.float32):
        if own is dtype or not own.is_floating_point or all(_works_in(dtype, op, c) for c in calls):
            return dtype
    return own


def _works_in(dtype: torch.dtype, op: OpUnderTest, call: OpCall) -> bool:
    """Return whether the operator runs in a wider dtype, and is right to float16's precision."""
    op = op.replace(widest=dtype)
    wide = op.widened(call)
    try:
        run = op.run(wide)
    except Exception:
        return False
    if op.is_own_reference:
        return True
    floors = [_TINY_OUTPUT] * len(run.outputs)
    rough = tolerance_for(call.cast(lambda _: torch.half), torch.half, floors, slack=1)
    try:
        return Oracle(op, wide, rough).find_mismatch(run.outputs) is None
    except InvalidInput:
        return True


def _require_reference(op: OpUnderTest, call: OpCall, number: int) -> None:
    if op.reference is None:
        return
    try:
        op.expected(call)
    except InvalidInput as error:
        form = "" if op.torch_reference else ", with NumPy arrays in place of tensors"
        advice = "" if op.torch_reference else " Pass a torch function as `torch_ref`."
        raise UsageError(
            f"The reference of {op.name} fails on sample {number} in "
            f"{dtype_name(call.main_dtype())}: {error}\nIt gets the sample's arguments{form}, and "
            f"must accept every sample.{advice}"
        ) from error.__cause__


def _argument_types(call: OpCall) -> object:
    """Return a value that is equal for calls whose slots hold the same kinds of argument."""
    kinds = [x.values.dtype if type(x) is TensorArg else type(x) is int for x in call.leaves]
    return kinds, repr(call.structure)  # Unlike ==, repr shows the order of the keys.
