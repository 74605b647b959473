"""The values of a run, independent of the file format: their keys, and readers for tensors.

A tensor is read one window at a time, so a run that is larger than memory can be compared.
"""

import abc
import dataclasses
import itertools
import math
import mmap
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np
import torch

from devtest._compat import torch_tensors
from devtest.compare import host
from devtest.errors import UsageError
from devtest.tensors import tree

Shape = tuple[int, ...]
Window = tuple[slice, ...]
"""A rectangular part of a tensor: one slice for each dim, with an explicit start and stop."""
Sharding = int | Literal["sum", "replicated"]
"""How the ranks' tensors combine into one. An int is the dim to concatenate along."""
Placement = tuple[tuple[Sharding, int], ...]
"""For each dim of a mesh of ranks, outermost first: the sharding, and this rank's position."""

DEFAULT_NAME = "tensor"
"""The name given to a value that is stored without one, as in an npy file."""

_WINDOW_ELEMENTS = 2**20
_MIN_MAPPED_BYTES, _MAX_MAPPED_BYTES = 2**16, 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class TensorReader(abc.ABC):
    """A tensor whose values are fetched only when they are needed."""

    shape: Shape
    dtype: torch.dtype

    @abc.abstractmethod
    def read(self, window: Window) -> torch.Tensor:
        """Return one window of the tensor, on the CPU. The caller must not modify it."""


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionReader(TensorReader):
    """A tensor whose windows come from a function, such as one that joins shards."""

    function: Callable[[Window], torch.Tensor]

    def read(self, window: Window) -> torch.Tensor:
        return self.function(window)


@dataclasses.dataclass(frozen=True, eq=False)
class FileReader(TensorReader):
    """A tensor in a file. Each window is mapped separately, so its pages are freed with it."""

    path: Path
    offset: int
    strides: Shape

    def read(self, window: Window) -> torch.Tensor:
        shape, first = locate(window, self.strides)
        spans = [(size - 1) * step for size, step in zip(shape, self.strides, strict=True)]
        count, width = 1 + sum(spans), self.dtype.itemsize
        if count * width > _MAX_MAPPED_BYTES:  # A window of a transposed tensor spans most of it.
            return self._read_in_halves(window, spans.index(max(spans)))
        data, skip = self._read_bytes(self.offset + first * width, count * width)
        if skip % width:  # torch needs aligned data, and a zip archive does not align its members.
            raw = torch.frombuffer(data, dtype=torch.uint8, offset=skip)
            raw = raw.as_strided((*shape, width), (*(step * width for step in self.strides), 1))
            return raw.clone().view(self.dtype).squeeze(-1)
        values = torch.frombuffer(data, dtype=self.dtype, count=count, offset=skip)
        return values.as_strided(shape, self.strides)

    def _read_in_halves(self, window: Window, dim: int) -> torch.Tensor:
        start, stop = window[dim].start, window[dim].stop
        cuts = slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)
        return torch.cat([self.read((*window[:dim], cut, *window[dim + 1 :])) for cut in cuts], dim)

    def _read_bytes(self, start: int, length: int) -> tuple[bytearray | mmap.mmap, int]:
        """Return a buffer that contains the bytes, and their offset in it."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                if length >= _MIN_MAPPED_BYTES:
                    skip = start % mmap.ALLOCATIONGRANULARITY
                    size, access = skip + length, mmap.ACCESS_COPY
                    return mmap.mmap(file.fileno(), size, access=access, offset=start - skip), skip
                file.seek(start)
                if file.readinto(data := bytearray(length)) < length:
                    raise ValueError("it is truncated")
                return data, 0
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {self.path}: {error}") from None


def memory_reader(tensor: torch.Tensor) -> TensorReader:
    return FunctionReader(tuple(tensor.shape), tensor.dtype, lambda window: tensor[window].cpu())


def windows(shape: Shape) -> Iterator[Window]:
    """Split a shape into windows that are consecutive in row-major order."""
    if 0 in shape:  # The other dims of an empty tensor may be too large to iterate over.
        return iter(())
    slices, room = [], _WINDOW_ELEMENTS
    for size in reversed(shape):
        extent = max(1, min(size, room))
        slices.append([slice(start, min(start + extent, size)) for start in range(0, size, extent)])
        room //= size
    return itertools.product(*reversed(slices))


def locate(window: Window, strides: Shape) -> tuple[list[int], int]:
    """Return a window's shape, and the offset of its first element."""
    first = sum(cut.start * step for cut, step in zip(window, strides, strict=True))
    return [cut.stop - cut.start for cut in window], first


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def extra_leading_ones(shape: Sequence[int], target: Sequence[int]) -> int:
    """If ``shape`` is ``target`` with dims of size 1 in front, return their number, and else 0."""
    extra = len(shape) - len(target)
    return extra if extra > 0 and tuple(shape) == (1,) * extra + tuple(target) else 0


class Unreadable(NamedTuple):
    """A value that could not be loaded. It fails its own comparison, and not the whole diff."""

    reason: str


Value = TensorReader | str | Unreadable
"""One value of a run. Anything that is not numeric is kept as its ``repr``."""


def to_value(leaf: object) -> Value:
    return memory_reader(cpu_tensor(leaf)) if is_numeric(leaf) else repr(leaf)


def is_numeric(value: object) -> bool:
    """Return whether ``cpu_tensor`` can convert ``value``."""
    if isinstance(value, np.ndarray | np.generic):
        return host.torch_dtype(value) is not None
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, torch.Tensor | float | complex)


def cpu_tensor(value: Any) -> torch.Tensor:
    """Return any tensor, array or number as a plain, contiguous CPU tensor. It may share memory."""
    if not isinstance(value, torch.Tensor):
        return host.as_tensor(np.asarray(value)).contiguous()
    with torch_tensors.disable_functorch():
        tensor: Any = torch_tensors.without_func_wrappers(value)
        if host.is_dtensor(tensor):
            tensor = tensor.detach().full_tensor()
        if tensor.is_meta:
            raise UsageError("A meta tensor has no values to save or compare.")
        return host.to_host(tensor, verify=False).contiguous()


class ValueKey(NamedTuple):
    """The identity of a value. Two runs' values are compared if their keys are equal."""

    name: str
    step: int = 0
    tags: tuple[tuple[str, str], ...] = ()
    call: int = 0
    """How many earlier values on this rank have the same name, step and tags."""
    rank: int | None = None
    """None for a value that was joined from all the ranks."""

    def __str__(self) -> str:
        fields = [("step", self.step or None), *self.tags, ("call", self.call or None)]
        notes = [f"{k}={v}" for k, v in (*fields, ("rank", self.rank)) if v is not None]
        return f"{self.name} [{' '.join(notes)}]" if notes else self.name


class SavedValue(NamedTuple):
    key: ValueKey
    value: Value
    placement: Placement = ()


class SavedRun(NamedTuple):
    entries: list[SavedValue]
    is_ordered: bool
    """Whether the entries are in order of execution."""
    notes: tuple[str, ...] = ()


def unordered_run(values: Iterable[tuple[str, Value]]) -> SavedRun:
    """Return the run in a plain file, which has names but no steps, ranks or order of execution."""
    entries = [SavedValue(ValueKey(name, rank=0), value) for name, value in values]
    return SavedRun(entries, is_ordered=False)


def dotted_name(root: str, path: tree.KeyPath) -> str:
    """Return the name of a part of a nested value, such as ``output.logits.0``."""
    return ".".join(itertools.dropwhile(operator.not_, (root, *map(format, path))))


def named_leaves(value: Any, root: str) -> list[tuple[str, Any]]:
    """Return the leaves of nested sequences, mappings and dataclasses, with their dotted names."""
    found = tree.leaves_with_paths(value, tree.all_children)
    return [(dotted_name(root, path), leaf) for path, leaf in found]


def is_sharding(value: object) -> TypeGuard[Sharding]:
    return type(value) is int or value in ("sum", "replicated")


def checked_sharding(value: object, what: str) -> Sharding:
    if is_sharding(value):
        return value
    raise UsageError(f"{what} must be a dim, 'sum' or 'replicated', not {value!r}.")
