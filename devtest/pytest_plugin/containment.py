"""Blaming one test for a poisoned device, and running no other test on it."""

from collections.abc import Generator
from typing import Any

import pytest

from devtest.core import faults
from devtest.pytest_plugin.nodes import DevtestItem
from devtest.pytest_plugin.worker_notes import notes_of


class Containment:
    """``TestCase.run`` checks only its own span. This also covers fixtures and other tests."""

    def __init__(self) -> None:
        self._blamed: str | None = None
        self._culprit: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        report: pytest.TestReport = yield
        if item is self._culprit and call.when == "setup":  # A plugin is giving it a second try.
            self._blamed = None
        # Another kind of test may poison a device on purpose, and have a fixture that mends it.
        if isinstance(item, DevtestItem) or call.when == "teardown":
            unreported = faults.detect_fault(_name_of(item, call.when))
            if fault := faults.active_fault():
                if fault != self._blamed:
                    self._culprit = item
                    _blame(report, str(unreported or fault), explained=not unreported)
                _stop(item, fault)
            self._blamed = fault
        return report


def overturn(report: pytest.TestReport) -> None:
    """Make a report red, whatever marks its test has."""
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)


def _name_of(item: pytest.Item, phase: str) -> str:
    if not isinstance(item, DevtestItem):
        return item.nodeid
    return f"{item.parent.name}.{item.name}" + ("" if phase == "call" else f", in its {phase},")


def _blame(report: pytest.TestReport, fault: str, explained: bool) -> None:
    if report.longrepr is None or isinstance(report.longrepr, tuple):  # A pass or a skip.
        report.longrepr = f"DeviceFault: {fault}"
    elif not (explained and report.failed):
        report.sections.append(("Device fault", fault))
    overturn(report)


def _stop(item: pytest.Item, fault: str) -> None:
    session = item.session
    if (notes := notes_of(item.config)) is not None:
        notes["fault"] = session.shouldstop = fault
    elif not session.shouldfail and getattr(
        getattr(item, "cls", None), "stops_on_device_fault", True
    ):
        later = len(session.items) - 1 - session.items.index(item)
        session.shouldfail = f"{fault}; later tests not run: {later}" if later else fault
