"""The last import of the server that workers are forked from. Nothing else may import this."""

import atexit
import gc
import os
import shutil
import weakref

import devtest
from devtest import settings

_USED_BY_MOST = ("run_tests", "instantiate_device_type_tests", "parametrize", "make_tensor", "ops")


def _tidy_up(folder: str, server: int) -> None:
    """The server reaches its exit only if the supervisor was killed, and could not do this."""
    if os.getpid() == server:
        shutil.rmtree(folder, ignore_errors=True)


for name in _USED_BY_MOST:
    getattr(devtest, name)
# These unregister torch's own operators, which would take each worker longer than its start.
for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
    finalizer.atexit = False
atexit.register(_tidy_up, settings.text(settings.SERVER_FOLDER_KEY), os.getpid())
# A collection in a worker would otherwise write to, and so copy, every page of torch's objects.
gc.freeze()
