"""The dtype sets and flags that many entries share."""

from typing import Any

import torch

from devtest.tensors.dtype_sets import all_types_and, complex_types

REAL = all_types_and(torch.float16, torch.bfloat16)
REAL_AND_BOOL = all_types_and(torch.float16, torch.bfloat16, torch.bool)
EVERY = REAL_AND_BOOL + complex_types()

FORWARD_AD: dict[str, Any] = {"supports_forward_ad": True, "supports_fwgrad_bwgrad": True}
"""For an operator whose derivatives can also be taken in forward mode."""
FLOAT_VALUED: dict[str, Any] = {**FORWARD_AD, "promotes_int_to_float": True}
"""For such an operator that gives floats for integers."""
