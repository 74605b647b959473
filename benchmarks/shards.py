"""Simulate a fleet of 64 shards on 100,000 tests of skewed length. Exits with 1 on a miss.

Files' sizes follow Zipf's law. A test's seconds are log-normal, times a factor for its file. The
ideal is the mean load, or the longest test if that is more. Each figure is the worst of five.
"""

import random
import sys
from collections import Counter

from targets import check

from devtest.runner.plan import divide

SHARDS, TESTS, FILES = 64, 100_000, 400


def fleet(chance: random.Random, skew: float) -> dict[str, dict[str, float]]:
    sizes = Counter(chance.choices(range(FILES), [1 / (n + 1) for n in range(FILES)], k=TESTS))
    return {
        f"test_{number}.py": {
            f"test_{n}": scale * chance.lognormvariate(-4, skew) for n in range(size)
        }
        for number, size in sizes.items()
        if (scale := chance.lognormvariate(0, 1))
    }


def slowest(seed: int, skew: float, knowledge: str) -> float:
    chance = random.Random(seed)
    truth = fleet(chance, skew)
    estimates = {f: sum(t.values()) if knowledge == "estimates" else None for f, t in truth.items()}
    noise = {"timings": 0.0, "timings 10% off": 0.1}.get(knowledge)
    timings = {
        file: {name: seconds * chance.lognormvariate(0, noise) for name, seconds in tests.items()}
        for file, tests in truth.items()
        if noise is not None
    }
    loads = Counter[int]()
    for file, division in divide(estimates, timings, SHARDS).items():
        for shard in filter(division.has_tests_for, range(1, SHARDS + 1)):
            loads[shard] += sum(truth[file][name] for name in division.tests_of(truth[file], shard))
    longest = max(max(tests.values()) for tests in truth.values())
    return max(loads.values()) / max(loads.total() / SHARDS, longest)


if __name__ == "__main__":
    results = []
    for skew in (1.0, 2.0):
        for knowledge in ("timings", "timings 10% off", "estimates", "nothing"):
            ratio = max(slowest(seed, skew, knowledge) for seed in range(1, 6))
            name = f"Slowest shard over the ideal, sigma {skew:g}, {knowledge}"
            if knowledge == "timings":
                results.append(check(name, ratio, at_most=1.05))
            else:
                print(f"{name:<52}{ratio:8.2f}x")
    sys.exit(not all(results))
