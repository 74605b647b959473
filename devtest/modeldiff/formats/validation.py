"""Checks on the sizes and shapes that a file declares, made before any of its data is loaded.

A damaged or hostile file must not be able to use up memory or time.
"""

import math
import stat
import struct
import zipfile
from collections import Counter
from pathlib import Path
from typing import IO

from devtest._base.parsing import excerpt
from devtest.errors import UsageError
from devtest.modeldiff.saved_values import Shape

MAX_DIMS = 64
LOADED_ALLOWANCE, STREAMED_ALLOWANCE = 2**26, 2**28
"""The bytes that any file may expand to when loaded whole, and when read a window at a time."""
_MAX_EXPANSION = 100
"""Beyond its allowance, a file may expand to this many times its size."""

_LOCAL_HEADER_LENGTHS = struct.Struct("<26xHH")
_ENCRYPTED_FLAG = 1
_MAX_DEFLATE_RATIO = 1032


def damaged(path: Path, cause: object) -> UsageError:
    return UsageError(f"{path} is damaged: {cause}. Copy or save it again.")


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, or raise if it obviously holds no data."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not a regular file. Save the data in one.")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise damaged(path, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is only a Git LFS pointer. Fetch the data with `git lfs pull`.")
    return start


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def checked_shape(shape: object, name: str, path: Path) -> Shape:
    """Return a declared shape if it is valid. Even an empty tensor's strides must fit 64 bits."""
    if (
        isinstance(shape, list | tuple)
        and len(shape) <= MAX_DIMS
        and all(map(is_count, shape))
        and is_count(math.prod(filter(None, shape)))
    ):
        return tuple(shape)
    raise damaged(path, f"{excerpt(name)} has the impossible shape {excerpt(shape)}")


def check_expansion(
    path: Path, what: str, size: int, allowance: int, remedy: str = "Save it without compression."
) -> None:
    """Refuse a file in which ``what`` would expand to far more bytes than the file has."""
    stored = path.stat().st_size
    if size > allowance + _MAX_EXPANSION * stored:
        problem = f"{path} has {stored:,} bytes, but {what} would expand to {size:,}."
        raise UsageError(f"{problem} {remedy}")


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise damaged(path, "it is cut short, or the directory at its end is garbled") from None


def checked_members(archive: zipfile.ZipFile, path: Path, allowance: int) -> list[zipfile.ZipInfo]:
    """Return the files in a zip archive, after checking the sizes that they declare."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    for name, count in Counter(member.filename for member in members).most_common(1):
        if count > 1:
            raise damaged(path, f"it holds {excerpt(name)} twice")
    for member in members:
        is_stored = member.compress_type == zipfile.ZIP_STORED
        # zipfile decompresses the other methods without any limit on the size.
        is_supported = is_stored or member.compress_type == zipfile.ZIP_DEFLATED
        if member.flag_bits & _ENCRYPTED_FLAG or not is_supported:
            raise UsageError(
                f"{path} is encrypted, or compressed by another method than deflate. "
                "Use the file as NumPy or torch wrote it."
            )
        if member.file_size > member.compress_size * (1 if is_stored else _MAX_DEFLATE_RATIO):
            sizes = f"{member.file_size:,} bytes, but has {member.compress_size:,}"
            raise damaged(path, f"{excerpt(member.filename)} declares {sizes}")
    if (total := sum(member.compress_size for member in members)) > path.stat().st_size:
        raise damaged(path, f"its members declare {total:,} bytes, which is more than it has")
    check_expansion(path, "its members", sum(member.file_size for member in members), allowance)
    return members


def member_offset(member: zipfile.ZipInfo, archive: IO[bytes]) -> int | None:
    """Return the offset of a member's bytes in a zip archive, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    archive.seek(member.header_offset)
    header = archive.read(_LOCAL_HEADER_LENGTHS.size)
    if len(header) < _LOCAL_HEADER_LENGTHS.size or not header.startswith(b"PK\3\4"):
        raise zipfile.BadZipFile(f"{excerpt(member.filename)} is not where its directory says")
    return archive.tell() + int(sum(_LOCAL_HEADER_LENGTHS.unpack(header)))
