"""A rank's process, from its start to its exit.

A rank gets a ``RankConfig``, imports the test's class, and reports through a ``RankReporter``.
"""

import faulthandler
import functools
import importlib.util
import os
import sys
import traceback
import unittest
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from os import getpid  # Bound here, since a test may mock os.
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from devtest._base import processes, settings, simulation_state
from devtest._base.events import RerunNote
from devtest._base.fileio import import_from_path
from devtest._compat import cpython, unittest_api
from devtest.core import background
from devtest.devices import registry
from devtest.distributed import server
from devtest.distributed.rendezvous import Rendezvous
from devtest.distributed.results import EXCEPTION_TYPES, RankMessage, RankStatus
from devtest.errors import UsageError

# How long a finished rank waits for the others. The wait is limited, because a rank that is stuck
# in a collective gets an error only when the finished one exits.
_LINGER_SECONDS = 3


@dataclass(frozen=True)
class ClassLocation:
    """Where a rank finds the test's class, even if pytest imported its file by path."""

    module: str
    file: str
    qualname: str

    @classmethod
    def of(cls, target: type) -> Self:
        module = sys.modules.get(target.__module__)
        file = getattr(module, "__file__", None)
        if file is None or _lookup(module, target.__qualname__) is not target:
            raise UsageError(
                f"A rank cannot import {target.__module__}.{target.__qualname__}. "
                "Define the class at the top level of a file, under its own name."
            )
        return cls(target.__module__, file, target.__qualname__)

    def import_module(self) -> ModuleType:
        if self.module == "__main__" or _file_of(self.module) == os.path.realpath(self.file):
            return importlib.import_module(self.module)
        return import_from_path(self.module, self.file)

    def find_in(self, module: ModuleType) -> Any:
        if (found := _lookup(module, self.qualname)) is None:
            raise UsageError(
                f"Importing {self.file} does not define {self.qualname}. Define and instantiate "
                'it outside `if __name__ == "__main__":`, which a rank does not run.'
            )
        return found


def _lookup(module: object, qualname: str) -> Any:
    names = qualname.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, module)


def _file_of(module: str) -> str | None:
    """Return the file that an ordinary import of ``module`` would load."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return os.path.realpath(spec.origin) if spec and spec.origin else None


@dataclass(frozen=True)
class RankConfig:
    """What to run and how. It is made in the parent, and is the same for all its ranks."""

    test_class: ClassLocation
    test_name: str
    file_name: str
    run_keywords: dict[str, Any]
    rendezvous: Rendezvous
    threads: int | None
    timeout: float
    import_once: bool
    """Whether to fork the ranks from a template, which has imported the test's module."""
    store_address: tuple[str, int] | None = None
    """The host and port of a store that the parent serves, if it serves one."""
    run_config: settings.RunConfig = field(default_factory=settings.run_config)
    main_module: dict[str, Any] = field(default_factory=cpython.main_module_location)


def threads_per_rank(rendezvous: Rendezvous) -> int | None:
    """Divide the parent's threads among its ranks, or return None if the test has set a number."""
    threads = torch.get_num_threads()
    if settings.env_text("OMP_NUM_THREADS") not in ("", str(threads)):
        return None
    return max(1, threads // max(1, len(rendezvous.own_ranks)))


class _RankExit(SystemExit):
    """Ends a rank that has already reported a failure or a skip."""


_config: RankConfig | None = None


def current_rank_config() -> RankConfig | None:
    """Return this process's configuration if it is a rank, and None otherwise."""
    return _config


def local_rank_of(rank: int) -> int:
    """Return this rank's number on its machine, given its number among all ranks."""
    return _config.rendezvous.local_rank(rank) if _config else rank


def rank_main(
    rank: int,
    config: RankConfig,
    streams: dict[int, Connection],
    stack_file: Path,
    server_folder: Path | None,
    pipe: Connection,
    module: ModuleType | None = None,
) -> None:
    """The entry point of a rank's process.

    ``streams`` are the parent's current stdout and stderr, by descriptor. ``server_folder`` is None
    unless the rank is a fork of the server or of a template. ``module`` is the test's module, if a
    template has imported it.
    """
    global _config
    _config = config
    processes.Watchdog()
    descriptor = os.open(stack_file, os.O_WRONLY | os.O_CREAT)
    processes.dump_stacks_on_death(descriptor)
    if sys.platform == "win32":  # Windows sends no signal before it stops a process.
        faulthandler.dump_traceback_later(config.timeout * 0.9, file=descriptor)
    # The system keeps only the lowest byte of a status, so 256 would read as success.
    processes.intercept_exit(lambda status: status if status % 256 else int(status != 0))
    try:
        use_streams(streams)
        config.rendezvous.configure_rank(rank, config.file_name)
        with settings.use_config(config.run_config), background.watching():
            if module is None:
                set_threads(config)
                module = import_test_module(config)
            _run_test_class(config.test_class.find_in(module), rank, config, pipe)
    except _RankExit:
        pass
    except BaseException as error:
        message = RankMessage.from_exception(error, traceback.format_exc())
        if isinstance(error, SystemExit) and message.status != RankStatus.SKIP:
            raise
        pipe.send(message)
        pipe.send(RankMessage(RankStatus.FINISHED))
    finally:
        if server_folder:  # A direct fork of the parent would run the parent's handlers.
            server.request_preload(server_folder)
            cpython.run_exit_handlers()


def use_streams(streams: dict[int, Connection]) -> None:
    """Put each stream in place of the descriptor that is its key."""
    for number, stream in streams.items():
        with stream:
            os.dup2(stream.fileno(), number)


def set_threads(config: RankConfig) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)


def import_test_module(config: RankConfig) -> ModuleType:
    """Enable the run's devices, and import the main module and then the test's."""
    simulation_state.enable()
    registry.try_load_plugins(settings.devices_in_environment())
    try:
        cpython.import_main_module(config.main_module)
    except SystemExit:
        raise UsageError(
            "The main module exited while a rank imported it. "
            'Run the tests under `if __name__ == "__main__":`.'
        ) from None
    return config.test_class.import_module()


def _run_test_class(test_class: Any, rank: int, config: RankConfig, pipe: Connection) -> None:
    # The parent has imported the file too, and runs the cleanups that the import registers.
    unittest_api.class_cleanups(test_class).clear()
    unittest_api.module_cleanups().clear()
    test_class._run(rank, config.test_name, config.file_name, pipe, **config.run_keywords)
    background.wait_for_threads()
    background.raise_failure()


class RankReporter(unittest.TestResult):
    """Sends each outcome to the parent as it happens, so that a later crash cannot lose it.

    The parent decides whether a failure was expected, once it has the results of every rank.
    """

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._pid = pipe, getpid()
        self._reported: set[RankStatus] = set()

    def _report(self, message: RankMessage) -> None:
        self._reported.add(message.status)
        self._pipe.send(message)

    def addError(self, test: unittest.TestCase, err: Any, heading: str = "") -> None:
        # The parent adds the command that reruns the test, since only it knows the runner.
        if notes := getattr(err[1], "__notes__", None):
            notes[:] = [note for note in notes if not isinstance(note, RerunNote)]
        text = unittest_api.format_exception(self, err, test)
        self._report(RankMessage.from_exception(err[1], heading + text))

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err, f"In subtest {unittest_api.subtest_label(subtest)}\n")

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._report(RankMessage(RankStatus.SKIP, reason))

    def finish(self) -> None:
        """Tell the parent that the test is over, and exit if it failed."""
        if not self.testsRun:
            advice = "Its `run` never started it. Call `super().run(result)`."
            self._report(RankMessage(RankStatus.MISUSE, advice))
        processes.flush_standard_streams()
        has_failed = not self._reported.isdisjoint(EXCEPTION_TYPES)
        if getpid() != self._pid:  # The test forked, and its child has run on to here.
            os._exit(has_failed)
        self._pipe.send(RankMessage(RankStatus.FINISHED, ",".join(registry.used_types())))
        if has_failed:
            raise _RankExit

    def wait_for_next_test(self, seconds: float | None = None) -> str | None:
        """Wait until all ranks have finished. Return the name of another test, if there is one."""
        self._pipe.send(RankMessage(RankStatus.WAITING))
        return self._pipe.recv() if self._pipe.poll(seconds) else None

    def linger(self) -> None:
        """Wait for the other ranks, which may still be connecting to this one. Exit on a skip."""
        self.wait_for_next_test(_LINGER_SECONDS)
        if self._reported:
            raise _RankExit
