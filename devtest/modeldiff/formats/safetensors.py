"""The safetensors format: the length of a JSON header, the header, then the tensors' bytes.

The safetensors library is not used because it cannot append to a file, and because it keeps the
pages that it has read in memory.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from devtest._base.parsing import ParseError, excerpt, parse_json
from devtest._compat.torch_tensors import disable_functorch
from devtest.compare.host import Array, read as as_array
from devtest.errors import UsageError
from devtest.modeldiff.formats.validation import checked_shape, damaged, first_bytes, is_count
from devtest.modeldiff.saved_values import FileReader, SavedRun, row_major_strides, unordered_run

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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Only recent releases of the library know these, so they are read but not written.
_DTYPES |= {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_HEADER_CAPACITY = 2**16 - 8
_MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
_ALIGNMENT = 16
_CHUNK_BYTES = 2**22


def read_header(path: Path, may_be_unfinished: bool = False) -> dict[str, FileReader]:
    """Return a reader for each tensor in a file. A dtype that torch lacks is read as bytes.

    Bytes after the last tensor are an error, unless the file ``may_be_unfinished``.
    """
    header, start = _parse_header(path)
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


def _parse_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header, and the offset at which the tensors' bytes start."""
    length = int.from_bytes(first_bytes(path)[:8], "little")
    if length > min(path.stat().st_size - 8, _MAX_HEADER_BYTES):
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
            shape = checked_shape(declared, name, path)
        case _:
            raise damaged(path, f"{excerpt(name)} needs a dtype, a shape and two data_offsets")
    if not (is_count(begin) and is_count(end) and begin <= end):
        raise damaged(path, f"{excerpt(name)} has the data_offsets {excerpt([begin, end])}")
    if (dtype := _DTYPES.get(code)) is None:
        dtype, shape = torch.uint8, (end - begin,)
    if (size := math.prod(shape) * dtype.itemsize) != end - begin:
        raise damaged(
            path,
            f"{excerpt(name)} has the shape {shape}, which takes {size:,} bytes, "
            f"but its data_offsets span {end - begin:,}",
        )
    return FileReader(shape, dtype, path, start + begin, row_major_strides(shape))


def read(paths: Sequence[Path]) -> SavedRun:
    """Read one file, or all those of a sharded checkpoint. ``a.2`` is sorted before ``a.10``."""
    readers: dict[str, FileReader] = {}
    for path in paths:
        for name, reader in read_header(path).items():
            if (earlier := readers.setdefault(name, reader)) is not reader:
                raise UsageError(f"{earlier.path} and {path} both hold {name!r}. Name one of them.")
    names = sorted(readers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return unordered_run((name, readers[name]) for name in names)


def is_appender_file(path: Path) -> bool:
    """Return whether a file starts like one that ``SafetensorsAppender`` wrote."""
    with path.open("rb") as file:
        start = file.read(12)
    return start[:8] == _HEADER_CAPACITY.to_bytes(8, "little") and start[8:] in (b'{"0"', b"{}  ")


class SafetensorsAppender:
    """Writes a new file that is valid after each tensor. Its header has padding to grow into."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("x+b")
        try:
            self._file.write(_HEADER_CAPACITY.to_bytes(8, "little") + b"{}".ljust(_HEADER_CAPACITY))
            self._file.flush()
        except OSError:
            self.close()
            path.unlink()
            raise
        self._brace = 9
        """The offset of the header's closing brace."""
        self._size = 0
        self._spans: list[tuple[int, int]] = []

    @property
    def is_full(self) -> bool:
        return self._brace > _HEADER_CAPACITY - 2048

    def append(self, tensor: torch.Tensor) -> str:
        """Add a contiguous CPU tensor, and return its key."""
        data, key = _bytes_of(tensor), str(len(self._spans))
        # The format allows no gaps, so the padding that aligns a tensor is a tensor too.
        gap = -self._size % min(tensor.itemsize, _ALIGNMENT)
        begin = self._size + gap
        items = [_header_entry(f"gap{key}", "U8", [gap], self._size, begin)] if gap else []
        code = _CODES.get(tensor.dtype)
        shape = list(tensor.shape) if code else [data.size]
        items.append(_header_entry(key, code or "U8", shape, begin, begin + data.size))
        text = (("," if self._spans else "") + ",".join(items)).encode()

        self._file.seek(8 + _HEADER_CAPACITY + self._size)
        self._file.write(bytes(gap))
        self._file.write(data.data)
        self._file.seek(self._brace)
        self._file.write(text + b"}")
        self._file.flush()
        self._brace += len(text)
        self._size = begin + data.size
        self._spans.append((begin, data.size))
        return key

    def contains(self, key: str, tensor: torch.Tensor) -> bool:
        """Return whether the bytes stored under ``key`` equal those of ``tensor``."""
        (begin, size), data = self._spans[int(key)], _bytes_of(tensor)
        self._file.seek(8 + _HEADER_CAPACITY + begin)
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, size, _CHUNK_BYTES))
        return size == data.size and all(
            np.array_equal(np.frombuffer(self._file.read(part.size), np.uint8), part)
            for part in chunks
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing can only repeat a failed write's error.
            self._file.close()


def _bytes_of(tensor: torch.Tensor) -> Array:
    with disable_functorch():
        return as_array(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def _header_entry(key: str, code: str, shape: list[int], begin: int, end: int) -> str:
    return f'"{key}":{{"dtype":"{code}","shape":{shape},"data_offsets":[{begin},{end}]}}'
