"""What an xdist worker leaves for the controller, which has no torch and collects no test."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import pytest

from devtest._base.events import case_order_mismatch, unused_devices_message

_KEY = "devtest"


class Findings(TypedDict):
    """What one process has learnt that concerns the whole run, and no single test."""

    failures: list[str]
    unused_devices: list[str]
    numbering: dict[str, str]


class Notes(TypedDict, total=False):
    refusal: str
    """Why the options cannot be followed."""
    fault: str
    """The device fault for which the worker ended early."""
    samples: dict[str, int]
    """The totals of ``SampleLog``, if one sample was asked for."""
    findings: Findings


def notes_of(holder: Any) -> Notes | None:
    """Return the notes in a worker's config or in its node, or None if this is neither."""
    output = getattr(holder, "workeroutput", None)
    return None if output is None else output.setdefault(_KEY, {})


def judge_samples(session: pytest.Session, samples: Mapping[str, int]) -> None:
    """Keep a run from passing if none of its tests had the sample that was asked for."""
    if samples.keys() == {"unmet"} and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        session.shouldfail = "no test has the sample that was asked for"


def judge_run(session: pytest.Session, processes: Sequence[Findings]) -> None:
    """Keep a run from passing if its processes have found a reason, and show the reason."""
    complaints = [failure for each in processes for failure in each["failures"]]
    complaints += filter(None, [case_order_mismatch(each["numbering"] for each in processes)])
    unused = set.intersection(*[set(each["unused_devices"]) for each in processes] or [set()])
    if session.exitstatus == pytest.ExitCode.OK:
        if complaints or session.testsfailed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif unused and not session.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            complaints.append(unused_devices_message(sorted(unused)))
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        for complaint in complaints:
            reporter.write_line(f"\ndevtest: {complaint}", red=True)
