"""Deciding whether a search that found nothing has checked enough to pass.

A check that applies and judged nothing is never passed over in silence. It fails the search if the
user asked for it, and is otherwise a warning.
"""

import dataclasses
from collections.abc import Collection, Sequence

import torch

from devtest.opcheck.findings import VALUE_CHECKS, OpReportBuilder
from devtest.opcheck.inputs.base_sample import BaseSample
from devtest.opcheck.inputs.derived import Variation
from devtest.tensors.dtype_sets import dtype_name

CUT_SHORT = "the remaining inputs"
"""The key of ``not_checked`` for a search that has ended early."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user has asked for. None stands for an argument that was left out."""

    dtypes: Collection[torch.dtype] | None
    derivatives: int | None
    depth: int | None


def weigh(builder: OpReportBuilder, samples: Sequence[BaseSample], request: Request) -> None:
    """Fill in the report's ``unmet`` and the builder's ``warnings``."""
    report = builder.report

    def lacks(what: str, why: str, was_asked_for: object) -> None:
        builder.note_unchecked(what, why, warns=True)
        # An accepted finding keeps similar inputs from being checked, as the user knows.
        if was_asked_for and (what == CUT_SHORT or not report.accepted):
            report.unmet[what] = report.not_checked[what]

    if not builder.judged:
        lacks("anything", "every output was empty or NaN, so nothing was compared", True)
        return
    for dtype in request.dtypes or ():
        if any(x.dtype is dtype for x in samples) and dtype not in builder.judged:
            lacks(dtype_name(dtype), "every output was empty or NaN", True)
        elif not any(
            dtype in (*x.call.tensor_dtypes(), *x.call.leaves, *(y.dtype for y in x.outputs))
            for x in samples
        ):
            lacks(dtype_name(dtype), "no sample has a tensor of that dtype", True)
    if CUT_SHORT in report.not_checked:
        lacks(CUT_SHORT, "", True)
    elif (
        request.depth != 0
        and Variation.SIZES not in builder.judged
        and any(x.call.rank() for x in samples)
    ):
        lacks(
            "other sizes",
            "no input of another size was valid, ran and could be compared",
            request.depth,
        )
    if request.derivatives == 0:
        return
    if not report.checked[VALUE_CHECKS[1]]:
        if request.derivatives or any(x.has_floating_input_and_output for x in samples):
            reason = report.not_checked.get(VALUE_CHECKS[1], "none could be compared")
            lacks("derivatives", reason, request.derivatives)
    elif request.derivatives == 2 and not report.checked[VALUE_CHECKS[2]]:
        lacks(VALUE_CHECKS[2], "none could be compared", True)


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
