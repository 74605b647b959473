"""The results of ``check_op``: failures, findings and the report."""

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

PASS_NAMES = ("It", "Its backward", "Its second backward")
"""How a finding refers to the operator, by the order of the derivative."""
VALUE_CHECKS = ("values", "first derivative", "second derivative")
"""The name of the check of each pass's values, by the order of the derivative."""
CRASHES = "crashes"
DEVICE_FAULT = "device fault"


@dataclasses.dataclass
class CheckFailure(Exception):
    """Raised by a check that fails on an input. Shrinking then turns it into a ``Finding``."""

    check: str
    text: str
    order: int = 0
    """The order of the derivative that failed, or 0 for the forward pass."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What ``check_op`` must be told to fail in the same way, with this input as its sample."""
    assertion: str = ""
    """If ``check_op`` cannot fail on a sample like this, code that does, given ``result``."""
    is_fatal: bool = False
    """Whether the call ends the process, so that it must not be repeated."""
    only_once: Sequence[object] = ()
    """If almost every input would fail in this way, the keys that turn its check off."""


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One bug that ``check_op`` found, with the smallest input known to trigger it.

    Attributes:
        check: The name of the check that failed, such as ``"values"``.
        cause: The sample, and the changes to it that are needed to trigger the bug.
        input: The dtype, shape and strides of each tensor, and the value of each other argument.
        detail: What was wrong.
        reproduction: Code that shows the bug again, given ``op``, and ``ref`` or ``torch_ref``.
        args: The positional arguments of the failing call. If a device fault prevented its
            shrinking, its tensors are on the CPU.
        kwargs: Its keyword arguments.
        key: The check and the kind of input, such as ``"crashes: empty"``. Pass it in ``known`` to
            accept this finding.
    """

    check: str
    cause: str
    input: str
    detail: str
    reproduction: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str

    def __str__(self) -> str:
        body = f"{self.detail}\nInput: {self.input}\nReproduce:\n"
        body += textwrap.indent(self.reproduction, "    ")
        body += f"\nTo accept it and go on, pass known=[{self.key!r}]."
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
        accepted: The findings that ``known`` has accepted.
        unmet: The part of ``not_checked`` that was asked for, and so fails the check.
    """

    name: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    checked: Counter[str] = dataclasses.field(default_factory=Counter)
    inputs: Counter[str] = dataclasses.field(default_factory=Counter)
    longest: dict[str, int] = dataclasses.field(default_factory=dict)
    not_checked: dict[str, str] = dataclasses.field(default_factory=dict)
    accepted: list[Finding] = dataclasses.field(default_factory=list)
    unmet: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        count = len(self.findings)
        lines = [f"{self.name}: {count or 'no'} {'finding' if count == 1 else 'findings'}."]
        lines += [f"\n{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        if self.findings:
            lines.append("")
        lines += [f"Asked for, but not checked: {what}: {why}" for what, why in self.unmet.items()]
        lines += [f"Accepted: {each.key} ({each.input})" for each in self.accepted]
        totals = {"Inputs": self.inputs, "Checked": self.checked, "Longest": self.longest}
        for title, counts in totals.items():
            if counts:
                lines.append(f"{title}: " + ", ".join(f"{key} ({n})" for key, n in counts.items()))
        rest = {what: why for what, why in self.not_checked.items() if what not in self.unmet}
        lines += [f"Not checked: {what}: {why}" for what, why in rest.items()]
        return "\n".join(lines)


@dataclasses.dataclass
class OpReportBuilder:
    """A report that is being filled in, with the state that the checks share."""

    report: Report
    disabled: set[object] = dataclasses.field(default_factory=set)
    """The ``only_once`` keys of each failure so far."""
    judged: set[object] = dataclasses.field(default_factory=set)
    """The dtypes and the variations for which the values of a forward pass were compared."""
    warnings: set[str] = dataclasses.field(default_factory=set)
    """The keys of ``not_checked`` that a pass must not leave unmentioned."""
    accepted_on_samples: set[int] = dataclasses.field(default_factory=set)
    """The orders of the passes that fail on a sample, in a way that the user has accepted."""
    comparisons: int = 0
    """The number of passes so far whose outputs had any number to compare."""
    work: int = 0
    """The work so far, in the unit of ``work.py``."""

    def note_unchecked(self, what: str, why: str, warns: bool = False) -> None:
        """Record that something was left out. The first reason given for it is kept."""
        self.report.not_checked.setdefault(what, why)
        if warns:
            self.warnings.add(what)


class OpCheckError(AssertionError):
    """Raised when ``check_op`` finds a bug, or cannot check what was asked for.

    Args:
        report: The ``Report`` with the findings. It is kept as the attribute ``report``.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
