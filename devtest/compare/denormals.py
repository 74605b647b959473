"""Reading denormal numbers as they are stored, after ``torch.set_flush_denormal(True)``.

That switch makes the processor take them for zero, in torch, NumPy and Python alike.
"""

import contextlib
import struct
from collections.abc import Iterator

import torch

SMALLEST: float = struct.unpack("<d", (1).to_bytes(8, "little"))[0]
"""The smallest float, which is false while this thread flushes. A literal might parse as zero."""

_GRAIN = 2**15
"""torch gives each of its threads at least this many elements."""


def are_flushed() -> bool:
    """Say whether this thread takes denormals for zero. torch has no getter for that."""
    return not SMALLEST


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Turn flushing off in this thread, for a block or for each call of a function."""
    was_flushing = are_flushed() and torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


def are_flushed_by_workers(size: int) -> bool:
    """Say whether any of the threads that torch would use for ``size`` elements flushes.

    Each keeps the setting that was in force when it was started, and nothing can change that.
    """
    threads = torch.get_num_threads()
    if size <= _GRAIN or threads == 1:
        return False
    denormal = torch.ones((), dtype=torch.int32, device="cpu").view(torch.float32)
    return not denormal.expand(min(size, _GRAIN * threads)).ne(0).all()
