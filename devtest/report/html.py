"""``--html``: a self-contained page without scripts, rendered from the template ``page.html``."""

import datetime
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import jinja2

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, TestFinished
from devtest.report.junit import markup_safe
from devtest.report.matrix import LEGEND, NO_DTYPE, OpMatrix
from devtest.report.reader import read_events
from devtest.report.stats import RunStats

# Beyond these two limits the rest is one block of plain text, which a browser lays out quickly.
_MAX_TRACEBACKS = 300
_MAX_REASONS = 200
_MAX_TEXT_LENGTH = 20_000
_SLOWEST_TESTS = 20
_CHANGE_KINDS = ("Newly failing", "No longer checked", "Gone", "Much slower", "Now passing", "New")


class HtmlReport:
    """Shows failures, skips, slow tests, the operator matrix, and changes since an earlier run.

    Args:
        stats: The totals of the run.
        baseline: The event streams of the earlier run, if there is one.
    """

    def __init__(self, stats: RunStats, baseline: Sequence[Path] = ()) -> None:
        self._stats = stats
        self._matrix = OpMatrix()
        self._results: dict[str, TestFinished] = {}
        self._notices: list[str] = []
        self._has_baseline = bool(baseline)
        self._baseline = {
            _test_id(event): (event.outcome, event.seconds)
            for stream in baseline
            for event in read_events(stream)
            if type(event) is TestFinished
        }

    def __call__(self, event: events.Event) -> None:
        self._matrix(event)
        if type(event) is TestFinished:
            self._results[_test_id(event)] = event
        elif type(event) is events.Notice:
            self._notices.append(event.text)
        elif type(event) is events.RunStarted:
            self._time = datetime.datetime.fromtimestamp(event.time).astimezone()

    def render(self, end: events.RunFinished) -> bytes:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(
            markup_safe=markup_safe,
            lines=lambda lines: markup_safe("\n".join(lines), limit=None),
            test_id=_test_id,
            headline=_headline,
            rerun=_rerun_command,
            traceback=lambda result: markup_safe(_traceback(result), _MAX_TEXT_LENGTH),
        )
        failures = self._stats.failures
        if len(failures) > _MAX_TRACEBACKS:
            failures = _interleave_kinds(failures)
        shown, others = failures[:_MAX_TRACEBACKS], failures[_MAX_TRACEBACKS:]
        page = environment.get_template("page.html").render(
            summary=self._stats.summary_line(end.status),
            passed=end.status == events.EXIT_PASSED,
            stats=self._stats,
            time=f"{self._time:%Y-%m-%d %H:%M %Z}",
            seconds=end.seconds,
            notices=self._notices,
            changes=self._changes() if self._has_baseline else None,
            failures=shown,
            other_failures=[
                f"{_test_id(r)}  {_headline(r)}\n    {_rerun_command(r)}" for r in others
            ],
            # Each cell of the matrix links to its first failure.
            anchors={result.params: number for number, result in reversed(list(enumerate(shown)))},
            tables=list(self._matrix.tables()),
            legend=LEGEND,
            no_dtype=NO_DTYPE,
            reasons=self._group_by_reason(),
            slowest=heapq.nlargest(_SLOWEST_TESTS, self._results.values(), key=lambda r: r.seconds),
            max_length=_MAX_TEXT_LENGTH,
        )
        return page.encode(errors="backslashreplace")

    def _group_by_reason(self) -> list[tuple[str, str, list[str]]]:
        """Group the tests that neither passed nor failed by outcome and reason, largest first."""
        groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for test, result in self._results.items():
            if result.outcome != "passed" and result.outcome not in FAILING_OUTCOMES:
                groups[events.outcome_label(result.outcome), result.reason].append(test)
        ranked = sorted(((*key, tests) for key, tests in groups.items()), key=lambda g: -len(g[2]))
        if rest := [f"{test}  {why}" for _, why, tests in ranked[_MAX_REASONS:] for test in tests]:
            ranked[_MAX_REASONS:] = [("", "other reasons", rest)]
        return ranked

    def _changes(self) -> dict[str, list[str]]:
        """List the tests whose result differs from the baseline's, by kind of change."""
        changes: dict[str, list[str]] = {kind: [] for kind in _CHANGE_KINDS}
        changes["Gone"] = [test for test in self._baseline if test not in self._results]
        for test, now in self._results.items():
            before, seconds = self._baseline.get(test, (None, 0.0))
            if now.outcome in FAILING_OUTCOMES:
                if before not in FAILING_OUTCOMES:
                    changes["Newly failing"].append(test)
            elif before is None:
                changes["New"].append(test)
            elif now.outcome != "passed":
                if before == "passed" or before in FAILING_OUTCOMES:
                    changes["No longer checked"].append(test)
            elif before != "passed":
                changes["Now passing"].append(test)
            elif now.seconds > 2 * seconds + 1:
                changes["Much slower"].append(f"{test}  {seconds:.1f} s, now {now.seconds:.1f} s")
        return {kind: tests for kind, tests in changes.items() if tests}


def _test_id(result: TestFinished) -> str:
    return f"{result.file}::{result.name}"


def _headline(result: TestFinished) -> str:
    """Return the type of a test's first failure, and the first line of its message."""
    for incident in result.incidents:
        if incident.outcome in FAILING_OUTCOMES:
            first_line = incident.message.strip().partition("\n")[0][:200]
            return ": ".join(filter(None, (incident.type, first_line)))
    return result.outcome


def _rerun_command(result: TestFinished) -> str:
    return result.incidents[0].rerun if result.incidents else ""


def _traceback(result: TestFinished) -> str:
    """Join a test's tracebacks, without the rerun command, which the page shows separately."""
    text = "\n\n".join(f"{i.subtest}\n{i.text}".strip("\n") for i in result.incidents if i.text)
    return text.replace(f"\n{events.RerunNote.for_command(_rerun_command(result))}", "")


def _interleave_kinds(failures: list[TestFinished]) -> list[TestFinished]:
    """Put one failure of each kind first, then a second of each, so that every kind is shown."""
    seen: Counter[str] = Counter()

    def rank_within_kind(result: TestFinished) -> int:
        kind = re.sub(r"\d+", "", _headline(result))
        seen[kind] += 1
        return seen[kind]

    return sorted(failures, key=rank_within_kind)
