"""Checks on what a file declares, made before any memory or time is spent on it."""

import math
import stat
from pathlib import Path

from devtest._base.parsing import excerpt
from devtest.errors import UsageError
from devtest.modeldiff.sources import Shape

MOST_DIMS = 64
LOADED_BYTES, STREAMED_BYTES = 2**26, 2**28
"""What even a tiny file may expand to, if that is loaded whole or read a window at a time."""
_BYTES_PER_BYTE = 100


def damaged(path: Path, cause: object) -> UsageError:
    return UsageError(f"{path} is damaged: {cause}. Copy or save it again.")


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, unless it is plain that the file holds no data."""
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
    """Return a declared shape, if a tensor can have it. Even an empty one has 64-bit strides."""
    if (
        isinstance(shape, list | tuple)
        and len(shape) <= MOST_DIMS
        and all(map(is_count, shape))
        and is_count(math.prod(filter(None, shape)))
    ):
        return tuple(shape)
    raise damaged(path, f"{excerpt(name)} has the impossible shape {excerpt(shape)}")


def require_plausible_size(path: Path, what: str, size: int, allowance: int, remedy: str) -> None:
    """Refuse a file that stands for far more bytes than it has."""
    stored = path.stat().st_size
    if size > allowance + _BYTES_PER_BYTE * stored:
        raise UsageError(
            f"{path} has {stored:,} bytes, but {what} would expand to {size:,}. {remedy}"
        )
