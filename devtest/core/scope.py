"""Context managers that can also decorate a test, or a class for each of its tests."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from devtest.core.marks import Function, each_test, factory

T = TypeVar("T")
P = ParamSpec("P")


class Scope:
    """Enters a new ``manager()`` for each ``with`` block, and each call of what it decorates."""

    def __init__(self, manager: Callable[[], AbstractContextManager[object]]) -> None:
        self._manager = manager
        self._entered: list[AbstractContextManager[object]] = []

    def __enter__(self) -> None:
        manager = self._manager()
        manager.__enter__()
        self._entered.append(manager)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)

    def __call__(self, target: T) -> T:
        return each_test(self._wrap)(target)

    def _wrap(self, function: Function) -> Function:
        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with self._manager():
                return function(*args, **kwargs)

        return scoped


def scope(generator: Callable[P, Iterator[None]]) -> Callable[P, Scope]:
    """Like ``contextlib.contextmanager``, whose result would turn a class into a function."""
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: P.args, **kwargs: P.kwargs) -> Scope:
        return Scope(lambda: manager(*args, **kwargs))

    return factory(make)


@contextlib.contextmanager
def holding(read: Callable[[], T], write: Callable[[T], object], value: T) -> Iterator[None]:
    """Give a setting ``value`` for the length of a block."""
    before = read()
    try:
        write(value)
        yield
    finally:
        write(before)


@contextlib.contextmanager
def noting(note: str) -> Iterator[None]:
    """Add ``note`` to whatever the block raises, to tell the runs of one test apart."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
