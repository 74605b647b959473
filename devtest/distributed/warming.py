"""Keeping the fork server warm: it imports, once, what each rank would otherwise import anew."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from devtest._base import processes

WISHES_KEY = "DEVTEST_RANK_SERVER_WISHES"
"""Given to the server alone: a folder with a file named after each module that it should import."""

# Parts of torch that take up to a second to import, often lazily: an optimizer's step needs dynamo.
_SLOW_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor",
)


def wish_for_imports(wishes: Path) -> None:
    """Ask the server to import, before its next fork, the slow modules that this process uses."""
    for name in _SLOW_IMPORTS:
        if name in sys.modules:
            with contextlib.suppress(OSError):
                (wishes / name).touch()


def is_safe_to_import(name: str) -> bool:
    """Find out, in a throwaway child, whether forks can still use the GPU after the import."""
    import torch

    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return True

    def trial() -> bool:
        importlib.import_module(name)
        return _holds_in_a_fork(lambda: not torch.get_device_module(accelerator)._is_in_bad_fork())

    return _holds_in_a_fork(trial)


def _holds_in_a_fork(claim: Callable[[], bool]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(not claim())
    finally:
        os._exit(1)


def prepare_server(wishes: Path) -> None:
    """In the server: grant wishes before each fork, and be quick to exit."""
    server, pending = os.getpid(), set(_SLOW_IMPORTS)

    def grant_wishes() -> None:
        granted = [name for name in sorted(pending) if (wishes / name).exists()]
        if os.getpid() == server:
            pending.difference_update(granted)  # First, since a trial forks too.
            for name in filter(is_safe_to_import, granted):
                importlib.import_module(name)
                processes.share_exit_handlers()
            gc.freeze()  # A rank's collector then leaves the shared pages alone.

    # Otherwise asking whether there is a GPU would make it unusable in every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    processes.share_exit_handlers()
    os.register_at_fork(before=grant_wishes)
    # Taking torch apart costs half a second, during which the run's output pipes stay open.
    atexit.register(lambda: os.getpid() == server and os._exit(0))
