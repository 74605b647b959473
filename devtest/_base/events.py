"""The events of a run, and the outcomes that a test can have.

Workers emit these events, and every report is built from them alone. They are also the format of
``--events``: the tags in ``TAGS`` and the field names are its JSON keys, so they must not change.
A new field needs a default, so that the streams of earlier releases can still be read.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

from devtest.errors import DeviceFault

VERSION = 1

EXIT_PASSED, EXIT_FAILED, EXIT_BAD_USAGE, EXIT_NO_TESTS = 0, 1, 2, 5

# Reasons for the outcome "not_run".
INTERRUPTED = "the run was interrupted"
CUT_SHORT = "it was running when the run was interrupted"
FAILED_FAST = "the run stopped at its first failure"

Outcome = Literal[
    "passed", "failed", "error", "skipped", "expected_failure", "unexpected_success", "not_run"
]


class OutcomeInfo(NamedTuple):
    """How one outcome is reported."""

    character: str
    """Its progress character on the console."""
    word: str
    """What ``-v`` prints after the test's name."""
    result_method: str
    """The method of ``unittest.TestResult`` that reports it, if there is one."""
    junit_element: str = ""
    summary_label: str = ""
    """Its label in the last line, as in ``FAILED (failures=2)``. Without one it is not counted."""


OUTCOMES: dict[Outcome, OutcomeInfo] = {
    "passed": OutcomeInfo(".", "ok", "addSuccess"),
    "failed": OutcomeInfo("F", "FAIL", "addFailure", "failure", "failures"),
    "error": OutcomeInfo("E", "ERROR", "addError", "error", "errors"),
    "skipped": OutcomeInfo("s", "skipped", "addSkip", "skipped", "skipped"),
    "expected_failure": OutcomeInfo(
        "x", "expected failure", "addExpectedFailure", "skipped", "expected failures"
    ),
    "unexpected_success": OutcomeInfo(
        "u", "unexpected success", "addUnexpectedSuccess", "failure", "unexpected successes"
    ),
    "not_run": OutcomeInfo("", "not run", "", "skipped"),
}
"""Every outcome, in the order of unittest's summary. A new one needs no change to the reports."""

_FAILURES_WORST_FIRST: tuple[Outcome, ...] = ("error", "failed", "unexpected_success")
FAILING_OUTCOMES = frozenset(_FAILURES_WORST_FIRST)
PASSING_OUTCOMES = frozenset({"passed"})
"""The outcomes that mean that a test ran and its checks held. Reports treat them alike."""


def outcome_label(outcome: Outcome) -> str:
    """Return an outcome as it is written in a sentence, such as ``"expected failure"``."""
    return outcome.replace("_", " ")


# unittest gives a result only an exception or a skip reason. So further facts are passed as
# subclasses of str, in the exception's notes or as the reason. A runner recognizes them by type.


class RerunNote(str):
    """The note on a test's exception that gives the shell command to run the test again."""

    command: str

    @classmethod
    def for_command(cls, command: str) -> Self:
        note = cls(f"Rerun: {command}")
        note.command = command
        return note


class DeviceFaultNote(str):
    """The note on a test's exception that says that the test also left a device unusable."""


class UnsupportedReason(str):
    """The reason for a skip when the device has no kernel for the operator."""

    @classmethod
    def because(cls, detail: str) -> Self:
        return cls(f"Unsupported: {detail}")

    def __str__(self) -> str:
        return self  # Keeps the type when unittest calls str() on the SkipTest.


class FailureInfo(NamedTuple):
    """An exception that a test or a subtest raised, or the crash or timeout of its worker."""

    outcome: Outcome
    type: str
    message: str
    text: str
    """The traceback or stack, then the message and its notes."""
    subtest: str = ""
    rerun: str = ""
    """The command that runs the test again. ``text`` shows it too."""
    device_fault: bool = False
    """Whether the test left a device unusable."""

    @classmethod
    def from_exception(cls, outcome: Outcome, error: BaseException, text: str) -> Self:
        """Describe ``error``, whose formatted traceback is ``text``."""
        try:
            message = str(error)
        except Exception:  # The failure that is being reported matters more.
            message = f"<{type(error).__name__} cannot be shown>"
        notes = getattr(error, "__notes__", None)
        notes = notes if isinstance(notes, list) else []
        rerun = next((note.command for note in notes[::-1] if isinstance(note, RerunNote)), "")
        is_fault = any(isinstance(each, DeviceFault | DeviceFaultNote) for each in (error, *notes))
        return cls(outcome, type(error).__name__, message, text, rerun=rerun, device_fault=is_fault)

    @classmethod
    def from_message(cls, message: str, error_type: str = "RuntimeError") -> Self:
        """Describe an error that devtest itself has found, and that has no traceback."""
        return cls("error", error_type, message, message)

    def with_rerun(self, command: str) -> Self:
        """Add the command that runs the test again, unless there is one already."""
        if self.rerun:
            return self
        text = f"{self.text.rstrip()}\n{RerunNote.for_command(command)}\n"
        return self._replace(text=text, rerun=command)


def worst_outcome(incidents: Iterable[FailureInfo]) -> Outcome | None:
    """Return the most severe failing outcome among ``incidents``, or None if none is a failure."""
    failing = (incident.outcome for incident in incidents if incident.outcome in FAILING_OUTCOMES)
    return min(failing, key=_FAILURES_WORST_FIRST.index, default=None)


class TestParams(NamedTuple):
    """The device type, dtype and operator that a test was generated for. Each may be empty."""

    device: str = ""
    dtype: str = ""
    op: str = ""


class ExpectationUse(NamedTuple):
    """An entry of an expectations file that applied to a test."""

    path: str
    kind: str
    number: int
    """Its index among the file's entries of that kind."""
    passed: bool = False
    """Whether the entry expected a failure and the test passed."""


class RunStarted(NamedTuple):
    """The first event."""

    time: float
    argv: list[str]
    seed: int
    jobs: int
    """The number of workers, or 0 for a run in one process."""
    shard: int = 0
    shards: int = 0
    """With ``--shard I/N``, ``shard`` is I and ``shards`` is N."""
    plan: str = ""
    """A hash that is equal in all shards that divided the tests in the same way."""
    version: int = VERSION
    simulation: str = ""
    """If the whole run is on simulated CUDA, its settings, as ``--simulate`` takes them."""


class TestsCollected(NamedTuple):
    """Tests that will be run. Each of them gets exactly one ``TestFinished``."""

    file: str
    module: str
    tests: list[str]
    total: int = 0
    digest: str = ""
    """With ``--shard``, the number of tests in all shards together, and a hash of their names."""
    numbering: dict[str, str] = {}  # noqa: RUF012
    """With ``--shard``, an entry for each test whose cases are named by position, as ``shape0`` is.
    The value is a hash of the set of cases, a slash, and a hash of their order."""


class TestFinished(NamedTuple):
    """The result of one test, including a test that was not run."""

    file: str
    name: str
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""
    """Why it was skipped, expected to fail, or not run."""
    incidents: tuple[FailureInfo, ...] = ()
    """The failures of the test and of its subtests, and the skips of its subtests."""
    output: str = ""
    params: TestParams = TestParams()
    expectations: tuple[ExpectationUse, ...] = ()
    simulation: str = ""
    """What the test's process simulated, which its file may have asked for. See ``RunStarted``."""

    @property
    def unsupported(self) -> bool:
        """Whether it was skipped because the device has no kernel for the operator."""
        return self.outcome == "skipped" and isinstance(self.reason, UnsupportedReason)


class SessionError(NamedTuple):
    """An error outside any test: in an import, a class or module fixture, or a worker's exit."""

    file: str
    name: str
    incident: FailureInfo
    output: str = ""

    def as_result(self) -> TestFinished:
        """Return it as the error of a test, for a report that can only list tests."""
        file, name, incident, output = self
        return TestFinished(file, name, "error", incidents=(incident,), output=output)


class OutputCaptured(NamedTuple):
    """What a worker printed outside any test."""

    file: str
    output: str


class Notice(NamedTuple):
    """A message for the user that does not affect the exit status."""

    text: str


class TestDescription(NamedTuple):
    """One test, as ``devtest list`` shows it."""

    file: str
    name: str
    template: str
    """Its name in the source."""
    location: str
    parameters: dict[str, str]
    outcome: Outcome | None
    """What is known without running it: a skip, an expected failure, or a usage error."""
    reason: str


class RunFinished(NamedTuple):
    """The last event. It is missing from the stream of a run that crashed."""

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
_Entry = TypeVar("_Entry")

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
"""The value of the JSON key ``event`` for each class."""


def to_json(event: Event) -> str:
    """Return the event as one line of ASCII. ``devtest.report.reader`` reads it back."""
    fields: dict[str, Any] = {"event": TAGS[type(event)], **event._asdict()}
    if type(event) is TestFinished:
        fields.update(fields.pop("params")._asdict(), unsupported=event.unsupported)
        fields["incidents"] = [incident._asdict() for incident in event.incidents]
        fields["expectations"] = [use._asdict() for use in event.expectations]
    elif type(event) is SessionError:
        fields["incident"] = event.incident._asdict()
    return json.dumps(fields)


def with_simulation(event: _Entry, simulation: str) -> _Entry:
    """Return a result with its ``simulation`` filled in, and anything else as it is."""
    if simulation and isinstance(event, TestFinished) and not event.simulation:
        return cast(_Entry, event._replace(simulation=simulation))
    return event


def split_name(name: str) -> tuple[str, str]:
    """Split a test's name into its class, if it has one, and the rest.

    >>> split_name("TestFoo.test_scale[1.5]")
    ('TestFoo', 'test_scale[1.5]')
    """
    path, bracket, parameters = name.partition("[")
    cls, _, test = path.rpartition(".")
    return cls, test + bracket + parameters


def unused_devices_message(devices: Iterable[str]) -> str:
    """Explain the ``unused_devices`` of a ``RunFinished``."""
    return (
        f"--device asks for {', '.join(devices)}, but no selected test is for it, and none used "
        "it. Instantiate a template for it, or leave it out of --device."
    )


def case_order_mismatch(numberings: Iterable[Mapping[str, str]]) -> str | None:
    """Return an error message if processes found the same cases of a test in different orders.

    Args:
        numberings: The ``numbering`` of each process's ``TestsCollected``.
    """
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
