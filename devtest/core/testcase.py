"""``TestCase``: the base class that combines the assertions and runs each test in isolation."""

import functools
import inspect
import subprocess
import sys
import types
import unittest
from collections.abc import Callable, Mapping
from typing import Any

from devtest._base import settings
from devtest._compat.unittest_api import method_name
from devtest.core import faults, invoke
from devtest.core.accounting import account_when_loaded
from devtest.core.assertions import Assertions
from devtest.core.equality import EqualityAssertions, overrides_of
from devtest.core.expectations import ExpectationsRun, expectations_for
from devtest.core.generation.variants import variant_behind
from devtest.core.leaks import LeakAssertions
from devtest.core.marks import (
    MARKS,
    MarkContext,
    ResolvesMarks,
    class_marks,
    device_type_of,
    marks_of,
    with_hidden_marks,
)
from devtest.core.result_proxy import ResultProxy
from devtest.core.snapshot import SnapshotAssertions

__unittest = __tracebackhide__ = True


class TestCase(EqualityAssertions, Assertions, SnapshotAssertions, LeakAssertions, ResolvesMarks):
    """A ``unittest.TestCase`` that compares tensors and isolates its tests from each other.

    Each test starts from the run's seed, and torch's global settings are restored after it. A test
    that leaves a device unusable is reported as an error. All this happens in ``run``, so a
    ``setUp`` need not call ``super()``. Every failure ends with a command that reruns the test.

    Args:
        methodName: The name of the test method, as in unittest. The runner supplies it.

    Example:
        >>> import unittest, torch, devtest
        >>> class TestRelu(devtest.TestCase):
        ...     def test_negative(self):
        ...         self.assertEqual(torch.relu(torch.tensor([-1.0, 2.0])), [0.0, 2.0])
        >>> TestRelu("test_negative").run(unittest.TestResult()).wasSuccessful()
        True
    """

    maxDiff = None
    _diffThreshold = sys.maxsize

    stops_on_device_fault = True
    """Whether an unusable device ends the run. Turn it off if tests work in other processes."""

    def __init_subclass__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init_subclass__(*args, **kwargs)
        account_when_loaded(cls.__module__)

    def run(self, result: Any = None) -> Any:
        """Run the test in isolation, and return the result that it was reported to.

        Args:
            result: A ``unittest.TestResult``. By default, a new one.
        """
        if result is None:
            result = self.defaultTestResult()
        name = method_name(self)
        method = getattr(self, name)
        replacement = self._replacement_for(method)
        faults.watch_class(type(self))
        if replacement:
            setattr(self, name, replacement)
        try:
            if expectations := expectations_for(self, result):
                ExpectationsRun(self, result, expectations).run(self._run_once)
            else:
                self._run_once(result)
        finally:
            if replacement:
                setattr(self, name, method)
        return result

    def _run_once(self, result: Any, expected: ExpectationsRun | None = None) -> None:
        proxy: Any = ResultProxy(self, result, self.stops_on_device_fault, expected)
        super().run(proxy)

    def _resolved_method(self) -> Any:
        """Return the test's method as ``run`` would call it, with every mark applied."""
        method = getattr(self, method_name(self))
        return self._replacement_for(method) or method

    def _replacement_for(self, method: Any) -> Callable[[], object] | None:
        """Return what to call in place of ``method``, or None if it is fine as it is.

        This applies the marks that instantiation has not: those on a test that is no template,
        and those that depend on a device which a subclass has changed.
        """
        variant = variant_behind(method)
        function = original = getattr(method, "__func__", method)
        if variant is None and function is not method:
            function = with_hidden_marks(function, method_name(self), type(self))
        elif variant and function is variant.method and not variant.template.device_type:
            has_other_device = device_type_of(self, {}) != device_type_of(variant.owner, {})
            function = variant.build(self) if has_other_device else function
        if hasattr(function, MARKS) or hasattr(self, MARKS):
            if function is method:  # It was assigned to the instance, so it takes no `self`.
                function = functools.wraps(method)(lambda self: method())
            applied = class_marks(variant.owner) if variant else ()
            marks = [*marks_of(function), *(m for m in class_marks(type(self)) if m not in applied)]
            arguments = variant.arguments if variant else {}
            device_type = device_type_of(self, arguments)
            context = MarkContext(type(self).__name__, method_name(self), device_type, arguments)
            function = invoke.resolve_or_report(function, marks, context)
        # Some runners cannot be stopped. This test would then fail for an earlier test's fault.
        if self.stops_on_device_fault and (fault := faults.active_fault()):
            function = unittest.skip(fault)(function)
        return None if function is original else types.MethodType(function, self)

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        """Override unittest's private hook, the only one between ``setUp`` and the test's body."""
        if overrides := overrides_of(method):
            self._tolerance_overrides = overrides
            for rtol, atol, _, dtype in overrides:
                if dtype is None:
                    self.precision, self.rel_tol = atol, rtol or self.rel_tol
        if invoke.has_event_loop(self) and inspect.iscoroutinefunction(method):
            super()._callTestMethod(invoke.with_result_checks(self, method))  # type: ignore[misc]
        else:
            invoke.call_with_checks(self, method)

    @staticmethod
    def run_process_no_exception(
        code: str, env: Mapping[str, str] | None = None
    ) -> tuple[bytes, bytes]:
        """Run ``python -c code`` and return its stdout and stderr, whatever its exit status.

        Args:
            code: The Python source to run.
            env: The whole environment of the process. By default, this process's.
        """
        finished = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
        return finished.stdout, finished.stderr

    @staticmethod
    def runWithPytorchAPIUsageStderr(code: str) -> str:
        """Run ``python -c code`` with torch's API usage logging on, and return its stderr.

        Args:
            code: The Python source to run.
        """
        env = settings.child_environment(PYTORCH_API_USAGE_STDERR="1", PYTHONIOENCODING="utf-8")
        _, stderr = TestCase.run_process_no_exception(code, env)
        return stderr.decode(errors="backslashreplace")
