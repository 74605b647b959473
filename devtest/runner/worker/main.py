"""A worker: a process that loads a file or a pytest project, and runs the tests it is handed.

``main`` is its entry point. ``WorkerSession`` gets the names of tests from the supervisor,
and ``Journal`` writes the files from which the supervisor can explain any crash.
"""

import contextlib
import ctypes
import faulthandler
import importlib.util
import io
import multiprocessing
import os
import pkgutil
import shutil
import site
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from os import ftruncate, write
from pickle import dumps
from time import monotonic
from typing import Any, NoReturn

import numpy as np
import torch

from devtest import torch_suites
from devtest._base import call_journal, events, forking, processes, settings, simulation_state
from devtest._base.events import OutputCaptured, SessionError, TestFinished, TestParams
from devtest._base.running_test import sample_totals
from devtest._base.settings import RunConfig
from devtest._compat import cpython
from devtest.core import background
from devtest.devices import registry
from devtest.errors import BadOption, UsageError
from devtest.runner import coverage_data, protocol
from devtest.runner.capture import WorkerOutput
from devtest.runner.protocol import JournalEntry, Phase, StepStarted, WorkerFiles, WorkerSpec
from devtest.runner.worker.collection import TestFilter
from devtest.runner.worker.debugger import use_terminal_of_supervisor
from devtest.runner.worker.executor import Backend, background_errors, error_info, is_skip
from devtest.sim.triton import hooks as triton_hooks

__unittest = True

_LOADER_MODULES = (
    *("devtest.runner.worker.", "devtest._base.introspection", "devtest._base.fileio"),
    *("functools", "importlib", "_frozen_importlib", "runpy"),
)
_NO_PARAMS = TestParams()
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


class Journal:
    """Writes a worker's files. Creating it redirects this process's stdout and stderr."""

    def __init__(self, files: WorkerFiles) -> None:
        self._files = files
        self._entries = os.open(files.journal, _APPEND)
        self._crash_stack = os.open(files.crash_stack, _APPEND)
        self._sampled_stack = os.open(files.sampled_stack, _APPEND)
        self._output = WorkerOutput(files)
        self._step: StepStarted | None = None
        self._previous_step: StepStarted | None = None
        self._pid = os.getpid()
        self.crashes: dict[str, list[call_journal.CrashedCall]] = {}
        """The ``crashes`` of the current batch."""
        call_journal.open_journal(files.last_call, self.emit)
        self._capture_output()
        self.dump_stacks_on_death()

        def dump_stack(code: int) -> int:
            faulthandler.dump_traceback(self._crash_stack)
            return code

        processes.intercept_exit(dump_stack)
        self._watchdog = processes.Watchdog(
            self._sample_stack, lambda: shutil.rmtree(files.journal.parent, ignore_errors=True)
        )

    def dump_stacks_on_death(self) -> None:
        """Point faulthandler at our file. Call it again after something else has redirected it."""
        processes.dump_stacks_on_death(self._crash_stack)

    def emit(self, entry: JournalEntry) -> None:
        if _getpid() != self._pid:  # A test forked, and its child has returned from the test.
            _exit_forked_child(entry)
        data = dumps(events.with_simulation(entry, simulation_state.enabled()))
        while data:
            data = data[write(self._entries, data) :]

    def begin(
        self, phase: Phase, name: str, params: TestParams = _NO_PARAMS, file: str = ""
    ) -> None:
        is_test = phase is Phase.TESTING
        call_journal.begin_step(self.crashes.get(name, ()) if is_test else (), is_test=is_test)
        self._step = StepStarted(phase.value, name, params, file)
        self.emit(self._step)
        self._watchdog.ensure_running()

    def run_step(
        self, phase: Phase, name: str, params: TestParams, step: Callable[[], object]
    ) -> None:
        self.begin(phase, name, params)
        step()

    def take_output(self) -> str:
        self._step = None  # The step is over, so its stack need not be sampled.
        return self._output.take() if _getpid() == self._pid else ""

    def track_opened_files(self) -> None:
        """From now on, report each file that is read and that belongs to no installed package."""
        installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
        folders = (*installed, "/proc", "/sys", "/dev", self._files.journal.parent)
        ignored = tuple(os.path.join(folder, "") for folder in folders)
        seen = set()

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "open" or not isinstance(arguments[0], str | os.PathLike):
                return
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.endswith(".pyc"):
                with contextlib.suppress(ValueError):
                    path = importlib.util.source_from_cache(path)
            if path not in seen and not path.startswith(ignored) and _getpid() == self._pid:
                seen.add(path)
                if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    self.emit(protocol.FileOpened(path))

        sys.addaudithook(hook)

    def _capture_output(self) -> None:
        """Capture both streams, unbuffered so that a crash loses nothing."""
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(self._output.descriptor, descriptor)
            raw = io.FileIO(descriptor, "w", closefd=False)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)

    def _sample_stack(self) -> None:
        """Save the stack of a step that has lasted a while, in case SIGKILL ends it."""
        step, previous, self._previous_step = self._step, self._previous_step, self._step
        if step and step is previous:
            with contextlib.suppress(OSError):
                ftruncate(self._sampled_stack, 0)
                write(self._sampled_stack, f"{step.name!a}\n".encode())
                faulthandler.dump_traceback(self._sampled_stack)


def _exit_forked_child(entry: JournalEntry) -> NoReturn:
    """End a test's forked child with the status that unittest would give it."""
    if isinstance(entry, TestFinished) and entry.outcome in events.FAILING_OUTCOMES:
        write(2, "".join(each.text for each in entry.incidents).encode(errors="backslashreplace"))
        _exit(1)
    _exit(0)


# Bound now, since a test may leave a mock in their place.
_getpid, _exit = os.getpid, os._exit


class WorkerSession:
    """The argument of a loader, which imports the file, collects its tests and calls ``serve``."""

    def __init__(self, spec: WorkerSpec, pipe: Connection) -> None:
        self.device_types: set[str | None] = set()
        """With ``--device``, the types that the file has tests for, before any filter."""
        self.final_test: str | None = None
        """The test of the current batch after which no other is expected, if there is one."""
        self._take_over(spec, pipe)

    def _take_over(self, spec: WorkerSpec, pipe: Connection) -> None:
        """Make this process the worker that ``spec`` describes."""
        self.spec, self._pipe, self.journal = spec, pipe, Journal(spec.files)
        self.path = spec.file.path
        self.phase = Phase.IMPORTING
        """How far the worker has got: ``IMPORTING``, ``TESTING`` or ``EXITING``."""
        self._not_imported = [name for name in protocol.LAZY_IMPORTS if name not in sys.modules]
        use_terminal_of_supervisor(pipe)
        if spec.config.watches:
            self.journal.track_opened_files()
        if spec.threads:
            torch.set_num_threads(spec.threads)
        coverage_data.start(spec.coverage)

    def become_template(self) -> bool:
        """Fork until the supervisor ends that. Return True in each fork, which is a new worker."""
        self.flush_output()
        self.journal.begin(Phase.WAITING, Phase.WAITING.value)
        self._pipe.send(protocol.ReadyToFork())
        if forked := forking.fork_on_request(self._pipe):
            self._take_over(*forked)
        else:
            self.phase = Phase.EXITING
        return bool(forked)

    def choose_device(self) -> None:
        if self.spec.config.jobs > 1:
            registry.prefer_device(self.spec.slot)

    def test_filter(self) -> TestFilter:
        """Return the run's filter. Call it after the import, which may register a device type."""
        config = self.spec.config._replace(devices=self.spec.device_group.devices)
        with raising_bad_option():
            return TestFilter.from_config(config)

    def announce(self, collected: protocol.CollectionDone) -> None:
        """Tell the supervisor which tests a file has."""
        self.journal.emit(collected._replace(simulation=simulation_state.enabled()))

    def serve(self, backend: Backend, config_for: Callable[[str], RunConfig]) -> None:
        """Run the tests that the supervisor hands out.

        ``config_for`` is told when the next tests are from another file, and gets its path.
        """
        spec, journal = self.spec, self.journal

        def run(name: str) -> None:
            if spec.config.lists_only:
                journal.emit(backend.describe(name))
            elif not spec.is_alone and backend.is_serial(name):
                journal.emit(protocol.NeedsSerialRun(name))
            else:
                backend.run(name)

        self.phase = Phase.TESTING
        with contextlib.ExitStack() as file_config:

            def start_file(path: str) -> None:
                file_config.close()
                file_config.enter_context(settings.use_config(config_for(path)))

            backend.run_all(self._assigned_tests(backend, start_file), backend.should_stop, run)
        self.phase = Phase.EXITING
        journal.begin(Phase.EXITING, Phase.EXITING.value)

    def flush_output(self, path: str = "") -> None:
        """Report what has been printed outside any test."""
        if output := self.journal.take_output():
            self.journal.emit(OutputCaptured(path or self.path, output))

    def finish(self) -> None:
        """Do what Python does at exit, and make the last report."""
        journal = self.journal
        journal.begin(Phase.EXITING, Phase.EXITING.value)
        coverage_data.flush()  # One of the exit handlers stops the measurement.
        cpython.run_exit_handlers()  # Here, so that a crash in one of them is reported.
        for error in background_errors(self.path):
            journal.emit(error)
        self.flush_output()
        lazy_imports = {name: name in sys.modules for name in self._not_imported}
        unused = registry.unused_types(self.spec.config.devices, self.device_types)
        journal.emit(protocol.WorkerFinished(set(sample_totals), lazy_imports, unused))

    def _assigned_tests(self, backend: Backend, start_file: Callable[[str], None]) -> Iterator[str]:
        """Yield the names of tests, until there are no more or this process must stop."""
        path = None
        while True:
            self._pipe.send(protocol.NextBatch())
            if not (batch := self._pipe.recv()):
                return
            if batch.file != path:
                if path:  # A crash then loses the coverage of only one file.
                    coverage_data.flush()
                start_file(path := batch.file)
            deadline = monotonic() + protocol.SLICE_SECONDS
            self.journal.crashes = batch.crashes
            self.final_test = batch.names[-1] if batch.is_final else None
            for name in batch.names:
                yield name
                if backend.should_stop():
                    return
                if monotonic() > deadline:
                    break


@contextlib.contextmanager
def raising_bad_option() -> Iterator[None]:
    """Make a ``UsageError`` in the block end the whole run, and not just this file."""
    try:
        yield
    except UsageError as error:
        raise BadOption(str(error)) from None


def preload() -> None:
    """Import what most test files use. The fork server calls this once, for all its workers."""
    for name in ("run_tests", "instantiate_device_type_tests", "parametrize", "make_tensor"):
        pkgutil.resolve_name(f"devtest:{name}")
    pkgutil.resolve_name(protocol.Loader.MODULE)
    pkgutil.resolve_name("numpy.random")
    pkgutil.resolve_name("pdb")
    # The plugins are only listed, since a back end may touch its device when it is imported.
    registry.installed_plugins()


def main(spec: WorkerSpec, pipe: Connection) -> None:
    session = WorkerSession(spec, pipe)
    # Reset the state that came from the fork server.
    multiprocessing.set_start_method(None, force=True)
    np.random.seed()
    triton_hooks.extend_interpreter()
    background.start_watching()
    load_and_run(session)
    session.finish()


def load_and_run(session: WorkerSession) -> None:
    """Call the file's loader, which goes on to run the tests, and report what it raises."""
    spec, journal = session.spec, session.journal
    sys.argv = [spec.file.path]
    journal.begin(Phase.IMPORTING, Phase.IMPORTING.value)
    try:
        with settings.use_config(spec.config):
            with raising_bad_option():
                simulation_state.enable()
            session.choose_device()
            requested = [*spec.device_group.devices, *settings.devices_in_environment()]
            registry.try_load_plugins(requested)
            with _adapting_torch_suites(spec):
                pkgutil.resolve_name(spec.file.loader)(session)
    except BadOption as error:
        journal.emit(error)
    except BaseException as error:
        if is_skip(error) and session.phase is Phase.IMPORTING:
            return journal.emit(protocol.ModuleSkipped(session.path, str(error)))
        if session.phase is Phase.TESTING:  # The supervisor attributes it to the current step.
            raise
        if session.phase is Phase.IMPORTING or not isinstance(error, SystemExit) or error.code:
            failure, step = error_info(_without_loader_frames(error)), session.phase.value
            journal.emit(SessionError(session.path, step, failure, journal.take_output()))


def _adapting_torch_suites(spec: WorkerSpec) -> contextlib.AbstractContextManager[None]:
    """Leave torch's framework as it is, unless the run is for a device or has expectations."""
    in_variable = settings.names_in(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY)
    has_plugin = not {settings.SIM, *registry.installed_plugins()}.isdisjoint(in_variable)
    if spec.config.devices or spec.config.expectations or has_plugin:
        return torch_suites.adapting(spec.device_group.devices or in_variable)
    return contextlib.nullcontext()


def _without_loader_frames(error: BaseException) -> BaseException:
    """Drop the frames that led up to the user's file."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LOADER_MODULES):
        trace = trace.tb_next
    return error.with_traceback(trace)
