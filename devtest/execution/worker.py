"""A worker: a process that loads one file, and runs the tests that its supervisor hands it."""

import atexit
import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import types
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection
from time import monotonic

import numpy as np
import torch

from devtest import processes, settings
from devtest.case import faults
from devtest.case.samples import SampleLog
from devtest.devices.registry import environment_names_sim, prefer_device
from devtest.errors import BadOption, UsageError
from devtest.events import Incident, Printed, Problem
from devtest.execution.collection import Entry, collect, has_expectations
from devtest.execution.describing import describe
from devtest.execution.filters import Filter
from devtest.execution.journal import Journal
from devtest.execution.loading import pytest_style_tests, without_loaders
from devtest.execution.performer import Performer, showing_warnings
from devtest.expectations.table import Table
from devtest.generate.requirements import is_serial
from devtest.runner import machine
from devtest.runner.protocol import (
    SLICE_SECONDS,
    Declined,
    Deferred,
    Farewell,
    Found,
    Order,
    Phase,
    Refused,
)

__unittest = True


def main(order: Order, pipe: Connection) -> None:
    """The entry point of a worker's process."""
    processes.lead_group()
    journal = Journal(order.files)
    _shed_the_server(order)
    Table.shared_folder = order.files.journal.parent
    if order.request.tracks_files:
        journal.track_files()
    had_dynamo = "torch._dynamo" in sys.modules
    _Worker(order, pipe, journal).work()
    journal.begin(Phase.EXITING, Phase.EXITING.value)
    # A forked child would skip these steps of an interpreter's exit, in which a test may die.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if output := journal.take_output():
        journal.emit(Printed(order.source.file, output))
    used_dynamo = None if had_dynamo else "torch._dynamo" in sys.modules
    journal.emit(Farewell(dict(SampleLog.totals), used_dynamo))


def _shed_the_server(order: Order) -> None:
    """Become what a fresh interpreter would be."""
    os.environ.clear()
    os.environ.update({**order.environment, **order.lane.variables})
    multiprocessing.set_start_method(None, force=True)
    if hasattr(signal, "pthread_sigmask"):
        signal.signal(
            signal.SIGINT, signal.SIG_IGN
        )  # This drops a Ctrl-C meant for the supervisor.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.signal(signal.SIGINT, signal.default_int_handler)
    np.random.seed()
    if order.is_alone and machine.thread_limits(order.jobs):
        torch.set_num_threads(machine.cores())
    if order.jobs > 1 and not environment_names_sim():  # Its indices share one processor.
        prefer_device(order.slot)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise BadOption(str(error)) from None


class _Worker:
    def __init__(self, order: Order, pipe: Connection, journal: Journal) -> None:
        self._order, self._pipe, self._journal = order, pipe, journal
        self._file = order.source.file
        self._performer = Performer(self._file, order.request, journal)
        self._is_serving = self._has_served = False

    def work(self) -> None:
        source, journal = self._order.source, self._journal
        journal.begin(Phase.IMPORTING, Phase.IMPORTING.value)
        try:
            with settings.using(self._order.request.options):
                pkgutil.resolve_name(source.loader)(source, self._serve)
        except BadOption as error:
            journal.emit(Refused(str(error)))
        except unittest.SkipTest as skip:
            journal.emit(Declined(str(skip)))
        except BaseException as error:
            if self._is_serving:  # The supervisor knows which step to blame.
                raise
            if not (self._has_served and isinstance(error, SystemExit) and not error.code):
                name = Phase.EXITING if self._has_served else Phase.IMPORTING
                info = type(error), error, without_loaders(error.__traceback__)
                incident = self._performer.recorder.incident("error", info)
                journal.emit(Problem(self._file, name.value, incident, journal.take_output()))

    def _serve(self, module: types.ModuleType) -> None:
        order, journal = self._order, self._journal
        with _refusing():
            wanted = Filter.of(order.request.selection._replace(devices=order.lane.devices))
        entries = self._collect(module, wanted)
        with _refusing():
            has_expectations(entries.values())
        options = settings.run_options()._replace(
            command=order.source.command, module=module.__name__
        )
        self._is_serving = True
        with settings.using(options), showing_warnings():
            while self._run_batch(entries):
                pass
            self._performer.finish()
        self._is_serving, self._has_served = False, True
        journal.begin(Phase.EXITING, Phase.EXITING.value)

    def _collect(self, module: types.ModuleType, wanted: Filter) -> dict[str, Entry]:
        source, journal = self._order.source, self._journal
        found = collect(module, source.names, wanted)
        if not self._order.lane.takes_plain_tests:
            found.entries[:] = [e for e in found.entries if hasattr(e.cls, "template_name")]
        if output := journal.take_output():
            journal.emit(Printed(self._file, output))
        journal.emit(
            Found(module.__name__, found.names_by_class(), found.unmatched, wanted.ops_seen)
        )
        if not (source.names or module.__name__ == "__main__") and (
            missed := pytest_style_tests(module, has_others=bool(found.entries or wanted))
        ):
            text = (
                f"{', '.join(missed[:5])}: only pytest can run tests that are in no TestCase.\n"
                "Run the file with pytest. If they are not tests, set `__test__ = False` on them."
            )
            incident = Incident("error", "UsageError", text, text)
            journal.emit(Problem(self._file, "collection", incident))
        return {entry.name: entry for entry in found.entries}

    def _run_batch(self, entries: dict[str, Entry]) -> bool:
        """Ask for tests, and run as many as fit in a slice of time. Return whether to go on."""
        order, journal, performer = self._order, self._journal, self._performer
        self._pipe.send_bytes(b"?")
        batch = self._pipe.recv()
        deadline = monotonic() + SLICE_SECONDS
        for name in batch or ():
            entry = entries[name]
            performer.leave_class_for(entry)
            if self._must_retire():
                break
            if order.request.only_describes:
                journal.emit(describe(self._file, entry))
            elif not order.is_alone and is_serial(
                getattr(entry.cls, entry.method, None), entry.cls
            ):
                journal.emit(Deferred(name))
            else:
                performer.run(entry)
            if monotonic() > deadline:
                break
        return bool(batch) and not self._must_retire()

    def _must_retire(self) -> bool:
        return self._performer.recorder.shouldStop or bool(faults.standing_fault())
