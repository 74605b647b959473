"""An operator under ``torch.compile`` and ``torch.export``, held to its eager result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devtest.opcheck.agreement import Agreement, copied, outcome_of, tensors_in
from devtest.opinfo.info import Function
from devtest.opinfo.ops_decorator import preferred_dtype
from devtest.opinfo.sample_input import SampleInput

__unittest = __tracebackhide__ = True


def check_compiled(agreement: Agreement, backend: str) -> None:
    """Check that the samples compile to one graph, with eager's results and gradients."""
    label = f"torch.compile with {backend}"

    def check(function: Function, sample: SampleInput) -> None:
        expected, compiler = outcome_of(function, sample), Compiler(backend)
        with agreement.blaming(label):
            actual = outcome_of(functools.partial(compiler.call, function), sample)
        if compiler.has_run_a_graph:
            agreement.hold(label, actual, expected)

    _together_then_apart(agreement, check, grad=True)
    agreement.conclude("no compiled graph ran: the compiler is off, or had nothing to compile")


def check_exported(agreement: Agreement) -> None:
    """Check that the samples export to a program that gives eager's results."""

    def check(function: Function, sample: SampleInput) -> None:
        expected = outcome_of(function, sample)
        with agreement.blaming("torch.export"):
            actual = outcome_of(functools.partial(call_exported, function), sample)
        agreement.hold("torch.export", actual, expected)

    _together_then_apart(agreement, check, grad=False)
    agreement.conclude("it has no samples to export")


def _together_then_apart(
    agreement: Agreement, check: Callable[[Function, SampleInput], None], grad: bool
) -> None:
    """Most of a capture's cost is fixed, so samples get one each only to say which is at fault."""
    op = agreement.op
    samples = list(agreement.samples(grad))
    if agreement.dtype is not preferred_dtype(op, agreement.device):
        samples = sorted(samples, key=_count_elements)[-1:]
    function = op.op

    def every_call(calls: Sequence[tuple[Any, Any]]) -> list[Any]:
        return [function(*args, **kwargs) for args, kwargs in calls]

    def picked(outputs: Sequence[Any]) -> list[Any]:
        return [each.output_process_fn_grad(y) for each, y in zip(samples, outputs, strict=True)]

    calls = [((each.input, *each.args), each.kwargs) for each in samples]
    try:
        check(every_call, SampleInput(calls).with_metadata(output_process_fn_grad=picked))
    except Exception:
        pass
    else:
        return
    agreement.each(functools.partial(check, function), grad)


def _count_elements(sample: SampleInput) -> int:
    return sum(x.numel() for x in tensors_in((sample.input, sample.args, sample.kwargs)))


class Compiler:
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


def call_exported(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Export one call, and return what the exported program gives for it."""
    tensors = tensors_in((args, kwargs))
    module = _OfTensors(function, (args, kwargs))
    return torch.export.export(module, tuple(map(copied, tensors))).module()(*tensors)
