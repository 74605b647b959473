"""CUDA's libdevice in NumPy, with the special values that the CUDA Math API documents.

A float32 function is computed in float64 and rounded once, so it lacks the few ulps of error
that it has on a GPU. Subnormal numbers are not flushed to zero.
"""

import importlib
import re
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np
from numpy import ndarray

_Function = Callable[..., ndarray]


@cache
def find_function(symbol: str) -> _Function | None:
    """Return the function for a symbol such as ``__nv_tanhf``, or None if there is none.

    The function takes arrays of the symbol's argument types. The caller casts its result to the
    symbol's result type, and silences NumPy's floating-point warnings.
    """
    name = symbol.removeprefix("__nv_")
    if name in _DTYPE_SPECIFIC:
        return _DTYPE_SPECIFIC[name]
    if match := re.fullmatch(r"(\w+)_(r[nzdu])", name):
        return _find_rounded(match[1], match[2])
    name = name.removeprefix("fast_")
    # The whole name comes first, because "erf" and "isinf" end in what looks like a suffix.
    for stem in (name, name.removesuffix("f"), name.removesuffix("d")):
        if stem in _MATH:
            return partial(_in_float64, _MATH[stem])
    return None


def _find_rounded(name: str, mode: str) -> _Function | None:
    """Look up a conversion or an arithmetic operation that names its rounding mode."""
    source, _, target = name.partition("2")
    if target in _INTEGERS:
        return lambda x: _to_integer(_TO_INTEGRAL[mode](x), _INTEGERS[target])
    if target and mode == "rn":
        return lambda x: x.astype(np.float32 if target == "float" else np.float64)
    if target == "float" and source in ("double", "int", "uint"):
        return lambda x: _to_float32(x.astype(np.float64), mode)
    operation = name.removesuffix("f") if name.startswith("fma") else name[1:]
    if operation not in _ARITHMETIC:
        return None
    if name.startswith("d") or name == "fma":
        # Directed rounding would need a type that is wider than float64.
        return _ARITHMETIC[operation] if mode == "rn" else None
    return partial(_float32_arithmetic, operation, mode)


def _in_float64(function: _Function, *arguments: ndarray) -> ndarray:
    return function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))


def _float32_arithmetic(operation: str, mode: str, *arguments: ndarray) -> ndarray:
    x = [argument.astype(np.float64) for argument in arguments]
    if operation == "fma":
        a, b = x[0] * x[1], x[2]
    elif operation in ("add", "sub"):
        a, b = x[0], x[1] if operation == "add" else -x[1]
    else:
        # An inexact quotient or root is never near enough to a float32 to round twice wrongly.
        return _to_float32(_ARITHMETIC[operation](*x), mode)
    # The negations make x - x a negative zero, which rounding down requires.
    return _to_float32(-_add_to_odd(-a, -b) if mode == "rd" else _add_to_odd(a, b), mode)


def _to_float32(x: ndarray, mode: str) -> ndarray:
    nearest = x.astype(np.float32)
    if mode == "rn":
        return nearest
    if mode == "rz":
        return np.where(abs(nearest) > abs(x), np.nextafter(nearest, 0), nearest)
    if mode == "rd":
        return np.where(nearest > x, np.nextafter(nearest, -np.inf), nearest)
    return np.where(nearest < x, np.nextafter(nearest, np.inf), nearest)


def _to_integer(x: ndarray, dtype: str) -> ndarray:
    """Convert whole numbers as PTX's ``cvt`` does: it saturates, and NaN depends on the types."""
    limits = np.iinfo(dtype)
    result = np.where(x > limits.min, x, limits.min).astype(dtype)
    result[x >= float(limits.max + 1)] = limits.max
    has_64_bits = x.itemsize == 8 or limits.bits == 64
    result[np.isnan(x)] = (limits.min or 1 << (limits.bits - 1)) if has_64_bits else 0
    return result


def _two_sum(a: ndarray, b: ndarray) -> tuple[ndarray, ndarray]:
    """Return the rounded sum and its exact error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _add_to_odd(a: ndarray, b: ndarray) -> ndarray:
    """Add, and set the last bit if the sum is inexact, so that a second rounding is correct."""
    total, error = _two_sum(a, b)
    moves = (abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def _halves(x: ndarray) -> tuple[ndarray, ndarray]:
    """Split the significand in two, so that products of the parts are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma64(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    """Compute ``a * b + c`` with one rounding, or two if the result is subnormal."""
    (x, a_exponent), (y, b_exponent), (z, c_exponent) = np.frexp(a), np.frexp(b), np.frexp(c)
    # Scaling avoids overflow. A term far below the other one only breaks ties, so it is clamped.
    exponent = np.maximum(a_exponent + b_exponent, c_exponent)
    x = np.ldexp(x, np.maximum(a_exponent + b_exponent - exponent, -300))
    z = np.ldexp(z, np.maximum(c_exponent - exponent, -300))
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product_error = x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low
    total, sum_error = _two_sum(x * y, z)
    fused = np.ldexp(total + _add_to_odd(sum_error, product_error), exponent)
    is_exact = (x * y == 0) | ~np.isfinite(x * y)
    return np.asarray(np.select([is_exact, c == 0, np.isinf(c)], [a * b + c, a * b, c], fused))


def _round(x: ndarray) -> ndarray:
    fraction, whole = np.modf(x)
    return np.asarray(np.where(abs(fraction) >= 0.5, whole + np.sign(x), whole))


def _remainder(x: ndarray, y: ndarray) -> ndarray:
    size = abs(y)
    rest = np.fmod(abs(x), size)
    has_odd_quotient = np.fmod(abs(x), 2 * size) >= size
    rounds_up = (2 * rest > size) | ((2 * rest == size) & has_odd_quotient)
    rest = np.where(rounds_up, rest - size, rest)
    return np.asarray(np.where(np.signbit(x), -rest, rest))


def _sinpi(x: ndarray) -> ndarray:
    whole = np.rint(x)
    value = np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))
    return np.asarray(np.where(value == 0, np.copysign(0, x), value))


def _cospi(x: ndarray) -> ndarray:
    return _sinpi(0.5 - abs(_remainder(x, np.array(2.0))))


def _logb(x: ndarray) -> ndarray:
    return np.asarray(np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(abs(x))))


def _special(name: str, *arguments: ndarray) -> ndarray:
    return np.asarray(getattr(importlib.import_module("scipy.special"), name)(*arguments))


def _with_limits(name: str, negative: float, positive: float) -> _Function:
    """Return a SciPy function with its values at the infinities, where SciPy has NaN."""
    return lambda x: np.select([x == -np.inf, x == np.inf], [negative, positive], _special(name, x))


def _bessel(name: str, order: ndarray, x: ndarray) -> ndarray:
    vanishes = np.isinf(x) if name == "jv" else x == np.inf
    return np.select([order < 0, vanishes], [np.nan, 0.0], _special(name, order, x))


def _unsigned(x: ndarray) -> ndarray:
    return x.view(f"u{x.itemsize}")


def _clz(x: ndarray) -> ndarray:
    filled = reduce(lambda bits, shift: bits | bits >> shift, (1, 2, 4, 8, 16, 32), _unsigned(x))
    return np.asarray(np.bitwise_count(~filled))


def _brev(x: ndarray) -> ndarray:
    bits = np.unpackbits(x.byteswap().ravel().view(np.uint8))
    return np.packbits(bits, bitorder="little").view(x.dtype).reshape(x.shape)


def _mul64hi(a: ndarray, b: ndarray) -> ndarray:
    (a_high, a_low), (b_high, b_low) = divmod(_unsigned(a), 2**32), divmod(_unsigned(b), 2**32)
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + middle % 2**32 >> 32)
    # A negative factor was read as 2**64 too large.
    return np.asarray(high - (a < 0) * _unsigned(b) - (b < 0) * _unsigned(a))


def _byte_perm(low: ndarray, high: ndarray, selector: ndarray) -> ndarray:
    source = high.astype(np.int64) << 32 | _unsigned(low)
    chosen = [(source >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4)]
    return np.asarray(sum(chosen))


def _for_names(names: str, function: _Function) -> dict[str, _Function]:
    return dict.fromkeys(names.split(), function)


_INTEGERS = {"int": "int32", "uint": "uint32", "ll": "int64", "ull": "uint64"}
_TO_INTEGRAL: dict[str, _Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_ARITHMETIC: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": _fma64,
}
_NUMPY_NAMES = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor
    fmod hypot isfinite isinf isnan ldexp log log10 log1p log2 rint signbit sin sinh sqrt tan tanh
    trunc
"""
_MATH: dict[str, _Function] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{name: partial(_special, name) for name in ("erf", "erfc", "erfcinv", "erfcx")},
    # np.power takes a square root for a broadcast 0.5, which is wrong at -0.0 and -inf.
    **_for_names("pow powi", np.float_power),
    **_for_names("norm3d norm4d", lambda *x: reduce(np.hypot, x)),
    **_for_names("rhypot rnorm3d rnorm4d", lambda *x: 1 / reduce(np.hypot, x)),
    "cospi": _cospi,
    "cyl_bessel_i0": _with_limits("i0", np.inf, np.inf),
    "cyl_bessel_i1": _with_limits("i1", -np.inf, np.inf),
    "erfinv": lambda x: np.copysign(_special("erfinv", x), x),
    "exp10": partial(np.float_power, 10.0),
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "finite": np.isfinite,
    "ilogb": lambda x: _to_integer(_logb(x), "int32"),
    "j0": _with_limits("j0", 0.0, 0.0),
    "j1": _with_limits("j1", -0.0, 0.0),
    "jn": partial(_bessel, "jv"),
    "lgamma": _with_limits("gammaln", np.inf, np.inf),
    "llrint": lambda x: _to_integer(np.rint(x), "int64"),
    "llround": lambda x: _to_integer(_round(x), "int64"),
    "logb": _logb,
    "nearbyint": np.rint,
    "normcdf": partial(_special, "ndtr"),
    "normcdfinv": partial(_special, "ndtri"),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": _remainder,
    "round": _round,
    "rsqrt": _ARITHMETIC["rsqrt"],
    "saturate": lambda x: np.where(x > 0, np.minimum(x, 1), 0.0),
    "scalbn": np.ldexp,
    "sinpi": _sinpi,
    "tgamma": lambda x: np.where((x < 0) & (x == np.floor(x)), np.nan, _special("gamma", x)),
    "y0": _with_limits("y0", np.nan, 0.0),
    "y1": _with_limits("y1", np.nan, 0.0),
    "yn": partial(_bessel, "yn"),
}
"""Functions of real numbers, by the name without ``fast_`` and without the type's suffix."""

_DTYPE_SPECIFIC: dict[str, _Function] = {
    **_for_names("abs llabs", np.abs),
    **_for_names("brev brevll", _brev),
    **_for_names("clz clzll", _clz),
    **_for_names("ffs ffsll", lambda x: np.bitwise_count(_unsigned(x ^ (x - 1))) * (x != 0)),
    **_for_names("popc popcll", lambda x: np.bitwise_count(_unsigned(x))),
    **_for_names("mulhi umulhi", lambda a, b: a.astype(np.int64) * b >> 32),
    **_for_names("mul64hi umul64hi", _mul64hi),
    **_for_names("mul24 umul24", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    **_for_names("hadd uhadd", lambda a, b: a.astype(np.int64) + b >> 1),
    **_for_names("rhadd urhadd", lambda a, b: a.astype(np.int64) + b + 1 >> 1),
    **_for_names("sad usad", lambda a, b, c: abs(a.astype(np.int64) - b) + c),
    **_for_names("float_as_int float_as_uint double_as_longlong double2loint", _unsigned),
    **_for_names("int_as_float uint_as_float", lambda x: x.view(np.float32)),
    **_for_names("nextafter nextafterf", np.nextafter),
    "byte_perm": _byte_perm,
    "double2hiint": lambda x: _unsigned(x) >> 32,
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | _unsigned(low)).view("f8"),
    "longlong_as_double": lambda x: x.view(np.float64),
    "fma": _fma64,
    "fmaf": partial(_float32_arithmetic, "fma", "rn"),
    # Unlike the other fast functions, these two have special values of their own.
    "fast_fdividef": lambda x, y: np.where(abs(y) > 2.0**126, x * np.copysign(0, y), x / y),
    "fast_powf": partial(_in_float64, lambda x, y: np.exp2(y * np.log2(x))),
}
"""Functions that depend on the width of their arguments, by the whole name."""
