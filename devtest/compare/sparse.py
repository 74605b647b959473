"""Two sparse tensors, compared by what they mean and, on request, by how they are stored."""

import math

import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import compare_dense
from devtest.compare.elements import find_deviation
from devtest.compare.mismatch import Difference, Path, TensorMismatch
from devtest.compare.tolerance import EXACT, Tolerance, is_inexact
from devtest.tensors.dtype_sets import get_all_dtypes

# Each layout's name, and the methods that give its indices.
_LAYOUTS = {
    torch.sparse_coo: ("COO", ("_indices",)),
    torch.sparse_csr: ("CSR", ("crow_indices", "col_indices")),
    torch.sparse_csc: ("CSC", ("ccol_indices", "row_indices")),
    torch.sparse_bsr: ("BSR", ("crow_indices", "col_indices")),
    torch.sparse_bsc: ("BSC", ("ccol_indices", "row_indices")),
}


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _LAYOUTS


def compare_sparse(
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: Path
) -> None:
    """Compare two sparse tensors of one shape, without ever making them dense."""
    rules, alike = comparison.rules, actual.layout is expected.layout
    if alike and actual.is_sparse:
        flags = actual.is_coalesced(), expected.is_coalesced()
        if rules.check_is_coalesced and not comparison.agree("is_coalesced()", *flags, path):
            return
        if rules.check_sparse_structure and not rules.check_is_coalesced:
            actual, expected = actual.coalesce(), expected.coalesce()
    if alike and rules.check_sparse_structure:
        if not _compare_as_stored(comparison, actual, expected, path, None):
            return
        if not _may_repeat(actual, expected):
            return
    elif alike:
        # Entries at one index add up, so values that are close one by one may not be in sum.
        tolerance = EXACT if _may_repeat(actual, expected) else None
        if _compare_as_stored(Comparison(rules, patient=False), actual, expected, path, tolerance):
            return
    _compare_by_meaning(comparison, actual, expected, path)


def _may_repeat(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.is_sparse and not (actual.is_coalesced() and expected.is_coalesced())


def _compare_as_stored(
    comparison: Comparison,
    actual: torch.Tensor,
    expected: torch.Tensor,
    path: Path,
    tolerance: Tolerance | None,
) -> bool:
    """Report the first of the counts, the indices and the values that differs, or return True."""
    name, methods = _LAYOUTS[actual.layout]
    for what, method in (("sparse dimensions", "sparse_dim"), ("specified values", "_nnz")):
        first, second = getattr(actual, method)(), getattr(expected, method)()
        if first != second:
            headline = f"The number of {what} in sparse {name} tensors does not match:"
            comparison.report(Difference(path, f"{headline} {first} != {second}."))
            return False
    before = comparison.total
    for method in (*methods, "_values" if actual.is_sparse else "values"):
        x, y = getattr(actual.detach(), method)(), getattr(expected.detach(), method)()
        label = f"Sparse {name} {method.lstrip('_')}"
        if comparison.agree(f"shape of {label}", x.shape, y.shape, path):
            compare_dense(comparison, x, y, path, label, EXACT if method in methods else tolerance)
        if comparison.total > before:
            return False
    return True


def _compare_by_meaning(
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: Path
) -> None:
    first, second = _coalesced(actual), _coalesced(expected)
    sparse_dim = max(first.sparse_dim(), second.sparse_dim())
    (x_indices, x), (y_indices, y) = _entries(first, sparse_dim), _entries(second, sparse_dim)
    indices = x_indices
    if not torch.equal(x_indices, y_indices):
        both = torch.cat([x_indices, y_indices], dim=1)
        indices, slots = _distinct(both, actual.shape[:sparse_dim])
        x, y = _spread(x, slots[: len(x)], indices), _spread(y, slots[len(x) :], indices)
    tolerance = comparison.rules.tolerance(actual.dtype, expected.dtype)
    if deviation := find_deviation(x, y, tolerance, comparison.rules.nan):
        shape = tuple(actual.shape)
        deviation = deviation.moved(lambda at: (*indices[:, at[0]].tolist(), *at[1:]))
        # Entries are not positions, so no pattern can be claimed.
        deviation = deviation._replace(lowest=(0,) * len(shape), highest=shape)
        subject = f"Sparse {_LAYOUTS[actual.layout][0]} values"
        leaves = (actual, expected)
        comparison.report(TensorMismatch(path, subject, shape, deviation, tolerance, leaves))


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    coo = tensor.detach().cpu()
    coo = coo if coo.is_sparse else coo.to_sparse_coo()
    if coo.dtype in get_all_dtypes():
        return coo.coalesce()
    # torch cannot add in this dtype.
    wide = torch.complex64 if coo.is_complex() else torch.float32
    return coo.to(wide if is_inexact(coo.dtype) else torch.int64).coalesce().to(coo.dtype)


def _entries(coo: torch.Tensor, sparse_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values, with dense dims made sparse until there are enough."""
    indices, values = coo._indices(), coo._values()
    while len(indices) < sparse_dim:
        size = values.shape[1]
        within = torch.arange(size, device="cpu").repeat(1, indices.shape[1])
        indices = torch.cat([indices.repeat_interleave(size, dim=1), within])
        values = values.flatten(0, 1)
    return indices, values


def _distinct(indices: torch.Tensor, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct columns of ``indices``, and which of them each column is."""
    if math.prod(shape) >= 2**63:
        return torch.unique(indices, dim=1, return_inverse=True)  # type: ignore[no-any-return]
    positions = indices.new_zeros(indices.shape[1])
    for size, coordinates in zip(shape, indices, strict=True):
        positions = positions * size + coordinates
    distinct, slots = torch.unique(positions, return_inverse=True)
    columns = indices.new_empty(len(shape), len(distinct))
    columns[:, slots] = indices
    return columns, slots


def _spread(values: torch.Tensor, slots: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Put each value in its slot among ``indices``, and zeros in the others."""
    rows = torch.full((indices.shape[1],), len(values), device="cpu")
    rows[slots] = torch.arange(len(values), device="cpu")
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[rows]
