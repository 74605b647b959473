"""The rule itself, on two Python numbers. Every faster path defers to it when in doubt."""

import math
from fractions import Fraction
from typing import Any, Literal

from devtest.compare.tolerance import Tolerance

Number = Any  # bool, int, float, complex, or NumPy's extended floats

NanRule = Literal[False, True, "by part"]
"""Whether NaN matches NaN. ``"by part"`` asks that complex values have it in the same part."""

PYTHON_NUMBERS = frozenset({bool, int, float, complex})
EXACT_IN_FLOAT64 = 2**53


def is_close(actual: Number, expected: Number, tolerance: Tolerance, nan_rule: NanRule) -> bool:
    """Judge integers exactly, and floats as float64 would if it could not overflow."""
    rtol, atol = tolerance.rtol, tolerance.atol
    kind = type(actual)
    if kind is int is type(expected):
        if not rtol:
            return bool(abs(actual - expected) <= atol)
    elif (kind is float is type(expected)) or not _needs_fractions(actual, expected):
        try:
            difference, size = abs(actual - expected), abs(expected)
        except OverflowError:  # The modulus of a complex number.
            difference = size = math.inf
        if difference < math.inf > size:
            return bool(difference <= (atol + rtol * size if size else atol))
    if actual == expected:
        return True
    if actual != actual or expected != expected:
        return _nans_match(actual, expected, tolerance, nan_rule)
    if tolerance.is_exact:
        return False
    if is_infinite(actual) or is_infinite(expected):
        return False
    if math.inf in (atol, rtol):
        return atol == math.inf or bool(expected) or exact_distance(actual, 0) <= atol
    allowed = Fraction(atol) + Fraction(rtol) * exact_distance(expected, 0)
    return exact_distance(actual, expected) <= allowed


def distances(actual: Number, expected: Number) -> tuple[Number, float]:
    """Return the absolute and relative difference for a report. The first is exact for integers."""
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
    """Return ``|actual - expected|`` of finite numbers. An irrational modulus is cut short."""
    real = _fraction(actual.real) - _fraction(expected.real)
    imaginary = _fraction(actual.imag) - _fraction(expected.imag)
    if not imaginary:
        return abs(real)
    top, bottom = (real**2 + imaginary**2).as_integer_ratio()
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
