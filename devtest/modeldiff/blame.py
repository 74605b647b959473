"""Telling the error that a module brings in from what its dtype explains."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.modeldiff import limits
from devtest.modeldiff.details import examine
from devtest.modeldiff.entries import Key
from devtest.modeldiff.hooks import ROOT
from devtest.modeldiff.leaves import on_host
from devtest.modeldiff.limits import Inheritance, Limits
from devtest.modeldiff.measuring import Measurement, measure
from devtest.modeldiff.patterns import Table
from devtest.modeldiff.replay import Point, Visitor
from devtest.modeldiff.rows import Row, mismatch, outline, status_of
from devtest.modeldiff.sources import InMemory, Source
from devtest.modeldiff.tracing import Call, snapshot
from devtest.tensors.dtype_sets import dtype_name

_MOST_FROM_ROUNDING = 0.125
"""A module that errs by more is the cause, even if its dtype leaves it no choice."""


class Step(NamedTuple):
    """One tensor that a module computed: its output, or an input of one of its children."""

    module: str
    call: int
    row: Row
    """How it compares when nothing is inherited."""
    total_error: float | None
    """For an output, its relative error when each model runs by itself."""


class Yardstick(NamedTuple):
    """What the reference computes in the candidate's dtype, on the candidate's values."""

    values: Source
    is_random: bool


def source_of(tensor: torch.Tensor) -> Source:
    return InMemory.of(on_host(tensor))


class Inquiry:
    """Gathers evidence from several replays of the reference, and gives verdicts in the last."""

    def __init__(self, calls: Mapping[str, Sequence[Call]], thresholds: Table[float]) -> None:
        self._calls, self._thresholds = calls, thresholds
        self._totals: dict[tuple[object, str], float] = {}
        self._yardsticks: dict[Point, Yardstick] = {}
        self._steps: dict[Point, Step] = {}

    @property
    def steps(self) -> list[Step]:
        """In the candidate's order of execution."""
        return [self._steps[point] for point in sorted(self._steps, key=lambda point: point.time)]

    def note_total(self, point: Point, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
        if theirs is not None and (x := source_of(ours)).shape == theirs.shape:
            self._totals[point.site, point.path] = measure(x, InMemory.of(theirs)).error

    def yardstick_keeper(self, dtype: torch.dtype, has_drawn: Callable[[], bool]) -> Visitor:
        """``has_drawn`` says whether random numbers were drawn since it was last asked."""
        last_draw = -1

        def keep(point: Point, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
            nonlocal last_draw
            if has_drawn():
                last_draw = point.time
            if (maker := self._maker(point)).precision is dtype:
                values = InMemory.of(snapshot(ours, theirs))
                self._yardsticks[point] = Yardstick(values, last_draw > maker.began)

        return keep

    def judge(self, point: Point, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
        key = Key(f"{point.site.module or ROOT}:{point.path}", call=point.site.number)
        x = source_of(ours)
        if theirs is None:
            row = Row(key, "only_in_reference", outline(x), None)
        elif problem := mismatch(x, y := InMemory.of(theirs)):
            row = Row(key, "diverged", outline(x), outline(y), (problem,))
        else:
            row = self._compare(key, point, x, y)
        self._steps[point] = Step(*point.maker, row, self._totals.get((point.site, point.path)))

    def _compare(self, key: Key, point: Point, x: Source, y: Source) -> Row:
        measured, yardstick = measure(x, y), self._yardsticks.get(point)
        if yardstick and yardstick.values.shape != x.shape:
            yardstick = None
        allowed = self._limits(point, x, y, measured, yardstick)
        reasons = tuple(limits.objections(x, y, measured, allowed))
        # Random numbers, and choices such as an argmax, depend on the dtype for good reason.
        if reasons and yardstick and (yardstick.is_random or not is_inexact(y.dtype)):
            x = yardstick.values
            measured = measure(x, y)
            allowed = self._limits(point, x, y, measured, None)
            reasons = tuple(limits.objections(x, y, measured, allowed))
        details = examine(x, y, measured) if reasons else None
        status = status_of(reasons, measured)
        return Row(key, status, outline(x), outline(y), reasons, measured, allowed, details)

    def _limits(
        self, point: Point, x: Source, y: Source, measured: Measurement, yardstick: Yardstick | None
    ) -> Limits:
        if (threshold := self._thresholds.get(point.maker.module or ROOT)) is not None:
            return Limits.around(threshold, "the threshold for its name")
        if not (is_inexact(x.dtype) and is_inexact(y.dtype)):
            return limits.EXACT
        dtype = limits.coarsest(self._maker(point).precision, x.dtype)
        if yardstick is None:
            return Inheritance().limits(dtype, measured)
        origin = f"the reference's own error in {dtype_name(dtype)}"
        good = measure(x, yardstick.values)
        if good.error > _MOST_FROM_ROUNDING:
            origin = (
                f"the most that rounding may cost, though {origin} is {limits.share(good.error)}"
            )
            return Limits.around(_MOST_FROM_ROUNDING, origin)
        return limits.like(good, dtype, origin)

    def _maker(self, point: Point) -> Call:
        return self._calls[point.maker.module][point.maker.number]
