"""Comparisons as plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from devtest.compare.mismatch import WrongElement
from devtest.compare.tolerance import Number
from devtest.modeldiff.details import Details, Statistics
from devtest.modeldiff.limits import counted, share
from devtest.modeldiff.rows import Row

if TYPE_CHECKING:
    from devtest.modeldiff.runs import RunDiff

HEADINGS = ("status", "error", "limit", "max diff", "tensor")
_BEFORE, _AFTER, _MOST_ROWS = 3, 5, 24


def printable(text: str) -> str:
    """Escape what a terminal would act on, or a file could not encode."""
    return text if text.isprintable() else repr(text)[1:-1]


def table(lines: Iterable[Sequence[str]]) -> Iterator[str]:
    """Align cells. The first is a word, the last a name, and those between are numbers."""
    lines = list(lines)
    widths = [max(map(len, column)) for column in zip(*(line[:-1] for line in lines), strict=True)]
    for word, *numbers, name in lines:
        middle = map(str.rjust, numbers, widths[1:])
        yield "  ".join((word.ljust(widths[0]), *middle, printable(name))).rstrip()


def status(row: Row) -> str:
    return row.status.replace("_", " ")


def cells(row: Row) -> tuple[str, ...]:
    if not (row.measured and row.limits):
        return status(row), "", "", "", str(row.key)
    figures = share(row.measured.error), share(row.limits.error), f"{row.measured.greatest:.3g}"
    return status(row), *figures, str(row.key)


def facts(row: Row) -> Iterator[tuple[str, str]]:
    """Yield all that is known of a row, each fact under a label."""
    for reason in row.reasons or [f"it is {status(row).replace(' in ', ' in the ')}"]:
        yield "Why", reason
    statistics = row.details[:2] if row.details else (None, None)
    for label, side, figures in zip(("Reference", "Candidate"), row[2:4], statistics, strict=True):
        if side is not None:
            yield label, f"{side}{_statistics(figures) if figures else ''}"
    if (measured := row.measured) and measured.greatest:
        rel_diff = f", rel_diff {row.details.rel_diff:.3g}" if row.details else ""
        yield (
            "Error",
            f"{share(measured.error)} overall, {share(measured.row_error)} in the worst row, "
            f"best factor {1 + measured.gain:.6g}{rel_diff}",
        )
    if row.details:
        yield from _places(row.details)
    if row.limits:
        yield "Limits", row.limits.origin


def explain(row: Row) -> Iterator[str]:
    return (f"  {label + ':':<13}{printable(fact)}" for label, fact in facts(row))


def _statistics(figures: Statistics) -> str:
    text = ", mean {:.6g}, std {:.6g}, from {:.6g} to {:.6g}".format(*figures[:4])
    nans, infinities = figures[4:]
    return text + f", {nans:,} NaN" * bool(nans) + f", {infinities:,} infinite" * bool(infinities)


def _places(details: Details) -> Iterator[tuple[str, str]]:
    if worst := details.worst:
        yield "Max diff", f"{_number(worst.absolute())} at index {_values(worst)}"
    if part := details.worst_slice:
        where = f"position {part.position} of dim {part.dim}"
        yield "Worst slice", f"{where}, with {share(part.share)} of the squared difference"
    if details.first_non_finite:
        yield "Not finite", f"first at index {_values(details.first_non_finite)}"


def _values(element: WrongElement) -> str:
    return f"{element.at}: {_number(element.actual)}, and should be {_number(element.expected)}"


def _number(value: Number) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def headline(diff: "RunDiff") -> str:
    """Sum up as unittest does: ``OK`` or ``FAILED``, then the counts."""
    if not diff.rows:
        return "NOTHING TO COMPARE"
    counts = Counter(map(status, diff.rows))
    listed = ", ".join(f"{counts[word]:,} {word}" for word in sorted(counts))
    return f"{'OK' if diff.passed else 'FAILED'} ({counted(len(diff.rows), 'tensor')}: {listed})"


def title(diff: "RunDiff") -> str:
    return "First divergence" if diff.is_ordered else "First difference, in the files' order"


def advice(diff: "RunDiff") -> Iterator[str]:
    yield from diff.notes
    if {"only_in_reference", "only_in_candidate"} <= {row.status for row in diff.rows}:
        yield "If the runs name one tensor differently, give --rename OLD=NEW."
    if diff.first and any(" differs from rank " in reason for reason in diff.first.reasons):
        yield "If the ranks hold shards and not copies, give --shard PATTERN=sum or PATTERN=DIM."


def describe_runs(diff: "RunDiff", every_row: bool = False) -> str:
    """Show the rows that matter most, the first divergence in full, and the verdict."""
    shown = range(len(diff.rows)) if every_row else _telling_rows(diff)
    lines: list[Sequence[str]] = [HEADINGS]
    for previous, number in zip((-1, *shown), (*shown, len(diff.rows)), strict=True):
        if left_out := number - previous - 1:
            lines.append(("...", "", "", "", f"({left_out:,} more)"))
        lines += map(cells, diff.rows[number : number + 1])
    parts = [list(table(lines))] if diff.rows else []
    if first := diff.first:
        parts.append([f"{title(diff)}: {printable(str(first.key))}", *explain(first)])
    parts.append([*map(printable, advice(diff)), headline(diff)])
    return "\n\n".join(map("\n".join, parts))


def _telling_rows(diff: "RunDiff") -> Sequence[int]:
    """Choose the first divergence with its neighbours, or else those nearest to their limits."""
    numbers = range(len(diff.rows))
    if len(numbers) <= _MOST_ROWS:
        return numbers

    def closeness(number: int) -> float:
        measured, limits = diff.rows[number].measured, diff.rows[number].limits
        return measured.error / limits.error if measured and limits and limits.error else 0.0

    if not diff.first:
        return sorted(sorted(numbers, key=closeness, reverse=True)[:_AFTER])
    first = diff.rows.index(diff.first)
    chosen = set(numbers[max(first - _BEFORE, 0) : first + 1])
    for kind in ("diverged", "only_in_reference", "only_in_candidate"):
        chosen.update([number for number in numbers if diff.rows[number].status == kind][:_AFTER])
    return sorted(chosen)
