"""The backward pass as an operator of its own, so that the same checks apply to it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devtest._compat import torch_ops
from devtest.compare.tolerance import is_inexact
from devtest.numerics.gradient_checks import random_cotangents
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.memory import writable_alias
from devtest.opcheck.operator import COTANGENT, OpUnderTest
from devtest.opcheck.reference import Apply, TorchReference
from devtest.tensors import tree

Interlude = Callable[[Sequence[Any], Callable[[], object]], object]
"""Runs between the forward pass and the backward. It gets the leaves and the backward."""


class NotDifferentiable(NotImplementedError):
    """The operator has no such derivative."""


class Detached(NotDifferentiable):
    """Autograd records no output as depending on these inputs."""


class GradientIsNone(NotDifferentiable):
    """The operator is recorded by autograd, and its backward returns None for these inputs."""


class ForwardPass(NamedTuple):
    """A call that has run, and the slots in which it is to be differentiated."""

    op: OpUnderTest
    call: OpCall
    grad_slots: Sequence[int]
    outputs: Sequence[torch.Tensor]
    ignored: Collection[int] = ()
    """The indices of the outputs that get no cotangent."""
    interlude: Interlude | None = None
    is_differentiable: bool = False
    """Whether that is known, so that a gradient of None stands for zeros."""

    @property
    def cotangent_slots(self) -> dict[int, int]:
        """For the index of each floating output, the slot of its cotangent in the backward call."""
        floating = [index for index, y in enumerate(self.outputs) if is_inexact(y.dtype)]
        used = [index for index in floating if index not in self.ignored]
        return {index: slot for slot, index in enumerate(used, len(self.call.leaves))}

    def backward(self) -> tuple[OpUnderTest, OpCall]:
        """Return the backward pass, and a call of it.

        The arguments of the backward call are those of the forward call, followed by a cotangent
        (``grad_output``) for each floating output. It depends only on the outputs' shapes, so a
        reproduction gets the same one.
        """
        op, call = self.op, self.call
        original, order = op.derivative_of or (call, 0)
        outputs = [self.outputs[index] for index in self.cotangent_slots]
        cotangents = random_cotangents(outputs, torch.Generator().manual_seed(order))
        leaves = (*call.leaves, *map(TensorArg, cotangents, [y.device for y in outputs]))
        names = (*call.names, *(f"{COTANGENT}{i or ''}" for i in range(len(outputs))))
        written = {call.parameter(slot) for slot in op.mutated_slots(call)}
        backward = OpUnderTest(
            op.name,
            self._gradients,
            reference=self._reference_gradients(),
            scratch={*op.scratch, *written},
            may_alias=True,  # A gradient is often the cotangent itself.
            widest=op.widest_for_gradients or op.widest,
            is_random=op.is_random,
            monitor=op.monitor,
            derivative_of=(original, order + 1),
        )
        return backward, OpCall(leaves, names, tree.structure_of(((0,) * len(leaves), {})))

    def _reference_gradients(self) -> TorchReference | None:
        reference = self.op.reference
        if not (isinstance(reference, TorchReference) and self.op.has_reference_gradients):
            return None

        def apply(_: OpCall, leaves: Sequence[Any]) -> list[torch.Tensor]:
            gradients = self._differentiate(reference.apply, leaves, self.grad_slots)
            return self._with_zeros(gradients, leaves)

        return dataclasses.replace(reference, apply=apply)

    def _gradients(self, *leaves: Any) -> list[torch.Tensor]:
        writable = self.op.writable_slots(self.call)
        gradients = self._differentiate(self.op.apply, leaves, writable)
        if not self.is_differentiable and all(gradient is None for gradient in gradients):
            raise GradientIsNone("its backward gives no gradient")
        return self._with_zeros(gradients, leaves)

    def _with_zeros(self, gradients: Sequence[Any], leaves: Sequence[Any]) -> list[torch.Tensor]:
        pairs = zip(self.grad_slots, gradients, strict=True)
        return [torch.zeros_like(leaves[s]) if g is None else g.to_dense() for s, g in pairs]

    def _differentiate(
        self, apply: Apply, leaves: Sequence[Any], writable: Collection[int]
    ) -> Sequence[torch.Tensor | None]:
        """Return the gradients. The ``writable`` inputs are not passed as leaves."""
        arguments = list(leaves[: len(self.call.leaves)])
        create_graph = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        for slot in self.grad_slots:
            if not arguments[slot].requires_grad:
                arguments[slot] = arguments[slot].detach().requires_grad_()
        variables = [arguments[slot] for slot in self.grad_slots]
        with torch.enable_grad():
            aliases = {slot: writable_alias(arguments[slot]) for slot in writable}
            nodes = {id(x): x.grad_fn for x in aliases.values()}
            outputs = apply(self.call, [aliases.get(s, x) for s, x in enumerate(arguments)])
            pairs = [
                (y, leaves[slot].to(y.dtype))
                for index, slot in self.cotangent_slots.items()
                if index < len(outputs) and (y := outputs[index]).requires_grad
            ]
            if not pairs:
                raise Detached("no output requires grad")
            if apply == self.op.apply and all(nodes.get(id(y), 0) is y.grad_fn for y, _ in pairs):
                raise NotDifferentiable("autograd does not record what it writes in place")
            roots, cotangents = zip(*pairs, strict=True)
            if any(map(torch_ops.is_undifferentiable_node, _graph_of(roots))):
                # `autograd.grad` may silently leave such a node out.
                raise NotDifferentiable("a part of it is marked as not differentiable")
            grad = functools.partial(torch.autograd.grad, roots, variables, allow_unused=True)
            if self.interlude and apply == self.op.apply:
                copies = [each.clone() for each in cotangents]
                self.interlude(arguments, functools.partial(grad, copies, retain_graph=True))
            return grad(cotangents, create_graph=create_graph)

    def untracked_outputs(self) -> list[int]:
        """Return the floating outputs that autograd does not record."""
        op, call = self.op, self.call
        with torch.enable_grad():
            run = op.run(call, grad_slots=self.grad_slots)
        return [index for index in self.cotangent_slots if run.is_untracked(index)]

    def outputs_tracked_by_reference(self) -> list[int]:
        """Return the outputs of a torch reference that autograd records."""
        reference = self.op.torch_reference
        assert reference
        leaves = reference.leaves_of(self.call, None)
        with torch.enable_grad():
            for slot in self.grad_slots:
                leaves[slot] = writable_alias(leaves[slot].requires_grad_())
            outputs = reference.apply(self.call, leaves)
        results = [y for y in outputs if all(y is not leaf for leaf in leaves)]
        return [index for index, y in enumerate(results) if y.requires_grad]

    def why_differentiable_once(self) -> str | None:
        """Return why the backward pass cannot have been written to be differentiated, if so."""
        backward, call = self.backward()
        with torch.enable_grad():
            run = self.op.run(self.call, grad_slots=self.grad_slots)
            cotangents = list(self.cotangent_slots.values())
            gradients = backward.run(call, grad_slots=cotangents).graph_outputs
        # Every gradient is linear in the cotangents, so its graph must lead to them.
        if any(each.any() and not each.requires_grad for each in gradients):
            return "autograd does not record its backward"
        functions = list(filter(torch_ops.is_function_node, _graph_of(run.graph_outputs)))
        with torch.enable_grad():
            gradients = backward.run(call, grad_slots=self.grad_slots).graph_outputs
        if functions and not any(each.requires_grad for each in gradients):
            return "autograd does not record how its backward uses the inputs"
        for node in functions:
            for x in torch_ops.tensors_saved_by_function(node):
                if is_inexact(x.dtype) and not (x.requires_grad or run.aliases_input(x)):
                    return "its backward uses a value that its forward saved without a graph"
        return None


def _graph_of(roots: Sequence[torch.Tensor]) -> Iterator[Any]:
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
