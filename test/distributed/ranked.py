"""Tests for ranks to run. Most of them go wrong on purpose."""

import contextlib
import importlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import devtest

WORD_AT_IMPORT = os.environ.get("WORD")


def hang():
    threading.Event().wait()


class Pair(devtest.MultiProcessTestCase):
    world_size = 2
    rank_timeout = 60

    def setUp(self):
        assert self.rank == self.MAIN_PROCESS_RANK
        super().setUp()
        self._spawn_processes()

    def tearDown(self):
        assert self.rank == self.MAIN_PROCESS_RANK

    def connect(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)

    def note(self, text):
        Path(f"{self.rank}.txt").write_text(str(text))


class Endings(Pair):
    def test_all_reduce(self):
        self.connect()
        total = torch.tensor(self.rank + 1)
        dist.all_reduce(total)
        self.assertEqual(total, 3)
        self.assertEqual(self.is_master, self.rank == 0)

    def test_failure(self):
        self.connect()
        self.assertEqual(self.rank, 0, "wrong rank")
        dist.barrier()

    def test_error(self):
        if self.rank == 1:
            raise KeyError("é" * 100_000)

    def test_subtest(self):
        with self.subTest(size=3):
            self.assertEqual(self.rank, 0)

    def test_subtest_then_crash(self):
        with self.subTest():
            self.fail("said first")
        os._exit(3)

    def test_cleanup(self):
        self.addCleanup(self.assertEqual, self.rank, 0)

    def test_class_cleanup(self):
        self.addClassCleanup(self.assertEqual, self.rank, 0, "in the class's cleanup")

    def test_module_cleanup(self):
        unittest.addModuleCleanup(self.assertEqual, self.rank, 0, "in the module's cleanup")

    def test_false(self):
        return self.rank == 0

    def test_thread(self):
        thread = threading.Thread(target=self.assertEqual, args=(self.rank, 0, "in a thread"))
        thread.start()
        thread.join()

    def test_thread_that_outlives_the_test(self):
        threading.Timer(0.3, self.assertEqual, (self.rank, 0, "in a late thread")).start()

    def test_async_cleanup(self):
        self.addCleanup(self.test_async)

    def test_exit_256(self):
        if self.rank == 1:
            os._exit(256)

    def test_only_a_fork_finishes(self):
        if self.rank == 1 and os.fork():
            os.wait()
            os._exit(0)

    def test_abort(self):
        os.abort() if self.rank == 1 else hang()

    def test_killed(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_exit_7(self):
        if self.rank == 1:
            os._exit(7)

    def test_exit_0(self):
        if self.rank == 1:
            os._exit(0)

    def test_sys_exit(self):
        if self.rank == 1:
            sys.exit(0)

    def test_skip(self):
        if self.rank == 1:
            self.skipTest("not today")

    def test_skip_by_pytest(self):
        pytest.skip("not today")

    def test_env(self):
        dist.init_process_group("gloo")
        self.assertEqual((dist.get_rank(), dist.get_world_size()), (self.rank, 2))

    def test_skip_by_exit_code(self):
        sys.exit(devtest.TEST_SKIPS["multi-gpu-2"].exit_code)

    def test_skip_and_failure(self):
        self.skipTest("not today") if self.rank == 0 else self.fail("still counts")

    def test_skipped_subtest_then_exit(self):
        with self.subTest():
            self.skipTest("not today")
        os._exit(0)

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    @unittest.expectedFailure
    def test_unexpected_success(self):
        self.assertGreaterEqual(self.rank, 0)

    def test_generator(self):
        yield

    async def test_async(self):
        self.fail()

    def test_spawn_again(self):
        self._spawn_processes()


class Probes(Pair):
    def test_random(self):
        self.note([torch.rand(()).item(), np.random.rand(), random.random()])

    def test_environment(self):
        print(f"printed by {self.rank}")
        self.note([WORD_AT_IMPORT, os.environ.get("GONE"), sys.path[0]])

    def test_threads(self):
        self.note(torch.get_num_threads())

    def test_capability(self):
        self.note(torch.backends.cpu.get_cpu_capability())

    def test_lingering(self):
        self.connect()
        self.note(os.getpid())
        dist.barrier()
        if self.rank == 0:
            time.sleep(0.1)
            self.assertTrue(psutil.pid_exists(int(Path("1.txt").read_text())))

    def test_alone(self):
        self.connect()
        if self.rank == 0:
            dist.barrier()

    def test_imports(self):
        self.note("torch.distributed.optim" in sys.modules)
        importlib.import_module("torch.distributed.optim")

    @devtest.with_dist_debug_levels(["DETAIL", "OFF"])
    def test_debug_levels(self):
        self.levels = [*getattr(self, "levels", []), dist.get_debug_level().name]
        self.note(self.levels)

    def test_subtests(self):
        self.connect()
        choices = {"a": [1, 2], "b": [3, 4]}
        devtest.run_subtests(self, choices, lambda c, a, b: self.assertNotEqual(a * b, c), 6)

    def test_child(self):
        self.note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
        os._exit(1)


class Sockets(Pair):
    def check(self, count):
        """Rank 0 has ``count`` listening sockets: that of gloo, and those of its stores."""
        dist.barrier()
        sockets = psutil.Process().net_connections()
        hosts = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        self.assertEqual(hosts, ["127.0.0.1"] * (count if self.rank == 0 else 1))
        dist.barrier()

    def test_env(self):
        for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            self.assertEqual(os.environ[key], "lo")
        dist.init_process_group("gloo")
        self.check(2)
        self.assertIsInstance(next(dist.rendezvous("env://"))[0], dist.TCPStore)
        self.check(2)

    def test_tcp(self):
        url = f"tcp://localhost:{os.environ['MASTER_PORT']}?use_libuv=0"
        dist.init_process_group("gloo", url, rank=self.rank, world_size=2)
        self.check(2)

    def test_own_store(self):
        self.connect()
        if self.rank == 0:
            store = dist.TCPStore("localhost", 0, 1, True)
            dist.TCPStore(host_name="127.0.0.1", port=store.port).set("key", "value")
            self.assertEqual(store.get("key"), b"value")
            with self.assertRaisesRegex(dist.DistNetworkError, "(?i)address already in use"):
                dist.TCPStore("localhost", store.port, is_master=True)
        self.check(2)


class Hang(Pair):
    rank_timeout = 2

    def test(self):
        if self.rank == 1:
            hang()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hang()


class BrokenSetUp(Pair):
    def setUp(self):
        super().setUp()
        raise ValueError("after the start")

    def test(self):
        hang()


class OwnProcesses(Pair):
    def setUp(self):
        self._start_processes(multiprocessing.get_context("spawn").Process)

    test_all_reduce = Endings.test_all_reduce


class OwnRun(Pair):
    @classmethod
    def _run(cls, rank, test_name, file_name, pipe):
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        if test_name == "test_forgotten":
            return
        self.connect()
        self.run_test(test_name, pipe)
        assert test_name != "test_late", "after the test"
        if test_name == "test_late_exit":
            sys.exit(256)

    def test_connected(self):
        dist.barrier()

    test_forgotten = test_late = test_late_exit = test_connected


@devtest.instantiate_parametrized_tests
class DeviceOfTheRank(Pair):
    @property
    def device(self):
        return torch.device(f"cuda:{self.local_rank}")

    @devtest.parametrize("n", [1])
    def test(self, n):
        self.assertEqual(self.device.index, self.rank)

    @devtest.expectedFailureCUDA
    def test_mark(self):
        self.assertEqual(self.rank, 0)


class OnCpu(Pair):
    device = "cpu"

    def test_wrong(self):
        self.assertEqual(self.rank, 0)

    def test_right(self):
        self.assertLess(self.rank, 2)


class SkipInSetUp(Pair):
    def setUp(self):
        sys.exit(devtest.TEST_SKIPS["multi-gpu-2"].exit_code)

    def test(self):
        self.fail()


class Preset(devtest.DistributedTestBase):
    world_size = 2

    def test(self):
        self.assertEqual(self.create_pg("cpu").size(), 2)
        self.assertEqual(dist.get_backend(), "gloo")
        self.assertEqual(self.rank_to_device("cpu"), {0: [0], 1: [0]})


class Threaded(devtest.MultiThreadedTestCase):
    world_size = 2

    @classmethod
    def setUpClass(cls):
        cls.word = "class"

    def setUp(self):
        self.enterContext(mock.patch.dict(os.environ, WORD=self._testMethodName))
        self._spawn_threads()

    def perThreadSetUp(self):
        self.total = torch.ones(())
        dist.all_reduce(self.total)

    def perThreadTearDown(self):
        self.assertEqualOnRank(self.total, 2, "changed", rank=1)

    def test_right(self):
        self.assertEqual(self.total, 2)
        self.assertEqual((self.word, os.environ["WORD"]), ("class", self._testMethodName))

    test_again = test_right

    def test_wrong(self):
        self.total += 1

    test_class_cleanup = Endings.test_class_cleanup
    test_false, test_thread = Endings.test_false, Endings.test_thread


class FreshGroups(devtest.MultiThreadedTestCase):
    """Each test checks that no earlier one has used its group or its store."""

    world_size = 2
    rank_timeout = 60

    def test(self):
        store = dist.distributed_c10d._get_default_store()
        self.assertEqual(store.add(f"visits of {self.rank}", 1), 1)
        total = torch.tensor(self.rank + 1)
        dist.all_reduce(total)
        self.assertEqual(total, 3)
        self.assertEqual(dist.group.WORLD._get_sequence_number_for_group(), 1)
        parent = psutil.Process(multiprocessing.parent_process().pid)
        listening = {c.laddr.ip for c in parent.net_connections() if c.status == "LISTEN"}
        self.assertEqual(listening, {"127.0.0.1"})

    test_again = test

    def test_old_groups_are_closed(self):
        def count():
            tasks = Path("/proc/self/task").glob("*/comm")
            with contextlib.suppress(OSError):  # A thread has just ended.
                return sum("gloo_tcp_loop" in task.read_text() for task in tasks)

        deadline = time.monotonic() + 20
        while count() != 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertEqual(count(), 1)


class Continuous(devtest.MultiProcContinuousTest):
    """Each test notes the process of rank 0, and checks that the group works."""

    world_size = 2
    rank_timeout = 60

    def test(self):
        if self.rank == 0:
            with open("pids.txt", "a") as pids:
                print(os.getpid(), file=pids)
        total = torch.ones(())
        dist.all_reduce(total, group=self.pg)
        self.assertEqual(total, 2)
        self.assertEqual(torch.get_default_dtype(), torch.float32)
        torch.set_default_dtype(torch.float64)

    def test_skip(self):
        self.skipTest("everywhere")

    def test_skip_alone(self):
        if self.rank == 1:
            self.skipTest("alone")

    def test_failure(self):
        self.assertEqual(self.rank, 0)

    def test_abort(self):
        os.abort() if self.rank == 1 else hang()

    def test_bad_end(self):
        dist.destroy_process_group = lambda: os._exit(9)


class NoBackend(Continuous):
    @classmethod
    def backend_str(cls):
        return "ucc"


class NoGroup(Continuous):
    @classmethod
    def _init_pg(cls, rank, world_size, rdvz_file):
        raise ValueError("no group")


class Empty(Pair):
    world_size = 0

    def test(self):
        self.fail()
