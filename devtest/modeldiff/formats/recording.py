"""devtest's own recording format. The manual specifies it, and every version must stay readable.

Each rank appends to its own index of JSON lines and its own safetensors files. A line is written
only after the bytes that it points to, so a crash leaves a readable recording. Names that come from
the user are never used in paths. The safetensors library is not used to write, because it cannot
append to a file.
"""

import contextlib
import heapq
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from devtest._base.parsing import ParseError, excerpt, is_near_miss, parse_json
from devtest._compat.torch_tensors import disable_functorch
from devtest.compare import host
from devtest.errors import UsageError, join_first
from devtest.modeldiff import saved_values
from devtest.modeldiff.formats.array_files import SAFETENSORS_CODES, list_tensors
from devtest.modeldiff.formats.validation import MAX_DIMS, checked_shape, damaged, is_count
from devtest.modeldiff.saved_values import FileReader, Placement, SavedRun, SavedValue, ValueKey
from devtest.tensors.dtype_sets import DTYPES_BY_NAME, dtype_name

_FORMAT, _VERSION = "devtest-recording", 1

_MAX_RANKS = 1_000_000
_MAX_FIRST_LINE = 2**16
_RANK_FILE = re.compile(r"rank-(\d+)\.(jsonl|\d+\.safetensors)")
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES_BY_NAME.values()}

_HEADER_CAPACITY = 2**16 - 8
"""The header of each safetensors file is padded to this length, so that it can grow in place."""
_HEADER_LENGTH = _HEADER_CAPACITY.to_bytes(8, "little")
_DATA_FILE_STARTS = _HEADER_LENGTH + b'{"0"', _HEADER_LENGTH + b"{}  "
"""How a recording's safetensors file starts, with and without a tensor in it."""
_CHUNK_BYTES = 2**22


def _rank_files(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_RANK_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


def index_files(folder: Path) -> dict[int, Path]:
    return {rank: path for rank, path in _rank_files(folder) if path.suffix == ".jsonl"}


def _index_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def _data_path(folder: Path, rank: int, number: int) -> Path:
    return folder / f"rank-{rank}.{number:05d}.safetensors"


def _recorded_files(folder: Path, rank: int) -> list[Path]:
    """Return a rank's files, or raise if an unrelated file has a name that the rank needs."""
    index = _index_path(folder, rank)
    needed = re.compile(rf"rank-{rank}\.(jsonl|([1-9][0-9]*)?[0-9]{{5}}\.safetensors)")
    paths = sorted(path for path in folder.iterdir() if needed.fullmatch(path.name))
    for path in paths:
        if not (path.is_file() and _belongs_to_recording(path, index, rank)):
            raise UsageError(
                f"{path} is not part of a recording, but has a name that one needs. "
                "Move it, or record into another folder."
            )
    return paths


def _belongs_to_recording(path: Path, index: Path, rank: int) -> bool:
    """Return whether a file's content shows that a recording wrote it.

    That includes what a crash can leave: an empty file, or a data file that no line points to.
    """
    with path.open("rb") as file:
        start = file.read(12)
    if not start or (path != index and start in _DATA_FILE_STARTS):
        return True
    try:
        lines = _index_lines(index)
        if next(lines)[1].get("format") != _FORMAT:
            return False
        numbers = (line["file"] for _, line in lines if is_count(line.get("file")))
        return path == index or any(path == _data_path(path.parent, rank, n) for n in numbers)
    except (OSError, StopIteration, UsageError):
        return False


def delete_recording(folder: Path, rank: int, world_size: int | None) -> None:
    """Delete a rank's files. Rank 0 also deletes those of ranks beyond ``world_size``."""
    if not folder.is_dir():
        return
    paths = _recorded_files(folder, rank)
    if rank == 0 and world_size is not None:
        for other in {owner for owner, _ in _rank_files(folder) if owner >= max(world_size, 1)}:
            with contextlib.suppress(UsageError):
                paths += _recorded_files(folder, other)
    for path in paths:
        path.unlink(missing_ok=True)


class RecordingWriter:
    """Writes one rank's files. Each value is flushed to the system before ``add`` returns.

    After an ``OSError`` it accepts no more values, and the recording stays marked as unfinished.
    """

    def __init__(self, folder: Path, rank: int, world_size: int | None) -> None:
        """Create the index. Raise ``FileExistsError`` if the rank has already been recorded."""
        folder.mkdir(parents=True, exist_ok=True)
        if _recorded_files(folder, rank):
            raise FileExistsError
        header = {"format": _FORMAT, "version": _VERSION, "rank": rank, "world_size": world_size}
        self._index = _create(_index_path(folder, rank), _encode(header))
        self._folder, self._rank = folder, rank
        self._data: _DataFile | None = None
        self._file_count = 0
        self._failure: OSError | None = None

    def add(
        self, key: ValueKey, value: torch.Tensor | str, placement: Placement, identity: object
    ) -> None:
        """Add text, or a contiguous CPU tensor.

        One module's output is often the next one's input, so a tensor that equals the last one with
        the same ``identity`` is stored only once.
        """
        if self._failure:
            raise self._failure
        line: dict[str, Any] = {"name": key.name, "step": key.step, "time": time.time_ns()}
        if key.tags:
            line["tags"] = dict(key.tags)
        if placement:
            line["placement"] = placement
        try:
            if isinstance(value, str):
                line["text"] = value
            else:
                line |= {"dtype": dtype_name(value.dtype), "shape": value.shape}
                line |= self._store(value, identity)
            _write(self._index, _encode(line))
        except OSError as error:
            self._failure = error
            raise

    def close(self, is_complete: bool) -> None:
        try:
            if is_complete and not self._failure:
                _write(self._index, _encode({"end": True}))
        finally:
            _close(self._index)
            if self._data:
                _close(self._data.file)

    def _store(self, tensor: torch.Tensor, identity: object) -> dict[str, Any]:
        """Write a tensor's bytes, and return the fields of its line that point to them."""
        if self._data is None or self._data.is_full:
            if self._data:
                _close(self._data.file)
            self._data = _DataFile(_data_path(self._folder, self._rank, self._file_count))
            self._file_count += 1
        return {"file": self._file_count - 1, "key": self._data.add(tensor, identity)}


class _DataFile:
    """A new safetensors file, which is valid after each tensor that is added."""

    def __init__(self, path: Path) -> None:
        self.file = _create(path, _HEADER_LENGTH + b"{}".ljust(_HEADER_CAPACITY))
        self._brace = 9
        """The offset of the header's closing brace."""
        self._size = self._count = 0
        self._latest: dict[object, tuple[str, int]] = {}
        """For each identity, dtype and shape: the key and offset of the last tensor with those."""

    @property
    def is_full(self) -> bool:
        """Whether the header may have no room for another tensor's entry."""
        return self._brace > _HEADER_CAPACITY - 2048

    def add(self, tensor: torch.Tensor, identity: object) -> str:
        """Append a tensor, unless it equals the last one with this identity. Return its key."""
        with disable_functorch():
            data = host.read(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        identity = identity, tensor.dtype, tensor.shape
        if identity not in self._latest or not self._holds(data, self._latest[identity][1]):
            self._latest[identity] = self._append(tensor, data)
        return self._latest[identity][0]

    def _holds(self, data: host.Array, begin: int) -> bool:
        """Return whether the file already has these bytes at the offset ``begin``."""
        self.file.seek(8 + _HEADER_CAPACITY + begin)
        parts = (data[start : start + _CHUNK_BYTES] for start in range(0, data.size, _CHUNK_BYTES))
        return all(self.file.read(part.size) == part.tobytes() for part in parts)

    def _append(self, tensor: torch.Tensor, data: host.Array) -> tuple[str, int]:
        # The format allows no gaps, so the padding that aligns a tensor is a tensor too.
        key, gap = str(self._count), -self._size % tensor.itemsize
        begin = self._size + gap
        items = [_header_entry(f"gap{key}", "U8", [gap], self._size, begin)] if gap else []
        code = SAFETENSORS_CODES.get(tensor.dtype)
        shape = list(tensor.shape) if code else [data.size]
        items.append(_header_entry(key, code or "U8", shape, begin, begin + data.size))
        text = (("," if self._count else "") + ",".join(items)).encode()

        self.file.seek(8 + _HEADER_CAPACITY + self._size)
        self.file.writelines((bytes(gap), data.data))
        self.file.seek(self._brace)
        _write(self.file, text + b"}")
        self._brace += len(text)
        self._size, self._count = begin + data.size, self._count + 1
        return key, begin


def _header_entry(key: str, code: str, shape: list[int], begin: int, end: int) -> str:
    return f'"{key}":{{"dtype":"{code}","shape":{shape},"data_offsets":[{begin},{end}]}}'


def _encode(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _create(path: Path, content: bytes) -> BinaryIO:
    """Open a new file that starts with ``content``. Remove it again if that cannot be written."""
    file = path.open("x+b")
    try:
        _write(file, content)
    except OSError:
        _close(file)
        path.unlink()
        raise
    return file


def _write(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()


def _close(file: BinaryIO) -> None:
    # Every write was flushed, so closing can only repeat an error that has been raised.
    with contextlib.suppress(OSError):
        file.close()


def read(indexes: dict[int, Path]) -> SavedRun:
    """Read each rank's index, and merge their values by time. Each rank keeps its own order."""
    streams, notes, world_size = [], [], 0
    for rank, path in indexes.items():
        lines = _index_lines(path)
        for number, header in itertools.islice(lines, 1):
            _check_header(header, number, path)
            world_size = max(world_size, header.get("world_size") or 0)
        rest = list(lines)
        if not (rest and rest[-1][1].get("end")):
            notes.append(f"{path} is unfinished: its run failed, or is still going.")
        streams.append(_timed_entries(path, rank, rest))
    if absent := [rank for rank in range(world_size) if rank not in indexes]:
        notes.append(f"{path.parent} has nothing from rank {join_first(absent)} of {world_size}.")
    merged = heapq.merge(*streams, key=lambda timed: timed[0])
    return SavedRun([entry for _, entry in merged], is_ordered=True, notes=tuple(notes))


def _index_lines(index: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line that is not blank, with its number."""
    with index.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        first = file.readline(_MAX_FIRST_LINE)
        if "{\0" in first[:5]:
            raise UsageError(f"{index} is not in UTF-8. Save it in that encoding.")
        if len(first) == _MAX_FIRST_LINE:
            raise UsageError(f"{index} is not the index of a recording.")
        for number, text in enumerate(itertools.chain([first], file), 1):
            if not text.strip():
                continue
            try:
                line = parse_json(text)
            except ParseError as error:
                if not text.endswith("\n"):  # A crash cut the last line short.
                    return
                raise damaged(index, f"line {number} cannot be read: {error.problem}") from None
            if not isinstance(line, dict):
                raise damaged(index, f"line {number} is not a JSON object")
            yield number, line


def _check_header(header: dict[str, Any], number: int, path: Path) -> None:
    if header.get("format") != _FORMAT:
        raise UsageError(f"{path} is not the index of a recording.")
    if is_count(version := header.get("version")) and header["version"] > _VERSION:
        raise UsageError(
            f"{path} is in version {version} of the recording format, and this release "
            f"reads up to version {_VERSION}. Upgrade devtest."
        )
    _check_line(header, ("version",), number, path)


def _check_line(line: dict[str, Any], required: tuple[str, ...], number: int, path: Path) -> None:
    """Validate the fields. An unknown one is ignored, unless it is a misspelled optional one."""
    for key, value in line.items():
        if key in _FIELD_CHECKS:
            is_valid, wanted = _FIELD_CHECKS[key]
            if not is_valid(value):
                cause = f"in line {number}, `{key}` must be {wanted}, not {excerpt(value)}"
                raise damaged(path, cause)
        elif meant := [name for name in _OPTIONAL_FIELDS - line.keys() if is_near_miss(key, name)]:
            raise UsageError(f"{path}:{number} has the field {key!r}. Did you mean {meant[0]!r}?")
    for key in required:
        if key not in line:
            raise damaged(path, f"line {number} has no `{key}`")


def _is_tags(value: Any) -> bool:
    return type(value) is dict and all(type(text) is str for text in value.values())


def _is_placement(value: Any) -> bool:
    if type(value) is not list or len(value) > MAX_DIMS:
        return False
    are_pairs = all(type(item) is list and len(item) == 2 for item in value)
    return are_pairs and all(saved_values.is_sharding(how) and is_count(at) for how, at in value)


_TEXT = (lambda value: type(value) is str), "text"
_COUNT = is_count, "an integer from 0 up"
_FIELD_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("name", "text", "key"), _TEXT),
    **dict.fromkeys(("version", "file"), _COUNT),
    "step": (lambda value: type(value) is int, "an integer"),
    "time": (lambda value: type(value) in (int, float), "a number"),
    "world_size": (
        lambda value: value is None or (is_count(value) and value <= _MAX_RANKS),
        f"null or at most {_MAX_RANKS:,}",
    ),
    "dtype": (lambda value: type(value) is str and value in _DTYPES, "a dtype of this torch"),
    "shape": (lambda value: type(value) is list, "a list"),
    "tags": (_is_tags, "an object of strings"),
    "placement": (_is_placement, "a list of pairs of a sharding and a position"),
}
_OPTIONAL_FIELDS = {"world_size", "tags", "placement"}
_TEXT_FIELDS = ("name", "step", "time")
_TENSOR_FIELDS = (*_TEXT_FIELDS, "dtype", "shape", "file", "key")


def _timed_entries(
    index: Path, rank: int, lines: list[tuple[int, dict[str, Any]]]
) -> Iterator[tuple[int, SavedValue]]:
    """Yield each value in a rank's index, with the time at which it was recorded."""
    files: dict[int, dict[str, FileReader]] = {}

    def tensor_reader(number: int, line: dict[str, Any]) -> FileReader:
        if (file := line["file"]) not in files:
            files[file] = list_tensors(_data_path(index.parent, rank, file), may_be_unfinished=True)
        if stored := files[file].get(line["key"]):
            shape, dtype = tuple(line["shape"]), _DTYPES[line["dtype"]]
            if (shape, dtype) == (stored.shape, stored.dtype):
                return stored
            # A dtype that safetensors lacks is stored as bytes.
            size = math.prod(checked_shape(shape, line["name"], index)) * dtype.itemsize
            if (stored.shape, stored.dtype) == ((size,), torch.uint8):
                strides = saved_values.row_major_strides(shape)
                return FileReader(shape, dtype, stored.path, stored.offset, strides)
        raise damaged(
            index,
            f"{_data_path(index.parent, rank, file).name} holds no tensor with the key, dtype and "
            f"shape that line {number} gives for {excerpt(line['name'])}",
        )

    for number, line in lines:
        if "name" not in line and not ("time" in line and line.keys() & {"text", "key"}):
            continue  # Not a value: the end marker, or a kind of line from a later release.
        _check_line(line, _TEXT_FIELDS if "text" in line else _TENSOR_FIELDS, number, index)
        tags = tuple(sorted(line.get("tags", {}).items()))
        placement = tuple(map(tuple, line.get("placement", ())))
        key = ValueKey(line["name"], line["step"], tags, rank=rank)
        value = line["text"] if "text" in line else tensor_reader(number, line)
        yield line["time"], SavedValue(key, value, placement)
