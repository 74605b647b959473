"""Living beside projects and plugins that know nothing of devtest."""

import re
import shlex

import pytest
from harness import python

OWN_FLAGS = """
def pytest_addoption(parser):
    parser.addoption("--device", default="theirs")
    parser.addoption("--seed", type=int, default=0)
"""
SHOWS_FLAGS = """
class T(TestCase):
    def test(self, device, request):
        print("seen", request.config.getoption("--device"), torch.initial_seed())
devtest.instantiate_device_type_tests(T, globals())
"""


def test_a_run_without_devtest_loads_no_torch(project):
    project.add("conftest.py", OWN_FLAGS)
    project.add(
        "test_it.py",
        """
        import sys, unittest

        class T(unittest.TestCase):
            def test(self):
                assert "devtest.pytest_plugin" in sys.modules
                assert not {"torch", "numpy", "devtest.core"} & sys.modules.keys()
        """,
    )
    done = python(project.folder, "-m", "pytest", "-Werror", "--device=tpu", "--seed=1")
    assert "1 passed" in done.stdout and done.returncode == 0


def test_a_file_that_imports_devtest_may_call_pytest(project):
    project.add("test_it.py", "def test(): pass")
    done = python(project.folder, "-c", "import devtest, pytest; pytest.main(['-Werror'])")
    assert re.search(r"= 1 passed in", done.stdout)


def test_a_projects_own_flags_stay_its_own(project):
    project.add("conftest.py", OWN_FLAGS)
    project.tests(SHOWS_FLAGS)
    assert "seen tpu 1234" in project.run("-s", "--device", "tpu", "--seed", "5").output
    assert "seen theirs 5" in project.run("-s", "--devtest-device=cpu", "--devtest-seed=5").output


def test_flags_of_a_conftest_that_is_found_late(project):
    project.add("deep/conftest.py", OWN_FLAGS)
    project.tests(SHOWS_FLAGS, "deep/test_it.py")
    assert "seen theirs 1234" in project.run("-s").output
    run = project.run("--device=cpu")
    assert run.status in (2, 4) and "--device" in run.output and not run.outcomes


def test_a_flag_that_no_test_reads_is_pointed_out(project):
    project.add("test_it.py", "def test(): pass")
    assert "--seed has no effect" in project.run("--seed=1").output


def test_flags_from_a_file_and_from_the_configuration(project):
    project.tests("class T(TestCase):\n def test(self): assert torch.initial_seed() == 9")
    project.add("flags", "--seed=9\n")
    assert project.run("@flags").status == 0
    project.add("pytest.ini", "[pytest]\naddopts = --seed 9")
    assert project.run().status == 0


def test_the_rerun_line_replays_the_data_of_class_fixture_and_test(project, monkeypatch):
    project.tests("""
        @pytest.fixture
        def noise(): return torch.rand(()).item()

        class A(TestCase):
            def test(self): torch.rand(3)

        class T(TestCase):
            @classmethod
            def setUpClass(cls): cls.shared = torch.rand(()).item()
            def test_a(self, noise): torch.rand(3)
            def test_b(self, noise):
                own = torch.rand(()).item()
                assert own != noise
                self.fail(f"data {self.shared} {noise} {own}")
    """)
    first = project.run("--seed=7").output
    variable, program, *words = shlex.split(re.search("Rerun: (.*)", first)[1])
    assert (variable, program, words) == ("DEVTEST_SEED=7", "pytest", ["test_it.py::T::test_b"])
    data = re.search(r"data \d.*", first)[0]
    assert data not in project.run(*words).output
    monkeypatch.setenv(*variable.split("="))
    assert data in project.run(*words).output


@pytest.mark.parametrize("words", [["--collect-only"], ["--setup-plan"], ["--fixtures-per-test"]])
def test_other_modes_of_pytest(project, words):
    project.tests(SHOWS_FLAGS)
    run = project.run("test_it.py::T::test", *words)
    assert run.status == 0 and "seen" not in run.output
