"""Running the programs of a grid, one at a time.

Each runs to its end, unless it waits for another one. Then it stays on its thread, and the other
programs go on in a new thread. Only one thread runs at any moment, so the order is repeatable.
"""

import collections
import contextvars
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from devtest.sim.triton.ordering import ProgramClock

Grid = tuple[int, int, int]

_PATIENCE = 1024  # The iterations of a loop after which other programs get a turn.
_COST_OF_POLL = 64


class Activity(NamedTuple):
    """What all programs have done to memory so far."""

    accesses: int
    polls: int
    """The number of atomics and volatile loads."""
    changes: int
    last_address: int


class LoopHistory:
    """Tells whether a ``while`` loop is waiting for another program."""

    def __init__(self, activity: Activity) -> None:
        self._activity, self._patience = activity, _PATIENCE
        self._variables: object = None
        self.is_stuck = False
        """Whether its last iteration has changed neither memory nor a variable."""

    def should_wait(self, now: Activity, variables: Callable[[], object]) -> bool:
        """Record the start of an iteration, and return whether other programs should run first."""
        before, self._activity = self._activity, now
        if now.accesses == before.accesses:
            return False
        is_repeating = (now.changes, now.last_address) == (before.changes, before.last_address)
        previous, self._variables = self._variables, variables() if is_repeating else None
        self.is_stuck = is_repeating and previous == self._variables
        # A loop that counts its attempts is never stuck for certain.
        self._patience -= _COST_OF_POLL if now.polls > before.polls else 1
        if not self.is_stuck and self._patience > 0:
            return False
        self._patience = _PATIENCE
        return True


class Program(ProgramClock):
    """One instance of a kernel."""

    def __init__(self, ids: Grid) -> None:
        super().__init__()
        self.ids = ids
        self.loops: dict[Any, LoopHistory] = {}
        """Each ``while`` loop that it is in."""


class Deadlock(Exception):
    """Every program that can run is waiting."""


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
        self._finished = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._stuck_in_a_row = self._memory_version = 0

    def run(self, body: Callable[[], object], before_switch: Callable[[], None]) -> None:
        """Call ``body`` for each program, and ``before_switch`` whenever one ends or waits."""
        self._body, self._before_switch = body, before_switch
        self._work()
        for _ in self._threads:  # The list grows meanwhile.
            # A signal makes Thread.join take a running thread for a finished one.
            self._block_on(self._finished.acquire)
        for thread in self._threads:
            thread.join()
        del self._body, self._before_switch
        if self._error:
            raise self._error

    def _block_on(self, wait: Callable[[], object]) -> None:
        """Wait for another thread. Ctrl-C or a timeout must first end the program that it runs."""
        try:
            wait()
        except BaseException as interruption:
            self._error = interruption
            wait()

    def stop_if_cancelled(self) -> None:
        if self._error:
            raise _Cancelled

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

    def _work_in_thread(self) -> None:
        self._work()
        self._finished.release()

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
        if not can_start and self._stuck_in_a_row > len(self._waiting):
            raise Deadlock
        program, turn = self.current, threading.Semaphore(0)
        self._waiting.append(turn)
        if can_start:
            thread = threading.Thread(
                target=contextvars.copy_context().run, args=(self._work_in_thread,)
            )
            thread.daemon = True
            self._threads.append(thread)
            thread.start()
        else:
            self._waiting.popleft().release()
        self._block_on(turn.acquire)
        self.stop_if_cancelled()
        self.current = program
