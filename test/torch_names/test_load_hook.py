import pytest
from harness import python

OTHER = """
import unittest
class TestOther(unittest.TestCase):
    def test_it(self): pass
"""
SCRIPT = """
import unittest
from devtest import load_tests
{}
class TestOwn(unittest.TestCase):
    def test_it(self): pass
class TestEmpty(unittest.TestCase): pass
if __name__ == "__main__":
    unittest.main()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "other.py").write_text(OTHER)
    (tmp_path / "tidy.py").write_text(SCRIPT.format("import other"))
    (tmp_path / "leaky.py").write_text(SCRIPT.format("from other import TestOther"))
    return tmp_path


def test_a_script_runs_its_own_tests(folder):
    done = python(folder, "tidy.py")
    assert (done.returncode, "Ran 1 test" in done.stderr) == (0, True)


def test_a_script_refuses_a_class_that_it_imported(folder):
    done = python(folder, "leaky.py")
    assert done.returncode == 1
    assert "TestOther is defined in other, not in the running script" in done.stderr


def test_the_check_is_for_scripts_and_can_be_turned_off(folder):
    assert "Ran 2 tests" in python(folder, "-m", "unittest", "leaky").stderr
    assert (
        "Ran 2 tests" in python(folder, "leaky.py", PYTORCH_DISABLE_RUNNING_SCRIPT_CHK="1").stderr
    )
