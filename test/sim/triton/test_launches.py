"""Where the interpreter is switched on, and its part in simulated CUDA and in ``check_op``."""

import os
import textwrap
from pathlib import Path

import harness
import pytest
import torch
import triton
import triton.language as tl

import devtest

on_cuda = pytest.mark.forked_with_sim("cuda")
COMPILED = {"TRITON_INTERPRET": "0"}


def double(x, out, start, n, BLOCK: tl.constexpr):
    lanes = start + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes, mask=lanes < n) * 2, mask=lanes < n)


# What triton.jit makes without TRITON_INTERPRET, and with it.
compiled, interpreted = triton.JITFunction(double), triton.jit(double)


@on_cuda
def test_pointers_must_be_on_the_current_device_or_pinned():
    x, host = torch.ones(4, device="cuda"), torch.zeros(4)
    with pytest.raises(ValueError, match=r"Pointer argument \(at 1\) cannot be accessed"):
        compiled[(1,)](x, host, 0, 4, 4)
    other = x.to("cuda:1")
    with pytest.raises(ValueError, match=r"with torch.cuda.device\(1\)"):
        compiled[(1,)](other, other, 0, 4, 4)
    with torch.cuda.device(1):
        compiled[(1,)](other, other, 0, 4, 4)
    pinned = host.pin_memory()
    compiled[(1,)](x, pinned, 0, 4, 4)
    torch.cuda.synchronize()
    assert other.tolist() == pinned.tolist() == [2] * 4


@on_cuda
def test_errors_and_the_driver_are_those_of_a_gpu():
    x = torch.ones(4, device="cuda")
    with pytest.raises(triton.CompilationError, match=r"(?s)lanes = start.*power of 2"):
        compiled[(1,)](x, x, 0, 4, 3)
    with pytest.raises(KeyError, match="waves_per_eu was specified but unrecognised"):
        compiled[(1,)](x, x, 0, 4, 4, waves_per_eu=2)
    with pytest.raises(devtest.NeedsRealGpu, match="The compiled code of double"):
        compiled[(1,)](x, x, 0, 4, 4).asm["ptx"]
    driver = triton.runtime.driver.active
    assert (driver.get_current_target().arch, driver.get_active_torch_device()) == (80, x.device)
    multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == multiprocessors
    assert triton.testing.do_bench(lambda: compiled[(1,)](x, x, 0, 4, 4), warmup=1, rep=1) > 0


@on_cuda
def test_launches_take_part_in_the_stream_checks():
    x, out = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(devtest.RaceError, match="kernel double reads"):
        compiled[(1,)](x, out, 0, 8, 4)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        compiled[(1,)](x, out, 0, 8, 4)
    compiled[(1,)](x, out, 4, 8, 4)  # The other half.
    assert x.sum() == out[4:].sum() == 8
    with pytest.raises(devtest.RaceError, match=f"kernel double writes it .* at {__file__}"):
        out.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert out.sum() == 16


@on_cuda
def test_two_streams_may_add_atomically_to_one_tensor():
    @triton.JITFunction
    def add_one(total):
        tl.atomic_add(total, 1.0)

    total, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        add_one[(1,)](total)
    add_one[(1,)](total)
    with pytest.raises(devtest.RaceError):
        total.item()


@on_cuda
def test_a_graph_replays_a_launch():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch.empty_like(x)
        compiled[(1,)](x, x, 0, 4, 4)
        compiled[(1,)](x + 1, out, 0, 4, 4)
    assert x.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert (x.tolist(), out.tolist()) == ([4] * 4, [10] * 4)
    del x
    with pytest.raises(RuntimeError, match="has been freed, in the Triton kernel double"):
        graph.replay()


@pytest.mark.forked_with_sim("sim")
def test_the_tensors_of_another_accelerator_are_copied():
    x = torch.arange(6.0, device="sim")
    interpreted[(1,)](x[:2], x[4:], 0, 2, 2)
    assert x.tolist() == [0, 1, 2, 3, 0, 2]


@pytest.mark.parametrize("ref", [None, lambda x: 2 * x], ids=["alone", "with a reference"])
def test_check_op_takes_a_report_for_a_finding(device, ref):
    def op(x):
        x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype, device=x.device)
        for start in range(0, x.numel(), 256):  # The length is rounded up to an even number.
            interpreted[(1,)](x, out, start, x.numel() + x.numel() % 2, 256)
        return out

    with pytest.raises(devtest.OpCheckError, match="Out-of-bounds load in the Triton kernel"):
        samples = [(torch.randn(4),)]
        devtest.check_op(op, samples, ref=ref, dtypes=[torch.float32], device=device)


def test_an_old_triton_is_refused(device, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(devtest.UsageError, match=r"needs Triton 3.6 or later, and this is 3\.5\.1"):
        interpreted[(1,)](*torch.ones(2, 2, device=device), 0, 2, 2)


KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.sum(tl.full((2,), 0.75, tl.float32)))

def ones(size, n):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    out = torch.zeros(size, dtype=torch.bfloat16, device=device)
    fill[(1,)](out, n)
    return out.tolist()
"""
TESTS = """
class TestFill(TestCase):
    def test_right(self):
        self.assertEqual(ones(4, 4), [1.5] * 4)

    def test_stray(self):
        ones(4, 2**16)
"""


def test_a_test_file_gets_the_sanitizer_even_after_a_launch_without_it(tmp_path):
    path = harness.write(tmp_path, KERNEL + "ones(4, 4)\n" + TESTS)
    done = harness.python(tmp_path, path, TRITON_INTERPRET="1")
    assert "Ran 2 tests" in done.stderr and "FAILED (failures=1)" in done.stderr, done.stderr
    assert "stores to out + 4" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "variables"), [(["--simulate", "cuda"], COMPILED), ([], {"TRITON_INTERPRET": "1"})]
)
def test_under_workers(tmp_path, flags, variables):
    path = harness.write(tmp_path, KERNEL + TESTS)
    done = harness.devtest(tmp_path, "run", path, *flags, **variables)
    assert sorted(done.events.outcomes.values()) == ["failed", "passed"], done.stderr


@pytest.mark.slow
def test_under_pytest_a_function_gets_it_in_a_file_that_imports_devtest(tmp_path):
    path = harness.write(tmp_path, KERNEL + "def test_stray():\n    ones(4, 8)\n")
    done = harness.python(tmp_path, "-m", "pytest", path, TRITON_INTERPRET="1")
    assert done.returncode == 1 and "stores to out + 4" in done.stdout, done.stdout


@pytest.mark.slow
def test_torch_compile_runs_a_kernel_and_triton_is_loaded_only_by_the_user(tmp_path):
    program = """
        import sys, torch
        torch.ones(2, device="cuda").sum()
        assert "triton" not in sys.modules
    """
    compiled_call = """
        @torch.compile(fullgraph=True)
        def add_fill(x):
            out = torch.empty_like(x)
            fill[(1,)](out, 4)
            return out + x

        print(add_fill(torch.ones(4, device="cuda")).tolist(), ones(2, 2))
    """
    source = textwrap.dedent(program) + KERNEL + textwrap.dedent(compiled_call)
    (tmp_path / "script.py").write_text(source)
    done = harness.python(tmp_path, "-m", "devtest", "simulate", "script.py", **COMPILED)
    assert done.stdout == "[2.5, 2.5, 2.5, 2.5] [1.5, 1.5]\n", done.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="this run is already on CUDA")
def test_the_other_files_pass_on_simulated_cuda():
    folder = Path(__file__).parent
    flags = ["--simulate", "cuda", "-q", "-p", "no:cacheprovider", "--ignore", __file__]
    os.environ.pop("TRITON_INTERPRET")
    done = harness.python(folder, "-m", "pytest", folder, *flags)
    assert done.returncode == 0 and "CUDA was simulated" in done.stdout, done.stdout
