"""The worker's side of a template: importing the user's code so that the process can be forked."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from devtest._base import settings
from devtest._base.fileio import TEST_FILE
from devtest._base.introspection import is_library_file
from devtest.runner.protocol import SharedImports


def import_all(imports: SharedImports) -> bool:
    """Import the modules, and return whether that went as it would in the tests' own process."""
    original = sys.path[:]
    sys.path[:] = search_path = list(dict.fromkeys([*imports.folders, *original]))
    try:
        with settings.with_env(dict(imports.variables)):
            for name in imports.modules:
                package, _, last = name.rpartition(".")  # The last part may be any attribute.
                __import__(package or last, fromlist=[last] if package else [])
    except BaseException:
        return False
    sys.path[:] = [entry for entry in sys.path if entry in original or entry not in search_path]
    return sys.modules.keys().isdisjoint(imports.excluded)


class ImportRecorder:
    """Finds what pytest's collection has imported, for ``devtest watch`` to keep loaded."""

    def __init__(self) -> None:
        self._modules, self._variables = set(sys.modules), settings.child_environment()

    def imports(self, is_rewritten: Callable[[object], bool]) -> tuple[SharedImports, ...]:
        """Return the installed modules, and then the project's, without those pytest rewrites."""
        specs = {
            name: spec
            for name, module in list(sys.modules.items())
            if name not in self._modules
            and (spec := object.__getattribute__(module, "__dict__").get("__spec__"))
            and spec.name == name
            and spec.has_location
        }
        excluded = frozenset(
            name
            for name, spec in specs.items()
            # pytest also rewrites an installed module whose name only looks like that of a test.
            if is_rewritten(spec.loader)
            and not (is_library_file(spec.origin) and TEST_FILE.fullmatch(Path(spec.origin).name))
        )
        changed = settings.child_environment().items() - self._variables.items()
        variables = tuple(sorted(each for each in changed if not each[0].startswith("PYTEST_")))
        groups: tuple[list[str], list[str]] = [], []
        installed, project = groups
        for name, spec in specs.items():
            if name not in excluded and name.partition(".")[0] not in excluded:
                (installed if is_library_file(spec.origin) else project).append(name)
        folders = tuple(map(os.path.abspath, sys.path))
        return tuple(SharedImports(tuple(each), folders, variables, excluded) for each in groups)
