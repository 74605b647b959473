"""A first look at the user's samples, from which the rest of the check learns what to expect."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_leaves

from devtest.errors import UsageError
from devtest.numerics.error_models import KernelTolerance
from devtest.opcheck.call import Call, Operand
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.memory import POISONS, CustomCall, Watcher, shares_memory
from devtest.opcheck.operator import Invalid, OpUnderTest, Run
from devtest.opcheck.oracle.oracle import Oracle
from devtest.opinfo.calls import summarize
from devtest.tensors.dtype_sets import dtype_name

_OUTPUT_NAME = re.compile(r"out(put)?\d*$")


def learn(subject: OpUnderTest, calls: Sequence[Call]) -> OpUnderTest:
    """Return the subject with what its samples show: its side effects, and its widest dtype."""
    written = {name for call in calls for name in _meant_writes(subject, call)}
    subject = dataclasses.replace(subject, mutates=written.union(subject.mutates))
    if subject.is_adopted and not all(_has_a_truth(subject, call) for call in calls):
        subject = dataclasses.replace(subject, ref=None)
    before = _random_state(calls)
    runs = {call: run for call in calls if (run := _try(subject, call))}
    if not (subject.is_random or torch.equal(before, _random_state(calls))):
        raise UsageError(
            f"{subject.name} draws random numbers, so no two of its results agree. "
            "Pass it the noise or the mask as an argument, switch its randomness off, or describe "
            "it in an OpInfo with is_random=True and a verify function."
        )
    may_alias = subject.may_alias or any(map(_returns_a_view, runs.values()))
    return dataclasses.replace(
        subject, may_alias=may_alias, widest=_widest(subject, list(runs) or calls)
    )


def bases_of(
    subject: OpUnderTest, calls: Sequence[Call], dtype: torch.dtype | None
) -> Iterator[Basis]:
    outputs = {}
    for number, call in enumerate(calls):
        if subject.ref is not None:
            _require_reference(subject, call, number)
        run = _try(subject, call)
        outputs[call] = [output.clone() for output in run.outputs] if run else []
    forms = {call: _form(call) for call in calls}
    for number, call in enumerate(calls):
        siblings = [other for other in calls if forms[other] == forms[call]]
        usual = outputs[max(siblings, key=Call.count_elements)]
        yield Basis(
            subject, call, siblings, number, dtype or call.main_dtype(), outputs[call], usual
        )


def require_valid(subject: OpUnderTest, calls: Iterable[Call]) -> None:
    """A ``valid`` that accepts nothing would turn the search off."""
    if not any(map(subject.in_domain, calls)):
        raise UsageError(
            f"No sample of {subject.name} is valid, so no input could be derived. valid() gets the "
            "sample's arguments, tensors included, and must return one bool without raising."
        )


def refusal_of(subject: OpUnderTest, calls: Sequence[Call]) -> str | None:
    """Say why the operator takes none of these samples, if it takes none."""
    reason = None
    for call in calls:
        try:
            subject.run(call)
        except Exception as error:
            reason = summarize(error)
        else:
            return None
    return reason


def _try(subject: OpUnderTest, call: Call, watcher: Watcher | None = None) -> Run | None:
    try:
        return subject.run(call, watcher)
    except UsageError:
        raise
    except Exception:
        return None  # It is examined, and reported, with the other inputs.


def _meant_writes(subject: OpUnderTest, call: Call) -> Iterator[str]:
    """Yield the arguments that the operator writes to, where its name, schema or form says so."""
    watcher = Watcher(POISONS[0])
    if (run := _try(subject, call, watcher)) is None:
        return
    declared = [tensor for custom in watcher.custom_calls for tensor in _declared_writes(custom)]
    is_in_place = re.search(r"[^_]_(\.\w+)?$", subject.name)
    for position, (slot, placed) in enumerate(run.inputs.items()):
        name = call.names[slot].partition("[")[0]
        is_output = subject.is_adopted or not run.outputs or _OUTPUT_NAME.match(name)
        is_returned = any(shares_memory(placed.tensor, output) for output in run.outputs)
        if (
            (is_in_place and not position and (placed.was_changed() or is_returned))
            or (is_output and placed.was_changed())
            or any(shares_memory(placed.tensor, tensor) for tensor in declared)
        ):
            yield name


def _declared_writes(custom: CustomCall) -> Iterator[torch.Tensor]:
    for index, argument in enumerate(custom.op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = custom.args[index : index + 1] or custom.kwargs.get(argument.name)
            yield from filter(torch.is_tensor, tree_leaves(given))


def _random_state(calls: Sequence[Call]) -> torch.Tensor:
    states = [torch.get_rng_state()]
    for device in sorted({x.device for call in calls for _, x in call.operands()}, key=str):
        if read := getattr(getattr(torch, device.type, None), "get_rng_state", None):
            states.append(read(device))
    return torch.cat(states)


def _returns_a_view(run: Run) -> bool:
    unchanged = [placed.tensor for placed in run.inputs.values() if not placed.was_changed()]
    return any(shares_memory(output, tensor) for output in run.outputs for tensor in unchanged)


def _widest(subject: OpUnderTest, calls: Sequence[Call]) -> torch.dtype:
    own = max((call.main_dtype() for call in calls), key=lambda dtype: dtype.itemsize)
    own = own.to_real() if own.is_complex else own
    for dtype in (torch.float64, torch.float32):
        wider = dataclasses.replace(subject, widest=dtype)
        if own is dtype or not own.is_floating_point or all(_stands_in(wider, c) for c in calls):
            return dtype
    return own


def _stands_in(subject: OpUnderTest, call: Call) -> bool:
    """Say whether it runs in ``subject.widest`` and, as far as can be told, gives no garbage."""
    wide = subject.widened(call)
    run = _try(subject, wide)
    if run is None or subject.is_its_own_truth:
        return run is not None
    roughly = KernelTolerance.for_inputs(
        torch.half,
        [x.values.dtype for _, x in call.cast(lambda _: torch.half).operands()],
        call.longest(),
        (),
        1,
    )
    try:
        return Oracle(subject, wide, roughly).objection(run.outputs) is None
    except Invalid:
        return True


def _has_a_truth(subject: OpUnderTest, call: Call) -> bool:
    try:
        subject.truth(call)
    except Invalid:
        return False
    return True


def _require_reference(subject: OpUnderTest, call: Call, number: int) -> None:
    try:
        subject.truth(call)
    except Invalid as error:
        raise UsageError(
            f"The reference of {subject.name} fails on sample {number} in "
            f"{dtype_name(call.main_dtype())}: {error}\nIt gets the sample's arguments, with NumPy "
            "arrays in place of tensors, and must accept every sample."
        ) from error.__cause__


def _form(call: Call) -> object:
    kinds = [x.values.dtype if type(x) is Operand else type(x) is int for x in call.leaves]
    return kinds, call.structure
