"""The operator under test, with what is known about it: its reference, domain and side effects."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.errors import UsageError
from devtest.opcheck.call import Call, Operand
from devtest.opcheck.callables import (
    domain_test,
    is_torchs_own,
    parameters_of,
    seeded,
    sparing_buffers,
)
from devtest.opcheck.memory import Placed, Watcher
from devtest.opcheck.oracle.properties import property_objection
from devtest.opinfo.info import OpInfo
from devtest.opinfo.torch_adapter import AdaptedOpInfo
from devtest.tensors.conversion import to_numpy

Function = Callable[..., Any]
Truth = list[Array | None]
"""One array for each output, or None where the reference has nothing to say."""


class Invalid(Exception):
    """A derived input lies outside the operator's domain, or cannot be made."""


class Run(NamedTuple):
    """What one call did."""

    outputs: list[torch.Tensor]
    inputs: dict[int, Placed]
    unrecorded: list[int]
    """The outputs that are arguments which it wrote to behind autograd's back."""


@dataclasses.dataclass(frozen=True, eq=False)
class OpUnderTest:
    name: str
    function: Function
    parameters: Sequence[str] = ()
    ref: Function | None = None
    valid: Function | None = None
    mutates: Collection[str] = ()
    """The names of the arguments that it may write to. Their new values count as outputs."""
    may_alias: bool = False
    """Whether an output may be a view of an input."""
    widest: torch.dtype = torch.float64
    """The most precise floating dtype in which it runs."""
    verify: Function | None = None
    is_random: bool = False
    is_repeatable: bool = True
    is_factory: bool = False
    runs_on_cpu: bool = False
    """Whether its CPU kernel has been tried, and so shows other devices what to return."""
    is_adopted: bool = False
    """Whether it comes from torch's database, so that its samples must show what it writes to."""
    wrapper: Function | None = None
    """An ``OpInfo``'s ``gradcheck_wrapper``."""
    picks: bool = False
    """Whether only what a call picks of the result counts. ``ref`` then says only what is valid."""

    @classmethod
    def of(cls, op: Any, ref: Function | None, valid: Function | None) -> "OpUnderTest":
        """Take a function, an ``autograd.Function``, a ``torch.library`` operator or an OpInfo."""
        if isinstance(op, OpInfo):
            runs_on_cpu = "cpu" in (op.dtypes_verified_on or ())
            return cls(
                op.full_name,
                functools.partial(seeded, op.op) if op.is_random else op.op,
                parameters_of(op.op) or parameters_of(ref or op.ref),
                ref or op.ref,
                valid or domain_test(op),
                mutates=frozenset(op.mutates),
                may_alias=runs_on_cpu or is_torchs_own(op.op),
                verify=op.verify,
                is_random=op.is_random,
                is_repeatable=not op.has_nondeterministic_output,
                is_factory=op.is_factory_function,
                runs_on_cpu=runs_on_cpu,
                is_adopted=isinstance(op, AdaptedOpInfo),
                wrapper=None
                if op.gradcheck_wrapper is OpInfo.gradcheck_wrapper
                else op.gradcheck_wrapper,
            )
        if isinstance(op, type) and issubclass(op, torch.autograd.Function):
            parameters = [name for name in parameters_of(op.forward) if name != "ctx"]
            return cls(op.__name__, op.apply, parameters, ref, valid)
        if not callable(op):
            raise UsageError(f"check_op was given {op!r}. Pass a function or an OpInfo.")
        name = getattr(op, "_name", None) or getattr(op, "__name__", type(op).__name__)
        parameters = parameters_of(op) or parameters_of(ref) or parameters_of(valid)
        function = sparing_buffers(op) if isinstance(op, torch.nn.Module) else op
        return cls(str(name), function, parameters, ref, valid, may_alias=is_torchs_own(op))

    @property
    def is_its_own_truth(self) -> bool:
        return self.ref is None or self.picks

    def for_derivatives(self, calls: Sequence[Call]) -> "OpUnderTest":
        """Return the operator whose derivatives are checked: the part of it that is unique."""
        if not (self.verify or self.wrapper or any(call.pick for call in calls)):
            return self
        function = functools.partial(self.wrapper, self.function) if self.wrapper else self.function
        return dataclasses.replace(self, function=function, verify=None, picks=True)

    def mutated_slots(self, call: Call) -> list[int]:
        if not self.mutates:
            return []
        names = {slot: call.names[slot].partition("[")[0] for slot, _ in call.operands()}
        return [slot for slot, name in names.items() if name in self.mutates]

    def apply(self, call: Call, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """Call the operator on real tensors, and return its outputs as a flat list of tensors."""
        args, kwargs = call.arguments(leaves)
        result = self.function(*args, **kwargs)
        result = call.pick(result) if self.picks and call.pick else result
        outputs = [_as_tensor(x) for x in without_last_nones(_flat(result))]
        written = [leaves[slot] for slot in self.mutated_slots(call)]
        return outputs + [x for x in written if not any(x is y for y in outputs)]

    def run(self, call: Call, watcher: Watcher | None = None, tracked: Collection[int] = ()) -> Run:
        """Call it on tensors of its own, of which those in the slots ``tracked`` require grad."""
        inputs = {slot: Placed(x) for slot, x in call.operands() if x.same_as is None}
        leaves = [
            inputs[slot if x.same_as is None else x.same_as].tensor if type(x) is Operand else x
            for slot, x in enumerate(call.leaves)
        ]
        for slot in set(tracked).difference(self.mutated_slots(call)):
            leaves[slot] = leaves[slot].detach().requires_grad_()
        with watcher or contextlib.nullcontext():
            outputs = self.apply(call, leaves)
        written = [leaves[slot] for slot in self.mutated_slots(call)]
        unrecorded = [
            index
            for index, y in enumerate(outputs)
            if not y.requires_grad and any(y is x for x in written)
        ]
        return Run([output.detach() for output in outputs], inputs, unrecorded)

    def widened(self, call: Call) -> Call:
        return call.cast(
            lambda dtype: self.widest.to_complex() if dtype.is_complex else self.widest
        )

    def in_domain(self, call: Call) -> bool:
        """Ask ``valid``, if there is one. It gets the tensors on the CPU, in their layouts."""
        if (self.picks or (self.verify and not self.ref)) and not call.is_finite():
            return False
        try:
            if self.valid is not None:
                leaves = [_on_cpu(x) if type(x) is Operand else x for x in call.leaves]
                args, kwargs = call.arguments(leaves)
                if not self.valid(*args, **kwargs):
                    return False
        except (IndexError, MemoryError, RuntimeError, ValueError, ZeroDivisionError):
            return False  # As on a lower rank.
        moved = call.on_cpu() if self.runs_on_cpu else None
        return moved is None or self._takes(moved)

    def _takes(self, call: Call) -> bool:
        """What the CPU refuses with an error, a GPU may refuse with an assert that poisons it."""
        try:
            if self.ref is not None:  # It goes first, to keep invalid input from the kernel.
                self._from_reference(self.ref, call)
            self.run(call)
        except Exception:
            return False
        return True

    def truth(self, call: Call) -> Truth:
        """Return the reference's outputs, or else the operator's own at its best precision."""
        try:
            if self.ref is not None:
                truth = self._from_reference(self.ref, call)
                if not self.picks:
                    return truth
            return [as_array(output) for output in self.run(self.widened(call)).outputs]
        except Exception as error:
            raise Invalid(f"{type(error).__name__}: {error}") from error

    def lacking_property(
        self, call: Call, outputs: Sequence[torch.Tensor], unit: float
    ) -> str | None:
        """Describe how the outputs fail ``verify``, if they do."""
        assert self.verify is not None
        arguments = call.arguments([_for_reference(leaf) for leaf in call.leaves])
        return property_objection(self.verify, list(map(as_array, outputs)), arguments, unit)

    def accepts(self, call: Call) -> bool:
        """Say whether ``call`` is valid, going by ``valid`` and then by who gives the truth."""
        if not self.in_domain(call):
            return False
        try:
            self.truth(call)
        except Invalid:
            return self.ref is None and self.valid is not None
        return True

    def _from_reference(self, ref: Function, call: Call) -> Truth:
        leaves = [_for_reference(leaf) for leaf in call.leaves]
        args, kwargs = call.arguments(leaves)
        results = _flat(result) if (result := ref(*args, **kwargs)) is not None else []
        slots = [s for s in self.mutated_slots(call) if not any(leaves[s] is y for y in results)]
        works_in_place = not all(
            np.array_equal(leaves[s], _for_reference(call.leaves[s]), equal_nan=True) for s in slots
        )
        if result is None and not slots:
            return [None]
        if result is None or works_in_place:
            results = without_last_nones(results) + [leaves[slot] for slot in slots]
        return [None if x is None else as_array(x) for x in results]


def as_array(value: Any) -> Array:
    """Return an array of its own, with floats widened to float64."""
    array = np.asarray(to_numpy(value.detach().cpu().clone()) if torch.is_tensor(value) else value)
    return array.astype(
        np.promote_types(array.dtype, np.float64) if array.dtype.kind in "fc" else array.dtype
    )


def _on_cpu(operand: Operand) -> torch.Tensor:
    if not (operand.strides or operand.offset):
        return operand.values
    return Placed(dataclasses.replace(operand, device=operand.values.device)).tensor


def _for_reference(leaf: Any) -> Any:
    if type(leaf) is torch.dtype:
        return as_array(torch.zeros((), dtype=leaf)).dtype.type
    value = leaf.values if type(leaf) is Operand else leaf
    return as_array(value) if isinstance(value, torch.Tensor) else value


def _flat(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result, key=str)]
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flat(item)]
    return [result]


def without_last_nones(items: Sequence[Any]) -> list[Any]:
    """An optional output at the end may be None or absent."""
    return list(itertools.dropwhile(lambda item: item is None, items[::-1]))[::-1]


def _as_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        if output.is_meta:
            raise UsageError("Meta tensors have no values. Give check_op samples on a real device.")
        return output.clone() if output._is_zerotensor() else output  # That has no storage.
    if output is None:  # It keeps the place of an optional output.
        return torch.empty(0, dtype=torch.bool, device="cpu")
    if not isinstance(output, int | float | complex | np.generic | np.ndarray):
        raise UsageError(
            f"The operator returned {type(output).__name__}, which check_op cannot judge. "
            "Wrap it in a function that returns tensors or numbers."
        )
    return torch.from_numpy(np.array(output))
