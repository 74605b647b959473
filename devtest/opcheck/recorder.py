"""Turning failures into findings, one for each bug, and knowing which inputs would repeat one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from devtest.devices.faults import error_of
from devtest.devices.registry import active_types
from devtest.opcheck import memory
from devtest.opcheck.call import OpCall
from devtest.opcheck.checker import InputChecker
from devtest.opcheck.checks.interface import UNWRITTEN
from devtest.opcheck.findings import CheckFailure, Finding
from devtest.opcheck.inputs import conditions
from devtest.opcheck.inputs.derived import DerivedInput
from devtest.opcheck.monitor import DeviceFaultFound
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.reproduction import Code, write_reproduction
from devtest.opcheck.shrink import Shrinker, SmallestInput

_MAX_FINDINGS = 4


class _Trigger(NamedTuple):
    """What triggers a bug. Any input of that order with all those conditions would show it."""

    order: int
    conditions: frozenset[str]
    finding: Finding
    ends_search: bool
    """Whether such inputs are left out. After an accepted finding they may show other bugs."""


@dataclasses.dataclass
class FindingRecorder:
    checker: InputChecker
    shrinks_sizes: bool
    is_accepted: Callable[[Finding], bool]
    reference_names: Sequence[str]
    is_opinfo: bool
    leading_dtype: torch.dtype | None = None
    """The dtype that is searched first. A bug that shows in it is taken to be in every dtype."""
    has_fatal_finding: bool = False
    _triggers: list[_Trigger] = dataclasses.field(default_factory=list)

    def would_repeat(self, derived: DerivedInput) -> bool:
        if len(self.checker.builder.report.findings) >= _MAX_FINDINGS:
            return True
        return any(each.ends_search for each in self._matching(derived))

    def _matching(self, derived: DerivedInput) -> list[_Trigger]:
        if not self._triggers:
            return []
        own = conditions.of(derived, self.leading_dtype)
        return [x for x in self._triggers if derived.order >= x.order and own >= x.conditions]

    def record(self, derived: DerivedInput, failure: CheckFailure) -> None:
        if (
            any(each.finding.check == failure.check for each in self._matching(derived))
            and not failure.only_once
        ):
            return  # It repeats an accepted finding.
        op = derived.sample.op
        self.has_fatal_finding |= failure.is_fatal
        if failure.is_fatal:  # Each further attempt would cost a worker.
            smallest = SmallestInput(derived, derived, [derived.build()], failure)
        else:
            smallest = self._shrink(derived, failure)
        found = conditions.needed_by(smallest.cause, smallest.derived, self.leading_dtype)
        key = f"{failure.check}: {conditions.describe(found)}"
        finding = self._finding(
            op, smallest.calls, smallest.failure, key, str(smallest.cause), smallest.slack
        )
        if failure.only_once:
            self.checker.builder.disabled.update(failure.only_once, smallest.failure.only_once)
            self._add(finding)
            return
        is_accepted = self.is_accepted(finding)
        if is_accepted and not smallest.cause.variations:
            self.checker.builder.accepted_on_samples.add(failure.order)
        self._merge(_Trigger(failure.order, found, finding, failure.is_fatal or not is_accepted))

    def _merge(self, new: _Trigger) -> None:
        """Add a finding unless it repeats one, and drop those that were special cases of it."""
        findings, check = self.checker.builder.report.findings, new.finding.check
        for old in self._triggers:
            is_special_case = old.conditions > new.conditions and old.order == new.order
            if is_special_case and old.finding.check == check and old.finding in findings:
                findings.remove(old.finding)
        self._triggers.append(new)
        # Memory that is never written shows under many conditions, but is a single bug.
        inputs = [each.input for each in findings if each.check == check]
        if not (new.finding.input in inputs or (inputs and check == UNWRITTEN)):
            self._add(new.finding)

    def record_unshrunk(
        self, op: OpUnderTest, call: OpCall, failure: CheckFailure, cause: str
    ) -> None:
        self._add(self._finding(op, [call], failure, failure.check, cause, self.checker.slack))

    def _shrink(self, derived: DerivedInput, failure: CheckFailure) -> SmallestInput:
        shrinker, op = Shrinker(derived, failure, self.checker.unreported()), derived.sample.op
        assert op.monitor
        try:
            with op.monitor.watching("an attempt to shrink the previous finding"):
                return shrinker.shrink(self.shrinks_sizes)
        except DeviceFaultFound:
            self.record_unshrunk(op, derived.build(), failure, str(derived))
            raise

    def _add(self, finding: Finding) -> None:
        report = self.checker.builder.report
        (report.accepted if self.is_accepted(finding) else report.findings).append(finding)

    def _finding(
        self,
        op: OpUnderTest,
        calls: Sequence[OpCall],
        failure: CheckFailure,
        key: str,
        cause: str,
        slack: float | None,
    ) -> Finding:
        call = calls[-1]
        options: dict[str, Any] = {name: Code(name) for name in self.reference_names}
        if self.is_opinfo:
            options["dtypes"] = [call.main_dtype()]
        options |= {"depth": 0, "derivatives": failure.order}
        contracts = {"mutates": sorted(op.mutates), "scratch": sorted(op.scratch)}
        options |= {name: value for name, value in contracts.items() if value}
        if any(op.out_dtypes):
            options["out_dtype"] = list(op.out_dtypes)
        if (slack := slack or self.checker.slack) != 1:
            options["slack"] = slack
        code = write_reproduction(
            calls, {**options, **failure.options}, failure.assertion, op.state
        )
        is_usable = not any(map(error_of, active_types()))
        args, kwargs = memory.materialize(call if is_usable else call.on_cpu() or call)
        return Finding(failure.check, cause, str(call), failure.text, code, args, kwargs, key)
