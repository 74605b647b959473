"""Comparing an operator's outputs with the reference, allowing for the input's conditioning.

A correct kernel gives the exact result for slightly different inputs. So an error that rounding
alone does not explain is compared with how far the reference itself moves when the inputs are
perturbed. That allows for ill-conditioned elements, discontinuities and ties. A torch reference
also runs in the kernel's own dtypes, and an error that it shares there is allowed too.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics import error_models
from devtest.numerics.error_models import KernelTolerance
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall, TensorArg, to_64_bits
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.properties import find_violation
from devtest.opcheck.reference import ExpectedOutputs, as_array, numpy_arguments
from devtest.opcheck.rounded_forward import RoundedForward
from devtest.opcheck.special_values import SpecialValues

_PERTURBATION_ROUNDS = 8
_JUMP = 0.1
_LARGEST_EXACT_INTEGER = 2**12
"""A larger integer may be rounded by an operator that converts it to a float."""


def tolerance_for(
    call: OpCall, dtype: torch.dtype, floors: Sequence[float], slack: float
) -> KernelTolerance:
    """Return the tolerance of a call's least precise tensor, for sums along its longest dim.

    In a sum of equal terms the rounding errors do not cancel, so all the elements of a tensor that
    is expanded from one count as terms.
    """
    expanded = (x.values.numel() for x in call.tensors.values() if x.strides and not any(x.strides))
    terms = max([call.longest_dim(), *expanded])
    return KernelTolerance.for_inputs(dtype, call.tensor_dtypes(), terms, floors, slack)


class Oracle:
    """Decides whether outputs are right for one call. Raises ``InvalidInput`` for a bad call."""

    def __init__(
        self,
        op: OpUnderTest,
        call: OpCall,
        tolerance: KernelTolerance,
        names: Sequence[str] = (),
        forward: ForwardPass | None = None,
    ) -> None:
        self._forward = forward
        self._op, self._call, self._tolerance, self._names = op, call, tolerance, names
        self.expected = op.expected(call)
        if op.verify and not op.reference:
            self.expected = [None] * len(self.expected)
        self.has_compared = False
        """Whether any element was compared. Outputs that are empty or all NaN do not count."""
        self.has_allowed_ties = False
        self.outputs_at_a_jump: set[int] = set()
        """The floating outputs that differ, and that jump with a tiny change of the input."""
        self._outputs: Sequence[torch.Tensor] = ()
        self._promotion_rtol = 0.0
        """The relative rounding error of integer inputs that the operator converts to floats."""
        self._perturbed_so_far: list[ExpectedOutputs] = []

    @cached_property
    def _more_perturbed(self) -> Iterator[ExpectedOutputs]:
        # It refers back to the oracle, whose arrays then stay until garbage is collected.
        return self._expected_for(map(self._kept_in_domain, self._perturbed_calls()))

    @cached_property
    def in_same_dtypes(self) -> list[torch.Tensor] | None:
        """What a torch reference gives in the dtypes of the call, if it runs in them."""
        reference = self._op.torch_reference
        return reference.in_same_dtypes(self._call) if reference else None

    @cached_property
    def _special(self) -> SpecialValues:
        return SpecialValues(self._op, self._call)

    def name_of(self, index: int) -> str:
        return self._names[index] if self._names else f"Output {index}"

    def find_mismatch(self, outputs: Sequence[torch.Tensor]) -> str | None:
        """Describe the first output that is wrong, or return None."""
        op, call, tolerance = self._op, self._call, self._tolerance
        self._outputs = outputs
        for index, (output, expected) in enumerate(zip(outputs, self.expected, strict=False)):
            if expected is None or (tolerance.only_integers and is_inexact(output.dtype)):
                continue
            if problem := self._compare(index, as_array(output), expected, output.dtype):
                return f"{self.name_of(index)} {problem}"
        if op.verify and call.is_finite():
            self.has_compared |= any(output.numel() for output in outputs)
            rtol = max(error_models.relative_tolerance(y.dtype, tolerance.terms) for y in outputs)
            arguments, arrays = numpy_arguments(call), list(map(as_array, outputs))
            return find_violation(op.verify, arrays, arguments, max(rtol, tolerance.rtol))
        return None

    def _compare(
        self, index: int, actual: Array, expected: Array, dtype: torch.dtype
    ) -> str | None:
        """Return what is wrong with one output, as the words that follow its name."""
        if {actual.shape, expected.shape} == {(), (1,)} and () in self._call.shapes():
            actual = actual.reshape(expected.shape)  # NumPy and torch differ on 0-dim inputs.
        if actual.shape != expected.shape:
            if not self._shape_depends_on_rounding(index, expected):
                return f"has shape {actual.shape}, and should have {expected.shape}."
            self.has_allowed_ties = True
            return None
        if not is_inexact(dtype):
            wrong = self._wrong_integers(index, actual, expected)
        elif self._is_plainly_right(index, actual, expected, dtype):
            wrong = np.zeros((), bool)
        else:
            wrong = self._wrong_floats(index, actual, expected, dtype)
        if (
            wrong.any()
            and (wrong := self._without_shared_errors(index, actual, wrong, dtype)).any()
        ):
            return f"is wrong. {error_models.describe_mismatches(actual, expected, wrong)}"
        # These two bugs are too small for any tolerance, but have a recognisable pattern.
        if actual.dtype.kind == expected.dtype.kind == "f":
            if self._loses_negative_zero(index, actual, expected):
                return "only selects elements of its input, but turns -0.0 into +0.0."
            # A gradient is often scaled by one rounded constant, which looks like truncation.
            if not self._tolerance.order and _is_truncated(actual, expected, dtype):
                return "is rounded towards zero, and not to the nearest value."
        return None

    def _is_plainly_right(
        self, index: int, actual: Array, expected: Array, dtype: torch.dtype
    ) -> bool:
        """Return whether all is finite and within rounding, as it is in nearly every call."""
        largest = error_models.root_mean_square(expected) * math.sqrt(expected.size)
        if not (expected.size and largest < torch.finfo(dtype).max / 2):
            return False
        margin = self._tolerance.allowed_error(index, expected, dtype) - np.abs(actual - expected)
        is_right = bool(margin.min() >= 0 and margin.max() < math.inf)
        self.has_compared |= is_right
        return is_right

    def _loses_negative_zero(self, index: int, actual: Array, expected: Array) -> bool:
        if not self._tolerance.checks_zero_signs or expected.all():
            return False
        lost = (expected == 0) & np.signbit(expected) & ~np.signbit(actual)
        if lost.any() and (native := self._native(index)) is not None:
            lost &= np.signbit(native)
        return bool(lost.any()) and self._special.loses_negative_zero(index, lost, expected)

    def _native(self, index: int) -> Array | None:
        outputs = self.in_same_dtypes or []
        is_usable = (
            index < len(outputs) and outputs[index].shape == np.asarray(self.expected[index]).shape
        )
        return as_array(outputs[index]) if is_usable else None

    def _without_shared_errors(
        self, index: int, actual: Array, wrong: Array, dtype: torch.dtype
    ) -> Array:
        """Unmark the elements that a torch reference gets as wrong, in the same dtypes."""
        expected, native = np.asarray(self.expected[index]), self._native(index)
        if native is None:
            return wrong
        if not is_inexact(dtype):
            self.has_allowed_ties |= bool((wrong & (actual == native)).any())
            return np.asarray(wrong & (actual != native))
        is_finite = np.isfinite(expected) & np.isfinite(native)
        shared = np.where(is_finite, np.abs(native - expected), 0)
        allowed = self._tolerance.allowed_error(index, np.where(is_finite, expected, 0), dtype)
        is_as_close = np.abs(actual - expected) <= allowed + 2 * (shared + _typical_change(shared))
        fails_alike = ~np.isfinite(native) & ~np.isfinite(actual) & (native != expected)
        fails_alike &= ~(np.isnan(native) & np.isnan(expected))
        return np.asarray(wrong & ~((is_finite & is_as_close) | fails_alike | (actual == native)))

    def _shape_depends_on_rounding(self, index: int, expected: Array) -> bool:
        """Return whether rounding can change the shape, as in indexing with a computed mask."""
        return (
            (bool(self._call.inexact_slots()) or float in map(type, self._call.leaves))
            and any(np.asarray(each[index]).shape != expected.shape for each in self._perturbed())
            and all(x.shape == y.shape for x, y in self._shifted_pairs(index))
        )

    def _wrong_integers(self, index: int, actual: Array, expected: Array) -> Array:
        may_be_a_tied_index = actual.dtype.kind != "b" and self._special.has_unbreakable_ties
        compared = np.isfinite(expected) & (not may_be_a_tied_index)
        if self._tolerance.only_floats:
            return np.zeros(expected.shape, bool)
        self.has_compared |= bool(compared.any())
        wrong: Array = compared & (actual != expected)
        if wrong.any() and actual.dtype.kind != "b" and self._is_tied_by_rounding(wrong):
            self.has_allowed_ties = True
            return np.zeros(expected.shape, bool)
        if not wrong.any():
            return wrong
        # No way of breaking a tie gives a negative index.
        certain = wrong & (actual < 0) & (expected.min() >= 0) & (actual < expected - 1)
        for before, after in self._shifted_pairs(index):
            if before.shape == after.shape == expected.shape:
                certain |= wrong & _integers_differ(before, after)
        for other in self._perturbed_output(index):
            wrong &= certain | ~_integers_differ(expected, other)
            if not wrong.any():
                self.has_allowed_ties = True
                break
        if wrong.any() and self._op.is_own_reference and self._tolerance.is_low_precision:
            wrong &= certain | ~self._is_near_a_step(index, actual, wrong)
        return wrong

    def _is_near_a_step(self, index: int, actual: Array, wrong: Array) -> Array:
        """Mark the integers that rounding explains, if they were truncated from 16-bit floats.

        The slope of the staircase turns the rounding error of such a float into a step of the
        input, after which the reference must reach the actual value. An index has no slope.
        """
        near = np.zeros(wrong.shape, bool)
        if actual.dtype.kind == "b":
            return near
        call, expected = self._call, np.asarray(self.expected[index], np.float64)
        size = np.full(expected.shape, error_models.root_mean_square(expected))
        # A small result may be a difference from the zero point, and then has the error of that.
        zeros = {slot: torch.zeros_like(call.data[slot]) for slot in call.inexact_slots()}
        for outputs in self._expected_for([call.with_values(zeros)]):
            if (zero_point := np.asarray(outputs[index], np.float64)).shape == size.shape:
                size = np.fmax(
                    size,
                    np.where(np.abs(zero_point) < _LARGEST_EXACT_INTEGER, np.abs(zero_point), 0),
                )
        error = self._tolerance.rtol * (np.abs(expected) + size)

        def bounds(slot: int, step: Array) -> tuple[Array, Array]:
            moved = (torch.as_tensor(as_array(call.data[slot]) + h) for h in (-step, step))
            outputs = self._expected_for(call.with_values({slot: x}) for x in moved)
            found = [np.asarray(each[index], np.float64) for each in outputs]
            usable = [expected, *(y for y in found if y.shape == expected.shape)]
            return np.min(usable, 0), np.max(usable, 0)

        for slot in call.inexact_slots():
            if call.data[slot].shape != wrong.shape or call.data[slot].is_complex():
                continue
            x = as_array(call.data[slot])
            typical = np.full(x.shape, error_models.root_mean_square(x))
            for span in (np.abs(x) / 2, typical / 4, typical):
                low, high = bounds(slot, span)
                step = np.minimum(2 * span * error / np.maximum(high - low, 1), span)
                low, high = bounds(slot, np.where(wrong & (high > low), step, 0))
                near |= (low <= actual) & (actual <= high)
        return np.asarray(near & (np.abs(actual - expected) <= np.ceil(error)))

    def _is_tied_by_rounding(self, wrong: Array) -> bool:
        """Return whether the marked indices go with values that their dtype cannot tell apart.

        That happens in a top-k of weights that underflow, or that saturate.
        """
        for output, expected in zip(self._outputs, self.expected, strict=False):
            if expected is None or not output.is_floating_point() or expected.shape != wrong.shape:
                continue
            rounded = as_array(torch.from_numpy(np.atleast_1d(expected)).to(output.dtype))
            was_rounded = (rounded != expected).any(-1, keepdims=True) | self._tolerance.saturates
            is_tied = (np.abs(rounded) < torch.finfo(output.dtype).tiny) | (np.abs(rounded) == 1)
            is_tied |= np.isnan(rounded)
            is_tied[..., 1:] |= rounded[..., 1:] == rounded[..., :-1]
            is_tied[..., :-1] |= rounded[..., 1:] == rounded[..., :-1]
            if (is_tied & was_rounded)[np.atleast_1d(wrong)].all():
                return True
        # Without the values, only the first of several ranked indices is sure to have no tie.
        is_ranking = len(self._outputs) == 1 and wrong.ndim > 1 and not wrong[..., 0].any()
        return is_ranking and self._tolerance.saturates and wrong.shape not in self._call.shapes()

    def _wrong_floats(
        self, index: int, actual: Array, expected: Array, dtype: torch.dtype
    ) -> Array:
        tolerance, largest = self._tolerance, torch.finfo(dtype).max
        compared = np.abs(expected) < largest * (1 - 2 * torch.finfo(dtype).eps)
        if (overflows := np.isinf(actual)).any():
            may_overflow = np.abs(expected) > largest / tolerance.headroom(dtype)
            compared &= ~(overflows & may_overflow & ((actual * expected).real > 0))
        if not self._call.inexact_slots():
            self._promotion_rtol = error_models.relative_tolerance(dtype, 0)
        if not self._special.requires_finite(expected):
            compared &= np.isfinite(actual)
        self.has_compared |= bool(compared.any())
        allowed = tolerance.allowed_error(index, np.where(compared, expected, 0), dtype)
        error = np.abs(actual - expected)
        wrong: Array = compared & ~(error <= allowed)
        if wrong.any():
            sensitivity = np.zeros(expected.shape)
            for other in self._perturbed_output(index):
                change = np.nan_to_num(np.abs(other - expected), nan=math.inf, posinf=math.inf)
                sensitivity = np.fmax(sensitivity, change)
                limit = allowed + 2 * (sensitivity + _typical_change(sensitivity[compared]))
                # Where a perturbation takes the result out of range, an overflow is acceptable.
                wrong &= ~(error <= limit) & (np.abs(expected) + limit < largest)
                if not wrong.any():
                    break
            largest_value = max([np.abs(expected[compared]).max(), *tolerance.floors[index:][:1]])
            if sensitivity.max() > _JUMP * largest_value:
                self.outputs_at_a_jump.add(index)
        if wrong.any() and self._forward and self._op.is_own_reference:
            rounded = RoundedForward(self._forward, self._op, self._call, index, expected, dtype)
            wrong = rounded.unexplained(actual, wrong)
        if wrong.any() and wrong.mean() <= tolerance.outliers:
            wrong &= ~np.isfinite(actual)
        if wrong.any() and tolerance.order and self._differs_by_ties(index, actual, allowed):
            wrong = np.zeros(expected.shape, bool)
        if tolerance.checks_masks:
            wrong = wrong | self._missing_masks(index, actual, expected)
        return wrong | self._special.wrong_non_finite(index, actual, expected)

    def _missing_masks(self, index: int, actual: Array, expected: Array) -> Array:
        """Mark the unmasked elements, unless rounding or a tie decides what the reference masks."""
        is_inf = np.isinf(expected)
        # A kernel may mask with a large finite number.
        missing = is_inf & ~((actual * np.sign(expected)).real >= -error_models.MAX_MASK_FILL)
        others = self._perturbed_output(index)
        if missing.any() and any((np.isinf(other) != is_inf).any() for other in others):
            return np.zeros(expected.shape, bool)
        return np.asarray(missing)

    def _differs_by_ties(self, index: int, actual: Array, allowed: Array) -> bool:
        """Return whether a gradient is a permutation of the expected one, and ties explain that."""
        expected = np.asarray(self.expected[index])

        def is_permuted(other: Array) -> bool:
            gaps = np.abs(np.sort(other, axis=None) - np.sort(expected, axis=None))
            has_same_values = (gaps <= allowed.max()).all()
            return bool(has_same_values and (np.abs(other - expected) > allowed).any())

        if not is_permuted(actual):
            return False
        # A float argument stays as it is, since it may set the weights of the tied elements.
        tensors = [slot for slot in self._perturbable_slots() if slot in self._call.tensors]
        outputs = (each[index] for each in self._expected_for(self._perturbed_calls(tensors)))
        perturbed = (x for x in outputs if x is not None and x.shape == expected.shape)
        return self._special.has_unbreakable_ties or any(map(is_permuted, perturbed))

    # The reference's outputs for nearby inputs

    def _perturbed_output(self, index: int) -> Iterator[Array]:
        shape = np.asarray(self.expected[index]).shape
        for outputs in self._perturbed():
            if (output := outputs[index]) is not None and output.shape == shape:
                yield output

    def _perturbed(self) -> Iterator[ExpectedOutputs]:
        """Yield the outputs for perturbed inputs. Each is computed once, when first needed."""
        yield from self._perturbed_so_far
        while (outputs := next(self._more_perturbed, None)) is not None:
            self._perturbed_so_far.append(outputs)
            yield outputs

    def _shifted_pairs(self, index: int) -> Iterator[tuple[Array, Array]]:
        """Yield an output before and after a tiny shift of all the elements of one tensor.

        The shift keeps ties, and is so small that it moves only zeros and integers. So an element
        that it changes depends on an exact comparison, such as ``x > 0``, and not on rounding.
        """
        for slot in self._perturbable_slots():
            x = self._call.leaves[slot]
            if isinstance(x, TensorArg) and not x.values.is_complex():
                step = 1e-20 if x.is_inexact else 1e-3
                # The unshifted output is recomputed: in float64 a sort may order ties differently.
                shifted = ({slot: x.values.double() + h} for h in (-step, 0, step))
                outputs = self._expected_for(map(self._call.with_values, shifted))
                yield from itertools.pairwise(np.asarray(each[index]) for each in outputs)

    def _expected_for(self, calls: Iterable[OpCall]) -> Iterator[ExpectedOutputs]:
        for outputs in map(self._op.expected_or_none, calls):
            if outputs is not None and len(outputs) == len(self.expected):
                yield outputs

    def _kept_in_domain(self, perturbed: OpCall) -> OpCall:
        """Leave exact zeros alone if moving them leaves the domain, as below a probability of 0."""
        call, op = self._call, self._op
        zeros = {slot: call.data[slot] == 0 for slot in call.inexact_slots()}
        if self._tolerance.order or op.is_torchs_own or not any(x.any() for x in zeros.values()):
            return perturbed
        if _count_non_finite(op.expected_or_none(perturbed)) <= _count_non_finite(self.expected):
            return perturbed
        return perturbed.with_values(
            {s: perturbed.data[s].masked_fill(x, 0) for s, x in zeros.items()}
        )

    def _perturbable_slots(self) -> list[int]:
        """Return the floating arguments, and integer tensors too if no tensor is floating."""
        call, dtype = self._call, self._tolerance.dtype
        slots = call.inexact_slots() or [s for s, x in call.data.items() if x.dtype is dtype]
        return slots + [slot for slot, leaf in enumerate(call.leaves) if type(leaf) is float]

    def _perturbed_calls(self, slots: Sequence[int] = ()) -> Iterator[OpCall]:
        call, rtol, slots = self._call, self._tolerance.rtol, slots or self._perturbable_slots()
        if not slots:
            return
        generator = torch.Generator().manual_seed(0)
        rounds = _PERTURBATION_ROUNDS * (3 if self._op.is_torchs_own else 1)
        for number in range(2 * rounds):
            # If no perturbed input was valid, try again without moving whole numbers. They may be
            # labels, or lie on the boundary of the domain.
            if number == rounds and self._perturbed_so_far:
                return
            keeps_whole = number >= rounds
            noise = {slot: _noise(call.leaves[slot], generator, keeps_whole) for slot in slots}
            promotion = self._promotion_rtol / rtol
            # Opposite steps let each of two tied elements win once. Later rounds take shorter
            # ones, since a long step can pass over a pole.
            size = rtol / 3 / 4 ** (number % rounds // _PERTURBATION_ROUNDS)
            for step in (size, -size):
                moved = {s: _perturb(call.leaves[s], step * noise[s], promotion) for s in slots}
                yield call.with_leaves(moved)


def _count_non_finite(outputs: ExpectedOutputs | None) -> int:
    return sum(int((~np.isfinite(x)).sum()) for x in outputs or [] if x is not None)


def _integers_differ(expected: Array, other: Array) -> Array:
    """Mark where two integer outputs differ, ignoring fractions that a perturbation added."""
    if other.dtype.kind != expected.dtype.kind:
        return np.zeros(expected.shape, bool)
    if expected.dtype.kind == "f":
        return np.asarray(np.abs(other - expected) >= 0.5)
    return np.asarray(other != expected)


def _noise(leaf: TensorArg | float, generator: torch.Generator, keeps_whole: bool) -> torch.Tensor:
    """Draw values of either sign, with magnitudes from 0.25 to 1."""
    shape = leaf.values.shape if isinstance(leaf, TensorArg) else ()
    noise = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 1.5 - 0.75
    if keeps_whole and isinstance(leaf, TensorArg):
        noise = noise * (leaf.values != leaf.values.real.double().round())
    return noise + 0.25 * noise.sign()


def _perturb(leaf: TensorArg | float, change: torch.Tensor, promotion: float) -> TensorArg | float:
    """Apply a relative ``change``. For large integers it is multiplied by ``promotion``."""
    if not isinstance(leaf, TensorArg):
        return leaf * (1 + change.item())
    if leaf.is_inexact:
        # At a zero, the step must be large enough to survive an exponential.
        nudge = torch.where(leaf.values == 0, 1e-7 * min(leaf.magnitude or 1, 1), 1e-20)
        relative = change * (0.8 + 0.6j) if leaf.values.is_complex() else change
        return leaf.with_values(to_64_bits(leaf.values) * (1 + relative) + change * nudge)
    values = leaf.values.double()
    if promotion and values.numel() and values.abs().max() > _LARGEST_EXACT_INTEGER:
        return leaf.with_values(values * (1 + change * promotion))
    # Move away from zero, so that a reference that casts to an integer gets the value back.
    return leaf.with_values(values + torch.where(values < 0, -0.01, 0.01) + change * 1e9)


def _typical_change(changes: Array) -> float:
    """Return the typical size of the changes, ignoring a few large ones at discontinuities."""
    finite = changes[np.isfinite(changes)]
    if not finite.size:
        return 0.0
    return min(error_models.root_mean_square(finite), 4 * float(np.median(finite)))


def _is_truncated(actual: Array, expected: Array, dtype: torch.dtype) -> bool:
    """Return whether many different values of a 16-bit output are all rounded towards zero."""
    if dtype.itemsize != 2:
        return False
    info = torch.finfo(dtype)
    normal = (np.abs(expected) > info.tiny) & (np.abs(expected) < info.max)
    actual, expected = actual[normal], expected[normal]
    if len(expected) < 100 or not (np.abs(actual) <= np.abs(expected)).mean() > 0.98:
        return False
    exact, first = np.unique(expected, return_index=True)
    spacing = np.ldexp(info.eps, np.frexp(exact)[1] - 1)
    truncated, nearest = np.trunc(exact / spacing) * spacing, np.rint(exact / spacing) * spacing
    differ = truncated != nearest
    # Values that lie between a few representable ones can all round one way by chance.
    is_spread = len(np.unique(truncated[differ])) >= 40 and differ.mean() <= 0.7
    return bool(is_spread and (actual[first] == truncated).mean() > 0.995)
