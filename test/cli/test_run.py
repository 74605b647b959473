import json
import shlex

import pytest
from harness import devtest, write

SUITE = """
import os
from devtest import dtypes, op_db, ops

class T(TestCase):
    @dtypes(torch.float16, torch.int8)
    def test_add(self, device, dtype):
        print("adding", dtype)
        self.assertFalse(dtype is torch.int8 and os.path.exists("broken"))

    @ops([op for op in op_db if op.name == "asinh"], dtypes=[torch.float32])
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype): pass

devtest.instantiate_device_type_tests(T, globals())
"""
PLAIN = """
import doctest

def double(x):
    '''
    >>> double(2)
    4
    '''
    return 2 * x

class P(unittest.TestCase):
    def test_p(self): self.assertTrue(Wrapped.inside)

class Skipped(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise unittest.SkipTest("no library")
    def test_s(self): pass

class Wrapped(unittest.TestSuite):
    inside = False
    def run(self, result):
        Wrapped.inside = True
        return super().run(result)

def load_tests(loader, tests, pattern):
    return unittest.TestSuite([Wrapped([tests, P("test_p")]), doctest.DocTestSuite(__name__)])
"""
INT8 = "TCPU.test_add_cpu_int8"


@pytest.fixture
def project(tmp_path):
    write(tmp_path, SUITE)
    for folder in ("sub", ".hidden", "env"):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, PLAIN, "plain_test.py")
    (tmp_path / "env" / "pyvenv.cfg").touch()
    write(tmp_path, "raise unittest.SkipTest('no such library')", "test_skipped.py")
    write(tmp_path, "raise RuntimeError", "helper.py")
    return tmp_path


def test_a_folder_is_searched_and_the_events_say_what_ran(project):
    done = devtest(project, "run", ".", "test_it.py", "-v")
    assert done.returncode == 0 and done.stderr.endswith("\nOK (skipped=2)\n"), done.stderr
    assert done.stderr.isascii() and "\x1b" not in done.stderr
    assert "(test_it.TCPU.test_add_cpu_int8) ... ok\nadding torch.int8\n" in done.stderr
    assert sorted(done.events.outcomes) == [
        *("P.test_p", "P.test_p#2", "Skipped.test_s", "TCPU.test_add_cpu_float16", INT8),
        *("TCPU.test_op_asinh_cpu_float32", "double", "import"),
    ]
    first, result = done.events[0], done.events.results["TCPU.test_op_asinh_cpu_float32"]
    assert (first["event"], first["version"], first["seed"]) == ("began", 1, 1234)
    assert (result["device"], result["dtype"], result["op"]) == ("cpu", "float32", "asinh")
    assert done.events.results["Skipped.test_s"]["reason"] == "no library"


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("test_it.py::T::test_add sub --dtype half", 0, "Ran 1 test"),
        ("test_it.py sub --op asinh --sample 0", 0, "Ran 1 test"),
        ("test_it.py -k nothing", 5, "NO TESTS RAN"),
        ("test_it.py --sample 99", 5, "NO TESTS RAN (skipped=1)"),
        ("test_it.py::T.test_ad", 2, "Did you mean 'test_add'?"),
        ("--op asinh,asihn", 2, "Did you mean 'asinh'?"),
        ("--dtype flaot32", 2, "Did you mean 'float32'?"),
        ("test_ti.py", 2, "Did you mean 'test_it.py'?"),
        ("sub::P", 2, "is a folder"),
        ("env/pyvenv.cfg", 2, "not a Python file"),
        ("-j 0", 2, "a number from 1"),
        ("--timeout nan", 2, "a number of seconds"),
        ("--junit sub", 2, "Cannot write"),
    ],
)
def test_exit_status(project, arguments, status, text):
    done = devtest(project, "run", *shlex.split(arguments))
    assert done.returncode == status and text in done.stderr and "Traceback" not in done.stderr


def test_last_failed_runs_what_failed_until_it_passes(project):
    def names(*flags):
        return sorted(devtest(project, "run", *flags).events.outcomes)

    (project / "broken").touch()
    write(project, "raise RuntimeError", "test_late.py")
    assert len(names()) == 8
    write(project, "class L(TestCase):\n def test(self): pass", "test_late.py")
    (project / "broken").unlink()
    assert names("--last-failed") == ["L.test", INT8]
    for record in (project / ".devtest_cache").glob("*.json"):
        assert json.loads(record.read_text())["version"] == 1
    record.write_text("{")
    assert len(names("--last-failed")) == 9


def test_failfast_and_buffer(project):
    (project / "broken").touch()
    done = devtest(project, "run", "test_it.py", "-j", 1, "-f", "-b")
    assert list(done.events.outcomes.values()) == ["passed", "failed", "not_run"]
    assert "Captured output:\nadding torch.int8" in done.stderr
    assert "adding torch.float16" not in done.stderr
    assert done.stderr.endswith("FAILED (failures=1)\n")


def test_tests_that_unittest_would_miss_do_not_pass(tmp_path):
    write(tmp_path, "class TestBare:\n def test(self): assert 0", "test_a.py")
    write(tmp_path, "class T(unittest.TestCase):\n def run(self, r): pass\n def test(s): pass")
    done = devtest(tmp_path, "run")
    assert done.events.outcomes == {"TestBare.test": "failed", "T.test": "error"}
    assert "reported no outcome" in done.events.text("T.test")


CASE = "class Fine(TestCase):\n def test(self): pass\n"
LOADER = "def load_tests(loader, tests, pattern): return tests\n"
UNUSUAL = {
    "test_fixture.py": CASE + "def test_fixture(tmp_path): assert 0",
    "test_helper.py": "def test_one(x): pass\nclass H(TestCase):\n def test(self): test_one(1)",
    "test_base.py": CASE + "class TestKnowledgeBase:\n def test(self): assert 0",
    "test_script.py": "if __name__ == '__main__':\n class S(TestCase):\n  def test(self): 1 / 0\n"
    " devtest.run_tests()",
    "test_empty.py": "devtest.register_cpu_ci(1, 'a')\nclass Mixin:\n def test(self): pass",
    "test_both.py": LOADER + "def test_both(): pass",
    "test_unguarded.py": "import os, pytest\ndevtest.run_tests()",
    "test_cwd.py": "import pytest, mine\n@pytest.mark.skip\ndef test_cwd(): pass",
    "auto/test_auto.py": "class Auto(unittest.TestCase):\n def test(self): pass",
    "auto/test_ignored.py": "raise SystemExit",
    "dist/test_named.py": "class MyTests:\n def test(self): assert 0",
}
AUTOUSE = """
import pytest
collect_ignore = ["test_ignored.py"]
@pytest.fixture(autouse=True)
def check(): raise OSError
"""


def test_no_layout_hides_a_test(tmp_path):
    for name, source in UNUSUAL.items():
        (path := tmp_path / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        write(path.parent, source, path.name)
    (tmp_path / "mine.py").touch()
    (tmp_path / "t/auto/conftest.py").write_text(AUTOUSE)
    (tmp_path / "t/dist/pytest.ini").write_text(
        "[pytest]\npython_classes = *Tests\nfaulthandler_timeout = 99\naddopts = --strict-config t"
    )
    done = devtest(tmp_path, "run", PYTHONSAFEPATH="1")
    assert done.events.outcomes == {
        **dict.fromkeys(["Fine.test", "H.test", "test_both"], "passed"),
        **dict.fromkeys(["test_fixture", "TestKnowledgeBase.test", "MyTests.test"], "failed"),
        **dict.fromkeys(["S.test", "Auto.test"], "error"),
        "test_cwd": "skipped",
    }
    problems = {
        file: event["incident"]["text"] for (file, _), event in done.events.problems.items()
    }
    assert "no test was found" in problems.pop("t/test_empty.py")
    assert "ignores its load_tests" in problems.pop("t/test_both.py")
    assert "Call run_tests under" in problems.pop("t/test_unguarded.py")
    assert not problems and "test_ignored.py is left out" in done.stderr


def test_only_what_a_build_made_is_left_out(tmp_path):
    searched = ["test/dist", "test/build/more", "dist", "ops/dist/nccl"]
    for folder in (*searched, "build/lib/test", "ops/build/test", "test/sub/build"):
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder, "import pytest\n" + CASE)
    for name in ("setup.py", "test/CMakeLists.txt", "ops/CMakeLists.txt"):
        (tmp_path / name).touch()
    (tmp_path / "test/sub/build/CMakeCache.txt").touch()
    files = {event["file"] for event in devtest(tmp_path, "run").events.of("result")}
    assert files == {f"{folder}/test_it.py" for folder in searched}


@pytest.mark.parametrize("top", ["", "import pytest"])
def test_a_rerun_line_with_colons_in_the_name_runs(tmp_path, top):
    source = f"""
        {top}
        @devtest.instantiate_parametrized_tests
        class T(TestCase):
            @devtest.parametrize("op", ["aten::add", "aten::mul"])
            def test(self, op): self.assertIn("mul", op)
    """
    write(tmp_path, source)
    text = devtest(tmp_path, "run").events.text("T.test_op_aten::add")
    words = shlex.split(text.rpartition("Rerun: ")[2])
    assert devtest(tmp_path, *words[1:]).events.outcomes == {"T.test_op_aten::add": "failed"}
