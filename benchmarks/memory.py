"""Measure the memory that ``assertEqual`` needs beyond its inputs. Linux only.

Each case runs in a new process, which resets its high-water mark after making the inputs.
"""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import torch
from targets import check

CASES = {
    "float32, equal": lambda x: (x, x.clone()),
    "float32, close": lambda x: (x + 1e-6, x),
    "float32, all wrong": lambda x: (x + 1, x),
    "float32, one transposed": lambda x: (x.T, x),
    "bfloat16 against float64": lambda x: (x.bfloat16(), x.double()),
    "complex128, conjugate view": lambda x: (x.cdouble().conj(), x.cdouble() + 1),
    "int64, all wrong": lambda x: (x.long(), x.long() + 2**60),
    "array against tensor": lambda x: (x.numpy() + 1, x),
    "quantized": lambda x: [torch.quantize_per_tensor(x, s, 0, torch.qint8) for s in (0.1, 0.2)],
}
SIDES = (4096, 12_953)  # 16 million elements, and ten times as many.


def mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def measure(framework: str, name: str, side: str) -> None:
    if framework == "torch":
        from torch.testing._internal.common_utils import TestCase
    else:
        from devtest import TestCase
    actual, expected = CASES[name](torch.randn(int(side), int(side)))
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    with contextlib.suppress(AssertionError):
        TestCase().assertEqual(actual, expected, exact_dtype=False)
    print(mebibytes("VmHWM") - before)


def extra_memory(framework: str, name: str, side: int) -> float:
    command = [sys.executable, "-W", "ignore", __file__, framework, name, str(side)]
    return float(subprocess.check_output(command))


def main() -> bool:
    worst = 0.0
    for name in CASES:
        ours = [extra_memory("devtest", name, side) for side in SIDES]
        peer = extra_memory("torch", name, SIDES[0])
        print(f"{name:<30} 16M: torch {peer:5.0f} MiB, devtest {ours[0]:4.1f} MiB;", end="  ")
        print(f"168M: devtest {ours[1]:4.1f} MiB")
        worst = max(worst, *ours)
    return check("most extra memory", worst, at_most=32, unit=" MiB")


if __name__ == "__main__":
    sys.exit(measure(*sys.argv[1:]) if sys.argv[1:] else not main())
