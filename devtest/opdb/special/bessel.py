"""The Bessel and Airy functions."""

from typing import Any

import torch

from devtest.opdb.shorthand import defect, forward_defect, scipy_special as sp
from devtest.opdb.special.defaults import POSITIVE, REAL_WITHOUT_16_BITS, SMALL_ERROR, real_unary
from devtest.opdb.ufunc_helpers import NO_GRADIENT, float_unary, for_any_element, overflows_early
from devtest.opinfo.families import UnaryUfuncInfo
from devtest.opinfo.info import Function
from devtest.opinfo.skips import SkipInfo
from devtest.tensors.dtype_sets import floating_types

# The second derivatives of i0 and i0e need the first of i1 and i1e, which lack 16-bit kernels.
_NO_16_BIT_GRADGRAD = SkipInfo(
    test_name="test_second_derivative",
    device_type="cpu",
    dtypes=[torch.float16, torch.bfloat16],
    expected_failure=True,
)
_NO_16_BIT_FORWARD_OVER_REVERSE = forward_defect(
    "its backward needs a 16-bit kernel that is missing",
    match='"i1e?_backward" not implemented',
    dtypes=[torch.float16, torch.bfloat16],
    derivative=2,
    all_devices=False,
)
_BESSEL_IS_ROUGH = defect(
    "it is right to only 6 or 7 digits in float64 for arguments from 2 to 16",
    when=for_any_element(lambda x: (x.abs() > 2) & (x.abs() < 16)),
    dtypes=[torch.float64],
    match=SMALL_ERROR,
    on_cuda=True,
)


def _forward_only(name: str, ref: Function, **options: Any) -> UnaryUfuncInfo:
    return float_unary(
        f"special.{name}", ref, dtypes=REAL_WITHOUT_16_BITS, **NO_GRADIENT, **options
    )


OPS = [
    real_unary(
        "i0",
        sp.i0,
        "special.i0",
        defects=[overflows_early(on_cuda=True), _NO_16_BIT_FORWARD_OVER_REVERSE],
        skips=[_NO_16_BIT_GRADGRAD],
    ),
    real_unary(
        "special.i0e",
        sp.i0e,
        defects=[_NO_16_BIT_FORWARD_OVER_REVERSE],
        skips=[_NO_16_BIT_GRADGRAD],
    ),
    real_unary(
        "special.i1",
        sp.i1,
        defects=[overflows_early(on_cuda=True)],
        backward_dtypes=floating_types(),
    ),
    real_unary("special.i1e", sp.i1e, backward_dtypes=floating_types()),
    _forward_only("airy_ai", lambda x: sp.airy(x)[0], defects=[_BESSEL_IS_ROUGH]),
    _forward_only("bessel_j0", sp.j0, defects=[_BESSEL_IS_ROUGH]),
    _forward_only("bessel_j1", sp.j1, defects=[_BESSEL_IS_ROUGH]),
    _forward_only("bessel_y0", sp.y0, domain=POSITIVE, defects=[_BESSEL_IS_ROUGH]),
    _forward_only("bessel_y1", sp.y1, domain=POSITIVE, defects=[_BESSEL_IS_ROUGH]),
    _forward_only("modified_bessel_i0", sp.i0, defects=[overflows_early(on_cuda=True)]),
    _forward_only("modified_bessel_i1", sp.i1, defects=[overflows_early(on_cuda=True)]),
    _forward_only("modified_bessel_k0", sp.k0, domain=POSITIVE),
    _forward_only("modified_bessel_k1", sp.k1, domain=POSITIVE),
    _forward_only("scaled_modified_bessel_k0", sp.k0e, domain=POSITIVE),
    _forward_only("scaled_modified_bessel_k1", sp.k1e, domain=POSITIVE),
    _forward_only("spherical_bessel_j0", lambda x: sp.spherical_jn(0, x)),
]
