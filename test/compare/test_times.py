"""NumPy's dates and durations, compared by value."""

import datetime
import random

import numpy as np
import pytest
from numpy import datetime64 as date, timedelta64 as duration

import devtest

case = devtest.TestCase()

SAME = [
    (duration(1, "ns"), duration(1000, "ps")),
    (duration(1, "Y"), duration(12, "M")),
    (duration(2, "5s"), duration(10, "s")),
    (duration(0), duration(0, "D")),
    (date("2024-03"), date("2024-03-01T00:00:00.000000000")),
]
DIFFERENT = [
    (duration(1, "ns"), duration(1, "ps")),
    (duration(1, "ns"), duration(2, "ns")),
    (duration(2**62, "s"), duration(0, "ns")),  # NumPy's conversion overflows to zero.
    (duration(1, "D"), duration(1, "as")),
    (duration(1, "Y"), duration(365, "D")),
    (duration("NaT", "s"), duration(0, "s")),
    (date(1, "ns"), date(1, "ps")),
    (date(1, "ns"), duration(1, "ns")),
]
SHAPES = [lambda x: x, np.array, lambda x: np.full((2, 3), x), lambda x: {"a": [x]}]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("check", [case.assertEqual, devtest.assert_close])
def test_times_are_compared_exactly_whatever_their_units(check, shape):
    for x, y in SAME:
        check(shape(x), shape(y))
    for x, y in DIFFERENT:
        with pytest.raises(AssertionError):
            check(shape(x), shape(y), atol=5, rtol=0)


def test_legacy_comparisons_respect_the_unit():
    assert all(case._compareScalars(*pair)[0] for pair in SAME)
    assert not any(case._compareScalars(*pair)[0] for pair in DIFFERENT)


def test_verdicts_are_those_of_the_standard_library():
    rng = random.Random(0)
    units = {"W": "weeks", "D": "days", "h": "hours", "m": "minutes", "s": "seconds"}
    units |= {"ms": "milliseconds", "us": "microseconds"}
    counts = [0, 1, -1, 7, 24, 60, 168, 1000, 1440, 3600, 60_000, 10**6]
    times = [(rng.choice(counts), rng.choice(list(units))) for _ in range(60)]
    for count, unit in times:
        value = datetime.timedelta(**{units[unit]: count})
        case.assertEqual(duration(count, unit), value)
        for other in times:
            is_same = value == datetime.timedelta(**{units[other[1]]: other[0]})
            assert case._compareScalars(duration(count, unit), duration(*other))[0] == is_same


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [date, duration])
def test_not_a_time_follows_equal_nan(kind, shape):
    pair = shape(kind("NaT", "s")), shape(kind("NaT", "ms"))
    case.assertEqual(*pair)
    case.assertNotEqual(*pair, equal_nan=False)


def test_times_beside_other_types():
    case.assertEqual(date("2024-03-01", "ns"), datetime.datetime(2024, 3, 1))
    case.assertEqual(np.array([1, 2], "m8[us]"), [duration(1000, "ns"), duration(2, "us")])
    case.assertEqual(duration(0, "s"), 0)
    case.assertNotEqual(duration(1, "s"), None)
    hidden = [np.ma.array([1, last], dtype="M8[s]", mask=[0, 1]) for last in (2, 3)]
    devtest.assert_close(*hidden)
    with pytest.raises(AssertionError, match="types do not match"):
        devtest.assert_close(duration(1, "ns"), 1)


@pytest.mark.parametrize("check", [case.assertEqual, case.assertNotEqual])
@pytest.mark.parametrize("time", [duration(5, "ns"), np.array([5], "m8[ns]"), date(5, "ns")])
def test_a_time_against_a_number_is_refused(check, time):
    with pytest.raises(devtest.UsageError, match="no unit"):
        check(time, 5)


@pytest.mark.parametrize("check", [case.assertEqual, case.assertNotEqual, devtest.assert_close])
@pytest.mark.parametrize(
    "atol", [duration(1, "s"), duration(1, "ns"), np.array(1, "m8[ns]"), datetime.timedelta(1)]
)
def test_a_duration_is_refused_as_a_tolerance(check, atol):
    with pytest.raises(ValueError, match="atol must be a number"):
        check(duration(1, "s"), duration(2, "s"), atol=atol, rtol=0)
