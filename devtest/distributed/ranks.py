"""The processes that are a test's ranks, from their start to their exit.

In the parent, a ``RankPool`` starts the ranks, collects their results and stops them. They are
forked from a server that has imported torch, and each slow module that the parent or an earlier
rank has used. Each rank imports the test's class afresh, and reports through a ``RankReporter``.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib.util
import os
import shutil
import sys
import time
import traceback
import unittest
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from os import getpid  # Bound here, since a test may mock os.
from pathlib import Path
from typing import Any, Self

import torch

from devtest._base import processes, settings, simulation_state
from devtest._base.events import RerunNote
from devtest._base.fileio import import_from_path
from devtest._base.processes import ChildProcess, ForkServer
from devtest._compat import cpython, torch_state, unittest_api
from devtest.core import background
from devtest.devices import registry
from devtest.distributed.rendezvous import Rendezvous
from devtest.distributed.results import EXCEPTION_TYPES, RankMessage, RankResult, RankStatus
from devtest.errors import UsageError

# After one rank has failed, the others get this long to report failures of their own.
_GRACE_SECONDS = 1.0
# Polling is needed because a process that a rank forked may keep its pipes open after it exits.
_POLL_SECONDS = 0.2
# How long a finished rank waits for the others. The wait is limited, because a rank that is stuck
# in a collective gets an error only when the finished one exits.
_LINGER_SECONDS = 3
# Windows cannot send a descriptor, and there each rank inherits stdout and stderr anyway.
_STREAMS = () if sys.platform == "win32" else (1, 2)

# torch and its libraries read the variables with these prefixes on import, except _READ_LATER.
_READ_AT_IMPORT = (
    *("TORCH", "PYTORCH", "PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "ATEN_"),
    settings.SIMULATE_KEY,
)
_READ_LATER = ("TORCH_NCCL_", "TORCHELASTIC_")

# The fork server always imports these. None of them initializes a device.
_PRELOAD = ("numpy.random", "devtest.distributed.case")
# It imports these once the parent or a rank has used them. Each takes up to a second, and torch
# imports some of them lazily: creating an optimizer imports dynamo.
_PRELOAD_ON_REQUEST = (
    "devtest.cli.script",
    "devtest.core.generation.parameters",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor",
)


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
        if self.module == "__main__" or _file_of(self.module) == os.path.realpath(self.file):
            module = importlib.import_module(self.module)
        else:
            module = import_from_path(self.module, self.file)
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


# In the parent.


class RankPool:
    """The ranks that are this process's children."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self.is_stopped = False
        self._results: dict[ChildProcess, RankResult] = {}
        self._folder = processes.temporary_folder()
        # Ctrl-C skips a test's cleanups, and multiprocessing waits for its children at exit.
        atexit.register(self.stop)

    def start(self, config: RankConfig, process_class: processes.ProcessClass | None) -> None:
        """Start the ranks: from the fork server, unless ``process_class`` is given."""
        if not config.rendezvous.own_ranks:
            return
        server = _current_server()
        server_folder = server.folder if processes.CAN_FORK and process_class is None else None
        # A Connection is the standard library's way to send a descriptor. It closes when dropped.
        streams = {number: Connection(os.dup(number), readable=False) for number in _STREAMS}
        for rank in config.rendezvous.own_ranks:
            args = (rank, config, streams, self._stack_file(rank), server_folder)
            child = ChildProcess(
                server,
                f"{__name__}:_rank_main",
                *args,
                environment=settings.child_environment(),
                name=f"rank {rank}",
                process_class=process_class,
            )
            self.processes.append(child.process)
            self._results[child] = RankResult(rank)

    def assign(self, test_name: str | None) -> None:
        """Clear the results, and give the waiting ranks another test. None tells them to exit."""
        for child, result in self._results.items():
            self._results[child] = RankResult(result.rank)
            child.send(test_name)

    def release(self) -> None:
        """Tell waiting ranks to exit. What they report until then counts for the same test."""
        for child, result in self._results.items():
            result.messages = [m for m in result.messages if m.status != RankStatus.WAITING]
            child.send(None)

    def wait(self, timeout: float, is_aborted: Callable[[], bool] = bool) -> list[RankResult]:
        """Return the results once no rank is running, one has failed, or the time is up.

        If any rank is still running then, all are stopped. ``is_aborted`` says whether a rank of
        another parent has failed.
        """
        results = list(self._results.values())
        deadline = time.monotonic() + timeout
        while (running := self._poll()) and (remaining := deadline - time.monotonic()) > 0:
            if any(result.ends_the_test for result in results) or is_aborted():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            waitables = [each for child in running for each in child.waitables]
            wait(waitables, min(remaining, _POLL_SECONDS))
        if running:
            self._stop_processes()
        for result in results:
            with contextlib.suppress(FileNotFoundError):
                result.stack_dump = self._stack_file(result.rank).read_text(errors="replace")
        return results

    def stop(self) -> None:
        """End every rank, and whatever it started."""
        atexit.unregister(self.stop)
        self._stop_processes()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _poll(self) -> list[ChildProcess]:
        """Update the results, and return the ranks that are still running."""
        for child, result in self._results.items():
            # The exit code comes first, so that no message sent before the exit is missed.
            result.exit_code = child.exit_code
            result.messages += iter(child.receive, None)
        return [child for child, result in self._results.items() if result.is_running]

    def _stop_processes(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            processes.stop(list(self._results))
            for child in self._results:
                child.close()

    def _stack_file(self, rank: int) -> Path:
        return self._folder / f"stack-{rank}.txt"


# The fork server.

_server: ForkServer | None = None
_server_variables: dict[str, str] = {}


def _current_server() -> ForkServer:
    """Return a server that imports torch under the variables that a new process would see."""
    global _server, _server_variables
    variables = {
        key: value
        for key, value in settings.child_environment().items()
        if key.startswith(_READ_AT_IMPORT) and not key.startswith(_READ_LATER)
    }
    if _server is None or variables != _server_variables:
        if _server:
            _server.release()
        _server = ForkServer([*_PRELOAD, f"{__name__}:_serve_preload_requests"])
        _server_variables = variables
    _request_preload(_server.folder)
    return _server


def _request_preload(server_folder: Path) -> None:
    """Ask the server to import, before its next fork, the slow modules that this process uses.

    A request is an empty file, named after the module, in the server's folder.
    """
    for name in _PRELOAD_ON_REQUEST:
        if name in sys.modules:
            with contextlib.suppress(OSError):
                (server_folder / name).touch()


def _serve_preload_requests() -> None:
    """In the server: arrange to import the requested modules before each fork."""
    folder = Path(settings.env_text(settings.SERVER_FOLDER_KEY))
    server_pid, pending = os.getpid(), set(_PRELOAD_ON_REQUEST)

    def run_preloads() -> None:
        if os.getpid() != server_pid:
            return
        requested = [name for name in sorted(pending) if (folder / name).exists()]
        pending.difference_update(requested)  # is_safe_to_import forks, so this hook reruns.
        for name in filter(is_safe_to_import, requested):
            importlib.import_module(name)
            cpython.share_exit_handlers_with_forks()
        gc.freeze()  # Otherwise a rank's garbage collector would copy the shared pages.

    # Without this, torch.cuda.is_available() in the server makes CUDA unusable in every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.register_at_fork(before=run_preloads)


def is_safe_to_import(name: str) -> bool:
    """Find out, in a throwaway child, whether forks can still use the GPU after the import."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return True

    def import_and_check() -> bool:
        importlib.import_module(name)
        return _is_true_in_fork(lambda: not torch_state.is_in_bad_fork(accelerator.type))

    return _is_true_in_fork(import_and_check)


def _is_true_in_fork(predicate: Callable[[], bool]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(not predicate())
    finally:
        os._exit(1)


# In a rank.


class _RankExit(SystemExit):
    """Ends a rank that has already reported a failure or a skip."""


_config: RankConfig | None = None


def current_rank_config() -> RankConfig | None:
    """Return this process's configuration if it is a rank, and None otherwise."""
    return _config


def _rank_main(
    rank: int,
    config: RankConfig,
    streams: dict[int, Connection],
    stack_file: Path,
    server_folder: Path | None,
    pipe: Connection,
) -> None:
    """The entry point of a rank's process.

    ``streams`` are the parent's current stdout and stderr, by descriptor. ``server_folder`` is None
    unless the rank was forked from the server.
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
        for number, stream in streams.items():
            with stream:
                os.dup2(stream.fileno(), number)
        config.rendezvous.configure_rank(rank, config.file_name)
        if config.threads:
            torch.set_num_threads(config.threads)
        simulation_state.enable()
        registry.try_load_plugins(settings.devices_in_environment())
        _run_test_class(rank, config, pipe)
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
            _request_preload(server_folder)
            cpython.run_exit_handlers()


def _run_test_class(rank: int, config: RankConfig, pipe: Connection) -> None:
    try:
        cpython.import_main_module(config.main_module)
    except SystemExit:
        raise UsageError(
            "The main module exited while a rank imported it. "
            'Run the tests under `if __name__ == "__main__":`.'
        ) from None
    with settings.use_config(config.run_config), background.watching():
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
