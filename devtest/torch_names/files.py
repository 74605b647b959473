"""Temporary files and directories."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def TemporaryFileName(*args: Any, delete: bool = True, **kwargs: Any) -> Iterator[str]:
    """Give the path of an empty file, and remove it afterwards if it is still there.

    It takes the arguments of ``tempfile.NamedTemporaryFile``.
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
    """Give the path of an empty directory, and remove it afterwards with its contents."""
    with tempfile.TemporaryDirectory(suffix) as name:
        yield name


class BytesIOContext(io.BytesIO):
    """A ``BytesIO`` that stays open after its ``with`` block."""

    def __exit__(self, *exception: object) -> None:
        pass
