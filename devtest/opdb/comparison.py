"""Operators that compare or classify elements."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import NUMBERS_AND_BOOL, REAL, REAL_AND_BOOL, Make, errors, samples
from devtest.opdb.ufunc_helpers import INTEGERS, NO_GRADIENT, TENSORS_ONLY, as_floats, more_samples
from devtest.opinfo.families import BinaryUfuncInfo, UnaryUfuncInfo
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput


def _partly_equal(make: Make, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two tensors with some equal elements, which distinguish ``<`` from ``<=``."""
    x = make(*shape)
    return x, make.of(torch.where(make.mask(*shape), x, make(*shape)))


def _numbers_fit_dtype(*operands: Any, **keywords: Any) -> bool:
    """Reject a Python integer that would wrap when it is converted to the tensor's dtype."""
    dtypes = [x.dtype for x in operands if torch.is_tensor(x) and x.dtype in INTEGERS]
    numbers = [n for n in operands if type(n) is int]
    return all(info.min <= n <= info.max for info in map(torch.iinfo, dtypes) for n in numbers)


@more_samples
def _comparison_samples(make: Make) -> Iterator[Any]:
    yield _partly_equal(make, 3, 11)
    yield make.of([0, 1, 2, 1, 0]), 1


def _comparison(name: str, ref: Function, *aliases: str, dtypes: Any) -> BinaryUfuncInfo:
    return BinaryUfuncInfo(
        name,
        ref,
        aliases=aliases,
        dtypes=dtypes,
        sample_inputs_func=_comparison_samples,
        valid=_numbers_fit_dtype,
        always_returns_bool=True,
        **NO_GRADIENT,
    )


@more_samples
def _predicate_samples(make: Make) -> Iterator[Any]:
    if make.dtype.is_floating_point or make.dtype.is_complex:
        yield make.of([[np.nan, 1.0, -np.inf], [-0.0, np.inf, -2.0]])


def _predicate(name: str, ref: Function, **options: Any) -> UnaryUfuncInfo:
    return UnaryUfuncInfo(
        name, ref, sample_inputs_func=_predicate_samples, **NO_GRADIENT, **options
    )


def _isclose(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    require(min(rtol, atol) >= 0, "no negative tolerance")
    return np.isclose(as_floats(x), as_floats(y), rtol, atol, equal_nan)


def _closeness_samples(make: Make) -> Iterator[Any]:
    x, y = _partly_equal(make, 3, 11)
    yield SampleInput(x, y, rtol=0.25, atol=1.5)
    # 1 and 2 are close only if both tolerances are applied.
    yield SampleInput(make.of([1, 4]), make.of([2, 4]), rtol=0.25, atol=0.75)
    yield make(4, 1), make(5), 0.5, 20.0
    if make.dtype.is_floating_point:
        yield SampleInput(make.of([np.nan, 1]), make.of([np.nan, 1]), equal_nan=True)


@errors
def _closeness_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3), make(3), rtol=-1.0), "rtol must be greater than or equal to zero"
    yield SampleInput(make(3), make(3), atol=-1.0), "atol must be greater than or equal to zero"
    yield (make(3), make(3, dtype=torch.float64)), "did not match"


@samples
def _equal_samples(make: Make) -> Iterator[Any]:
    x = make(3, 5)
    yield x, make.of(x)
    yield _partly_equal(make, 3, 11)
    yield x, make.of(x[None])
    yield make(0, 2), make(0, 2)


@samples
def _isin_samples(make: Make) -> Iterator[Any]:
    yield make.distinct(3, 5), make.distinct(4)
    # With this many test elements, the kernel takes its sorting path.
    yield SampleInput(make.distinct(7), make.distinct(6, 9)[::2], invert=True)
    yield make.distinct(7), 2
    yield 2, make.distinct(7)
    yield make(3), make(0)


OPS = [
    _comparison("eq", np.equal, dtypes=NUMBERS_AND_BOOL),
    _comparison("ne", np.not_equal, "not_equal", dtypes=NUMBERS_AND_BOOL),
    _comparison("lt", np.less, "less", dtypes=REAL_AND_BOOL),
    _comparison("le", np.less_equal, "less_equal", dtypes=REAL_AND_BOOL),
    _comparison("gt", np.greater, "greater", dtypes=REAL_AND_BOOL),
    _comparison("ge", np.greater_equal, "greater_equal", dtypes=REAL_AND_BOOL),
    _predicate("isfinite", np.isfinite, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _predicate("isinf", np.isinf, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _predicate("isnan", np.isnan, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _predicate("isreal", np.isreal, dtypes=NUMBERS_AND_BOOL, supports_out=False),
    _predicate("isposinf", np.isposinf, dtypes=REAL_AND_BOOL),
    _predicate("isneginf", np.isneginf, dtypes=REAL_AND_BOOL),
    _predicate("signbit", np.signbit, dtypes=REAL_AND_BOOL),
    BinaryUfuncInfo(
        "isclose",
        _isclose,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=more_samples(_closeness_samples),
        error_inputs_func=_closeness_errors,
        always_returns_bool=True,
        supports_out=False,
        **TENSORS_ONLY,
        **NO_GRADIENT,
    ),
    OpInfo(
        "allclose",
        lambda *args, **options: _isclose(*args, **options).all(),
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=samples(_closeness_samples),
        error_inputs_func=_closeness_errors,
        supports_out=False,
        supports_tracing=False,
        **NO_GRADIENT,
    ),
    OpInfo(
        "equal",
        np.array_equal,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=_equal_samples,
        supports_tracing=False,
        supports_out=False,
        **NO_GRADIENT,
    ),
    OpInfo(
        "isin",
        np.isin,
        dtypes=REAL,
        sample_inputs_func=_isin_samples,
        valid=_numbers_fit_dtype,
        **NO_GRADIENT,
    ),
]
