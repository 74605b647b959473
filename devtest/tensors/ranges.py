"""Which values of a dtype lie in ``[low, high)``, worked out exactly."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch


class FloatFormat(NamedTuple):
    """The finite values of a floating dtype, or of one part of a complex dtype."""

    fraction_bits: int
    tiny: float
    max: float

    def snap(self, value: float, rounding: Callable[[float], int]) -> float:
        """Round to a value of this format with ``math.floor``, ``math.ceil`` or ``round``."""
        exponent = math.frexp(max(abs(value), self.tiny))[1] - 1
        spacing = math.ldexp(1.0, exponent - self.fraction_bits)
        return rounding(value / spacing) * spacing

    def ends(self, low: float, high: float) -> tuple[float, float]:
        """Return the least value that is at least ``low`` and the greatest below ``high``."""
        least = self.snap(max(low, -self.max), math.ceil)
        if least < low:  # An integer that float64 rounded down.
            least = self.snap(math.nextafter(least, math.inf), math.ceil)
        greatest = self.snap(min(high, self.max), math.floor)
        if greatest >= high:
            below = math.nextafter(greatest, -math.inf)
            greatest = self.snap(below, math.floor) if math.isfinite(below) else below
        return least, greatest


# The widths are spelled out because finfo.eps is wrong for float8_e5m2fnuz.
FLOAT_FORMATS = {
    dtype: FloatFormat(bits, torch.finfo(dtype).tiny, torch.finfo(dtype).max)
    for bits, dtypes in {
        2: (torch.float8_e5m2, torch.float8_e5m2fnuz),
        3: (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
        7: (torch.bfloat16,),
        10: (torch.float16, torch.complex32),
        23: (torch.float32, torch.complex64),
        52: (torch.float64, torch.complex128),
    }.items()
    for dtype in dtypes
}

# Half-open. torch.randint cannot draw the greatest int64, and a range that did would change the
# other values that a seed gives.
INTEGER_LIMITS = {
    torch.bool: (0, 2),
    torch.int8: (-(2**7), 2**7),
    torch.int16: (-(2**15), 2**15),
    torch.int32: (-(2**31), 2**31),
    torch.int64: (-(2**63), 2**63 - 1),
    torch.uint8: (0, 2**8),
    torch.uint16: (0, 2**16),
    torch.uint32: (0, 2**32),
    torch.uint64: (0, 2**64),
}


def check_order(low: float, high: float) -> None:
    """Raise unless ``low < high``."""
    if low != low or high != high:
        raise ValueError(f"`low` and `high` cannot be NaN, but got {low=} and {high=}")
    if low >= high:
        raise ValueError(f"`low` must be less than `high`, but got {low} >= {high}")


def check_overlap(dtype: torch.dtype, low: float, high: float, limits: tuple[float, float]) -> None:
    """Raise if the range lies beyond the ``limits`` of the dtype."""
    if high < limits[0] or low >= limits[1]:
        raise ValueError(
            f"The value interval specified by `low` and `high` is [{low}, {high}), "
            f"but {dtype} only supports [{limits[0]}, {limits[1]})"
        )


def check_occupied(
    dtype: torch.dtype, low: float, high: float, ends: tuple[float, float], exclude_zero: bool
) -> None:
    """Raise if there is nothing to draw from the least to the greatest value, ``ends``."""
    if ends[0] > ends[1]:
        raise ValueError(f"{dtype} has no value in [{low}, {high}). Widen the range.")
    if exclude_zero and ends == (0, 0):
        raise ValueError(
            f"{dtype} has no value but zero in [{low}, {high}). "
            "Widen the range, or drop `exclude_zero`."
        )


def nearest_nonzero(step: float, least: float, greatest: float) -> float:
    """Return what stands in for zero: ``step``, or failing that the best value in the range."""
    return max(least, min(step, greatest)) if greatest > 0 else min(greatest, max(-step, least))
