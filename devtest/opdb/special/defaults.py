"""Helpers for the entries of the special functions."""

from typing import Any

import torch

from devtest.opdb.shorthand import REAL_AND_BOOL
from devtest.opdb.ufunc_helpers import float_unary
from devtest.opinfo.families import UnaryUfuncInfo
from devtest.opinfo.info import Function
from devtest.tensors.dtype_sets import all_types_and

REAL_WITHOUT_16_BITS = all_types_and(torch.bool)
"""The real dtypes without the 16-bit floats."""
POSITIVE = (0, None)
SMALL_ERROR = r"[Aa]bsolute difference: [\d.]+e-(0[6-9]|[1-9]\d)"
"""A defect's ``match``, for a result that is off by less than 1e-5."""


def real_unary(name: str, ref: Function, *aliases: str, **options: Any) -> UnaryUfuncInfo:
    """Describe a differentiable function of one real tensor."""
    return float_unary(name, ref, *aliases, **{"dtypes": REAL_AND_BOOL} | options)
