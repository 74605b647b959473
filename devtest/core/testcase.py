"""``TestCase``: how it runs a test, and its assertions on warnings, logs and determinism.

It inherits the other assertions from ``equality``, ``snapshot`` and ``leaks``.
"""

import contextlib
import functools
import inspect
import logging
import re
import subprocess
import sys
import types
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from devtest._base import settings
from devtest._base.import_hooks import after_import
from devtest._compat.torch_generator import COMMON_UTILS, accept_in_run_tests
from devtest._compat.torch_tensors import coo_entries
from devtest._compat.unittest_api import format_message, method_name
from devtest.core import invoke, marks
from devtest.core.accounting import account_when_loaded
from devtest.core.equality import EqualityAssertions, overrides_of
from devtest.core.generation.variants import variant_behind
from devtest.core.global_state import DeterministicGuard, disable_gc, set_warn_always_context
from devtest.core.leaks import LeakAssertions
from devtest.core.marks import MarkContext, ResolvesMarks
from devtest.core.result_proxy import ExpectationsRun, ResultProxy, expectations_for
from devtest.core.snapshot import SnapshotAssertions
from devtest.devices import faults
from devtest.errors import UsageError
from devtest.sim.triton import hooks as triton_hooks
from devtest.tensors.creation import random_coo

__unittest = __tracebackhide__ = True

_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


class TestCase(EqualityAssertions, SnapshotAssertions, LeakAssertions, ResolvesMarks):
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
    """Whether an unusable device ends the run. Turn it off if tests run in child processes."""

    def __init_subclass__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init_subclass__(*args, **kwargs)
        account_when_loaded(cls.__module__)
        if not cls.__module__.startswith("devtest."):  # Importing devtest must change nothing.
            triton_hooks.extend_interpreter()
            _allow_torch_runner()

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
                ExpectationsRun(self, result, expectations).run()
            else:
                self._run_once(result)
        finally:
            if replacement:
                setattr(self, name, method)
        return result

    def _run_once(self, result: Any, expectations: ExpectationsRun | None = None) -> None:
        proxy: Any = ResultProxy(self, result, expectations)
        super().run(proxy)

    def _resolved_method(self) -> Any:
        """Return the test's method as ``run`` would call it, with every mark applied."""
        method = getattr(self, method_name(self))
        return self._replacement_for(method) or method

    def _replacement_for(self, method: Any) -> Callable[[], object] | None:
        """Return what to call in place of ``method``, or None to call ``method`` itself.

        Instantiation has applied most marks. This applies the rest: the marks on a test that is
        not a template, and the marks that depend on a device that a subclass has changed.
        """
        variant = variant_behind(method)
        function = original = getattr(method, "__func__", method)
        if variant is None and function is not method:
            function = marks.recover_marks(function, method_name(self), type(self))
        elif variant and function is variant.method and not variant.template.device_type:
            built_for = marks.device_type_of(variant.owner, {})
            if marks.device_type_of(self, {}) != built_for:
                function = variant.build(self)
        if hasattr(function, marks.MARKS) or hasattr(self, marks.MARKS):
            if function is method:  # It was assigned to the instance, so it takes no `self`.
                function = functools.wraps(method)(lambda self: method())
            applied = marks.class_marks(variant.owner) if variant else ()
            on_class = [mark for mark in marks.class_marks(type(self)) if mark not in applied]
            pending = [*marks.marks_of(function), *on_class]
            arguments = variant.arguments if variant else {}
            device_type = marks.device_type_of(self, arguments)
            cls = type(self)
            context = MarkContext(cls.__name__, method_name(self), device_type, arguments, cls)
            function = invoke.resolve_or_report(function, pending, context)
        # Some runners continue after a device fault. Skip the test, or it would fail for that.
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

    def assertNotWarn(self, callable: Callable[[], object], msg: str = "") -> None:
        """Assert that a call gives no warning, including those that torch gives only once.

        Args:
            callable: The function to call, without arguments.
            msg: Text to add to the failure.
        """
        with _catch_all_warnings() as caught:
            callable()
        if caught:
            complaint = f"Expected no warning. {_describe_warnings(caught)}"
            self.fail(format_message(self, msg or None, complaint))

    @contextlib.contextmanager
    def assertWarnsOnceRegex(
        self, category: type[Warning], regex: str | re.Pattern[str] = ""
    ) -> Iterator[None]:
        """Assert that a ``with`` block gives a warning, even one that torch gives only once.

        Args:
            category: The exact class of the warning. A subclass does not match.
            regex: A pattern that must match at the start of the same warning's message.
        """
        pattern = re.compile(regex)
        with _catch_all_warnings() as caught:
            yield
        if not any(w.category is category and pattern.match(str(w.message)) for w in caught):
            wanted = f"a {category.__name__} that starts with {pattern.pattern!r}"
            self.fail(f"Expected {wanted}. {_describe_warnings(caught)}")

    def assertLogs(self, logger: str | logging.Logger | None = None, level: Any = None) -> Any:
        """Assert that a ``with`` block logs a message, as in unittest.

        Args:
            logger: A logger or its name. By default ``torch``, and not the root logger.
            level: The lowest level that counts. By default, ``INFO``.
        """
        return super().assertLogs("torch" if logger is None else logger, level)

    def assertNoLogs(self, logger: str | logging.Logger | None = None, level: Any = None) -> Any:
        """Assert that a ``with`` block logs no message, as in unittest.

        Args:
            logger: A logger or its name. By default ``torch``, and not the root logger.
            level: The lowest level that counts. By default, ``INFO``.
        """
        return super().assertNoLogs("torch" if logger is None else logger, level)

    def assertNoUnraisable(
        self, callable: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Assert that a call causes no unraisable exception, such as one in ``__del__``.

        Args:
            callable: The function to call.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.
        """
        caught: list[str] = []
        hook = mock.patch("sys.unraisablehook", lambda event: caught.append(repr(event.exc_value)))
        # A collection during the call would report errors from earlier tests' garbage.
        with disable_gc(), hook:
            callable(*args, **kwargs)
        if caught:
            self.fail(f"An exception could not be raised: {', '.join(caught)}")

    def check_nondeterministic_alert(
        self, fn: Callable[[], object], caller_name: str, should_alert: bool = True
    ) -> None:
        """Assert that a call reports that it has no deterministic implementation.

        With deterministic algorithms on, it must raise. With ``warn_only``, it must warn.

        Args:
            fn: The function to call, without arguments.
            caller_name: The operator's name in the report.
            should_alert: If false, assert that it neither raises nor warns.
        """
        alert = f"{caller_name} {_NO_DETERMINISTIC_KERNEL}, but you set"
        for kind, alerts in (("error", _determinism_errors), ("warning", _determinism_warnings)):
            found = alerts(fn)
            if should_alert and not any(re.search(alert, text) for text in found):
                self.fail(
                    f"expected a non-deterministic {kind}, but it was not raised by {caller_name}. "
                    f"Other alerts: {found or 'none'}"
                )
            if found and not should_alert:
                self.fail(f"did not expect non-deterministic {kind} message, but got: {found[0]}")

    def compare_with_numpy(
        self,
        torch_fn: Callable[..., Any],
        np_fn: Callable[..., Any],
        tensor_like: Any,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that a torch function and a NumPy function give the same result.

        Args:
            torch_fn: It is called with the tensor.
            np_fn: It is called with a copy as an array. bfloat16 becomes float32.
            tensor_like: A tensor, or data for ``torch.tensor``.
            device: The device for the data. Leave it out for a tensor.
            dtype: The dtype for the data. Leave it out for a tensor.
            **kwargs: Passed to ``assertEqual``.
        """
        tensor = tensor_like
        if not isinstance(tensor, torch.Tensor):
            tensor = torch.tensor(tensor, device=device, dtype=dtype)
        elif device is not None or dtype is not None:
            raise UsageError(
                "compare_with_numpy was given a tensor, which has its own device and dtype. "
                "Leave out `device` and `dtype`, or pass a list."
            )
        widened = tensor.dtype is torch.bfloat16
        expected = np_fn((tensor.float() if widened else tensor).numpy(force=True).copy())
        actual = torch_fn(tensor).cpu()
        if isinstance(expected, np.ndarray):
            expected = torch.from_numpy(expected.copy())
            if widened and (actual.dtype, expected.dtype) == (torch.bfloat16, torch.float32):
                actual = actual.float()
        self.assertEqual(actual, expected, **kwargs)

    def compare_with_reference(
        self,
        torch_fn: Callable[..., Any],
        ref_fn: Callable[..., Any],
        sample_input: Any,
        **kwargs: Any,
    ) -> None:
        """Assert that a torch function and its NumPy reference agree on a sample.

        Args:
            torch_fn: It is called with the sample's arguments.
            ref_fn: It is called with those arguments converted to NumPy.
            sample_input: A ``SampleInput``.
            **kwargs: Passed to ``assertEqual``.
        """
        arrays = sample_input.numpy()
        actual = torch_fn(sample_input.input, *sample_input.args, **sample_input.kwargs)
        expected = ref_fn(arrays.input, *arrays.args, **arrays.kwargs)
        self.assertEqual(actual, expected, **{"exact_device": False, **kwargs})

    def assertEqualIgnoreType(self, *args: Any, **kwargs: Any) -> None:
        """Call ``assertEqual`` with ``exact_dtype=False``.

        Args:
            *args: Passed to ``assertEqual``.
            **kwargs: Passed to ``assertEqual``.
        """
        self.assertEqual(*args, exact_dtype=False, **kwargs)

    def assertEqualBroadcasting(self, x: torch.Tensor, y: Any, *args: Any, **kwargs: Any) -> None:
        """Call ``assertEqual`` with the expected value broadcast to the shape of ``x``.

        Args:
            x: The actual tensor.
            y: A number or a sequence. A tensor is compared as it is.
            *args: Passed to ``assertEqual``.
            **kwargs: Passed to ``assertEqual``.
        """
        if not isinstance(y, torch.Tensor):
            factor = torch.tensor(y, device=x.device) if isinstance(y, Iterable) else y
            y = factor * torch.ones_like(x)
        self.assertEqual(x, y, *args, **kwargs)

    def assertEqualTypeString(self, x: torch.Tensor, y: torch.Tensor) -> None:
        """Assert that two tensors agree in ``device``, ``dtype`` and ``is_sparse``.

        Args:
            x: The actual tensor.
            y: The expected tensor.
        """
        for name in ("device", "dtype", "is_sparse"):
            if getattr(x, name) != getattr(y, name):
                self.fail(f"The tensors differ in {name}: {getattr(x, name)} != {getattr(y, name)}")

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        """Assert that an iterable contains an object, comparing with ``is``.

        Args:
            obj: The object to find.
            iterable: Where to look for it.
        """
        if not any(item is obj for item in iterable):
            self.fail(f"object not found in iterable: {obj!r}")

    def assertGreaterAlmostEqual(
        self,
        first: Any,
        second: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
    ) -> None:
        """Assert that ``first`` is greater than ``second``, or almost equal to it.

        Args:
            first: The actual value.
            second: The lower bound.
            places: The shortfall must round to 0 at this many decimal places. By default, 7.
            msg: Text to add to the failure.
            delta: The largest shortfall allowed, in place of ``places``.
        """
        if places is not None and delta is not None:
            raise TypeError("specify delta or places not both")
        if first >= second:
            return
        if delta is None:
            places = 7 if places is None else places
            near, margin = round(float(second - first), places) == 0, f"{places} places"
        else:
            near, margin = second - first <= delta, f"{delta} delta"
        if not near:
            complaint = f"{first} not greater than or equal to {second} within {margin}"
            self.fail(format_message(self, msg, complaint))

    def genSparseTensor(
        self,
        size: Sequence[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: str | torch.device,
        dtype: torch.dtype,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a random COO tensor, and copies of its indices and its values.

        Args:
            size: The tensor's shape.
            sparse_dim: How many of the leading dimensions are sparse.
            nnz: The number of entries. Coalescing may reduce it.
            is_uncoalesced: Whether to leave the tensor uncoalesced.
            device: The tensor's device.
            dtype: The tensor's dtype.
        """
        tensor = random_coo(size, sparse_dim, nnz, not is_uncoalesced, device, dtype)
        indices, values = coo_entries(tensor)
        return tensor, indices.clone(), values.clone()

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        """Return a sparse tensor as a strided one, summing the entries that share an index.

        Args:
            t: The tensor.
        """
        return (t.coalesce() if t.is_sparse else t).to_dense()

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


@functools.cache
def _allow_torch_runner() -> None:
    """Prepare for a file that calls the ``run_tests`` of torch, dynamo or inductor."""
    after_import(COMMON_UTILS, functools.partial(accept_in_run_tests, ResolvesMarks))


@contextlib.contextmanager
def _catch_all_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught, set_warn_always_context(True):
        warnings.simplefilter("always")
        yield caught


def _describe_warnings(caught: list[warnings.WarningMessage]) -> str:
    lines = [f"\n  {w.category.__name__}: {w.message} ({w.filename}:{w.lineno})" for w in caught]
    return "Caught:" + "".join(lines) if lines else "There was no warning caught."


def _determinism_errors(fn: Callable[[], object]) -> list[str]:
    with DeterministicGuard(True):
        try:
            fn()
        except RuntimeError as error:
            if _NO_DETERMINISTIC_KERNEL not in str(error):
                raise
            return [str(error)]
    return []


def _determinism_warnings(fn: Callable[[], object]) -> list[str]:
    with DeterministicGuard(True, warn_only=True), _catch_all_warnings() as caught:
        fn()
    return [str(w.message) for w in caught if _NO_DETERMINISTIC_KERNEL in str(w.message)]
