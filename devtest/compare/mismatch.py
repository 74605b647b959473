"""The mismatches that a comparison finds, as data."""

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
    """The elements in which two tensors differ, in a size that does not depend on theirs.

    NaNs and infinities are counted separately, so that they do not hide a finite difference.
    """

    wrong: int
    """The number of wrong elements, including NaNs and infinities."""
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


def _greater(
    first: WrongElement | None, second: WrongElement | None, key: Callable[[WrongElement], Number]
) -> WrongElement | None:
    return second if first is None or (second is not None and key(second) > key(first)) else first


def unravel(position: int, shape: Sequence[int]) -> Index:
    """Turn a position in row-major order into an index."""
    index: Index = ()
    for dim in range(len(shape) - 1, 0, -1):
        position, coordinate = divmod(position, shape[dim])
        index = (coordinate, *index)
    return (position, *index) if shape else ()


def compare_each(
    elements: Iterable[FlatElement], shape: Sequence[int], tolerance: Tolerance, nan: NanRule
) -> MismatchSummary | None:
    """Apply ``is_close`` to each element, and summarize the wrong ones, if there are any."""
    total = None
    for element in elements:
        if not is_close(element[1], element[2], tolerance, nan):
            found = summarize(element, shape)
            total = total.merged(found) if total else found
    return total


def summarize(element: FlatElement, shape: Sequence[int]) -> MismatchSummary:
    """Return the summary of a single wrong element."""
    position, actual, expected = element
    at = unravel(position, shape)
    only = WrongElement(at, actual, expected)
    if actual != actual or expected != expected:
        return MismatchSummary(1, at, at, None, None, nans=1, first_nan=only)
    if is_infinite(actual) or is_infinite(expected):
        return MismatchSummary(1, at, at, None, None, infinities=1, first_infinity=only)
    return MismatchSummary(1, at, at, only, only)


LeafPath = tuple["LeafPath", str, Any] | None
"""Where a leaf is, as a linked list of (parent, "index" or "key" or "field", its value)."""


class OtherMismatch(NamedTuple):
    """A mismatch of anything but numbers: a type, a length, an attribute, a string."""

    path: LeafPath
    headline: str
    detail: str = ""


class ScalarMismatch(NamedTuple):
    """Two numbers that are not close."""

    path: LeafPath
    actual: Number
    expected: Number
    tolerance: Tolerance
    leaves: tuple[Any, Any]
    """The objects that hold the numbers."""


class TensorMismatch(NamedTuple):
    """Two tensors or arrays of one shape, with elements that are not close."""

    path: LeafPath
    subject: str
    """What the message calls them, such as "Tensor-likes"."""
    shape: tuple[int, ...]
    summary: MismatchSummary
    tolerance: Tolerance
    leaves: tuple[Any, Any]


Mismatch = OtherMismatch | ScalarMismatch | TensorMismatch
