"""Starting simulated CUDA: ``devtest simulate``, ``--simulate`` and ``DEVTEST_SIMULATE``."""

import os
import signal
import subprocess
import sys

import pytest
from harness import devtest, python, slow, write

from devtest._base import import_hooks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated CUDA needs Linux")

SUMMARY = "CUDA was simulated (3 GPUs, capability 8.0, 16GB)."
THREE = "cuda:gpus=3"
MODULE = ("-m", "devtest")


@pytest.fixture(autouse=True)
def allow_cuda_classes(monkeypatch):
    monkeypatch.delenv("PYTORCH_TESTING_DEVICE_EXCEPT_FOR")


# devtest simulate

DESCRIBE = """
import sys
print(sys.argv, sys.path, __name__, input(), "devtest" in sys.modules, getattr(sys, "own", None))
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["program.py"], slow(["-u", "-m", "program"])])
def test_a_program_sees_what_python_would_give_it(tmp_path, program):
    (tmp_path / "program.py").write_text(DESCRIBE)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.own = 'was run'")
    words = [*program, "--", "-h", "--simulate", "x", "--junit", "-m", ""]
    plain, simulated = (
        subprocess.run(
            [sys.executable, *prefix, *words],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
            input="typed\n",
            capture_output=True,
            text=True,
        )
        for prefix in ([], [*MODULE, "simulate"])
    )
    assert plain.stdout.endswith("typed False was run\n")
    assert (simulated.returncode, simulated.stdout, simulated.stderr) == (7, plain.stdout, "")


def test_a_signal_ends_the_command_as_it_ends_the_program(tmp_path):
    done = devtest(tmp_path, "simulate", "-c", "import os; os.kill(os.getpid(), 15)")
    assert done.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a program"),
        (["absent.py"], "There is no file 'absent.py'"),
        (["-uI", "-c", "pass"], "-I would turn the simulation off"),
        (["--simulate", "cuda:gpu=2", "-c", "pass"], "Did you mean 'gpus'?"),
    ],
)
def test_a_wrong_command_is_refused(tmp_path, words, message):
    done = devtest(tmp_path, "simulate", *words)
    assert done.returncode == 2 and message in done.stderr


CHILDREN = """
import subprocess, sys, torch

def show(*ignored):
    sys.stdout.write(f"{torch.ones(1, device='cuda:2').device}\\n")
    sys.stdout.flush()

if __name__ == "__main__":
    show()
    CHILD
"""
LOADER = "DataLoader([0], num_workers=1, multiprocessing_context='spawn', collate_fn=show)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "child",
    [
        "torch.multiprocessing.spawn(show)",
        slow("subprocess.run([sys.executable, '-c', 'import train; train.show()'])"),
        slow(f"list(torch.utils.data.{LOADER})"),
    ],
)
def test_it_reaches_children_that_never_import_devtest(tmp_path, child):
    (tmp_path / "train.py").write_text(CHILDREN.replace("CHILD", child))
    done = devtest(tmp_path, "simulate", "--simulate", THREE, "train.py")
    assert (done.returncode, done.stdout) == (0, "cuda:2\n" * 2), done.stderr
    assert done.stderr.count(SUMMARY) == 1


@pytest.mark.launchers
def test_it_reaches_the_ranks_of_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(CHILDREN.replace("CHILD", ""))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = [*torchrun, "--nproc-per-node=2", "train.py"]
    done = devtest(tmp_path, "simulate", f"--simulate={THREE}", *words)
    assert (done.returncode, done.stdout) == (0, "cuda:2\n" * 2), done.stderr
    assert done.stderr.count(SUMMARY) == 1


@pytest.mark.slow
def test_a_python_without_devtest_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("print('another torch')")
    python(tmp_path, "-m", "venv", "--without-pip", "other")
    call = "import subprocess; subprocess.run(['other/bin/python', '-c', 'import torch'])"
    done = devtest(tmp_path, "simulate", "-c", call)
    assert (done.stdout, done.stderr) == ("another torch\n", "")


@pytest.mark.parametrize(
    "imports",
    [
        slow("import torch, devtest"),
        slow("import devtest, torch"),
        slow("from devtest import make_tensor; import torch"),
        slow("import devtest.devices.registry, torch"),
        slow("import devtest.sim.activation, torch"),
    ],
)
def test_the_variable_acts_in_any_program_that_imports_devtest(tmp_path, imports):
    code = f"{imports}; print(torch.cuda.device_count())"
    done = python(tmp_path, "-c", code, DEVTEST_SIMULATE=THREE)
    assert done.stdout == "3\n" and done.stderr.count(SUMMARY) == 1, done.stderr


def test_a_command_that_only_reads_files_ignores_the_variable(tmp_path):
    done = devtest(tmp_path, "migrate", ".", DEVTEST_SIMULATE="wrong")
    assert "DEVTEST_SIMULATE" not in done.stderr


# Test runners

TESTS = """
class T(TestCase):
    def test_count(self): self.assertEqual(COUNT, 3)
    def test_wrong(self, device): self.assertNotEqual(torch.ones(1, device=device).is_cuda, True)
devtest.instantiate_device_type_tests(T, globals(), only_for="cuda")
"""
FLAG, VARIABLE = f"--simulate {THREE}", f"DEVTEST_SIMULATE={THREE}"


def run_line(folder, line):
    """Run Python on the words of ``line``. Those of the form ``NAME=value`` are variables."""
    variables = dict(word.split("=", 1) for word in line.split() if word[0].isupper())
    done = python(folder, *(word for word in line.split() if not word[0].isupper()), **variables)
    done.output = done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "rerun"),
    [
        (f"test_it.py {FLAG}", f"python test_it.py TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"test_it.py --simul {THREE}", f"TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"{VARIABLE} test_it.py", f"TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"DEVTEST_SIMULATE=cuda test_it.py {FLAG}", f"TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"test_it.py -j2 {FLAG}", f"TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"-m devtest run {FLAG}", f"devtest run test_it.py::TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"{VARIABLE} -m devtest run", f"TCUDA.test_wrong_cuda {FLAG}"),
        slow(f"{VARIABLE} -m unittest", f"{VARIABLE} python -m unittest test_it.TCUDA"),
        slow(f"-m devtest simulate {FLAG} -m unittest", f"{VARIABLE} python -m unittest"),
        slow(f"-m pytest -q {FLAG}", f"{VARIABLE} pytest test_it.py::TCUDA::test_wrong_cuda"),
    ],
)
def test_a_file_that_asks_about_cuda_before_it_imports_devtest(tmp_path, line, rerun):
    (tmp_path / "library.py").write_text("import torch\nCOUNT = torch.cuda.device_count()")
    path = write(tmp_path, TESTS)
    path.write_text(f"from library import COUNT\n{path.read_text()}")
    done = run_line(tmp_path, line)
    assert done.returncode == 1 and rerun in done.output, done.output
    assert done.output.count(SUMMARY) == 1
    assert done.stderr.endswith("\nFAILED (failures=1)\n") or "1 failed, 1 passed" in done.stdout


@pytest.mark.parametrize("line", [slow(f"test_it.py {FLAG}"), slow(f"{VARIABLE} -m unittest")])
def test_a_file_that_only_imports_torch_first_is_not_restarted(tmp_path, line):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('started', flush=True)")
    write(tmp_path, "COUNT = torch.cuda.device_count()\n" + TESTS)
    done = run_line(tmp_path, f"PYTHONPATH=site {line}")
    assert done.stdout == "started\n" and "Ran 2 tests" in done.stderr


RANKS = """
class T(devtest.DistributedTestBase):
    world_size = 2
    def test(self): self.assertTrue(torch.ones(1, device=f"cuda:{self.rank + 1}").is_cuda)
"""


@pytest.mark.parametrize("line", [slow("test_it.py"), slow("-m devtest run"), slow("-m pytest")])
def test_it_reaches_ranks(tmp_path, line):
    write(tmp_path, RANKS)
    done = run_line(tmp_path, f"{line} {FLAG}")
    assert done.returncode == 0, done.output


@pytest.mark.slow
def test_list_shows_the_cuda_classes(tmp_path):
    write(tmp_path, TESTS)
    done = devtest(tmp_path, "list", "--simulate", THREE)
    assert "TCUDA.test_wrong_cuda" in done.stdout and SUMMARY in done.stderr


# When it cannot start

RUNNERS = ["test_it.py", "-m devtest run -j2", "-m devtest check", "-m pytest", "-m pytest -n2"]
FAKE_GPU = f"""
import runpy
after_import = runpy.run_path({import_hooks.__file__!r})["after_import"]
after_import("torch.cuda", lambda cuda: setattr(cuda, "is_available", lambda: True))
"""


def assert_refused(done, reason):
    assert (done.returncode, done.output.count(reason)) == (2, 1), done.output
    assert "Traceback" not in done.output and "\nOK" not in done.output


@pytest.fixture
def two_files(tmp_path):
    write(tmp_path, TESTS)
    write(tmp_path, TESTS, "test_other.py")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "-m devtest run --simulate tpu",
        "-m pytest --simulate tpu",
        *(slow(f"{runner} --simulate tpu") for runner in ("test_it.py", "-m pytest -n2")),
        *(slow(f"DEVTEST_SIMULATE=tpu {runner}") for runner in (*RUNNERS, "-m unittest")),
    ],
)
def test_a_wrong_value_is_one_message(two_files, line):
    assert_refused(run_line(two_files, line), "only cuda can be simulated")


@pytest.mark.parametrize("runner", [*map(slow, RUNNERS)])
def test_the_sim_device_as_well_is_one_message(two_files, runner):
    done = run_line(two_files, f"{runner} --simulate cuda --device=sim")
    assert_refused(done, "Use either --simulate cuda or --device sim")


@pytest.mark.parametrize(
    "runner", [*map(slow, [*RUNNERS, "-m unittest", "-m devtest simulate -m test_it"])]
)
def test_a_real_gpu_is_one_message(two_files, runner):
    (two_files / "site").mkdir()
    (two_files / "site" / "sitecustomize.py").write_text(FAKE_GPU)
    done = run_line(two_files, f"PYTHONPATH={two_files}/site DEVTEST_SIMULATE=cuda {runner}")
    assert_refused(done, "it would take the place of cuda")


@pytest.mark.slow
def test_a_script_that_cannot_start_leaves_no_passing_report(two_files):
    (two_files / "report.xml").write_text('<testsuites tests="1" errors="0"/>')
    run_line(two_files, "test_it.py --junit report.xml --simulate tpu")
    assert 'errors="1"' in (two_files / "report.xml").read_text()


SHARES_A_TENSOR = """
import torch

def work(rank, x):
    x[0] = x.device.index + 4

if __name__ == "__main__":
    x = torch.zeros(3, device="cuda:1")
    torch.multiprocessing.spawn(work, (x[1:],))
    print(x.tolist())
"""


@pytest.mark.slow
def test_a_spawned_process_shares_a_cuda_tensor(tmp_path):
    (tmp_path / "share.py").write_text(SHARES_A_TENSOR)
    done = python(tmp_path, "-m", "devtest", "simulate", "share.py")
    assert done.stdout == "[0.0, 5.0, 0.0]\n", done.stderr
