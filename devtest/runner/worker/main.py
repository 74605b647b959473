"""The entry point of a worker: a process that loads one file, and runs the tests it is handed."""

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
from devtest.devices import registry
from devtest.devices.registry import installed_plugins, prefer_device
from devtest.errors import BadOption
from devtest.expectations.table import ExpectationTable
from devtest.runner import resources
from devtest.runner.protocol import (
    Loader,
    ModuleSkipped,
    OptionError,
    Phase,
    WorkerFinished,
    WorkerSpec,
)
from devtest.runner.worker.executor import background_errors, error_info
from devtest.runner.worker.journal import Journal
from devtest.runner.worker.session import WorkerSession

__unittest = True

_LOADER_MODULES = (
    *("devtest.runner.worker.", "devtest.core.accounting.", "devtest._base.paths"),
    *("functools", "importlib", "_frozen_importlib", "runpy"),
)


def preload() -> None:
    """In the fork server: load what most test files use, beyond this module's own imports."""
    for name in ("run_tests", "instantiate_device_type_tests", "parametrize", "make_tensor"):
        pkgutil.resolve_name(f"devtest:{name}")
    pkgutil.resolve_name(Loader.MODULE)
    pkgutil.resolve_name("numpy.random")
    installed_plugins()  # Only their names: a back end may touch its device when it is imported.


def main(spec: WorkerSpec, pipe: Connection) -> None:
    journal = Journal(spec.files)
    _prepare_process(spec)
    if spec.config.watches:
        journal.track_opened_files()
    had_dynamo = "torch._dynamo" in sys.modules
    background.start_watching()
    session = WorkerSession(spec, pipe, journal)
    _load_and_run(session)
    journal.begin(Phase.EXITING, Phase.EXITING.value)
    cpython.run_exit_handlers()  # Here, so that a crash in one of them is reported.
    for error in background_errors(session.path):
        journal.emit(error)
    session.flush_output()
    used_dynamo = None if had_dynamo else "torch._dynamo" in sys.modules
    unused = registry.unused(spec.config.devices, session.device_types)
    journal.emit(WorkerFinished(dict(sample_totals), used_dynamo, unused))


def _prepare_process(spec: WorkerSpec) -> None:
    """Reset what a fork inherits and a new interpreter would not, and take a device and cores."""
    sys.argv = [spec.file.path]
    multiprocessing.set_start_method(None, force=True)
    np.random.seed()
    if spec.is_alone and resources.thread_limits(spec.config.jobs):
        torch.set_num_threads(resources.usable_cores())
    if spec.config.jobs > 1:
        prefer_device(spec.slot)
    ExpectationTable.shared_folder = spec.files.journal.parent


def _load_and_run(session: WorkerSession) -> None:
    """Call the file's loader, which goes on to run the tests, and report what it raises."""
    spec, journal = session.spec, session.journal
    journal.begin(Phase.IMPORTING, Phase.IMPORTING.value)
    try:
        with settings.using(spec.config):
            registry.switch_on([*spec.device_group.devices, *settings.devices_in_environment()])
            pkgutil.resolve_name(spec.file.loader)(session)
    except BadOption as error:
        journal.emit(OptionError(str(error)))
    except unittest.SkipTest as skip:
        journal.emit(ModuleSkipped(str(skip)))
    except BaseException as error:
        if session.phase is Phase.TESTING:  # The supervisor attributes it to the current step.
            raise
        if session.phase is Phase.IMPORTING or not isinstance(error, SystemExit) or error.code:
            failure, step = error_info(_without_loader_frames(error)), session.phase.value
            journal.emit(SessionError(session.path, step, failure, journal.take_output()))


def _without_loader_frames(error: BaseException) -> BaseException:
    """Drop the frames that led up to the user's file."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LOADER_MODULES):
        trace = trace.tb_next
    return error.with_traceback(trace)
