import itertools
import socket
import unittest
from pathlib import Path

import pytest
import torch
from harness import python

import devtest


def test_a_temporary_file_can_be_reopened_and_is_removed(tmp_path):
    with pytest.raises(KeyError), devtest.TemporaryFileName(suffix=".pt", dir=tmp_path) as name:
        Path(name).write_text("content")
        assert [path.suffix for path in tmp_path.iterdir()] == [".pt"]
        raise KeyError
    assert not Path(name).exists()


def test_a_temporary_file_may_be_removed_early_or_kept(tmp_path):
    with devtest.TemporaryFileName(dir=tmp_path) as name:
        Path(name).unlink()
    with devtest.TemporaryFileName(dir=tmp_path, delete=False) as kept:
        pass
    assert list(tmp_path.iterdir()) == [Path(kept)]


def test_a_temporary_directory_goes_with_its_contents():
    with devtest.TemporaryDirectoryName(suffix="-x") as name:
        Path(name, "file").touch()
    assert name.endswith("-x")
    assert not Path(name).exists()


def test_a_buffer_outlives_its_block():
    with devtest.BytesIOContext() as buffer:
        buffer.write(b"kept")
    assert buffer.getvalue() == b"kept"


def test_a_free_port_can_be_bound():
    port = devtest.find_free_port()
    with socket.create_server(("localhost", port)) as server:
        assert server.getsockname()[1] == port


def test_first_sample_takes_one_or_skips():
    assert devtest.first_sample(None, itertools.count(5)) == 5
    with pytest.raises(unittest.SkipTest):
        devtest.first_sample(None, [])


@pytest.mark.parametrize(
    ("shape", "indices"), [((), []), ((2,), [0, 1]), ((2, 1), [(0, 0), (1, 0)]), ((2, 0), [])]
)
def test_iter_indices(shape, indices):
    assert list(devtest.iter_indices(torch.empty(shape))) == indices


def test_is_iterable():
    values = ("text", torch.ones(1), torch.ones(()), 1)
    assert list(map(devtest.is_iterable, values)) == [True, True, False, False]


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
