"""The edits that move a file's imports to devtest, but for the names that stay."""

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
from devtest.migrate.rules import Held, settle
from devtest.migrate.source import NEWLINE, Edit, Import, Source, imported
from devtest.migrate.usage import Usage

_GAP = r"[\s\\]*"
_PATH = re.compile(rf"torch(?:{_GAP}\.{_GAP}\w+)+")
_COMMENT = re.compile(r"[ \t\f]*#[^\r\n]*")


class _Entry(NamedTuple):
    """One name of a from-import, with the comments that go where it goes."""

    alias: ast.alias
    above: list[str]
    beside: str

    def __str__(self) -> str:
        return ast.unparse(self.alias)


class Rewriter:
    def __init__(self, usage: Usage, kept: Collection[str]) -> None:
        self._usage, self._kept = usage, kept
        self._module, self._source = usage.module, usage.module.source
        self._chains = [chain for chain in usage.chains if chain.module not in kept]

    def rewritten(self) -> bytes:
        statements = dict.fromkeys(statement for statement, _, _ in self._usage.entries)
        edits = {Edit(*self._source.span(chain.node), "devtest") for chain in self._chains}
        return self._source.edited([*edits, *map(self._edit, statements)])

    def _moves(self, statement: Import, alias: ast.alias) -> bool:
        dotted = imported(statement, alias).removesuffix(".*")
        if dotted in REPLACED or dotted in PACKAGES:
            return dotted not in self._kept
        return dotted.rpartition(".")[0] in REPLACED and alias.name not in self._kept

    def _edit(self, statement: Import) -> Edit:
        moving = [alias for alias in statement.names if self._moves(statement, alias)]
        if not moving:
            parts = [self._source.text_of(statement)]
        elif isinstance(statement, ast.Import):
            parts = list(self._plain(statement, moving))
        else:
            parts = list(self._from(statement, moving))
        binds = isinstance(statement, ast.Import) and any(not alias.asname for alias in moving)
        if not binds and self._must_bind(statement):
            parts.insert(0, "import devtest")
        return Edit(*self._source.span(statement), self._separator(statement).join(parts))

    def _must_bind(self, statement: Import) -> bool:
        """Say whether a chain relies on this import, and no plain one is sure to bind devtest."""
        return any(
            statement in chain.loaders
            and not any(self._covers(o, statement) for o in chain.loaders)
            for chain in self._chains
        )

    def _covers(self, other: Import, statement: Import) -> bool:
        is_plain = isinstance(other, ast.Import) and any(
            not alias.asname and self._moves(other, alias) for alias in other.names
        )
        is_sure = self._module.parents[other] is self._source.tree
        return is_sure and other.lineno < statement.lineno and (is_plain or self._must_bind(other))

    def _separator(self, statement: Import) -> str:
        """A second statement gets a line of its own, and the first one's pragma, if it can."""
        before, after = self._source.surroundings(statement)
        if not self._stands_alone(statement):
            return "; "
        return after.rstrip() + self._source.newline_at(statement) + before.rpartition("\f")[2]

    def _stands_alone(self, statement: Import) -> bool:
        before, after = self._source.surroundings(statement)
        return not before.strip() and not after.partition("#")[0].strip()

    def _plain(self, statement: ast.Import, moving: Sequence[ast.alias]) -> Iterator[str]:
        if any(not alias.asname for alias in moving) and self._would_lose_torch(statement):
            yield "import torch"
        start, text = self._source.span(statement)[0], self._source.text_of(statement)
        for alias in reversed(moving):
            at = self._source.span(alias)[0] - start
            text = text[:at] + _PATH.sub("devtest", text[at:], count=1)
        yield text

    def _would_lose_torch(self, statement: ast.Import) -> bool:
        """``import torch.a.b`` also binds ``torch``."""
        module = self._module
        for other in module.all(ast.Import):
            if module.parents[other] is self._source.tree and other.lineno <= statement.lineno:
                plain = [alias.name for alias in other.names if not alias.asname]
                if any(is_within(n, "torch") and not is_within(n, FRAMEWORK) for n in plain):
                    return False
        rewritten = {node for chain in self._chains for node in ast.walk(chain.node)}
        return any(name.id == "torch" and name not in rewritten for name in module.all(ast.Name))

    def _from(self, statement: ast.ImportFrom, moving: Sequence[ast.alias]) -> Iterator[str]:
        has_names = statement.module in REPLACED
        if has_names and len(moving) == len(statement.names):
            yield _PATH.sub("devtest", self._source.text_of(statement), count=1)
            return
        entries = list(self._entries(statement))
        moved = [entry for entry in entries if entry.alias in moving]
        staying = [entry for entry in entries if entry.alias not in moving]
        if has_names:
            yield self._spelt(statement, "devtest", moved)
        else:
            yield from (self._as_module(statement, entry) for entry in moved)
        if staying:
            yield self._spelt(statement, statement.module or "", staying)

    def _as_module(self, statement: ast.ImportFrom, entry: _Entry) -> str:
        line = f"import devtest as {entry.alias.asname or entry.alias.name}"
        if not self._stands_alone(statement):
            return line
        is_first = entry.alias is statement.names[0]
        margin = self._source.newline_at(statement) + self._source.surroundings(statement)[0]
        header = self._header(statement) if is_first else ""
        below = self._footer(statement) if entry.alias is statement.names[-1] else []
        return margin.join([*entry.above, *below, line + header + entry.beside])

    def _spelt(self, statement: ast.ImportFrom, module: str, entries: Sequence[_Entry]) -> str:
        """Write a from-import of some entries: on one line if it was, or else with one a line."""
        if statement.lineno == statement.end_lineno:
            return f"from {module} import {', '.join(map(str, entries))}"
        outer = self._source.surroundings(statement)[0] if self._stands_alone(statement) else ""
        inner = self._source.surroundings(statement.names[-1])[0]
        if inner.strip():
            inner = outer + ("\t" if "\t" in outer else "    ")
        lines = [line for e in entries for line in (*e.above, f"{e},{e.beside}")]
        if entries[-1].alias is statement.names[-1]:
            lines += self._footer(statement)
        header = f"from {module} import ({self._header(statement)}"
        newline = self._source.newline_at(statement)
        return newline.join([header, *(inner + line for line in lines), f"{outer})"])

    def _entries(self, statement: ast.ImportFrom) -> Iterator[_Entry]:
        gaps = self._gaps(statement)
        for alias, before, after in zip(statement.names, gaps, gaps[1:], strict=False):
            within = _COMMENT.findall(self._source.text_of(alias))
            above = [comment.strip() for comment in (*before[1:], *within) if comment]
            yield _Entry(alias, above, after[0])

    def _header(self, statement: ast.ImportFrom) -> str:
        return self._gaps(statement)[0][0]

    def _footer(self, statement: ast.ImportFrom) -> list[str]:
        return [comment.strip() for comment in self._gaps(statement)[-1][1:] if comment]

    def _gaps(self, statement: ast.ImportFrom) -> list[list[str]]:
        """Return the comment on each line of each stretch between names. Imports hold no string."""
        start, end = self._source.span(statement)
        edges = [start, *(at for alias in statement.names for at in self._source.span(alias)), end]
        gaps = (self._source.text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        return [["".join(_COMMENT.findall(line)) for line in NEWLINE.split(gap)] for gap in gaps]


_PYTHON_FILE = re.compile(r"[^.].*\.py")
_FRAMEWORK_FOLDER = f"/{names.FRAMEWORK.replace('.', '/')}/"


@dataclasses.dataclass(frozen=True)
class Change:
    """What becomes of a file that uses torch's framework."""

    path: Path
    before: bytes
    after: bytes
    remarks: Sequence[tuple[int, str]]
    """Line numbers in ``before``, each with what the user should know of it."""
    needs_framework: bool

    @property
    def name(self) -> str:
        return display_path(str(self.path))


@dataclasses.dataclass(frozen=True)
class Plan:
    searched: int
    changes: Sequence[Change]
    errors: Mapping[Path, str]
    """The files that cannot be migrated, and why."""


def plan(targets: Sequence[str]) -> Plan:
    """Work out the migration of some files and folders, as one project."""
    paths = list(dict.fromkeys(path for target in targets for path in _files_at(target)))
    files, errors = {}, {}
    for path in paths:
        try:
            files[path] = path.read_bytes()
        except OSError as error:
            errors[path] = f"{error.strerror}."
    project = Project(files)
    kept = settle(project)
    changes = []
    for usage in sorted(project.usages, key=lambda usage: usage.module.path):
        try:
            if usage.taken or usage.obstacles or usage.embedded:
                changes.append(_change(usage, kept))
        except UsageError as error:
            errors[usage.module.path] = str(error)
    return Plan(len(paths), changes, errors | project.errors)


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
        if (
            path.is_relative_to(root)
            and path.is_file()
            and _FRAMEWORK_FOLDER not in path.as_posix()
        ):
            yield path


def _change(usage: Usage, reasons: Mapping[Held, str]) -> Change:
    module = usage.module
    kept = {t.name: reasons[module, t.name] for t in usage.taken if (module, t.name) in reasons}
    after = Rewriter(usage, kept).rewritten()
    Source(after)  # Never write what Python could not read.
    remarks = sorted(_remarks(usage, kept))
    return Change(module.path, module.source.data, after, remarks, bool(kept or usage.obstacles))


def _remarks(usage: Usage, kept: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    by_reason: dict[str, dict[str, int]] = defaultdict(dict)
    for taken in usage.taken:
        if taken.name in kept:
            by_reason[kept[taken.name]].setdefault(names.short(taken.name), taken.line)
        elif taken.name in names.DATABASES:
            yield taken.line, f"{taken.name} is now devtest's, with other entries and samples"
    for reason, lines in by_reason.items():
        yield min(lines.values()), f"kept {', '.join(lines)}: {reason}"
    for line, deed in sorted(set(usage.obstacles)) if not usage.taken else ():
        yield line, f"{deed}, which migrated files will not notice"
    for line in usage.embedded:
        yield line, "a string imports torch's framework, and is left as it is"
