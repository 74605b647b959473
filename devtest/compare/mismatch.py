"""A summary of the elements in which two tensors differ, small whatever their size."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from devtest.compare.tolerance import NanRule, Number, Tolerance, distances, is_close, is_infinite

Index = tuple[int, ...]
FlatElement = tuple[int, Number, Number]
"""A position in row-major order, and the actual and expected values there."""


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
    """NaNs and infinities are counted apart, so that they do not hide a finite difference."""

    wrong: int
    lowest: Index
    highest: Index
    """With ``lowest``, the corners of the box that holds every wrong element."""
    greatest_absolute: WrongElement | None
    greatest_relative: WrongElement | None
    nans: int = 0
    first_nan: WrongElement | None = None
    infinities: int = 0
    first_infinity: WrongElement | None = None

    @property
    def worst(self) -> WrongElement:
        """The greatest finite difference, or failing that the first that is not finite."""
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

    def moved(self, move: Callable[[Index], Index]) -> "MismatchSummary":
        """Return the summary with every index passed through ``move``."""

        def moved(element: WrongElement | None) -> WrongElement | None:
            return element and WrongElement(move(element.at), element.actual, element.expected)

        return MismatchSummary(
            self.wrong,
            move(self.lowest),
            move(self.highest),
            moved(self.greatest_absolute),
            moved(self.greatest_relative),
            self.nans,
            moved(self.first_nan),
            self.infinities,
            moved(self.first_infinity),
        )


def unravel(position: int, shape: Sequence[int]) -> Index:
    """Turn a position in row-major order into an index."""
    index: Index = ()
    for dim in range(len(shape) - 1, 0, -1):
        position, coordinate = divmod(position, shape[dim])
        index = (coordinate, *index)
    return (position, *index) if shape else ()


def compare_each(
    entries: Iterable[FlatElement], shape: Sequence[int], tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Apply the rule to each entry, and summarise those that are wrong."""
    wrong = []
    for entry in entries:
        if not is_close(entry[1], entry[2], tolerance, nan):
            wrong.append(entry)
    return summarize(wrong, shape) if wrong else None


def summarize(wrong: Sequence[FlatElement], shape: Sequence[int]) -> MismatchSummary:
    """Summarise a few wrong elements, given in order."""
    if len(wrong) == 1:
        position, actual, expected = wrong[0]
        only = WrongElement(at := unravel(position, shape), actual, expected)
        if actual != actual or expected != expected:
            return MismatchSummary(1, at, at, None, None, 1, only)
        if is_infinite(actual) or is_infinite(expected):
            return MismatchSummary(1, at, at, None, None, 0, None, 1, only)
        return MismatchSummary(1, at, at, only, only)

    nans, infinities, ordinary, scores = [], [], [], []
    for found in wrong:
        _, actual, expected = found
        if actual != actual or expected != expected:
            nans.append(found)
        elif is_infinite(actual) or is_infinite(expected):
            infinities.append(found)
        else:
            ordinary.append(found)
            scores.append(distances(actual, expected))

    def element(among: list[FlatElement], which: int = 0) -> WrongElement | None:
        return WrongElement(unravel(among[which][0], shape), *among[which][1:]) if among else None

    absolute, relative = [row.index(max(row)) for row in zip(*scores, strict=True)] or (0, 0)
    return MismatchSummary(
        len(wrong),
        *_corners([found[0] for found in wrong], shape),
        element(ordinary, absolute),
        element(ordinary, relative),
        len(nans),
        element(nans),
        len(infinities),
        element(infinities),
    )


def _corners(positions: list[int], shape: Sequence[int]) -> tuple[Index, Index]:
    lowest: Index = ()
    highest: Index = ()
    for dim in range(len(shape) - 1, 0, -1):
        size = shape[dim]
        coordinates = [position % size for position in positions]
        positions = [position // size for position in positions]
        lowest, highest = (min(coordinates), *lowest), (max(coordinates), *highest)
    return (positions[0], *lowest), (positions[-1], *highest)


def _greater(
    first: WrongElement | None, second: WrongElement | None, key: Callable[[WrongElement], Number]
) -> WrongElement | None:
    return second if first is None or (second is not None and key(second) > key(first)) else first


LeafPath = tuple["LeafPath", str, Any] | None
"""The way to a leaf, as a chain of (parent, "index" or "key" or "field", which one)."""


class OtherMismatch(NamedTuple):
    """A mismatch of anything but numbers: a type, a length, an attribute, a string."""

    path: LeafPath
    headline: str
    detail: str = ""


class ScalarMismatch(NamedTuple):
    path: LeafPath
    actual: Number
    expected: Number
    tolerance: Tolerance
    leaves: tuple[Any, Any]
    """The objects that hold the numbers."""


class TensorMismatch(NamedTuple):
    path: LeafPath
    subject: str
    shape: tuple[int, ...]
    deviation: MismatchSummary
    tolerance: Tolerance
    leaves: tuple[Any, Any]


Mismatch = OtherMismatch | ScalarMismatch | TensorMismatch
