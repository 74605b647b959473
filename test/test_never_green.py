"""Every runner is red on a generated project with one planted failure, and green without it."""

import pytest
import shapes
from harness import python, slow

QUICK = [5, slow(41)]
MANY = [
    pytest.param(seed, marks=pytest.mark.shapes)
    for seed in range(100, 100 + 2 * len(shapes.PLANTS))
]


def run_everywhere(folder, file):
    """Yield the name of each runner, and its finished process."""
    yield "python", python(folder, file)
    yield "pytest", python(folder, "-m", "pytest", "-o", "norecursedirs=")
    yield "xdist", python(folder, "-m", "pytest", "-o", "norecursedirs=", "-n", 2)
    yield "devtest run", python(folder, "-m", "devtest", "run")
    for n in "12":
        flags = f"--shard {n}/2 --events {n}.jsonl".split()
        python(folder, "-m", "devtest", "run", *flags, PYTHONHASHSEED=n)
    yield "shards", python(folder, "-m", "devtest", "report", "1.jsonl", "2.jsonl")


@pytest.mark.parametrize("is_planted", [False, True])
@pytest.mark.parametrize("seed", [*QUICK, *MANY])
def test_the_verdict_follows_the_plant(tmp_path, seed, is_planted):
    plant, file = shapes.build(seed, tmp_path, is_planted=is_planted)
    # pytest has status 2 for an error on import.
    allowed = (1, 2) if is_planted else (0,)
    wrong = {
        runner: f"status {done.returncode}\n{done.stdout[-1500:]}{done.stderr[-1500:]}"
        for runner, done in run_everywhere(tmp_path, file)
        if done.returncode not in allowed
    }
    assert not wrong, "\n".join([plant, file.read_text(), *map(": ".join, wrong.items())])
