"""The private parts of ``unittest``: attributes of tests, of results and of the module itself."""

import contextlib
import copy
import functools
import operator
import unittest
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

__unittest = __tracebackhide__ = True

ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]

SKIP_ATTRIBUTES = ("__unittest_skip__", "__unittest_skip_why__")
"""What ``unittest.skip`` sets on a function or a class: a flag, and the reason."""
XFAIL_ATTRIBUTE = "__unittest_expecting_failure__"
"""What ``unittest.expectedFailure`` sets on a function or a class."""

method_name: Callable[[unittest.TestCase], str] = operator.attrgetter("_testMethodName")
"""Return the name of the method that a test case runs."""


def set_method_name(test: unittest.TestCase, name: str) -> None:
    test._testMethodName = name


def skip_reason(*holders: object) -> str | None:
    """Return the reason of the first class or function that ``unittest.skip`` marked, if any."""
    flag, reason = SKIP_ATTRIBUTES
    for holder in holders:
        if getattr(holder, flag, False):
            return str(getattr(holder, reason, ""))
    return None


def expects_failure(*holders: object) -> bool:
    """Return whether ``unittest.expectedFailure`` marked any of these classes or functions."""
    return any(getattr(holder, XFAIL_ATTRIBUTE, False) for holder in holders)


def stop_expecting_failure(test: object) -> None:
    """Make a running test report its next exception, even under ``expectedFailure``."""
    if outcome := getattr(test, "_outcome", None):
        outcome.expecting_failure = False


def subtest_label(test: Any) -> str:
    """Return a label such as ``"(i=3)"`` for a subtest, and ``""`` for any other test."""
    return test._subDescription() if hasattr(test, "_subDescription") else ""


def format_message(test: unittest.TestCase, custom: str | None, standard: str) -> str:
    """Combine the caller's ``msg`` with an assertion's own text, as ``longMessage`` says."""
    return test._formatMessage(custom, standard)


def format_exception(result: Any, info: Any, test: unittest.TestCase) -> str:
    """Format ``sys.exc_info()`` as ``result`` would, without unittest's own frames."""
    return str(result._exc_info_to_string(info, test))


def class_cleanups(cls: type) -> list[Any]:
    """Return the list to which ``addClassCleanup`` appends."""
    return getattr(cls, "_class_cleanups", [])


def class_cleanup_errors(cls: type) -> list[Any]:
    """Return the ``sys.exc_info()`` of each cleanup that failed in ``doClassCleanups``."""
    return getattr(cls, "tearDown_exceptions", [])


def mark_fixtures_as_handled(result: Any, cls: type) -> None:
    """Keep a suite that runs a test of ``cls`` from running class and module fixtures itself."""
    result._testRunEntered, result._previousTestClass = True, cls


@contextlib.contextmanager
def buffering_output(result: Any) -> Iterator[None]:
    """Capture stdout and stderr in the block as for a test, if ``result.buffer`` is set."""
    result._setupStdout()
    try:
        yield
    finally:
        result._restoreStdout()


def suite_with_only(suite: Any, test: object) -> Any:
    """Return a copy of a suite whose only member is ``test``."""
    copied = copy.copy(suite)
    copied._tests = [test]
    return copied


def module_cleanups() -> list[Any]:
    """Return the list to which ``addModuleCleanup`` appends."""
    return getattr(unittest.case, "_module_cleanups", [])


@contextlib.contextmanager
def wrap_test_method(test: Any, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, make ``test.run`` call ``wrap(method)`` in place of its test method."""
    call = test._callTestMethod
    vars(test)["_callTestMethod"] = lambda method: call(wrap(method))
    try:
        yield
    finally:
        vars(test).pop("_callTestMethod", None)


def has_default_call(test: Any) -> bool:
    """Return whether a test's methods are called as unittest does, and not in an event loop."""
    return type(test)._callTestMethod is unittest.TestCase._callTestMethod  # type: ignore[attr-defined]


def wrap_next_call(test: Any, wrap: Callable[[Any, Any], Callable[[], object]]) -> None:
    """Make the next run of ``test`` call ``wrap(test, method)`` in place of its method."""
    test._callTestMethod = functools.partial(_call_wrapped, test, wrap)  # A closure won't pickle.


def _call_wrapped(test: Any, wrap: Callable[[Any, Any], object], method: object) -> None:
    del test._callTestMethod  # The cycle would keep the test's tensors until the next collection.
    test._callTestMethod(wrap(test, method))


def is_pytest_item(result: object) -> bool:
    """Return whether pytest runs the test, in which case its item serves as the ``TestResult``."""
    return hasattr(result, "nodeid")


def is_pytest_fixture(function: object) -> bool:
    """Recognise a fixture without importing pytest. Since 8.4, a fixture is not a function."""
    return hasattr(function, "_pytestfixturefunction")
