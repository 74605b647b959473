"""Giving a rank the surroundings that a freshly spawned process would have, and its class."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from devtest._compat import cpython
from devtest.errors import UsageError


@dataclass(frozen=True)
class Surroundings:
    """What a rank needs of its parent and the server cannot give, having been started earlier."""

    streams: dict[int, Connection]
    main_module: dict[str, Any]

    def enter(self) -> None:
        """In a rank: take on the environment, the import path and the streams."""
        for descriptor, stream in self.streams.items():
            with stream:
                os.dup2(stream.fileno(), descriptor)

    def import_main(self) -> None:
        """In a rank, once all is in place that the main module may read."""
        try:
            cpython.import_main_module(self.main_module)
        except SystemExit:
            raise UsageError(
                "The main module exited while a rank imported it. "
                'Run the tests under `if __name__ == "__main__":`.'
            ) from None


@contextlib.contextmanager
def handing_over() -> Iterator[Surroundings]:
    """Yield this process's surroundings, for the processes that are started inside the block."""
    with contextlib.ExitStack() as undo:
        # A Connection is the standard library's way to send a file descriptor.
        streams = {
            descriptor: undo.enter_context(Connection(os.dup(descriptor), readable=False))
            for descriptor in (() if sys.platform == "win32" else (1, 2))
        }
        yield Surroundings(streams, cpython.main_module_location())


@dataclass(frozen=True)
class ClassAddress:
    """Where a rank finds the test's class, even if pytest imported its file by path."""

    module: str
    file: str
    qualname: str

    @classmethod
    def of(cls, target: type) -> "ClassAddress":
        module = sys.modules.get(target.__module__)
        file = getattr(module, "__file__", None)
        if file is None or _lookup(module, target.__qualname__) is not target:
            raise UsageError(
                f"A rank cannot import {target.__module__}.{target.__qualname__}. "
                "Define the class at the top level of a file, under its own name."
            )
        return cls(target.__module__, file, target.__qualname__)

    def load(self) -> Any:
        found = _lookup(self._import(), self.qualname)
        if found is None:
            raise UsageError(
                f"Importing {self.file} does not define {self.qualname}. Define and instantiate "
                'it outside `if __name__ == "__main__":`, which a rank does not run.'
            )
        return found

    def _import(self) -> types.ModuleType:
        if self.module == "__main__" or _origin(self.module) == os.path.realpath(self.file):
            return importlib.import_module(self.module)
        spec = importlib.util.spec_from_file_location(self.module, self.file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[self.module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _lookup(module: object, qualname: str) -> Any:
    names = qualname.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, module)


def _origin(module: str) -> str | None:
    """Return the file that an ordinary import of ``module`` would load."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return os.path.realpath(spec.origin) if spec and spec.origin else None
