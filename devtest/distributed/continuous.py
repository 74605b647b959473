"""``MultiProcContinuousTest``: the tests of a class share their ranks and a process group."""

import datetime
import os
import unittest
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from devtest.core.instantiate import DeviceTypeTestBase
from devtest.distributed.case import DefaultSize, MultiProcessTestCase
from devtest.distributed.rank import own_assignment
from devtest.distributed.reports import Kind, Record, Report
from devtest.distributed.requirements import has_backend
from devtest.distributed.verdict import judge
from devtest.distributed.world import World

__unittest = __tracebackhide__ = True

_BUILT_IN_BACKENDS = ("gloo", "mpi", "nccl", "ucc", "xccl")

_worlds: dict[type, World] = {}


def _device_type(test: Any) -> str:
    """It is a class method here, and a string in a class that was generated for a device."""
    return str(test.device_type() if callable(test.device_type) else test.device_type)


def _device_count(test: Any) -> int:
    if isinstance(test.device_type, property):
        test = object.__new__(test)
    return int(torch.get_device_module(_device_type(test)).device_count())


class MultiProcContinuousTest(MultiProcessTestCase):
    """Starts its ranks once, with a process group, and gives them one test after another.

    After a test that goes wrong, the next gets new ranks.
    """

    world_size = DefaultSize(_device_count)
    timeout = datetime.timedelta(seconds=120)
    """The process group's limit for one operation."""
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
        """Return the group's ``pg_options``."""
        return None

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        """In a rank, before its first test: make the default process group."""
        dist.init_process_group(
            cls.backend_str(),
            store=dist.FileStore(rdvz_file, world_size),
            rank=rank,
            world_size=world_size,
            pg_options=cls.opts(),
            timeout=cls.timeout,
        )
        cls.pg = dist.distributed_c10d._get_default_group()

    def _start_processes(self, proc: Callable[..., BaseProcess] | None) -> None:
        cls, meeting = type(self), self._meeting()
        world = _worlds.get(cls)
        if world and not world.is_stopped:
            self._adopt(world)
            world.assign(self._testMethodName)
            return
        assignment = self._assignment(meeting, self._new_file(cls.addClassCleanup))
        world = _worlds[cls] = World()
        cls.addClassCleanup(_dismiss, world, assignment.timeout)
        self._adopt(world)
        world.start(assignment, proc)

    def _spawn_processes(self) -> None:
        """Do nothing: the ranks get the test once ``setUp`` is over."""

    def _after_set_up(self) -> None:
        if own_assignment():
            return
        backend = self.backend_str() if callable(self.backend_str) else self.backend_str
        if backend in _BUILT_IN_BACKENDS and not has_backend(backend):
            raise unittest.SkipTest(f"torch was built without {backend}")
        if self.world_size == 0:
            raise unittest.SkipTest(f"There is no {_device_type(self)} device")
        self._start_processes(None)

    def _hear_out(self, world: World, timeout: float) -> list[Record]:
        records = self._hear(world, timeout)
        # A rank that failed, or skipped alone, may have left the group in mid-operation.
        all_wait = all(record.is_sound and record.exit_code is None for record in records)
        if not all_wait or len({bool(record.said(Kind.SKIP)) for record in records}) > 1:
            world.stop()
        return records

    @classmethod
    def _run(
        cls, rank: int, test_name: str, file_name: str, parent_pipe: Connection, **kwargs: Any
    ) -> None:
        assignment = own_assignment()
        assert assignment is not None
        os.environ["LOCAL_RANK"] = str(assignment.meeting.local_rank(rank))
        cls.rank, cls.rdvz_file = rank, file_name
        cls.world_size = assignment.meeting.size  # type: ignore[assignment]
        if issubclass(cls, DeviceTypeTestBase):
            cls._backend.set_up()
        cls._init_pg(rank, assignment.meeting.size, file_name)
        name: str | None = test_name
        while name is not None:
            test = cls(name)
            test.file_name = file_name
            name = test._run_in_rank(name, parent_pipe).wait()
        test._leave_group()
        parent_pipe.send(Report(Kind.FINISHED))


def _dismiss(world: World, timeout: float) -> None:
    """End the ranks after the last test. One that crashes or hangs now is an error of the class."""
    try:
        if not world.is_stopped:
            world.assign(None)
            if objection := judge(world.listen(timeout), f"{timeout:g} s"):
                raise objection
    finally:
        world.stop()
        world.processes.clear()
