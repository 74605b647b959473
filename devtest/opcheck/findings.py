"""What a check of an operator comes to."""

import dataclasses
import enum
import textwrap
from collections import Counter
from typing import Any, NamedTuple


class Check(enum.StrEnum):
    """The things that are checked. Each value is its name in a report."""

    VALUES = "values"
    CRASHES = "crashes"
    SECOND_CALL = "second call"
    UNWRITTEN = "unwritten output"
    OVERRUN = "overruns"
    MUTATION = "mutated input"
    ALIASING = "aliased input"
    FAKE = "fake kernel"
    GRADIENT = "first derivative"
    SECOND_GRADIENT = "second derivative"


class Symptom(NamedTuple):
    check: Check
    text: str
    order: int = 0
    """In which derivative it showed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One fault, on the smallest input that was found to show it."""

    check: Check
    cause: str
    """The sample, and the changes to it without which the fault does not show."""
    input: str
    detail: str
    reproduction: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        body = f"{self.detail}\nInput: {self.input}\nReproduce:\n"
        body += textwrap.indent(self.reproduction, "    ")
        return f"{self.check.capitalize()}: {self.cause}.\n{textwrap.indent(body, '   ')}"


@dataclasses.dataclass
class Report:
    """What ``check_op`` did. Print it to see."""

    name: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    checked: Counter[str] = dataclasses.field(default_factory=Counter)
    """For each check, the number of inputs on which it judged something."""
    inputs: Counter[str] = dataclasses.field(default_factory=Counter)
    """The number of inputs that were run, by the kind of change to a sample."""
    longest: dict[str, int] = dataclasses.field(default_factory=dict)
    """The greatest size that each axis reached."""
    not_checked: dict[str, str] = dataclasses.field(default_factory=dict)
    """What was left out, and why."""

    def __str__(self) -> str:
        count = len(self.findings)
        verdict = f"{count} finding{'s' * (count > 1)}" if count else "no findings"
        lines = [f"{self.name}: {verdict}."]
        lines += [f"\n{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        lines += [""] * bool(count)
        for title, counts in (
            ("Inputs", self.inputs),
            ("Checked", self.checked),
            ("Longest", self.longest),
        ):
            if counts:
                lines.append(f"{title}: " + ", ".join(f"{key} ({n})" for key, n in counts.items()))
        lines += [f"Not checked: {what}: {why}" for what, why in self.not_checked.items()]
        return "\n".join(lines)


@dataclasses.dataclass
class Ledger:
    """A report in the making, and the checks that have been dropped."""

    report: Report
    muted: set[Check] = dataclasses.field(default_factory=set)
    work: int = 0
    """The elements that have been read and written, with a fixed number for each call."""

    def count(self, check: Check, judged: bool = True) -> None:
        if judged:
            self.report.checked[str(check)] += 1

    def leave_out(self, what: str, why: str) -> None:
        self.report.not_checked.setdefault(str(what), why)


class OpCheckError(AssertionError):
    """``check_op`` found a fault, or could check nothing."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
