"""``diff_runs``: comparing what two runs left on disk."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff import limits, text
from devtest.modeldiff.details import examine
from devtest.modeldiff.entries import Key, Value
from devtest.modeldiff.formats import read_run
from devtest.modeldiff.limits import Inheritance, Limits
from devtest.modeldiff.measuring import Measurement, measure
from devtest.modeldiff.pairing import Pair, pairs, parts_of
from devtest.modeldiff.patterns import Names
from devtest.modeldiff.rows import Row, Status, mismatch, outline, status_of
from devtest.modeldiff.rules import Rules
from devtest.modeldiff.sources import Source
from devtest.torch_names.guards import disable_gc

PathLike = str | os.PathLike[str]

_WORTH_A_THREAD = 2**18
_MOST_THREADS = 4
"""Each maps a window of every source that it reads, so this bounds the memory."""


@dataclasses.dataclass(frozen=True, eq=False)
class RunDiff:
    """The outcome of ``diff_runs``. ``str`` gives the report that ``devtest diff`` prints."""

    reference: str
    candidate: str
    rows: Sequence[Row] = dataclasses.field(repr=False)
    is_ordered: bool
    """Whether the rows are in order of execution, which plain files do not record."""
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether something was compared, and all of it agrees."""
        return bool(self.rows) and all(row.passed for row in self.rows)

    @property
    def first(self) -> Row | None:
        """The first row that has diverged, or failing that the first that is on one side only."""
        failed = [row for row in self.rows if not row.passed]
        return min(failed, key=lambda row: row.status != "diverged", default=None)

    @property
    def first_divergence(self) -> str | None:
        """The name of ``first``."""
        return row.key.name if (row := self.first) else None

    def __bool__(self) -> bool:
        raise UsageError("A diff is neither true nor false. Ask whether it has `passed`.")

    def __str__(self) -> str:
        return text.describe_runs(self)


@disable_gc()  # It would scan the entries again and again, for a third of the time.
def diff_runs(
    reference: PathLike,
    candidate: PathLike,
    *,
    baseline: PathLike | None = None,
    precision: torch.dtype | None = None,
    rename: Mapping[str, str] | None = None,
    thresholds: Mapping[str, float | str] | None = None,
    shards: Mapping[str, int | str] | None = None,
    only: Names = (),
    ignore: Names = (),
) -> RunDiff:
    """Compare two recordings, SGLang dump folders, or safetensors, npz or state-dict files.

    Args:
        reference: The run that is right.
        candidate: The run in question.
        baseline: A run like the candidate that is known to be good. Its errors set the limits.
        precision: The dtype that the work was done in, if the saved tensors are wider.
        rename: Patterns for the reference's names, and what the candidate calls them.
        thresholds: The relative error to allow, by pattern.
        shards: By pattern, how the ranks' tensors make one: a dim, ``"sum"`` or ``"replicated"``.
        only: Patterns for the names to compare.
        ignore: Patterns for names to leave out.
    """
    if not (precision is None or (isinstance(precision, torch.dtype) and is_inexact(precision))):
        raise UsageError(f"`precision` must be a floating dtype, not {precision}.")
    rules = Rules.of(rename, thresholds, shards, only, ignore)
    first, second = read_run(Path(reference)), read_run(Path(candidate))
    old_names = list({entry.key.name for entry in first.entries})
    new_names = {entry.key.name for entry in second.entries}
    rules.require_use(old_names, [*new_names, *map(rules.renaming.apply, old_names)])
    truth, notes = parts_of(first, rules, is_renamed=True), first.notes + second.notes
    by_candidate = second.is_ordered and not first.is_ordered
    paired = list(
        pairs(truth, parts_of(second, rules), rules, by_candidate, first.ranks == second.ranks)
    )

    good: dict[Key, Measurement] = {}
    if baseline is not None:
        known = read_run(Path(baseline))
        # The baseline may go by either run's names.
        namings = (parts_of(known, rules, is_renamed) for is_renamed in (False, True))
        parts = max(namings, key=lambda parts: len(parts.keys() & truth.keys()))
        good = _measure_all(
            list(pairs(truth, parts, rules, by_candidate, first.ranks == known.ranks))
        )
        if not good:
            raise UsageError(f"The baseline {baseline} has no tensor in common with {reference}.")
        notes += known.notes

    measured = _measure_all(paired)
    if good and (lacking := len(measured.keys() - good.keys())):
        notes += (f"The baseline lacks {limits.counted(lacking, 'tensor')}, judged by default.",)
    is_ordered = first.is_ordered or second.is_ordered
    judge = _Judge(rules, good, Inheritance(precision), is_ordered)
    rows = [judge.row(pair, measured.get(pair.key)) for pair in paired]
    if rows and all(row.passed and row.measured and not row.measured.has_numbers for row in rows):
        raise UsageError("There was no number to compare: every tensor is empty or not finite.")
    return RunDiff(str(reference), str(candidate), rows, is_ordered, notes)


def _measure_all(paired: Sequence[Pair]) -> dict[Key, Measurement]:
    """Measure each pair of sources once, though it be one module's output and another's input."""
    sources = {
        key: (x, y)
        for key, x, y, _ in paired
        if isinstance(x, Source) and isinstance(y, Source) and x.shape == y.shape
    }
    distinct = dict.fromkeys(sources.values())
    large = [pair for pair in distinct if math.prod(pair[0].shape) >= _WORTH_A_THREAD]
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        done = dict(zip(large, pool.map(lambda pair: measure(*pair), large), strict=True))
    done |= {pair: measure(*pair) for pair in distinct if pair not in done}
    return _with_cancellation({key: done[pair] for key, pair in sources.items()})


def _with_cancellation(measured: dict[Key, Measurement]) -> dict[Key, Measurement]:
    """Measure a gradient that is only rounding against the largest of its module's parameters.

    That of a bias is zero in theory before a softmax or a normalisation.
    """
    families: dict[Key, list[Key]] = {}
    for key in measured:
        if key.name.endswith(":grad"):
            families.setdefault(key._replace(name=key.name.rpartition(".")[0]), []).append(key)
    for family in families.values():
        scale = max(measured[key].scale for key in family)
        for key in family:
            if measured[key].scale < 1e-4 * scale:
                measured[key] = measured[key].against(scale)
    return measured


@dataclasses.dataclass
class _Judge:
    """Gives each pair its verdict, in order."""

    rules: Rules
    good: Mapping[Key, Measurement]
    inheritance: Inheritance
    is_ordered: bool
    has_examined: bool = False

    def row(self, pair: Pair, measured: Measurement | None) -> Row:
        key, x, y, replicas = pair
        if x is None or y is None:
            status: Status = "only_in_candidate" if x is None else "only_in_reference"
            return Row(key, status, outline(x), outline(y))
        reasons = tuple(line for replica in replicas for line in _disagreement(*replica))
        allowed = details = None
        if measured and isinstance(x, Source) and isinstance(y, Source):
            allowed = self._limits(key, x.dtype, y.dtype, measured)
            reasons += tuple(limits.objections(x, y, measured, allowed))
            if reasons and not self.has_examined:
                details, self.has_examined = examine(x, y, measured), True
            if self.is_ordered and not reasons and self.rules.thresholds.get(key.name) is None:
                self.inheritance.add(measured, limits.coarsest(x.dtype, y.dtype))
        elif problem := mismatch(x, y):
            reasons += (problem,)
        status = status_of(reasons, measured)
        return Row(key, status, outline(x), outline(y), reasons, measured, allowed, details)

    def _limits(self, key: Key, x: torch.dtype, y: torch.dtype, measured: Measurement) -> Limits:
        if (threshold := self.rules.thresholds.get(key.name)) is not None:
            return Limits.around(threshold, "the threshold for its name")
        if not (is_inexact(x) and is_inexact(y)):
            return limits.EXACT
        dtype = limits.coarsest(x, y)
        if good := self.good.get(key):
            return limits.like(good, self.inheritance.precision(dtype), "the baseline")
        return self.inheritance.limits(dtype, measured)


def _disagreement(whose: str, x: Value, y: Value) -> Iterator[str]:
    if problem := mismatch(x, y):
        yield f"{whose}: {problem}"
    elif isinstance(x, Source) and isinstance(y, Source):
        allowed = limits.for_replicas(limits.coarsest(x.dtype, y.dtype))
        yield from (f"{whose}: {line}" for line in limits.objections(x, y, measure(x, y), allowed))
