"""Prepares a fork server, which imports this module first. Elsewhere the import does nothing."""

import atexit
import contextlib
import gc
import os
import pkgutil
import shutil

from devtest._base import settings
from devtest._compat import cpython


def _preload(names: list[str], folder: str) -> None:
    gc.disable()  # Importing torch makes many objects and no garbage.
    for name in ("multiprocessing.popen_forkserver", *names):
        with contextlib.suppress(ImportError):  # A child that needs it will report the error.
            found = pkgutil.resolve_name(name)
            if ":" in name:
                found()
    cpython.share_exit_handlers_with_forks()
    atexit.register(_exit_server, os.getpid(), folder)
    # A collection in a child would otherwise write to, and so copy, every page of torch's objects.
    gc.freeze()
    gc.enable()
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of tensors of a few MiB, which halves the time of some tests.

    It returns them to the system, and so takes a page fault for each page of the next one, until
    the process has freed one larger block. Only a block of under 32 MiB counts: see mallopt(3).
    """
    bytes(31 * 2**20)


def _exit_server(server_pid: int, folder: str) -> None:
    if os.getpid() == server_pid:
        shutil.rmtree(folder, ignore_errors=True)
        # Finalizing torch takes half a second, during which the run's output pipes stay open.
        os._exit(0)


if _names := settings.split_names(settings.env_text(settings.SERVER_PRELOAD_KEY)):
    _preload(_names, settings.env_text(settings.SERVER_FOLDER_KEY))
