"""How tests are spread over workers, and what each worker's process is like."""

import itertools
import json
from collections import defaultdict

import pytest
from harness import devtest, python, write

LOG = """
import json, os, time

def log(what, **facts):
    with open("log", "a") as file:
        file.write(json.dumps({"what": what, "pid": os.getpid(), **facts}) + "\\n")

def meet(count):
    '''Wait until this many workers have got here.'''
    open(f"here-{os.getpid()}", "w").close()
    while sum(name.startswith("here-") for name in os.listdir()) < count:
        time.sleep(0.01)
"""


def read_log(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


SHARED = """
class Pair(devtest.DeviceType):
    name = "pair"
    def devices(self): return ["pair:0", "pair:1"]
devtest.register_device_type(Pair())

def setUpModule(): log("setUpModule")
def tearDownModule(): log("tearDownModule")

class T(TestCase):
    @classmethod
    def setUpClass(cls):
        log("setUpClass")
        cls.addClassCleanup(log, "cleanup")

    @classmethod
    def tearDownClass(cls): log("tearDownClass")

    def work(self, kind, device):
        start = time.time()
        time.sleep(0.02)
        log("test", kind=kind, span=[start, time.time()], device=device,
            threads=torch.get_num_threads())

    @devtest.parametrize("n", range(8))
    def test_a(self, device, n):
        meet(2)
        self.work("shared", device)

    @devtest.parametrize("n", [0, devtest.subtest(1, decorators=[devtest.serialTest()])])
    def test_b(self, device, n): self.work("serial" if n else "shared", device)

    @devtest.serialTest
    def test_0(self, device): self.work("serial", device)

devtest.instantiate_device_type_tests(T, globals(), only_for="pair")
"""


def test_one_class_is_split_with_its_fixtures_devices_and_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write(tmp_path, LOG + SHARED)
    done = devtest(tmp_path, "run", "-j", 2, "--timeout", 60)
    assert done.returncode == 0 and "Ran 11 tests" in done.stderr, done.stderr
    by_worker = defaultdict(list)
    for entry in read_log(tmp_path):
        by_worker[entry["pid"]].append(entry["what"])
    for steps in by_worker.values():
        order = [what for what, _ in itertools.groupby(steps)]
        assert " ".join(order) == "setUpModule setUpClass test tearDownClass cleanup tearDownModule"

    tests = [entry for entry in read_log(tmp_path) if entry["what"] == "test"]
    shared, serial = ([t for t in tests if t["kind"] == kind] for kind in ("shared", "serial"))
    assert {test["device"] for test in shared} == {"pair:0", "pair:1"}
    assert len(serial) == 2
    assert max(test["span"][1] for test in shared) < min(test["span"][0] for test in serial)
    assert {t["threads"] for t in shared} == {max(1, serial[0]["threads"] // 2)}


@pytest.mark.slow
def test_recorded_timings_start_the_longest_test_first(tmp_path):
    source = """
class T(TestCase):
    def test_a(self): log("quick")
    def test_b(self): log("quick")
    def test_z(self):
        log("long")
        time.sleep(1.05)
"""
    write(tmp_path, LOG + source)
    for first in ("quick", "long"):
        assert devtest(tmp_path, "run", "-j", 2).returncode == 0
        assert read_log(tmp_path)[0]["what"] == first
        (tmp_path / "log").unlink()


def test_workers_that_collect_different_tests_are_an_error(tmp_path):
    source = """
@devtest.instantiate_parametrized_tests
class T(TestCase):
    def test_a(self): os.abort()
    @devtest.parametrize("n", [os.getpid()])
    def test_b(self, n): pass
"""
    write(tmp_path, LOG + source)
    done = devtest(tmp_path, "run", "-j", 1)
    assert done.returncode == 1 and "gave different tests" in done.stderr


def test_a_worker_is_like_a_fresh_interpreter(tmp_path):
    source = """
        import multiprocessing, os, signal, sys
        import numpy as np
        import neighbour
        from . import sibling

        class T(unittest.TestCase):
            def test(self):
                self.assertEqual(__name__, "pkg.test_it")
                self.assertIsNone(multiprocessing.get_start_method(allow_none=True))
                self.assertNotIn("PYTHONSAFEPATH", os.environ)
                self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
                self.assertFalse(signal.pthread_sigmask(signal.SIG_BLOCK, []))
                self.assertEqual(len(list(torch.utils.data.DataLoader(range(4), num_workers=1))), 4)
                self.assertEqual((torch.ones(2000, 2000) + 1).sum(), 8_000_000)
    """
    for folder in ("one", "two"):
        (package := tmp_path / folder / "pkg").mkdir(parents=True)
        for file in (package / "__init__.py", package / "sibling.py", tmp_path / "neighbour.py"):
            file.touch()
        write(package, source)
    done = devtest(tmp_path, "run")
    assert done.returncode == 0 and "Ran 2 tests" in done.stderr, done.stderr


def test_the_supervisor_imports_no_torch(tmp_path):
    write(tmp_path, "class T(TestCase):\n def test(self): pass")
    code = """if True:
        import atexit, sys
        from devtest.cli import main
        atexit.register(lambda: print(sorted({"torch", "numpy"} & set(sys.modules))))
        main(["run", "--junit", "xml"])
    """
    done = python(tmp_path, "-c", code)
    assert (done.returncode, done.stdout) == (0, "[]\n")


@pytest.mark.slow
def test_workers_are_spawned_where_there_is_no_fork(tmp_path):
    source = "import os\nclass T(TestCase):\n def test_a(self): os.abort()\n def test_b(self): pass"
    write(tmp_path, source)
    code = "import devtest._base.processes as f, devtest.cli as c; f.CAN_FORK = False; c.main()"
    done = python(tmp_path, "-c", code, "run", "-j", 1)
    assert "Ran 2 tests" in done.stderr and done.stderr.endswith("FAILED (errors=1)\n")


def test_under_j_a_file_keeps_what_it_does_as_the_main_module(tmp_path):
    (tmp_path / "test_it.py").write_text("""if True:
        import os, torch, devtest
        class T(devtest.TestCase):
            @devtest.parametrize("n", range(3))
            def test(self, n):
                self.assertIs(torch.get_default_dtype(), torch.float64)
                if n == 1:
                    os.abort()
        if __name__ == "__main__":
            devtest.instantiate_parametrized_tests(T)
            with devtest.set_default_dtype(torch.float64):
                devtest.run_tests()
    """)
    done = python(tmp_path, "test_it.py", "-j", 2, "--seed", 5)
    assert "Ran 3 tests" in done.stderr and done.stderr.endswith("FAILED (errors=1)\n")
    assert "Rerun: python test_it.py T.test_n_1 --seed 5\n" in done.stderr


def test_expectations_are_accepted_by_one_worker(tmp_path):
    tests = "".join(
        f" def test_{n}(self):\n  time.sleep(0.1)\n  self.assertExpectedInline('a\\n{n}', '')\n"
        for n in range(6)
    )
    write(tmp_path, f"import time\nclass T(TestCase):\n{tests}")
    assert devtest(tmp_path, "run", "-j", 3, EXPECTTEST_ACCEPT="1").returncode == 0
    assert devtest(tmp_path, "run", "-j", 3).returncode == 0


def test_sim_gets_workers_of_its_own(tmp_path):
    source = """
        class T(TestCase):
            def test(self, device): self.assertEqual(hasattr(torch, "sim"), device != "cpu")
        devtest.instantiate_device_type_tests(T, globals())
        class Plain(TestCase):
            def test(self): pass
    """
    write(tmp_path, source)
    names = ["test_it.py::TSIM", "test_it.py::TCPU::test", "test_it.py::Plain"]
    done = devtest(tmp_path, "run", "--device", "cpu,SIM", *names)
    expected = dict.fromkeys(["TCPU.test_cpu", "TSIM.test_sim", "Plain.test"], "passed")
    assert done.events.outcomes == expected
    assert "Ran 2 tests" in python(tmp_path, "test_it.py", "--device", "sim").stderr
