"""``--html``: a self-contained page without scripts, rendered from the template ``page.html``."""

import heapq
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import jinja2

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, Event, RunFinished, RunStarted, TestFinished
from devtest.report.junit import markup_safe
from devtest.report.stats import LEGEND, NO_DTYPE, RunStats, matrix_tables

# Beyond these two limits the rest is one block of plain text, which a browser lays out quickly.
_MAX_TRACEBACKS = 300
_MAX_REASONS = 200
_MAX_TEXT_LENGTH = 20_000
_SLOWEST_TESTS = 20
_CHANGE_KINDS = ("Newly failing", "No longer checked", "Gone", "Much slower", "Now passing", "New")


Results = dict[str, TestFinished]
"""The result of each test, by ``file::name``."""


def render_html(
    stats: RunStats,
    baseline: Results | None,
    log: list[Event],
    start: RunStarted,
    end: RunFinished,
) -> bytes:
    """Return a page with the failures, skips, slow tests and operator matrix of a run.

    If there is a ``baseline`` from an earlier run, the page also lists what has changed since.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        markup_safe=markup_safe,
        lines=lambda lines: markup_safe("\n".join(lines), limit=None),
        test_id=_test_id,
        headline=_headline,
        rerun=_rerun_command,
        traceback=_traceback,
    )
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    results, failures = results_in(log), stats.failures
    if len(failures) > _MAX_TRACEBACKS:
        failures = _interleave_kinds(failures)
    shown, others = failures[:_MAX_TRACEBACKS], failures[_MAX_TRACEBACKS:]
    page = environment.from_string(template).render(
        summary=stats.summary_line(end.status),
        passed=end.status == events.EXIT_PASSED,
        stats=stats,
        time=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start.time)),
        seconds=end.seconds,
        notices=[event.text for event in log if type(event) is events.Notice],
        changes=None if baseline is None else _changes(baseline, results),
        failures=shown,
        other_failures=[f"{_test_id(r)}  {_headline(r)}\n    {_rerun_command(r)}" for r in others],
        # Each cell of the matrix links to its first failure.
        anchors={result.params: number for number, result in reversed(list(enumerate(shown)))},
        tables=matrix_tables(log),
        legend=LEGEND,
        no_dtype=NO_DTYPE,
        reasons=_group_by_reason(results),
        slowest=heapq.nlargest(_SLOWEST_TESTS, results.values(), key=lambda r: r.seconds),
        max_length=_MAX_TEXT_LENGTH,
    )
    return page.encode(errors="backslashreplace")


def results_in(log: Iterable[Event]) -> Results:
    return {_test_id(event): event for event in log if type(event) is TestFinished}


def _group_by_reason(results: Results) -> list[tuple[str, str, list[str]]]:
    """Group the tests that neither passed nor failed by outcome and reason, largest first."""
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for test, result in results.items():
        if result.outcome != "passed" and result.outcome not in FAILING_OUTCOMES:
            groups[events.outcome_label(result.outcome), result.reason].append(test)
    ranked = sorted(((*key, tests) for key, tests in groups.items()), key=lambda g: -len(g[2]))
    if rest := [f"{test}  {why}" for _, why, tests in ranked[_MAX_REASONS:] for test in tests]:
        ranked[_MAX_REASONS:] = [("", "other reasons", rest)]
    return ranked


def _changes(baseline: Results, results: Results) -> dict[str, list[str]]:
    """List the tests whose result differs from the baseline's, by kind of change."""
    changes: dict[str, list[str]] = {kind: [] for kind in _CHANGE_KINDS}
    changes["Gone"] = [test for test in baseline if test not in results]
    for test, now in results.items():
        before = baseline[test].outcome if test in baseline else None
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
        elif now.seconds > 2 * (seconds := baseline[test].seconds) + 1:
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
    note = events.RerunNote.for_command(_rerun_command(result))
    return markup_safe(text.replace(f"\n{note}", ""), _MAX_TEXT_LENGTH)


def _interleave_kinds(failures: list[TestFinished]) -> list[TestFinished]:
    """Put one failure of each kind first, then a second of each, so that every kind is shown."""
    seen: Counter[str] = Counter()

    def rank_within_kind(result: TestFinished) -> int:
        kind = re.sub(r"\d+", "", _headline(result))
        seen[kind] += 1
        return seen[kind]

    return sorted(failures, key=rank_within_kind)
