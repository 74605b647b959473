"""A worker: a process that loads one file, and runs the tests that its supervisor hands it."""

import multiprocessing
import pkgutil
import sys
import unittest
from multiprocessing.connection import Connection

import numpy as np
import torch

from devtest._base import settings
from devtest._base.events import SessionError
from devtest._base.running_test import sample_totals
from devtest._compat import cpython
from devtest.core import background
from devtest.devices import selection
from devtest.devices.registry import environment_names_sim, installed_plugins, prefer_device
from devtest.errors import BadOption
from devtest.expectations.table import ExpectationTable
from devtest.runner import resources
from devtest.runner.protocol import ModuleSkipped, OptionError, Phase, WorkerFinished, WorkerSpec
from devtest.runner.worker.executor import ResultCollector, late_problems
from devtest.runner.worker.journal import Journal
from devtest.runner.worker.loading import without_loaders
from devtest.runner.worker.session import WorkerSession

__unittest = True


def preload() -> None:
    """In the fork server: load what most test files use, beyond this module's own imports."""
    for name in ("run_tests", "instantiate_device_type_tests", "parametrize", "make_tensor"):
        pkgutil.resolve_name(f"devtest:{name}")
    pkgutil.resolve_name("numpy.random")
    installed_plugins()  # Their names alone: a back end may touch its device when it is imported.


def main(order: WorkerSpec, pipe: Connection) -> None:
    """The entry point of a worker's process."""
    journal = Journal(order.files)
    _shed_the_server(order)
    ExpectationTable.shared_folder = order.files.journal.parent
    if order.request.tracks_files:
        journal.track_files()
    had_dynamo = "torch._dynamo" in sys.modules
    background.start_watching()
    _load(desk := WorkerSession(order, pipe, journal))
    journal.begin(Phase.EXITING, Phase.EXITING.value)
    cpython.run_exit_handlers()  # A test may yet die in them.
    for problem in late_problems(desk.file):
        journal.emit(problem)
    desk.pass_on_output()
    used_dynamo = None if had_dynamo else "torch._dynamo" in sys.modules
    unused = selection.unused(order.request.selection.devices, desk.device_types)
    journal.emit(WorkerFinished(dict(sample_totals), used_dynamo, unused))


def _shed_the_server(order: WorkerSpec) -> None:
    """Become what a fresh interpreter would be."""
    sys.argv = [order.source.file]
    multiprocessing.set_start_method(None, force=True)
    np.random.seed()
    if order.is_alone and resources.thread_limits(order.jobs):
        torch.set_num_threads(resources.cores())
    if order.jobs > 1 and not environment_names_sim():  # Its indices share one processor.
        prefer_device(order.slot)


def _load(desk: WorkerSession) -> None:
    """Call the source's loader, which goes on to run the tests."""
    journal = desk.journal
    journal.begin(Phase.IMPORTING, Phase.IMPORTING.value)
    try:
        with settings.using(desk.order.request.options):
            selection.switch_on([*desk.order.lane.devices, *settings.devices_in_environment()])
            pkgutil.resolve_name(desk.order.source.loader)(desk)
    except BadOption as error:
        journal.emit(OptionError(str(error)))
    except unittest.SkipTest as skip:
        journal.emit(ModuleSkipped(str(skip)))
    except BaseException as error:
        if desk.phase is Phase.TESTING:  # The supervisor knows which step to blame.
            raise
        if desk.phase is Phase.IMPORTING or not isinstance(error, SystemExit) or error.code:
            info = type(error), error, without_loaders(error.__traceback__)
            incident = ResultCollector().incident("error", info)
            journal.emit(SessionError(desk.file, desk.phase.value, incident, journal.take_output()))
