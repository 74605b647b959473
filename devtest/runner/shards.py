"""Dividing a run among machines, each of which works out its own part without the others.

The division depends only on the files' names, their estimates and a timings file. A shard imports
only the files that it has a part of.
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

# A test longer than this part of a shard's load is placed on its own, not as one of a stretch.
_LONG = 0.01
_LEAST_SECONDS = 1e-5
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclasses.dataclass
class Division:
    """How one file is shared: along a line from 0 to 1, with stretches that belong to shards."""

    shards: list[int] = dataclasses.field(default_factory=list)
    ends: list[float] = dataclasses.field(default_factory=list)
    offset: float = 0.5
    settled: dict[str, int] = dataclasses.field(default_factory=dict)
    """The shard of each test that has been timed. The others are spread along the line."""

    def touches(self, shard: int) -> bool:
        return shard in self.shards or shard in self.settled.values()

    def part(self, names: Collection[str], shard: int) -> set[str]:
        """Return those of the file's tests that are this shard's."""
        # Neighbours tend to be alike in cost, so they are shuffled.
        new = sorted(
            (name for name in names if name not in self.settled),
            key=lambda name: (crc32(name.encode(errors="replace")), name),
        )
        places = ((at + self.offset) / len(new) for at in range(len(new)))
        spread = (name for name, at in zip(new, places, strict=True) if self.shard_at(at) == shard)
        return {*spread, *(name for name in names if self.settled.get(name) == shard)}

    def shard_at(self, place: float) -> int:
        return self.shards[min(bisect.bisect_right(self.ends, place), len(self.shards) - 1)]


def divide(
    estimates: Mapping[str, float | None], timings: Timings, count: int
) -> dict[str, Division]:
    """Divide the files, given with their estimated seconds, among shards 1 to ``count``."""
    files, timed = sorted(estimates), {}
    for file in files:
        if timings.get(file):
            timed[file] = {
                name: max(s, _LEAST_SECONDS) for name, s in sorted(timings[file].items())
            }
    known = {
        file: math.fsum(timed[file].values()) if file in timed else max(estimate, _LEAST_SECONDS)
        for file in files
        if (estimate := estimates[file] or 0) or file in timed
    }
    # Of a file whose cost is unknown, only an equal part for everyone is sure to be fair.
    everyone = list(range(1, count + 1))
    divisions = {
        file: Division(everyone, [shard / count for shard in everyone], number * _GOLDEN % 1)
        for number, file in enumerate(file for file in files if file not in known)
    }
    divisions.update({file: Division() for file in known})
    ideal = math.fsum(known.values()) / count
    long = [(s, f, n) for f in timed for n, s in timed[f].items() if s > _LONG * ideal]
    loads = _place_long_tests(long, divisions, count)
    for _, file, name in long:
        del timed[file][name]
    lengths = {f: math.fsum(timed[f].values()) if f in timed else known[f] for f in known}
    _lay_out(lengths, _room(loads, math.fsum(lengths.values())), divisions)
    for file, tests in timed.items():
        division, behind = divisions[file], 0.0
        for name, seconds in tests.items():
            division.settled[name] = division.shard_at((behind + seconds / 2) / lengths[file])
            behind += seconds
    return divisions


def fingerprint(divisions: Mapping[str, Division], *facts: object) -> str:
    """Sum up a division, and whatever else all shards must agree on, in a few letters."""
    plain = [(file, *vars(division).values()) for file, division in sorted(divisions.items())]
    return hashlib.sha256(ascii([plain, facts]).encode()).hexdigest()[:12]


def _place_long_tests(
    tests: Iterable[tuple[float, str, str]], divisions: Mapping[str, Division], count: int
) -> list[float]:
    """Give the longest test to the lightest shard, again and again. Return each shard's load."""
    heap = [(0.0, shard) for shard in range(1, count + 1)]
    for seconds, file, name in sorted(tests, reverse=True):
        load, shard = heap[0]
        heapq.heapreplace(heap, (load + seconds, shard))
        divisions[file].settled[name] = shard
    return [load for load, _ in sorted(heap, key=lambda entry: entry[1])]


def _room(loads: Sequence[float], work: float) -> list[float]:
    """Return how much of ``work`` each shard should take, to leave them as level as can be."""
    level = total = work
    for number, load in enumerate(sorted(loads), 1):
        if number > 1 and load >= level:
            break
        total += load
        level = total / number
    return [max(0.0, level - load) for load in loads]


def _lay_out(
    lengths: Mapping[str, float], room: list[float], divisions: Mapping[str, Division]
) -> None:
    """Fill one shard after another with the files in order, cutting one where a shard is full."""
    shard, slack = 1, 1e-9 * math.fsum(room)
    for file, length in lengths.items():
        division, placed = divisions[file], 0.0
        while not division.shards or placed < length - slack:
            while room[shard - 1] <= slack and shard < len(room):
                shard += 1
            taken = min(length - placed, room[shard - 1] if shard < len(room) else math.inf)
            room[shard - 1] -= taken
            placed += taken
            division.shards.append(shard)
            division.ends.append(placed / length if length else 1.0)
