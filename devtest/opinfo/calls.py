"""Calling an operator: finding it, binding its arguments, and running it eagerly or as a graph."""

import contextlib
import inspect
import operator
import os
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from devtest._base import introspection
from devtest._compat.torch_ops import lookup_compile_backend, schemas_of
from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.tolerance import EXACT
from devtest.core.marks import Function
from devtest.errors import UsageError, suggestion
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import map_leaves, tensor_leaves

__unittest = __tracebackhide__ = True

_LIBRARY_MODULES = ("torch.", "devtest.", "functools")
"""The prefixes of the modules whose frames are not part of an operator's own code."""

_IDENTICAL = CompareOptions(handlers=BY_VALUE, explicit_tolerance=EXACT)


# Finding an operator and its parameters


class _OpSignature(NamedTuple):
    """The parameter names of one overload, without those of ``out=``."""

    positional: list[str]
    keyword_only: list[str]

    def parameter_for(self, name: str) -> str | None:
        """Return the parameter of this name, ignoring case. ``input`` also matches ``self``."""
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

    def preference(signature: _OpSignature) -> tuple[bool, int]:
        """Prefer an overload with room for the unnamed inputs, then one matching more names."""
        named = [signature.parameter_for(name) for name in (*inputs, *attrs)]
        free = len(set(signature.positional).difference(named))
        return named[: len(inputs)].count(None) <= free, -named.count(None)

    signature = max(_signatures(op), key=preference)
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

    Some names, such as ``dropout``, are in both ``torch`` and ``torch.nn.functional``. The latter
    is documented, so it is chosen, unless only the former takes all of ``attrs``.
    """
    if callable(op_type):
        return op_type
    if not (isinstance(op_type, str) and op_type):
        raise UsageError(f"`op_type` is {op_type!r}.\nIn setUp, set it to a name or a function.")
    if public := _in_torch(f"nn.functional.{op_type}", op_type, op_type.removeprefix("torch.")):
        return max(public, key=lambda op: all(has_parameter(op, name) for name in attrs))
    if registered := _in_torch(f"ops.{op_type.replace('::', '.')}", f"ops.aten.{op_type}"):
        return registered[0]
    raise UsageError(
        f"`op_type` is {op_type!r}, which is not in torch, torch.nn.functional or torch.ops."
        f"{suggestion(op_type, [*dir(torch), *dir(torch.nn.functional)])}\n"
        "Import the library that defines it, or set `op_type` to the function."
    )


def _in_torch(*paths: str) -> list[Function]:
    """Look up each dotted path under ``torch``, and return the functions that are found."""
    found = []
    for path in paths:
        with contextlib.suppress(AttributeError):
            found.append(operator.attrgetter(path)(torch))
    return [each for each in found if callable(each) and not inspect.ismodule(each)]


# Running a call, and describing what it did


def clone_with_strides(leaf: Any) -> Any:
    """Copy a tensor with its strides, and return any other value as it is.

    The copy may be written to, and gradients flow through it to the original.
    """
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.layout is not torch.strided or leaf.is_nested or 0 in leaf.stride():
        return leaf.clone()
    return leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf)


def describe_change(now: torch.Tensor, before: torch.Tensor) -> str | None:
    """Describe how a tensor has changed, if it has. The test's tolerances do not apply."""
    comparison = compare(now, before, _IDENTICAL)
    return comparison.describe() if comparison.mismatch_count else None


def error_from(function: Function, /, *args: Any, **kwargs: Any) -> Exception | None:
    """Call a function, and return what it raises, or None if it succeeds."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    return None


def error_on_sample(op: Function, sample: SampleInput, convert: Function) -> Exception | None:
    """Call an operator on a sample, with ``convert`` applied to each tensor. Return its error."""
    copy = sample.transform(lambda x: convert(x) if torch.is_tensor(x) else x)
    return error_from(op, copy.input, *copy.args, **copy.kwargs)


def location_in_operator(error: BaseException) -> str | None:
    """Return the innermost ``file:line`` of a traceback that is in the operator's own code."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return None


def summarize_error(error: BaseException) -> str:
    """Return an error's first line, and where in the operator's own code it was raised."""
    lines = str(error).strip().splitlines() or [""]
    kind = "" if type(error).__module__.startswith("devtest.") else f"{type(error).__name__}: "
    location = location_in_operator(error)
    return f"{kind}{lines[0][:300]}" + (f"   ({location})" if location else "")


class CompileProbe:
    """Compiles one call, and records whether compiled code ran or torch fell back to eager."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.has_run_a_graph = False

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Every call shares this code object, and so would share one limit on recompilation.
        torch.compiler.reset()
        compiled = torch.compile(wrapper, backend=self._compile, fullgraph=True, dynamic=False)
        return compiled(*args, **kwargs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Function:
        compiled = lookup_compile_backend(self._backend)(graph, list(inputs))

        def run(*args: Any) -> Any:
            self.has_run_a_graph = True
            return compiled(*args)

        return run


def call_exported(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Export one call, and return what the exported program gives for it."""

    class Call(torch.nn.Module):
        """Takes the tensors of the call. Every other argument is fixed."""

        def forward(self, *tensors: torch.Tensor) -> Any:
            given = iter(tensors)
            traced = map_leaves(lambda x: next(given) if torch.is_tensor(x) else x, (args, kwargs))
            return function(*traced[0], **traced[1])

    module, tensors = Call(), tensor_leaves((args, kwargs))
    module.add_module("function", function if isinstance(function, torch.nn.Module) else None)
    program = torch.export.export(module, tuple(map(clone_with_strides, tensors)))
    return program.module()(*tensors)
