"""Handlers for tensors: first the attributes, then the values by layout."""

import math
from typing import Any

import numpy as np
import torch

from devtest.compare import fast_path
from devtest.compare.comparison import Comparison
from devtest.compare.containers import compare_sequences
from devtest.compare.elements import SMALL, find_mismatches
from devtest.compare.host import (
    OPAQUE_DTYPES,
    PLAIN_TENSOR_TYPES,
    Dense,
    address_of,
    as_tensor,
    has_memory,
    is_dtensor,
    is_readable,
    lacks_data,
    overrides_operators,
    plain_copy,
    torch_dtype,
    untraced,
    unwrapped,
)
from devtest.compare.mismatch import LeafPath, OtherMismatch, TensorMismatch
from devtest.compare.objects import compare_time_arrays
from devtest.compare.tolerance import EXACT, Tolerance, is_inexact
from devtest.tensors.dtype_sets import get_all_dtypes

NO_DATA = "Nothing was compared: one side is a meta tensor, which has no values."

_HAS_EQUAL = frozenset(get_all_dtypes())


def compare_tensors(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two tensors. Nearly every call has two plain ones, and takes the short way."""
    rules = comparison.rules
    try:
        are_plain = (
            type(actual) in PLAIN_TENSOR_TYPES
            and type(expected) in PLAIN_TENSOR_TYPES
            and (dtype := actual.dtype) is expected.dtype
            and dtype in _HAS_EQUAL
            and actual.is_cpu
            and expected.is_cpu
            and not (actual.is_nested or expected.is_nested or rules.check_stride)
            and address_of(actual)
            and address_of(expected)
        )
    except RuntimeError:  # Only a strided tensor has an address.
        are_plain = False
    if not are_plain:
        _compare_any_tensors(comparison, actual, expected, path)
    elif actual.numel() <= SMALL and torch.equal(actual, expected):
        pass
    elif (shape := actual.shape) != expected.shape:
        comparison.agree("shape", shape, expected.shape, path)
    elif found := find_mismatches(
        actual, expected, limit := rules.tolerance(dtype, dtype), rules.nan
    ):
        leaves = actual, expected
        comparison.report(TensorMismatch(path, "Tensor-likes", shape, found, limit, leaves))


def compare_storages(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two typed storages as tensors of their elements."""

    def elements(storage: Any) -> torch.Tensor:
        raw = storage._untyped_storage
        stand_in = {torch.qint8: torch.int8, torch.qint32: torch.int32}.get(storage.dtype)
        dtype = stand_in or (torch.uint8 if "quint" in str(storage.dtype) else storage.dtype)
        return torch.empty(0, dtype=dtype, device=raw.device).set_(raw)

    compare_tensors(comparison, elements(actual), elements(expected), path)


def compare_nested(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare a nested tensor, by its components, with a tensor or a sequence."""
    x, y = (v.unbind() if isinstance(v, torch.Tensor) else v for v in (actual, expected))
    compare_sequences(comparison, x, y, path)


def _compare_any_tensors(
    comparison: Comparison, actual: Any, expected: Any, path: LeafPath
) -> None:
    if is_dtensor(actual) or is_dtensor(expected):
        return compare_distributed(comparison, actual, expected, path)
    if comparison.rules.check_sparse_structure and (actual.is_mkldnn or expected.is_mkldnn):
        raise ValueError("Unsupported tensor layout torch._mkldnn. Call to_dense() first.")
    if not _attributes_agree(comparison, actual, expected, path):
        return None
    if actual.is_meta or expected.is_meta:
        if lacks_data(actual) != lacks_data(expected) and actual.numel():
            comparison.report(OtherMismatch(path, NO_DATA))
        elif actual.is_nested and expected.is_nested:
            comparison.agree("values().shape", actual.values().shape, expected.values().shape, path)
        return None
    actual, expected = untraced(actual), untraced(expected)
    if actual.is_nested or expected.is_nested:
        if not _jagged_values_match(comparison, actual, expected):
            compare_nested(comparison, actual, expected, path)
    elif is_sparse(actual) and is_sparse(expected):
        compare_sparse(comparison, actual, expected, path)
    else:
        x, y = (v if v.layout is torch.strided else v.to_dense() for v in (actual, expected))
        compare_dense(comparison, x, y, path)
    return None


def _attributes_agree(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> bool:
    rules, nested = comparison.rules, actual.is_nested or expected.is_nested
    strided = actual.layout is torch.strided is expected.layout and not nested

    def agree(attribute: str) -> bool:
        values = (getattr(x, attribute.removesuffix("()")) for x in (actual, expected))
        first, second = (value() if attribute.endswith("()") else value for value in values)
        return comparison.agree(attribute, first, second, path)

    return (
        agree("dim()" if nested else "shape")
        and agree("is_quantized")
        and (not actual.is_quantized or agree("qscheme()"))
        and (not rules.check_layout or (agree("layout") and agree("is_nested")))
        and (not (rules.check_stride and strided) or agree("stride()"))
        and (not rules.check_device or agree("device"))
        and (not rules.check_dtype or agree("dtype"))
    )


def _jagged_values_match(comparison: Comparison, actual: Any, expected: Any) -> bool:
    """Settle two jagged tensors that are packed alike without a visit to each component."""
    if not (actual.layout is torch.jagged is expected.layout):
        return False
    trial = Comparison(comparison.rules, patient=False)
    if (
        actual.lengths() is None is expected.lengths()
        and actual._ragged_idx == expected._ragged_idx
        and actual.offsets().tolist() == expected.offsets().tolist()
    ):
        compare_tensors(trial, actual.values(), expected.values(), None)
        return not trial.total
    return False


def compare_arrays(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    if not (is_readable(actual) and is_readable(expected)):
        _compare_unusual(comparison, actual, expected, path)
        return
    rules, first, second = comparison.rules, torch_dtype(actual), torch_dtype(expected)
    if actual.shape != expected.shape:
        comparison.agree("shape", torch.Size(actual.shape), torch.Size(expected.shape), path)
    elif first is None or second is None:
        _compare_as_lists(comparison, actual, expected, path)
    elif rules.check_stride and _stride(actual) != _stride(expected):
        comparison.agree("stride()", _stride(actual), _stride(expected), path)
    elif rules.check_device and str(actual.device) != str(expected.device):
        comparison.agree("device", str(actual.device), str(expected.device), path)
    elif rules.check_dtype and first is not second:
        comparison.agree("dtype", first, second, path)
    else:
        compare_dense(comparison, actual, expected, path)


def _compare_unusual(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    sides = (actual, expected)
    x, y = (np.asarray(side) if isinstance(side, np.ndarray) else side for side in sides)
    if any(isinstance(side, np.ma.MaskedArray) for side in sides):
        _compare_masked(comparison, actual, expected, path)
    elif is_readable(x) and is_readable(y):
        compare_arrays(comparison, x, y, path)
    elif torch_dtype(x) is None or torch_dtype(y) is None:
        _compare_as_lists(comparison, x, y, path)
    else:
        compare_tensors(comparison, as_tensor(x), as_tensor(y), path)


def _compare_masked(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """The masks must be equal, and what they hide does not count."""
    sides = (actual, expected)
    first, second = (
        np.ma.getmaskarray(side) if isinstance(side, np.ndarray) else np.zeros(side.shape, bool)
        for side in sides
    )
    if not comparison.agree("shape", first.shape, second.shape, path):
        return
    if np.array_equal(first, second):
        compare_arrays(comparison, _zero_filled(actual), _zero_filled(expected), path)
    else:
        index = tuple(np.argwhere(first != second)[0].tolist())
        comparison.report(OtherMismatch(path, f"The masks do not match, first at index {index}."))


def _zero_filled(side: Any) -> Any:
    if not np.ma.isMaskedArray(side):
        return side
    zero: Any = np.zeros((), side.dtype)
    return side.filled(zero)


def _compare_as_lists(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare arrays of a dtype that torch lacks: text, objects, dates, records, long doubles."""
    kinds = {x.dtype.kind if isinstance(x, np.ndarray) else "f" for x in (actual, expected)}
    if kinds in ({"m"}, {"M"}):
        compare_time_arrays(comparison, actual, expected, path)
        return
    if kinds & set("mMV") and not comparison.agree("dtype", actual.dtype, expected.dtype, path):
        return  # As Python values, these could not be told from plain numbers and tuples.
    comparison.visit(actual.tolist(), expected.tolist(), path)


def _stride(side: Any) -> tuple[int, ...]:
    if isinstance(side, torch.Tensor):
        return side.stride()
    return tuple(stride // side.itemsize for stride in side.strides)


_SLICEABLE_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)


def compare_dense(
    comparison: Comparison,
    actual: Dense,
    expected: Dense,
    path: LeafPath,
    subject: str = "Tensor-likes",
    tolerance: Tolerance | None = None,
) -> None:
    """Report the elements that are not close, by default under the rules for their dtypes."""
    rules, leaves = comparison.rules, (actual, expected)
    if not (is_readable(actual) and is_readable(expected)):
        if getattr(actual, "is_quantized", False):
            subject, tolerance = "Quantized tensor-likes", rules.tolerance(*[torch.float32] * 2)
        elif actual.dtype in OPAQUE_DTYPES or expected.dtype in OPAQUE_DTYPES:
            if not comparison.agree("dtype", actual.dtype, expected.dtype, path):
                return
            subject, tolerance = "The bits of tensor-likes", EXACT
        actual, expected = _readable(actual), _readable(expected)
        tolerance = tolerance or _tolerance(comparison, actual, expected)
        if overrides_operators(actual) or overrides_operators(expected):
            x, y = as_tensor(actual), as_tensor(expected)
            copies = settle_or_copy(comparison, x, y, path, tolerance)
            if copies is None:
                return
            actual, expected = copies
        if _settled_on_device(comparison, actual, expected, tolerance):
            return
    tolerance = tolerance or _tolerance(comparison, actual, expected)
    if deviation := find_mismatches(actual, expected, tolerance, rules.nan):
        comparison.report(TensorMismatch(path, subject, actual.shape, deviation, tolerance, leaves))


def _tolerance(comparison: Comparison, actual: Any, expected: Any) -> Tolerance:
    return comparison.rules.tolerance(torch_dtype(actual), torch_dtype(expected))  # type: ignore[arg-type]


def _readable(values: Any) -> Any:
    """Take off whatever hides the numbers, copying only where there is no other way."""
    if isinstance(values, np.ndarray) or overrides_operators(values):
        return values
    values = unwrapped(values)
    if values.dtype in OPAQUE_DTYPES:
        return values.view(torch.uint8 if values.element_size() == 1 else torch.uint16)
    if values.is_quantized:
        per_tensor = values.qscheme() is torch.per_tensor_affine
        return (
            values if per_tensor and values.dtype in _SLICEABLE_QUANTIZED else values.dequantize()
        )
    if values.is_cpu and values.numel() and not has_memory(values):
        raise ValueError("A tensor has no values to compare: it is batched by vmap, or was freed.")
    return values


def _settled_on_device(
    comparison: Comparison, actual: Any, expected: Any, tolerance: Tolerance
) -> bool:
    if isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray) or actual.is_cpu:
        return False
    if actual.device != expected.device or not fast_path.applies(actual, expected, tolerance):
        return False
    nan = comparison.rules.nan
    return comparison.relies_on(fast_path.surely_close_on_device(actual, expected, tolerance, nan))


def settle_or_copy(
    comparison: Comparison, actual: Any, expected: Any, path: LeafPath, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Compare through the subclass's own operators, or return plain copies to judge instead.

    A subclass that lacks the operators, as quantized weights do, is compared by its parts.
    """
    try:
        nan = comparison.rules.nan
        if fast_path.applies(actual, expected, tolerance) and fast_path.surely_close(
            actual, expected, tolerance, nan
        ):
            return None
        return plain_copy(actual), plain_copy(expected)
    except (RuntimeError, TypeError, AssertionError, AttributeError):
        if type(actual) is not type(expected) or not hasattr(actual, "__tensor_flatten__"):
            raise
    parts = _parts(actual), _parts(expected)
    # A subclass with no values at all must not pass for want of parts.
    if len(parts[0]) == 1:
        raise ValueError(f"{type(actual).__name__} gives no access to values to compare.")
    comparison.visit(*parts, path)
    return None


def compare_distributed(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare this rank's shards of two DTensors, which needs no communication."""
    if not (is_dtensor(actual) and is_dtensor(expected)):
        raise TypeError(
            "Comparing a DTensor to a non-DTensor is ambiguous. "
            "Call full_tensor() for the whole, or to_local() for this rank's shard."
        )
    if all(
        comparison.agree(name, getattr(actual, name), getattr(expected, name), path)
        for name in ("shape", "placements", "device_mesh")
    ):
        comparison.visit(actual.to_local(), expected.to_local(), path)


def _parts(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {"(context)": context} | {name: getattr(tensor, name) for name in names}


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
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: LeafPath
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
    path: LeafPath,
    tolerance: Tolerance | None,
) -> bool:
    """Report the first of the counts, the indices and the values that differs, or return True."""
    name, methods = _LAYOUTS[actual.layout]
    for what, method in (("sparse dimensions", "sparse_dim"), ("specified values", "_nnz")):
        first, second = getattr(actual, method)(), getattr(expected, method)()
        if first != second:
            headline = f"The number of {what} in sparse {name} tensors does not match:"
            comparison.report(OtherMismatch(path, f"{headline} {first} != {second}."))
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
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: LeafPath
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
    if deviation := find_mismatches(x, y, tolerance, comparison.rules.nan):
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
