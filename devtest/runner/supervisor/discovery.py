"""From the paths on a command line to files of tests."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from devtest.errors import UsageError, suggestion
from devtest.runner.protocol import Source

_NOT_SEARCHED = frozenset({"__pycache__", "node_modules", "site-packages"})
_PROJECT_FILES = frozenset({"pyproject.toml", "setup.py"})
_TEST_FILE = re.compile(r"(test.*|[^.].*_test)\.py")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def discover(targets: Sequence[str]) -> list[Source]:
    """Resolve folders, files and the likes of ``test_foo.py::TestFoo``. No file comes twice."""
    wanted: dict[str, tuple[str, list[str]]] = {}
    for target in targets:
        path, _, name = target.partition("::")
        for file in _files_at(path, has_name=bool(name)):
            _, names = wanted.setdefault(os.path.realpath(file), (shown(file), []))
            names.append(_dotted(name))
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


def _dotted(name: str) -> str:
    """Turn ``Class::test`` into ``Class.test``. A later ``::`` is part of a parameter's label."""
    first, _, rest = name.partition("::")
    return f"{first}.{rest}" if rest and first.isidentifier() else name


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
        folders[:] = sorted(
            name
            for name in folders
            if not (name in _NOT_SEARCHED or name[0] == "." or _is_built(folder, name, files))
        )
        for file in sorted(files):
            if wanted.fullmatch(file):
                yield os.path.join(folder, file)


def _is_built(parent: str, name: str, neighbours: list[str]) -> bool:
    """Say whether a folder holds the copies that a build made. `dist` may mean distributed."""
    if name not in ("build", "dist"):
        return False
    with contextlib.suppress(OSError):
        contents = os.listdir(os.path.join(parent, name))
        if "CMakeCache.txt" in contents:
            return True
        # A build puts its copies in folders of their own, such as build/lib.
        if "__init__.py" in contents or any(map(_TEST_FILE.fullmatch, contents)):
            return False
    is_in_tests = os.path.basename(os.path.abspath(parent)) in ("test", "tests")
    is_cmake_project = name == "build" and "CMakeLists.txt" in neighbours
    return not is_in_tests and (is_cmake_project or not _PROJECT_FILES.isdisjoint(neighbours))
