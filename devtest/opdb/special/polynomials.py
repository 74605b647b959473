"""The orthogonal polynomials, as functions of a point and a degree."""

from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import defect, scipy_special as sp
from devtest.opdb.special.defaults import REAL_WITHOUT_16_BITS
from devtest.opdb.ufunc_helpers import (
    NO_GRADIENT,
    float_binary,
    for_any_element,
    valid_reference_inputs,
)
from devtest.opinfo.families import BinaryUfuncInfo
from devtest.opinfo.info import Function
from devtest.opinfo.skips import Defect

_NAN_GIVES_GARBAGE = defect(
    "for a NaN the recurrence never starts, and an uninitialised variable is returned",
    when=for_any_element(lambda x, n: x.isnan() & (n >= 2)),
    match="NaN mismatches|Expected nan",
    all_devices=True,
)


def _is_moderate(x: Any, n: Any) -> bool:
    """Reject high degrees, which are slow, and large points, where recurrences overflow early."""
    x, n = (torch.as_tensor(each).double().abs() for each in (x, n))
    return bool((n < 100).all() and not ((x > 1e5) & x.isfinite()).any())


def _polynomial(
    name: str, evaluate: Function, domain: tuple[int, int], *defects: Defect
) -> BinaryUfuncInfo:
    """Describe ``evaluate(degree, x)``. torch truncates the degree, and gives 0 if negative."""

    def ref(x: Any, n: Any) -> Any:
        degree = np.asarray(n, np.int64)
        return np.where(degree < 0, 0, evaluate(degree.clip(0), x))

    return float_binary(
        f"special.{name}",
        ref,
        dtypes=REAL_WITHOUT_16_BITS,
        lhs_make_tensor_kwargs=dict(zip(("low", "high"), domain, strict=True)),
        rhs_make_tensor_kwargs={"low": 0, "high": 12},
        valid=_is_moderate,
        reference_inputs_func=valid_reference_inputs,
        supports_one_python_scalar=True,
        defects=defects,
        **NO_GRADIENT,
    )


def _chebyshev_v(n: Any, x: Any) -> Any:
    return sp.eval_chebyu(n, x) - sp.eval_chebyu(n - 1, x)


def _chebyshev_w(n: Any, x: Any) -> Any:
    return sp.eval_chebyu(n, x) + sp.eval_chebyu(n - 1, x)


def _shifted(evaluate: Function) -> Function:
    return lambda n, x: evaluate(n, 2 * x - 1)


def _cancels_next_to(start: int) -> Defect:
    return defect(
        "next to the start of its interval it divides by the sine of an angle that is almost pi",
        when=for_any_element(lambda x, n: (x > start) & (x < start + 0.01) & (n > 6)),
        on_cuda=True,
    )


OPS = [
    _polynomial("chebyshev_polynomial_t", sp.eval_chebyt, (-2, 2)),
    _polynomial(
        "chebyshev_polynomial_u", sp.eval_chebyu, (-2, 2), _NAN_GIVES_GARBAGE, _cancels_next_to(-1)
    ),
    _polynomial("chebyshev_polynomial_v", _chebyshev_v, (-2, 2), _NAN_GIVES_GARBAGE),
    _polynomial("chebyshev_polynomial_w", _chebyshev_w, (-2, 2), _NAN_GIVES_GARBAGE),
    _polynomial(
        "shifted_chebyshev_polynomial_t", _shifted(sp.eval_chebyt), (-1, 2), _NAN_GIVES_GARBAGE
    ),
    _polynomial(
        "shifted_chebyshev_polynomial_u",
        _shifted(sp.eval_chebyu),
        (-1, 2),
        _NAN_GIVES_GARBAGE,
        _cancels_next_to(0),
    ),
    _polynomial(
        "shifted_chebyshev_polynomial_v", _shifted(_chebyshev_v), (-1, 2), _NAN_GIVES_GARBAGE
    ),
    _polynomial(
        "shifted_chebyshev_polynomial_w", _shifted(_chebyshev_w), (-1, 2), _NAN_GIVES_GARBAGE
    ),
    _polynomial("hermite_polynomial_h", sp.eval_hermite, (-3, 3)),
    _polynomial("hermite_polynomial_he", sp.eval_hermitenorm, (-3, 3)),
    _polynomial("laguerre_polynomial_l", sp.eval_laguerre, (-2, 9), _NAN_GIVES_GARBAGE),
    _polynomial("legendre_polynomial_p", sp.eval_legendre, (-2, 2), _NAN_GIVES_GARBAGE),
]
