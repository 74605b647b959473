"""What happens in a run, as data. Every report is made from these events and nothing else."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

VERSION = 1

EXIT_PASSED, EXIT_FAILED, EXIT_BAD_USAGE, EXIT_NO_TESTS = 0, 1, 2, 5
"""The exit statuses."""

INTERRUPTED = "the run was interrupted"
CUT_SHORT = "it was running when the run was interrupted"
FAILED_FAST = "the run stopped at its first failure"
"""Reasons for ``not_run``."""

UNSUPPORTED = "Unsupported: "
"""Starts the reason of a skip for which the device's lack of a kernel is to blame."""

Outcome = Literal[
    "passed", "failed", "error", "skipped", "expected_failure", "unexpected_success", "not_run"
]
FAILING_OUTCOMES: tuple[Outcome, ...] = ("error", "failed", "unexpected_success")
"""The gravest first."""


class FailureInfo(NamedTuple):
    """One thing that a test, or one of its subtests, raised. A crash counts as an error."""

    outcome: Outcome
    type: str
    message: str
    text: str
    """The traceback or stack, then the message and its notes."""
    subtest: str = ""

    def with_rerun(self, command: str) -> "FailureInfo":
        """End the text with the command that runs the test again, unless it has one."""
        if "\nRerun: " in self.text:
            return self
        return self._replace(text=f"{self.text.rstrip()}\nRerun: {command}\n")


class TestParams(NamedTuple):
    """What a test was generated for. Each is empty where it does not apply."""

    device: str = ""
    dtype: str = ""
    op: str = ""


class ExpectationUse(NamedTuple):
    """An entry of an expectations file that applied to a test."""

    path: str
    kind: str
    number: int
    """Its place among the file's entries of that kind, from 0."""
    passed: bool = False
    """Whether it expected a failure in vain."""


class RunStarted(NamedTuple):
    """The first event."""

    time: float
    argv: list[str]
    seed: int
    jobs: int
    """The number of workers, or 0 for a run in one process."""
    shard: int = 0
    shards: int = 0
    """With ``--shard``, their number."""
    plan: str = ""
    """The same in all shards that divided the tests in the same way."""
    version: int = VERSION


class TestsCollected(NamedTuple):
    """Tests that are to run. Each will have exactly one ``TestFinished``."""

    file: str
    module: str
    tests: list[str]
    total: int = 0
    digest: str = ""
    """With ``--shard``, the number of tests that these are a part of, and a hash of their names."""
    numbering: dict[str, str] = {}  # noqa: RUF012
    """With ``--shard``, ``"CASES/ORDER"`` for each test whose cases are named by position."""


class TestFinished(NamedTuple):
    file: str
    name: str
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""
    """Why it was skipped, expected to fail, or not run."""
    incidents: tuple[FailureInfo, ...] = ()
    output: str = ""
    facets: TestParams = TestParams()
    expectations: tuple[ExpectationUse, ...] = ()


class SessionError(NamedTuple):
    """An error outside any test: in an import, a class or module fixture, or a worker's exit."""

    file: str
    name: str
    incident: FailureInfo
    output: str = ""

    def as_result(self) -> TestFinished:
        """For a report that knows only tests."""
        return TestFinished(
            self.file, self.name, "error", incidents=(self.incident,), output=self.output
        )


class OutputCaptured(NamedTuple):
    """What a worker wrote outside any test."""

    file: str
    output: str


class Notice(NamedTuple):
    """Something for the user to know that does not change the verdict."""

    text: str


class TestDescription(NamedTuple):
    """One test, for ``devtest list``."""

    file: str
    name: str
    template: str
    """Its name in the source."""
    location: str
    parameters: dict[str, str]
    outcome: Outcome | None
    """What is known beforehand: a skip, an expected failure, or the error of a misuse."""
    reason: str


class RunFinished(NamedTuple):
    """The last event. A stream that lacks it is of a run that died."""

    status: int
    seconds: float
    interrupted: bool
    unused_devices: list[str] = []  # noqa: RUF012
    """The types in ``--device`` that had no test in the files of this run, and were not used."""


Event = (
    RunStarted
    | TestsCollected
    | TestFinished
    | SessionError
    | OutputCaptured
    | Notice
    | TestDescription
    | RunFinished
)
Listener = Callable[[Event], None]

TAGS: dict[type[Event], str] = {
    RunStarted: "began",
    TestsCollected: "collected",
    TestFinished: "result",
    SessionError: "problem",
    OutputCaptured: "printed",
    Notice: "remark",
    TestDescription: "described",
    RunFinished: "ended",
}
"""The ``event`` key of each kind. The tags and the field names are part of the file format."""


def worst_outcome(incidents: Iterable[FailureInfo]) -> Outcome | None:
    """Return the red outcome that a test with these incidents has, if any."""
    outcomes = {incident.outcome for incident in incidents}
    return next((outcome for outcome in FAILING_OUTCOMES if outcome in outcomes), None)


def unused_devices_message(devices: Iterable[str]) -> str:
    return (
        f"--device asks for {', '.join(devices)}, but no selected test is for it, and none used "
        "it. Instantiate a template for it, or leave it out of --device."
    )


def case_order_mismatch(numberings: Iterable[Mapping[str, str]]) -> str | None:
    """Compare the ``numbering`` of several processes, and complain if only the orders differ."""
    orders: dict[tuple[str, str], str] = {}
    for numbering in numberings:
        for test, fingerprint in numbering.items():
            cases, _, order = fingerprint.partition("/")
            if orders.setdefault((test, cases), order) != order:
                return (
                    f"The cases of {test} have different orders in different processes, so a name "
                    "does not always mean the same case.\nSort them, if they come from a set."
                )
    return None


def split_name(name: str) -> tuple[str, str]:
    """Return a test's class, if any, and the rest. pytest's parameters may hold dots."""
    path, bracket, parameters = name.partition("[")
    cls, _, test = path.rpartition(".")
    return cls, test + bracket + parameters


def to_json(event: Event) -> str:
    """Return the event as one line of ASCII."""
    return json.dumps({"event": TAGS[type(event)], **_fields(event)})


def _fields(record: Any) -> dict[str, Any]:
    fields: dict[str, Any] = record._asdict()
    if "facets" in fields:
        fields.update(fields.pop("facets")._asdict())
        fields["incidents"] = [incident._asdict() for incident in record.incidents]
        fields["expectations"] = [use._asdict() for use in record.expectations]
    if "incident" in fields:
        fields["incident"] = record.incident._asdict()
    return fields
