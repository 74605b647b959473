"""Running every check on one derived input."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import is_inexact
from devtest.devices.registry import type_of
from devtest.numerics.error_models import (
    KernelTolerance,
    relative_tolerance,
    root_mean_square,
)
from devtest.numerics.finite_difference import FiniteDifferenceCheck
from devtest.opcheck.backward import backward_of, cotangents_for
from devtest.opcheck.call import Call
from devtest.opcheck.findings import Check, Ledger, Report, Symptom
from devtest.opcheck.inputs.basis import Basis
from devtest.opcheck.inputs.layouts import lay_out
from devtest.opcheck.inputs.recipe import POSITIVE, Recipe
from devtest.opcheck.operator import Invalid, OpUnderTest, Truth, as_array
from devtest.opcheck.oracle import error_classification
from devtest.opcheck.trial import Crash, Trial
from devtest.opinfo.calls import summarize
from devtest.opinfo.dtype_support import is_missing_kernel_error

_DERIVATIVES = {1: Check.GRADIENT, 2: Check.SECOND_GRADIENT}
_SMALL_ENOUGH_TO_WATCH = 2**16
_LONGEST_WATCHED = 300
_WORK_OF_A_CALL = 4000
_CALLS_OF_A_DERIVATIVE = 6


@dataclasses.dataclass(frozen=True)
class Examiner:
    ledger: Ledger
    slack: float
    _gradient_scales: dict[object, dict[int, float]] = dataclasses.field(default_factory=dict)
    """By sample, order and slot: the magnitude of the first gradient seen, the sample's own."""
    _least_scales: dict[object, dict[int, float]] = dataclasses.field(default_factory=dict)

    def aside(self) -> "Examiner":
        """Return an examiner that knows what this one does, and whose work is not reported."""
        return dataclasses.replace(self, ledger=Ledger(Report(""), self.ledger.muted))

    def examine(self, recipe: Recipe, call: Call | None = None) -> Symptom | None:
        """Return the first fault that the input shows, or raise ``Invalid`` if it was not run."""
        basis, subject, order = recipe.basis, recipe.basis.subject, 0
        call = call or recipe.build()
        if recipe.families and not subject.in_domain(call):
            raise Invalid("valid() says no")
        floors = floors_for(call, basis.call, basis.scales, of_gradients=False)
        precision = _tolerance(call, basis.dtype, floors, self.slack)
        precision = precision.for_short_dims() if recipe.is_tiny else precision
        precision = dataclasses.replace(
            precision,
            only_integers=recipe.has_huge_integer,
            checks_zero_signs=not (recipe.sizes or recipe.scalars or recipe.rank),
        )
        try:
            trial = Trial(subject, call, precision, self.ledger, not recipe.families)
            work = _WORK_OF_A_CALL + call.count_elements() + sum(y.numel() for y in trial.outputs)
            self.ledger.work += work * _CALLS_OF_A_DERIVATIVE**recipe.order
            if symptom := trial.judge_values() or _wrong_kind(recipe, call, trial.outputs):
                return symptom
            if not (recipe.families or recipe.order) and (symptom := trial.judge_by_cpu()):
                return symptom
            if order := recipe.order:
                if recipe.families and _overflowed(trial):
                    return None
                if order == 1 and not recipe.cotangent:
                    symptom = trial.judge_in_training(recipe.wanted or basis.differentiable)
                symptom = symptom or self._examine_derivative(recipe, call, trial.outputs)
                return symptom and symptom._replace(order=order)
            return trial.judge_memory(not recipe.mixed, recipe.seed) if _can_watch(call) else None
        except Crash as crash:
            return self._blame(recipe, call, crash, order)

    def _examine_derivative(
        self, recipe: Recipe, call: Call, outputs: Sequence[torch.Tensor]
    ) -> Symptom | None:
        basis, subject, order = recipe.basis, recipe.basis.subject, recipe.order
        wanted = list(recipe.wanted or basis.differentiable)
        generator = torch.Generator().manual_seed(recipe.seed)
        is_a_staircase = _narrows(call, outputs) or basis.narrows_when_widened
        if order == 2:  # The second derivative is the first derivative of the backward pass.
            slots = len(call.leaves)
            subject, call = backward_of(subject, call, wanted, cotangents_for(outputs, generator))
            outputs = [call.leaves[slot].values.to(call.leaves[slot].device) for slot in wanted]
            wanted += range(slots, len(call.leaves))
        backward, extended = backward_of(subject, call, wanted, cotangents_for(outputs, generator))
        seeds = range(len(call.leaves), len(extended.leaves))
        if recipe.cotangent == POSITIVE:
            values = {slot: extended.leaves[slot].values for slot in seeds}
            extended = extended.with_values(
                {slot: x.abs().to(x.dtype) for slot, x in values.items()}
            )
        elif recipe.cotangent:
            extended = lay_out(extended, recipe.cotangent, seeds)

        scales = self._gradient_scales.setdefault((basis, order), {})
        least = self._least_scales.get((basis, order))
        if least is None:
            least = self._least_scales[basis, order] = _least_scales(basis, subject, call, order)
        usual = [max(scales.get(slot, 0), least.get(slot, 0)) for slot in wanted]
        floors = floors_for(call, basis.call, usual, of_gradients=True)
        if recipe.cotangent == POSITIVE:  # The rounding of a saved mean then does not average out.
            floors = [x * pile_up(call, basis.call, s) for s, x in zip(wanted, floors, strict=True)]
        precision = _tolerance(extended, basis.dtype, floors, self.slack)
        precision = precision.for_gradients(order, recipe.values is not None or recipe.is_tiny)
        names = [f"The gradient of {call.names[slot]}" for slot in wanted]
        trial = Trial(backward, extended, precision, self.ledger, True, _DERIVATIVES[order], names)
        for slot, gradient in zip(wanted, trial.truth, strict=True):
            scales.setdefault(slot, root_mean_square(np.asarray(gradient)))
        symptom = trial.judge_values()
        if not symptom and order == 1 and _can_watch(call):
            symptom = trial.judge_memory(with_fake=True, poison=recipe.seed)
        if symptom or recipe.layout or recipe.cotangent or is_a_staircase:
            return symptom
        ignored = basis.side_outputs if order == 1 else ()
        return self._wrong_slope(subject, call, wanted, trial, outputs, order, ignored)

    def _wrong_slope(
        self,
        subject: OpUnderTest,
        call: Call,
        wanted: Sequence[int],
        trial: Trial,
        outputs: Sequence[torch.Tensor],
        order: int,
        ignored: Sequence[int],
    ) -> Symptom | None:
        """This dtype's gradient has been held to the widest one's. Hold that to the truth."""
        gradients = {slot: x for slot, x in zip(wanted, trial.truth, strict=True) if x is not None}
        if subject.is_random:  # torch takes the gradient of many a draw to be zero.
            gradients = {slot: x for slot, x in gradients.items() if x.any()}
        if not gradients:
            return None
        floating = [index for index, output in enumerate(outputs) if is_inexact(output.dtype)]
        seeds = (as_array(x.values) for x in trial.call.leaves[len(call.leaves) :])
        cotangents = {i: x for i, x in zip(floating, seeds, strict=True) if i not in ignored}
        unit = max(relative_tolerance(subject.widest, call.longest()), 2e-5) * self.slack
        floors = dict(zip(wanted, trial.precision.floors, strict=True))

        def reference(moved: Mapping[int, Array]) -> Truth:
            tensors = {slot: torch.from_numpy(x) for slot, x in moved.items()}
            try:
                return subject.truth(call.with_values(tensors))
            except Invalid:
                return []

        points = {slot: as_array(call.leaves[slot].values) for slot in gradients}
        slopes = FiniteDifferenceCheck(
            reference, call.names, points, gradients, cotangents, unit, floors
        )
        text = slopes.find_mismatch()
        self.ledger.count(_DERIVATIVES[order], slopes.was_conclusive)
        return Symptom(_DERIVATIVES[order], text) if text else None

    def _blame(self, recipe: Recipe, call: Call, crash: Crash, order: int) -> Symptom | None:
        """Return the crash as a fault, unless the operator was free to decline this input."""
        text = summarize(crash.error)
        if _must_have_worked(recipe, call, crash, order):
            where = ("It", "Its backward", "Its second backward")[order]
            return Symptom(Check.CRASHES, f"{where} raises {text}", order)
        if crash.is_valid:
            self._note_refusal(recipe, order, f"it refuses {recipe}: {text}")
        raise Invalid(text)

    def _note_refusal(self, recipe: Recipe, order: int, why: str) -> None:
        """Note it once for each kind of change, and not again for each mixture that has it."""
        if order == 2 or (order and not recipe.families):
            self.ledger.leave_out(_DERIVATIVES[order], why)
            return
        prefix = "the backward of some inputs" if order else "some inputs"
        topics = [f"{prefix} with other {family}" for family in sorted(recipe.families)]
        if not any(topic in self.ledger.report.not_checked for topic in topics):
            self.ledger.leave_out(topics[0] if len(topics) == 1 else prefix, why)


def _least_scales(basis: Basis, subject: OpUnderTest, call: Call, order: int) -> dict[int, float]:
    """Return the magnitudes, by slot, at which gradients round even where they all but vanish.

    An elementwise one, such as ``1 - y * y``, works from a rounded output. A second derivative
    works from the first, which ``subject`` then gives.
    """
    alike = {y.shape: scale for y, scale in zip(basis.outputs, basis.scales, strict=True)}
    scales = {slot: alike.get(x.values.shape, 0.0) for slot, x in basis.call.operands()}
    if order == 2:
        first = [root_mean_square(np.asarray(x)) for x in subject.truth(call)]
        scales = dict.fromkeys(call.inexact_slots(), max(*scales.values(), *first))
    return {
        slot: min(scale / max(root_mean_square(as_array(call.leaves[slot].values)), 1), 1)
        for slot, scale in scales.items()
    }


def _wrong_kind(recipe: Recipe, call: Call, outputs: Sequence[torch.Tensor]) -> Symptom | None:
    """Object to a dtype that the sample did not give, or that a factory was not asked for."""
    if recipe.basis.subject.is_factory:
        asked = dict(zip(call.names, call.leaves, strict=True))
        dtype, device = asked.get("dtype"), asked.get("device")
        for y in outputs:
            if dtype not in (None, y.dtype) or (device and type_of(device) != y.device.type):
                return Symptom(Check.VALUES, f"It gives {y.dtype} on {y.device}.")
    usual = recipe.basis.outputs
    if recipe.mixed or recipe.scalars or recipe.rank or len(outputs) != len(usual):
        return None
    for index, (output, other) in enumerate(zip(outputs, usual, strict=True)):
        if output.dtype is not other.dtype:
            text = f"Output {index} is {output.dtype} here, but {other.dtype} on the sample."
            return Symptom(Check.VALUES, text)
    return None


def _must_have_worked(recipe: Recipe, call: Call, crash: Crash, order: int) -> bool:
    basis, error = recipe.basis, crash.error
    if error_classification.is_out_of_memory(error):
        return False
    if not recipe.families and not order:
        return True
    if basis.subject.runs_on_cpu and call.on_cpu() and not (order or recipe.mixed):
        return not is_missing_kernel_error(error)  # The CPU has taken this very input.
    if not crash.is_valid and (recipe.scalars or recipe.rank or recipe.values or basis.has_referee):
        return False
    if error_classification.is_surely_a_crash(error):
        return not _has_an_empty_row(call) or not isinstance(error, ZeroDivisionError)
    if not crash.is_valid or order == 2 or error_classification.is_refusal(error):
        return False
    # A loud error is a fair answer to what the samples gave no sign of.
    if recipe.layout or recipe.cotangent or recipe.mixed or _has_an_empty_row(call):
        return False
    has_promise = basis.subject.valid is not None
    if recipe.rank and basis.rank + recipe.rank not in basis.ranks and not has_promise:
        return False
    return has_promise or all(
        basis.is_dim(slot) or type(n) is bool for slot, n in recipe.scalars.items()
    )


def _has_an_empty_row(call: Call) -> bool:
    """Much honest code divides by the length of a row, or infers a size from it."""
    return any(x.values.dim() > 1 and not x.values.shape[-1] for _, x in call.operands())


def _overflowed(trial: Trial) -> bool:
    """A backward pass may work from the outputs, which rightly hold only an infinity."""
    pairs = zip(trial.outputs, trial.truth, strict=False)
    return any(x is not None and np.isinf(as_array(y)).sum() > np.isinf(x).sum() for y, x in pairs)


def _narrows(call: Call, outputs: Sequence[torch.Tensor]) -> bool:
    """A cast to a short float is a staircase, whose finite differences say nothing."""
    least = min([4, *(call.leaves[slot].values.itemsize for slot in call.inexact_slots())])
    return any(is_inexact(y.dtype) and y.itemsize < least for y in outputs)


def _can_watch(call: Call) -> bool:
    """Watching costs time for each operator inside a kernel that is written in Python."""
    return call.count_elements() <= _SMALL_ENOUGH_TO_WATCH and call.longest() <= _LONGEST_WATCHED


def _tolerance(
    call: Call, dtype: torch.dtype, floors: Sequence[float], slack: float
) -> KernelTolerance:
    dtypes = [x.values.dtype for _, x in call.operands()]
    return KernelTolerance.for_inputs(dtype, dtypes, call.longest(), floors, slack)


def floors_for(
    call: Call, sample: Call, scales: Sequence[float], of_gradients: bool
) -> list[float]:
    """Scale the magnitudes of a sample's outputs into floors for a call derived from it.

    Good formulas such as ``1 + erf(x)`` have an error that does not shrink with their result, so it
    need shrink only slowly with the inputs. A gradient's error also grows with them.
    """
    ratios = [
        _magnitude(call, slot) / before
        for slot in sample.inexact_slots()
        if (before := _magnitude(sample, slot))
    ]
    factor = math.sqrt(min([1.0, *filter(None, ratios)]))
    if of_gradients:
        factor *= math.prod(max(ratio, 1) for ratio in ratios)
    else:  # A softmax's outputs shrink with its length.
        factor *= min(1, 4 * sample.longest() / max(call.longest(), 1))
    return [scale * factor for scale in scales]


def pile_up(call: Call, sample: Call, slot: int) -> float:
    """Return how many times more terms the gradient of ``slot`` adds up than in the sample."""

    def terms(each: Call) -> float:
        most = max(x.values.numel() for _, x in each.operands())
        return max(most, 1) / max(int(each.leaves[slot].values.numel()), 1)

    return max(terms(call) / terms(sample), 1)


def _magnitude(call: Call, slot: int) -> float:
    values = call.leaves[slot].values
    sizes = (values.to(torch.complex128).abs() if values.is_complex() else values.double()).numpy()
    return root_mean_square(sizes)
