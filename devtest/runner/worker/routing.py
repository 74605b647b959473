"""Deciding whether devtest or pytest must run a file, so that none of its tests is passed over."""

import ast
import importlib.util
import inspect
import types
from pathlib import Path

from devtest.core.accounting import instantiations_in, lost_tests
from devtest.core.accounting.lost_tests import is_test_case_class
from devtest.core.accounting.source import FUNCTIONS, SourceFile, all_code_in

_HOOKS_ON_EVERY_TEST = ("pytest_collection", "pytest_ignore", "pytest_runtest")


def has_pytest() -> bool:
    return importlib.util.find_spec("pytest") is not None


def prefers_pytest(source: SourceFile, module: types.ModuleType | None = None) -> bool:
    """Say whether pytest would run even a file's unittest tests differently.

    pytest ignores ``load_tests``, so a file that has that name is judged once it is imported.
    """
    if has_own_loader(module) if module else "load_tests" in source.code.co_names:
        return False
    conftests = (folder / "conftest.py" for folder in Path(source.path).absolute().parents)
    acts = (_acts_on_every_test(SourceFile(str(path))) for path in conftests if path.is_file())
    return (source.uses_name("pytest") or any(acts)) and has_pytest()


def needs_pytest(source: SourceFile, module: types.ModuleType) -> bool:
    """Say whether pytest would collect something that unittest would not."""
    if lost_tests.has_pytest_tests(module, source):
        return True
    cases = filter(is_test_case_class, vars(module).values())
    if any(not case.__module__.startswith(lost_tests.FRAMEWORKS) for case in cases):
        return False
    # With no TestCase at all, pytest's configuration may have other rules for names.
    return defines_tests(source) and not depends_on_devices(source, module) and has_pytest()


def has_own_loader(module: types.ModuleType) -> bool:
    """Say whether a module has a ``load_tests`` other than a framework's, which adds nothing."""
    loader = getattr(module, "load_tests", None)
    home = str(getattr(loader, "__module__", ""))
    return loader is not None and not home.startswith(lost_tests.FRAMEWORKS)


def defines_tests(source: SourceFile) -> bool:
    functions = (code for code in all_code_in(source.code) if code.co_flags & inspect.CO_OPTIMIZED)
    return any(function.co_name.startswith("test") for function in functions)


def depends_on_devices(source: SourceFile, module: types.ModuleType | None) -> bool:
    """Say whether a file may rightly have no test on this machine."""
    has_templates = bool(module and instantiations_in(module))
    return has_templates or source.uses_name("instantiate_device_type_tests")


def is_registered(source: SourceFile) -> bool:
    names = source.code.co_names
    return any(name.startswith("register_") and name.endswith("_ci") for name in names)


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
