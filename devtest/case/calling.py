"""Calling a test's body, and noticing when it did not really run."""

import functools
import inspect
import os.path
import re
import unittest
from collections.abc import Mapping
from typing import Any

from devtest.case.marks import Function
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

NEVER_INSTANTIATED = (
    "is a template, but its class was never instantiated.\nCall "
    "instantiate_device_type_tests(TheClass, globals()) after the class, or "
    "instantiate_parametrized_tests(TheClass) if it needs no device."
)
_DECORATORS = {"dtype": "@dtypes", "dtypes": "@dtypes", "op": "@ops"}


def misuse(function: Function, complaint: str) -> UsageError:
    """Make the error for a complaint about a test, with the test's name and place."""
    body = inspect.unwrap(function)
    code = getattr(body, "__code__", None)
    place = f"   ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return UsageError(f"{getattr(body, '__qualname__', body)} {complaint}{place}")


def raiser(function: Function, complaint: str) -> Function:
    """Return a stand-in for a misused test. It keeps a skip, but not an expected failure."""

    @functools.wraps(function)
    def misused(*args: object, **kwargs: object) -> None:
        raise misuse(function, complaint)

    vars(misused).pop("__unittest_expecting_failure__", None)
    return misused


def check_result(test: unittest.TestCase, function: Function, result: object) -> None:
    """Raise if what a test returned shows that its body is still to be run."""
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        getattr(result, "close", lambda: None)()
        complaint = "is async, so its body never ran.\nMake it a plain def that calls asyncio.run."
    elif inspect.isgenerator(result):
        complaint = "is a generator, so its body never ran.\nUse @parametrize in place of yield."
    elif result is test or inspect.isroutine(result) or isinstance(result, functools.partial):
        complaint = (
            "returned a function or the test case, so its body probably never ran.\n"
            "A decorator on it may lack its parentheses."
        )
    else:
        return
    raise _in_any_case(test, misuse(function, complaint))


def check_type_error(
    test: unittest.TestCase, function: Function, error: TypeError, given: Mapping[str, Any] | None
) -> None:
    """Raise a ``UsageError`` if ``error`` came from calling the test with the wrong arguments.

    Judging this after the event leaves decorators free to add and consume arguments. ``given`` is
    None for a test that was not generated.
    """
    body = inspect.unwrap(function)
    name = getattr(body, "__qualname__", "")
    problem = re.match(rf"{re.escape(name)}\(\) (missing|got an unexpected) .*?'(\w+)'", str(error))
    if problem is None or _was_entered(body, error):
        return
    argument = problem[2]
    if given is None:
        complaint = NEVER_INSTANTIATED
    elif problem[1] != "missing":
        source = _DECORATORS.get(argument, "@parametrize")
        parameters = ", ".join([*inspect.signature(body).parameters, argument])
        complaint = (
            f"has {source} but takes no `{argument}` argument.\n"
            f"Write `def {body.__name__}({parameters})`, or remove {source}."
        )
    elif argument in ("device", "devices"):
        complaint = f"takes `{argument}`, which only instantiate_device_type_tests supplies."
    else:
        source = _DECORATORS.get(argument, f'@parametrize("{argument}", ...)')
        complaint = f"takes `{argument}`, which nothing supplies.\nAdd {source}, or remove it."
    raise _in_any_case(test, misuse(function, complaint)) from None


def _was_entered(body: Function, error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code is not getattr(body, "__code__", None):
        trace = trace.tb_next
    return trace is not None


def _in_any_case(test: unittest.TestCase, error: UsageError) -> UsageError:
    """Keep ``expectedFailure`` from absorbing the error, even on a plain unittest class."""
    if outcome := getattr(test, "_outcome", None):
        outcome.expecting_failure = False
    return error
