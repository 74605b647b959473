"""From paths to what would become of each file. Nothing is written here."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from devtest._base.paths import display_path, find_files
from devtest.errors import UsageError
from devtest.migrate import names
from devtest.migrate.project import Project
from devtest.migrate.rewriting import Rewriter
from devtest.migrate.rules import Held, settle
from devtest.migrate.source import Source
from devtest.migrate.usage import Usage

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
