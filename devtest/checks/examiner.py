"""Running every check on one derived input."""

import copy
import math
from collections.abc import Sequence

import torch

from devtest.checks.backward import backward_of, cotangents_for
from devtest.checks.call import Call
from devtest.checks.derive.layouts import lay_out
from devtest.checks.derive.recipe import Recipe
from devtest.checks.findings import Check, Symptom
from devtest.checks.judge import refusals
from devtest.checks.judge.precision import Precision, floors_for, root_mean_square, unit_of
from devtest.checks.judge.slopes import Slopes
from devtest.checks.subject import Invalid, Subject, as_array
from devtest.checks.trial import Crash, Ledger, Trial
from devtest.compare.tolerance import is_inexact

_DERIVATIVES = {1: Check.GRADIENT, 2: Check.SECOND_GRADIENT}
_SMALL_ENOUGH_TO_WATCH = 2**16
_LONGEST_WATCHED = 300


class Examiner:
    def __init__(self, ledger: Ledger, slack: float) -> None:
        self.ledger, self._slack = ledger, slack
        self._gradient_scales: dict[object, dict[int, float]] = {}

    def aside(self, ledger: Ledger) -> "Examiner":
        """Return an examiner that knows what this one does, and keeps another ledger."""
        other = copy.copy(self)
        other.ledger = ledger
        return other

    def examine(self, recipe: Recipe, call: Call | None = None) -> Symptom | None:
        """Return the first fault that the input shows, or raise ``Invalid`` if it was not run."""
        basis, subject = recipe.basis, recipe.basis.subject
        call = call or recipe.build()
        if recipe.families and not subject.in_domain(call):
            raise Invalid("valid() says no")
        floors = floors_for(call, basis.call, basis.scales, of_gradients=False)
        precision = Precision.of(call, basis.dtype, floors, self._slack)
        trial = Trial(
            subject, call, precision.for_tiny() if recipe.is_tiny else precision, self.ledger
        )
        try:
            symptom = trial.judge_values(
                only_integers=recipe.has_huge_integer, is_sample=not recipe.families
            )
            symptom = symptom or self._changed_dtype(recipe, trial.outputs)
            if not symptom and not recipe.order and _can_watch(call):
                symptom = trial.judge_memory(with_fake=not recipe.mixed, poison=recipe.seed)
        except Crash as crash:
            return self._blame(recipe, call, crash, order=0)
        if symptom or not recipe.order:
            return symptom
        try:
            return self._examine_derivative(recipe, call, trial.outputs)
        except Crash as crash:
            return self._blame(recipe, call, crash, recipe.order)

    def _examine_derivative(
        self, recipe: Recipe, call: Call, outputs: Sequence[torch.Tensor]
    ) -> Symptom | None:
        subject, ledger, order = recipe.basis.subject, self.ledger, recipe.order
        wanted = list(recipe.wanted or ledger.differentiable(recipe.basis))
        generator = torch.Generator().manual_seed(recipe.seed)
        if order == 2:
            # The second derivative is the first derivative of the backward pass.
            cotangents = cotangents_for(outputs, generator)
            subject, call = backward_of(subject, call, wanted, cotangents)
            outputs = [call.leaves[slot].values.to(call.leaves[slot].device) for slot in wanted]
            wanted += range(len(call.leaves) - len(cotangents), len(call.leaves))
        cotangents = cotangents_for(outputs, generator)
        backward, extended = backward_of(subject, call, wanted, cotangents)
        if recipe.cotangent_layout:
            extended = lay_out(
                extended, recipe.cotangent_layout, range(len(call.leaves), len(extended.leaves))
            )

        scales = self._gradient_scales.setdefault((recipe.basis, order), {})
        floors = floors_for(
            call, recipe.basis.call, [scales.get(slot, 0) for slot in wanted], of_gradients=True
        )
        precision = Precision.of(extended, recipe.basis.dtype, floors, self._slack)
        precision = precision.for_gradients(order, recipe.values is not None or recipe.is_tiny)
        names = [f"The gradient of {call.names[slot]}" for slot in wanted]
        trial = Trial(backward, extended, precision, ledger, _DERIVATIVES[order], names)
        symptom = trial.judge_values(is_sample=True)
        for slot, gradient in zip(wanted, trial.truth, strict=False):
            scales.setdefault(slot, root_mean_square(gradient))  # type: ignore[arg-type]
        if not symptom and order == 1 and _can_watch(call):
            symptom = trial.judge_memory(with_fake=True, poison=recipe.seed)
        if not symptom and not recipe.layout and not recipe.cotangent_layout:
            symptom = self._wrong_slope(subject, call, extended, wanted, trial, outputs, order)
        return symptom and symptom._replace(order=order)

    def _wrong_slope(
        self,
        subject: Subject,
        call: Call,
        extended: Call,
        wanted: Sequence[int],
        trial: Trial,
        outputs: Sequence[torch.Tensor],
        order: int,
    ) -> Symptom | None:
        """The gradient in this dtype has been held to the widest one, which is now held to the truth."""
        gradients = {slot: x for slot, x in zip(wanted, trial.truth, strict=True) if x is not None}
        floating = [index for index, output in enumerate(outputs) if is_inexact(output.dtype)]
        seeds = (as_array(x.values) for x in extended.leaves[len(call.leaves) :])
        cotangents = dict(zip(floating, seeds, strict=True))
        unit = max(unit_of(subject.widest, call.longest()), 2e-5) * self._slack
        floors = dict(zip(wanted, trial.precision.floors, strict=True))
        slopes = Slopes(subject, call, gradients, cotangents, unit, floors)
        text = slopes.objection()
        self.ledger.count(_DERIVATIVES[order], slopes.has_judged)
        return Symptom(_DERIVATIVES[order], text) if text else None

    def _changed_dtype(self, recipe: Recipe, outputs: Sequence[torch.Tensor]) -> Symptom | None:
        expected = recipe.basis.output_dtypes
        if recipe.mixed or recipe.scalars or recipe.rank or len(outputs) != len(expected):
            return None
        for index, (output, dtype) in enumerate(zip(outputs, expected, strict=True)):
            if output.dtype is not dtype:
                return Symptom(
                    Check.VALUES,
                    f"Output {index} is {output.dtype} here, but {dtype} on the sample.",
                )
        return None

    def _blame(self, recipe: Recipe, call: Call, crash: Crash, order: int) -> Symptom | None:
        """Return the crash as a fault, unless the operator was free to decline this input."""
        text = refusals.summary(crash.error)
        if _must_have_worked(recipe, call, crash, order):
            where = ("It", "Its backward", "Its second backward")[order]
            return Symptom(Check.CRASHES, f"{where} raises {text}", order)
        if crash.is_valid:
            what = " and ".join(sorted(recipe.families)) or "samples"
            topic = _DERIVATIVES.get(order) if not recipe.families or order == 2 else None
            what = f"some other {what}" + (", in the backward" if order else "")
            self.ledger.leave_out(topic or what, f"it refuses {recipe}: {text}")
        raise Invalid(text)


def _must_have_worked(recipe: Recipe, call: Call, crash: Crash, order: int) -> bool:
    basis, error = recipe.basis, crash.error
    if refusals.is_out_of_memory(error):
        return False
    if not recipe.families and not order:
        return True
    if not crash.is_valid and (recipe.scalars or recipe.rank or recipe.values or basis.has_referee):
        return False
    if refusals.is_surely_a_crash(error):
        return not _has_an_empty_row(call) or not isinstance(error, ZeroDivisionError)
    if not crash.is_valid or order == 2 or refusals.is_refusal(error):
        return False
    # A loud error is a fair answer to what the samples gave no sign of.
    if recipe.layout or recipe.cotangent_layout or recipe.mixed or _has_an_empty_row(call):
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


def _can_watch(call: Call) -> bool:
    """Watching costs time for each operator inside a kernel that is written in Python."""
    elements = sum(math.prod(x.values.shape) for _, x in call.operands())
    return elements <= _SMALL_ENOUGH_TO_WATCH and call.longest() <= _LONGEST_WATCHED
