"""The mismatches that a comparison finds, as data, and the messages that describe them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devtest.compare.tolerance import EXACT, Number, Tolerance, distances, is_infinite

Index = tuple[int, ...]


class WrongElement(NamedTuple):
    """A pair of values that do not match, and where they are."""

    at: Index
    actual: Number
    expected: Number

    def absolute(self) -> Number:
        return distances(self.actual, self.expected)[0]

    def relative(self) -> float:
        return distances(self.actual, self.expected)[1]


class MismatchSummary(NamedTuple):
    """A fixed-size summary of the elements in which two tensors differ.

    NaNs and infinities are counted separately, so that they do not hide a finite difference.
    """

    wrong: int
    """The number of wrong elements, including NaNs and infinities."""
    lowest: Index
    highest: Index
    """``lowest`` and ``highest`` are the corners of the bounding box of the wrong elements."""
    greatest_absolute: WrongElement | None
    greatest_relative: WrongElement | None
    nans: int = 0
    first_nan: WrongElement | None = None
    infinities: int = 0
    first_infinity: WrongElement | None = None

    @property
    def worst(self) -> WrongElement:
        """The greatest finite difference, or else the first infinity, or else the first NaN."""
        element = self.greatest_absolute or self.first_infinity or self.first_nan
        assert element is not None
        return element

    def merged(self, later: "MismatchSummary") -> "MismatchSummary":
        """Combine the summaries of two parts of a tensor. Ties go to this one."""
        return MismatchSummary(
            self.wrong + later.wrong,
            tuple(map(min, self.lowest, later.lowest)),
            tuple(map(max, self.highest, later.highest)),
            _greater(self.greatest_absolute, later.greatest_absolute, WrongElement.absolute),
            _greater(self.greatest_relative, later.greatest_relative, WrongElement.relative),
            self.nans + later.nans,
            self.first_nan or later.first_nan,
            self.infinities + later.infinities,
            self.first_infinity or later.first_infinity,
        )

    def map_indices(
        self, move: Callable[[Index], Index], corners: tuple[Index, Index] | None = None
    ) -> "MismatchSummary":
        """Return the summary with every index passed through ``move``, or with new ``corners``."""
        wrong, lowest, highest, absolute, relative, nans, first_nan, infinities, first_inf = self
        lowest, highest = corners or (move(lowest), move(highest))
        absolute, relative, first_nan, first_inf = [
            x and WrongElement(move(x.at), x.actual, x.expected)
            for x in (absolute, relative, first_nan, first_inf)
        ]
        return MismatchSummary(
            wrong, lowest, highest, absolute, relative, nans, first_nan, infinities, first_inf
        )


def _greater(
    first: WrongElement | None, second: WrongElement | None, key: Callable[[WrongElement], Number]
) -> WrongElement | None:
    return second if first is None or (second is not None and key(second) > key(first)) else first


def unravel(position: int, shape: Sequence[int]) -> Index:
    """Turn a position in row-major order into an index."""
    if len(shape) == 2:
        return divmod(position, shape[1])
    index: Index = ()
    for dim in range(len(shape) - 1, 0, -1):
        position, coordinate = divmod(position, shape[dim])
        index = (coordinate, *index)
    return (position, *index) if shape else ()


def summarize(position: int, actual: Number, expected: Number, shape: Index) -> MismatchSummary:
    """Return the summary of a single wrong element. ``position`` is in row-major order."""
    at = unravel(position, shape)
    only = WrongElement(at, actual, expected)
    if actual != actual or expected != expected:
        return MismatchSummary(1, at, at, None, None, nans=1, first_nan=only)
    if is_infinite(actual) or is_infinite(expected):
        return MismatchSummary(1, at, at, None, None, infinities=1, first_infinity=only)
    return MismatchSummary(1, at, at, only, only)


LeafPath = tuple["LeafPath", str, Any] | None
"""Where a leaf is, as a linked list. Each link is like ``(parent, "index", 0)``, or has "key" or
"field" in the middle."""


class OtherMismatch(NamedTuple):
    """A mismatch of anything but numbers: a type, a length, an attribute, a string."""

    path: LeafPath
    headline: str
    detail: str = ""

    def describe(self) -> str:
        path, headline, detail = self
        first_line = headline + _where(path) if path else headline
        return f"{first_line}\n{detail}" if detail else first_line


class ScalarMismatch(NamedTuple):
    """Two numbers that are not close."""

    path: LeafPath
    actual: Number
    expected: Number
    tolerance: Tolerance
    originals: tuple[Any, Any]
    """The two objects that the numbers were taken from, which a ``msg`` callable receives."""

    def describe(self) -> str:
        return _describe_scalars(self.path, self.actual, self.expected, self.tolerance)


class TensorMismatch(NamedTuple):
    """Two tensors or arrays of one shape, with elements that are not close."""

    path: LeafPath
    subject: str
    """What the message calls them, such as "Tensor-likes"."""
    shape: tuple[int, ...]
    summary: MismatchSummary
    tolerance: Tolerance
    originals: tuple[Any, Any]

    def describe(self) -> str:
        path, subject, shape, summary, tolerance, _ = self
        if not shape:
            return _describe_scalars(path, summary.worst.actual, summary.worst.expected, tolerance)
        verdict, atol, rtol, origin = _tolerance_phrases(tolerance)
        wrong, size = summary.wrong, math.prod(shape)
        text = (
            f"{subject} are not {verdict}!{_where(path) if path else ''}\n"
            f"Mismatched elements: {wrong} / {size} ({wrong / size:.1%})"
            f"{_describe_region(summary, shape) if 1 < wrong < size else ''}"
        )
        if (first := summary.greatest_absolute) and (second := summary.greatest_relative):
            absolute, relative = distances(first.actual, first.expected)
            at, values = str(first.at), ""
            text += (
                f"\nGreatest absolute difference: {_short(absolute)} at index {at}{atol}"
                f"{_values(first, relative)}"
            )
            if second.at != first.at:
                relative = second.relative()
                at, values = str(second.at), _values(second, relative)
            text += f"\nGreatest relative difference: {relative:.6g} at index {at}{rtol}{values}"
        if first := summary.first_nan:
            text += f"\nNaN mismatches: {summary.nans}, one at index {first.at}{_values(first)}"
        if first := summary.first_infinity:
            count = summary.infinities
            text += f"\nInfinity mismatches: {count}, one at index {first.at}{_values(first)}"
        return text + origin


Mismatch = OtherMismatch | ScalarMismatch | TensorMismatch


def _describe_scalars(
    path: LeafPath, actual: Number, expected: Number, tolerance: Tolerance
) -> str:
    where = _where(path)
    if type(actual) is bool and type(expected) is bool:
        return f"Booleans mismatch: {actual} is not {expected}.{where}"
    verdict, atol, rtol, origin = _tolerance_phrases(tolerance)
    absolute, relative = distances(actual, expected)
    return (
        f"Scalars are not {verdict}!{where}\n"
        f"Expected {_full(expected)} but got {_full(actual)}.\n"
        f"Absolute difference: {_short(absolute)}{atol}\n"
        f"Relative difference: {relative:.6g}{rtol}{origin}"
    )


@functools.lru_cache(maxsize=64)
def _tolerance_phrases(tolerance: Tolerance) -> tuple[str, str, str, str]:
    """Return "equal" or "close", the notes on atol and rtol, and the line on their origin."""
    if tolerance.is_exact:
        return "equal", "", "", "" if tolerance is EXACT else f"\nTolerance: 0, {tolerance.origin}."
    atol, rtol = (f" (up to {term} allowed)" for term in (tolerance.atol, tolerance.rtol))
    return "close", atol, rtol, f"\nTolerance: {tolerance.origin}."


def _describe_region(summary: MismatchSummary, shape: tuple[int, ...]) -> str:
    """Describe each dim in which the wrong elements are confined to half its length or less."""
    bands = []
    for dim, size in enumerate(shape):
        low, high = summary.lowest[dim], summary.highest[dim]
        width = high - low + 1
        if 2 * width > size:
            continue
        if width == 1:
            bands.append(f"at position {low} of dim {dim}")
        elif low == 0 or high == size - 1:
            bands.append(f"in the {'last' if low else 'first'} {width} positions of dim {dim}")
        else:
            bands.append(f"in positions {low} to {high} of dim {dim}")
    return ", all " + " and ".join(bands) if bands else ""


def _where(path: LeafPath) -> str:
    if not path:
        return ""
    steps = []
    while path:
        path, step, key = path
        steps.append(f"{step} {key!r}")
    return f"  At {', '.join(reversed(steps))}."


def _values(element: WrongElement, relative: float = math.inf) -> str:
    """Show two values to six digits, or in full if their ``relative`` difference needs more."""
    _, actual, expected = element
    show = _full if relative < 1e-4 else _short
    return f": {show(actual)} vs {show(expected)}"


def _short(number: Number) -> str:
    return _full(number) if isinstance(number, int) else f"{number:.6g}"


def _full(number: Number) -> str:
    try:
        return str(number)
    except ValueError:  # Python refuses to write an int of thousands of digits in decimal.
        return hex(number)
