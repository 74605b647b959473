"""Running all the checks on one derived input: the forward pass, its derivatives, and crashes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from devtest._base.simulation_errors import NeedsRealGpu
from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.numerics.finite_difference import FiniteDifferenceCheck
from devtest.opcheck import error_classification
from devtest.opcheck.call import OpCall, to_64_bits
from devtest.opcheck.checks import single_call
from devtest.opcheck.checks.single_call import CallResult, OpCrash
from devtest.opcheck.findings import PASS_NAMES, CheckFailure, CheckKind, OpReportBuilder, Report
from devtest.opcheck.inputs.derived import BaseSample, DerivedInput, LayoutChange
from devtest.opcheck.operator import ExpectedOutputs, ForwardPass, InvalidInput, as_array
from devtest.opcheck.oracle import tolerance_for
from devtest.opinfo.calls import summarize_error
from devtest.opinfo.dtype_support import is_missing_kernel_error

_WORK_PER_CALL = 4000
"""The fixed cost of a call, in the unit of ``OpReportBuilder.work``: elements."""
_CALLS_PER_DERIVATIVE = 6

_ScalesBySlot = dict[tuple[BaseSample, int], dict[int, float]]
"""For a sample and the order of a derivative, a magnitude for the gradient of each slot."""


@dataclasses.dataclass(frozen=True)
class InputChecker:
    """Checks inputs one at a time, and counts what it has checked in ``builder``."""

    builder: OpReportBuilder
    slack: float
    _gradient_scales: _ScalesBySlot = dataclasses.field(default_factory=dict)
    """The magnitudes of the first gradients that were checked, usually on the unchanged sample."""
    _minimum_scales: _ScalesBySlot = dataclasses.field(default_factory=dict)

    def unreported(self) -> "InputChecker":
        """Return a checker with the same state, whose work does not appear in the report."""
        return dataclasses.replace(self, builder=OpReportBuilder(Report(""), self.builder.disabled))

    def check(self, derived: DerivedInput, call: OpCall | None = None) -> CheckFailure | None:
        """Return the first failure on an input, or raise ``InvalidInput`` if it could not be run.

        ``call`` is used in place of ``derived.build()``, if it is given.
        """
        call = call or derived.build()
        if derived.variations and not derived.sample.op.in_domain(call):
            raise InvalidInput("it is outside the operator's domain")
        order = 0
        try:
            result = self._run_forward(derived, call)
            for check in single_call.FORWARD_CHECKS:
                check(result)
            if not derived.order and single_call.can_guard(call):
                single_call.check_guarded_rerun(result)
            if derived.order and not (derived.variations and _has_overflowed(result)):
                order = derived.order
                self._check_derivative(result)
        except CheckFailure as failure:
            return CheckFailure(failure.check, failure.text, order)
        except OpCrash as crash:
            return self._report_crash(derived, call, crash, order)
        return None

    def _run_forward(self, derived: DerivedInput, call: OpCall) -> CallResult:
        sample = derived.sample
        floors = _error_floors(call, sample.call, sample.output_scales, of_gradients=False)
        tolerance = dataclasses.replace(
            tolerance_for(call, sample.dtype, floors, self.slack),
            only_integers=derived.has_huge_integer,
            # At other sizes, arithmetic can be mistaken for a copy, such as a sum of one element.
            checks_zero_signs=not (derived.sizes or derived.scalars or derived.rank_change),
        )
        if derived.has_short_dim:
            tolerance = tolerance.for_short_dims()
        result = CallResult(derived, sample.op, call, tolerance, self.builder)
        work = _WORK_PER_CALL + call.count_elements() + sum(y.numel() for y in result.outputs)
        self.builder.work += work * _CALLS_PER_DERIVATIVE**derived.order
        return result

    # Derivatives

    def _check_derivative(self, result: CallResult) -> None:
        """Compare a gradient with its value in the widest dtype, and with finite differences."""
        derived, call, slots = result.derived, result.call, result.derived.grad_slots
        if derived.order == 1 and not derived.changes_cotangent:
            single_call.check_with_requires_grad(result)
        forward = ForwardPass(result.op, call, slots, result.run.outputs)
        generator = torch.Generator().manual_seed(derived.seed)
        # A cast to a low precision is a step function, so its finite differences are meaningless.
        has_steps = _lowers_precision(forward) or derived.sample.casts_to_low_precision
        if derived.order == 2:  # The second derivative is the gradient of the backward pass.
            gradients = [call.data[slot].to(call.tensors[slot].device) for slot in slots]
            slots += tuple(forward.cotangent_slots.values())
            forward = ForwardPass(*forward.backward(generator), slots, gradients)
        backward = self._run_backward(derived, forward, generator)
        for check in single_call.BACKWARD_CHECKS:
            check(backward)
        if derived.order == 1 and single_call.can_guard(call):
            single_call.check_guarded_rerun(backward)
        if not (derived.layout or derived.changes_cotangent or has_steps):
            self._check_finite_differences(forward, backward)

    def _run_backward(
        self, derived: DerivedInput, forward: ForwardPass, generator: torch.Generator
    ) -> CallResult:
        sample, order, call, slots = derived.sample, derived.order, forward.call, forward.grad_slots
        backward_op, backward_call = forward.backward(generator)
        cotangents = {slot: backward_call.data[slot] for slot in forward.cotangent_slots.values()}
        if derived.positive_cotangent:
            positive = {slot: x.abs().to(x.dtype) for slot, x in cotangents.items()}
            backward_call = backward_call.with_values(positive)
        elif derived.cotangent_layout:
            layout = LayoutChange(derived.cotangent_layout, tuple(cotangents))
            backward_call = layout.apply(backward_call)

        seen = self._gradient_scales.setdefault((sample, order), {})
        if (sample, order) not in self._minimum_scales:
            self._minimum_scales[sample, order] = _minimum_gradient_scales(sample, forward, order)
        minimum = self._minimum_scales[sample, order]
        scales = [max(seen.get(slot, 0), minimum.get(slot, 0)) for slot in slots]
        floors = _error_floors(call, sample.call, scales, of_gradients=True)
        # With cotangents of one sign, the rounding error of a saved mean adds up over all terms.
        if derived.positive_cotangent:
            growth = (_growth_in_terms(call, sample.call, slot) for slot in slots)
            floors = [floor * factor for floor, factor in zip(floors, growth, strict=True)]
        is_degenerate = derived.values is not None or derived.has_short_dim
        tolerance = tolerance_for(backward_call, sample.dtype, floors, self.slack)
        tolerance = tolerance.for_gradients(order, is_degenerate)

        names = [f"The gradient of {call.names[slot]}" for slot in slots]
        result = CallResult(derived, backward_op, backward_call, tolerance, self.builder, names)
        for slot, gradient in zip(slots, result.oracle.expected, strict=True):
            seen.setdefault(slot, root_mean_square(np.asarray(gradient)))
        return result

    def _check_finite_differences(self, forward: ForwardPass, backward: CallResult) -> None:
        derived, op, call, slots = backward.derived, forward.op, forward.call, forward.grad_slots
        pairs = zip(slots, backward.oracle.expected, strict=True)
        gradients = {slot: x for slot, x in pairs if x is not None}
        if op.is_random:  # torch defines the gradient of many random draws to be zero.
            gradients = {slot: x for slot, x in gradients.items() if x.any()}
        if not gradients:
            return
        ignored = derived.sample.undifferentiated_outputs if derived.order == 1 else []
        cotangents = {
            index: as_array(backward.call.data[slot])
            for index, slot in forward.cotangent_slots.items()
            if index not in ignored
        }

        def reference(moved: Mapping[int, Array]) -> ExpectedOutputs:
            tensors = {slot: torch.from_numpy(x) for slot, x in moved.items()}
            return op.expected_or_none(call.with_values(tensors)) or []

        points = {slot: as_array(call.data[slot]) for slot in gradients}
        rtol = max(relative_tolerance(op.widest, call.longest_dim()), 2e-5) * self.slack
        floors = dict(zip(slots, backward.tolerance.floors, strict=True))
        differences = FiniteDifferenceCheck(
            reference, call.names, points, gradients, cotangents, rtol, floors
        )
        mismatch, kind = differences.find_mismatch(), CheckKind.for_order(derived.order)
        self.builder.count(kind, differences.was_conclusive)
        if mismatch:
            raise CheckFailure(kind, mismatch)

    # Crashes

    def _report_crash(
        self, derived: DerivedInput, call: OpCall, crash: OpCrash, order: int
    ) -> CheckFailure:
        """Return the crash as a failure, or raise ``InvalidInput`` if it is an allowed refusal."""
        text = summarize_error(crash.error)
        if isinstance(crash.error, NeedsRealGpu):
            if not (derived.variations or order or self.builder.report.findings):
                raise crash.error  # This skips the test, so it must not hide a finding.
        elif _is_bug(derived, call, crash, order):
            return CheckFailure(CheckKind.CRASHES, f"{PASS_NAMES[order]} raises {text}", order)
        if crash.is_valid:
            self._note_refusal(derived, order, f"it refuses {derived}: {text}")
        raise InvalidInput(text)

    def _note_refusal(self, derived: DerivedInput, order: int, why: str) -> None:
        """Note a refusal once for each variation, and not again for combinations with it."""
        if order == 2 or (order and not derived.variations):
            self.builder.note_unchecked(CheckKind.for_order(order), why)
            return
        prefix = "the backward of some inputs" if order else "some inputs"
        topics = [f"{prefix} with other {variation}" for variation in derived.variations]
        if not any(topic in self.builder.report.not_checked for topic in topics):
            self.builder.note_unchecked(topics[0] if len(topics) == 1 else prefix, why)


def _is_bug(derived: DerivedInput, call: OpCall, crash: OpCrash, order: int) -> bool:
    """Return whether the error is a bug, and not an acceptable rejection of the input."""
    sample, op, error = derived.sample, derived.sample.op, crash.error
    if error_classification.is_out_of_memory(error):
        return False
    if not derived.variations and not order:
        return True
    if op.is_verified_on_cpu and call.on_cpu() and not (order or derived.mixed_dtype):
        return not is_missing_kernel_error(error)  # The CPU has accepted the same input.
    may_leave_domain = derived.scalars or derived.rank_change or derived.values
    if not crash.is_valid and (may_leave_domain or op.can_reject_inputs):
        return False
    # Much correct code divides by the length of a row, or infers a size from it.
    has_empty_row = any(len(shape) > 1 and not shape[-1] for shape in call.shapes())
    if error_classification.is_always_a_crash(error):
        return not (has_empty_row and isinstance(error, ZeroDivisionError))
    if not crash.is_valid or order == 2 or error_classification.is_refusal(error):
        return False
    # Any error is acceptable for a kind of input that neither the samples nor `valid` cover.
    if derived.layout or derived.changes_cotangent or derived.mixed_dtype or has_empty_row:
        return False
    if op.valid is not None:
        return True
    if sample.call.rank() + derived.rank_change not in sample.sibling_ranks:
        return False
    return all(sample.is_dim(slot) or type(n) is bool for slot, n in derived.scalars.items())


def _has_overflowed(result: CallResult) -> bool:
    """Return whether an output overflowed, so that a backward pass that uses it cannot be right."""
    pairs = zip(result.outputs, result.oracle.expected, strict=False)
    return any(x is not None and np.isinf(as_array(y)).sum() > np.isinf(x).sum() for y, x in pairs)


def _lowers_precision(forward: ForwardPass) -> bool:
    """Return whether a floating output has fewer than 32 bits, and fewer than every input."""
    itemsize = min([4, *(x.itemsize for x in forward.call.tensor_dtypes() if is_inexact(x))])
    return any(is_inexact(y.dtype) and y.itemsize < itemsize for y in forward.outputs)


# Error floors: the magnitudes below which an output's allowed error is absolute and not relative


def _error_floors(
    call: OpCall, sample: OpCall, scales: Sequence[float], of_gradients: bool
) -> list[float]:
    """Scale the magnitudes of a sample's outputs into floors for a call that is derived from it.

    The error of a good formula such as ``1 + erf(x)`` does not shrink with its result, so a floor
    shrinks only slowly with the inputs. The floor of a gradient also grows with them.
    """
    ratios = [
        _magnitude(call.data[slot]) / before
        for slot in sample.inexact_slots()
        if (before := _magnitude(sample.data[slot]))
    ]
    factor = math.sqrt(min([1.0, *filter(None, ratios)]))
    if of_gradients:
        factor *= math.prod(max(ratio, 1) for ratio in ratios)
    else:  # The outputs of a softmax shrink with its length.
        factor *= min(1, 4 * sample.longest_dim() / max(call.longest_dim(), 1))
    return [scale * factor for scale in scales]


def _magnitude(values: torch.Tensor) -> float:
    return root_mean_square(to_64_bits(values).numpy())


def _growth_in_terms(call: OpCall, sample: OpCall, slot: int) -> float:
    """Return how many times more terms the gradient of ``slot`` sums than in the sample."""

    def terms(each: OpCall) -> float:
        return max(1, *(shape.numel() for shape in each.shapes())) / max(each.data[slot].numel(), 1)

    return max(terms(call) / terms(sample), 1)


def _minimum_gradient_scales(
    sample: BaseSample, forward: ForwardPass, order: int
) -> dict[int, float]:
    """Return, by slot, a magnitude that sets a gradient's error even if the gradient is near zero.

    An elementwise gradient, such as ``1 - y * y``, inherits the rounding error of the output. A
    second derivative inherits that of the first, which ``forward`` returns when ``order`` is 2.
    """
    by_shape = {y.shape: x for y, x in zip(sample.outputs, sample.output_scales, strict=True)}
    scales = {slot: by_shape.get(x.shape, 0.0) for slot, x in sample.call.data.items()}
    if order == 2:
        first = [root_mean_square(np.asarray(x)) for x in forward.op.expected(forward.call)]
        scales = dict.fromkeys(forward.call.inexact_slots(), max(*scales.values(), *first))
    return {
        slot: min(scale / max(root_mean_square(as_array(forward.call.data[slot])), 1), 1)
        for slot, scale in scales.items()
    }
