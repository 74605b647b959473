"""A sample as a starting point for derived inputs: its axes, and what can be differentiated."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import torch

from devtest.numerics.error_models import root_mean_square
from devtest.opcheck.backward import backward_of, cotangents_for
from devtest.opcheck.inputs.axes import Axis, find_axes
from devtest.opcheck.inputs.growth import Growth
from devtest.opcheck.inputs.sample import Sample
from devtest.opcheck.memory import shares_memory
from devtest.opcheck.operator import as_array
from devtest.opcheck.oracle import error_classification
from devtest.opinfo.calls import summarize

_TELLING_COUNT = 16
_FAR_OFFSET = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Basis(Sample):
    number: int
    dtype: torch.dtype
    outputs: Sequence[torch.Tensor]
    """What the operator returned. There are none if it raised."""
    usual_outputs: Sequence[torch.Tensor] = ()
    """What it returned for the sibling with the most elements."""

    @cached_property
    def axes(self) -> list[Axis]:
        return find_axes(self)

    @cached_property
    def plain_floats(self) -> tuple[int, ...]:
        """The floating slots whose values have no structure to keep."""
        return tuple(s for s in self.call.inexact_slots() if not self.contents[s].restore)

    @cached_property
    def scales(self) -> list[float]:
        """The magnitude of each output. A few elements may all lie in a tail, so others count."""
        scales = [root_mean_square(as_array(output)) for output in self.outputs]
        for index, (own, usual) in enumerate(zip(self.outputs, self.usual_outputs, strict=False)):
            if own.numel() < _TELLING_COUNT <= usual.numel():
                scales[index] = max(scales[index], min(root_mean_square(as_array(usual)), 1))
        return scales

    @cached_property
    def narrows_when_widened(self) -> bool:
        """Whether it gives a short float even in its widest dtype, as a cast does."""
        if self.dtype.itemsize >= 4 or self.subject.widest.itemsize < 4:
            return False
        outputs = self.subject.run(self.subject.widened(self.call)).outputs
        return any(y.is_floating_point() and y.itemsize < 4 for y in outputs)

    @cached_property
    def side_outputs(self) -> list[int]:
        """The outputs, such as running statistics, that are no part of what is differentiated."""
        if not self.subject.mutates or set(self.subject.mutated_slots(self.call)) & {
            *self.differentiable
        }:
            return []
        with torch.enable_grad():
            return self.subject.run(self.call, tracked=self.differentiable).unrecorded

    @cached_property
    def copies_storage(self) -> bool:
        """Whether an output is as large as all the memory that an input lies in, gaps included."""
        changes = {s: dataclasses.replace(x, offset=_FAR_OFFSET) for s, x in self.call.operands()}
        try:
            run = self.subject.run(self.call.replacing(changes))
        except Exception:
            return False
        return any(
            y.layout is torch.strided
            and y.storage_offset() >= _FAR_OFFSET
            and not any(shares_memory(y, placed.tensor) for placed in run.inputs.values())
            for y in run.outputs
        )

    @cached_property
    def growth(self) -> Growth:
        return Growth(self, self.axes, sum(output.numel() for output in self.outputs))

    @cached_property
    def differentiable(self) -> tuple[int, ...]:
        """The slots that the operator gives a gradient for, or breaks on trying to."""
        return tuple(slot for slot, reason in self.gradient_refusals.items() if reason is None)

    @cached_property
    def gradient_refusals(self) -> dict[int, str | None]:
        """For each floating slot, why the operator gives it no gradient, or None if it does."""
        cotangents = cotangents_for(self.outputs, torch.Generator().manual_seed(0))
        reasons: dict[int, str | None] = {}
        for slot in self.call.inexact_slots() if cotangents else ():
            backward, call = backward_of(self.subject, self.call, [slot], cotangents)
            reasons[slot] = None
            try:
                backward.run(call)
            except Exception as error:
                if error_classification.declines_gradient(error):
                    reasons[slot] = summarize(error)
        return reasons
