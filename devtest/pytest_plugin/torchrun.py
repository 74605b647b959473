"""``torchrun -m pytest``: only rank 0 reports, and every process exits with the same status.

The plugin loads these hooks once a test file has imported ``MultiProcessTestCase``. The marker
PYTEST_DONT_REWRITE keeps pytest from warning if this module has already been imported by then.
"""

from collections.abc import Generator

import pytest

from devtest._compat.pytest_api import discard_reports
from devtest.distributed import torchrun


def pytest_configure(config: pytest.Config) -> None:
    if launch := torchrun.join():
        config.pluginmanager.register(_TorchrunHooks(launch))
        if not launch.is_leader:
            discard_reports(config)


class _TorchrunHooks:
    """Exchanges failures between the ranks at the end, so that all of them report the same."""

    def __init__(self, launch: torchrun.TorchrunSession) -> None:
        self._launch = launch
        self._failed: dict[str, pytest.TestReport] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.setdefault(report.nodeid, report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        uncollected = {"collection": "pytest could not collect."} if session.testsfailed else {}
        try:
            return (yield)
        finally:
            texts = {test: report.longreprtext for test, report in self._failed.items()}
            for test, text in self._launch.exchange_failures(uncollected | texts).items():
                _report_error(session, test, text)
            self._share_output()

    def _share_output(self) -> None:
        """Add what the other ranks printed to the report of each failure."""
        printed = {test: report.sections[:] for test, report in self._failed.items()}
        for rank, answer in enumerate(self._launch.gather([torchrun.END_OF_RUN], printed)):
            if rank and answer and answer.value:
                for test in answer.value.keys() & self._failed.keys():
                    sections = [(f"{name}, rank {rank}", text) for name, text in answer.value[test]]
                    self._failed[test].sections += sections


def _report_error(session: pytest.Session, test: str, text: str) -> None:
    location = (test.partition("::")[0], None, test.partition("::")[2].replace("::", ".") or test)
    report = pytest.TestReport(test, location, {}, "failed", text, "teardown")
    session.config.hook.pytest_runtest_logreport(report=report)
