"""The ways in which a worker gets hold of its module."""

import importlib
import importlib.util
import inspect
import os
import re
import runpy
import sys
import types
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from devtest.errors import UsageError
from devtest.runner.protocol import Redirected

if TYPE_CHECKING:
    from devtest.execution.desk import Desk

__unittest = True

_IMPORTS_PYTEST = re.compile(rb"^[ \t]*(?:import|from) pytest\b", re.MULTILINE)
_LOOKS_LIKE_PYTEST = re.compile(rb"^(?:def test|class Test\w*:)", re.MULTILINE)
_LOADERS = ("devtest.execution.", "importlib", "_frozen_importlib", "runpy")

_awaited: list[Callable[[], object]] = []


def take_over() -> Callable[[], object] | None:
    """For ``run_tests``: return what it must call instead, if a worker is loading its module."""
    return _awaited.pop() if _awaited else None


def import_file(desk: "Desk") -> None:
    """Serve a file's unittest tests, or send it on to pytest if it has tests for that."""
    sys.argv, text = [desk.file], Path(desk.file).read_bytes()
    if _IMPORTS_PYTEST.search(text) and b"def load_tests" not in text:
        return _redirect(desk)
    # The file may call run_tests without asking whether it is the main one.
    _awaited.append(lambda: desk.serve(sys.modules[".".join(_name_of(Path(desk.file))[1])]))
    try:
        module = import_path(desk.file)
    except ModuleNotFoundError:  # pytest's configuration may add to the path.
        if _LOOKS_LIKE_PYTEST.search(text):
            return _redirect(desk)
        raise
    finally:
        _awaited.clear()
    return _redirect(desk) if _has_pytest_style_tests(module) else desk.serve(module)


def _redirect(desk: "Desk") -> None:
    if importlib.util.find_spec("pytest") is None:
        raise UsageError(f"{desk.file} has tests that only pytest can run. Install pytest.")
    desk.journal.take_output()  # The next import will say it again.
    desk.journal.emit(Redirected("devtest.pytest_plugin.driver:run_through_pytest"))


def import_path(file: str) -> types.ModuleType:
    """Import a file under the name that its packages give it, as pytest and unittest do."""
    path = Path(file).absolute()
    root, parts = _name_of(path)
    sys.path[:] = dict.fromkeys([str(root), os.getcwd(), *sys.path, str(path.parent)])
    name, package = ".".join(parts), ".".join(parts[:-1])
    parent = importlib.import_module(package) if package else None
    module = sys.modules.get(name) or _execute(name, path)
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UsageError(f"{file} has the name of another module, {module}. Rename it.")
    if parent:
        setattr(parent, parts[-1], module)
    return module


def _name_of(path: Path) -> tuple[Path, list[str]]:
    """Return the folder above the file's packages, and the parts of its module's name."""
    root, parts = path.absolute().parent, [path.stem.replace(".", "_")]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def run_script(desk: "Desk") -> None:
    """Run the main module again up to ``run_tests``, so that all it does before that holds here."""
    source = desk.order.source
    module, *sys.argv = source.arguments
    _awaited.append(lambda: desk.serve(sys.modules["__main__"]))
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(source.file), run_name="__main__")
    if take_over():
        raise UsageError(f"Run again in a worker, {source.file} did not call run_tests.")


def _has_pytest_style_tests(module: types.ModuleType) -> bool:
    """Say whether pytest would collect something that unittest would not."""
    members = [
        (name, value)
        for name, value in vars(module).items()
        if inspect.isfunction(value) or isinstance(value, type)
        if not str(value.__module__).startswith(("devtest.", "unittest.", "torch."))
        and getattr(value, "__test__", True)
    ]
    has_cases = any(isinstance(v, type) and issubclass(v, unittest.TestCase) for _, v in members)
    return any(
        # Among unittest's classes, a function with parameters is a helper.
        name.startswith("test") and not (has_cases and value.__code__.co_argcount)
        if inspect.isfunction(value)
        else name.startswith("Test") and _is_bare_test_class(value, has_cases)
        for name, value in members
    )


def _is_bare_test_class(cls: type, has_cases: bool) -> bool:
    is_mixin = has_cases and (type.__subclasses__(cls) or cls.__name__.endswith(("Base", "Mixin")))
    has_tests = not issubclass(cls, unittest.TestCase) and any(
        n.startswith("test") for n in dir(cls)
    )
    return has_tests and not is_mixin


def without_loaders(trace: types.TracebackType | None) -> types.TracebackType | None:
    """Skip the frames that led up to the user's file."""
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LOADERS):
        trace = trace.tb_next
    return trace


def _execute(name: str, path: Path) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
