"""The first import of the server that workers are forked from. Elsewhere it does nothing."""

import gc

from devtest._base import settings

if settings.text(settings.SERVER_FOLDER_KEY):
    # Importing torch makes many objects and no garbage. Each worker turns this on again.
    gc.disable()
