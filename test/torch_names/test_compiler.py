"""The flags, skips and logs of ``torch.compile``."""

import os

import pytest
import torch
from harness import python_on_cuda, run

import devtest

SKIPS = """
class T(unittest.TestCase):
    @devtest.requires_gpu
    def test_gpu(self): pass
    @devtest.requires_gpu()
    def test_gpu_called(self): pass
    @devtest.requires_gpu_and_triton
    def test_gpu_and_triton(self): pass
    @devtest.requires_cuda_and_triton
    def test_cuda(self): pass
    @devtest.requires_xpu_and_triton
    def test_xpu(self): pass
    @devtest.requires_triton()
    def test_triton(self): pass
"""


@pytest.mark.parametrize(
    ("present", "triton", "running"),
    [
        (None, False, ""),
        (None, True, "triton"),
        ("cuda", False, ""),
        ("cuda", True, "cuda gpu gpu_and_triton gpu_called triton"),
        ("xpu", True, "gpu gpu_and_triton gpu_called triton xpu"),
        ("mps", False, "gpu_called"),
    ],
)
def test_the_skips_follow_the_gpu_and_triton(machine, monkeypatch, present, triton, running):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: triton)
    with monkeypatch.context() as briefly:
        for name in ("xpu", "mps"):
            briefly.setattr(getattr(torch, name), "is_available", lambda n=name: n == present)
        machine((8, 0) if present == "cuda" else None)
        briefly.setattr(torch.cuda, "is_available", lambda: present == "cuda")
        assert (present or "cuda") == devtest.GPU_TYPE
    kinds = run(SKIPS).kinds
    assert len(kinds) == 6
    assert [name[len("T.test_") :] for name in kinds if kinds[name] == "pass"] == running.split()


ON_CUDA = """
import sys, torch
from devtest import *
assert not torch.cuda.is_initialized()
flags = [HAS_GPU, HAS_CUDA_AND_TRITON, HAS_MULTIGPU, RUN_GPU, TEST_ACCELERATOR, TEST_CUDA_GRAPH]
print(GPU_TYPE, all(flags), bool(HAS_XPU_AND_TRITON), get_cycles_per_ms() > 0)
print(remove_device_and_dtype_suffixes("test_a_cuda_int8"), _create_scaling_case()[4][0][0].device)
"""


@pytest.mark.slow
def test_the_flags_on_simulated_cuda(tmp_path):
    pytest.importorskip("triton")
    done = python_on_cuda(tmp_path, "-c", ON_CUDA)
    assert done.stdout == "cuda True False True\ntest_a cuda:0\n", done.stderr


def test_an_artifact_is_captured_only_inside_the_block():
    module, artifacts = "torch._dynamo.output_graph", ("graph_code", "graph_sizes")

    def log(when):
        for artifact in artifacts:
            torch._logging.getArtifactLogger(module, artifact).debug("%s %s", artifact, when)

    streams, capture = devtest.multiple_logs_to_string(module, *artifacts)
    stream, capture_one = devtest.logs_to_string(module, "graph_code")
    before = os.environ.get("TORCH_LOGS")
    with capture():
        log("first")
    with capture_one():
        log("second")
    log("after")
    texts = [each.getvalue() for each in (*streams, stream)]
    assert texts == ["graph_code first\n", "graph_sizes first\n", "graph_code second\n"]
    assert os.environ.get("TORCH_LOGS") == before
    assert not torch._logging._internal.log_state.is_artifact_enabled("graph_code")
