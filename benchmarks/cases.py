"""Time loading 10,000 records and generating their tests. Exits with 1 if a target is missed."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import check

RECORDS = 10_000
GENERATE = """
import sys, time, torch
from devtest import TestCase, cases, dtypes, instantiate_device_type_tests
start = time.process_time()

class TestIt(TestCase):
    @cases(sys.argv[1])
    @dtypes(torch.float32, torch.float64, torch.int64)
    def test_it(self, device, dtype, case): ...

instantiate_device_type_tests(TestIt, globals(), only_for="cpu")
names = [name for name in dir(TestItCPU) if name.startswith("test")]
print(time.process_time() - start, len(names))
"""


def record(rng: random.Random) -> dict[str, object]:
    def matrix(columns: int, high: int) -> list[list[int]]:
        return [[rng.randrange(high) for _ in range(columns)] for _ in range(2)]

    name = rng.choice(["sum", "mean", "amax"])
    tensors = {"index": matrix(5, 6), "source": matrix(5, 1000), "expected": matrix(6, 1000)}
    return {"name": name, "dim": 1, "fill": rng.random(), **tensors}


def texts(records: list[dict[str, object]]) -> dict[str, str]:
    def blocks(header: str, line: str) -> str:
        return "".join(
            header + "".join(line.format(key, json.dumps(value)) for key, value in each.items())
            for each in records
        )

    return {
        "json": json.dumps(records),
        "jsonl": "\n".join(map(json.dumps, records)),
        "toml": blocks("[[cases]]\n", "{} = {}\n"),
        "yaml": blocks("-\n", "  {}: {}\n"),
    }


def seconds_for(path: Path) -> float:
    command = [sys.executable, "-c", GENERATE, str(path)]
    seconds, tests = subprocess.check_output(command, text=True).split()
    assert int(tests) == 3 * RECORDS
    return float(seconds)


def main() -> bool:
    rng, results = random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        for kind, text in texts([record(rng) for _ in range(RECORDS)]).items():
            path = Path(folder, f"cases.{kind}")
            path.write_text(text, encoding="utf-8")
            seconds = min(seconds_for(path) for _ in range(3))
            name = f"{RECORDS:,} records of {kind} in 3 dtypes, CPU time"
            results.append(check(name, seconds, at_most=1, unit=" s"))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
