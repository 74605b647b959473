"""Whether atomics put an access by another program before what the current program does now.

This is the happens-before relation of PTX's memory model. An atomic that releases publishes all
that its program has done and seen, and a later atomic on the same address that acquires sees it.

Each access takes the next number from one counter, its stamp. Vector clocks would cost every atomic
the size of the grid. So the atomics form a graph, which is searched only after a conflict.
"""

import dataclasses
import heapq

ACQUIRE, RELEASE = 1, 2
_MAX_REMEMBERED = 8


@dataclasses.dataclass(slots=True, eq=False)
class SyncEvent:
    """An atomic, or another access that programs use to signal each other."""

    stamp: int
    program: "ProgramClock"
    flags: int
    on_same_address: list["SyncEvent"]
    """The last release before it on each of its addresses."""
    in_same_program: "SyncEvent | None"
    comes_after: "dict[ProgramClock, int] | None" = None
    """What searches have found to come before it. This keeps later searches short."""


class ProgramClock:
    """What one program is known to come after."""

    def __init__(self) -> None:
        self._last_event: SyncEvent | None = None
        self._seen_up_to: dict[ProgramClock, int] = {}
        self._unexplored: list[tuple[int, bool, SyncEvent]] = []
        """A heap with the latest event first. The flag says that it was reached by its address."""
        self._reached: set[tuple[int, bool]] = set()

    def add_event(self, stamp: int, flags: int, on_same_address: list[SyncEvent]) -> SyncEvent:
        event = self._last_event = SyncEvent(stamp, self, flags, on_same_address, self._last_event)
        if flags & ACQUIRE and on_same_address:
            self._reach(event, by_address=False)
        return event

    def ignore_last_acquire(self) -> None:
        """A program that discards an atomic's result cannot know which others came before it."""
        if self._last_event:
            self._last_event.flags &= ~ACQUIRE

    def comes_after(self, program: "ProgramClock", stamp: int) -> bool:
        if program is self:
            return True
        while (seen := self._seen_up_to.get(program, 0)) < stamp:
            if not self._unexplored or -self._unexplored[0][0] < stamp:
                return False
            _, by_address, event = heapq.heappop(self._unexplored)
            self._explore(event, by_address)
        if (last := self._last_event) and len(last.comes_after or ()) < _MAX_REMEMBERED:
            last.comes_after = last.comes_after or {}
            last.comes_after[program] = seen
        return True

    def _explore(self, event: SyncEvent, by_address: bool) -> None:
        if by_address or event.flags & ACQUIRE:
            for earlier in event.on_same_address:
                self._reach(earlier, by_address=True)
        if by_address:
            self._reach(event, by_address=False)
            for program, stamp in [
                (event.program, event.stamp),
                *(event.comes_after or {}).items(),
            ]:
                self._seen_up_to[program] = max(stamp, self._seen_up_to.get(program, 0))
        elif event.in_same_program:
            self._reach(event.in_same_program, by_address=False)

    def _reach(self, event: SyncEvent, by_address: bool) -> None:
        if (event.stamp, by_address) not in self._reached:
            self._reached.add((event.stamp, by_address))
            heapq.heappush(self._unexplored, (-event.stamp, by_address, event))

    def forget(self) -> None:
        """Free the search's state. The program has ended, and only its events still matter."""
        self._seen_up_to, self._unexplored, self._reached = {}, [], set()
