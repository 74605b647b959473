"""``diff_runs``: comparing two runs that were saved to disk.

The values of the runs are matched by key, the ranks' shards are joined into whole tensors, and each
pair is measured. The pairs are then judged in order of execution.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import disable_gc
from devtest.errors import UsageError
from devtest.modeldiff import saved_values, verdicts
from devtest.modeldiff.formats import read_run
from devtest.modeldiff.measurement import ErrorStats, locate_errors, measure
from devtest.modeldiff.report import RunDiff
from devtest.modeldiff.rules import DiffRules, Patterns
from devtest.modeldiff.saved_values import SavedRun, SavedValue, TensorReader, Value, ValueKey
from devtest.modeldiff.verdicts import DiffRow, PropagatedError, as_tensor_pair
from devtest.numerics.error_models import least_precise, single_op_error

PathLike = str | os.PathLike[str]

ReplicaPair = tuple[str, Value, Value]
"""The text to report if two ranks' copies of a value differ, and those two copies."""

_MIN_ELEMENTS_FOR_THREAD = 2**18
_MAX_THREADS = 4
"""Each thread maps a window of every tensor that it is reading, so this bounds the memory."""


@disable_gc()  # Garbage collection would otherwise take a third of the time.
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
    reference_run, candidate_run = read_run(Path(reference)), read_run(Path(candidate))
    old_names = list({entry.key.name for entry in reference_run.entries})
    new_names = {entry.key.name for entry in candidate_run.entries}
    rules.check_all_match(old_names, [*new_names, *map(rules.renaming.apply, old_names)])
    expected = _group_shards(reference_run, rules, rename=True)
    pairs = list(_pair_values(expected, _group_shards(candidate_run, rules), rules))
    notes = reference_run.notes + candidate_run.notes

    baseline_errors: dict[ValueKey, ErrorStats] = {}
    if baseline is not None:
        baseline_run = read_run(Path(baseline))
        # The baseline may use either run's names, so take the naming that matches more of them.
        namings = (_group_shards(baseline_run, rules, renames) for renames in (False, True))
        best = max(namings, key=lambda run: len(run.shards.keys() & expected.shards.keys()))
        if not (baseline_errors := _measure_all(list(_pair_values(expected, best, rules)))):
            raise UsageError(f"The baseline {baseline} has no tensor in common with {reference}.")
        notes += baseline_run.notes

    measured = _measure_all(pairs)
    if baseline_errors and (missing := len(measured.keys() - baseline_errors.keys())):
        count = verdicts.format_count(missing, "tensor")
        notes += (f"The baseline lacks {count}, for which the default limits apply.",)
    is_ordered = reference_run.is_ordered or candidate_run.is_ordered
    checker = _PairChecker(rules, baseline_errors, PropagatedError(precision), is_ordered)
    rows = [checker.check(pair, measured.get(pair.key)) for pair in pairs]
    if rows and all(row.passed and row.measured and not row.measured.has_numbers for row in rows):
        raise UsageError("There was no number to compare: every tensor is empty or not finite.")
    return RunDiff(str(reference), str(candidate), rows, is_ordered, notes)


# Matching the values of two runs


class ValuePair(NamedTuple):
    """The two runs' values under one key. A value is None if its run lacks the key."""

    key: ValueKey
    reference: Value | None
    candidate: Value | None
    replicas: Sequence[ReplicaPair] = ()


class _Groups(NamedTuple):
    """The values of one run that are to be compared, grouped by key."""

    shards: dict[ValueKey, list[SavedValue]]
    """The entries of all ranks, under a key that has no rank."""
    ranks: set[int | None]
    is_ordered: bool


def _group_shards(run: SavedRun, rules: DiffRules, rename: bool = False) -> _Groups:
    """Group the entries that the rules accept, after renaming them if ``rename`` is set."""
    groups: dict[ValueKey, list[SavedValue]] = {}
    old_names: dict[str, str] = {}
    for entry in run.entries:
        old, step, tags, call, _ = entry.key
        name = rules.renaming.apply(old) if rename else old
        if not rules.filter.accepts(name):
            continue
        if (other := old_names.setdefault(name, old)) != old:
            raise UsageError(f"The renaming gives both {other!r} and {old!r} the name {name!r}.")
        groups.setdefault(ValueKey(name, step, tags, call), []).append(entry)
    return _Groups(groups, {entry.key.rank for entry in run.entries}, run.is_ordered)


def _pair_values(reference: _Groups, candidate: _Groups, rules: DiffRules) -> Iterator[ValuePair]:
    """Yield a pair for each key of either run.

    Runs on the same ranks are compared rank by rank, unless a sharding is declared. Otherwise each
    side's shards are first joined into one value.
    """
    have_same_ranks = reference.ranks == candidate.ranks
    for key in _merge_keys(reference, candidate):
        first, second = reference.shards.get(key, []), candidate.shards.get(key, [])
        if not (first and second):
            x, y = (side[0].value if side else None for side in (first, second))
            yield ValuePair(key, x, y)
            continue
        if (sharding := rules.shards.get(key.name)) is not None:
            first, second = _with_sharding(first, sharding), _with_sharding(second, sharding)
        xs, ys = ({shard.key.rank: shard.value for shard in side} for side in (first, second))
        is_sharded = any(shard.placement for shard in first + second)
        ranks_match = have_same_ranks or xs.keys() == ys.keys()
        if len(first + second) > 2 and ranks_match and not is_sharded:
            for rank in sorted(xs | ys, key=lambda rank: rank or 0):
                x, y = xs.get(rank), ys.get(rank)
                yield ValuePair(key._replace(rank=rank), _squeezed_like(x, y), _squeezed_like(y, x))
        else:
            x, x_replicas = _join(first, second[0].value if len(second) == 1 else None, "reference")
            y, y_replicas = _join(second, x, "candidate")
            replicas = x_replicas + y_replicas
            yield ValuePair(key, _squeezed_like(x, y), _squeezed_like(y, x), replicas)


def _merge_keys(leader: _Groups, follower: _Groups) -> list[ValueKey]:
    """List the keys of both runs in ``leader``'s order, or ``follower``'s if only it is ordered.

    A key that only the other run has is placed after the key that precedes it there.
    """
    if follower.is_ordered and not leader.is_ordered:
        leader, follower = follower, leader
    positions = {key: position for position, key in enumerate(leader.shards)}
    previous = -1
    for key in follower.shards:
        previous = positions.setdefault(key, previous)
    return sorted(positions, key=positions.__getitem__)


def _squeezed_like(value: Value | None, other: Value | None) -> Value | None:
    """Drop a tensor's leading dims of size 1, if that gives it the shape of ``other``."""
    if not (isinstance(value, TensorReader) and isinstance(other, TensorReader)):
        return value
    extra = saved_values.extra_leading_ones(value.shape, other.shape)

    def read(window: saved_values.Window) -> torch.Tensor:
        return value.read((slice(0, 1),) * extra + window)[(0,) * extra]

    return saved_values.FunctionReader(other.shape, value.dtype, read) if extra else value


# Joining the shards of several ranks


def _with_sharding(shards: list[SavedValue], sharding: saved_values.Sharding) -> list[SavedValue]:
    return [shard._replace(placement=((sharding, shard.key.rank or 0),)) for shard in shards]


class _CannotJoin(Exception):
    """The shards do not fit together."""


def _join(
    shards: list[SavedValue], other: Value | None, side: str
) -> tuple[Value, list[ReplicaPair]]:
    """Join the shards. Return the whole value, and the pairs of replicas that must agree.

    If no sharding is declared, it is inferred from the shape of ``other``, the other run's value.
    """
    if len(shards) == 1:
        return shards[0].value, []
    if not any(shard.placement for shard in shards):
        shards = _with_sharding(shards, _infer_sharding(shards, other))
    if len({tuple(how for how, _ in shard.placement) for shard in shards}) > 1:
        return saved_values.Unreadable("the ranks disagree on how it is sharded"), []
    replicas: list[ReplicaPair] = []
    try:
        whole = _join_mesh_dim(shards, 0, replicas)
    except _CannotJoin as error:
        return saved_values.Unreadable(str(error)), []
    return whole, [(f"in the {side}, {text}", x, y) for text, x, y in replicas]


def _infer_sharding(shards: Sequence[SavedValue], other: Value | None) -> saved_values.Sharding:
    """Return the dim along which the shards add up to ``other``'s shape, or else "replicated".

    A sum is never inferred, because that would hide a missing all-reduce.
    """
    shapes = [shard.value.shape for shard in shards if isinstance(shard.value, TensorReader)]
    if isinstance(other, TensorReader) and len(shapes) == len(shards):
        for dim in range(-min(len(other.shape), *map(len, shapes)), 0):
            if shapes[0][dim] != other.shape[dim] == sum(shape[dim] for shape in shapes):
                return dim
    return "replicated"


def _join_mesh_dim(shards: Sequence[SavedValue], depth: int, replicas: list[ReplicaPair]) -> Value:
    """Join along mesh dim ``depth`` and all later ones. Add pairs of copies to ``replicas``."""
    how: saved_values.Sharding
    if depth == len(shards[0].placement):  # Ranks at the same mesh position hold copies.
        how, groups = "replicated", [[shard] for shard in shards]
        values = [shard.value for shard in shards]
    else:
        how = shards[0].placement[depth][0]
        ordered = sorted(shards, key=lambda shard: shard.placement[depth][1])
        groups = [list(g) for _, g in itertools.groupby(ordered, lambda s: s.placement[depth][1])]
        values = [_join_mesh_dim(group, depth + 1, replicas) for group in groups]
    if how == "replicated" or len(values) == 1:
        ranks = [group[0].key.rank for group in groups]
        for rank, value in zip(ranks[1:], values[1:], strict=True):
            replicas.append((f"rank {rank} differs from rank {ranks[0]}", values[0], value))
        return values[0]
    readers = [value for value in values if isinstance(value, TensorReader)]
    if len(readers) < len(values) or len({reader.dtype for reader in readers}) > 1:
        raise _CannotJoin("its shards are not tensors of one dtype")
    return _concatenate(readers, how) if isinstance(how, int) else _sum(readers)


def _concatenate(shards: list[TensorReader], dim: int) -> TensorReader:
    shapes, first = [shard.shape for shard in shards], shards[0].shape
    at = dim + len(first) if dim < 0 else dim
    other_dims = {(len(shape), shape[:at], shape[at + 1 :]) for shape in shapes}
    if not 0 <= at < len(first) or len(other_dims) > 1:
        raise _CannotJoin(f"shards of shapes {shapes} cannot be concatenated along dim {dim}")

    def read(window: saved_values.Window) -> torch.Tensor:
        pieces, start, stop = [], window[at].start, window[at].stop
        for shard in shards:
            size = shard.shape[at]
            if (cut := slice(max(start, 0), min(stop, size))).start < cut.stop:
                pieces.append(shard.read((*window[:at], cut, *window[at + 1 :])))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, at)

    whole = (*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :])
    return saved_values.FunctionReader(whole, shards[0].dtype, read)


def _sum(shards: list[TensorReader]) -> TensorReader:
    """Return a reader that adds in 64 bits, so that the sum has no rounding error of its own."""
    if len(set(shapes := [shard.shape for shard in shards])) > 1:
        raise _CannotJoin(f"shards of shapes {shapes} cannot be summed")
    dtype = shards[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64

    def read(window: saved_values.Window) -> torch.Tensor:
        total = shards[0].read(window).to(wide if is_inexact(dtype) else torch.int64, copy=True)
        for shard in shards[1:]:
            total += shard.read(window).to(total.dtype)
        return total

    return saved_values.FunctionReader(shapes[0], dtype, read)


# Measuring and judging the pairs


def _measure_all(pairs: Sequence[ValuePair]) -> dict[ValueKey, ErrorStats]:
    """Measure the tensors of equal shape. An output that is also an input is read only once."""
    readers = {key: tensors for key, x, y, _ in pairs if (tensors := as_tensor_pair(x, y))}
    distinct = dict.fromkeys(readers.values())
    large = [pair for pair in distinct if math.prod(pair[0].shape) >= _MIN_ELEMENTS_FOR_THREAD]
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        done = dict(zip(large, pool.map(measure, large), strict=True))
    done |= {pair: measure(pair) for pair in distinct if pair not in done}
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
    """Judges each pair by the user's threshold, or else by the baseline, or else by the default.

    It must see the pairs in order of execution, since earlier errors loosen later default limits.
    """

    rules: DiffRules
    baseline_errors: Mapping[ValueKey, ErrorStats]
    propagated: PropagatedError
    is_ordered: bool
    has_diverged: bool = False
    """Whether a tensor has diverged yet. Only the first gets ``details``, which are slow."""

    def check(self, pair: ValuePair, measured: ErrorStats | None) -> DiffRow:
        key, x, y, replicas = pair
        threshold = self.rules.thresholds.get(key.name)
        if not (measured and (tensors := as_tensor_pair(x, y))):
            return _check_replicas(verdicts.judge_values(key, x, y), replicas)
        dtype = least_precise(tensors[0].dtype, tensors[1].dtype)
        limits = verdicts.fixed_limits(threshold, tensors)
        if not limits and (baseline := self.baseline_errors.get(key)):
            effective = self.propagated.effective_dtype(dtype)
            limits = verdicts.baseline_limits(baseline, effective, "the baseline")
        limits = limits or self.propagated.limits(dtype, measured)
        row = _check_replicas(verdicts.judge_tensors(key, tensors, measured, limits), replicas)
        if row.reasons and not self.has_diverged:
            self.has_diverged = True
            row = row._replace(details=locate_errors(tensors, measured))
        if self.is_ordered and row.passed and threshold is None:
            self.propagated.add(measured, dtype)
        return row


def _check_replicas(row: DiffRow, replicas: Sequence[ReplicaPair]) -> DiffRow:
    """Fail a row if two ranks' copies of its value differ by more than one rounding."""
    reasons = []
    for text, x, y in replicas:
        if tensors := as_tensor_pair(x, y):
            dtype = least_precise(tensors[0].dtype, tensors[1].dtype)
            allowed = single_op_error(dtype) if is_inexact(dtype) else 0.0
            limits = verdicts.limits_from_error(allowed, "one rounding")
            copies = verdicts.judge_tensors(row.key, tensors, measure(tensors), limits)
        else:
            copies = verdicts.judge_values(row.key, x, y)
        reasons += [f"{text}: {reason}" for reason in copies.reasons]
    if not reasons:
        return row
    return row._replace(status="diverged", reasons=(*reasons, *row.reasons), replicas_differ=True)
