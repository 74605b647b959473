import contextlib
import doctest
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import unittest
from pathlib import Path

import harness
import psutil
import pytest
import torch

import devtest
from devtest._base import settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback")


@pytest.fixture
def ranked(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("ranked", Path(__file__).with_name("ranked.py"))
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "ranked", module)
    spec.loader.exec_module(module)
    monkeypatch.chdir(tmp_path)
    for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(key, raising=False)
    return module


@pytest.fixture
def run(ranked):
    """Run one test of ranked.py, check that it leaves nothing, and return its kind and text."""

    def run(name):
        class_name, method = name.split(".")
        test, outcomes = getattr(ranked, class_name)(method), harness.Outcomes()
        store = Path(test.file_name)
        test.run(outcomes)
        assert not multiprocessing.active_children()
        assert not store.parent.exists()
        return outcomes.kinds[name], outcomes.texts[name]

    return run


def notes():
    return [Path(f"{rank}.txt").read_text() for rank in range(2)]


def wait_for_end(pid):
    """An orphan may stay a zombie, in a container whose first process reaps nothing."""
    for _ in range(300):
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        except psutil.NoSuchProcess:
            return
    pytest.fail(f"process {pid} was left behind")


ENDINGS = {
    "Endings.test_all_reduce": ["pass"],
    "Endings.test_failure": ["fail", "Rank 1 failed:", "in test_failure", "wrong rank"],
    "Endings.test_error": ["error", "Rank 1 raised an error:", "KeyError: 'éé"],
    "Endings.test_subtest": ["fail", "Rank 1 failed:\nIn subtest (size=3)"],
    "Endings.test_subtest_then_crash": ["fail", "said first", "exited with 3"],
    "Endings.test_cleanup": ["fail", "Rank 1 failed:"],
    "Endings.test_class_cleanup": ["fail", "Rank 1 failed:", "in the class's cleanup"],
    "Endings.test_module_cleanup": ["fail", "Rank 1 failed:", "in the module's cleanup"],
    "Endings.test_false": ["fail", "Rank 1 failed:", "False"],
    "Endings.test_thread": ["fail", "Rank 1 failed:", "in a thread"],
    "Endings.test_thread_that_outlives_the_test": ["fail", "Rank 1 failed:", "in a late thread"],
    "Endings.test_async_cleanup": ["error", "UsageError"],
    "Endings.test_exit_256": ["error", "Rank 1 exited with 1 before finishing"],
    "Endings.test_only_a_fork_finishes": ["error", "Rank 1 exited with 0 before finishing"],
    "OwnRun.test_late_exit": ["error", "exited with 1 after finishing"],
    "Endings.test_abort": ["error", "Rank 1 was killed by SIGABRT", "Rank 0 was stopped because"],
    "Endings.test_killed": ["error", "Rank 1 was killed by SIGKILL"],
    "Endings.test_exit_7": ["error", "Rank 1 exited with 7 before finishing"],
    "Endings.test_exit_0": ["error", "Rank 1 exited with 0 before finishing"],
    "Endings.test_sys_exit": ["error", "Rank 1", "exited with 0 before finishing"],
    "Endings.test_skip": ["skip", "not today"],
    "Endings.test_skip_by_exit_code": ["skip", "2 or more GPUs"],
    "Endings.test_skip_and_failure": ["fail", "still counts", "Rank 0 skipped: not today"],
    "Endings.test_skipped_subtest_then_exit": ["error", "exited with 0 before finishing"],
    "Endings.test_expected_failure": ["xfail", "Rank 1 failed:"],
    "Endings.test_unexpected_success": ["xpass"],
    "Endings.test_generator": ["error", "UsageError"],
    "Endings.test_async": ["error", "UsageError"],
    "Endings.test_spawn_again": ["error", "UsageError", "Call _spawn_processes once"],
    "Hang.test": ["error", "Rank 0 timed out after 2 s", "Rank 1 timed out", "in hang"],
    "BrokenSetUp.test": ["error", "after the start"],
    "OwnProcesses.test_all_reduce": ["pass"],
    "OwnRun.test_connected": ["pass"],
    "OwnRun.test_forgotten": ["error", "exited with 0 before finishing"],
    "OwnRun.test_late": ["fail", "after the test"],
    "Endings.test_skip_by_pytest": ["skip", "not today"],
    "Endings.test_env": ["pass"],
    "Sockets.test_env": ["pass"],
    "Sockets.test_tcp": ["pass"],
    "Sockets.test_own_store": ["pass"],
    "Probes.test_subtests": ["fail", "In subtest (a=2, b=3)"],
    "DeviceOfTheRank.test_n_1": ["pass"],
    "DeviceOfTheRank.test_mark": ["xfail"],
    "SkipInSetUp.test": ["skip", "2 or more GPUs"],
    "Preset.test": ["pass"],
    "Probes.test_lingering": ["pass"],
    "Probes.test_alone": ["error", "Rank 0 raised an error", "in test_alone"],
    "Empty.test": ["error", "UsageError", "world_size 0"],
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_ending_counts(run, name):
    kind, text = run(name)
    wanted, *phrases = ENDINGS[name]
    assert kind == wanted, text
    for phrase in phrases:
        assert phrase in text
    assert "in _wait_for_ranks" not in text and "in wait\n" not in text
    assert text.count("Rerun:") == (kind in ("fail", "error"))


def test_ranks_start_from_the_seed_of_the_run(run, monkeypatch):
    draws = []
    for seed in ("1", "1", "2"):
        monkeypatch.setenv("DEVTEST_SEED", seed)
        assert run("Probes.test_random") == ("pass", "")
        draws += notes()
    assert len(set(draws[:4])) == 1 and draws[4] != draws[0]


def test_ranks_see_the_current_environment(run, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("GONE", "1")
    run("Probes.test_environment")
    monkeypatch.delenv("GONE")
    monkeypatch.setenv("WORD", "new")
    monkeypatch.syspath_prepend(tmp_path)
    assert run("Probes.test_environment") == ("pass", "")
    assert notes() == [str(["new", None, str(tmp_path)])] * 2
    assert capfd.readouterr().out.count("printed by 1") == 2


@pytest.mark.slow
def test_a_variable_that_torch_reads_on_import_takes_effect(run, monkeypatch):
    run("Probes.test_capability")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert run("Probes.test_capability") == ("pass", "")
    assert notes() == ["DEFAULT"] * 2


@pytest.mark.parametrize(("own", "each"), [(1, "1"), (7, "3")])
def test_ranks_share_the_threads_of_their_parent(run, monkeypatch, own, each):
    monkeypatch.setattr(torch, "get_num_threads", lambda: own)
    monkeypatch.setattr(settings, "env_text", lambda variable: "")
    assert run("Probes.test_threads") == ("pass", "")
    assert notes() == [each] * 2


def test_a_slow_import_is_paid_for_once(run):
    for _ in range(2):
        assert run("Probes.test_imports") == ("pass", "")
    assert notes() == ["True"] * 2


def test_expectations_hold_for_the_ranks_together(run, monkeypatch, tmp_path):
    path = tmp_path / "expectations.toml"
    path.write_text('[[xfail]]\ndevice = "cpu"\ntest = "OnCpu"\nerror = "Scalars"\nreason = "r"')
    monkeypatch.setenv("DEVTEST_EXPECTATIONS", str(path))
    assert (run("OnCpu.test_wrong")[0], run("OnCpu.test_right")[0]) == ("xfail", "xpass")


def test_debug_levels(run):
    assert run("Probes.test_debug_levels") == ("pass", "")
    assert notes() == [str(["DETAIL", "OFF"])] * 2


def test_ranks_are_stopped_before_a_supervisor_would_kill_their_parent(run, ranked):
    ranked.Hang.rank_timeout = 300
    with settings.use_config(settings.RunConfig(timeout=3)):
        kind, text = run("Hang.test")
    assert kind == "error" and "Rank 1 timed out after nearly 3 s (--timeout)" in text


def run_in_order(cls, *names):
    outcomes = harness.Outcomes()
    unittest.TestSuite(map(cls, names)).run(outcomes)
    assert not multiprocessing.active_children()
    return outcomes


@pytest.mark.parametrize(
    ("between", "kind", "are_kept"),
    [
        ("test", "pass", True),
        ("test_skip", "skip", True),
        ("test_skip_alone", "skip", False),
        ("test_failure", "fail", False),
        ("test_abort", "error", False),
    ],
)
def test_continuous_ranks_last_until_something_goes_wrong(ranked, between, kind, are_kept):
    outcomes = run_in_order(ranked.Continuous, "test", between, "test")
    assert outcomes.kinds == {"Continuous.test": "pass", f"Continuous.{between}": kind}
    pids = Path("pids.txt").read_text().split()
    assert len(pids) > 1 and (len(set(pids)) == 1) == are_kept


def test_a_continuous_rank_that_dies_after_the_last_test_counts(ranked):
    outcomes = run_in_order(ranked.Continuous, "test_bad_end")
    assert list(outcomes.kinds.values()) == ["pass", "error"]
    assert "Rank 1 exited with 9" in "".join(outcomes.texts.values())


def test_continuous_ranks_without_a_group(ranked):
    assert run_in_order(ranked.NoBackend, "test").kinds == {"NoBackend.test": "skip"}
    assert "ValueError: no group" in run_in_order(ranked.NoGroup, "test").texts["NoGroup.test"]


def test_what_a_dead_rank_started_is_stopped(run):
    assert run("Probes.test_child")[0] == "error"
    for path in Path().glob("?.txt"):
        wait_for_end(int(path.read_text()))


def test_tests_that_were_written_for_threads(ranked):
    outcomes = run_in_order(ranked.Threaded, "test_right", "test_again", "test_wrong")
    assert list(outcomes.kinds.values()) == ["pass", "pass", "fail"], outcomes.texts
    assert "Rank 1 failed" in outcomes.texts["Threaded.test_wrong"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
def test_each_threaded_test_has_a_new_group_and_nothing_stays_open(ranked):
    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = listeners()
    names = ("test", "test_again", "test_old_groups_are_closed")
    outcomes = run_in_order(ranked.FreshGroups, *names)
    assert list(outcomes.kinds.values()) == ["pass"] * 3, outcomes.texts
    assert listeners() <= before


def test_a_class_cleanup_that_fails_in_a_continuous_rank_counts(ranked):
    outcomes = run_in_order(ranked.Threaded, "test_class_cleanup")
    assert list(outcomes.kinds.values()) == ["pass", "error"], outcomes.texts
    assert "in the class's cleanup" in "".join(outcomes.texts.values())


def test_failures_that_raise_nothing_count_in_continuous_ranks(ranked):
    outcomes = run_in_order(ranked.Threaded, "test_false", "test_thread")
    assert list(outcomes.kinds.values()) == ["fail", "fail"], outcomes.texts


def test_without_ranks_the_body_runs_here():
    outcomes = harness.run("""
        class T(devtest.MultiProcessTestCase):
            def test_a(self): self.fail("ran")
            def test_b(self): self.assertEqual(self.rank, -1)
    """)
    assert outcomes.kinds == {"T.test_a": "fail", "T.test_b": "pass"}


def test_a_class_that_ranks_cannot_import_is_explained():
    class Local(devtest.MultiProcessTestCase):
        def setUp(self):
            self._spawn_processes()

        def test(self):
            self.fail()

    [(_, text)] = Local("test").run().errors
    assert "UsageError" in text and "top level of a file" in text


GENERATED = """
    import os
    WORD = os.environ.get("WORD")

    class Toy(devtest.DeviceType):
        name, is_set_up = "toy", False

        def set_up(self):
            Toy.is_set_up = True

    devtest.register_device_type(Toy())

    class T(devtest.MultiProcessTestCase):
        @property
        def world_size(self):
            return 2

        def setUp(self):
            super().setUp()
            os.environ["WORD"] = self._testMethodName
            self._spawn_processes()

        @devtest.dtypes(torch.float32)
        @devtest.parametrize("bad_rank", [1, 2])
        def test(self, device, dtype, bad_rank):
            self.assertEqual((device, dtype, WORD), ("toy", torch.float32, self._testMethodName))
            self.assertTrue(Toy.is_set_up)
            self.assertNotEqual(self.rank, bad_rank)

    devtest.instantiate_device_type_tests(T, globals(), only_for="toy")
"""


@pytest.mark.parametrize(
    ("runner", "summary"),
    [
        ((), "FAILED (failures=1)"),
        (("-m", "pytest", "--import-mode=importlib"), "1 failed, 1 pass"),
        pytest.param(("-m", "pytest", "-n1"), "1 failed, 1 pass", marks=pytest.mark.launchers),
        pytest.param(("-m", "devtest", "run"), "FAILED (failures=1)", marks=pytest.mark.launchers),
    ],
)
def test_generated_tests_under_each_runner(tmp_path, runner, summary):
    finished = harness.python(tmp_path, *runner, harness.write(tmp_path, GENERATED))
    output = finished.stdout + finished.stderr
    assert finished.returncode == 1
    assert summary in output and "Rank 1 failed:" in output, output
    assert "testPartExecutor" not in output


@pytest.mark.launchers
def test_generated_tests_in_the_workers_of_a_script(tmp_path):
    finished = harness.python(tmp_path, harness.write(tmp_path, GENERATED), "-j2")
    assert "FAILED (failures=1)" in finished.stderr and "Rank 1 failed:" in finished.stderr


SUPERVISED = """
    import ctypes, os, pathlib, signal, time

    class T(devtest.MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            self._spawn_processes()
            if self._testMethodName == "test_worker_dies":
                while len(list(pathlib.Path().glob("*.pid"))) < 2:
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

        def test_abort(self):
            print("printed by", self.rank, flush=True)
            if self.rank == 1:
                os.abort()

        def test_exit_7(self):
            if self.rank == 1:
                os._exit(7)

        def test_worker_dies(self):
            pathlib.Path(f"{os.getpid()}.pid").touch()
            ctypes.PyDLL(None).sleep(1000)

        def test_zero_faults(self):
            self.assertLess(self.rank, 2)
"""


def test_faults_under_a_supervisor(tmp_path):
    file = harness.write(tmp_path, SUPERVISED)
    done = harness.devtest(tmp_path, "run", file, "-j1", TMPDIR=str(tmp_path))
    assert done.returncode == 1 and done.events.outcomes["T.test_zero_faults"] == "passed"
    assert "Rank 1 was killed by SIGABRT" in done.events.text("T.test_abort")
    assert "Rank 1 exited with 7" in done.events.text("T.test_exit_7")
    assert "SIGKILL" in done.events.text("T.test_worker_dies")
    assert "printed by 1" in done.stdout + done.stderr
    for path in tmp_path.glob("*.pid"):
        wait_for_end(int(path.stem))
    assert not list(tmp_path.glob("**/devtest-*"))


def test_the_example_in_the_docstring_runs_as_a_script(tmp_path):
    script = tmp_path / "test_example.py"
    script.write_text(doctest.script_from_examples(devtest.MultiProcessTestCase.__doc__))
    finished = harness.python(tmp_path, script)
    assert finished.returncode == 0 and "Ran 1 test" in finished.stderr, finished.stderr


@pytest.mark.slow
def test_a_main_module_without_a_guard_is_explained(tmp_path):
    source = """
        class T(devtest.MultiProcessTestCase):
            def setUp(self): self._spawn_processes()
            def test(self): self.assertGreaterEqual(self.rank, 0)
        devtest.run_tests()
    """
    finished = harness.python(tmp_path, harness.write(tmp_path, source))
    assert finished.returncode == 1 and "Run the tests under `if __name__" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_ranks_end_with_their_parent(tmp_path, ending):
    source = """
        import ctypes, os, signal, threading
        class T(devtest.MultiProcessTestCase):
            world_size = 1
            def setUp(self):
                signal.signal(signal.SIGINT, signal.default_int_handler)
                self._spawn_processes()
                threading.Event().wait()
            def test(self):
                ctypes.PyDLL(None).printf(b"%d\\n", os.getpid())
                ctypes.PyDLL(None).fflush(None)
                ctypes.PyDLL(None).sleep(1000)  # No other thread can run meanwhile.
    """
    command = [sys.executable, harness.write(tmp_path, source)]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as parent:
        pid = int(parent.stdout.readline())
        server = psutil.Process(pid).ppid()
        parent.send_signal(getattr(signal, ending))
        parent.wait(60)
    wait_for_end(pid)
    wait_for_end(server)
    assert ending == "SIGKILL" or not list(tmp_path.glob("**/devtest-*"))
