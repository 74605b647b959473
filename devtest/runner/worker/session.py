"""A worker's side of the conversation with its supervisor."""

import contextlib
import os.path
from collections.abc import Iterator
from multiprocessing.connection import Connection
from time import monotonic

from devtest._base import settings
from devtest._base.events import OutputCaptured
from devtest.core.accounting.source import SourceFile
from devtest.errors import BadOption, UsageError
from devtest.runner.protocol import SLICE_SECONDS, CollectionDone, NeedsSerialRun, Phase, WorkerSpec
from devtest.runner.worker.executor import Backend
from devtest.runner.worker.filters import TestFilter
from devtest.runner.worker.journal import Journal

__unittest = True


class WorkerSession:
    """What a loader is called with. It imports the file, collects the tests and calls ``serve``."""

    def __init__(self, spec: WorkerSpec, pipe: Connection, journal: Journal) -> None:
        self.spec, self.journal, self._pipe = spec, journal, pipe
        self.path = spec.file.path
        self.source = SourceFile(os.path.abspath(self.path), caches_bytecode=True)
        self.phase = Phase.IMPORTING
        """Importing, testing or exiting."""
        self.device_types: set[str | None] = set()
        """With ``--device``, the types that the file has tests for, before any filter."""

    def test_filter(self) -> TestFilter:
        """Return the run's filter. Call it after the import, which may register a device type."""
        config = self.spec.config._replace(devices=self.spec.device_group.devices)
        with raising_bad_option():
            return TestFilter.from_config(config)

    def serve(self, backend: Backend, collected: CollectionDone) -> None:
        """Tell the supervisor which tests there are, then run those that it hands out."""
        spec, journal = self.spec, self.journal

        def run(name: str) -> None:
            if spec.config.lists_only:
                journal.emit(backend.describe(name))
            elif not spec.is_alone and backend.is_serial(name):
                journal.emit(NeedsSerialRun(name))
            else:
                backend.run(name)

        self.flush_output()
        journal.emit(collected)
        self.phase = Phase.TESTING
        config = settings.run_config()._replace(command=spec.file.command, module=collected.module)
        with settings.using(config):
            backend.run_all(self._assigned_tests(backend), backend.should_stop, run)
        self.phase = Phase.EXITING
        journal.begin(Phase.EXITING, Phase.EXITING.value)

    def flush_output(self) -> None:
        """Report what has been printed outside any test."""
        if output := self.journal.take_output():
            self.journal.emit(OutputCaptured(self.path, output))

    def _assigned_tests(self, backend: Backend) -> Iterator[str]:
        """Yield the names of tests, until there are no more or this process must stop."""
        while True:
            self._pipe.send("next batch")
            if not (batch := self._pipe.recv()):
                return
            deadline = monotonic() + SLICE_SECONDS
            for name in batch:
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
