"""Applying a device's expectations files to a test: skips, expected failures and tolerances.

``devtest.expectations`` reads the files. This module finds the entries for one test and runs it.
"""

import contextlib
import re
import sys
import unittest
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from devtest._base import settings
from devtest._base.events import OUTCOMES, ExpectationUse, Outcome
from devtest._base.running_test import ToleranceFloor, running_with, sample_totals
from devtest._compat.unittest_api import is_pytest_item, method_name
from devtest.core import faults
from devtest.core.generation.variants import variant_behind
from devtest.core.marks import device_type_of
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

_OUTCOME_PRECEDENCE: tuple[Outcome, ...] = ("expected_failure", "passed", "skipped")
"""When the runs of a test end differently, the first of these that occurred is reported."""


def expectations_for(test: unittest.TestCase, result: Any = None) -> list[Expectation]:
    """Return the entries that apply to a test. A test without a device has none."""
    variant = variant_behind(getattr(test, method_name(test), None))
    device = variant and variant.template.device_type
    device = device or device_type_of(test, variant.arguments if variant else {})
    if not (device and (tables := expectation_tables(device))):
        return []
    classes, tests = {type(test).__name__}, {method_name(test)}
    ops, dtypes = frozenset[str](), frozenset[str]()
    if variant:
        classes.add(variant.template.class_name)
        tests.add(variant.template.test_name)
        ops = frozenset(variant.operator_names)
        dtypes = frozenset(dtype_name(d) for d in variant.dtypes if isinstance(d, torch.dtype))
    file = getattr(module_being_run(test), "__file__", None) or ""
    if is_pytest_item(result):
        tests.add(result.name)  # It includes pytest's own parameters.
        file = str(result.path)
    identity = TestIdentity(qualified_names(classes, tests), path_suffixes(file), ops, dtypes)
    return [entry for table in tables for entry in table.entries_for(identity, device)]


def module_being_run(test: unittest.TestCase) -> ModuleType | None:
    """Return the module that the runner loaded, which may have imported the test's class."""
    config = settings.run_config()
    return sys.modules.get(config.module if config.command else type(test).__module__)


def find_skip(entries: list[Expectation]) -> Expectation | None:
    """Return an entry that skips the whole test, and not just some of its samples."""
    return next((entry for entry in entries if entry.kind == SKIP and not entry.samples), None)


class ExpectationsRun:
    """Runs a test under its entries, and reports one outcome for it.

    A sample that has entries of its own gets a separate run, so that its expected failure cannot
    hide a failure of the other samples, and its tolerance cannot loosen theirs. During each run,
    the ``ResultProxy`` calls ``absorbs`` and ``add_outcome``.
    """

    def __init__(self, test: Any, result: Any, entries: list[Expectation]) -> None:
        self._test, self._result, self._entries = test, result, entries
        self._xfails: list[Expectation] = []  # Those of the current run.
        self._used: list[Expectation] = []
        self._absorbed: dict[ExpectationKey, BaseException] = {}
        self._passed: set[ExpectationKey] = set()
        self._outcomes: dict[Outcome, tuple[Any, ...]] = {}
        self._has_failed = False

    def run(self, run_once: Callable[[Any, "ExpectationsRun"], object]) -> None:
        """Call ``run_once(result, self)`` as often as the entries need, as one test."""
        self._result.startTest(self._test)
        try:
            if skip := find_skip(self._entries):
                self._outcomes["skipped"], self._used = (skip.reason,), self._entries
            else:
                self._run_by_sample(lambda: run_once(self._result, self))
            self._report()
        finally:
            self._result.stopTest(self._test)

    def absorbs(self, error: BaseException) -> bool:
        """Say whether an entry expects this error. If not, the caller must report it."""
        if not (isinstance(error, UsageError) or faults.active_fault()):
            text = f"{type(error).__name__}: {error}"
            for entry in self._xfails:
                if re.search(entry.fields.get("error", ""), text):
                    self._absorbed.setdefault(entry.key, error)
                    return True
        self._has_failed = True
        return False

    def add_outcome(self, outcome: Outcome, arguments: tuple[Any, ...]) -> None:
        """Record how a run ended without failing, and the arguments for the ``TestResult``."""
        self._outcomes.setdefault(outcome, arguments)
        if outcome == "passed":
            self._passed.update(entry.key for entry in self._xfails)

    def _run_by_sample(self, run_once: Callable[[], object]) -> None:
        general = [entry for entry in self._entries if not entry.samples]
        separate = {number for entry in self._entries for number in entry.samples}
        totals_before = sample_totals.copy()
        with self._applying(general, lambda number: number not in separate):
            run_once()
        self._used += general
        if sample_totals == totals_before:  # The test takes no samples.
            return
        for sample in sorted(separate):
            own = [entry for entry in self._entries if sample in entry.samples]
            drawn_before = sample_totals["drawn"]
            if skip := next((entry for entry in own if entry.kind == SKIP), None):
                self._outcomes["skipped"] = (skip.reason,)
            elif not faults.active_fault():
                with self._applying(general + own, sample.__eq__):
                    run_once()
            if skip or sample_totals["drawn"] > drawn_before:
                self._used += own

    @contextlib.contextmanager
    def _applying(
        self, entries: list[Expectation], allows_sample: Callable[[int], bool]
    ) -> Iterator[None]:
        self._xfails = [entry for entry in entries if entry.kind == XFAIL]
        with running_with(allows_sample=allows_sample), _loosened(self._test, entries):
            yield

    def _report(self) -> None:
        used = {entry.key: entry for entry in self._used}
        passed = self._passed - self._absorbed.keys()
        stale = [e for key, e in used.items() if key in passed and e.fields.get("strict", True)]
        summary = _describe_stale(stale) or _describe_applied(used.values())
        # Only devtest's own results have this method. They use it to find the unused entries.
        if hasattr(self._result, "note_expectations"):
            uses = tuple(ExpectationUse(*key, passed=key in passed) for key in used)
            self._result.note_expectations(uses, summary)
        if self._has_failed:
            return
        if stale or "unexpected_success" in self._outcomes:
            self._add_with_reason(self._result.addUnexpectedSuccess, reason=summary)
        elif self._absorbed:
            reasons = dict.fromkeys(used[key].reason for key in self._absorbed if key in used)
            known = KnownFailure("; ".join(reasons))
            known.__cause__ = next(iter(self._absorbed.values()))
            info = (KnownFailure, known, None)
            self._add_with_reason(self._result.addExpectedFailure, info, reason=str(known))
        elif outcome := next(
            (each for each in _OUTCOME_PRECEDENCE if each in self._outcomes), None
        ):
            add = getattr(self._result, OUTCOMES[outcome].result_method)
            add(self._test, *self._outcomes[outcome])

    def _add_with_reason(self, add: Callable[..., object], *arguments: Any, reason: str) -> None:
        """Call a method of the result. pytest's takes a reason as well, and unittest's does not."""
        add(self._test, *arguments, *([reason] if is_pytest_item(self._result) else []))


@contextlib.contextmanager
def _loosened(test: Any, entries: list[Expectation]) -> Iterator[None]:
    """Apply the loosest of the tolerance entries to every comparison that the test makes."""
    entries = [entry for entry in entries if entry.kind == TOLERANCE]
    if not entries:
        yield
        return
    rtol, atol = (max(entry.fields.get(key, 0) for entry in entries) for key in ("rtol", "atol"))
    floor = ToleranceFloor(rtol, atol, f"{entries[0].path} ({entries[0].reason})")
    # Helpers that make their own comparisons read these two attributes.
    previous = test.precision, test.rel_tol
    test.precision, test.rel_tol = max(test.precision, atol), max(test.rel_tol, rtol)
    try:
        with running_with(tolerance_floor=floor):
            yield
    finally:
        test.precision, test.rel_tol = previous


def _describe_stale(entries: list[Expectation]) -> str:
    return "\n".join(
        f"It passed, though {entry.path} expects it to fail: {entry.reason}\n"
        "Remove the entry, or run with --update-expectations."
        for entry in entries
    )


def _describe_applied(entries: Iterable[Expectation]) -> str:
    """List the skips and tolerances, so that a report shows that the test was made easier."""
    return "; ".join(
        f"{entry.kind}{f' for sample {entry.samples}' if entry.samples else ''}: {entry.reason}"
        for entry in entries
        if entry.kind != XFAIL
    )
