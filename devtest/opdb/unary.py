"""Elementwise functions of one tensor."""

import numpy as np
import torch

from devtest.opdb.shorthand import EVERY, FLOAT_VALUED
from devtest.opinfo.elementwise import UnaryUfuncInfo

OPS = [
    UnaryUfuncInfo(
        "asinh",
        np.arcsinh,
        aliases=["arcsinh"],
        dtypes=EVERY,
        dtypesIfCUDA=[*EVERY, torch.complex32],
        supports_inplace_autograd=False,
        **FLOAT_VALUED,
    ),
]
