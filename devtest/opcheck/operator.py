"""The operator under test: its forward and backward passes, reference, domain and side effects."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest._base.simulation_errors import SanitizerError
from devtest._compat import torch_ops, torch_tensors
from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import set_rng_seed
from devtest.errors import UsageError
from devtest.numerics.gradient_checks import random_cotangents
from devtest.opcheck.call import Arguments, OpCall, TensorArg
from devtest.opcheck.device_faults import FaultMonitor
from devtest.opcheck.memory import AllocationGuardMode, GuardedTensor, shares_memory
from devtest.opinfo.calls import error_from, parameters_of
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.torch_adapter import AdaptedOpInfo
from devtest.tensors import tree
from devtest.tensors.dtype_sets import to_numpy

ExpectedOutputs = list[Array | None]
"""One array for each output, or None for an output that the reference does not give."""


class InvalidInput(Exception):
    """A derived input lies outside the operator's domain, or cannot be made."""


class OpRun(NamedTuple):
    """The outputs of one run of the operator, and its inputs as it left them."""

    outputs: list[torch.Tensor]
    inputs: dict[int, GuardedTensor]
    untracked_writes: list[int]
    """The indices of the outputs that are arguments, written without autograd recording it."""

    def aliases_input(self, output: torch.Tensor) -> bool:
        return any(shares_memory(output, each.tensor) for each in self.inputs.values())


@dataclasses.dataclass(frozen=True, eq=False)
class OpUnderTest:
    """Any kind of operator that ``check_op`` takes, with what is known about it."""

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
    is_deterministic: bool = True
    is_factory: bool = False
    is_verified_on_cpu: bool = False
    """Whether its CPU kernel is trusted, so that other devices can be compared with it."""
    is_from_torch_db: bool = False
    """Whether it is one of torch's own OpInfos, which do not declare what they write to."""
    gradcheck_wrapper: Function | None = None
    selects_output: bool = False
    """Whether a call's ``select_output`` is applied. ``ref`` then only rejects invalid input."""
    monitor: FaultMonitor | None = None
    """It is told of each call, during a search."""
    derivative_of: tuple[OpCall, int] | None = None
    """For a backward pass, the operator's own call and the order of the derivative."""

    @classmethod
    def of(
        cls, op: Any, ref: Function | None = None, valid: Function | None = None
    ) -> "OpUnderTest":
        """Wrap a function, a module, an ``autograd.Function``, a custom operator or an OpInfo."""
        if isinstance(op, OpInfo):
            is_verified_on_cpu = "cpu" in (op.dtypes_verified_on or ())
            has_wrapper = op.gradcheck_wrapper is not OpInfo.gradcheck_wrapper
            return cls(
                op.full_name,
                functools.partial(_call_seeded, op.op) if op.is_random else op.op,
                parameters_of(op.op) or parameters_of(ref or op.ref),
                ref or op.ref,
                valid or _validity_test(op),
                mutates=frozenset(op.mutates),
                may_alias=is_verified_on_cpu or _is_torch_function(op.op),
                verify=op.verify,
                is_random=op.is_random,
                is_deterministic=not op.has_nondeterministic_output,
                is_factory=op.is_factory_function,
                is_verified_on_cpu=is_verified_on_cpu,
                is_from_torch_db=isinstance(op, AdaptedOpInfo),
                gradcheck_wrapper=op.gradcheck_wrapper if has_wrapper else None,
            )
        if isinstance(op, type) and issubclass(op, torch.autograd.Function):
            parameters = [name for name in parameters_of(op.forward) if name != "ctx"]
            return cls(op.__name__, op.apply, parameters, ref, valid)
        if not callable(op):
            raise UsageError(f"check_op was given {op!r}. Pass a function or an OpInfo.")
        name = torch_ops.custom_op_name(op) or getattr(op, "__name__", type(op).__name__)
        parameters = parameters_of(op) or parameters_of(ref) or parameters_of(valid)
        is_module = isinstance(op, torch.nn.Module) and not isinstance(op, torch.jit.ScriptModule)
        function = functools.partial(_call_with_buffer_copies, op) if is_module else op
        return cls(str(name), function, parameters, ref, valid, may_alias=_is_torch_function(op))

    @property
    def is_own_reference(self) -> bool:
        """Whether the expected outputs are its own, computed in its widest dtype."""
        return self.ref is None or self.selects_output

    @property
    def can_reject_inputs(self) -> bool:
        """Whether there is a ``ref`` or a ``valid`` that can reject an input."""
        return self.ref is not None or self.valid is not None

    def for_derivatives(self, calls: Sequence[OpCall]) -> "OpUnderTest":
        """Return the operator restricted to the part of its result that has a derivative."""
        wrapper = self.gradcheck_wrapper
        if not (self.verify or wrapper or any(call.select_output for call in calls)):
            return self
        function = functools.partial(wrapper, self.function) if wrapper else self.function
        return dataclasses.replace(self, function=function, verify=None, selects_output=True)

    def mutated_slots(self, call: OpCall) -> list[int]:
        return [slot for slot in call.tensors if call.parameter(slot) in self.mutates]

    def widened(self, call: OpCall) -> OpCall:
        """Return the call with contiguous tensors, in the widest dtype of the operator."""
        widest = self.widest
        return call.cast(lambda dtype: widest.to_complex() if dtype.is_complex else widest)

    # Running the operator

    def apply(self, call: OpCall, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """Call the operator on real tensors, and return its outputs as a flat list of tensors."""
        args, kwargs = call.unflatten(leaves)
        result = self.function(*args, **kwargs)
        if self.selects_output and call.select_output:
            result = call.select_output(result)
        results = without_trailing_nones(tree.leaves(result, tree.sorted_children))
        outputs = [_as_tensor(x) for x in results]
        written = [leaves[slot] for slot in self.mutated_slots(call)]
        return outputs + [x for x in written if not any(x is y for y in outputs)]

    def run(
        self, call: OpCall, mode: AllocationGuardMode | None = None, grad_slots: Sequence[int] = ()
    ) -> OpRun:
        """Call the operator on fresh guarded tensors. Those in ``grad_slots`` require grad."""
        if self.monitor:
            self.monitor.start_call(*self.derivative_of or (call, 0))
        inputs = {slot: GuardedTensor(x) for slot, x in call.tensors.items() if x.same_as is None}
        leaves, mutated = list(call.leaves), self.mutated_slots(call)
        for slot, x in call.tensors.items():
            leaves[slot] = inputs[slot if x.same_as is None else x.same_as].tensor
            if slot in grad_slots and slot not in mutated:
                leaves[slot] = leaves[slot].detach().requires_grad_()
        with mode or contextlib.nullcontext():
            outputs = self.apply(call, leaves)
        written = {id(leaves[slot]) for slot in mutated}
        untracked = [i for i, y in enumerate(outputs) if id(y) in written and not y.requires_grad]
        return OpRun([output.detach() for output in outputs], inputs, untracked)

    # The reference and the domain

    def expected(self, call: OpCall) -> ExpectedOutputs:
        """Return the reference's outputs, or else the operator's own in its widest dtype.

        Raises:
            InvalidInput: If computing them raises.
        """
        try:
            if self.ref is not None:
                expected = self._run_reference(self.ref, call)
                if not self.selects_output:
                    return expected
            return [as_array(output) for output in self.run(self.widened(call)).outputs]
        except Exception as error:
            raise InvalidInput(f"{type(error).__name__}: {error}") from error

    def expected_or_none(self, call: OpCall) -> ExpectedOutputs | None:
        """Like ``expected``, but return None for an invalid input."""
        try:
            return self.expected(call)
        except InvalidInput:
            return None

    def in_domain(self, call: OpCall) -> bool:
        """Return whether ``valid``, and a trusted CPU kernel, accept the call."""
        if (self.selects_output or (self.verify and not self.ref)) and not call.is_finite():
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
        if self.ref is not None and error_from(self._run_reference, self.ref, on_cpu):
            return False
        return error_from(self.run, on_cpu) is None

    def accepts(self, call: OpCall) -> bool:
        """Return whether the call is in the domain, and the reference does not reject it."""
        if not self.in_domain(call):
            return False
        has_only_valid = self.ref is None and self.valid is not None
        return self.expected_or_none(call) is not None or has_only_valid

    def is_stopped_by_sanitizer(self, call: OpCall) -> bool:
        """Return whether only a report of the Triton sanitizer makes ``accepts`` false."""
        if self.ref is not None or not self.in_domain(call):
            return False
        return isinstance(error_from(self.run, self.widened(call)), SanitizerError)

    def _run_reference(self, ref: Function, call: OpCall) -> ExpectedOutputs:
        leaves = [_as_numpy(leaf) for leaf in call.leaves]
        args, kwargs = call.unflatten(leaves)
        result = ref(*args, **kwargs)
        results = [] if result is None else tree.leaves(result, tree.sorted_children)
        slots = [s for s in self.mutated_slots(call) if not any(leaves[s] is y for y in results)]
        works_in_place = not all(
            np.array_equal(leaves[s], _as_numpy(call.leaves[s]), equal_nan=True) for s in slots
        )
        if result is None and not slots:
            return [None]
        if result is None or works_in_place:
            results = without_trailing_nones(results) + [leaves[slot] for slot in slots]
        return [None if x is None else as_array(x) for x in results]


# The backward pass


class NotDifferentiable(NotImplementedError):
    """The operator has no such derivative."""


class ForwardPass(NamedTuple):
    """A call that has run, and the slots in which it is to be differentiated."""

    op: OpUnderTest
    call: OpCall
    grad_slots: Sequence[int]
    outputs: Sequence[torch.Tensor]

    @property
    def cotangent_slots(self) -> dict[int, int]:
        """For the index of each floating output, the slot of its cotangent in the backward call."""
        floating = [index for index, y in enumerate(self.outputs) if is_inexact(y.dtype)]
        return {index: slot for slot, index in enumerate(floating, len(self.call.leaves))}

    def backward(self, generator: torch.Generator) -> tuple[OpUnderTest, OpCall]:
        """Return the backward pass as an operator, so that the same checks apply, and a call of it.

        The arguments of the backward call are those of the forward call, followed by a random
        cotangent (``grad_output``) for each floating output.
        """
        op, call, outputs = self.op, self.call, self.outputs
        devices = [y.device for y in outputs if is_inexact(y.dtype)]
        leaves = (*call.leaves, *map(TensorArg, random_cotangents(outputs, generator), devices))
        names = (*call.names, *(f"grad_output{i or ''}" for i in range(len(devices))))
        original, order = op.derivative_of or (call, 0)
        backward = OpUnderTest(
            op.name,
            self._gradients,
            may_alias=True,  # A gradient is often the cotangent itself.
            widest=op.widest,
            is_random=op.is_random,
            monitor=op.monitor,
            derivative_of=(original, order + 1),
        )
        return backward, OpCall(leaves, names, tree.structure_of(((0,) * len(leaves), {})))

    def _gradients(self, *leaves: Any) -> list[torch.Tensor]:
        op, call, grad_slots = self.op, self.call, self.grad_slots
        arguments, cotangents = list(leaves[: len(call.leaves)]), leaves[len(call.leaves) :]
        create_graph = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        for slot in grad_slots:
            if not arguments[slot].requires_grad:
                arguments[slot] = arguments[slot].detach().requires_grad_()
        variables = [arguments[slot] for slot in grad_slots]
        with torch.enable_grad():
            written = []
            for slot in op.mutated_slots(call):
                arguments[slot] = copy = arguments[slot].clone()
                written.append((copy, copy.grad_fn))
            outputs = [y for y in op.apply(call, arguments) if is_inexact(y.dtype)]
            if any(node is not None and x.grad_fn is node for x, node in written):
                raise NotDifferentiable("autograd does not record what it writes in place")
            roots = [y for y in outputs if y.requires_grad]
            if not roots:
                raise NotDifferentiable("no output requires grad")
            pairs = zip(outputs, cotangents, strict=True)
            grad_outputs = [v.to(y.dtype) for y, v in pairs if y.requires_grad]
            _require_differentiable_graph(roots)
            gradients = torch.autograd.grad(
                roots, variables, grad_outputs, create_graph=create_graph, allow_unused=True
            )
        if all(gradient is None for gradient in gradients):
            raise NotDifferentiable("its backward gives no gradient")
        return [
            torch.zeros_like(x) if g is None else g.to_dense()
            for x, g in zip(variables, gradients, strict=True)
        ]


def _require_differentiable_graph(roots: Sequence[torch.Tensor]) -> None:
    """Raise on a node without a derivative, which ``autograd.grad`` may silently leave out."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if torch_ops.is_undifferentiable_node(node):
                raise NotDifferentiable("a part of it is marked as not differentiable")
            pending += [parent for parent, _ in node.next_functions]


# Conversions of arguments and outputs


def as_array(value: Any) -> Array:
    """Return a copy of a tensor or an array as an array, with floats widened to float64."""
    array = np.asarray(to_numpy(value.detach().cpu().clone()) if torch.is_tensor(value) else value)
    is_floating = array.dtype.kind in "fc"
    return array.astype(np.promote_types(array.dtype, np.float64) if is_floating else array.dtype)


def numpy_arguments(call: OpCall) -> Arguments:
    """Return the arguments as ``ref`` and ``verify`` get them."""
    return call.unflatten([_as_numpy(leaf) for leaf in call.leaves])


def without_trailing_nones(outputs: Sequence[Any]) -> list[Any]:
    """Drop the Nones at the end, where an optional output may be either None or absent."""
    return list(itertools.dropwhile(lambda output: output is None, outputs[::-1]))[::-1]


def _as_numpy(leaf: Any) -> Any:
    if type(leaf) is torch.dtype:
        return as_array(torch.zeros((), dtype=leaf)).dtype.type
    value = leaf.values if type(leaf) is TensorArg else leaf
    return as_array(value) if isinstance(value, torch.Tensor) else value


def _cpu_tensor(arg: TensorArg) -> torch.Tensor:
    return arg.values if arg.has_plain_layout else GuardedTensor(arg.on_cpu()).tensor


def _as_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        if output.is_meta:
            raise UsageError("Meta tensors have no values. Give check_op samples on a real device.")
        return output.clone() if torch_tensors.is_zero_tensor(output) else output
    if output is None:  # A placeholder, so that the outputs after it keep their indices.
        return torch.empty(0, dtype=torch.bool, device="cpu")
    if not isinstance(output, int | float | complex | np.generic | np.ndarray):
        raise UsageError(
            f"The operator returned {type(output).__name__}, which check_op cannot compare. "
            "Wrap it in a function that returns tensors or numbers."
        )
    return torch.from_numpy(np.array(output))


# Adapters for the kinds of operator


def _is_torch_function(function: Any) -> bool:
    """Return whether torch defines it. Many such functions return their input unchanged."""
    is_from_torch = (getattr(function, "__module__", None) or "").split(".")[0] == "torch"
    return is_from_torch and inspect.isroutine(function) and not inspect.ismethod(function)


def _validity_test(op: OpInfo) -> Function | None:
    """Combine an OpInfo's ``valid`` and ``domain`` in one function."""
    low, high = op.domain
    if low is None and high is None:
        return op.valid

    def is_valid(x: Any, /, *args: Any, **kwargs: Any) -> bool:
        if op.valid and not op.valid(x, *args, **kwargs):
            return False
        if not isinstance(x, torch.Tensor) or x.is_complex():
            return True
        is_above = low is None or (x.double() >= low).all()
        return bool(is_above and (high is None or (x.double() < high).all()))

    return is_valid


def _call_seeded(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    set_rng_seed()
    return function(*args, **kwargs)


def _call_with_buffer_copies(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module so that derived inputs cannot leave NaNs in its running statistics."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    return torch.func.functional_call(module, buffers, args, kwargs)
