"""Test cases whose ranks are started once for the class, and run one test after another."""

import datetime
import itertools
import os
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from devtest._base.forkserver import ProcessClass
from devtest._compat import torch_distributed, unittest_api
from devtest.core.instantiate import DeviceTypeTestBase
from devtest.distributed.case import DefaultWorldSize, MultiProcessTestCase
from devtest.distributed.decorators import has_backend
from devtest.distributed.ranks import RankPool, current_rank_config
from devtest.distributed.results import RankMessage, RankResult, RankStatus, combine_results

__unittest = __tracebackhide__ = True

_BUILT_IN_BACKENDS = ("gloo", "mpi", "nccl", "ucc", "xccl")

_pools: dict[type, RankPool] = {}


def _device_type(test: Any) -> str:
    """Return ``device_type``: a class method here, and a string in a class made for a device."""
    return str(test.device_type() if callable(test.device_type) else test.device_type)


def _device_count(test: Any) -> int:
    if isinstance(test.device_type, property):
        test = object.__new__(test)
    return int(torch.get_device_module(_device_type(test)).device_count())


class MultiProcContinuousTest(MultiProcessTestCase):
    """Starts its ranks once, with a process group, and has them run all the tests of the class.

    ``setUp`` need not call ``_spawn_processes``. After a test that fails, or that only some ranks
    skip, the next test gets new ranks.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.

    Attributes:
        world_size: The number of ranks. By default there is one for each device of
            ``device_type()``, or as many as torchrun started.
        timeout: The process group's time limit for one operation.
        pg: In a rank, the default process group.
    """

    world_size = DefaultWorldSize(_device_count)
    timeout = datetime.timedelta(seconds=120)
    pg: ClassVar["dist.ProcessGroup"]
    rdvz_file: ClassVar[str | None] = None

    @classmethod
    def backend_str(cls) -> str | None:
        """Return the group's back end, or None to leave the choice to torch."""
        return None

    @classmethod
    def device_type(cls) -> str:
        """Return the type of device of which each rank gets one, unless ``world_size`` is set."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else "cpu"

    @classmethod
    def opts(cls, high_priority_stream: bool = False) -> Any:
        """Return the group's ``pg_options``. By default there are none.

        Args:
            high_priority_stream: For overrides to use. devtest never passes it.
        """
        return None

    # In the parent.

    def _spawn_processes(self) -> None:
        """Do nothing: the ranks get the test once ``setUp`` is over."""

    def _after_set_up(self) -> None:
        if current_rank_config():
            return
        backend = self.backend_str() if callable(self.backend_str) else self.backend_str
        if backend in _BUILT_IN_BACKENDS and not has_backend(backend):
            raise unittest.SkipTest(f"torch was built without {backend}")
        if self.world_size == 0:
            raise unittest.SkipTest(f"There is no {_device_type(self)} device")
        self._start_processes(None)

    def _start_processes(self, proc: ProcessClass | None) -> None:
        cls, rendezvous = type(self), self._create_rendezvous()
        pool = _pools.get(cls)
        if pool and not pool.is_stopped:
            self._use_rank_pool(pool)
            pool.assign(unittest_api.method_name(self))
            return
        config = self._create_rank_config(rendezvous, self._create_store_file(cls.addClassCleanup))
        pool = _pools[cls] = RankPool()
        cls.addClassCleanup(_shut_down, pool, config.timeout)
        self._use_rank_pool(pool)
        pool.start(config, proc)

    def _wait_for_ranks(self, pool: RankPool, timeout: float) -> list[RankResult]:
        results = self._gather_results(pool, timeout)
        # A rank that failed, or skipped alone, may have left the group in mid-operation.
        all_are_waiting = all(result.is_ok and result.exit_code is None for result in results)
        only_some_skipped = len({result.reported(RankStatus.SKIP) for result in results}) > 1
        if only_some_skipped or not all_are_waiting:
            pool.stop()
        return results

    # In a rank.

    @classmethod
    def _run(
        cls, rank: int, test_name: str, file_name: str, parent_pipe: Connection, **kwargs: Any
    ) -> None:
        config = current_rank_config()
        assert config is not None
        os.environ["LOCAL_RANK"] = str(config.rendezvous.local_rank(rank))
        cls.rank, cls.rdvz_file = rank, file_name
        cls.world_size = config.rendezvous.size  # type: ignore[assignment]
        if issubclass(cls, DeviceTypeTestBase):
            cls._backend.set_up()
        cls._init_pg(rank, config.rendezvous.size, file_name)
        name: str | None = test_name
        while name is not None:
            test = cls(name)
            test.file_name = file_name
            name = test._run_in_rank(name, parent_pipe).wait_for_next_test()
        test._clean_up_rank()
        parent_pipe.send(RankMessage(RankStatus.FINISHED))

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        """Create the default process group, before the rank's first test."""
        dist.init_process_group(
            cls.backend_str(),
            store=dist.FileStore(rdvz_file, world_size),
            rank=rank,
            world_size=world_size,
            pg_options=cls.opts(),
            timeout=cls.timeout,
        )
        cls.pg = torch_distributed.default_group()


def _shut_down(pool: RankPool, timeout: float) -> None:
    """End the ranks after the last test. One that crashes or hangs now is an error of the class."""
    try:
        if not pool.is_stopped:
            pool.assign(None)
            if error := combine_results(pool.wait(timeout), f"{timeout:g} s"):
                raise error
    finally:
        pool.stop()
        pool.processes.clear()


class MultiThreadedTestCase(MultiProcContinuousTest):
    """Runs tests that were written for one thread per rank, with a new gloo group for each test.

    The ranks are in fact processes. Threads would see what the fixtures do, so each rank also runs
    the fixtures of the class and of the test.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    MAIN_THREAD_RANK = MultiProcessTestCase.MAIN_PROCESS_RANK

    world_size = DefaultWorldSize()
    _stores: ClassVar[Iterator["dist.Store"]]

    def perThreadSetUp(self) -> None:
        """Override this to run code in each rank before the test, once the group exists."""

    def perThreadTearDown(self) -> None:
        """Override this to run code in each rank after the test."""

    def assertEqualOnRank(self, x: Any, y: Any, msg: str | None = None, *, rank: int = 0) -> None:
        """Call ``assertEqual`` on one rank, and do nothing on the others.

        Args:
            x: The actual value.
            y: The expected value.
            msg: Text to add to a failure's message.
            rank: The rank that checks.
        """
        if self.rank == rank:
            self.assertEqual(x, y, msg)

    def assertNotEqualOnRank(
        self, x: Any, y: Any, msg: str | None = None, *, rank: int = 0
    ) -> None:
        """Call ``assertNotEqual`` on one rank, and do nothing on the others.

        Args:
            x: The actual value.
            y: The value that it must differ from.
            msg: Text to add to a failure's message.
            rank: The rank that checks.
        """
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

    def _clean_up_rank(self) -> None:
        self._destroy_default_group()
        self.tearDownClass()
        self._run_shared_cleanups()
