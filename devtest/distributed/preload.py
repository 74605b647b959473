"""The ranks' fork server, and what it imports ahead of time so that each rank need not.

Besides torch, the server imports each slow part of torch that an earlier rank or the parent has
used. They request that by creating a file, named after the module, in the server's folder.
"""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from devtest._base import settings
from devtest._base.forkserver import ForkServer
from devtest._compat import cpython, torch_distributed

# Prefixes of the variables that torch and its libraries read on import, and the exceptions.
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "ATEN_")
_READ_LATER = ("TORCH_NCCL_", "TORCHELASTIC_")

# Importing these touches no device.
_ALWAYS = (
    "torch",
    "numpy.random",
    "devtest.distributed.case",
    "devtest.torch_names.platform_flags",
)
_IF_LOADED = (
    "devtest.distributed.continuous",
    "devtest.distributed.decorators",
    "devtest.cli.script",
    "devtest.core.instantiate",
    "devtest.core.generation.parameters",
    "pytest",
)
# Each takes up to a second to import, often lazily: an optimizer's step imports dynamo.
_ON_REQUEST = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor",
)

_server: ForkServer | None = None
_server_variables: dict[str, str] = {}


def current_server() -> ForkServer:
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
        loaded = [name for name in _IF_LOADED if name in sys.modules]
        _server = ForkServer([*_ALWAYS, *loaded, f"{__name__}:serve_preload_requests"])
        _server_variables = variables
    request_preload(_server.folder)
    return _server


def request_preload(server_folder: Path) -> None:
    """Ask the server to import, before its next fork, the slow modules that this process uses."""
    for name in _ON_REQUEST:
        if name in sys.modules:
            with contextlib.suppress(OSError):
                (server_folder / name).touch()


def serve_preload_requests() -> None:
    """In the server: arrange to import the requested modules before each fork."""
    folder = Path(settings.text(settings.SERVER_FOLDER_KEY))
    server_pid, pending = os.getpid(), set(_ON_REQUEST)

    def run_preloads() -> None:
        if os.getpid() != server_pid:
            return
        requested = [name for name in sorted(pending) if (folder / name).exists()]
        pending.difference_update(requested)  # First, since is_safe_to_import forks too.
        for name in filter(is_safe_to_import, requested):
            importlib.import_module(name)
            cpython.share_exit_handlers_with_forks()
        gc.freeze()  # A rank's garbage collector then leaves the shared pages alone.

    # Otherwise asking whether there is a GPU would make it unusable in every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.register_at_fork(before=run_preloads)


def is_safe_to_import(name: str) -> bool:
    """Find out, in a throwaway child, whether forks can still use the GPU after the import."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return True

    def import_and_check() -> bool:
        importlib.import_module(name)
        return _is_true_in_fork(lambda: not torch_distributed.is_in_bad_fork(accelerator))

    return _is_true_in_fork(import_and_check)


def _is_true_in_fork(predicate: Callable[[], bool]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(not predicate())
    finally:
        os._exit(1)
