"""A supervised run, from its options to its exit status."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from devtest._base import settings
from devtest._base.events import Listener, Notice
from devtest.cli import options
from devtest.errors import UsageError, unknown_op
from devtest.expectations.audit import ExpectationAudit
from devtest.report.reporter import ReportOptions, RunReporter
from devtest.runner import resources
from devtest.runner.protocol import Request, Selection, TestFile
from devtest.runner.session import RunPlan
from devtest.runner.supervisor.history import FileHistory, History
from devtest.runner.supervisor.job import FileJob, Priorities
from devtest.runner.supervisor.scheduler import Interrupts, Scheduler
from devtest.runner.supervisor.server import Server
from devtest.runner.supervisor.watcher import FileWatcher


def run(
    sources: Sequence[TestFile], arguments: argparse.Namespace, listeners: Iterable[Listener] = ()
) -> int:
    """Run ``sources`` once, as the command line asks, and return the exit status."""
    with Supervisor(sources, arguments) as runner:
        return runner.run(sources, options.outputs_from(arguments), listeners)


class Supervisor:
    """Keeps a server for any number of runs."""

    def __init__(
        self, sources: Sequence[TestFile], arguments: argparse.Namespace, *, repeats: bool = False
    ) -> None:
        if settings.text("TORCHELASTIC_RUN_ID"):
            raise UsageError(
                "Under torchrun each process runs the tests itself. Use `torchrun test_foo.py` "
                "or `torchrun -m pytest`, without workers."
            )
        timeout = options.DEFAULT_TIMEOUT if arguments.timeout is None else arguments.timeout
        request = options.request_from(arguments)
        self.request = request._replace(options=request.options._replace(timeout=timeout or None))
        self.only_failures: bool = getattr(arguments, "last_failed", False)
        self.interrupts = Interrupts(lets_tests_finish=getattr(arguments, "catch", False))
        # An edit to an expectation moves the lines that another process would go by.
        jobs = (
            1 if settings.flag("EXPECTTEST_ACCEPT") else arguments.jobs or resources.default_jobs()
        )
        self._arguments = arguments
        paths = getattr(arguments, "paths", ())
        self._searches_folders = arguments.suite is None and any(map(os.path.isdir, paths))
        self._history = History()
        self._records: dict[str, FileHistory] = {}
        # It takes as long as torch itself, which is worth it if workers would each import it.
        users = sum(self._record(source).uses_dynamo for source in sources)
        self._server = Server(jobs, preloads_dynamo=repeats or users > jobs)
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._undo.enter_context(self.interrupts)
        self._undo.enter_context(self._server)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def run(
        self,
        sources: Sequence[TestFile],
        outputs: ReportOptions,
        listeners: Iterable[Listener] = (),
        watcher: FileWatcher | None = None,
    ) -> int:
        request = self.request._replace(tracks_files=watcher is not None)
        plan = RunPlan(sources, self._arguments, request)
        is_whole = request.is_unfiltered and not (plan.count or any(s.names for s in sources))
        has_all_files = len(plan.sources) == len(plan.estimates)
        sources, workers = plan.sources, self._server.jobs
        priorities = Priorities(workers, plan, watcher is not None, self._has_failures(sources))
        audit = ExpectationAudit(request.options.expectations, updates=request.updates_expectations)
        facts = {"seed": request.options.seed, **plan.facts}
        with RunReporter(outputs, [*listeners, audit], jobs=workers, **facts) as reports:
            jobs = list(self._jobs(sources, priorities, reports))
            supervisor = Scheduler(self._server, jobs, request, reports, self.interrupts)
            if watcher:
                supervisor.on_opened, supervisor.is_stale = watcher.add, watcher.code_changed
            supervisor.run()
            if not request.only_describes:
                self._remember(jobs, is_complete=not supervisor.stopped)
                is_full = is_whole and not (supervisor.stopped or priorities.only_failures)
                for text in audit.conclude(is_full=is_full, has_all_files=self._searches_folders):
                    reports(Notice(text))
            if reports.tally.collected and not (
                supervisor.stopped or reports.tally.red or plan.count
            ):
                _check_ops(request, jobs)
            is_partial = request.only_describes or priorities.only_failures
            unused = set() if is_partial else supervisor.unused_devices
            # Another shard may have the tests of a device. `devtest report` then decides.
            lacks_device = bool(unused) and has_all_files
            return reports.conclude(
                stopped=supervisor.stopped,
                checked_nothing=lacks_device or options.lacks_sample(request, supervisor.samples),
                unused_devices=unused,
            )

    def _record(self, source: TestFile) -> FileHistory:
        if source.file not in self._records:
            self._records[source.file] = self._history.load(source.file)
        return self._records[source.file]

    def _has_failures(self, sources: Sequence[TestFile]) -> bool:
        if not self.only_failures or any(self._record(source).is_red for source in sources):
            return self.only_failures
        print("No failure is on record, so every test is run.", file=sys.stderr)
        return False

    def _jobs(
        self, sources: Sequence[TestFile], priorities: Priorities, emit: Listener
    ) -> Iterator[FileJob]:
        def rank(source: TestFile) -> tuple[bool, float, int]:
            """The longest goes first, and one that was never timed may be the longest."""
            record = self._record(source)
            is_urgent = priorities.failures_first and record.is_red
            if priorities.jobs == 1:
                return not is_urgent, 0, 0
            known = record.seconds or priorities.plan.timings.get(source.file, {})
            seconds = sum(known.values()) or priorities.plan.estimates[source.file] or math.inf
            return not is_urgent, -seconds, -_size(source.file)

        for source in sorted(sources, key=rank):
            if self._record(source).is_red or not priorities.only_failures:
                for lane in resources.device_groups(self.request.selection.devices):
                    job = FileJob(source, lane, self._record(source), priorities, emit)
                    if not (reason := priorities.plan.disabled.get(source.file)):
                        yield job
                    elif lane.takes_plain_tests:
                        job.skip_whole(f"Disabled: {reason}")

    def _remember(self, jobs: Sequence[FileJob], *, is_complete: bool) -> None:
        by_file: dict[str, list[FileJob]] = {}
        for job in jobs:
            by_file.setdefault(job.source.file, []).append(job)
        for lanes in by_file.values():
            record, is_broken = lanes[0].record, any(job.has_problems for job in lanes)
            is_whole = self.request.selection == Selection() and not lanes[0].source.names
            if is_complete and is_whole and not is_broken:
                classes = (names for job in lanes if job.found for names in job.found.classes)
                record.forget_all_but({name for names in classes for name in names})
            record.is_broken = is_broken or (record.is_broken and not (is_complete and is_whole))
        self._history.save({file: lanes[0].record for file, lanes in by_file.items()})


def _size(file: str) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0


def _check_ops(request: Request, jobs: Sequence[FileJob]) -> None:
    known = {name for job in jobs if job.found for name in job.found.ops}
    for name in request.selection.ops:
        if name not in known:
            raise unknown_op(name, known)
