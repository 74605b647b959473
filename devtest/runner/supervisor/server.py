"""Where workers come from: a server that has imported torch, and none of the user's code."""

import contextlib
import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from devtest._base import interpreters, processes, settings
from devtest.runner import resources
from devtest.runner.protocol import WorkerSpec

_WORKER = "devtest.runner.worker.main"
_FIRST, _LAST = "devtest.runner.supervisor.preloading", "devtest.runner.worker.preloaded"


class Server:
    """Forks workers in milliseconds, or spawns them where there is no fork."""

    def __init__(self, jobs: int, *, preloads_dynamo: bool) -> None:
        self.jobs = jobs
        self._limits = resources.thread_limits(jobs)
        self._preload = [_FIRST, _WORKER, *["torch._dynamo"] * preloads_dynamo, _LAST]
        # `python -m devtest` puts the current folder first, where torch has not been looked for.
        is_command = "torch" not in sys.modules and not sys.flags.safe_path
        self._path = interpreters.import_path(skip=int(is_command))
        self._context: Any = multiprocessing.get_context(
            "forkserver" if processes.CAN_FORK else "spawn"
        )

    def __enter__(self) -> Self:
        """Start importing torch, without waiting for it."""
        if processes.CAN_FORK:
            interpreters.socket_folder()
        self.folder = tempfile.mkdtemp(prefix="devtest-")
        if processes.CAN_FORK:
            from multiprocessing import forkserver

            forkserver.set_forkserver_preload(self._preload)
            with self._launching():
                forkserver.ensure_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill()  # Left to itself, it would first finish its imports.
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self, *, is_alone: bool) -> dict[str, str]:
        return settings.child_environment(**({} if is_alone else self._limits))

    def start(self, order: WorkerSpec, pipe: Connection) -> BaseProcess:
        try:
            return self._start(order, pipe)
        except (ConnectionError, EOFError):  # The server may have just been killed.
            self._kill()
            return self._start(order, pipe)

    def _start(self, order: WorkerSpec, pipe: Connection) -> BaseProcess:
        process: BaseProcess = self._context.Process(target=_enter, args=(order, pipe, sys.path))
        with self._launching():
            process.start()
        return process

    def _kill(self) -> None:
        if processes.CAN_FORK:
            from multiprocessing import forkserver

            server: Any = forkserver._forkserver
            if server._forkserver_pid is not None:
                os.kill(server._forkserver_pid, signal.SIGKILL)
                with contextlib.suppress(OSError):
                    server._stop()

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        with (
            settings.exported({settings.SERVER_FOLDER_KEY: self.folder, **self._limits}),
            interpreters.importing_from(self._path),
            processes.main_module_hidden(),
            _interrupts_held(),
        ):
            yield


def _interrupts_held() -> contextlib.AbstractContextManager[None]:
    """A new process inherits the mask, so Ctrl-C cannot make it print a traceback as it starts."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # Starting it would lift the mask.
    return processes.signals_blocked(signal.SIGINT)


def _enter(order: WorkerSpec, pipe: Connection, path: list[str]) -> None:
    main = pkgutil.resolve_name(f"{_WORKER}:main")
    sys.path[:] = path
    main(order, pipe)
