"""torch's private API for operators: dispatch modes, schemas, autograd, compile and hooks."""

import inspect
from typing import Any

import torch


def schemas_of(op: Any) -> list[Any]:
    """Return the schema of each overload of a registered operator, or none for other callables.

    ``op`` may be a builtin such as ``torch.add``, an entry of ``torch.ops``, or a ``custom_op``.
    """
    if inspect.isbuiltin(op):
        op = getattr(torch.ops.aten, op.__name__, op)
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name)._schema for name in op.overloads()]
    return [op._schema] if isinstance(op, torch._ops.OpOverload) else []


def lookup_compile_backend(name: str) -> Any:
    """Return the ``torch.compile`` backend of this name, as a function of a graph and inputs."""
    return torch._dynamo.lookup_backend(name)
