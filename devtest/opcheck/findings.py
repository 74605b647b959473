"""The results of ``check_op``: failures, findings and the report."""

import dataclasses
import enum
import textwrap
from collections import Counter
from typing import Any

PASS_NAMES = ("It", "Its backward", "Its second backward")
"""How a finding refers to the operator, by the order of the derivative."""


class CheckKind(enum.StrEnum):
    """The things that are checked. Each value is the check's name in a report."""

    VALUES = "values"
    CRASHES = "crashes"
    DEVICE_FAULT = "device fault"
    SECOND_CALL = "second call"
    UNWRITTEN = "unwritten output"
    OVERRUN = "overruns"
    MUTATION = "mutated input"
    ALIASING = "aliased input"
    FAKE = "fake kernel"
    GRADIENT = "first derivative"
    SECOND_GRADIENT = "second derivative"

    @classmethod
    def for_order(cls, order: int) -> "CheckKind":
        """Return the check of the values of the operator (0), or of a derivative (1 or 2)."""
        return (cls.VALUES, cls.GRADIENT, cls.SECOND_GRADIENT)[order]


@dataclasses.dataclass
class CheckFailure(Exception):
    """Raised by a check that fails on an input. Shrinking then turns it into a ``Finding``."""

    check: CheckKind
    text: str
    order: int = 0
    """The order of the derivative that failed, or 0 for the forward pass."""


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One bug that ``check_op`` found, with the smallest input known to trigger it.

    Attributes:
        check: The check that failed. It compares equal to its name, such as ``"values"``.
        cause: The sample, and the changes to it that are needed to trigger the bug.
        input: The dtype, shape and strides of each tensor, and the value of each other argument.
        detail: What was wrong.
        reproduction: Code that shows the bug again, given ``op`` and ``ref``.
        args: The positional arguments of the failing call. If a device fault prevented its
            shrinking, its tensors are on the CPU.
        kwargs: Its keyword arguments.
    """

    check: CheckKind
    cause: str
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
    """What ``check_op`` found, checked and left out. Print it for a summary.

    Attributes:
        name: The operator's name.
        findings: One ``Finding`` for each bug.
        checked: For each check, the number of inputs on which it compared something.
        inputs: The number of inputs that were run, by the kind of change to a sample.
        longest: The largest size that was checked for each dim.
        not_checked: What was left out, mapped to the reason.
    """

    name: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    checked: Counter[str] = dataclasses.field(default_factory=Counter)
    inputs: Counter[str] = dataclasses.field(default_factory=Counter)
    longest: dict[str, int] = dataclasses.field(default_factory=dict)
    not_checked: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        count = len(self.findings)
        lines = [f"{self.name}: {count or 'no'} {'finding' if count == 1 else 'findings'}."]
        lines += [f"\n{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        if self.findings:
            lines.append("")
        totals = {"Inputs": self.inputs, "Checked": self.checked, "Longest": self.longest}
        for title, counts in totals.items():
            if counts:
                lines.append(f"{title}: " + ", ".join(f"{key} ({n})" for key, n in counts.items()))
        lines += [f"Not checked: {what}: {why}" for what, why in self.not_checked.items()]
        return "\n".join(lines)


@dataclasses.dataclass
class OpReportBuilder:
    """A report that is being filled in, with the state that the checks share."""

    report: Report
    disabled: set[CheckKind] = dataclasses.field(default_factory=set)
    """The checks that have failed, and are not run again."""
    work: int = 0
    """The number of elements read and written so far, plus a fixed number for each call."""

    def count(self, check: CheckKind, was_meaningful: bool = True) -> None:
        """Count one input as checked, unless the check had nothing to compare."""
        if was_meaningful:
            self.report.checked[str(check)] += 1

    def note_unchecked(self, what: str, why: str) -> None:
        """Record that something was left out. The first reason given for it is kept."""
        self.report.not_checked.setdefault(str(what), why)


class OpCheckError(AssertionError):
    """Raised when ``check_op`` finds a bug, or can check nothing.

    Args:
        report: The ``Report`` with the findings. It is kept as the attribute ``report``.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
