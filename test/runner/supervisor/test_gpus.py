"""Sharing real accelerators among workers, with a fake ``nvidia-smi`` and a fake device type."""

import sys

import pytest
from harness import Events, devtest, python, slow, write

WITH_16_CORES = """
import sys
from devtest import cli
from devtest.runner.supervisor import run
run.usable_cores = lambda: 16
try:
    cli.main()
finally:
    assert "torch" not in sys.modules
"""
LARGE, SMALL = "GPU-aa11, 81000, Default", "GPU-bb22, 9000, Default"


@pytest.mark.skipif(sys.platform == "win32", reason="the fake is a shell script")
@pytest.mark.parametrize(
    ("gpus", "visible", "words", "jobs"),
    [
        ([LARGE], None, [], 4),
        ([LARGE, SMALL], None, [], 5),
        ([LARGE, SMALL], "GPU-bb", [], 2),
        ([LARGE], None, ["--simulate=cuda"], 8),
        slow([LARGE] * 8, None, [], 16),
        slow([LARGE, SMALL], "1,0", [], 4),
        slow([LARGE, SMALL], "0,5,1", [], 4),
        slow([LARGE], "", [], 8),
        slow(["GPU-a, 100, Default"], None, [], 1),
        slow(["GPU-a, [N/A], Default"], None, [], 4),
        slow(["GPU-a, 81000, Exclusive_Process"], None, [], 1),
        slow(["NVIDIA-SMI has failed"], None, [], 8),
        slow([LARGE], None, ["--device=cpu"], 8),
        slow([LARGE], None, ["-j7"], 7),
    ],
)
def test_the_default_number_of_workers(tmp_path, monkeypatch, gpus, visible, words, jobs):
    fake = tmp_path / "nvidia-smi"
    fake.write_text("#!/bin/sh\n" + "".join(f"echo '{n}, {gpu}'\n" for n, gpu in enumerate(gpus)))
    fake.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    command = ["-c", WITH_16_CORES, "run", "--events=e.jsonl", *words]
    done = python(tmp_path, *command, PATH=str(tmp_path), **variables)
    assert done.returncode == 5, done.stderr
    assert Events(tmp_path / "e.jsonl")[0]["jobs"] == jobs


TESTS = """
import os

class Fake(devtest.DeviceType):
    name, exclusive = "meta", EXCLUSIVE
    def free_memory(self, device): return 2**40
devtest.register_device_type(Fake())

def show(): print("alone" if "OMP_NUM_THREADS" not in os.environ else "shared")

class T(TestCase):
    def test_small(self, device): show()
    @devtest.largeTensorTest(1)
    def test_large(self, device): show()
devtest.instantiate_device_type_tests(T, globals())

class Ranks(devtest.MultiProcessTestCase):
    def test(self): show()
"""


@pytest.mark.parametrize(
    ("exclusive", "alone"), [(False, {"TMETA.test_large_meta", "Ranks.test"}), slow(True, set())]
)
def test_large_and_multi_rank_tests_have_real_devices_alone(
    tmp_path, monkeypatch, exclusive, alone
):
    # Only a worker that runs alone gets no limit on its threads.
    for key in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(key, raising=False)
    write(tmp_path, TESTS.replace("EXCLUSIVE", str(exclusive)))
    results = devtest(tmp_path, "run", "-j2", CUDA_VISIBLE_DEVICES="-1").events.results
    assert [result["outcome"] for result in results.values()] == ["passed"] * 5
    assert {name for name, result in results.items() if "alone" in result["output"]} == alone
