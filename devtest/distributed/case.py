"""The test cases whose tests run once in each of several processes.

``MultiProcessTestCase`` and ``DistributedTestBase`` start new ranks for each test.
``MultiProcContinuousTest`` and ``MultiThreadedTestCase`` start them once for the class.
"""

import contextlib
import copy
import dataclasses
import datetime
import functools
import inspect
import itertools
import math
import os
import shutil
import sys
import threading
import time
import unittest
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest._base.processes import ProcessClass, temporary_folder
from devtest._compat import torch_distributed, unittest_api
from devtest.core.instantiate import DeviceTypeTestBase
from devtest.core.invoke import raise_in_test
from devtest.core.testcase import TestCase
from devtest.devices import registry
from devtest.distributed import gpus, ranks, torchrun
from devtest.distributed.decorators import has_backend
from devtest.distributed.pool import RankPool
from devtest.distributed.ranks import current_rank_config
from devtest.distributed.rendezvous import Rendezvous, serve_store_on_loopback
from devtest.distributed.results import (
    RankMessage,
    RankResult,
    RankStatus,
    combine_results,
    skip_reason,
)
from devtest.errors import UsageError
from devtest.torch_names.helpers import find_free_port

__unittest = __tracebackhide__ = True

DEFAULT_WORLD_SIZE = 4
_SECONDS_TO_REPORT = 3
_BUILT_IN_BACKENDS = ("gloo", "mpi", "nccl", "ucc", "xccl")

_pools: dict[type, RankPool] = {}
"""The ranks of each ``MultiProcContinuousTest`` class."""


class DefaultWorldSize:
    """The ``world_size`` of a class that sets none: all of torchrun's ranks, or ``fallback``."""

    def __init__(self, fallback: Callable[[Any], int] = lambda test: DEFAULT_WORLD_SIZE) -> None:
        self._fallback = fallback

    def __get__(self, test: object, owner: type) -> int:
        config = current_rank_config()
        # Through super(), this is only the default, from which a subclass computes the real size.
        if config and inspect.getattr_static(owner, "world_size") is self:
            return config.rendezvous.size
        placement = config.rendezvous.placement if config else torchrun.placement()
        return placement.size if placement else self._fallback(test or owner)


class MultiProcessTestCase(TestCase):
    """Runs each test in ``world_size`` processes, and passes only if it passes in all of them.

    Call ``self._spawn_processes()`` in ``setUp``. Without that call, the test runs once, in this
    process. ``setUp`` and ``tearDown`` run only in this process, the parent. Each rank imports the
    class afresh and runs only the test method, so define the class at the top level of a file. A
    rank sees the environment, directory and ``sys.path`` that the parent had at the call.

    If a rank fails, crashes or times out, the others are stopped, and the test's message has the
    traceback or stack of each. If a rank skips and none fails, the test is skipped. Under torchrun,
    each of its processes is the parent of one rank, and all of them report the same outcome.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.

    Attributes:
        world_size: The number of ranks: by default 4, or as many as torchrun started.
        rank: This process's rank, or ``MAIN_PROCESS_RANK`` in the parent.
        rank_timeout: The seconds in which the ranks must finish. The default is the variable
            ``DISTRIBUTED_TESTS_DEFAULT_TIMEOUT``, or 300.
        destroy_pg_upon_exit: Whether a rank that passed destroys the default process group.
        import_once: Whether the ranks are forks of one process that has imported the test's file,
            so that they need not import it for each test.
        processes: In the parent, the ``Process`` of each rank that it has started.

    Example:
        Save this as a file, and run it with ``python``, ``pytest`` or ``torchrun``.

        >>> import devtest, torch, torch.distributed as dist
        >>> class TestAllReduce(devtest.MultiProcessTestCase):
        ...     world_size = 2
        ...
        ...     def setUp(self):
        ...         super().setUp()
        ...         self._spawn_processes()
        ...
        ...     def test_sum(self):
        ...         store = dist.FileStore(self.file_name, self.world_size)
        ...         dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        ...         total = torch.tensor(self.rank + 1)
        ...         dist.all_reduce(total)
        ...         self.assertEqual(total, 3)
        >>> if __name__ == "__main__":
        ...     devtest.run_tests()
    """

    MAIN_PROCESS_RANK = -1
    TEST_ERROR_EXIT_CODE = 10

    world_size = DefaultWorldSize()
    rank = MAIN_PROCESS_RANK
    rank_timeout: float | None = None
    destroy_pg_upon_exit = True
    import_once = False
    processes: Sequence[BaseProcess] = ()
    stops_on_device_fault = False

    _starts_ranks = True  # On real accelerators, no other worker then runs a test.
    _rank_pool: RankPool | None = None
    _peer_group: torchrun.PeerGroup | None = None
    _run_started_at = math.inf

    @property
    def is_master(self) -> bool:
        """Whether this process is rank 0."""
        return self.rank == 0

    @functools.cached_property
    def local_rank(self) -> int:
        """This rank's number on its machine, which picks its GPU."""
        return ranks.local_rank_of(self.rank)

    @functools.cached_property
    def file_name(self) -> str:
        """An empty file that the ranks share, for a ``FileStore``. It is removed after the test."""
        self.addCleanup(delattr, self, "file_name")
        return self._create_store_file(self.addCleanup)

    @functools.cached_property
    def init_method(self) -> str:
        """The ``file://`` URL of ``file_name``, for ``init_process_group``."""
        return f"file:///{self.file_name}" if os.name == "nt" else f"file://{self.file_name}"

    def _current_test_name(self) -> str:
        return unittest_api.method_name(self)

    @property
    def _fallback_device(self) -> object:
        """The device that skip decorators see: rank 0's, as a ``device`` property needs a rank."""
        first_rank = copy.copy(self)
        first_rank.rank = first_rank.local_rank = 0
        return getattr(first_rank, "device", None)

    # In the parent: starting the ranks.

    def _spawn_processes(self) -> None:
        """Start the ranks. Call this once, in ``setUp``."""
        self._start_processes(None)

    def _fork_processes(self) -> None:
        """An older name for ``_spawn_processes``."""
        self._spawn_processes()

    def _start_processes(self, proc: ProcessClass | None) -> None:
        """Start the ranks with ``proc``, the ``Process`` class of a multiprocessing context."""
        if current_rank_config() or self._rank_pool is not None:
            raise UsageError(
                f"{self.id()} has started its ranks already. Call _spawn_processes once, in setUp."
            )
        config = self._create_rank_config(self._create_rendezvous(), self.file_name)
        pool = RankPool()
        self.addCleanup(pool.stop)
        self._use_rank_pool(pool)
        pool.start(config, proc)

    def _use_rank_pool(self, pool: RankPool) -> None:
        self._rank_pool, self.processes = pool, pool.processes
        # A runner may keep every test, and each Process object holds descriptors.
        self.addCleanup(vars(self).update, _rank_pool=None, processes=())

    def _create_rendezvous(self) -> Rendezvous:
        if (size := int(self.world_size)) < 1:
            raise UsageError(f"{self.id()} has world_size {size}. Make it 1 or more, or skip.")
        if torchrun.is_worker():
            raise UsageError(
                f"{self.id()} runs in a worker under torchrun, where each process must run every "
                "test itself. Use `torchrun test_foo.py` or `torchrun -m pytest`, without workers."
            )
        if self._peer_group:
            return self._peer_group.rendezvous(size)
        return Rendezvous(size, find_free_port())

    def _create_store_file(self, add_cleanup: Callable[..., None]) -> str:
        if self._peer_group:
            path = self._peer_group.store_file
        else:
            path = temporary_folder() / "store"
            add_cleanup(shutil.rmtree, path.parent, ignore_errors=True)
        path.touch()
        return str(path)

    def _create_rank_config(self, rendezvous: Rendezvous, file_name: str) -> ranks.RankConfig:
        return ranks.RankConfig(
            test_class=ranks.ClassLocation.of(type(self)),
            test_name=unittest_api.method_name(self),
            file_name=file_name,
            run_keywords={"fake_pg": True} if getattr(self, "fake_pg", False) else {},
            rendezvous=rendezvous,
            threads=ranks.threads_per_rank(rendezvous),
            timeout=self._rank_timeout_or_default(),
            import_once=self.import_once,
        )

    def _rank_timeout_or_default(self) -> float:
        return torchrun.default_timeout() if self.rank_timeout is None else self.rank_timeout

    # In the parent: waiting for the ranks instead of calling the test method.

    def run(self, result: Any = None) -> Any:
        """Run the test, as ``unittest.TestCase.run`` does.

        Args:
            result: The ``TestResult`` that gets the outcome. By default a new one is made.
        """
        self._run_started_at = time.monotonic()
        if current_rank_config() or (session := torchrun.join()) is None:
            return super().run(result)
        self._peer_group = peers = torchrun.PeerGroup(session, self.id())
        result = super().run(result)
        # If the other parents are still waiting for this one, a decorator has skipped the test.
        reason = unittest_api.skip_reason(self, getattr(self, unittest_api.method_name(self)))
        reason = reason or f"Skipped on rank {session.placement.rank}"
        peers.report_early_exit(RankMessage(RankStatus.SKIP, reason))
        return result

    @contextlib.contextmanager
    def _running_user_code(self) -> Iterator[None]:
        """Report the block's exception to the other parents, if there are any.

        A ``sys.exit`` with one of the codes in ``TEST_SKIPS`` becomes a skip.
        """
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if self._peer_group:
                text = unittest_api.format_exception(unittest.TestResult(), sys.exc_info(), self)
                self._peer_group.report_early_exit(RankMessage.from_exception(error, text))
            if isinstance(error, SystemExit) and (reason := skip_reason(error)):
                raise unittest.SkipTest(reason) from None
            raise

    def _callSetUp(self) -> None:
        with self._running_user_code():
            super()._callSetUp()  # type: ignore[misc]
            self._after_set_up()

    def _after_set_up(self) -> None:
        """A hook for subclasses that start their ranks without ``_spawn_processes``."""

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        if self._rank_pool is None:
            with self._running_user_code():
                super()._callTestMethod(method)
        # The test method itself may have started the ranks.
        if self._rank_pool is not None:
            seconds, time_limit = self._remaining_time()
            results = self._wait_for_ranks(self._rank_pool, seconds)
            for result in results:
                for device_types in result.texts(RankStatus.FINISHED):
                    registry.used_by_ranks.update(settings.split_names(device_types))
            if error := combine_results(results, time_limit):
                raise_in_test(method, error)
        elif self._peer_group:
            text = "Its parent did not call _spawn_processes."
            self._peer_group.report_early_exit(RankMessage(RankStatus.MISUSE, text))

    def _remaining_time(self) -> tuple[float, str]:
        """Return the seconds that the ranks have from now, and a description of that limit."""
        rank_timeout, run_timeout = self._rank_timeout_or_default(), settings.run_config().timeout
        if run_timeout:
            # Stop the ranks first, or the supervisor would kill the parent and show only its stack.
            elapsed = max(0, time.monotonic() - self._run_started_at)
            remaining = run_timeout - min(_SECONDS_TO_REPORT, run_timeout / 4) - elapsed
            if remaining < rank_timeout:
                return remaining, f"nearly {run_timeout:g} s (--timeout)"
        return rank_timeout, f"{rank_timeout:g} s (rank_timeout)"

    def _wait_for_ranks(self, pool: RankPool, timeout: float) -> list[RankResult]:
        """Wait for the ranks to finish the test, and then for them to exit."""
        deadline = time.monotonic() + timeout
        results = self._gather_results(pool, timeout)
        if not all(result.is_ok for result in results):
            return results
        pool.release()
        return self._gather_results(pool, max(deadline - time.monotonic(), _SECONDS_TO_REPORT / 2))

    def _gather_results(self, pool: RankPool, timeout: float) -> list[RankResult]:
        """Wait for the ranks, and return the result of each, whichever parent started it."""
        if (peers := self._peer_group) is None:
            return pool.wait(timeout)
        return peers.gather_results(pool.wait(timeout, peers.session.is_aborted), timeout)

    # In a rank.

    @classmethod
    def _run(
        cls, rank: int, test_name: str, file_name: str, parent_pipe: Connection, **kwargs: Any
    ) -> None:
        """Run one rank. Override this to do more before or after ``run_test``."""
        test = cls(test_name)
        test.rank, test.file_name = rank, file_name
        test.run_test(test_name, parent_pipe)

    def run_test(self, test_name: str, parent_pipe: Connection) -> None:
        """In a rank: run the test and report to the parent. Return only if the test passed.

        Args:
            test_name: The name of the test method.
            parent_pipe: The connection to the parent, as ``_run`` received it.
        """
        if isinstance(self, DeviceTypeTestBase):
            self._backend.set_up()
        self._run_in_rank(test_name, parent_pipe).linger()
        self._clean_up_rank()

    def _run_in_rank(self, test_name: str, parent_pipe: Connection) -> ranks.RankReporter:
        unittest_api.set_method_name(self, test_name)
        vars(self).update(setUp=self._set_up_rank, tearDown=self._tear_down_rank)
        reporter = ranks.RankReporter(parent_pipe)
        self.run(reporter)
        reporter.finish()
        return reporter

    def _init_default_group(self, backend: str, *, bind_to_gpu: bool = False) -> None:
        """Create the default process group, or skip if its back end has too few GPUs."""
        size, gpu = int(self.world_size), None
        if gpus.needs_gpus(backend):
            gpus.require_gpus(size)
            gpu = gpus.use_gpu(self.local_rank)
        device = gpu if bind_to_gpu else None
        dist.init_process_group(
            backend, self.init_method, rank=self.rank, world_size=size, device_id=device
        )

    def _set_up_rank(self) -> None:
        """What a rank does in place of ``setUp``."""

    def _tear_down_rank(self) -> None:
        """What a rank does in place of ``tearDown``."""

    def _clean_up_rank(self) -> None:
        """What a rank does after its last test."""
        self._run_shared_cleanups()
        self._destroy_default_group()

    def _run_shared_cleanups(self) -> None:
        """Run the class and module cleanups that this rank's tests added. Raise if one fails."""
        self.doClassCleanups()
        unittest.doModuleCleanups()
        for _, error, _ in unittest_api.class_cleanup_errors(type(self)):
            raise error

    def _destroy_default_group(self) -> None:
        if self.destroy_pg_upon_exit and dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()


class DistributedTestBase(MultiProcessTestCase):
    """A ``MultiProcessTestCase`` that starts its ranks itself. A test calls ``create_pg(device)``.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    def setUp(self) -> None:
        """Start the ranks."""
        super().setUp()
        self._spawn_processes()

    def backend(self, device: str) -> str:
        """Return the usual back end of a device, or ``"gloo"`` if it has none.

        Args:
            device: A device or a device type, such as ``"cuda"``.
        """
        return dist.Backend.default_device_backend_map.get(str(device).partition(":")[0], "gloo")

    def create_pg(self, device: str, world_size: int | None = None) -> "dist.ProcessGroup":
        """Create and return the default process group.

        With NCCL or XCCL, the rank's GPU also becomes the default device.

        Args:
            device: The device whose usual back end the group has.
            world_size: The size of the group. The default is ``self.world_size``.
        """
        size, backend = world_size or self.world_size, self.backend(device)
        store = dist.FileStore(self.file_name, size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=size)
        if "nccl" in backend or "xccl" in backend:
            torch.accelerator.set_device_index(self.local_rank)
            torch.set_default_device(torch.device(torch.device(device).type, self.local_rank))
        return torch_distributed.default_group()

    def rank_to_device(self, device: str) -> dict[int, list[int]]:
        """Return a list with one device index for each rank, assigned round-robin.

        Args:
            device: The type of the devices to assign.
        """
        count = torch.get_device_module(device).device_count()
        return {rank: [rank % count] for rank in range(self.world_size)}


def _device_type(test: Any) -> str:
    """Return ``device_type``, which is a class method, or a string in a generated class."""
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
        """Return the device type. By default there is one rank for each device of this type."""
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
        # A rank that failed, or skipped alone, may have left a collective unfinished.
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

    The ranks are in fact processes. Threads would share the state that ``setUpClass`` and ``setUp``
    create, so each rank runs those too, as well as ``tearDown`` and ``tearDownClass``.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    MAIN_THREAD_RANK = MultiProcessTestCase.MAIN_PROCESS_RANK

    world_size = DefaultWorldSize()
    _stores: ClassVar[Iterator["dist.Store"]]
    _served_store: ClassVar["dist.Store | None"] = None
    _group_closers: ClassVar[list[threading.Thread]]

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

    def _create_rank_config(self, rendezvous: Rendezvous, file_name: str) -> ranks.RankConfig:
        """Serve a store, since a ``FileStore`` polls, which adds 10 ms to each test's group.

        It is in the parent so that it outlives any rank that fails.
        """
        config = super()._create_rank_config(rendezvous, file_name)
        if rendezvous.placement or not dist.is_available():
            return config
        if (store := serve_store_on_loopback()) is None:
            return config
        type(self)._served_store = store  # This also closes that of ranks that have failed.
        self.addClassCleanup(setattr, type(self), "_served_store", None)
        return dataclasses.replace(config, store_address=(store.host, store.port))

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        config = current_rank_config()
        address = config and config.store_address
        store = dist.TCPStore(*address) if address else dist.FileStore(rdvz_file, world_size)
        cls._stores = (dist.PrefixStore(str(number), store) for number in itertools.count())
        cls._group_closers = []
        cls.setUpClass()

    def _set_up_rank(self) -> None:
        # Only now is it certain that no rank still uses the last test's group.
        if dist.is_initialized():
            self._group_closers.append(_destroy_group_without_waiting())
        type(self).setUp(self)
        store = next(self._stores)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        self.perThreadSetUp()

    def _tear_down_rank(self) -> None:
        self.perThreadTearDown()
        type(self).tearDown(self)

    def _clean_up_rank(self) -> None:
        for closer in self._group_closers:
            closer.join()
        self._destroy_default_group()
        self.tearDownClass()
        self._run_shared_cleanups()


def _destroy_group_without_waiting() -> threading.Thread:
    """Destroy the default group, and return the thread that drops the last reference to it.

    gloo's destructor waits 20 ms for its threads to end, which is longer than most tests take.
    """
    last_reference = [torch_distributed.default_group()]
    dist.destroy_process_group()
    closer = threading.Thread(target=last_reference.clear, name="devtest gloo cleanup", daemon=True)
    closer.start()
    return closer
