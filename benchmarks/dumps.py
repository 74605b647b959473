"""Time ``devtest diff`` beside loading each pair and calling ``assert_close``. Linux only.

Each run is a new process, timed from after its imports. Both read from the page cache. The
recordings go in the temporary folder, and are deleted.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from memory import mebibytes
from safetensors import safe_open
from targets import check

from devtest import dump, record
from devtest.cli import main as devtest

SMALL = 20_000
REPEATS = 2


def write(folder: Path, count: int, shape: tuple[int, ...], dtype: torch.dtype, noise: float):
    """Record ``count`` tensors, each a random one times a factor of its own."""
    torch.manual_seed(0)
    values = torch.randn(shape)
    values *= 1 + noise * torch.randn(shape)
    with record(None, folder, overwrite=True):
        for number in range(count):
            dump(f"layers.{number}", (values * (1 + number / count)).to(dtype))


def with_devtest(reference: str, candidate: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as report:
        try:
            devtest(["diff", reference, candidate])
        except SystemExit as stop:
            assert stop.code == 0, report.getvalue()


def with_torch(reference: str, candidate: str) -> None:
    for path in sorted(Path(reference).glob("*.safetensors")):
        with safe_open(path, "pt") as first, safe_open(Path(candidate, path.name), "pt") as second:
            for key in first.keys():  # noqa: SIM118
                x, y = first.get_tensor(key), second.get_tensor(key)
                loose = {} if x.dtype is y.dtype else {"rtol": 1.6e-2, "atol": 1e-5}
                torch.testing.assert_close(y, x, check_dtype=False, **loose)


def measure(tool: str, reference: str, candidate: str) -> None:
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # Its first call imports.
    Path("/proc/self/clear_refs").write_text("5")
    memory, wall, cpu = mebibytes("VmRSS"), time.perf_counter(), time.process_time()
    {"devtest": with_devtest, "torch": with_torch}[tool](reference, candidate)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(json.dumps([wall, cpu, mebibytes("VmHWM") - memory]))


def best(tool: str, *runs: Path) -> tuple[float, float, float]:
    """Return the least wall and CPU seconds, and the most MiB."""
    command = [sys.executable, __file__, "--measure", tool, *map(str, runs)]
    wall, cpu, memory = zip(
        *(json.loads(subprocess.check_output(command)) for _ in range(REPEATS)), strict=True
    )
    print(f"  {tool:<8}{min(wall):6.2f} s, {min(cpu):6.2f} s of CPU, {max(memory):5.0f} MiB")
    return min(wall), min(cpu), max(memory)


def main(gibibytes: float) -> bool:
    met = []
    with tempfile.TemporaryDirectory() as folder:
        runs = Path(folder, "reference"), Path(folder, "candidate")
        for mib, dtype in ((4, torch.float32), (4, torch.bfloat16), (256, torch.float32)):
            count, shape = max(1, round(gibibytes * 1024 / mib)), (mib * 64, 4096)
            print(f"{count} tensors of {mib} MiB, {dtype} against torch.float32")
            if dtype is torch.float32:
                write(runs[0], count, shape, torch.float32, noise=0)
            write(runs[1], count, shape, dtype, noise=1e-7)
            ours, peer = best("devtest", *runs), best("torch", *runs)
            met.append(check("  speed", peer[0] / ours[0], at_least=3))
            met.append(check("  memory", ours[2], at_most=256, unit=" MiB"))
        print(f"{SMALL} tensors of 64 elements")
        start = time.perf_counter()
        for run, noise in zip(runs, (0, 1e-7), strict=True):
            write(run, SMALL, (4, 16), torch.float32, noise)
        print(f"  recording{(time.perf_counter() - start) / 2:5.2f} s")
        ours, _ = best("devtest", *runs), best("torch", *runs)
        met.append(check("  time", ours[0], at_most=10, unit=" s"))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=2, help="GiB in each recording (default: 2)")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.exit(measure(*options.measure) if options.measure else not main(options.size))
