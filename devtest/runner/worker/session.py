"""Where a worker says what it has found, and is handed the tests to run."""

import contextlib
import os.path
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from time import monotonic

from devtest._base import settings
from devtest._base.events import Notice, OutputCaptured
from devtest.core.accounting import account_for
from devtest.core.accounting.source import SourceFile
from devtest.core.generation.parameters import order_fingerprints
from devtest.core.generation.variants import generated_device_type
from devtest.core.skipping import is_serial
from devtest.errors import BadOption, UsageError
from devtest.runner.protocol import SLICE_SECONDS, CollectionDone, NeedsSerialRun, Phase, WorkerSpec
from devtest.runner.worker import routing
from devtest.runner.worker.collection import collect, describe, has_expectations
from devtest.runner.worker.executor import UnittestBackend, showing_warnings
from devtest.runner.worker.filters import TestFilter
from devtest.runner.worker.journal import Journal

__unittest = True


class WorkerSession:
    """A source's loader gets this. It calls ``serve``, or else drives the steps of that itself."""

    def __init__(self, order: WorkerSpec, pipe: Connection, journal: Journal) -> None:
        self.order, self.journal, self._pipe = order, journal, pipe
        self.file = order.source.file
        self.phase = Phase.IMPORTING
        """Importing, testing or exiting."""
        self.source = SourceFile(os.path.abspath(self.file), caches_bytecode=True)
        self.device_types: set[str | None] = set()
        """Those that the file has tests for, whatever the filters."""

    def serve(self, module: types.ModuleType, source: SourceFile | None = None) -> None:
        """Run those of a module's unittest tests that the supervisor hands out."""
        order, wanted = self.order, self.filter()
        account_for(module, source)
        found = collect(module, order.source.names, wanted)
        if order.request.selection.devices:
            self.device_types = found.device_types()
        if not found.before_filters:
            self.explain_emptiness(module)
        if not order.lane.takes_plain_tests:
            found.entries[:] = [e for e in found.entries if generated_device_type(e.cls, e.method)]
        with refusing():
            has_expectations(found.entries)
        entries = {entry.name: entry for entry in found.entries}
        performer = UnittestBackend(self.file, order.request, self.journal)
        classes = found.names_by_class()
        names = CollectionDone(
            module.__name__, classes, found.unmatched, wanted.ops_seen, order_fingerprints()
        )
        with self.serving(names), showing_warnings():
            for name in self.assignments(performer.must_stop):
                entry = entries[name]
                performer.leave_class_for(entry)
                if performer.must_stop():
                    break
                if order.request.only_describes:
                    self.journal.emit(describe(self.file, entry))
                elif not self.defers(name, getattr(entry.cls, entry.method, None), entry.cls):
                    performer.run(entry)
            performer.finish()

    def filter(self) -> TestFilter:
        """Read the run's filters. Call it after the import, which may register a device type."""
        with refusing():
            return TestFilter.of(
                self.order.request.selection._replace(devices=self.order.lane.devices)
            )

    @contextlib.contextmanager
    def serving(self, found: CollectionDone) -> Iterator[None]:
        """Tell the supervisor what there is to run. The block runs it."""
        self.pass_on_output()
        self.journal.emit(found)
        self.phase, command = Phase.TESTING, self.order.source.command
        with settings.using(settings.run_config()._replace(command=command, module=found.module)):
            yield
        self.phase = Phase.EXITING
        self.journal.begin(Phase.EXITING, Phase.EXITING.value)

    def assignments(self, must_stop: Callable[[], object]) -> Iterator[str]:
        """Yield the names of tests, until there are no more or this process is unfit for them."""
        while True:
            self._pipe.send("next batch")
            if not (batch := self._pipe.recv()):
                return
            deadline = monotonic() + SLICE_SECONDS
            for name in batch:
                yield name
                if must_stop():
                    return
                if monotonic() > deadline:
                    break

    def defers(self, name: str, method: object, cls: type | None) -> bool:
        """Hand a test back if it must run alone, and this worker is not."""
        if must_wait := not self.order.is_alone and is_serial(method, cls):
            self.journal.emit(NeedsSerialRun(name))
        return must_wait

    def explain_emptiness(self, module: types.ModuleType | None = None) -> None:
        """Keep a file that seems to have tests, and gave none, from passing unnoticed."""
        order = self.order
        if order.source.names or not (order.lane.takes_plain_tests and os.path.isfile(self.file)):
            return
        if routing.depends_on_devices(self.source, module):
            devices = order.lane.name or "the selected devices"
            self.journal.emit(Notice(f"{self.file} has no test for {devices}."))
        elif routing.is_registered(self.source):
            raise UsageError(f"{self.file} is registered for a suite, but no test was found in it.")
        elif routing.defines_tests(self.source):
            self.journal.emit(Notice(f"No test was collected from {self.file}."))

    def pass_on_output(self) -> None:
        if output := self.journal.take_output():
            self.journal.emit(OutputCaptured(self.file, output))


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Make a misuse in the block end the whole run, as a bad option."""
    try:
        yield
    except UsageError as error:
        raise BadOption(str(error)) from None
