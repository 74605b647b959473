"""What a check is, and the result of the call that it is given."""

import abc
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch

from devtest.errors import UsageError
from devtest.numerics.error_models import KernelTolerance
from devtest.opcheck import memory, randomness
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall
from devtest.opcheck.findings import OpReportBuilder
from devtest.opcheck.inputs.derived import DerivedInput, Variation
from devtest.opcheck.operator import OpRun, OpUnderTest
from devtest.opcheck.oracle import Oracle
from devtest.opinfo.calls import error_from

UNWRITTEN = "unwritten output"
UNWRITTEN_TEXT = "Its result depends on memory that it allocated and never wrote. "

# Guarding allocations slows down every operator inside a kernel that is written in Python.
_MAX_GUARDED_ELEMENTS = 2**16
_MAX_GUARDED_DIM = 300
_REPEAT_PERIOD = 5


class Check(abc.ABC):
    """One property of a call of the operator, or of its backward pass."""

    name: ClassVar[str]
    """What a report calls it."""
    orders: ClassVar[Sequence[int]] = (0,)
    """The passes that it checks: 0 for the forward pass, and 1 and 2 for the derivatives."""

    def applies(self, result: "CallResult") -> bool:
        return True

    @abc.abstractmethod
    def run(self, result: "CallResult") -> str | None:
        """Raise ``CheckFailure``, or return the name to count it under if it judged anything."""


@dataclasses.dataclass
class OpCrash(Exception):
    """The operator raised ``error`` on the call of ``result``."""

    error: Exception
    result: "CallResult"
    is_valid: bool = True
    """Whether the input is known to be valid."""


class GuardedRerun(NamedTuple):
    run: OpRun
    outputs: list[torch.Tensor]
    mode: memory.AllocationGuardMode


@dataclasses.dataclass(eq=False)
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
    forward: ForwardPass | None = None
    """For a backward pass, the pass that it differentiates."""

    def __post_init__(self) -> None:
        op, call = self.op, self.call
        self.order = self.tolerance.order
        self.is_random = False
        """Whether the reference draws random numbers, so that no values can be compared."""
        self.known_oracle = self._consult_reference() if op.reference else None
        """It is made first, so that the kernel never gets input that the reference rejects."""
        try:
            self.run = op.run(call)
            self.outputs = cpu_copies(self.run)
            """Copies, which a later call cannot overwrite."""
        except UsageError:
            raise
        except Exception as error:
            is_trusted = self.order > 0 or self.is_sample or op.can_reject_inputs
            raise OpCrash(error, self, is_valid=is_trusted or op.accepts(call)) from None
        self.oracle = self.known_oracle or self._consult_reference()

    def _consult_reference(self) -> Oracle:
        op, call, forward = self.op, self.call, self.forward
        slots = forward.grad_slots if forward else ()
        names = [f"The gradient of {call.names[slot]}" for slot in slots]
        if forward or op.is_random or not (op.torch_reference or op.state):
            return Oracle(op, call, self.tolerance, names, forward)
        before = randomness.GeneratorStates([call])
        oracle = Oracle(op, call, self.tolerance, names)
        self.is_random = before.have_changed()
        return oracle

    @property
    def is_sample(self) -> bool:
        return not self.derived.variations

    @property
    def is_plain_sample(self) -> bool:
        """Whether it is a sample, with every differentiable input requiring grad if any does."""
        return self.is_sample and not self.derived.only_grad_slot

    @property
    def is_repeatable(self) -> bool:
        """Whether another call on the same input must give the same values."""
        return self.op.is_deterministic and not self.is_random

    @property
    def is_chosen_for_reruns(self) -> bool:
        """Whether it gets the checks that need more calls. Only some values and layouts do."""
        derived = self.derived
        if derived.variations <= {Variation.SIZES, Variation.ARGUMENTS}:
            return True
        if derived.layout and derived.sample.calls_custom_operators:
            return True  # Fake kernels are mostly wrong about strides.
        return derived.seed % _REPEAT_PERIOD == 0

    @cached_property
    def guarded_rerun(self) -> GuardedRerun | None:
        """A second call, with guarded allocations. It is None if there is to be no such call."""
        call = self.call
        is_small = call.count_elements() <= _MAX_GUARDED_ELEMENTS
        if not (is_small and call.longest_dim() <= _MAX_GUARDED_DIM and self.is_chosen_for_reruns):
            return None
        return (
            self._rerun_guarded(memory.POISONS[self.derived.seed % 2])
            if self.is_repeatable
            else None
        )

    def _rerun_guarded(self, poison: float) -> GuardedRerun | None:
        mode = memory.AllocationGuardMode(poison)
        try:
            run = self.op.run(self.call, mode)
            return GuardedRerun(run, cpu_copies(run), mode)
        except Exception as error:
            if again := error_from(self.op.run, self.call):
                raise OpCrash(again, self) from None
            reason = f"it cannot run in poisoned memory: {error!r:.200}"
            self.builder.note_unchecked(UNWRITTEN, reason)
            return None

    def rerun(self) -> list[torch.Tensor]:
        """Call it again, and return the outputs."""
        try:
            return cpu_copies(self.op.run(self.call))
        except Exception as error:
            raise OpCrash(error, self) from None

    def find_mismatch(self, outputs: Sequence[torch.Tensor]) -> str | None:
        """Describe what is wrong with the outputs of another call on the same input."""
        return None if all_same(outputs, self.outputs) else self.oracle.find_mismatch(outputs)

    def reads_unwritten_memory(self) -> bool:
        """Return whether the outputs depend on the value that fresh allocations are filled with."""
        # The third run repeats the second, to rule out an operator that is just nondeterministic.
        first, second, third = map(self._rerun_guarded, (*memory.POISONS, memory.POISONS[1]))
        if not (first and second and third):
            return False
        is_stable = all_same(second.outputs, third.outputs)
        return is_stable and not all_same(first.outputs, second.outputs)


def cpu_copies(run: OpRun) -> list[torch.Tensor]:
    return [output.to("cpu", copy=True) for output in run.outputs]


def all_same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(
        memory.same_bits(x.to_dense(), y.to_dense()) for x, y in zip(first, second, strict=True)
    )
