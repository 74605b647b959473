"""Finding an operator by name, and fitting named inputs and attributes to its parameters."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from devtest._base import introspection
from devtest.core.marks import Function
from devtest.errors import UsageError, suggestion


class _Signature(NamedTuple):
    positional: list[str]
    keyword_only: list[str]

    def parameter_for(self, name: str) -> str | None:
        names = [*self.positional, *self.keyword_only]
        if name in names:
            return name
        folded = {"input": "self"} if "self" in names else {}
        folded |= {parameter.casefold(): parameter for parameter in names}
        return folded.get(name.casefold())


def find_operator(op_type: Any, attrs: Collection[str]) -> Function:
    """Return a callable as it is, or look a name up in torch's functional, in torch and in its ops.

    Where ``torch.dropout`` and the like differ from the functional, the latter is the documented
    one. It is taken unless only the other knows all of ``attrs``.
    """
    if callable(op_type):
        return op_type  # type: ignore[no-any-return]
    if not (isinstance(op_type, str) and op_type):
        raise UsageError(f"`op_type` is {op_type!r}.\nIn setUp, set it to a name or a function.")
    public = _found(f"torch.nn.functional.{op_type}", f"torch.{op_type}", op_type)
    if public:
        return max(public, key=lambda op: all(takes(op, name) for name in attrs))
    if registered := _found(f"torch.ops.{op_type.replace('::', '.')}", f"torch.ops.aten.{op_type}"):
        return registered[0]
    raise UsageError(
        f"`op_type` is {op_type!r}, which is not in torch, torch.nn.functional or torch.ops."
        f"{suggestion(op_type, [*dir(torch), *dir(torch.nn.functional)])}\n"
        "Import the library that defines it, or set `op_type` to the function."
    )


def _found(*paths: str) -> list[Function]:
    """Return the functions at those of the dotted paths that exist."""
    functions = []
    for path in paths:
        root, *parts = path.split(".")
        found: Any = torch if root == "torch" else None
        for part in parts:
            found = getattr(found, part, None)
        if callable(found) and not inspect.ismodule(found):
            functions.append(found)
    return functions


def takes(op: Function, keyword: str) -> bool:
    return any(keyword in (*each.positional, *each.keyword_only) for each in _signatures(op))


def arrange(
    op: Function, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments of the call.

    An attribute is a keyword. An input goes to the parameter of its name, in any case, and the
    other inputs fill the free positions in order.
    """

    def fit(signature: _Signature) -> tuple[bool, int]:
        named = [signature.parameter_for(name) for name in (*inputs, *attrs)]
        free = len(set(signature.positional).difference(named))
        return named[: len(inputs)].count(None) <= free, -named.count(None)

    signature = max(_signatures(op), key=fit)
    by_name, unnamed = dict(attrs), []
    for name, value in inputs.items():
        parameter = signature.parameter_for(name)
        if parameter in by_name:
            raise UsageError(f"`{parameter}` is given twice among `inputs` and `attrs`. Keep one.")
        if parameter is None:
            unnamed.append(value)
        else:
            by_name[parameter] = value
    args: list[Any] = []
    for parameter in signature.positional:
        if parameter in by_name and (unnamed or parameter not in attrs):
            args.append(by_name.pop(parameter))
        elif unnamed:
            args.append(unnamed.pop(0))
        else:
            break
    return args + unnamed, by_name


def _signatures(op: Any) -> list[_Signature]:
    """Return one signature for each overload, or an empty one if none is known."""
    if isinstance(op, torch.nn.Module):
        op = op.forward
    elif inspect.isbuiltin(op):
        op = getattr(torch.ops.aten, op.__name__, op)
    op = getattr(op, "_opoverload", op)  # From torch.library.custom_op.
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [_of_schema(getattr(op, name)._schema) for name in op.overloads()]
    if isinstance(op, torch._ops.OpOverload):
        return [_of_schema(op._schema)]
    try:
        spec = introspection.signature(op).parameters.values()
    except (TypeError, ValueError):
        return [_Signature([], [])]
    positional = [p.name for p in spec if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [_Signature(positional, [p.name for p in spec if p.kind is p.KEYWORD_ONLY])]


def _of_schema(schema: Any) -> _Signature:
    arguments = [argument for argument in schema.arguments if not argument.is_out]
    positional = [argument.name for argument in arguments if not argument.kwarg_only]
    return _Signature(positional, [argument.name for argument in arguments if argument.kwarg_only])
