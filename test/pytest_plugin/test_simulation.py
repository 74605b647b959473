"""``pytest --simulate cuda``, in projects that do not import devtest."""

import sys
from xml.etree import ElementTree

import pytest
from harness import python, slow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulated CUDA needs Linux")

SUMMARY = "CUDA was simulated (2 GPUs, capability 8.0, 16GB)."
CONFTEST = """
import pytest, torch
HAS_CUDA = torch.cuda.is_available()
def pytest_addoption(parser): parser.addoption("--device", default="cuda")
@pytest.fixture
def device(request): return request.config.getoption("device") if HAS_CUDA else "cpu"
"""
TESTS = """
import threading, pytest, torch

def needs_a_gpu(): torch.cuda.ExternalStream(1)
@pytest.fixture
def stream(): needs_a_gpu()

def test_runs(device): assert torch.ones(1, device=device).is_cuda
def test_function(): needs_a_gpu()
def test_fixture(stream): pass
@pytest.mark.xfail(strict=True)
def test_expected_to_fail(): needs_a_gpu()
def test_thread():
    done = []
    thread = threading.Thread(target=lambda: done.append(needs_a_gpu()))
    thread.start()
    thread.join()
    assert done
"""


@pytest.fixture
def project(tmp_path):
    # pytest takes the flag's value for this folder at first, and searches no `checks` by itself.
    for folder in ("cuda", "checks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = checks\nfilterwarnings = error\n")
    (tmp_path / "checks" / "conftest.py").write_text(CONFTEST)
    (tmp_path / "checks" / "test_it.py").write_text(TESTS)
    (tmp_path / "checks" / "test_import.py").write_text("import torch\ntorch.cuda.MemPool()\n")
    return tmp_path


def run_and_check(project, *words, **variables):
    done = python(project, "-m", "pytest", "-rs", "--junitxml=j.xml", *words, **variables)
    lines = done.stdout.splitlines()
    assert "1 passed, 5 skipped" in lines[-1], done.stdout + done.stderr
    assert "ExternalStream needs a real GPU" in done.stdout and "MemPool needs" in done.stdout
    assert any(line.startswith(SUMMARY) for line in lines)
    (found,) = ElementTree.parse(project / "j.xml").iter("property")
    assert found.get("name") == "simulation" and found.get("value").startswith(SUMMARY)
    return done


@pytest.mark.parametrize(
    ("words", "variables"),
    [
        (["--simulate", "cuda", "--device=cuda"], {}),
        slow(["--devtest-simulate=cuda", "-n2"], {}),
        slow(["-n2"], {"DEVTEST_SIMULATE": "cuda"}),
        slow([], {"PYTEST_ADDOPTS": "--simulate cuda"}),
        slow(["--simulate=cuda"], {"DEVTEST_SIMULATE": "cuda:gpus=4"}),
    ],
)
def test_it_starts_before_conftest_and_is_in_every_report(project, words, variables):
    done = run_and_check(project, *words, **variables)
    assert f"\ndevtest: {SUMMARY}" in done.stdout and not done.stderr


@pytest.mark.slow
def test_the_flag_may_be_in_a_file_of_arguments(project):
    (project / "arguments").write_text("--simulate=cuda\n")
    run_and_check(project, "@arguments")


@pytest.mark.slow
def test_a_plugin_that_is_loaded_first_sees_cuda(project):
    (project / "checks" / "conftest.py").rename(project / "early.py")
    run_and_check(project, "-p", "early", "--simulate", "cuda")


@pytest.mark.parametrize("words", [slow([]), slow(["-n2"])])
def test_the_reports_say_so_if_a_test_file_enables_it(project, words):
    (project / "checks" / "conftest.py").write_text(CONFTEST.replace("if HAS_CUDA", "if True"))
    (project / "checks" / "test_a.py").write_text("import devtest\ndevtest.enable_sim('cuda')\n")
    run_and_check(project, *words)


@pytest.mark.parametrize("value", ["cuda", slow("traffic")])
def test_a_project_keeps_its_own_flag_of_that_name(tmp_path, value):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--simulate')"
    )
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test(): assert 'torch' not in sys.modules"
    )
    done = python(tmp_path, "-m", "pytest", "--simulate", value)
    assert done.returncode == 0 and "simulated" not in done.stdout


UNFINISHED_WORK = """
import torch

def test_leaves_work_on_a_side_stream():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x * 2
def test_allocates(): assert torch.ones(2, device="cuda").sum() == 2
def test_never_waits_for_its_assert(): torch.ones(2).cuda()[torch.tensor([5]).cuda()]
"""


def test_unfinished_work_counts_for_the_test_that_queued_it(tmp_path):
    (tmp_path / "test_it.py").write_text(UNFINISHED_WORK)
    done = python(tmp_path, "-m", "pytest", "-q", "--simulate", "cuda")
    assert done.stdout.startswith("..F") and "device-side assert" in done.stdout, done.stdout
