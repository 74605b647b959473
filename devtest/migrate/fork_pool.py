"""Calling a function once in each of many short-lived forks, which may crash or hang."""

import collections
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from devtest._base import processes, settings

_POLL_SECONDS = 0.1


class ForkPool:
    """Calls a function in a new process for each argument, a few at a time.

    Args:
        preload: What the processes find imported, as for ``ForkServer``.
        jobs: How many processes may run at once.
        timeout: The seconds after which a process is stopped, or None for no limit.
    """

    def __init__(self, preload: Sequence[str], jobs: int, timeout: float | None) -> None:
        self._server = processes.ForkServer(preload)
        self._jobs, self._timeout = jobs, timeout or math.inf
        self._running: dict[processes.ChildProcess, tuple[int, float]] = {}
        """The index of each process's argument, and its deadline."""

    def map(self, function: str, arguments: Iterable[object]) -> Iterator[Any]:
        """Yield, in order, what ``function(argument, pipe)`` sends, or a phrase for how it died."""
        waiting = collections.deque(enumerate(arguments))
        answers: dict[int, object] = {}
        for index in range(len(waiting)):
            while index not in answers:
                while waiting and len(self._running) < self._jobs:
                    self._start(function, *waiting.popleft())
                wait([each for child in self._running for each in child.waitables], _POLL_SECONDS)
                answers.update(self._take_answers())
            yield answers.pop(index)

    def _start(self, function: str, index: int, argument: object) -> None:
        environment = settings.child_environment()
        child = processes.ChildProcess(self._server, function, argument, environment=environment)
        self._running[child] = index, time.monotonic() + self._timeout

    def _take_answers(self) -> Iterator[tuple[int, object]]:
        for child, (index, deadline) in list(self._running.items()):
            exit_code = child.exit_code  # Read first, since it may answer just before it exits.
            answer = child.receive()
            if answer is None and exit_code is not None:
                answer = processes.describe_exit(exit_code)
            elif answer is None and time.monotonic() > deadline:
                answer = f"did not finish in {self._timeout:g} seconds"
            if answer is not None:
                self._stop(child)
                yield index, answer

    def _stop(self, child: processes.ChildProcess) -> None:
        processes.stop([child])
        child.close()
        del self._running[child]

    def close(self) -> None:
        for child in list(self._running):
            self._stop(child)
        self._server.kill()
