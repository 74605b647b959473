"""What every run does, with workers or without: plan, report, and decide the exit status."""

import hashlib
import os.path
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from devtest._base.events import FAILED_FAST, Listener, Notice, TestsCollected
from devtest._base.settings import RunConfig
from devtest.errors import UsageError, suggestion
from devtest.expectations.audit import ExpectationAudit
from devtest.report.console import ConsoleOptions
from devtest.report.files import EVENTS, JUNIT, PAGE, ReportKind
from devtest.report.reporter import ReportOptions, RunReporter
from devtest.report.timings import read_timings
from devtest.runner import shards, suites
from devtest.runner.protocol import TestFile


class RunPlan:
    """The files and tests that this machine runs, given ``--suite`` and ``--shard``.

    Attributes:
        files: The files that have tests for this shard.
        estimates: The expected seconds, if known, of each file of all the shards.
        timings: The recorded seconds of each test, by file.
        disabled: The reason for each file that is reported as a skip without being imported.
        fingerprint: A hash that is equal in all shards that divide the tests in the same way.
    """

    def __init__(self, files: Sequence[TestFile], config: RunConfig) -> None:
        if config.shard and config.last_failed:
            raise UsageError("--last-failed differs between machines. Use it without --shard.")
        self.shard, self.shard_count = config.shard or (0, 0)
        self.notices: list[str] = []
        self.disabled: dict[str, str] = {}
        has_use_for_timings = config.shard or config.jobs
        self.timings = self._read_timings(config.timings if has_use_for_timings else None)
        self.estimates = self._estimate([file.path for file in files], config)
        self.files = [file for file in files if file.path in self.estimates]
        self.fingerprint = ""
        if config.shard:
            self._splits = shards.divide(self.estimates, self.timings, self.shard_count)
            self.files = [f for f in self.files if self._splits[f.path].has_tests_for(self.shard)]
            names = sorted((file.path, file.names) for file in files if file.names)
            filters = config.keywords, config.devices, config.dtypes, config.ops
            samples = config.only_op_tests, config.sample, config.seed
            self.fingerprint = shards.fingerprint(self._splits, filters, samples, names)

    def select(
        self, path: str, module: str, names: list[str], numbering: dict[str, str]
    ) -> TestsCollected:
        """Return the event that lists those of a file's tests that this shard runs."""
        if not self.shard:
            return TestsCollected(path, module, names)
        ours = self._splits[path].tests_of(names, self.shard)
        digest = hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()[:12]
        tests = [name for name in names if name in ours]
        return TestsCollected(path, module, tests, len(names), digest, numbering)

    def _read_timings(self, file: str | None) -> dict[str, dict[str, float]]:
        """A missing file is allowed, since a project has none before its first run.

        If only some shards lack it, their fingerprints differ and ``devtest report`` fails.
        """
        if file is None:
            return {}
        path = Path(file)
        if os.path.exists(path):
            return read_timings(path)
        siblings = (other.name for other in path.parent.glob("*.json*"))
        self.notices.append(
            f"--timings: {path} does not exist, so tests are divided without timings. "
            f"`devtest report --timings {path}` writes it.{suggestion(path.name, siblings)}"
        )
        return {}

    def _estimate(self, paths: list[str], config: RunConfig) -> dict[str, float | None]:
        if config.suite is None:
            if config.nightly:
                raise UsageError("--nightly adds to a suite. Name one with --suite.")
            return {path: suites.estimated_seconds(path) if self.shard else None for path in paths}
        members = suites.members(paths, config.suite, config.nightly, config.requested_devices)
        self.disabled = {path: each.disabled for path, each in members.items() if each.disabled}
        return {path: 1e-5 if each.disabled else each.est_time for path, each in members.items()}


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
        self._report_options = ReportOptions(None) if silent else report_options(config)
        updates = config.update_expectations and not silent
        self._audit = ExpectationAudit(config.expectations, updates=updates)
        self._listeners: list[Listener] = [*listeners, self._audit]
        self._stop_reason = ""

    def __enter__(self) -> Self:
        """Start the clock, and open the reports."""
        self.reporter = RunReporter(
            self._report_options,
            self._listeners,
            jobs=self.config.jobs,
            notices=self.plan.notices,
            seed=self.config.seed,
            shard=self.plan.shard,
            shards=self.plan.shard_count,
            plan=self.plan.fingerprint,
        ).__enter__()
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


def report_options(config: RunConfig, events_kind: ReportKind = EVENTS) -> ReportOptions:
    """Return the console's settings and the report files that ``config`` asks for."""
    if config.baseline and not config.html:
        raise UsageError("--baseline is for the page. Add --html FILE.")
    console = ConsoleOptions(
        config.verbosity, config.buffer, config.durations, not config.lists_only
    )
    names = ((events_kind, config.events), (JUNIT, config.junit), (PAGE, config.html))
    events, junit, html = (None if name is None else kind.at(name) for kind, name in names)
    return ReportOptions(console, events, junit, html, tuple(map(Path, config.baseline)))
