"""The gamma function and its relatives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import FLOATS, REAL, defect, errors, scipy_special as sp
from devtest.opdb.special.defaults import POSITIVE, REAL_WITHOUT_16_BITS, SMALL_ERROR, real_unary
from devtest.opdb.ufunc_helpers import (
    NOT_FINITE,
    TENSORS_ONLY,
    for_any_element,
    promoting_to_float,
    with_keywords,
)
from devtest.opinfo.families import (
    BinaryUfuncInfo,
    UnaryUfuncInfo,
    sample_inputs_elementwise_binary,
)
from devtest.opinfo.info import Function
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect

_TRIGAMMA_IS_ROUGH = defect(
    "trigamma cuts its series short, and is right to only 9 digits in float64",
    when=lambda x, n: n == 1,
    dtypes=[torch.float64],
    match=SMALL_ERROR,
    on_cuda=True,
)
_TRIGAMMA_MISSES_POLES = defect(
    "trigamma is finite at the negative integers, where it has poles",
    when=lambda x, n: n == 1 and ((x < 0) & (x.double() % 1 == 0)).any(),
    match="Infinity mismatches|Expected inf",
    on_cuda=True,
)
_POLYGAMMA_AT_INFINITY = defect(
    "polygamma of order 2 or more is NaN at infinity, and not 0",
    when=lambda x, n: n > 1 and x.isposinf().any(),
    match=NOT_FINITE,
    on_cuda=True,
)
_POLYGAMMA_UNDERFLOWS = defect(
    "polygamma rounds zeta(n + 1, x) to float16 before it multiplies by n!",
    when=lambda x, n: n > 4,
    dtypes=[torch.float16],
)
_ZETA_OF_HUGE_OPERANDS = defect(
    "zeta is NaN, and not 0, where an operand is huge or infinite",
    when=for_any_element(lambda x, q: torch.maximum(x, q) > 1e19),
    match=NOT_FINITE,
    on_cuda=True,
)
_IGAMMA_IS_ROUGH = defect(
    "the incomplete gamma functions are right to only 10 digits in float64 for large a near x",
    when=for_any_element(lambda a, x: (a > 20) & ((x - a).abs() < 0.3 * a)),
    dtypes=[torch.float64],
    match=SMALL_ERROR,
    on_cuda=True,
)
_IGAMMAC_LOSES_A = defect(
    "igammac rounds 1 + a, and so loses its digits for a tiny a",
    when=for_any_element(lambda a, x: (a < 1e-3) & (x <= 1.1)),
    match=SMALL_ERROR,
    on_cuda=True,
)


def _polygamma(name: str, n: int, variant: str) -> UnaryUfuncInfo:
    function = torch.special.polygamma if "." in name else torch.polygamma
    return real_unary(
        name,
        lambda x, n: sp.polygamma(n, x),
        op=lambda x, n, **out: function(n, x, **out),
        variant_test_name=f"{variant}_n_{n}",
        domain=POSITIVE if n > 1 else (None, None),
        error_inputs_func=errors(lambda make: [((make(3), -1), "does not support negative n")]),
        defects=[
            _TRIGAMMA_IS_ROUGH,
            _TRIGAMMA_MISSES_POLES,
            _POLYGAMMA_AT_INFINITY,
            _POLYGAMMA_UNDERFLOWS,
        ],
        **with_keywords(n=n),
    )


def _lgamma(x: Any) -> Any:
    """Return log-gamma as C defines it, which is +inf at -inf. SciPy gives -inf."""
    return np.where(np.isinf(x), np.inf, sp.gammaln(x))


def _multigammaln(x: Any, p: int) -> Any:
    require(0 < p < 100, "a small positive p")
    terms = _lgamma(x[..., None] - np.arange(p) / 2)
    return terms.sum(-1) + p * (p - 1) / 4 * np.log(np.pi)


def _mvlgamma(p: int) -> UnaryUfuncInfo:
    return real_unary(
        "mvlgamma",
        _multigammaln,
        "special.multigammaln",
        variant_test_name=f"mvlgamma_p_{p}",
        dtypes=REAL,
        domain=((p + 1) // 2, None),
        valid=lambda x, p: (x > (p - 1) / 2).all(),
        error_inputs_func=errors(lambda make: [((make(3), 0), "p has to be greater than")]),
        **with_keywords(p=p),
    )


def _with_constant_parameter(*args: Any, **kwargs: Any) -> Iterator[SampleInput]:
    """Yield the usual samples, for a function with no derivative in its first operand."""
    for sample in sample_inputs_elementwise_binary(*args, **kwargs):
        sample.input.requires_grad_(False)
        yield sample


def _incomplete_gamma(name: str, ref: Function, alias: str, *defects: Defect) -> BinaryUfuncInfo:
    return BinaryUfuncInfo(
        name,
        ref,
        aliases=[alias],
        dtypes=FLOATS,
        domain=POSITIVE,
        rhs_make_tensor_kwargs={"low": 0},
        valid=lambda a, x: (x >= 0).all(),
        sample_inputs_func=_with_constant_parameter,
        defects=[_IGAMMA_IS_ROUGH, *defects],
        **TENSORS_ONLY,
    )


OPS = [
    real_unary("lgamma", _lgamma, "special.gammaln"),
    real_unary("digamma", sp.digamma, "special.psi", "special.digamma"),
    *(_polygamma("polygamma", n, "polygamma") for n in range(5)),
    _polygamma("special.polygamma", 0, "special_polygamma"),
    *map(_mvlgamma, (1, 3, 5)),
    _incomplete_gamma("igamma", sp.gammainc, "special.gammainc"),
    _incomplete_gamma("igammac", sp.gammaincc, "special.gammaincc", _IGAMMAC_LOSES_A),
    BinaryUfuncInfo(
        "special.zeta",
        promoting_to_float(sp.zeta),
        dtypes=REAL_WITHOUT_16_BITS,
        domain=(1, None),
        rhs_make_tensor_kwargs={"low": 0.25},
        valid=lambda x, q: (torch.as_tensor(q) > 0).all(),
        sample_inputs_func=_with_constant_parameter,
        supports_one_python_scalar=True,
        promotes_int_to_float=True,
        defects=[_ZETA_OF_HUGE_OPERANDS],
    ),
]
