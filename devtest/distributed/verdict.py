"""One verdict from what every rank said and how it ended."""

import unittest

from devtest._base.processes import describe_exit, format_stacks
from devtest.distributed.reports import PROBLEMS, Kind, Record


def judge(records: list[Record], limit: str = "") -> Exception | None:
    """Return what the test should raise, which is nothing only if every rank passed.

    ``limit`` names the time that the ranks had.
    """
    # A death comes first, since the errors of the other ranks tend to follow from it.
    accounts = [_death(record) for record in records if record.has_died]
    accounts += [
        f"Rank {record.rank} {kind.value}:\n{report.text.rstrip()}"
        for kind in PROBLEMS
        for record in records
        for report in record.said(kind)
    ]
    cut_short = any(record.has_given_up for record in records)
    fate = "was then stopped" if cut_short else f"timed out after {limit}"
    accounts += [f"Rank {r.rank} {fate}.{_where(r)}" for r in records if r.is_busy]
    skips = [(r.rank, report.text) for r in records for report in r.said(Kind.SKIP)]
    if accounts:
        accounts += [f"Rank {rank} skipped: {reason}" for rank, reason in skips]
        reported = (PROBLEMS[kind] for kind in PROBLEMS if any(r.said(kind) for r in records))
        return next(reported, RuntimeError)("\n\n".join(accounts))
    if skips:
        return unittest.SkipTest("; ".join(dict.fromkeys(reason for _, reason in skips)))
    return None


def _death(record: Record) -> str:
    assert record.exit_code is not None
    cause = describe_exit(record.exit_code)
    when = "after" if record.said(Kind.FINISHED) else "before"
    return f"Rank {record.rank} {cause} {when} finishing the test.{_where(record)}"


def _where(record: Record) -> str:
    return f"\n{format_stacks(record.stacks)}".rstrip()
