"""Recording what a search leaves out, and why. ``evidence`` decides whether that can be a pass."""

from collections.abc import Sequence

from devtest.opcheck.findings import VALUE_CHECKS, OpReportBuilder
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import DerivedInput, Variation
from devtest.opcheck.operator import OpUnderTest, ReferenceRaised
from devtest.opinfo.calls import summarize_error
from devtest.tensors.dtype_sets import dtype_name


def note_assumptions(builder: OpReportBuilder, op: OpUnderTest) -> None:
    note = builder.note_unchecked
    if op.may_alias:
        note("aliased input", "it may return a view of its input")
    if op.reference is None and op.verify is None:
        note("the reference", f"there is none, so its own {dtype_name(op.widest)} result was used")
    if op.state and op.state.unmatched:
        reason = "they could not be paired with the reference's, so they keep their values"
        note(f"other values of {', '.join(op.state.unmatched)}", reason, warns=True)
    if op.has_fixed_parameters:
        reason = "they can be changed only if both `op` and `torch_ref` are modules"
        note("other values and the gradients of its parameters", reason, warns=True)
    if fixed := sorted(op.fixed_keywords):
        note(f"other values of {', '.join(fixed)}", "give a sample with each value to check")


def note_missing_gradients(builder: OpReportBuilder, sample: BaseSample) -> None:
    call, note = sample.call, builder.note_unchecked
    if sample.outputs and not sample.has_floating_input_and_output:
        note("derivatives", "it has no floating input and output")
    for slot, error in sample.gradient_refusals.items():
        if not sample.differentiable:
            note("derivatives", summarize_error(error), warns=True)
        else:
            warns = call.tensors[slot].required_grad and slot not in sample.given_no_gradient
            note(f"the gradient of {call.names[slot]}", summarize_error(error), warns)
    for index in sample.detached_outputs:
        note(f"the derivatives of output {index}", "autograd does not record it", warns=True)


def note_constraints(builder: OpReportBuilder, sample: BaseSample) -> None:
    """Say which sizes are never tried. A step that only the reference needs may hide a bug."""
    for constraint in sample.size_constraints:
        if isinstance(error := constraint.error, ReferenceRaised):
            reason = f"the reference raises {error}"
            builder.note_unchecked(constraint.excluded, reason, warns=constraint.is_step)
        else:
            builder.note_unchecked(constraint.excluded, str(error))


def note_rejection(builder: OpReportBuilder, derived: DerivedInput, error: ReferenceRaised) -> None:
    """Say that the reference has raised on an input that may well be valid."""
    variations, sample = derived.variations, derived.sample
    if Variation.ARGUMENTS in variations or derived.rank_change or derived.broadcast:
        return
    what, warns = "inputs that the reference rejects", False
    if sample.op.has_exact_domain and all(derived.sizes.values()):
        what, warns = "inputs that `valid` accepts and the reference does not", True
    elif variations == {Variation.SIZES} and _has_only_grown(derived):
        what, warns = "larger inputs that the reference rejects", True
    if what not in builder.report.not_checked:
        builder.note_unchecked(what, f"on {derived.build()}, it raises {error}", warns)


def _has_only_grown(derived: DerivedInput) -> bool:
    """Return whether one axis has grown. The others are then as they were, or small."""
    axes = derived.sample.axes
    return sum(size > axes[number].size for number, size in derived.sizes.items()) == 1


def note_expensive_scalars(
    builder: OpReportBuilder, derived: DerivedInput, slots: Sequence[int]
) -> None:
    """Note once for each argument that a value of it was left out."""
    topics = [f"some values of {derived.sample.call.names[slot]}" for slot in slots]
    if not any(topic in builder.report.not_checked for topic in topics):
        reason = f"{derived} costs far more than the sample. To check it, give it as a sample"
        builder.note_unchecked(topics[0] if len(topics) == 1 else "some combined arguments", reason)


def note_refusal(builder: OpReportBuilder, derived: DerivedInput, order: int, why: str) -> None:
    """Note a refusal once for each variation, and not again for combinations with it."""
    if order == 2 or (order and not derived.variations):
        builder.note_unchecked(VALUE_CHECKS[order], why, warns=order == 1)
        return
    prefix = "the backward of some inputs" if order else "some inputs"
    topics = [f"{prefix} with other {variation}" for variation in derived.variations]
    if not any(topic in builder.report.not_checked for topic in topics):
        # A kernel may need certain sizes or layouts. It rarely has a reason to look at values.
        warns = derived.variations == {Variation.VALUES} and not order
        builder.note_unchecked(topics[0] if len(topics) == 1 else prefix, why, warns)
