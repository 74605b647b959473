"""Triton kernels under the sanitizer, beside Triton's own interpreter and triton-viz's sanitizer.

python benchmarks/triton_kernels.py [WORD]

It times the tests' tutorial kernels, and Liger-Kernel's if that is installed. WORD selects some.
"""

import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import timeit
from pathlib import Path

import torch
from targets import check

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
SMALL = "small"


def with_backward(function, *tensors):
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors]

    def call():
        out = function(*(leaf.clone() for leaf in leaves))
        out.backward(torch.ones_like(out))

    return call


def tutorial_cases(new):
    import tutorial_kernels as kernels

    partial = functools.partial
    return {
        f"add, {SMALL}": partial(kernels.add, new(100), new(100)),
        f"softmax, {SMALL}": partial(kernels.softmax, new(2, 30), 2),
        f"layer norm, {SMALL}": with_backward(kernels.layer_norm, new(2, 30), new(30), new(30)),
        "add, 1M": partial(kernels.add, new(2**20), new(2**20)),
        "softmax, 256 x 781": partial(kernels.softmax, new(256, 781), 64),
        "softmax, 32 x 50,000": partial(kernels.softmax, new(32, 50_000), 32),
        "matmul, 256 cubed": partial(kernels.matmul, new(256, 256), new(256, 256)),
        "dropout, 64K": partial(kernels.dropout, new(2**16)),
        "layer norm, 64 x 1000": with_backward(
            kernels.layer_norm, new(64, 1000), new(1000), new(1000)
        ),
        "attention, 2 x 128 x 64": with_backward(
            kernels.attention, *(new(2, 128, 64) for _ in range(3))
        ),
    }


def liger_cases(new):
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    from liger_kernel import ops

    def rms_norm(x, weight):
        return ops.LigerRMSNormFunction.apply(x, weight, 1e-6)

    def cross_entropy(logits, target):
        return ops.LigerCrossEntropyFunction.apply(logits, target, None)[0]

    def rope(q, k, cos, sin):
        return sum(ops.LigerRopeFunction.apply(q, k, cos.detach(), sin.detach()))

    swiglu, target = ops.LigerSiLUMulFunction.apply, torch.randint(32_000, (16,))
    heads, angles = (1, 32, 64, 128), (1, 64, 128)
    return {
        f"Liger swiglu, {SMALL}": with_backward(swiglu, new(2, 40), new(2, 40)),
        "Liger swiglu, 64 x 11,008": with_backward(swiglu, new(64, 11_008), new(64, 11_008)),
        "Liger rms_norm, 128 x 4096": with_backward(rms_norm, new(128, 4096), new(4096)),
        "Liger cross_entropy, 16 x 32,000": with_backward(cross_entropy, new(16, 32_000), target),
        "Liger rope, 64 x 32 x 128": with_backward(
            rope, new(heads), new(heads), new(angles), new(angles)
        ),
    }


def give_up(*args):
    raise TimeoutError


def measure(tool, word):
    """Print the seconds of each case, or null if the tool cannot run it."""
    sys.path.append(str(Path(__file__).parents[1] / "test" / "sim" / "triton"))
    if tool == "devtest":
        import devtest

        type("Test", (devtest.TestCase,), {"__module__": __name__})  # It turns the sanitizer on.
    elif tool == "triton-viz":
        import triton
        import triton_viz
        from triton_viz.clients import Sanitizer

        jit = triton.jit
        triton.jit = lambda fn: triton_viz.trace(Sanitizer(abort_on_error=False))(jit(fn))
    signal.signal(signal.SIGALRM, give_up)
    seconds = {}
    for name, dtype in DTYPES.items():
        new = functools.partial(torch.randn, dtype=dtype)
        for case, call in {**tutorial_cases(new), **liger_cases(new)}.items():
            if word in (label := f"{case}, {name}"):
                seconds[label] = None
                with contextlib.suppress(*() if tool == "devtest" else (Exception,)):
                    signal.alarm(5 if tool == "triton-viz" else 0)  # It hangs on some kernels.
                    call()
                    signal.alarm(0)
                    times = timeit.repeat(call, timer=time.process_time, number=1, repeat=5)
                    seconds[label] = min(times)
                signal.alarm(0)
    print(json.dumps(seconds))


def in_a_process(tool, word):
    variables = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, __file__, word, tool]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return json.loads(output.splitlines()[-1])


def main(word=""):
    ours, bare = in_a_process("devtest", word), in_a_process("bare", word)
    viz = in_a_process("triton-viz", word) if importlib.util.find_spec("triton_viz") else {}
    met = []
    for label, seconds in ours.items():
        times = {"devtest": seconds, "bare": bare[label], "triton-viz": viz.get(label)}
        if bare[label]:
            target = 2 if SMALL in label or "bfloat16" in label else 1
            met.append(check(label, bare[label] / seconds, at_least=target))
        else:
            print(f"{label}: Triton's interpreter raises")
        print("    " + ", ".join(f"{tool} {1e3 * t:.2f} ms" for tool, t in times.items() if t))
    return all(met)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        measure(sys.argv[2], sys.argv[1])
    else:
        sys.exit(not main(*sys.argv[1:]))
