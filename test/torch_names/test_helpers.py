import itertools
import socket
import subprocess
import sys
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


def test_a_download_is_kept_by_its_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = [tmp_path / folder / "model.pt" for folder in "ab"]
    for source in sources:
        source.parent.mkdir()
        source.write_text(source.parent.name)
        devtest.download_file(source.as_uri())
        source.unlink()
    copies = [Path(devtest.download_file(source.as_uri())) for source in sources]
    assert [(copy.name, copy.read_text()) for copy in copies] == [("model.pt", x) for x in "ab"]
    with pytest.raises(unittest.SkipTest, match=r"could not download .*absent\.pt"):
        devtest.download_file((tmp_path / "absent.pt").as_uri())


def test_shell_returns_the_exit_status(tmp_path):
    program = [sys.executable, "-S", "-c", "open('made', 'w'); raise SystemExit(3)"]
    assert devtest.shell(program, cwd=tmp_path) == 3 and (tmp_path / "made").exists()
    with pytest.raises(devtest.UsageError, match="list of words"):
        devtest.shell("python -V")


@pytest.mark.skipif(devtest.IS_WINDOWS, reason="Windows cannot send SIGINT to one process")
def test_shell_interrupts_a_program_that_takes_too_long():
    program = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
    assert devtest.shell(program, stderr=subprocess.DEVNULL, timeout=0.2) != 0


@pytest.mark.slow
@pytest.mark.skipif(devtest.IS_WINDOWS, reason="Windows cannot send SIGINT to one process")
def test_shell_kills_a_program_that_ignores_the_interrupt():
    code = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(60)"
    with pytest.raises(subprocess.TimeoutExpired):
        devtest.shell([sys.executable, "-S", "-c", code], timeout=2)


def test_a_wrapped_method_runs_and_records_its_arguments():
    def scale(self, x, *, by):
        return x * by

    wrapped, x = devtest.mock_wrapper(scale), torch.ones(1)
    assert wrapped(None, x, by=2) == 2 and devtest.get_function_arglist(scale) == ["self", "x"]
    assert devtest.get_tensors_from(*wrapped.mock.call_args) == {x}


@pytest.mark.parametrize("suffix", ["_cpu_float32", "_bool", ""])
def test_the_suffixes_of_a_generated_name_are_removed(suffix):
    assert devtest.remove_device_and_dtype_suffixes(f"test_cpu_add{suffix}") == "test_cpu_add"


def test_only_the_folder_of_built_extensions_is_removed(tmp_path, monkeypatch):
    root = tmp_path / "torch_extensions"
    (root / "built").mkdir(parents=True)
    monkeypatch.setattr("torch.utils.cpp_extension.get_default_build_root", lambda: str(root))
    devtest.remove_cpp_extensions_build_root()
    assert list(tmp_path.iterdir()) == []
