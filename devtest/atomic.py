"""Writing a file so that nobody ever reads half of it."""

import os
import shutil
from pathlib import Path

from devtest.errors import UsageError


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file's content in one step, keeping its mode and any symbolic link to it."""
    if path.is_char_device() or path.is_fifo():  # Such as /dev/stdout, which must stay what it is.
        path.write_bytes(data)
        return
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise UsageError("the file is read-only. Make it writable.")
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
