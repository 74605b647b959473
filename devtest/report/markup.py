"""The reports in markup: JUnit XML for ``--junit``, and the HTML page for ``--html``.

Both are rendered from all the events at the end of a run. The page is self-contained, has no
scripts, and comes from the template ``page.html``.
"""

import heapq
import os.path
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree as xml

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, PASSING_OUTCOMES, Event, TestFinished
from devtest._base.simulation import summaries_of
from devtest.report.stats import LEGEND, NO_DTYPE, RunStats, matrix_tables

_MAX_TEXT_LENGTH = 2**20  # libxml2 refuses a node of 10 MB.
_ILLEGAL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLOR_CODES = re.compile("\x1b\\[[0-9;]*m")


def markup_safe(text: str, limit: int | None = _MAX_TEXT_LENGTH) -> str:
    """Escape the characters that XML and HTML cannot hold, and cut the middle from a long text."""
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters cut] {text[-limit // 2 :]}"
    if text.isprintable():
        return text
    return _ILLEGAL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], _COLOR_CODES.sub("", text))


# JUnit XML

_MAX_MESSAGE_LENGTH = 2000
_COUNTED_ELEMENTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(log: list[Event], start: events.RunStarted, end: events.RunFinished) -> bytes:
    """Return a ``testsuite`` for each file, with a ``testcase`` for each test and session error."""
    files: defaultdict[str, list[TestFinished]] = defaultdict(list)
    for event in log:
        if type(event) is TestFinished:
            files[event.file].append(event)
        elif type(event) is events.SessionError:
            files[event.file].append(event.as_result())
    outcomes = {result.outcome for results in files.values() for result in results}
    root = xml.Element("testsuites", name="devtest")
    root.extend(_suite_element(file, results, start) for file, results in files.items())
    if message := _hidden_failure(end, outcomes):
        error = events.SessionError("devtest", "run", events.FailureInfo.from_message(message))
        root.append(_suite_element("devtest", [error.as_result()], start))
    for counter in ("tests", "failures", "errors"):
        root.set(counter, str(sum(int(suite.attrib[counter]) for suite in root)))
    root.set("time", f"{time.time() - start.time:.3f}")
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _hidden_failure(end: events.RunFinished, outcomes: set[events.Outcome]) -> str | None:
    """Return why the run did not pass, if its test cases alone would suggest that it did."""
    if end.interrupted:
        return "The run was interrupted."
    if end.status == events.EXIT_PASSED or outcomes & FAILING_OUTCOMES:
        return None
    if end.status != events.EXIT_NO_TESTS:
        return "Some tests were not run."
    return "The run checked nothing that was asked for." if outcomes & PASSING_OUTCOMES else None


def _suite_element(file: str, results: list[TestFinished], start: events.RunStarted) -> xml.Element:
    suite = xml.Element("testsuite", name=markup_safe(file), tests=str(len(results)))
    # Class names include the folder, or CI systems would merge files of the same name.
    package = ".".join(part for part in Path(os.path.splitext(file)[0]).parts if part != "..")
    suite.extend(_case_element(package.lstrip("/\\."), result) for result in results)
    tags = Counter(case[0].tag for case in suite if len(case))
    suite.attrib.update({counter: str(tags[tag]) for counter, tag in _COUNTED_ELEMENTS.items()})
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    suite.set("timestamp", time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start.time)))
    if summaries := summaries_of([start.simulation, *(result.simulation for result in results)]):
        properties = xml.Element("properties")
        for summary in summaries:
            xml.SubElement(properties, "property", name="simulation", value=markup_safe(summary))
        suite.insert(0, properties)
    return suite


def _case_element(package: str, result: TestFinished) -> xml.Element:
    cls, name = events.split_name(result.name)
    classname = markup_safe(f"{package}.{cls}" if cls else package)
    case = xml.Element("testcase", classname=classname, name=markup_safe(name))
    case.set("time", f"{result.seconds:.3f}")
    tag = events.OUTCOMES[result.outcome].junit_element
    if result.outcome in FAILING_OUTCOMES:
        # Many readers accept only one failure for each case, so the subtests share an element.
        failures = [i for i in result.incidents if i.outcome in FAILING_OUTCOMES]
        placeholder = events.FailureInfo(result.outcome, "", result.outcome, "")
        first = failures[0] if failures else placeholder
        message = markup_safe(first.message, _MAX_MESSAGE_LENGTH)
        element = xml.SubElement(case, tag, message=message, type=markup_safe(first.type))
        texts = (f"{failure.subtest}\n{failure.text}".lstrip("\n") for failure in failures)
        element.text = markup_safe("\n".join(texts))
    elif tag:
        label = "" if result.outcome == tag else events.outcome_label(result.outcome)
        message = ": ".join(filter(None, (label, result.reason)))
        xml.SubElement(case, tag, message=markup_safe(message, _MAX_MESSAGE_LENGTH))
    if result.output:
        xml.SubElement(case, "system-out").text = markup_safe(result.output)
    return case


# The HTML page

# Entries beyond these two limits go in one block of plain text, which a browser lays out quickly.
_MAX_TRACEBACKS = 300
_MAX_REASONS = 200
_MAX_PAGE_TEXT_LENGTH = 20_000
_SLOWEST_TESTS = 20
_CHANGE_KINDS = ("Newly failing", "No longer checked", "Gone", "Much slower", "Now passing", "New")


Results = dict[str, TestFinished]
"""The result of each test, by ``file::name``."""


def render_html(
    stats: RunStats,
    baseline: Results | None,
    log: list[Event],
    start: events.RunStarted,
    end: events.RunFinished,
) -> bytes:
    """Return a page with the failures, skips, slow tests and operator matrix of a run.

    If there is a ``baseline`` from an earlier run, the page also lists what has changed since.
    """
    import jinja2  # Only here, so that --junit does not pay for the import.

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
        notices=[*stats.simulation_summaries(), *(e.text for e in log if type(e) is events.Notice)],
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
        max_length=_MAX_PAGE_TEXT_LENGTH,
    )
    return page.encode(errors="backslashreplace")


def results_in(log: Iterable[Event]) -> Results:
    return {_test_id(event): event for event in log if type(event) is TestFinished}


def _group_by_reason(results: Results) -> list[tuple[str, str, list[str]]]:
    """Group the tests that neither passed nor failed by outcome and reason, largest first."""
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for test, result in results.items():
        if result.outcome not in PASSING_OUTCOMES and result.outcome not in FAILING_OUTCOMES:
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
        elif now.outcome not in PASSING_OUTCOMES:
            if before in PASSING_OUTCOMES or before in FAILING_OUTCOMES:
                changes["No longer checked"].append(test)
        elif before not in PASSING_OUTCOMES:
            changes["Now passing"].append(test)
        elif bool(now.simulation) != bool(baseline[test].simulation):
            continue  # Their times cannot be compared.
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
    return markup_safe(text.replace(f"\n{note}", ""), _MAX_PAGE_TEXT_LENGTH)


def _interleave_kinds(failures: list[TestFinished]) -> list[TestFinished]:
    """Put one failure with each headline first, then a second, so that all kinds are shown."""
    seen: Counter[str] = Counter()

    def rank_within_kind(result: TestFinished) -> int:
        kind = re.sub(r"\d+", "", _headline(result))
        seen[kind] += 1
        return seen[kind]

    return sorted(failures, key=rank_within_kind)
