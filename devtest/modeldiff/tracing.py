"""One run of the candidate, in which every call's inputs and outputs are kept on the host."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from devtest._base import introspection
from devtest.modeldiff.hooks import arguments_of
from devtest.modeldiff.leaves import numbers, on_host, replaced, tensors
from devtest.modeldiff.limits import coarsest

Tensors = dict[str, torch.Tensor]


def by_parameter(module: nn.Module, path: str) -> str:
    """Give a path such as ``input.0.mask`` the name of the parameter in place of its position."""
    role, argument, *rest = path.split(".")
    if argument.isdecimal():
        try:
            parameters = introspection.signature(module.forward).parameters
            parameter = list(parameters.values())[int(argument)]
        except (IndexError, ValueError):
            return path
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            return ".".join((role, parameter.name, *rest))
    return path


def outputs_of(output: Any, is_result: bool) -> Iterable[tuple[str, torch.Tensor]]:
    """Plain numbers count only in the model's result, since a replay cannot put others in place."""
    return (numbers if is_result else tensors)(output, "output")


def snapshot(tensor: torch.Tensor, like: torch.Tensor | None) -> torch.Tensor:
    """Copy a tensor to the host, unless ``like`` is such a copy already."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        tensor = on_host(tensor)
    copy = tensor.detach().to("cpu", copy=True)  # This keeps the order of its dims in memory.
    if like is not None and (like.dtype, like.stride()) == (copy.dtype, copy.stride()):
        return like if torch.equal(like, copy) else copy
    return copy


@dataclasses.dataclass(eq=False)
class Call:
    module: nn.Module
    arguments: dict[int | str, Any]
    inputs: Tensors
    precision: torch.dtype
    """The coarsest dtype that this call, or one inside it, was seen to use."""
    began: int
    ended: int = -1
    """With ``began``, the call's place among all beginnings and ends."""
    outputs: Tensors = dataclasses.field(default_factory=dict)


class Trace:
    """A watcher that leaves each module's calls in ``calls``."""

    def __init__(self) -> None:
        self.calls: dict[str, list[Call]] = {}
        self._open: list[Call] = []
        self._clock = itertools.count()
        self._latest: dict[int, torch.Tensor] = {}

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        arguments = arguments_of(args, kwargs)
        inputs = self._keep(tensors(arguments, "input"))
        used = [tensor.dtype for tensor in (*inputs.values(), *module.parameters())]
        devices = {tensor.device.type for _, tensor in tensors(arguments)}
        used += [
            torch.get_autocast_dtype(device)
            for device in devices
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        ]
        kept = replaced(arguments, inputs, "input")
        call = Call(module, kept, inputs, coarsest(torch.float64, *used), next(self._clock))
        self.calls.setdefault(name, []).append(call)
        self._open.append(call)

    def leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        while (call := self._open.pop()).module is not module:
            pass  # That call raised, and its caller went on.
        call.outputs = self._keep(outputs_of(output, is_result=not self._open))
        call.ended = next(self._clock)
        call.precision = coarsest(call.precision, *(y.dtype for y in call.outputs.values()))
        if self._open:
            self._open[-1].precision = coarsest(self._open[-1].precision, call.precision)

    def _keep(self, values: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
        kept = {}
        for path, tensor in values:
            kept[path] = self._latest[id(tensor)] = snapshot(tensor, self._latest.get(id(tensor)))
        return kept
