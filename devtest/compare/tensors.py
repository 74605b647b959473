"""Handlers for tensors: first the attributes, then the values by layout."""

from typing import Any

import torch

from devtest.compare import sparse
from devtest.compare.comparison import Comparison
from devtest.compare.containers import compare_sequences
from devtest.compare.dense import compare_dense
from devtest.compare.elements import SMALL, find_deviation
from devtest.compare.host import address_of
from devtest.compare.mismatch import Difference, Path, TensorMismatch
from devtest.compare.subclasses import ORDINARY, compare_distributed, is_distributed
from devtest.compare.tracing import is_fake, untraced
from devtest.tensors.dtype_sets import get_all_dtypes

NO_DATA = "Nothing was compared: one side is a meta tensor, which has no values."

_HAS_EQUAL = frozenset(get_all_dtypes())


def compare_tensors(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two tensors. Nearly every call has two plain ones, and takes the short way."""
    rules = comparison.rules
    try:
        are_plain = (
            type(actual) in ORDINARY
            and type(expected) in ORDINARY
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
    elif found := find_deviation(
        actual, expected, limit := rules.tolerance(dtype, dtype), rules.nan
    ):
        leaves = actual, expected
        comparison.report(TensorMismatch(path, "Tensor-likes", shape, found, limit, leaves))


def lacks_data(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or is_fake(tensor)


def compare_storages(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare two typed storages as tensors of their elements."""

    def elements(storage: Any) -> torch.Tensor:
        raw = storage._untyped_storage
        stand_in = {torch.qint8: torch.int8, torch.qint32: torch.int32}.get(storage.dtype)
        dtype = stand_in or (torch.uint8 if "quint" in str(storage.dtype) else storage.dtype)
        return torch.empty(0, dtype=dtype, device=raw.device).set_(raw)

    compare_tensors(comparison, elements(actual), elements(expected), path)


def compare_nested(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare a nested tensor, by its components, with a tensor or a sequence."""
    x, y = (v.unbind() if isinstance(v, torch.Tensor) else v for v in (actual, expected))
    compare_sequences(comparison, x, y, path)


def _compare_any_tensors(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    if is_distributed(actual) or is_distributed(expected):
        return compare_distributed(comparison, actual, expected, path)
    if comparison.rules.check_sparse_structure and (actual.is_mkldnn or expected.is_mkldnn):
        raise ValueError("Unsupported tensor layout torch._mkldnn. Call to_dense() first.")
    if not _attributes_agree(comparison, actual, expected, path):
        return None
    if actual.is_meta or expected.is_meta:
        if lacks_data(actual) != lacks_data(expected) and actual.numel():
            comparison.report(Difference(path, NO_DATA))
        elif actual.is_nested and expected.is_nested:
            comparison.agree("values().shape", actual.values().shape, expected.values().shape, path)
        return None
    actual, expected = untraced(actual), untraced(expected)
    if actual.is_nested or expected.is_nested:
        if not _jagged_values_match(comparison, actual, expected):
            compare_nested(comparison, actual, expected, path)
    elif sparse.is_sparse(actual) and sparse.is_sparse(expected):
        sparse.compare_sparse(comparison, actual, expected, path)
    else:
        x, y = (v if v.layout is torch.strided else v.to_dense() for v in (actual, expected))
        compare_dense(comparison, x, y, path)
    return None


def _attributes_agree(comparison: Comparison, actual: Any, expected: Any, path: Path) -> bool:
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
