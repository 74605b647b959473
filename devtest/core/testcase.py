"""``TestCase``."""

import functools
import inspect
import subprocess
import sys
import types
import unittest
from collections.abc import Callable, Mapping
from typing import Any

from devtest._base import settings
from devtest.core import expectations, faults, invoke
from devtest.core.accounting import account_when_loaded
from devtest.core.assertions import Assertions
from devtest.core.equality import EqualityAssertions, overrides_of
from devtest.core.leaks import LeakAssertions
from devtest.core.marks import (
    MARKS,
    MarkContext,
    class_marks,
    device_type_of,
    marks_of,
    with_hidden_marks,
)
from devtest.core.result_proxy import Referee
from devtest.core.snapshot import ExpectAssertions

__unittest = __tracebackhide__ = True


class TestCase(EqualityAssertions, Assertions, ExpectAssertions, LeakAssertions):
    """A ``unittest.TestCase`` that understands tensors and isolates its tests.

    Each test starts from the run's seed, leaves torch's global settings as it found them, and is
    blamed for a device fault that it caused. All this happens in ``run``, so a ``setUp`` need not
    call ``super()``. A failure ends with the command that reruns it.
    """

    maxDiff = None
    _diffThreshold = sys.maxsize
    _resolves_marks = True

    stops_on_device_fault = True
    """Whether a poisoned device ends the run. Turn it off if tests work in other processes."""

    def __init_subclass__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init_subclass__(*args, **kwargs)
        account_when_loaded(cls.__module__)

    def run(self, result: Any = None) -> Any:
        if result is None:
            result = self.defaultTestResult()
        name = self._testMethodName
        method = getattr(self, name)
        stand_in = self._stand_in_for(method)
        faults.watch_class(type(self))
        if stand_in:
            setattr(self, name, stand_in)
        try:
            if entries := expectations.expectations_for(self, result):
                expectations.Excuser(self, result, entries).run(self._run_refereed)
            else:
                self._run_refereed(result)
        finally:
            if stand_in:
                setattr(self, name, method)
        return result

    def _run_refereed(self, result: Any) -> None:
        super().run(Referee(self, result, self.stops_on_device_fault))  # type: ignore[arg-type]

    def _resolved_method(self) -> Any:
        """Return the test's method as ``run`` would call it, with every mark acted on."""
        method = getattr(self, self._testMethodName)
        return self._stand_in_for(method) or method

    def _stand_in_for(self, method: Any) -> Callable[[], object] | None:
        """Act on what no instantiation could: marks on a plain test, or a subclass's device."""
        variant = getattr(method, "variant", None)
        function = original = getattr(method, "__func__", method)
        if variant is None and function is not method:
            function = with_hidden_marks(function, self._testMethodName, type(self))
        elif variant and function is variant.method and not variant.template.device_type:
            moved = device_type_of(self, {}) != device_type_of(variant.owner, {})
            function = variant.build(self) if moved else function
        if hasattr(function, MARKS) or hasattr(self, MARKS):
            if function is method:  # Someone has put a closure on the instance.
                function = functools.wraps(method)(lambda self: method())
            done = class_marks(variant.owner) if variant else ()
            marks = [*marks_of(function), *(m for m in class_marks(type(self)) if m not in done)]
            arguments = variant.arguments if variant else {}
            device_type = device_type_of(self, arguments)
            context = MarkContext(type(self).__name__, self._testMethodName, device_type, arguments)
            function = invoke.resolve_or_report(function, marks, context)
        # If the runner could not be stopped, this test would only fail for another's fault.
        if self.stops_on_device_fault and (fault := faults.active_fault()):
            function = unittest.skip(fault)(function)
        return None if function is original else types.MethodType(function, self)

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        if overrides := overrides_of(method):
            self._tolerance_overrides = overrides
            for rtol, atol, _, dtype in overrides:
                if dtype is None:
                    self.precision, self.rel_tol = atol, rtol or self.rel_tol
        if invoke.awaits_tests(self) and inspect.iscoroutinefunction(method):
            super()._callTestMethod(invoke.with_result_checks(self, method))  # type: ignore[misc]
        else:
            invoke.call_checked(self, method)

    @staticmethod
    def run_process_no_exception(
        code: str, env: Mapping[str, str] | None = None
    ) -> tuple[bytes, bytes]:
        """Run ``python -c code`` and return its stdout and stderr, however it ends."""
        finished = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
        return finished.stdout, finished.stderr

    @staticmethod
    def runWithPytorchAPIUsageStderr(code: str) -> str:
        """Run ``code`` with torch logging each API that it uses, and return its stderr."""
        env = settings.child_environment(PYTORCH_API_USAGE_STDERR="1", PYTHONIOENCODING="utf-8")
        _, stderr = TestCase.run_process_no_exception(code, env)
        return stderr.decode(errors="backslashreplace")
