"""Mismatches as the text of a failure."""

import math

from devtest.compare.comparison import Comparison
from devtest.compare.deviation import Deviation, Element
from devtest.compare.mismatch import Difference, Mismatch, Path, ScalarMismatch, TensorMismatch
from devtest.compare.scalars import Number, distance, relative_distance
from devtest.compare.tolerance import EXACT, Tolerance


def describe(comparison: Comparison) -> str:
    """Word every mismatch that a comparison kept, and count those that it did not."""
    if comparison.total == 1:
        return _describe(comparison.mismatches[0])
    parts = [_describe(mismatch) for mismatch in comparison.mismatches]
    if omitted := comparison.total - len(parts):
        parts.append(f"... and {omitted} more, of {comparison.total} mismatches in all.")
    return "\n\n".join(parts)


def _describe(mismatch: Mismatch) -> str:
    where = _where(mismatch.path) if mismatch.path else ""
    if type(mismatch) is Difference:
        detail = f"\n{mismatch.detail}" if mismatch.detail else ""
        return f"{mismatch.headline}{where}{detail}"
    if type(mismatch) is ScalarMismatch:
        return _describe_scalars(mismatch, where)
    assert type(mismatch) is TensorMismatch
    return _describe_tensors(mismatch, where)


def _describe_scalars(mismatch: ScalarMismatch, where: str) -> str:
    _, actual, expected, tolerance, _ = mismatch
    if type(actual) is bool is type(expected):
        return f"Booleans mismatch: {actual} is not {expected}.{where}"
    verdict, atol, rtol, origin = _allowance(tolerance)
    return (
        f"Scalars are not {verdict}!{where}\n"
        f"Expected {_full(expected)} but got {_full(actual)}.\n"
        f"Absolute difference: {_short(distance(actual, expected))}{atol}\n"
        f"Relative difference: {relative_distance(actual, expected):.6g}{rtol}{origin}"
    )


def _describe_tensors(mismatch: TensorMismatch, where: str) -> str:
    _, subject, shape, deviation, tolerance, _ = mismatch
    verdict, atol, rtol, origin = _allowance(tolerance)
    size, absolute, relative = math.prod(shape), *deviation[3:5]
    text = (
        f"{subject} are not {verdict}!{where}\n"
        f"Mismatched elements: {deviation.wrong} / {size} ({deviation.wrong / size:.1%})"
        f"{_pattern(deviation, shape) if 1 < deviation.wrong < size else ''}"
    )
    if absolute and relative:
        text += (
            f"\nGreatest absolute difference: {_short(absolute.absolute())} "
            f"at index {absolute.at}{atol}: {_versus(absolute)}"
            f"\nGreatest relative difference: {relative.relative():.6g} "
            f"at index {relative.at}{rtol}"
            f"{'' if relative.at == absolute.at else ': ' + _versus(relative)}"
        )
    for kind, count, first in (
        ("NaN", deviation.nans, deviation.first_nan),
        ("Infinity", deviation.infinities, deviation.first_infinity),
    ):
        if first:
            text += f"\n{kind} mismatches: {count}, first at index {first.at}: {_versus(first)}"
    return text + origin


def _allowance(tolerance: Tolerance) -> tuple[str, str, str, str]:
    """Return the verdict's word, the notes on atol and rtol, and the line on their origin."""
    if tolerance is EXACT:
        return "equal", "", "", ""
    rtol, atol, origin = tolerance
    if not (rtol or atol):
        return "equal", "", "", f"\nTolerance: zero, {origin}."
    return (
        "close",
        f" (up to {atol} allowed)",
        f" (up to {rtol} allowed)",
        f"\nTolerance: {origin}.",
    )


def _pattern(deviation: Deviation, shape: tuple[int, ...]) -> str:
    """Name the dims in which the wrong elements keep to a narrow band, such as a kernel's tail."""
    bands = []
    for dim, (low, high, size) in enumerate(zip(*deviation[1:3], shape, strict=True)):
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


def _where(path: Path) -> str:
    steps = []
    while path:
        path, step, which = path
        steps.append(f"{step} {which!r}")
    return f"  At {', '.join(reversed(steps))}."


def _versus(element: Element) -> str:
    """Show two values to six digits, or in full if they would then look the same."""
    actual, expected = _short(element.actual), _short(element.expected)
    if actual == expected:
        actual, expected = _full(element.actual), _full(element.expected)
    return f"{actual} vs {expected}"


def _short(number: Number) -> str:
    return _full(number) if isinstance(number, int) else f"{number:.6g}"


def _full(number: Number) -> str:
    try:
        return str(number)
    except ValueError:  # Python refuses to write an int of thousands of digits in decimal.
        return hex(number)
