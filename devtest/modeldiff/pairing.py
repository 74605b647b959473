"""Matching the values of two runs by key, and joining the ranks' shards into whole tensors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff.rules import DiffRules
from devtest.modeldiff.saved_values import (
    FunctionReader,
    SavedRun,
    SavedValue,
    Sharding,
    TensorReader,
    Unreadable,
    Value,
    ValueKey,
    Window,
    extra_leading_ones,
)

ShardsByKey = dict[ValueKey, list[SavedValue]]
"""The entries of all ranks, under a key that has no rank."""

ReplicaPair = tuple[str, Value, Value]
"""Two ranks' copies of a value, after the text to report if they differ."""


class ValuePair(NamedTuple):
    key: ValueKey
    reference: Value | None
    candidate: Value | None
    replicas: Sequence[ReplicaPair] = ()


def group_shards(run: SavedRun, rules: DiffRules, rename: bool = False) -> ShardsByKey:
    """Group the entries that the rules accept, after renaming them if ``rename`` is set."""
    groups: ShardsByKey = {}
    old_names: dict[str, str] = {}
    for entry in run.entries:
        old, step, tags, call, _ = entry.key
        name = rules.renaming.apply(old) if rename else old
        if not rules.filter.accepts(name):
            continue
        if (other := old_names.setdefault(name, old)) != old:
            raise UsageError(f"The renaming gives both {other!r} and {old!r} the name {name!r}.")
        groups.setdefault(ValueKey(name, step, tags, call), []).append(entry)
    return groups


def pair_values(
    reference: ShardsByKey,
    candidate: ShardsByKey,
    rules: DiffRules,
    in_candidate_order: bool,
    have_same_ranks: bool,
) -> Iterator[ValuePair]:
    """Yield a pair for each key of either run.

    Runs on the same ranks are compared rank by rank, unless a sharding is declared. Otherwise each
    side's shards are first joined into one value.
    """
    leader, follower = (candidate, reference) if in_candidate_order else (reference, candidate)
    for key in _merge_keys(leader, follower):
        first, second = reference.get(key, []), candidate.get(key, [])
        if not (first and second):
            yield ValuePair(
                key, first[0].value if first else None, second[0].value if second else None
            )
            continue
        if (sharding := rules.shards.get(key.name)) is not None:
            first, second = _with_sharding(first, sharding), _with_sharding(second, sharding)
        xs, ys = ({shard.key.rank: shard.value for shard in side} for side in (first, second))
        is_sharded = any(shard.placement for shard in first + second)
        ranks_match = have_same_ranks or xs.keys() == ys.keys()
        if len(first + second) > 2 and ranks_match and not is_sharded:
            for rank in sorted(xs | ys, key=lambda rank: rank or 0):
                yield _aligned_pair(key._replace(rank=rank), xs.get(rank), ys.get(rank))
        else:
            x, x_replicas = _join(first, second[0].value if len(second) == 1 else None, "reference")
            y, y_replicas = _join(second, x, "candidate")
            yield _aligned_pair(key, x, y, x_replicas + y_replicas)


def _merge_keys(leader: ShardsByKey, follower: ShardsByKey) -> Iterator[ValueKey]:
    """Yield the leader's keys in order. Each key that it lacks comes after the one it followed."""
    extras: dict[ValueKey | None, list[ValueKey]] = {}
    previous = None
    for key in follower:
        if key in leader:
            previous = key
        else:
            extras.setdefault(previous, []).append(key)
    yield from extras.get(None, ())
    for key in leader:
        yield key
        yield from extras.get(key, ())


def _aligned_pair(
    key: ValueKey, x: Value | None, y: Value | None, replicas: Sequence[ReplicaPair] = ()
) -> ValuePair:
    """Pair two values, dropping leading dims of size 1 if that makes their shapes equal."""
    if isinstance(x, TensorReader) and isinstance(y, TensorReader) and x.shape != y.shape:
        x, y = _squeezed_like(x, y), _squeezed_like(y, x)
    return ValuePair(key, x, y, replicas)


def _squeezed_like(reader: TensorReader, other: TensorReader) -> TensorReader:
    def read(window: Window) -> torch.Tensor:
        return reader.read((slice(0, 1),) * extra + window)[(0,) * extra]

    extra = extra_leading_ones(reader.shape, other.shape)
    return FunctionReader(other.shape, reader.dtype, read) if extra else reader


def _with_sharding(shards: list[SavedValue], sharding: Sharding) -> list[SavedValue]:
    return [shard._replace(placement=((sharding, shard.key.rank or 0),)) for shard in shards]


class _CannotJoin(Exception):
    """The shards do not fit together."""


def _join(
    shards: list[SavedValue], other: Value | None, side: str
) -> tuple[Value, list[ReplicaPair]]:
    """Return the whole value, and the replicas that must agree. ``other`` hints at its shape."""
    if len(shards) == 1:
        return shards[0].value, []
    if not any(shard.placement for shard in shards):
        shards = _with_sharding(shards, _infer_sharding(shards, other))
    if len({tuple(how for how, _ in shard.placement) for shard in shards}) > 1:
        return Unreadable("the ranks disagree on how it is sharded"), []
    replicas: list[ReplicaPair] = []
    try:
        whole = _join_mesh_dim(shards, 0, replicas)
    except _CannotJoin as error:
        return Unreadable(str(error)), []
    return whole, [(f"in the {side}, {text}", x, y) for text, x, y in replicas]


def _infer_sharding(shards: Sequence[SavedValue], other: Value | None) -> Sharding:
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
    """Join along mesh dim ``depth`` and those inside it. Copies are appended to ``replicas``."""
    how: Sharding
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
    def read(window: Window) -> torch.Tensor:
        pieces, start, stop = [], window[at].start, window[at].stop
        for shard in shards:
            size = shard.shape[at]
            if (cut := slice(max(start, 0), min(stop, size))).start < cut.stop:
                pieces.append(shard.read((*window[:at], cut, *window[at + 1 :])))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, at)

    shapes, first = [shard.shape for shard in shards], shards[0].shape
    if -len(first) <= dim < len(first):
        at = dim % len(first)
        if len({(len(shape), shape[:at], shape[at + 1 :]) for shape in shapes}) == 1:
            whole = (*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :])
            return FunctionReader(whole, shards[0].dtype, read)
    raise _CannotJoin(f"shards of shapes {shapes} cannot be concatenated along dim {dim}")


def _sum(shards: list[TensorReader]) -> TensorReader:
    """Return a reader that adds in 64 bits, so that the sum has no rounding error of its own."""

    def read(window: Window) -> torch.Tensor:
        total = shards[0].read(window).to(wide if is_inexact(dtype) else torch.int64, copy=True)
        for shard in shards[1:]:
            total += shard.read(window).to(total.dtype)
        return total

    if len(set(shapes := [shard.shape for shard in shards])) > 1:
        raise _CannotJoin(f"shards of shapes {shapes} cannot be summed")
    dtype = shards[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return FunctionReader(shapes[0], dtype, read)
