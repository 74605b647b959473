"""The sim device: what a small operator costs, and whether torch's op_db gives the CPU's results.

python benchmarks/sim.py [OPERATOR...]
"""

import collections
import multiprocessing
import sys
import time
import timeit
import warnings

import torch
from targets import check
from torch.utils._pytree import tree_leaves, tree_map

import devtest

# Their results are whatever the memory held, so only shapes, dtypes and strides can be compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
UNINITIALIZED |= {"new_empty_strided"}
NOT_RUN = "no sample runs on the CPU"


def small_operators():
    x, m = torch.ones(8, device="sim"), torch.ones(4, 4, device="sim")
    calls = {
        "x + x": lambda: x + x,
        "x * 2": lambda: x * 2,
        "x.relu_()": x.relu_,
        "x.sum()": x.sum,
        "m @ m": lambda: m @ m,
        "x.view(2, 4)": lambda: x.view(2, 4),
        "x.clone()": x.clone,
        "x.cpu()": x.cpu,
        "torch.zeros(8)": lambda: torch.zeros(8, device="sim"),
    }
    met = []
    for name, call in calls.items():
        seconds = min(timeit.repeat(call, timer=time.process_time, number=2000, repeat=5)) / 2000
        met.append(check(name, seconds * 1e6, at_most=40, unit=" us"))
    return all(met)


def on_cpu(value):
    """Move a sample's argument, keeping the strides, offset and the rest of its storage."""
    if isinstance(value, torch.Tensor) and value.is_sim:
        moved = torch.empty(0, dtype=value.dtype).set_(
            value.untyped_storage().cpu(), value.storage_offset(), value.shape, value.stride()
        )
        return (moved.conj() if value.is_conj() else moved).requires_grad_(value.requires_grad)
    is_device = isinstance(value, str | torch.device) and str(value).startswith("sim")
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
    for sample in op.sample_inputs("sim:0", torch.float32, requires_grad=op.supports_autograd):
        arguments = (sample.input, sample.args, sample.kwargs)
        try:
            expected = results(op, tree_map(on_cpu, arguments))
        except Exception:
            continue
        actual = results(op, arguments)
        torch.sim.synchronize()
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


def agreement(names):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    chosen = [op for op in op_db if not names or op.name in names]
    rows = [in_a_fork(op) for op in chosen if torch.float32 in op.supported_dtypes("cpu")]
    verdicts, forward, backward = zip(*rows, strict=True)
    counts = collections.Counter(verdicts)
    print(f"{len(rows)} operators: {dict(counts)}")
    print(f"{sum(forward)} samples forward, {sum(backward)} of them also backward")
    share = 100 * (counts["bit-equal"] + counts["close"]) / (len(rows) - counts[NOT_RUN])
    return check("operators with the CPU's results", share, at_least=98, unit="%") & check(
        "crashes", counts["crashes"], at_most=0, unit=""
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    devtest.enable_sim()
    sys.exit(not (small_operators() & agreement(sys.argv[1:])))
