"""How much of the search to do."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from devtest.opcheck.inputs.plan import PORTIONS


class Effort(NamedTuple):
    """What is spent on each dtype, at depth 1."""

    samples: int
    """From how many samples inputs are derived."""
    is_thorough: bool
    """Whether the first of them gets the whole plan."""
    growth: float | None
    """The share of the usual budget for growing inputs, counted in elements so that it is the same
    on every machine. None is the whole budget, counted in time."""
    lap: int = 0
    """Which of the samples comes first, so that runs in several dtypes take different ones."""


BY_THE_CLOCK = Effort(samples=3, is_thorough=True, growth=None)


@dataclasses.dataclass(frozen=True)
class Scope:
    depth: int
    seconds: float
    orders: Collection[int]
    """0 for the operator itself, and 1 and 2 for its derivatives."""
    slack: float
    seed: int
    portions: Collection[str] = PORTIONS
    """The parts of the plan to follow."""
    with_samples: bool = True
    """Whether the samples themselves are examined."""
    effort: Effort = BY_THE_CLOCK
