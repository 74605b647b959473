"""The last import of the server that workers are forked from. Nothing else may import this."""

import atexit
import gc
import os
import shutil

from devtest import settings


def _tidy_up(folder: str, server: int) -> None:
    """The server reaches its exit only if the supervisor was killed, and could not do this."""
    if os.getpid() == server:
        shutil.rmtree(folder, ignore_errors=True)


atexit.register(_tidy_up, settings.text(settings.SERVER_FOLDER_KEY), os.getpid())
# A collection in a worker would otherwise write to, and so copy, every page of torch's objects.
gc.freeze()
