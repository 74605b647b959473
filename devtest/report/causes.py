"""Grouping the failed tests of ``OpSuite`` by their likely cause.

One bug fails many tests: wrong values on the samples are wrong in every size, layout and dtype too.
The groups come from the results alone, so a stored run gives the same ones. They decide only what
the console prints, and never an outcome.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from devtest._base.events import TestFinished, split_name

SUITE_TESTS = (
    "test_samples",
    "test_sizes",
    "test_layouts",
    "test_values",
    "test_arguments",
    "test_reference_inputs",
    "test_combinations",
    "test_first_derivative",
    "test_second_derivative",
    "test_forward_derivative",
    "test_variants",
    "test_inplace",
    "test_out",
    "test_compile",
    "test_inductor",
    "test_export",
    "test_dtypes",
    "test_errors",
)
"""The tests of ``OpSuite``, with the most basic first."""

_MIXED_INPUTS = (
    "test_reference_inputs",
    "test_combinations",
    "test_first_derivative",
    "test_second_derivative",
)
"""The tests that vary several things, and so meet the bugs of those that vary one."""
_COMPARED_WITH = {
    "test_samples": ("test_variants", "test_inplace"),
    "test_first_derivative": ("test_second_derivative", "test_forward_derivative"),
}
"""For a test, those that take what it checks to be right."""
_FINDING = re.compile(r"^\d+\. (([^:\n]+): .*)", re.MULTILINE)
_DETAILS = re.compile(r"\b(bool|u?int|b?float|complex)\d*\b|\d+")


class SuiteFailure(NamedTuple):
    """A failed test of ``OpSuite``."""

    result: TestFinished
    template: str
    checks: frozenset[str]
    """The checks that have a finding. There are none if the failure is not from the search."""
    headline: str
    """The first finding, or else the first line of the message."""

    @classmethod
    def of(cls, result: TestFinished) -> Self | None:
        """Return None for any other test, and for one that has more than one failure."""
        if not (result.params.op and len(result.incidents) == 1):
            return None
        name, op = split_name(result.name)[1], result.params.op.replace(".", "_")
        template = next((each for each in SUITE_TESTS if name.startswith(f"{each}_{op}_")), None)
        if template is None:
            return None
        message = result.incidents[0].message.strip()
        findings = _FINDING.findall(message)
        headline = findings[0][0] if findings else message.partition("\n")[0]
        return cls(result, template, frozenset(check for _, check in findings), headline)

    @property
    def operator(self) -> tuple[str, ...]:
        """The operator, in one class of one file. Each device type has its own class."""
        return self.result.file, split_name(self.result.name)[0], self.result.params.op

    @property
    def symptom(self) -> object:
        """What went wrong, without the details that differ between dtypes."""
        return self.checks or _DETAILS.sub("", self.headline)

    @property
    def changes(self) -> str:
        """The changes to a sample that the first finding needs, such as other sizes."""
        return self.headline.partition(", with ")[2]

    def explains(self, other: Self) -> bool:
        """Return whether this failure is enough to make a later test of its operator fail too."""
        if other.result.params.dtype not in ("", self.result.params.dtype):
            return False
        if other.checks and other.checks <= self.checks:
            needs_the_same = bool(self.changes) and self.changes == other.changes
            is_basic = self.template == "test_samples"
            return is_basic or needs_the_same or other.template in _MIXED_INPUTS
        if self.checks and other.template in _COMPARED_WITH.get(self.template, ()):
            return True
        # An operator that raises does so in every test, and a finding quotes the error.
        is_quoted = bool(other.headline) and other.headline in self.result.incidents[0].message
        return is_quoted and not other.checks


@dataclasses.dataclass
class Cause:
    """The most basic of some failed tests, and the others."""

    result: TestFinished
    headline: str = ""
    others: list[SuiteFailure] = dataclasses.field(default_factory=list)

    def describe_others(self) -> list[str]:
        """Return a line for each set of dtypes, with the tests that failed in just those."""
        dtypes: defaultdict[str, list[str]] = defaultdict(list)
        for each in self.others:
            dtypes[each.template].append(each.result.params.dtype)
        templates: defaultdict[str, list[str]] = defaultdict(list)
        for template in sorted(dtypes, key=SUITE_TESTS.index):
            templates[", ".join(dtypes[template])].append(template)
        return [
            ", ".join(names) + (f" in {where}" if where else "")
            for where, names in templates.items()
        ]


def group_by_cause(results: Iterable[TestFinished]) -> list[Cause]:
    """Group failed tests. A test from outside ``OpSuite`` is a cause of its own."""
    causes = []
    by_operator: defaultdict[tuple[str, ...], list[SuiteFailure]] = defaultdict(list)
    for result in results:
        if failure := SuiteFailure.of(result):
            by_operator[failure.operator].append(failure)
        else:
            causes.append(Cause(result))
    for operator in sorted(by_operator):
        causes += _causes_in_operator(by_operator[operator])
    return causes


def _causes_in_operator(failures: Sequence[SuiteFailure]) -> list[Cause]:
    causes: dict[object, Cause] = {}
    placed: list[tuple[SuiteFailure, object]] = []
    for failure in sorted(failures, key=_most_basic_first):
        explained = (key for earlier, key in placed if earlier.explains(failure))
        key = next(explained, (failure.template, failure.symptom))
        placed.append((failure, key))
        if key in causes:
            causes[key].others.append(failure)
        else:
            causes[key] = Cause(failure.result, failure.headline)
    return list(causes.values())


def _most_basic_first(failure: SuiteFailure) -> tuple[int, bool, str]:
    dtype = failure.result.params.dtype
    return SUITE_TESTS.index(failure.template), dtype != "float32", dtype
