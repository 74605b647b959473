"""Finding a project's source files, importing them by path, and showing their paths."""

import contextlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator

from devtest.errors import UsageError

TEST_FILE = re.compile(r"(test.*|[^.].*_test)\.py")
"""The names of the files that are searched for tests."""

_NOT_SEARCHED = frozenset({"__pycache__", "node_modules", "site-packages"})
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def display_path(path: str) -> str:
    """Return a path as reports show it: relative if it is below the current directory."""
    below = os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))
    return below.replace(os.sep, "/")


def import_from_path(
    name: str, path: str | os.PathLike[str], code: types.CodeType | None = None
) -> types.ModuleType:
    """Import a file as the module ``name``. Pass its ``code`` if that is already compiled."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if code is None:
        spec.loader.exec_module(module)
    else:
        exec(code, vars(module))
    return module


def find_files(root: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield the files below ``root`` whose names match ``pattern``, in sorted order.

    Hidden folders, virtual environments and build output are not searched.
    """

    def raise_error(error: OSError) -> None:
        raise UsageError(f"Cannot search {error.filename}: {error.strerror}.")

    visited = set()
    for folder, folders, files in os.walk(root, onerror=raise_error, followlinks=True):
        is_environment = any(name in files or name in folders for name in _ENVIRONMENT_MARKERS)
        if os.path.realpath(folder) in visited or (is_environment and folder != root):
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        searched = (name for name in folders if name not in _NOT_SEARCHED and name[0] != ".")
        folders[:] = sorted(name for name in searched if not _is_build_output(folder, name, files))
        for file in sorted(files):
            if pattern.fullmatch(file):
                yield os.path.join(folder, file)


def _is_build_output(parent: str, name: str, siblings: list[str]) -> bool:
    """Say whether a build made this folder. One named ``dist`` may hold distributed tests."""
    if name not in ("build", "dist"):
        return False
    with contextlib.suppress(OSError):
        contents = os.listdir(os.path.join(parent, name))
        if "CMakeCache.txt" in contents:
            return True
        # A build puts its copies in subfolders, such as build/lib.
        if "__init__.py" in contents or any(map(TEST_FILE.fullmatch, contents)):
            return False
    is_in_tests = os.path.basename(os.path.abspath(parent)) in ("test", "tests")
    is_cmake_project = name == "build" and "CMakeLists.txt" in siblings
    return not is_in_tests and (is_cmake_project or not _PROJECT_FILES.isdisjoint(siblings))
