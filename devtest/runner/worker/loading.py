"""How a worker loads its tests: by importing a file, running a script, or making an operator suite.

A file that has tests which only pytest would find, or that pytest would run differently, is handed
over to pytest's back end, so that no test is left out.
"""

import ast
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
from devtest._base.fileio import import_from_path
from devtest._base.introspection import FUNCTIONS, SourceFile, all_code_in
from devtest.core import accounting
from devtest.core.generation.parameters import order_fingerprints
from devtest.core.generation.variants import generated_device_type
from devtest.core.instantiate import instantiate_device_type_tests
from devtest.errors import BadOption, UsageError, suggestion
from devtest.runner.protocol import CollectionDone, NeedsPytest
from devtest.runner.worker.collection import collect, load_expectations, names_by_class
from devtest.runner.worker.executor import UnittestBackend, showing_warnings
from devtest.runner.worker.main import WorkerSession, raising_bad_option
from devtest.runner.worker.main_block import replacing_run_tests, run_main_block, take_replacement

__unittest = True

_HOOKS_ON_EVERY_TEST = ("pytest_collection", "pytest_ignore", "pytest_runtest")


def load_module(session: WorkerSession) -> None:
    """Import a file and serve its unittest tests, unless it needs pytest."""
    source = session.source
    # pytest ignores load_tests, so a file that may define it is imported before choosing a runner.
    names_load_tests = "load_tests" in source.code.co_names
    if not names_load_tests and _prefers_pytest(source):
        return _hand_over_to_pytest(session)
    name = ".".join(_module_name(Path(session.path))[1])
    try:
        # The file may call run_tests without checking that it is the main module.
        with replacing_run_tests(lambda: _serve(session, sys.modules[name])):
            module = import_path(session.path, source)
    except ModuleNotFoundError:  # pytest's configuration may add to the path.
        has_cases = any("TestCase" in name for name in source.code.co_names)
        if _defines_tests(source) and _has_pytest() and not has_cases:
            return _hand_over_to_pytest(session)
        raise

    def serve_or_hand_over() -> None:
        was_undecided = names_load_tests and not has_own_load_tests(module)
        if _needs_pytest(source, module) or (was_undecided and _prefers_pytest(source)):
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


def load_operators(session: WorkerSession) -> None:
    """For ``devtest check``: serve an ``OpSuite`` over the operators at ``MODULE:OPS``."""
    from devtest.opcheck.suite import OpSuite  # Slow to import, and no other command needs it.

    module = sys.modules["operators"] = types.ModuleType("operators")
    module.__file__ = session.path
    operators = _import_operators(session.path)
    members: dict[str, object] = {"op_list": operators, "__module__": module.__name__}
    if not settings.env_flag(settings.SLOW_KEY):  # It would be one skip for each operator.
        members["test_inductor"] = None
    suite = type("TestOps", (OpSuite,), members)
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
    if not found.before_filters:
        report_no_tests(session, module)
    if not spec.device_group.runs_plain_tests:
        items = [item for item in items if generated_device_type(item.cls, item.method)]
    with raising_bad_option():
        load_expectations(items)
    classes, ops = names_by_class(items), test_filter.ops_seen
    collected = CollectionDone(module.__name__, classes, found.unmatched, ops, order_fingerprints())
    with showing_warnings():
        session.serve(UnittestBackend(session.path, items, session.journal), collected)


def report_no_tests(session: WorkerSession, module: types.ModuleType | None = None) -> None:
    """Tell the user of a file that seems to have tests, but from which none was collected."""
    path, source, group = session.path, session.source, session.spec.device_group
    if session.spec.file.names or not (group.runs_plain_tests and os.path.isfile(path)):
        return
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
    extend_path(path)
    parts = _module_name(path)[1]
    name, package = ".".join(parts), ".".join(parts[:-1])
    parent = importlib.import_module(package) if package else None
    source = source or SourceFile(str(path))
    module = sys.modules.get(name) or import_from_path(name, path, source.code)
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{file} has the name of another module, {module}. Rename it.")
    if parent:
        setattr(parent, parts[-1], module)
    return module


def extend_path(file: Path) -> None:
    """Let a file import its packages, the modules in the current folder, and its siblings."""
    folders = [str(_module_name(file)[0]), os.getcwd(), *sys.path, str(file.absolute().parent)]
    sys.path[:] = dict.fromkeys(folders)


def _module_name(path: Path) -> tuple[Path, list[str]]:
    """Return the folder above the file's packages, and the parts of its module's name."""
    root, parts = path.absolute().parent, [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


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
    operators = list(found) if isinstance(found, Iterable) else [found]
    if not (operators and all(hasattr(op, "supported_dtypes") for op in operators)):
        raise BadOption(f"{target} must be an OpInfo, or a list of at least one.")
    return operators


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
    conftests = (folder / "conftest.py" for folder in Path(source.path).absolute().parents)
    acts = (_acts_on_every_test(SourceFile(str(path))) for path in conftests if path.is_file())
    return (source.uses_name("pytest") or any(acts)) and _has_pytest()


def _acts_on_every_test(conftest: SourceFile) -> bool:
    try:
        nodes = ast.walk(conftest.tree)
    except SyntaxError:
        return True  # pytest will report it.
    return any(
        (isinstance(node, ast.keyword) and node.arg == "autouse")
        or (isinstance(node, ast.Name) and node.id.startswith("collect_ignore"))
        or (isinstance(node, FUNCTIONS) and node.name.startswith(_HOOKS_ON_EVERY_TEST))
        for node in nodes
    )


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
