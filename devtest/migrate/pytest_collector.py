"""Listing a file's tests as pytest finds them, for ``migrate --check``."""

import contextlib
import io
import unittest
from pathlib import Path
from typing import Any

import pytest

from devtest._compat.pytest_api import skip_mark_reason
from devtest.migrate.inventory import RUNS, Inventory
from devtest.migrate.skip_probe import state_of, state_of_function
from devtest.runner.worker.collection import TestItem

# pytest's rewriting of assertions would read and cache the files on disk.
_OPTIONS = ("--collect-only", "--assert=plain", "-qqq")


def collect_with_pytest(path: Path) -> Inventory:
    recorder, output = _InventoryPlugin(), io.StringIO()
    with contextlib.redirect_stderr(output):
        status = pytest.main([str(path), *_OPTIONS], [recorder])
    if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) or recorder.skip:
        return Inventory(recorder.states, skip=recorder.skip)
    return Inventory({}, _last_error(recorder.error or output.getvalue()) or f"pytest: {status!r}")


def name_of(item: pytest.Item) -> str:
    """Return a name such as ``TestFoo.test_bar[1]``."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return ".".join([*classes, item.name])


class _InventoryPlugin:
    def __init__(self) -> None:
        self.states: dict[str, str] = {}
        self.error = self.skip = ""

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.error = report.longreprtext
        elif report.skipped:
            self.skip = report.longrepr[2].removeprefix("Skipped: ") or "no reason is given"

    def pytest_internalerror(self, excrepr: object) -> None:
        self.error = str(excrepr)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.states[name_of(item)] = _state_of_item(item)


def _state_of_item(item: pytest.Item) -> str:
    if (reason := skip_mark_reason(item)) is not None:
        return f"skipped: {reason}"
    if not isinstance(item, pytest.Function):
        return RUNS
    if item.cls and issubclass(item.cls, unittest.TestCase):
        return state_of(TestItem(item.name, item.cls, item.originalname))
    return state_of_function(item.function, item.instance)


def _last_error(text: str) -> str:
    """Return the line of pytest's report that names the exception."""
    lines = [line for line in text.splitlines() if line.strip()]
    marked = [line[1:] for line in lines if line.startswith("E   ") and line[4:5].strip()]
    named = [line for line in marked if ":" in line] or marked or lines
    return named[-1].strip() if named else ""
