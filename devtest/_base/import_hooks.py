"""Calling a function as soon as a module has been imported, without causing that import.

``python_startup/sitecustomize.py`` loads this file by its path as Python starts. So it imports
nothing of devtest's, and nothing that is slow to import.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call ``callback`` with the module ``name``, before the import statement that loads it ends.

    If the module has been imported already, it is called now.
    """
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, _CallbackFinder(name, callback))


class _CallbackFinder:
    """Lets the finders after it find one module, and wraps that module's loader."""

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if spec.loader is not None:
                    spec.loader = _CallbackLoader(spec.loader, self._callback)
                return spec
        return None


class _CallbackLoader:
    """Stands in for a loader until the module is executed. Other modules may share that loader."""

    def __init__(self, loader: Any, callback: Callable[[Any], object]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
