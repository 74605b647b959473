"""How a worker loads its tests: by importing a file, running a script, or making an operator suite.

Outside a pytest project, a file that imports pytest or turns out to have tests which only pytest
would find is handed over to pytest's back end, so that no test or mark is left out.
"""

import importlib
import importlib.util
import inspect
import os
import runpy
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from devtest._base import settings
from devtest._base.events import Notice
from devtest._base.fileio import import_folders, import_from_path, module_name_of
from devtest._base.introspection import SourceFile, all_code_in
from devtest.core import accounting
from devtest.core.generation.parameters import order_fingerprints
from devtest.core.generation.variants import generated_device_type
from devtest.core.instantiate import instantiate_device_type_tests
from devtest.devices import fork_safety
from devtest.errors import BadOption, UsageError, suggestion
from devtest.runner.protocol import CollectionDone, NeedsPytest
from devtest.runner.worker import template
from devtest.runner.worker.collection import collect, load_expectations, names_by_class
from devtest.runner.worker.executor import UnittestBackend, showing_warnings
from devtest.runner.worker.main import WorkerSession, load_and_run, raising_bad_option
from devtest.runner.worker.main_block import replacing_run_tests, run_main_block, take_replacement

__unittest = True


def load_module(session: WorkerSession) -> None:
    """Import a file and serve its unittest tests, unless it needs pytest."""
    source = SourceFile(os.path.abspath(session.path), caches_bytecode=True)
    may_hand_over = session.spec.config.runner != "unittest"
    # pytest ignores load_tests, so a file that may define it is imported before choosing a runner.
    names_load_tests = "load_tests" in source.code.co_names
    if may_hand_over and not names_load_tests and _prefers_pytest(source):
        return _hand_over_to_pytest(session)
    name = ".".join(module_name_of(Path(session.path))[1])
    try:
        # The file may call run_tests without checking that it is the main module.
        with replacing_run_tests(lambda: _serve(session, sys.modules[name])):
            module = import_path(session.path, source)
    except ModuleNotFoundError:  # pytest's configuration may add to the path.
        has_cases = any("TestCase" in name for name in source.code.co_names)
        if may_hand_over and _defines_tests(source) and _has_pytest() and not has_cases:
            return _hand_over_to_pytest(session)
        raise

    def serve_or_hand_over() -> None:
        was_undecided = names_load_tests and not has_own_load_tests(module)
        is_preferred = was_undecided and _prefers_pytest(source)
        if may_hand_over and (_needs_pytest(source, module) or is_preferred):
            _hand_over_to_pytest(session)
        else:
            _serve(session, module, source)

    return run_main_block(module, source, serve_or_hand_over)


def load_script(session: WorkerSession) -> None:
    """Run the main module again up to ``run_tests``, so that its set-up applies in this process."""
    module, *sys.argv = session.spec.file.script_arguments
    with replacing_run_tests(lambda: _serve(session, sys.modules["__main__"])):
        if module:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(session.path), run_name="__main__")
        if take_replacement():
            raise UsageError(f"Run as a script in a worker, {session.path} did not call run_tests.")


def load_imports(session: WorkerSession) -> None:
    """Import what several workers need, and become their template if that has gone well."""
    assert session.spec.imports is not None
    with fork_safety.keeping_forkable() as find_obstacle, fork_safety.pausing_garbage_collection():
        is_usable = template.import_all(session.spec.imports) and not find_obstacle()
    if is_usable and session.become_template():
        load_and_run(session)


def load_operators(session: WorkerSession) -> None:
    """For ``devtest check``: serve the checks of the entries at ``MODULE:OPS``."""
    from devtest.runner.worker import check_suites  # Slow to import, and needed only here.

    module = sys.modules["operators"] = types.ModuleType("operators")
    module.__file__ = session.path
    entries = _import_operators(session.path)
    if not (entries and all(map(check_suites.is_checkable, entries))):
        raise BadOption(
            f"{session.path} must be an OpInfo, a ModuleInfo or an OptimizerInfo of devtest, "
            "or a list of at least one."
        )
    for suite in check_suites.suites_for(entries, module.__name__):
        instantiate_device_type_tests(suite, vars(module), allow_mps=True, allow_xpu=True)
    _serve(session, module)


def _serve(
    session: WorkerSession, module: types.ModuleType, source: SourceFile | None = None
) -> None:
    """Collect a module's unittest tests, and run those that the supervisor hands out."""
    spec, test_filter = session.spec, session.test_filter()
    accounting.account_for(module, source)
    found = collect(module, spec.file.names, test_filter)
    items = found.selected
    if spec.config.devices:
        session.device_types = found.device_types()
    if not (found.before_filters or spec.file.names):
        report_no_tests(session, session.path, module)
    if not spec.device_group.runs_plain_tests:
        items = [item for item in items if generated_device_type(item.cls, item.method)]
    with raising_bad_option():
        load_expectations(items)
    classes, ops = names_by_class(items), test_filter.ops_seen
    path, name = session.path, module.__name__
    session.flush_output()
    session.announce(
        CollectionDone(path, name, classes, found.unmatched, ops, order_fingerprints())
    )
    config = settings.run_config()._replace(command=spec.file.command, module=name)
    with showing_warnings(), settings.use_config(config):
        session.serve(UnittestBackend(path, items, session.journal), lambda path: config)


def report_no_tests(session: WorkerSession, path: str, module: types.ModuleType | None) -> None:
    """Tell the user of a file that seems to have tests, but from which none was collected."""
    group = session.spec.device_group
    if not (group.runs_plain_tests and os.path.isfile(path)):
        return
    source = SourceFile(os.path.abspath(path), caches_bytecode=True)
    if _depends_on_devices(source, module):
        devices = group.name or "the selected devices"
        session.journal.emit(Notice(f"{path} has no test for {devices}."))
    elif any(n.startswith("register_") and n.endswith("_ci") for n in source.code.co_names):
        raise UsageError(f"{path} is registered for a suite, but no test was found in it.")
    elif _defines_tests(source):
        session.journal.emit(Notice(f"No test was collected from {path}."))


# Importing by path


def import_path(file: str, source: SourceFile | None = None) -> types.ModuleType:
    """Import a file under the name that its packages give it, as pytest and unittest do."""
    path = Path(file).absolute()
    _extend_path(path)
    parts = module_name_of(path)[1]
    name, package = ".".join(parts), ".".join(parts[:-1])
    parent = importlib.import_module(package) if package else None
    source = source or SourceFile(str(path))
    module = sys.modules.get(name) or import_from_path(name, path, source.code)
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{file} has the name of another module, {module}. Rename it.")
    if parent:
        setattr(parent, parts[-1], module)
    return module


def _extend_path(file: Path) -> None:
    """Let a file import its packages, the modules in the current folder, and its siblings."""
    sys.path[:] = dict.fromkeys([*import_folders(file), *sys.path, str(file.absolute().parent)])


def _import_operators(target: str) -> list[Any]:
    place, _, name = target.rpartition(":")
    sys.path.insert(0, os.getcwd())
    try:
        module = import_path(place) if os.path.isfile(place) else importlib.import_module(place)
    except (ModuleNotFoundError, ValueError) as error:
        if place and not place.startswith(getattr(error, "name", None) or "?"):
            raise  # The module exists, and one of its own imports failed.
        message = f"There is no module or file {place!r}. Write MODULE:OPS, as in my_ops:OPS."
        raise BadOption(message) from None
    if not hasattr(module, name):
        raise BadOption(f"{place} has no {name!r}.{suggestion(name, dir(module))}")
    found = getattr(module, name)
    return list(found) if isinstance(found, Iterable) else [found]


# Choosing between unittest and pytest


def _hand_over_to_pytest(session: WorkerSession) -> None:
    if not _has_pytest():
        raise UsageError(f"{session.path} has tests that only pytest can run. Install pytest.")
    session.journal.take_output()  # The next import will print it again.
    session.journal.emit(NeedsPytest())


def _has_pytest() -> bool:
    return importlib.util.find_spec("pytest") is not None


def _prefers_pytest(source: SourceFile) -> bool:
    """Return whether pytest would run the file's unittest tests differently than unittest does."""
    return source.uses_name("pytest") and _has_pytest()


def _needs_pytest(source: SourceFile, module: types.ModuleType) -> bool:
    """Return whether pytest would collect something that unittest would not."""
    if accounting.has_pytest_tests(module, source):
        return True
    cases = filter(accounting.is_test_case_class, vars(module).values())
    if any(not case.__module__.startswith(accounting.FRAMEWORKS) for case in cases):
        return False
    # The file has no TestCase, and pytest's configuration may have other rules for names.
    return _defines_tests(source) and not _depends_on_devices(source, module) and _has_pytest()


def has_own_load_tests(module: types.ModuleType) -> bool:
    """Return whether a module has a ``load_tests`` of its own. A framework's adds no tests."""
    loader = getattr(module, "load_tests", None)
    home = str(getattr(loader, "__module__", ""))
    return loader is not None and not home.startswith(accounting.FRAMEWORKS)


def _defines_tests(source: SourceFile) -> bool:
    functions = (code for code in all_code_in(source.code) if code.co_flags & inspect.CO_OPTIMIZED)
    return any(function.co_name.startswith("test") for function in functions)


def _depends_on_devices(source: SourceFile, module: types.ModuleType | None) -> bool:
    """Return whether a file may have no test only because this machine lacks its devices."""
    has_templates = bool(module and accounting.instantiations_in(module))
    return has_templates or source.uses_name("instantiate_device_type_tests")
