"""Elementwise logical and bitwise operators."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import NUMBERS_AND_BOOL, Make
from devtest.opdb.ufunc_helpers import (
    INTEGERS,
    INTEGERS_AND_BOOL,
    NO_GRADIENT,
    TENSORS_ONLY,
    more_samples,
    reflected_method,
)
from devtest.opinfo.families import BinaryUfuncInfo, UnaryUfuncInfo
from devtest.opinfo.info import Function

_COUNTS = {"low": 0, "high": 8}


def _logical(name: str, ref: Function) -> BinaryUfuncInfo:
    return BinaryUfuncInfo(
        name,
        ref,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=more_samples(lambda make: [(make.of([[0], [3]]), make.of([0, 2, 0]))]),
        always_returns_bool=True,
        **TENSORS_ONLY,
        **NO_GRADIENT,
    )


@more_samples
def _bitwise_samples(make: Make) -> Iterator[Any]:
    yield make(19), True if make.dtype is torch.bool else 5


def _bitwise(name: str, ref: Function, symbol: str, **options: Any) -> BinaryUfuncInfo:
    return BinaryUfuncInfo(
        name,
        ref,
        operator_variant=getattr(operator, f"__{symbol}__"),
        inplace_operator_variant=getattr(operator, f"__i{symbol}__"),
        sample_inputs_func=_bitwise_samples,
        supports_one_python_scalar=True,
        **{"dtypes": INTEGERS_AND_BOOL, **NO_GRADIENT, **options},
    )


def _reflected(name: str, ref: Function) -> BinaryUfuncInfo:
    return BinaryUfuncInfo(
        name, ref, dtypes=INTEGERS_AND_BOOL, **reflected_method(name), **NO_GRADIENT
    )


OPS = [
    UnaryUfuncInfo(
        "logical_not",
        np.logical_not,
        dtypes=NUMBERS_AND_BOOL,
        sample_inputs_func=more_samples(lambda make: [make.of([[0, 3, 0], [1, 0, 2]])]),
        **NO_GRADIENT,
    ),
    _logical("logical_and", np.logical_and),
    _logical("logical_or", np.logical_or),
    _logical("logical_xor", np.logical_xor),
    UnaryUfuncInfo(
        "bitwise_not",
        np.invert,
        operator_variant=operator.invert,
        dtypes=INTEGERS_AND_BOOL,
        **NO_GRADIENT,
    ),
    _bitwise("bitwise_and", np.bitwise_and, "and"),
    _bitwise("bitwise_or", np.bitwise_or, "or"),
    _bitwise("bitwise_xor", np.bitwise_xor, "xor"),
    _bitwise(
        "bitwise_left_shift",
        np.left_shift,
        "lshift",
        dtypes=INTEGERS,
        rhs_make_tensor_kwargs=_COUNTS,
    ),
    _bitwise(
        "bitwise_right_shift",
        np.right_shift,
        "rshift",
        dtypes=INTEGERS,
        rhs_make_tensor_kwargs=_COUNTS,
    ),
    _reflected("__rand__", np.bitwise_and),
    _reflected("__ror__", np.bitwise_or),
    _reflected("__rxor__", np.bitwise_xor),
]
