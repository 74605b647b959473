"""The files that are migrated together: following imports and base classes between them."""

import ast
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeGuard

from devtest.errors import UsageError
from devtest.migrate.imports import WORD, ImportGraph, mentions_framework
from devtest.migrate.names import DERIVED_MODULES, FRAMEWORK, is_within, replaced_module
from devtest.migrate.source import FrameworkUsage, ParsedModule, SourceText, dotted_names

_STAR = re.compile(rb"import\s*\*")


class ProjectClass(NamedTuple):
    module: ParsedModule
    node: ast.ClassDef


class ExternalName(NamedTuple):
    """A name that is defined outside the project, and the file that imports it."""

    module: ParsedModule
    dotted: str

    @property
    def name(self) -> str:
        """The name as in ``FrameworkName``: ``TestCase`` for ``common_utils.TestCase.run``."""
        replaced = replaced_module(self.dotted)
        if replaced is None:
            return self.dotted.rpartition(".")[2]
        return self.dotted[len(replaced) + 1 :].partition(".")[0] or replaced


Resolved = ProjectClass | ExternalName
"""What a name refers to, after following imports and assignments."""


def comes_from(definition: Resolved, *modules: str) -> TypeGuard[ExternalName]:
    """Return whether ``definition`` is imported from one of ``modules``, or from inside one."""
    return isinstance(definition, ExternalName) and is_within(definition.dotted, *modules)


class Project:
    """A set of files. Only those that mention the framework, or import from one, are parsed."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._files = files
        self.graph = ImportGraph(files)
        self.module_at = functools.cache(self._parse)
        """A function that returns any file parsed, or None if it cannot be parsed."""
        self._usage_of = functools.cache(FrameworkUsage)
        self.ancestry = functools.cache(self._find_ancestry)
        """A function that returns a class and all its direct and indirect bases."""
        self.errors: dict[Path, str] = {}
        self.usages: list[FrameworkUsage] = []
        users = [path for path, data in files.items() if mentions_framework(data)]
        self._relevant = set(users)
        pending = list(users)
        for path in pending:
            try:
                # If the file cannot be parsed, parsing it again raises the reason.
                module = self.module_at(path) or ParsedModule(path, SourceText(files[path]))
                self.usages.append(self._usage_of(module))
                pending += self._importers_of(module)
            except UsageError as error:
                if path in users:
                    self.errors[path] = str(error)

    def _importers_of(self, module: ParsedModule) -> list[Path]:
        """Return the files, not seen before, that may get a framework name through ``module``."""
        bound = (*module.assignments, *module.origins)
        exported = {name.encode() for name in bound if self._is_from_torch(module, name)}
        exports_unknown_names = any(
            is_within(star, FRAMEWORK) or self._locate(module, f"{star}*", follow_all=False)
            for star in module.star_imports
        )

        def may_import(path: Path) -> bool:
            data = self._files[path]
            return exports_unknown_names or bool(
                exported and (_STAR.search(data) or exported & set(WORD.findall(data)))
            )

        candidates = (x for x in self.graph.files_mentioning(module.path) if x in self._files)
        found = [path for path in candidates if path not in self._relevant and may_import(path)]
        self._relevant.update(found)
        return found

    def _is_from_torch(self, module: ParsedModule, name: str) -> bool:
        bases = (base for each in self.resolve(module, name) for base in self.ancestry(each))
        return any(comes_from(base, FRAMEWORK, *DERIVED_MODULES) for base in bases)

    def _parse(self, path: Path) -> ParsedModule | None:
        try:
            return ParsedModule(path, SourceText(self.graph.content(path)))
        except UsageError:
            return None

    def usage_at(self, path: Path) -> FrameworkUsage | None:
        """Return what any file takes from the framework, or None if it does not mention that."""
        module = self.module_at(path) if mentions_framework(self.graph.content(path)) else None
        return self._usage_of(module) if module else None

    def __contains__(self, module: ParsedModule) -> bool:
        return module.path in self._files

    def _find_ancestry(self, cls: Resolved) -> list[Resolved]:
        found = [cls]
        for member in found:
            if isinstance(member, ProjectClass):
                for base in member.node.bases:
                    bases = self.resolve(member.module, *dotted_names(base), follow_all=True)
                    found += [definition for definition in bases if definition not in found]
        return found

    def resolve(
        self, module: ParsedModule, *dotted: str, follow_all: bool = False
    ) -> list[Resolved]:
        """Return everything that the ``dotted`` names may refer to when ``module`` uses them.

        Imports are followed into the project's files that involve the framework. With
        ``follow_all`` they are followed into any file, including those of installed packages.
        """
        found: list[Resolved] = []
        pending = [(module, reference) for reference in dotted]
        seen = set()
        for module, reference in pending:
            name, dot, rest = reference.partition(".")
            # Without this check, `a = a.b` would expand to `a.b.b` and so on without end.
            if (module, name, reference.rpartition(".")[2]) in seen:
                continue
            seen.add((module, name, reference.rpartition(".")[2]))
            for value in module.assignments.get(name, ()):
                if not isinstance(value, ast.ClassDef):
                    pending += [(module, other + dot + rest) for other in dotted_names(value)]
                elif rest:  # A class inside a class.
                    pending.append((module, rest))
                else:
                    found.append(ProjectClass(module, value))
            origins = module.origins_of(name)
            if not origins and name not in module.global_names:  # A star import may re-export it.
                origins = {star + name for star in module.star_imports}
            for origin in sorted(origins):
                if inside := self._locate(module, origin + dot + rest, follow_all):
                    pending.append(inside)
                else:
                    found.append(ExternalName(module, origin + dot + rest))
        return found

    def _locate(
        self, importer: ParsedModule, dotted: str, follow_all: bool
    ) -> tuple[ParsedModule, str] | None:
        """Split a dotted name into a module and the name inside it, if the module can be found."""
        parts = dotted.lstrip(".").split(".")
        level = len(dotted) - len(dotted.lstrip("."))
        for count in reversed(range(0 if level else 1, len(parts))):
            for path in self.graph.files_of(importer.path, level, parts[:count]):
                module = self.module_at(path) if follow_all or path in self._relevant else None
                return (module, ".".join(parts[count:])) if module else None
        return None
