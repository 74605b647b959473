"""An operator under ``torch.compile`` and ``torch.export``, held to its eager result."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import SkipTest

import torch
from torch.utils import _pytree as pytree

from devtest.case.base import TestCase
from devtest.checks.agreement import Agreement, copied, outcome_of, tensors_in
from devtest.opinfo.declaration import Function
from devtest.opinfo.info import OpInfo

__unittest = __tracebackhide__ = True


def check_compiled(
    case: TestCase, op: OpInfo, device: str, dtype: torch.dtype, backend: str
) -> None:
    """Check that each sample compiles to one graph, with eager's results and gradients."""
    if op.skip_correctness_check_compile_vs_eager:
        raise SkipTest(f"{op.full_name} declares skip_correctness_check_compile_vs_eager")
    agreement, label = Agreement(case, op), f"torch.compile with {backend}"
    for sample in agreement.samples(device, dtype):
        expected = outcome_of(op.op, sample)
        compiler = _Compiler(backend)
        with agreement.blaming(label), warnings.catch_warnings(action="ignore"):
            actual = outcome_of(functools.partial(compiler.call, op.op), sample)
        if compiler.has_run_a_graph:
            agreement.hold(label, actual, expected)
    agreement.conclude("no compiled graph ran: the compiler is off, or had nothing to compile")


def check_exported(case: TestCase, op: OpInfo, device: str, dtype: torch.dtype) -> None:
    """Check that each sample exports to a program that gives eager's results."""
    agreement, label = Agreement(case, op), "torch.export"
    for sample in agreement.samples(device, dtype, grad=False):
        expected = outcome_of(op.op, sample)
        with agreement.blaming(label), warnings.catch_warnings(action="ignore"):
            actual = outcome_of(functools.partial(_call_exported, op.op), sample)
        agreement.hold(label, actual, expected)
    agreement.conclude("it has no samples to export")


class _Compiler:
    """Compiles one call, and notices whether compiled code ran or torch fell back to eager."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.has_run_a_graph = False

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def whole(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # All samples share this code object, and with it one limit on recompilation.
        torch.compiler.reset()
        compiled = torch.compile(whole, backend=self._compile, fullgraph=True, dynamic=False)
        return compiled(*args, **kwargs)

    def _compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Function:
        compiled = torch._dynamo.lookup_backend(self._backend)(graph, list(inputs))

        def run(*args: Any) -> Any:
            self.has_run_a_graph = True
            return compiled(*args)

        return run


class _OfTensors(torch.nn.Module):
    """A call as a module that takes its tensors, with every other argument fixed."""

    def __init__(self, function: Function, arguments: tuple[Any, Any]) -> None:
        super().__init__()
        leaves, self._structure = pytree.tree_flatten(arguments)
        self._count = len(leaves)
        self._fixed = {slot: x for slot, x in enumerate(leaves) if not torch.is_tensor(x)}
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        fixed, given = self._fixed, iter(tensors)
        leaves = [fixed[slot] if slot in fixed else next(given) for slot in range(self._count)]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self._function(*args, **kwargs)


def _call_exported(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs))
    module = _OfTensors(function, (args, kwargs))
    return torch.export.export(module, tuple(map(copied, tensors))).module()(*tensors)
