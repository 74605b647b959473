"""Planning a migration: the new content of each file, and notes for the user. It writes nothing."""

import ast
import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.paths import display_path, find_files
from devtest.errors import UsageError
from devtest.migrate import names
from devtest.migrate.names import FRAMEWORK, PACKAGES, REPLACED, is_within
from devtest.migrate.project import Project
from devtest.migrate.rules import NameInFile, find_kept_names
from devtest.migrate.source import NEWLINE, Import, SourceText, TextEdit, qualified_name
from devtest.migrate.usage import FrameworkUsage

_GAP = r"[\s\\]*"
_PATH = re.compile(rf"torch(?:{_GAP}\.{_GAP}\w+)+")
_COMMENT = re.compile(r"[ \t\f]*#[^\r\n]*")
_PYTHON_FILE = re.compile(r"[^.].*\.py")
_FRAMEWORK_FOLDER = f"/{names.FRAMEWORK.replace('.', '/')}/"


@dataclasses.dataclass(frozen=True)
class FileChange:
    """The old and new content of a file that uses torch's framework."""

    path: Path
    before: bytes
    after: bytes
    notes: Sequence[tuple[int, str]]
    """Line numbers in ``before``, each with a note for the user."""
    needs_framework: bool

    @property
    def name(self) -> str:
        return display_path(str(self.path))


@dataclasses.dataclass(frozen=True)
class MigrationPlan:
    """The number of files that were searched, and what would happen to them."""

    searched: int
    changes: Sequence[FileChange]
    errors: Mapping[Path, str]
    """The files that cannot be migrated, and why."""


def plan_migration(targets: Sequence[str]) -> MigrationPlan:
    """Plan the migration of some files and folders, which are treated as one project."""
    paths = list(dict.fromkeys(path for target in targets for path in _files_at(target)))
    files, errors = {}, {}
    for path in paths:
        try:
            files[path] = path.read_bytes()
        except OSError as error:
            errors[path] = f"{error.strerror}."
    project = Project(files)
    kept = find_kept_names(project)
    changes = []
    for usage in sorted(project.usages, key=lambda usage: usage.module.path):
        try:
            if usage.used_names or usage.blockers or usage.string_import_lines:
                changes.append(_plan_change(usage, kept))
        except UsageError as error:
            errors[usage.module.path] = str(error)
    return MigrationPlan(len(paths), changes, errors | project.errors)


def _files_at(target: str) -> Iterator[Path]:
    root = Path(os.path.realpath(target))
    if not os.path.exists(target):
        raise UsageError(f"There is no file or folder {target!r}.")
    if root.is_dir():
        found = [Path(os.path.realpath(file)) for file in find_files(target, _PYTHON_FILE)]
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
    return FileChange(module.path, module.source.data, after, notes, bool(kept or usage.blockers))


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
            yield line, f"{action}, which migrated files will not notice"
    for line in usage.string_import_lines:
        yield line, "a string imports torch's framework, and is left as it is"


class _ImportedName(NamedTuple):
    """One name in a from-import, with the comments that move with it."""

    alias: ast.alias
    above: list[str]
    beside: str

    def __str__(self) -> str:
        return ast.unparse(self.alias)


class ImportRewriter:
    """Changes a file's imports to devtest, except those of the ``kept`` names."""

    def __init__(self, usage: FrameworkUsage, kept: Collection[str]) -> None:
        self._usage, self._kept = usage, kept
        self._module, self._source = usage.module, usage.module.source
        self._dotted_uses = [use for use in usage.dotted_uses if use.module not in kept]

    def rewritten(self) -> bytes:
        statements = dict.fromkeys(statement for statement, _, _ in self._usage.framework_imports)
        edits = {TextEdit(*self._source.span(use.node), "devtest") for use in self._dotted_uses}
        return self._source.edited([*edits, *map(self._edit, statements)])

    def _moves(self, statement: Import, alias: ast.alias) -> bool:
        dotted = qualified_name(statement, alias).removesuffix(".*")
        if dotted in REPLACED or dotted in PACKAGES:
            return dotted not in self._kept
        return dotted.rpartition(".")[0] in REPLACED and alias.name not in self._kept

    def _edit(self, statement: Import) -> TextEdit:
        moving = [alias for alias in statement.names if self._moves(statement, alias)]
        if not moving:
            parts = [self._source.text_of(statement)]
        elif isinstance(statement, ast.Import):
            parts = list(self._rewrite_import(statement, moving))
        else:
            parts = list(self._rewrite_import_from(statement, moving))
        binds = isinstance(statement, ast.Import) and any(not alias.asname for alias in moving)
        if not binds and self._must_bind(statement):
            parts.insert(0, "import devtest")
        return TextEdit(*self._source.span(statement), self._separator(statement).join(parts))

    def _must_bind(self, statement: Import) -> bool:
        """Say whether a dotted use relies on this import, and no earlier one binds ``devtest``."""
        return any(
            statement in use.imports
            and not any(self._binds_earlier(o, statement) for o in use.imports)
            for use in self._dotted_uses
        )

    def _binds_earlier(self, other: Import, statement: Import) -> bool:
        """Say whether ``other`` is sure to have bound ``devtest`` before ``statement`` runs."""
        is_plain = isinstance(other, ast.Import) and any(
            not alias.asname and self._moves(other, alias) for alias in other.names
        )
        is_top_level = self._module.parents[other] is self._source.tree
        runs_first = is_top_level and other.lineno < statement.lineno
        return runs_first and (is_plain or self._must_bind(other))

    def _separator(self, statement: Import) -> str:
        """Return what goes between two statements: the pragma and a newline, if possible."""
        before, after = self._source.line_context(statement)
        if not self._stands_alone(statement):
            return "; "
        return after.rstrip() + self._source.newline_at(statement) + before.rpartition("\f")[2]

    def _stands_alone(self, statement: Import) -> bool:
        before, after = self._source.line_context(statement)
        return not before.strip() and not after.partition("#")[0].strip()

    def _rewrite_import(self, statement: ast.Import, moving: Sequence[ast.alias]) -> Iterator[str]:
        if any(not alias.asname for alias in moving) and self._would_lose_torch(statement):
            yield "import torch"
        start, text = self._source.span(statement)[0], self._source.text_of(statement)
        for alias in reversed(moving):
            at = self._source.span(alias)[0] - start
            text = text[:at] + _PATH.sub("devtest", text[at:], count=1)
        yield text

    def _would_lose_torch(self, statement: ast.Import) -> bool:
        """Say whether the file needs the name ``torch``, which ``import torch.a.b`` also binds."""
        module = self._module
        for other in module.nodes_of(ast.Import):
            if module.parents[other] is self._source.tree and other.lineno <= statement.lineno:
                plain = [alias.name for alias in other.names if not alias.asname]
                if any(is_within(n, "torch") and not is_within(n, FRAMEWORK) for n in plain):
                    return False
        rewritten = {node for use in self._dotted_uses for node in ast.walk(use.node)}
        uses = (name for name in module.nodes_of(ast.Name) if name.id == "torch")
        return not rewritten.issuperset(uses)

    def _rewrite_import_from(
        self, statement: ast.ImportFrom, moving: Sequence[ast.alias]
    ) -> Iterator[str]:
        has_names = statement.module in REPLACED
        if has_names and len(moving) == len(statement.names):
            yield _PATH.sub("devtest", self._source.text_of(statement), count=1)
            return
        entries = list(self._imported_names(statement))
        moved = [entry for entry in entries if entry.alias in moving]
        staying = [entry for entry in entries if entry.alias not in moving]
        if has_names:
            yield self._format_import_from(statement, "devtest", moved)
        else:
            yield from (self._import_as_module(statement, entry) for entry in moved)
        if staying:
            yield self._format_import_from(statement, statement.module or "", staying)

    def _import_as_module(self, statement: ast.ImportFrom, entry: _ImportedName) -> str:
        line = f"import devtest as {entry.alias.asname or entry.alias.name}"
        if not self._stands_alone(statement):
            return line
        is_first = entry.alias is statement.names[0]
        margin = self._source.newline_at(statement) + self._source.line_context(statement)[0]
        header = self._opening_comment(statement) if is_first else ""
        below = self._closing_comments(statement) if entry.alias is statement.names[-1] else []
        return margin.join([*entry.above, *below, line + header + entry.beside])

    def _format_import_from(
        self, statement: ast.ImportFrom, module: str, entries: Sequence[_ImportedName]
    ) -> str:
        """Write a from-import on one line if the original was, or else with a line per name."""
        if statement.lineno == statement.end_lineno:
            return f"from {module} import {', '.join(map(str, entries))}"
        outer = self._source.line_context(statement)[0] if self._stands_alone(statement) else ""
        inner = self._source.line_context(statement.names[-1])[0]
        if inner.strip():
            inner = outer + ("\t" if "\t" in outer else "    ")
        lines = [line for e in entries for line in (*e.above, f"{e},{e.beside}")]
        if entries[-1].alias is statement.names[-1]:
            lines += self._closing_comments(statement)
        header = f"from {module} import ({self._opening_comment(statement)}"
        newline = self._source.newline_at(statement)
        return newline.join([header, *(inner + line for line in lines), f"{outer})"])

    def _imported_names(self, statement: ast.ImportFrom) -> Iterator[_ImportedName]:
        gaps = self._gap_comments(statement)
        for alias, before, after in zip(statement.names, gaps, gaps[1:], strict=False):
            within = _COMMENT.findall(self._source.text_of(alias))
            above = [comment.strip() for comment in (*before[1:], *within) if comment]
            yield _ImportedName(alias, above, after[0])

    def _opening_comment(self, statement: ast.ImportFrom) -> str:
        return self._gap_comments(statement)[0][0]

    def _closing_comments(self, statement: ast.ImportFrom) -> list[str]:
        return [comment.strip() for comment in self._gap_comments(statement)[-1][1:] if comment]

    def _gap_comments(self, statement: ast.ImportFrom) -> list[list[str]]:
        """For each gap around the names, return the comment on each of its lines, or ``""``."""
        start, end = self._source.span(statement)
        edges = [start, *(at for alias in statement.names for at in self._source.span(alias)), end]
        gaps = (self._source.text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        return [["".join(_COMMENT.findall(line)) for line in NEWLINE.split(gap)] for gap in gaps]
