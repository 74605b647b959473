"""Simulated CUDA: what it costs, and whether torch's op_db gives the CPU's results on it.

python benchmarks/sim.py [OPERATOR...]
"""

import collections
import functools
import multiprocessing
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
import unittest
import warnings

import torch
from targets import check
from torch.utils._pytree import tree_leaves, tree_map

import devtest

# Their results are whatever the memory held, so only shapes, dtypes and strides can be compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
UNINITIALIZED |= {"new_empty_strided"}
NEEDS_A_GPU = "needs a real GPU"
NOT_RUN = "no sample runs on the CPU"


def seconds_of(call, number):
    return min(timeit.repeat(call, timer=time.process_time, number=number, repeat=5)) / number


def start_up():
    """Time whole processes that add two tensors, with and without the simulator."""

    def seconds(*command):
        run = functools.partial(subprocess.run, command, check=True, capture_output=True)
        return min(timeit.repeat(run, number=1, repeat=5))

    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write("import torch\n")
        file.write("torch.ones(2, device='cuda' if torch.cuda.is_available() else 'cpu') + 1\n")
        file.flush()
        plain = seconds(sys.executable, file.name)
        simulated = seconds(sys.executable, "-m", "devtest", "simulate", file.name)
    return check("start-up, more than without it", simulated - plain, at_most=0.5, unit=" s")


def small_operators():
    torch.cuda.Stream()  # From now on, each kernel has to ask for the current stream.
    x, m, host = torch.ones(8, device="cuda"), torch.ones(4, 4, device="cuda"), torch.ones(8)
    calls = {
        "x + x": lambda: x + x,
        "x * 2": lambda: x * 2,
        "x.relu_()": x.relu_,
        "x.sum()": x.sum,
        "m @ m": lambda: m @ m,
        "x.view(2, 4)": lambda: x.view(2, 4),
        "x.clone()": x.clone,
        "x.half()": x.half,
        "x.cpu()": x.cpu,
        "host.cuda()": host.cuda,
        "torch.zeros(8)": lambda: torch.zeros(8, device="cuda"),
    }
    met = [check(n, seconds_of(f, 2000) * 1e6, at_most=15, unit=" us") for n, f in calls.items()]
    return all(met)


def large_operators():
    def training_step(x):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0).to(x.device)
        return lambda: layer(x.view(64, 32, 512)).sum().backward()

    calls = {
        "matmul of 1024 x 1024": lambda x: lambda: x @ x,
        "softmax": lambda x: lambda: x.softmax(1),
        "x * x + x": lambda x: lambda: x * x + x,
        "conv2d": lambda x: lambda: torch.conv2d(x.view(4, 64, 64, 64), x[:36].view(64, 64, 3, 3)),
        "a transformer layer, forward and backward": training_step,
    }
    host, met = torch.randn(1024, 1024), []
    for name, make in calls.items():
        on_device, on_host = (seconds_of(make(x), 5) for x in (host.cuda(), host))
        met.append(check(f"{name}, over the CPU", on_device / on_host, at_most=1.1))
    return all(met)


def race_check_memory():
    """Hand slices back and forth between two streams, and see whether the records pile up."""
    x, streams = torch.ones(10_000, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()

    def bytes_after(steps):
        for step in range(steps):
            stream, other = streams[step % 2], streams[1 - step % 2]
            stream.wait_stream(other)
            with stream:
                x[step % len(x) :].add_(1).sum()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    first, later = bytes_after(500), bytes_after(5000)
    tracemalloc.stop()
    torch.cuda.synchronize()
    return check(
        "records, after ten times the steps", (later - first) / 1024, at_most=16, unit=" KiB"
    )


def on_cpu(value):
    """Move a sample's argument, keeping the strides, offset and the rest of its storage."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        moved = torch.empty(0, dtype=value.dtype).set_(
            value.untyped_storage().cpu(), value.storage_offset(), value.shape, value.stride()
        )
        return (moved.conj() if value.is_conj() else moved).requires_grad_(value.requires_grad)
    is_device = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_device else value


def results(op, arguments):
    """Return the outputs, then the gradients of every input for fixed cotangents."""
    first, args, kwargs = arguments
    torch.manual_seed(0)
    outputs = tree_leaves(op(first, *args, **kwargs))
    inputs, ends = (
        [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
        for leaves in (tree_leaves(arguments), outputs)
    )
    if not (inputs and ends):
        return outputs, ()
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(y.shape, dtype=y.dtype, generator=generator).to(y.device) for y in ends]
    return outputs, torch.autograd.grad(ends, inputs, weights, allow_unused=True)


def compare(op):
    """Return the operator's verdict, and how many samples went forward and backward."""
    verdict, forward, backward = "bit-equal", 0, 0
    for sample in op.sample_inputs("cuda:0", torch.float32, requires_grad=op.supports_autograd):
        arguments = (sample.input, sample.args, sample.kwargs)
        try:
            expected = results(op, tree_map(on_cpu, arguments))
        except Exception:
            continue
        actual = results(op, arguments)
        torch.cuda.synchronize()
        forward, backward = forward + 1, backward + bool(expected[1])
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if op.name in UNINITIALIZED:
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                assert got.stride() == wanted.stride()
                verdict = "uninitialized"
            elif not isinstance(wanted, torch.Tensor):
                assert got == wanted or (got != got and wanted != wanted)
            else:
                torch.testing.assert_close(got.cpu(), wanted, equal_nan=True)
                if not torch.allclose(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True):
                    verdict = "close"
    return verdict if forward else NOT_RUN, forward, backward


def report(op, connection):
    try:
        connection.send(compare(op))
    except unittest.SkipTest:
        connection.send((NEEDS_A_GPU, 0, 0))
    except Exception as error:
        print(f"  {op.full_name}: {type(error).__name__}: {str(error)[:160]!r}", flush=True)
        connection.send(("differs or raises", 0, 0))


def in_a_fork(op):
    """A crash or a device-side assert then costs one operator."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=report, args=(op, sender))
    child.start()
    child.join()
    if child.exitcode:
        print(f"  {op.full_name}: exit status {child.exitcode}", flush=True)
        return "crashes", 0, 0
    return receiver.recv()


def agreement(op_db, names):
    warnings.simplefilter("ignore")
    chosen = [op for op in op_db if not names or op.name in names]
    rows = [in_a_fork(op) for op in chosen if torch.float32 in op.dtypes & op.dtypesIfCUDA]
    verdicts, forward, backward = zip(*rows, strict=True)
    counts = collections.Counter(verdicts)
    print(f"{len(rows)} operators: {dict(counts)}")
    print(f"{sum(forward)} samples forward, {sum(backward)} of them also backward")
    share = 100 * (counts["bit-equal"] + counts["close"]) / (len(rows) - counts[NOT_RUN])
    return check("operators with the CPU's results", share, at_least=98, unit="%") & check(
        "crashes", counts["crashes"], at_most=0, unit=""
    )


if __name__ == "__main__":
    # Importing this with a GPU would initialize it, after which no fork could use it.
    from torch.testing._internal.common_methods_invocations import op_db

    torch.set_num_threads(1)
    devtest.enable_sim("cuda")
    agrees = agreement(op_db, sys.argv[1:])
    sys.exit(
        not all([agrees, start_up(), small_operators(), large_operators(), race_check_memory()])
    )
