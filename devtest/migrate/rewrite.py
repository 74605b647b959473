"""Planning a migration: the new content of each file, and notes for the user. It writes nothing."""

import ast
import contextlib
import gc
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.fileio import display_path, find_files
from devtest.errors import UsageError
from devtest.migrate import names
from devtest.migrate.imports import PYTHON_FILE, ImportGraph
from devtest.migrate.names import FRAMEWORK, REPLACED, is_within
from devtest.migrate.project import Project
from devtest.migrate.rules import NameInFile, find_kept_names
from devtest.migrate.source import NEWLINE, FrameworkUsage, Import, ImportEntry, SourceText

_PATH = re.compile(r"torch(?:[\s\\]*\.[\s\\]*\w+)+")
"""A dotted name that starts with ``torch``. Spaces and backslashes may surround its dots."""
_COMMENT = re.compile(r"[ \t\f]*#[^\r\n]*")
_FRAMEWORK_FOLDER = f"/{FRAMEWORK.replace('.', '/')}/"


class FileChange(NamedTuple):
    """The old and new content of a file that uses torch's framework."""

    path: Path
    before: bytes
    after: bytes
    notes: Sequence[tuple[int, str]]
    """Line numbers in ``before``, each with a note for the user."""
    needs_framework: bool
    kept: Mapping[str, str]
    """The full name of each import that stays on torch's framework, and the reason."""

    @property
    def name(self) -> str:
        return display_path(str(self.path))


class MigrationPlan(NamedTuple):
    """The number of files that were searched, and what would happen to them."""

    searched: int
    changes: Sequence[FileChange]
    errors: Mapping[Path, str]
    """The files that cannot be migrated, and why."""
    graph: ImportGraph

    @property
    def rewritten(self) -> dict[Path, bytes]:
        """The new content of each file that changes."""
        return {each.path: each.after for each in self.changes if each.after != each.before}


def plan_migration(targets: Sequence[str], *, replaces_databases: bool = False) -> MigrationPlan:
    """Plan the migration of some files and folders, which are treated as one project."""
    paths = list(dict.fromkeys(path for target in targets for path in _files_at(target)))
    files, errors = {}, {}
    for path in paths:
        try:
            files[path] = path.read_bytes()
        except OSError as error:
            errors[path] = f"{error.strerror}."
    with _without_garbage_collection():
        project = Project(files)
        kept = find_kept_names(project, replaces_databases=replaces_databases)
    changes = []
    for usage in sorted(project.usages, key=lambda usage: usage.module.path):
        try:
            if usage.used_names or usage.blockers or usage.string_import_lines:
                changes.append(_plan_change(usage, kept))
        except UsageError as error:
            errors[usage.module.path] = str(error)
    return MigrationPlan(len(paths), changes, errors | project.errors, project.graph)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Syntax trees hold no cycles, and searching them for some would double the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _files_at(target: str) -> Iterator[Path]:
    root = Path(os.path.realpath(target))
    if not os.path.exists(target):
        raise UsageError(f"There is no file or folder {target!r}.")
    if root.is_dir():
        found = [Path(os.path.realpath(file)) for file in find_files(target, PYTHON_FILE)]
    elif target.endswith(".py"):
        found = [root]
    else:
        raise UsageError(f"{target} is not a Python file. Give .py files, or folders to search.")
    for path in found:
        # A link may lead to files that the user never meant to change.
        is_inside = path.is_relative_to(root)
        if is_inside and path.is_file() and _FRAMEWORK_FOLDER not in path.as_posix():
            yield path


def _plan_change(usage: FrameworkUsage, reasons: Mapping[NameInFile, str]) -> FileChange:
    module = usage.module
    used = {each.name for each in usage.used_names}
    kept = {name: reasons[module, name] for name in used if (module, name) in reasons}
    after = ImportRewriter(usage, kept).rewritten()
    SourceText(after)  # Never write what Python could not read.
    notes = sorted(_notes(usage, kept))
    stays = {each.dotted: kept[each.name] for each in usage.used_names if each.name in kept}
    needs_framework = bool(kept or usage.blockers)
    return FileChange(module.path, module.source.data, after, notes, needs_framework, stays)


def _notes(usage: FrameworkUsage, kept: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    by_reason: dict[str, dict[str, int]] = defaultdict(dict)
    for used in usage.used_names:
        if used.name in kept:
            by_reason[kept[used.name]].setdefault(names.short_name(used.name), used.line)
        elif used.name in names.DATABASES:
            yield used.line, f"{used.name} is now devtest's, with other entries and samples"
    for reason, lines in by_reason.items():
        yield min(lines.values()), f"kept {', '.join(lines)}: {reason}"
    if not usage.used_names:
        for line, action in sorted(set(usage.blockers)):
            yield line, f"{action}, so the files that run with it stay on torch's framework"
    for line in usage.string_import_lines:
        yield line, "a string imports torch's framework, and is left as it is"


class ImportRewriter:
    """Changes a file's imports to devtest, except those of the ``kept`` names."""

    def __init__(self, usage: FrameworkUsage, kept: Collection[str]) -> None:
        self._module, self._source = usage.module, usage.module.source
        self._dotted_uses = [use for use in usage.dotted_uses if use.module not in kept]
        imported = [entry.dotted for entry in usage.module.imports]
        self._not_imported = sorted(
            part for part in usage.parts_of_torch if not any(is_within(x, part) for x in imported)
        )
        """The parts of torch that the file uses, and that only the framework has loaded for it."""
        self._moving: dict[Import, list[ast.alias]] = {}
        """For each statement that imports the framework, its entries that move to devtest."""
        self._binding_devtest: set[Import] = set()
        """The statements that will bind the name ``devtest``, as ``import devtest`` does."""
        for entry in usage.framework_imports:
            aliases = self._moving.setdefault(entry.statement, [])
            if _moves(entry, kept):
                aliases.append(entry.alias)
                if entry.is_plain:
                    self._binding_devtest.add(entry.statement)

    def rewritten(self) -> bytes:
        edits = {self._source.span(use.node): "devtest" for use in self._dotted_uses}
        for statement, moving in self._moving.items():
            formatter = _ImportFormatter(self._source, statement)
            if not moving:
                parts = [self._source.text_of(statement)]
            elif isinstance(statement, ast.Import):
                parts = list(self._rewrite_import(statement, moving))
            else:
                parts = list(formatter.split(statement.module or "", moving))
            if statement not in self._binding_devtest and self._must_bind(statement):
                self._binding_devtest.add(statement)
                parts.insert(0, "import devtest")
            if moving == statement.names and self._module.scope_of(statement) is self._source.tree:
                parts[:0] = (f"import {part}" for part in self._not_imported)
                self._not_imported = []
            edits[self._source.span(statement)] = formatter.join(parts)
        return self._source.edited(edits)

    def _must_bind(self, statement: Import) -> bool:
        """Return whether ``import devtest`` must be added here, for a rewritten dotted name."""
        top_level = self._binding_devtest.intersection(self._source.tree.body)
        earlier = {other for other in top_level if other.lineno < statement.lineno}
        relied_on = (use.imports for use in self._dotted_uses)
        return any(statement in imports and earlier.isdisjoint(imports) for imports in relied_on)

    def _rewrite_import(self, statement: ast.Import, moving: Sequence[ast.alias]) -> Iterator[str]:
        if statement in self._binding_devtest and self._would_lose_torch(statement):
            yield "import torch"
        start, text = self._source.span(statement)[0], self._source.text_of(statement)
        for alias in reversed(moving):
            at = self._source.span(alias)[0] - start
            text = text[:at] + _PATH.sub("devtest", text[at:], count=1)
        yield text

    def _would_lose_torch(self, statement: ast.Import) -> bool:
        """Return whether the file uses the name ``torch``, and relies on this import to bind it."""
        for entry in self._module.imports:
            binds = entry.is_plain and entry.bound == "torch"
            is_earlier = entry.statement.lineno <= statement.lineno
            is_top_level = self._module.parents[entry.statement] is self._source.tree
            if binds and is_earlier and is_top_level and not is_within(entry.dotted, FRAMEWORK):
                return False
        rewritten = {node for use in self._dotted_uses for node in ast.walk(use.node)}
        uses = (name for name in self._module.nodes_of(ast.Name) if name.id == "torch")
        return not rewritten.issuperset(uses)


def _moves(entry: ImportEntry, kept: Collection[str]) -> bool:
    dotted = entry.dotted.removesuffix(".*")
    if dotted in names.MOVABLE_MODULES:
        return dotted not in kept
    return dotted.rpartition(".")[0] in REPLACED and entry.alias.name not in kept


class _ImportFormatter:
    """Writes the statements that replace one import, with its indentation and its comments."""

    def __init__(self, source: SourceText, statement: Import) -> None:
        self._source, self._statement = source, statement
        self._before, self._after = source.line_context(statement)
        self._stands_alone = not self._before.strip() and not self._after.partition("#")[0].strip()
        self._newline = source.newline_at(statement)
        start, end = source.span(statement)
        edges = [start, *(at for alias in statement.names for at in source.span(alias)), end]
        gaps = (source.text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        self._gaps = [["".join(_COMMENT.findall(line)) for line in NEWLINE.split(g)] for g in gaps]
        """For each gap around the names, the comment on each of its lines, or ``""``."""
        self._opening_comment = self._gaps[0][0]

    def join(self, statements: Sequence[str]) -> str:
        """Give each statement its own line and a copy of the trailing comment, if possible."""
        indent = self._before.rpartition("\f")[2]
        separator = self._after.rstrip() + self._newline + indent if self._stands_alone else "; "
        return separator.join(statements)

    def split(self, module: str, moving: Sequence[ast.alias]) -> Iterator[str]:
        """Replace an import from ``module`` by imports of the names that move, and of the rest."""
        staying = [alias for alias in self._statement.names if alias not in moving]
        if module not in REPLACED:
            yield from map(self._import_devtest_as, moving)
        elif staying:
            yield self._import_from("devtest", moving)
        else:
            yield _PATH.sub("devtest", self._source.text_of(self._statement), count=1)
        if staying:
            yield self._import_from(module, staying)

    def _import_devtest_as(self, alias: ast.alias) -> str:
        line = f"import devtest as {alias.asname or alias.name}"
        if not self._stands_alone:
            return line
        if alias is self._statement.names[0]:
            line += self._opening_comment
        above, beside, below = self._comments_of(alias)
        return (self._newline + self._before).join([*above, *below, line + beside])

    def _import_from(self, module: str, aliases: Sequence[ast.alias]) -> str:
        """Write a from-import on one line if the original was, or else with a line per name."""
        if self._statement.lineno == self._statement.end_lineno:
            return f"from {module} import {', '.join(map(ast.unparse, aliases))}"
        outer = self._before if self._stands_alone else ""
        inner = self._source.line_context(self._statement.names[-1])[0]
        if inner.strip():
            inner = outer + ("\t" if "\t" in outer else "    ")
        lines = [f"from {module} import ({self._opening_comment}"]
        for alias in aliases:
            above, beside, below = self._comments_of(alias)
            lines += [inner + line for line in (*above, f"{ast.unparse(alias)},{beside}", *below)]
        return self._newline.join([*lines, f"{outer})"])

    def _comments_of(self, alias: ast.alias) -> tuple[list[str], str, list[str]]:
        """Return the comments above a name, the one beside it, and those below the last name."""
        index = self._statement.names.index(alias)
        above = [*self._gaps[index][1:], *_COMMENT.findall(self._source.text_of(alias))]
        beside, *after = self._gaps[index + 1]
        below = after if alias is self._statement.names[-1] else []
        return [c.strip() for c in above if c], beside, [c.strip() for c in below if c]
