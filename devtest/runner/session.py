"""What every run does, with workers or without: plan, report, and decide the exit status."""

from collections.abc import Iterable, Mapping
from typing import Self

from devtest._base.events import FAILED_FAST, Listener, Notice
from devtest._base.settings import RunConfig
from devtest.errors import UsageError
from devtest.expectations.audit import ExpectationAudit
from devtest.report.files import EVENTS, JUNIT, PAGE, ReportFile, ReportKind
from devtest.report.reporter import RunReporter
from devtest.runner.plan import RunPlan


class RunSession:
    """One run of a plan. Enter it, send the events to its ``reporter``, then call ``finish``."""

    def __init__(
        self,
        config: RunConfig,
        plan: RunPlan,
        listeners: Iterable[Listener] = (),
        *,
        silent: bool = False,
    ) -> None:
        """A ``silent`` session prints and writes nothing, as on all but rank 0 of torchrun."""
        self.config, self.plan = config, plan
        self._silent, self._files = silent, [] if silent else report_files(config)
        updates = config.update_expectations and not silent
        self._audit = ExpectationAudit(config.expectations, updates=updates)
        self._listeners: list[Listener] = [*listeners, self._audit]
        self._stop_reason = ""

    def __enter__(self) -> Self:
        """Start the clock, and open the reports."""
        self.reporter = RunReporter(
            self.config,
            self._files,
            self._listeners,
            silent=self._silent,
            notices=self.plan.notices,
            shard=self.plan.shard,
            shards=self.plan.shard_count,
            plan=self.plan.fingerprint,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self.reporter.__exit__(*exception)

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def stop_reason(self) -> str:
        """Return why no more tests should be started, or ``""`` if the run goes on."""
        if not self._stop_reason and self.config.failfast and self.reporter.stats.failures:
            return FAILED_FAST
        return self._stop_reason

    def finish(self, sample_counts: Mapping[str, int], unused_devices: Iterable[str]) -> int:
        """Audit the expectations, complete the reports, and return the exit status.

        The arguments are as in ``WorkerFinished``, for the whole run.
        """
        config, plan, stopped = self.config, self.plan, self.stop_reason()
        if not config.lists_only:
            is_full = not stopped and self._selects_everything()
            has_all_files = config.searches_folders and config.suite is None
            for text in self._audit.finish(is_full=is_full, has_all_files=has_all_files):
                self.reporter(Notice(text))
        unused = [] if config.lists_only or config.last_failed else list(unused_devices)
        # If another shard has more files, they may use the device. `devtest report` then decides.
        lacks_device = bool(unused) and len(plan.files) == len(plan.estimates)
        lacks_sample = config.sample is not None and sample_counts.keys() == {"unmet"}
        return self.reporter.finish(
            stopped=stopped, checked_nothing=lacks_device or lacks_sample, unused_devices=unused
        )

    def _selects_everything(self) -> bool:
        """Say whether every test of the selected devices is run, on every sample."""
        config = self.config
        if config.filters_tests or config.sample is not None or config.shard or config.last_failed:
            return False
        return not any(file.names for file in self.plan.files)


def report_files(config: RunConfig, events_kind: ReportKind = EVENTS) -> list[ReportFile]:
    """Return the report files that ``config`` asks for."""
    if config.baseline and not config.html:
        raise UsageError("--baseline is for the page. Add --html FILE.")
    names = ((events_kind, config.events), (JUNIT, config.junit), (PAGE, config.html))
    return [kind.at(name) for kind, name in names if name is not None]
