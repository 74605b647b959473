"""The private parts of pytest and of pytest-xdist."""

import gc
import importlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from _pytest.compat import getfuncargnames as getfuncargnames
    from _pytest.fixtures import FuncFixtureInfo as FuncFixtureInfo
    from _pytest.unittest import TestCaseFunction as TestCaseFunction, UnitTestCase as UnitTestCase

_MODULES = {
    "getfuncargnames": "_pytest.compat",
    "FuncFixtureInfo": "_pytest.fixtures",
    "TestCaseFunction": "_pytest.unittest",
    "UnitTestCase": "_pytest.unittest",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that its absence breaks only the runs that need it."""
    if name not in _MODULES:
        raise AttributeError(name)
    try:
        return getattr(importlib.import_module(_MODULES[name]), name)
    except (ImportError, AttributeError) as error:
        raise pytest.UsageError(
            f"devtest needs {_MODULES[name]}.{name}, which pytest {pytest.__version__} lacks. "
            "Upgrade devtest, or install an earlier pytest."
        ) from error


def command_line_targets(session: pytest.Session) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the path of each positional argument, and the names that follow it after ``::``."""
    for argument in session._initial_parts:
        *first, last = argument.parts or [""]
        last += getattr(argument, "parametrization", None) or ""  # pytest 9 keeps it separate.
        yield argument.path, (*first, last) if last else ()


def expand_function(
    node: pytest.Class, name: str, function: Callable[..., object]
) -> Iterator[tuple["FuncFixtureInfo", str, Any]]:
    """Yield the fixtures, the name and the ``callspec`` of each test made from ``function``."""
    for item in node._genfunctions(name, function):
        yield item._fixtureinfo, item.name, getattr(item, "callspec", None)


def has_recorded_exception(item: pytest.Item) -> bool:
    """Return whether the item of a unittest test has received a failure, an error or a skip."""
    return bool(getattr(item, "_excinfo", None))


def pending_teardown(
    session: pytest.Session, next_item: pytest.Item | None
) -> Callable[[], None] | None:
    """Return what tears down the fixtures that ``next_item`` does not share, if there are any."""
    state = session._setupstate
    if state.stack and (next_item is None or next(reversed(state.stack)) is not next_item.parent):
        return lambda: state.teardown_exact(next_item)
    return None


def use_own_temporary_folder(config: pytest.Config, name: str) -> None:
    """Give a worker a subfolder of ``--basetemp``, since pytest empties that on first use."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory and factory._given_basetemp:
        factory._given_basetemp.mkdir(parents=True, exist_ok=True)
        factory._given_basetemp, factory._basetemp = factory._given_basetemp / name, None


def remove_hook(config: pytest.Config, name: str, plugin: object) -> None:
    """Keep one hook of a plugin from being called, and leave its other hooks in place."""
    getattr(config.hook, name)._remove_plugin(plugin)


def raise_background_errors(config: pytest.Config) -> None:
    """Make pytest's last check for errors in finalizers and threads, which is in its cleanup."""
    from _pytest import threadexception, unraisableexception, warnings

    if pytest.version_tuple >= (8, 4):
        with warnings.catch_warnings_for_item(config, config.hook, "config", None):
            gc.collect()
            if config.pluginmanager.has_plugin("unraisableexception"):
                unraisableexception.collect_unraisable(config)
            if config.pluginmanager.has_plugin("threadexception"):
                threadexception.collect_thread_exception(config)


def is_rewriting_loader(loader: object) -> bool:
    """Return whether a module's loader is the one with which pytest rewrites assertions."""
    return type(loader).__name__ == "AssertionRewritingHook"


def skip_mark_reason(item: pytest.Item) -> str | None:
    """Return the reason of the ``skip`` or ``skipif`` mark that applies to an item, if any."""
    from _pytest.skipping import evaluate_skip_marks

    skip = evaluate_skip_marks(item)
    return skip.reason if skip else None


def discard_reports(config: pytest.Config) -> None:
    """Keep this process from writing to the terminal, and from writing ``--junitxml``."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        config.get_terminal_writer()._file = io.StringIO()
    for writer in _junit_writers(config):
        vars(writer).update(logfile=os.devnull)


def add_junit_property(config: pytest.Config, name: str, value: str) -> None:
    """Add a property to the test suite in ``--junitxml``. Only a fixture can do that publicly."""
    for writer in _junit_writers(config):
        writer.add_global_property(name, value)


def _junit_writers(config: pytest.Config) -> list[Any]:
    return [each for each in config.pluginmanager.get_plugins() if type(each).__name__ == "LogXML"]


def replace_xdist_worker(dsession: Any, node: Any, reason: str) -> None:
    """Give the remaining tests of a worker that has exited cleanly to a new worker.

    xdist replaces only workers that crash. Treating this as a crash would fail a second test, and
    count against ``--max-worker-restart``.
    """
    scheduler = dsession.sched
    if node not in scheduler.nodes:
        return
    if hasattr(scheduler, "node2pending"):
        _prepare_test_scheduler(scheduler, node)
    elif hasattr(scheduler, "assigned_work"):
        _prepare_scope_scheduler(scheduler, node)
    if scheduler.remove_node(node):
        dsession.report_line(f"\nreplacing worker {node.gateway.id}: {reason}")
        dsession.shuttingdown = False
        dsession._clone_node(node)


def _prepare_test_scheduler(scheduler: Any, node: Any) -> None:
    """Prepare ``--dist load``, ``worksteal`` or ``each`` to take back all of a worker's tests."""
    if pending := scheduler.node2pending[node]:
        pending.insert(0, pending[0])  # `remove_node` drops the first as the test that crashed.
        collected = scheduler.node2collection  # `each` does not add replacement workers to this.
        collected.setdefault(node, next(iter(collected.values())))


def _prepare_scope_scheduler(scheduler: Any, node: Any) -> None:
    """Do the same for ``loadscope``, ``loadfile`` and ``loadgroup``, which hang in older xdist."""
    work = scheduler.assigned_work[node]
    for finished in [scope for scope, tests in work.items() if all(tests.values())]:
        del work[finished]

    def reschedule(worker: Any) -> None:
        # A new worker must have collected, and then needs two tests before it starts the first.
        if worker in scheduler.registered_collections:
            for _ in range(2):
                type(scheduler)._reschedule(scheduler, worker)

    scheduler._reschedule = reschedule
