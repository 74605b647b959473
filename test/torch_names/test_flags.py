import json
import unittest

import pytest
import torch
from harness import python

import devtest

BESIDE_THE_PEER = """
import json, re, sys
import devtest
from torch.testing._internal import common_cuda, common_device_type, common_utils

pairs = {}
for name in devtest.__all__:
    if re.fullmatch(r"(IS|TEST|PLATFORM|NO|NOTEST|FILE)_.*|SM\\d+OrLater|.*_(ARCH|VERSION)", name):
        for peer in (common_device_type, common_cuda, common_utils):
            if hasattr(peer, name):
                ours, theirs = getattr(devtest, name), getattr(peer, name)
                is_flag = not name.endswith(("ARCH", "SCHEMA", "VERSION"))
                pairs[name] = bool(ours == bool(theirs) if is_flag else theirs == ours)
print(json.dumps(pairs))
"""

WHAT_IMPORTING_DOES = """
import os, sys, warnings
import devtest
from devtest import IS_CI, IS_WINDOWS, TEST_SCIPY, TemporaryFileName
assert "torch" not in sys.modules
import torch

def state():
    return dict(os.environ), warnings.filters[:], torch.get_rng_state().tolist()

def refuse(*args):
    raise AssertionError("asked the GPU")

before, loaded = state(), set(sys.modules)
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = torch.cuda.get_device_properties = refuse
torch.backends.cudnn.version = refuse
import pkgutil, devtest.torch_names
for module in pkgutil.iter_modules(devtest.torch_names.__path__, "devtest.torch_names."):
    __import__(module.name)
assert state() == before and not torch.cuda.is_initialized()
heavy = ("scipy", "torch._dynamo", "torch.testing._internal")
print(*[name for name in set(sys.modules) - loaded if name.startswith(heavy)])
"""


@pytest.mark.slow
def test_the_flags_agree_with_torchs_framework(tmp_path):
    variables = {"CI": "woodpecker", "PYTORCH_TEST_WITH_ASAN": "1", "PYTORCH_TEST_REMOTE_GPU": "1"}
    done = python(tmp_path, "-c", BESIDE_THE_PEER, **variables)
    assert done.returncode == 0, done.stderr
    agreement = json.loads(done.stdout)
    assert len(agreement) > 60
    # torch's IS_X86 misses Windows, and what it says of float8 without a GPU varies by version.
    assert {name for name in agreement if not agreement[name]} <= {
        "IS_X86",
        "PLATFORM_SUPPORTS_FP8",
    }


def test_importing_changes_nothing_and_loads_nothing_heavy(tmp_path):
    done = python(tmp_path, "-c", WHAT_IMPORTING_DOES)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


@pytest.mark.parametrize(
    ("variables", "name", "value"),
    [
        ({"CI": ""}, "IS_CI", False),
        ({"CI": "any text"}, "IS_CI", True),
        ({"TW_JOB_USER": "sandcastle"}, "IS_SANDCASTLE", True),
        ({"PYTORCH_TEST_WITH_SLOW": "true"}, "TEST_WITH_SLOW", True),
        ({"PYTORCH_TEST_WITH_INDUCTOR": "1"}, "TEST_WITH_TORCHDYNAMO", True),
        ({"PYTORCH_TEST_WITH_ROCM": "0", "rocm": "6.4"}, "TEST_WITH_ROCM", False),
        ({"PYTORCH_TESTING_DEVICE_EXCEPT_FOR": "cuda, CPU"}, "NOTEST_CPU", True),
    ],
)
def test_flags_follow_their_variables(machine, variables, name, value):
    machine(**variables)
    assert getattr(devtest, name) is value


def test_a_variable_that_is_neither_on_nor_off_is_an_error(machine):
    with pytest.raises(devtest.UsageError, match="PYTORCH_TEST_WITH_ASAN=maybe"):
        machine(PYTORCH_TEST_WITH_ASAN="maybe")


@pytest.mark.skipif(devtest.IS_WINDOWS, reason="Windows has no flash attention")
@pytest.mark.parametrize(
    ("gpu", "supported"),
    [
        ({"capability": (7, 5), "cudnn": 91000}, "MEM_EFF_ATTENTION"),
        ({"capability": (8, 0), "cudnn": 8900}, "BF16 FLASH_ATTENTION MEM_EFF_ATTENTION"),
        (
            {"capability": (10, 0), "cudnn": 91000},
            "BF16 CUDNN_ATTENTION FLASH_ATTENTION FP8 MEM_EFF_ATTENTION MX_GEMM",
        ),
        ({"capability": (10, 3), "rocm": "6.4.1-ab12", "arch": "gfx1030"}, "BF16"),
        (
            {"capability": (9, 5), "rocm": "6.4.1-ab12", "arch": "gfx950:xnack-"},
            "BF16 FLASH_ATTENTION MEM_EFF_ATTENTION",
        ),
        (
            {"capability": (9, 5), "rocm": "7.0.2", "arch": "gfx950:xnack-", "cudnn": 3005000},
            "BF16 FLASH_ATTENTION FP8 MEM_EFF_ATTENTION MX_GEMM",
        ),
    ],
)
def test_what_a_gpu_supports(machine, gpu, supported):
    machine(**gpu)
    features = ["BF16", "CUDNN_ATTENTION", "FLASH_ATTENTION", "FP8", "MEM_EFF_ATTENTION", "MX_GEMM"]
    found = [name for name in features if getattr(devtest, f"PLATFORM_SUPPORTS_{name}")]
    assert found == supported.split()


def test_a_lazy_flag_acts_as_its_value(machine):
    machine((8, 9), cudnn=90100)
    yes, no, version = devtest.SM89OrLater, devtest.SM90OrLater, devtest.TEST_CUDNN_VERSION
    assert (bool(yes), not no, yes == devtest.IS_SM89, yes != no) == (True,) * 4
    assert (yes & no, True & yes, no | yes, False | no) == (False, True, True, False)
    assert {True: "found"}[yes] == "found"
    assert (f"{yes} {no!r} {version:,}", int(version)) == ("True False 90,100", 90100)
    assert 90000 < version <= 90100
    assert version // 10000 == 9
    assert unittest.skipIf(no, "never")(len) is len


def test_a_lazy_flag_asks_once(machine, monkeypatch):
    machine((8, 0))
    assert devtest.SM80OrLater
    monkeypatch.delattr(torch.cuda, "get_device_capability")
    assert devtest.SM80OrLater


def test_the_releases_are_tuples(machine):
    machine((9, 4), rocm="6.4.1-ab12")
    assert (devtest._get_torch_rocm_version(), devtest._get_torch_cuda_version()) == (
        (6, 4, 1),
        (0, 0),
    )
