"""Elementwise functions of two tensors."""

from typing import Any

import numpy as np

from devtest.opdb.shorthand import FLOAT_VALUED, REAL_AND_BOOL
from devtest.opinfo.elementwise import BinaryUfuncInfo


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
