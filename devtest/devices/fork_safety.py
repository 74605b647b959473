"""Importing the user's code in a process that is going to be forked."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

from devtest._base import settings
from devtest._base.forking import ForkCheck
from devtest.devices import registry

# With this, `torch.cuda.is_available` does not start the driver, after which no fork could use it.
_NVML_KEY = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def keeping_forkable() -> Iterator[Callable[[], str]]:
    """Avoid needless threads in the block. Yield a function that says what prevents a fork."""
    check, threads = ForkCheck(), torch.get_num_threads()

    def obstacle() -> str:
        used = (each.name for each in registry.active_types() if each.was_used())
        return next((f"{name} has been initialized" for name in used), "") or check.obstacle()

    if threads > 1:
        torch.set_num_threads(1)
    with settings.with_env({} if settings.env_text(_NVML_KEY) else {_NVML_KEY: "1"}):
        try:
            yield obstacle
        finally:
            if threads > 1 and torch.get_num_threads() == 1:
                torch.set_num_threads(threads)


@contextlib.contextmanager
def pausing_garbage_collection() -> Iterator[None]:
    """Imports make many objects and little garbage, so collecting during them is wasted time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # A collection in a fork would write to, and so copy, all of their pages.
        gc.enable()
