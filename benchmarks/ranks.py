"""Time two-rank gloo tests on devtest and on torch's framework. Exits with 1 if a target is missed.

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


def main(folder: Path, count: int) -> bool:
    tests = "\n".join(f"    def test_{n}(self):\n        self.check({n})\n" for n in range(count))
    paths = [folder / f"test_{name}.py" for name in IMPORTS]
    results = []
    for name, body in BODIES.items():
        for path, imports in zip(paths, IMPORTS.values(), strict=True):
            path.write_text(FILE.format(imports=imports, body=body, tests=tests))
        contenders = [[str(path)] for path in paths]
        ours, peer = best_times(f"{count} two-rank tests of {name}", contenders, count, turns=1)
        results.append(check("  speed-up", peer / ours, at_least=8))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 20))
