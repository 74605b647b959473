"""Formatting mismatches as the message of a failed assertion."""

import functools
import math

from devtest.compare import host
from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import (
    LeafPath,
    Mismatch,
    MismatchSummary,
    OtherMismatch,
    ScalarMismatch,
    TensorMismatch,
    WrongElement,
)
from devtest.compare.tolerance import EXACT, Number, Tolerance, distances


def format_mismatches(comparison: Comparison) -> str:
    """Describe the mismatches that a comparison kept, and count the rest."""
    if host.denormals_are_flushed():  # Entering the context is too slow to do it every time.
        with host.denormals_preserved():
            return _format_all(comparison)
    return _format_all(comparison)


def _format_all(comparison: Comparison) -> str:
    if comparison.total == 1:
        return _format_mismatch(comparison.mismatches[0])
    parts = [_format_mismatch(mismatch) for mismatch in comparison.mismatches]
    if omitted := comparison.total - len(parts):
        parts.append(f"... and {omitted} more, of {comparison.total} mismatches in all.")
    return "\n\n".join(parts)


def _format_mismatch(mismatch: Mismatch) -> str:
    where = _where(mismatch.path) if mismatch.path else ""
    if type(mismatch) is OtherMismatch:
        detail = f"\n{mismatch.detail}" if mismatch.detail else ""
        return f"{mismatch.headline}{where}{detail}"
    if type(mismatch) is ScalarMismatch:
        return _format_scalars(mismatch.actual, mismatch.expected, mismatch.tolerance, where)
    assert type(mismatch) is TensorMismatch
    return _format_tensors(mismatch, where)


def _format_scalars(actual: Number, expected: Number, tolerance: Tolerance, where: str) -> str:
    if type(actual) is bool is type(expected):
        return f"Booleans mismatch: {actual} is not {expected}.{where}"
    verdict, atol, rtol, origin = _tolerance_phrases(tolerance)
    absolute, relative = distances(actual, expected)
    return (
        f"Scalars are not {verdict}!{where}\n"
        f"Expected {_full(expected)} but got {_full(actual)}.\n"
        f"Absolute difference: {_short(absolute)}{atol}\n"
        f"Relative difference: {relative:.6g}{rtol}{origin}"
    )


def _format_tensors(mismatch: TensorMismatch, where: str) -> str:
    _, subject, shape, summary, tolerance, _ = mismatch
    if not shape:
        return _format_scalars(*summary.worst[1:], tolerance, where)
    verdict, atol, rtol, origin = _tolerance_phrases(tolerance)
    wrong, size = summary.wrong, math.prod(shape)
    text = (
        f"{subject} are not {verdict}!{where}\n"
        f"Mismatched elements: {wrong} / {size} ({wrong / size:.1%})"
        f"{_pattern(summary, shape) if 1 < wrong < size else ''}"
    )
    if (first := summary.greatest_absolute) and (second := summary.greatest_relative):
        absolute, relative = distances(first.actual, first.expected)
        at = second_at = str(first.at)
        second_values = ""
        if second.at != first.at:
            relative, second_at, second_values = second.relative(), str(second.at), _values(second)
        text += (
            f"\nGreatest absolute difference: {_short(absolute)} "
            f"at index {at}{atol}{_values(first)}"
            f"\nGreatest relative difference: {relative:.6g} "
            f"at index {second_at}{rtol}{second_values}"
        )
    if first := summary.first_nan:
        text += f"\nNaN mismatches: {summary.nans}, one at index {first.at}{_values(first)}"
    if first := summary.first_infinity:
        count = summary.infinities
        text += f"\nInfinity mismatches: {count}, one at index {first.at}{_values(first)}"
    return text + origin


@functools.lru_cache(maxsize=64)
def _tolerance_phrases(tolerance: Tolerance) -> tuple[str, str, str, str]:
    """Return "equal" or "close", the notes on atol and rtol, and the line on their origin."""
    if tolerance.is_exact:
        return "equal", "", "", "" if tolerance is EXACT else f"\nTolerance: 0, {tolerance.origin}."
    atol, rtol = (f" (up to {term} allowed)" for term in (tolerance.atol, tolerance.rtol))
    return "close", atol, rtol, f"\nTolerance: {tolerance.origin}."


def _pattern(summary: MismatchSummary, shape: tuple[int, ...]) -> str:
    """Name the dims in which the wrong elements lie in a narrow band, such as a kernel's tail."""
    bands = []
    for dim, (low, high, size) in enumerate(
        zip(summary.lowest, summary.highest, shape, strict=True)
    ):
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
    steps = []
    while path:
        path, step, key = path
        steps.append(f"{step} {key!r}")
    return f"  At {', '.join(reversed(steps))}."


def _values(element: WrongElement) -> str:
    """Show two values to six digits, or in full if their difference would not show in those."""
    show = _full if element.relative() < 1e-4 else _short
    actual, expected = show(element.actual), show(element.expected)
    return f": {actual} vs {expected}"


def _short(number: Number) -> str:
    return _full(number) if isinstance(number, int) else f"{number:.6g}"


def _full(number: Number) -> str:
    try:
        return str(number)
    except ValueError:  # Python refuses to write an int of thousands of digits in decimal.
        return hex(number)
