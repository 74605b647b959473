"""What each rank reports to its parent, and how the reports combine into the test's one outcome."""

import enum
import sys
import unittest
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from devtest._base.events import DeviceFaultNote, FailureInfo
from devtest._base.processes import describe_exit, format_stacks
from devtest.errors import UsageError


class SkipCode(NamedTuple):
    """A reason to skip, which a rank gives by calling ``sys.exit(exit_code)``."""

    exit_code: int
    message: str


TEST_SKIPS = {
    "backend_unavailable": SkipCode(72, "The distributed back end is not available"),
    "small_worldsize": SkipCode(73, "The world size is too small"),
    "odd_worldsize": SkipCode(87, "The world size is odd"),
    "no_cuda": SkipCode(74, "CUDA is not available."),
    "no_accelerator": SkipCode(89, "No accelerator is available"),
    "nccl": SkipCode(76, "torch was built without NCCL"),
    "skipIfRocm": SkipCode(78, "Does not run on ROCm"),
    "no_peer_access": SkipCode(79, "The GPUs have no peer access"),
    "generic": SkipCode(86, "A rank asked to skip"),
    "importerror": SkipCode(88, "A module is missing"),
    **{
        f"multi-gpu-{count}": SkipCode(code, f"Needs {count} or more GPUs")
        for count, code in enumerate((75, 77, 80, 81, 82, 83, 84, 85), start=1)
    },
}


def skip_reason(error: BaseException) -> str | None:
    """Return the reason if ``error`` asks for a skip, by an exception or an exit code."""
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and type(error) is pytest.skip.Exception):
        return str(error)
    if isinstance(error, SystemExit):
        return next((s.message for s in TEST_SKIPS.values() if s.exit_code == error.code), None)
    return None


class RankStatus(enum.StrEnum):
    """What a message says of a rank. The values complete a sentence that starts with "Rank 0"."""

    LOST = "is lost"
    MISUSE = "cannot run the test"
    FAILURE = "failed"
    ERROR = "raised an error"
    SKIP = "skipped"
    FINISHED = "finished"
    """The rank has finished the test. The message's text lists the device types that it used."""
    WAITING = "waits for the others"


EXCEPTION_TYPES: dict[RankStatus, type[Exception]] = {
    RankStatus.LOST: RuntimeError,
    RankStatus.MISUSE: UsageError,
    RankStatus.FAILURE: AssertionError,
    RankStatus.ERROR: RuntimeError,
}
"""The statuses that fail a test, and what the parent raises for each, highest priority first."""


class RankMessage(NamedTuple):
    status: RankStatus
    text: str = ""
    device_fault: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, text: str) -> Self:
        """Classify ``error``, whose formatted traceback is ``text``."""
        if (reason := skip_reason(error)) is not None:
            return cls(RankStatus.SKIP, reason)
        if isinstance(error, UsageError):
            return cls(RankStatus.MISUSE, text)
        if isinstance(error, SystemExit):
            text += f"It exited with {error.code or 0!r} before finishing."
        pytest = sys.modules.get("pytest")
        failures = (AssertionError, pytest.fail.Exception) if pytest else AssertionError
        status = RankStatus.FAILURE if isinstance(error, failures) else RankStatus.ERROR
        return cls(status, text, FailureInfo.from_exception("error", error, text).device_fault)


@dataclass
class RankResult:
    """What is known of one rank in one test. It has no ``exit_code`` unless it ended by itself."""

    rank: int
    messages: list[RankMessage] = field(default_factory=list)
    exit_code: int | None = None
    stack_dump: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuild a result whose ``vars`` were sent as JSON."""
        messages = [RankMessage(RankStatus(status), *rest) for status, *rest in fields["messages"]]
        return cls(fields["rank"], messages, fields["exit_code"], fields["stack_dump"])

    def texts(self, *statuses: RankStatus) -> list[str]:
        """Return the text of each message that has one of ``statuses``."""
        return [message.text for message in self.messages if message.status in statuses]

    def reported(self, *statuses: RankStatus) -> bool:
        return bool(self.texts(*statuses))

    @property
    def is_running(self) -> bool:
        return self.exit_code is None and not self.reported(RankStatus.WAITING)

    @property
    def is_ok(self) -> bool:
        """Whether the rank has passed or skipped."""
        return not (self.is_running or self.has_died or self.reported(*EXCEPTION_TYPES))

    @property
    def has_died(self) -> bool:
        """Whether the rank has exited before finishing the test, or with a status other than 0."""
        if self.exit_code is None:
            return False
        return self.exit_code != 0 or not self.reported(RankStatus.FINISHED)

    @property
    def ends_the_test(self) -> bool:
        """Whether the rank has died, or failed and left the test, so the others need not go on."""
        has_failed = self.reported(RankStatus.FINISHED) and self.reported(*EXCEPTION_TYPES)
        return self.has_died or has_failed


def combine_results(results: list[RankResult], time_limit: str = "") -> Exception | None:
    """Return what the test should raise, or None if every rank passed.

    ``time_limit`` describes the time that the ranks had, for those that are still running.
    """
    # Deaths come first, since they tend to cause the errors of the other ranks.
    problems = [_describe_death(result) for result in results if result.has_died]
    statuses = [s for s in EXCEPTION_TYPES if any(result.reported(s) for result in results)]
    problems += [
        f"Rank {result.rank} {status}:\n{text.rstrip()}"
        for status in statuses
        for result in results
        for text in result.texts(status)
    ]
    ending = f"timed out after {time_limit}"
    if any(result.ends_the_test for result in results):
        ending = "was stopped because a rank had failed or died"
    problems += [f"Rank {r.rank} {ending}.{_stacks(r)}" for r in results if r.is_running]
    skips = [(r.rank, reason) for r in results for reason in r.texts(RankStatus.SKIP)]
    if problems:
        problems += [f"Rank {rank} skipped: {reason}" for rank, reason in skips]
        exception_type = EXCEPTION_TYPES[statuses[0]] if statuses else RuntimeError
        error = exception_type("\n\n".join(problems))
        if any(message.device_fault for result in results for message in result.messages):
            error.add_note(DeviceFaultNote("A rank left its device unusable."))
        return error
    if reasons := list(dict.fromkeys(reason for _, reason in skips)):
        # Keep the reason's type, since reports recognize an UnsupportedReason by it.
        return unittest.SkipTest(type(reasons[0])("; ".join(reasons)))
    return None


def _describe_death(result: RankResult) -> str:
    assert result.exit_code is not None
    cause = describe_exit(result.exit_code)
    when = "after" if result.reported(RankStatus.FINISHED) else "before"
    return f"Rank {result.rank} {cause} {when} finishing the test.{_stacks(result)}"


def _stacks(result: RankResult) -> str:
    return f"\n{format_stacks(result.stack_dump)}".rstrip()
