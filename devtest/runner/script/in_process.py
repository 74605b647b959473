"""Running a module's tests in this process, as unittest does."""

import argparse
import contextlib
import faulthandler
import signal
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from devtest._base import settings
from devtest._base.events import (
    CUT_SHORT,
    FAILED_FAST,
    INTERRUPTED,
    FailureInfo,
    Notice,
    SessionError,
    TestFinished,
    TestParams,
    TestsCollected,
)
from devtest._base.running_test import sample_totals
from devtest.cli import options
from devtest.core import background, faults
from devtest.core.accounting import account_for
from devtest.core.generation.parameters import order_fingerprints
from devtest.devices import selection
from devtest.distributed import torchrun
from devtest.errors import UsageError
from devtest.expectations.audit import ExpectationAudit
from devtest.report.reporter import ReportOptions, RunReporter
from devtest.runner import exit_guard
from devtest.runner.protocol import Phase, TestFile
from devtest.runner.worker.collection import TestItem, collect, has_expectations
from devtest.runner.worker.executor import UnittestBackend, late_problems, showing_warnings
from devtest.runner.worker.filters import TestFilter

__unittest = True


def run(module: types.ModuleType, source: TestFile, arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    launch, request = torchrun.join(), options.request_from(arguments)
    leads = not launch or launch.is_leader
    outputs = options.outputs_from(arguments) if leads else ReportOptions(None)
    audit = ExpectationAudit(
        request.options.expectations, updates=request.updates_expectations and leads
    )
    with contextlib.ExitStack() as undo:
        undo.enter_context(settings.using(request.options._replace(command=source.command)))
        wanted = TestFilter.of(request.selection)
        account_for(module)
        found = collect(module, source.names, wanted)
        entries, unmatched = found.entries, found.unmatched
        if unmatched:
            raise UsageError(next(iter(unmatched.values())))
        if entries:
            wanted.check_ops()
        audits = [audit] if has_expectations(entries) or request.updates_expectations else []
        collected = TestsCollected(source.file, module.__name__, [entry.name for entry in entries])
        facts: dict[str, Any] = {}
        if arguments.shard:
            from devtest.runner.session import RunPlan

            plan = RunPlan([source], arguments, request)
            collected, facts = plan.share(*collected[:3], order_fingerprints()), plan.facts
            ours = set(collected.tests)
            entries = [entry for entry in entries if entry.name in ours]
        reports = RunReporter(outputs, audits, jobs=0, seed=request.options.seed, **facts)
        undo.enter_context(reports)(collected)
        audience = _Audience(source.file, reports, announces=arguments.verbosity > 1)
        performer = UnittestBackend(
            source.file, request, audience, has_facets=bool(outputs.events or audits)
        )
        performer.recorder.buffer = arguments.buffer
        if arguments.catch:
            unittest.installHandler()
        unittest.registerResult(performer.recorder)
        samples_before = sample_totals.copy()
        with showing_warnings(), _last_words(), background.watching():
            stopped = _run_all(entries, performer, audience)
        for problem in late_problems(source.file):
            reports(problem)
        if launch:
            reds = {event.name: _text_of(event) for event in reports.tally.red}
            for name, text in launch.exchange_failures(reds).items():
                reports.complain(source.file, name, text)
        is_full = request.is_unfiltered and not (source.names or stopped or arguments.shard)
        for text in audit.conclude(is_full=is_full, has_all_files=False):
            reports(Notice(text))
        flagged = request.selection.devices
        unused = selection.unused(flagged, found.device_types()) if flagged else []
        lacks_sample = options.lacks_sample(request, sample_totals - samples_before)
        return reports.conclude(
            stopped=stopped, checked_nothing=lacks_sample or bool(unused), unused_devices=unused
        )


def _run_all(entries: list[TestItem], performer: UnittestBackend, audience: "_Audience") -> str:
    """Return why the run stopped early, if it did."""
    recorder = performer.recorder
    try:
        for entry in entries:
            performer.leave_class_for(entry)
            if recorder.shouldStop:
                break
            performer.run(entry)
        performer.finish()
        background.wait_for_threads()
    except KeyboardInterrupt:
        recorder.buffer = False  # unittest has put the streams back.
        audience.note_interrupt(recorder.incident("not_run", sys.exc_info()))
        return INTERRUPTED
    if not recorder.shouldStop:
        return ""
    if recorder.failfast and audience.reports.tally.red:
        return FAILED_FAST
    return faults.active_fault() or INTERRUPTED


class _Audience:
    def __init__(self, file: str, reports: RunReporter, *, announces: bool) -> None:
        self.reports = reports
        self.emit = reports
        self._file, self._announces = file, announces
        self._running: str | None = None

    def perform(
        self, phase: Phase, name: str, facets: TestParams, step: Callable[[], object]
    ) -> None:
        """Call ``step`` from a frame of its name, so that the stack of a crash names it."""
        if phase is Phase.TESTING:
            self._running = name
            if self._announces and self.reports.console:
                self.reports.console.announce(self._file, name)
        types.FunctionType(_NAMED_FRAME.replace(co_name=name), _NAMED_GLOBALS)(step)
        self._running = None

    def take_output(self) -> str:
        return ""

    def note_interrupt(self, incident: FailureInfo) -> None:
        if self._running:
            self.emit(TestFinished(self._file, self._running, "not_run", 0, CUT_SHORT, (incident,)))


_NAMED_GLOBALS = {"__unittest": True, "__name__": __name__}
_NAMED_FRAME = (lambda step: step()).__code__.replace(co_filename="<the running test>")


@contextlib.contextmanager
def _last_words() -> Iterator[None]:
    """Have a stack shown if the process crashes, is told to end, or exits early."""
    with contextlib.ExitStack() as undo:
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
            undo.callback(faulthandler.disable)
        if hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, 2, chain=True)
            undo.callback(faulthandler.unregister, signal.SIGTERM)
        undo.enter_context(exit_guard.failing_on_exit())
        yield


def _text_of(event: TestFinished | SessionError) -> str:
    incidents = event.incidents if isinstance(event, TestFinished) else [event.incident]
    return "\n".join(incident.text for incident in incidents)
