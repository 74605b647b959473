"""Judging an operator's values against the truth, without blaming it for its input.

A correct kernel gives the exact result of slightly different inputs. So an error that rounding
alone does not explain is set against how far the truth itself moves when the inputs are nudged.
That excuses ill-conditioned elements, jumps and ties, and nothing else.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from devtest.checks.call import Call, Operand
from devtest.checks.judge import special
from devtest.checks.judge.precision import Precision, root_mean_square
from devtest.checks.subject import Invalid, Subject, Truth, as_array
from devtest.compare.comparison import Rules, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.host import Array
from devtest.compare.tolerance import EXACT, is_inexact
from devtest.compare.wording import describe

_ROUNDS = 8
_AS_THEY_ARE = Rules(handlers=BY_VALUE, given=EXACT, check_dtype=False)


class Oracle:
    """The truth about one call."""

    def __init__(
        self, subject: Subject, call: Call, precision: Precision, names: Sequence[str] = ()
    ) -> None:
        self._names = names
        self._subject, self._call, self._precision = subject, call, precision
        self.truth = subject.truth(call)
        self._specials = special.Specials(subject, call, precision.minds_zero_signs)
        self._has_a_scalar = any(not x.values.dim() for _, x in call.operands())
        self._nudged: list[Truth] = []
        self._draws = self._nudges()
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
                if not any(other[index].shape != truth.shape for other in self._all_nudged()):  # type: ignore[union-attr]
                    return f"{name} has shape {actual.shape}, and should have {truth.shape}."
                continue
            if is_inexact(output.dtype):
                wrong = self._wrong_floats(index, actual, truth, output.dtype)
            else:
                wrong = self._wrong_integers(index, actual, truth)
            if wrong.any():
                return f"{name} is wrong. {mismatches(actual, truth, wrong)}"
            if complaint := self._specials.subtler_fault(index, actual, truth, output.dtype):
                return f"{name} {complaint}"
        return None

    def _wrong_integers(self, index: int, actual: Array, truth: Array) -> Array:
        judged = np.isfinite(truth) & (not self._specials.leave_ties)
        self.has_judged |= bool(judged.any())
        wrong: Array = judged & (actual != truth)
        if wrong.any():
            for other in self._others(index):
                if other.dtype.kind == truth.dtype.kind:
                    wrong &= other == truth
                if not wrong.any():
                    self.has_excused_ties = True
                    break
        return wrong

    def _wrong_floats(self, index: int, actual: Array, truth: Array, dtype: torch.dtype) -> Array:
        largest = torch.finfo(dtype).max
        judged = np.abs(truth) < largest * (1 - 2 * torch.finfo(dtype).eps)
        if not self._specials.binds(truth):
            judged &= np.isfinite(actual)
        self.has_judged |= bool(judged.any())
        allowed = self._precision.allowance(index, np.where(judged, truth, 0), dtype)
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
        return wrong | self._specials.wrong(index, actual, truth)

    def _others(self, index: int) -> Iterator[Array]:
        shape = np.asarray(self.truth[index]).shape
        for nudged in self._all_nudged():
            if (other := nudged[index]) is not None and other.shape == shape:
                yield other

    def _all_nudged(self) -> Iterator[Truth]:
        """Yield the truths of nudged inputs. They are costly, so each is made once, on demand."""
        yield from self._nudged
        while (truth := next(self._draws, None)) is not None:
            self._nudged.append(truth)
            yield truth

    def _nudges(self) -> Iterator[Truth]:
        generator = torch.Generator().manual_seed(0)
        call, size = self._call, self._precision.unit / 3
        slots = call.inexact_slots()
        if not slots:  # Only ties are then in question, and any fraction breaks them.
            slots = [slot for slot, x in call.operands() if x.values.dtype is self._precision.dtype]
        slots += [slot for slot, leaf in enumerate(call.leaves) if type(leaf) is float]
        for _ in range(_ROUNDS if slots else 0):
            noise = {slot: _noise(call.leaves[slot], generator) for slot in slots}
            # Opposite nudges are sure to break a tie of two in both ways.
            for step in (size, -size):
                nudged = {slot: _nudge(call.leaves[slot], step * noise[slot]) for slot in slots}
                try:
                    truth = self._subject.truth(call.replacing(nudged))
                except Invalid:
                    continue
                if len(truth) == len(self.truth):
                    yield truth


def _noise(leaf: Operand | float, generator: torch.Generator) -> torch.Tensor:
    shape = leaf.values.shape if isinstance(leaf, Operand) else ()
    noise = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 1.5 - 0.75
    return noise + 0.25 * noise.sign()


def _nudge(leaf: Operand | float, change: torch.Tensor) -> Operand | float:
    if not isinstance(leaf, Operand):
        return leaf * (1 + change.item())
    if not leaf.is_inexact:
        return leaf.holding(leaf.values.double() + change.sign() * 1e-3 + change * 1e6)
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


def mismatches(actual: Array, truth: Array, wrong: Array) -> str:
    """Word the count, the pattern and the worst of the elements marked ``wrong``."""
    text = describe(compare(np.where(wrong, actual, truth), truth, _AS_THEY_ARE))
    return text.partition("\n")[2] or text
