"""Helpers for the entries of elementwise operators."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import FORWARD_AD, FORWARD_AD_INT_TO_FLOAT, Make, defect, samples
from devtest.opinfo.families import (
    BinaryUfuncInfo,
    UnaryUfuncInfo,
    reference_inputs_elementwise_binary,
    sample_inputs_elementwise_binary,
    sample_inputs_elementwise_unary,
)
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect
from devtest.tensors.dtype_sets import integral_types, integral_types_and

INTEGERS = integral_types()
INTEGERS_AND_BOOL = integral_types_and(torch.bool)

NO_GRADIENT: dict[str, Any] = {"supports_autograd": False}
TENSORS_ONLY: dict[str, Any] = {"supports_rhs_python_scalar": False}
"""For a binary operator that takes no Python number on either side."""

NOT_FINITE = r"(NaN|Infinity) mismatches|(but got|gives) .?(nan|inf)"
"""A defect's ``match``, for a result that is wrongly NaN or infinite."""


def as_floats(x: Any) -> Any:
    """Convert integers and bools to float64. NumPy would compute the sine of int8 in float16."""
    return x * 1.0 if np.result_type(x).kind in "biu" else x


def promoting_to_float(ref: Function) -> Function:
    """Wrap ``ref`` to convert its operands to floats, and its result to their dtype."""

    def on_floats(*operands: Any, **options: Any) -> Any:
        floats = [as_floats(x) for x in operands]
        return np.asarray(ref(*floats, **options), np.result_type(*floats))

    return on_floats


def truncated(x: Any, dtype: Any) -> Any:
    """Convert floats to integers. A value that does not fit is undefined, and becomes NaN."""
    whole, limits = np.trunc(x), np.iinfo(dtype)
    fits = (limits.min <= whole) & (whole < limits.max + 1)
    return whole.astype(dtype) if fits.all() else np.where(fits, whole, np.nan)


def float_unary(name: str, ref: Function, *aliases: str, **options: Any) -> UnaryUfuncInfo:
    """Describe a unary function that returns floats for every input dtype."""
    return UnaryUfuncInfo(name, promoting_to_float(ref), aliases=aliases, **_float_valued(options))


def float_binary(name: str, ref: Function, *aliases: str, **options: Any) -> BinaryUfuncInfo:
    """Describe a binary function that returns floats for every input dtype."""
    return BinaryUfuncInfo(name, promoting_to_float(ref), aliases=aliases, **_float_valued(options))


def binary(name: str, ref: Function, *aliases: str, **options: Any) -> BinaryUfuncInfo:
    """Describe a differentiable binary function that does not promote integers to floats."""
    return BinaryUfuncInfo(name, ref, aliases=aliases, **FORWARD_AD, **options)


def reflected(name: str, ref: Function, **options: Any) -> BinaryUfuncInfo:
    """Describe a method such as ``__rsub__``, which takes the right operand first."""
    return binary(name, swapped(ref), **reflected_method(name), **options)


def coefficient(dtype: torch.dtype) -> Any:
    """Return an ordinary Python number of the same kind as the dtype, such as for ``alpha``."""
    if dtype.is_complex:
        return 0.5 - 1.5j
    return -1.25 if dtype.is_floating_point else True if dtype is torch.bool else 3


def _float_valued(options: dict[str, Any]) -> dict[str, Any]:
    has_gradient = options.get("supports_autograd", True)
    return (FORWARD_AD_INT_TO_FLOAT if has_gradient else {"promotes_int_to_float": True}) | options


def with_keywords(**keywords: Any) -> dict[str, Any]:
    """Return the ``OpInfo`` options that pass these keywords in every sample."""
    return {
        "sample_kwargs": lambda device, dtype, x: (dict(keywords), dict(keywords)),
        "sample_inputs_func": functools.partial(_samples_with, keywords),
    }


def more_samples(write: Callable[[Make], Iterable[Any]]) -> SampleGenerator:
    """Like ``samples``, but add the samples to the default ones of an elementwise operator."""

    def maker(op: OpInfo, *args: Any, **kwargs: Any) -> Iterator[SampleInput]:
        yield from _samples_with({}, op, *args, **kwargs)
        yield from samples(write)(op, *args, **kwargs)

    return maker


def _samples_with(
    keywords: dict[str, Any], op: OpInfo, *args: Any, **kwargs: Any
) -> Iterator[SampleInput]:
    if isinstance(op, BinaryUfuncInfo):
        return sample_inputs_elementwise_binary(op, *args, **kwargs)
    return sample_inputs_elementwise_unary(op, *args, **{"op_kwargs": keywords, **kwargs})


def valid_reference_inputs(op: OpInfo, *args: Any, **kwargs: Any) -> Iterator[SampleInput]:
    """Yield the default reference inputs of a binary operator that its ``valid`` accepts."""
    assert isinstance(op, BinaryUfuncInfo) and op.valid
    for sample in reference_inputs_elementwise_binary(op, *args, **kwargs):
        if op.valid(sample.input, *sample.args, **sample.kwargs):
            yield sample


def reflected_method(name: str) -> dict[str, Any]:
    """Return the ``OpInfo`` options for a reflected method such as ``__rsub__``."""
    method = getattr(torch.Tensor, name)
    return {"op": lambda x, y: method(_tensor(x), y), "supports_out": False}


def _tensor(x: Any) -> torch.Tensor:
    """Raise for a number, for which a reflected method would return ``NotImplemented``."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{x!r} is not a tensor.")
    return x


def for_any_element(condition: Function) -> Function:
    """Return a defect's ``when``, which is true if ``condition`` holds for any element.

    ``condition`` receives the operands as float64 or complex128 tensors, and no keywords.
    """

    def when(*operands: Any, **keywords: Any) -> bool:
        tensors = (torch.as_tensor(x).cpu() for x in operands)
        wide = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in tensors)
        return bool(condition(*wide).any())

    return when


def swapped(function: Function) -> Function:
    """Return ``function`` with its two operands in the other order."""
    return lambda x, y, **options: function(y, x, **options)


def _is_just_past_exp(x: torch.Tensor) -> torch.Tensor:
    size = x.real.abs()
    return ((size > 88.7) & (size < 92)) | ((size > 709.7) & (size < 714))


def overflows_early(on_cuda: bool = False) -> Defect:
    return defect(
        "it is infinite as soon as exp(|x|) is, though the result is smaller and would fit",
        when=for_any_element(_is_just_past_exp),
        match=NOT_FINITE,
        on_cuda=on_cuda,
    )
