"""The operator under test: how to run it, and its reference, domain and side effects."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest._base.simulation_errors import SanitizerError
from devtest._compat import torch_tensors
from devtest.core.global_state import set_rng_seed
from devtest.errors import UsageError
from devtest.opcheck import refusals
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.choices import Choice
from devtest.opcheck.memory import AllocationGuardMode, GuardedTensor, shares_memory, writable_alias
from devtest.opcheck.modules import ModuleCaller, ModuleState
from devtest.opcheck.monitor import CallMonitor
from devtest.opcheck.reference import (
    ExpectedOutputs,
    Reference,
    TorchReference,
    as_array,
    placeholder,
    without_trailing_nones,
)
from devtest.opinfo.calls import error_from, summarize_error
from devtest.opinfo.info import Function
from devtest.tensors import tree

COTANGENT = "grad_output"
"""The name of a backward pass's own argument. Those for further outputs end in a number."""


class InvalidInput(Exception):
    """A derived input lies outside the operator's domain, or cannot be made."""


class ReferenceRaised(InvalidInput):
    """The reference has raised, which is also how it rejects an input."""


class OpRun(NamedTuple):
    """The outputs of one run of the operator, and its inputs as it left them."""

    outputs: list[torch.Tensor]
    inputs: dict[int, GuardedTensor]
    graph_outputs: list[torch.Tensor]
    """The outputs before they were detached."""
    input_nodes: Mapping[int, Any]
    """By the ``id`` of each argument that it may write to, the ``grad_fn`` before the call."""

    def aliases_input(self, output: torch.Tensor) -> bool:
        return any(shares_memory(output, each.tensor) for each in self.inputs.values())

    def is_untracked(self, index: int) -> bool:
        """Return whether autograd has not recorded how an output was computed."""
        output = self.graph_outputs[index]
        return not output.requires_grad or self.input_nodes.get(id(output), 0) is output.grad_fn


@dataclasses.dataclass(frozen=True, eq=False)
class OpUnderTest:
    """Any kind of operator that ``check_op`` takes, with what is known about it."""

    name: str
    function: Function
    parameters: Sequence[str] = ()
    reference: Reference | None = None
    valid: Function | None = None
    has_exact_domain: bool = False
    """Whether the user's ``valid`` promises that the operator works on all that it accepts."""
    mutates: Collection[str] = ()
    """The names of the arguments that it may write to. Their new values count as outputs."""
    scratch: Collection[str] = ()
    """The names of the arguments whose contents it may destroy."""
    dtypes: Collection[torch.dtype] | None = None
    """The only floating dtypes that a check may cast an argument to. None allows any."""
    out_dtypes: Sequence[torch.dtype | None] = ()
    """The declared dtype of each output. A single one is that of the first floating output."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keywords that it and its reference both have, with the same default."""
    choices: Mapping[str, Sequence[Choice]] = dataclasses.field(default_factory=dict)
    """The values that some of its parameters are known to take."""
    fixed_keywords: Collection[str] = ()
    """The other keywords that both have, for which no further values can be made up."""
    state: ModuleState | None = None
    has_fixed_parameters: bool = False
    """Whether it or its reference is a module whose parameters are not inputs of the calls."""
    may_alias: bool = False
    """Whether an output may be a view of an input."""
    widest: torch.dtype = torch.float64
    """The most precise floating dtype in which it runs."""
    widest_for_gradients: torch.dtype | None = None
    """The same for its backward pass, if that differs."""
    has_reference_gradients: bool = True
    """Whether a torch reference can be differentiated."""
    verify: Function | None = None
    is_random: bool = False
    """Whether it is known to be random, and so is seeded before each call."""
    is_deterministic: bool = True
    is_factory: bool = False
    is_verified_on_cpu: bool = False
    """Whether it is an entry of the database, whose CPU kernel other devices are compared with."""
    is_from_torch_db: bool = False
    """Whether it is one of torch's own OpInfos, which do not declare what they write to."""
    gradcheck_wrapper: Function | None = None
    selects_output: bool = False
    """Whether a call's ``select_output`` is applied. The reference then only rejects bad input."""
    monitor: CallMonitor | None = None
    """It makes each call, during a search."""
    derivative_of: tuple[OpCall, int] | None = None
    """For a backward pass, the operator's own call and the order of the derivative."""

    def replace(self, **changes: Any) -> "OpUnderTest":
        return dataclasses.replace(self, **changes)

    @property
    def is_own_reference(self) -> bool:
        """Whether the expected outputs are its own, computed in its widest dtype."""
        return self.reference is None or self.selects_output

    @property
    def torch_reference(self) -> TorchReference | None:
        is_used = isinstance(self.reference, TorchReference) and not self.selects_output
        return self.reference if is_used else None  # type: ignore[return-value]

    @property
    def can_reject_inputs(self) -> bool:
        """Whether there is a reference or a ``valid`` that can reject an input."""
        return self.reference is not None or self.valid is not None

    @property
    def may_have_own_constraints(self) -> bool:
        """Whether it may refuse sizes that neither the reference nor ``valid`` has ruled out."""
        return not (self.is_own_reference or self.has_exact_domain or self.is_torchs_own)

    @property
    def is_torchs_own(self) -> bool:
        """Whether it comes from a database of torch's operators, whose entries are curated."""
        return self.is_verified_on_cpu or self.is_from_torch_db

    def for_derivatives(self, calls: Sequence[OpCall]) -> "OpUnderTest":
        """Return the operator restricted to the part of its result that has a derivative."""
        wrapper = self.gradcheck_wrapper
        if not (self.verify or wrapper or any(call.select_output for call in calls)):
            return self
        function = functools.partial(wrapper, self.function) if wrapper else self.function
        return self.replace(function=function, verify=None, selects_output=True)

    def mutated_slots(self, call: OpCall) -> list[int]:
        if not self.mutates:
            return []
        return [slot for slot in call.tensors if call.parameter(slot) in self.mutates]

    def writable_slots(self, call: OpCall) -> list[int]:
        """Return the slots that it writes outputs to, and those that it may use as scratch."""
        if not (names := {*self.mutates, *self.scratch}):
            return []
        if COTANGENT in names:
            names |= {name for name in call.names if name.startswith(COTANGENT)}
        return [slot for slot in call.tensors if call.parameter(slot) in names]

    def widened(self, call: OpCall) -> OpCall:
        """Return the call with contiguous tensors, in the widest dtype of the operator."""
        widest = self.widest
        return call.cast(lambda dtype: widest.to_complex() if dtype.is_complex else widest)

    # Running the operator

    def apply(self, call: OpCall, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """Call the operator on real tensors, and return its outputs as a flat list of tensors."""
        args, kwargs = call.unflatten(leaves)
        if isinstance(self.function, ModuleCaller):
            args = {name: leaves[slot] for name, slot in call.state_slots.items()}, *args
        if self.is_random:
            set_rng_seed()
        result = self.function(*args, **kwargs)
        if self.selects_output and call.select_output:
            result = call.select_output(result)
        results = without_trailing_nones(tree.leaves(result, tree.sorted_children))
        outputs = [_as_tensor(x) for x in results]
        return outputs + self.written_arguments(call, leaves, outputs)[0]

    def written_arguments(
        self, call: OpCall, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the mutated arguments that are not among ``outputs``, and those that are."""
        others: list[torch.Tensor] = []
        returned: list[torch.Tensor] = []
        for slot in self.mutated_slots(call):
            is_returned = any(leaves[slot] is y for y in outputs)
            (returned if is_returned else others).append(leaves[slot])
        return others, returned

    def guarded_arguments(
        self, call: OpCall, grad_slots: Sequence[int] = ()
    ) -> tuple[list[Any], dict[int, GuardedTensor]]:
        """Return a call's leaves as fresh tensors, and the guarded memory of each by its slot."""
        inputs = {slot: GuardedTensor(x) for slot, x in call.tensors.items() if x.same_as is None}
        leaves, writable = list(call.leaves), self.writable_slots(call)
        for slot, x in call.tensors.items():
            leaves[slot] = inputs[slot if x.same_as is None else x.same_as].tensor
            if slot in grad_slots:
                leaves[slot] = leaves[slot].detach().requires_grad_()
                if slot in writable:
                    leaves[slot] = writable_alias(leaves[slot])
        return leaves, inputs

    def apply_monitored(self, call: OpCall, leaves: Sequence[Any]) -> list[torch.Tensor]:
        if self.monitor is None:
            return self.apply(call, leaves)
        return self.monitor.run(*self.derivative_of or (call, 0), self.apply, call, leaves)

    def run(
        self, call: OpCall, mode: AllocationGuardMode | None = None, grad_slots: Sequence[int] = ()
    ) -> OpRun:
        """Call the operator on fresh guarded tensors. Those in ``grad_slots`` require grad."""
        if self.monitor:
            self.monitor.raise_if_faulted()
        leaves, inputs = self.guarded_arguments(call, grad_slots)
        nodes = {id(x): x.grad_fn for x in (leaves[slot] for slot in grad_slots) if x.grad_fn}
        with mode or contextlib.nullcontext():
            outputs = self.apply_monitored(call, leaves)
        return OpRun([output.detach() for output in outputs], inputs, outputs, nodes)

    # The reference and the domain

    def expected(self, call: OpCall) -> ExpectedOutputs:
        """Return the reference's outputs, or else the operator's own in its widest dtype.

        Raises:
            InvalidInput: If computing them raises.
        """
        try:
            if self.reference is not None:
                expected = self.reference.expected(call, self.mutated_slots(call))
                if not self.selects_output:
                    return expected
        except Exception as error:
            raise ReferenceRaised(summarize_error(error)) from error
        try:
            return [as_array(output) for output in self.run(self.widened(call)).outputs]
        except Exception as error:
            raise InvalidInput(summarize_error(error)) from error

    def expected_or_none(self, call: OpCall) -> ExpectedOutputs | None:
        """Like ``expected``, but return None for an invalid input."""
        try:
            return self.expected(call)
        except InvalidInput:
            return None

    def expects_the_same(self, first: OpCall, second: OpCall) -> bool:
        """Return whether two calls are valid, and have the same expected outputs."""
        outputs, others = self.expected_or_none(first), self.expected_or_none(second)
        if outputs is None or others is None:
            return False
        pairs = zip(outputs, others, strict=False)
        return all(x is None or np.array_equal(x, np.asarray(y), equal_nan=True) for x, y in pairs)

    def in_domain(self, call: OpCall) -> bool:
        """Return whether ``valid``, and a trusted CPU kernel, accept the call."""
        if (self.selects_output or (self.verify and not self.reference)) and not call.is_finite():
            return False
        try:
            if self.valid is not None:
                args, kwargs = call.arguments(_cpu_tensor)
                if not self.valid(*args, **kwargs):
                    return False
        except (IndexError, MemoryError, RuntimeError, ValueError, ZeroDivisionError):
            return False  # For example, it indexes a dim that a tensor of lower rank lacks.
        if not (self.is_verified_on_cpu and (on_cpu := call.on_cpu())):
            return True
        # A GPU may reject an input with a device-side assert, which breaks all later calls, so try
        # the CPU. The reference runs first, so that the kernel never gets invalid input.
        if self.reference and error_from(self.reference.expected, on_cpu, self.mutated_slots(call)):
            return False
        return error_from(self.run, on_cpu) is None

    def rejection(self, call: OpCall) -> InvalidInput | None:
        """Return why ``valid`` or the reference rejects a call, or None if both accept it."""
        if not self.in_domain(call):
            return InvalidInput("`valid` rejects it")
        try:
            self.expected(call)
        except InvalidInput as error:
            has_only_valid = self.reference is None and self.valid is not None
            return None if has_only_valid else error
        return None

    def accepts(self, call: OpCall) -> bool:
        return self.rejection(call) is None

    def refusal(self, call: OpCall) -> InvalidInput | None:
        """Like ``rejection``, but the operator's own checks of its input count too."""
        if rejection := self.rejection(call):
            return rejection
        if not self.may_have_own_constraints or (self.monitor and self.monitor.crashes):
            return None
        error = error_from(self.run, call)
        if error and refusals.is_refusal(error, functools.partial(self.run, call)):
            return InvalidInput(summarize_error(error))
        return None


def was_stopped_by_sanitizer(rejection: InvalidInput) -> bool:
    """Return whether an operator that is its own reference has accessed memory out of bounds."""
    return not isinstance(rejection, ReferenceRaised) and isinstance(
        rejection.__cause__, SanitizerError
    )


def _cpu_tensor(arg: TensorArg) -> torch.Tensor:
    return arg.values if arg.has_plain_layout else GuardedTensor(arg.on_cpu()).tensor


def _as_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        if output.is_meta:
            raise UsageError("Meta tensors have no values. Give check_op samples on a real device.")
        return output.clone() if torch_tensors.is_zero_tensor(output) else output
    if output is None:
        return placeholder()
    if not isinstance(output, int | float | complex | np.generic | np.ndarray):
        raise UsageError(
            f"The operator returned {type(output).__name__}, which check_op cannot compare. "
            "Wrap it in a function that returns tensors or numbers."
        )
    return torch.from_numpy(np.array(output))
