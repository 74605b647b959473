"""Write files atomically, keeping their owner, mode and links, and explain write errors."""

import contextlib
import errno
import glob
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from devtest.errors import UsageError

_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


class WriteError(UsageError):
    """A file could not be written, or devtest refuses to overwrite it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    @classmethod
    def from_os_error(cls, error: OSError, path: Path) -> "WriteError":
        return cls(path, f"{error.strerror or error}.")

    def __str__(self) -> str:
        return f"Cannot write {self.path}: {self.reason}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` in the block into a ``WriteError`` that names ``path``."""
    try:
        yield
    except OSError as error:
        raise WriteError.from_os_error(error, path) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file's content, and keep its owner, mode, attributes and links.

    The data goes to a temporary file, which is then renamed. Where a rename would change more than
    the content, as for a hard link, the file is overwritten in place and restored if that fails.

    Raises:
        WriteError: If the file cannot be written. It keeps its old content.
    """
    with writing(path):
        if is_stream(path):
            with open_for_writing(path) as stream:
                stream.write(data)
            return
        target = Path(os.path.realpath(path))
        try:
            old = target.stat()
        except FileNotFoundError:
            _replace_by_rename(target, data, None)
            return
        if not os.access(target, os.W_OK):
            raise WriteError(path, "the file is read-only. Make it writable.")
        if old.st_nlink > 1:
            _overwrite_in_place(target, data)
            return
        try:
            _replace_by_rename(target, data, old)
        except OSError as error:
            # The file is another user's, its folder is read-only, or it is a mount point.
            if error.errno not in (errno.EPERM, errno.EACCES, errno.EROFS, errno.EBUSY):
                raise
            _overwrite_in_place(target, data)


def remove_bytecode(source: Path) -> None:
    """Delete the ``.pyc`` files of a source file that has just been changed.

    Python and pytest would keep using them if the source has the same size as before, and was
    modified within the same second.
    """
    folder = Path(importlib.util.cache_from_source(str(source))).parent
    with contextlib.suppress(OSError):
        for compiled in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            compiled.unlink()


def is_stream(path: Path) -> bool:
    """Return whether ``path`` is a device, a pipe or a descriptor, which cannot be replaced."""
    return _descriptor(path) is not None or path.is_char_device() or path.is_fifo()


def open_for_writing(path: Path) -> BinaryIO:
    """Open and empty a file. A descriptor such as ``/dev/stdout`` keeps what it already has."""
    descriptor = _descriptor(path)
    return open(path if descriptor is None else os.dup(descriptor), "wb")


def _descriptor(path: Path) -> int | None:
    if found := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", str(path)):
        return int(found[1])
    return _STANDARD_STREAMS.get(str(path))


def _replace_by_rename(path: Path, data: bytes, old: os.stat_result | None) -> None:
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    file = temporary.open("xb")
    try:
        with file:
            if old:
                new = temporary.stat()
                if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                    os.chown(temporary, old.st_uid, old.st_gid)
                # Before the data, so that a private file's content is never readable by others.
                shutil.copystat(path, temporary)
                os.utime(temporary)
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite_in_place(path: Path, data: bytes) -> None:
    def write(content: bytes) -> None:
        # Truncating last keeps the old content's blocks, so a full disk has room to restore it.
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()

    before = path.read_bytes()
    try:
        write(data)
    except BaseException:
        write(before)
        raise
