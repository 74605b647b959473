"""``diff_runs``: comparing two runs that were saved to disk."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff import verdicts
from devtest.modeldiff.formats import read_run
from devtest.modeldiff.measurement import ErrorStats, locate_errors, measure
from devtest.modeldiff.pairing import ValuePair, group_shards, pair_values
from devtest.modeldiff.report import RunDiff
from devtest.modeldiff.rules import DiffRules, Patterns
from devtest.modeldiff.saved_values import TensorReader, Value, ValueKey
from devtest.modeldiff.verdicts import DiffRow, PropagatedError, exceeded_limits, format_count
from devtest.numerics.error_models import least_precise
from devtest.torch_names.decorators import disable_gc

PathLike = str | os.PathLike[str]

_MIN_ELEMENTS_FOR_THREAD = 2**18
_MAX_THREADS = 4
"""Each thread maps a window of every tensor that it is reading, so this bounds the memory."""


@disable_gc()  # Otherwise a third of the time goes to collections that rescan the entries.
def diff_runs(
    reference: PathLike,
    candidate: PathLike,
    *,
    baseline: PathLike | None = None,
    precision: torch.dtype | None = None,
    rename: Mapping[str, str] | None = None,
    thresholds: Mapping[str, float | str] | None = None,
    shards: Mapping[str, int | str] | None = None,
    only: Patterns = (),
    ignore: Patterns = (),
) -> RunDiff:
    """Compare two saved runs, and find the first value at which they diverge.

    This is the Python form of ``devtest diff``. Each run is a folder written by :func:`record`, a
    folder of SGLang dumps, a safetensors file or a folder of them, an npz or npy file, or a file
    written by ``torch.save``. The error allowed in a tensor depends on its dtype, and on the error
    of the tensors that were computed before it.

    A pattern matches a name and everything below it, and ``*`` matches any text. All patterns
    except the keys of ``rename`` match the candidate's names.

    Args:
        reference: The path of the run that is known to be correct.
        candidate: The path of the run to check.
        baseline: The path of a correct run in the candidate's dtype, on the same inputs. Each
            tensor may then have about three times the error that it has in this run.
        precision: The dtype that the runs computed in, if they saved their tensors in a wider one.
        rename: A map from patterns for the reference's names to the candidate's names.
        thresholds: A map from patterns to the relative error to allow, such as 0.05 or ``"5%"``.
        shards: A map from patterns to the way that the ranks' tensors combine: a dim to
            concatenate along, ``"sum"`` or ``"replicated"``.
        only: Patterns for the names to compare. By default all are compared.
        ignore: Patterns for names to leave out.

    Returns:
        A :class:`RunDiff`. Check its ``passed`` or ``first_divergence``, or print it.

    Raises:
        UsageError: If a run cannot be read, if a pattern outside ``ignore`` matches nothing, or if
            the runs have tensors but no finite number to compare.

    Example:
        >>> import tempfile, torch
        >>> from devtest import diff_runs
        >>> x = torch.linspace(1, 2, 100)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save({"hidden": x, "logits": x}, f"{folder}/a.pt")
        ...     torch.save({"hidden": x.bfloat16(), "logits": x * 1.1}, f"{folder}/b.pt")
        ...     diff = diff_runs(f"{folder}/a.pt", f"{folder}/b.pt")
        >>> diff.passed, diff.first_divergence
        (False, 'logits')
    """
    if not (precision is None or (isinstance(precision, torch.dtype) and is_inexact(precision))):
        raise UsageError(f"`precision` must be a floating dtype, not {precision}.")
    rules = DiffRules(rename, thresholds, shards, only, ignore)
    first, second = read_run(Path(reference)), read_run(Path(candidate))
    old_names = list({entry.key.name for entry in first.entries})
    new_names = {entry.key.name for entry in second.entries}
    rules.check_all_match(old_names, [*new_names, *map(rules.renaming.apply, old_names)])
    expected, actual = group_shards(first, rules, rename=True), group_shards(second, rules)
    in_candidate_order = second.is_ordered and not first.is_ordered
    pairs = [*pair_values(expected, actual, rules, in_candidate_order, first.ranks == second.ranks)]
    notes = first.notes + second.notes

    baseline_errors: dict[ValueKey, ErrorStats] = {}
    if baseline is not None:
        third = read_run(Path(baseline))
        # The baseline may use either run's names, so take the naming that matches more of them.
        namings = (group_shards(third, rules, is_renamed) for is_renamed in (False, True))
        known = max(namings, key=lambda groups: len(groups.keys() & expected.keys()))
        known_pairs = pair_values(expected, known, rules, False, first.ranks == third.ranks)
        if not (baseline_errors := _measure_all(list(known_pairs))):
            raise UsageError(f"The baseline {baseline} has no tensor in common with {reference}.")
        notes += third.notes

    measured = _measure_all(pairs)
    if baseline_errors and (missing := len(measured.keys() - baseline_errors.keys())):
        count = format_count(missing, "tensor")
        notes += (f"The baseline lacks {count}, for which the default limits apply.",)
    is_ordered = first.is_ordered or second.is_ordered
    checker = _PairChecker(rules, baseline_errors, PropagatedError(precision), is_ordered)
    rows = [checker.check(pair, measured.get(pair.key)) for pair in pairs]
    if rows and all(row.passed and row.measured and not row.measured.has_numbers for row in rows):
        raise UsageError("There was no number to compare: every tensor is empty or not finite.")
    return RunDiff(str(reference), str(candidate), rows, is_ordered, notes)


def _measure_all(pairs: Sequence[ValuePair]) -> dict[ValueKey, ErrorStats]:
    """Measure the tensors of equal shape. An output that is also an input is read only once."""
    readers = {
        key: (x, y)
        for key, x, y, _ in pairs
        if isinstance(x, TensorReader) and isinstance(y, TensorReader) and x.shape == y.shape
    }
    distinct = dict.fromkeys(readers.values())
    large = [pair for pair in distinct if math.prod(pair[0].shape) >= _MIN_ELEMENTS_FOR_THREAD]
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        done = dict(zip(large, pool.map(lambda pair: measure(*pair), large), strict=True))
    done |= {pair: measure(*pair) for pair in distinct if pair not in done}
    return _rescale_tiny_gradients({key: done[pair] for key, pair in readers.items()})


def _rescale_tiny_gradients(measured: dict[ValueKey, ErrorStats]) -> dict[ValueKey, ErrorStats]:
    """Express the error of a tiny gradient relative to the largest gradient of its module.

    The gradient of a bias before a softmax or a normalization is zero in theory. In practice it is
    pure rounding error, so relative to itself it would always diverge.
    """
    by_module: dict[ValueKey, list[ValueKey]] = {}
    for key in measured:
        if key.name.endswith(":grad"):
            by_module.setdefault(key._replace(name=key.name.rpartition(".")[0]), []).append(key)
    for keys in by_module.values():
        scale = max(measured[key].scale for key in keys)
        for key in keys:
            if measured[key].scale < 1e-4 * scale:
                measured[key] = measured[key].relative_to(scale)
    return measured


@dataclasses.dataclass
class _PairChecker:
    """Gives each pair its verdict. It must see them in order, since error propagates."""

    rules: DiffRules
    baseline_errors: Mapping[ValueKey, ErrorStats]
    propagated: PropagatedError
    is_ordered: bool
    has_details: bool = False
    """Details take a second pass, so only the first tensor that diverges gets them."""

    def check(self, pair: ValuePair, measured: ErrorStats | None) -> DiffRow:
        key, x, y, replicas = pair
        if x is None or y is None:
            return verdicts.make_row(key, x, y)
        reasons = tuple(f"{text}: {why}" for text, a, b in replicas for why in _check_copies(a, b))
        if measured and isinstance(x, TensorReader) and isinstance(y, TensorReader):
            row = self._check_tensors(key, x, y, measured, reasons)
        else:
            problem = verdicts.structural_mismatch(x, y)
            row = verdicts.make_row(key, x, y, (*reasons, problem) if problem else reasons)
        return row._replace(replicas_differ=True) if reasons else row

    def _check_tensors(
        self,
        key: ValueKey,
        x: TensorReader,
        y: TensorReader,
        measured: ErrorStats,
        reasons: tuple[str, ...],
    ) -> DiffRow:
        threshold, dtype = self.rules.thresholds.get(key.name), least_precise(x.dtype, y.dtype)
        limits = verdicts.fixed_limits(threshold, x.dtype, y.dtype)
        if not limits and (baseline := self.baseline_errors.get(key)):
            effective = self.propagated.effective_dtype(dtype)
            limits = verdicts.baseline_limits(baseline, effective, "the baseline")
        limits = limits or self.propagated.limits(dtype, measured)
        reasons += tuple(exceeded_limits(x, y, measured, limits))
        row = verdicts.make_row(key, x, y, reasons, measured, limits)
        if reasons and not self.has_details:
            row, self.has_details = row._replace(details=locate_errors(x, y, measured)), True
        if self.is_ordered and not reasons and threshold is None:
            self.propagated.add(measured, dtype)
        return row


def _check_copies(x: Value, y: Value) -> Iterator[str]:
    """Describe how two ranks' copies of a value differ, if by more than one rounding."""
    if problem := verdicts.structural_mismatch(x, y):
        yield problem
    elif isinstance(x, TensorReader) and isinstance(y, TensorReader):
        limits = verdicts.replica_limits(least_precise(x.dtype, y.dtype))
        yield from exceeded_limits(x, y, measure(x, y), limits)
