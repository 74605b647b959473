"""What came of comparing one value of two runs."""

from typing import Literal, NamedTuple

import torch

from devtest.modeldiff.details import Details
from devtest.modeldiff.entries import Key, Unreadable, Value
from devtest.modeldiff.limits import Limits
from devtest.modeldiff.measuring import Measurement
from devtest.modeldiff.sources import Shape, Source
from devtest.tensors.dtype_sets import dtype_name

Status = Literal["equal", "close", "diverged", "only_in_reference", "only_in_candidate"]


class Outline(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {self.shape}"


class Row(NamedTuple):
    key: Key
    status: Status
    reference: Outline | str | None
    candidate: Outline | str | None
    reasons: tuple[str, ...] = ()
    """Why it has diverged."""
    measured: Measurement | None = None
    limits: Limits | None = None
    details: Details | None = None

    @property
    def passed(self) -> bool:
        return self.status in ("equal", "close")


def outline(value: Value | None) -> Outline | str | None:
    if isinstance(value, Source):
        return Outline(value.shape, value.dtype)
    return "unreadable" if isinstance(value, Unreadable) else value


def status_of(reasons: tuple[str, ...], measured: Measurement | None) -> Status:
    return "diverged" if reasons else "equal" if measured is None or measured.is_zero else "close"


def mismatch(reference: Value, candidate: Value) -> str | None:
    """Say what is wrong with two values, short of comparing their numbers."""
    for side, value in (("reference", reference), ("candidate", candidate)):
        if isinstance(value, Unreadable):
            return f"in the {side}, {value.reason}"
    if isinstance(reference, Source) and isinstance(candidate, Source):
        if reference.shape != candidate.shape:
            return f"the shape is {candidate.shape}, and should be {reference.shape}"
    elif reference != candidate:
        return f"it is {outline(candidate)}, and should be {outline(reference)}"
    return None
