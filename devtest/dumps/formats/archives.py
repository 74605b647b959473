"""Finding the bytes of a zip archive's members, so that they can be read where they lie."""

import struct
import zipfile
from typing import IO

_LENGTHS_IN_LOCAL_HEADER = struct.Struct("<26xHH")


def start_of(member: zipfile.ZipInfo, archive: IO[bytes]) -> int | None:
    """Return the offset of a member's bytes in the archive, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    archive.seek(member.header_offset)
    header = archive.read(_LENGTHS_IN_LOCAL_HEADER.size)
    if len(header) < _LENGTHS_IN_LOCAL_HEADER.size:
        raise zipfile.BadZipFile(f"{member.filename} is cut short")
    return archive.tell() + int(sum(_LENGTHS_IN_LOCAL_HEADER.unpack(header)))
