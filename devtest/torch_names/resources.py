"""Temporary resources for a test: files, directories, buffers and ports."""

import contextlib
import io
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def TemporaryFileName(*args: Any, delete: bool = True, **kwargs: Any) -> Iterator[str]:
    """Create an empty file for the length of a ``with`` block, and yield its path.

    Args:
        *args: Passed to ``tempfile.NamedTemporaryFile``.
        delete: Whether to remove the file afterwards, if it is still there.
        **kwargs: Passed to ``tempfile.NamedTemporaryFile``.
    """
    # Windows cannot open the file again until this handle is closed.
    kwargs["delete"] = False
    with tempfile.NamedTemporaryFile(*args, **kwargs) as file:
        name = file.name
    try:
        yield name
    finally:
        if delete:
            Path(name).unlink(missing_ok=True)


@contextlib.contextmanager
def TemporaryDirectoryName(suffix: str | None = None) -> Iterator[str]:
    """Create a directory for the length of a ``with`` block, and yield its path.

    Args:
        suffix: The end of the directory's name.
    """
    with tempfile.TemporaryDirectory(suffix) as name:
        yield name


class BytesIOContext(io.BytesIO):
    """A ``BytesIO`` that stays open after its ``with`` block.

    Args:
        initial_bytes: Its initial content.
    """

    def __exit__(self, *exception: object) -> None:
        pass


def find_free_port() -> int:
    """Return a local TCP port that is free. It is not reserved, so another process may take it."""
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        return int(probe.getsockname()[1])
