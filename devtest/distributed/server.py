"""The fork server from which ranks start: it has imported torch, and nothing of the user's."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from devtest._base import interpreters, settings
from devtest._base.processes import CAN_FORK
from devtest.distributed import warming

_READ_AT_IMPORT = ("TORCH", "PYTORCH", "PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "ATEN_")
_READ_LATER = ("TORCH_NCCL_", "TORCHELASTIC_")
# None of these touches a device on import.
_ALWAYS = ("torch", "numpy.random", "devtest.distributed.case", "devtest.torch_names.platforms")
_IF_LOADED = (
    "devtest.distributed.presets",
    "devtest.distributed.continuous",
    "devtest.cli.script",
    "devtest.core.instantiate",
    "devtest.core.generation.parameters",
    "pytest",
)


class _Server:
    """It is not multiprocessing's own server, which the code under test may want for itself."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables = variables
        self.wishes = temporary_folder()
        self.path = interpreters.import_path()
        loaded = [name for name in _IF_LOADED if name in sys.modules]
        self._server: Any = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload([*_ALWAYS, *loaded, "devtest.distributed.preloaded"])

    def start(self, process: BaseProcess) -> None:
        # multiprocessing has no argument for the server.
        usual = multiprocessing.forkserver.connect_to_new_process
        multiprocessing.forkserver.connect_to_new_process = self._server.connect_to_new_process
        try:
            with settings.exported({warming.WISHES_KEY: str(self.wishes)}):
                process.start()
        finally:
            multiprocessing.forkserver.connect_to_new_process = usual

    def retire(self) -> None:
        """Let it end with the last of its ranks, and reap the servers that have ended."""
        if self._server._forkserver_pid is not None:
            os.close(self._server._forkserver_alive_fd)
            _retired.append(self._server._forkserver_pid)
        _retired[:] = filter(_is_running, _retired)


def _is_running(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitpid(child, os.WNOHANG)[0] == 0
    return False


_current: _Server | None = None
_retired: list[int] = []


class Starter:
    """Starts processes of the class ``proc``, or else of the fastest kind that acts as spawned."""

    def __init__(self, proc: Callable[..., BaseProcess] | None) -> None:
        self._server = _server_for_now() if CAN_FORK and proc is None else None
        method = "forkserver" if self._server else "spawn"
        self._proc = proc or multiprocessing.get_context(method).Process  # type: ignore[attr-defined]
        self.wishes = self._server.wishes if self._server else None
        """Where a rank may ask for imports, for the sake of later ranks."""
        self._path = self._server.path if self._server else interpreters.import_path()

    def start(self, name: str, target: Callable[..., None], *arguments: object) -> BaseProcess:
        process = self._proc(target=target, name=name, args=arguments)
        with interpreters.importing_from(self._path):
            if self._server:
                self._server.start(process)
            else:
                process.start()
        return process


def temporary_folder() -> Path:
    """Make a folder that goes when the run ends, even if this process is a worker and is killed."""
    return Path(tempfile.mkdtemp(prefix="devtest-", dir=interpreters.socket_folder()))


def _server_for_now() -> _Server:
    """Return a server that imported torch under the variables that a new process would see."""
    global _current
    variables = {
        key: value
        for key, value in settings.child_environment().items()
        if key.startswith(_READ_AT_IMPORT) and not key.startswith(_READ_LATER)
    }
    if _current is None or _current.variables != variables:
        if _current:
            _current.retire()
        _current = _Server(variables)
    warming.wish_for_imports(_current.wishes)
    return _current
