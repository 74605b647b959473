"""An operator's backward pass, wrapped as an operator so that the same checks apply to it."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from devtest._compat import torch_ops
from devtest.compare.tolerance import is_inexact
from devtest.numerics.gradient_checks import random_cotangents
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.operator import OpUnderTest
from devtest.tensors.tree import structure_of


class NotDifferentiable(NotImplementedError):
    """The operator has no such derivative."""


def backward_of(
    op: OpUnderTest,
    call: OpCall,
    grad_slots: Sequence[int],
    outputs: Sequence[torch.Tensor],
    generator: torch.Generator,
) -> tuple[OpUnderTest, OpCall]:
    """Return the operator that computes the gradients of ``grad_slots``, and a call of it.

    That call has the leaves of ``call``, followed by a random cotangent for each floating output.
    """
    devices = [y.device for y in outputs if is_inexact(y.dtype)]
    leaves = (*call.leaves, *map(TensorArg, random_cotangents(outputs, generator), devices))
    names = (*call.names, *(f"grad_output{i or ''}" for i in range(len(devices))))
    function = functools.partial(_gradients, op, call, tuple(grad_slots))
    # It may alias, because a gradient is often the cotangent itself.
    backward = OpUnderTest(
        op.name, function, may_alias=True, widest=op.widest, is_random=op.is_random
    )
    return backward, OpCall(leaves, names, structure_of(((0,) * len(leaves), {})))


def cotangent_slots(call: OpCall, backward_call: OpCall) -> range:
    """Return the slots that ``backward_of`` added to ``call``."""
    return range(len(call.leaves), len(backward_call.leaves))


def _gradients(
    op: OpUnderTest, call: OpCall, grad_slots: Collection[int], *leaves: Any
) -> list[torch.Tensor]:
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
        pairs = [
            (y, v.to(y.dtype)) for y, v in zip(outputs, cotangents, strict=True) if y.requires_grad
        ]
        if not pairs:
            raise NotDifferentiable("no output requires grad")
        roots, grad_outputs = zip(*pairs, strict=True)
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
