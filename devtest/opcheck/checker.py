"""Running all the checks on one derived input: the forward pass, its derivatives, and crashes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch

from devtest._base.simulation_errors import NeedsRealGpu
from devtest.errors import UsageError
from devtest.numerics.error_models import root_mean_square
from devtest.opcheck import crashes, omissions, work
from devtest.opcheck.backward import ForwardPass
from devtest.opcheck.call import OpCall
from devtest.opcheck.checks import CHECKS
from devtest.opcheck.checks.interface import CallResult, OpCrash
from devtest.opcheck.findings import (
    VALUE_CHECKS,
    CheckFailure,
    OpReportBuilder,
    Report,
)
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import DerivedInput, LayoutChange, Variation
from devtest.opcheck.operator import InvalidInput
from devtest.opcheck.oracle import tolerance_for
from devtest.opcheck.reference import as_array
from devtest.opcheck.rounded_forward import follows_rounded_tie
from devtest.opinfo.calls import summarize_error
from devtest.sim.triton.workload import LaunchTooLarge, workload
from devtest.tensors.edge_cases import EXPANSIONS, FOR_WIDE_DTYPES

_CALLS_PER_DERIVATIVE = 4
_TRITON_NEEDS_GPU = "cannot be accessed from Triton"
_EVIDENCE = (VALUE_CHECKS[0], "distribution", "second call")
"""The checks that compare the values of a forward pass."""

_ScalesBySlot = dict[tuple[BaseSample, int], dict[int, float]]
"""For a sample and the order of a derivative, a magnitude for the gradient of each slot."""


@dataclasses.dataclass(frozen=True)
class InputChecker:
    """Checks inputs one at a time, and counts what it has checked in ``builder``."""

    builder: OpReportBuilder
    slack: float
    checks_forward: bool = True
    """Whether a forward pass gets every check, and not only those that its derivatives rely on."""
    requires_second_derivative: bool = False
    _gradient_scales: _ScalesBySlot = dataclasses.field(default_factory=dict)
    """The magnitudes of the first gradients that were checked, usually on the unchanged sample."""
    _minimum_scales: _ScalesBySlot = dataclasses.field(default_factory=dict)

    def unreported(self) -> "InputChecker":
        """Return a checker with the same state, whose work does not appear in the report."""
        return dataclasses.replace(
            self, builder=OpReportBuilder(Report(""), disabled=self.builder.disabled)
        )

    def check(self, derived: DerivedInput, call: OpCall | None = None) -> CheckFailure | None:
        """Return the first failure on an input, or raise ``InvalidInput`` if it could not be run.

        ``call`` is used in place of ``derived.build()``, if it is given.
        """
        call = call or derived.build()
        if derived.variations and not derived.sample.op.in_domain(call):
            raise InvalidInput("it is outside the operator's domain")
        self._charge_for_scalars(derived, call)
        order, interpreted = 0, workload.total
        try:
            result = self._run_forward(derived, call)
            self._run_checks(result)
            if derived.order and derived.grad_slots and _is_differentiable(result):
                order = derived.order
                self._check_derivative(result)
        except CheckFailure as failure:
            return dataclasses.replace(failure, order=max(order, failure.order))
        except OpCrash as crash:
            return self._report_crash(crash, order)
        except InvalidInput as error:
            if not order:
                raise
            if error.__cause__:  # Otherwise the cotangent cannot have that layout.
                omissions.note_refusal(
                    self.builder, derived, order, f"its reference fails on {derived}: {error}"
                )
        finally:
            self.builder.work += work.PER_INTERPRETED_ACCESS * (workload.total - interpreted)
        return None

    def _charge_for_scalars(self, derived: DerivedInput, call: OpCall) -> None:
        """Count the work that changed numbers add, and raise ``InvalidInput`` if it is too much.

        It cannot be predicted: resampling from 16001 Hz needs a far larger filter than from 16000.
        """
        sample = derived.sample
        slots = [slot for slot, n in derived.scalars.items() if type(n) in (int, float)]
        if sample.op.is_torchs_own or all(map(sample.is_dim, slots)):
            return
        growth = call.count_elements() / max(sample.call.count_elements(), 1)
        cost = work.measure_within_limit(
            sample.op, call, not sample.interpreted_work, sample.cost, growth
        )
        if cost is None:
            omissions.note_expensive_scalars(self.builder, derived, slots)
            raise InvalidInput("it is too expensive")
        added = max(cost.work - sample.cost.work * max(growth, 1), 0)
        self.builder.work += int(added) * _CALLS_PER_DERIVATIVE**derived.order

    def _run_checks(self, result: CallResult) -> None:
        """Run the checks of one pass, and count each name once if the pass was judged under it."""
        derived, judged = result.derived, set()
        # The forward pass of a sample has had its own turn, before any derivative.
        is_repeated = derived.order and (result.is_sample or derived.changes_cotangent)
        if not result.order and (is_repeated or not self.checks_forward):
            result.guarded_rerun = None
        for check in CHECKS:
            if result.order in check.orders and check.applies(result):
                judged.add(check.run(result))
        self.builder.report.checked.update(sorted(filter(None, judged)))
        if not result.order and not judged.isdisjoint(_EVIDENCE):
            self.builder.judged |= {derived.sample.dtype, *derived.variations}

    def _run_forward(self, derived: DerivedInput, call: OpCall) -> CallResult:
        sample = derived.sample
        floors = _error_floors(call, sample.call, sample.output_scales, of_gradients=False)
        if sample.op.is_own_reference and derived.values and derived.values.is_badly_scaled:
            floors = list(sample.output_scales)  # Nothing says that tiny results need all digits.
        saturates = bool(derived.values and derived.values.is_large)
        tolerance = dataclasses.replace(
            tolerance_for(call, sample.dtype, floors, self.slack),
            only_integers=derived.has_huge_integer,
            only_floats=_has_uncertain_integers(derived),
            saturates=saturates,
            checks_masks=not saturates and sample.masks_with_infinity,
            # At other sizes, arithmetic can be mistaken for a copy, such as a sum of one element.
            checks_zero_signs=not (derived.sizes or derived.scalars or derived.rank_change)
            and sample.only_selects,
        )
        if derived.has_short_dim:
            tolerance = tolerance.for_short_dims()
        result = CallResult(derived, sample.op, call, tolerance, self.builder)
        elements = call.count_elements() + sum(y.numel() for y in result.outputs)
        fixed = sample.work_per_call if derived.variations else work.PER_CALL
        self.builder.work += (fixed + elements) * _CALLS_PER_DERIVATIVE**derived.order
        return result

    # Derivatives

    def _check_derivative(self, result: CallResult) -> None:
        derived, call = result.derived, result.call
        op = derived.sample.op_for_gradients
        if result.is_random:  # With a fixed seed, the gradient must fit the draws of the forward.
            op = op.replace(reference=None, is_random=True, widest=derived.sample.dtype)
            op = op.replace(widest_for_gradients=None)
        slots, ignored = derived.grad_slots, derived.sample.untracked_outputs
        forward = ForwardPass(op, call, slots, result.run.outputs, ignored)
        forward = forward._replace(is_differentiable=derived.order == 1)
        if derived.order == 2:  # The second derivative is the gradient of the backward pass.
            if not (op.torch_reference or op.is_torchs_own) and follows_rounded_tie(forward):
                reason = "rounding makes a tie there, so float64 selects other elements"
                self.builder.note_unchecked("the second derivative of some inputs", reason)
                return
            gradients = [call.data[slot].to(call.tensors[slot].device) for slot in slots]
            slots += tuple(forward.cotangent_slots.values())
            forward = ForwardPass(*forward.backward(), slots, gradients)
        self._run_checks(self._run_backward(derived, forward))

    def _run_backward(self, derived: DerivedInput, forward: ForwardPass) -> CallResult:
        sample, order, call, slots = derived.sample, derived.order, forward.call, forward.grad_slots
        backward_op, backward_call = forward.backward()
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
        repeats_values = derived.layout is not None and derived.layout.name in EXPANSIONS
        is_degenerate = derived.values is not None or derived.has_short_dim or repeats_values
        tolerance = tolerance_for(backward_call, sample.dtype, floors, self.slack)
        tolerance = tolerance.for_gradients(order, is_degenerate)

        result = CallResult(derived, backward_op, backward_call, tolerance, self.builder, forward)
        for slot, gradient in zip(slots, result.oracle.expected, strict=True):
            seen.setdefault(slot, root_mean_square(np.asarray(gradient)))
        return result

    # Crashes

    def _report_crash(self, crash: OpCrash, order: int) -> CheckFailure | None:
        """Return the crash as a failure. If the forward pass refuses, raise ``InvalidInput``."""
        derived, error = crash.result.derived, crash.error
        text = summarize_error(error)
        if isinstance(error, LaunchTooLarge):
            raise InvalidInput(text)
        if _TRITON_NEEDS_GPU in text and not (derived.variations or crash.result.call.on_cpu()):
            raise UsageError(
                f"{derived.sample.op.name} launches a Triton kernel, and its samples are on the "
                'CPU. Pass device="cuda" to check_op, or set TRITON_INTERPRET=1.'
            ) from error
        if isinstance(error, NeedsRealGpu):
            if not (derived.variations or order or self.builder.report.findings):
                raise error  # This skips the test, so it must not hide a finding.
        elif crashes.is_bug(crash, order, self.requires_second_derivative):
            op = derived.sample.op
            was_accepted = op.valid is not None and not op.is_torchs_own
            if was_accepted and not derived.variations:  # A sample runs whatever `valid` says.
                was_accepted = op.in_domain(derived.sample.call)
            return crashes.crash_failure(error, order, was_accepted)
        if crash.is_valid:
            omissions.note_refusal(self.builder, derived, order, f"it refuses {derived}: {text}")
        if order:
            return None
        raise InvalidInput(text)


def _has_uncertain_integers(derived: DerivedInput) -> bool:
    """Return whether nothing says which values may be cast to an integer, or which are tied."""
    op, values = derived.sample.op, derived.values
    if op.is_own_reference and derived.sample.dtype is torch.float16 and not op.is_torchs_own:
        largest = torch.finfo(torch.float16).max  # It may compute with the int in that dtype.
        if any(type(n) is int and abs(n) > largest for n in derived.scalars.values()):
            return True
    if values is None or op.torch_reference:
        return False
    return op.is_own_reference or (values.name in FOR_WIDE_DTYPES and not op.is_torchs_own)


def _is_differentiable(result: CallResult) -> bool:
    """Return whether the backward pass of this forward pass can be judged."""
    derived = result.derived
    if result.is_random:  # Another dtype or layout would draw other numbers.
        is_plain = (
            derived.sample.dtype.itemsize >= 4 and Variation.LAYOUTS not in derived.variations
        )
        return is_plain and derived.order == 1
    # If an output has overflowed, a backward pass that uses it cannot be right.
    pairs = zip(result.outputs, result.oracle.expected, strict=False)
    return result.is_sample or not any(
        x is not None and np.isinf(as_array(y)).sum() > np.isinf(x).sum() for y, x in pairs
    )


# Error floors: the magnitudes below which an output's allowed error is absolute and not relative


def _error_floors(
    call: OpCall, sample: OpCall, scales: Sequence[float], of_gradients: bool
) -> list[float]:
    """Scale the magnitudes of a sample's outputs into floors for a call that is derived from it.

    The error of a good formula such as ``1 + erf(x)`` does not shrink with its result, so a floor
    shrinks only slowly with the inputs. The floor of a gradient also grows with them.
    """
    ratios = [
        call.tensors[slot].magnitude / before
        for slot in sample.inexact_slots()
        if (before := sample.tensors[slot].magnitude)
    ]
    factor = math.sqrt(min([1.0, *filter(None, ratios)]))
    if of_gradients:
        factor *= math.prod(max(ratio, 1) for ratio in ratios)
    else:  # The outputs of a softmax shrink with its length.
        factor *= min(1, 4 * sample.longest_dim() / max(call.longest_dim(), 1))
    return [scale * factor for scale in scales]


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
        slot: min(scale / max(forward.call.tensors[slot].magnitude, 1), 1)
        for slot, scale in scales.items()
    }
