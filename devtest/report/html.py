"""``--html``: one page that needs no other file and runs no script."""

import datetime
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jinja2

from devtest._base.events import (
    EXIT_PASSED,
    FAILING_OUTCOMES,
    Event,
    Notice,
    RunFinished,
    RunStarted,
    SessionError,
    TestFinished,
)
from devtest.report.junit import printable
from devtest.report.matrix import LEGEND, Matrix
from devtest.report.reader import read_events
from devtest.report.stats import RunStats

# Past these numbers a list is plain text, which a browser lays out at once however long it is.
_MOST_IN_FULL = 300
_MOST_REASONS = 200
_LONGEST_TEXT = 20_000
_SLOWEST = 20

Key = tuple[str, str]


class Failure(NamedTuple):
    result: TestFinished

    @property
    def headline(self) -> str:
        incident = next((i for i in self.result.incidents if i.outcome in FAILING_OUTCOMES), None)
        if incident is None:
            return self.result.outcome
        first_line = incident.message.strip().partition("\n")[0][:200]
        return ": ".join(filter(None, (incident.type, first_line)))

    @property
    def rerun(self) -> str:
        return self.result.incidents[0].rerun if self.result.incidents else ""

    @property
    def text(self) -> str:
        parts = (f"{i.subtest}\n{i.text}".strip("\n") for i in self.result.incidents if i.text)
        return "\n\n".join(parts).replace(f"\nRerun: {self.rerun}", "")


class Page:
    """``baseline`` holds the event streams of an earlier run."""

    def __init__(self, tally: RunStats, baseline: Iterable[Path] = ()) -> None:
        self._tally = tally
        self._matrix = Matrix()
        self._results: dict[Key, TestFinished] = {}
        self._remarks: list[str] = []
        self._earlier: dict[Key, tuple[str, float]] | None = None
        for stream in baseline:
            results = (event for event in read_events(stream) if type(event) is TestFinished)
            self._earlier = self._earlier or {}
            self._earlier.update({r[:2]: (r.outcome, r.seconds) for r in results})

    def __call__(self, event: Event) -> None:
        self._matrix(event)
        if type(event) is TestFinished:
            self._results[event.file, event.name] = event
        elif type(event) is Notice:
            self._remarks.append(event.text)
        elif type(event) is RunStarted:
            self._time = datetime.datetime.fromtimestamp(event.time).astimezone()

    def render(self, end: RunFinished) -> bytes:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(printable=printable, names=_names)
        failures = _every_kind_first([Failure(_as_result(event)) for event in self._tally.red])
        shown, others = failures[:_MOST_IN_FULL], failures[_MOST_IN_FULL:]
        results = self._results.values()
        page = environment.get_template("page.html").render(
            verdict=self._tally.verdict(end.status),
            is_green=end.status == EXIT_PASSED,
            tally=self._tally,
            time=f"{self._time:%Y-%m-%d %H:%M %Z}",
            seconds=end.seconds,
            remarks=self._remarks,
            failures=shown,
            other_count=len(others),
            other_failures="\n".join(
                f"{f.result.file}::{f.result.name}  {f.headline}\n    {f.rerun}" for f in others
            ),
            anchors={f.result.facets: number for number, f in reversed(list(enumerate(shown)))},
            tables=list(self._matrix.tables()),
            legend=LEGEND,
            reasons=self._reasons(),
            slowest=heapq.nlargest(_SLOWEST, results, key=lambda result: result.seconds),
            changes=self._changes(),
            longest=_LONGEST_TEXT,
        )
        return page.encode(errors="backslashreplace")

    def _reasons(self) -> list[tuple[str, str, list[Key]]]:
        """Group the tests that were skipped, excused or not run, the largest group first."""
        groups: defaultdict[tuple[str, str], list[Key]] = defaultdict(list)
        for key, result in self._results.items():
            if result.outcome in ("skipped", "expected_failure", "not_run"):
                groups[result.outcome.replace("_", " "), result.reason].append(key)
        ranked = sorted(((*kind, keys) for kind, keys in groups.items()), key=lambda g: -len(g[2]))
        rest = [
            (file, f"{name}  {why}") for _, why, ks in ranked[_MOST_REASONS:] for file, name in ks
        ]
        return ranked[:_MOST_REASONS] + [("", "other reasons", rest)] * bool(rest)

    def _changes(self) -> dict[str, list[Key]] | None:
        if self._earlier is None:
            return None
        kinds = ("Newly failing", "No longer checked", "Gone", "Much slower", "Now passing", "New")
        changes: dict[str, list[Key]] = {kind: [] for kind in kinds}
        changes["Gone"] = [key for key in self._earlier if key not in self._results]
        for key, now in self._results.items():
            before, seconds = self._earlier.get(key, (None, 0.0))
            if now.outcome in FAILING_OUTCOMES:
                changes["Newly failing"] += [key] * (before not in FAILING_OUTCOMES)
            elif before is None:
                changes["New"].append(key)
            elif now.outcome != "passed":
                changes["No longer checked"] += [key] * (
                    before == "passed" or before in FAILING_OUTCOMES
                )
            elif before != "passed":
                changes["Now passing"].append(key)
            elif now.seconds > 2 * seconds + 1:
                times = f"{seconds:.1f} s, now {now.seconds:.1f} s"
                changes["Much slower"].append((now.file, f"{now.name}  {times}"))
        return {kind: keys for kind, keys in changes.items() if keys}


def _as_result(event: TestFinished | SessionError) -> TestFinished:
    return event if isinstance(event, TestFinished) else event.as_result()


def _every_kind_first(failures: list[Failure]) -> list[Failure]:
    """Order a flood of failures so that those shown in full are not all the same one."""
    if len(failures) <= _MOST_IN_FULL:
        return failures
    kinds: defaultdict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        kinds[re.sub(r"\d+", "", failure.headline)].append(failure)
    ranked = (zip(itertools.count(), kind) for kind in kinds.values())
    return [failure for _, failure in sorted(itertools.chain(*ranked), key=lambda pair: pair[0])]


def _names(keys: list[Key]) -> str:
    return printable("\n".join(map("::".join, keys)), limit=None)
