"""The checks of a single call. Each takes a ``CallResult``, and may raise ``CheckFailure``.

``FORWARD_CHECKS`` and ``BACKWARD_CHECKS``, at the end, list those that run on every call.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from devtest._compat import torch_tensors
from devtest.devices.registry import type_of
from devtest.errors import UsageError
from devtest.numerics.error_models import KernelTolerance
from devtest.opcheck import memory
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.error_classification import is_refusal
from devtest.opcheck.findings import CheckFailure, CheckKind, OpReportBuilder
from devtest.opcheck.inputs.derived import DerivedInput
from devtest.opcheck.operator import OpRun, OpUnderTest, without_trailing_nones
from devtest.opcheck.oracle import Oracle
from devtest.opinfo.calls import error_from, summarize_error
from devtest.tensors import tree

_UNWRITTEN = "Its result depends on memory that it allocated and never wrote. "
# Guarding allocations slows down every operator inside a kernel that is written in Python.
_MAX_GUARDED_ELEMENTS = 2**16
_MAX_GUARDED_DIM = 300
_MAX_FAKE_CALLS = 8


@dataclasses.dataclass
class OpCrash(Exception):
    """The operator raised ``error``. ``is_valid`` says whether the input is known to be valid."""

    error: Exception
    is_valid: bool


@dataclasses.dataclass
class CallResult:
    """Runs the operator, or its backward pass, on one input, and holds what the checks need.

    Raises:
        InvalidInput: If the reference rejects the input.
        OpCrash: If the operator raises.
    """

    derived: DerivedInput
    op: OpUnderTest
    call: OpCall
    tolerance: KernelTolerance
    builder: OpReportBuilder
    output_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        op, call = self.op, self.call
        self.is_backward = self.tolerance.order > 0
        # The reference runs first, so that the kernel never gets invalid input.
        oracle = Oracle(op, call, self.tolerance, self.output_names) if op.ref else None
        try:
            self.run = op.run(call)
            self.outputs = _cpu_copies(self.run)
            """Copies, which a later call cannot overwrite."""
        except UsageError:
            raise
        except Exception as error:
            is_trusted = self.is_backward or not self.derived.variations or op.can_reject_inputs
            raise OpCrash(error, is_valid=is_trusted or op.accepts(call)) from None
        self.oracle = oracle or Oracle(op, call, self.tolerance, self.output_names)

    def rerun_guarded(self, mode: memory.AllocationGuardMode) -> OpRun | None:
        """Run it again with guarded allocations, or return None if it cannot run like that."""
        try:
            return self.op.run(self.call, mode)
        except Exception as error:
            if again := error_from(self.op.run, self.call):
                raise OpCrash(again, is_valid=True) from None
            reason = f"it cannot run in poisoned memory: {error!r:.200}"
            self.builder.note_unchecked(CheckKind.UNWRITTEN, reason)
            return None

    def reads_unwritten_memory(self) -> bool:
        """Return whether the outputs depend on the value that fresh allocations are filled with."""
        poisons = (*memory.POISONS, memory.POISONS[1])
        reruns = [self.rerun_guarded(memory.AllocationGuardMode(poison)) for poison in poisons]
        if None in reruns:
            return False
        # The third run repeats the second, to rule out an operator that is just nondeterministic.
        first, second, third = (_cpu_copies(run) for run in reruns if run)
        return not _all_same(first, second) and _all_same(second, third)


def _cpu_copies(run: OpRun) -> list[torch.Tensor]:
    return [output.cpu().clone() for output in run.outputs]


def _all_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        memory.same_bits(x.to_dense(), y.to_dense()) for x, y in zip(first, second, strict=True)
    )


# The inputs and the outputs


def check_side_effects(result: CallResult) -> None:
    """Check that no input is overrun, changed, or aliased by an output."""
    run, call, builder = result.run, result.call, result.builder
    written = result.op.mutated_slots(call)
    checks_mutation = CheckKind.MUTATION not in builder.disabled
    checks_aliasing = CheckKind.ALIASING not in builder.disabled and not result.op.may_alias
    for slot, guarded in run.inputs.items():
        name = call.names[slot]
        if CheckKind.OVERRUN not in builder.disabled and guarded.was_overrun():
            raise CheckFailure(CheckKind.OVERRUN, f"It writes outside the elements of {name}.")
        if slot in written:
            continue
        if checks_mutation and guarded.was_changed():
            if result.is_backward:
                raise CheckFailure(CheckKind.MUTATION, f"Its backward changes {name}.")
            advice = f"If it is meant to, pass mutates=[{call.parameter(slot)!r}]."
            raise CheckFailure(CheckKind.MUTATION, f"It changes {name}. {advice}")
        if checks_aliasing and any(memory.shares_memory(y, guarded.tensor) for y in run.outputs):
            text = f"An output shares memory with {name}, although none does on the samples."
            raise CheckFailure(CheckKind.ALIASING, text)
    builder.count(CheckKind.MUTATION, checks_mutation and bool(run.inputs))
    builder.count(CheckKind.ALIASING, checks_aliasing and bool(run.inputs))


def check_values(result: CallResult) -> None:
    """Check the number, shapes and values of the outputs against the reference."""
    op, oracle, builder = result.op, result.oracle, result.builder
    kind = CheckKind.for_order(result.tolerance.order)
    returned, expected = len(result.outputs), len(oracle.expected)
    written = len(op.mutated_slots(result.call))
    required = max(len(without_trailing_nones(oracle.expected)) - written, 1)
    if returned < required <= expected or returned > expected + written:
        raise CheckFailure(kind, f"It returns {returned} outputs, and should return {expected}.")
    if returned > expected:
        builder.note_unchecked("what it writes to its arguments", "the reference does not say")
    mismatch = oracle.find_mismatch(result.outputs)
    if oracle.has_allowed_ties:
        builder.note_unchecked("ties", "it breaks them in another way than the reference")
    if mismatch and result.reads_unwritten_memory():
        raise CheckFailure(CheckKind.UNWRITTEN, _UNWRITTEN + mismatch)
    if mismatch:
        raise CheckFailure(kind, mismatch)
    # Without a reference, a contiguous input in the widest dtype is only compared with itself.
    is_reference_input = all(
        x.has_plain_layout and (not x.is_inexact or x.values.dtype is op.widest)
        for x in result.call.tensors.values()
    )
    is_trivial = op.is_own_reference and not op.verify and is_reference_input
    builder.count(kind, oracle.has_compared and not is_trivial)


def check_output_dtypes(result: CallResult) -> None:
    """Check that the outputs have the sample's dtypes, and that a factory obeys its arguments."""
    derived, outputs = result.derived, result.run.outputs
    if result.op.is_factory:
        asked = dict(zip(result.call.names, result.call.leaves, strict=True))
        dtype, device = asked.get("dtype"), asked.get("device")
        for y in outputs:
            if dtype not in (None, y.dtype) or (device and type_of(device) != y.device.type):
                raise CheckFailure(CheckKind.VALUES, f"It gives {y.dtype} on {y.device}.")
    may_differ = derived.mixed_dtype or derived.scalars or derived.rank_change
    if may_differ or len(outputs) != len(derived.sample.outputs):
        return
    for index, (y, other) in enumerate(zip(outputs, derived.sample.outputs, strict=True)):
        if y.dtype is not other.dtype:
            text = f"Output {index} is {y.dtype} here, but {other.dtype} on the sample."
            raise CheckFailure(CheckKind.VALUES, text)


def check_cpu_parity(result: CallResult) -> None:
    """On a sample, check that each output has the CPU's dtype, memory format and aliasing."""
    op, call, run = result.op, result.call, result.run
    is_sample = not (result.derived.variations or result.derived.order)
    if not (is_sample and op.is_verified_on_cpu and (cpu_call := call.on_cpu())):
        return
    try:
        cpu_run = op.run(cpu_call)
    except RuntimeError:
        return
    has_memory_format = any(type(leaf) is torch.memory_format for leaf in call.leaves)
    for index, (y, cpu) in enumerate(zip(run.outputs, cpu_run.outputs, strict=False)):
        is_device_copy = y.device.type == "cpu" or cpu.device.type != "cpu"
        if y.dtype is not cpu.dtype:
            difference = f"is {y.dtype}, but {cpu.dtype}"
        elif has_memory_format and _significant_strides(y) != _significant_strides(cpu):
            difference = f"has strides {y.stride()}, but {cpu.stride()}"
        elif not is_device_copy and run.aliases_input(y) != cpu_run.aliases_input(cpu):
            here, there = ("view", "copy") if run.aliases_input(y) else ("copy", "view")
            difference = f"is a {here} of an input, but a {there}"
        else:
            continue
        raise CheckFailure(CheckKind.VALUES, f"Output {index} {difference} on the CPU.")


def _significant_strides(tensor: torch.Tensor) -> list[int]:
    """Return the strides that affect where an element lies."""
    if not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check_with_requires_grad(result: CallResult) -> None:
    """Check the outputs when inputs require grad, for which a kernel often takes another path."""
    try:
        with torch.enable_grad():
            outputs = _cpu_copies(result.op.run(result.call, grad_slots=result.derived.grad_slots))
    except Exception:
        return  # The backward pass gets the same error, and reports it.
    if not _all_same(outputs, result.outputs) and (wrong := result.oracle.find_mismatch(outputs)):
        text = f"It is right only while no input requires grad. {wrong}"
        raise CheckFailure(CheckKind.VALUES, text)


# A second call, in guarded memory


def can_guard(call: OpCall) -> bool:
    """Return whether a call is small enough for ``check_guarded_rerun``."""
    return call.count_elements() <= _MAX_GUARDED_ELEMENTS and call.longest_dim() <= _MAX_GUARDED_DIM


def check_guarded_rerun(result: CallResult) -> None:
    """Call it again with guarded allocations, and check the fake kernels of its custom calls."""
    builder, derived = result.builder, result.derived
    mode = memory.AllocationGuardMode(memory.POISONS[derived.seed % 2])
    if not (result.op.is_deterministic and (run := result.rerun_guarded(mode))):
        return
    builder.count(CheckKind.OVERRUN)
    if CheckKind.OVERRUN not in builder.disabled and (tensor := mode.find_overrun()) is not None:
        text = f"It writes past the end of a tensor that it allocated: {TensorArg.of(tensor)}."
        raise CheckFailure(CheckKind.OVERRUN, text)
    _compare_with_first_call(result, run)
    if CheckKind.FAKE not in builder.disabled and not derived.mixed_dtype:
        for custom in mode.custom_calls[:_MAX_FAKE_CALLS]:
            if problem := _fake_kernel_problem(custom, builder):
                raise CheckFailure(CheckKind.FAKE, f"The fake kernel of {custom.op} {problem}")


def _compare_with_first_call(result: CallResult, run: OpRun) -> None:
    outputs = _cpu_copies(run)
    is_meaningful = result.oracle.has_compared and not result.is_backward
    result.builder.count(CheckKind.SECOND_CALL, is_meaningful)
    result.builder.count(CheckKind.UNWRITTEN, is_meaningful)
    for index, (first, second) in enumerate(zip(result.run.outputs, run.outputs, strict=False)):
        if memory.shares_memory(first, second):
            text = f"Output {index} is the same buffer that the previous call returned."
            raise CheckFailure(CheckKind.SECOND_CALL, text)
    if _all_same(outputs, result.outputs):
        return
    mismatch = result.oracle.find_mismatch(outputs)
    pairs = zip(result.outputs, outputs, strict=False)
    has_more_nans = any((y != y).sum() > (x != x).sum() for x, y in pairs)
    if (mismatch or has_more_nans) and result.reads_unwritten_memory():
        raise CheckFailure(CheckKind.UNWRITTEN, _UNWRITTEN + (mismatch or ""))
    if mismatch:
        text = f"The first call is right, and the second is not. {mismatch}"
        raise CheckFailure(CheckKind.SECOND_CALL, text)


def _fake_kernel_problem(call: memory.CustomOpCall, builder: OpReportBuilder) -> str | None:
    """Describe how the fake kernel, which the compiler trusts, disagrees with the real one."""

    def empty_like(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    try:
        with torch_tensors.shared_fake_mode(), torch.no_grad():
            args, kwargs = tree.map_leaves(empty_like, (call.args, call.kwargs))
            fakes = tree.leaves(call.op(*args, **kwargs))
    except Exception as error:
        if torch_tensors.means_no_fake_kernel(error):
            reason = f"{call.op} has no fake kernel"
        elif is_refusal(error):
            reason = f"it refuses some inputs: {summarize_error(error)}"
        else:
            return f"raises {summarize_error(error)}"
        builder.note_unchecked(CheckKind.FAKE, reason)
        return None
    reals = tree.leaves(call.result)
    if len(fakes) != len(reals):
        return f"gives {len(fakes)} outputs, but the real kernel gives {len(reals)}."
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        if isinstance(real, torch.Tensor) and (difference := _metadata_difference(fake, real)):
            return f"gives output {index} {difference}."
    builder.count(CheckKind.FAKE)
    return None


def _metadata_difference(fake: Any, real: torch.Tensor) -> str | None:
    if not isinstance(fake, torch.Tensor):
        return f"as {type(fake).__name__}, but the real kernel gives a tensor"
    # A size that depends on the data is symbolic, and matches any real size.
    is_static = all(type(size) is int for size in fake.shape)
    sizes = zip(fake.shape, real.shape, strict=False)
    if fake.dim() != real.dim() or any(type(a) is int and a != b for a, b in sizes):
        return f"the shape {fake.shape}, but the real kernel gives {real.shape}"
    if fake.dtype is not real.dtype:
        return f"the dtype {fake.dtype}, but the real kernel gives {real.dtype}"
    if fake.device.type != real.device.type:
        return f"the device {fake.device}, but the real kernel gives {real.device}"
    if is_static and _significant_strides(fake) != _significant_strides(real):
        return f"the strides {fake.stride()}, but the real kernel gives {real.stride()}"
    return None


FORWARD_CHECKS = (check_side_effects, check_values, check_output_dtypes, check_cpu_parity)
"""These run on every input. A small one then gets ``check_guarded_rerun``, unless its derivative is
to be checked."""
BACKWARD_CHECKS = (check_side_effects, check_values)
"""These run on every backward pass."""
