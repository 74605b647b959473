"""Handlers for NumPy's dates and durations, which are compared exactly and whatever their units.

NumPy's own ``==`` converts to the finer unit in 64 bits, where it overflows without a warning.
"""

import datetime
from typing import Any

import numpy as np

from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import Difference, Path
from devtest.compare.objects import compare_objects
from devtest.errors import UsageError

TIME_TYPES = (np.timedelta64, np.datetime64)

_SECOND = 10**18
_ATTOSECONDS = {
    "W": 7 * 86400 * _SECOND,
    "D": 86400 * _SECOND,
    "h": 3600 * _SECOND,
    "m": 60 * _SECOND,
    "s": _SECOND,
    "ms": 10**15,
    "us": 10**12,
    "ns": 10**9,
    "ps": 10**6,
    "fs": 10**3,
    "as": 1,
}
_MONTHS = {"Y": 12, "M": 1}


def compare_times(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two values, at least one of which is a ``timedelta64`` or a ``datetime64``."""
    x, y = _as_time(actual), _as_time(expected)
    if x is None or y is None:
        compare_objects(comparison, actual, expected, path)
    elif not _match(x, y, equal_nat=bool(comparison.rules.nan)):
        headline = f"The times are not equal: {actual!r} != {expected!r}."
        comparison.report(Difference(path, headline))


def compare_time_arrays(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two arrays of one shape, both of dates or both of durations."""
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        x, y = (list(side) if side.ndim else side[()] for side in (actual, expected))
        comparison.visit(x, y, path)


def missing_unit() -> UsageError:
    """Return the error for a time against a number, to which its count would be equal by chance."""
    return UsageError(
        "A date or a duration cannot be compared with a number, which has no unit.\n"
        "Give the number one, as in np.timedelta64(5, 'ms')."
    )


def _as_time(value: Any) -> Any:
    """Return a value as one of NumPy's two types, or None to leave it to ``==``."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    if isinstance(value, TIME_TYPES):
        return value
    if type(value) is datetime.timedelta:
        return np.timedelta64(value)
    if type(value) is datetime.date or (type(value) is datetime.datetime and not value.tzinfo):
        return np.datetime64(value)
    if isinstance(value, int | float | complex | np.number | np.bool_):
        if value:
            raise missing_unit()
        return np.timedelta64(0)  # Zero is the same in every unit.
    return None


def _match(x: Any, y: Any, equal_nat: bool) -> bool:
    if type(x) is not type(y):
        return False
    if np.isnat(x) or np.isnat(y):
        return equal_nat and bool(np.isnat(x) and np.isnat(y))
    if "generic" in (np.datetime_data(x.dtype)[0], np.datetime_data(y.dtype)[0]):
        return bool(x == y)  # A duration without a unit takes that of the other.
    return _exact_value(x) == _exact_value(y)


def _exact_value(time: Any) -> tuple[int, int]:
    """Return a time as (months, attoseconds). A month is no fixed number of seconds."""
    if isinstance(time, np.datetime64) and np.datetime_data(time.dtype)[0] in _MONTHS:
        time = time.astype("datetime64[D]")
    unit, step = np.datetime_data(time.dtype)
    count = int(time.astype(np.int64)) * step
    return count * _MONTHS.get(unit, 0), count * _ATTOSECONDS.get(unit, 0)
