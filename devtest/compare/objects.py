"""Handlers for containers, text, sets, dates, and any other object with an ``==``."""

import dataclasses
import datetime
import difflib
import itertools
import os.path
import reprlib
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import LeafPath
from devtest.compare.tolerance import PYTHON_NUMBERS
from devtest.errors import UsageError

_MAX_DEPTH = 200
_SHORT_TEXT = 200
_MAX_SHOWN_LINES = 200
_MAX_DIFFED_LINES = 2000  # difflib is quadratic at worst.

LAZY_VALUE_ADVICE = "Pass list(...) of an iterator or a view, and await a coroutine."

TIME_TYPES = (np.timedelta64, np.datetime64)
_SECONDS = {"W": 7 * 86400, "D": 86400, "h": 3600, "m": 60} | {
    unit: Fraction(1, 1000**power)
    for power, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))
}
_MONTHS = {"Y": 12, "M": 1}

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = _SHORT_TEXT
_repr.maxlist = _repr.maxset = 20
short_repr = _repr.repr
"""A bounded ``repr`` that does not raise."""


# Containers


def compare_sequences(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    length = len(actual)
    if length != len(expected):
        headline = f"The length of the sequences mismatch: {length} != {len(expected)}."
        detail = f"{reprlib.repr(actual)} vs {reprlib.repr(expected)}"
        comparison.report_other(path, headline, detail)
        return
    parts = zip(range(length), actual, expected, strict=False)
    _walk(comparison, actual, expected, path, "index", parts)


def compare_mappings(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    keys, expected_keys = list(actual.keys()), list(expected.keys())
    if keys != expected_keys and (unshared := set(keys).symmetric_difference(expected_keys)):
        detail = (
            f"Missing keys in the actual mapping: {[k for k in expected_keys if k in unshared]}\n"
            f"Additional keys in the actual mapping: {[k for k in keys if k in unshared]}"
        )
        comparison.report_other(path, "The keys of the mappings do not match.", detail)
        keys = [key for key in keys if key not in unshared]
    parts = ((key, actual[key], expected[key]) for key in keys)
    _walk(comparison, actual, expected, path, "key", parts)


def compare_dataclasses(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    fields = dataclasses.fields(actual)
    attributes = {name for side in (actual, expected) for name in getattr(side, "__dict__", ())}
    other_state = attributes - {field.name for field in fields}
    if other_state and not hasattr(actual.__eq__, "__code__"):  # As in an nn.Module.
        compare_objects(comparison, actual, expected, path)
        return
    names = [field.name for field in fields if field.compare]
    parts = ((name, getattr(actual, name), getattr(expected, name)) for name in names)
    _walk(comparison, actual, expected, path, "field", parts)


def _walk(
    comparison: Comparison,
    actual: object,
    expected: object,
    path: LeafPath,
    step: str,
    parts: Iterable[tuple[Any, Any, Any]],
) -> None:
    """Compare each ``(key, actual, expected)`` of ``parts``. ``step`` is the word for a key."""
    pair = id(actual), id(expected)
    opened = comparison.open_containers = comparison.open_containers or set()
    if pair in opened:  # A cycle. The outer visit of this pair finds any difference.
        return
    if len(opened) >= _MAX_DEPTH:
        raise ValueError(
            f"The values are nested more than {_MAX_DEPTH} containers deep. Compare them in parts."
        )
    opened.add(pair)
    handlers = comparison.options.handlers
    for key, x, y in parts:
        kind = type(x)
        if not (kind in PYTHON_NUMBERS and kind is type(y) and x == y):
            handlers[kind, type(y)](comparison, x, y, (path, step, key))
    opened.remove(pair)


# Leaves


def compare_objects(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare with ``==``."""
    equal = actual == expected
    # An array compares element by element, even with None.
    is_one_value = isinstance(equal, torch.Tensor) and equal.numel() == 1  # As against a SymInt.
    if (is_one_value or not getattr(equal, "ndim", 0)) and equal:
        return
    if getattr(equal, "ndim", 0) and type(actual) is type(expected):
        raise TypeError(
            f"{type(actual)} compares element by element, and is not a tensor or a NumPy array. "
            "Convert both sides first."
        )
    headline = f"Object comparison failed: {short_repr(actual)} != {short_repr(expected)}"
    kinds = f"The types are {type(actual)} and {type(expected)}."
    comparison.report_other(path, headline, "" if type(actual) is type(expected) else kinds)


def compare_lazy_values(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Refuse to compare an iterator, a view or a coroutine, whose ``==`` ignores its values."""
    if actual is None or expected is None:
        compare_objects(comparison, actual, expected, path)
    elif (actual == expected) is not True:  # The same object passes, and so does mock.ANY.
        raise UsageError(
            f"A {type(actual).__name__} cannot be compared with a {type(expected).__name__}: "
            f"they would differ whatever their values.\n{LAZY_VALUE_ADVICE} "
            "For identity, use assertIs or assertIsNot."
        )


def compare_sets(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    if actual != expected:
        sides = (("actual", actual - expected), ("expected", expected - actual))
        lines = [f"Only in the {side} set: {short_repr(only)}" for side, only in sides if only]
        comparison.report_other(path, "Set comparison failed.", "\n".join(lines))


def compare_texts(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two strings or two bytes objects. Long ones are reported as a diff."""
    if actual == expected:
        return
    if len(actual) + len(expected) <= _SHORT_TEXT:
        comparison.report_other(path, f"String comparison failed: {actual!r} != {expected!r}")
        return
    at = len(os.path.commonprefix([actual, expected]))  # noqa: RUF071
    around = slice(max(at - 30, 0), at + 30)
    detail = f"They first differ at position {at}: {actual[around]!r} != {expected[around]!r}"
    if isinstance(actual, str) and "\n" in actual + expected:
        first = max(actual.count("\n", 0, at) - 3, 0)
        lines = [text.split("\n")[first : first + _MAX_DIFFED_LINES] for text in (expected, actual)]
        diff = difflib.unified_diff(lines[0], lines[1], "expected", "actual", lineterm="")
        kept = ("..." if line.startswith("@@") else line[: 2 * _SHORT_TEXT] for line in diff)
        detail = "\n".join([detail, *itertools.islice(kept, _MAX_SHOWN_LINES)])
    comparison.report_other(path, "String comparison failed.", detail)


# Dates and durations


def compare_times(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare exactly, in any units. At least one side is a ``timedelta64`` or a ``datetime64``.

    NumPy's own ``==`` converts to the finer unit in 64 bits, which overflows without a warning.
    """
    x, y = _as_time(actual), _as_time(expected)
    if x is None or y is None:
        compare_objects(comparison, actual, expected, path)
    elif not _match(x, y, equal_nat=bool(comparison.options.nan)):
        comparison.report_other(path, f"The times are not equal: {actual!r} != {expected!r}.")


def compare_time_arrays(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two arrays of one shape, both of dates or both of durations."""
    if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
        x, y = (list(side) if side.ndim else side[()] for side in (actual, expected))
        comparison.visit(x, y, path)


def missing_unit_error() -> UsageError:
    """Return the error for comparing a date or a duration with a plain number."""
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
            raise missing_unit_error()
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


def _exact_value(time: Any) -> tuple[int, int | Fraction]:
    """Return a time as (months, seconds), since months differ in length."""
    if isinstance(time, np.datetime64) and np.datetime_data(time.dtype)[0] in _MONTHS:
        time = time.astype("datetime64[D]")
    unit, step = np.datetime_data(time.dtype)
    count = int(time.astype(np.int64)) * step
    return count * _MONTHS.get(unit, 0), count * _SECONDS.get(unit, 0)
