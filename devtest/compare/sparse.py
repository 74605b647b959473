"""Two sparse tensors, compared by what they mean and, on request, by how they are stored."""

import math

import torch

from devtest.compare.comparison import Comparison
from devtest.compare.dense import compare_dense
from devtest.compare.deviation import Index
from devtest.compare.elements import find_deviation
from devtest.compare.mismatch import Difference, Path, TensorMismatch
from devtest.compare.tolerance import EXACT

# Each layout's name, and the methods that give its indices.
_LAYOUTS = {
    torch.sparse_coo: ("COO", ("_indices",)),
    torch.sparse_csr: ("CSR", ("crow_indices", "col_indices")),
    torch.sparse_csc: ("CSC", ("ccol_indices", "row_indices")),
    torch.sparse_bsr: ("BSR", ("crow_indices", "col_indices")),
    torch.sparse_bsc: ("BSC", ("ccol_indices", "row_indices")),
}

Entries = tuple[torch.Tensor, torch.Tensor]
"""Indices in every dim, and one value for each."""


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
    if alike:
        stored = comparison if rules.check_sparse_structure else Comparison(rules, patient=False)
        before = stored.total
        _compare_as_stored(stored, actual, expected, path)
        if stored.total > before:
            if stored is comparison:
                return
        elif not actual.is_sparse or (actual.is_coalesced() and expected.is_coalesced()):
            return
    # Entries at one index add up, so values that are close one by one may not be in sum.
    _compare_by_meaning(comparison, actual, expected, path)


def _compare_as_stored(
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: Path
) -> None:
    name, methods = _LAYOUTS[actual.layout]
    for what, method in (("sparse dimensions", "sparse_dim"), ("specified values", "_nnz")):
        first, second = getattr(actual, method)(), getattr(expected, method)()
        if first != second:
            headline = f"The number of {what} in sparse {name} tensors does not match:"
            comparison.report(Difference(path, f"{headline} {first} != {second}."))
            return
    before = comparison.total
    for method in (*methods, "_values" if actual.is_sparse else "values"):
        x, y = getattr(actual.detach(), method)(), getattr(expected.detach(), method)()
        label = f"Sparse {name} {method.lstrip('_')}"
        if comparison.agree(f"shape of {label}", x.shape, y.shape, path):
            compare_dense(comparison, x, y, path, label, EXACT if method in methods else None)
        if comparison.total > before:
            return


def _compare_by_meaning(
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: Path
) -> None:
    (x_indices, x_values), (y_indices, y_values) = _entries(actual), _entries(expected)
    indices, slots = _distinct(torch.cat([x_indices, y_indices], dim=1), actual.shape)
    x_slots, y_slots = slots.split([len(x_values), len(y_values)])
    x, y = _summed(x_values, x_slots, indices), _summed(y_values, y_slots, indices)
    tolerance = comparison.rules.tolerance(actual.dtype, expected.dtype)
    if deviation := find_deviation(x, y, tolerance, comparison.rules.nan):

        def locate(entry: Index) -> Index:
            return tuple(indices[:, entry[0]].tolist())

        shape = tuple(actual.shape)
        whole = {"lowest": (0,) * len(shape), "highest": tuple(size - 1 for size in shape)}
        deviation = deviation.moved(locate)._replace(**whole)  # type: ignore[arg-type]
        subject = f"Sparse {_LAYOUTS[actual.layout][0]} values"
        leaves = (actual, expected)
        comparison.report(TensorMismatch(path, subject, shape, deviation, tolerance, leaves))


def _entries(tensor: torch.Tensor) -> Entries:
    coo = tensor.detach().cpu()
    coo = coo if coo.is_sparse else coo.to_sparse_coo()
    indices, values = coo._indices(), coo._values().resolve_conj()
    for size in values.shape[1:]:  # Each dense dim becomes a sparse one.
        within = torch.arange(size, device="cpu").repeat(1, indices.shape[1])
        indices = torch.cat([indices.repeat_interleave(size, dim=1), within])
    return indices, values.flatten()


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


def _summed(values: torch.Tensor, slots: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Add up the entries of each slot in a wide dtype, and return them in their own."""
    dtype = values.dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    wide = wide if dtype.is_floating_point or dtype.is_complex else torch.int64
    sums = torch.zeros(indices.shape[1], dtype=wide, device="cpu")
    return sums.index_add_(0, slots, values.to(wide)).to(dtype)
