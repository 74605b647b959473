import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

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
    bare = "class TestBare:\n def test(self): assert 0\nTestBare.marker = 1"
    write(tmp_path, bare, "test_a.py")
    write(tmp_path, "class T(unittest.TestCase):\n def run(self, r): pass\n def test(s): pass")
    done = devtest(tmp_path, "run")
    assert done.events.outcomes == {"TestBare.test": "failed", "T.test": "error"}
    assert "reported no outcome" in done.events.text("T.test")


CASE = "class Fine(TestCase):\n def test(self): pass\n"
LOADER = "def load_tests(loader, tests, pattern): return tests\n"
UNUSUAL = {
    "test_fixture.py": CASE + "def test_fixture(tmp_path): assert 0",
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
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\npython_classes = Test *Tests\nfaulthandler_timeout = 99\naddopts = t"
    )
    done = devtest(tmp_path, "run", PYTHONSAFEPATH="1")
    assert done.events.outcomes == {
        **dict.fromkeys(["Fine.test", "test_both"], "passed"),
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
    assert not problems


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_only_what_a_build_made_is_left_out(tmp_path, runner):
    searched = ["test/dist", "test/build/more", "dist", "ops/dist/nccl"]
    for folder in (*searched, "build/lib/test", "ops/build/test", "test/sub/build"):
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder, CASE)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --import-mode=importlib")
    for name in ("setup.py", "test/CMakeLists.txt", "ops/CMakeLists.txt"):
        (tmp_path / name).touch()
    (tmp_path / "test/sub/build/CMakeCache.txt").touch()
    results = devtest(tmp_path, "run", "--runner", runner).events.of("result")
    files = {event["file"] for event in results}
    assert files == {f"{folder}/test_it.py" for folder in searched}


@pytest.mark.slow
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


# devtest check

OPERATORS = """
import os
import numpy as np, torch
from devtest import OpInfo, SampleInput, make_tensor

def samples(op, device, dtype, requires_grad):
    yield SampleInput(make_tensor(5, device=device, dtype=dtype, requires_grad=requires_grad))

def entry(name, op, *dtypes):
    return OpInfo(name, np.negative, op=op, dtypes=dtypes, sample_inputs_func=samples)

OPS = [
    entry("right", torch.neg, torch.float32, torch.int8),
    entry("wrong", lambda x: x if x.dtype is torch.int8 else -x, torch.float32, torch.int8),
    entry("deadly", lambda x: os.abort(), torch.float32),
]
NUMBER = 3
"""
TABLE = """\
cpu     i8    f32
------  ----  ----
deadly  .     FAIL
right   ok    ok
wrong   FAIL  ok
------  ----  ----
cpu     i8    f32
ok      1     2
FAIL    1     1
"""


def test_a_users_operators_end_in_a_table_and_a_failure_reruns(tmp_path):
    (tmp_path / "mine.py").write_text(OPERATORS)
    done = devtest(tmp_path, "check", "mine:OPS", "TestOps.test_samples", "--device", "cpu")
    assert done.returncode == 1 and TABLE in done.stdout
    rerun = re.search(
        "Rerun: devtest (.*)", done.events.text("TestOpsCPU.test_samples_wrong_cpu_int8")
    )
    again = devtest(tmp_path, *shlex.split(rerun[1]))
    assert list(again.events.outcomes.values()) == ["failed"]


def test_the_database_on_sim(tmp_path):
    command = "check --device sim --op asinh --dtype float32 -k samples"
    done = devtest(tmp_path, *shlex.split(command))
    assert done.returncode == 0 and re.search(r"sim +f32\n.*\nasinh +ok\n", done.stdout)


@pytest.mark.parametrize(
    ("word", "complaint"),
    [
        ("mine:OPZ", "Did you mean 'OPS'?"),
        ("mine.py:NUMBER", "must be an OpInfo"),
        ("yours:OPS", "no module or file 'yours'"),
        ("add", "use --op"),
    ],
)
def test_a_bad_list_is_a_bad_option(tmp_path, word, complaint):
    (tmp_path / "mine.py").write_text(OPERATORS)
    done = devtest(tmp_path, "check", word)
    assert done.returncode == 2 and complaint in done.stderr


# devtest list

LISTED_SUITE = """\
print("noise")
class T(TestCase):
    @devtest.parametrize("shape", [(2, 3)], name_fn=lambda shape: "wide")
    @devtest.dtypes(torch.float16, torch.int8)
    def test_add(self, device, dtype, shape): raise SystemExit

    @devtest.onlyCUDA
    def test_gpu(self, device): pass

    @devtest.expectedFailureCPU
    def test_known(self, device): pass

    @devtest.dtypes
    def test_misused(self, device, dtype): pass

devtest.instantiate_device_type_tests(T, globals())

class Plain(TestCase):
    setUpClass = None
    @devtest.skipIf(True, "not today")
    def test_plain(self): pass
"""
LISTING = """\
test_it.py:7  T.test_add
    TCPU.test_add_wide_cpu_float16  device=cpu shape=(2, 3) dtype=float16
    TCPU.test_add_wide_cpu_int8     device=cpu shape=(2, 3) dtype=int8
test_it.py:11  T.test_gpu
    TCPU.test_gpu_cpu  device=cpu  [skipped: Only runs on cuda]
test_it.py:14  T.test_known
    TCPU.test_known_cpu  device=cpu  [expected failure]
test_it.py:17  T.test_misused
    TCPU.test_misused_cpu  device=cpu  [error: It has @dtypes without arguments. Write `@dtypes(...)`.]
test_it.py:24  Plain.test_plain  [skipped: not today]

6 tests, 2 skipped, 1 expected failure, 1 error
"""  # noqa: E501


def test_each_test_is_shown_under_its_template(tmp_path):
    write(tmp_path, LISTED_SUITE)
    done = devtest(tmp_path, "list")
    assert (done.returncode, done.stdout, done.stderr) == (0, LISTING, "")


def test_json_with_a_filter_and_a_broken_file(tmp_path):
    write(tmp_path, LISTED_SUITE)
    write(tmp_path, "import os\nos.abort()", "test_broken.py")
    done = devtest(tmp_path, "list", "--json", "-k", "add", "--dtype", "int8")
    [test] = map(json.loads, done.stdout.splitlines())
    assert (test["location"], test["parameters"]["dtype"]) == ("test_it.py:7", "int8")
    assert done.returncode == 1 and "import (test_broken.py)" in done.stderr


# devtest watch

WATCHED_SUITE = """
import pathlib, time
import kernel

class T(TestCase):
    def test_a(self):
        pathlib.Path("own.txt").write_text(str(time.time()))
        pathlib.Path("own.txt").read_text()
    def test_data(self): self.assertEqual(pathlib.Path("data.txt").read_text(), "good")
    def test_kernel(self):
        while kernel.VALUE == 9:
            pathlib.Path("stuck").touch()
            time.sleep(0.01)
        self.assertEqual(kernel.VALUE, 1)
"""


def test_each_save_reruns_fresh_code_with_failures_first(tmp_path):
    write(tmp_path, WATCHED_SUITE)
    kernel, data = tmp_path / "kernel.py", tmp_path / "data.txt"
    kernel.write_text("VALUE = 1")
    data.write_text("good")
    second = kernel.stat().st_mtime_ns // 10**9 * 10**9

    def save(text):
        """Keep the size and the second, which is all that Python checks bytecode by."""
        nonlocal second
        second += 1000
        (draft := tmp_path / "draft").write_text(text)
        os.utime(draft, ns=(second, second))
        draft.replace(kernel)

    def next_run():
        lines = iter(watch.stderr.readline, "")
        text = "".join(iter(lines.__next__, "Watching for changes. Ctrl-C ends it.\n"))
        return re.findall(r"^test_(\w+) .* \.\.\. (\w+)", text, re.MULTILINE), text

    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", "devtest", "watch", "-v", "-j", "1", "--timeout", "60"]
    command += ["--junit", "report.xml", "--timings", "timings.json"]
    watch = subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    )
    guard = threading.Timer(120, watch.kill)  # A missed save must fail the test, and not hang it.
    guard.start()
    try:
        assert next_run()[0] == [("a", "ok"), ("data", "ok"), ("kernel", "ok")]
        (tmp_path / "timings.json").write_text("{")
        save("VALUE = 3")
        assert "not a timings file" in next_run()[1]
        assert "<error" in (tmp_path / "report.xml").read_text()
        (tmp_path / "timings.json").unlink()
        save("VALUE = 2")
        outcomes, text = next_run()
        assert outcomes[-1] == ("kernel", "FAIL") and "Changed: kernel.py\n" in text
        save("VALUE = (")
        assert "SyntaxError" in next_run()[1]
        save("VALUE = 9")
        while not (tmp_path / "stuck").exists():
            assert watch.poll() is None
        save("VALUE = 1")
        assert "INTERRUPTED: test_kernel" in next_run()[1]
        assert next_run()[0] == [("kernel", "ok"), ("a", "ok"), ("data", "ok")]
        data.write_text("bad")
        assert ("data", "FAIL") in next_run()[0]
        write(tmp_path, "class N(TestCase):\n def test_new(self): pass", "test_a_new.py")
        outcomes = next_run()[0]
        assert outcomes[0] == ("data", "FAIL") and ("new", "ok") in outcomes
        watch.send_signal(signal.SIGINT)
        assert watch.communicate(timeout=60)[1] == "" and watch.returncode == 1
    finally:
        guard.cancel()
        watch.kill()
