"""What every run does, with workers or without: make the reports, and decide the exit status."""

from collections.abc import Iterable

from devtest._base.events import FAILED_FAST, Listener, Notice
from devtest._base.settings import RunConfig
from devtest.errors import UsageError
from devtest.expectations.audit import ExpectationAudit
from devtest.report.files import EVENTS, JUNIT, PAGE, ReportFile, ReportKind
from devtest.report.reporter import RunReporter
from devtest.runner.plan import RunPlan


class RunSession:
    """One run of a ``RunPlan``. Creating it starts the clock and opens the reports.

    Inside ``with session.reporter``, call the reporter with each event, and then call ``finish``.

    A ``silent`` session prints and writes nothing, as on all but rank 0 of torchrun.
    """

    def __init__(
        self,
        config: RunConfig,
        plan: RunPlan,
        listeners: Iterable[Listener] = (),
        *,
        silent: bool = False,
    ) -> None:
        self.config, self.plan = config, plan
        files = [] if silent else report_files(config)
        updates = config.update_expectations and not silent
        self._audit = ExpectationAudit(config.expectations, updates=updates)
        self.reporter = RunReporter(
            config,
            files,
            [*listeners, self._audit],
            silent=silent,
            shard=plan.shard,
            shards=plan.shard_count,
            plan=plan.fingerprint,
        )
        for text in plan.notices:
            self.reporter(Notice(text))
        self.max_failures = 1 if config.failfast else 0
        """The number of failures after which no more tests are started, or 0."""
        self._stop_reason = ""
        self._sample_counters: set[str] = set()
        self._unused_devices = set(config.devices) - {"cpu"}

    def record_usage(self, sample_counters: Iterable[str], unused_devices: Iterable[str]) -> None:
        """Record whether one process drew any sample, and which devices it left unused.

        The arguments are as in ``WorkerFinished``.
        """
        self._sample_counters.update(sample_counters)
        self._unused_devices.intersection_update(unused_devices)

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def stop_reason(self) -> str:
        """Return why no more tests should be started, or ``""`` if the run goes on."""
        limit = self.max_failures
        if not self._stop_reason and limit and len(self.reporter.stats.failures) >= limit:
            return FAILED_FAST if limit == 1 else f"the run stopped after {limit} failures"
        return self._stop_reason

    def finish(self) -> int:
        """Audit the expectations, complete the reports, and return the exit status."""
        config, plan, stopped = self.config, self.plan, self.stop_reason()
        if not config.lists_only:
            has_names = any(file.names for file in plan.files)
            is_filtered = config.filters_tests or config.sample is not None or config.last_failed
            is_full = not (stopped or has_names or is_filtered or config.shard)
            has_all_files = config.searches_folders and config.suite is None
            for text in self._audit.finish(is_full=is_full, has_all_files=has_all_files):
                self.reporter(Notice(text))
        unused = [] if config.lists_only or config.last_failed else list(self._unused_devices)
        # If another shard has more files, they may use the device. `devtest report` then decides.
        lacks_device = bool(unused) and plan.has_every_file
        lacks_sample = config.sample is not None and self._sample_counters == {"unmet"}
        return self.reporter.finish(
            stopped=stopped, checked_nothing=lacks_device or lacks_sample, unused_devices=unused
        )


def report_files(config: RunConfig, events_kind: ReportKind = EVENTS) -> list[ReportFile]:
    """Return the report files that ``config`` asks for."""
    if config.baseline and not config.html:
        raise UsageError("--baseline affects only the HTML report. Add --html FILE.")
    names = ((events_kind, config.events), (JUNIT, config.junit), (PAGE, config.html))
    return [kind.at(name) for kind, name in names if name is not None]
