"""The error function, the normal distribution, and functions of probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from devtest.opdb.shorthand import REAL_AND_BOOL, Make, defect, samples, scipy_special as sp
from devtest.opdb.special.common import WIDE, smooth
from devtest.opdb.ufuncs import float_binary, more_samples, somewhere
from devtest.opinfo.sample_input import SampleInput

_LOG_NDTR_CANCELS = defect(
    "the derivative of log_ndtr takes exp(-log_ndtr(x) - x**2 / 2), which cancels far below zero",
    when=somewhere(lambda x: x < -10),
    derivative=1,
    anywhere=True,
)


def _logit(x: Any, eps: float | None = None) -> Any:
    return sp.logit(x if eps is None else np.clip(x, eps, 1 - eps))


@more_samples
def _logit_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3, 7, low=0, high=1), eps=0.125)


@samples
def _entr_samples(make: Make) -> Iterator[Any]:
    """Below zero it is -inf, which is left to the reference inputs since it has no gradient."""
    return (make(*shape, low=0) for shape in ((19,), (3, 0), ()))


OPS = [
    smooth("erf", sp.erf, "special.erf"),
    smooth("erfc", sp.erfc, "special.erfc"),
    smooth("erfinv", sp.erfinv, "special.erfinv", domain=(-1, 1)),
    smooth("special.erfcx", sp.erfcx, dtypes=WIDE),
    smooth("special.ndtr", sp.ndtr),
    smooth("special.ndtri", sp.ndtri, dtypes=WIDE, domain=(0, 1)),
    smooth("special.log_ndtr", sp.log_ndtr, dtypes=WIDE, defects=[_LOG_NDTR_CANCELS]),
    smooth("logit", _logit, "special.logit", domain=(0, 1), sample_inputs_func=_logit_samples),
    smooth("special.entr", sp.entr, sample_inputs_func=_entr_samples),
    float_binary(
        "special.xlog1py",
        sp.xlog1py,
        dtypes=REAL_AND_BOOL,
        rhs_make_tensor_kwargs={"low": -0.99},
        supports_one_python_scalar=True,
    ),
]
