"""Inspecting a function without calling it: its parameters, its file, and what it wraps."""

import collections
import functools
import gc
import inspect
import os
import site
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from devtest._base import PACKAGE_FOLDER
from devtest._compat.cpython import SIGNATURE_OVERRIDES

_MAX_OBJECTS_SEARCHED = 200

own_members = vars(type)["__dict__"].__get__
"""Like ``vars(cls)``, which on a generated class would build every lazily created method."""


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return ``inspect.signature(function)`` without evaluating the annotations.

    Since Python 3.14, an annotation may use a name that is imported only for type checkers.
    """
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.STRING
    return inspect.signature(function, follow_wrapped=follow_wrapped, **options)


def parameter_names(function: Callable[..., Any]) -> Collection[str]:
    """Return the names of a function's parameters.

    Every generated test needs them, and ``inspect.signature`` is slow. So they are read from the
    code object wherever that gives the same answer.
    """
    inner: Any = function
    while type(inner) is types.FunctionType and SIGNATURE_OVERRIDES.isdisjoint(inner.__dict__):
        if "__wrapped__" not in inner.__dict__:
            code = inner.__code__
            return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        inner = inner.__dict__["__wrapped__"]
    try:
        return signature(function).parameters.keys()
    except ValueError:  # A builtin.
        return ()


def wrapped_callables(wrapper: object) -> Iterator[types.FunctionType | type]:
    """Yield the functions and classes that ``wrapper`` refers to, itself and the nearest first.

    Unlike ``inspect.unwrap``, this finds what is under a wrapper without ``functools.wraps``.
    """
    seen: set[int] = set()
    pending = collections.deque([wrapper])
    while pending and len(seen) < _MAX_OBJECTS_SEARCHED:
        item = pending.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is types.FunctionType:
            yield item
            pending.extend([*(item.__closure__ or ()), *(item.__defaults__ or ())])
            pending.extend(vars(item).values())
        elif issubclass(type(item), type):
            yield item  # type: ignore[misc]
        elif not issubclass(type(item), types.ModuleType):
            # Take a few, so that a long list of test data cannot use up the search's limit.
            pending.extend(gc.get_referents(item)[:12])


def short_location(path: str, line: int) -> str:
    """Return the ``test_foo.py:41`` that ends a message about a test."""
    return f"{os.path.basename(path)}:{line}"


def is_project_file(path: str) -> bool:
    """Say whether a file is the user's, and not Python's, devtest's or an installed package's."""
    name = os.path.basename(path)
    is_test_file = name.startswith("test_") or name.endswith("_test.py")
    return is_test_file or not path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), PACKAGE_FOLDER]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return (*(os.path.join(folder, "") for folder in folders), "<frozen ")
