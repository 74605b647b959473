"""The tests of one file that no worker has yet been given, and who should get which."""

import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping

from devtest.runner.protocol import SLICE_SECONDS

_LARGEST_BATCH = 1000
_GROWTH = 8
_LONG_SECONDS = 1.0


class Group:
    """The waiting tests of one class. Each worker that takes any pays for its ``setUpClass``."""

    def __init__(self, names: Iterable[str], recorded: Mapping[str, float]) -> None:
        self.names = deque(names)
        self.workers = 0
        self.setup_seconds = 0.0
        self._recorded = recorded
        self._known_seconds, self._unknown = 0.0, 0
        self._account(self.names, 1)

    def seconds(self, pace: float) -> float:
        """Estimate the work that is left, at ``pace`` for each test that was never timed."""
        return self._known_seconds + self._unknown * pace

    def take(self, most: int) -> list[str]:
        batch: list[str] = []
        seconds = 0.0
        while self.names and len(batch) < most and seconds < SLICE_SECONDS:
            batch.append(self.names.popleft())
            seconds += self._recorded.get(batch[-1], 0.0)
        self._account(batch, -1)
        return batch

    def give_back(self, names: list[str]) -> None:
        self.names.extendleft(reversed(names))
        self._account(names, 1)

    def _account(self, names: Collection[str], sign: int) -> None:
        known = [self._recorded[name] for name in names if name in self._recorded]
        self._known_seconds += sign * sum(known)
        self._unknown += sign * (len(names) - len(known))


class Backlog:
    """Hands out tests so that classes stay whole for as long as that keeps every worker busy."""

    def __init__(
        self,
        classes: Iterable[list[str]],
        recorded: Mapping[str, float],
        urgent: Collection[str],
        jobs: int,
    ) -> None:
        """``urgent`` tests come first. With several jobs, long tests and classes come next."""
        self._jobs, self._recorded = jobs, recorded

        def rank(name: str) -> tuple[bool, float]:
            seconds = recorded.get(name, 0.0)
            return name not in urgent, -seconds if jobs > 1 and seconds >= _LONG_SECONDS else 0

        groups = [Group(sorted(names, key=rank), recorded) for names in classes if names]
        groups.sort(key=lambda g: (g.names[0] not in urgent, -g.seconds(0) if jobs > 1 else 0))
        self._vacant = deque(groups)
        self._staffed: list[Group] = []
        self._spent, self._done, self._last_result = 0.0, 0, time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._vacant) or any(group.names for group in self._staffed)

    def note(self, seconds: float) -> None:
        """Learn from a finished test."""
        self._spent += seconds
        self._done += 1
        self._last_result = time.monotonic()

    def pace(self) -> float:
        """Guess the seconds of an untimed test. A long silence suggests that more will be slow."""
        return max(self._spent / (self._done or 1), time.monotonic() - self._last_result)

    def seconds(self) -> float:
        """Estimate the work that one more worker could share in."""
        pace = self.pace()
        shared = (max(0.0, g.seconds(pace) - g.setup_seconds) for g in self._staffed if g.names)
        return sum(group.seconds(pace) for group in self._vacant) + sum(shared)

    def next_group(self, current: Group | None) -> Group | None:
        """Move a worker on from ``current``, if that is used up."""
        if current is not None and current.names:
            return current
        self.leave(current)
        if self._vacant:
            group = self._vacant.popleft()
            self._staffed.append(group)
        else:
            pace = self.pace()
            worthwhile = [g for g in self._staffed if g.names and g.seconds(pace) > g.setup_seconds]
            if not worthwhile:
                return None
            group = max(worthwhile, key=lambda g: g.seconds(pace) / g.workers)
        group.workers += 1
        return group

    def take(self, group: Group, last_count: int, *, is_ending: bool) -> list[str]:
        """Return a batch. It starts small, since nobody can take it from a worker that is stuck.

        Once the run ``is_ending``, and others may soon have nothing else to do, it shrinks again.
        """
        share = len(group.names) // (2 * self._jobs) if is_ending else len(group.names)
        return group.take(max(1, min(_GROWTH * last_count, share, _LARGEST_BATCH)))

    def leave(self, group: Group | None) -> None:
        if group is not None:
            group.workers -= 1
            if not group.workers:
                self._staffed.remove(group)
                if group.names:
                    self._vacant.appendleft(group)

    def drain(self, only: Group | None = None) -> list[str]:
        """Remove and return the tests of one staffed group, or of all."""
        groups = [only] if only else [*self._staffed, *self._vacant]
        names: list[str] = []
        for group in groups:
            while group.names:
                names += group.take(len(group.names))
        if only is None:
            self._vacant.clear()
        return names
