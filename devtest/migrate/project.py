"""The files that are migrated together, and how their classes derive from one another."""

import ast
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from devtest.errors import UsageError
from devtest.migrate.names import DERIVED, FRAMEWORK, is_within
from devtest.migrate.source import Module, Source
from devtest.migrate.usage import Usage

_WORD = re.compile(rb"\w+")
_STAR = re.compile(rb"import\s*\*")
_NOT_FOLLOWED = sys.stdlib_module_names | {"torch", "devtest"}
_TORCHS = (FRAMEWORK, *DERIVED)


class Class(NamedTuple):
    module: Module
    node: ast.ClassDef


class Outside(NamedTuple):
    """Something that is not defined in the project, and the file that imports it."""

    module: Module
    dotted: str


Meaning = Class | Outside


class Project:
    """Parses a file only if it names the framework, or has to do with one that does."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._files = files
        self._modules: dict[Path, Module | None] = {}
        self._lineages: dict[Class, list[Meaning]] = {}
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in files:
            self._by_name[_importable(path).name].append(path)
        self.errors: dict[Path, str] = {}
        self.usages: list[Usage] = []
        users = [path for path, data in files.items() if _names_framework(data)]
        self._concerned = set(users)
        pending = list(users)
        for path in pending:
            try:
                module = self._module_at(path) or Module(path, Source(files[path]))
                self.usages.append(Usage(module))
                pending += self._importers_of(module)
            except UsageError as error:
                if path in users:
                    self.errors[path] = str(error)

    def _importers_of(self, module: Module) -> list[Path]:
        """Return the further files that may import what this one has from the framework."""
        offered = {
            name.encode()
            for name in (*module.assigned, *module.origins)
            if any(map(self._is_torchs, self.named(module, name)))
        }
        offers_anything = any(
            is_within(star, FRAMEWORK) or self._locate(module, f"{star}*", everywhere=False)
            for star in module.stars
        )

        def may_take(data: bytes) -> bool:
            return bool(offered and (_STAR.search(data) or offered & set(_WORD.findall(data))))

        found = [
            path
            for path in self._files_naming.get(os.fsencode(_importable(module.path).name), ())
            if path not in self._concerned and (offers_anything or may_take(self._files[path]))
        ]
        self._concerned.update(found)
        return found

    @functools.cached_property
    def _files_naming(self) -> dict[bytes, list[Path]]:
        importable = {os.fsencode(name) for name in self._by_name}
        naming: dict[bytes, list[Path]] = defaultdict(list)
        for path, data in self._files.items():
            for word in importable.intersection(_WORD.findall(data)):
                naming[word].append(path)
        return naming

    def _is_torchs(self, meaning: Meaning) -> bool:
        lineage = self.lineage(meaning) if isinstance(meaning, Class) else [meaning]
        return any(isinstance(m, Outside) and is_within(m.dotted, *_TORCHS) for m in lineage)

    def _module_at(self, path: Path) -> Module | None:
        if path not in self._modules:
            try:
                data = self._files[path] if path in self._files else path.read_bytes()
                self._modules[path] = Module(path, Source(data))
            except (OSError, UsageError):
                self._modules[path] = None
        return self._modules[path]

    def __contains__(self, module: Module) -> bool:
        return module.path in self._files

    def lineage(self, cls: Class) -> list[Meaning]:
        """Return a class and all that it derives from."""
        if cls not in self._lineages:
            found: list[Meaning] = [cls]
            for member in found:
                for base in member.node.bases if isinstance(member, Class) else ():
                    bases = self.named(member.module, *spellings(base), everywhere=True)
                    found += [meaning for meaning in bases if meaning not in found]
            self._lineages[cls] = found
        return self._lineages[cls]

    def named(self, module: Module, *dotted: str, everywhere: bool = False) -> list[Meaning]:
        """Return all that some dotted names, as written in ``module``, may stand for.

        Imports are followed into the files that have to do with the framework, or ``everywhere``,
        which includes files that are not being migrated and installed packages.
        """
        found: list[Meaning] = []
        pending = [(module, spelling) for spelling in dotted]
        seen = set()
        for module, spelling in pending:
            name, dot, rest = spelling.partition(".")
            # `a = a.b` would otherwise grow for ever.
            if (module, name, spelling.rpartition(".")[2]) in seen:
                continue
            seen.add((module, name, spelling.rpartition(".")[2]))
            for value in module.assigned.get(name, ()):
                if not isinstance(value, ast.ClassDef):
                    pending += [(module, other + dot + rest) for other in spellings(value)]
                elif rest:  # A class inside a class.
                    pending.append((module, rest))
                else:
                    found.append(Class(module, value))
            for origin in sorted(module.origins_of(name) or self._starred(module, name)):
                if inside := self._locate(module, origin + dot + rest, everywhere):
                    pending.append(inside)
                else:
                    found.append(Outside(module, origin + dot + rest))
        return found

    @staticmethod
    def _starred(module: Module, name: str) -> Iterable[str]:
        """A file passes on what its star imports bring, even if it never uses it."""
        return () if name in module.global_names else (star + name for star in module.stars)

    def _locate(self, importer: Module, dotted: str, everywhere: bool) -> tuple[Module, str] | None:
        """Split a dotted name into a file and the rest."""
        parts = dotted.lstrip(".").split(".")
        level = len(dotted) - len(dotted.lstrip("."))
        if not level and parts[0] in _NOT_FOLLOWED:
            return None
        for count in reversed(range(0 if level else 1, len(parts))):
            if path := self._file_of(importer.path, level, parts[:count], everywhere):
                module = self._module_at(path) if everywhere or path in self._concerned else None
                return (module, ".".join(parts[count:])) if module else None
        return None

    def _file_of(self, here: Path, level: int, parts: list[str], everywhere: bool) -> Path | None:
        """The tests' ``sys.path`` is unknown, so the nearest file of that name is taken."""
        if level:
            wanted = [folder.joinpath(*parts) for folder in here.parents[level - 1 : level]]
            given = (
                p for w in wanted for p in self._by_name.get(w.name, ()) if _importable(p) == w
            )
        else:
            named = self._by_name.get(parts[-1], ())
            given = (p for p in named if list(_importable(p).parts[-len(parts) :]) == parts)
        nearest = max(given, key=lambda p: len(os.path.commonpath([p, here])), default=None)
        if nearest or not everywhere:
            return nearest
        if not level:
            wanted = [folder.joinpath(*parts) for folder in (*here.parents, *map(Path, sys.path))]
        others = (file for w in wanted for file in (w / "__init__.py", Path(f"{w}.py")))
        return next((file.resolve() for file in others if os.path.isfile(file)), None)


def _names_framework(data: bytes) -> bool:
    is_derived = b"test_case" in data and (b"_dynamo" in data or b"_inductor" in data)
    return is_derived or (b"_internal" in data and b"testing" in data)


def _importable(path: Path) -> Path:
    return path.parent if path.stem == "__init__" else path.with_suffix("")


def spellings(expression: ast.expr) -> Iterator[str]:
    """Yield the dotted names that an expression picks from."""
    match expression:
        case ast.Name(name):
            yield name
        case ast.Attribute(value, name):
            yield from (f"{spelling}.{name}" for spelling in spellings(value))
        case ast.IfExp(_, first, second):
            yield from (*spellings(first), *spellings(second))
        case ast.Subscript(value):
            yield from spellings(value)
