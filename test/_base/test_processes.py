"""Workers and ranks start, run and exit as new interpreters would."""

import sys

import pytest
from harness import devtest, python, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and POSIX signals")

THREADS_AND_SIGNALS = """
import os, signal, threading, time, warnings

class Checks:
    def test_threads(self):
        self.assertEqual(threading.enumerate(), [threading.main_thread()])

    def test_fork(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(20):
                if not (pid := os.fork()):
                    os._exit(0)
                os.waitpid(pid, 0)
        self.assertEqual([str(warning.message) for warning in caught], [])

    def test_signal(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        self.assertEqual(signal.sigwait([signal.SIGUSR1]), signal.SIGUSR1)

class Ranks(Checks, devtest.MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        self._spawn_processes()

    def test_with_a_new_server(self):
        self.assertEqual(os.environ["TORCH_WORD"], "new")

    def run(self, result=None):
        if self._testMethodName == "test_with_a_new_server":
            os.environ["TORCH_WORD"] = "new"
        return super().run(result)

    def tearDown(self):
        self.test_threads()

class Worker(Checks, TestCase):
    def test_z_killed_after_the_forks(self):
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_no_thread_of_devtest_is_noticed(tmp_path):
    write(tmp_path, THREADS_AND_SIGNALS)
    done = devtest(tmp_path, "run", "-j1", OMP_NUM_THREADS="1")
    killed = "Worker.test_z_killed_after_the_forks"
    red = [name for name, outcome in done.events.outcomes.items() if outcome != "passed"]
    assert red == [killed] and len(done.events.outcomes) == 8, done.stderr
    assert "in test_z_killed_after_the_forks" in done.events.text(killed)


START_AND_EXIT = """
import logging.handlers, os, tempfile

scratch = tempfile.TemporaryDirectory()
log = logging.getLogger("buffered")
log.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))

class Checks:
    def test_environment(self):
        self.assertEqual(torch.ones(2).sum(), 2)
        self.assertEqual(tempfile.gettempdir(), os.environ["TMPDIR"])
        self.assertNotIn("PYTHONSAFEPATH", os.environ)
        import neighbour
        log.warning(type(self).__name__)

class Worker(Checks, TestCase):
    pass

class Ranks(Checks, devtest.MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        self._spawn_processes()
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [("-m", "devtest", "run"), ()])
def test_a_long_tmpdir_and_files_named_like_libraries(tmp_path, command):
    (tests := tmp_path / "tests").mkdir()
    (tests / "neighbour.py").touch()
    (temporary := tmp_path / ("é" * 60)).mkdir()
    for name in ("torch", "numpy", "pickletools"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")
    done = python(tmp_path, *command, write(tests, START_AND_EXIT), TMPDIR=str(temporary))
    assert done.returncode == 0 and "Ran 2 tests" in done.stderr, done.stderr
    assert not list(temporary.iterdir())
    assert sorted((tmp_path / "log").read_text().split()) == ["Ranks", "Worker"]


@pytest.mark.slow
def test_workers_and_ranks_import_the_copy_that_their_script_did(tmp_path):
    (tmp_path / "pickletools.py").write_text("IS_LOCAL = True")
    source = """
        import pickletools
        class T(devtest.DistributedTestBase):
            world_size = 1
            def test(self): self.assertTrue(pickletools.IS_LOCAL)
    """
    done = python(tmp_path.parent, write(tmp_path, source), "-j1")
    assert done.returncode == 0 and "Ran 1 test" in done.stderr, done.stderr
