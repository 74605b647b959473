"""Finding two accesses to the same memory that nothing puts in order.

Each block of memory remembers its last read and write for every stream and view. Only a block that
a second stream touches is ever checked, so a program with one stream pays only for the records.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest._base.simulation_errors import RaceError
from devtest.sim.dispatch import call_site, format_site
from devtest.sim.streams import Launch, Timeline

Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]
"""The shape, strides, storage offset and dtype of a view. An ``Indexed`` may follow them."""
Access = tuple[Timeline, Geometry, bool]
"""A stream, the view that it accessed, and whether it wrote."""

_MAX_ACCESSES = 64
_SMALL_POOL = 2**20  # The allocator keeps blocks up to this size apart from larger ones.
_MAX_OVERLAP_WORK: Any = 10**5


class Indexed(NamedTuple):
    """An access to only some of a view: these positions along a dim, or else unknown elements."""

    dim: int = 0
    positions: frozenset[int] | None = None


AccessRule = Callable[[dict[str, Any]], dict[str, tuple[Indexed | None, bool]]]
"""For a call's arguments by name: the part of each that it touches, and whether it also writes."""


class AccessHistory:
    """The recent accesses to one block of memory.

    Args:
        owner: The stream on which the block was allocated, or None for host memory.
    """

    __slots__ = ("accesses", "inherited", "only_stream", "owner", "recorded_streams")

    def __init__(self, owner: Timeline | None) -> None:
        self.owner = self.only_stream = owner
        """``only_stream`` is None once another stream may use the block, which needs checks."""
        self.accesses: dict[Access, Launch] = {}
        self.recorded_streams: tuple[Timeline, ...] = ()
        """The streams that the allocator waits for before it reuses the block."""
        self.inherited: tuple[Launch, ...] = ()
        """Work on other streams that may still use a freed tensor at the same address."""

    def add(self, launch: Launch, geometry: Geometry, is_write: bool) -> None:
        """Record an access, or raise ``RaceError`` if it conflicts with an earlier one."""
        stream, accesses = launch[0], self.accesses
        if stream is not self.only_stream:
            self._check(launch, geometry, is_write)
        accesses[stream, geometry, is_write] = launch
        if len(accesses) > _MAX_ACCESSES:
            # Forget the oldest read, or else the oldest write, but never this access.
            older = (access for access in accesses if accesses[access] is not launch)
            accesses.pop(min(older, key=lambda a: (a[2], accesses[a][1]), default=None), None)  # type: ignore[arg-type]

    def _check(self, launch: Launch, geometry: Geometry, is_write: bool) -> None:
        stream, self.only_stream = launch[0], None
        # The autograd engine calls record_stream on the gradients that it passes between streams.
        if torch._C._current_graph_task_id() >= 0:
            self.record_stream(stream)
        if is_write and geometry[0].numel():
            for earlier in self.inherited:
                if not stream.comes_after(earlier):
                    earlier[0].completed = max(earlier[0].completed, earlier[1])  # Report it once.
                    raise _reuse_error(earlier, launch)
        for (_, other, was_write), earlier in list(self.accesses.items()):
            may_conflict = (is_write or was_write) and not stream.comes_after(earlier)
            if may_conflict and _overlap(geometry, other):
                raise RaceError(
                    f"Two streams race on a tensor of shape {tuple(geometry[0])}.\n"
                    f"  First: {describe(earlier, was_write)}\n"
                    f"  Then:  {describe(launch, is_write)}\n"
                    "Nothing makes the second stream wait for the first. Call "
                    "second.wait_stream(first) in between, or wait for an event."
                )

    def check_host_access(self, what: object, geometry: Geometry, is_write: bool) -> None:
        """Raise if the host touches memory that a ``non_blocking`` copy may still be using."""
        for (stream, other, was_write), earlier in list(self.accesses.items()):
            may_conflict = (is_write or was_write) and earlier[1] > stream.completed
            if may_conflict and _overlap(geometry, other):
                verb = "writes" if is_write else "reads"
                host = f"{what} {verb} it on the host, at {format_site(call_site())}"
                raise unfinished_copy_error(earlier, was_write, host)

    def record_stream(self, stream: Timeline) -> None:
        if stream not in self.recorded_streams:
            self.recorded_streams += (stream,)

    def inherit_freed_blocks(self, size: int) -> None:
        """Assume that this new block is at the address of any freed one that it fits in."""
        owner = self.owner
        assert owner is not None
        for _ in range(len(owner.freed_blocks)):
            block = owner.freed_blocks.popleft()
            freed_size, accesses, recorded = block
            unprotected = (launch for launch in accesses.values() if launch[0] not in recorded)
            if pending := [launch for launch in unprotected if not owner.comes_after(launch)]:
                owner.freed_blocks.append(block)
                if 0 < size <= freed_size and (freed_size <= _SMALL_POOL or size > _SMALL_POOL):
                    self.inherited, self.only_stream = (*self.inherited, *pending), None


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


def describe(launch: Launch, is_write: bool | None = None) -> str:
    stream, _, op, site = launch
    verb = {True: "writes", False: "reads", None: "uses"}[is_write]
    return f"{op} {verb} it on {stream}, at {format_site(site)}"


def unfinished_copy_error(copy: Launch, is_write: bool, host_access: str) -> RaceError:
    return RaceError(
        "The host uses a pinned tensor before its non_blocking copy has finished.\n"
        f"  First: {describe(copy, is_write)}\n"
        f"  Then:  {host_access}\n"
        f"Synchronize {copy[0]} in between, or copy with non_blocking=False."
    )


def _reuse_error(earlier: Launch, launch: Launch) -> RaceError:
    return RaceError(
        "A new tensor gets the memory of a freed one that another stream may still be using.\n"
        f"  First: {describe(earlier)}\n"
        f"  Then:  {describe(launch, True)}\n"
        f"Call tensor.record_stream(stream) with {earlier[0]} before the tensor is freed, or "
        "keep the tensor until that stream has been waited for."
    )


def _overlap(first: Geometry, second: Geometry) -> bool:
    """Return whether two views of one block surely share a byte. Two columns share none."""
    if len(first) > 4 or len(second) > 4:
        return _indexed_overlap(*sorted((first, second), key=len, reverse=True))
    try:
        return bool(np.shares_memory(_array(first), _array(second), _MAX_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return False


def _indexed_overlap(first: Any, second: Any) -> bool:
    shape, strides, offset, dtype, (dim, positions) = first
    if positions is None:
        return bool(first[:4] == second and shape.numel())
    if len(second) > 4:
        other_dim, others = second[4]
        return (first[:4], dim) == (second[:4], other_dim) and bool(positions & (others or set()))
    row = torch.Size((*shape[:dim], 1, *shape[dim + 1 :]))
    return any(
        _overlap((row, strides, offset + n * strides[dim], dtype), second) for n in positions
    )


def _array(geometry: Geometry) -> np.ndarray:
    """Return an array with this geometry at an invented address. It must never be read."""
    shape, strides, offset, dtype = geometry
    interface = {
        "version": 3,
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "data": (4096 + offset * dtype.itemsize, True),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


# Operators that touch less, or more, than their schemas say

_MAX_POSITIONS = 1024
_ALONG_A_DIM = ("index_select", "index_copy_", "index_fill_", "index_add_", "index_reduce_")
_BY_ELEMENT = (
    *("gather", "take", "masked_select", "put_", "scatter_", "scatter_add_", "scatter_reduce_"),
    *("masked_fill_", "masked_scatter_"),
)
_UPDATE_STATISTICS = (
    *("native_batch_norm", "batch_norm_update_stats", "batch_norm_gather_stats_with_counts"),
)


def access_rule(op_name: str) -> AccessRule | None:
    if op_name in _ALONG_A_DIM:
        return lambda a: {"self": (_positions(a["self"], a["dim"], a["index"]), False)}
    if op_name in ("index", "_index_put_impl_"):
        return lambda a: {"self": (_advanced_index(a["self"], a["indices"]), False)}
    if op_name in _BY_ELEMENT:
        return lambda a: {"self": (Indexed(), False)}
    if op_name in _UPDATE_STATISTICS:
        names = ("running_mean", "running_var")
        return lambda a: dict.fromkeys(names, (None, a.get("training", True)))
    return None


def _advanced_index(tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> Indexed:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _positions(tensor, *given[0]) if len(given) == 1 else Indexed()


def _positions(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> Indexed:
    is_known = index.dtype in (torch.int32, torch.int64) and index.numel() <= _MAX_POSITIONS
    if not (is_known and -tensor.ndim <= dim < tensor.ndim and tensor.shape[dim]):
        return Indexed()
    size = tensor.shape[dim]
    return Indexed(dim % tensor.ndim, frozenset(n % size for n in index.flatten().tolist()))
