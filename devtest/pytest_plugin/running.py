"""What pytest must do differently while devtest's tests run."""

from collections.abc import Generator
from typing import Any

import pytest

from devtest._base import settings
from devtest.core.global_state import set_rng_seed
from devtest.core.samples import SampleLog
from devtest.errors import UsageError
from devtest.pytest_plugin.containment import overturn
from devtest.pytest_plugin.nodes import DevtestItem
from devtest.pytest_plugin.worker_notes import judge_samples, notes_of


class Running:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._samples_before = SampleLog.totals.copy()
        self._seeded: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        """Seed a test's own fixtures, so that a rerun gives it the same data."""
        if isinstance(request.node, DevtestItem) and request.node is not self._seeded:
            self._seeded = request.node
            # With the test's own seed, a fixture's tensor would equal the test's first one.
            set_rng_seed(settings.run_config().seed + 1)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, pytest.TestReport]:
        """Keep ``pytest.mark.xfail`` from excusing a misuse."""
        report: pytest.TestReport = yield
        if (
            call.excinfo
            and call.excinfo.errisinstance(UsageError)
            and isinstance(item, DevtestItem)
        ):
            overturn(report)
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if settings.run_config().sample is None:
            return
        samples = dict(SampleLog.totals - self._samples_before)
        if (notes := notes_of(self._config)) is None:
            judge_samples(session, samples)
        else:
            notes["samples"] = samples
