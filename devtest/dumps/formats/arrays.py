"""NumPy's npy and npz files."""

import functools
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from devtest.compare.dense import torch_dtype
from devtest.compare.host import Array
from devtest.dumps.entries import UNNAMED, Entry, Key, Run, Unreadable, Value
from devtest.dumps.formats.archives import start_of
from devtest.dumps.sources import InFile, InMemory, row_major_strides
from devtest.errors import UsageError


def read_npy(path: Path) -> Run:
    with path.open("rb") as file:
        value = _value(file, path, 0, lambda: np.load(path, allow_pickle=False))
    return Run([Entry(Key(UNNAMED, rank=0), value)], is_ordered=False)


def read_npz(path: Path) -> Run:
    @functools.lru_cache(maxsize=1)
    def load(name: str) -> Array:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(name) as member:
                return npy.read_array(member, allow_pickle=False)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{path} is damaged: {error}") from None

    entries = []
    with path.open("rb") as file, zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                value = _value(
                    member, path, start_of(info, file), functools.partial(load, info.filename)
                )
            entries.append(Entry(Key(info.filename.removesuffix(".npy"), rank=0), value))
    return Run(entries, is_ordered=False)


def _value(stream: IO[bytes], path: Path, start: int | None, load: Callable[[], Array]) -> Value:
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_column_major, kind = read_header(stream)
    if kind.hasobject:
        return Unreadable("it is an array of Python objects, which are never unpickled")
    if (dtype := torch_dtype(np.empty(0, kind))) is None:
        return repr(load().tolist())
    if start is None or not kind.isnative:
        native = kind.newbyteorder("=")
        return InMemory(shape, dtype, lambda: torch.from_numpy(load().astype(native, copy=False)))
    strides = row_major_strides(shape[::-1])[::-1] if is_column_major else row_major_strides(shape)
    return InFile(shape, dtype, path, start + stream.tell(), strides)
