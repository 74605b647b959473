"""The ways in which a worker gets hold of its module."""

import importlib
import importlib.util
import inspect
import os
import runpy
import sys
import types
import unittest
from collections.abc import Callable
from pathlib import Path

from devtest.errors import UsageError
from devtest.runner.protocol import Source

__unittest = True

Serve = Callable[[types.ModuleType], object]

_LOADERS = ("devtest.execution.", "importlib", "_frozen_importlib", "runpy")

_awaited: list[Callable[[], object]] = []


def take_over() -> Callable[[], object] | None:
    """For ``run_tests``: return what it must call instead, if a worker is loading its module."""
    return _awaited.pop() if _awaited else None


def import_file(source: Source, serve: Serve) -> None:
    sys.argv = [source.file]
    # The file may call run_tests without asking whether it is the main one.
    _awaited.append(lambda: serve(sys.modules[".".join(_name_of(Path(source.file))[1])]))
    try:
        module = import_path(source.file)
    finally:
        _awaited.clear()
    serve(module)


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


def run_script(source: Source, serve: Serve) -> None:
    """Run the main module again up to ``run_tests``, so that all it does before that holds here."""
    module, *sys.argv = source.arguments
    _awaited.append(lambda: serve(sys.modules["__main__"]))
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(source.file), run_name="__main__")
    if take_over():
        raise UsageError(f"Run again in a worker, {source.file} did not call run_tests.")


def pytest_style_tests(module: types.ModuleType, *, has_others: bool) -> list[str]:
    """Name what pytest would collect and unittest would not."""
    is_for_pytest = not has_others or "pytest" in vars(module)
    names = []
    for name, value in vars(module).items():
        if not (inspect.isfunction(value) or isinstance(value, type)):
            continue
        if value.__module__ != module.__name__ or not getattr(value, "__test__", True):
            continue
        if inspect.isfunction(value):
            # Among unittest's classes, one with parameters is a helper.
            is_test = name.startswith("test") and (is_for_pytest or not value.__code__.co_argcount)
        else:
            is_test = (
                name.startswith("Test")
                and not issubclass(value, unittest.TestCase)
                and not type.__subclasses__(value)  # A mixin, or a template.
                and not name.endswith(("Base", "Mixin"))
                and any(member.startswith("test") for member in vars(value))
            )
        if is_test:
            names.append(name)
    return names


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
