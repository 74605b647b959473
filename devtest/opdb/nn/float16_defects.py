"""Two defects that many of torch's layers have in float16."""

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
    """Declare that an intermediate value overflows float16, by default only for large inputs."""
    reason = f"{what} overflows float16, though the result would not"
    return defect(reason, when=when, dtypes=[torch.float16], **narrow)


def epsilon_underflows(when: Function, **narrow: Any) -> Defect:
    """Declare a division by zero, caused by an epsilon of 1e-12 that underflows in float16."""
    reason = "its epsilon is 0 in float16, so that it divides by zero"
    return defect(reason, when=when, dtypes=[torch.float16], match="(?i)nan|inf", **narrow)
