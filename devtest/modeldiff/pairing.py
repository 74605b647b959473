"""Finding each value's counterpart in another run, and making one value of the ranks' parts."""

from collections.abc import Iterator
from typing import NamedTuple

from devtest.errors import UsageError
from devtest.modeldiff import ranks
from devtest.modeldiff.entries import Entry, Key, Run, Unreadable, Value
from devtest.modeldiff.rules import Rules
from devtest.modeldiff.sources import Source, without_leading_ones

Parts = dict[Key, list[Entry]]
"""Each rank's entry, under a key that has no rank."""


class Pair(NamedTuple):
    key: Key
    reference: Value | None
    candidate: Value | None
    replicas: ranks.Replicas


def parts_of(run: Run, rules: Rules, is_renamed: bool = False) -> Parts:
    parts: Parts = {}
    old_names: dict[str, str] = {}
    for entry in run.entries:
        old, step, tags, call, _ = entry.key
        name = rules.renaming.apply(old) if is_renamed else old
        if not rules.names.admits(name):
            continue
        if (other := old_names.setdefault(name, old)) != old:
            raise UsageError(f"The renaming gives both {other!r} and {old!r} the name {name!r}.")
        parts.setdefault(Key(name, step, tags, call), []).append(entry)
    return parts


def pairs(
    reference: Parts, candidate: Parts, rules: Rules, by_candidate: bool, have_same_ranks: bool
) -> Iterator[Pair]:
    """Yield a pair for each key of either run, in the order of the reference or the candidate."""
    for key in _merged(candidate, reference) if by_candidate else _merged(reference, candidate):
        first, second = reference.get(key, []), candidate.get(key, [])
        if (sharding := rules.shards.get(key.name)) is not None:
            first, second = (
                [part._replace(placement=((sharding, part.key.rank or 0),)) for part in side]
                for side in (first, second)
            )
        by_rank = [{part.key.rank: part.value for part in side} for side in (first, second)]
        is_placed = any(part.placement for part in first + second)
        is_alike = have_same_ranks or by_rank[0].keys() == by_rank[1].keys()
        if first and second and len(first + second) > 2 and is_alike and not is_placed:
            for rank in sorted(by_rank[0] | by_rank[1], key=lambda rank: rank or 0):
                yield _pair(key._replace(rank=rank), by_rank[0].get(rank), by_rank[1].get(rank), [])
        elif first and second:
            replicas: ranks.Replicas = []
            x = _joined(first, second[0].value if len(second) == 1 else None, replicas, "reference")
            yield _pair(key, x, _joined(second, x, replicas, "candidate"), replicas)
        else:
            yield Pair(
                key, first[0].value if first else None, second[0].value if second else None, []
            )


def _merged(leader: Parts, follower: Parts) -> Iterator[Key]:
    """Yield the leader's keys, with each that only the follower has after its predecessor."""
    extras: dict[Key | None, list[Key]] = {}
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


def _joined(parts: list[Entry], other: Value | None, replicas: ranks.Replicas, side: str) -> Value:
    if len(parts) == 1:
        return parts[0].value
    if not any(part.placement for part in parts):
        sharding = ranks.likely_sharding(parts, other.shape if isinstance(other, Source) else None)
        parts = [part._replace(placement=((sharding, part.key.rank or 0),)) for part in parts]
    found: ranks.Replicas = []
    try:
        whole = ranks.join(parts, found)
    except ranks.CannotJoin as error:
        return Unreadable(str(error))
    replicas += [(f"in the {side}, {whose}", x, y) for whose, x, y in found]
    return whole


def _pair(
    key: Key, reference: Value | None, candidate: Value | None, replicas: ranks.Replicas
) -> Pair:
    if isinstance(reference, Source) and isinstance(candidate, Source):
        reference, candidate = without_leading_ones(reference, candidate)
    return Pair(key, reference, candidate, replicas)
