"""From the paths on a command line to files of tests."""

import os
import re
from collections.abc import Iterator, Sequence

from devtest.errors import UsageError, suggestion
from devtest.runner.protocol import Source

_NOT_SEARCHED = frozenset({"__pycache__", "node_modules", "site-packages"})
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py", "CMakeLists.txt"})
_BUILT = frozenset({"build", "dist"})
"""Beside a project's files these hold copies. Elsewhere `dist` may mean distributed tests."""
_TEST_FILE = re.compile(r"(test.*|[^.].*_test)\.py")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def discover(targets: Sequence[str]) -> list[Source]:
    """Resolve folders, files and the likes of ``test_foo.py::TestFoo``. No file comes twice."""
    wanted: dict[str, tuple[str, list[str]]] = {}
    for target in targets:
        path, _, name = target.partition("::")
        for file in _files_at(path, has_name=bool(name)):
            _, names = wanted.setdefault(os.path.realpath(file), (shown(file), []))
            names.append(name.replace("::", ".", 1))
    named = {os.path.realpath(target.partition("::")[0]) for target in targets}
    return [
        Source(
            file,
            tuple(names) if all(names) else (),
            command=("devtest", "run", f"{file}::"),
            was_named=path in named,
        )
        for path, (file, names) in wanted.items()
    ]


def shown(path: str) -> str:
    """Return a path as reports show it: relative if it is below the current directory."""
    below = os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))
    return below.replace(os.sep, "/")


def _files_at(path: str, has_name: bool) -> Iterator[str]:
    if os.path.isdir(path):
        if has_name:
            raise UsageError(f"{path} is a folder. Put the test's name after its file.")
        yield from search(path, _TEST_FILE)
    elif not os.path.exists(path):
        folder, name = os.path.split(path)
        near = suggestion(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
        hint = near or " To pick a test, write test_foo.py::TestFoo.test_foo, or use -k."
        raise UsageError(f"There is no file or folder {path!r}.{hint}")
    elif path.endswith(".py"):
        yield path
    else:
        raise UsageError(f"{path} is not a Python file. Give .py files, or folders to search.")


def search(root: str, wanted: re.Pattern[str]) -> Iterator[str]:
    """Yield the files below ``root`` with a ``wanted`` name, outside builds and environments."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot search {error.filename}: {error.strerror}.")

    visited = set()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        is_environment = any(mark in files or mark in folders for mark in _ENVIRONMENT_MARKS)
        if os.path.realpath(folder) in visited or (is_environment and folder != root):
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        unwanted = _NOT_SEARCHED | _BUILT if _PROJECT_FILES.intersection(files) else _NOT_SEARCHED
        folders[:] = sorted(f for f in folders if f not in unwanted and f[0] != ".")
        for file in sorted(files):
            if wanted.fullmatch(file):
                yield os.path.join(folder, file)
