"""The ``load_tests`` hook, which unittest calls in any module that imports it."""

import sys
import unittest
from collections.abc import Iterator

from devtest._base import settings
from devtest.errors import UsageError

_UNCHECKED_KEY = "PYTORCH_DISABLE_RUNNING_SCRIPT_CHK"


def load_tests(
    loader: unittest.TestLoader, tests: unittest.TestSuite, pattern: str | None
) -> unittest.TestSuite:
    """Check that a file that is run as a script runs only the tests that it defines.

    Import this into a test file, and unittest calls it. It returns ``tests`` without the empty
    suites, or raises ``UsageError`` for a class that the script only imported.

    Args:
        loader: unittest's loader. It is not used.
        tests: The tests that unittest found in the file.
        pattern: The pattern for discovery. It is not used.
    """
    script_has_hook = vars(sys.modules["__main__"]).get("load_tests") is load_tests
    if script_has_hook and not settings.flag(_UNCHECKED_KEY):
        for cls in _classes(tests):
            if cls.__module__ != "__main__":
                raise UsageError(
                    f"{cls.__name__} is defined in {cls.__module__}, not in the running script, so "
                    "its tests would run with both files.\nImport the module instead of the class, "
                    f"stop importing load_tests, or set {_UNCHECKED_KEY}=1."
                )
    return unittest.TestSuite(group for group in tests if group.countTestCases())


def _classes(tests: unittest.TestSuite | unittest.TestCase) -> Iterator[type]:
    if isinstance(tests, unittest.TestSuite):
        for test in tests:
            yield from _classes(test)
    else:
        yield type(tests)
