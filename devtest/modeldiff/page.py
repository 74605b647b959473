"""A comparison as one HTML page, which loads nothing and runs no script."""

import importlib.resources
import math
from collections.abc import Sequence
from typing import NamedTuple

from devtest.modeldiff import text
from devtest.modeldiff.limits import share
from devtest.modeldiff.rows import Row
from devtest.modeldiff.runs import RunDiff

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 1085, 44, 270
_ZERO, _UNMEASURED = _BOTTOM + 20, _TOP - 20
"""The heights of the two kinds of row that a logarithmic axis has no place for."""
_MOST_POINTS = 1000
_MOST_DECADES = 18
_ROWS_IN_A_PART = 500
"""The table comes in parts that start folded, which a browser need not lay out."""


class Point(NamedTuple):
    number: int
    x: float
    y: float
    limit: float | None


class Plot(NamedTuple):
    points: list[Point]
    ticks: list[tuple[float, str]]


def to_html(diff: RunDiff) -> str:
    import jinja2

    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if isinstance(value, str) else value,
    )
    first = diff.rows.index(diff.first) if diff.first else None
    numbers = range(len(diff.rows))
    return environment.from_string(source).render(
        diff=diff,
        text=text,
        first=first,
        plot=_plot(diff.rows, first),
        left=_LEFT,
        right=_RIGHT,
        zero=_ZERO,
        top=_UNMEASURED,
        parts=[numbers[start : start + _ROWS_IN_A_PART] for start in numbers[::_ROWS_IN_A_PART]],
    )


def _error(row: Row) -> float:
    """Return infinity for a failure that no finite figure describes."""
    measured = row.measured
    if measured and math.isfinite(measured.error) and not (measured.nans or measured.infinities):
        return measured.error
    return 0.0 if row.passed else math.inf


def _plot(rows: Sequence[Row], first: int | None) -> Plot:
    """Where there are too many rows, each point is the worst of a stretch."""
    numbers, stretch = range(len(rows)), math.ceil(len(rows) / _MOST_POINTS) or 1
    chosen = [
        max(
            numbers[start : start + stretch],
            key=lambda n: (n == first, not rows[n].passed, _error(rows[n])),
        )
        for start in numbers[::stretch]
    ]
    allowed = {n: limits.error for n in chosen if (limits := rows[n].limits) and limits.error}
    values = [*allowed.values(), *(_error(rows[n]) for n in chosen)]
    decades = [math.log10(value) for value in values if 0 < value < math.inf] or [-3]
    high = min(math.floor(max(decades)) + 1, 3)
    low = min(max(math.floor(min(decades)), high - _MOST_DECADES), high - 1)

    def height(value: float) -> float:
        if not 0 < value < math.inf:
            return _UNMEASURED if value else _ZERO
        part = min(max((math.log10(value) - low) / (high - low), 0), 1)
        return round(_BOTTOM - part * (_BOTTOM - _TOP), 1)

    points = [
        Point(
            n,
            round(_LEFT + (n + 0.5) / len(rows) * (_RIGHT - _LEFT), 1),
            height(_error(rows[n])),
            height(allowed[n]) if n in allowed else None,
        )
        for n in chosen
    ]
    powers = range(high, low - 1, -math.ceil((high - low) / 8))
    return Plot(points, [(height(10.0**power), share(10.0**power)) for power in powers])
