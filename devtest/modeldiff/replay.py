"""Running the reference in step with a trace of the candidate.

Wherever both models pass a tensor into or out of a module, the reference's is handed to a visitor
and then replaced by the candidate's. So each stretch of the reference works on the candidate's own
values, and no error is inherited. What has no counterpart, such as a cache or a mask that a fused
kernel does without, stays the reference's own.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from devtest.compare.tolerance import is_inexact
from devtest.modeldiff.hooks import arguments_of
from devtest.modeldiff.leaves import replaced, tensors
from devtest.modeldiff.tracing import Call, Tensors, by_parameter, outputs_of


class Site(NamedTuple):
    """One call of one module, by the candidate's name for it."""

    module: str
    number: int


class Point(NamedTuple):
    """A tensor that both models have."""

    site: Site
    path: str
    maker: Site
    """The call that computed it: for an input, the caller."""
    time: int


Visitor = Callable[[Point, torch.Tensor, torch.Tensor | None], None]
"""Takes the reference's tensor and the candidate's, which the model's result may lack."""


@dataclasses.dataclass(eq=False)
class _Frame:
    site: Site
    call: Call | None
    has_all_inputs: bool = True
    swaps: list[tuple[torch.Tensor, torch.Tensor, int]] = dataclasses.field(default_factory=list)
    """Each input that was replaced, its replacement, and that one's version at the time."""


class Replay:
    """A watcher of the reference. Unless it ``steers``, it only visits."""

    def __init__(self, calls: Mapping[str, Sequence[Call]], visit: Visitor, steers: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._calls, self._visit, self._steers = calls, visit, steers
        self._open: list[_Frame] = []

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        site, calls = Site(name, self.counts[name]), self._calls.get(name, ())
        self.counts[name] += 1
        caller = next((frame.site for frame in reversed(self._open) if frame.call), None)
        frame = _Frame(site, calls[site.number] if site.number < len(calls) else None)
        self._open.append(frame)
        if not (frame.call and self._steers):
            return None
        arguments, replacements = arguments_of(args, kwargs), {}
        named = {by_parameter(frame.call.module, path): x for path, x in frame.call.inputs.items()}
        for path, ours in tensors(arguments, "input"):
            theirs = named.get(by_parameter(module, path), frame.call.inputs.get(path))
            if theirs is None or not _correspond(ours, theirs):
                frame.has_all_inputs &= theirs is None
                continue
            theirs = theirs.reshape(ours.shape)
            if caller:
                self._visit(Point(site, path, caller, frame.call.began), ours, theirs)
            if (new := _in_place_of(ours, theirs)) is not ours:
                replacements[path] = new
                frame.swaps.append((ours, new, new._version))
        arguments = replaced(arguments, replacements, "input")
        return tuple(arguments[n] for n in range(len(args))), {k: arguments[k] for k in kwargs}

    def leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        while (frame := self._open.pop()).site.module != name:
            pass  # That call raised, and its caller went on.
        if not frame.call:
            return None
        results, replacements = dict(outputs_of(output, is_result=not self._open)), {}
        counterparts = _counterparts(results, frame.call.outputs)
        for path, ours in results.items():
            point = Point(frame.site, path, frame.site, frame.call.ended)
            theirs = counterparts.get(path)
            if theirs is not None and _correspond(ours, theirs, is_result=not self._open):
                self._visit(point, ours, theirs := theirs.reshape(ours.shape))
                if self._steers:
                    replacements[path] = _in_place_of(ours, theirs)
            elif not self._open or (theirs is not None and frame.has_all_inputs):
                self._visit(point, ours, theirs)
        for original, stand_in, version in frame.swaps:
            if stand_in._version != version:  # The caller may count on a change in place.
                original.copy_(stand_in)
        return replaced(output, replacements, "output") if self._open else None


def _counterparts(ours: Tensors, theirs: Tensors) -> Tensors:
    """Match by path, or by order where the containers differ, as a tuple and a dict do."""
    is_alike = bool(ours.keys() & theirs.keys())
    return theirs if is_alike else dict(zip(ours, theirs.values(), strict=False))


def _correspond(ours: torch.Tensor, theirs: torch.Tensor, is_result: bool = False) -> bool:
    """Inside a model, one side may have flattened its leading dims, or use bools for a mask."""
    if ours.is_nested or ours.layout is not torch.strided or ours.is_quantized:
        return False
    if (
        is_inexact(ours.dtype) != is_inexact(theirs.dtype)
        or ours.is_complex() != theirs.is_complex()
    ):
        return False
    short, long = sorted((ours.shape, theirs.shape), key=len)
    if long == (1,) * (len(long) - len(short)) + short:
        return True
    is_flat = len(short) == 2 < len(long) and short[-1] == long[-1]
    return is_flat and not is_result and ours.numel() == theirs.numel()


def _in_place_of(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Return their values in our dtype and layout, which a later ``view`` may depend on."""
    new = torch.empty_like(ours).copy_(theirs)
    return ours if torch.equal(ours, new) else new
