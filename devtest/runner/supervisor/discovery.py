"""From the paths on a command line to files of tests."""

import os
from collections.abc import Iterator, Sequence

from devtest._base.paths import TEST_FILE, display_path, find_files
from devtest.errors import UsageError, suggestion
from devtest.runner.protocol import TestFile


def discover(targets: Sequence[str]) -> list[TestFile]:
    """Resolve folders, files and the likes of ``test_foo.py::TestFoo``. No file comes twice."""
    wanted: dict[str, tuple[str, list[str]]] = {}
    for target in targets:
        path, _, name = target.partition("::")
        for file in _files_at(path, has_name=bool(name)):
            _, names = wanted.setdefault(os.path.realpath(file), (display_path(file), []))
            names.append(_dotted(name))
    named = {os.path.realpath(target.partition("::")[0]) for target in targets}
    return [
        TestFile(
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


def _files_at(path: str, has_name: bool) -> Iterator[str]:
    if os.path.isdir(path):
        if has_name:
            raise UsageError(f"{path} is a folder. Put the test's name after its file.")
        yield from find_files(path, TEST_FILE)
    elif not os.path.exists(path):
        folder, name = os.path.split(path)
        near = suggestion(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
        hint = near or " To pick a test, write test_foo.py::TestFoo.test_foo, or use -k."
        raise UsageError(f"There is no file or folder {path!r}.{hint}")
    elif path.endswith(".py"):
        yield path
    else:
        raise UsageError(f"{path} is not a Python file. Give .py files, or folders to search.")
