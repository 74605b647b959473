"""Helpers for the entries of factory functions."""

import math
from typing import Any

import torch

from devtest.opdb.shorthand import NUMBERS_AND_BOOL
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

_MAX_ELEMENTS = 2**21


def factory(name: str, ref: Function | None, makes: SampleGenerator, **options: Any) -> OpInfo:
    """Describe a function that takes no tensor."""
    usual: dict[str, Any] = {
        "dtypes": NUMBERS_AND_BOOL,
        "is_factory_function": True,
        "supports_autograd": False,
    }
    return OpInfo(name, ref, sample_inputs_func=makes, **usual | options)


def like_factory(name: str, ref: Function | None, makes: SampleGenerator, **options: Any) -> OpInfo:
    """Describe an operator such as ``zeros_like``, which uses only a tensor's dtype or shape."""
    usual = {
        "op": getattr(torch.Tensor, name, None),
        "is_factory_function": False,
        "supports_out": False,
    }
    return factory(name, ref, makes, **usual | options)


def is_small_enough(*sizes: float) -> bool:
    """Reject sizes that are too large to allocate, since derived arguments go up to 2**31."""
    return math.prod(max(abs(size), 1) for size in sizes) <= _MAX_ELEMENTS
