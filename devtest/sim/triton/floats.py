"""Converting between Triton's floating-point types, with the rounding of a GPU.

NumPy has no bfloat16 and no float8, so the interpreter holds their bits in unsigned integers.
"""

import functools

import numpy as np
import triton.language as tl

NUMPY_DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES[1:]},
    **{name: np.dtype(np.uint8) for name in tl.dtype.FP_TYPES if name.startswith("fp8")},
    "int1": np.dtype(bool),
    "bf16": np.dtype(np.uint16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
    "fp64": np.dtype(np.float64),
}
HELD_AS_BITS = frozenset(name for name in tl.dtype.FP_TYPES if NUMPY_DTYPES[name].kind == "u")
_POINTER = np.dtype(np.uint64)
_FLOAT8_SIGN = 0x80
_WITHOUT_NEGATIVE_ZERO = ("fp8e4b8", "fp8e5b16")  # Its bits are their only NaN.


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """Return the dtype of the array that holds values of a scalar or pointer type."""
    return NUMPY_DTYPES.get(dtype.name, _POINTER)


def decode(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """Return the numbers that ``data`` holds. Those of bfloat16 and float8 become float32."""
    if dtype.name not in HELD_AS_BITS:
        return data
    if dtype.name == "bf16":
        bits: np.ndarray = np.left_shift(data, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return _float8_values(dtype.name).take(data)


def encode(numbers: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """Round numbers to the nearest value of a floating-point type. A float8 saturates."""
    if dtype.name not in HELD_AS_BITS:
        return numbers.astype(NUMPY_DTYPES[dtype.name], copy=False)
    numbers = _to_float32(numbers)
    bits = numbers.view(np.uint32)
    upper = bits >> 16
    if dtype.name != "bf16":
        return np.asarray(_float8_codes(dtype.name).take(upper | (bits << 16 != 0)))
    upper &= 1
    upper += bits
    upper += 0x7FFF
    upper >>= 16
    result = upper.astype(np.uint16)
    result[numbers != numbers] = 0x7FFF  # The addition can carry a NaN's payload into its sign.
    return result


def encode_toward_zero(numbers: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    nearest = encode(numbers, dtype)
    is_too_large = np.abs(decode(nearest, dtype)) > np.abs(numbers)
    bits: np.ndarray = nearest.view(f"u{nearest.itemsize}") - is_too_large
    if dtype.name in _WITHOUT_NEGATIVE_ZERO:
        bits[is_too_large & (bits == _FLOAT8_SIGN)] = 0
    return bits.view(nearest.dtype)


def to_integer(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Truncate as PTX's ``cvt`` does: it saturates, at 16 bits or more, and gives 0 for NaN."""
    limits = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    wide = numbers.astype(np.float64)
    result = np.maximum(wide, limits.min).astype(limits.dtype)
    result[wide >= limits.max] = limits.max
    result[wide != wide] = 0
    return result.astype(dtype, copy=False)


def truncate_to_tf32(numbers: np.ndarray) -> np.ndarray:
    """Drop the 13 bits of each float32 that tensor cores ignore."""
    return (numbers.view(np.uint32) & 0xFFFFE000).view(np.float32)


def _to_float32(numbers: np.ndarray) -> np.ndarray:
    """Round to an odd last bit where the result is inexact, so that it can be rounded again."""
    if numbers.dtype == np.float32 or numbers.itemsize < 4:
        return numbers.astype(np.float32, copy=False)
    wide = numbers.astype(np.float64, copy=False)
    narrow = encode_toward_zero(wide, tl.float32)
    bits: np.ndarray = narrow.view(np.uint32) | (narrow != wide)
    return bits.view(np.float32)


@functools.cache
def _float8_values(name: str) -> np.ndarray:
    """Return the value of each of the 256 bit patterns."""
    dtype = tl.dtype(name)
    scale = 2**dtype.fp_mantissa_width
    exponent, mantissa = np.divmod(np.arange(_FLOAT8_SIGN), scale)
    positive = np.ldexp(
        mantissa / scale + (exponent > 0), np.maximum(exponent, 1) - dtype.exponent_bias
    )
    if name == "fp8e5":
        positive[-4:] = np.inf, np.nan, np.nan, np.nan
    elif name == "fp8e4nv":
        positive[-1] = np.nan
    values = np.concatenate([positive, -positive]).astype(np.float32)
    if name in _WITHOUT_NEGATIVE_ZERO:
        values[_FLOAT8_SIGN] = np.nan
    return values


@functools.cache
def _float8_codes(name: str) -> np.ndarray:
    """Return the nearest float8 for each upper half of a float32."""
    numbers = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    positive = _float8_values(name)[:_FLOAT8_SIGN]
    finite = positive[np.isfinite(positive)]
    midpoints = (finite[:-1] + finite[1:]) / 2
    below = np.searchsorted(midpoints, np.abs(numbers), "left")
    above = np.searchsorted(midpoints, np.abs(numbers), "right")
    codes: np.ndarray = np.where(below % 2, above, below) | np.signbit(numbers) * _FLOAT8_SIGN
    if name in _WITHOUT_NEGATIVE_ZERO:
        codes[codes == _FLOAT8_SIGN] = 0
    codes[np.isnan(numbers)] = _FLOAT8_SIGN if name in _WITHOUT_NEGATIVE_ZERO else 0x7F
    return codes.astype(np.uint8)
