"""Tensors that are read a window at a time, so that none need fit in memory."""

import abc
import dataclasses
import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError

Shape = tuple[int, ...]
Window = tuple[slice, ...]
"""A slice of each dim, with both ends given."""

_WINDOW = 2**20
_WORTH_MAPPING, _MOST_MAPPED = 2**16, 2**24


def windows(shape: Shape) -> Iterator[Window]:
    """Cut a shape into stretches that are consecutive in row-major order."""
    if 0 in shape:  # Its other dims may be of any size.
        return iter(())
    extents, room = [], _WINDOW
    for size in reversed(shape):
        extents.append(max(1, min(size, room)))
        room //= size
    return itertools.product(
        *(
            [slice(start, min(start + extent, size)) for start in range(0, size, extent)]
            for size, extent in zip(shape, reversed(extents), strict=True)
        )
    )


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclasses.dataclass(frozen=True, eq=False)
class Source(abc.ABC):
    shape: Shape
    dtype: torch.dtype

    @abc.abstractmethod
    def read(self, window: Window) -> torch.Tensor:
        """Return some of the values, on the host. The caller must not change them."""


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory(Source):
    load: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "InMemory":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    def read(self, window: Window) -> torch.Tensor:
        return self.load()[window].cpu()


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Source):
    """A tensor in the COO layout, of which only one window at a time is made dense."""

    tensor: torch.Tensor

    def read(self, window: Window) -> torch.Tensor:
        part = self.tensor
        for dim, cut in enumerate(window):
            part = part.narrow_copy(dim, cut.start, cut.stop - cut.start)
        return part.to_dense()


@dataclasses.dataclass(frozen=True, eq=False)
class InFile(Source):
    """Each window is mapped by itself, so that its pages leave this process along with it."""

    path: Path
    offset: int
    strides: Shape

    def read(self, window: Window) -> torch.Tensor:
        shape = [cut.stop - cut.start for cut in window]
        first = sum(cut.start * step for cut, step in zip(window, self.strides, strict=True))
        reaches = [(size - 1) * step for size, step in zip(shape, self.strides, strict=True)]
        count, width = 1 + sum(reaches), self.dtype.itemsize
        if count * width > _MOST_MAPPED:  # A transposed tensor's window is strewn all over it.
            return self._read_in_halves(window, reaches.index(max(reaches)))
        data, skip = self._bytes(self.offset + first * width, count * width)
        if skip % width:  # Numbers must be aligned, which those in a zip archive are not.
            raw = torch.frombuffer(data, dtype=torch.uint8, offset=skip)
            raw = raw.as_strided((*shape, width), (*(step * width for step in self.strides), 1))
            return raw.clone().view(self.dtype).squeeze(-1)
        values = torch.frombuffer(data, dtype=self.dtype, count=count, offset=skip)
        return values.as_strided(shape, self.strides)

    def _read_in_halves(self, window: Window, dim: int) -> torch.Tensor:
        start, stop = window[dim].start, window[dim].stop
        cuts = slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)
        return torch.cat([self.read((*window[:dim], cut, *window[dim + 1 :])) for cut in cuts], dim)

    def _bytes(self, start: int, length: int) -> tuple[bytearray | mmap.mmap, int]:
        """Return a buffer, and where in it the bytes begin."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                if length >= _WORTH_MAPPING:
                    skip = start % mmap.ALLOCATIONGRANULARITY
                    size, access = skip + length, mmap.ACCESS_COPY
                    return mmap.mmap(file.fileno(), size, access=access, offset=start - skip), skip
                file.seek(start)
                if file.readinto(data := bytearray(length)) < length:
                    raise ValueError("it is cut short")
                return data, 0
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {self.path}: {error}") from None


@dataclasses.dataclass(frozen=True, eq=False)
class Squeezed(Source):
    """Another source, less some leading dims of size one."""

    whole: Source

    def read(self, window: Window) -> torch.Tensor:
        extra = len(self.whole.shape) - len(self.shape)
        return self.whole.read((slice(0, 1),) * extra + window)[(0,) * extra]


@dataclasses.dataclass(frozen=True, eq=False)
class Reinterpreted(Source):
    """The bits of another source, in a dtype of the same size."""

    original: Source

    def read(self, window: Window) -> torch.Tensor:
        return self.original.read(window).view(self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Concatenated(Source):
    parts: Sequence[Source]
    dim: int

    def read(self, window: Window) -> torch.Tensor:
        pieces, start, stop = [], window[self.dim].start, window[self.dim].stop
        for part in self.parts:
            size = part.shape[self.dim]
            if (cut := slice(max(start, 0), min(stop, size))).start < cut.stop:
                pieces.append(part.read((*window[: self.dim], cut, *window[self.dim + 1 :])))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


@dataclasses.dataclass(frozen=True, eq=False)
class Summed(Source):
    """The sum is read in a wide dtype, so that it adds no rounding of its own."""

    parts: Sequence[Source]

    def read(self, window: Window) -> torch.Tensor:
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        total = self.parts[0].read(window)
        total = total.to(wide if is_inexact(self.dtype) else torch.int64, copy=True)
        for part in self.parts[1:]:
            total += part.read(window).to(total.dtype)
        return total


def without_leading_ones(first: Source, second: Source) -> tuple[Source, Source]:
    """Squeeze the source with more dims, if that gives it the other's shape."""

    def squeezed(source: Source, shape: Shape) -> Source:
        extra = len(source.shape) - len(shape)
        fits = extra > 0 and source.shape == (1,) * extra + shape
        return Squeezed(shape, source.dtype, source) if fits else source

    return squeezed(first, second.shape), squeezed(second, first.shape)
