"""Predicting the work of Triton's interpreter, which goes with programs and not with elements."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from devtest.opcheck import work
from devtest.opcheck.call import OpCall
from devtest.opcheck.inputs.axes import SizeAxis
from devtest.opcheck.inputs.profile import SampleProfile
from devtest.opcheck.operator import InvalidInput
from devtest.opinfo.calls import error_from
from devtest.sim.triton.workload import workload


def interpreted_work(run: Callable[[OpCall], object], call: OpCall) -> int:
    """Return the interpreter's work in one run. If it has never had any, nothing is run."""
    if before := workload.total:
        error_from(run, call)
    return work.PER_INTERPRETED_ACCESS * (workload.total - before)


class _Growth(NamedTuple):
    """The factor on the work when one axis changes, as a line on either side of its own size.

    The two slopes differ, since an axis that is shorter than a block saves nothing.
    """

    size: int
    slope_below: float
    slope_above: float

    def at(self, size: int) -> float:
        return 1 + (size - self.size) * (self.slope_above if size > self.size else self.slope_below)


@dataclasses.dataclass(frozen=True)
class WorkModel:
    """The work at the sizes of a sample, and how each axis changes it."""

    at_sample: int = 0
    growths: Sequence[_Growth] = ()

    @classmethod
    def fit(
        cls, sample: SampleProfile, axes: Sequence[SizeAxis], run: Callable[[OpCall], object]
    ) -> Self:
        """Measure ``run`` on the sample, and with each axis short and doubled."""
        if not (base := interpreted_work(run, sample.call)):
            return cls()

        def slope(axis: SizeAxis, size: int) -> float:
            with contextlib.suppress(InvalidInput):
                if size != axis.size and sample.op.accepts(call := axis.resize(sample, size)):
                    factor = interpreted_work(run, call) / base or 1
                    return max((factor - 1) / (size - axis.size), 0)
            return 0

        growths = (_Growth(x.size, slope(x, x.round_up(1)), slope(x, 2 * x.size)) for x in axes)
        return cls(base, list(growths))

    @property
    def costly_axes(self) -> list[int]:
        return [n for n, growth in enumerate(self.growths) if growth.at(2 * growth.size) > 1.3]

    def predict(self, sizes: Mapping[int, int]) -> float:
        factors = (growth.at(sizes[n]) for n, growth in enumerate(self.growths) if n in sizes)
        return self.at_sample * math.prod(max(factor, 0) for factor in factors)
