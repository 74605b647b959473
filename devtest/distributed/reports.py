"""What a rank tells its parent, and what the parent knows of it."""

import enum
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from devtest.distributed.requirements import skip_reason
from devtest.errors import UsageError


class Kind(enum.Enum):
    """What can be said of a rank. The values complete a sentence that starts with "Rank 0"."""

    LOST = "is lost"
    MISUSE = "cannot run the test"
    FAILURE = "failed"
    ERROR = "raised an error"
    SKIP = "skipped"
    FINISHED = "finished"
    """Its text lists the device types that the rank has used."""
    WAITING = "waits for the others"


PROBLEMS: dict[Kind, type[Exception]] = {
    Kind.LOST: RuntimeError,
    Kind.MISUSE: UsageError,
    Kind.FAILURE: AssertionError,
    Kind.ERROR: RuntimeError,
}


class Report(NamedTuple):
    kind: Kind
    text: str = ""

    @classmethod
    def of(cls, error: BaseException, text: str) -> "Report":
        """Classify ``error``, whose traceback is ``text``."""
        if (reason := skip_reason(error)) is not None:
            return cls(Kind.SKIP, reason)
        if isinstance(error, UsageError):
            return cls(Kind.MISUSE, text)
        if isinstance(error, SystemExit):
            return cls(Kind.ERROR, f"{text}It exited with {error.code or 0!r} before finishing.")
        pytest = sys.modules.get("pytest")
        failures = (AssertionError, pytest.fail.Exception) if pytest else AssertionError
        return cls(Kind.FAILURE if isinstance(error, failures) else Kind.ERROR, text)


@dataclass
class Record:
    """What is known of one rank in one test. It has no ``exit_code`` unless it ended by itself."""

    rank: int
    reports: list[Report] = field(default_factory=list)
    exit_code: int | None = None
    stacks: str = ""

    def said(self, *kinds: Kind) -> list[Report]:
        return [report for report in self.reports if report.kind in kinds]

    @property
    def is_busy(self) -> bool:
        return self.exit_code is None and not self.said(Kind.WAITING)

    @property
    def is_sound(self) -> bool:
        """Whether it has passed or skipped."""
        return not (self.is_busy or self.has_died or self.said(*PROBLEMS))

    @property
    def has_died(self) -> bool:
        """Whether it ended in any way but by finishing the test and exiting with 0."""
        return self.exit_code is not None and (self.exit_code != 0 or not self.said(Kind.FINISHED))

    @property
    def has_given_up(self) -> bool:
        """Whether it is past helping the others, in a test that can no longer pass."""
        return self.has_died or bool(self.said(Kind.FINISHED) and self.said(*PROBLEMS))

    def to_json(self) -> list[Any]:
        reports = [[report.kind.name, report.text] for report in self.reports]
        return [self.rank, reports, self.exit_code, self.stacks]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Record":
        rank, reports, exit_code, stacks = fields
        return cls(rank, [Report(Kind[kind], text) for kind, text in reports], exit_code, stacks)
