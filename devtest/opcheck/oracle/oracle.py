"""Judging an operator's values against the truth, without blaming it for its input.

A correct kernel gives the exact result of slightly different inputs. So an error that rounding
alone does not explain is set against how far the truth itself moves when the inputs are nudged.
That excuses ill-conditioned elements, jumps and ties, and nothing else.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import (
    KernelTolerance,
    describe_mismatches,
    relative_tolerance,
    root_mean_square,
)
from devtest.opcheck.call import Call, Operand
from devtest.opcheck.operator import Invalid, OpUnderTest, Truth, as_array
from devtest.opcheck.oracle import special

_ROUNDS = 8
_ROUNDED_INTEGERS = 2**12


class Oracle:
    """The truth about one call."""

    def __init__(
        self,
        subject: OpUnderTest,
        call: Call,
        precision: KernelTolerance,
        names: Sequence[str] = (),
    ) -> None:
        self._names = names
        self._subject, self._call, self._precision = subject, call, precision
        self.truth = subject.truth(call)
        if subject.verify and not subject.ref:
            self.truth = [None] * len(self.truth)
        self._specials = special.Specials(subject, call, precision.checks_zero_signs)
        self._has_a_scalar = any(not x.values.dim() for _, x in call.operands())
        self._promoted_unit = 0.0
        """How much integers are rounded by an operator that makes floats of them."""
        self._nudged: list[Truth] = []
        self._draws = self._truths(self._nudges())
        self.has_judged = False
        """Whether any element was held to anything. NaN and empty outputs are not."""
        self.has_excused_ties = False

    def objection(self, outputs: Sequence[torch.Tensor]) -> str | None:
        """Describe the first output that is wrong, if one is."""
        for index, (output, truth) in enumerate(zip(outputs, self.truth, strict=False)):
            if truth is None or (self._precision.only_integers and is_inexact(output.dtype)):
                continue
            actual = as_array(output)
            name = self._names[index] if self._names else f"Output {index}"
            if self._has_a_scalar and {actual.shape, truth.shape} == {(), (1,)}:
                actual = actual.reshape(truth.shape)  # NumPy and torch differ on this.
            if actual.shape != truth.shape:
                if not self._shape_is_open(index, truth):
                    return f"{name} has shape {actual.shape}, and should have {truth.shape}."
                self.has_excused_ties = True
                continue
            if is_inexact(output.dtype):
                wrong = self._wrong_floats(index, actual, truth, output.dtype)
            else:
                wrong = self._wrong_integers(index, actual, truth)
            if wrong.any():
                return f"{name} is wrong. {describe_mismatches(actual, truth, wrong)}"
            # A gradient is often scaled by one rounded constant, which looks like truncation.
            rounded_to = None if self._precision.order else output.dtype
            if complaint := self._specials.subtler_fault(index, actual, truth, rounded_to):
                return f"{name} {complaint}"
        if self._subject.verify and self._call.is_finite():
            self.has_judged |= any(output.numel() for output in outputs)
            unit = max(relative_tolerance(y.dtype, self._precision.terms) for y in outputs)
            return self._subject.lacking_property(
                self._call, outputs, max(unit, self._precision.rtol)
            )
        return None

    def _shape_is_open(self, index: int, truth: Array) -> bool:
        """Say whether rounding may decide the shape, as when a computed mask selects."""
        return (
            any(map(_is_float, self._call.leaves))
            and any(np.asarray(other[index]).shape != truth.shape for other in self._all_nudged())
            and all(x.shape == y.shape for x, y in self._across_exact_values(index))
        )

    def _wrong_integers(self, index: int, actual: Array, truth: Array) -> Array:
        may_be_an_index = actual.dtype.kind != "b"
        judged = np.isfinite(truth) & (not (may_be_an_index and self._specials.leave_ties))
        self.has_judged |= bool(judged.any())
        wrong: Array = judged & (actual != truth)
        if not wrong.any():
            return wrong
        # No way of breaking a tie gives a negative index.
        certain = wrong & (actual < 0) & (truth.min() >= 0) & (actual < truth - 1)
        for before, after in self._across_exact_values(index):
            if before.shape == after.shape == truth.shape:
                certain |= wrong & _jumps(before, after)
        for other in self._others(index):
            wrong &= certain | ~_jumps(truth, other)
            if not wrong.any():
                self.has_excused_ties = True
                break
        return wrong

    def _wrong_floats(self, index: int, actual: Array, truth: Array, dtype: torch.dtype) -> Array:
        largest = torch.finfo(dtype).max
        judged = np.abs(truth) < largest * (1 - 2 * torch.finfo(dtype).eps)
        if (overflows := np.isinf(actual)).any():
            is_close_to_it = np.abs(truth) > largest / self._precision.headroom(dtype)
            judged &= ~(overflows & is_close_to_it & ((actual * truth).real > 0))
        if not self._call.inexact_slots():
            self._promoted_unit = relative_tolerance(dtype, 0)
        if not self._specials.binds(truth):
            judged &= np.isfinite(actual)
        self.has_judged |= bool(judged.any())
        allowed = self._precision.allowed_error(index, np.where(judged, truth, 0), dtype)
        error = np.abs(actual - truth)
        wrong: Array = judged & ~(error <= allowed)
        moved = np.zeros(truth.shape)
        for other in self._others(index) if wrong.any() else ():
            moved = np.fmax(
                moved, np.nan_to_num(np.abs(other - truth), nan=math.inf, posinf=math.inf)
            )
            reach = allowed + 2 * (moved + _typical(moved[judged]))
            # Where a nudge takes the truth out of range, an overflow is no fault.
            wrong &= ~(error <= reach) & (np.abs(truth) + reach < largest)
            if not wrong.any():
                break
        if wrong.any() and wrong.mean() <= self._precision.outliers:
            wrong &= ~np.isfinite(actual)
        if wrong.any() and self._precision.order and self._follows_ties(index, actual, allowed):
            wrong = np.zeros(truth.shape, bool)
        return wrong | self._specials.wrong(index, actual, truth)

    def _follows_ties(self, index: int, actual: Array, allowed: Array) -> bool:
        """Say whether a gradient is the true one in other places, as ties are seen to make it."""
        truth = np.asarray(self.truth[index])

        def is_rearranged(other: Array) -> bool:
            gaps = np.abs(np.sort(other, axis=None) - np.sort(truth, axis=None))
            return bool((gaps <= allowed.max()).all() and (np.abs(other - truth) > allowed).any())

        return is_rearranged(actual) and (
            self._specials.leave_ties or any(map(is_rearranged, self._others(index)))
        )

    def _others(self, index: int) -> Iterator[Array]:
        shape = np.asarray(self.truth[index]).shape
        for nudged in self._all_nudged():
            if (other := nudged[index]) is not None and other.shape == shape:
                yield other

    def _across_exact_values(self, index: int) -> Iterator[tuple[Array, Array]]:
        """Yield the truths before and after one tensor's zeros, or its integers, all move alike.

        That keeps its ties. What it changes is decided by an exact comparison, not by rounding.
        """
        for slot in self._movable():
            x = self._call.leaves[slot]
            if isinstance(x, Operand) and not x.values.is_complex():
                step = 1e-20 if x.is_inexact else 1e-3
                # An unstable sort may order ties otherwise in float64, so "before" is made anew.
                calls = (
                    self._call.with_values({slot: x.values.double() + h}) for h in (-step, 0, step)
                )
                yield from itertools.pairwise(
                    np.asarray(each[index]) for each in self._truths(calls)
                )

    def _all_nudged(self) -> Iterator[Truth]:
        """Yield the truths of nudged inputs. They are costly, so each is made once, on demand."""
        yield from self._nudged
        while (truth := next(self._draws, None)) is not None:
            self._nudged.append(truth)
            yield truth

    def _truths(self, calls: Iterable[Call]) -> Iterator[Truth]:
        for call in calls:
            with contextlib.suppress(Invalid):
                if len(truth := self._subject.truth(call)) == len(self.truth):
                    yield truth

    def _movable(self) -> list[int]:
        """Without floating tensors only ties are in question, and any fraction breaks them."""
        call, dtype = self._call, self._precision.dtype
        slots = call.inexact_slots() or [s for s, x in call.operands() if x.values.dtype is dtype]
        return slots + [slot for slot, leaf in enumerate(call.leaves) if type(leaf) is float]

    def _nudges(self) -> Iterator[Call]:
        generator = torch.Generator().manual_seed(0)
        call, size, slots = self._call, self._precision.rtol / 3, self._movable()
        for number in range(2 * _ROUNDS if slots else 0):
            # If no nudge was valid, whole numbers stay: they may be labels, or end the domain.
            if number == _ROUNDS and self._nudged:
                return
            keeps_whole = number >= _ROUNDS
            noise = {slot: _noise(call.leaves[slot], generator, keeps_whole) for slot in slots}
            rounding = self._promoted_unit / self._precision.rtol
            # Opposite nudges are sure to break a tie of two in both ways.
            for step in (size, -size):
                yield call.replacing(
                    {s: _nudge(call.leaves[s], step * noise[s], rounding) for s in slots}
                )


def _is_float(leaf: object) -> bool:
    return leaf.is_inexact if isinstance(leaf, Operand) else type(leaf) is float


def _jumps(truth: Array, other: Array) -> Array:
    """Mark the whole numbers that differ. Fractions that a nudge carried through do not count."""
    if other.dtype.kind != truth.dtype.kind:
        return np.zeros(truth.shape, bool)
    return np.asarray(np.abs(other - truth) >= 0.5 if truth.dtype.kind == "f" else other != truth)


def _noise(leaf: Operand | float, generator: torch.Generator, keeps_whole: bool) -> torch.Tensor:
    shape = leaf.values.shape if isinstance(leaf, Operand) else ()
    noise = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 1.5 - 0.75
    if keeps_whole and isinstance(leaf, Operand):
        noise = noise * (leaf.values != leaf.values.real.double().round())
    return noise + 0.25 * noise.sign()


def _nudge(leaf: Operand | float, change: torch.Tensor, rounding: float) -> Operand | float:
    if not isinstance(leaf, Operand):
        return leaf * (1 + change.item())
    if not leaf.is_inexact:
        # Away from zero, so that a reference that casts to an integer gets the value back.
        values = leaf.values.double()
        if rounding and values.numel() and values.abs().max() > _ROUNDED_INTEGERS:
            return leaf.holding(values * (1 + change * rounding))
        return leaf.holding(values + torch.where(values < 0, -0.01, 0.01) + change * 1e9)
    if leaf.values.is_complex():
        return leaf.holding(
            leaf.values.to(torch.complex128) * (1 + change * (0.8 + 0.6j)) + change * 1e-20
        )
    return leaf.holding(leaf.values.double() * (1 + change) + change * 1e-20)


def _typical(moves: Array) -> float:
    """Return the usual size of a move. The few that jump must not excuse all the others."""
    finite = moves[np.isfinite(moves)]
    if not finite.size:
        return 0.0
    return min(root_mean_square(finite), 4 * float(np.median(finite)))
