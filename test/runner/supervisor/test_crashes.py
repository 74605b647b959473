"""Whatever happens to a worker, its test is named and the others run."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from harness import Events, devtest, python, write

DEATHS = """
import ctypes, os, signal, subprocess, sys, time

class Fragile(devtest.DeviceType):
    name = "fragile"
    poisoned = False

    def synchronize(self):
        if self.poisoned:
            raise RuntimeError("device-side assert triggered")

fragile = Fragile()
devtest.register_device_type(fragile)

def spin():
    ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.

def hang():
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    open("child.pid", "w").write(str(child.pid))
    time.sleep(1000)

def deaf():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)

def polite():
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pause()

def starve():
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)

def interrupt():
    raise KeyboardInterrupt

WAYS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(0),
    "c_exit": lambda: ctypes.CDLL(None).exit(0),
    "poison": lambda: setattr(fragile, "poisoned", True),
    **{way.__name__: way for way in (spin, hang, deaf, polite, starve, interrupt)},
}

@devtest.instantiate_parametrized_tests
class T(TestCase):
    @devtest.parametrize("way", WAYS)
    @devtest.parametrize("dies", [True, False])
    def test(self, way, dies):
        fragile.synchronize()
        print("from Python", end="")
        ctypes.CDLL(None).printf(b" and from C")
        if dies:
            WAYS[way]()

class Plain(unittest.TestCase):
    def test_a(self): fragile.poisoned = True
    def test_b(self): fragile.synchronize()
    def test_c_forks_and_both_return(self):
        if pid := os.fork():
            self.assertEqual(os.waitpid(pid, 0)[1], 0)
    def test_d_forks_and_the_child_fails(self):
        self.assertTrue(pid := os.fork(), "in the child")
        self.assertEqual(os.waitpid(pid, 0)[1], 0)

class SetUpDies(TestCase):
    @classmethod
    def setUpClass(cls): os.abort()
    def test_a(self): pass
    def test_b(self): pass

class SetUpPoisons(TestCase):
    @classmethod
    def setUpClass(cls):
        open("poisonings", "a").write("x")
        fragile.poisoned = True
    def test_a(self): pass
    test_b = test_c = test_d = test_e = test_f = test_g = test_h = test_a

class TearDownDies(TestCase):
    @classmethod
    def tearDownClass(cls): os._exit(0)
    def test_a(self): pass

class TearDownPoisons(TestCase):
    @classmethod
    def tearDownClass(cls): fragile.poisoned = True
    def test_c(self): pass

class Z(TestCase):
    def test_last(self): fragile.synchronize()
"""
PASSING = "class {}(unittest.TestCase):\n    def test(self): pass\n"
OUTSIDE_TESTS = {
    "test_import_dies.py": "import os\nprint('loading')\nos.abort()",
    "test_import_exits.py": "raise SystemExit(0)",
    "test_import_hangs.py": "import time\ntime.sleep(1000)",
    "test_import_raises.py": "import nothing_of_this_name",
    "test_exit_dies.py": "import atexit, os\natexit.register(os.abort)\n" + PASSING.format("A"),
    "test_exit_hangs.py": "import threading, time\n"
    "threading.Thread(target=lambda: time.sleep(1000)).start()\n" + PASSING.format("B"),
    "test_module_dies.py": "import os\ndef setUpModule(): os.abort()\n" + PASSING.format("C"),
}


@pytest.fixture(scope="module")
def crash_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deaths")
    write(folder, DEATHS)
    for name, source in OUTSIDE_TESTS.items():
        write(folder, source, name)
    done = devtest(folder, "run", "-j", 6, "--timeout", 5)
    done.folder = folder
    return done


def test_a_crash_is_attributed_to_its_test_and_the_rest_run(crash_run):
    assert crash_run.returncode == 1
    for way, cause, frame in [
        ("segfault", "killed by SIGSEGV", "in string_at"),
        ("abort", "killed by SIGABRT", "in test"),
        ("exit", "exited with 0", "in <lambda>"),
        ("c_exit", "exited with 0", ""),
        ("starve", "when memory runs out", "in starve"),
        ("spin", "timed out after 5 s", "in spin"),
        ("hang", "timed out after 5 s", "in hang"),
        ("deaf", "timed out after 5 s", "in deaf"),
        ("polite", "timed out after 5 s", "in polite"),
        ("interrupt", "exited with 1", ""),
        ("poison", "left fragile unusable", ""),
    ]:
        name = f"T.test_way_{way}_dies_True"
        text = crash_run.events.text(name)
        assert crash_run.events.outcomes[name] == "error"
        assert cause in text and frame in text and text in crash_run.stderr
        assert f"Rerun: devtest run test_it.py::{name}" in text
        assert crash_run.events.results[name]["output"].startswith("from Python and from C")
        assert crash_run.events.outcomes[f"T.test_way_{way}_dies_False"] == "passed"

    assert has_ended(int((crash_run.folder / "child.pid").read_text()))

    outcomes = {k: v for k, v in crash_run.events.outcomes.items() if not k.startswith("T.")}
    assert {name for name in outcomes if outcomes[name] != "passed"} == {
        *("Plain.test_a", "SetUpDies.test_a", "SetUpDies.test_b", "C.test"),
        "Plain.test_d_forks_and_the_child_fails",
        *(f"SetUpPoisons.test_{letter}" for letter in "abcdefgh"),
    }
    forked = crash_run.events.results["Plain.test_d_forks_and_the_child_fails"]
    assert "in the child" in forked["output"]
    assert len((crash_run.folder / "poisonings").read_text()) <= 6  # Not once for each test.
    problems = {key: e["incident"]["text"] for key, e in crash_run.events.problems.items()}
    for key, text in {
        ("test_it.py", "SetUpDies.setUpClass"): "in setUpClass\nCrash",
        ("test_it.py", "SetUpPoisons.setUpClass"): "left fragile unusable",
        ("test_it.py", "TearDownDies.tearDownClass"): "exited with 0",
        ("test_it.py", "TearDownPoisons.tearDownClass"): "left fragile unusable",
        ("test_import_dies.py", "import"): "in <module>\nCrash",
        ("test_import_exits.py", "import"): "SystemExit: 0",
        ("test_import_hangs.py", "import"): "in <module>\nTimeout",
        ("test_import_raises.py", "import"): "ModuleNotFoundError",
        ("test_exit_dies.py", "exit"): "SIGABRT",
        ("test_exit_hangs.py", "exit"): "in <lambda>\nTimeout",
        ("test_module_dies.py", "setUpModule"): "in setUpModule\nCrash",
    }.items():
        found = problems.pop(key)
        assert text in found and "importlib" not in found
    assert not problems
    assert crash_run.events.problems["test_import_dies.py", "import"]["output"] == "loading\n"


def has_ended(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def start(folder, *arguments):
    command = [sys.executable, "-m", "devtest", "run", "--events", "events.jsonl", *arguments]
    return subprocess.Popen(
        command, cwd=folder, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


LOGGED = """
import os, time

def log(word):
    with open("log", "a") as file:
        file.write(f"{{word}}\\n")

def make(number):
    def test(self):
        log(self.id())
        time.sleep(number % 7 / 2000)
    return test

for c in range(4):
    members = {{f"test_{{n}}": make(n) for n in range(60)}}
    members["setUpClass"] = members["tearDownClass"] = classmethod(lambda cls: time.sleep(0.002))
    globals()[f"T{file}{{c}}"] = type(f"T{file}{{c}}", (TestCase,), members)
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_workers_killed_at_random_moments_lose_and_repeat_nothing(tmp_path, seed):
    for file in "abc":
        write(tmp_path, LOGGED.format(file=file), f"test_{file}.py")
    chance, run = random.Random(seed), start(tmp_path, "-j", "3", "-q")
    kills, supervisor = 0, psutil.Process(run.pid)
    while run.poll() is None and kills < 25:
        time.sleep(chance.uniform(0, 0.06))
        try:
            workers = [worker for server in supervisor.children() for worker in server.children()]
            if workers and (tmp_path / "log").exists():
                chance.choice(workers).send_signal(chance.choice([signal.SIGKILL, signal.SIGSEGV]))
                kills += 1
        except psutil.NoSuchProcess:
            pass
    assert "Traceback" not in run.communicate(timeout=120)[1]

    events = Events(tmp_path / "events.jsonl")  # It checks that each has exactly one result.
    assert events[-1]["status"] == run.returncode == 1
    started = [line.split(".", 1)[1] for line in (tmp_path / "log").read_text().split()]
    assert len(started) == len(set(started))
    passed = {name for name, outcome in events.outcomes.items() if outcome == "passed"}
    blamed = {name for name, outcome in events.outcomes.items() if outcome == "error"}
    assert passed <= set(started) <= passed | blamed
    assert 0 < len(blamed) + len(events.problems) <= kills
    assert all("Crash" in events.text(name) for name in blamed)
    unborn = {file for file, name in events.problems if name in ("import", "start")}
    assert len(events.outcomes) >= 240 * (3 - len(unborn))


STUCK = """
import ctypes, os, subprocess, time

class T(TestCase):
    def test_a(self): self.fail("early")
    def test_b(self):
        subprocess.Popen(["sleep", "1000"])
        open("stuck", "w").close()
        if os.path.exists("hold the GIL"):
            ctypes.PyDLL(None).sleep(1000)
        while not os.path.exists("released"):
            time.sleep(0.01)
    def test_c(self): pass
"""


def start_stuck(folder, *arguments):
    write(folder, STUCK)
    run = start(folder, "-j", "1", *arguments)
    while not (folder / "stuck").exists():
        assert run.poll() is None
        time.sleep(0.01)
    return run, psutil.Process(run.pid).children(recursive=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_supervisor_leaves_no_process(tmp_path, number):
    (tmp_path / "hold the GIL").touch()
    run, family = start_stuck(tmp_path, "--junit", "report.xml")
    run.send_signal(number)
    printed = run.communicate(timeout=60)[1]
    assert len(family) >= 3 and all(has_ended(member.pid) for member in family)
    assert "<error" in (tmp_path / "report.xml").read_text()
    if number != signal.SIGKILL:
        assert run.returncode == 1 and printed.endswith("FAILED (failures=1)\n")
        assert "INTERRUPTED: test_b" in printed and "in test_b" in printed
        assert list(Events(tmp_path / "events.jsonl").outcomes.values())[1:] == ["not_run"] * 2


def test_catch_lets_the_running_test_finish(tmp_path):
    run, _ = start_stuck(tmp_path, "-c")
    run.send_signal(signal.SIGINT)
    time.sleep(0.3)
    (tmp_path / "released").touch()
    run.communicate(timeout=60)
    events = Events(tmp_path / "events.jsonl")
    assert list(events.outcomes.values()) == ["failed", "passed", "not_run"]


def test_a_file_that_can_be_imported_only_once_does_not_loop(tmp_path):
    source = """
        import os
        open("once", "x").close()
        class T(TestCase):
            def test_a(self): os.abort()
            def test_b(self): pass
    """
    write(tmp_path, source)
    done = devtest(tmp_path, "run", "-j", 1)
    assert done.events.outcomes == {"T.test_a": "error", "T.test_b": "not_run"}
    assert "FileExistsError" in done.stderr and "could not start" in done.stderr


@pytest.mark.parametrize(
    "death", ["ctypes.string_at(0)", "os._exit(0)", "os.kill(os.getpid(), signal.SIGTERM)"]
)
def test_in_one_process_a_crash_names_its_test_and_keeps_earlier_failures(tmp_path, death):
    source = f"""
        import ctypes, os, signal
        class T(TestCase):
            def test_a(self, device): self.fail("earlier")
            @devtest.dtypes(torch.int8)
            def test_b(self, device, dtype): {death}
        devtest.instantiate_device_type_tests(T, globals())
    """
    done = python(tmp_path, write(tmp_path, source), "--events", "events", "--junit", "xml")
    assert done.returncode != 0
    assert "AssertionError: earlier" in done.stderr and "TCPU.test_b_cpu_int8" in done.stderr
    last = json.loads((tmp_path / "events").read_text().splitlines()[-1])
    assert last["outcome"] == "failed" and "<error" in (tmp_path / "xml").read_text()


def test_the_death_of_the_server_costs_only_the_running_test(tmp_path):
    source = """
        import os, time
        class T(TestCase):
            def test_a(self):
                os.kill(os.getppid(), 9)
                time.sleep(1000)
            def test_b(self): pass
    """
    write(tmp_path, source)
    assert devtest(tmp_path, "run", "-j", 1).events.outcomes == {
        "T.test_a": "error",
        "T.test_b": "passed",
    }


def test_a_torch_that_cannot_be_imported_fails_the_run(tmp_path):
    write(tmp_path, PASSING.format("T"))
    (tmp_path / "torch.py").write_text("raise OSError('no such library')")
    done = devtest(tmp_path, "run", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert "no such library" in done.stderr and done.stderr.endswith("FAILED (errors=1)\n")
