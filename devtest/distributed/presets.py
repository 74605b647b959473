"""Ready-made ways to give the ranks of a ``MultiProcessTestCase`` a process group."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from devtest.distributed.case import DEFAULT_WORLD_SIZE, DefaultSize, MultiProcessTestCase
from devtest.distributed.continuous import MultiProcContinuousTest
from devtest.distributed.rank import run_shared_cleanups


class DistributedTestBase(MultiProcessTestCase):
    """Starts its ranks in ``setUp``. A test calls ``create_pg(device)``."""

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def backend(self, device: str) -> str:
        """Return the usual back end of ``device``, or gloo if it has none."""
        return dist.Backend.default_device_backend_map.get(str(device).partition(":")[0], "gloo")

    def create_pg(self, device: str, world_size: int | None = None) -> "dist.ProcessGroup":
        """Make the default group. With NCCL or XCCL, the rank's GPU becomes the default device."""
        size, backend = world_size or self.world_size, self.backend(device)
        store = dist.FileStore(self.file_name, size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=size)
        if "nccl" in backend or "xccl" in backend:
            torch.accelerator.set_device_index(self.local_rank)
            torch.set_default_device(torch.device(torch.device(device).type, self.local_rank))
        return dist.distributed_c10d._get_default_group()

    def rank_to_device(self, device: str) -> dict[int, list[int]]:
        """Deal the indices of the devices out to the ranks."""
        count = torch.get_device_module(device).device_count()
        return {rank: [rank % count] for rank in range(self.world_size)}


class MultiThreadedTestCase(MultiProcContinuousTest):
    """Gives each test a new gloo group. The ranks are not threads, but processes of the class.

    Threads would see what the fixtures do, so each rank runs those of the class and the test too.
    """

    MAIN_THREAD_RANK = MultiProcessTestCase.MAIN_PROCESS_RANK

    world_size = DefaultSize(lambda test: DEFAULT_WORLD_SIZE)
    _stores: ClassVar[Iterator["dist.Store"]]

    def perThreadSetUp(self) -> None:
        """Runs in each rank before the test, once the group exists."""

    def perThreadTearDown(self) -> None:
        """Runs in each rank after the test."""

    def assertEqualOnRank(self, x: Any, y: Any, msg: str | None = None, *, rank: int = 0) -> None:
        if self.rank == rank:
            self.assertEqual(x, y, msg)

    def assertNotEqualOnRank(
        self, x: Any, y: Any, msg: str | None = None, *, rank: int = 0
    ) -> None:
        if self.rank == rank:
            self.assertNotEqual(x, y, msg)

    def _spawn_threads(self) -> None:
        """Do nothing: the ranks get the test once ``setUp`` is over."""

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        store = dist.FileStore(rdvz_file, world_size)
        cls._stores = (dist.PrefixStore(str(number), store) for number in itertools.count())
        cls.setUpClass()

    def _set_up_rank(self) -> None:
        # Only now is it certain that no rank still uses the last test's group.
        if dist.is_initialized():
            dist.destroy_process_group()
        type(self).setUp(self)
        store = next(self._stores)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        self.perThreadSetUp()

    def _tear_down_rank(self) -> None:
        self.perThreadTearDown()
        type(self).tearDown(self)

    def _leave_group(self) -> None:
        self._destroy_group()
        self.tearDownClass()
        run_shared_cleanups(type(self))
