"""Tests for torchrun to start. Most of them go wrong on purpose, and on one rank alone.

As a script, each process writes the outcomes that it saw to ``outcomes-RANK.json``.
"""

import json
import os
import sys
import threading
import unittest
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import devtest

LAUNCH_RANK = int(os.environ.get("RANK", 0))


def add_ranks(test):
    total = torch.tensor(test.rank + 1)
    dist.all_reduce(total)
    test.assertEqual(total, sum(range(test.world_size + 1)))
    test.assertEqual(test.rank, LAUNCH_RANK)
    test.assertEqual(test.local_rank, int(os.environ["LOCAL_RANK"]))
    rank = psutil.Process()
    sockets = [*rank.net_connections(), *rank.parent().parent().net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    test.assertEqual(hosts, {"127.0.0.1"})


class Ranks(devtest.MultiProcessTestCase):
    def setUp(self):
        self._spawn_processes()

    def connect(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)


class Endings(Ranks):
    def test_abort(self):
        self.connect()
        os.abort() if self.rank == 1 else threading.Event().wait()

    def test_failure(self):
        self.assertEqual(self.rank, 1, "wrong rank")
        self.connect()

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    def test_skip(self):
        if self.rank == 1:
            self.skipTest("not today")

    @unittest.skipIf(LAUNCH_RANK == 1, "not on this machine")
    def test_skip_by_decorator(self):
        self.connect()


class Hang(Ranks):
    rank_timeout = 3

    def test(self):
        threading.Event().wait()


class Meetings(Ranks):
    def test_env(self):
        dist.init_process_group("gloo")
        add_ranks(self)

    test_env_again = test_env

    def test_file_store(self):
        self.connect()
        add_ranks(self)

    def test_file_url(self):
        url = f"file://{self.file_name}"
        dist.init_process_group("gloo", url, rank=self.rank, world_size=self.world_size)
        add_ranks(self)


class SetUps(Ranks):
    def setUp(self):
        if LAUNCH_RANK == 1 and self._testMethodName == "test_before":
            raise ValueError("before the start")
        super().setUp()
        if LAUNCH_RANK == 1 and self._testMethodName == "test_after":
            raise ValueError("after the start")

    test_before = test_after = Ranks.connect


class Sizes(Ranks):
    @property
    def world_size(self):
        sizes = {"test_large": 64, "test_small": 1, "test_uneven": LAUNCH_RANK + 1}
        return sizes[self._testMethodName]

    test_large = test_small = test_uneven = Meetings.test_file_store


class Stray(Ranks):
    if LAUNCH_RANK == 0:
        test_a_on_rank_0 = Ranks.connect
    test_b_everywhere = Meetings.test_file_store


class Together(devtest.MultiProcContinuousTest):
    def test_a(self):
        add_ranks(self)

    def test_b(self):
        self.assertEqual(self.rank, 0)

    test_c = test_d = test_a


class Unplugged(Ranks):
    def setUp(self):
        super().setUp()
        if LAUNCH_RANK == 1:
            save_outcomes()
            os._exit(1)

    def test_a(self):
        threading.Event().wait()

    test_b = test_a


def save_outcomes():
    seen = {name: [kind, outcomes.texts[name]] for name, kind in outcomes.kinds.items()}
    Path(f"outcomes-{LAUNCH_RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    import harness

    outcomes = harness.Outcomes()
    loader, module = unittest.TestLoader(), sys.modules[__name__]
    if names := sys.argv[1:]:
        loader.loadTestsFromNames(names, module).run(outcomes)
    else:
        loader.loadTestsFromModule(module).run(outcomes)
    save_outcomes()
    sys.exit(bool({"fail", "error"}.intersection(outcomes.kinds.values())))
