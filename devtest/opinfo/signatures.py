"""Finding an operator by name, reading its parameters, and binding named arguments to them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from devtest._base import introspection
from devtest._compat.torch_ops import schemas_of
from devtest.errors import UsageError, suggestion

Function = Callable[..., Any]


class _OpSignature(NamedTuple):
    """The parameter names of one overload, without those of ``out=``."""

    positional: list[str]
    keyword_only: list[str]

    def parameter_for(self, name: str) -> str | None:
        """Return the parameter of this name, ignoring case. A schema calls ``input`` ``self``."""
        names = [*self.positional, *self.keyword_only]
        if name in names:
            return name
        folded = {"input": "self"} if "self" in names else {}
        folded |= {parameter.casefold(): parameter for parameter in names}
        return folded.get(name.casefold())


def _signatures(op: Any) -> list[_OpSignature]:
    """Return one signature for each overload, or a single empty one if none is known."""
    signatures = []
    for schema in schemas_of(op):
        positional = [each.name for each in schema.arguments if not each.kwarg_only]
        keywords = [each.name for each in schema.arguments if each.kwarg_only and not each.is_out]
        signatures.append(_OpSignature(positional, keywords))
    if signatures:
        return signatures
    try:
        parameters = introspection.signature(getattr(op, "forward", op)).parameters.values()
    except (TypeError, ValueError):
        return [_OpSignature([], [])]
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    return [_OpSignature(positional, keywords)]


def parameters_of(op: Any) -> list[str]:
    """Return the names in an operator's first schema, or a function's positional parameters."""
    if schemas := schemas_of(op):
        return [argument.name for argument in schemas[0].arguments]
    return _signatures(op)[0].positional


def has_parameter(op: Function, name: str) -> bool:
    """Return whether any overload of ``op`` has a parameter of this name."""
    return any(name in (*each.positional, *each.keyword_only) for each in _signatures(op))


def bind_arguments(
    op: Function, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the ``args`` and ``kwargs`` that pass an ``OpTest``'s inputs and attributes to ``op``.

    An attribute is passed by keyword. An input goes to the parameter of its name, ignoring case,
    and the other inputs fill the free positions in order.
    """

    def fit(signature: _OpSignature) -> tuple[bool, int]:
        """Prefer an overload with room for the unnamed inputs, then one that knows more names."""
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


def find_operator(op_type: Function | str, attrs: Collection[str]) -> Function:
    """Return a callable as it is, or look up a name in ``torch.nn.functional``, torch and its ops.

    Where ``torch.dropout`` and the like differ from the functional, the functional is the
    documented one. It is chosen unless only the other one takes all of ``attrs``.
    """
    if callable(op_type):
        return op_type
    if not (isinstance(op_type, str) and op_type):
        raise UsageError(f"`op_type` is {op_type!r}.\nIn setUp, set it to a name or a function.")
    if public := _resolve(f"torch.nn.functional.{op_type}", f"torch.{op_type}", op_type):
        return max(public, key=lambda op: all(has_parameter(op, name) for name in attrs))
    qualified = op_type.replace("::", ".")
    if registered := _resolve(f"torch.ops.{qualified}", f"torch.ops.aten.{op_type}"):
        return registered[0]
    raise UsageError(
        f"`op_type` is {op_type!r}, which is not in torch, torch.nn.functional or torch.ops."
        f"{suggestion(op_type, [*dir(torch), *dir(torch.nn.functional)])}\n"
        "Import the library that defines it, or set `op_type` to the function."
    )


def _resolve(*paths: str) -> list[Function]:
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
