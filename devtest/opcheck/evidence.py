"""Deciding whether a search that found nothing has checked enough to pass.

A check that applies and judged nothing is never passed over in silence. It fails the search if the
user asked for it, and is otherwise a warning.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import torch

from devtest.opcheck.findings import VALUE_CHECKS, OpReportBuilder
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import Variation
from devtest.tensors.dtype_sets import dtype_name

CUT_SHORT = "the remaining inputs"
"""The key of ``not_checked`` for a search that has ended early."""
REFUSED_VALUES = f"some inputs with other {Variation.VALUES}"
"""The key for values that the reference accepts, and that the operator refuses."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user has asked for. None stands for an argument that was left out."""

    dtypes: Collection[torch.dtype] | None
    derivatives: int | None
    depth: int | None


def weigh(builder: OpReportBuilder, samples: Sequence[BaseSample], request: Request) -> None:
    """Fill in the report's ``unmet`` and the builder's ``warnings``."""
    report = builder.report
    for what, why, was_asked_for in _gaps(builder, samples, request):
        builder.note_unchecked(what, why, warns=True)
        # A pass that is known to fail on the samples can give no evidence.
        order = {"derivatives": 1, VALUE_CHECKS[2]: 2, CUT_SHORT: -1}.get(what, 0)
        if was_asked_for and not any(each <= order for each in builder.accepted_on_samples):
            report.unmet[what] = report.not_checked[what]


def _gaps(
    builder: OpReportBuilder, samples: Sequence[BaseSample], request: Request
) -> Iterator[tuple[str, str, bool]]:
    """Yield what was not judged, a reason in case none was noted, and whether it was asked for."""
    report = builder.report
    if not builder.judged:
        yield "anything", "every output was empty or NaN, so nothing was compared", True
        return
    for dtype in request.dtypes or ():
        own = [sample for sample in samples if sample.dtype is dtype]
        if dtype not in builder.judged:
            yield dtype_name(dtype), "every output was empty or NaN", True
        elif not any(_uses(sample, dtype) for sample in own):
            yield dtype_name(dtype), "no sample has a tensor of that dtype", True
        elif request.derivatives and all(x.gradient_refusals and not x.differentiable for x in own):
            yield "derivatives", f"it has none in {dtype_name(dtype)}", True
    has_dims = any(sample.call.rank() for sample in samples)
    if CUT_SHORT in report.not_checked:
        yield CUT_SHORT, "", True
    elif request.depth != 0 and has_dims and Variation.SIZES not in builder.judged:
        reason = "no input of another size was valid, ran and could be compared"
        yield "other sizes", reason, request.depth is not None
    if request.derivatives == 0:
        return
    first, second = (report.checked[name] for name in VALUE_CHECKS[1:])
    if not first and (request.derivatives or any(x.has_floating_input_and_output for x in samples)):
        reason = report.not_checked.get(VALUE_CHECKS[1], "none could be compared")
        yield "derivatives", reason, request.derivatives is not None
    elif request.derivatives == 2 and not second:
        yield VALUE_CHECKS[2], "none could be compared", True


def _uses(sample: BaseSample, dtype: torch.dtype) -> bool:
    tensors = (*sample.call.data.values(), *sample.outputs)
    return any(x.dtype is dtype for x in tensors)


def warning_text(builder: OpReportBuilder) -> str | None:
    """Return what a pass must say that it has left out, if anything."""
    report = builder.report
    lines = [
        f"{what}: {why}" for what, why in report.not_checked.items() if what in builder.warnings
    ]
    if not lines:
        return None
    if "derivatives" in builder.warnings:
        lines.append("If it is not meant to be differentiated, pass derivatives=0.")
    heading = f"check_op found no bug in {report.name}, but could not check the following."
    return "\n  ".join([heading, *lines])
