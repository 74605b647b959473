"""Which files an import statement loads, in the whole repository and in installed packages."""

import ast
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from devtest._base.fileio import find_files
from devtest.errors import UsageError
from devtest.migrate.source import SourceText

PYTHON_FILE = re.compile(r"[^.].*\.py")
WORD = re.compile(rb"\w+")

_NOT_FOLLOWED = sys.stdlib_module_names | {"torch", "devtest"}
_ROOT_MARKERS = ((".git", ".hg"), ("pyproject.toml", "setup.py"))
"""What the top folder of a repository holds. The second kind serves where there is no history."""
_IMPORT_FUNCTIONS = ("import_module", "__import__", "importorskip")
_PLUGINS = "pytest_plugins"
_FRAMEWORK_IMPORT = re.compile(rb"torch\.testing(\.|\s+import[\s(]+)_internal")


class ImportGraph:
    """The files that are being migrated, the rest of their repository, and their imports.

    The tests' ``sys.path`` is unknown, so an import may lead to several files.
    """

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self.content = functools.cache(lambda path: files.get(path) or _read(path))
        """A function that returns a file's bytes, or none if it cannot be read."""
        self.imports_of = functools.cache(self._find_imports)
        """A function that returns the files which importing a file may load directly."""
        self._search = functools.cache(self._search_from)
        self._finds_siblings_first = functools.cache(self._has_plain_path)
        self._is_followed = functools.cache(self._should_follow)
        self._package_uses_framework = functools.cache(_uses_framework)
        roots = {_repository_of(folder) for folder in {path.parent for path in files}}
        others = (path for root in sorted(filter(None, roots)) for path in _python_files(root))
        self._files = dict.fromkeys([*files, *others])
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self._files:
            self._by_name[_stem(path).name].append(path)

    def files_of(self, importer: Path, level: int, parts: Iterable[str]) -> list[Path]:
        """Return the files that a module's name may refer to, the likeliest first.

        ``level`` is the number of dots in front of a relative name.
        """
        if level:
            return _first_module(importer.parents[level - 1 : level], tuple(parts))
        return self._search(importer.parent, tuple(parts), self._finds_siblings_first(importer))

    def _has_plain_path(self, path: Path) -> bool:
        """Return whether a file's own folder is sure to be first on its ``sys.path``."""
        return not (_package_of(path, 1) or b"sys.path" in self.content(path))

    def _search_from(
        self, folder: Path, parts: tuple[str, ...], siblings_first: bool
    ) -> list[Path]:
        if parts[0] in _NOT_FOLLOWED:
            return []
        if siblings_first and (sibling := _first_module([folder], parts)):
            return sibling
        same_name = self._by_name.get(parts[-1], ())
        matches = [path for path in same_name if _stem(path).parts[-len(parts) :] == parts]
        if installed := _first_module(map(Path, sys.path), parts):
            # `import numpy` does not mean the project's `backends/numpy.py`.
            matches = [path for path in matches if not _package_of(_stem(path), len(parts))]
        matches += _first_module([folder, *folder.parents], parts)
        matches.sort(key=lambda path: -len(os.path.commonpath([path, folder])))
        return list(dict.fromkeys(matches + installed))

    def _find_imports(self, path: Path) -> list[Path]:
        found = _package_of(_stem(path), 1)
        if path in self._files:
            found += _conftests_above(path.parent)
        for dotted in _imported_names(self.content(path)):
            parts = dotted.lstrip(".").split(".")
            level = len(dotted) - len(dotted.lstrip("."))
            for count in range(0 if level else 1, len(parts) + 1):
                found += self.files_of(path, level, parts[:count])
        return [each for each in dict.fromkeys(found) if each != path and self._is_followed(each)]

    def _should_follow(self, path: Path) -> bool:
        """Leave out the installed packages that have no bearing on tests, which is nearly all."""
        return path in self._files or self._package_uses_framework(_top_of(path))

    def loaded_by(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Map ``paths``, and all that they import directly or not, to the one that leads there."""
        return closure(paths, self.imports_of)

    def importers_of(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Map ``paths``, and the repository's files that load one, to the one that is loaded."""
        return closure(paths, self._direct_importers)

    def _direct_importers(self, path: Path) -> list[Path]:
        candidates = self.files_mentioning(path)
        if path.name in ("__init__.py", "conftest.py"):  # These are loaded without being named.
            candidates = [*candidates, *(x for x in self._files if path.parent in x.parents)]
        return [each for each in candidates if path in self.imports_of(each)]

    def files_mentioning(self, path: Path) -> Collection[Path]:
        """Return the repository's files that contain the name of a module as a word."""
        return self._files_by_word.get(os.fsencode(_stem(path).name), ())

    @functools.cached_property
    def _files_by_word(self) -> dict[bytes, list[Path]]:
        importable = {os.fsencode(name) for name in self._by_name}
        found: dict[bytes, list[Path]] = defaultdict(list)
        for path in self._files:
            for word in importable.intersection(WORD.findall(self.content(path))):
                found[word].append(path)
        return found


def closure(starts: Iterable[Path], step: Callable[[Path], Iterable[Path]]) -> dict[Path, Path]:
    """Map each file that some number of steps reach to the nearest of ``starts``."""
    origins = {path: path for path in starts}
    pending = list(origins)
    for path in pending:
        new = dict.fromkeys((each for each in step(path) if each not in origins), origins[path])
        origins |= new
        pending += new
    return origins


def mentions_framework(data: bytes) -> bool:
    is_derived = b"test_case" in data and (b"_dynamo" in data or b"_inductor" in data)
    return is_derived or (b"_internal" in data and b"testing" in data)


# Finding files


def _repository_of(folder: Path) -> Path | None:
    """Return the top folder of the repository, or without any sign of one the current folder."""
    too_wide = (Path(os.path.expanduser("~")), Path(folder.anchor))
    candidates = [each for each in (folder, *folder.parents) if each not in too_wide]
    for markers in _ROOT_MARKERS:
        for each in candidates:
            if any(os.path.exists(each / name) for name in markers):
                return each
    return Path.cwd() if Path.cwd() in candidates else None


def _python_files(folder: Path) -> list[Path]:
    try:
        return [Path(os.path.realpath(file)) for file in find_files(str(folder), PYTHON_FILE)]
    except UsageError:  # Some folder cannot be read, so nothing is imported from it either.
        return sorted(folder.rglob("*.py"))


def _first_module(folders: Iterable[Path], parts: tuple[str, ...]) -> list[Path]:
    """Return the module's file in the first of ``folders`` that has one, as a list."""
    for folder in folders:
        stem = os.path.join(folder, *parts)
        for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(file):
                return [Path(os.path.realpath(file))]
    return []


def _package_of(stem: Path, levels: int) -> list[Path]:
    """Return the ``__init__.py`` some levels above a module, as a list, if there is one."""
    files = (folder / "__init__.py" for folder in stem.parents[levels - 1 : levels])
    return list(filter(os.path.isfile, files))


def _top_of(path: Path) -> Path:
    """Return the outermost package that contains a file, or else the file."""
    while os.path.isfile(path.parent / "__init__.py") and path != path.parent:
        path = path.parent
    return path


def _uses_framework(top: Path) -> bool:
    """Return whether an installed package may import the framework. A single module may."""
    if not top.is_dir():
        return True
    return any(_FRAMEWORK_IMPORT.search(_read(path)) for path in _python_files(top))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def _conftests_above(folder: Path) -> Iterator[Path]:
    return filter(os.path.isfile, (each / "conftest.py" for each in (folder, *folder.parents)))


def _stem(path: Path) -> Path:
    """Return a module's path without ``.py`` or ``/__init__.py``."""
    return path.parent if path.stem == "__init__" else path.with_suffix("")


# Reading imports


def _imported_names(data: bytes) -> set[str]:
    """Return the dotted names that a file imports anywhere. A relative one starts with dots."""
    try:
        tree = SourceText(data).tree
    except UsageError:  # Python could not import it either.
        return set()
    has_strings = any(word.encode() in data for word in (*_IMPORT_FUNCTIONS, _PLUGINS))
    found: set[str] = set()
    for node in ast.walk(tree) if has_strings else _statements(tree):
        match node:
            case ast.Import(aliases):
                found.update(alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                package = "." * level + (f"{module}." if module else "")
                found.update(package + alias.name for alias in aliases)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [value, *_]) | ast.Assign(
                [ast.Name(name)], value
            ) if name in (*_IMPORT_FUNCTIONS, _PLUGINS):
                found.update(_module_names_in(value))
    return found


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like ``ast.walk``, but several times faster, since it enters no expression."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for inner in getattr(node, field, ()):
            yield inner
            yield from _statements(inner)


def _module_names_in(value: ast.expr) -> Iterator[str]:
    for node in ast.walk(value):
        match node:
            case ast.Constant(str(text)) if re.fullmatch(r"\.*\w+(\.\w+)*", text):
                yield text
