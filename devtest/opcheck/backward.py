"""An operator's backward pass as an operator in its own right, which the same checks can take."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devtest.compare.tolerance import is_inexact
from devtest.numerics.backward import random_cotangents
from devtest.opcheck.call import Call, Operand
from devtest.opcheck.operator import OpUnderTest

# What autograd leaves in a graph where a function cannot be differentiated.
_DEAD_ENDS = ("torch::autograd::Error", "torch::autograd::NotImplemented")


class NotDifferentiable(NotImplementedError):
    """An operator says, in one of several ways, that it has no such derivative."""


def backward_of(
    subject: OpUnderTest, call: Call, wanted: Sequence[int], cotangents: Sequence[Operand]
) -> tuple[OpUnderTest, Call]:
    """Return the operator that gives the gradients of the slots ``wanted``, and its call.

    That call has the slots of ``call``, and then one cotangent for each floating output.
    """
    leaves = (*call.leaves, *cotangents)
    names = (*call.names, *(f"grad_output{i or ''}" for i in range(len(cotangents))))
    structure = pytree.tree_structure(((0,) * len(leaves), {}))
    function = functools.partial(_gradients, subject, call, tuple(wanted))
    # A gradient may well be its cotangent.
    backward = OpUnderTest(
        subject.name, function, may_alias=True, widest=subject.widest, is_random=subject.is_random
    )
    return backward, Call(leaves, names, structure)


def cotangents_for(outputs: Sequence[torch.Tensor], generator: torch.Generator) -> list[Operand]:
    devices = [y.device for y in outputs if is_inexact(y.dtype)]
    return list(map(Operand, random_cotangents(outputs, generator), devices))


def _gradients(
    subject: OpUnderTest, call: Call, wanted: Collection[int], *leaves: Any
) -> list[Any]:
    arguments, cotangents = list(leaves[: len(call.leaves)]), leaves[len(call.leaves) :]
    is_differentiated = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
    for slot in wanted:
        if not arguments[slot].requires_grad:
            arguments[slot] = arguments[slot].detach().requires_grad_()
    variables = [arguments[slot] for slot in wanted]
    with torch.enable_grad():
        written = []
        for slot in subject.mutated_slots(call):
            arguments[slot] = copy = arguments[slot].clone()
            written.append((copy, copy.grad_fn))
        outputs = [y for y in subject.apply(call, arguments) if is_inexact(y.dtype)]
        if any(node is not None and x.grad_fn is node for x, node in written):
            raise NotDifferentiable("autograd does not record what it writes in place")
        pairs = [
            (y, v.to(y.dtype)) for y, v in zip(outputs, cotangents, strict=True) if y.requires_grad
        ]
        if not pairs:
            raise NotDifferentiable("no output requires grad")
        roots, seeds = zip(*pairs, strict=True)
        _refuse_dead_ends(roots)
        gradients = torch.autograd.grad(
            roots, variables, seeds, create_graph=is_differentiated, allow_unused=True
        )
    if all(gradient is None for gradient in gradients):
        raise NotDifferentiable("its backward gives no gradient")
    return [
        torch.zeros_like(x) if g is None else g.to_dense()
        for x, g in zip(variables, gradients, strict=True)
    ]


def _refuse_dead_ends(roots: Sequence[torch.Tensor]) -> None:
    """``autograd.grad`` goes round such a node, and would return only a part of the gradient."""
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node.name() in _DEAD_ENDS or "WarnNotImplemented" in node.name():
                raise NotDifferentiable("a part of it is marked as not differentiable")
            pending += [parent for parent, _ in node.next_functions]
