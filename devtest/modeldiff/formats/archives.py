"""The members of a zip archive: checking their sizes, and finding their bytes."""

import struct
import zipfile
from collections import Counter
from pathlib import Path
from typing import IO

from devtest._base.parsing import excerpt
from devtest.errors import UsageError
from devtest.modeldiff.formats.validation import damaged, require_plausible_size

_LENGTHS_IN_LOCAL_HEADER = struct.Struct("<26xHH")
_IS_ENCRYPTED = 1
_MOST_DEFLATED = 1032
"""The best ratio that the deflate format can reach."""


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise damaged(path, "it is cut short, or the directory at its end is garbled") from None


def checked_members(archive: zipfile.ZipFile, path: Path, allowance: int) -> list[zipfile.ZipInfo]:
    """Return the files in an archive, if it can hold them and they expand within ``allowance``."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    for name, count in Counter(member.filename for member in members).most_common(1):
        if count > 1:
            raise damaged(path, f"it holds {excerpt(name)} twice")
    for member in members:
        is_stored = member.compress_type == zipfile.ZIP_STORED
        # zipfile expands the other methods without any limit.
        is_supported = is_stored or member.compress_type == zipfile.ZIP_DEFLATED
        if member.flag_bits & _IS_ENCRYPTED or not is_supported:
            raise UsageError(
                f"{path} is encrypted, or compressed by another method than deflate. "
                "Use the file as NumPy or torch wrote it."
            )
        if member.file_size > member.compress_size * (1 if is_stored else _MOST_DEFLATED):
            raise damaged(
                path,
                f"{excerpt(member.filename)} declares {member.file_size:,} bytes, "
                f"but has {member.compress_size:,}",
            )
    if (total := sum(member.compress_size for member in members)) > path.stat().st_size:
        raise damaged(path, f"its members declare {total:,} bytes, which is more than it has")
    size = sum(member.file_size for member in members)
    require_plausible_size(path, "its members", size, allowance, "Save it without compression.")
    return members


def start_of(member: zipfile.ZipInfo, archive: IO[bytes]) -> int | None:
    """Return the offset of a member's bytes in the archive, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    archive.seek(member.header_offset)
    header = archive.read(_LENGTHS_IN_LOCAL_HEADER.size)
    if len(header) < _LENGTHS_IN_LOCAL_HEADER.size or not header.startswith(b"PK\3\4"):
        raise zipfile.BadZipFile(f"{excerpt(member.filename)} is not where its directory says")
    return archive.tell() + int(sum(_LENGTHS_IN_LOCAL_HEADER.unpack(header)))
