"""Shrinking a failing input, and making sure that the result fails when it is given as a sample."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devtest.opcheck.call import OpCall
from devtest.opcheck.checker import InputChecker
from devtest.opcheck.findings import CheckFailure
from devtest.opcheck.inputs import plan
from devtest.opcheck.inputs.derived import DerivedInput
from devtest.opcheck.operator import InvalidInput
from devtest.opcheck.reproduction import MAX_LITERALS, PERIODS, repeat
from devtest.opcheck.samples import base_samples
from devtest.sim.triton.workload import workload

_WORK = 1.5e7
_MAX_GROWN = 2**16
_MAX_PROGRAMS = 2**13
_SMALL_SIZES = (1, 2, 3, 5, 9, 17, 33)
_TIGHTER = (0.5, 0.25, 0.1)


class SmallestInput(NamedTuple):
    cause: DerivedInput
    """The input with only the changes that the failure needs."""
    derived: DerivedInput
    """The same with short axes."""
    calls: Sequence[OpCall]
    """The samples of a reproduction. The last one fails."""
    failure: CheckFailure
    slack: float | None = None
    """The slack that a reproduction needs, if it is not that of the search."""


class Shrinker:
    """Replaces an input by simpler ones on which the same check still fails."""

    def __init__(self, derived: DerivedInput, failure: CheckFailure, checker: InputChecker) -> None:
        self._current, self._failure, self._checker = derived, failure, checker

    def shrink(self, shortens_axes: bool) -> SmallestInput:
        with workload.limiting_programs(_MAX_PROGRAMS):
            while any(map(self._try, _simplifications(self._current))):
                pass
            unshrunk = SmallestInput(
                self._current, self._current, [self._current.build()], self._failure
            )
            if shortens_axes:
                self._shorten_axes()
            call = self._build_with_few_values()
            shrunk = SmallestInput(unshrunk.cause, self._current, [call], self._failure)
            if self._failure.assertion or self._failure.options:
                return shrunk
            return next(filter(self._reproduces, self._candidates(shrunk, unshrunk)), shrunk)

    def _candidates(
        self, shrunk: SmallestInput, unshrunk: SmallestInput
    ) -> Iterator[SmallestInput]:
        """Yield reproductions, the simplest first."""
        yield shrunk
        yield (unshrunk := unshrunk._replace(derived=shrunk.derived))
        # The failure may depend on what an earlier call has cached.
        sample = shrunk.cause.sample.call
        state = {slot: shrunk.calls[0].leaves[slot] for slot in sample.state_slots.values()}
        for each in (shrunk, unshrunk):
            yield each._replace(calls=[sample.with_leaves(state), *each.calls])
        # A sample's own magnitude sets its tolerance, which can then be wider than in the search.
        yield from (shrunk._replace(slack=self._checker.slack * factor) for factor in _TIGHTER)

    def _reproduces(self, candidate: SmallestInput) -> bool:
        """Return whether a search at depth 0 would fail on these calls."""
        op, order = candidate.cause.sample.op, candidate.failure.order
        if op.state:
            op.state.op.reset()
        checker = InputChecker(
            self._checker.builder, candidate.slack or self._checker.slack, True, order == 2
        )
        for sample, each in itertools.product(
            base_samples(op, candidate.calls, None), range(order + 1)
        ):
            given = DerivedInput(sample, each)
            variants = plan.backward_variants(given) if each == 1 and sample.differentiable else ()
            if any(map(functools.partial(_failure_of, checker), (given, *variants))):
                return True
        return False

    def _shorten_axes(self) -> None:
        """Make each axis as short as it can be, the longest first."""
        axes = self._current.sample.axes
        sizes = {n: self._current.sizes.get(n, axis.size) for n, axis in enumerate(axes)}
        for number in sorted(sizes, key=lambda number: -sizes[number]):
            low, high = _SMALL_SIZES[-1], sizes[number]
            if any(self._try_size(number, size, high) for size in _SMALL_SIZES):
                continue
            # The kernel may have a size limit. Bisection finds it if every larger size fails.
            while high - low > 1:
                middle = (low + high) // 2
                if self._try_size(number, middle, high):
                    high = middle
                else:
                    low = middle

    def _build_with_few_values(self) -> OpCall:
        """Build the input, with repeating values if it is long and then still fails."""
        call = self._current.build()
        if any(shape.numel() > MAX_LITERALS for shape in call.shapes()):
            for period in PERIODS:
                if self._fails(self._current, repeating := _with_repeating_values(call, period)):
                    return repeating
        return call

    def _try_size(self, number: int, size: int, below: int) -> bool:
        current = self._current
        size = current.sample.axes[number].round_up(size)
        return size < below and self._try(current.replace(sizes={**current.sizes, number: size}))

    def _try(self, candidate: DerivedInput) -> bool:
        """Make ``candidate`` the current input if it fails too, and return whether it did."""
        # Giving one axis its own size back can make an input with a long axis far larger.
        before, after = (x.sample.count_elements(x.sizes) for x in (self._current, candidate))
        is_affordable = self._checker.builder.work < _WORK and after <= max(before, _MAX_GROWN)
        fails = is_affordable and self._fails(candidate)
        if fails:
            self._current = candidate
        return fails

    def _fails(self, derived: DerivedInput, call: OpCall | None = None) -> bool:
        found, wanted = _failure_of(self._checker, derived, call), self._failure
        if (
            found is None
            or found.is_fatal
            or (found.check, found.order) != (wanted.check, wanted.order)
        ):
            return False
        self._failure = found
        return True


def _failure_of(
    checker: InputChecker, derived: DerivedInput, call: OpCall | None = None
) -> CheckFailure | None:
    try:
        return checker.check(derived, call)
    except InvalidInput:
        return None


def _simplifications(derived: DerivedInput) -> Iterator[DerivedInput]:
    """Yield the input without one of its changes, and then with one change made smaller."""
    unchanged = DerivedInput(derived.sample)
    for field in (each.name for each in dataclasses.fields(derived)):
        if field not in ("sample", "order", "seed") and getattr(derived, field):
            yield derived.replace(**{field: getattr(unchanged, field)})
    # Huge ints are not undone one by one: a range from a small start to a huge end is very slow.
    for field in ("sizes",) if derived.has_huge_integer else ("scalars", "sizes"):
        if len(entries := getattr(derived, field)) > 1:
            for key in entries:
                yield derived.replace(**{field: {k: v for k, v in entries.items() if k != key}})
    if (layout := derived.layout) and len(layout.slots) > 1 and not layout.shares_a_tensor:
        yield from (derived.replace(layout=layout._replace(slots=(s,))) for s in layout.slots)
    if (values := derived.values) and len(values.slots) > 1:
        yield from (derived.replace(values=values._replace(slots=(s,))) for s in values.slots)


def _with_repeating_values(call: OpCall, period: int) -> OpCall:
    """Return the call with each long tensor's values repeating after ``period`` of them."""
    changes = {}
    for slot, x in call.tensors.items():
        count = x.values.numel()
        if count > MAX_LITERALS and 0 not in (x.strides or ()):
            values = repeat(x.values.flatten()[:period], count).view(x.values.shape)
            changes[slot] = dataclasses.replace(x, values=values)
    return call.with_leaves(changes)
