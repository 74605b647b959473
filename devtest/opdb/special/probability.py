"""The error function, the normal distribution, and functions of probabilities."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from devtest.opdb.shorthand import REAL_AND_BOOL, Make, defect, samples, scipy_special as sp
from devtest.opdb.special.defaults import REAL_WITHOUT_16_BITS, real_unary
from devtest.opdb.ufunc_helpers import float_binary, for_any_element, more_samples
from devtest.opinfo.sample_input import SampleInput

_LOG_NDTR_CANCELS = defect(
    "the derivative of log_ndtr takes exp(-log_ndtr(x) - x**2 / 2), which cancels far below zero",
    when=for_any_element(lambda x: x < -10),
    derivative=1,
    all_devices=True,
)


def _logit(x: Any, eps: float | None = None) -> Any:
    return sp.logit(x if eps is None else np.clip(x, eps, 1 - eps))


@more_samples
def _logit_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(3, 7, low=0, high=1), eps=0.125)


@samples
def _entr_samples(make: Make) -> Iterator[Any]:
    """Return non-negative samples. Negative inputs give -inf and have no gradient."""
    return (make(*shape, low=0) for shape in ((19,), (3, 0), ()))


OPS = [
    real_unary("erf", sp.erf, "special.erf"),
    real_unary("erfc", sp.erfc, "special.erfc"),
    real_unary("erfinv", sp.erfinv, "special.erfinv", domain=(-1, 1)),
    real_unary("special.erfcx", sp.erfcx, dtypes=REAL_WITHOUT_16_BITS),
    real_unary("special.ndtr", sp.ndtr),
    real_unary("special.ndtri", sp.ndtri, dtypes=REAL_WITHOUT_16_BITS, domain=(0, 1)),
    real_unary(
        "special.log_ndtr", sp.log_ndtr, dtypes=REAL_WITHOUT_16_BITS, defects=[_LOG_NDTR_CANCELS]
    ),
    real_unary("logit", _logit, "special.logit", domain=(0, 1), sample_inputs_func=_logit_samples),
    real_unary("special.entr", sp.entr, sample_inputs_func=_entr_samples),
    float_binary(
        "special.xlog1py",
        sp.xlog1py,
        dtypes=REAL_AND_BOOL,
        rhs_make_tensor_kwargs={"low": -0.99},
        supports_one_python_scalar=True,
    ),
]
