"""``MultiProcessTestCase``: a test that runs once in each of several processes."""

import ast
import functools
import inspect
import tempfile
import unittest
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from devtest import settings
from devtest.case.base import TestCase
from devtest.distributed.launch import ClassAddress, process_class
from devtest.distributed.rank import Assignment, Reporter, is_rank
from devtest.distributed.requirements import skip_reason
from devtest.distributed.world import World
from devtest.errors import UsageError
from devtest.generate.device_case import DeviceTypeTestBase

__unittest = __tracebackhide__ = True

TIMEOUT_KEY = "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT"


class MultiProcessTestCase(TestCase):
    """Runs each test in ``world_size`` processes, and passes only if it passes in all of them.

    Call ``self._spawn_processes()`` in ``setUp``; without that, the test runs in this process.
    ``setUp`` and ``tearDown`` run in the parent alone. A rank imports the class afresh, and finds
    its number in ``rank`` and the path for a file store in ``file_name``.
    """

    MAIN_PROCESS_RANK = -1

    stops_on_device_fault = False
    rank = MAIN_PROCESS_RANK
    processes: Sequence[BaseProcess] = ()
    _world: World | None = None

    world_size = 4
    destroy_pg_upon_exit = True
    """Whether a rank that passed destroys the default process group."""
    rank_timeout: float | None = None
    """Seconds for the ranks to end; by default ``DISTRIBUTED_TESTS_DEFAULT_TIMEOUT``, or 300."""

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def file_name(self) -> str:
        """An empty file that the ranks share, and that is removed after the test."""
        path = self._rank_folder / "store"
        path.touch()
        self.addCleanup(delattr, self, "file_name")
        return str(path)

    @functools.cached_property
    def _rank_folder(self) -> Path:
        self.addCleanup(delattr, self, "_rank_folder")
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="devtest-")))

    def _spawn_processes(self) -> None:
        """Start the ranks. They see the environment, directory and ``sys.path`` of this moment."""
        self._start_processes(process_class())

    def _fork_processes(self) -> None:
        """An older name for ``_spawn_processes``."""
        self._spawn_processes()

    def _start_processes(self, proc: Callable[..., BaseProcess]) -> None:
        """Start the ranks with ``proc``, the ``Process`` class of a multiprocessing context."""
        if is_rank() or self._world is not None:
            raise UsageError(
                f"{self.id()} has started its ranks already. Call _spawn_processes once, in setUp."
            )
        if (size := int(self.world_size)) < 1:
            raise UsageError(f"{self.id()} has world_size {size}. Make it 1 or more, or skip.")
        world = World(self._assignment())
        self._world, self.processes = world, world.processes
        self.addCleanup(delattr, self, "_world")
        self.addCleanup(world.stop)
        world.start(size, proc)

    def _assignment(self) -> Assignment:
        timeout = self.rank_timeout
        if timeout is None:
            timeout = settings.parse_number(settings.text(TIMEOUT_KEY) or "300", TIMEOUT_KEY)
        return Assignment(
            test_class=ClassAddress.of(type(self)),
            test_name=self._testMethodName,
            file_name=self.file_name,
            run_keywords={"fake_pg": True} if getattr(self, "fake_pg", False) else {},
            options=settings.run_options(),
            folder=self._rank_folder,
            timeout=timeout,
        )

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        if self._world is None:
            try:
                super()._callTestMethod(method)
            except SystemExit as request:
                if (reason := skip_reason(request)) is None:
                    raise
                raise unittest.SkipTest(reason) from None
        if self._world is not None and (objection := self._world.finish()):
            _raise_from(method, objection)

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
        self._testMethodName = test_name
        vars(self).update(setUp=lambda: None, tearDown=lambda: None)
        if isinstance(self, DeviceTypeTestBase):
            self._backend.set_up()
        reporter = Reporter(parent_pipe)
        self.run(reporter)
        reporter.finish()
        if self.destroy_pg_upon_exit and dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()


def _raise_from(method: Callable[[], object], error: Exception) -> None:
    """Raise as if from the first line of ``method``, which the parent itself never enters.

    A traceback then points at the test. Without one frame of the user's, pytest shows unittest's.
    """
    body = getattr(inspect.unwrap(method), "__code__", None)
    if body is None:
        raise error
    tree = ast.parse("raise error")
    for node in ast.walk(tree):
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = compile(tree, body.co_filename, "exec")
    exec(code.replace(co_name=body.co_name, co_firstlineno=body.co_firstlineno), {"error": error})
