"""Marks: what a decorator leaves on a test or a class, to be acted on once its device is known."""

import functools
import inspect
import types
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from devtest._base.introspection import wrapped_callables
from devtest.devices.registry import type_of
from devtest.errors import UsageError

T = TypeVar("T")
P = ParamSpec("P")
Function = Callable[..., Any]
Decorator = Callable[[Any], Any]

MARKS = "devtest_marks"  # hypothesis copies only public attributes onto its wrapper.

_DEVICE_TYPES = (str, torch.device)
_marked_names: set[str] = set()
"""The name of each function that was given a mark."""


class NeedsDevice(UsageError):
    """A mark was resolved for a test that has no device."""


class MarkContext(NamedTuple):
    """The one concrete test for which marks are being resolved."""

    class_name: str
    test_name: str
    device_type: str | None
    arguments: Mapping[str, Any]


class Mark:
    """An immutable note on a test. Calling it attaches it, so a mark is its own decorator."""

    generates_tests = False
    """Whether the mark gives the test arguments, and so needs its class to be instantiated."""
    works_on_any_function = False
    """Whether the mark has its effect even if nobody calls ``decorators``."""
    is_read_by_runners = False
    """Whether the runners look for the mark themselves, also on a class."""

    def __call__(self, target: T) -> T:
        setattr(target, MARKS, (*getattr(target, MARKS, ()), self))
        _marked_names.add(getattr(target, "__name__", ""))
        return target

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        """Return the plain decorators that this mark stands for in ``context``.

        A ``UsageError`` raised here completes a sentence that starts with the test's name.
        """
        return ()


class Decorate(Mark):
    """Applies a decorator to each test for which ``applies(context)`` holds."""

    def __init__(
        self, decorator: Decorator, applies: Callable[[MarkContext], object] = lambda context: True
    ) -> None:
        self._decorator = decorator
        self._applies = applies

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [self._decorator] if self._applies(context) else []


class Misuse(Mark):
    """Makes an error of the test alone, where raising at import would lose the whole file."""

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        raise UsageError(self.complaint)


_HIDDEN_AXIS = Misuse(
    "has a decorator that generates tests, but a wrapper above it hides that decorator.\n"
    "Use functools.wraps in the wrapper, or move the wrapper below the decorator."
)


def marks_of(function: object) -> tuple[Mark, ...]:
    """Return a function's marks, innermost first."""
    return getattr(function, MARKS, ())


def with_hidden_marks(function: Function, name: str, cls: type | None) -> Function:
    """Return a test with the marks that a wrapper without ``functools.wraps`` has hidden.

    ``name`` is the test's name in ``cls``, or in its module. If nothing is hidden, the result is
    ``function`` itself.
    """
    if name not in _marked_names:
        return function
    body = inspect.unwrap(function)
    if type(body) is types.FunctionType and body.__code__.co_name == name:
        return function
    owner = next((base for base in cls.__mro__ if name in vars(base)), None) if cls else None
    qualname = f"{owner.__qualname__}.{name}" if owner else name
    visible = marks_of(function)
    inner = (each for each in wrapped_callables(body) if each.__qualname__ == qualname)
    hidden = dict.fromkeys(m for each in inner for m in marks_of(each) if m not in visible)
    if not hidden:
        return function
    # The wrapper hides the test's parameters as well, so its variants cannot be generated.
    recovered = [_HIDDEN_AXIS] if any(mark.generates_tests for mark in hidden) else hidden
    copy = copy_function(function)
    copy.__name__, copy.__qualname__ = name, qualname
    setattr(copy, MARKS, (*recovered, *visible))
    return copy


def class_marks(cls: type) -> tuple[Mark, ...]:
    """Return the marks on a class and on its bases, nearest first."""
    if not hasattr(cls, MARKS):
        return ()
    inherited = (getattr(base, MARKS, ()) for base in cls.__mro__)
    return tuple(dict.fromkeys(mark for marks in inherited for mark in marks))


def device_type_of(holder: object, arguments: Mapping[str, Any]) -> str | None:
    """Find the device of a test: its class's, or else what it gets or keeps as ``device``."""
    for name in ("device_type", None, "device", "_device_of_a_rank"):
        try:
            device = getattr(holder, name, None) if name else arguments.get("device")
        except Exception:  # A property may work only after setUp, or only in a rank.
            continue
        if device is not None and isinstance(device, _DEVICE_TYPES):
            return type_of(device)
    return None


def resolve(function: Function, marks: Sequence[Mark], context: MarkContext) -> Function:
    """Return ``function`` as ``marks`` decorate it in ``context``. The original is untouched."""
    original, pending = function, list(marks)
    for mark in pending:
        for decorator in mark.decorators(context):
            # Some decorators, such as unittest.expectedFailure, write on what they are given.
            function = decorator(_unmarked(function) if function is original else function)
            pending += getattr(function, "__dict__", {}).pop(MARKS, ())
    return function


def copy_function(function: Function) -> Function:
    """Return a function that does the same, and whose attributes can be changed separately."""
    if not isinstance(function, types.FunctionType):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    name, closure = function.__name__, function.__closure__
    copy = types.FunctionType(function.__code__, function.__globals__, name, None, closure)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    copy.__qualname__, copy.__doc__ = function.__qualname__, function.__doc__
    copy.__module__ = function.__module__
    copy.__dict__.update(function.__dict__)
    return copy


def _unmarked(function: Function) -> Function:
    copy = copy_function(function)
    getattr(copy, "__dict__", {}).pop(MARKS, None)
    return copy


def each_test(decorator: Decorator) -> Callable[[T], T]:
    """Let a decorator that wraps one function also stand on a class, for each of its tests."""

    def decorate(target: Any) -> Any:
        if not isinstance(target, type):
            return decorator(target)
        if hasattr(target, "_resolves_marks") or not issubclass(target, unittest.TestCase):
            return Decorate(decorator)(target)
        # Unless it is instantiated, a plain unittest class would never have the mark read.
        for name in unittest.TestLoader().getTestCaseNames(target):
            setattr(target, name, decorator(getattr(target, name)))
        return target

    return decorate


def is_test(target: object) -> bool:
    """Say whether a factory's argument is really the test or class that it stands on."""
    return isinstance(target, type) or (
        callable(target) and getattr(target, "__name__", "").startswith("test")
    )


def decorator_factory(make: Callable[P, T]) -> Callable[P, T]:
    """Guard a function that returns a decorator, so that a misuse is an error of its test alone.

    That covers forgotten parentheses, and any ``UsageError`` that ``make`` raises.
    """

    @functools.wraps(make)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
        if len(args) == 1 and not kwargs and is_test(args[0]):
            name = make.__name__
            return Misuse(f"has @{name} without arguments.\nWrite `@{name}(...)`.")(args[0])
        try:
            return make(*args, **kwargs)
        except UsageError as error:
            return Misuse(f"has a bad @{make.__name__}: {error}")

    return guarded
