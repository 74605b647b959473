"""What the entries of the factory functions share."""

import math
from typing import Any

import torch

from devtest.opdb.shorthand import EVERY
from devtest.opinfo.info import Function, OpInfo, SampleGenerator

_MOST_ELEMENTS = 2**21


def factory(name: str, ref: Function | None, makes: SampleGenerator, **options: Any) -> OpInfo:
    """Describe a function that takes no tensor."""
    usual: dict[str, Any] = {
        "dtypes": EVERY,
        "is_factory_function": True,
        "supports_autograd": False,
    }
    return OpInfo(name, ref, sample_inputs_func=makes, **usual | options)


def imitation(name: str, ref: Function | None, makes: SampleGenerator, **options: Any) -> OpInfo:
    """Describe a function or method that takes no more than its dtype or shape from a tensor."""
    usual = {
        "op": getattr(torch.Tensor, name, None),
        "is_factory_function": False,
        "supports_out": False,
    }
    return factory(name, ref, makes, **usual | options)


def is_affordable(*sizes: float) -> bool:
    """Derived arguments reach 2**31, and here they are sizes."""
    return math.prod(max(abs(size), 1) for size in sizes) <= _MOST_ELEMENTS
