"""Running torch's ``TestCase`` through the expectations and the checks of devtest's own."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from devtest._base.running_test import RunningTest
from devtest._compat import torch_framework
from devtest.core.generation.operators import track_torch_samples
from devtest.core.result_proxy import ExpectationsRun, ResultProxy, expectations_for
from devtest.core.testcase import TestCase
from devtest.devices import faults
from devtest.torch_suites import Adaptation

__unittest = __tracebackhide__ = True


def adapt_test_case(module: Any, adaptation: Adaptation) -> None:
    """Adapt the ``TestCase`` in ``module``, and the comparisons that its assertions make."""
    adaptation.test_case = module.TestCase
    adaptation.wrap(module.TestCase, "run", _run)
    # torch would end the run at a fault, and hide it from a test that is expected to fail.
    adaptation.set(module.TestCase, torch_framework.STOP_METHOD, lambda self: False)
    adaptation.set(module.TestCase, "stops_on_device_fault", True)
    leave_errors_unwrapped(module, adaptation)
    comparison = sys.modules[torch_framework.COMPARISON]
    for pair in (comparison.TensorLikePair, comparison.NumberPair):
        adaptation.wrap(pair, "compare", _compare)


def leave_errors_unwrapped(module: Any, adaptation: Adaptation) -> None:
    """Keep torch from adding a rerun command that lacks the device and the expectations.

    For that, it also turns each error of an ``@ops`` test into a plain ``Exception``, whose type no
    entry could tell from another.
    """
    adaptation.set(module, "PRINT_REPRO_ON_FAILURE", False)


def _run(original: Callable[..., Any], test: Any, result: Any = None) -> Any:
    if isinstance(test, TestCase):  # It derives from both frameworks, and devtest's run follows.
        return original(test, result)
    if result is None:
        result = test.defaultTestResult()
    own_tolerances = test.precision, test.rel_tol

    def run_once(result: Any, expectations: ExpectationsRun | None = None) -> None:
        # An entry raises these two, which torch applies to integers as well. See `_compare`.
        test.precision, test.rel_tol = own_tolerances
        original(test, ResultProxy(test, result, expectations))

    track_torch_samples()
    faults.watch_class(type(test))
    if entries := expectations_for(test, result):
        test._run_once = run_once
        try:
            ExpectationsRun(test, result, entries).run()
        finally:
            del test._run_once
    else:
        run_once(result)
    return result


def _compare(original: Callable[..., None], pair: Any) -> None:
    """Apply a ``[[tolerance]]`` to two values that ``assertEqual`` or ``assert_close`` compares."""
    floor = RunningTest.current.tolerance_floor
    if floor and (_takes_tolerance(pair.actual) or _takes_tolerance(pair.expected)):
        pair.rtol, pair.atol = max(pair.rtol, floor.rtol), max(pair.atol, floor.atol)
    original(pair)


def _takes_tolerance(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, float | complex)
    # torch compares 8-bit floats bit by bit, and refuses a tolerance for them.
    return (value.is_floating_point() or value.is_complex()) and value.dtype.itemsize > 1
