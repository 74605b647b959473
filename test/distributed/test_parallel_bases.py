import importlib.util
import os
import shutil
import sys
import unittest
from pathlib import Path

import harness
import psutil
import pytest
from harness import slow

from devtest.distributed import template

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses Linux's loopback")

FILE = Path(__file__).with_name("parallel.py")


def stop_template():
    if template._current:
        template._current.stop()
    template._current = None


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run one test of parallel.py, and return its kind and text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARENT", str(os.getpid()))
    spec = importlib.util.spec_from_file_location("parallel", FILE)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "parallel", module)
    spec.loader.exec_module(module)

    def run(name):
        outcomes = harness.Outcomes()
        unittest.TestLoader().loadTestsFromName(name, module).run(outcomes)
        assert list(outcomes.kinds) == [name], outcomes.texts
        return outcomes.kinds[name], outcomes.texts[name]

    yield run
    stop_template()


def notes():
    return [Path(f"{rank}.txt").read_text() for rank in range(2)]


def importers():
    """Return the processes that have imported the file, other than this one."""
    return [int(pid) for pid in Path("imports.txt").read_text().split()]


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("Sharding.test_helpers", "pass", ""),
        ("Sharding.test_wrong_on_rank_1", "fail", "Rank 1 failed"),
        ("Imports.test_crash", "error", "Rank 1 exited with 7"),
        ("NeedsGpus.test_parity", "skip", "allow_cpu"),
        ("OnCpu.test_parity", "pass", ""),
        ("OnCpu.test_wrong_gradient", "fail", "In out_proj.bias.grad"),
        slow("Sharding.test_wrong_when_sharded", "fail", "not close"),
        slow("Sharding.test_sparse_argument", "fail", "could not be made a DTensor"),
        slow("Sharding.test_false", "fail", "returned False"),
        slow("Sharding.test_nccl", "skip", "Needs 2 or more GPUs"),
        slow("Halved.test_size", "pass", ""),
        slow("GenericCPU.test_mesh_cpu", "pass", ""),
        slow("Ops.test_sum", "pass", ""),
        slow("Continuous.test_sum", "pass", ""),
        slow("Sharded.test_equal", "pass", ""),
        slow("Sharded.test_default_backend", "skip", "Needs 2 or more GPUs"),
        slow("OnCpuContinuous.test_parity", "pass", ""),
        slow("Threaded.test_parity", "pass", ""),
        slow("VendorsOwn.test_group", "pass", ""),
    ],
)
def test_outcomes(run, name, kind, text):
    outcome = run(name)
    assert outcome[0] == kind, outcome[1]
    assert text in outcome[1]


@pytest.mark.slow
def test_the_ranks_share_a_temporary_folder(run):
    assert run("Sharding.test_folder") == ("pass", "")
    (folder,) = set(notes())
    assert not os.path.exists(folder)


def test_the_file_is_imported_once_and_each_test_starts_from_that_state(run, capfd, monkeypatch):
    for number in range(2):
        monkeypatch.setenv("PYTEST_CURRENT_TEST", str(number))
        assert run("Imports.test_state") == ("pass", "")
        assert notes() == ["['', [0], '0']", "['', [1], '1']"]
        assert capfd.readouterr().out.count("printed by") == 2
    (pid,) = importers()
    assert not Path(f"exit-{pid}").exists()

    monkeypatch.setenv("WORD", "new")
    assert run("Imports.test_state") == ("pass", "")
    assert notes()[0] == "['new', [0], '0']"
    assert Path(f"exit-{pid}").exists()


@pytest.mark.slow
def test_a_template_that_was_killed_is_replaced(run):
    assert run("Imports.test_state") == ("pass", "")
    process = psutil.Process(importers()[0])
    process.kill()
    process.wait(30)
    assert [run("Imports.test_state") for _ in range(3)] == [("pass", "")] * 3
    assert len(importers()) == 1 + 2 + 1


def test_each_rank_imports_a_file_that_starts_a_thread(run, monkeypatch):
    monkeypatch.setenv("WORD", "thread")
    assert run("Imports.test_thread") == ("pass", "")


@pytest.mark.slow
def test_an_error_in_the_import_is_reported(run, monkeypatch):
    monkeypatch.setenv("WORD", "error")
    kind, text = run("Imports.test_state")
    assert kind == "error"
    assert "LookupError: raised by the import" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["-m", "devtest", "run", "parallel.py", "-k", "NeedsGpus"],
        ["-m", "pytest", "parallel.py", "-k", "NeedsGpus"],
    ],
)
def test_fsdp_runs_on_simulated_cuda(tmp_path, command):
    shutil.copy(FILE, tmp_path)
    done = harness.python_on_cuda(tmp_path, *command)
    output = done.stdout + done.stderr
    assert done.returncode == 1, output
    assert "In out_proj.bias.grad" in output
    assert "FAILED (failures=1)" in output or "1 failed, 1 passed" in output, output
