"""From the paths on the command line to test files, and the choice between unittest and pytest.

Nothing here imports a test file, so the choice depends only on the files and on the options.
"""

import ast
import contextlib
import importlib.util
import os.path
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.fileio import TEST_FILE, display_path, find_files
from devtest._base.settings import RunConfig
from devtest.errors import UsageError, suggestion
from devtest.runner.protocol import TestFile, file_at

_CONFTEST = re.compile(r"conftest\.py")
_TEST_OR_CONFTEST = re.compile(f"{TEST_FILE.pattern}|{_CONFTEST.pattern}")
_PYTEST_SECTIONS = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), rb""),
    "pyproject.toml": rb"(?m)^[^#\w]*(tool\s*\.\s*pytest\s*[].]|pytest\.ini_options)",
    "tox.ini": rb"(?m)^[^#;\w]*\[pytest\]",
    "setup.cfg": rb"(?m)^[^#;\w]*\[tool:pytest\]",
}
"""The files that can configure pytest, and what they then contain."""
_MAY_HAVE_PLAIN_TEST = re.compile(rb"(?m)^((async )?def test|class Test\w*(\((object)?\))?:)")


class TestSelection(NamedTuple):
    """The tests that a command line asks for."""

    files: Sequence[TestFile]
    """The files that devtest's own search has found. In a pytest project, pytest searches again."""
    paths: Sequence[str] = ()
    """The files and folders that were named."""
    uses_pytest: bool = False
    explanation: str = ""
    """Which rules apply and why, for ``-v``."""


def discover(targets: Sequence[str], config: RunConfig) -> TestSelection:
    """Resolve targets such as ``tests`` or ``test_foo.py::TestFoo``. The default is this folder."""
    ignored = [Path(path).resolve() for path in config.ignored]
    found: list[tuple[str, str]] = []
    conftests = []
    for target in targets or ["."]:
        path, _, name = target.partition("::")
        for file in _files_at(path, has_name=bool(name)):
            if file != path and ignored and any(map(Path(file).resolve().is_relative_to, ignored)):
                continue
            if file != path and _CONFTEST.fullmatch(os.path.basename(file)):
                conftests.append(file)
            else:
                found.append((display_path(file), dotted(name)))
    paths = list(dict.fromkeys(target.partition("::")[0] for target in targets))
    signs = _signs_of_pytest(paths or ["."], conftests, [file for file, _ in found])
    uses_pytest, reason = _choose_rules(config, signs)
    if uses_pytest:  # A folder asks for all tests of each file in it, whatever that is called.
        folders = tuple(os.path.join(os.path.abspath(x), "") for x in paths if os.path.isdir(x))
        found = [(f, "" if os.path.abspath(f).startswith(folders) else name) for f, name in found]
    # To pytest, a link to a file is another file.
    files = _each_once(found, os.path.abspath if uses_pytest else os.path.realpath)
    if not uses_pytest and (other := next((f for f in files if not f.path.endswith(".py")), None)):
        raise UsageError(
            f"{other.path} is not a Python file. Give .py files, or folders to search."
        )
    explanation = f"Following {'pytest' if uses_pytest else 'unittest'}'s rules, since {reason}."
    return TestSelection(files, paths, uses_pytest, explanation)


def _each_once(found: Sequence[tuple[str, str]], identify: Callable[[str], str]) -> list[TestFile]:
    """Merge the pairs of a path and a test's name, in which ``""`` stands for all tests."""
    merged: dict[str, tuple[str, list[str]]] = {}
    for path, name in found:
        merged.setdefault(identify(path), (path, []))[1].append(name)
    return [file_at(path, tuple(names) if all(names) else ()) for path, names in merged.values()]


def dotted(name: str) -> str:
    """Turn ``Class::test`` into ``Class.test``. A later ``::`` is part of a parameter's label."""
    first, _, rest = name.partition("::")
    return f"{first}.{rest}" if rest and first.isidentifier() else name


def without_deselected(path: str, names: list[str], deselected: Sequence[str]) -> list[str]:
    """Remove the tests that ``--deselect`` names. As in pytest, each of its values is a prefix."""
    targets = (each.partition("::") for each in deselected)
    prefixes = tuple(
        dotted(name) for file, _, name in targets if path.startswith(display_path(file))
    )
    return [name for name in names if not name.startswith(prefixes)]


def _files_at(path: str, has_name: bool) -> Iterable[str]:
    if os.path.isdir(path):
        if has_name:
            raise UsageError(f"{path} is a folder. Put the test's name after its file.")
        return find_files(path, _TEST_OR_CONFTEST)
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        near = suggestion(name, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
        hint = near or " To pick a test, write test_foo.py::TestFoo.test_foo, or use -k."
        raise UsageError(f"There is no file or folder {path!r}.{hint}")
    return [path]


def _choose_rules(config: RunConfig, signs: Iterator[str]) -> tuple[bool, str]:
    """Return whether pytest's rules apply, and the reason."""
    has_pytest = importlib.util.find_spec("pytest") is not None
    flag = "-m" if config.markers else next(iter(config.pytest_arguments), "")
    if flag and config.runner == "unittest":
        raise UsageError(f"{flag} is for pytest. Use it without --runner unittest.")
    if config.runner == "unittest":
        return False, "--runner asks for them"
    if flag or config.runner == "pytest":
        if not has_pytest:
            raise UsageError(f"{flag or '--runner pytest'} needs pytest. Install it.")
        return True, f"{flag} is an option of pytest" if flag else "--runner asks for them"
    if not has_pytest:
        return False, "pytest is not installed"
    if sign := next(signs, ""):
        return True, sign
    return False, "there is no pytest configuration, conftest.py, or test outside a TestCase"


def _signs_of_pytest(
    paths: Sequence[str], conftests: Sequence[str], files: Sequence[str]
) -> Iterator[str]:
    starts = [Path(os.path.abspath(path)) for path in paths]
    for folder in dict.fromkeys(each for path in starts for each in (path, *path.parents)):
        for name, pattern in _PYTEST_SECTIONS.items():
            if os.path.isfile(file := folder / name) and re.search(pattern, _content(file)):
                yield f"{display_path(str(file))} configures pytest"
        if os.path.isfile(file := folder / "conftest.py"):
            yield f"there is {display_path(str(file))}"
    yield from (f"there is {display_path(path)}" for path in conftests)
    for each in files:
        if name := _test_outside_a_case(_content(Path(each))):
            yield f"{each}::{name} is outside a TestCase"


def _content(path: Path) -> bytes:
    """Return a file's bytes. If it cannot be read, whatever loads it reports that."""
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def _test_outside_a_case(source: bytes) -> str:
    """Name a test that only pytest collects. A helper or a mixin is used elsewhere in its file."""
    if not _MAY_HAVE_PLAIN_TEST.search(source):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import will show any warnings.
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names = (node.name for node in tree.body if _is_function_test(node) or _is_class_test(node))  # type: ignore[attr-defined]
    return next((name for name in names if name not in used), "")


def _is_function_test(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")


def _is_class_test(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.ClassDef) and node.name.startswith("Test")):
        return False
    is_plain = all(ast.unparse(base) == "object" for base in node.bases)
    return is_plain and any(map(_is_function_test, node.body))
