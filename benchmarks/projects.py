"""Real projects under ``devtest run``, beside pytest and xdist: ``projects.py FOLDER [NAME...]``.

``FOLDER`` holds a checkout of each project, under its name in ``PROJECTS``. What they import must
be installed. This file is also the pytest plugin that records pytest's outcomes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import check

PROJECTS = {
    "kornia": ("tests/morphology", "tests/color tests/losses tests/metrics tests/morphology"),
    "ao": (
        "test/quantization/test_quant_primitives.py test/quantization/test_observer.py test/core",
        "test/quantization/test_quant_primitives.py test/quantization/test_observer.py test/core "
        "test/float8/test_base.py test/quantization/quantize_/workflows/float8 "
        "test/quantization/quantize_/workflows/int4 test/quantization/quantize_/workflows/nf4",
    ),
    "pytorch_geometric": ("test/nn/dense", "test/utils test/transforms test/nn/aggr test/nn/norm"),
    "linear_operator": (
        "test/utils",
        " ".join(
            f"test/operators/test_{name}_linear_operator.py"
            for name in ("dense", "diag", "identity", "root", "sum", "toeplitz")
        ),
    ),
}
"""The paths of a small and a large slice of each project's tests."""
CORES, REPEATS = 2, 2
UNSET = ("PYTHONDONTWRITEBYTECODE", "OMP_NUM_THREADS")

_outcomes: dict[str, str] = {}
_seconds: list[float] = []


def pytest_runtest_logreport(report):
    file, _, test = report.nodeid.partition("::")
    name, bracket, parameters = test.partition("[")
    key = f"{file}::{name.replace('::', '.')}{bracket}{parameters}"
    if (report.when == "call" or not report.passed) and _outcomes.get(key) != "failed":
        is_expected = report.skipped and hasattr(report, "wasxfail")
        _outcomes[key] = "expected_failure" if is_expected else report.outcome
    _seconds.append(report.duration)


def pytest_sessionfinish():
    Path(os.environ["RECORD"]).write_text(json.dumps([_outcomes, sum(_seconds)]))


def environment(project: Path, **variables: str) -> dict[str, str]:
    """Return a usual environment, in which bytecode is cached and threads are not limited."""
    kept = {k: v for k, v in os.environ.items() if k not in UNSET}
    return {**kept, "PYTHONPATH": f"{project}{os.pathsep}{Path(__file__).parent}", **variables}


def best_time(project: Path, *words: object, repeats: int = REPEATS, **variables: str) -> float:
    command, times = [sys.executable, "-m", *map(str, words)], []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(
            command, cwd=project, env=environment(project, **variables), capture_output=True
        )
        times.append(time.perf_counter() - start)
    return min(times)


def compare_runners(project: Path, paths: list[str], is_large: bool, scratch: Path) -> list[bool]:
    record, events = scratch / "record.json", scratch / "events.jsonl"
    collection = best_time(project, "pytest", "-qq", "--collect-only", *paths)
    plain = best_time(project, "pytest", "-qq", "-p", "projects", *paths, RECORD=str(record))
    # With torch's default number of threads, xdist's workers would compete for the cores.
    xdist = best_time(project, "pytest", "-qq", "-n", CORES, *paths, OMP_NUM_THREADS="1")
    ours = best_time(project, "devtest", "run", "-j", CORES, "--events", events, *paths)

    expected, own_seconds = json.loads(record.read_text())
    results = [
        x for x in map(json.loads, events.read_text().splitlines()) if x["event"] == "result"
    ]
    actual = {f"{x['file']}::{x['name']}": x["outcome"].replace("error", "failed") for x in results}
    actual = {name: outcome for name, outcome in actual.items() if not name.endswith("::import")}
    differing = sorted(
        name for name in {*expected, *actual} if expected.get(name) != actual.get(name)
    )
    limit = collection + own_seconds / CORES
    print(
        f"\n{project.name}, {len(expected)} tests, which take {own_seconds:.1f} s",
        f"devtest {ours:.1f} s, pytest {plain:.1f} s, xdist {xdist:.1f} s",
        f"devtest takes {ours / limit:.2f} times the limit: one collection, and the tests' share",
        *differing[:10],
        sep="\n",
    )
    return [
        check("tests with another name or outcome", len(differing), at_most=0, unit=""),
        check("against pytest", plain / ours, at_least=1.2 if is_large else 1),
        check("against xdist", xdist / ours, at_least=2 if own_seconds < xdist / 2 else 1),
    ]


def compare_watch(project: Path, paths: list[str]) -> bool:
    """Time the verdict after a save of the slice's first file."""
    first = project / paths[0]
    file = min(first.glob("test_*.py")) if first.is_dir() else first
    cold, times = best_time(project, "pytest", "-qq", file), []
    command = [sys.executable, "-m", "devtest", "watch", file]
    options = {"cwd": project, "env": environment(project), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as watch:
        for _ in range(4):
            next(line for line in watch.stderr if line.startswith("Watching"))
            start = time.perf_counter()
            file.touch()
            next(line for line in watch.stderr if line.startswith(("OK", "FAILED")))
            times.append(time.perf_counter() - start)
        watch.terminate()
    print(f"\n{file.name}: {min(times):.2f} s from a save to the verdict, pytest {cold:.1f} s")
    return check("watch, against a new pytest", cold / min(times), at_least=10)


def main() -> None:
    folder, *names = sys.argv[1:]
    met = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or PROJECTS:
            project, (small, large) = Path(folder, name).resolve(), map(str.split, PROJECTS[name])
            met += compare_runners(project, small, False, Path(scratch))
            met += compare_runners(project, large, True, Path(scratch))
            met.append(compare_watch(project, small))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
