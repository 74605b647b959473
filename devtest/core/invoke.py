"""Calling a test's body, and raising an error when a misuse has kept it from running."""

import ast
import contextlib
import functools
import inspect
import re
import unittest
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from devtest._base.introspection import code_in_traceback, parameter_names, short_location
from devtest._compat import unittest_api
from devtest.compare.objects import short_repr
from devtest.core import background
from devtest.core.marks import Function, Mark, MarkContext, NeedsDevice, device_type_of, resolve
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

NEVER_INSTANTIATED = (
    "is a template, but its class was never instantiated.\nCall "
    "instantiate_device_type_tests(TheClass, globals()) after the class, or "
    "instantiate_parametrized_tests(TheClass) if it needs no device."
)
NEVER_STARTED = "was never started by its `run`.\nCall `super().run(result)`, or raise SkipTest."
_DECORATOR_BY_ARGUMENT = {"dtype": "@dtypes", "dtypes": "@dtypes", "op": "@ops"}


def usage_error(function: Function, complaint: str) -> UsageError:
    """Return an error that gives a test's name, then the complaint, then the test's location."""
    body = inspect.unwrap(function)
    code = getattr(body, "__code__", None)
    location = f"   ({short_location(code.co_filename, code.co_firstlineno)})" if code else ""
    return UsageError(f"{getattr(body, '__qualname__', body)} {complaint}{location}")


def raise_usage_error(test: object, function: Function, complaint: str) -> NoReturn:
    """Raise a ``usage_error`` that ``expectedFailure`` does not cover, even in plain unittest."""
    unittest_api.stop_expecting_failure(test)
    raise usage_error(function, complaint) from None


def raise_in_test(method: Function, error: Exception) -> None:
    """Raise an error that arose outside ``method`` as if from its first line.

    The traceback then points at the test. If it had no frame of the user's, pytest would show
    unittest's frames.
    """
    body = getattr(inspect.unwrap(method), "__code__", None)
    if body is None:
        raise error
    tree = ast.parse("raise error")
    for node in ast.walk(tree):  # Without columns, the traceback underlines nothing.
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = compile(tree, body.co_filename, "exec")
    exec(code.replace(co_name=body.co_name, co_firstlineno=body.co_firstlineno), {"error": error})


def resolve_or_report(function: Function, marks: Sequence[Mark], context: MarkContext) -> Function:
    """Like ``marks.resolve``, but if that fails, return a test that raises a ``UsageError``."""
    try:
        return resolve(function, marks, context)
    except NeedsDevice as error:
        return _resolve_after_set_up(function, marks, context, str(error))
    except UsageError as error:
        return _failing_test(function, str(error))
    except Exception as error:  # From a user's predicate or decorator. Other tests must still run.
        return _failing_test(function, f"could not be generated: {error!r}")


def _resolve_after_set_up(
    function: Function, marks: Sequence[Mark], context: MarkContext, complaint: str
) -> Function:
    """Return a test that resolves its marks when it is called, as ``setUp`` may set the device."""

    @functools.wraps(function)
    def test(self: unittest.TestCase, /, **arguments: Any) -> Any:
        device_type = device_type_of(self, arguments)
        if device_type is None:
            raise_usage_error(self, function, complaint)
        resolved = resolve(function, marks, context._replace(device_type=device_type))
        return resolved(self, **arguments)

    return test


def _failing_test(function: Function, complaint: str) -> Function:
    """Return a test that raises. It keeps the function's skip, but not its expected failure."""

    @functools.wraps(function)
    def misused(test: object = None, /, *args: object, **kwargs: object) -> None:
        raise_usage_error(test, function, complaint)

    vars(misused).pop(unittest_api.XFAIL_ATTRIBUTE, None)
    return misused


def call_with_checks(test: Any, method: Callable[[], object]) -> None:
    """Call a test's method. Raise if its body did not run, or failed without raising."""
    try:
        result = method()
    except TypeError as error:
        check_type_error(test, method, error, is_generated=False)
        raise
    check_result(test, method, result)
    background.raise_failure()


def with_result_checks(test: object, function: Function) -> Function:
    """Wrap a test, which may be async, so that its result and its threads are checked."""

    def check(result: object) -> object:
        check_result(test, function, result)
        background.raise_failure()
        return result

    def call(*args: Any, **kwargs: Any) -> object:
        return check(function(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> object:
        return check(await function(*args, **kwargs))

    is_async = inspect.iscoroutinefunction(function)
    return functools.update_wrapper(call_async if is_async else call, function)


def add_call_checks(test: unittest.TestCase) -> None:
    """Give the next run of a plain unittest test the checks that ``devtest.TestCase`` makes."""
    unittest_api.wrap_next_call(test, _checked_method)


def _checked_method(test: unittest.TestCase, method: Function) -> Function:
    if unittest_api.has_default_call(test):
        return functools.partial(call_with_checks, test, method)
    return with_result_checks(test, method)


def has_event_loop(test: object) -> bool:
    """Return whether a test or a class awaits its methods, like ``IsolatedAsyncioTestCase``."""
    return hasattr(test, "addAsyncCleanup")


def check_result(test: object, function: Function, result: Any) -> None:
    """Raise if a test's return value shows that its body never ran, or that it failed."""
    if result is None:
        return
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        getattr(result, "close", lambda: None)()
        complaint = "is async, so its body never ran.\nMake it a plain def that calls asyncio.run."
    elif inspect.isgenerator(result):
        complaint = "is a generator, so its body never ran.\nUse @parametrize in place of yield."
    elif isinstance(result, contextlib.ContextDecorator | contextlib.AsyncContextDecorator):
        complaint = (
            "returned a context manager, so its body never ran.\n"
            "If it is a helper, give it a name that does not start with `test`."
        )
    elif result is test or inspect.isroutine(result) or isinstance(result, functools.partial):
        complaint = (
            "returned a function or the test case, so its body probably never ran.\n"
            "A decorator on it may lack its parentheses."
        )
    elif _is_false(result):
        complaint = f"returned {short_repr(result)}.\nUse an assertion in place of `return`."
        raise_in_test(function, AssertionError(str(usage_error(function, complaint))))
    else:
        return
    raise_usage_error(test, function, complaint)


def _is_false(result: Any) -> bool:
    """Return whether a value is the result of a comparison that is false for some element."""
    if isinstance(result, torch.Tensor):
        return result.dtype is torch.bool and not result.is_meta and not result.all()
    if isinstance(result, np.ndarray | np.bool_):
        return result.dtype.kind == "b" and not result.all()
    if type(result) is tuple and len(result) == 2 and isinstance(result[1], str):
        return result[0] is False  # The (matches, message) pair of _compareTensors.
    return result is False


def check_type_error(
    test: unittest.TestCase, function: Function, error: TypeError, *, is_generated: bool
) -> None:
    """Raise a ``UsageError`` if ``error`` came from calling the test with the wrong arguments.

    The signature cannot be checked before the call, because decorators may add or remove arguments.
    """
    body = inspect.unwrap(function)
    name = getattr(body, "__qualname__", "")
    was_entered = getattr(body, "__code__", None) in code_in_traceback(error)
    if was_entered or not str(error).startswith(f"{name}() "):
        return
    problem = re.search(r"(missing|got an unexpected) .*?'(\w+)'", str(error))
    argument = problem[2] if problem else ""
    if problem is None:
        remedy = "Check its parameters against its decorators."
        complaint = f"cannot take its arguments: {error}\n{remedy}"
    elif not is_generated:
        complaint = NEVER_INSTANTIATED
    elif problem[1] != "missing":
        decorator = _DECORATOR_BY_ARGUMENT.get(argument, "@parametrize")
        parameters = ", ".join([*parameter_names(body), argument])
        complaint = (
            f"has {decorator} but takes no `{argument}` argument.\n"
            f"Write `def {body.__name__}({parameters})`, or remove {decorator}."
        )
    elif argument in ("device", "devices"):
        complaint = f"takes `{argument}`, which only instantiate_device_type_tests supplies."
    else:
        decorator = _DECORATOR_BY_ARGUMENT.get(argument, f'@parametrize("{argument}", ...)')
        complaint = f"takes `{argument}`, which nothing supplies.\nAdd {decorator}, or remove it."
    raise_usage_error(test, function, complaint)
