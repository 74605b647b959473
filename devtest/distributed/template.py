"""Forking ranks from a template: a process that has imported the test's module once for them all.

The parent keeps one template, and replaces it when a test would import its module differently. If
the import fails, or leaves something that a fork would lose, each rank imports the module itself.
"""

import atexit
import contextlib
import multiprocessing
import os
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from devtest._base import forking, processes, settings
from devtest._base.processes import ChildProcess, ForkServer
from devtest._compat import cpython
from devtest.core import background
from devtest.devices.fork_safety import keeping_forkable, pausing_garbage_collection
from devtest.distributed import ranks, server
from devtest.distributed.ranks import RankConfig
from devtest.distributed.rendezvous import confine_to_loopback

# pytest changes this for each test, which is no reason to import again.
_TEST_NAME_KEY = "PYTEST_CURRENT_TEST"
_SECONDS_TO_EXIT = 3

Streams = dict[int, Connection]


class _RankRequest(NamedTuple):
    """The arguments of ``rank_main``. The streams follow it, since they cannot be pickled."""

    rank: int
    config: RankConfig
    stream_numbers: list[int]
    stack_file: Path
    server_folder: Path | None
    pytest_test_name: str


# In the parent.


class RankTemplate:
    """The parent's handle on a template.

    Attributes:
        conditions: What the import depended on.
        can_fork: Whether the import has succeeded, and left the process fit to be forked.
    """

    def __init__(self, config: RankConfig, fork_server: ForkServer, streams: Streams) -> None:
        self.conditions = _conditions(config, fork_server)
        # The first operation on a DTensor imports dynamo, as does creating an optimizer.
        server.request_preload(fork_server.folder, "torch._dynamo")
        self._child = ChildProcess(
            fork_server,
            f"{__name__}:_template_main",
            *(config, streams, fork_server.folder),
            environment=settings.child_environment(),
            name="rank template",
        )
        atexit.register(self.stop)  # multiprocessing waits for its children at exit.
        wait(self._child.waitables, config.timeout)
        self.can_fork = bool(self._child.receive())
        if not self.can_fork:
            self.stop()

    def fork(
        self, rank: int, config: RankConfig, streams: Streams, stack_file: Path, folder: Path | None
    ) -> ChildProcess | None:
        """Start a rank with the arguments of ``rank_main``. Return None if the template is dead."""
        test_name = settings.env_text(_TEST_NAME_KEY)
        try:
            request = _RankRequest(rank, config, list(streams), stack_file, folder, test_name)
            child = forking.ForkedChild(self._child, request)
            for stream in streams.values():
                reduction.send_handle(child.pipe, stream.fileno(), child.process.pid)
        except (EOFError, OSError):
            self.conditions = ()  # The next test starts another.
            return None
        return child

    def stop(self) -> None:
        """End the template, after it has run the exit handlers that the import registered."""
        atexit.unregister(self.stop)
        if not self._child.pipe.closed:
            self._child.send(None)
            self._child.process.join(_SECONDS_TO_EXIT)
        processes.stop([self._child])
        self._child.close()


_current: RankTemplate | None = None


def ready_for(config: RankConfig, fork_server: ForkServer, streams: Streams) -> RankTemplate | None:
    """Return a template to fork the ranks from, or None if they must import the module."""
    global _current
    # Under torchrun, a rank's rendezvous has to be set up before the user's code is imported.
    if not (config.import_once and forking.CAN_CHECK) or config.rendezvous.placement:
        return None
    if _current is None or _current.conditions != _conditions(config, fork_server):
        if _current and _current.can_fork:
            _current.stop()
        _current = RankTemplate(config, fork_server, streams)
    return _current if _current.can_fork else None


def _conditions(config: RankConfig, fork_server: ForkServer) -> tuple[object, ...]:
    variables = settings.child_environment(**{_TEST_NAME_KEY: ""})
    module = config.test_class.module, config.test_class.file, config.main_module
    return module, variables, os.getcwd(), config.run_config, config.threads, fork_server


# In the template and its forks.


def _template_main(config: RankConfig, streams: Streams, folder: Path, pipe: Connection) -> None:
    ranks.use_streams(streams)
    module = _import_for_forking(config)
    processes.flush_standard_streams()
    pipe.send(module is not None)
    if module is not None:
        server.preload_before_each_fork(folder)
        if forked := forking.fork_on_request(pipe):
            return _become_rank(module, *forked)
    cpython.run_exit_handlers(join_threads=False)
    os._exit(0)


def _import_for_forking(config: RankConfig) -> ModuleType | None:
    """Return the test's module, or None if a fork would differ from a rank that imports it."""
    confine_to_loopback()
    ranks.set_threads(config)
    with (
        contextlib.suppress(BaseException),  # Each rank will meet the error, and report it.
        settings.use_config(config.run_config),
        background.watching(),
        keeping_forkable() as obstacle,
        pausing_garbage_collection(),
    ):
        module = ranks.import_test_module(config)
        background.raise_failure()
        return None if obstacle() else module
    return None


def _become_rank(module: ModuleType, request: _RankRequest, pipe: Connection) -> None:
    rank, config, stream_numbers, stack_file, server_folder, test_name = request
    multiprocessing.current_process().name = f"rank {rank}"
    if test_name:
        os.environ[_TEST_NAME_KEY] = test_name
    streams = {n: Connection(reduction.recv_handle(pipe), readable=False) for n in stream_numbers}
    ranks.rank_main(rank, config, streams, stack_file, server_folder, pipe, module)
