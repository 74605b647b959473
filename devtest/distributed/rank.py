"""Inside a rank: importing the test's class afresh, running it, and reporting to the parent."""

import faulthandler
import functools
import importlib
import importlib.util
import os
import sys
import traceback
import types
import unittest
from dataclasses import dataclass
from multiprocessing.connection import Connection
from os import getpid  # Bound here, since a test may mock os.
from pathlib import Path
from typing import Any, Self

import torch

from devtest._base import processes, settings
from devtest._base.events import RerunNote
from devtest._base.paths import import_from_path
from devtest._compat import cpython, unittest_api
from devtest.core import background
from devtest.devices import registry
from devtest.distributed.preload import request_preload
from devtest.distributed.rendezvous import Rendezvous
from devtest.distributed.results import EXCEPTION_TYPES, RankMessage, RankStatus, skip_reason
from devtest.errors import UsageError

# The wait is limited, since only this rank's exit frees another that is stuck in a collective.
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

    def load(self) -> Any:
        found = _lookup(self._import_module(), self.qualname)
        if found is None:
            raise UsageError(
                f"Importing {self.file} does not define {self.qualname}. Define and instantiate "
                'it outside `if __name__ == "__main__":`, which a rank does not run.'
            )
        return found

    def _import_module(self) -> types.ModuleType:
        if self.module == "__main__" or _file_of(self.module) == os.path.realpath(self.file):
            return importlib.import_module(self.module)
        return import_from_path(self.module, self.file)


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
    """What to run and how. It is the same for all the ranks of one parent."""

    test_class: ClassLocation
    test_name: str
    file_name: str
    run_keywords: dict[str, Any]
    run_config: settings.RunConfig
    rendezvous: Rendezvous
    threads: int | None
    timeout: float


@dataclass(frozen=True)
class SpawnContext:
    """What a rank takes over from its parent, which the fork server is too old to have."""

    streams: dict[int, Connection]
    """The parent's stdout and stderr, by descriptor."""
    main_module: dict[str, Any]
    server_folder: Path | None
    """The fork server's folder, if the rank was forked from it."""

    def redirect_streams(self) -> None:
        for descriptor, stream in self.streams.items():
            with stream:
                os.dup2(stream.fileno(), descriptor)

    def import_main_module(self) -> None:
        try:
            cpython.import_main_module(self.main_module)
        except SystemExit:
            raise UsageError(
                "The main module exited while a rank imported it. "
                'Run the tests under `if __name__ == "__main__":`.'
            ) from None


class _RankExit(SystemExit):
    """Ends a rank that has already reported a failure or a skip."""


_config: RankConfig | None = None


def current_rank_config() -> RankConfig | None:
    """Return this process's configuration if it is a rank, and None otherwise."""
    return _config


def main(
    rank: int, config: RankConfig, context: SpawnContext, stack_file: Path, pipe: Connection
) -> None:
    """The entry point of a rank's process."""
    global _config
    _config = config
    processes.Watchdog()
    descriptor = os.open(stack_file, os.O_WRONLY | os.O_CREAT)
    processes.dump_stacks_on_death(descriptor)
    if sys.platform == "win32":  # There a process gets no signal before it is stopped.
        faulthandler.dump_traceback_later(config.timeout * 0.9, file=descriptor)
    # The system keeps only the lowest byte of a status, so 256 would read as success.
    processes.intercept_exit(lambda status: status if status % 256 else int(status != 0))
    try:
        context.redirect_streams()
        config.rendezvous.configure_rank(rank, config.file_name)
        if config.threads:
            torch.set_num_threads(config.threads)
        registry.switch_on(settings.devices_in_environment())
        context.import_main_module()  # Last, since it may read any of the above.
        _run_test_class(rank, config, pipe)
    except _RankExit:
        pass
    except BaseException as error:
        if isinstance(error, SystemExit) and skip_reason(error) is None:
            raise
        pipe.send(RankMessage.from_exception(error, traceback.format_exc()))
        pipe.send(RankMessage(RankStatus.FINISHED))
    finally:
        if context.server_folder:  # A direct fork of the parent would run the parent's handlers.
            request_preload(context.server_folder)
            cpython.run_exit_handlers()


def _run_test_class(rank: int, config: RankConfig, pipe: Connection) -> None:
    with settings.using(config.run_config), background.watching():
        test_class = config.test_class.load()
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
