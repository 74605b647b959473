"""The last import of the server that workers are forked from. Elsewhere it does nothing."""

import atexit
import gc
import os
import pkgutil
import shutil

from devtest._base import processes, settings
from devtest.devices import plugins

_USED_BY_MOST = (
    *("numpy.random", "multiprocessing.popen_forkserver", "devtest.runner.supervisor.server"),
    "devtest:run_tests",
    *(
        f"devtest:{name}"
        for name in ("instantiate_device_type_tests", "parametrize", "make_tensor")
    ),
)


def _tidy_up(folder: str, server: int) -> None:
    """The server reaches its exit only if the supervisor was killed, and could not do this."""
    if os.getpid() == server:
        shutil.rmtree(folder, ignore_errors=True)


def _prepare(folder: str) -> None:
    for name in _USED_BY_MOST:
        pkgutil.resolve_name(name)
    plugins.installed()  # Their names alone: a back end may touch its device when it is imported.
    processes.share_exit_handlers()
    atexit.register(_tidy_up, folder, os.getpid())
    # A collection in a worker would otherwise write to, and so copy, every page of torch's objects.
    gc.freeze()


if server_folder := settings.text(settings.SERVER_FOLDER_KEY):
    _prepare(server_folder)
