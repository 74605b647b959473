"""``devtest verify`` from its command line to its exit status."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from harness import devtest, python, slow

REFERENCE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(features))

    def forward(self, x):
        return torch.relu(x) * self.scale

batch_size = 2**20
features = 2**12

def get_inputs():
    return [torch.rand(batch_size, features)]

def get_init_inputs():
    return [features]
"""
CANDIDATE = """
import ctypes, os, sys, time
import torch
from torch import nn
{top}

class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(features))

    def forward(self, x):
        {before}
        return {result}
"""
RIGHT = "x.clamp(min=0) * self.scale"


def verify(folder, *options, top="", before="", result=RIGHT, reference=REFERENCE):
    (folder / "reference.py").write_text(reference)
    source = CANDIDATE.format(top=textwrap.dedent(top), before=before, result=result)
    (folder / "candidate.py").write_text(source)
    done = devtest(folder, "verify", "--json", "reference.py", "candidate.py", *options)
    report = json.loads(done.stdout)
    assert done.returncode == ["passed", "failed", "undecided"].index(report["status"])
    report["text"] = done.stdout
    return report


def test_a_right_candidate_passes_whatever_it_prints(tmp_path):
    report = verify(tmp_path, "--depth", 0, top="print('{'); os.write(1, b'}')")
    assert report["status"] == "passed", report["text"]
    assert report["fallbacks"] == {"aten.clamp": 1, "aten.mul": 1}
    assert [each["sizes"]["features"] for each in report["instances"]] == [64, 4096]
    assert report["simulation"] or "simulated" not in report["device"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "result",
    [
        "torch.zeros_like(x)",
        "x * self.scale",
        "x.relu()",
        "(x.relu() * self.scale).half().float()",
        "x.relu() * self.scale * (torch.arange(len(self.scale), device=x.device) < 1024)",
    ],
)
def test_a_wrong_candidate_fails_and_so_does_its_reproduction(tmp_path, result):
    report = verify(tmp_path, result=result)
    assert report["status"] == "failed", report["text"]
    done = python(tmp_path, "-c", report["findings"][0]["reproduction"])
    assert re.search("AssertionError|OpCheckError", done.stderr), done.stderr


@pytest.mark.slow
def test_a_crash_is_a_finding_that_can_be_accepted(tmp_path):
    crash = {"before": "x.is_contiguous() or ctypes.string_at(0)"}
    report = verify(tmp_path, **crash)
    assert report["status"] == "failed" and "was killed by SIGSEGV" in report["text"]
    report = verify(tmp_path, before="assert x.numel() or os.abort()")
    options = [word for each in report["findings"] for word in ("--known", each["key"])]
    report = verify(tmp_path, *options, before="assert x.numel() or os.abort()")
    assert report["status"] == "passed" and report["accepted"], report["text"]


@pytest.mark.parametrize(
    "parts, expected",
    [
        ({"top": "os._exit(0)"}, "exited with 0 while importing the candidate"),
        slow({"top": "sys.exit(0)"}, "SystemExit"),
        slow({"top": "def broken(:"}, "SyntaxError"),
        slow({"top": "import torch.no_such_module"}, "ModuleNotFoundError"),
        slow({"result": "x\ndel ModelNew"}, "does not define ModelNew"),
        slow({"before": "sys.exit(0)"}, "SystemExit"),
        slow({"before": "os._exit(0)"}, "exited with 0"),
        slow({"before": "x.no_such_method()"}, "no_such_method"),
        slow({"before": "x[torch.tensor([10**6], device=x.device)]"}, "out of bounds"),
        slow({"top": "torch.relu = torch.abs", "result": "x.abs() * self.scale"}, "torch.relu"),
        slow({"top": "torch.set_default_dtype(torch.float64)"}, "torch's default dtype"),
        slow({"result": "x\nModelNew.__init__ = lambda self: None"}, "takes 1 positional argument"),
        slow({"result": "x\nModelNew = str"}, "must be a torch.nn.Module"),
        slow({"result": "'done'"}, "It returns a value of type str"),
        slow({"result": f"({RIGHT},)"}, "It returns [a tensor on cuda], and should"),
        slow({"result": f"({RIGHT}).cpu()"}, "It returns a tensor on cpu"),
    ],
)
def test_a_broken_candidate_fails(tmp_path, parts, expected):
    report = verify(tmp_path, **parts)
    assert report["status"] == "failed" and expected in report["text"], report["text"]
    assert "ast.py" not in report["text"]


@pytest.mark.slow
def test_only_an_input_that_the_reference_overwrites_may_be_overwritten(tmp_path):
    in_place = "x.relu_() * self.scale"
    report = verify(tmp_path, result=in_place)
    assert "changes x, and the reference does not." in report["findings"][0]["detail"]
    reference = REFERENCE.replace("torch.relu(x)", "x.relu_()")
    for result in (in_place, RIGHT):
        report = verify(tmp_path, result=result, reference=reference)
        assert report["status"] == "passed", report["text"]


@pytest.mark.slow
def test_a_hang_is_a_finding(tmp_path):
    report = verify(tmp_path, "--timeout", 8, before="x.numel() or time.sleep(1000)")
    assert report["status"] == "failed" and "timed out after 8 s" in report["text"]


EXTENSION = """
    from torch.utils.cpp_extension import load_inline
    try:
        load_inline("kernel", "", cuda_sources="__global__ void f() {}", build_directory=".")
    except %s:
        pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts, expected",
    [
        ({"top": "import no_such_package.ops"}, "no_such_package, which is not installed"),
        ({"before": "import no_such_package"}, "no_such_package, which is not installed"),
        ({"top": EXTENSION % "KeyError"}, "needs a real GPU"),
        ({"top": EXTENSION % "Exception"}, "The candidate caught that error"),
        ({"before": "assert len(x) == 2**20"}, "refuses every instance"),
        ({"before": "assert x.shape[-1] <= 1024"}, "no larger than the problem's own"),
        ({"reference": REFERENCE.replace("relu", "no_such_op")}, "The reference fails"),
        ({"reference": REFERENCE.replace("relu", "no_such_op").replace("2**", "")}, "no_such_op"),
        ({"reference": REFERENCE + "def broken(:"}, "SyntaxError"),
        ({"reference": REFERENCE + "del get_inputs"}, "does not define get_inputs"),
        ({"reference": REFERENCE + "import os; os._exit(0)"}, "while running the reference"),
    ],
)
def test_there_is_no_verdict_if_the_check_cannot_run(tmp_path, monkeypatch, parts, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    report = verify(tmp_path, **parts)
    assert report["status"] == "undecided" and expected in report["reason"], report["text"]


@pytest.mark.slow
def test_a_candidate_that_needs_larger_sizes_gets_them(tmp_path):
    report = verify(tmp_path, before="assert x.shape[-1] % 256 == 0, 'tiles'")
    assert report["status"] == "passed", report["text"]
    assert report["instances"][0]["sizes"]["features"] == 256 and "tiles" in report["warnings"][0]


KERNEL = """
    import triton
    import triton.language as tl

    @triton.jit
    def clear(pointer):
        tl.store(pointer, 0.0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("features, status", [(2**12, "passed"), (2**13, "undecided")])
def test_a_triton_kernel_must_run_in_some_instance(tmp_path, features, status):
    pytest.importorskip("triton")
    before = f"x.shape[1] == {features} and clear[(1,)](x.new_empty(1))"
    report = verify(tmp_path, "--depth", 0, top=KERNEL, before=before)
    assert report["status"] == status, report["text"]
    assert ("none of its Triton kernels (clear)" in report["reason"]) == (status == "undecided")


CROSS_ENTROPY = """
import torch

class Model(torch.nn.CrossEntropyLoss):
    pass

class ModelNew(torch.nn.Module):
    def forward(self, x, target):
        return torch.nn.functional.cross_entropy(x[:2048], target[:2048])

batch_size, classes = 32768, 4096

def get_inputs():
    return [torch.rand(batch_size, classes), torch.randint(0, classes, (batch_size,))]

def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_a_batch_grows_apart_from_the_bound_of_an_index(tmp_path):
    (tmp_path / "both.py").write_text(CROSS_ENTROPY)
    done = devtest(tmp_path, "verify", "both.py", "both.py")
    assert done.returncode == 1 and "1. Values" in done.stdout, done.stdout


@pytest.mark.slow
def test_derivatives_are_checked_on_request(tmp_path):
    result = "x.relu() * self.scale.detach() + 0 * self.scale.nan_to_num()"
    assert verify(tmp_path, "--depth", 0, result=result)["status"] == "passed"
    assert verify(tmp_path, "--depth", 0, "--derivatives", 1, result=result)["status"] == "failed"


@pytest.mark.parametrize("words", [["missing.py"], [__file__, "--depth", "nan"]])
def test_bad_usage(tmp_path, words):
    done = devtest(tmp_path, "verify", __file__, *words)
    assert done.returncode == 2 and "devtest verify: error: " in done.stderr


@pytest.mark.slow
def test_the_guide(tmp_path):
    pytest.importorskip("triton")
    from test_manual import check_commands, code_blocks

    page = Path("docs", "how-to", "verify-generated-kernels.rst")
    for source in code_blocks(page, "python"):
        (tmp_path / source.splitlines()[0].removeprefix("# ")).write_text(source)
    check_commands(page, tmp_path, CUDA_VISIBLE_DEVICES="-1")
