"""A run that something ends early never has status 0."""

import platform

import pytest
from harness import python, write

SOURCE = """
import atexit, ctypes, os, sys
{top}
class T(TestCase):
    def test_a(self): self.fail()
    def test_b(self): {body}
"""
on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")


@pytest.mark.parametrize("command", ["test_it.py", "-m pytest"])
@pytest.mark.parametrize(
    ("top", "body", "text"),
    [
        ("", "os._exit(256)", "os._exit(256) ended the run"),
        pytest.param("", "ctypes.CDLL(None).exit(0)", "C's exit ended the run", marks=on_glibc),
        ("atexit.register(lambda: os._exit(0)); atexit.register(os._exit, 0)", "pass", "FAILED"),
    ],
)
def test_an_exit_after_a_failure(tmp_path, command, top, body, text):
    write(tmp_path, SOURCE.format(top=top, body=body))
    done = python(tmp_path, *command.split())
    assert done.returncode != 0 and text in done.stdout + done.stderr


def test_a_forked_child_exits_as_it_likes(tmp_path):
    source = """
        import ctypes, os
        class T(TestCase):
            def test(self):
                for leave in (os._exit, ctypes.CDLL(None).exit):
                    if not (pid := os.fork()):
                        leave(0)
                    self.assertEqual(os.waitpid(pid, 0)[1], 0)
    """
    done = python(tmp_path, write(tmp_path, source))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("assert 0", 1)])
def test_a_conftest_may_skip_the_rest_of_the_exit(tmp_path, body, status):
    (tmp_path / "conftest.py").write_text("import os\ndef pytest_sessionfinish(): os._exit(0)")
    write(tmp_path, f"def test(): {body}")
    assert python(tmp_path, "-m", "pytest").returncode == status
