"""What an xdist worker leaves for the controller, which has no torch and collects no test."""

from collections.abc import Mapping
from typing import Any, TypedDict

import pytest

_KEY = "devtest"


class Notes(TypedDict, total=False):
    refusal: str
    """Why the options cannot be followed."""
    fault: str
    """The device fault for which the worker ended early."""
    samples: dict[str, int]
    """The totals of ``SampleLog``, if one sample was asked for."""


def notes_of(holder: Any) -> Notes | None:
    """Return the notes in a worker's config or in its node, or None if this is neither."""
    output = getattr(holder, "workeroutput", None)
    return None if output is None else output.setdefault(_KEY, {})


def judge_samples(session: pytest.Session, samples: Mapping[str, int]) -> None:
    """Keep a run from passing if none of its tests had the sample that was asked for."""
    if samples.keys() == {"unmet"} and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        session.shouldfail = "no test has the sample that was asked for"
