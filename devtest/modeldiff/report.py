"""The results of the two comparisons, and how they are shown.

``RunDiff`` and ``ModelDiff`` both print as text. A ``RunDiff`` also converts to JSON and to HTML.
"""

import dataclasses
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from devtest._base.fileio import write_atomically
from devtest.compare.mismatch import WrongElement
from devtest.errors import UsageError
from devtest.modeldiff.instrumentation import ROOT
from devtest.modeldiff.measurement import ErrorDetails, ValueStats
from devtest.modeldiff.verdicts import DiffRow, format_count, format_error
from devtest.tensors import tree
from devtest.tensors.dtype_sets import dtype_name

_HEADINGS = ("status", "error", "limit", "max diff", "tensor")
_MAX_ROWS = 24
_ROWS_BEFORE_FIRST, _ROWS_PER_STATUS = 3, 5
"""A longer table is cut to the rows just before the first failure, and a few failed rows."""
_MAX_FAILED_STEPS = 12

_PORTABLE_TYPES = (torch.Tensor, torch.dtype, bool, int, float, complex, str, type(None))
_JSON_VERSION = 1

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 1085, 44, 270
"""The edges of the plot, in SVG coordinates."""
_ZERO_HEIGHT, _UNMEASURED_HEIGHT = _BOTTOM + 20, _TOP - 20
"""Where the plot draws a zero error and an unmeasured one, which a logarithmic axis lacks."""
_MAX_POINTS, _MAX_DECADES = 1000, 18
_ROWS_PER_SECTION = 500
"""The page's table is split into collapsed sections, which a browser need not lay out."""


@dataclasses.dataclass(frozen=True, eq=False)
class RunDiff:
    """The result of :func:`diff_runs`. ``str`` gives the report that ``devtest diff`` prints.

    Using it as a bool raises ``UsageError``, since ``assert diff_runs(a, b)`` would always pass.

    Attributes:
        reference: The path of the reference run.
        candidate: The path of the candidate run.
        rows: One row for each value of either run, with its ``key``, ``status``, ``reasons``,
            ``measured`` error and ``limits``.
        is_ordered: Whether the rows are in order of execution. Only recordings and SGLang's dumps
            store that order.
        notes: Remarks about the runs, such as that one is unfinished.
    """

    reference: str
    candidate: str
    rows: Sequence[DiffRow] = dataclasses.field(repr=False)
    is_ordered: bool
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether at least one value was compared, and all of them agree."""
        return bool(self.rows) and all(row.passed for row in self.rows)

    @property
    def first(self) -> DiffRow | None:
        """The first row that diverged. If none did, the first that only one run has, or None."""
        failed = [row for row in self.rows if not row.passed]
        return min(failed, key=lambda row: row.status != "diverged", default=None)

    @property
    def first_divergence(self) -> str | None:
        """The name of the value in ``first``, or None."""
        return row.key.name if (row := self.first) else None

    def __bool__(self) -> bool:
        raise UsageError("A diff has no truth value. Use its `passed` attribute.")

    def __str__(self) -> str:
        return to_text(self)


class ModuleStep(NamedTuple):
    """One tensor that a module computed."""

    module: str
    call: int
    row: DiffRow
    """The comparison when both modules get the same inputs."""
    total_error: float | None
    """For an output, its relative error when each model runs by itself."""
    is_output: bool
    """True for the module's output, and False for an input that it passes to a submodule."""


class _RootName(str):
    """The model's own name. It is empty but truthy, so that ``if diff.first_divergence`` works."""

    def __bool__(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class ModelDiff:
    """The result of :func:`diff_models`. ``str`` gives a report.

    Using it as a bool raises ``UsageError``, since ``assert diff_models(...)`` would always pass.

    Attributes:
        steps: Each tensor that both models compute, in the candidate's order of execution. A step
            has the ``module`` that computed it, a ``row`` with the error introduced there, and the
            ``total_error`` when each model runs by itself.
        notes: Remarks about the comparison, such as that only one model is in training mode.
    """

    steps: Sequence[ModuleStep] = dataclasses.field(repr=False)
    notes: tuple[str, ...]
    _first_arguments: dict[int | str, Any] | None = dataclasses.field(repr=False)

    @property
    def guilty(self) -> list[str]:
        """The candidate's names for the modules that diverge, earliest first."""
        names = dict.fromkeys(step.module for step in self.steps if not step.row.passed)
        return [name or _RootName() for name in names]

    @property
    def first_divergence(self) -> str | None:
        """The first of ``guilty``, or None. The model itself is ``""``, as in ``get_submodule``."""
        return next(iter(self.guilty), None)

    @property
    def passed(self) -> bool:
        """Whether no module diverges."""
        return not self.guilty

    def save_inputs(self, path: str | os.PathLike[str]) -> None:
        """Save the inputs of the first call that diverged, to reproduce it on its own.

        The file holds a dict that ``torch.load`` reads with ``weights_only=True``: the ``module``'s
        name, and its ``args`` and ``kwargs`` on the CPU. An argument that is not made of tensors,
        numbers and strings is saved as None, and its type is listed under ``omitted``.

        Args:
            path: The file to write.

        Raises:
            UsageError: If no module diverges.
        """
        if self._first_arguments is None:
            raise UsageError("No module diverges, so there are no inputs to save.")
        omitted: list[str] = []

        def portable(leaf: Any) -> Any:
            if type(leaf) in _PORTABLE_TYPES:
                return leaf
            omitted.append(type(leaf).__name__)
            return None

        arguments = tree.plain_tree(portable, self._first_arguments)
        content = {
            "module": "".join(self.guilty[0]),  # A plain str, even for the model itself.
            "args": tuple(value for key, value in arguments.items() if isinstance(key, int)),
            "kwargs": {key: value for key, value in arguments.items() if isinstance(key, str)},
            "omitted": omitted,
        }
        torch.save(content, buffer := io.BytesIO())
        write_atomically(Path(path), buffer.getvalue())

    def __bool__(self) -> bool:
        raise UsageError("A diff has no truth value. Use its `passed` attribute.")

    def __str__(self) -> str:
        failed = [step for step in self.steps if not step.row.passed]
        modules = format_count(len({step.module for step in self.steps}), "module")
        if not failed:
            return "\n".join([f"No divergence in {modules}.", *self.notes])
        first, at = failed[0], self.steps.index(failed[0])
        before = [step for step in self.steps[:at] if step.total_error is not None][-3:]
        verb = "diverges" if len(self.guilty) == 1 else "diverge"
        headings = ("status", "introduced", "limit", "in total", "module and tensor")
        lines = [
            f"First divergence: {_escape(first.module or ROOT)}",
            f"  {'Tensor:':<13}{_escape(str(first.row.key))}",
            *_explain_row(first.row),
            "",
            *_format_table([headings, *map(_step_cells, before + failed[:_MAX_FAILED_STEPS])]),
            f"{len(self.guilty)} of {modules} {verb}.",
        ]
        return "\n".join([*lines, *self.notes])


# Text


def to_text(diff: RunDiff, every_row: bool = False) -> str:
    """Return a table of the most relevant rows, the first divergence in full, and the verdict."""
    shown = range(len(diff.rows)) if every_row else _rows_to_show(diff)
    lines: list[Sequence[str]] = [_HEADINGS]
    for previous, number in zip((-1, *shown), (*shown, len(diff.rows)), strict=True):
        if left_out := number - previous - 1:
            lines.append(("...", "", "", "", f"({left_out:,} more)"))
        lines += map(_row_cells, diff.rows[number : number + 1])
    parts = [list(_format_table(lines))] if diff.rows else []
    if first := diff.first:
        parts.append([f"{_title(diff)}: {_escape(str(first.key))}", *_explain_row(first)])
    parts.append([*map(_escape, _advice(diff)), _summary(diff)])
    return "\n\n".join(map("\n".join, parts))


def _rows_to_show(diff: RunDiff) -> Sequence[int]:
    """Choose the first failures and the rows before them, or if none, those nearest a limit."""
    numbers = range(len(diff.rows))
    if len(numbers) <= _MAX_ROWS:
        return numbers

    def fraction_of_limit(number: int) -> float:
        measured, limits = diff.rows[number].measured, diff.rows[number].limits
        return measured.error / limits.error if measured and limits and limits.error else 0.0

    if not diff.first:
        return sorted(sorted(numbers, key=fraction_of_limit, reverse=True)[:_ROWS_PER_STATUS])
    first = diff.rows.index(diff.first)
    chosen = set(numbers[max(first - _ROWS_BEFORE_FIRST, 0) : first + 1])
    for status in ("diverged", "only_in_reference", "only_in_candidate"):
        chosen.update([n for n in numbers if diff.rows[n].status == status][:_ROWS_PER_STATUS])
    return sorted(chosen)


def _title(diff: RunDiff) -> str:
    return "First divergence" if diff.is_ordered else "First difference, in the files' order"


def _advice(diff: RunDiff) -> Iterator[str]:
    yield from diff.notes
    if {"only_in_reference", "only_in_candidate"} <= {row.status for row in diff.rows}:
        yield "If the runs name one tensor differently, give --rename OLD=NEW."
    if diff.first and diff.first.replicas_differ:
        yield "If the ranks hold shards and not copies, give --shard PATTERN=sum or PATTERN=DIM."


def _summary(diff: RunDiff) -> str:
    """Return the last line, in unittest's style: ``OK`` or ``FAILED``, then the counts."""
    if not diff.rows:
        return "NOTHING TO COMPARE"
    counts = Counter(row.status.replace("_", " ") for row in diff.rows)
    listed = ", ".join(f"{counts[word]:,} {word}" for word in sorted(counts))
    total = format_count(len(diff.rows), "tensor")
    return f"{'OK' if diff.passed else 'FAILED'} ({total}: {listed})"


def _escape(text: str) -> str:
    """Escape the characters that a terminal would act on, or that a file could not encode."""
    return text if text.isprintable() else repr(text)[1:-1]


def _format_table(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align the cells of each line: a status, then numbers, then a name."""
    widths = [max(map(len, column)) for column in zip(*(line[:-1] for line in lines), strict=True)]
    for status, *numbers, name in lines:
        middle = map(str.rjust, numbers, widths[1:])
        yield "  ".join((status.ljust(widths[0]), *middle, _escape(name))).rstrip()


def _row_cells(row: DiffRow) -> tuple[str, ...]:
    """Return a row's status, error, limit, largest difference and name, as text."""
    status, measured = row.status.replace("_", " "), row.measured
    if not (measured and row.limits):
        return status, "", "", "", str(row.key)
    error, limit = format_error(measured.error), format_error(row.limits.error)
    return status, error, limit, f"{measured.greatest:.3g}", str(row.key)


def _step_cells(step: ModuleStep) -> tuple[str, ...]:
    status, error, limit, _, name = _row_cells(step.row)
    total = "" if step.total_error is None else format_error(step.total_error)
    if not step.is_output:
        name = f"{step.module or ROOT}, in {name}"
    return status, error, limit, total, name


def _explain_row(row: DiffRow) -> Iterator[str]:
    return (f"  {label + ':':<13}{_escape(fact)}" for label, fact in _facts(row))


def _facts(row: DiffRow) -> Iterator[tuple[str, str]]:
    """Yield everything that is known about a row that failed, as ``(label, text)``."""
    side = "candidate" if row.reference is None else "reference"
    for reason in row.reasons or [f"it is only in the {side}"]:
        yield "Why", reason
    details = row.details
    if row.reference is not None:
        yield "Reference", f"{row.reference}{_format_stats(details.reference) if details else ''}"
    if row.candidate is not None:
        yield "Candidate", f"{row.candidate}{_format_stats(details.candidate) if details else ''}"
    if (measured := row.measured) and measured.greatest:
        overall, worst = format_error(measured.error), format_error(measured.row_error)
        text = f"{overall} overall, {worst} in the worst row, best factor {1 + measured.gain:.6g}"
        yield "Error", f"{text}, rel_diff {details.rel_diff:.3g}" if details else text
    if details:
        yield from _locations(details)
    if row.limits:
        yield "Limits", row.limits.origin


def _format_stats(stats: ValueStats) -> str:
    text = f", mean {stats.mean:.6g}, std {stats.std:.6g}, from {stats.min:.6g} to {stats.max:.6g}"
    counts = (stats.nans, "NaN"), (stats.infinities, "infinite")
    return text + "".join(f", {count:,} {kind}" for count, kind in counts if count)


def _locations(details: ErrorDetails) -> Iterator[tuple[str, str]]:
    if worst := details.worst:
        yield "Max diff", f"{_format_number(worst.absolute())} at {_format_element(worst)}"
    if part := details.worst_slice:
        where = f"position {part.position} of dim {part.dim}"
        yield "Worst slice", f"{where}, with {format_error(part.share)} of the squared difference"
    if details.first_non_finite:
        yield "Not finite", f"first at {_format_element(details.first_non_finite)}"


def _format_element(element: WrongElement) -> str:
    actual, expected = _format_number(element.actual), _format_number(element.expected)
    return f"index {element.at}: {actual}, and should be {expected}"


def _format_number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


# JSON


def to_json(diff: RunDiff) -> str:
    document = {
        "version": _JSON_VERSION,
        "reference": diff.reference,
        "candidate": diff.candidate,
        "passed": diff.passed,
        "is_ordered": diff.is_ordered,
        "notes": diff.notes,
        "first_divergence": diff.first and _row_to_json(diff.first),
        "tensors": [_row_to_json(row) for row in diff.rows],
    }
    return json.dumps(document, allow_nan=False) + "\n"


def _row_to_json(row: DiffRow) -> dict[str, Any]:
    fields = _json_value(row)
    del fields["replicas_differ"]  # It only selects advice, and is not part of the format.
    return {**fields.pop("key"), "tags": dict(row.key.tags), **fields}


def _json_value(value: Any) -> Any:
    """Convert nested records. JSON has no NaN, infinity or complex number, so those become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "_asdict"):
        return {name: _json_value(field) for name, field in value._asdict().items()}
    if isinstance(value, tuple):
        return list(map(_json_value, value))
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)


# HTML


def to_html(diff: RunDiff) -> str:
    """Return a self-contained page, with no script, that plots the error of each row."""
    import jinja2

    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_name("report.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _escape(value) if isinstance(value, str) else value,
    )
    first = diff.rows.index(diff.first) if diff.first else None
    text = {"summary": _summary(diff), "title": _title(diff), "advice": _advice(diff)}
    table = {"headings": _HEADINGS, "cells": _row_cells, "section_size": _ROWS_PER_SECTION}
    edges = {"left": _LEFT, "right": _RIGHT, "zero": _ZERO_HEIGHT, "top": _UNMEASURED_HEIGHT}
    points, ticks = _plot(diff.rows, first)
    return template.render(
        text | table | edges, diff=diff, first=first, facts=_facts, points=points, ticks=ticks
    )


class _PlotPoint(NamedTuple):
    number: int
    """The index of its row."""
    x: float
    y: float
    limit: float | None
    """The height of its limit."""


def _plot(
    rows: Sequence[DiffRow], first: int | None
) -> tuple[list[_PlotPoint], list[tuple[float, str]]]:
    """Return the points and the axis ticks.

    If there are too many rows, they are grouped, and only the worst of each group gets a point.
    """
    numbers, group_size = range(len(rows)), math.ceil(len(rows) / _MAX_POINTS) or 1
    errors = [_plotted_error(row) for row in rows]
    groups = (numbers[start : start + group_size] for start in numbers[::group_size])
    chosen = [max(g, key=lambda n: (n == first, not rows[n].passed, errors[n])) for g in groups]
    allowed = {n: limits.error for n in chosen if (limits := rows[n].limits) and limits.error}
    values = [*allowed.values(), *(errors[n] for n in chosen)]
    decades = [math.log10(value) for value in values if 0 < value < math.inf] or [-3]
    high = min(math.floor(max(decades)) + 1, 3)
    low = min(max(math.floor(min(decades)), high - _MAX_DECADES), high - 1)

    def height(value: float) -> float:
        if not 0 < value < math.inf:
            return _UNMEASURED_HEIGHT if value else _ZERO_HEIGHT
        fraction = min(max((math.log10(value) - low) / (high - low), 0), 1)
        return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)

    def point(n: int) -> _PlotPoint:
        x = round(_LEFT + (n + 0.5) / len(rows) * (_RIGHT - _LEFT), 1)
        return _PlotPoint(n, x, height(errors[n]), height(allowed[n]) if n in allowed else None)

    ticks = [10.0**power for power in range(high, low - 1, -math.ceil((high - low) / 8))]
    return list(map(point, chosen)), [(height(tick), format_error(tick)) for tick in ticks]


def _plotted_error(row: DiffRow) -> float:
    """Return a row's error, or infinity for a failure that no finite number describes."""
    measured = row.measured
    if measured and math.isfinite(measured.error) and not (measured.nans or measured.infinities):
        return measured.error
    return 0.0 if row.passed else math.inf
