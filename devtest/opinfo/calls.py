"""Making one call of an operator, eagerly or as a graph, and describing what the call did."""

import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devtest._compat.torch_ops import lookup_compile_backend
from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.tolerance import EXACT
from devtest.tensors.tree import leaves, structure_of, tensor_leaves

__unittest = __tracebackhide__ = True

Function = Callable[..., Any]

LIBRARY_MODULES = ("torch.", "devtest.", "functools")
"""The prefixes of the modules whose frames are not part of an operator's own code."""

_IDENTICAL = CompareOptions(handlers=BY_VALUE, given=EXACT)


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
    return comparison.describe() if comparison.total else None


def summarize(error: BaseException) -> str:
    """Return an error's first line, and where in the operator's own code it was raised."""
    lines = str(error).strip().splitlines() or [""]
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(LIBRARY_MODULES):
            place = f"   ({os.path.basename(frame.f_code.co_filename)}:{line})"
    kind = "" if type(error).__module__.startswith("devtest.") else f"{type(error).__name__}: "
    return f"{kind}{lines[0][:300]}{place}"


class CompileProbe:
    """Compiles one call, and records whether compiled code ran or torch fell back to eager."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.has_run_a_graph = False

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def whole(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Every call shares this code object, and so would share one limit on recompilation.
        torch.compiler.reset()
        compiled = torch.compile(whole, backend=self._compile, fullgraph=True, dynamic=False)
        return compiled(*args, **kwargs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Function:
        compiled = lookup_compile_backend(self._backend)(graph, list(inputs))

        def run(*args: Any) -> Any:
            self.has_run_a_graph = True
            return compiled(*args)

        return run


class _CallAsModule(torch.nn.Module):
    """A module that takes the tensors of a call, with every other argument fixed."""

    def __init__(self, function: Function, arguments: tuple[Any, Any]) -> None:
        super().__init__()
        flat = leaves(arguments)
        self._structure, self._count = structure_of(arguments), len(flat)
        self._fixed = {slot: x for slot, x in enumerate(flat) if not torch.is_tensor(x)}
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        fixed, given = self._fixed, iter(tensors)
        flat = [fixed[slot] if slot in fixed else next(given) for slot in range(self._count)]
        args, kwargs = self._structure.unflatten(flat)
        return self._function(*args, **kwargs)


def call_exported(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Export one call, and return what the exported program gives for it."""
    tensors = tensor_leaves((args, kwargs))
    module = _CallAsModule(function, (args, kwargs))
    program = torch.export.export(module, tuple(map(clone_with_strides, tensors)))
    return program.module()(*tensors)
