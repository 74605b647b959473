"""A test in a worker or a rank sees the threads and signals that it would under unittest."""

import sys

import pytest
from harness import devtest, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and POSIX signals")

SOURCE = """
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


def test_no_thread_of_devtest_is_noticed(tmp_path):
    write(tmp_path, SOURCE)
    done = devtest(tmp_path, "run", "-j1", OMP_NUM_THREADS="1")
    killed = "Worker.test_z_killed_after_the_forks"
    red = [name for name, outcome in done.events.outcomes.items() if outcome != "passed"]
    assert red == [killed] and len(done.events.outcomes) == 8, done.stderr
    assert "in test_z_killed_after_the_forks" in done.events.text(killed)
