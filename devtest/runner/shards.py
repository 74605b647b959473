"""Dividing the tests of a run among machines, for ``--shard``.

Each machine computes the same division on its own, from the names of the files, their estimated
times and a timings file. No file is imported for that, so a shard imports only the files in which
it has tests.
"""

import bisect
import dataclasses
import hashlib
import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from zlib import crc32

Timings = Mapping[str, Mapping[str, float]]
"""The seconds of each test, by file."""

# A test that takes more than this fraction of a shard's time is assigned individually.
_LONG_FRACTION = 0.01
_MIN_SECONDS = 1e-5
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclasses.dataclass
class FileSplit:
    """Which shard runs each test of one file.

    Tests without timings are spaced evenly over [0, 1), starting from ``offset``. That interval is
    cut into segments: the one that ends at ``ends[i]`` belongs to ``shards[i]``.
    """

    shards: list[int] = dataclasses.field(default_factory=list)
    ends: list[float] = dataclasses.field(default_factory=list)
    offset: float = 0.5
    assigned: dict[str, int] = dataclasses.field(default_factory=dict)
    """The shard of each test that has a timing."""

    def has_tests_for(self, shard: int) -> bool:
        return shard in self.shards or shard in self.assigned.values()

    def tests_of(self, names: Collection[str], shard: int) -> set[str]:
        """Return those of the file's tests that ``shard`` runs."""
        # Adjacent tests tend to cost the same, so they are shuffled by a hash.
        new = sorted(
            (name for name in names if name not in self.assigned),
            key=lambda name: (crc32(name.encode(errors="replace")), name),
        )
        places = ((at + self.offset) / len(new) for at in range(len(new)))
        spread = (name for name, at in zip(new, places, strict=True) if self.shard_at(at) == shard)
        return {*spread, *(name for name in names if self.assigned.get(name) == shard)}

    def shard_at(self, place: float) -> int:
        return self.shards[min(bisect.bisect_right(self.ends, place), len(self.shards) - 1)]


def divide(
    estimates: Mapping[str, float | None], timings: Timings, count: int
) -> dict[str, FileSplit]:
    """Divide the files, given with their estimated seconds, among shards 1 to ``count``."""
    files, timed = sorted(estimates), {}
    for file in files:
        if timings.get(file):
            timed[file] = {name: max(s, _MIN_SECONDS) for name, s in sorted(timings[file].items())}
    known = {
        file: math.fsum(timed[file].values()) if file in timed else max(estimate, _MIN_SECONDS)
        for file in files
        if (estimate := estimates[file] or 0) or file in timed
    }
    # A file of unknown cost is split equally. The offsets vary so that the remainders spread out.
    all_shards = list(range(1, count + 1))
    splits = {
        file: FileSplit(
            all_shards, [shard / count for shard in all_shards], number * _GOLDEN_RATIO % 1
        )
        for number, file in enumerate(file for file in files if file not in known)
    }
    splits.update({file: FileSplit() for file in known})
    ideal = math.fsum(known.values()) / count
    long = [(s, f, n) for f in timed for n, s in timed[f].items() if s > _LONG_FRACTION * ideal]
    loads = _place_long_tests(long, splits, count)
    for _, file, name in long:
        del timed[file][name]
    lengths = {f: math.fsum(timed[f].values()) if f in timed else known[f] for f in known}
    _fill_shards(lengths, _capacities(loads, math.fsum(lengths.values())), splits)
    for file, tests in timed.items():
        split, elapsed = splits[file], 0.0
        for name, seconds in tests.items():
            split.assigned[name] = split.shard_at((elapsed + seconds / 2) / lengths[file])
            elapsed += seconds
    return splits


def fingerprint(splits: Mapping[str, FileSplit], *facts: object) -> str:
    """Return a short hash of the splits, and of anything else that all shards must agree on."""
    plain = [(file, *vars(split).values()) for file, split in sorted(splits.items())]
    return hashlib.sha256(ascii([plain, facts]).encode()).hexdigest()[:12]


def _place_long_tests(
    tests: Iterable[tuple[float, str, str]], splits: Mapping[str, FileSplit], count: int
) -> list[float]:
    """Assign each test, longest first, to the least loaded shard. Return the shards' loads."""
    heap = [(0.0, shard) for shard in range(1, count + 1)]
    for seconds, file, name in sorted(tests, reverse=True):
        load, shard = heap[0]
        heapq.heapreplace(heap, (load + seconds, shard))
        splits[file].assigned[name] = shard
    return [load for load, _ in sorted(heap, key=lambda entry: entry[1])]


def _capacities(loads: Sequence[float], work: float) -> list[float]:
    """Return how much of ``work`` each shard should take, to make their loads most equal."""
    level = total = work
    for number, load in enumerate(sorted(loads), 1):
        if number > 1 and load >= level:
            break
        total += load
        level = total / number
    return [max(0.0, level - load) for load in loads]


def _fill_shards(
    lengths: Mapping[str, float], capacities: list[float], splits: Mapping[str, FileSplit]
) -> None:
    """Fill one shard after another with the files in order, cutting one where a shard is full."""
    shard, slack = 1, 1e-9 * math.fsum(capacities)
    for file, length in lengths.items():
        split, placed = splits[file], 0.0
        while not split.shards or placed < length - slack:
            while capacities[shard - 1] <= slack and shard < len(capacities):
                shard += 1
            taken = min(
                length - placed, capacities[shard - 1] if shard < len(capacities) else math.inf
            )
            capacities[shard - 1] -= taken
            placed += taken
            split.shards.append(shard)
            split.ends.append(placed / length if length else 1.0)
