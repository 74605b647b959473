"""The work that interpreted kernels have done, in a unit that is the same on every machine.

The unit is one small load or store. The autotuner and ``check_op`` count their budgets in it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator


class LaunchTooLarge(Exception):
    """A launch has a valid grid, but more programs than ``Workload.limiting_programs`` allows."""


@dataclasses.dataclass
class Workload:
    total: int = 0
    _max_programs: float = math.inf

    @contextlib.contextmanager
    def limiting_programs(self, count: float) -> Iterator[None]:
        previous, self._max_programs = self._max_programs, count
        try:
            yield
        finally:
            self._max_programs = previous

    def require_room(self, grid: tuple[int, ...]) -> None:
        if math.prod(grid) > self._max_programs:
            raise LaunchTooLarge(f"The grid {grid} would take too long to interpret.")


workload = Workload()
