"""Choosing the modules that can be imported once for many unittest files.

A file's process is forked after those imports. So a module counts only if the file would have
imported it anyway, before running any other code that could affect it. The exceptions are the parts
of torch that it imports on first use.
"""

import ast
import contextlib
import itertools
import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.fileio import import_folders, module_name_of
from devtest.runner.protocol import LAZY_IMPORTS, SharedImports

_PRELOADED = {"devtest", "numpy", "torch", *sys.stdlib_module_names}
_MAX_GROUPS = 4


class _Import(NamedTuple):
    module: str
    folder: str
    """The folder that has its top-level package, or ``""`` if that is installed."""

    @property
    def package(self) -> tuple[str, str]:
        return self.module.partition(".")[0], self.folder


def group_by_imports(paths: Sequence[str], min_files: int) -> dict[SharedImports, list[str]]:
    """Return the largest groups of files that begin by importing the same packages."""
    imports = {path: list(_leading_imports(Path(path))) for path in paths}
    counts = Counter(package for found in imports.values() for package in _packages(found))
    common = {package for package, count in counts.items() if 2 * count >= len(paths)}
    groups = defaultdict(list)
    for path, found in imports.items():
        # A helper that few files have may prepare the imports that follow it.
        found[:] = itertools.takewhile(lambda x: not x.folder or x.package in common, found)
        groups[frozenset(_packages(found) & common)].append(path)
    chosen = {}
    for group in sorted(groups.values(), key=len, reverse=True)[:_MAX_GROUPS]:
        in_all = set.intersection(*(set(imports[path]) for path in group))
        modules = [each.module for each in dict.fromkeys(imports[group[0]]) if each in in_all]
        if len(group) >= min_files and any(map(_may_be_slow, modules)):
            chosen[SharedImports(tuple(modules), tuple(import_folders(Path(group[0]))))] = group
    return chosen


def choose_lazy_imports(
    everything: Sequence[Mapping[str, bool]], waiting: Sequence[Mapping[str, bool]], workers: int
) -> list[str]:
    """Return the parts of torch that more of the waiting files need than there are workers.

    Each mapping says what one file is known to need. If it does not say, the others decide.
    """
    chosen = []
    for name in LAZY_IMPORTS:
        known = [needs[name] for needs in everything if name in needs]
        share = sum(known) / (len(known) + 1)
        if sum(needs.get(name, share) for needs in waiting) > workers:
            chosen.append(name)
    return chosen


def may_set_variables(path: str) -> bool:
    """Return whether a file may set a variable that a part of torch reads when it is imported."""
    try:
        return b"environ" in Path(path).read_bytes()
    except OSError:
        return True


def _packages(imports: Sequence[_Import]) -> set[tuple[str, str]]:
    return {each.package for each in imports if each.package[0] not in _PRELOADED}


def _may_be_slow(module: str) -> bool:
    is_optional_part = module.startswith(("torch._", "torch.testing._", "torch.distributed."))
    return is_optional_part or module.partition(".")[0] not in _PRELOADED


def _leading_imports(path: Path) -> Iterator[_Import]:
    """Yield what a file imports before its first other statement, each package before its parts."""
    statements: list[ast.stmt] = []
    with (
        contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),  # The import will report what is wrong.
    ):
        # Parsing only the head of each file is far quicker.
        head = path.read_bytes().partition(b"\n\n\n")[0]
        statements = ast.parse(head).body
    own_package, folders = module_name_of(path)[1][:-1], import_folders(path)
    names = [own_package] if own_package else []
    for node in statements:
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = own_package[: len(own_package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            names += [[*base, alias.name] if alias.name != "*" else base for alias in node.names]
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            break
    for parts in filter(None, names):
        folder = next((each for each in folders if _has_module(each, parts[0])), "")
        yield from (_Import(".".join(parts[: n + 1]), folder) for n in range(len(parts)))


def _has_module(folder: str, name: str) -> bool:
    path = os.path.join(folder, name)
    return name not in _PRELOADED and (os.path.isdir(path) or os.path.isfile(f"{path}.py"))
