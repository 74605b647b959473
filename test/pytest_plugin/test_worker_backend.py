"""Files that only pytest can run, under ``devtest run``."""

import re
import shlex

import pytest
from harness import devtest, write

CONFTEST = """
import pytest

@pytest.fixture(scope="module")
def shared():
    open("log", "a").write("up ")
    yield 3
    open("log", "a").write("down ")
"""
MIXED = """
import os, pytest

@pytest.mark.parametrize("x", [1.5, 3])
def test_value(shared, x):
    print("got", x)
    assert shared == x

def test_zdies(): os.abort()

@pytest.fixture(scope="class")
def leaky():
    yield
    raise OSError("cannot close")

class TestMarks:
    @pytest.mark.skip(reason="not today")
    def test_skip(self): pass
    @pytest.mark.xfail(reason="known")
    def test_xfail(self, leaky): assert False
    @pytest.mark.xfail(strict=True)
    def test_xpass(self): pass
    def test_no_fixture(self, absent): pass

class T(TestCase):
    @devtest.dtypes(torch.int8, torch.int16)
    def test_template(self, device, dtype, tmp_path): self.assertTrue(tmp_path.is_dir())

devtest.instantiate_device_type_tests(T, globals())
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -n 2 -v")
    write(tmp_path, MIXED)
    return tmp_path


def test_every_kind_of_outcome(project):
    write(project, "def test_bare(): assert [1] == [2]", "test_bare.py")
    write(project, "import pytest\npytest.importorskip('absent')", "test_skipped.py")
    write(project, "import pytest, absent", "test_broken.py")
    done = devtest(project, "run", "-j", 1)
    assert done.events.outcomes == {
        "test_bare": "failed",
        "test_value[1.5]": "failed",
        "test_value[3]": "passed",
        "test_zdies": "error",
        "TestMarks.test_skip": "skipped",
        "TestMarks.test_xfail": "expected_failure",
        "TestMarks.test_xpass": "unexpected_success",
        "TestMarks.test_no_fixture": "error",
        "TCPU.test_template_cpu_int8": "passed",
        "TCPU.test_template_cpu_int16": "passed",
        "import": "skipped",
    }
    assert sorted(done.events.problems) == [("test_broken.py", "import")]
    assert "cannot close" in done.events.text("TestMarks.test_no_fixture")
    assert "assert [1] == [2]" in done.events.text("test_bare")
    assert done.events.results["test_value[1.5]"]["output"] == "got 1.5\n"
    assert (project / "log").read_text() == "up " and "test session starts" not in done.stderr

    rerun = done.events.text("test_value[1.5]").partition("Rerun: devtest ")[2]
    assert devtest(project, *shlex.split(rerun)).events.outcomes == {"test_value[1.5]": "failed"}
    assert (project / "log").read_text() == "up up down "


FAILURES = """
import pytest

ABS = [op for op in devtest.op_db if op.name == "abs"]

class T(TestCase):
    def test_plain(self, device): self.assertEqual(1, 2)
    @pytest.mark.parametrize("x", [3])
    def test_value(self, device, x): self.assertEqual(x, 2)
    @devtest.ops(ABS, allowed_dtypes=[torch.int8])
    def test_op(self, device, dtype, op):
        for number, _ in enumerate(op.sample_inputs(device, dtype)):
            self.assertEqual(number, 0)

devtest.instantiate_device_type_tests(T, globals())

def test_bare(): assert False
"""


def test_a_failure_has_one_rerun_line_with_its_sample_or_parameters(tmp_path):
    write(tmp_path, FAILURES)
    done = devtest(tmp_path, "run", "--device", "cpu")
    lines = re.findall(r".*Rerun: .*", done.stderr)
    assert sorted(line.removeprefix("Rerun: devtest run ") for line in lines) == [
        "'test_it.py::TCPU.test_value_cpu[3]'",
        "test_it.py::TCPU.test_op_abs_cpu_int8 --sample 1",
        "test_it.py::TCPU.test_plain_cpu",
        "test_it.py::test_bare",
    ]


@pytest.mark.slow
def test_filters_names_and_the_listing(project):
    done = devtest(project, "run", "--dtype", "int8")
    assert list(done.events.outcomes) == ["TCPU.test_template_cpu_int8"]
    assert devtest(project, "run", "test_it.py::test_nothing").returncode == 2
    done = devtest(project, "run", "test_it.py::TSIM::test_template", "--device", "cpu,sim")
    assert done.returncode == 0 and len(done.events.outcomes) == 2
    listing = devtest(project, "list", "-k", "value or skip").stdout
    assert "test_value[1.5]  x=1.5" in listing and "[skipped: not today]" in listing
