"""Running the programs of a grid, one at a time.

Each runs to its end, unless it waits for another one. Then it stays on its thread, and the other
programs go on in a new thread. Only one thread runs at any moment, so the order is repeatable.
"""

import collections
import contextvars
import math
import threading
from collections.abc import Callable
from typing import Any

from devtest.sim.triton.ordering import ProgramClock

Grid = tuple[int, int, int]


class Program(ProgramClock):
    """One instance of a kernel."""

    def __init__(self, ids: Grid) -> None:
        super().__init__()
        self.ids = ids
        self.loops: dict[Any, Any] = {}
        """The state at the start of the last iteration of each ``while`` loop that it is in."""


class Deadlock(Exception):
    """Every program that can run is waiting, or a run in reverse has waited too often."""


class _Cancelled(BaseException):
    """Ends a waiting program after another one has failed."""


class ProgramScheduler:
    """The programs of one launch.

    Args:
        kernel_name: For reports.
        grid: The number of programs along each axis.
        max_resident: How many programs a GPU could hold at once.
        is_reversed: Whether the last program runs first.
    """

    current: Program

    def __init__(self, kernel_name: str, grid: Grid, max_resident: int, is_reversed: bool) -> None:
        self.kernel_name, self.grid, self.max_resident = kernel_name, grid, max_resident
        numbers = range(math.prod(grid))
        self.unstarted = len(numbers)
        self._numbers = reversed(numbers) if is_reversed else iter(numbers)
        self._waiting: collections.deque[threading.Semaphore] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._stuck_in_a_row = self._memory_version = 0
        # In reverse, programs that each wait for the one before would take quadratic time.
        self._waits_left = 8 * len(numbers) + 1000 if is_reversed else math.inf

    def run(self, body: Callable[[], object], before_switch: Callable[[], None]) -> None:
        """Call ``body`` for each program, and ``before_switch`` whenever one ends or waits."""
        self._body, self._before_switch = body, before_switch
        try:
            self._work()
            for thread in self._threads:  # The list grows meanwhile.
                thread.join()
        except BaseException as interruption:
            self._error = interruption
        del self._body, self._before_switch
        if self._error:
            raise self._error

    def _work(self) -> None:
        width, height, _ = self.grid
        try:
            while self.unstarted and not self._error:
                self.unstarted -= 1
                rest, x = divmod(next(self._numbers), width)
                self.current = Program((x, rest % height, rest // height))
                self._body()
                self._before_switch()
                self.current.forget()
        except BaseException as error:
            self._error = self._error or error
        if self._waiting:
            self._waiting.popleft().release()

    def wait(self, memory_version: int, is_stuck: bool) -> None:
        """Let other programs run.

        Args:
            memory_version: A number that changes whenever memory does.
            is_stuck: Whether the current program is sure to wait again unless memory changes.
        """
        self._before_switch()
        if not is_stuck or memory_version != self._memory_version:
            self._stuck_in_a_row, self._memory_version = 0, memory_version
        self._stuck_in_a_row += is_stuck
        can_start = self.unstarted and len(self._waiting) + 1 < self.max_resident
        self._waits_left -= 1
        if self._waits_left < 0 or (not can_start and self._stuck_in_a_row > len(self._waiting)):
            raise Deadlock
        program, turn = self.current, threading.Semaphore(0)
        self._waiting.append(turn)
        if can_start:
            thread = threading.Thread(target=contextvars.copy_context().run, args=(self._work,))
            thread.daemon = True
            self._threads.append(thread)
            thread.start()
        else:
            self._waiting.popleft().release()
        turn.acquire()
        if self._error:
            raise _Cancelled
        self.current = program
