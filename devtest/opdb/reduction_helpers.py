"""Samples, error inputs and defaults that are shared by the reductions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devtest.compare.tolerance import is_inexact
from devtest.opdb.shorthand import Make, defect, errors, samples
from devtest.opinfo.families import ReductionOpInfo, sample_inputs_reduction
from devtest.opinfo.info import Function, SampleGenerator
from devtest.opinfo.sample_input import SampleInput

Values = Callable[..., torch.Tensor]
"""Called as ``values(make, *shape)``."""


def with_fraction_set_to(value: float, share: float) -> Values:
    """Return a maker of tensors with ``value`` in a ``share`` of elements, if the dtype allows."""

    def values(make: Make, *shape: int) -> torch.Tensor:
        x = make(*shape, exclude_zero=True)
        if math.isnan(value) and not (shape and make.dtype.is_floating_point):
            return x
        return x.masked_fill_((torch.rand(shape, device="cpu") < share).to(x.device), value)

    return values


def near_one(make: Make, *shape: int) -> torch.Tensor:
    """Return factors whose product stays in range."""
    sizes = (torch.rand(shape) / 2 - 0.25).exp()
    if make.dtype.is_complex:
        return make.of(torch.polar(sizes, torch.rand(shape) * math.tau))
    if make.dtype.is_floating_point:
        return make.of(sizes * torch.randn(shape).sign())
    return make(*shape, low=-3, high=4, exclude_zero=make.dtype is not torch.bool)


def products_stay_in_range(
    x: torch.Tensor, dim: int | None = None, *args: Any, **kwargs: Any
) -> bool:
    """Return whether every partial product, in any order, is within the range of float32."""
    if not is_inexact(x.dtype):
        return True
    logs = x.abs().double().log().nan_to_num(0, 0, 0)
    return all((part.relu().sum(dim) < 80).all() for part in (logs, -logs))


def lossless_dtype(make: Make) -> torch.dtype:
    """Return a lossless ``dtype=`` argument that differs from the input's dtype where possible."""
    if make.dtype.is_complex:
        return torch.complex128
    return torch.float32 if make.dtype.itemsize < 4 else torch.float64


def reduction_samples(
    *more: dict[str, Any], values: Values = Make.__call__, takes_dtype: bool = False
) -> SampleGenerator:
    """Make samples that reduce all dims, one and several, and one for each dict in ``more``."""

    def write(make: Make) -> Iterator[Any]:
        yield values(make, 2, 3, 5)
        yield SampleInput(values(make, 3, 5, 4), dim=1, keepdim=True)
        if getattr(make.op, "supports_multiple_dims", True):
            yield SampleInput(values(make, 3, 2, 4), dim=(0, -1), keepdim=False)
        yield SampleInput(values(make, 4, 7), dim=-1, keepdim=False)
        if not more:  # The variance of a scalar is undefined.
            yield values(make)
        if getattr(make.op, "identity", None) is not None:
            yield SampleInput(values(make, 0, 3), dim=0)
        if takes_dtype:
            yield SampleInput(values(make, 6, 3), dim=0, dtype=lossless_dtype(make))
        for keywords in more:
            yield SampleInput(values(make, 3, 6), dim=1, **keywords)

    return samples(write)


@errors
def reduction_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 3), dim=2), "out of range", IndexError
    if getattr(make.op, "supports_multiple_dims", False):
        yield SampleInput(make(2, 3), dim=(0, -2)), "multiple times"


@errors
def selection_errors(make: Make) -> Iterator[Any]:
    """Yield the errors of an operator that selects an element, and so needs a non-empty dim."""
    yield SampleInput(make(2, 3), dim=2), "out of range", IndexError
    yield SampleInput(make(2, 0), dim=1), "non-zero size", IndexError


NANSUM_STALLS = defect(
    "over several dims, nansum keeps its running total in 16 bits",
    when=lambda x, dim=None, **options: isinstance(dim, tuple) and x.numel() > 256,
    dtypes=[torch.float16, torch.bfloat16],
)


def reduction(name: str, ref: Function, **options: Any) -> ReductionOpInfo:
    usual: dict[str, Any] = {
        "sample_inputs_func": reduction_samples(),
        "reference_inputs_func": sample_inputs_reduction,
        "error_inputs_func": reduction_errors,
    }
    return ReductionOpInfo(name, ref, **usual | options)
