"""The result of ``devtest verify``, as an exit status, as text and as JSON."""

import dataclasses
import json
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Literal

from devtest._base.events import EXIT_BAD_USAGE, EXIT_FAILED, EXIT_PASSED
from devtest._base.simulation import summaries_of
from devtest.verify.protocol import (
    CandidateFinding,
    DeviceChosen,
    InstanceReport,
    Sizes,
    VerifyRequest,
    format_sizes,
)

_JSON_VERSION = 1
_EXIT_STATUS = {"passed": EXIT_PASSED, "failed": EXIT_FAILED, "undecided": EXIT_BAD_USAGE}


@dataclasses.dataclass
class CandidateVerdict:
    """All that is known about one candidate."""

    request: VerifyRequest
    device: DeviceChosen | None = None
    original_sizes: Sizes = dataclasses.field(default_factory=dict)
    instances: list[InstanceReport] = dataclasses.field(default_factory=list)
    fallbacks: dict[str, int] | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    reason: str = ""
    """Why the check could not be completed, if it could not."""

    @property
    def status(self) -> Literal["passed", "failed", "undecided"]:
        if any(instance.findings for instance in self.instances):
            return "failed"
        return "undecided" if self.reason or not self.instances else "passed"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.status]

    def to_json(self) -> str:
        def findings(field: str) -> list[dict[str, object]]:
            return [
                {**finding._asdict(), "sizes": instance.sizes}
                for instance in self.instances
                for finding in getattr(instance, field)
            ]

        fields = ("sizes", "inputs", "checked", "longest", "not_checked", "unmet")
        document = {
            "version": _JSON_VERSION,
            "status": self.status,
            "reason": self.reason,
            "reference": self.request.reference,
            "candidate": self.request.candidate,
            "seed": self.request.seed,
            "device": self.device.name if self.device else "",
            "simulation": self.device.simulation if self.device else "",
            "findings": findings("findings"),
            "accepted": findings("accepted"),
            "fallbacks": self.fallbacks,
            "warnings": self._all_warnings(),
            "original_sizes": self.original_sizes,
            "instances": [{f: getattr(each, f) for f in fields} for each in self.instances],
        }
        return json.dumps(document, indent=2)

    def to_text(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for instance in self.instances:
            yield from _instance_lines(instance)
        if self.fallbacks is not None:
            yield f"Falls back on: {_counts(self.fallbacks) or 'no operator of torch'}"
        yield from (f"Warning: {text}" for text in self._all_warnings())
        if self.device and self.instances and not self.device.simulation:
            yield f"Device: {self.device.name}"
        if self.device:
            yield from summaries_of([self.device.simulation])
        if self.reason:
            yield self.reason
        yield self._summary_line()

    def _all_warnings(self) -> list[str]:
        of_searches = (text for instance in self.instances for text in instance.warnings)
        return list(dict.fromkeys([*self.warnings, *of_searches]))

    def _summary_line(self) -> str:
        counts = {
            field: sum(len(getattr(instance, field)) for instance in self.instances)
            for field in ("findings", "accepted")
        }
        details = ", ".join(f"{field}={count}" for field, count in counts.items() if count)
        word = "OK" if self.status == "passed" else self.status.upper()
        return f"{word} ({details})" if details else word


def _instance_lines(instance: InstanceReport) -> Iterator[str]:
    count = sum(instance.inputs.values())
    inputs = f": {count} {'input' if count == 1 else 'inputs'}" if count else ""
    yield f"With {format_sizes(instance.sizes)}{inputs}"
    for number, finding in enumerate(instance.findings, 1):
        yield f"\n{number}. {_format_finding(finding)}"
    if instance.findings:
        yield ""
    if instance.checked:
        yield f"  Checked: {_counts(instance.checked)}"
    if instance.longest:
        yield f"  Longest: {_counts(instance.longest)}"
    yield from (f"  Accepted: {each.key} ({each.input})" for each in instance.accepted)
    for what, why in instance.not_checked.items():
        label = "Asked for, but not checked" if what in instance.unmet else "Not checked"
        yield f"  {label}: {what}: {why}"


def _format_finding(finding: CandidateFinding) -> str:
    lines = [finding.detail]
    if finding.input:
        lines.append(f"Input: {finding.input}")
    if finding.reproduction:
        lines += ["Reproduce:", textwrap.indent(finding.reproduction, "    ")]
    if finding.key:
        lines.append(f"To accept it and go on, pass --known {shlex.quote(finding.key)}.")
    body = textwrap.indent("\n".join(lines), "   ")
    return f"{finding.check.capitalize()}: {finding.cause}.\n{body}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())
