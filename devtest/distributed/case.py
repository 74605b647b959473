"""``MultiProcessTestCase``: a test that runs once in each of several processes."""

import contextlib
import copy
import functools
import math
import shutil
import sys
import time
import unittest
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from devtest._base import settings
from devtest._base.forkserver import temporary_folder
from devtest.core.instantiate import DeviceTypeTestBase
from devtest.core.invoke import raise_from
from devtest.core.testcase import TestCase
from devtest.devices import selection
from devtest.distributed import torchrun
from devtest.distributed.fellows import Fellows
from devtest.distributed.launch import ClassAddress
from devtest.distributed.meeting import Meeting
from devtest.distributed.rank import Assignment, Reporter, own_assignment, run_shared_cleanups
from devtest.distributed.reports import Kind, Record, Report
from devtest.distributed.requirements import skip_reason
from devtest.distributed.verdict import judge
from devtest.distributed.world import World
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

DEFAULT_WORLD_SIZE = 4
_SECONDS_TO_REPORT = 3


class DefaultSize:
    """The ``world_size`` of a class that names none: all of torchrun's ranks, or ``otherwise``."""

    def __init__(self, otherwise: Callable[[Any], int]) -> None:
        self._otherwise = otherwise

    def __get__(self, test: object, owner: type) -> int:
        if assignment := own_assignment():
            return assignment.meeting.size
        place = torchrun.placement()
        return place.size if place else self._otherwise(test or owner)


class MultiProcessTestCase(TestCase):
    """Runs each test in ``world_size`` processes, and passes only if it passes in all of them.

    Call ``self._spawn_processes()`` in ``setUp``; without that, the test runs in this process.
    ``setUp`` and ``tearDown`` run in the parent alone. A rank imports the class afresh, and finds
    its number in ``rank`` and the path for a file store in ``file_name``.

    Under torchrun, each of its processes is the parent of one rank, and all reach one verdict.
    """

    MAIN_PROCESS_RANK = -1
    TEST_ERROR_EXIT_CODE = 10

    stops_on_device_fault = False
    rank = MAIN_PROCESS_RANK
    processes: Sequence[BaseProcess] = ()
    _world: World | None = None
    _fellows: Fellows | None = None
    _started = math.inf

    world_size = DefaultSize(lambda test: DEFAULT_WORLD_SIZE)
    destroy_pg_upon_exit = True
    """Whether a rank that passed destroys the default process group."""
    rank_timeout: float | None = None
    """Seconds for the ranks to end; by default ``DISTRIBUTED_TESTS_DEFAULT_TIMEOUT``, or 300."""

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def local_rank(self) -> int:
        """This rank's number on its machine, which picks its GPU."""
        assignment = own_assignment()
        return assignment.meeting.local_rank(self.rank) if assignment else self.rank

    @functools.cached_property
    def file_name(self) -> str:
        """An empty file that the ranks share, and that is removed afterwards."""
        self.addCleanup(delattr, self, "file_name")
        return self._new_file(self.addCleanup)

    def _new_file(self, add_cleanup: Callable[..., None]) -> str:
        if self._fellows:
            path = self._fellows.store_file
        else:
            path = temporary_folder() / "store"
            add_cleanup(shutil.rmtree, path.parent, ignore_errors=True)
        path.touch()
        return str(path)

    def _current_test_name(self) -> str:
        return self._testMethodName

    def _spawn_processes(self) -> None:
        """Start the ranks. They see the environment, directory and ``sys.path`` of this moment."""
        self._start_processes(None)

    def _fork_processes(self) -> None:
        """An older name for ``_spawn_processes``."""
        self._spawn_processes()

    def _start_processes(self, proc: Callable[..., BaseProcess] | None) -> None:
        """Start the ranks with ``proc``, the ``Process`` class of a multiprocessing context."""
        if own_assignment() or self._world is not None:
            raise UsageError(
                f"{self.id()} has started its ranks already. Call _spawn_processes once, in setUp."
            )
        assignment = self._assignment(self._meeting(), self.file_name)
        world = World()
        self.addCleanup(world.stop)
        self._adopt(world)
        world.start(assignment, proc)

    def _adopt(self, world: World) -> None:
        self._world, self.processes = world, world.processes
        # A runner may keep every test, and each Process object holds descriptors.
        self.addCleanup(vars(self).update, _world=None, processes=())

    def _meeting(self) -> Meeting:
        if (size := int(self.world_size)) < 1:
            raise UsageError(f"{self.id()} has world_size {size}. Make it 1 or more, or skip.")
        if torchrun.is_worker():
            raise UsageError(
                f"{self.id()} runs in a worker under torchrun, where each process must run every "
                "test itself. Use `torchrun test_foo.py` or `torchrun -m pytest`, without workers."
            )
        return self._fellows.agree(size) if self._fellows else Meeting.here(size)

    def _assignment(self, meeting: Meeting, file_name: str) -> Assignment:
        return Assignment(
            test_class=ClassAddress.of(type(self)),
            test_name=self._testMethodName,
            file_name=file_name,
            run_keywords={"fake_pg": True} if getattr(self, "fake_pg", False) else {},
            options=settings.run_config(),
            meeting=meeting,
            threads=meeting.threads_per_rank(),
            timeout=self._seconds_for_ranks(),
        )

    def _seconds_for_ranks(self) -> float:
        return torchrun.default_timeout() if self.rank_timeout is None else self.rank_timeout

    def run(self, result: Any = None) -> Any:
        self._started = time.monotonic()
        if own_assignment() or (launch := torchrun.join()) is None:
            return super().run(result)
        self._fellows = Fellows(launch, self.id())
        result = super().run(result)
        # If it has come this far without a word to the others, a decorator has skipped it.
        holders = (self, getattr(self, self._testMethodName))
        reasons = (getattr(holder, "__unittest_skip_why__", "") for holder in holders)
        rank = launch.place.rank
        self._excuse(Report(Kind.SKIP, next(filter(None, reasons), f"Skipped on rank {rank}")))
        return result

    def _excuse(self, report: Report) -> None:
        if self._fellows:
            self._fellows.excuse(report)

    @property
    def _device_of_a_rank(self) -> object:
        """For marks, in the parent: ``device`` is often a property that fails for rank -1."""
        stand_in = copy.copy(self)
        stand_in.rank = stand_in.local_rank = 0
        return getattr(stand_in, "device", None)

    @contextlib.contextmanager
    def _outside_ranks(self) -> Iterator[None]:
        """Around the user's code: the other parents hear what it raises, and exit codes skip."""
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if self._fellows:
                formatter: Any = unittest.TestResult()
                self._excuse(Report.of(error, formatter._exc_info_to_string(sys.exc_info(), self)))
            if isinstance(error, SystemExit) and (reason := skip_reason(error)):
                raise unittest.SkipTest(reason) from None
            raise

    def _callSetUp(self) -> None:
        with self._outside_ranks():
            super()._callSetUp()  # type: ignore[misc]
            self._after_set_up()

    def _after_set_up(self) -> None:
        """The place to start ranks without being asked."""

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        if self._world is None:
            with self._outside_ranks():
                super()._callTestMethod(method)
        if self._world is None:
            self._excuse(Report(Kind.MISUSE, "Its parent did not call _spawn_processes."))
            return
        seconds, limit = self._time_limit()
        records = self._hear_out(self._world, seconds)
        for report in (each for record in records for each in record.said(Kind.FINISHED)):
            selection.used_by_ranks.update(settings.split_names(report.text))
        if objection := judge(records, limit):
            raise_from(method, objection)

    def _time_limit(self) -> tuple[float, str]:
        """Return the seconds that the ranks have from now, and the name of that limit."""
        own, run = self._seconds_for_ranks(), settings.run_config().timeout
        if run:
            # A supervisor would kill this process, and have only its stack to show.
            left = run - min(_SECONDS_TO_REPORT, run / 4) - max(0, time.monotonic() - self._started)
            if left < own:
                return left, f"nearly {run:g} s (--timeout)"
        return own, f"{own:g} s (rank_timeout)"

    def _hear_out(self, world: World, timeout: float) -> list[Record]:
        """Wait for the ranks to finish the test, and then for them to end."""
        deadline = time.monotonic() + timeout
        records = self._hear(world, timeout)
        if not all(record.is_sound for record in records):
            return records
        world.release()
        return self._hear(world, max(deadline - time.monotonic(), _SECONDS_TO_REPORT / 2))

    def _hear(self, world: World, timeout: float) -> list[Record]:
        """Wait for the ranks, and return the record of each, wherever it ran."""
        if (fellows := self._fellows) is None:
            return world.listen(timeout)
        return fellows.share(world.listen(timeout, fellows.launch.is_alarmed), timeout)

    @classmethod
    def _run(
        cls, rank: int, test_name: str, file_name: str, parent_pipe: Connection, **kwargs: Any
    ) -> None:
        """What a rank does. Override it to do more before or after ``run_test``."""
        test = cls(test_name)
        test.rank, test.file_name = rank, file_name
        test.run_test(test_name, parent_pipe)

    def run_test(self, test_name: str, parent_pipe: Connection) -> None:
        """In a rank: run the test and report to the parent. It returns only if the test passed."""
        if isinstance(self, DeviceTypeTestBase):
            self._backend.set_up()
        self._run_in_rank(test_name, parent_pipe).linger()
        self._leave_group()

    def _run_in_rank(self, test_name: str, parent_pipe: Connection) -> Reporter:
        self._testMethodName = test_name
        vars(self).update(setUp=self._set_up_rank, tearDown=self._tear_down_rank)
        reporter = Reporter(parent_pipe)
        self.run(reporter)
        reporter.finish()
        return reporter

    def _set_up_rank(self) -> None:
        """What a rank does in place of ``setUp``."""

    def _tear_down_rank(self) -> None:
        """What a rank does in place of ``tearDown``."""

    def _leave_group(self) -> None:
        run_shared_cleanups(type(self))
        self._destroy_group()

    def _destroy_group(self) -> None:
        if self.destroy_pg_upon_exit and dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
