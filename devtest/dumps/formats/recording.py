"""devtest's own format, which docs/dumps.rst specifies. Every version must stay readable.

Each rank adds to an index of JSON lines and to safetensors files of its own. A line is written only
after the bytes that it points to, and no name that a user gave becomes part of a path.
"""

import heapq
import json
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from devtest.dumps.entries import Entry, Key, Placement, Run, checked_sharding, numbered
from devtest.dumps.formats.safetensors import Appender, sources_in
from devtest.dumps.sources import InFile, row_major_strides
from devtest.errors import UsageError
from devtest.tensors.dtype_sets import dtype_name

FORMAT, VERSION = "devtest-recording", 1

_OWN_FILE = re.compile(r"rank-(\d+)\.(jsonl|\d+\.safetensors)")
_DTYPES = {dtype_name(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}


def _own_files(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_OWN_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


def indexes_in(folder: Path) -> dict[int, Path]:
    return {rank: path for rank, path in _own_files(folder) if path.suffix == ".jsonl"}


def remove(folder: Path, rank: int, world_size: int | None) -> None:
    """Delete a rank's files. Rank 0 also deletes those that no rank of this run will replace."""
    for owner, path in _own_files(folder) if folder.is_dir() else ():
        if owner == rank or (rank == 0 and world_size is not None and owner >= world_size):
            path.unlink()


class Writer:
    """One rank's part of a recording. Each value has left this process when ``add`` returns."""

    def __init__(self, folder: Path, rank: int, world_size: int | None) -> None:
        """Raises ``FileExistsError`` if the rank has a part already."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._rank = folder, rank
        self._index = (folder / f"rank-{rank}.jsonl").open("xb")
        self._data: Appender | None = None
        self._files = 0
        self._keys: dict[object, str] = {}
        self._write({"format": FORMAT, "version": VERSION, "rank": rank, "world_size": world_size})

    def add(
        self, key: Key, value: torch.Tensor | str, placement: Placement, identity: object
    ) -> None:
        """Add text, or a contiguous tensor on the host.

        One module's output is the next one's input, so values of one ``identity`` share their
        bytes if those are equal.
        """
        line: dict[str, Any] = {"name": key.name, "step": key.step, "time": time.time_ns()}
        if key.tags:
            line["tags"] = dict(key.tags)
        if placement:
            line["placement"] = placement
        if isinstance(value, str):
            line["text"] = value
        else:
            line |= {"dtype": dtype_name(value.dtype), "shape": value.shape}
            line |= self._store(value, (identity, value.dtype, value.shape))
        self._write(line)

    def close(self, is_complete: bool) -> None:
        if is_complete:
            self._write({"end": True})
        self._index.close()
        if self._data:
            self._data.close()

    def _store(self, tensor: torch.Tensor, identity: object) -> dict[str, Any]:
        if self._data is None or self._data.is_full:
            if self._data:
                self._data.close()
            self._data = Appender(_data_path(self._folder, self._rank, self._files))
            self._files += 1
            self._keys.clear()
        key = self._keys.get(identity)
        if key is None or not self._data.holds(key, tensor):
            key = self._keys[identity] = self._data.append(tensor)
        return {"file": self._files - 1, "key": key}

    def _write(self, line: dict[str, Any]) -> None:
        self._index.write(json.dumps(line).encode() + b"\n")
        self._index.flush()


def _data_path(folder: Path, rank: int, number: int) -> Path:
    return folder / f"rank-{rank}.{number:05d}.safetensors"


def read(indexes: dict[int, Path]) -> Run:
    """Interleave the ranks by their clocks, keeping each rank's own order."""
    streams, notes, world_size = [], [], 0
    for rank, path in indexes.items():
        # What follows the last line break is a line that a crash cut short.
        lines = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
        if lines:
            _check_version(lines[0], path)
            world_size = max(world_size, lines[0].get("world_size") or 0)
        if not (lines and lines[-1].get("end")):
            notes.append(f"{path} is unfinished: its run failed, or is still going.")
        streams.append(_entries(path.parent, rank, lines[1:]))
    if absent := [str(rank) for rank in range(world_size) if rank not in indexes]:
        notes.append(f"{path.parent} has nothing from rank {', '.join(absent)} of {world_size}.")
    merged = heapq.merge(*streams, key=lambda timed: timed[0])
    return Run(numbered(entry for _, entry in merged), is_ordered=True, notes=tuple(notes))


def _check_version(header: dict[str, Any], path: Path) -> None:
    if header.get("format") != FORMAT:
        raise UsageError(f"{path} is not the index of a recording.")
    if header["version"] > VERSION:
        raise UsageError(
            f"{path} is in version {header['version']} of the recording format, and this release "
            f"reads up to version {VERSION}. Upgrade devtest."
        )


def _entries(folder: Path, rank: int, lines: list[dict[str, Any]]) -> Iterator[tuple[int, Entry]]:
    files: dict[int, dict[str, InFile]] = {}

    def source(line: dict[str, Any]) -> InFile:
        if (number := line["file"]) not in files:
            files[number] = sources_in(_data_path(folder, rank, number))
        stored = files[number][line["key"]]
        shape, dtype = tuple(line["shape"]), _DTYPES[line["dtype"]]
        if (shape, dtype) == (stored.shape, stored.dtype):
            return stored
        if stored.dtype is not torch.uint8 or stored.shape != (math.prod(shape) * dtype.itemsize,):
            raise ValueError(f"{stored.path.name} does not hold the bytes of {line['name']!r}")
        return InFile(shape, dtype, stored.path, stored.offset, row_major_strides(shape))

    for line in lines:
        if "name" in line:
            tags = tuple(sorted(line.get("tags", {}).items()))
            placement = tuple(
                (checked_sharding(how, "A placement"), int(position))
                for how, position in line.get("placement", ())
            )
            key = Key(str(line["name"]), int(line["step"]), tags, rank=rank)
            value = str(line["text"]) if "text" in line else source(line)
            yield line["time"], Entry(key, value, placement)
