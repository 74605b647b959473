"""Elementwise functions of two tensors."""

import unittest
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import FLOAT_VALUED, REAL_AND_BOOL
from devtest.opinfo.elementwise import BinaryUfuncInfo
from devtest.opinfo.rules import DecorateInfo

# A skip and not an expected failure, since whether it shows depends on the seed.
_ATAN2_OVERFLOWS = unittest.skip(
    "torch's backward takes 1 / (x**2 + y**2) in float16, which overflows for inputs below 0.004"
)


def _xlogy(x: Any, y: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.where((x == 0) & ~np.isnan(y), 0.0, x * np.log(y, dtype=np.float64))


OPS = [
    BinaryUfuncInfo(
        "atan2",
        np.arctan2,
        aliases=["arctan2"],
        dtypes=REAL_AND_BOOL,
        supports_rhs_python_scalar=False,
        skips=[
            DecorateInfo(_ATAN2_OVERFLOWS, test_name=name, dtypes=[torch.float16])
            for name in ("test_first_derivative", "test_second_derivative")
        ],
        **FLOAT_VALUED,
    ),
    BinaryUfuncInfo(
        "xlogy",
        _xlogy,
        aliases=["special.xlogy"],
        dtypes=REAL_AND_BOOL,
        rhs_make_tensor_kwargs={"low": 0.01},
        supports_one_python_scalar=True,
        **FLOAT_VALUED,
    ),
]
