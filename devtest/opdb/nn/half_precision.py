"""The two faults that many of torch's layers have in float16."""

from typing import Any

import torch

from devtest.opdb.shorthand import defect
from devtest.opinfo.info import Function
from devtest.opinfo.skips import Defect


def _is_large(*args: Any, **kwargs: Any) -> bool:
    return any(
        max(x.shape, default=0) > 1000 or (x.abs() > 100).any()
        for x in filter(torch.is_tensor, args)
    )


def overflows(what: str, when: Function | None = _is_large, **narrow: Any) -> Defect:
    """Record an intermediate that is kept in float16, which by default only large inputs show."""
    reason = f"{what} overflows float16, though the result would not"
    return defect(reason, when=when, dtypes=[torch.float16], **narrow)


def loses_its_epsilon(when: Function, **narrow: Any) -> Defect:
    """Record a division by zero that an epsilon of 1e-12 was meant to prevent."""
    reason = "its epsilon is 0 in float16, so that it divides by zero"
    return defect(reason, when=when, dtypes=[torch.float16], match="(?i)nan|inf", **narrow)
