"""One verdict from what every rank said and how it ended."""

import multiprocessing
import os
import signal
import threading
import unittest
from dataclasses import dataclass, field

import devtest
from devtest.distributed.rank import Kind, Report
from devtest.errors import UsageError

_PROBLEMS: dict[Kind, type[Exception]] = {
    Kind.MISUSE: UsageError,
    Kind.FAILURE: AssertionError,
    Kind.ERROR: RuntimeError,
}
_MACHINERY = (
    *(package.__path__[0] + os.sep for package in (devtest, unittest, multiprocessing)),
    threading.__file__,
    '"<string>"',
    "selectors.py",
)


@dataclass
class Record:
    """What the parent knows of one rank. It has no ``exit_code`` if it had to be stopped."""

    rank: int
    reports: list[Report] = field(default_factory=list)
    exit_code: int | None = None
    stacks: str = ""

    def said(self, *kinds: Kind) -> list[Report]:
        return [report for report in self.reports if report.kind in kinds]

    @property
    def has_died(self) -> bool:
        """Whether it ended in any way but by finishing the test and exiting with 0."""
        return self.exit_code is not None and (self.exit_code != 0 or not self.said(Kind.FINISHED))

    @property
    def has_given_up(self) -> bool:
        """Whether it is past helping the others, in a test that can no longer pass."""
        return self.has_died or bool(self.said(Kind.FINISHED) and self.said(*_PROBLEMS))


def judge(records: list[Record], timeout: float) -> Exception | None:
    """Return what the test should raise, which is nothing only if every rank passed."""
    # A death comes first, since the errors of the other ranks tend to follow from it.
    accounts = [_death(record) for record in records if record.has_died]
    accounts += [
        f"Rank {record.rank} {kind.value}:\n{report.text.rstrip()}"
        for kind in _PROBLEMS
        for record in records
        for report in record.said(kind)
    ]
    cut_short = any(record.has_given_up for record in records)
    fate = "was then stopped" if cut_short else f"timed out after {timeout:g} s (rank_timeout)"
    accounts += [f"Rank {r.rank} {fate}.{_where(r)}" for r in records if r.exit_code is None]
    skips = [(r.rank, report.text) for r in records for report in r.said(Kind.SKIP)]
    if accounts:
        accounts += [f"Rank {rank} skipped: {reason}" for rank, reason in skips]
        reported = (_PROBLEMS[kind] for kind in _PROBLEMS if any(r.said(kind) for r in records))
        return next(reported, RuntimeError)("\n\n".join(accounts))
    if skips:
        return unittest.SkipTest("; ".join(dict.fromkeys(reason for _, reason in skips)))
    return None


def _death(record: Record) -> str:
    assert record.exit_code is not None
    cause = f"exited with {record.exit_code}"
    if record.exit_code < 0:
        names = {member.value: member.name for member in signal.Signals}
        cause = f"was killed by {names.get(-record.exit_code, f'signal {-record.exit_code}')}"
    when = "after" if record.said(Kind.FINISHED) else "before"
    return f"Rank {record.rank} {cause} {when} finishing the test.{_where(record)}"


def _where(record: Record) -> str:
    """Return the stack of each of the rank's threads, without the frames that run the test."""
    stacks = []
    for thread in record.stacks.split("\n\n"):
        frames = [
            line
            for line in reversed(thread.splitlines())
            if line.startswith("  File ") and not any(part in line for part in _MACHINERY)
        ]
        if frames:
            stacks.append("\n".join(["\nStack (most recent call last):", *frames]))
    return "".join(stacks)
