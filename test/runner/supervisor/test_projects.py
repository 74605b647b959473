"""``devtest run`` on whole projects: which rules apply, and what is imported how often."""

import json
import os
import queue
import re
import shlex
import subprocess
import sys
import textwrap
import threading

import pytest
from harness import devtest, python, slow

from devtest._base.settings import RunConfig
from devtest.runner.supervisor.discovery import discover

LIBRARY = """
import os

def log(word):
    with open("log", "a") as file:
        file.write(word + "\\n")

def double(x):
    if x is None:
        return None
    return 2 * x

log("import")
"""
CONFTEST = """
import pytest, library

def pytest_addoption(parser): parser.addoption("--factor", type=int, default=2)
def pytest_unconfigure(): library.log("unconfigure")

@pytest.fixture(scope="session")
def factor(request):
    library.log("fixture")
    return request.config.getoption("--factor")
"""
PLAIN = """
import library

def test_double(factor): assert library.double(3) == 3 * factor
"""
CASE = """
import unittest
import library

class T(unittest.TestCase):
    def test(self):
        self.assertFalse(hasattr(library, "touched"))
        library.touched = library.double(1)
"""


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def log_of(folder):
    return (folder / "log").read_text().split()


def outcomes(done):
    return {f"{e['file']}::{e['name']}": e["outcome"] for e in done.events.of("result")}


@pytest.fixture
def project(tmp_path):
    tests = {f"test_{n}.py": PLAIN for n in range(5)}
    return make(tmp_path, {"library.py": LIBRARY, "conftest.py": CONFTEST, **tests})


@pytest.fixture
def unittest_project(tmp_path):
    return make(tmp_path, {"library.py": LIBRARY, **{f"test_{n}.py": CASE for n in range(4)}})


@pytest.mark.parametrize(
    ("name", "text", "uses_pytest"),
    [
        ("pytest.ini", "", True),
        ("pyproject.toml", "\ufeff[tool.pytest.ini_options]\r\n", True),
        ("pyproject.toml", "[tool.pytest]", True),
        ("pyproject.toml", '[project]\ndependencies = [\n"pytest",\n"pytest"]', False),
        ("tox.ini", "[testenv]\ndeps = pytest", False),
        ("tox.ini", "[tox]\n[pytest]", True),
        ("setup.cfg", "[tool:pytest]", True),
        ("tests/deep/conftest.py", "", True),
        ("other/conftest.py", "", False),
        ("tests/test_b.py", "async def test_b(): pass", True),
        ("tests/test_b.py", "class TestB:\n def test(self): pass", True),
        ("tests/test_b.py", "def test_b(x): pass\ntest_b(1)", False),
        ("tests/test_b.py", "class TestB:\n def test(s): pass\nclass C(TestB, Case): pass", False),
    ],
)
def test_which_rules_apply(tmp_path, monkeypatch, name, text, uses_pytest):
    monkeypatch.chdir(make(tmp_path, {"tests/test_a.py": CASE, name: text}))
    assert discover(["tests"], RunConfig()).uses_pytest == uses_pytest
    assert not discover(["tests"], RunConfig(runner="unittest")).uses_pytest
    assert discover(["tests"], RunConfig(markers="slow")).uses_pytest


def test_one_import_and_one_collection_serve_all_files_and_survive_crashes(project):
    crashes = "import os\ndef test_a(): os.abort()\ndef test_b(): pass"
    folder = "import os, tempfile\nF = tempfile.TemporaryDirectory()\n"
    uses = (
        "import shared, os, time\ndef test(): time.sleep(0.3); assert os.path.isdir(shared.F.name)"
    )
    make(project, {"test_crash.py": crashes, "shared.py": folder, "test_uses.py": uses})
    done = devtest(project, "run", "-j", 2, "-v")
    assert "Following pytest's rules, since there is conftest.py." in done.stderr
    failed = {name for name, outcome in outcomes(done).items() if outcome != "passed"}
    assert failed == {"test_crash.py::test_a"} and len(outcomes(done)) == 8
    log = log_of(project)
    assert log.count("import") == log.count("unconfigure") == 1 and log[-1] == "unconfigure"
    assert 1 <= log.count("fixture") <= 3


@pytest.mark.slow
def test_the_packages_of_a_layered_environment_are_not_the_projects(project):
    plugin = "def pytest_sessionstart(): ...\ndef pytest_sessionfinish(): ...\n"
    make(project, {".other/site-packages/layered.py": plugin})
    paths = os.pathsep.join([str(project / ".other/site-packages"), os.getenv("PYTHONPATH", "")])
    done = devtest(project, "run", "-j", 2, "-v", "--", "-p", "layered", PYTHONPATH=paths)
    assert done.returncode == 0 and "Each worker collects" not in done.stderr, done.stderr


def test_a_crash_in_one_import_costs_only_that_file(project):
    make(project, {"test_2.py": "import os\nos.abort()", "test_1.py": "import absent"})
    done = devtest(project, "run", "-j", 2)
    assert sorted(done.events.problems) == [("test_1.py", "import"), ("test_2.py", "import")]
    assert list(outcomes(done).values()) == ["passed"] * 3


THREAD = "import threading\nEND = threading.Timer(60, bool); END.daemon = True; END.start()\n"


@pytest.mark.parametrize(
    ("source", "check", "reason", "options"),
    [
        (THREAD, "END.is_alive()", "a thread has been started", ()),
        slow("FILE = open(__file__)\n", "FILE.read()", "test_0.py is open", ()),
        slow(
            "import torch\nX = torch.ones(2, device='cuda')\n",
            "(X + X).sum() == 4",
            "cuda has been initialized",
            ("--simulate", "cuda"),
        ),
    ],
)
def test_a_process_is_not_forked_with_state_that_a_fork_lacks(
    project, source, check, reason, options
):
    test = f"def test(): import time; time.sleep(1); assert {check}\n"
    make(project, {f"test_{n}.py": source + test for n in range(2)})
    done = devtest(project, "run", "-j", 2, "-v", *options)
    assert done.returncode == 0 and reason in done.stderr, done.stderr
    assert log_of(project).count("import") == 2


def test_pytests_configuration_and_options_decide(project):
    ini = (
        "[pytest]\ntestpaths = checks\npython_files = check_*\nfilterwarnings = error\nmarkers = a"
    )
    checks = """
        import pytest, warnings
        def test_warns(): warnings.warn("old")
        @pytest.mark.a
        def test_marked(): pass
        def test_deselected(): pass
        @pytest.mark.parametrize("x", [1])
        def test_factor(factor, x): assert factor == 2
    """
    make(project, {"pytest.ini": ini, "checks/check_a.py": checks, "checks/check_b.py": "1 / 0"})
    options = ["-m", "not a", "--ignore", "checks/check_b.py"]
    options += ["--deselect", "checks/check_a.py::test_des"]
    done = devtest(project, "run", *options, "--", "--factor", 3)
    assert done.events.outcomes == {"test_warns": "error", "test_factor[1]": "failed"}
    assert not done.events.problems
    rerun = shlex.split(done.events.text("test_factor[1]").partition("Rerun: devtest ")[2])
    assert devtest(project, *rerun).events.outcomes == {"test_factor[1]": "failed"}


@pytest.mark.slow
def test_shards_and_reruns_have_the_files_that_pytest_finds(project):
    make(project, {"pytest.ini": "[pytest]\npython_files = check_*"})
    make(project, {"check_a.py": PLAIN, "check_b.py": "def test(): assert 0"})
    shards = [outcomes(devtest(project, "run", "--shard", f"{n}/2")) for n in (1, 2)]
    assert sorted([*shards[0], *shards[1]]) == ["check_a.py::test_double", "check_b.py::test"]
    assert outcomes(devtest(project, "run", "--lf")) == {"check_b.py::test": "failed"}


@pytest.mark.parametrize(
    ("options", "ran"), [(["-x"], 1), slow(["--", "--maxfail=2"], 2), slow(["--", "-k", "_3"], 1)]
)
def test_a_run_stops_where_pytest_would(project, options, ran):
    make(project, {"pytest.ini": "[pytest]\naddopts = --factor 5"})
    done = devtest(project, "run", "-j", 1, *options)
    assert list(outcomes(done).values()).count("failed") == ran


@pytest.mark.parametrize("start", ["", slow("def pytest_sessionstart(): pass\n")])
def test_a_failure_at_the_end_of_the_session_counts(project, start):
    hook = (
        "def pytest_sessionfinish(session):\n if hasattr(library, 'leak'): session.exitstatus = 1"
    )
    leaks = "import library\ndef test(): library.leak = 1"
    make(project, {"conftest.py": CONFTEST + start + hook, "test_leak.py": leaks})
    done = devtest(project, "run", "-j", 2)
    assert done.returncode == 1 and "pytest ended with status 1" in done.stderr


OK = "def test(): pass"
FAILS = "def test(): assert 0"
LOOP = """
import pytest
ran = []
def pytest_runtest_call(item): ran.append(item)
@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result = yield
    session.testsfailed += bool(ran)
    return result
"""
LOCK = "import fcntl\nF = open('lock', 'a')\nfcntl.flock(F, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
PAIRED = "import os\ndef pytest_sessionstart(): os.mkdir(str(os.getpid()))\n"
PAIRED += "def pytest_sessionfinish(): os.rmdir(str(os.getpid()))"
POOL = "import concurrent.futures as f\nP = f.ThreadPoolExecutor(1)\nP.submit(int).result()"
TEARDOWN = "def pytest_runtest_teardown(item, nextitem): "
PROJECTS = {
    "coverage beside a skip": {
        "pytest.ini": "addopts = --cov=m --cov-fail-under=100",
        "m.py": "def f():\n return 1",
        "test_a.py": "import m\n" + OK,
        "test_b.py": "import pytest\npytest.importorskip('absent')",
    },
    "chdir": {
        "test_a.py": "import os\nos.chdir('..')\n" + OK,
        "test_b.py": FAILS,
        "": "--shard=1/1",
    },
    "unraisable": {
        "pytest.ini": "filterwarnings = error",
        "test_a.py": "def test(): x = [open(__file__)]; x.append(x)",
    },
    "loop wrapper": {"conftest.py": LOOP},
    "shouldfail": {"conftest.py": TEARDOWN + "item.session.shouldfail = 'budget'"},
    "testsfailed": {"test_a.py": "def test(request): request.session.testsfailed += 1"},
    "last item": {"conftest.py": TEARDOWN + "assert nextitem"},
    "next item": {"conftest.py": TEARDOWN + "nextitem and nextitem.originalname", "test_b.py": OK},
    "name within a folder": {
        "pytest.ini": "python_files = check_*",
        "check_a.py": FAILS + "\ndef test_fine(): pass",
        "": ". check_a.py::test_fine",
    },
    "plugin with a thread": {
        "pytest.ini": "addopts = -p pool",
        "pool.py": POOL,
        "test_a.py": "import pool\ndef test(): pool.P.submit(int).result(5)",
    },
    "plugin with paired hooks": {"conftest.py": "pytest_plugins = 'own'", "own.py": PAIRED},
    "finish alone": {
        "conftest.py": "ran = []\ndef pytest_runtest_call(): ran.append(1)\n"
        "def pytest_sessionfinish(session): session.exitstatus = not ran"
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTS)
def test_the_status_is_pytests(tmp_path, name):
    files = {"test_a.py": OK, **PROJECTS[name]}
    words = files.pop("", "").split()
    make(tmp_path, {**files, "pytest.ini": f"[pytest]\n{files.get('pytest.ini', '')}"})
    expected = python(tmp_path, "-m", "pytest", *(each for each in words if each[0] != "-"))
    done = devtest(tmp_path, "run", "-j", 2, *words)
    assert done.returncode == expected.returncode and "KeyError" not in done.stderr, done.stderr


@pytest.mark.slow
def test_an_import_that_fails_only_in_a_later_worker_is_shown(project):
    slow_test = "import time\ndef test(): time.sleep(2)"
    make(project, {"test_0.py": THREAD + slow_test, "test_4.py": LOCK + OK})
    done = devtest(project, "run", "-j", 2)
    assert list(done.events.problems) == [("test_4.py", "import")], done.stderr
    assert "BlockingIOError" in done.stderr


@pytest.mark.slow
def test_a_crash_in_a_conftest_costs_only_its_folder(project):
    make(project, {"z/conftest.py": "import os\nos.abort()", "z/test_z.py": OK})
    done = devtest(project, "run", "-j", 2)
    assert list(done.events.problems) == [("z", "import")] and len(outcomes(done)) == 5


def test_an_unknown_option_says_where_it_belongs(project):
    assert "after --" in devtest(project, "run", "--factor=3").stderr
    done = devtest(project, "run", "--", "--fator=3")
    assert "devtest list" in devtest(project, "run", "--", "--co").stderr
    assert done.returncode == 2 and "unrecognized arguments: --fator=3" in done.stderr


def test_unittest_files_share_imports_and_nothing_else(unittest_project):
    sets_first = "import os\nos.environ['X'] = '1'\nimport library\n" + CASE
    helper = "import pytest\ndef need(): pytest.skip('no onnx')"
    skips = CASE + "        import helper; helper.need()\n    def test_other(self): pass"
    make(unittest_project, {"test_own.py": sets_first, "helper.py": helper, "test_skip.py": skips})
    options = "--ignore", "test_0.py", "--deselect", "test_skip.py::T::test_other"
    done = devtest(unittest_project, "run", "-j", 2, "-v", *options)
    assert (
        "Following unittest's rules" in done.stderr and log_of(unittest_project) == ["import"] * 2
    )
    assert sorted(outcomes(done).values()) == ["passed"] * 4 + ["skipped"], done.stderr


IMPORTS_LAZILY = """
import library, sys, torch, unittest
class T(unittest.TestCase):
    def test(self):
        if "torch.fx.experimental.symbolic_shapes" not in sys.modules:
            library.log(__name__)
        torch.broadcast_shapes((1,), (2,))
"""


@pytest.mark.slow
def test_what_torch_imports_on_first_use_is_shared_once_files_need_it(tmp_path):
    files = {f"test_{n}.py": IMPORTS_LAZILY for n in range(6)}
    make(tmp_path, files | {"library.py": LIBRARY, "test_last.py": f"{IMPORTS_LAZILY}# os.environ"})
    for repeats in (2, 1):  # In the second run, the history says what they need.
        (tmp_path / "log").unlink(missing_ok=True)
        assert devtest(tmp_path, "run", "-j", 1).returncode == 0
        log = log_of(tmp_path)
        assert log.count("import") == 1 and "test_last" in log and len(log) == 1 + repeats


@pytest.mark.slow
def test_a_shared_import_that_fails_is_reported_by_each_file(unittest_project):
    make(unittest_project, {"library.py": "import os\nos.abort()"})
    assert len(devtest(unittest_project, "run", "-j", 2).events.problems) == 4


# Coverage and the debugger


def missing_lines(folder):
    python(folder, "-m", "coverage", "json", "-q")
    return json.loads((folder / "coverage.json").read_text())["files"]["library.py"][
        "missing_lines"
    ]


UNCOVERED = LIBRARY.splitlines().index("        return None") + 1


@pytest.mark.parametrize("kind", ["unittest_project", slow("project")])
def test_coverage_run_measures_the_workers(request, kind):
    folder = request.getfixturevalue(kind)
    done = python(folder, "-m", "coverage", "run", "--source=.", "-m", "devtest", "run", "-j", 2)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert missing_lines(folder) == [UNCOVERED]


@pytest.mark.parametrize(("jobs", "source"), [(2, ""), slow(1, ""), slow(1, THREAD)])
def test_pytest_cov_reports_the_sum_of_all_workers(project, jobs, source):
    make(project, {"test_none.py": f"{source}import library\ndef test(): library.double(None)"})
    options = "-j", jobs, "--cov", "library", "--cov-fail-under=100"
    done = devtest(project, "run", *options)
    assert done.returncode == 0 and re.search(r"library.py +\d+ +0 +100%", done.stderr), done.stderr
    assert not list(project.glob(".coverage.*"))
    if source:
        done = devtest(project, "run", *options, "-k", "double")
        assert done.returncode == 1 and missing_lines(project) == [UNCOVERED]


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["unittest", "pytest"])
@pytest.mark.parametrize(
    ("statement", "options"), [("breakpoint()", ["-j", "2"]), slow("assert 0", ["--pdb"])]
)
def test_the_debugger_uses_the_terminal(tmp_path, runner, statement, options):
    body = f"x = 21\n  {statement}\n  pass"
    make(
        tmp_path,
        {"test_it.py": f"import unittest\nclass T(unittest.TestCase):\n def test(s):\n  {body}"},
    )
    command = [sys.executable, "-m", "devtest", "run", "--runner", runner, *options]
    done = subprocess.run(
        command, cwd=tmp_path, input="x * 2\nc\n", capture_output=True, text=True, timeout=120
    )
    assert "(Pdb) 42\n" in done.stderr and done.returncode == ("--pdb" in options), done.stderr


# Watching


@pytest.mark.parametrize("kind", ["project", slow("unittest_project")])
def test_watch_imports_a_module_again_only_after_it_has_changed(request, kind):
    folder, lines = request.getfixturevalue(kind), queue.Queue()
    command = [sys.executable, "-m", "devtest", "watch", "-j", "2"]
    watch = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    threading.Thread(target=lambda: [*map(lines.put, watch.stderr)], daemon=True).start()

    def next_run(name=None, old="", new=""):
        if name:
            (folder / "log").write_text("")
            (folder / "new").write_text((folder / name).read_text().replace(old, new))
            os.replace(folder / "new", folder / name)
        text = ""
        while "Watching for changes" not in text:
            text += lines.get(timeout=60)
        return text

    try:
        assert "\nOK" in next_run()
        assert "FAILED" in next_run("test_1.py", "library.double", "library.absent")
        assert "import" not in log_of(folder)
        assert "\nOK" in next_run("library.py", 'log("import")', 'log("import"); absent = double')
        assert log_of(folder).count("import") == 1
    finally:
        watch.terminate()
        watch.wait()
