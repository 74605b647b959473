"""Time check_op on small torch kernels and on Liger's, and measure its memory on a large sample.

Exits with 1 if a target is missed.
"""

import contextlib
import importlib.util
import itertools
import statistics
import subprocess
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from targets import check

import devtest

LARGE_SAMPLE = """
import resource, torch, devtest
x, function = torch.randn(4096, 4096), {}
devtest.check_op(function, [(x,)], torch_ref=function, derivatives={})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, x.nbytes / 2**20)
"""
LARGE_FUNCTIONS = {"tanh": "torch.tanh", "a mean loss": "lambda x: x.log_softmax(1)[:, 0].mean()"}


def rms_norm(x, weight):
    scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (x.float() * scale * weight.float()).to(x.dtype)


def softmax(x):
    return (x - x.logsumexp(-1, keepdim=True)).exp()


SMALL = {
    "swiglu": (lambda a, b: a * a.sigmoid() * b, lambda a, b: F.silu(a) * b, lambda s: (s, s)),
    "softmax": (softmax, lambda x: x.softmax(-1), lambda s: (s,)),
    "rms_norm": (rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), lambda s: (s, s[-1:])),
}


def seconds_of(op, samples, **options):
    start = time.perf_counter()
    with contextlib.suppress(devtest.OpCheckError), warnings.catch_warnings(action="ignore"):
        devtest.check_op(op, samples, **options)
    return time.perf_counter() - start


def small_kernels():
    for name, (op, reference, shapes_of) in SMALL.items():
        samples = [[torch.randn(shape) for shape in shapes_of(s)] for s in [(4, 16), (6, 32)]]
        seconds = min(seconds_of(op, samples, torch_ref=reference) for _ in range(3))
        yield check(f"{name} in torch, float32", seconds, at_most=1, unit=" s")


def liger_kernels():
    if not importlib.util.find_spec("liger_kernel"):
        print("Liger's kernels are left out, since liger-kernel is not installed.")
        return
    from liger_cases import CASES

    times = {name: seconds_of(op, samples, **rest) for name, (op, samples, rest) in CASES.items()}
    for name, seconds in times.items():
        yield check(f"Liger's {name}, three dtypes", seconds, at_most=15, unit=" s")
    print(f"The median is {statistics.median(times.values()):.1f} s.")


def memory():
    for (label, function), derivatives in itertools.product(LARGE_FUNCTIONS.items(), (0, 1)):
        command = [sys.executable, "-c", LARGE_SAMPLE.format(function, derivatives)]
        peak, sample = map(float, subprocess.check_output(command).split())
        name = f"memory past 300 MiB, {label}, derivatives={derivatives}"
        yield check(name, (peak - 300) / sample, at_most=6)


if __name__ == "__main__":
    results = [*small_kernels(), *memory()]
    if not torch.cuda.is_available():
        devtest.enable_sim("cuda")
    results += liger_kernels()
    sys.exit(not all(results))
