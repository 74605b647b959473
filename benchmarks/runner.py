"""Time ``devtest run`` and ``devtest watch``. Exits with 1 if a target is missed.

The peer is torch's framework, under pytest-xdist where several cores are used. Each time is the
best of several turns, and no turn has timings or failures on record from another.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import FILE, FOUR_DTYPES, IMPORTS, TEMPLATE
from targets import check

RUN = ["-m", "devtest", "run", "-j", "2"]
XDIST = ["-m", "pytest", "-q", "-n", "2", "-p", "no:devtest", "-p", "no:cacheprovider"]
ENTRY = """
[[xfail]]
file = "test_ops.py"
{}
error = "RuntimeError"
reason = "The operator has no kernel for this dtype yet"
"""
NAMES = [f"TestCommonCPU.test_variant_consistency_op{n}_cpu_float32" for n in range(32_000)]
LAYOUTS = {
    "names": "".join(ENTRY.format(f'test = "{name}"') for name in NAMES),
    "patterns": "".join(ENTRY.format(f'test = "{name}*"') for name in NAMES),
    "operators": "".join(ENTRY.format(f'test = "test_*"\nop = "op{n}"') for n in range(32_000)),
    "names in one list": ENTRY.format(f"test = {NAMES}"),
}
TRAINING = """\
import torch, unittest

class TestIt(unittest.TestCase):
    def test_step(self):
        torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()
"""


def project(folder: Path, framework: str, files: int, templates: int, values: int = 5) -> Path:
    """Write ``files`` files, each with four tests for each template and value."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    body = "\n".join(
        TEMPLATE.format(number=n, values=values, dtypes=FOUR_DTYPES) for n in range(templates)
    )
    for number in range(files):
        text = FILE.format(imports=IMPORTS[framework], templates=body)
        (folder / f"test_{number}.py").write_text(text)
    return folder


def best_time(folder: Path, arguments: list[str], proof: str, turns: int = 3) -> float:
    def seconds() -> float:
        shutil.rmtree(folder / ".devtest_cache", ignore_errors=True)
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True
        )
        assert proof in done.stdout + done.stderr, done.stderr[-500:]
        return time.perf_counter() - start

    return min(seconds() for _ in range(turns))


def many_files(folder: Path) -> bool:
    ours = best_time(project(folder, "devtest", 20, 10), RUN, "Ran 4000 tests")
    peer = best_time(project(folder, "torch", 20, 10), XDIST, "4000 passed", turns=2)
    print(f"4,000 tests in 20 files, two workers: devtest {ours:.2f} s, xdist {peer:.2f} s")
    return check("  speed-up", peer / ours, at_least=6)


def lazy_imports(folder: Path) -> bool:
    """An optimizer imports dynamo, which must not happen once for each file."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    for number in range(20):
        (folder / f"test_{number}.py").write_text(TRAINING)
    ours = best_time(folder, RUN, "Ran 20 tests")
    peer = best_time(folder, ["-m", "pytest", "-q"], "20 passed")
    print(f"20 unittest files with an optimizer: devtest {ours:.2f} s, pytest {peer:.2f} s")
    return check("  speed-up", peer / ours, at_least=1)


def growth(folder: Path) -> bool:
    results = []
    for shape, sizes in (
        ("one file", [(1, 500), (1, 5000)]),
        ("many files", [(50, 10), (500, 10)]),
    ):
        small, large = (
            best_time(project(folder, "devtest", *size), RUN, f"Ran {count} tests", turns)
            for size, count, turns in zip(sizes, (10_000, 100_000), (3, 1), strict=True)
        )
        print(f"In {shape}: 10,000 tests {small:.2f} s, 100,000 tests {large:.2f} s")
        results.append(check("  ratio", large / small, at_most=10))
    return all(results)


def save_to_verdict(folder: Path) -> bool:
    name = "TestItCPU.test_0_n_0_cpu_float32"
    cold = best_time(project(folder, "torch", 1, 1, 1), ["test_0.py", name], "Ran 1 test")
    folder = project(folder, "devtest", 1, 1, 1)
    command = [sys.executable, "-m", "devtest", "watch", f"test_0.py::{name}"]
    times = []
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as watch:
        assert watch.stderr
        lines = iter(watch.stderr)
        for turn in range(11):
            start = time.perf_counter()
            if turn:
                with (folder / "test_0.py").open("a") as file:
                    file.write(f"# Save {turn}\n")
            assert next(line for line in lines if line.startswith(("OK", "FAILED"))) == "OK\n"
            times.append(time.perf_counter() - start)
            time.sleep(0.2 + turn / 100)
        watch.terminate()
    ours = statistics.median(times[1:])
    print(f"Save to verdict: watch {ours:.3f} s (the median), a cold run of torch's {cold:.2f} s")
    return check("  speed-up", cold / ours, at_least=8)


def expectations(folder: Path) -> bool:
    folder, results = project(folder, "devtest", 20, 10), []
    for label, arguments, proof in (
        ("one process", ["test_0.py"], "Ran 200 tests"),
        ("20 files on workers", RUN, "Ran 4000 tests"),
    ):
        bare = best_time(folder, arguments, proof)
        for kind, entries in LAYOUTS.items():
            (folder / "many.toml").write_text(f'device = "cpu"\n{entries}')
            added = best_time(folder, [*arguments, "--expectations", "many.toml"], proof) - bare
            results.append(check(f"32,000 {kind}, {label}", added, at_most=1, unit=" s"))
    return all(results)


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        measures = (many_files, lazy_imports, growth, save_to_verdict, expectations)
        chosen = [each for each in measures if each.__name__ in sys.argv or not sys.argv[1:]]
        results = [measure(Path(scratch)) for measure in chosen]
    sys.exit(not all(results))
