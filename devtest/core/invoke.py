"""Calling a test's body, and noticing when it did not really run."""

import ast
import contextlib
import functools
import inspect
import re
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from devtest._base.introspection import parameter_names, short_location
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
_DECORATORS = {"dtype": "@dtypes", "dtypes": "@dtypes", "op": "@ops"}


def usage_error(function: Function, complaint: str) -> UsageError:
    """Make the error for a complaint about a test, with the test's name and place."""
    body = inspect.unwrap(function)
    code = getattr(body, "__code__", None)
    place = f"   ({short_location(code.co_filename, code.co_firstlineno)})" if code else ""
    return UsageError(f"{getattr(body, '__qualname__', body)} {complaint}{place}")


def raise_from(method: Function, error: Exception) -> None:
    """Raise as if from the first line of ``method``, for an error that arose outside it.

    A traceback then points at the test. Without one frame of the user's, pytest shows unittest's.
    """
    body = getattr(inspect.unwrap(method), "__code__", None)
    if body is None:
        raise error
    tree = ast.parse("raise error")
    for node in ast.walk(tree):
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = compile(tree, body.co_filename, "exec")
    exec(code.replace(co_name=body.co_name, co_firstlineno=body.co_firstlineno), {"error": error})


def resolve_or_report(function: Function, marks: Sequence[Mark], context: MarkContext) -> Function:
    """Return ``function`` as its marks decorate it, or else a test that says what is wrong."""
    try:
        return resolve(function, marks, context)
    except NeedsDevice as error:
        return _resolving_when_run(function, marks, context, str(error))
    except UsageError as error:
        return _raiser(function, str(error))
    except Exception as error:  # A user's predicate or decorator: lose no other test to it.
        return _raiser(function, f"could not be generated: {error!r}")


def _resolving_when_run(
    function: Function, marks: Sequence[Mark], context: MarkContext, complaint: str
) -> Function:
    """``setUp`` may yet name the device."""

    @functools.wraps(function)
    def test(self: unittest.TestCase, /, **arguments: Any) -> Any:
        device_type = device_type_of(self, arguments)
        if device_type is None:
            raise bypass_xfail(self, usage_error(function, complaint))
        return resolve(function, marks, context._replace(device_type=device_type))(
            self, **arguments
        )

    return test


def _raiser(function: Function, complaint: str) -> Function:
    """Return a stand-in for a misused test. It keeps a skip, but not an expected failure."""

    @functools.wraps(function)
    def misused(test: object = None, /, *args: object, **kwargs: object) -> None:
        raise bypass_xfail(test, usage_error(function, complaint))

    vars(misused).pop("__unittest_expecting_failure__", None)
    return misused


def check_result(test: object, function: Function, result: Any) -> None:
    """Raise if what a test returned shows that its body is still to be run, or that it failed."""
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
    else:
        if _is_false(result):
            complaint = f"returned {short_repr(result)}.\nUse an assertion in place of `return`."
            raise_from(function, AssertionError(str(usage_error(function, complaint))))
        return
    raise bypass_xfail(test, usage_error(function, complaint))


def _is_false(result: Any) -> bool:
    """Say whether a value is the result of a comparison that does not hold everywhere."""
    if isinstance(result, torch.Tensor):
        return result.dtype is torch.bool and not result.is_meta and not result.all()
    if isinstance(result, np.ndarray | np.bool_):
        return result.dtype.kind == "b" and not result.all()
    if type(result) is tuple and len(result) == 2 and isinstance(result[1], str):
        return result[0] is False  # With a message, as from _compareTensors.
    return result is False


def call_checked(test: Any, method: Callable[[], object]) -> None:
    """Call a test's method, and raise if it did not run, or failed in a way that did not raise."""
    try:
        result = method()
    except TypeError as error:
        check_type_error(test, method, error, None)
        raise
    if result is not None:
        check_result(test, method, result)
    background.raise_failure()


def with_result_checks(test: object, function: Function) -> Function:
    """Wrap a test, which may be async, so that its result and its threads are checked."""

    def check(result: object) -> object:
        if result is not None:
            check_result(test, function, result)
        background.raise_failure()
        return result

    def call(*args: Any, **kwargs: Any) -> object:
        return check(function(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> object:
        return check(await function(*args, **kwargs))

    is_async = inspect.iscoroutinefunction(function)
    return functools.update_wrapper(call_async if is_async else call, function)


def awaits_tests(test: object) -> bool:
    """Say whether a test, or its class, has an event loop, as ``IsolatedAsyncioTestCase`` does."""
    return hasattr(test, "addAsyncCleanup")


def add_call_checks(test: Any) -> None:
    """Give one run of a plain unittest test the checks that ``devtest.TestCase`` makes."""
    test._callTestMethod = functools.partial(_call_plain, test)  # Unlike a closure, it pickles.


def _call_plain(test: Any, method: Function) -> None:
    del test._callTestMethod  # The cycle would keep the test's tensors until the next collection.
    if type(test)._callTestMethod is unittest.TestCase._callTestMethod:  # type: ignore[attr-defined]
        call_checked(test, method)
    else:
        test._callTestMethod(with_result_checks(test, method))


def check_type_error(
    test: unittest.TestCase, function: Function, error: TypeError, given: Mapping[str, Any] | None
) -> None:
    """Raise a ``UsageError`` if ``error`` came from calling the test with the wrong arguments.

    Judging this after the event leaves decorators free to add and consume arguments. ``given`` is
    None for a test that was not generated.
    """
    body = inspect.unwrap(function)
    name = getattr(body, "__qualname__", "")
    if not str(error).startswith(f"{name}() ") or _was_entered(body, error):
        return
    problem = re.search(r"(missing|got an unexpected) .*?'(\w+)'", str(error))
    argument = problem[2] if problem else ""
    if problem is None:
        complaint = (
            f"cannot take its arguments: {error}\nCheck its parameters against its decorators."
        )
    elif given is None:
        complaint = NEVER_INSTANTIATED
    elif problem[1] != "missing":
        source = _DECORATORS.get(argument, "@parametrize")
        parameters = ", ".join([*parameter_names(body), argument])
        complaint = (
            f"has {source} but takes no `{argument}` argument.\n"
            f"Write `def {body.__name__}({parameters})`, or remove {source}."
        )
    elif argument in ("device", "devices"):
        complaint = f"takes `{argument}`, which only instantiate_device_type_tests supplies."
    else:
        source = _DECORATORS.get(argument, f'@parametrize("{argument}", ...)')
        complaint = f"takes `{argument}`, which nothing supplies.\nAdd {source}, or remove it."
    raise bypass_xfail(test, usage_error(function, complaint)) from None


def _was_entered(body: Function, error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code is not getattr(body, "__code__", None):
        trace = trace.tb_next
    return trace is not None


def bypass_xfail(test: object, error: UsageError) -> UsageError:
    """Keep ``expectedFailure`` from absorbing the error, even on a plain unittest class."""
    if outcome := getattr(test, "_outcome", None):
        outcome.expecting_failure = False
    return error
