"""Noticing a candidate that replaces a function which the reference may call too.

Both would then compute the same wrong result, and agree.
"""

import inspect
import os
from collections.abc import Iterator
from types import ModuleType

import torch

from devtest._base import PACKAGE_FOLDER

_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "") for folder in (os.path.dirname(torch.__file__), PACKAGE_FOLDER)
)
_MISSING = object()


class FunctionSnapshot:
    """The functions and classes of torch's main namespaces and of the reference, as they are."""

    def __init__(self, reference: ModuleType) -> None:
        self._entries = [
            (owner, name, value)
            for owner in dict.fromkeys(_namespaces(reference))
            for name, value in _attributes_of(owner)
        ]
        self._known = {id(value) for _, _, value in self._entries}
        self._default_dtype = torch.get_default_dtype()

    def replaced(self) -> list[str]:
        """Return the names whose values have changed, other than by torch or devtest."""
        if torch.get_default_dtype() is not self._default_dtype:  # That replaces torch.Storage too.
            return ["torch's default dtype"]
        return [
            f"{owner.__name__}.{name}"
            for owner, name, value in self._entries
            if (current := inspect.getattr_static(owner, name, _MISSING)) is not value
            and not self._is_library_wrapper(current)
        ]

    def _is_library_wrapper(self, value: object) -> bool:
        """Importing the compiler, for example, wraps some of torch's own functions."""
        if not inspect.isfunction(value) or id(value) in self._known:
            return False
        return value.__code__.co_filename.startswith(_LIBRARY_FOLDERS)


def _namespaces(reference: ModuleType) -> Iterator[ModuleType | type]:
    yield from (torch, torch.nn, torch.nn.functional, torch.linalg, torch.special, torch.fft)
    yield from (torch.Tensor, reference)
    for value in (*vars(torch.nn).values(), *vars(reference).values()):
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            yield from value.__mro__[:-1]


def _attributes_of(owner: ModuleType | type) -> Iterator[tuple[str, object]]:
    """Yield what can be called. A tensor inherits most of its methods, which can be shadowed."""
    namespace = dict(vars(owner))
    if owner is torch.Tensor:
        namespace = {name: inspect.getattr_static(owner, name) for name in dir(owner)}
    return ((name, value) for name, value in namespace.items() if callable(value))
