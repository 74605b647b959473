"""A summary of the elements in which two tensors differ, small whatever their size."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from devtest.compare.scalars import Number, distance, is_infinite, relative_distance

Index = tuple[int, ...]


class Element(NamedTuple):
    """A pair of values that do not match, and where they are."""

    at: Index
    actual: Number
    expected: Number

    def absolute(self) -> Number:
        return distance(self.actual, self.expected)

    def relative(self) -> float:
        return relative_distance(self.actual, self.expected)


class Deviation(NamedTuple):
    """NaNs and infinities are counted apart, so that they do not hide a finite difference."""

    wrong: int
    lowest: Index
    highest: Index
    """With ``lowest``, the corners of the box that holds every wrong element."""
    greatest_absolute: Element | None
    greatest_relative: Element | None
    nans: int = 0
    first_nan: Element | None = None
    infinities: int = 0
    first_infinity: Element | None = None

    @property
    def worst(self) -> Element:
        """The greatest finite difference, or failing that the first that is not finite."""
        element = self.greatest_absolute or self.first_infinity or self.first_nan
        assert element is not None
        return element

    def merged(self, later: "Deviation") -> "Deviation":
        """Combine the summaries of two parts of a tensor. Ties go to this one."""
        return Deviation(
            self.wrong + later.wrong,
            tuple(map(min, self.lowest, later.lowest)),
            tuple(map(max, self.highest, later.highest)),
            _greater(self.greatest_absolute, later.greatest_absolute, Element.absolute),
            _greater(self.greatest_relative, later.greatest_relative, Element.relative),
            self.nans + later.nans,
            self.first_nan or later.first_nan,
            self.infinities + later.infinities,
            self.first_infinity or later.first_infinity,
        )

    def moved(self, move: Callable[[Index], Index]) -> "Deviation":
        """Return the summary with every index passed through ``move``."""
        fields = (
            Element(move(field.at), field.actual, field.expected)
            if isinstance(field, Element)
            else move(field)
            if isinstance(field, tuple)
            else field
            for field in self
        )
        return Deviation._make(fields)


def unravel(position: int, shape: Sequence[int]) -> Index:
    """Turn a position in row-major order into an index."""
    if len(shape) == 1:
        return (position,)
    index = []
    for size in reversed(shape):
        position, coordinate = divmod(position, size)
        index.append(coordinate)
    return tuple(reversed(index))


def summarise(wrong: Sequence[tuple[int, Number, Number]], shape: Sequence[int]) -> Deviation:
    """Summarise a few wrong elements, given in order as (position, actual, expected)."""

    def element(found: tuple[int, Number, Number] | None) -> Element | None:
        return found and Element(unravel(found[0], shape), found[1], found[2])

    nans, infinities = [], []
    absolute = relative = None
    most_absolute = most_relative = -1.0
    for found in wrong:
        _, actual, expected = found
        gap = distance(actual, expected)
        if not gap < float("inf"):
            if actual != actual or expected != expected:
                nans.append(found)
                continue
            if is_infinite(actual) or is_infinite(expected):
                infinities.append(found)
                continue
        if gap > most_absolute:
            absolute, most_absolute = found, gap
        if (ratio := relative_distance(actual, expected)) > most_relative:
            relative, most_relative = found, ratio
    return Deviation(
        len(wrong),
        *_corners([found[0] for found in wrong], shape),
        element(absolute),
        element(relative),
        len(nans),
        element(nans[0]) if nans else None,
        len(infinities),
        element(infinities[0]) if infinities else None,
    )


def _corners(positions: list[int], shape: Sequence[int]) -> tuple[Index, Index]:
    if len(shape) == 1 or len(positions) == 1:
        return unravel(positions[0], shape), unravel(positions[-1], shape)
    columns = []
    for size in reversed(shape):
        columns.append([position % size for position in positions])
        positions = [position // size for position in positions]
    columns.reverse()
    return tuple(map(min, columns)), tuple(map(max, columns))


def _greater(
    first: Element | None, second: Element | None, key: Callable[[Element], Number]
) -> Element | None:
    return second if first is None or (second is not None and key(second) > key(first)) else first
