"""Marks: the objects that decorators attach to a test or a class.

Most decorators cannot act at once, because the test's device and arguments are not yet known. So a
decorator only attaches a mark. Later, ``resolve`` asks each mark which ordinary decorators it
stands for in one concrete test. This is why decorators work in any order, and on classes.
"""

import dataclasses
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

MARKS = "devtest_marks"
"""The attribute that holds the marks. With a leading underscore, hypothesis would not copy it."""
VARIANT = "variant"
"""The attribute of a generated method that holds its ``Variant``."""

_marked_names: set[str] = set()
"""The name of each function that was given a mark. Only these are searched for hidden marks."""


class NeedsDevice(UsageError):
    """A mark that depends on the device was resolved for a test that has none."""


class MarkContext(NamedTuple):
    """The concrete test for which marks are being resolved."""

    class_name: str
    test_name: str
    device_type: str | None
    arguments: Mapping[str, Any]
    test_class: type | None = None
    """The class of the test, where it is known."""


class ResolvesMarks:
    """The base of test classes that resolve their own marks. ``accounting`` does it for others."""


class Mark:
    """An immutable record on a test. Calling a mark attaches it, so it is its own decorator."""

    generates_tests = False
    """Whether the mark gives the test arguments, so that its class must be instantiated."""
    works_on_any_function = False
    """Whether the mark takes effect even if it is never resolved."""
    is_read_by_runners = False
    """Whether the runners look for the mark themselves, on the test and on its class."""

    def __call__(self, target: T) -> T:
        setattr(target, MARKS, (*getattr(target, MARKS, ()), self))
        _marked_names.add(getattr(target, "__name__", ""))
        return target

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        """Return the ordinary decorators that this mark stands for in ``context``.

        The message of a ``UsageError`` raised here is shown after the test's name.
        """
        return ()


@dataclasses.dataclass(eq=False)
class Decorate(Mark):
    """Applies a decorator to each test for which ``applies(context)`` is true."""

    decorator: Decorator
    applies: Callable[[MarkContext], object] = lambda context: True

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [self.decorator] if self.applies(context) else []


class Misuse(Mark):
    """Makes one test raise a ``UsageError``. Raising at import would lose the whole file.

    ``complaint`` is the rest of a sentence that starts with the test's name.
    """

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        raise UsageError(self.complaint)


_HIDDEN_AXIS_ERROR = Misuse(
    "has a decorator that generates tests, but a wrapper above it hides that decorator.\n"
    "Use functools.wraps in the wrapper, or move the wrapper below the decorator."
)


def marks_of(function: object) -> tuple[Mark, ...]:
    """Return a function's marks, innermost first."""
    return getattr(function, MARKS, ())


def class_marks(cls: type) -> tuple[Mark, ...]:
    """Return the marks on a class and on its bases, nearest first."""
    if not hasattr(cls, MARKS):
        return ()
    return tuple(dict.fromkeys(mark for base in cls.__mro__ for mark in marks_of(base)))


def recover_marks(function: Function, name: str, cls: type | None) -> Function:
    """Recover the marks that a wrapper without ``functools.wraps`` has hidden.

    ``name`` is the test's name in ``cls``, or in its module. The result is a copy of ``function``
    with those marks, or ``function`` itself if none is hidden.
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
    recovered = [_HIDDEN_AXIS_ERROR] if any(mark.generates_tests for mark in hidden) else hidden
    copy = copy_function(function)
    copy.__name__, copy.__qualname__ = name, qualname
    setattr(copy, MARKS, (*recovered, *visible))
    return copy


def device_type_of(test: object, arguments: Mapping[str, Any]) -> str | None:
    """Return the device type of a test case or its class, or None if it has none.

    It comes from the first of these: a ``device_type`` attribute, a ``device`` argument, a
    ``device`` attribute, and a ``_fallback_device`` attribute. A class defines the last one if its
    ``device`` cannot be read yet when the marks are resolved.
    """
    for name in ("device_type", "argument", "device", "_fallback_device"):
        try:
            device = arguments.get("device") if name == "argument" else getattr(test, name, None)
        except Exception:  # A property may work only after setUp, or only in a child process.
            continue
        if isinstance(device, (str, torch.device)):
            return type_of(device)
    return None


def resolve(function: Function, marks: Sequence[Mark], context: MarkContext) -> Function:
    """Return ``function`` with the decorators that ``marks`` stand for, without changing it."""
    original, pending = function, list(marks)
    for mark in pending:
        for decorator in mark.decorators(context):
            if function is original:  # A decorator such as expectedFailure modifies its input.
                function = copy_function(function)
                vars(function).pop(MARKS, None)
            function = decorator(function)
            # The decorator may itself be a mark, which this loop then resolves too.
            pending += getattr(function, "__dict__", {}).pop(MARKS, ())
    return function


def copy_function(function: Function) -> Function:
    """Return a function that does the same, and whose attributes can be changed separately."""
    if not isinstance(function, types.FunctionType):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    copy.__name__, copy.__qualname__ = function.__name__, function.__qualname__
    copy.__module__, copy.__doc__ = function.__module__, function.__doc__
    copy.__dict__.update(function.__dict__)
    return copy


def each_test(decorator: Decorator) -> Callable[[T], T]:
    """Extend a function decorator, so that on a class it applies to each of the tests."""

    @functools.wraps(decorator)
    def decorate(target: Any) -> Any:
        if not isinstance(target, type):
            return decorator(target)
        if issubclass(target, ResolvesMarks) or not issubclass(target, unittest.TestCase):
            return Decorate(decorator)(target)
        # On a plain unittest class, a mark might never be resolved.
        for name in unittest.TestLoader().getTestCaseNames(target):
            setattr(target, name, decorator(getattr(target, name)))
        return target

    return decorate


def is_test(target: object) -> bool:
    """Return whether a decorator's argument is a test or a class, as when it has no parentheses."""
    return isinstance(target, type) or (
        callable(target) and getattr(target, "__name__", "").startswith("test")
    )


def decorator_factory(make: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function that returns a decorator, so that misusing it fails only the decorated test.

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
