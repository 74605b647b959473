"""Operators that select each element from one of two or three tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import (
    FORWARD_AD,
    NUMBERS_AND_BOOL,
    REAL,
    REAL_AND_BOOL,
    Make,
    errors,
    samples,
)
from devtest.opdb.ufunc_helpers import (
    NO_GRADIENT,
    TENSORS_ONLY,
    more_samples,
    valid_reference_inputs,
)
from devtest.opinfo.families import BinaryUfuncInfo
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def _extremum(name: str, ref: Function, *aliases: str, **options: Any) -> BinaryUfuncInfo:
    usual = {"dtypes": REAL_AND_BOOL, **FORWARD_AD, **TENSORS_ONLY}
    return BinaryUfuncInfo(name, ref, aliases=aliases, **usual | options)


_BOUND: dict[str, Any] = {
    "supports_rhs_python_scalar": True,
    # A bool tensor can be clamped only by a tensor, not by a Python bool.
    "valid": lambda x, bound: type(bound) is not bool,
    "reference_inputs_func": valid_reference_inputs,
}


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


@samples
def _clamp_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), make(3, 11, high=3), make(3, 11, low=2)
    yield make(4, 7), 1, 5
    yield SampleInput(make(4, 7), min=make(7))
    yield SampleInput(make(19), max=2)
    yield make(19), 5, 1
    yield SampleInput(make(3), None, make(2, 1)).with_metadata(broadcasts_input=True)


@samples
def _where_samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), make.mask(3, 11), make(3, 11)
    yield make(4, 1), make.mask(7), make()
    yield make(5), make.mask(2, 5), True if make.dtype is torch.bool else 2
    yield make(), make.mask(), make()
    yield make(0, 3), make.mask(3), make(1, 3)


@errors
def _where_errors(make: Make) -> Iterator[Any]:
    yield (make(3), make(3), make(3)), "expected condition to be a boolean tensor"


def _where(x: Any, condition: Any, other: Any, **out: Any) -> torch.Tensor:
    """Call ``torch.where`` with ``x`` first, since a sample's input has the dtype under test."""
    return torch.where(
        condition, x, torch.as_tensor(other, device=x.device) if out else other, **out
    )


@more_samples
def _heaviside_samples(make: Make) -> Iterator[Any]:
    yield make.of([0, 1, 0, 2, 0]), make(5)


OPS = [
    _extremum("maximum", np.maximum),
    _extremum("minimum", np.minimum),
    _extremum("max", np.maximum, "maximum", variant_test_name="binary"),
    _extremum("min", np.minimum, "minimum", variant_test_name="binary"),
    _extremum("fmax", np.fmax),
    _extremum("fmin", np.fmin),
    _extremum("clamp_min", np.maximum, **_BOUND),
    _extremum("clamp_max", np.minimum, **_BOUND),
    OpInfo(
        "clamp",
        _clamp,
        aliases=["clip"],
        dtypes=REAL,
        sample_inputs_func=_clamp_samples,
        error_inputs_func=errors(lambda make: [(make(3), "At least one of 'min' or 'max'")]),
        **FORWARD_AD,
    ),
    OpInfo(
        "where",
        lambda x, condition, other: np.where(condition, x, other),
        op=_where,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_where_samples,
        error_inputs_func=_where_errors,
        **FORWARD_AD,
    ),
    BinaryUfuncInfo(
        "heaviside",
        lambda x, at_zero: np.where(x == 0, at_zero, x > 0),
        dtypes=REAL_AND_BOOL,
        sample_inputs_func=_heaviside_samples,
        **TENSORS_ONLY,
        **NO_GRADIENT,
    ),
]
