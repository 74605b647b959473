"""The safetensors format: the length of a JSON header, the header, then the tensors' bytes.

The library of that name can neither add to a file nor let go of the pages that it has read.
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
from devtest.compare.host import Array, read as as_array
from devtest.errors import UsageError
from devtest.modeldiff.entries import Entry, Key, Run
from devtest.modeldiff.formats.validation import checked_shape, damaged, first_bytes, is_count
from devtest.modeldiff.sources import InFile, row_major_strides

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
_HEADER_ROOM = 2**16 - 8
_LONGEST_HEADER = 100_000_000
"""The format's own limit."""
_ALIGNMENT = 16
_STRETCH = 2**22


def sources_in(path: Path, may_be_unfinished: bool = False) -> dict[str, InFile]:
    """Read a file's header. A type that torch cannot compute with is given as its bytes.

    Only a file that ``may_be_unfinished`` may have bytes after its last tensor.
    """
    header, start = _header(path)
    header.pop("__metadata__", None)
    sources = {name: _source(name, item, path, start) for name, item in header.items()}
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
    return sources


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header, and the offset at which the tensors' bytes start."""
    length = int.from_bytes(first_bytes(path)[:8], "little")
    if length > min(path.stat().st_size - 8, _LONGEST_HEADER):
        raise damaged(path, f"it is cut short, or its header does not have {length:,} bytes")
    with path.open("rb") as file:
        # If the length is wrong, this shows it without reading that much.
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


def _source(name: str, item: Any, path: Path, start: int) -> InFile:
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
    return InFile(shape, dtype, path, start + begin, row_major_strides(shape))


def read(paths: Sequence[Path]) -> Run:
    """Read a file, or the several that a checkpoint is split into, with ``a.2`` before ``a.10``."""
    sources: dict[str, InFile] = {}
    for path in paths:
        for name, source in sources_in(path).items():
            if (earlier := sources.setdefault(name, source)) is not source:
                raise UsageError(f"{earlier.path} and {path} both hold {name!r}. Name one of them.")
    names = sorted(sources, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return Run([Entry(Key(name, rank=0), sources[name]) for name in names], is_ordered=False)


def is_from_appender(path: Path) -> bool:
    """Say whether a file starts as those of ``Appender`` do."""
    with path.open("rb") as file:
        start = file.read(12)
    return start[:8] == _HEADER_ROOM.to_bytes(8, "little") and start[8:] in (b'{"0"', b"{}  ")


class Appender:
    """A new file that is whole after each tensor, since its header has blank room to grow into."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("x+b")
        try:
            self._file.write(_HEADER_ROOM.to_bytes(8, "little") + b"{}".ljust(_HEADER_ROOM))
            self._file.flush()
        except OSError:
            self.close()
            path.unlink()
            raise
        self._brace = 9
        self._size = 0
        self._spans: list[tuple[int, int]] = []

    @property
    def is_full(self) -> bool:
        return self._brace > _HEADER_ROOM - 2048

    def append(self, tensor: torch.Tensor) -> str:
        """Add a contiguous tensor on the host, and return its key."""
        data, key = _bytes_of(tensor), str(len(self._spans))
        # The format allows no gaps, so what keeps a tensor aligned has to be a tensor too.
        gap = -self._size % min(tensor.itemsize, _ALIGNMENT)
        begin = self._size + gap
        items = [_item(f"gap{key}", "U8", [gap], self._size, begin)] if gap else []
        code = _CODES.get(tensor.dtype)
        shape = list(tensor.shape) if code else [data.size]
        items.append(_item(key, code or "U8", shape, begin, begin + data.size))
        text = ("," * bool(self._spans) + ",".join(items)).encode()

        self._file.seek(8 + _HEADER_ROOM + self._size)
        self._file.write(bytes(gap))
        self._file.write(data.data)
        self._file.seek(self._brace)
        self._file.write(text + b"}")
        self._file.flush()
        self._brace += len(text)
        self._size = begin + data.size
        self._spans.append((begin, data.size))
        return key

    def holds(self, key: str, tensor: torch.Tensor) -> bool:
        """Say whether the bytes under ``key`` are those of ``tensor``."""
        (begin, size), data = self._spans[int(key)], _bytes_of(tensor)
        self._file.seek(8 + _HEADER_ROOM + begin)
        stretches = (data[start : start + _STRETCH] for start in range(0, size, _STRETCH))
        return size == data.size and all(
            np.array_equal(np.frombuffer(self._file.read(part.size), np.uint8), part)
            for part in stretches
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It can only repeat the error of a failed write.
            self._file.close()


def _bytes_of(tensor: torch.Tensor) -> Array:
    with torch._C._DisableFuncTorch():
        return as_array(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def _item(key: str, code: str, shape: list[int], begin: int, end: int) -> str:
    return f'"{key}":{{"dtype":"{code}","shape":{shape},"data_offsets":[{begin},{end}]}}'
