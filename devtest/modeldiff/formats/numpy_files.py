"""Reading NumPy's npy and npz files. Arrays of Python objects are never unpickled."""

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
from devtest.modeldiff import saved_values
from devtest.modeldiff.formats import validation
from devtest.modeldiff.formats.validation import LOADED_ALLOWANCE, check_expansion, damaged
from devtest.modeldiff.saved_values import FileReader, FunctionReader, SavedRun, Shape, Value

_MAX_HEADER_BYTES = 10_000
"""NumPy's own limit, which it applies only after it has read the header."""
_BYTES_PER_OBJECT = 64


def read_npy(path: Path) -> SavedRun:
    size = path.stat().st_size
    with path.open("rb") as file:
        array = _NpyArray(path, saved_values.DEFAULT_NAME, file, size, lambda: path.open("rb"))
    return _to_run([(array, 0)], path)


def read_npz(path: Path) -> SavedRun:
    archive = zipfile.ZipFile(path)  # It stays open for as long as a compressed array needs it.
    arrays = []
    with path.open("rb") as file:
        for member in validation.checked_members(archive, path, validation.STREAMED_ALLOWANCE):
            if not member.filename.endswith(".npy"):
                raise UsageError(
                    f"{path} is a zip archive, but no npz or torch.save file: it holds "
                    f"{excerpt(member.filename)}. Unpack it, and name what is inside."
                )
            name, reopen = member.filename[:-4], functools.partial(archive.open, member)
            with reopen() as stream:
                array = _NpyArray(path, name, stream, member.file_size, reopen)
            arrays.append((array, validation.member_offset(member, file)))
    return _to_run(arrays, path)


def _to_run(arrays: list[tuple["_NpyArray", int | None]], path: Path) -> SavedRun:
    """List arrays, each given with its offset in the file, or with None if it is compressed."""
    size = sum(array.size_as_text() for array, _ in arrays)
    remedy = "Save them as arrays of numbers, or leave them out."
    check_expansion(path, "its arrays of text and records", size, LOADED_ALLOWANCE, remedy)
    # Arrays that must be loaded whole share a cache, so that only one is in memory at a time.
    load = functools.lru_cache(maxsize=1)(_NpyArray.read_all)
    return saved_values.unordered_run((x.name, x.as_value(start, load)) for x, start in arrays)


class _NpyArray:
    """One array in npy format, whose header has been checked against the ``size`` of its stream."""

    def __init__(
        self, path: Path, name: str, stream: IO[bytes], size: int, reopen: Callable[[], IO[bytes]]
    ) -> None:
        self.path, self.name, self._reopen = path, name, reopen
        try:
            shape, self._is_column_major, dtype = _parse_header(stream)
        except Exception as error:  # The header is parsed as Python, which can raise anything.
            cause = f"the header of {excerpt(name)} cannot be read: {error!s:.200}"
            raise damaged(path, cause) from None
        self.shape, self._start = validation.checked_shape(shape, name, path), stream.tell()
        self._np_dtype = dtype
        self._dtype = torch_dtype(np.empty(0, dtype)) if dtype.subdtype is None else None
        self._stream: IO[bytes] | None = None
        self._size, stored = math.prod(self.shape) * dtype.itemsize, size - self._start
        if self._size != stored and not dtype.hasobject:
            cause = (
                f"{excerpt(name)} has the shape {self.shape}, which takes {self._size:,} bytes, "
                f"but {stored:,} follow its header"
            )
            if self._size < stored:
                raise UsageError(f"{path}: {cause}. To save several arrays, use np.savez.")
            raise damaged(path, cause)

    def size_as_text(self) -> int:
        """Estimate the memory for the ``repr`` of a non-numeric array. Empty rows count too."""
        if self._dtype is not None or self._np_dtype.hasobject:
            return 0
        return math.prod(filter(None, self.shape)) * _BYTES_PER_OBJECT + self._size

    def as_value(self, start: int | None, load: Callable[["_NpyArray"], Array]) -> Value:
        shape, dtype = self.shape, self._dtype
        if self._np_dtype.hasobject:
            return saved_values.Unreadable("it holds Python objects, which are never unpickled")
        if dtype is None:
            return repr(self.read_all().tolist())
        if start is not None and self._np_dtype.isnative:
            order = -1 if self._is_column_major else 1
            strides = saved_values.row_major_strides(shape[::order])[::order]
            return FileReader(shape, dtype, self.path, start + self._start, strides)
        if not self._is_column_major:
            return FunctionReader(shape, dtype, self._read_window)
        what = f"{excerpt(self.name)}, in Fortran order,"
        check_expansion(self.path, what, self._size, LOADED_ALLOWANCE)
        return FunctionReader(shape, dtype, lambda window: torch.from_numpy(load(self))[window])

    def _read_window(self, window: saved_values.Window) -> torch.Tensor:
        """Read from a compressed or big-endian array in row-major order, without loading it all."""
        shape, first = saved_values.locate(window, saved_values.row_major_strides(self.shape))
        return torch.from_numpy(self._read_elements(first, math.prod(shape))).view(shape)

    def _read_elements(self, first: int, count: int) -> Array:
        """Read consecutive elements. This is fast if they follow the ones that were read last."""
        width = self._np_dtype.itemsize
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
        return np.ndarray(count, self._np_dtype, data).astype(self._np_dtype.newbyteorder("="))

    def read_all(self) -> Array:
        order: Any = "F" if self._is_column_major else "C"
        return self._read_elements(0, math.prod(self.shape)).reshape(self.shape, order=order)


def _parse_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    field = stream.read(2 if is_first_version else 4)
    if (length := int.from_bytes(field, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"it declares {length:,} bytes, and may have {_MAX_HEADER_BYTES:,}")
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        return parse(io.BytesIO(field + stream.read(length)))
