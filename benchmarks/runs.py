"""Time whole processes on devtest and on torch's framework. Exits with 1 if a target is missed.

The two files of a case differ only in their imports. Each time is the best of several turns.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import check

IMPORTS = {
    "devtest": "from devtest import (\n"
    "    TestCase, dtypes, instantiate_device_type_tests, parametrize, run_tests)",
    "torch": "from torch.testing._internal.common_utils import TestCase, parametrize, run_tests\n"
    "from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests",
}
FILE = """\
import torch
{imports}

class TestIt(TestCase):
{templates}
instantiate_device_type_tests(TestIt, globals())

if __name__ == "__main__":
    run_tests()
"""
TEMPLATE = """\
    @parametrize("n", range({values}))
    @dtypes({dtypes})
    def test_{number}(self, device, dtype, n):
        x = torch.full((5, 5), n % 50, device=device, dtype=dtype)
        self.assertEqual(x + x, x * 2)
"""
FOUR_DTYPES = "torch.float32, torch.float64, torch.int64, torch.bfloat16"
PICKED = "TestItCPU.test_7_n_3_cpu_float32"


def commands(
    folder: Path, templates: int, values: int, *arguments: str, dtypes: str = FOUR_DTYPES
) -> list[list[str]]:
    """Write the file for each framework, and return the commands that run them."""
    body = "\n".join(
        TEMPLATE.format(number=i, values=values, dtypes=dtypes) for i in range(templates)
    )
    paths = [folder / f"test_{name}.py" for name in IMPORTS]
    for path, imports in zip(paths, IMPORTS.values(), strict=True):
        path.write_text(FILE.format(imports=imports, templates=body))
    return [[str(path), *arguments] for path in paths]


def best_times(name: str, contenders: list[list[str]], tests: int, turns: int) -> list[float]:
    def seconds(arguments: list[str]) -> float:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, check=True
        )
        assert arguments[0] == "-c" or f"Ran {tests} test" in done.stderr, done.stderr[-500:]
        return time.perf_counter() - start

    rounds = [[seconds(arguments) for arguments in contenders] for _ in range(turns)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    print(f"{name}: devtest {times[0]:.2f} s, torch's framework {times[1]:.2f} s")
    return times


def main(folder: Path) -> bool:
    one_test = [*commands(folder, 1, 1, dtypes="torch.float32"), ["-c", "import torch"]]
    ours, _, bare = best_times("one test", one_test, 1, turns=9)
    results = [check(f"  against import torch ({bare:.2f} s)", ours / bare, at_most=1.15)]
    for name, templates, arguments, tests, turns, target in (
        ("10,000 tests", 50, [], 10_000, 5, 4.5),
        ("100,000 tests", 500, [], 100_000, 1, 4),
        ("one test out of 40,000", 200, [PICKED], 1, 5, 3),
        ("one test out of 400,000", 2000, [PICKED], 1, 1, 3),
    ):
        ours, peer = best_times(name, commands(folder, templates, 50, *arguments), tests, turns)
        results.append(check("  speed-up", peer / ours, at_least=target))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
