"""Tracing the candidate model, and replaying the reference model on the traced values.

Wherever both models pass a tensor into or out of a module, the replay hands the two tensors to a
visitor, and then replaces the reference's with the candidate's. Each module of the reference thus
computes from the candidate's own inputs, so a difference in its output cannot come from an earlier
module. A tensor with no counterpart, such as a mask that a fused kernel lacks, is left alone.
"""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from devtest._base import introspection
from devtest._compat.torch_tensors import version_of
from devtest.compare.tolerance import is_inexact
from devtest.modeldiff import saved_values
from devtest.modeldiff.instrumentation import Args, Kwargs, merge_arguments, named_tensors
from devtest.modeldiff.saved_values import cpu_tensor, dotted_name, is_numeric, named_leaves
from devtest.numerics.error_models import least_precise
from devtest.tensors import tree

TensorsByPath = dict[str, torch.Tensor]
"""Tensors under paths such as ``input.0`` and ``output.logits``."""


@dataclasses.dataclass(eq=False)
class TracedCall:
    """One call of one of the candidate's modules, with copies of its tensors on the CPU."""

    name: str
    number: int
    """How many times the module was called before."""
    module: nn.Module
    arguments: dict[int | str, Any]
    inputs: TensorsByPath
    precision: torch.dtype
    """The least precise dtype that this call, or one inside it, was seen to use."""
    start_time: int
    end_time: int = -1
    """The times count the starts and ends of calls."""
    outputs: TensorsByPath = dataclasses.field(default_factory=dict)


TracedCalls = Mapping[str, Sequence[TracedCall]]


class CallTracer:
    """A ``CallObserver`` for the candidate, which collects each module's calls in ``calls``."""

    def __init__(self) -> None:
        self.calls: dict[str, list[TracedCall]] = {}
        self._stack: list[TracedCall] = []
        self._clock = itertools.count()
        self._latest_copies: dict[int, torch.Tensor] = {}

    def enter(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        arguments = merge_arguments(args, kwargs)
        inputs = self._copy(originals := named_tensors(arguments, "input"))
        dtypes = [tensor.dtype for tensor in (*inputs.values(), *module.parameters())]
        for device in {tensor.device.type for _, tensor in originals}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                dtypes.append(torch.get_autocast_dtype(device))
        precision = least_precise(torch.float64, *dtypes)
        copies = _replace(arguments, "input", inputs)
        calls = self.calls.setdefault(name, [])
        call = TracedCall(name, len(calls), module, copies, inputs, precision, next(self._clock))
        calls.append(call)
        self._stack.append(call)

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> None:
        while (call := self._stack.pop()).module is not module:
            pass  # That call raised an exception, which its caller caught.
        call.outputs = self._copy(_outputs(output, is_model_result=not self._stack))
        call.end_time = next(self._clock)
        call.precision = least_precise(call.precision, *(y.dtype for y in call.outputs.values()))
        if self._stack:
            self._stack[-1].precision = least_precise(self._stack[-1].precision, call.precision)

    def _copy(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> TensorsByPath:
        copies, latest = {}, self._latest_copies
        for path, tensor in tensors:
            copies[path] = latest[id(tensor)] = copy_to_cpu(tensor, latest.get(id(tensor)))
        return copies


def copy_to_cpu(tensor: torch.Tensor, existing: torch.Tensor | None) -> torch.Tensor:
    """Return a CPU copy of a tensor. To save memory, return ``existing`` if that is identical."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        tensor = cpu_tensor(tensor)
    copy = tensor.detach().to("cpu", copy=True)  # Unlike cpu_tensor, this keeps the memory format.
    if existing is not None and (existing.dtype, existing.stride()) == (copy.dtype, copy.stride()):
        return existing if torch.equal(existing, copy) else copy
    return copy


def _outputs(output: Any, is_model_result: bool) -> list[tuple[str, torch.Tensor]]:
    """Return an output's tensors. In the model's result, arrays and numbers count too."""
    if not is_model_result:
        return named_tensors(output, "output")
    leaves = [(path, leaf) for path, leaf in named_leaves(output, "output") if is_numeric(leaf)]
    return [(path, x if isinstance(x, torch.Tensor) else cpu_tensor(x)) for path, x in leaves]


def _replace(value: Any, root: str, replacements: TensorsByPath) -> Any:
    """Return ``value`` with other tensors at some paths. The containers keep their types."""
    return tree.replace_leaves(
        lambda path, leaf: replacements.get(dotted_name(root, path), leaf), value, tree.all_children
    )


class SharedTensor(NamedTuple):
    """Identifies a tensor that both models have, as an input or output of a call."""

    call: TracedCall
    path: str
    producer: TracedCall
    """The call that computed it: ``call`` for an output, and its caller for an input."""
    time: int


Visitor = Callable[[SharedTensor, torch.Tensor, torch.Tensor | None], None]
"""Receives the reference's tensor and the candidate's, which is None if its result lacks one."""


@dataclasses.dataclass(eq=False)
class _ReplayFrame:
    name: str
    traced: TracedCall | None
    inputs_correspond: bool = True
    swaps: list[tuple[torch.Tensor, torch.Tensor, int]] = dataclasses.field(default_factory=list)
    """Each input that was replaced, its replacement, and the replacement's version at the time."""


class ReferenceReplay:
    """A ``CallObserver`` for the reference. If ``substitute`` is False, it only visits outputs."""

    def __init__(self, calls: TracedCalls, visit: Visitor, substitute: bool = True) -> None:
        self.call_counts: Counter[str] = Counter()
        self._calls, self._visit, self._substitute = calls, visit, substitute
        self._stack: list[_ReplayFrame] = []

    def enter(
        self, name: str, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        number, calls = self.call_counts[name], self._calls.get(name, ())
        self.call_counts[name] += 1
        caller = next((frame.traced for frame in reversed(self._stack) if frame.traced), None)
        traced = calls[number] if number < len(calls) else None
        self._stack.append(frame := _ReplayFrame(name, traced))
        if not (traced and self._substitute):
            return None
        arguments, replacements = merge_arguments(args, kwargs), {}
        by_keyword = {_keyword_path(traced.module, path): y for path, y in traced.inputs.items()}
        for path, x in named_tensors(arguments, "input"):
            y = by_keyword.get(_keyword_path(module, path), traced.inputs.get(path))
            if y is None or not _correspond(x, y):
                frame.inputs_correspond &= y is None
                continue
            y = y.reshape(x.shape)
            if caller:
                self._visit(SharedTensor(traced, path, caller, traced.start_time), x, y)
            if (new := _substitute_for(x, y)) is not x:
                replacements[path] = new
                frame.swaps.append((x, new, version_of(new)))
        arguments = _replace(arguments, "input", replacements)
        return tuple(arguments[n] for n in range(len(args))), {k: arguments[k] for k in kwargs}

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> Any:
        while (frame := self._stack.pop()).name != name:
            pass  # That call raised an exception, which its caller caught.
        if not frame.traced:
            return None
        is_model_result = not self._stack
        outputs, replacements = dict(_outputs(output, is_model_result)), {}
        counterparts = frame.traced.outputs
        if not outputs.keys() & counterparts.keys():  # Match a tuple with a dict by their order.
            counterparts = dict(zip(outputs, counterparts.values(), strict=False))
        for path, x in outputs.items():
            shared = SharedTensor(frame.traced, path, frame.traced, frame.traced.end_time)
            y = counterparts.get(path)
            if y is not None and _correspond(x, y, is_model_result):
                self._visit(shared, x, y := y.reshape(x.shape))
                if self._substitute:
                    replacements[path] = _substitute_for(x, y)
            elif is_model_result or (y is not None and frame.inputs_correspond):
                self._visit(shared, x, y)
        for original, replacement, version in frame.swaps:
            if version_of(replacement) != version:  # The caller may rely on an in-place change.
                original.copy_(replacement)
        return None if is_model_result else _replace(output, "output", replacements)


def _keyword_path(module: nn.Module, path: str) -> str:
    """Replace the position in a path such as ``input.0.mask`` with the name of the parameter."""
    role, argument, *rest = path.split(".")
    if argument.isdecimal():
        with contextlib.suppress(IndexError, ValueError):
            parameters = introspection.signature(module.forward).parameters
            parameter = list(parameters.values())[int(argument)]
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                return ".".join((role, parameter.name, *rest))
    return path


def _correspond(x: torch.Tensor, y: torch.Tensor, is_model_result: bool = False) -> bool:
    """Return whether the candidate's ``y`` can take the place of the reference's ``x``.

    A bool mask cannot replace a float one. Inside a model, one side may flatten its leading dims.
    """
    if x.is_nested or x.layout is not torch.strided or x.is_quantized:
        return False
    if is_inexact(x.dtype) != is_inexact(y.dtype) or x.is_complex() != y.is_complex():
        return False
    short, long = sorted((x.shape, y.shape), key=len)
    if long == short or saved_values.extra_leading_ones(long, short):
        return True
    is_flattened = len(short) == 2 < len(long) and short[-1] == long[-1]
    return is_flattened and not is_model_result and x.numel() == y.numel()


def _substitute_for(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return ``y``'s values with ``x``'s dtype and strides, which a later ``view`` may need."""
    new = torch.empty_like(x).copy_(y)
    return x if torch.equal(x, new) else new
