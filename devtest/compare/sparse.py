"""Finding the wrong elements of two sparse tensors of one shape, however they store them.

Both are reduced to the values at the indices that either of them stores. Those are searched in
row-major order, so that of two equally wrong elements every layout names the first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from devtest._compat import torch_tensors
from devtest.compare import host
from devtest.compare.elements import MAX_SMALL, find_mismatches
from devtest.compare.fast_path import IndexMap
from devtest.compare.host import Array, Dense
from devtest.compare.mismatch import Index, MismatchSummary
from devtest.compare.tolerance import NanRule, Tolerance, is_inexact
from devtest.tensors.dtype_sets import get_all_dtypes

LAYOUTS = {
    torch.sparse_coo: ("COO", ("indices",)),
    torch.sparse_csr: ("CSR", ("crow_indices", "col_indices")),
    torch.sparse_csc: ("CSC", ("ccol_indices", "row_indices")),
    torch.sparse_bsr: ("BSR", ("crow_indices", "col_indices")),
    torch.sparse_bsc: ("BSC", ("ccol_indices", "row_indices")),
}
"""The short name of each layout, and the names of its index tensors."""

_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
_OF_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
_HAS_ADD = frozenset(get_all_dtypes())


def stored_parts(sparse: torch.Tensor) -> Sequence[torch.Tensor]:
    """Return the index tensors, in the order of ``LAYOUTS``, and then the values."""
    if sparse.requires_grad:
        sparse = sparse.detach()
    if sparse.is_sparse:
        return torch_tensors.coo_entries(sparse)
    compressed, plain = LAYOUTS[sparse.layout][1]
    return getattr(sparse, compressed)(), getattr(sparse, plain)(), sparse.values()


def find_sparse_mismatches(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    nan: NanRule,
    as_stored: MismatchSummary | None,
) -> MismatchSummary | None:
    """Summarize the elements that are not close, or return None if all are.

    ``as_stored`` is the summary of the stored values, if the caller has found the indices equal.
    It saves a second search, unless the order of the entries matters.
    """
    first = _as_stored(actual) if actual.layout is expected.layout else None
    if first and as_stored:
        if as_stored.wrong == 1 or first.is_row_major:
            return _located(as_stored, first.index_in_tensor, actual.shape)
        values = expected.detach().values()
    else:
        first, values = _aligned(actual, expected, first)
    x: Dense
    y: Dense
    locate: IndexMap
    if first.is_row_major:
        x, y, locate = first.values, values, first.index_in_tensor
    else:
        x, y, locate = _by_row(first, values, actual.shape[0])
    summary = find_mismatches(x, y, tolerance, nan)
    return summary and _located(summary, locate, actual.shape)


def _located(summary: MismatchSummary, locate: IndexMap, shape: Index) -> MismatchSummary:
    # The bounding box is the whole tensor, so that the message names no region.
    return summary.map_indices(locate, corners=((0,) * len(shape), tuple(shape)))


class _Entries(NamedTuple):
    """The entries of a sparse tensor, each with an index of its own."""

    indices: Array
    """A column for each entry, in ascending order. A block's index counts blocks."""
    values: torch.Tensor
    block: tuple[int, ...] = ()
    """The height and width of an entry, which are dims 1 and 2 of ``values``, if it is a block."""
    by_column: bool = False
    """Whether an index is a column and then a row."""

    @property
    def form(self) -> tuple[int, tuple[int, ...]]:
        """What two tensors of one layout must share for their indices to be comparable."""
        return len(self.indices), self.block

    @property
    def is_row_major(self) -> bool:
        return not (self.by_column or self.block)

    def index_in_tensor(self, at: Index) -> Index:
        """Turn an index in ``values`` into one in the sparse tensor."""
        index = self.indices[:, at[0]].tolist()
        if self.by_column:
            index.reverse()
        if not self.block:
            return (*index, *at[1:])
        return (index[0] * self.block[0] + at[1], index[1] * self.block[1] + at[2], *at[3:])


def _aligned(
    actual: torch.Tensor, expected: torch.Tensor, first: _Entries | None
) -> tuple[_Entries, torch.Tensor]:
    """Return the entries of ``actual``, and the values of ``expected`` at the same indices.

    ``first`` is what ``actual`` stores, if the layouts are the same and that can be used.
    """
    second = first and _as_stored(expected)
    if not (first and second and first.form == second.form):
        x, y = _coalesced(actual), _coalesced(expected)
        sparse_dim = max(x.sparse_dim(), y.sparse_dim())
        first, second = _with_sparse_dim(x, sparse_dim), _with_sparse_dim(y, sparse_dim)
    if not np.array_equal(first.indices, second.indices):
        first, second = _on_shared_indices(first, second, actual.shape)
    return first, second.values


def _as_stored(tensor: torch.Tensor) -> _Entries | None:
    """Return the entries as they are, or None if they are unsorted, repeated or batched."""
    *index_parts, values = stored_parts(tensor)
    if tensor.is_sparse:
        return _Entries(host.read(index_parts[0]), values) if tensor.is_coalesced() else None
    if (indices := _decompressed(*map(host.read, index_parts))) is None:
        return None
    block = tuple(values.shape)[1:3] if tensor.layout in _OF_BLOCKS else ()
    return _Entries(indices, values, block, tensor.layout in _BY_COLUMN)


def _decompressed(offsets: Array, plain: Array) -> Array | None:
    """Return both indices of each entry of a compressed matrix, or None unless they ascend."""
    if offsets.ndim > 1:
        return None
    compressed = np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])
    ascends = (plain[1:] > plain[:-1]) | (compressed[1:] > compressed[:-1])
    return np.array((compressed, plain)) if np.count_nonzero(ascends) == len(ascends) else None


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    coo = tensor.detach().cpu()
    coo = coo if coo.is_sparse else coo.to_sparse_coo()
    if coo.dtype in _HAS_ADD:
        return coo.coalesce()
    wide = torch.complex64 if coo.is_complex() else torch.float32
    return coo.to(wide if is_inexact(coo.dtype) else torch.int64).coalesce().to(coo.dtype)


def _with_sparse_dim(coo: torch.Tensor, sparse_dim: int) -> _Entries:
    """Return the entries, with dense dims made sparse until there are enough."""
    indices, values = torch_tensors.coo_entries(coo)
    while len(indices) < sparse_dim:
        size = values.shape[1]
        within = torch.arange(size, device="cpu").repeat(1, indices.shape[1])
        indices = torch.cat([indices.repeat_interleave(size, dim=1), within])
        values = values.flatten(0, 1)
    return _Entries(host.read(indices), values)


def _on_shared_indices(first: _Entries, second: _Entries, shape: Index) -> list[_Entries]:
    """Give each side an entry of zeros wherever only the other has one."""
    both = np.concatenate((first.indices, second.indices), axis=1)
    extents = shape[: len(both)]
    keys: Array = both
    axis: int | None = 1
    # unique is much faster on one number for each index than on the indices themselves.
    if math.prod(extents) < 2**63:
        keys, axis = np.zeros(both.shape[1], np.int64), None
        for size, coordinates in zip(extents[:: -1 if first.by_column else 1], both, strict=True):
            keys = keys * size + coordinates
    _, kept, slots = np.unique(keys, return_index=True, return_inverse=True, axis=axis)
    indices, count = both.take(kept, axis=1), len(first.values)
    filled = []
    for entries, own_slots in ((first, slots[:count]), (second, slots[count:])):
        stored = host.read(entries.values)
        values = np.zeros((len(kept), *stored.shape[1:]), stored.dtype)
        values[own_slots.ravel()] = stored
        filled.append(entries._replace(indices=indices, values=torch.from_numpy(values)))
    return filled


def _by_row(entries: _Entries, others: torch.Tensor, rows: int) -> tuple[Dense, Dense, IndexMap]:
    """Put the values of ``entries``, and ``others`` of that shape, in row-major order.

    Each row of a block is moved whole, and an index is worked out only for what is reported.
    """
    height, width = entries.block or (1, 1)
    # NumPy's stable sort takes linear time on narrow integers.
    narrow = np.min_scalar_type(max(rows, height))
    tops = entries.indices[int(entries.by_column)].astype(narrow) * height
    order = (np.arange(height, dtype=narrow)[:, None] + tops).T.argsort(None, "stable")

    def moved(values: torch.Tensor) -> Dense:
        stored = host.read(values)
        dense_shape = stored.shape[1 + len(entries.block) :]
        strips = stored.reshape(len(order), width, *dense_shape).take(order, axis=0)
        result = strips.reshape(len(order) * width, *dense_shape)
        # Only as tensors are many values searched on every core.
        return torch.from_numpy(result) if result.size > MAX_SMALL else result

    def locate(at: Index) -> Index:
        strip, column = divmod(at[0], width)
        entry, row = divmod(order.item(strip), height)
        in_block = (row, column) if entries.block else ()
        return entries.index_in_tensor((entry, *in_block, *at[1:]))

    return moved(entries.values), moved(others), locate
