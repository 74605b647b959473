"""``devtest migrate --check``, with torch's framework as the side before the migration."""

import signal
import subprocess
import sys
import time

import pytest
from harness import on_torch_2_13

HEAD = """\
import sys, unittest
from T.common_utils import (
    IS_CI, TestCase, instantiate_parametrized_tests, parametrize, run_tests, slowTest,
)
from T.common_device_type import instantiate_device_type_tests, onlyCPU, onlyCUDA, skipCPUIf
MIGRATED = TestCase.__module__.startswith("devtest")
"""
ALIKE = """
def own(function):
    return __import__("functools").wraps(function)(lambda self, device: open("ran", "w"))
class A(TestCase):
    def setUp(self): open("ran", "w")
    @onlyCUDA
    def test_cuda(self, device): ...
    @own
    @skipCPUIf(True, "no")
    def test_under_a_wrapper(self, device): ...
    @slowTest
    def test_slow(self, device): ...
    @onlyCPU
    @parametrize("n", [1, 2])
    def test_runs(self, device, n): open("ran", "w")
instantiate_device_type_tests(A, globals(), only_for="cpu")
"""
CHANGING = """
class A(TestCase):
    @parametrize("n", ["new" if MIGRATED else "old", "same"])
    def test_a(self, device, n): ...
    @skipCPUIf(MIGRATED, "after")
    def test_b(self, device): ...
    @skipCPUIf(not MIGRATED, "before")
    def test_c(self, device): ...
instantiate_device_type_tests(A, globals(), only_for="cpu")
"""
CHANGES = [
    "ACPU.test_a_n_new_cpu appears",
    "ACPU.test_a_n_old_cpu vanishes",
    "ACPU.test_b_cpu is now skipped: after",
    "ACPU.test_c_cpu now runs, but was skipped: before",
]
UNCOLLECTED = "not checked: it cannot be collected as it is: "
LIGHT = """\
import os, time, unittest
def never_called():
    from T.common_utils import TestCase
MIGRATED = "devtest" in never_called.__code__.co_names
class A(unittest.TestCase):
    def test_a(self): ...
"""
"""A file that changes, and yet does not take the time to import torch's framework."""


def snapshot(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}


def lines_of(done, name):
    found = (line.partition(": ") for line in done.report.splitlines())
    return [text for file, _, text in found if file == name]


@on_torch_2_13
def test_it_reports_what_changes_and_what_it_cannot_check(tmp_path, project, command):
    project(
        test_alike=HEAD + ALIKE,
        test_changing=HEAD + CHANGING,
        helper=LIGHT,
        test_importer="from helper import *\nif MIGRATED: del A\nclass B(unittest.TestCase): ...",
        test_unrelated="raise SystemExit",
        test_breaks=LIGHT + "assert not MIGRATED, 'why'",
        test_missing=LIGHT + "import no_such_package",
        test_crashes=LIGHT + "os._exit(7)",
        test_empty=LIGHT + "del A",
        test_skipped=LIGHT + "raise unittest.SkipTest('all')",
        test_script=LIGHT + "unittest.main()",
    )
    before = snapshot(tmp_path)
    done = command("--check", ".")
    assert (done.status, snapshot(tmp_path)) == (1, before)
    expected = {
        "alike": [],
        "changing": CHANGES,
        "importer": ["A.test_a vanishes"],
        "unrelated": [],
        "breaks": ["it no longer loads: AssertionError: why"],
        "missing": [f"{UNCOLLECTED}ModuleNotFoundError: No module named 'no_such_package'"],
        "crashes": [f"{UNCOLLECTED}its process exited with 7"],
        "empty": ["not checked: it has no test on this machine"],
        "skipped": ["not checked: the whole file is skipped: all"],
        "script": [],
    }
    assert {name: lines_of(done, f"test_{name}.py") for name in expected} == expected
    assert done.report.endswith(
        "Files checked: 6. Tests compared: 14. Differences: 6. Files not checked: 4.\n"
    )


@on_torch_2_13
@pytest.mark.slow
def test_a_pytest_project_is_collected_by_pytest(project, command):
    project(
        conftest="import builtins\nbuiltins.FROM_CONFTEST = [1, 2]",
        test_alike=HEAD + ALIKE,
        test_changing=HEAD + CHANGING,
        test_functions=LIGHT + "import pytest\n@pytest.mark.parametrize('n', FROM_CONFTEST)\n"
        "@pytest.mark.skipif(MIGRATED, reason='now')\ndef test_f(n): ...",
        test_missing=LIGHT + "import no_such_package",
    )
    done = command("--check", "-j", 2, ".")
    assert lines_of(done, "test_alike.py") == []
    assert lines_of(done, "test_changing.py") == CHANGES
    assert lines_of(done, "test_functions.py") == [f"test_f[{n}] is now skipped: now" for n in "12"]
    assert lines_of(done, "test_missing.py")[0].endswith("No module named 'no_such_package'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("", 0, "Tests compared: 1. Differences: 0. Files not checked: 0."),
        ("time.sleep(600)", 3, "its process did not finish in 5 seconds"),
    ],
)
def test_only_a_complete_check_passes(project, command, line, status, text):
    project(test_it=LIGHT + line)
    done = command("--check", "--timeout", 5, ".")
    assert done.status == status and text in done.report


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_an_interruption_changes_no_file(tmp_path, project):
    (path,) = project(test_it=LIGHT + "if MIGRATED: open('started', 'w'), time.sleep(600)")
    before = path.read_bytes()
    words = [sys.executable, "-m", "devtest", "migrate", "--check", "."]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "The check was interrupted. No file has changed.\n"
    assert (process.returncode, path.read_bytes()) == (130, before)


def test_its_options_are_refused_without_it(project, command):
    (path,) = project(test_it=LIGHT)
    done = command("--timeout", 5, ".")
    assert done.status == 2 and "only --check" in done.err
    assert "devtest import" not in path.read_text()
