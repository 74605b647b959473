"""Running a test as the expectations of its device say."""

import contextlib
import re
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devtest._base import settings
from devtest._base.events import ExpectationUse
from devtest._base.running_test import RunningTest, ToleranceFloor, sample_totals
from devtest.core import faults
from devtest.core.marks import device_type_of
from devtest.core.result_proxy import ExcInfo
from devtest.devices.registry import expectation_tables
from devtest.errors import KnownFailure, UsageError
from devtest.expectations.file_format import SKIP, TOLERANCE, XFAIL
from devtest.expectations.table import (
    Expectation,
    ExpectationKey,
    TestIdentity,
    path_suffixes,
    qualified_names,
)
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_VERDICTS = ("addExpectedFailure", "addSuccess", "addSkip")
"""Of those that the passes had, the first is the test's."""


def expectations_for(test: unittest.TestCase, result: Any = None) -> list[Expectation]:
    """Return the entries that are about this test. One without a device has none."""
    variant = getattr(getattr(test, test._testMethodName, None), "variant", None)
    device = variant and variant.template.device_type
    device = device or device_type_of(test, variant.arguments if variant else {})
    if not (device and (tables := expectation_tables(device))):
        return []
    cls, options = type(test), settings.run_config()
    classes, tests = {cls.__name__}, {test._testMethodName}
    ops, dtypes = frozenset[str](), frozenset[str]()
    if variant:
        classes.add(variant.template.class_name)
        tests.add(variant.template.test_name)
        ops = frozenset(variant.operator_names)
        dtypes = frozenset(dtype_name(d) for d in variant.dtypes if isinstance(d, torch.dtype))
    # The file that is being run, which may have imported the class.
    module = sys.modules.get(options.module if options.command else cls.__module__)
    file = getattr(module, "__file__", None) or ""
    if hasattr(result, "nodeid"):  # pytest's item, whose name has pytest's own parameters too.
        tests.add(result.name)
        file = str(result.path)
    candidate = TestIdentity(qualified_names(classes, tests), path_suffixes(file), ops, dtypes)
    return [entry for table in tables for entry in table.entries_for(candidate, device)]


def find_skip(entries: list[Expectation]) -> Expectation | None:
    return next((entry for entry in entries if entry.kind == SKIP and not entry.samples), None)


class Excuser:
    """A stand-in for a ``TestResult`` that lets through only the failures that no entry expects.

    A sample with entries of its own is run apart from the others, so that its failure cannot hide
    theirs and its tolerance cannot loosen theirs.
    """

    def __init__(self, test: Any, result: Any, entries: list[Expectation]) -> None:
        self._test, self._result, self._entries = test, result, entries
        self._in_force: list[Expectation] = []
        self._used: dict[ExpectationKey, Expectation] = {}
        self._excused: dict[ExpectationKey, BaseException] = {}
        self._passed: set[ExpectationKey] = set()
        self._verdicts: dict[str, tuple[Any, ...]] = {}
        self._is_red = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def run(self, run_once: Callable[[Any], object]) -> None:
        self._result.startTest(self._test)
        try:
            if skip := find_skip(self._entries):
                self._verdicts["addSkip"] = (skip.reason,)
                self._used = {entry.key: entry for entry in self._entries}
            else:
                self._run_passes(run_once)
            self._conclude()
        finally:
            self._result.stopTest(self._test)

    def _run_passes(self, run_once: Callable[[Any], object]) -> None:
        general = [entry for entry in self._entries if not entry.samples]
        apart = {number for entry in self._entries for number in entry.samples}
        before = sample_totals.copy()
        self._run_pass(run_once, general, lambda number: number not in apart)
        self._used.update({entry.key: entry for entry in general})
        takes_samples = sample_totals != before
        for sample in sorted(apart) if takes_samples else ():
            own = [entry for entry in self._entries if sample in entry.samples]
            drawn = sample_totals["drawn"]
            if skip := next((entry for entry in own if entry.kind == SKIP), None):
                self._verdicts["addSkip"] = (skip.reason,)
            elif not faults.active_fault():
                self._run_pass(run_once, general + own, sample.__eq__)
            if skip or sample_totals["drawn"] > drawn:
                self._used.update({entry.key: entry for entry in own})

    def _run_pass(
        self,
        run_once: Callable[[Any], object],
        entries: list[Expectation],
        takes: Callable[[int], bool],
    ) -> None:
        self._in_force = entries
        previous, RunningTest.current.allows_sample = RunningTest.current.allows_sample, takes
        try:
            with _loosened(self._test, [entry for entry in entries if entry.kind == TOLERANCE]):
                run_once(self)
        finally:
            RunningTest.current.allows_sample = previous

    def _conclude(self) -> None:
        passed = self._passed - self._excused.keys()
        stale = [
            e for key, e in self._used.items() if key in passed and e.fields.get("strict", True)
        ]
        reasons = [self._used[key].reason for key in self._excused if key in self._used]
        if hasattr(self._result, "note_expectations"):
            uses = tuple(ExpectationUse(*key, passed=key in passed) for key in self._used)
            self._result.note_expectations(uses, self._account(stale))
        if self._is_red:
            return
        under_pytest = hasattr(self._result, "nodeid")
        if stale or "addUnexpectedSuccess" in self._verdicts:
            self._result.addUnexpectedSuccess(self._test, *[self._account(stale)] * under_pytest)
        elif self._excused:
            known = KnownFailure("; ".join(dict.fromkeys(reasons)))
            known.__cause__ = next(iter(self._excused.values()))
            info = (KnownFailure, known, None)
            self._result.addExpectedFailure(self._test, info, *[str(known)] * under_pytest)
        elif verdict := next((name for name in _VERDICTS if name in self._verdicts), None):
            getattr(self._result, verdict)(self._test, *self._verdicts[verdict])

    def _account(self, stale: list[Expectation]) -> str:
        """Say which entries are out of date, or else how the test was spared."""
        if stale:
            return "\n".join(
                f"It passed, though {entry.path} expects it to fail: {entry.reason}\n"
                "Remove the entry, or run with --update-expectations."
                for entry in stale
            )
        return "; ".join(
            f"{entry.kind}{f' for sample {entry.samples}' * bool(entry.samples)}: {entry.reason}"
            for entry in self._used.values()
            if entry.kind != XFAIL
        )

    def _excuses(self, info: ExcInfo) -> bool:
        error = info[1]
        if not (isinstance(error, UsageError) or faults.active_fault()):
            text = f"{type(error).__name__}: {error}"
            for entry in self._in_force:
                if entry.kind == XFAIL and re.search(entry.fields.get("error", ""), text):
                    self._excused.setdefault(entry.key, error)
                    return True
        self._is_red = True
        return False

    def startTest(self, test: unittest.TestCase) -> None:
        """The passes are one test."""

    stopTest = startTest

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._verdicts["addSuccess"] = ()
        self._passed.update(entry.key for entry in self._in_force if entry.kind == XFAIL)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if test is self._test:
            self._verdicts.setdefault("addSkip", (reason,))
        else:
            self._result.addSkip(test, reason)

    def addExpectedFailure(self, test: unittest.TestCase, error: ExcInfo) -> None:
        self._verdicts["addExpectedFailure"] = (error,)

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._verdicts["addUnexpectedSuccess"] = ()

    def addFailure(self, test: unittest.TestCase, error: ExcInfo) -> None:
        if not self._excuses(error):
            self._result.addFailure(test, error)

    def addError(self, test: unittest.TestCase, error: ExcInfo) -> None:
        if not self._excuses(error):
            self._result.addError(test, error)

    @property
    def addSubTest(self) -> Callable[[Any, Any, ExcInfo | None], object]:
        """A property, since unittest runs subtests differently if the real result lacks this."""
        add = self._result.addSubTest
        return lambda test, sub, error: (error and self._excuses(error)) or add(test, sub, error)


@contextlib.contextmanager
def _loosened(test: Any, entries: list[Expectation]) -> Iterator[None]:
    if not entries:
        yield
        return
    rtol, atol = (max(entry.fields.get(key, 0) for entry in entries) for key in ("rtol", "atol"))
    previous = RunningTest.current.tolerance_floor, test.precision, test.rel_tol
    RunningTest.current.tolerance_floor = ToleranceFloor(
        rtol, atol, f"{entries[0].path} ({entries[0].reason})"
    )
    # Helpers that compare in their own way go by these two.
    test.precision, test.rel_tol = max(test.precision, atol), max(test.rel_tol, rtol)
    try:
        yield
    finally:
        RunningTest.current.tolerance_floor, test.precision, test.rel_tol = previous
