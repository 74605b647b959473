"""Time multi-rank tests on devtest and on torch's framework. Exits with 1 if a target is missed.

The two files of a case differ only in their imports. An argument sets the number of tests.
"""

import sys
import tempfile
from pathlib import Path

from runs import best_times
from targets import check

IMPORTS = {
    "devtest": "from devtest import MultiProcessTestCase, run_tests",
    "torch": "from torch.testing._internal.common_distributed import MultiProcessTestCase\n"
    "from torch.testing._internal.common_utils import run_tests",
}
FILE = """\
import torch
import torch.distributed as dist
{imports}

class TestIt(MultiProcessTestCase):
    @property
    def world_size(self):
        return 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def check(self, n):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
{body}
{tests}
if __name__ == "__main__":
    run_tests()
"""
BODIES = {
    "an all-reduce": """\
        total = torch.full((4,), n + self.rank)
        dist.all_reduce(total)
        self.assertEqual(total, torch.full((4,), 2 * n + 1))
""",
    "a step of training": """\
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        before = model.module.weight.detach().clone()
        model(torch.full((4,), float(n + self.rank))).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        self.assertEqual(model.module.weight, before - (n + 0.5))
""",
}
THREADED_IMPORTS = {
    name: imports.replace("MultiProcessTestCase", "MultiThreadedTestCase")
    for name, imports in IMPORTS.items()
}
THREADED_FILE = """\
import torch
import torch.distributed as dist
{imports}

class TestIt(MultiThreadedTestCase):
    @property
    def world_size(self):
        return 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def check(self, n):
{body}
{tests}
if __name__ == "__main__":
    run_tests()
"""


def speed_up(
    folder: Path, name: str, file: str, imports: dict[str, str], body: str, count: int
) -> float:
    tests = "\n".join(f"    def test_{n}(self):\n        self.check({n})\n" for n in range(count))
    paths = [folder / f"test_{framework}.py" for framework in imports]
    for path, lines in zip(paths, imports.values(), strict=True):
        path.write_text(file.format(imports=lines, body=body, tests=tests))
    ours, peer = best_times(f"{count} {name}", [[str(path)] for path in paths], count, turns=1)
    return peer / ours


def main(folder: Path, count: int) -> bool:
    results = []
    for name, body in BODIES.items():
        ratio = speed_up(folder, f"two-rank tests of {name}", FILE, IMPORTS, body, count)
        results.append(check("  speed-up", ratio, at_least=8))
    # torch's ranks are threads here, so there is no start-up of processes to save.
    name, body = "tests of MultiThreadedTestCase", BODIES["an all-reduce"]
    for tests in (count, 10 * count):
        ratio = speed_up(folder, name, THREADED_FILE, THREADED_IMPORTS, body, tests)
        results.append(check("  speed-up", ratio, at_least=1))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 20))
