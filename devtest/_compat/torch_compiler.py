"""torch's private API for what the compiler can use, and for its logs. Imports happen on use."""

import contextlib
import logging
import subprocess
from collections.abc import Iterator

import torch


def has_triton() -> bool:
    """Return whether Triton is installed and supports one of the devices."""
    from torch.utils._triton import has_triton

    return has_triton()


def can_compile_cpp() -> bool:
    """Return whether inductor can build and load a C++ library."""
    from torch._inductor import codecache, exc

    try:
        codecache.CppCodeCache.load("")
    except (OSError, subprocess.CalledProcessError, exc.CppCompileError, exc.InvalidCxxCompiler):
        return False
    return True


@contextlib.contextmanager
def fresh_log_state() -> Iterator[None]:
    """Forget which logs are on for the length of a block, and restore the loggers afterwards."""
    logs = torch._logging._internal
    before = logs._get_log_state()
    logs._set_log_state(logs.LogState())
    try:
        yield
    finally:
        logs._set_log_state(before)
        configure_loggers()


def configure_loggers() -> None:
    """Set the levels and handlers of torch's loggers from its log state and ``TORCH_LOGS``."""
    torch._logging._internal._init_logs()


def artifact_logger(module: str, artifact: str) -> logging.Logger:
    """Return the logger through which a module of torch writes an artifact, such as a graph."""
    return torch._logging.getArtifactLogger(module, artifact)
