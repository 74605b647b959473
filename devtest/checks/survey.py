"""A first look at the user's samples, from which the rest of the check learns what to expect."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from devtest.checks.backward import backward_of, cotangents_for
from devtest.checks.call import Call, Operand
from devtest.checks.derive.basis import Basis
from devtest.checks.findings import Check
from devtest.checks.judge import refusals
from devtest.checks.judge.oracle import Oracle
from devtest.checks.judge.precision import Precision, root_mean_square
from devtest.checks.memory import POISONS, Watcher
from devtest.checks.subject import Invalid, Run, Subject, as_array
from devtest.checks.trial import Ledger, shares_memory
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.opinfo.inputs import SampleInput
from devtest.tensors.dtype_sets import dtype_name

Samples = Callable[[str, torch.dtype], Iterable[Any]] | Iterable[Any]

_OUTPUT_NAME = re.compile(r"out(put)?\d*$")


def calls_of(samples: Iterable[Any], subject: Subject) -> list[Call]:
    calls = []
    for sample in samples:
        if isinstance(sample, SampleInput):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
        elif isinstance(sample, tuple | torch.Tensor):
            args, kwargs = sample if isinstance(sample, tuple) else (sample,), {}
        else:
            raise UsageError(
                f"A sample of {subject.name} is a {type(sample).__name__}. "
                "Give a tuple of its positional arguments, or a SampleInput."
            )
        calls.append(Call.of(args, kwargs, subject.parameters))
    return calls


def main_dtype(call: Call) -> torch.dtype:
    dtypes = [operand.values.dtype for _, operand in call.operands()]
    return next(filter(is_inexact, dtypes), dtypes[0] if dtypes else torch.int64)


def retyped(call: Call, dtype: torch.dtype | None, device: torch.device | None) -> Call:
    """Return a listed sample with its main dtype replaced, and its tensors on ``device``."""
    old = main_dtype(call)
    changes = {
        slot: dataclasses.replace(
            x,
            values=x.values.to(dtype if dtype and x.values.dtype is old else x.values.dtype),
            device=device or x.device,
        )
        for slot, x in call.operands()
    }
    return call.replacing(changes)


def learn(subject: Subject, calls: Sequence[Call], ledger: Ledger) -> Subject:
    """Return the subject with what its samples show: what it writes to, and its widest dtype."""
    mutates = set(subject.mutates)
    for call in calls:
        mutates |= _declared_writes(subject, call)
    subject = dataclasses.replace(subject, mutates=frozenset(mutates))
    before = torch.get_rng_state(), _device_rng_state(calls)
    runs = [(call, run) for call in calls if (run := _try(subject, call))]
    if any(
        not torch.equal(x, y)
        for x, y in zip(before, (torch.get_rng_state(), _device_rng_state(calls)), strict=True)
    ):
        raise UsageError(
            f"{subject.name} draws random numbers, so no two of its results agree. "
            "Pass it the noise or the mask as an argument, or switch its randomness off."
        )
    is_torchs = (
        str(getattr(subject.function, "__module__", "")).startswith("torch")
        and not hasattr(subject.function, "_opoverload")
        and not hasattr(subject.function, "__self__")
    )
    if is_torchs or any(map(_is_view, (run for _, run in runs))):
        ledger.muted.add(Check.ALIASING)
        ledger.leave_out(Check.ALIASING, "it may return a view of its input")
    own = max((main_dtype(call) for call in calls), key=lambda dtype: dtype.itemsize)
    own = own.to_real() if own.is_complex else own
    for widest in (torch.float64, torch.float32):
        wider = dataclasses.replace(subject, widest=widest)
        if (
            own is widest
            or not own.is_floating_point
            or all(_stands_in(wider, call) for call, _ in runs)
        ):
            return wider
    return dataclasses.replace(subject, widest=own)


def bases_of(subject: Subject, calls: Sequence[Call], dtype: torch.dtype | None) -> list[Basis]:
    bases = []
    for number, call in enumerate(calls):
        if subject.ref is not None:
            _require_reference(subject, call, number)
        run = _try(subject, call)
        outputs = run.outputs if run else []
        siblings = [other for other in calls if _are_alike(call, other)]
        scales = [root_mean_square(as_array(output)) for output in outputs]
        dtypes = [output.dtype for output in outputs]
        bases.append(
            Basis(subject, call, number, dtype or main_dtype(call), siblings, scales, dtypes)
        )
    return bases


def differentiable_slots(basis: Basis, ledger: Ledger) -> tuple[int, ...]:
    """Return the slots that the operator gives a gradient for, or breaks on trying to."""
    subject, call, slots = basis.subject, basis.call, []
    run = _try(subject, call)
    cotangents = cotangents_for(run.outputs if run else [], torch.Generator().manual_seed(0))
    reasons = {}
    for slot in call.inexact_slots() if cotangents else ():
        try:
            backward, extended = backward_of(subject, call, [slot], cotangents)
            backward.run(extended)
        except Exception as error:
            if refusals.is_refusal(error) or (
                "grad" in str(error) and not refusals.is_surely_a_crash(error)
            ):
                reasons[call.names[slot]] = refusals.summary(error).removeprefix(
                    "NotDifferentiable: "
                )
                continue
        slots.append(slot)
    for name, reason in reasons.items():
        ledger.leave_out(f"the gradient of {name}" if slots else "derivatives", reason)
    if not (slots or reasons):
        ledger.leave_out("derivatives", "it has no floating input and output")
    return tuple(slots)


def refusal_of(subject: Subject, calls: Sequence[Call]) -> str | None:
    """Say why the operator takes none of these samples, if it takes none."""
    reason = None
    for call in calls:
        try:
            subject.run(call)
        except Exception as error:
            reason = refusals.summary(error)
        else:
            return None
    return reason


def _try(subject: Subject, call: Call, watcher: Watcher | None = None) -> Run | None:
    try:
        return subject.run(call, watcher)
    except UsageError:
        raise
    except Exception:
        return None  # It is examined, and reported, with the other inputs.


def _declared_writes(subject: Subject, call: Call) -> set[str]:
    names = {slot: call.names[slot].partition("[")[0] for slot, _ in call.operands()}
    written = {slot for slot, name in names.items() if _OUTPUT_NAME.match(name)}
    if re.search(r"[^_]_$", subject.name.split(".default")[0]):
        written |= set(list(names)[:1])
    if run := _try(subject, call, watcher := Watcher(POISONS[0])):
        targets = [
            value
            for custom in watcher.custom_calls
            for index, argument in enumerate(custom.op._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
            for value in torch.utils._pytree.tree_leaves(
                custom.args[index : index + 1] or custom.kwargs.get(argument.name)
            )
            if isinstance(value, torch.Tensor)
        ]
        for slot, placed in run.inputs.items():
            only_effect = not run.outputs and placed.was_changed()
            if only_effect or any(shares_memory(placed.tensor, target) for target in targets):
                written.add(slot)
        # A backward kernel may well take the forward's `output` and only read it.
        written -= {
            s for s, x in run.inputs.items() if _OUTPUT_NAME.match(names[s]) and not x.was_changed()
        }
    return {names[slot] for slot in written}


def _device_rng_state(calls: Sequence[Call]) -> torch.Tensor:
    devices = {x.device for call in calls for _, x in call.operands() if x.device.type != "cpu"}
    modules = [(getattr(torch, device.type, None), device) for device in sorted(devices, key=str)]
    states = [
        module.get_rng_state(device)
        for module, device in modules
        if hasattr(module, "get_rng_state")
    ]
    return torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *states])


def _is_view(run: Run) -> bool:
    return any(
        shares_memory(y, x.tensor) and not x.was_changed()
        for y in run.outputs
        for x in run.inputs.values()
    )


def _stands_in(subject: Subject, call: Call) -> bool:
    """Say whether the operator runs in ``subject.widest`` and, where that can be told, runs right."""
    wide = subject.widened(call)
    run = _try(subject, wide)
    if run is None or subject.ref is None:
        return run is not None
    try:
        oracle = Oracle(
            subject, wide, Precision.of(call.cast(lambda _: torch.half), torch.half, (), 1)
        )
    except Invalid:
        return True
    return oracle.objection(run.outputs) is None


def _require_reference(subject: Subject, call: Call, number: int) -> None:
    try:
        subject.truth(call)
    except Invalid as error:
        raise UsageError(
            f"The reference of {subject.name} fails on sample {number} in "
            f"{dtype_name(main_dtype(call))}: {error}\nIt gets the sample's arguments, with NumPy "
            "arrays in place of tensors, and must accept every sample."
        ) from error.__cause__


def _are_alike(first: Call, second: Call) -> bool:
    def kinds(call: Call) -> list[object]:
        return [x.values.dtype if type(x) is Operand else type(x) is int for x in call.leaves]

    return first.structure == second.structure and kinds(first) == kinds(second)
