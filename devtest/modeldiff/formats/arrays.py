"""NumPy's npy and npz files."""

import dataclasses
import functools
import io
import math
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from devtest._base.parsing import excerpt
from devtest.compare.host import Array, torch_dtype
from devtest.errors import UsageError
from devtest.modeldiff.entries import UNNAMED, Entry, Key, Run, Unreadable, Value
from devtest.modeldiff.formats.archives import checked_members, start_of
from devtest.modeldiff.formats.validation import (
    LOADED_BYTES,
    STREAMED_BYTES,
    checked_shape,
    damaged,
    require_plausible_size,
)
from devtest.modeldiff.sources import InFile, InMemory, Shape, Source, Window, row_major_strides

_LONGEST_HEADER = 10_000
"""NumPy's own limit, which it applies only after it has read the header."""
_BYTES_PER_OBJECT = 64


def read_npy(path: Path) -> Run:
    with path.open("rb") as file:
        array = _Array(path, UNNAMED, file, path.stat().st_size, lambda: path.open("rb"))
    return _run([(array, 0)], path)


def read_npz(path: Path) -> Run:
    archive = zipfile.ZipFile(path)  # It stays open for as long as a compressed array needs it.
    arrays = []
    with path.open("rb") as file:
        for member in checked_members(archive, path, STREAMED_BYTES):
            if not member.filename.endswith(".npy"):
                raise UsageError(
                    f"{path} is a zip archive, but no npz or torch.save file: it holds "
                    f"{excerpt(member.filename)}. Unpack it, and name what is inside."
                )
            name, reopen = member.filename[:-4], functools.partial(archive.open, member)
            with reopen() as stream:
                array = _Array(path, name, stream, member.file_size, reopen)
            arrays.append((array, start_of(member, file)))
    return _run(arrays, path)


def _run(arrays: list[tuple["_Array", int | None]], path: Path) -> Run:
    """Each array comes with its place in the file, or with None if it is compressed."""
    size = sum(array.size_as_text() for array, _ in arrays)
    remedy = "Save them as arrays of numbers, or leave them out."
    require_plausible_size(path, "its arrays of text and records", size, LOADED_BYTES, remedy)
    load = functools.lru_cache(maxsize=1)(_Array.whole)
    entries = [Entry(Key(array.name, rank=0), array.value(start, load)) for array, start in arrays]
    return Run(entries, is_ordered=False)


class _Array:
    """An array whose header agrees with the ``size`` of its stream."""

    def __init__(
        self, path: Path, name: str, stream: IO[bytes], size: int, reopen: Callable[[], IO[bytes]]
    ) -> None:
        self.path, self.name, self._reopen = path, name, reopen
        try:
            shape, self._is_column_major, self._kind = _header(stream)
        except Exception as error:  # The header is parsed as Python, which can raise anything.
            cause = f"the header of {excerpt(name)} cannot be read: {error!s:.200}"
            raise damaged(path, cause) from None
        self.shape, self._start = checked_shape(shape, name, path), stream.tell()
        self._dtype = torch_dtype(np.empty(0, self._kind)) if self._kind.subdtype is None else None
        self._stream: IO[bytes] | None = None
        self._size, stored = math.prod(self.shape) * self._kind.itemsize, size - self._start
        if self._size != stored and not self._kind.hasobject:
            cause = (
                f"{excerpt(name)} has the shape {self.shape}, which takes {self._size:,} bytes, "
                f"but {stored:,} follow its header"
            )
            if self._size < stored:
                raise UsageError(f"{path}: {cause}. To save several arrays, use np.savez.")
            raise damaged(path, cause)

    def size_as_text(self) -> int:
        """Estimate the memory for an array that is not numbers. An empty row is an object too."""
        if self._dtype is not None or self._kind.hasobject:
            return 0
        return math.prod(filter(None, self.shape)) * _BYTES_PER_OBJECT + self._size

    def value(self, start: int | None, load: Callable[["_Array"], Array]) -> Value:
        shape, dtype = self.shape, self._dtype
        if self._kind.hasobject:
            return Unreadable("it is an array of Python objects, which are never unpickled")
        if dtype is None:
            return repr(self.whole().tolist())
        if start is not None and self._kind.isnative:
            strides = row_major_strides(shape)
            if self._is_column_major:
                strides = row_major_strides(shape[::-1])[::-1]
            return InFile(shape, dtype, self.path, start + self._start, strides)
        if not self._is_column_major:
            return _Streamed(shape, dtype, self)
        what, remedy = f"{excerpt(self.name)}, in Fortran order,", "Save it without compression."
        require_plausible_size(self.path, what, self._size, LOADED_BYTES, remedy)
        return InMemory(shape, dtype, lambda: torch.from_numpy(load(self)))

    def elements(self, first: int, count: int) -> Array:
        """Read consecutive elements. This is quick if they follow those that were read last."""
        width = self._kind.itemsize
        try:
            stream = self._stream = self._stream or self._reopen()
            stream.seek(self._start + first * width)
            data = stream.read(count * width)
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise damaged(self.path, f"{excerpt(self.name)} cannot be read: {error}") from None
        if (first + count) * width == self._size:
            stream.close()
            self._stream = None
        if len(data) < count * width:
            raise damaged(self.path, f"{excerpt(self.name)} is cut short")
        return np.ndarray(count, self._kind, data).astype(self._kind.newbyteorder("="))

    def whole(self) -> Array:
        order: Any = "F" if self._is_column_major else "C"
        return self.elements(0, math.prod(self.shape)).reshape(self.shape, order=order)


def _header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    field = stream.read(2 if is_first_version else 4)
    if (length := int.from_bytes(field, "little")) > _LONGEST_HEADER:
        raise ValueError(f"it declares {length:,} bytes, and may have {_LONGEST_HEADER:,}")
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        return read_header(io.BytesIO(field + stream.read(length)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Streamed(Source):
    """A compressed or big-endian array in row-major order, whose windows are consecutive."""

    array: _Array

    def read(self, window: Window) -> torch.Tensor:
        strides = row_major_strides(self.shape)
        first = sum(cut.start * step for cut, step in zip(window, strides, strict=True))
        shape = [cut.stop - cut.start for cut in window]
        return torch.from_numpy(self.array.elements(first, math.prod(shape))).view(shape)
