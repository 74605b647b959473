"""Tolerances, and the rule that says whether two numbers are close.

``is_close`` is the definition. The vectorized code calls it for any element that it cannot decide.
"""

import dataclasses
import datetime
import math
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch

from devtest.tensors.dtype_sets import dtype_name

Number = Any  # bool, int, float, complex, or NumPy's extended floats

NanRule = Literal[False, True, "by part"]
"""Whether NaN matches NaN. With ``"by part"``, complex values must have it in the same part."""

PYTHON_NUMBERS = frozenset({bool, int, float, complex})
EXACT_IN_FLOAT64 = 2**53

# Vectorized code has rounding errors, so it trusts a result only if that is far from the limit:
# by the fraction _MARGIN (16 float32 ulps), plus _TINY to cover underflow. _HUGE keeps the limit
# from overflowing.
_MARGIN = 2.0**-19
_TINY = 1e-30
_HUGE = 1e30


@dataclasses.dataclass(frozen=True, eq=False)
class Tolerance:
    """The terms of ``|actual - expected| <= atol + rtol * |expected|``."""

    rtol: float
    atol: float
    origin: str
    """Where the values came from, for the failure message."""

    @cached_property
    def is_exact(self) -> bool:
        return not (self.rtol or self.atol)

    @cached_property
    def tightened(self) -> tuple[float, float]:
        """Slightly smaller (rtol, atol). Values within them are close, despite any rounding."""
        rtol, atol = (min(term, _HUGE) * (1 - _MARGIN) for term in (self.rtol, self.atol))
        return rtol if rtol > _TINY else 0.0, atol - _TINY

    @cached_property
    def widened(self) -> tuple[float, float]:
        """Slightly larger (rtol, atol). Finite values beyond them are certainly not close."""
        terms = (self.rtol, self.atol)
        rtol, atol = (term * (1 + _MARGIN) + _TINY if term < _HUGE else math.inf for term in terms)
        return rtol, atol


_cached_tolerance = lru_cache(maxsize=256, typed=True)(Tolerance)

EXACT = Tolerance(0.0, 0.0, "exact by default")

# (rtol, atol), as in torch. Every other dtype, the float8 family included, is exact by default.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def given_tolerance(rtol: Any, atol: Any) -> Tolerance | None:
    """Validate a call's ``rtol`` and ``atol``, and return their tolerance. None means the defaults.

    The same arguments give the same object, so it can be part of a cache key.
    """
    if rtol is None and atol is None:
        return None
    if rtol is None or atol is None:
        absent = "rtol" if rtol is None else "atol"
        raise ValueError(
            f"Both 'rtol' and 'atol' must be either specified or omitted, but got no {absent}. "
            f"Pass {absent}=0 to leave that term out."
        )
    terms = checked_tolerance(rtol, "rtol"), checked_tolerance(atol, "atol")
    return _cached_tolerance(*terms, "given in the call")


def checked_tolerance(value: Any, name: str) -> float:
    """Validate one ``rtol`` or ``atol`` and return it as a Python number. An int stays exact."""
    number: float
    if type(value) is float or type(value) is int:
        number = value
    elif is_time(value):
        raise ValueError(
            f"{name} must be a number, but got {value!r}. Dates and durations are compared "
            "exactly. To allow a difference, divide both sides by a unit, such as "
            "np.timedelta64(1, 'ms'), and give the tolerance in that unit."
        )
    else:
        number = int(value) if isinstance(value, (int, np.integer)) else float(value)
    if not number >= 0:
        raise ValueError(f"{name} must be zero or positive, but got {value}.")
    return number


def default_tolerance(first: torch.dtype, second: torch.dtype) -> Tolerance:
    """Return the looser of two dtypes' defaults."""
    return max(_default(first), _default(second), key=lambda default: default.rtol)


def _default(dtype: torch.dtype) -> Tolerance:
    terms = _DEFAULTS.get(dtype.to_real() if dtype.is_complex else dtype)
    return Tolerance(*terms, f"the {dtype_name(dtype)} default") if terms else EXACT


def is_inexact(dtype: torch.dtype) -> bool:
    """Return whether a dtype is floating or complex."""
    return dtype.is_floating_point or dtype.is_complex


def is_time(value: object) -> bool:
    """Return whether a value is a date or a duration, or an array of them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "mM"
    return isinstance(value, datetime.timedelta | datetime.date)


def is_close(actual: Number, expected: Number, tolerance: Tolerance, nan_rule: NanRule) -> bool:
    """Return whether ``|actual - expected| <= atol + rtol * |expected|``.

    Integers are compared exactly. Floats are compared in float64, or as fractions on overflow.
    """
    rtol, atol = tolerance.rtol, tolerance.atol
    kind = type(actual)
    if kind is int and type(expected) is int:
        if not rtol:
            return bool(abs(actual - expected) <= atol)
    elif (kind is float and type(expected) is float) or not _needs_fractions(actual, expected):
        try:
            difference, size = abs(actual - expected), abs(expected)
        except OverflowError:  # The modulus of a complex number.
            difference = size = math.inf
        if difference < math.inf and size < math.inf:
            return bool(difference <= (atol + rtol * size if size else atol))
    if actual == expected:
        return True
    if actual != actual or expected != expected:
        return _nans_match(actual, expected, tolerance, nan_rule)
    if tolerance.is_exact or is_infinite(actual) or is_infinite(expected):
        return False
    if math.inf in (atol, rtol):
        return atol == math.inf or bool(expected) or exact_distance(actual, 0) <= atol
    allowed = Fraction(atol) + Fraction(rtol) * exact_distance(expected, 0)
    return exact_distance(actual, expected) <= allowed


def distances(actual: Number, expected: Number) -> tuple[Number, float]:
    """Return the absolute and the relative difference. The first is exact for integers."""
    absolute = math.inf
    try:
        absolute = abs(actual - expected)
        mixed = type(actual) is not type(expected) and type(absolute) is float
        if mixed and absolute < math.inf and _needs_fractions(actual, expected):
            absolute = float(exact_distance(actual, expected))
        return absolute, absolute / abs(expected) if expected else math.inf
    except OverflowError:
        return absolute, math.inf


def exact_distance(actual: Number, expected: Number) -> Fraction:
    """Return ``|actual - expected|`` of finite numbers. An irrational modulus is truncated."""
    real = _fraction(actual.real) - _fraction(expected.real)
    imaginary = _fraction(actual.imag) - _fraction(expected.imag)
    if not imaginary:
        return abs(real)
    top, bottom = (real**2 + imaginary**2).as_integer_ratio()
    # Scale by 2**256, so that the integer square root has 128 extra bits.
    return Fraction(math.isqrt(top * bottom << 256), bottom << 128)


def is_infinite(number: Number) -> bool:
    return bool(abs(number.real) == math.inf or abs(number.imag) == math.inf)


def _fraction(number: Number) -> Fraction:
    return Fraction(*number.as_integer_ratio())


def _needs_fractions(actual: Number, expected: Number) -> bool:
    if isinstance(actual, int):
        return isinstance(expected, int) or abs(actual) > EXACT_IN_FLOAT64
    return isinstance(expected, int) and abs(expected) > EXACT_IN_FLOAT64


def _nans_match(actual: Number, expected: Number, tolerance: Tolerance, rule: NanRule) -> bool:
    if not rule or actual == actual or expected == expected:
        return False
    if rule is True:
        return True
    real = is_close(actual.real, expected.real, tolerance, True)
    return real and is_close(actual.imag, expected.imag, tolerance, True)
