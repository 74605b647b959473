"""``run_tests``: what ``python test_foo.py`` does.

It parses the command line, then either starts workers, or runs the main module's tests in this
process as ``unittest.main`` does.
"""

import argparse
import contextlib
import faulthandler
import importlib
import os.path
import signal
import sys
import types
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from devtest._base import settings, simulation_state
from devtest._base.events import (
    CUT_SHORT,
    INTERRUPTED,
    Event,
    TestFinished,
    TestParams,
    with_simulation,
)
from devtest._base.fileio import display_path
from devtest._base.running_test import sample_totals
from devtest._base.settings import RunConfig
from devtest.cli import options
from devtest.core import background
from devtest.core.accounting import account_for, has_tests, is_test_case_class
from devtest.core.generation.parameters import order_fingerprints
from devtest.devices import faults, registry
from devtest.distributed import torchrun
from devtest.errors import UsageError, UsageWarning, require_known_ops
from devtest.expectations.table import load_table
from devtest.runner import exit_guard, startup
from devtest.runner.plan import RunPlan
from devtest.runner.protocol import Loader, Phase, TestFile
from devtest.runner.session import RunSession
from devtest.runner.worker.collection import TestFilter, collect, load_expectations
from devtest.runner.worker.executor import UnittestBackend, background_errors, showing_warnings
from devtest.runner.worker.main_block import take_replacement

__unittest = True

_STEP_GLOBALS = {"__unittest": True, "__name__": __name__}
_STEP_CODE = (lambda step: step()).__code__.replace(co_filename="<the running test>")


def run_tests(argv: Sequence[str] | None = None, *, needs: str | Sequence[str] = ()) -> NoReturn:
    """Run the tests of the main module as the command line asks, and exit.

    Call it at the end of a test file, under ``if __name__ == "__main__":``. It takes unittest's
    options and devtest's own, which ``python test_foo.py --help`` lists. The tests run in this
    process, unless ``-j``, ``--timeout``, ``--last-failed`` or ``--suite`` asks for workers.

    Args:
        argv: The command line, starting with the program's name. The default is ``sys.argv``.
        needs: The name of a module, or ``"cuda"``, or several such names. If one is missing, every
            test is reported as skipped.

    Raises:
        SystemExit: Always. The status is 0 if the tests passed, 1 if any failed, 2 for a bad
            option or name, and 5 if no test ran.

    Example:
        >>> import subprocess, sys
        >>> script = '''
        ... from devtest import TestCase, run_tests
        ...
        ... class TestSum(TestCase):
        ...     def test_empty(self):
        ...         self.assertEqual(sum([]), 0)
        ...
        ... if __name__ == "__main__":
        ...     run_tests()
        ... '''
        >>> command = [sys.executable, "-c", script, "-k", "empty"]
        >>> done = subprocess.run(command, capture_output=True, text=True)
        >>> done.returncode, done.stderr.splitlines()[-1]
        (0, 'OK')
    """
    startup.cancel_invalidation()
    _skip_all_unless_present([needs] if isinstance(needs, str) else needs)
    if replacement := take_replacement():
        replacement()
        sys.exit(0)
    program, *words = argv or sys.argv
    parser = argparse.ArgumentParser(
        prog=os.path.basename(program),
        description="Run the tests of this file: in this process, unless -j, --timeout, "
        "--last-failed or --suite asks for workers.",
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="Class or Class.test, as generated or as written"
    )
    options.add_all(parser)
    with options.exiting_on_error(parser):
        if not startup.writes_reports():
            parser.set_defaults(report_kinds=())
        arguments = options.parse(parser, words)
        if status := _run(_main_file(program, arguments.names), options.make_config(arguments)):
            exit_guard.keep_failing_status()
        sys.exit(status)


def _skip_all_unless_present(needs: Sequence[str]) -> None:
    if missing := [need for need in needs if not _is_present(need)]:
        skip = unittest.skip(f"This file needs {', '.join(missing)}")
        for value in list(vars(sys.modules["__main__"]).values()):
            if is_test_case_class(value) and has_tests(value):
                skip(value)


def _is_present(need: str) -> bool:
    if need == "cuda":
        return need in registry.get_all_device_types()
    try:
        importlib.import_module(need)
    except ImportError:
        return False
    return True


def _main_file(program: str, names: Sequence[str]) -> TestFile:
    main = sys.modules["__main__"]
    path = display_path(getattr(main, "__file__", None) or program)
    module = getattr(getattr(main, "__spec__", None), "name", "")
    command = ("python", "-m", module, "") if module else ("python", path, "")
    return TestFile(path, tuple(names), command, Loader.SCRIPT, (module, *sys.argv))


def _run(file: TestFile, config: RunConfig) -> int:
    if not any(getattr(config, o.field) for o in settings.OPTIONS if o.needs_workers):
        _restart_for_also_runs(config)
        startup.restart_if_needed(config)
        return _run_in_process(sys.modules["__main__"], file, config)
    if not os.path.isfile(file.path):
        raise UsageError("Workers need the tests in a file. Save them in one, or run without -j.")
    from devtest.runner.supervisor.discovery import TestSelection
    from devtest.runner.supervisor.run import run_on_workers

    return run_on_workers(TestSelection([file]), config._replace(jobs=config.jobs or 1))


def _restart_for_also_runs(config: RunConfig) -> None:
    """Start the script again if its tests were generated before ``also_runs`` could be read."""
    if config.expectations is None:
        return
    path, known = os.path.realpath(config.expectations), settings.run_config().expectations
    if not os.path.isfile(path) or (known and os.path.realpath(known) == path):
        return
    table = load_table(config.expectations)
    if table.also_runs(table.device):
        with settings.with_env(
            {settings.EXPECTATIONS_KEY: path, **startup.sim_variables(config.devices)}
        ):
            startup.restart_if_needed(config)  # If it restarts, that serves both purposes.
            startup.restart(registry.early_plugins(config.devices))
        warnings.warn(
            f"`also_runs` in {config.expectations} was read after the tests were generated, so it "
            f"applies only to decorators such as @onlyCUDA. Set {settings.EXPECTATIONS_KEY} before "
            "the tests are defined.",
            UsageWarning,
            stacklevel=1,
        )


def _run_in_process(module: types.ModuleType, file: TestFile, config: RunConfig) -> int:
    """Run a module's tests, and return the exit status."""
    launch = torchrun.join()
    plan = RunPlan([file], config)
    with settings.use_config(config._replace(command=file.command, timeout=None)):
        test_filter = TestFilter.from_config(config)
        account_for(module)
        found = collect(module, file.names, test_filter)
        if found.unmatched:
            raise UsageError(next(iter(found.unmatched.values())))
        if found.selected:
            require_known_ops(config.ops, test_filter.ops_seen)
        names = [item.name for item in found.selected]
        numbering = order_fingerprints() if config.shard else {}
        collected = plan.select(file.path, module.__name__, names, numbering)
        session = RunSession(config, plan, silent=launch is not None and not launch.is_leader)
        with session.reporter as reporter:
            load_expectations(found.selected)
            samples_before = sample_totals.copy()
            reporter(collected)
            listener = _InProcessListener(file.path, session)
            backend = UnittestBackend(file.path, found.selected, listener)
            with showing_warnings(), _showing_stack_on_death(), background.watching():
                _run_tests(collected.tests, backend, listener, session)
            for error in background_errors(file.path):
                reporter(error)
            if launch:
                failures = {event.name: _failure_text(event) for event in reporter.stats.failures}
                for name, text in launch.exchange_failures(failures).items():
                    reporter.report_error(file.path, name, text)
            device_types = found.device_types() if config.devices else set()
            unused_devices = registry.unused_types(config.devices, device_types)
            session.record_usage(sample_totals - samples_before, unused_devices)
            return session.finish()


class _InProcessListener:
    """Sends events straight to the reports. It captures no output."""

    def __init__(self, path: str, session: RunSession) -> None:
        self._reporter = session.reporter
        self.path = path
        self.running_test: str | None = None
        self._console = session.reporter.console if session.config.verbosity > 1 else None

    def emit(self, event: Event, /) -> None:
        self._reporter(with_simulation(event, simulation_state.enabled()))

    def run_step(
        self, phase: Phase, name: str, params: TestParams, step: Callable[[], object]
    ) -> None:
        """Call ``step`` from a frame called ``name``, so that the stack of a crash names it."""
        if phase is Phase.TESTING:
            self.running_test = name
            if self._console:
                self._console.announce(self.path, name)
        types.FunctionType(_STEP_CODE.replace(co_name=name), _STEP_GLOBALS)(step)
        self.running_test = None

    def take_output(self) -> str:
        return ""


def _run_tests(
    names: list[str], backend: UnittestBackend, listener: _InProcessListener, session: RunSession
) -> None:
    """Run the tests, and tell the session if something stops them early."""
    result = backend.result
    result.buffer = session.config.buffer
    if session.config.catch:
        unittest.installHandler()
    unittest.registerResult(result)
    try:
        backend.run_all(names, lambda: result.shouldStop or session.stop_reason(), backend.run)
        background.wait_for_threads()
    except KeyboardInterrupt:
        session.stop(INTERRUPTED)
        result.buffer = False  # unittest has already restored the streams.
        if name := listener.running_test:
            failure = result.failure_info("not_run", sys.exc_info())
            listener.emit(TestFinished(listener.path, name, "not_run", 0, CUT_SHORT, (failure,)))
    if result.shouldStop and not session.stop_reason():
        session.stop(faults.active_fault() or INTERRUPTED)


@contextlib.contextmanager
def _showing_stack_on_death() -> Iterator[None]:
    """Print a stack if the process crashes, is terminated, or exits early."""
    with contextlib.ExitStack() as undo:
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
            undo.callback(faulthandler.disable)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, 2, chain=True)
            undo.callback(faulthandler.unregister, signal.SIGTERM)
        undo.enter_context(exit_guard.failing_on_exit())
        yield


def _failure_text(result: TestFinished) -> str:
    return "\n".join(failure.text for failure in result.incidents)
