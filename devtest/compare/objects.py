"""Handlers for leaves that hold no numbers: text, sets, and whatever has its own ``==``."""

import difflib
import itertools
import os.path
import reprlib
from typing import Any

from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import Difference, Path
from devtest.errors import UsageError

_SHORT_TEXT = 200
_MOST_LINES = 200
_DIFFED_LINES = 2000  # difflib is quadratic at worst.

TRANSIENT_ADVICE = "Pass list(...) of an iterator or a view, and await a coroutine."

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _SHORT_TEXT
_brief.maxlist = _brief.maxset = 20
brief = _brief.repr
"""A bounded ``repr`` that does not raise."""


def compare_objects(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    equal = actual == expected
    # An array answers element by element, even about None.
    if not getattr(equal, "ndim", 0) and equal:
        return
    if getattr(equal, "ndim", 0) and type(actual) is type(expected):
        raise TypeError(
            f"{type(actual)} compares element by element, and is not a tensor or a NumPy array. "
            "Convert both sides first."
        )
    shown = brief(actual), brief(expected)
    kinds = f"The types are {type(actual)} and {type(expected)}."
    detail = "" if type(actual) is type(expected) else kinds
    comparison.report(Difference(path, "Object comparison failed: {} != {}".format(*shown), detail))


def compare_transients(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Refuse to call an iterator or the like unequal, since that says nothing about its values."""
    if actual is None or expected is None:
        compare_objects(comparison, actual, expected, path)
    elif (actual == expected) is not True:  # It may be the same object, or meet a wildcard.
        raise UsageError(
            f"A {type(actual).__name__} cannot be compared with a {type(expected).__name__}: "
            f"they would differ whatever their values.\n{TRANSIENT_ADVICE} "
            "For identity, use assertIs or assertIsNot."
        )


def compare_sets(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    if actual != expected:
        sides = (("actual", actual - expected), ("expected", expected - actual))
        lines = [f"Only in the {side} set: {brief(only)}" for side, only in sides if only]
        comparison.report(Difference(path, "Set comparison failed.", "\n".join(lines)))


def compare_texts(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    if actual == expected:
        return
    if len(actual) + len(expected) <= _SHORT_TEXT:
        comparison.report(Difference(path, f"String comparison failed: {actual!r} != {expected!r}"))
        return
    at = len(os.path.commonprefix([actual, expected]))  # noqa: RUF071
    around = slice(max(at - 30, 0), at + 30)
    detail = f"They first differ at position {at}: {actual[around]!r} != {expected[around]!r}"
    if isinstance(actual, str) and "\n" in actual + expected:
        first = max(actual.count("\n", 0, at) - 3, 0)
        lines = [text.split("\n")[first : first + _DIFFED_LINES] for text in (expected, actual)]
        diff = difflib.unified_diff(lines[0], lines[1], "expected", "actual", lineterm="")
        kept = ("..." if line.startswith("@@") else line[: 2 * _SHORT_TEXT] for line in diff)
        detail = "\n".join([detail, *itertools.islice(kept, _MOST_LINES)])
    comparison.report(Difference(path, "String comparison failed.", detail))
