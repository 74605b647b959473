"""Where workers come from: a server that has imported torch, and none of the user's code."""

import sys
from typing import Self

from devtest._base import settings
from devtest._base.forkserver import ForkServer
from devtest._base.processes import ChildProcess
from devtest.runner import resources
from devtest.runner.protocol import WorkerSpec

_WORKER = "devtest.runner.worker.main"


class Server:
    """Forks workers in milliseconds, or spawns them where there is no fork."""

    def __init__(self, jobs: int, *, preloads_dynamo: bool) -> None:
        self.jobs = jobs
        self._limits = resources.thread_limits(jobs)
        self._preload = [f"{_WORKER}:preload"]
        if preloads_dynamo:
            self._preload.append("torch._dynamo")

    def __enter__(self) -> Self:
        """Start importing torch, without waiting for it."""
        # `python -m devtest` puts the current folder first, where torch has not been looked for.
        is_command = "torch" not in sys.modules and not sys.flags.safe_path
        self._server = ForkServer(self._preload, self._limits, skip_path_entries=int(is_command))
        self.folder = self._server.folder
        self._server.launch()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.kill()

    def environment(self, *, is_alone: bool) -> dict[str, str]:
        return settings.child_environment(**({} if is_alone else self._limits))

    def start(self, order: WorkerSpec) -> ChildProcess:
        environment = order.environment | order.lane.variables
        return ChildProcess(self._server, f"{_WORKER}:main", order, environment=environment)
