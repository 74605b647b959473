"""Handlers for tensors and NumPy arrays.

Each handler checks the attributes first, and then the values. ``compare_dense`` compares the values
of strided tensors, and ``_compare_sparse`` those of sparse tensors.
"""

from typing import Any

import numpy as np
import torch

from devtest._compat import torch_tensors
from devtest.compare import fast_path, host, sparse
from devtest.compare.comparison import Comparison
from devtest.compare.elements import MAX_SMALL, find_mismatches
from devtest.compare.host import PLAIN_TENSOR_TYPES, Dense, address_of, is_readable, torch_dtype
from devtest.compare.mismatch import LeafPath, MismatchSummary, TensorMismatch
from devtest.compare.objects import compare_sequences, compare_time_arrays
from devtest.compare.tolerance import EXACT, Tolerance
from devtest.tensors.dtype_sets import get_all_dtypes

NO_DATA = "Nothing was compared: one side is a meta tensor, which has no values."

_STRIDED = torch.strided
_HAS_EQUAL = frozenset(get_all_dtypes())
_SLICEABLE_QINTS = (torch.qint8, torch.quint8, torch.qint32)


def compare_tensors(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two tensors. The common case, plain CPU tensors of one dtype, is handled inline."""
    options = comparison.options
    try:
        are_plain = (
            type(actual) in PLAIN_TENSOR_TYPES
            and type(expected) in PLAIN_TENSOR_TYPES
            and (dtype := actual.dtype) is expected.dtype
            and dtype in _HAS_EQUAL
            and actual.layout is _STRIDED  # Raising the error below takes ten comparisons' time.
            and actual.is_cpu
            and expected.is_cpu
            and not (actual.is_nested or expected.is_nested or options.check_stride)
            and address_of(actual)
            and address_of(expected)
        )
    except RuntimeError:  # Only a strided tensor has an address.
        are_plain = False
    if not are_plain:
        _compare_general(comparison, actual, expected, path)
    elif actual.numel() <= MAX_SMALL and torch.equal(actual, expected):
        pass
    elif (shape := actual.shape) != expected.shape:
        comparison.check_equal("shape", shape, expected.shape, path)
    elif found := find_mismatches(
        actual, expected, limit := options.tolerance(dtype, dtype), options.nan
    ):
        originals = actual, expected
        comparison.report(TensorMismatch(path, "Tensor-likes", shape, found, limit, originals))


def _compare_general(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    if host.is_dtensor(actual) or host.is_dtensor(expected):
        _compare_dtensors(comparison, actual, expected, path)
    elif comparison.options.check_sparse_structure and (actual.is_mkldnn or expected.is_mkldnn):
        raise ValueError("Unsupported tensor layout torch._mkldnn. Call to_dense() first.")
    elif not _attributes_agree(comparison, actual, expected, path):
        return
    elif not (actual.is_meta or expected.is_meta):
        _compare_values(comparison, host.untraced(actual), host.untraced(expected), path)
    elif host.lacks_data(actual) != host.lacks_data(expected) and actual.numel():
        comparison.report_other(path, NO_DATA)
    elif actual.is_nested and expected.is_nested:
        shapes = actual.values().shape, expected.values().shape
        comparison.check_equal("values().shape", *shapes, path)


def _compare_values(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    if actual.is_nested or expected.is_nested:
        if not _jagged_values_match(comparison, actual, expected):
            compare_nested(comparison, actual, expected, path)
    elif actual.layout in sparse.LAYOUTS and expected.layout in sparse.LAYOUTS:
        _compare_sparse(comparison, actual, expected, path)
    else:
        x, y = (v if v.layout is torch.strided else v.to_dense() for v in (actual, expected))
        compare_dense(comparison, x, y, path)


def _attributes_agree(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> bool:
    options, nested = comparison.options, actual.is_nested or expected.is_nested
    strided = actual.layout is torch.strided and expected.layout is torch.strided and not nested

    def agree(attribute: str) -> bool:
        name = attribute.removesuffix("()")
        first, second = getattr(actual, name), getattr(expected, name)
        if name != attribute:
            first, second = first(), second()
        return comparison.check_equal(attribute, first, second, path)

    return (
        agree("dim()" if nested else "shape")
        and agree("is_quantized")
        and (not actual.is_quantized or agree("qscheme()"))
        and (not options.check_layout or (agree("layout") and agree("is_nested")))
        and (not (options.check_stride and strided) or agree("stride()"))
        and (not options.check_device or agree("device"))
        and (not options.check_dtype or agree("dtype"))
    )


def compare_storages(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare two typed storages as tensors of their elements."""

    def elements(storage: Any) -> torch.Tensor:
        raw = torch_tensors.untyped(storage)
        stand_in = {torch.qint8: torch.int8, torch.qint32: torch.int32}.get(storage.dtype)
        dtype = stand_in or (torch.uint8 if "quint" in str(storage.dtype) else storage.dtype)
        return torch.empty(0, dtype=dtype, device=raw.device).set_(raw)

    compare_tensors(comparison, elements(actual), elements(expected), path)


def compare_nested(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare a nested tensor, by its components, with a tensor or a sequence."""
    x, y = (v.unbind() if isinstance(v, torch.Tensor) else v for v in (actual, expected))
    compare_sequences(comparison, x, y, path)


def _jagged_values_match(comparison: Comparison, actual: Any, expected: Any) -> bool:
    """Return whether two jagged tensors have the same offsets and close values, in one step."""
    if actual.layout is not torch.jagged or expected.layout is not torch.jagged:
        return False
    trial = Comparison(comparison.options, defer_sync=False)
    if (
        actual.lengths() is None
        and expected.lengths() is None
        and torch_tensors.ragged_dim(actual) == torch_tensors.ragged_dim(expected)
        and actual.offsets().tolist() == expected.offsets().tolist()
    ):
        compare_tensors(trial, actual.values(), expected.values(), None)
        return not trial.mismatch_count
    return False


def _compare_dtensors(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare this rank's shards of two DTensors, which needs no communication."""
    if not (host.is_dtensor(actual) and host.is_dtensor(expected)):
        raise TypeError(
            "Comparing a DTensor to a non-DTensor is ambiguous. "
            "Call full_tensor() for the whole, or to_local() for this rank's shard."
        )
    if all(
        comparison.check_equal(name, getattr(actual, name), getattr(expected, name), path)
        for name in ("shape", "placements", "device_mesh")
    ):
        comparison.visit(actual.to_local(), expected.to_local(), path)


# NumPy arrays


def compare_arrays(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare a NumPy array with an array or a tensor."""
    if not (is_readable(actual) and is_readable(expected)):
        _compare_unreadable(comparison, actual, expected, path)
        return
    options, first, second = comparison.options, torch_dtype(actual), torch_dtype(expected)
    if actual.shape != expected.shape:
        comparison.check_equal("shape", torch.Size(actual.shape), torch.Size(expected.shape), path)
    elif first is None or second is None:
        _compare_as_lists(comparison, actual, expected, path)
    elif options.check_stride and _stride(actual) != _stride(expected):
        comparison.check_equal("stride()", _stride(actual), _stride(expected), path)
    elif options.check_device and str(actual.device) != str(expected.device):
        comparison.check_equal("device", str(actual.device), str(expected.device), path)
    elif options.check_dtype and first is not second:
        comparison.check_equal("dtype", first, second, path)
    else:
        compare_dense(comparison, actual, expected, path)


def _stride(side: Any) -> tuple[int, ...]:
    if isinstance(side, torch.Tensor):
        return side.stride()
    return tuple(stride // side.itemsize for stride in side.strides)


def _compare_unreadable(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    sides = (actual, expected)
    x, y = (np.asarray(side) if isinstance(side, np.ndarray) else side for side in sides)
    if any(isinstance(side, np.ma.MaskedArray) for side in sides):
        _compare_masked(comparison, actual, expected, path)
    elif is_readable(x) and is_readable(y):
        compare_arrays(comparison, x, y, path)
    elif torch_dtype(x) is None or torch_dtype(y) is None:
        _compare_as_lists(comparison, x, y, path)
    else:
        compare_tensors(comparison, host.as_tensor(x), host.as_tensor(y), path)


def _compare_masked(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare masked arrays. The masks must be equal, and masked elements are ignored."""
    sides = (actual, expected)
    first, second = (
        np.ma.getmaskarray(side) if isinstance(side, np.ndarray) else np.zeros(side.shape, bool)
        for side in sides
    )
    if not comparison.check_equal("shape", first.shape, second.shape, path):
        return
    if np.array_equal(first, second):
        compare_arrays(comparison, _zero_filled(actual), _zero_filled(expected), path)
    else:
        index = tuple(np.argwhere(first != second)[0].tolist())
        comparison.report_other(path, f"The masks do not match, first at index {index}.")


def _zero_filled(side: Any) -> Any:
    if not np.ma.isMaskedArray(side):
        return side
    zero: Any = np.zeros((), side.dtype)
    return side.filled(zero)


def _compare_as_lists(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    """Compare arrays of a dtype that torch lacks: text, objects, dates, records, long doubles."""
    kinds = {x.dtype.kind if isinstance(x, np.ndarray) else "f" for x in (actual, expected)}
    # As Python values, times and records would look like plain numbers and tuples.
    dtype_matters = not kinds.isdisjoint("mMV")
    if kinds in ({"m"}, {"M"}):
        compare_time_arrays(comparison, actual, expected, path)
    elif not dtype_matters or comparison.check_equal("dtype", actual.dtype, expected.dtype, path):
        comparison.visit(actual.tolist(), expected.tolist(), path)


# The values of strided tensors


def compare_dense(
    comparison: Comparison,
    actual: Dense,
    expected: Dense,
    path: LeafPath,
    subject: str = "Tensor-likes",
    tolerance: Tolerance | None = None,
) -> None:
    """Report the elements that are not close, in two inputs whose attributes agree.

    ``subject`` names them in the message. ``tolerance`` defaults to the one for their dtypes.
    """
    options, originals = comparison.options, (actual, expected)
    if not (is_readable(actual) and is_readable(expected)):
        if getattr(actual, "is_quantized", False):
            subject, tolerance = "Quantized tensor-likes", options.tolerance(*[torch.float32] * 2)
        elif actual.dtype in host.OPAQUE_DTYPES or expected.dtype in host.OPAQUE_DTYPES:
            if not comparison.check_equal("dtype", actual.dtype, expected.dtype, path):
                return
            subject, tolerance = "The bits of tensor-likes", EXACT
        actual, expected = _made_readable(actual), _made_readable(expected)
        tolerance = tolerance or _tolerance(comparison, actual, expected)
        if host.overrides_operators(actual) or host.overrides_operators(expected):
            x, y = host.as_tensor(actual), host.as_tensor(expected)
            copies = _compare_or_copy_subclasses(comparison, x, y, path, tolerance)
            if copies is None:
                return
            actual, expected = copies
        if _is_close_on_device(comparison, actual, expected, tolerance):
            return
    tolerance = tolerance or _tolerance(comparison, actual, expected)
    if found := find_mismatches(actual, expected, tolerance, options.nan):
        comparison.report(TensorMismatch(path, subject, actual.shape, found, tolerance, originals))


def _tolerance(comparison: Comparison, actual: Any, expected: Any) -> Tolerance:
    return comparison.options.tolerance(torch_dtype(actual), torch_dtype(expected))  # type: ignore[arg-type]


def _made_readable(values: Any) -> Any:
    """Unwrap, reinterpret or dequantize a tensor to expose its values, avoiding a copy."""
    if isinstance(values, np.ndarray) or host.overrides_operators(values):
        return values
    values = host.unwrapped(values)
    if values.dtype in host.OPAQUE_DTYPES:
        return values.view(torch.uint8 if values.element_size() == 1 else torch.uint16)
    if values.is_quantized:
        per_tensor = values.qscheme() is torch.per_tensor_affine
        return values if per_tensor and values.dtype in _SLICEABLE_QINTS else values.dequantize()
    if values.is_cpu and values.numel() and not host.has_memory(values):
        raise ValueError("A tensor has no values to compare: it is batched by vmap, or was freed.")
    return values


def _is_close_on_device(
    comparison: Comparison, actual: Any, expected: Any, tolerance: Tolerance
) -> bool:
    if isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray) or actual.is_cpu:
        return False
    if actual.device != expected.device or not fast_path.applies(actual, expected, tolerance):
        return False
    flag = fast_path.surely_close_on_device(actual, expected, tolerance, comparison.options.nan)
    return comparison.read_or_defer(flag)


def _compare_or_copy_subclasses(
    comparison: Comparison, actual: Any, expected: Any, path: LeafPath, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Compare through a subclass's own operators, or return plain copies for the caller to compare.

    A subclass that lacks those operators, as quantized weights do, is compared by its inner
    tensors. None means that the comparison is complete.
    """
    try:
        applies = fast_path.applies(actual, expected, tolerance)
        if applies and fast_path.surely_close(actual, expected, tolerance, comparison.options.nan):
            return None
        return host.plain_copy(actual), host.plain_copy(expected)
    except (RuntimeError, TypeError, AssertionError, AttributeError):
        if type(actual) is not type(expected) or not hasattr(actual, "__tensor_flatten__"):
            raise
    parts = _inner_tensors(actual), _inner_tensors(expected)
    # With no inner tensor to compare, it would always pass.
    if len(parts[0]) == 1:
        raise ValueError(f"{type(actual).__name__} gives no access to values to compare.")
    comparison.visit(*parts, path)
    return None


def _inner_tensors(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {"(context)": context} | {name: getattr(tensor, name) for name in names}


# The values of sparse tensors


def _compare_sparse(
    comparison: Comparison, actual: torch.Tensor, expected: torch.Tensor, path: LeafPath
) -> None:
    """Compare two sparse tensors of one shape, without ever making them dense."""
    options, alike = comparison.options, actual.layout is expected.layout
    if alike and actual.is_sparse:
        flags = actual.is_coalesced(), expected.is_coalesced()
        if options.check_is_coalesced:
            if not comparison.check_equal("is_coalesced()", *flags, path):
                return
        elif options.check_sparse_structure:
            actual, expected = actual.coalesce(), expected.coalesce()
    as_stored = None
    if alike and options.check_sparse_structure:
        if not _compare_as_stored(comparison, actual, expected, path, None):
            return
        if not _may_have_duplicates(actual, expected):
            return
    elif alike:
        # Entries at one index add up, and the sums of close values need not be close.
        tolerance = EXACT if _may_have_duplicates(actual, expected) else None
        trial = Comparison(options, defer_sync=False)
        if _compare_as_stored(trial, actual, expected, path, tolerance):
            return
        found = trial.mismatches[0]
        if isinstance(found, TensorMismatch) and found.subject.endswith("values") and not tolerance:
            as_stored = found.summary
    _compare_as_values(comparison, actual, expected, path, as_stored)


def _may_have_duplicates(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.is_sparse and not (actual.is_coalesced() and expected.is_coalesced())


def _compare_as_stored(
    comparison: Comparison,
    actual: torch.Tensor,
    expected: torch.Tensor,
    path: LeafPath,
    tolerance: Tolerance | None,
) -> bool:
    """Compare the counts, indices and values. Report the first difference, or else return True."""
    name, index_names = sparse.LAYOUTS[actual.layout]
    counts = {
        "sparse dimensions": (actual.sparse_dim(), expected.sparse_dim()),
        "specified values": tuple(map(torch_tensors.count_specified, (actual, expected))),
    }
    for what, (first, second) in counts.items():
        if first != second:
            headline = f"The number of {what} in sparse {name} tensors does not match:"
            comparison.report_other(path, f"{headline} {first} != {second}.")
            return False
    before, parts = comparison.mismatch_count, map(sparse.stored_parts, (actual, expected))
    for part, x, y in zip((*index_names, "values"), *parts, strict=True):
        if part != "values" and _are_short_and_equal(x, y):
            continue
        label = f"Sparse {name} {part}"
        if comparison.check_equal(f"shape of {label}", x.shape, y.shape, path):
            compare_dense(comparison, x, y, path, label, tolerance if part == "values" else EXACT)
        if comparison.mismatch_count > before:
            return False
    return True


def _are_short_and_equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Check two index tensors in one call. On a device, that would wait for the result."""
    return x.numel() <= MAX_SMALL and is_readable(x) and is_readable(y) and torch.equal(x, y)


def _compare_as_values(
    comparison: Comparison,
    actual: torch.Tensor,
    expected: torch.Tensor,
    path: LeafPath,
    as_stored: MismatchSummary | None,
) -> None:
    """Compare the values that two sparse tensors represent, however they store them."""
    options = comparison.options
    tolerance = options.tolerance(actual.dtype, expected.dtype)
    if summary := sparse.find_sparse_mismatches(
        actual, expected, tolerance, options.nan, as_stored
    ):
        subject = f"Sparse {sparse.LAYOUTS[actual.layout][0]} values"
        shape, originals = tuple(actual.shape), (actual, expected)
        comparison.report(TensorMismatch(path, subject, shape, summary, tolerance, originals))
