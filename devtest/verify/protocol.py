"""What the supervisor of ``devtest verify`` and its workers tell each other.

A worker gets one task. It sends a ``Stage`` whenever it makes progress, and a ``TaskResult`` last.
"""

import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.call_journal import CrashedCall

WORKER_MODULE = "devtest.verify.worker"

Sizes = dict[str, int]
"""A value for some of ``ProblemFile.constants``. The others keep the values in the file."""


class VerifyRequest(NamedTuple):
    """The command's arguments. A ``depth`` of None is ``check_op``'s default."""

    reference: str
    candidate: str
    derivatives: int
    depth: int | None
    slack: float
    known: Sequence[str]
    seed: int
    timeout: float
    """The seconds that a worker may take for one stage or one call, or 0 for no limit."""


class PlanTask(NamedTuple):
    """Choose the sizes. It runs only the reference."""

    base: Sizes | None = None
    """The sizes to enlarge, if those are not the smallest."""


class CheckTask(NamedTuple):
    """Check the candidate on one instance of the problem."""

    sizes: Sizes
    is_enlarged: bool = False
    """Whether a smaller instance has had the whole search, so that this one gets a short one."""
    crashes: tuple[CrashedCall, ...] = ()


class TaskFiles(NamedTuple):
    """The files in which a worker leaves what explains its death."""

    output: Path
    stack: Path
    last_call: Path


class Stage(enum.StrEnum):
    """What a worker is doing. Each value completes "The process was killed while ..."."""

    STARTING = "starting"
    REFERENCE = "running the reference"
    IMPORT = "importing the candidate"
    CONSTRUCTION = "constructing ModelNew"
    CHECK = "checking the candidate"

    @property
    def runs_candidate(self) -> bool:
        return self not in (Stage.STARTING, Stage.REFERENCE)


class DeviceChosen(NamedTuple):
    """The first message after a worker has started."""

    name: str
    simulation: str
    """What is simulated, as ``--simulate`` takes it, or ``""`` on a real GPU."""


class FallbacksFound(NamedTuple):
    """How often one forward pass of the candidate called each of torch's computing operators."""

    calls: dict[str, int]


class CandidateFinding(NamedTuple):
    """One fault of the candidate, with the fields of a ``Finding`` that are text."""

    check: str
    cause: str
    detail: str
    key: str = ""
    """What ``--known`` takes. It is empty if the finding cannot be accepted."""
    input: str = ""
    reproduction: str = ""


class SizePlan(NamedTuple):
    """The result of a ``PlanTask``."""

    original: Sizes
    bases: list[Sizes]
    """The instances for the whole search, smallest first. The first that is accepted gets it."""
    enlarged: list[list[Sizes]]
    """For each size that the constructor fixes, instances of which one must be accepted."""
    warnings: Sequence[str] = ()


class InstanceReport(NamedTuple):
    """The result of a ``CheckTask``. Its mappings are those of ``check_op``'s ``Report``."""

    sizes: Sizes
    findings: Sequence[CandidateFinding] = ()
    accepted: Sequence[CandidateFinding] = ()
    checked: Mapping[str, int] = {}
    inputs: Mapping[str, int] = {}
    longest: Mapping[str, int] = {}
    not_checked: Mapping[str, str] = {}
    unmet: Mapping[str, str] = {}
    warnings: Sequence[str] = ()
    unused_kernels: Sequence[str] = ()
    """The candidate's Triton kernels, if it has launched none."""


class SizesRefused(NamedTuple):
    """The candidate's own check has rejected the instance."""

    reason: str


class NoVerdict(NamedTuple):
    """The candidate cannot run on this machine, or the reference is broken."""

    reason: str


TaskResult = SizePlan | InstanceReport | SizesRefused | NoVerdict


def format_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items()) or "the problem's sizes"
