"""The server from which ranks are forked.

It has imported torch, and each slow module that the parent or an earlier rank has used, but none of
the user's code.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from devtest._base import settings, simulation_state
from devtest._base.processes import ForkServer
from devtest._compat import cpython, torch_state
from devtest.devices.fork_safety import pausing_garbage_collection

# torch and its libraries read the variables with these prefixes on import, except _READ_LATER.
_READ_AT_IMPORT = (
    *("TORCH", "PYTORCH", "PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "ATEN_"),
    settings.SIMULATE_KEY,
)
_READ_LATER = ("TORCH_NCCL_", "TORCHELASTIC_")

# The fork server always imports these. None of them initializes a device.
_PRELOAD = ("numpy.random", "devtest.distributed.case")
# It imports these once the parent or a rank has used them. Each takes up to a second, and torch
# imports some of them lazily: creating an optimizer imports dynamo.
_PRELOAD_ON_REQUEST = (
    "devtest.cli.script",
    "devtest.core.generation.parameters",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor",
)

_server: ForkServer | None = None
_server_variables: dict[str, str] = {}


def current() -> ForkServer:
    """Return a server that imports torch under the variables that a new process would see."""
    global _server, _server_variables
    variables = {
        key: value
        for key, value in settings.child_environment().items()
        if key.startswith(_READ_AT_IMPORT) and not key.startswith(_READ_LATER)
    }
    if _server is None or variables != _server_variables:
        if _server:
            _server.release()
        _server = ForkServer([*_PRELOAD, f"{__name__}:_serve_preload_requests"])
        _server_variables = variables
    request_preload(_server.folder)
    return _server


def request_preload(server_folder: Path, *also: str) -> None:
    """Ask the server to import, before its next fork, the slow modules that this process uses.

    A request is an empty file, named after the module, in the server's folder.
    """
    for name in _PRELOAD_ON_REQUEST:
        if name in sys.modules or name in also:
            with contextlib.suppress(OSError):
                (server_folder / name).touch()


def _serve_preload_requests() -> None:
    # Without this, torch.cuda.is_available() in the server makes CUDA unusable in every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    folder = Path(settings.env_text(settings.SERVER_FOLDER_KEY))
    preload_before_each_fork(folder, cpython.share_exit_handlers_with_forks)


def preload_before_each_fork(folder: Path, after_import: Callable[[], object] = bool) -> None:
    """Have this process, but not its forks, import the modules that are requested in ``folder``."""
    pid, pending = os.getpid(), set(_PRELOAD_ON_REQUEST) - sys.modules.keys()

    def run_preloads() -> None:
        if os.getpid() != pid:
            return
        requested = [name for name in sorted(pending) if (folder / name).exists()]
        pending.difference_update(requested)  # is_safe_to_import forks, so this hook reruns.
        with pausing_garbage_collection():
            for name in filter(is_safe_to_import, requested):
                importlib.import_module(name)
                after_import()

    os.register_at_fork(before=run_preloads)


def is_safe_to_import(name: str) -> bool:
    """Find out, in a throwaway child, whether forks can still use the GPU after the import."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or name in sys.modules or simulation_state.enabled():
        return True

    def import_and_check() -> bool:
        importlib.import_module(name)
        return _is_true_in_fork(lambda: not torch_state.is_in_bad_fork(accelerator.type))

    return _is_true_in_fork(import_and_check)


def _is_true_in_fork(predicate: Callable[[], bool]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(not predicate())
    finally:
        os._exit(1)
