"""Summaries of a run's results: the totals, and the matrix of operator by dtype for each device."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from devtest._base import events
from devtest._base.events import FAILING_OUTCOMES, OUTCOMES, Event, TestFinished
from devtest._base.simulation import summaries_of

_STATUS_WORDS = {events.EXIT_PASSED: "OK", events.EXIT_NO_TESTS: "NO TESTS RAN"}


class RunStats:
    """A listener that counts outcomes, and checks that every collected test has exactly one.

    As in unittest, each subtest that fails or skips is counted.
    """

    def __init__(self) -> None:
        self.collected = 0
        self.ran = 0
        self.counts: Counter[events.Outcome] = Counter()
        self.not_run: Counter[str] = Counter()
        """The number of tests that were not run, by reason."""
        self.failures: list[TestFinished] = []
        """The failed tests, and the errors outside any test."""
        self.stray_results: list[TestFinished] = []
        """The results of tests that were never collected, or that already had a result."""
        self.simulations: set[str] = set()
        """The ``simulation`` of the run, and of each of its results."""
        self._pending: defaultdict[str, set[str]] = defaultdict(set)

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished:
            self._count(event)
        elif type(event) is events.TestsCollected:
            self.collected += len(event.tests)
            self._pending[event.file].update(event.tests)
        elif type(event) is events.TestDescription:  # Counted, so that `devtest list` exits with 0.
            self._count(TestFinished(event.file, event.name, "passed"))
        elif type(event) is events.SessionError:
            self.counts["error"] += 1
            self.failures.append(event.as_result())

    def _count(self, result: TestFinished) -> None:
        try:
            self._pending[result.file].remove(result.name)
        except KeyError:
            self.stray_results.append(result)
        self.simulations.add(result.simulation)
        outcome = result.outcome
        if outcome == "not_run":
            self.not_run[result.reason] += 1
            return
        self.ran += 1
        if result.incidents:
            self.counts.update(incident.outcome for incident in result.incidents)
        else:
            self.counts[outcome] += 1
        if outcome in FAILING_OUTCOMES:
            self.failures.append(result)

    def simulation_summaries(self) -> list[str]:
        """Return the lines that say that CUDA was simulated. Usually there is one, or none."""
        return summaries_of(self.simulations)

    def unreported(self) -> list[tuple[str, str]]:
        """Return the file and name of each collected test that has no result yet."""
        return [(file, name) for file, names in self._pending.items() for name in sorted(names)]

    def exit_status(self, interrupted: bool, checked_nothing: bool) -> int:
        if self.failures or self.not_run or interrupted:
            return events.EXIT_FAILED
        return events.EXIT_NO_TESTS if checked_nothing or not self.ran else events.EXIT_PASSED

    def summary_line(self, status: int) -> str:
        """Return unittest's last line, such as ``FAILED (failures=2)``."""
        details = [
            f"{info.summary_label}={self.counts[outcome]}"
            for outcome, info in OUTCOMES.items()
            if info.summary_label and self.counts[outcome]
        ]
        if status == events.EXIT_FAILED and not self.failures:
            details.insert(0, "interrupted")
        word = _STATUS_WORDS.get(status, "FAILED")
        return f"{word} ({', '.join(details)})" if details else word


# The operator matrix, which `devtest check` and `--html` show.

LEGEND = {
    "ok": "every check passed",
    "fwd": "passed, but the device lacks a kernel that some check needs, such as the backward",
    "known": "an expected failure",
    "FAIL": "a check failed",
    "none": "the device has no kernel",
    "skip": "nothing was checked",
}
"""The words that a cell can hold."""
NO_DTYPE = "other"
"""The column for tests that have an operator but no dtype."""

# torch has fewer. The limit keeps a malformed event stream from making the table huge.
_MAX_DTYPES = 100
_DTYPE_ORDER = ("bool", "uint", "int", "bfloat", "float", "complex")
_ABBREVIATIONS = {"uint": "u", "int": "i", "bfloat": "bf", "float": "f", "complex": "c"}


_Rows = dict[str, dict[str, str]]
"""``rows[op][dtype]`` is a key of ``LEGEND``."""


def matrix_tables(log: Iterable[Event]) -> Iterator[tuple[str, list[str], _Rows]]:
    """Yield each device type, its dtypes in the order of the columns, and its rows."""
    cells: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
    columns: set[str] = set()
    for event in log:
        if type(event) is TestFinished and event.params.op:
            device, dtype, op = event.params
            if dtype and len(columns) < _MAX_DTYPES:
                columns.add(dtype)
            cell = device, op, dtype if dtype in columns else NO_DTYPE
            cells[cell].add("unsupported" if event.unsupported else event.outcome)
    devices: defaultdict[str, _Rows] = defaultdict(dict)
    for (device, op, dtype), outcomes in sorted(cells.items()):
        devices[device].setdefault(op, {})[dtype] = _cell_word(outcomes)
    for device, rows in devices.items():
        yield device, sorted(set().union(*rows.values()), key=_dtype_sort_key), rows


def matrix_lines(log: Sequence[Event]) -> Iterator[str]:
    """Yield the tables as text, each followed by its totals and a legend."""
    for device, dtypes, rows in matrix_tables(log):
        heading = [device, *map(_abbreviate, dtypes)]
        body = [[op, *(row.get(dtype, ".") for dtype in dtypes)] for op, row in rows.items()]
        counts = Counter((word, d) for row in rows.values() for d, word in row.items())
        words = [word for word in LEGEND if any(counts[word, dtype] for dtype in dtypes)]
        totals = [[word, *(str(counts[word, dtype]) for dtype in dtypes)] for word in words]
        widths = [max(map(len, column)) for column in zip(heading, *body, *totals, strict=True)]
        rule = ["-" * width for width in widths]
        yield ""
        for cells in (heading, rule, *body, rule, heading, *totals):
            yield "  ".join(map(str.ljust, cells, widths)).rstrip()
        yield ""
        yield from (f"{word:<6} {LEGEND[word]}" for word in words)
    # The tables may be redirected to a file, without the summary of the run.
    for summary in summaries_of(event.simulation for event in log if type(event) is TestFinished):
        yield from ("", summary)


def _cell_word(outcomes: set[str]) -> str:
    if outcomes & FAILING_OUTCOMES:
        return "FAIL"
    if "expected_failure" in outcomes:
        return "known"
    if outcomes & events.PASSING_OUTCOMES and "not_run" not in outcomes:
        return "fwd" if "unsupported" in outcomes else "ok"
    return "none" if "unsupported" in outcomes else "skip"


def _dtype_sort_key(dtype: str) -> tuple[int, int, str]:
    kind, bits = re.match(r"([a-z]*)(\d{0,9})", dtype).groups()  # type: ignore[union-attr]
    position = _DTYPE_ORDER.index(kind) if kind in _DTYPE_ORDER else len(_DTYPE_ORDER)
    return position, int(bits or 0), dtype


def _abbreviate(dtype: str) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda kind: _ABBREVIATIONS.get(kind[0], kind[0]), dtype)
