"""Reading safetensors, npy and npz files, in which a header describes the raw bytes that follow it.

A safetensors file holds the length of a JSON header, the header, and then the tensors' bytes. The
safetensors library is not used, because it keeps the pages that it has read in memory. NumPy's
arrays of Python objects are never unpickled.
"""

import functools
import io
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from devtest._base.parsing import ParseError, excerpt, parse_json
from devtest.compare.host import Array, torch_dtype
from devtest.errors import UsageError
from devtest.modeldiff import saved_values
from devtest.modeldiff.formats import validation
from devtest.modeldiff.formats.validation import LOADED_ALLOWANCE, check_expansion, damaged
from devtest.modeldiff.saved_values import FileReader, FunctionReader, SavedRun, Shape, Value

_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
SAFETENSORS_CODES = {dtype: code for code, dtype in _DTYPES.items()}
"""The name in a safetensors header of each dtype that a recording writes."""
# Only recent releases of safetensors know these, so they are read but not written.
_DTYPES |= {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_MAX_JSON_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""
_MAX_NPY_HEADER_BYTES = 10_000
"""NumPy's own limit, which it applies only after it has read the header."""
_BYTES_PER_OBJECT = 64


# safetensors


def read_safetensors(paths: Sequence[Path]) -> SavedRun:
    """Read one file, or all those of a sharded checkpoint. ``a.2`` is sorted before ``a.10``."""
    readers: dict[str, FileReader] = {}
    for path in paths:
        for name, reader in list_tensors(path).items():
            if (earlier := readers.setdefault(name, reader)) is not reader:
                raise UsageError(f"{earlier.path} and {path} both hold {name!r}. Name one of them.")
    names = sorted(readers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return saved_values.unordered_run((name, readers[name]) for name in names)


def list_tensors(path: Path, may_be_unfinished: bool = False) -> dict[str, FileReader]:
    """Return a reader for each tensor in a file. A dtype that torch lacks is read as bytes.

    Bytes after the last tensor are an error, unless the file ``may_be_unfinished``.
    """
    header, start = _parse_json_header(path)
    header.pop("__metadata__", None)
    readers = {name: _tensor_reader(name, item, path, start) for name, item in header.items()}
    position, size = 0, path.stat().st_size - start
    for (begin, end), name in sorted((item["data_offsets"], name) for name, item in header.items()):
        if end > size:
            cause = f"{excerpt(name)} ends at byte {end:,} of its data, which is cut short at"
            raise damaged(path, f"{cause} {size:,}")
        if begin < end:
            if begin != position:
                how = "overlaps another tensor" if begin < position else "follows a gap"
                raise damaged(path, f"{excerpt(name)} {how}")
            position = end
    if position < size and not may_be_unfinished:
        raise damaged(path, f"its last {size - position:,} bytes belong to no tensor")
    return readers


def _parse_json_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header, and the offset at which the tensors' bytes start."""
    length = int.from_bytes(validation.first_bytes(path)[:8], "little")
    if length > min(path.stat().st_size - 8, _MAX_JSON_HEADER_BYTES):
        raise damaged(path, f"it is cut short, or its header does not have {length:,} bytes")
    with path.open("rb") as file:
        # Check the last byte first, so that a wrong length does not cause a huge read.
        file.seek(8 + length - 1)
        if file.read(1) not in b"} \t\r\n":
            raise damaged(path, f"its header does not end after the {length:,} bytes it declares")
        file.seek(8)
        data = file.read(length)
    try:
        header = parse_json(data)
    except ParseError as error:
        raise damaged(path, f"its header cannot be read: {error.problem}") from None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    return header, 8 + length


def _tensor_reader(name: str, item: Any, path: Path, start: int) -> FileReader:
    match item:
        case {"dtype": str(code), "shape": declared, "data_offsets": [begin, end]}:
            shape = validation.checked_shape(declared, name, path)
        case _:
            raise damaged(path, f"{excerpt(name)} needs a dtype, a shape and two data_offsets")
    if not (validation.is_count(begin) and validation.is_count(end) and begin <= end):
        raise damaged(path, f"{excerpt(name)} has the data_offsets {excerpt([begin, end])}")
    if (dtype := _DTYPES.get(code)) is None:
        dtype, shape = torch.uint8, (end - begin,)
    if (size := math.prod(shape) * dtype.itemsize) != end - begin:
        cause = f"{_describe_size(name, shape, size)}, but its data_offsets span {end - begin:,}"
        raise damaged(path, cause)
    return FileReader(shape, dtype, path, start + begin, saved_values.row_major_strides(shape))


def _describe_size(name: str, shape: Shape, size: int) -> str:
    return f"{excerpt(name)} has the shape {shape}, which takes {size:,} bytes"


# npy and npz


def read_npy(path: Path) -> SavedRun:
    name, size = saved_values.DEFAULT_NAME, path.stat().st_size
    return _to_run([(_NpyArray(path, name, size, lambda: path.open("rb")), 0)], path)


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
            array = _NpyArray(path, name, member.file_size, reopen)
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

    def __init__(self, path: Path, name: str, size: int, reopen: Callable[[], IO[bytes]]) -> None:
        self.path, self.name, self._reopen = path, name, reopen
        with reopen() as stream:
            try:
                shape, self._is_column_major, dtype = _parse_npy_header(stream)
            except Exception as error:  # The header is parsed as Python, which can raise anything.
                cause = f"the header of {excerpt(name)} cannot be read: {error!s:.200}"
                raise damaged(path, cause) from None
            self.shape, self._start = validation.checked_shape(shape, name, path), stream.tell()
        self._np_dtype = dtype
        self._dtype = torch_dtype(np.empty(0, dtype)) if dtype.subdtype is None else None
        self._stream: IO[bytes] | None = None
        self._size = needed = math.prod(self.shape) * dtype.itemsize
        if (stored := size - self._start) != needed and not dtype.hasobject:
            cause = f"{_describe_size(name, self.shape, needed)}, but {stored:,} follow its header"
            if needed < stored:
                raise UsageError(f"{path}: {cause}. To save several arrays, use np.savez.")
            raise damaged(path, cause)

    def size_as_text(self) -> int:
        """Estimate the memory for the ``repr`` of a non-numeric array. Empty rows count too."""
        if self._dtype is not None or self._np_dtype.hasobject:
            return 0
        return math.prod(filter(None, self.shape)) * _BYTES_PER_OBJECT + self._size

    def as_value(self, start: int | None, load: Callable[["_NpyArray"], Array]) -> Value:
        """Return a reader for the array, or its text if it is not numeric.

        ``start`` is its offset in the file, or None if it is compressed. ``load`` reads it whole.
        """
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


def _parse_npy_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    field = stream.read(2 if is_first_version else 4)
    if (length := int.from_bytes(field, "little")) > _MAX_NPY_HEADER_BYTES:
        raise ValueError(f"it declares {length:,} bytes, and may have {_MAX_NPY_HEADER_BYTES:,}")
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        return parse(io.BytesIO(field + stream.read(length)))
